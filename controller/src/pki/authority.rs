//! Issues certificates, and signs what only controllers may vouch for.

use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::hmac;
use leasehand_transport::{
    BACKDATE, CONTROLLER_NAME, Credentials, CredentialsError, Identity, Kind, PrivateKey, fingerprint,
    parse_certificates,
};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SubjectPublicKeyInfo,
};
use rustls::pki_types::DnsName;
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::prelude::FromDer;

use super::directory::{CA_FILE, Cluster, Directory};
use super::{PkiError, Result, Vault};

const DAY: u64 = 24 * 60 * 60;
const CA_LIFETIME: Duration = Duration::from_secs(30 * 365 * DAY);
const OWN_LIFETIME: Duration = Duration::from_secs(30 * DAY);
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_NAME_BYTES: usize = 253;

/// The cluster's certificate authority, and the key that its controllers share.
///
/// It is read once from the controller's directory and never changes, so a CA rotation takes effect at the next start.
/// To issue a certificate, verify the signing request with [`inspect`](Self::inspect) and pass the result to
/// [`issue`](Self::issue). Neither decides who deserves one: the caller must have authorised the name.
pub struct Authority {
    cluster: Cluster,
    ca_pem: String,
    ca_fingerprint: String,
    trust: String,
    cross_pem: String,
    issuer: Issuer<'static, KeyPair>,
    cluster_key: hmac::Key,
    vault: Vault,
}

/// A public key whose holder has proved that it has the private one.
#[derive(Debug)]
pub struct Request {
    /// The key's fingerprint.
    pub key: String,
    public_key: SubjectPublicKeyInfo,
}

impl Authority {
    /// Reads a directory that [`init`](super::init) made.
    pub fn open(dir: &Path) -> Result<Self> {
        Self::new(dir, Directory::read(dir)?)
    }

    pub(super) fn new(
        dir: &Path,
        Directory { cluster, ca_pem, cross_pem, ca_key, cluster_key }: Directory,
    ) -> Result<Self> {
        let damaged = |reason: String| CredentialsError::Damaged { path: dir.join(CA_FILE), reason };
        // While a CA is rotated the file lists several, and the one that signs is the one whose key is here.
        let public_key = ca_key.subject_public_key_info();
        let trusted = parse_certificates(&ca_pem).map_err(|e| damaged(e.to_string()))?;
        let trust = fingerprint(&Vec::from_iter(trusted.iter().flat_map(|der| der.iter().copied())))[..16].to_owned();
        let ca = trusted
            .into_iter()
            .find(|der| x509_parser::parse_x509_certificate(der).is_ok_and(|(_, ca)| ca.public_key().raw == public_key))
            .ok_or_else(|| damaged("none of its certificates belongs to ca.key".into()))?;
        Ok(Self {
            cluster,
            ca_pem,
            ca_fingerprint: fingerprint(&ca),
            trust,
            cross_pem,
            issuer: Issuer::from_ca_cert_der(&ca, ca_key).map_err(|e| damaged(e.to_string()))?,
            cluster_key: hmac::Key::new(hmac::HMAC_SHA256, &cluster_key),
            vault: Vault::new(&cluster_key).map_err(|_| PkiError::SecretsKey)?,
        })
    }

    /// The random id that tells this cluster's store and blobs from another's.
    pub fn cluster_id(&self) -> &str {
        &self.cluster.id
    }

    /// The fingerprint of the key in the admin profile that `init` wrote.
    pub fn admin_key(&self) -> &str {
        &self.cluster.admin_key
    }

    /// The key of the secrets.
    pub fn vault(&self) -> &Vault {
        &self.vault
    }

    /// Every CA that the cluster trusts.
    pub fn ca_pem(&self) -> &str {
        &self.ca_pem
    }

    /// The fingerprint of the signing CA's certificate, which join tokens pin.
    pub fn ca_fingerprint(&self) -> &str {
        &self.ca_fingerprint
    }

    /// Whether a certificate came with another list of CAs than today's, so that its holder should renew it now.
    pub fn outdates(&self, holder: &Identity) -> bool {
        holder.trust != self.trust
    }

    /// Makes the next CA. Returns its certificate, the same as this CA signs it, and its key.
    pub(super) fn successor(&self) -> Result<(String, String, KeyPair)> {
        let (mut params, key) = ca_params(&self.cluster.id)?;
        let own = params.self_signed(&key).map_err(cannot_issue)?.pem();
        params.serial_number = Some(random::<16>()?.to_vec().into());
        params.use_authority_key_identifier_extension = true;
        Ok((own, params.signed_by(&key, &self.issuer).map_err(cannot_issue)?.pem(), key))
    }

