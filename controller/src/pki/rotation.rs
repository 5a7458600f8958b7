//! Replaces the CA in a controller's directory.
//!
//! The old CA signs the new one, and every certificate carries that signature. So whoever trusts only the old one still
//! believes the controllers, and can renew: a renewal needs the holder's key, and not a certificate that is trusted.

use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use leasehand_transport::{CredentialsError, files, fingerprint, parse_certificates};

use super::directory::{CA_FILE, CA_KEY_FILE, CLUSTER_FILE, CROSS_FILE, Directory};
use super::{Authority, PkiError, Result};

/// How many cross-signed CA certificates are kept. A host or user that has been offline for this many rotations can
/// still verify the controllers.
const MAX_CROSS_CERTIFICATES: usize = 3;
const PEM_END: &str = "-----END CERTIFICATE-----";

/// Makes a new CA, which signs from the next start on. The old one stays trusted. Returns the new one's fingerprint.
pub fn rotate(dir: &Path) -> Result<String> {
    let (authority, Directory { ca_pem, cross_pem, .. }) = (Authority::open(dir)?, Directory::read(dir)?);
    if blocks(&ca_pem).count() > 1 {
        return Err(PkiError::Rotation("a rotation is under way; finish it with `leasehand ca retire`"));
    }
    let (certificate, cross_certificate, key) = authority.successor()?;
    let cross_certificates: String =
        blocks(&cross_certificate).chain(blocks(&cross_pem)).take(MAX_CROSS_CERTIFICATES).collect();
    // The key decides which CA signs, so it goes last. After a crash before that, `retire` undoes the rotation.
    replace(dir, CROSS_FILE, &cross_certificates)?;
    replace(dir, CA_FILE, &(certificate + &ca_pem))?;
    replace(dir, CA_KEY_FILE, &key.serialize_pem())?;
    Ok(Authority::open(dir)?.ca_fingerprint().to_owned())
}

/// Trusts only the CA that signs, from the next start on. Returns its fingerprint.
pub fn retire(dir: &Path) -> Result<String> {
    let authority = Authority::open(dir)?;
    if blocks(authority.ca_pem()).count() == 1 {
        return Err(PkiError::Rotation("only one CA is trusted; make the next with `leasehand ca rotate`"));
    }
    let signs =
        |pem: &String| parse_certificates(pem).is_ok_and(|ca| fingerprint(&ca[0]) == authority.ca_fingerprint());
    replace(dir, CA_FILE, &blocks(authority.ca_pem()).filter(signs).collect::<String>())?;
    Ok(authority.ca_fingerprint().to_owned())
}

/// Under sudo, the file must stay readable by the account that the controller runs as.
fn replace(dir: &Path, name: &str, text: &str) -> Result<()> {
    let path = dir.join(name);
    files::replace(&path, text)?;
    let handed = std::fs::metadata(dir.join(CLUSTER_FILE)).and_then(|owned| lchown(&path, Some(owned.uid()), None));
    Ok(handed.map_err(|cause| CredentialsError::Io { action: "set the owner of", path, cause })?)
}

fn blocks(pem: &str) -> impl Iterator<Item = String> {
    pem.split_inclusive(PEM_END).filter(|block| block.ends_with(PEM_END)).map(|block| format!("{}\n", block.trim()))
}
