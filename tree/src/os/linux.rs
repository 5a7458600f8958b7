//! Linux can hold anything by an `O_PATH` descriptor, which needs no permission on it and opens no device.

use std::ffi::{CString, OsStr};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, Advice, AtFlags, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Result;

/// Opens a directory only to look names up in it.
pub const SEARCH: OFlags = OFlags::PATH;

/// Holds whatever has this name, and describes it. `flags` may forbid following a link.
pub fn hold(dir: impl AsFd, name: &OsStr, flags: OFlags) -> Result<(OwnedFd, Stat)> {
    let open = |more| fs::openat(&dir, name, flags | more | OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    // Only a look-up that asks for a directory makes an automounter mount it.
    let fd = match open(OFlags::DIRECTORY) {
        Err(rustix::io::Errno::NOTDIR) => open(OFlags::empty()),
        other => other,
    }?;
    fs::fstat(&fd).map(|found| (fd, found))
}

/// The text of a link that is held.
pub fn read_link(held: impl AsFd, _name: &OsStr) -> Result<CString> {
    fs::readlinkat(held, "", Vec::new())
}

/// Whether a link that is held is one such as /proc/PID/root, which does not lead where its text says.
pub fn is_magic_link(held: impl AsFd) -> bool {
    fs::fstatfs(held).is_ok_and(|system| system.f_type == fs::PROC_SUPER_MAGIC)
}

pub fn change_owner(fd: impl AsFd, uid: Option<Uid>, gid: Option<Gid>) -> Result<()> {
    fs::chownat(fd, "", uid, gid, AtFlags::EMPTY_PATH)
}

/// Makes a file that has no name.
pub fn create_unnamed(dir: impl AsFd, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    fs::openat(dir, ".", flags | OFlags::TMPFILE, mode)
}

/// Starts to write a file out from this offset on, and drops from the page cache what is written already.
pub fn start_writing(file: impl AsFd, offset: u64) {
    _ = fs::fadvise(file, offset, None, Advice::DontNeed);
}
