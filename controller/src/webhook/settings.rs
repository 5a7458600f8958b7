//! What the webhook is started with, and the checks that find a mistake before the first post does.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use leasehand_model::request::Emission;
use leasehand_model::template;
use leasehand_transport::crypto_provider;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::pki::TlsHandle;

const TOKEN_BYTES: std::ops::RangeInclusive<usize> = 16..=1_024;
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The settings of the HTTPS endpoint that takes events.
#[derive(Clone, Debug)]
pub struct WebhookSettings {
    /// The host and port to listen on.
    pub listen: String,
    /// Holds the secret that each post must carry, or be signed with.
    pub token_file: PathBuf,
    /// The template that makes a post's tag from its `body`, `path` and `event_type`.
    pub tag: Option<String>,
    /// PEM files with a certificate chain and its key. The default is the controller's own certificate.
    pub certificate: Option<(PathBuf, PathBuf)>,
}

impl WebhookSettings {
    /// Without a port, it would get the default one, which is the controller's own.
    pub(super) fn address(&self) -> Result<&str> {
        let address = self.listen.trim();
        let has_port = address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        ensure!(has_port, "--webhook needs a host and a port, such as 0.0.0.0:7411");
        Ok(address)
    }

    pub(super) fn token(&self) -> Result<String> {
        let token = read("--webhook-token-file", &self.token_file)?;
        ensure!(
            TOKEN_BYTES.contains(&token.len()) && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "--webhook-token-file: {} must hold one word of at least {} and at most {} ASCII characters; make one with \
             `openssl rand -hex 32`",
            self.token_file.display(),
            TOKEN_BYTES.start(),
            TOKEN_BYTES.end(),
        );
        Ok(token)
    }

    pub(super) fn template(&self) -> Result<Option<String>> {
        let Some(text) = self.tag.as_deref().map(str::trim) else { return Ok(None) };
        template::check(text, &["body", "path", "event_type"]).context("--webhook-tag")?;
        // Whatever a post adds, the tag begins with the text before the template's first expression.
        let tag = match text.split_once('{').filter(|_| template::is_template(text)) {
            Some((fixed, _)) => format!("{fixed}x"),
            None => text.to_owned(),
        };
        Emission { tag, ..Default::default() }.event().context("--webhook-tag")?;
        Ok(Some(text.to_owned()))
    }

    pub(super) fn tls(&self, own: TlsHandle) -> Result<Arc<ServerConfig>> {
        let builder = ServerConfig::builder_with_provider(crypto_provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_no_client_auth();
        let mut config = match &self.certificate {
            None => builder.with_cert_resolver(Arc::new(own)),
            Some((chain_file, key_file)) => {
                let (chain, key) = (read("--webhook-cert", chain_file)?, read("--webhook-key", key_file)?);
                let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<Vec<_>, _>>();
                let chain = chain.ok().filter(|chain| !chain.is_empty());
                let chain = chain
                    .with_context(|| format!("--webhook-cert: {} holds no PEM certificate", chain_file.display()))?;
                let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
                    .map_err(|_| anyhow!("--webhook-key: {} holds no unencrypted PEM key", key_file.display()))?;
                builder.with_single_cert(chain, key).context("--webhook-cert and --webhook-key do not go together")?
            }
        };
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }
}

fn read(flag: &str, path: &Path) -> Result<String> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text));
    read.with_context(|| format!("{flag}: cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
}
