//! An identity with the CAs that it trusts, and the directory of plain PEM files that holds them.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::time::SystemTime;

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};

use crate::key::KEY_FILE;
use crate::{CredentialsError, Identity, PrivateKey, files};

const CA_FILE: &str = "ca.pem";
const CERTIFICATE_FILE: &str = "cert.pem";
const PROFILE_FILE: &str = "profile.toml";
const FORMAT: u32 = 1;

/// A key, its certificate, the cluster's CAs and the controllers' addresses.
///
/// On disk these are `key.pem`, `cert.pem`, `ca.pem` and `profile.toml`, so any gRPC client can use a profile.
#[derive(Clone)]
pub struct Credentials {
    /// The addresses to try.
    pub controllers: Vec<String>,
    key: PrivateKey,
    identity: Identity,
    chain: Vec<CertificateDer<'static>>,
    certificate_pem: String,
    authorities: Vec<CertificateDer<'static>>,
    ca_pem: String,
}

#[derive(Serialize, Deserialize)]
struct Profile {
    format: u32,
    #[serde(default)]
    controllers: Vec<String>,
}

impl Credentials {
    /// Puts a key together with the certificate that was issued for it.
    pub fn new(
        key: PrivateKey,
        cert_pem: &str,
        ca_pem: &str,
        controllers: Vec<String>,
    ) -> Result<Self, CredentialsError> {
        let authorities = parse_certificates(ca_pem)?;
        let chain = parse_certificates(cert_pem)?;
        let identity = Identity::from_der(&chain[0])?;
        if identity.key != key.fingerprint() {
            return Err(CredentialsError::Invalid("the certificate was issued for another key".into()));
        }
        let (certificate_pem, ca_pem) = (cert_pem.into(), ca_pem.into());
        Ok(Self { controllers, key, identity, chain, certificate_pem, authorities, ca_pem })
    }

    /// Reads a directory. One without a certificate gives [`CredentialsError::Missing`].
    pub fn load(dir: &Path) -> Result<Self, CredentialsError> {
        let profile = files::read_versioned::<Profile>(&dir.join(PROFILE_FILE), FORMAT)?;
        let cert_pem =
            files::read(&dir.join(CERTIFICATE_FILE))?.ok_or_else(|| CredentialsError::Missing(dir.into()))?;
        let ca_pem = files::require(&dir.join(CA_FILE))?;
        parse_certificates(&ca_pem).map_err(|e| e.in_file(dir.join(CA_FILE)))?;
        let key = PrivateKey::read(&dir.join(KEY_FILE))?;
        Self::new(key, &cert_pem, &ca_pem, profile.map(|p| p.controllers).unwrap_or_default())
            .map_err(|e| e.in_file(dir.join(CERTIFICATE_FILE)))
    }

    /// A warning if other users can read the key in this directory.
    pub fn exposure(dir: &Path) -> Option<String> {
        files::exposure(&dir.join(KEY_FILE))
    }

    /// Writes the files that differ, durably.
    ///
    /// The certificate goes last, and a directory without one holds no identity. A crash during a renewal leaves the
    /// old certificate or the new; a crash while the key changes can also leave none, but never a mismatched pair.
    pub fn save(&self, dir: &Path) -> Result<(), CredentialsError> {
        if let Err(newer @ CredentialsError::Newer { .. }) =
            files::read_versioned::<Profile>(&dir.join(PROFILE_FILE), FORMAT)
        {
            return Err(newer);
        }
        let profile = toml::to_string(&Profile { format: FORMAT, controllers: self.controllers.clone() })
            .map_err(|e| CredentialsError::Invalid(e.to_string()))?;
        files::create_dir(dir)?;
        if !PrivateKey::read(&dir.join(KEY_FILE)).is_ok_and(|key| key.fingerprint() == self.identity.key) {
            files::remove(&dir.join(CERTIFICATE_FILE))?;
            files::replace(&dir.join(KEY_FILE), &self.key.to_pem())?;
        }
        for (name, text) in
            [(CA_FILE, &self.ca_pem), (PROFILE_FILE, &profile), (CERTIFICATE_FILE, &self.certificate_pem)]
        {
            let path = dir.join(name);
            if files::read(&path).ok().flatten().as_ref() != Some(text) {
                files::replace(&path, text)?;
            }
        }
        Ok(())
    }

    /// Takes the identity out of a directory, and leaves whatever else that has.
    pub fn remove(dir: &Path) -> Result<(), CredentialsError> {
        [CERTIFICATE_FILE, KEY_FILE].into_iter().try_for_each(|name| files::remove(&dir.join(name)))
    }

    /// Whether a token was traded for them. Such a certificate never renews.
    pub fn is_login(&self) -> bool {
        leasehand_types::syntax::is_login_name(&self.identity.name)
    }

    /// The same key and addresses with a renewed certificate and the current list of CAs.
    pub fn with_certificate(&self, cert_pem: &str, ca_pem: &str) -> Result<Self, CredentialsError> {
        Self::new(self.key.clone(), cert_pem, ca_pem, self.controllers.clone())
    }

    /// Who the certificate names.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// From the real time of issue to expiry.
    pub fn validity(&self) -> Range<SystemTime> {
        self.identity.issued..self.identity.expires
    }

