//! Finds a user's profile, and keeps what changes in it.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use leasehand_transport::{Credentials, CredentialsError};

use crate::{Error, Result};

/// Where a user's own profile lives: `leasehand` in `$XDG_CONFIG_HOME`, or else in `~/.config`.
///
/// It is `None` for a user with no home directory.
#[doc(hidden)]
pub fn default_profile() -> Option<PathBuf> {
    let config = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    Some(config.or_else(|| Some(env::home_dir()?.join(".config")))?.join("leasehand"))
}

/// The profile that `LEASEHAND_PROFILE` names.
#[doc(hidden)]
pub fn named_profile() -> Option<PathBuf> {
    env::var_os("LEASEHAND_PROFILE").filter(|dir| !dir.is_empty()).map(PathBuf::from)
}

/// Where a running `leasehand dev` links its profile: `dev` in [`default_profile`].
#[doc(hidden)]
pub fn dev_profile() -> Option<PathBuf> {
    Some(default_profile()?.join("dev"))
}

pub(crate) struct Profile {
    /// None for a login that is held only in memory.
    dir: Option<PathBuf>,
    credentials: Mutex<Credentials>,
    reminded_at: Mutex<Option<Instant>>,
}

impl Profile {
    pub(crate) fn open(named: Option<PathBuf>) -> Result<Profile> {
        let candidates = match named {
            Some(dir) => vec![dir],
            None => default_profile().into_iter().chain(dev_profile()).collect(),
        };
        for dir in &candidates {
            match Credentials::load(dir) {
                Ok(credentials) => return Ok(Profile { dir: Some(dir.clone()), ..Profile::in_memory(credentials) }),
                Err(CredentialsError::Missing(_)) => {}
                Err(error) => return Err(Error::Profile(error.to_string())),
            }
        }
        Err(missing(candidates.first()))
    }

    pub(crate) fn in_memory(credentials: Credentials) -> Profile {
        Profile { dir: None, credentials: Mutex::new(credentials), reminded_at: Mutex::default() }
    }

    /// A connection keeps the certificate that it began with, so every answer on it repeats the reminder to renew.
    pub(crate) fn is_first_reminder(&self) -> bool {
        let mut last = self.reminded_at.lock().unwrap_or_else(PoisonError::into_inner);
        let first = last.is_none_or(|last| last.elapsed() > Duration::from_secs(600));
        if first {
            *last = Some(Instant::now());
        }
        first
    }

    pub(crate) fn dir(&self) -> Option<&Path> {
        self.dir.as_deref()
    }

    /// Where it is, for messages.
    pub(crate) fn place(&self) -> String {
        self.dir().map_or("memory".into(), |dir| dir.display().to_string())
    }

    pub(crate) fn credentials(&self) -> Credentials {
        self.lock().clone()
    }

    pub(crate) async fn keep_certificate(&self, certificate: String, authorities: String) -> Result<()> {
        let renewed = self.credentials().with_certificate(&certificate, &authorities).map_err(Error::malformed)?;
        *self.lock() = renewed;
        self.amend(move |stored| stored.with_certificate(&certificate, &authorities).ok()).await;
        Ok(())
    }

    /// Every answer comes here, so the disk is touched only if `change` has news for the list in memory.
    pub(crate) async fn keep_controllers(&self, change: impl Fn(&[String]) -> Option<Vec<String>> + Send + 'static) {
        {
            let mut held = self.lock();
            let Some(changed) = change(&held.controllers) else { return };
            held.controllers = changed;
        }
        self.amend(move |mut stored| {
            stored.controllers = change(&stored.controllers)?;
            Some(stored)
        })
        .await;
    }

    /// Changes the stored profile if it can be written; a read-only one works from memory.
    ///
    /// It is read afresh, because another process may have renewed it, replaced it or removed it since.
    async fn amend(&self, change: impl FnOnce(Credentials) -> Option<Credentials> + Send + 'static) {
        let Some(dir) = self.dir.clone() else { return };
        let key = self.lock().identity().key.clone();
        let write = move || {
            let stored = Credentials::load(&dir).ok().filter(|stored| stored.identity().key == key)?;
            change(stored)?.save(&dir).ok()
        };
        let _ = tokio::task::spawn_blocking(write).await;
    }

    fn lock(&self) -> MutexGuard<'_, Credentials> {
        self.credentials.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn missing(dir: Option<&PathBuf>) -> Error {
    let place = dir.map(|dir| format!(" in {}", dir.display())).unwrap_or_default();
    let remedy = match dir.map(|dir| dir.join("admin")).filter(|admin| admin.is_dir()) {
        Some(admin) => format!("did you mean {}?", admin.display()),
        None => "name one with --profile or LEASEHAND_PROFILE (`leasehand init --dir DIR` writes DIR/admin), \
                 sign in with `leasehand login`, or start a local cluster with `leasehand dev`"
            .into(),
    };
    Error::Profile(format!("there is no profile{place}; {remedy}"))
}
