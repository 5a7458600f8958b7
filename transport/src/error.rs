//! What can be wrong with keys, certificates and the directory that holds them.

use std::io;
use std::path::PathBuf;

/// Credentials could not be read, written or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CredentialsError {
    /// The directory holds no identity.
    #[error("{} holds no identity (it has no cert.pem)", .0.display())]
    Missing(PathBuf),
    /// The file system refused.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was tried, as a verb.
        action: &'static str,
        /// The file or directory.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// A file does not hold what its name promises.
    #[error("{} is not usable: {reason}", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A file was written by a later release, and is left untouched.
    #[error("{} has format {found}, and this release reads only up to {known}; upgrade Leasehand", path.display())]
    Newer {
        /// The file.
        path: PathBuf,
        /// Its format.
        found: u32,
        /// The newest format that this release reads.
        known: u32,
    },
    /// A key or certificate in memory is not acceptable.
    #[error("{0}")]
    Invalid(String),
}

impl CredentialsError {
    /// Blames a file for a fault that was found in its content.
    pub fn in_file(self, path: impl Into<PathBuf>) -> Self {
        match self {
            Self::Invalid(reason) => Self::Damaged { path: path.into(), reason },
            other => other,
        }
    }
}
