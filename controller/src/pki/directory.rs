//! The files that make a directory a controller's: written once by `init`, and the same on every controller.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use leasehand_transport::{Credentials, CredentialsError, DEFAULT_PORT, Kind, PrivateKey, files};
use rcgen::KeyPair;
use serde::{Deserialize, Serialize};

use super::authority::{self, Authority};
use super::{PkiError, Result};

pub(super) const CA_FILE: &str = "ca.pem";
pub(super) const CROSS_FILE: &str = "cross.pem";
pub(super) const CA_KEY_FILE: &str = "ca.key";
const CLUSTER_KEY_FILE: &str = "cluster.key";
pub(super) const CLUSTER_FILE: &str = "cluster.toml";
const ADMIN: &str = "admin";
const ADMIN_LIFETIME: Duration = Duration::from_secs(30 * 24 * 60 * 60);
const MAX_ADMIN_ADDRESSES: usize = 16;
const FORMAT: u32 = 1;

/// What a controller's directory holds.
pub(super) struct Directory {
    pub cluster: Cluster,
    pub ca_pem: String,
    /// Each of the latest CAs as the one before it signed it; empty before the first rotation.
    pub cross_pem: String,
    pub ca_key: KeyPair,
    pub cluster_key: [u8; 32],
}

/// The content of `cluster.toml`.
#[derive(Serialize, Deserialize)]
pub(super) struct Cluster {
    format: u32,
    pub id: String,
    #[serde(default)]
    pub sans: Vec<String>,
    pub admin_key: String,
}

/// Makes a new cluster's CA, keys and admin profile in `dir`. `sans` are further names for its controllers.
pub fn init(dir: &Path, sans: &[String]) -> Result<()> {
    let sans = sans.iter().map(|san| authority::checked_san(san)).collect::<Result<_>>()?;
    let own = [CLUSTER_FILE, CA_KEY_FILE, CA_FILE, CLUSTER_KEY_FILE, ADMIN].map(|name| dir.join(name));
    if let Some(existing) = own.into_iter().find(|path| path.exists()) {
        return Err(PkiError::AlreadyInitialised(existing));
    }

    let id = hex::encode(authority::random::<8>()?);
    let (ca_pem, ca_key) = authority::new_ca(&id)?;
    let (ca_key_pem, cluster_key) = (ca_key.serialize_pem(), authority::random()?);
    let admin_key = PrivateKey::generate()?;
    let cluster = Cluster { format: FORMAT, id, sans, admin_key: admin_key.fingerprint() };
    let cluster_toml = toml::to_string(&cluster).map_err(|e| PkiError::Issue(e.to_string()))?;
    let authority = Authority::new(dir, Directory { cluster, ca_pem, cross_pem: String::new(), ca_key, cluster_key })?;
    let request = authority.inspect(&admin_key.signing_request()?)?;
    let certificate = authority.issue(&request, Kind::User, ADMIN, ADMIN_LIFETIME)?;
    let controllers = vec![format!("127.0.0.1:{DEFAULT_PORT}")];
    let admin = Credentials::new(admin_key, &certificate, authority.ca_pem(), controllers)?;

    // The CA's key goes first, so only one of two racing commands goes on. `cluster.toml` goes last, so no controller
    // starts from half a directory.
    files::create_dir(dir)?;
    if !files::create(&dir.join(CA_KEY_FILE), &ca_key_pem)? {
        return Err(PkiError::AlreadyInitialised(dir.join(CA_KEY_FILE)));
    }
    files::replace(&dir.join(CA_FILE), authority.ca_pem())?;
    files::replace(&dir.join(CLUSTER_KEY_FILE), &format!("{}\n", hex::encode(cluster_key)))?;
    admin.save(&dir.join(ADMIN))?;
    Ok(files::replace(&dir.join(CLUSTER_FILE), &cluster_toml)?)
}

/// Puts the address at which this controller listens into the admin profile beside it. `init` could only guess that.
pub fn point_admin_profile(dir: &Path, mut bound: SocketAddr) {
    // The profile may have been moved away, which is wise.
    let Ok(mut admin) = Credentials::load(&dir.join(ADMIN)) else { return };
    if bound.ip().is_unspecified() {
        bound.set_ip(if bound.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    if admin.controllers.contains(&bound.to_string()) {
        return;
    }
    admin.controllers.retain(|address| *address != format!("127.0.0.1:{DEFAULT_PORT}"));
    admin.controllers.truncate(MAX_ADMIN_ADDRESSES - 1);
    admin.controllers.push(bound.to_string());
    if let Err(error) = admin.save(&dir.join(ADMIN)) {
        tracing::warn!("{error}; give that profile --controller {bound}");
    }
}

/// The files in a controller's directory that only it may read.
pub fn key_files(dir: &Path) -> [PathBuf; 3] {
    [dir.join(CA_KEY_FILE), dir.join(CLUSTER_KEY_FILE), dir.join(ADMIN).join("key.pem")]
}

impl Directory {
    pub fn read(dir: &Path) -> Result<Self> {
        let damaged = |name, reason: &str| CredentialsError::Damaged { path: dir.join(name), reason: reason.into() };
        let cluster = files::read_versioned(&dir.join(CLUSTER_FILE), FORMAT)?
            .ok_or_else(|| PkiError::NotInitialised { dir: dir.into() })?;
        let ca_key = KeyPair::from_pem(&files::require(&dir.join(CA_KEY_FILE))?)
            .map_err(|_| damaged(CA_KEY_FILE, "it holds no unencrypted PEM private key"))?;
        let mut cluster_key = [0; 32];
        hex::decode_to_slice(files::require(&dir.join(CLUSTER_KEY_FILE))?.trim(), &mut cluster_key)
            .map_err(|_| damaged(CLUSTER_KEY_FILE, "it does not hold 64 hex digits"))?;
        let cross_pem = files::read(&dir.join(CROSS_FILE))?.unwrap_or_default();
        if !cross_pem.is_empty() && leasehand_transport::parse_certificates(&cross_pem).is_err() {
            return Err(damaged(CROSS_FILE, "it does not hold whole PEM certificates").into());
        }
        Ok(Self { cluster, cross_pem, ca_pem: files::require(&dir.join(CA_FILE))?, ca_key, cluster_key })
    }
}
