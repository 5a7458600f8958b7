//! Where etcd is and how to prove ourselves to it, checked and turned into one client per member.

use std::path::{Path, PathBuf};
use std::time::Duration;

use etcd_client::{Certificate, Client, ConnectOptions, Identity, TlsOptions};
use leasehand_transport::{explain, files, parse_certificates};

use super::members::Member;
use crate::store::{Result, StoreError};

const DEFAULT_PORT: u16 = 2379;
/// Below every call's time-out, so a host that has vanished fails a write as unsent, and not as in doubt.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(800);
/// etcd drops a client that pings more often than every 5 s.
const PING_INTERVAL: Duration = Duration::from_secs(7);
const PING_TIMEOUT: Duration = Duration::from_secs(3);

/// How to reach etcd.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EtcdSettings {
    /// The members' client URLs. The scheme defaults to `https` if there is a CA, and the port to 2379.
    pub endpoints: Vec<String>,
    /// The CA of etcd's certificates, in PEM.
    pub ca: Option<PathBuf>,
    /// Our certificate for etcd, in PEM.
    pub cert: Option<PathBuf>,
    /// Its key, in PEM.
    pub key: Option<PathBuf>,
}

impl EtcdSettings {
    pub(super) async fn members(&self) -> Result<Vec<Member>> {
        let mut options = ConnectOptions::new()
            .with_connect_timeout(CONNECT_TIMEOUT)
            .with_keep_alive(PING_INTERVAL, PING_TIMEOUT)
            .with_keep_alive_while_idle(false);
        if let Some(tls) = self.tls()? {
            options = options.with_tls(tls);
        }
        let mut members = Vec::new();
        for text in self.endpoints.iter().map(|text| text.trim()).filter(|text| !text.is_empty()) {
            let endpoint = self.url(text)?;
            // Without `require_leader`, a watch on a member that has lost quorum stays open and silent.
            let client = connect(&endpoint, options.clone().with_require_leader(true)).await?;
            let probe = connect(&endpoint, options.clone()).await?;
            members.push(Member { endpoint, client, probe });
        }
        if members.is_empty() {
            return Err(StoreError::Broken("--etcd names no endpoint".into()));
        }
        Ok(members)
    }

    /// The common name of our certificate, which etcd's authentication takes for the user's name.
    pub(super) fn user(&self) -> Option<String> {
        let chain = parse_certificates(&files::require(self.cert.as_deref()?).ok()?).ok()?;
        let (_, own) = x509_parser::parse_x509_certificate(chain.first()?).ok()?;
        let name = own.subject().iter_common_name().last()?.as_str().ok()?;
        Some(name.to_owned())
    }

    fn tls(&self) -> Result<Option<TlsOptions>> {
        let tls = |ca| certificates(ca).map(|pem| TlsOptions::new().ca_certificate(Certificate::from_pem(pem)));
        match (self.ca.as_deref(), &self.cert, &self.key) {
            (None, None, None) => Ok(None),
            (Some(ca), None, None) => tls(ca).map(Some),
            (Some(ca), Some(cert), Some(key)) => {
                let key = files::require(key).map_err(|e| StoreError::Broken(e.to_string()))?;
                Ok(Some(tls(ca)?.identity(Identity::from_pem(certificates(cert)?, key))))
            }
            _ => Err(StoreError::Broken("--etcd-cert and --etcd-key go together, and need --etcd-ca".into())),
        }
    }

    fn url(&self, text: &str) -> Result<String> {
        let refuse = |why: &str| StoreError::Broken(format!("the etcd endpoint {text:?} {why}"));
        let malformed = || refuse("is not a URL such as https://etcd-1:2379");
        let uri: http::Uri = text.parse().map_err(|_| malformed())?;
        let authority = uri.authority().filter(|_| matches!(uri.path(), "" | "/")).ok_or_else(malformed)?;
        let port = if authority.as_str() == authority.host() { Some(DEFAULT_PORT) } else { authority.port_u16() };
        let scheme = match (uri.scheme_str(), &self.ca) {
            (Some("https") | None, Some(_)) => "https",
            (Some("http") | None, None) => "http",
            (Some("https"), None) => return Err(refuse("needs --etcd-ca, the CA that signed etcd's certificates")),
            (Some("http"), Some(_)) => return Err(refuse("would not use the TLS settings; write https://")),
            _ => return Err(malformed()),
        };
        Ok(format!("{scheme}://{}:{}", authority.host(), port.ok_or_else(malformed)?))
    }
}

async fn connect(endpoint: &str, options: ConnectOptions) -> Result<Client> {
    Client::connect([endpoint], Some(options)).await.map_err(|error| {
        StoreError::Broken(match error {
            etcd_client::Error::TransportError(e) => {
                format!("--etcd-cert and --etcd-key are not a usable pair: {}", explain(&e))
            }
            other => format!("cannot use the etcd endpoint {endpoint}: {other}"),
        })
    })
}

fn certificates(path: &Path) -> Result<String> {
    files::require(path)
        .and_then(|pem| parse_certificates(&pem).map(|_| pem).map_err(|e| e.in_file(path)))
        .map_err(|e| StoreError::Broken(e.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_get_a_scheme_and_port_and_never_lose_tls() {
        let (plain, tls) = (EtcdSettings::default(), EtcdSettings { ca: Some("ca".into()), ..Default::default() });
        assert_eq!(plain.url("etcd-1").unwrap(), "http://etcd-1:2379");
        assert_eq!(plain.url("HTTP://[::1]:9/").unwrap(), "http://[::1]:9");
        assert_eq!(tls.url("etcd-1:9").unwrap(), "https://etcd-1:9");
        assert!(tls.url("http://etcd-1").is_err());
        for text in ["https://etcd-1", "ftp://a", "http://a/v3", "a b", "a:port"] {
            assert!(plain.url(text).is_err(), "{text}");
        }
    }
}
