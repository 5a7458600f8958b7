//! The dashboard's answers, and the headers that every one has.

use std::fmt::Display;

use http::request::Parts;
use http::{HeaderName, HeaderValue, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Bytes;
use serde_json::{Value, json};

use crate::exit::{Failure, Kind};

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

pub struct Reply(pub Response<Full<Bytes>>);

/// Why a request is not served.
pub struct Rejection {
    status: StatusCode,
    kind: Value,
    message: String,
}

impl Reply {
    pub fn new(status: StatusCode, content_type: &'static str, content: Bytes) -> Reply {
        let mut response = Response::new(Full::new(content));
        *response.status_mut() = status;
        for (name, value) in HEADERS.into_iter().chain([("content-type", content_type)]) {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        Reply(response)
    }

    pub fn json(value: &Value) -> Reply {
        Reply::new(StatusCode::OK, JSON, encode(value))
    }

    /// JSON that has a tag. A page that has it already is only told so.
    pub fn tagged(head: &Parts, tag: &str, content: &Bytes) -> Reply {
        let reply = match only(head, header::IF_NONE_MATCH) {
            Some(known) if known == tag => Reply::new(StatusCode::NOT_MODIFIED, JSON, Bytes::new()),
            _ => Reply::new(StatusCode::OK, JSON, content.clone()),
        };
        reply.with(header::ETAG, tag)
    }

    pub fn redirect(location: &str) -> Reply {
        Reply::new(StatusCode::SEE_OTHER, "text/plain", Bytes::new()).with(header::LOCATION, location)
    }

    /// Adds a header. Its value must be ASCII text, or it is left out.
    pub fn with(mut self, name: HeaderName, value: &str) -> Reply {
        if let Ok(value) = HeaderValue::from_str(value) {
            self.0.headers_mut().append(name, value);
        }
        self
    }
}

impl Rejection {
    pub fn new(status: StatusCode, kind: &str, message: impl Display) -> Rejection {
        Rejection { status, kind: kind.into(), message: message.to_string() }
    }

    pub fn signed_out(why: impl Display) -> Rejection {
        Rejection::new(StatusCode::UNAUTHORIZED, "signed_out", why)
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

impl From<Rejection> for Reply {
    fn from(Rejection { status, kind, message }: Rejection) -> Reply {
        Reply::new(status, JSON, encode(&json!({"error": {"kind": kind, "message": message}})))
    }
}

pub fn encode(value: &Value) -> Bytes {
    serde_json::to_vec(value).expect("every key is text").into()
}

pub fn no_such_page() -> Failure {
    Failure::new(Kind::NotFound, "the dashboard has nothing at this address")
}

/// The value of a header that is given exactly once.
pub fn only(head: &Parts, name: HeaderName) -> Option<&str> {
    let mut values = head.headers.get_all(name).iter();
    values.next().filter(|_| values.next().is_none())?.to_str().ok()
}
