//! The ways in which a sender shows that it knows the webhook's secret. Each is checked in constant time.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{self, HeaderMap};
use leasehand_transport::fingerprint;

/// The contents of `--webhook-token-file`.
pub struct Secret {
    /// Hashes have one length, so a constant-time comparison of them does not leak the secret's length either.
    hash: String,
    signing_key: hmac::Key,
}

/// What a request's head shows.
#[derive(Debug, PartialEq, Eq)]
pub enum Proof {
    /// The secret, as a bearer token or a basic password.
    Authorization,
    /// The secret, in GitLab's header.
    GitLabToken,
    /// GitHub's HMAC-SHA256 of the body. It proves nothing until [`Secret::signed`] has checked it.
    Signature([u8; 32]),
}

impl Secret {
    pub fn new(secret: &str) -> Secret {
        Secret {
            hash: fingerprint(secret.as_bytes()),
            signing_key: hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()),
        }
    }

    /// One proof is enough. A wrong one beside it may have been meant for a proxy on the way.
    pub fn proof(&self, headers: &HeaderMap) -> Option<Proof> {
        if authorization(headers).is_some_and(|shown| self.is(&shown)) {
            return Some(Proof::Authorization);
        }
        if headers.get("x-gitlab-token").is_some_and(|shown| self.is(shown.as_bytes())) {
            return Some(Proof::GitLabToken);
        }
        let digits = headers.get("x-hub-signature-256")?.as_bytes().strip_prefix(b"sha256=")?;
        Some(Proof::Signature(hex::decode(digits).ok()?.try_into().ok()?))
    }

    /// Whether the signature is that of these very bytes.
    pub fn signed(&self, body: &[u8], signature: &[u8]) -> bool {
        hmac::verify(&self.signing_key, body, signature).is_ok()
    }

    fn is(&self, shown: &[u8]) -> bool {
        verify_slices_are_equal(fingerprint(shown).as_bytes(), self.hash.as_bytes()).is_ok()
    }
}

fn authorization(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, value) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => Some(BASE64_STANDARD.decode(value.trim()).ok()?.splitn(2, |byte| *byte == b':').nth(1)?.into()),
        _ => None,
    }
}
