//! HTTP proxies, which carry a connection after a `CONNECT` request. TLS stays end to end.

use std::sync::Arc;
use std::{env, io};

use http::{HeaderValue, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_ANSWER_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 128;

/// Which connections go through a proxy. By default none does.
#[derive(Clone, Debug, Default)]
pub struct Proxy(Option<Arc<Matcher>>);

/// The setting cannot be used. The message never repeats it, because it may hold a password.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{subject} {problem}; write http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with %40 for an @ in either")]
pub struct ProxyError {
    subject: &'static str,
    problem: &'static str,
}

/// The proxy for one connection.
pub(crate) struct Tunnel {
    /// Its own `host:port`.
    pub address: String,
    authorization: Option<HeaderValue>,
}

impl Proxy {
    /// Reads a URL, `env` for `HTTPS_PROXY` and `NO_PROXY`, or `none`.
    pub fn parse(setting: &str) -> Result<Proxy, ProxyError> {
        let variable = |name: &str| {
            let spellings = [name.to_owned(), name.to_ascii_lowercase()];
            spellings.iter().filter_map(|name| env::var(name).ok()).find(|value| !value.trim().is_empty())
        };
        match setting.trim().to_ascii_lowercase().as_str() {
            "" | "none" => Ok(Proxy(None)),
            "env" => match variable("HTTPS_PROXY") {
                Some(url) => Proxy::new("HTTPS_PROXY", &url, variable("NO_PROXY").unwrap_or_default()),
                None => Ok(Proxy(None)),
            },
            _ => Proxy::new("the proxy", setting, String::new()),
        }
    }

    /// The library skips a URL that it cannot read, and the caller would then dial directly. So the URL is first tried
    /// on a controller that no exception covers.
    fn new(subject: &'static str, url: &str, exceptions: String) -> Result<Proxy, ProxyError> {
        let matcher = |exceptions: String| Matcher::builder().https(url.trim()).no(exceptions).build();
        let problem = match matcher(String::new()).intercept(&Uri::from_static("https://controller")) {
            Some(found) if found.uri().scheme_str() != Some("http") => "is not a plain HTTP proxy",
            Some(found) if crate::parse_address(&authority(found.uri())).is_ok() => {
                return Ok(Proxy(Some(Arc::new(matcher(exceptions)))));
            }
            Some(_) | None => "is not a URL",
        };
        Err(ProxyError { subject, problem })
    }

    pub(crate) fn tunnel_to(&self, address: &str) -> Option<Tunnel> {
        let found = self.0.as_ref()?.intercept(&format!("https://{address}").parse().ok()?)?;
        Some(Tunnel { address: authority(found.uri()), authorization: found.basic_auth().cloned() })
    }
}

fn authority(uri: &Uri) -> String {
    let written = uri.authority().map_or("", |authority| authority.as_str());
    if Some(written) == uri.host() { format!("{written}:80") } else { written.to_owned() }
}

impl Tunnel {
    /// Asks the proxy at the other end of `tcp` to connect it to `address`, which the proxy resolves.
    pub async fn open(&self, tcp: &mut TcpStream, address: &str) -> io::Result<()> {
        let mut request = format!("CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n").into_bytes();
        if let Some(authorization) = &self.authorization {
            request.extend([b"Proxy-Authorization: ", authorization.as_bytes(), b"\r\n"].concat());
        }
        request.extend(b"\r\n");
        tcp.write_all(&request).await?;
        // In TLS the client speaks first, so nothing can follow a good answer, and no read takes too much.
        let mut answer = Vec::new();
        while answer.len() < MAX_ANSWER_BYTES && tcp.read_buf(&mut answer).await? > 0 {
            if let Some(status) = status(&answer)? {
                return match status {
                    200..300 => Ok(()),
                    407 if self.authorization.is_none() => Err(io::Error::other("it wants a user and password (407)")),
                    407 => Err(io::Error::other("it refused the user and password (407)")),
                    403 => Err(io::Error::other("it forbids that (403); many proxies allow only port 443")),
                    _ => Err(io::Error::other(format!("it answered with status {status}"))),
                };
            }
        }
        Err(io::Error::other("it gave no complete answer"))
    }
}

/// The status, once the head of the answer is whole.
fn status(answer: &[u8]) -> io::Result<Option<u16>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    let parsed = response.parse(answer).map_err(|_| io::Error::other("its answer is not HTTP"))?;
    Ok(response.code.filter(|_| parsed.is_complete()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_the_address_and_the_password() {
        let tunnel = |url| Proxy::parse(url).unwrap().tunnel_to("ctl:7410");
        assert_eq!(tunnel(" HTTP://gate\r\n").unwrap().address, "gate:80");
        assert_eq!(tunnel("[::1]:3128").unwrap().address, "[::1]:3128");
        assert_eq!(tunnel("http://a:b%40@gate:1/").unwrap().authorization.unwrap(), "Basic YTpiQA==");
        assert!(tunnel("None").is_none() && tunnel("").is_none());
    }

    #[test]
    fn exceptions_are_dialled_directly() {
        let proxy = Proxy::new("it", "gate:1", ".corp, 10.0.0.0/8".into()).unwrap();
        let proxied = ["a.corp:1", "10.1.2.3:1", "a.example:1"].map(|address| proxy.tunnel_to(address).is_some());
        assert_eq!(proxied, [false, false, true]);
    }

    #[test]
    fn a_bad_url_is_refused_without_showing_its_password() {
        for url in ["socks5://u:hush@a:1", "https://u:hush@a", "http://u:hush@a:99999", "http://u:hush@a b", "ftp://a"]
        {
            assert!(!Proxy::parse(url).unwrap_err().to_string().contains("hush"), "{url}");
        }
    }
}
