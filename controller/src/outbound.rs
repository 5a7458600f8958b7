//! How a controller calls out over HTTP. No redirect is followed, so it connects only where an admin said.

use std::error::Error;
use std::time::Duration;

use reqwest::{Certificate, Client, Proxy, redirect};

const CONNECT_WITHIN: Duration = Duration::from_secs(10);

/// Whom to trust, and through which proxy to connect.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Route {
    ca: String,
    proxy: String,
    uses_tls: bool,
}

impl Route {
    /// `ca` is PEM text, or empty for the system's authorities. `proxy` is a URL, or empty for none.
    pub fn new(ca: &str, proxy: &str, is_https: bool) -> Route {
        Route {
            ca: ca.to_owned(),
            proxy: proxy.to_owned(),
            uses_tls: is_https || proxy.to_lowercase().starts_with("https"),
        }
    }

    /// It may read the system's certificates, which blocks.
    pub fn client(&self) -> Result<Client, String> {
        let failed = |what: &str, error: reqwest::Error| format!("{what}: {}", with_causes(&error));
        let mut builder = Client::builder()
            .user_agent(concat!("leasehand/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_WITHIN)
            .no_proxy();
        // Plain HTTP must work on a machine that has no certificates at all.
        if !self.ca.is_empty() || !self.uses_tls {
            let certificates = Certificate::from_pem_bundle(self.ca.as_bytes());
            builder = builder.tls_certs_only(certificates.map_err(|error| failed("`ca`", error))?);
        }
        if !self.proxy.is_empty() {
            builder = builder.proxy(Proxy::all(&self.proxy).map_err(|error| failed("`proxy`", error))?);
        }
        builder.build().map_err(|error| failed("cannot load the certificates to trust", error))
    }
}

/// An error with its causes, since the outermost seldom says more than that a request failed.
pub fn with_causes(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text += &format!(": {cause}");
        }
    }
    text
}
