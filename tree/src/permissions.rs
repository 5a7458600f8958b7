//! Gives open files their owners and modes.

use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{self, Gid, Uid};
use rustix::io::Errno;

use crate::dir::Metadata;
use crate::{Error, Result, os};

pub const SET_ID: u32 = 0o6000;
const SET_GROUP_ID: u32 = 0o2000;

/// A user and a group, where they are given.
#[derive(Clone, Copy, Default)]
pub struct Owner {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

impl Owner {
    /// Fills in what is not given from the file that is being replaced. One that is taken from an ordinary user passes
    /// nothing on, since that user chose its group.
    pub(crate) fn or_that_of(self, old: Option<Metadata>) -> Owner {
        let old = old.filter(|old| !self.takes_over(*old));
        Owner { uid: self.uid.or(old.map(|old| old.uid)), gid: self.gid.or(old.map(|old| old.gid)) }
    }

    /// Whether `old` would get another user, and not only another group.
    pub(crate) fn changes_user_of(self, old: Metadata) -> bool {
        self.uid.is_some_and(|uid| uid != old.uid)
    }

    /// Whether `old` would be taken from an ordinary user, who may have prepared it so as to keep access.
    pub(crate) fn takes_over(self, old: Metadata) -> bool {
        self.changes_user_of(old) && !is_trusted(old.uid)
    }
}

/// Whether a user could gain nothing by misleading this process: root, and its own user.
pub fn is_trusted(uid: u32) -> bool {
    uid == 0 || uid == rustix::process::geteuid().as_raw()
}

/// The group that the kernel gives to what this process makes in a directory.
pub fn group_of_new_entries(parent: Metadata) -> u32 {
    if parent.mode & SET_GROUP_ID != 0 { parent.gid } else { rustix::process::getegid().as_raw() }
}

/// A change of owner clears the set-id bits, so the mode must be set after it.
pub fn set_owner(fd: impl AsFd, path: &Path, owner: Owner) -> Result<()> {
    if Metadata::of(&fd, path)?.belongs_to(owner) {
        return Ok(());
    }
    let (uid, gid) = (owner.uid.map(Uid::from_raw), owner.gid.map(Gid::from_raw));
    os::change_owner(&fd, uid, gid).map_err(|cause| match cause {
        Errno::PERM => Error::refused(
            path,
            "must get, or keep, an owner or group that this user cannot give it; run as root, or name others",
        ),
        cause => Error::file("set the owner of", path, cause),
    })
}

/// Returns the mode that the file has afterwards, since some file systems accept the call and ignore it.
pub fn set_mode(fd: impl AsFd, mode: u32) -> Result<u32, Errno> {
    fs::fchmod(&fd, os::mode(mode))?;
    Ok(Metadata::from(fs::fstat(&fd)?).mode)
}

/// Sets the mode of something that this process made, if its file system has modes. Returns the mode that it has.
pub fn try_set_mode(fd: impl AsFd, path: &Path, mode: u32) -> Result<u32> {
    match set_mode(&fd, mode) {
        Err(cause) if is_refusal(cause) => Ok(Metadata::of(&fd, path)?.mode),
        other => other.map_err(|cause| Error::file("set the mode of", path, cause)),
    }
}

/// The ways in which FAT, SMB, FUSE and NFSv4 with strict ACLs refuse a chmod. A file that is someone else's gives the
/// first of them too.
pub fn is_refusal(cause: Errno) -> bool {
    [Errno::PERM, Errno::ACCESS, Errno::OPNOTSUPP, Errno::NOSYS].contains(&cause)
}

/// The mode with which to create a file that is to have `mode`.
///
/// Its owner, group and ACL are not yet right, so it grants only what everybody will have in the end. It is no more
/// private than that, because on a file system that refuses chmod it is the mode that stays.
pub fn initial_mode(mode: u32) -> u32 {
    let common = mode & (mode >> 3) & 0o5;
    0o600 | (mode & 0o100) | (common << 3) | common
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_unfinished_file_grants_only_what_everybody_will_have() {
        let initial = [0o644, 0o640, 0o604, 0o4777, 0o750, 0o400].map(super::initial_mode);
        assert_eq!(initial, [0o644, 0o600, 0o600, 0o755, 0o700, 0o600]);
    }
}
