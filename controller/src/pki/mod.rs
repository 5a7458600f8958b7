//! The cluster's certificate authority, and the TLS listener that turns certificates into identities.

mod anonymous;
mod authority;
mod connection;
mod directory;
mod listener;
mod lobby;
mod rotation;
#[cfg(test)]
mod tests;
mod vault;

use std::io;
use std::path::PathBuf;

pub use anonymous::Anonymous;
pub use authority::{Authority, Request};
pub use connection::{Conn, Peer};
pub use directory::{init, key_files, point_admin_profile};
use leasehand_transport::{AddressError, CredentialsError};
pub(crate) use listener::listen;
pub use listener::{Listener, TlsHandle};
pub use lobby::{Lobby, Pass};
pub use rotation::{retire, rotate};
pub use vault::{Unreadable, Vault};

/// A result whose error is a [`PkiError`].
pub type Result<T> = std::result::Result<T, PkiError>;

/// The CA or the listener could not do what was asked.
#[derive(Debug, thiserror::Error)]
pub enum PkiError {
    #[error("{} exists, and `init` never overwrites a cluster's keys; use that directory as it is, or choose another", .0.display())]
    AlreadyInitialised(PathBuf),
    #[error("{dir} is not a controller's directory (it has no cluster.toml); make one with `leasehand init --dir {dir}`", dir = dir.display())]
    NotInitialised { dir: PathBuf },
    #[error("{0:?} cannot be a name in a certificate; give a DNS name or an IP address, without a port")]
    BadSan(String),
    #[error("the certificate request is not acceptable: {0}")]
    BadRequest(String),
    #[error("cannot issue a certificate: {0}")]
    Issue(String),
    #[error(
        "cannot listen on {0}: the port is already in use; stop what listens there, or choose another with --listen"
    )]
    PortBusy(String),
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: String, cause: io::Error },
    #[error("{0}")]
    Rotation(&'static str),
    #[error("cannot derive the key of the secrets from cluster.key")]
    SecretsKey,
    #[error("cannot set up TLS: {0}")]
    Tls(String),
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error(transparent)]
    Credentials(#[from] CredentialsError),
}
