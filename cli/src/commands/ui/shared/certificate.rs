//! The dashboard's certificate. Sessions are in memory, so a renewed one is taken without a restart.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use leasehand_transport::{crypto_provider, files};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::exit::Failure;

pub struct Certificate {
    paths: [PathBuf; 2],
    current: Mutex<Loaded>,
}

struct Loaded {
    /// What reading the files last gave, whether or not that could be used.
    texts: Result<[String; 2], String>,
    key: Arc<CertifiedKey>,
}

impl Certificate {
    pub fn read(chain: PathBuf, key: PathBuf) -> Result<Certificate, Failure> {
        let paths = [chain, key];
        let texts = read(&paths).map_err(Failure::invalid)?;
        let key = parse(&paths, &texts)?;
        Ok(Certificate { paths, current: Mutex::new(Loaded { texts: Ok(texts), key }) })
    }

    /// Takes the files' content if that has changed. It fails once for each content that cannot be used.
    pub fn reload(&self) -> Result<(), Failure> {
        let (texts, mut current) = (read(&self.paths), self.current());
        if texts != current.texts {
            current.texts = texts.clone();
            current.key = parse(&self.paths, &texts.map_err(Failure::invalid)?)?;
        }
        Ok(())
    }

    /// Whether it is valid for this name or address.
    pub fn is_for(&self, host: &str) -> bool {
        let key = self.current().key.clone();
        let parsed = key.end_entity_cert().ok().and_then(|der| ParsedCertificate::try_from(der).ok());
        let name = ServerName::try_from(host.trim_matches(['[', ']'])).ok();
        parsed.zip(name).is_some_and(|(parsed, name)| rustls::client::verify_server_name(&parsed, &name).is_ok())
    }

    pub fn server_config(self: Arc<Self>) -> Result<Arc<ServerConfig>, Failure> {
        let builder =
            ServerConfig::builder_with_provider(crypto_provider()).with_protocol_versions(&[&rustls::version::TLS13]);
        let mut config = builder.map_err(Failure::internal)?.with_no_client_auth().with_cert_resolver(self);
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }

    fn current(&self) -> MutexGuard<'_, Loaded> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current().key.clone())
    }
}

/// It leaves out the key's text.
impl std::fmt::Debug for Certificate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Certificate").field(&self.paths).finish()
    }
}

fn read([chain, key]: &[PathBuf; 2]) -> Result<[String; 2], String> {
    let read = |flag: &str, path: &Path| files::require(path).map_err(|error| format!("{flag}: {error}"));
    Ok([read("--cert", chain)?, read("--key", key)?])
}

fn parse([chain_path, key_path]: &[PathBuf; 2], [chain, key]: &[String; 2]) -> Result<Arc<CertifiedKey>, Failure> {
    let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    let chain = chain.filter(|chain| !chain.is_empty());
    let chain = chain
        .ok_or_else(|| Failure::invalid(format_args!("--cert: {} holds no PEM certificate", chain_path.display())))?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes());
    let key =
        key.map_err(|_| Failure::invalid(format_args!("--key: {} holds no unencrypted PEM key", key_path.display())))?;
    let certified = CertifiedKey::from_der(chain, key, &crypto_provider());
    certified
        .map(Arc::new)
        .map_err(|error| Failure::invalid(format_args!("--cert and --key do not go together: {error}")))
}
