//! Without `O_PATH`, only a directory can be held, and only if it may be read. Anything else is held by way of the
//! directory that it is in, so a link could be swapped between the look at its owner and the reading of its text.

use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::{Errno, Result};

pub const SEARCH: OFlags = OFlags::RDONLY;

pub fn hold(dir: impl AsFd, name: &OsStr, flags: OFlags) -> Result<(OwnedFd, Stat)> {
    let following = if flags.contains(OFlags::NOFOLLOW) { AtFlags::SYMLINK_NOFOLLOW } else { AtFlags::empty() };
    let found = fs::statat(&dir, name, following)?;
    if !FileType::from_raw_mode(found.st_mode).is_dir() {
        return Ok((rustix::io::fcntl_dupfd_cloexec(dir, 0)?, found));
    }
    let fd = fs::openat(dir, name, flags | SEARCH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    fs::fstat(&fd).map(|found| (fd, found))
}

pub fn read_link(held: impl AsFd, name: &OsStr) -> Result<CString> {
    fs::readlinkat(held, name, Vec::new())
}

pub fn is_magic_link(_: impl AsFd) -> bool {
    false
}

pub fn change_owner(fd: impl AsFd, uid: Option<Uid>, gid: Option<Gid>) -> Result<()> {
    fs::fchown(fd, uid, gid)
}

pub fn create_unnamed(_: impl AsFd, _: OFlags, _: Mode) -> Result<OwnedFd> {
    Err(Errno::OPNOTSUPP)
}

pub fn start_writing(_: impl AsFd, _: u64) {}