    /// Makes a fresh key and a 30-day certificate with which this controller serves, and dials the others.
    pub fn own_credentials(&self, extra_sans: &[String]) -> Result<Credentials> {
        let mut sans = Vec::from([CONTROLLER_NAME, "localhost", "127.0.0.1", "::1"].map(String::from));
        for san in self.cluster.sans.iter().chain(extra_sans) {
            let san = checked_san(san)?;
            if !sans.contains(&san) {
                sans.push(san);
            }
        }
        let key = PrivateKey::generate()?;
        let request = self.inspect(&key.signing_request()?)?;
        let certificate = self.certify(&request, Kind::Controller, CONTROLLER_NAME, OWN_LIFETIME, sans)?;
        Ok(Credentials::new(key, &certificate, &self.ca_pem, Vec::new())?)
    }

    /// Verifies a PKCS #10 request in DER, and keeps nothing of it but the public key.
    pub fn inspect(&self, csr_der: &[u8]) -> Result<Request> {
        let bad = |why: &str| PkiError::BadRequest(why.into());
        if csr_der.len() > MAX_REQUEST_BYTES {
            return Err(bad("it is larger than 8 KiB"));
        }
        let (_, csr) = X509CertificationRequest::from_der(csr_der).map_err(|_| bad("it is not PKCS #10 in DER"))?;
        csr.verify_signature().map_err(|_| bad("it is not signed by its own key"))?;
        let public_key = SubjectPublicKeyInfo::from_der(csr.certification_request_info.subject_pki.raw)
            .map_err(|_| bad("its kind of key is not supported; use P-256"))?;
        Ok(Request { key: fingerprint(&public_key.subject_public_key_info()), public_key })
    }

    /// Issues a certificate in PEM. Only a controller's can serve.
    pub fn issue(&self, request: &Request, kind: Kind, name: &str, lifetime: Duration) -> Result<String> {
        self.certify(request, kind, name, lifetime, Vec::new())
    }

    fn certify(
        &self,
        request: &Request,
        kind: Kind,
        name: &str,
        lifetime: Duration,
        sans: Vec<String>,
    ) -> Result<String> {
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(PkiError::Issue(format!("a name has 1 to {MAX_NAME_BYTES} bytes, not {}", name.len())));
        }
        let mut params = dated(name, sans, lifetime)?;
        params.distinguished_name.push(DnType::OrganizationalUnitName, kind.as_str());
        params.distinguished_name.push(DnType::OrganizationName, self.trust.as_str());
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        if kind == Kind::Controller {
            params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
        }
        Ok(params.signed_by(&request.public_key, &self.issuer).map_err(cannot_issue)?.pem() + &self.cross_pem)
    }

    /// An HMAC-SHA-256 tag that any controller of this cluster can check.
    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        hmac::sign(&self.cluster_key, message).as_ref().to_vec()
    }

    /// Checks a tag from [`sign`](Self::sign), in constant time.
    pub fn verify(&self, message: &[u8], tag: &[u8]) -> bool {
        hmac::verify(&self.cluster_key, message, tag).is_ok()
    }
}

/// Makes a CA's certificate, in PEM, and its key.
pub(super) fn new_ca(cluster_id: &str) -> Result<(String, KeyPair)> {
    let (params, key) = ca_params(cluster_id)?;
    Ok((params.self_signed(&key).map_err(cannot_issue)?.pem(), key))
}

/// Each CA has a name of its own, and may sign the next.
fn ca_params(cluster_id: &str) -> Result<(CertificateParams, KeyPair)> {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(cannot_issue)?;
    let mut params =
        dated(&format!("Leasehand CA {cluster_id} {}", hex::encode(random::<4>()?)), Vec::new(), CA_LIFETIME)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok((params, key))
}

fn dated(name: &str, sans: Vec<String>, lifetime: Duration) -> Result<CertificateParams> {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let now = rcgen::date_time_ymd(1970, 1, 1) + since_epoch;
    let mut params = CertificateParams::new(sans).map_err(cannot_issue)?;
    params.not_before = now - BACKDATE;
    params.not_after = now + lifetime.min(CA_LIFETIME);
    // By default rcgen derives the serial number from the key. A renewal keeps the key, and would repeat the number, so
    // it is random instead.
    params.serial_number = Some(random::<16>()?.to_vec().into());
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

pub(super) fn checked_san(text: &str) -> Result<String> {
    let san = text.trim().to_ascii_lowercase();
    if let Ok(ip) = san.trim_matches(['[', ']']).parse::<IpAddr>() {
        return Ok(ip.to_string());
    }
    DnsName::try_from(san.strip_prefix("*.").unwrap_or(&san)).map_err(|_| PkiError::BadSan(text.into()))?;
    Ok(san.trim_end_matches('.').into())
}

pub(super) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| PkiError::Issue("the system has no randomness to give".into()))?;
    Ok(bytes)
}

fn cannot_issue(error: rcgen::Error) -> PkiError {
    PkiError::Issue(error.to_string())
}
