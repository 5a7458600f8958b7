//! Claims the state directory for one agent process.

use std::fs::{File, Permissions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use leasehand_transport::files;
use serde::de::IgnoredAny;

use crate::error::Fatal;

/// Covers the journal, the spool, and the messages between agent and supervisor.
const FORMAT: u32 = 1;
const FORMAT_FILE: &str = "agent.toml";

/// The state directory, locked for as long as this lives.
pub struct StateDir {
    /// Absolute, because supervisors run elsewhere.
    pub path: PathBuf,
    /// The directory itself, so that locking needs no free space. It is closed on exec, so no supervisor holds it.
    _lock: File,
}

impl StateDir {
    pub fn claim(dir: &Path) -> Result<StateDir, Fatal> {
        files::create_dir(dir)?;
        let path = dir.canonicalize().map_err(Fatal::file("open", dir))?;
        let lock = File::open(&path).map_err(Fatal::file("open", &path))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Fatal::Locked(path)),
            Err(TryLockError::Error(cause)) => return Err(Fatal::file("lock", &path)(cause)),
        }
        let marker = path.join(FORMAT_FILE);
        if files::read_versioned::<IgnoredAny>(&marker, FORMAT)?.is_none() {
            // A mistaken `--dir /var/lib` must not lock everyone out of it. What the agent puts inside is private anyway.
            if path.read_dir().is_ok_and(|mut names| names.next().is_none()) {
                let _ = lock.set_permissions(Permissions::from_mode(0o700));
            }
            files::replace(&marker, &format!("format = {FORMAT}\n"))?;
        }
        Ok(StateDir { path, _lock: lock })
    }
}
