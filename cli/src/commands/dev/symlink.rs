//! The link through which other terminals find a running `dev`.

use std::fs;
use std::path::{Path, PathBuf};

use leasehand_client::{default_profile, dev_profile};
use leasehand_transport::{Credentials, CredentialsError, files};

/// The link goes when this is dropped, unless a later `dev` has taken it over.
pub struct ProfileSymlink {
    path: PathBuf,
    profile: PathBuf,
}

impl ProfileSymlink {
    /// `None` if the link cannot be made, as with no home directory or a read-only one.
    pub fn new(profile: &Path) -> Option<ProfileSymlink> {
        let path = dev_profile()?;
        files::create_dir(path.parent()?).ok()?;
        if path.is_symlink() {
            fs::remove_file(&path).ok()?;
        }
        std::os::unix::fs::symlink(profile, &path).ok()?;
        Some(ProfileSymlink { path, profile: profile.to_owned() })
    }

    /// Whether a command with no settings would reach some other cluster.
    pub fn is_shadowed(&self) -> bool {
        let own =
            default_profile().is_some_and(|dir| !matches!(Credentials::load(&dir), Err(CredentialsError::Missing(_))));
        own || std::env::var_os("LEASEHAND_PROFILE").is_some_and(|named| !named.is_empty())
    }
}

impl Drop for ProfileSymlink {
    fn drop(&mut self) {
        if fs::read_link(&self.path).is_ok_and(|target| target == self.profile) {
            // A link that is left behind points at nothing, which clients take as no profile.
            _ = fs::remove_file(&self.path);
        }
    }
}
