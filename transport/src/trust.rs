//! Whom a client believes and what it shows in return, as a TLS configuration.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use crate::{Credentials, JoinToken, LoginLink, fingerprint};

/// The name in every controller's certificate. Clients check this name and not the address that they dialled, so a
/// controller can move, or sit behind a TCP load balancer, without a new certificate.
pub const CONTROLLER_NAME: &str = "controller.leasehand.internal";

/// How the two ends of a connection know each other.
#[derive(Clone, Copy, Debug)]
pub enum Trust<'a> {
    /// Verify the controller, and show our certificate.
    Mutual(&'a Credentials),
    /// Verify the controller and show nothing, which is how an expired certificate is renewed.
    Anonymous(&'a Credentials),
    /// Verify the controller against the CA that a token names, and show nothing, which is how a host enrols.
    Pinned(&'a JoinToken),
    /// The same with the CA that a link names, which is how a user signs in.
    Linked(&'a LoginLink),
}

impl Trust<'_> {
    pub(crate) fn client_config(self) -> Result<ClientConfig, Error> {
        let provider = match self {
            #[cfg(feature = "ring")]
            Self::Mutual(own) if matches!(own.identity().kind, crate::Kind::User | crate::Kind::Play) => {
                quick_provider()
            }
            _ => crypto_provider(),
        };
        let algorithms = provider.signature_verification_algorithms;
        let builder =
            ClientConfig::builder_with_provider(provider).with_protocol_versions(&[&rustls::version::TLS13])?;
        let mut config = match self {
            Self::Mutual(own) => builder
                .with_root_certificates(own.roots())
                .with_client_auth_cert(own.chain().to_vec(), own.key().to_der())?,
            Self::Anonymous(own) => builder.with_root_certificates(own.roots()).with_no_client_auth(),
            Self::Pinned(JoinToken { ca, .. }) | Self::Linked(LoginLink { ca, .. }) => builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(PinnedCa { fingerprint: ca.clone(), algorithms }))
                .with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        config.resumption = Resumption::disabled();
        Ok(config)
    }
}

/// The cryptography of controllers and agents. Its key exchange is the post-quantum hybrid X25519MLKEM768.
#[cfg(feature = "aws-lc-rs")]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    use rustls::crypto::aws_lc_rs::{default_provider, kx_group};

    // A client makes a key for the first group that is no hybrid too, and one of P-384 costs more than all the rest.
    let kx_groups = vec![kx_group::X25519MLKEM768, kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
    Arc::new(CryptoProvider { kx_groups, ..default_provider() })
}

#[cfg(not(feature = "aws-lc-rs"))]
pub use quick_provider as crypto_provider;

/// The cryptography of a user's command. aws-lc spends about 40 ms gathering entropy in each new process, which is
/// several times a whole command.
#[expect(deprecated, reason = "it exchanges keys by X25519 alone, as the manual says")]
#[cfg(feature = "ring")]
pub fn quick_provider() -> Arc<CryptoProvider> {
    use rustls::crypto::ring;

    // Its first choice would be P-384, which alone takes a millisecond or two.
    Arc::new(CryptoProvider { kx_groups: vec![ring::kx_group::X25519], ..ring::default_provider() })
}

/// Finds the pinned CA in the chain that the server sent, and then verifies as if it were the only root.
#[derive(Debug)]
struct PinnedCa {
    fingerprint: String,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinnedCa {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let ca = chain.iter().find(|ca| fingerprint(ca) == self.fingerprint).ok_or(CertificateError::UnknownIssuer)?;
        let mut roots = RootCertStore::empty();
        roots.add(ca.clone())?;
        // The CA's certificate is public, so sending it proves nothing: the server's own must be signed by it.
        let certificate = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&certificate, &roots, chain, now, self.algorithms.all)?;
        verify_server_name(&certificate, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
