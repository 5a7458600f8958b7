//! A stand-in for an OpenID Connect provider: keys that sign tokens, and a server that publishes them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::Response;
use leasehand_tests::receiver::HttpReceiver;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

/// The `iss` of a provider whose keys are given as a file. Nothing is fetched from it.
pub const URL: &str = "https://id.invalid";

/// One signing key of a provider.
pub struct Signer {
    id: String,
    url: String,
    key: EcdsaKeyPair,
}

impl Signer {
    pub fn new(url: &str, id: &str) -> Signer {
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        Signer { id: id.into(), url: url.into(), key }
    }

    pub fn jwks(&self) -> Value {
        let (x, y) = self.key.public_key().as_ref()[1..].split_at(32);
        json!({"keys": [{"kty": "EC", "crv": "P-256", "kid": self.id, "x": encode(x), "y": encode(y)}]})
    }

    /// A good token that is like no other, with these claims added or changed.
    pub fn token(&self, changes: &Value) -> String {
        let message = self.message("ES256", changes);
        format!("{message}.{}", encode(self.key.sign(&SystemRandom::new(), message.as_bytes()).unwrap()))
    }

    /// A token for a member of one group, whose name is their subject.
    pub fn token_of(&self, subject: &str, group: &str) -> String {
        self.token(&json!({"sub": subject, "groups": [group]}))
    }

    /// The header and claims of a token.
    pub fn message(&self, algorithm: &str, changes: &Value) -> String {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let mut claims = json!({
            "iss": self.url, "aud": "leasehand", "sub": "ann", "groups": ["sre"], "iat": now(), "exp": now() + 3600,
            "jti": SERIAL.fetch_add(1, Ordering::Relaxed).to_string(),
        });
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        format!("{}.{}", encode(json!({"alg": algorithm, "kid": self.id}).to_string()), encode(claims.to_string()))
    }

    /// Has the server answer discovery, and give this key as its only one.
    pub fn publish(&self, server: &HttpReceiver) {
        let (discovery, jwks) = (json!({"issuer": self.url, "jwks_uri": format!("{}/keys", self.url)}), self.jwks());
        server.respond(move |request| {
            Response::new(if request.path == "/keys" { &jwks } else { &discovery }.to_string())
        });
    }
}

/// Serves what a plain server does over TLS, with a certificate from an authority of its own.
pub struct TlsFront {
    pub url: String,
    /// That authority's certificate, as PEM text.
    pub ca: String,
    _server: JoinSet<()>,
}

impl TlsFront {
    pub async fn start(behind: &HttpReceiver) -> TlsFront {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "the provider's authority");
        let ca = CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate().unwrap()).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        let certificate = CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &ca).unwrap();
        let config = ServerConfig::builder_with_provider(leasehand_transport::crypto_provider());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = config.with_single_cert(vec![certificate.into()], key.serialize_der().try_into().unwrap());
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));

        let (listener, mut server) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), JoinSet::new());
        let url = format!("https://{}", listener.local_addr().unwrap());
        let behind = behind.url("").replace("http://", "");
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let (handshake, behind) = (acceptor.accept(stream), behind.clone());
                connections.spawn(async move {
                    tokio::io::copy_bidirectional(&mut handshake.await?, &mut TcpStream::connect(behind).await?).await
                });
            }
        });
        TlsFront { url, ca: ca.pem(), _server: server }
    }
}

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}
