//! HTTP: the limits on connections and requests, the order of the checks, and the headers of every answer.

use std::convert::Infallible;
use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::{Body, Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::api::Api;
use super::assets;
use super::auth::Authenticator;
use super::query::Query;
use crate::exit::{Failure, Kind};

/// Further connections wait their turn. A browser opens six.
const MAX_CONNECTIONS: usize = 64;
/// A browser also sends the cookies of every other server on this host.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// How long a connection may take over a request's head, or stay idle before one.
const HEAD_WITHIN: Duration = Duration::from_secs(10);
/// How long a read may take. A change is left to the SDK's own limit, which knows whether it was applied.
const READ_WITHIN: Duration = Duration::from_secs(30);
/// A connection is then closed, and given time to finish its request. This frees one whose client never reads.
const LIFETIME: Duration = Duration::from_secs(300);
const FINISH_WITHIN: Duration = Duration::from_secs(60);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const JSON: &str = "application/json";
/// With trusted types required and none allowed, the browser itself refuses to turn any text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";
const HEADERS: [(&str, &str); 6] = [
    ("content-security-policy", POLICY),
    ("cache-control", "no-store"),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
];

/// Why a request is not served.
pub struct Rejection {
    status: StatusCode,
    kind: Value,
    message: String,
}

struct Site {
    authenticator: Authenticator,
    api: Api,
}

pub async fn serve(listener: TcpListener, authenticator: Authenticator, api: Api) -> Infallible {
    let (site, mut connections) = (Arc::new(Site { authenticator, api }), JoinSet::new());
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, _)) => _ = connections.spawn(converse(site.clone(), stream)),
                // The caller has gone already, or descriptors are short for now.
                Err(_) => sleep(ACCEPT_PAUSE).await,
            },
        }
    }
}

async fn converse(site: Arc<Site>, stream: TcpStream) {
    _ = stream.set_nodelay(true);
    let service = service_fn(move |request| {
        let site = site.clone();
        async move { Ok::<_, Infallible>(site.answer(request).await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_WITHIN).max_buf_size(MAX_HEAD_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    if timeout(LIFETIME, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        _ = timeout(FINISH_WITHIN, connection).await;
    }
}

impl Site {
    async fn answer(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let (head, body) = request.into_parts();
        let (status, (content_type, content)) = match self.route(&head, !body.is_end_stream()).await {
            Ok(found) => (StatusCode::OK, found),
            Err(Rejection { status, kind, message }) => {
                (status, encoded(&json!({"error": {"kind": kind, "message": message}})))
            }
        };
        let mut response = Response::new(Full::new(content));
        *response.status_mut() = status;
        for (name, value) in HEADERS.into_iter().chain([("content-type", content_type)]) {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }

    async fn route(&self, head: &Parts, has_body: bool) -> Result<(&'static str, Bytes), Rejection> {
        self.authenticator.check_host_and_origin(head)?;
        if has_body {
            return Err(Rejection::new(StatusCode::PAYLOAD_TOO_LARGE, "invalid", "no request may have a body"));
        }
        let reads = matches!(head.method, Method::GET | Method::HEAD);
        if !reads && head.method != Method::POST {
            return Err(Rejection::new(StatusCode::NOT_IMPLEMENTED, "invalid", "use GET or POST"));
        }
        let Some(name) = head.uri.path().strip_prefix("/api/") else {
            let (content_type, text) = assets::find(head.uri.path()).filter(|_| reads).ok_or_else(no_such_page)?;
            return Ok((content_type, Bytes::from_static(text.as_bytes())));
        };
        if !reads && name == "session" {
            return Ok(encoded(&json!({"session": self.authenticator.open_session(head)?})));
        }
        self.authenticator.check_session(head)?;
        let query = Query::parse(head.uri.query().unwrap_or_default())?;
        let late = |_| Failure::new(Kind::Unavailable, format_args!("the cluster took over {READ_WITHIN:?} to answer"));
        let answer = if reads {
            timeout(READ_WITHIN, self.api.read(name, &query)).await.map_err(late)??
        } else {
            self.api.change(name, &query).await?
        };
        Ok(encoded(&answer))
    }
}

fn encoded(value: &Value) -> (&'static str, Bytes) {
    (JSON, serde_json::to_vec(value).expect("every key is text").into())
}

pub fn no_such_page() -> Failure {
    Failure::new(Kind::NotFound, "the dashboard has nothing at this address")
}

impl Rejection {
    pub fn new(status: StatusCode, kind: &str, message: impl Display) -> Rejection {
        Rejection { status, kind: kind.into(), message: message.to_string() }
    }
}

impl From<Failure> for Rejection {
    fn from(failure: Failure) -> Rejection {
        let status = match failure.kind() {
            Kind::Usage | Kind::Invalid => StatusCode::BAD_REQUEST,
            Kind::NotFound => StatusCode::NOT_FOUND,
            Kind::Conflict | Kind::Full => StatusCode::CONFLICT,
            Kind::Denied => StatusCode::FORBIDDEN,
            Kind::Unavailable | Kind::Disconnected | Kind::InDoubt => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Rejection { status, kind: json!(failure.kind()), message: failure.message().to_owned() }
    }
}
