//! What `-L` and `-W` ask for.

use std::str::FromStr;

use leasehand_model::Tunnel;

const FORM: &str = "write it as [ADDRESS:]PORT:HOST:PORT, or [ADDRESS:]PORT:/PATH for a socket on the host";

/// A local port whose connections go to a destination.
#[derive(Debug, PartialEq)]
pub struct Forward {
    /// None for loopback. As in ssh, an empty one and `*` are every address.
    pub address: Option<String>,
    pub port: u16,
    pub destination: String,
}

impl FromStr for Forward {
    type Err = String;

    fn from_str(text: &str) -> Result<Forward, String> {
        let (local, remote) = match text.split_once(":/") {
            Some((local, path)) => (fields(local), format!("/{path}")),
            None => {
                let mut local = fields(text);
                let remote = local.split_off(local.len().saturating_sub(2)).join(":");
                (local, remote)
            }
        };
        let (address, port) = match local[..] {
            [port] => (None, port),
            [address, port] => (Some(address.trim_matches(['[', ']']).to_owned()), port),
            _ => return Err(FORM.into()),
        };
        let port = port.parse().map_err(|_| format!("{port:?} is no port; {FORM}"))?;
        Ok(Forward { address, port, destination: destination(&remote)? })
    }
}

/// Checks a destination. ssh's own jumps put brackets around any name, and only an IPv6 address keeps them.
pub fn destination(text: &str) -> Result<String, String> {
    let plain = text.strip_prefix('[').and_then(|rest| rest.split_once("]:")).filter(|(host, _)| !host.contains(':'));
    let destination = plain.map_or(text.to_owned(), |(host, port)| format!("{host}:{port}"));
    Tunnel { destinations: vec![destination.clone()] }.check().map(|()| destination).map_err(|refusal| refusal.message)
}

/// The parts between the colons that are in no brackets.
fn fields(text: &str) -> Vec<&str> {
    let mut is_inside = false;
    let is_separator = |character| {
        is_inside = (is_inside || character == '[') && character != ']';
        character == ':' && !is_inside
    };
    text.split(is_separator).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_the_forms_that_ssh_does() {
        for (text, address, destination) in [
            ("80:db:5432", None, "db:5432"),
            ("*:80:[db]:1", Some("*"), "db:1"),
            (":80:[::1]:1", Some(""), "[::1]:1"),
            ("[::1]:80:/run/a:b.sock", Some("::1"), "/run/a:b.sock"),
        ] {
            let expected = Forward { address: address.map(Into::into), port: 80, destination: destination.into() };
            assert_eq!(text.parse(), Ok(expected));
        }
        for text in ["", "80", "80:db", "80:db:0", "70000:db:1", "a:b:80:db:1", "/a.sock:db:1", "80:a b:1", "80::1"] {
            assert!(text.parse::<Forward>().is_err(), "{text}");
        }
    }
}
