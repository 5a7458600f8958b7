//! The HTTP endpoint for scrapes and probes: its port, its paths, and the limits on its connections.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use futures::FutureExt;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use leasehand_transport::parse_address;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use super::schedules::Schedules;
use super::{Meters, scrape};
use crate::node::Node;

/// Past this the oldest is closed, so that idle connections cannot keep a probe waiting.
const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD_BYTES: usize = 32 << 10;
const HEAD_WITHIN: Duration = Duration::from_secs(10);
/// A connection carries one request. This frees one whose client never reads.
const LIFETIME: Duration = Duration::from_secs(30);
/// A page is served again for this long, so that no number of scrapers can keep the leader or the store busy.
const FRESH_FOR: Duration = Duration::from_millis(500);
const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Server {
    socket: TcpListener,
    pages: Arc<Pages>,
}

struct Pages {
    meters: Meters,
    /// Set once the controller has joined its cluster.
    node: Arc<OnceLock<Arc<Node>>>,
    latest: Mutex<Option<(Instant, Bytes)>>,
    schedules: Mutex<Schedules>,
}

impl Server {
    pub fn bind(written: &str, meters: Meters, node: Arc<OnceLock<Arc<Node>>>) -> Result<Server> {
        let address = parse_address(written).map_err(|error| anyhow!("--metrics: {error}"))?;
        // Any other address takes the controllers' own port when it names none.
        let names_port =
            address.rsplit_once(':').is_some_and(|(_, port)| written.trim().ends_with(&format!(":{port}")));
        ensure!(names_port, "--metrics needs a port, as in 127.0.0.1:7412");
        let (socket, bound) = crate::pki::listen(&address).map_err(|error| match error.kind() {
            std::io::ErrorKind::AddrInUse => anyhow!("--metrics: {address} is already in use; choose another port"),
            _ => anyhow!("--metrics: cannot listen on {address}: {error}"),
        })?;
        tracing::info!("serving metrics at http://{bound}/metrics");
        Ok(Server {
            socket,
            pages: Arc::new(Pages { meters, node, latest: Mutex::default(), schedules: Mutex::default() }),
        })
    }

    pub async fn serve(self) -> Result<()> {
        let (mut connections, mut by_age) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
        loop {
            tokio::select! {
                biased;
                Some(_) = connections.join_next() => by_age.retain(|connection| !connection.is_finished()),
                accepted = self.socket.accept() => match accepted {
                    Ok((stream, _)) => {
                        by_age.push_back(connections.spawn(converse(self.pages.clone(), stream)));
                        if by_age.len() > MAX_CONNECTIONS && let Some(oldest) = by_age.pop_front() {
                            oldest.abort();
                        }
                    }
                    // A lack of descriptors, which the main port reports.
                    Err(_) => sleep(Duration::from_millis(200)).await,
                },
            }
        }
    }
}

async fn converse(pages: Arc<Pages>, stream: TcpStream) {
    let service = service_fn(|request| pages.answer(request).map(Ok::<_, Infallible>));
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_WITHIN).max_buf_size(MAX_HEAD_BYTES).keep_alive(false);
    // A client that hangs up does not cut its scrape short, or each of many such would start another.
    builder.half_close(true);
    _ = timeout(LIFETIME, builder.serve_connection(TokioIo::new(stream), service)).await;
}

impl Pages {
    async fn answer(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let (head, _) = request.into_parts();
        let (status, line) = match head.uri.path() {
            _ if head.method != Method::GET && head.method != Method::HEAD => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET")
            }
            "/metrics" => return respond(StatusCode::OK, OPENMETRICS, self.metrics().await),
            "/healthz" => (StatusCode::OK, "ok"),
            "/readyz" => match scrape::readiness(self.node()) {
                Ok(()) => (StatusCode::OK, "ok"),
                Err(why) => (StatusCode::SERVICE_UNAVAILABLE, why),
            },
            _ => (StatusCode::NOT_FOUND, "the paths are /metrics, /healthz and /readyz"),
        };
        respond(status, "text/plain; charset=utf-8", format!("{line}\n").into())
    }

    async fn metrics(&self) -> Bytes {
        let mut latest = self.latest.lock().await;
        if let Some((_, page)) = latest.as_ref().filter(|(made, _)| made.elapsed() < FRESH_FOR) {
            return page.clone();
        }
        let page = Bytes::from(scrape::page(&self.meters, &mut *self.schedules.lock().await, self.node()).await);
        *latest = Some((Instant::now(), page.clone()));
        page
    }

    fn node(&self) -> Option<&Node> {
        self.node.get().map(|node| &**node)
    }
}

fn respond(status: StatusCode, kind: &'static str, body: Bytes) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}
