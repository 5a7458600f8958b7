//! A private key, which never leaves the machine that made it.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use rcgen::{CertificateParams, KeyPair, PublicKeyData};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};

use crate::{CredentialsError, files, fingerprint};

pub(crate) const KEY_FILE: &str = "key.pem";

/// A private key. Its `Debug` form shows only the fingerprint.
#[derive(Clone)]
pub struct PrivateKey(Arc<KeyPair>);

impl PrivateKey {
    /// Reads `key.pem`, or makes it. Saving the key before enrolling lets an interrupted enrolment be repeated.
    pub fn load_or_create(dir: &Path) -> Result<Self, CredentialsError> {
        let path = dir.join(KEY_FILE);
        if !path.exists() {
            files::create_dir(dir)?;
            // If another process wins the race to create it, both go on with the winner's key.
            files::create(&path, &Self::generate()?.to_pem())?;
        }
        Self::read(&path)
    }

    /// Makes a new P-256 key.
    pub fn generate() -> Result<Self, CredentialsError> {
        let pair = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
        Ok(Self(Arc::new(pair.map_err(|e| CredentialsError::Invalid(format!("cannot make a key: {e}")))?)))
    }

    pub(crate) fn read(path: &Path) -> Result<Self, CredentialsError> {
        Self::from_pem(&files::require(path)?).map_err(|error| error.in_file(path))
    }

    /// Reads what [`to_pem`](Self::to_pem) gave.
    pub fn from_pem(text: &str) -> Result<Self, CredentialsError> {
        let pair = KeyPair::from_pem(text)
            .map_err(|_| CredentialsError::Invalid("it holds no unencrypted PEM private key".into()))?;
        Ok(Self(Arc::new(pair)))
    }

    /// A PKCS #10 request in DER. It proves possession of the key; the controller chooses the name.
    pub fn signing_request(&self) -> Result<Vec<u8>, CredentialsError> {
        let request = CertificateParams::default()
            .serialize_request(&*self.0)
            .map_err(|e| CredentialsError::Invalid(format!("cannot sign a certificate request: {e}")))?;
        Ok(request.der().to_vec())
    }

    /// The SHA-256 of the public key's SubjectPublicKeyInfo, in hex.
    pub fn fingerprint(&self) -> String {
        fingerprint(&self.0.subject_public_key_info())
    }

    /// The secret key, as rustls takes it.
    pub fn to_der(&self) -> PrivateKeyDer<'static> {
        PrivatePkcs8KeyDer::from(self.0.serialize_der()).into()
    }

    /// The secret key, as `key.pem` has it.
    pub fn to_pem(&self) -> String {
        self.0.serialize_pem()
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PrivateKey").field(&self.fingerprint()).finish()
    }
}
