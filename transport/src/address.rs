//! Controller addresses, as people write them.

use std::net::Ipv6Addr;

/// The port that controllers listen on unless told otherwise.
pub const DEFAULT_PORT: u16 = 7410;

/// Some text is not an address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not an address: {reason}; write HOST, HOST:PORT or [IPV6]:PORT")]
pub struct AddressError {
    text: String,
    reason: &'static str,
}

/// Checks `host`, `host:port`, `v6`, `[v6]` or `[v6]:port`, and returns it as `host:port` in lower case.
pub fn parse_address(text: &str) -> Result<String, AddressError> {
    let text = text.trim();
    let refuse = |reason| AddressError { text: text.into(), reason };
    if text.contains("://") {
        return Err(refuse("it is a URL"));
    }
    if let Ok(ip) = text.parse::<Ipv6Addr>() {
        return Ok(format!("[{ip}]:{DEFAULT_PORT}"));
    }
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().map_err(|_| refuse("the port is not a number up to 65535"))?),
        None => (text, DEFAULT_PORT),
    };
    if let Some(inner) = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        let ip: Ipv6Addr = inner.parse().map_err(|_| refuse("the brackets hold no IPv6 address"))?;
        return Ok(format!("[{ip}]:{port}"));
    }
    if host.is_empty() {
        return Err(refuse("it names no host"));
    }
    if host.len() > 254 || !host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b)) {
        return Err(refuse("the host is neither a DNS name nor an IP address"));
    }
    Ok(format!("{}:{port}", host.to_ascii_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_gets_a_port() {
        for (text, address) in [
            (" Ctl.Example\r\n", "ctl.example:7410"),
            ("10.0.0.1:80", "10.0.0.1:80"),
            ("::1", "[::1]:7410"),
            ("[::1]", "[::1]:7410"),
            ("[0::1]:9", "[::1]:9"),
        ] {
            assert_eq!(parse_address(text).as_deref(), Ok(address));
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", ":7410", "a:", "a:99999", "a b", "a,b", "https://a:1", "[a]:1", "[::1", "a:1:2"] {
            assert!(parse_address(text).is_err(), "{text}");
        }
    }
}
