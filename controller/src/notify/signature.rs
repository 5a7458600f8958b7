//! The headers of Standard Webhooks, by which a receiver checks a message and knows a repeat.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use leasehand_model::notify::SendError;

/// `seconds` is the time of this attempt. An empty `secret` gives no signature.
pub fn headers(id: &str, seconds: i64, body: &str, secret: &str) -> Result<Vec<(&'static str, String)>, SendError> {
    let mut headers = vec![("webhook-id", id.to_owned()), ("webhook-timestamp", seconds.to_string())];
    if !secret.is_empty() {
        let signed = format!("{id}.{seconds}.{body}");
        let sign = |key: &Vec<u8>| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), signed.as_bytes());
        let signatures = Vec::from_iter(keys(secret)?.iter().map(|key| format!("v1,{}", STANDARD.encode(sign(key)))));
        headers.push(("webhook-signature", signatures.join(" ")));
    }
    Ok(headers)
}

/// A secret with the prefix `whsec_` is base64, and any other is its own bytes.
///
/// The standard's libraries decode a secret even without the prefix, and other receivers do not. The header may list
/// several signatures, so a secret that can be read both ways gets one for each.
fn keys(secret: &str) -> Result<Vec<Vec<u8>>, SendError> {
    let decode = |text: &str| STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok().filter(|key| !key.is_empty());
    match secret.strip_prefix("whsec_").map(decode) {
        Some(Some(key)) => Ok(vec![key]),
        Some(None) => Err(SendError::failed("the signing secret has the prefix for base64, and the rest is not that")),
        None => Ok([secret.as_bytes().to_vec()].into_iter().chain(decode(secret)).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_base64_if_it_says_so_and_is_read_both_ways_if_it_may_be() {
        assert_eq!(keys("whsec_a2V5cw==").unwrap(), [b"keys"]);
        assert_eq!(keys("plain text").unwrap(), [b"plain text"]);
        assert_eq!(keys("a2V5cw==").unwrap(), [&b"a2V5cw=="[..], b"keys"]);
        assert!(keys("whsec_!").is_err() && keys("whsec_").is_err());
    }
}
