//! Looks up the job's user, and becomes that user.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use nix::unistd::{self, Gid, Uid};

use super::child::Failure;
use crate::users;

/// The group of a uid that has no account: `nogroup`, which owns nothing.
const NO_GROUP: Gid = Gid::from_raw(65534);

pub struct Account {
    pub name: String,
    pub home: PathBuf,
    pub shell: PathBuf,
    /// The agent runs as this user too.
    pub is_agents: bool,
    pub uid: Uid,
    pub gid: Gid,
}

impl Account {
    /// Takes a name, a number, or nothing for the agent's own user. A number needs no account.
    pub fn find(user: &str) -> Result<Account, Failure> {
        let own = Uid::effective();
        let named = if user.is_empty() { None } else { users::user_named(user) };
        let uid = match (&named, user.parse()) {
            (Some(named), _) => named.uid,
            (None, _) if user.is_empty() => own,
            // The kernel takes `u32::MAX` to mean "do not change", which would leave the job running as root.
            (None, Ok(number)) if number != u32::MAX => Uid::from_raw(number),
            (None, _) => return Err(Failure::UnknownUser(user.into())),
        };
        let (name, gid, home, shell) = match named.or_else(|| users::user_numbered(uid)) {
            Some(known) => (known.name, known.gid, known.home, known.shell),
            None => (uid.to_string(), NO_GROUP, PathBuf::new(), PathBuf::new()),
        };
        let or = |path: PathBuf, default: &str| if path.as_os_str().is_empty() { default.into() } else { path };
        Ok(Account { name, home: or(home, "/"), shell: or(shell, "/bin/sh"), is_agents: uid == own, uid, gid })
    }

    /// Gives this process the user's supplementary groups. It is the first step of becoming the user.
    pub fn join_groups(&self) -> Result<(), Failure> {
        if self.is_agents {
            return Ok(());
        }
        users::join_groups_of(&self.name, self.gid).map_err(|error| Failure::CannotBecome(self.name.clone(), error))
    }

    /// Gives `files` to the user, and then drops this process's rights for good. The uid changes last, because each of
    /// the steps before it needs root.
    pub fn assume(&self, files: &[BorrowedFd<'_>]) -> Result<(), Failure> {
        if self.is_agents {
            return Ok(());
        }

        let refused = |error| Failure::CannotBecome(self.name.clone(), error);
        for file in files {
            std::os::unix::fs::fchown(file, Some(self.uid.as_raw()), None)?;
        }
        unistd::setresgid(self.gid, self.gid, self.gid).map_err(refused)?;
        unistd::setresuid(self.uid, self.uid, self.uid).map_err(refused)
    }
}
