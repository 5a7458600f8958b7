//! Tells the dashboard's own page from anything else that can make the browser send a request.
//!
//! The page sends a secret as a header. A cookie alone would also go to every other port of this host.

use std::sync::atomic::{AtomicBool, Ordering};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use http::request::Parts;
use http::{Method, StatusCode, header};

use super::reply::{Rejection, only};
use crate::exit::Failure;
use crate::oidc::random_secret;

/// The secret of one session, and the token for which the page gets it, once.
pub struct PageSecret {
    pub token: String,
    spent: AtomicBool,
    secret: String,
}

impl PageSecret {
    pub fn new() -> Result<PageSecret, Failure> {
        Ok(PageSecret { token: random_secret()?, spent: AtomicBool::new(false), secret: random_secret()? })
    }

    /// Trades the token for the secret.
    pub fn redeem(&self, head: &Parts) -> Result<&str, Rejection> {
        if !has_bearer_token(head, &self.token) {
            return Err(Rejection::signed_out("this is not the link that the dashboard gave"));
        }
        if self.spent.swap(true, Ordering::SeqCst) {
            return Err(Rejection::signed_out("this link has already been used"));
        }
        Ok(&self.secret)
    }

    pub fn check(&self, head: &Parts) -> Result<(), Rejection> {
        if has_bearer_token(head, &self.secret) { Ok(()) } else { Err(no_session()) }
    }
}

pub fn no_session() -> Rejection {
    Rejection::signed_out("this browser has no session")
}

/// Refuses a foreign `Origin`, which is a cross-site request. A change must have one.
pub fn check_origin(head: &Parts, own: &str) -> Result<(), Rejection> {
    let reads = matches!(head.method, Method::GET | Method::HEAD);
    if only(head, header::ORIGIN).is_some_and(|origin| origin.eq_ignore_ascii_case(own))
        || reads && !head.headers.contains_key(header::ORIGIN)
    {
        return Ok(());
    }
    Err(Rejection::new(StatusCode::FORBIDDEN, "origin", "the request does not come from the dashboard's own page"))
}

fn has_bearer_token(head: &Parts, secret: &str) -> bool {
    let shown = only(head, header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
    shown.is_some_and(|shown| verify_slices_are_equal(shown.as_bytes(), secret.as_bytes()).is_ok())
}