    /// The middle of the certificate's real lifetime.
    pub fn renewal_time(&self) -> SystemTime {
        let Range { start, end } = self.validity();
        start + end.duration_since(start).unwrap_or_default() / 2
    }

    /// Whether half of the certificate's real lifetime has passed.
    pub fn renewal_due(&self, now: SystemTime) -> bool {
        now >= self.renewal_time()
    }

    /// A request in DER for a new certificate for the same key.
    pub fn signing_request(&self) -> Result<Vec<u8>, CredentialsError> {
        self.key.signing_request()
    }

    /// The private key.
    pub fn key(&self) -> &PrivateKey {
        &self.key
    }

    /// The certificate, and then those that lead to it from the cluster's earlier CAs.
    pub fn chain(&self) -> &[CertificateDer<'static>] {
        &self.chain
    }

    /// The certificates of the trusted CAs.
    pub fn authorities(&self) -> &[CertificateDer<'static>] {
        &self.authorities
    }

    /// The trusted CAs, as rustls takes them.
    pub fn roots(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.authorities.iter().cloned());
        roots
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials")
            .field("identity", &self.identity)
            .field("controllers", &self.controllers)
            .finish_non_exhaustive()
    }
}

/// Reads one or more certificates from PEM text.
pub fn parse_certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, CredentialsError> {
    let certificates =
        CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    if certificates.is_empty() || certificates.iter().any(|der| x509_parser::parse_x509_certificate(der).is_err()) {
        return Err(CredentialsError::Invalid("expected whole PEM certificates (-----BEGIN CERTIFICATE-----)".into()));
    }
    Ok(certificates)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;
    use std::time::{Duration, UNIX_EPOCH};

    use rcgen::{CertificateParams, DnType, KeyPair, date_time_ymd};

    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    /// Issued on day 1 of the epoch, and expiring on day 11.
    fn credentials(name: &str) -> Credentials {
        let key = PrivateKey::generate().unwrap();
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.distinguished_name.push(DnType::OrganizationalUnitName, "host");
        (params.not_before, params.not_after) = (date_time_ymd(1970, 1, 1), date_time_ymd(1970, 1, 12));
        let pem = params.self_signed(&KeyPair::from_pem(&key.to_pem()).unwrap()).unwrap().pem();
        Credentials::new(key, &pem, &pem, vec!["a:1".into()]).unwrap()
    }

    #[test]
    fn a_saved_identity_is_private_and_replaces_the_one_before() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("new/profile");
        credentials("old").save(&dir).unwrap();
        let new = credentials("new");
        new.save(&dir).unwrap();
        let loaded = Credentials::load(&dir).unwrap();
        assert_eq!((loaded.identity(), &loaded.controllers), (new.identity(), &new.controllers));
        let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert_eq!((mode(&dir), mode(&dir.join(KEY_FILE))), (0o700, 0o600));
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 4);
    }

    #[test]
    fn files_saved_by_a_windows_editor_still_load() {
        let dir = tempfile::tempdir().unwrap();
        credentials("web-1").save(dir.path()).unwrap();
        for name in [CA_FILE, CERTIFICATE_FILE, KEY_FILE, PROFILE_FILE] {
            let path = dir.path().join(name);
            fs::write(&path, format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"))).unwrap();
        }
        assert_eq!(Credentials::load(dir.path()).unwrap().identity().name, "web-1");
    }

    #[test]
    fn a_damaged_file_is_named() {
        for name in [CA_FILE, CERTIFICATE_FILE, KEY_FILE, PROFILE_FILE] {
            let dir = tempfile::tempdir().unwrap();
            credentials("web-1").save(dir.path()).unwrap();
            fs::write(dir.path().join(name), "-----BEGIN").unwrap();
            let error = Credentials::load(dir.path()).unwrap_err();
            assert!(matches!(&error, CredentialsError::Damaged { path, .. } if path.ends_with(name)), "{error}");
        }
    }

    #[test]
    fn a_newer_profile_is_refused_untouched() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(PROFILE_FILE), "format = 2\ncontrollers = 7\n").unwrap();
        assert!(matches!(Credentials::load(dir.path()), Err(CredentialsError::Newer { found: 2, .. })));
        assert!(matches!(credentials("a").save(dir.path()), Err(CredentialsError::Newer { .. })));
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_key_alone_is_kept_but_is_no_identity() {
        let dir = tempfile::tempdir().unwrap();
        let key = PrivateKey::load_or_create(dir.path()).unwrap();
        assert_eq!(PrivateKey::load_or_create(dir.path()).unwrap().fingerprint(), key.fingerprint());
        assert!(matches!(Credentials::load(dir.path()), Err(CredentialsError::Missing(_))));
    }

    #[test]
    fn a_certificate_for_another_key_is_refused() {
        let other = credentials("b");
        let error = credentials("a").with_certificate(&other.certificate_pem, &other.ca_pem).unwrap_err();
        assert!(error.to_string().contains("another key"));
    }

    #[test]
    fn renewal_is_due_after_half_of_the_real_lifetime() {
        let credentials = credentials("a");
        assert_eq!(credentials.validity(), UNIX_EPOCH + DAY..UNIX_EPOCH + 11 * DAY);
        assert!(!credentials.renewal_due(UNIX_EPOCH + 6 * DAY - Duration::from_secs(1)));
        assert!(credentials.renewal_due(UNIX_EPOCH + 6 * DAY));
    }
}
