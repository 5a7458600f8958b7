//! Decides who may ask: only the browser that opened the link, and only from the dashboard's own page.
//!
//! The session is a secret that the page sends as a header. A cookie would also go to every other port of this host.

use std::sync::atomic::{AtomicBool, Ordering};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::request::Parts;
use http::{HeaderName, Method, StatusCode, header};

use super::server::Rejection;
use crate::exit::Failure;

/// Decides which HTTP requests may use the caller's identity. Any local user, and any web page, can reach the port.
///
/// Every request must pass [`check_host_and_origin`](Self::check_host_and_origin), and every request for data
/// [`check_session`](Self::check_session) too. The page gets the session's secret from
/// [`open_session`](Self::open_session), which works once.
pub struct Authenticator {
    port: u16,
    token: String,
    spent: AtomicBool,
    session: String,
}

impl Authenticator {
    /// Also returns the token that opens its one session.
    pub fn new(port: u16) -> Result<(Authenticator, String), Failure> {
        let token = secret()?;
        Ok((Authenticator { port, token: token.clone(), spent: AtomicBool::new(false), session: secret()? }, token))
    }

    /// Refuses a foreign `Host`, which is how DNS rebinding shows, and a foreign `Origin`, which is a cross-site
    /// request.
    pub fn check_host_and_origin(&self, head: &Parts) -> Result<(), Rejection> {
        let port = self.port;
        let Some(host) = only(head, header::HOST).filter(|host| self.is_own(host) && head.uri.authority().is_none())
        else {
            let message = format!("this dashboard answers only as 127.0.0.1:{port} or localhost:{port}");
            return Err(Rejection::new(StatusCode::MISDIRECTED_REQUEST, "host", message));
        };
        let reads = matches!(head.method, Method::GET | Method::HEAD);
        let origin = only(head, header::ORIGIN).and_then(|origin| origin.strip_prefix("http://"));
        if origin.is_some_and(|origin| origin.eq_ignore_ascii_case(host))
            || reads && !head.headers.contains_key(header::ORIGIN)
        {
            return Ok(());
        }
        Err(Rejection::new(StatusCode::FORBIDDEN, "origin", "the request does not come from the dashboard's own page"))
    }

    /// Trades the link's token for the session's secret, once.
    pub fn open_session(&self, head: &Parts) -> Result<&str, Rejection> {
        if !has_bearer_token(head, &self.token) {
            return Err(signed_out("this is not the link that `leasehand ui` printed"));
        }
        if self.spent.swap(true, Ordering::SeqCst) {
            return Err(signed_out("this link has already been used"));
        }
        Ok(&self.session)
    }

    pub fn check_session(&self, head: &Parts) -> Result<(), Rejection> {
        if has_bearer_token(head, &self.session) { Ok(()) } else { Err(signed_out("this browser has no session")) }
    }

    fn is_own(&self, host: &str) -> bool {
        let (name, port) = host.split_once(':').unwrap_or((host, "80"));
        (name == "127.0.0.1" || name.eq_ignore_ascii_case("localhost")) && port == self.port.to_string()
    }
}

/// The value of a header that is given exactly once.
fn only(head: &Parts, name: HeaderName) -> Option<&str> {
    let mut values = head.headers.get_all(name).iter();
    values.next().filter(|_| values.next().is_none())?.to_str().ok()
}

fn has_bearer_token(head: &Parts, secret: &str) -> bool {
    let shown = only(head, header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
    shown.is_some_and(|shown| verify_slices_are_equal(shown.as_bytes(), secret.as_bytes()).is_ok())
}

fn signed_out(why: &str) -> Rejection {
    Rejection::new(StatusCode::UNAUTHORIZED, "signed_out", why)
}

fn secret() -> Result<String, Failure> {
    let mut bytes = [0; 24];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Failure::internal("the system's random source does not work"))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}
