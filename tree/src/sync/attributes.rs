//! Carries a replaced file's extended attributes over to its successor. ACLs and the SELinux label are among them.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, XattrFlags};
use rustix::io::Errno;

use crate::dir::HeldFile;
use crate::{Error, Result, shown};

/// The kernel's limit on one value, and on a file's list of names.
const MAX_BYTES: usize = 64 << 10;
const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";
/// These vouch for the old content: its privileges, and its signatures.
const CONTENT_BOUND: [&[u8]; 3] = [b"security.capability", b"security.ima", b"security.evm"];

/// Returns a warning for each attribute that this user or the file system cannot copy. Setting an ACL changes the
/// mode, so the mode must be set afterwards.
pub fn copy(old: &HeldFile, new: impl AsFd, path: &Path) -> Result<Vec<String>> {
    let (source, mut list, mut value) = (old.proc_path(), vec![0; MAX_BYTES], Vec::new());
    let length = match fs::listxattr(&source, &mut list[..]) {
        Err(Errno::OPNOTSUPP | Errno::NOSYS) => return Ok(Vec::new()),
        other => other.map_err(|cause| Error::file("list the attributes of", path, cause))?,
    };
    let names = list[..length].split(|byte| *byte == 0);
    let names = Vec::from_iter(names.filter(|name| !name.is_empty() && !CONTENT_BOUND.contains(name)));
    let mut copy_one = |name: &[u8]| {
        value.resize(MAX_BYTES, 0);
        let length = fs::getxattr(&source, name, &mut value[..])?;
        let mut present = vec![0; length];
        // A label that is right already must not be set again, which a file system with one label for all refuses.
        if fs::fgetxattr(&new, name, &mut present[..]) == Ok(length) && present == value[..length] {
            return Ok(());
        }
        fs::fsetxattr(&new, name, &value[..length], XattrFlags::empty())
    };
    let mut warnings = Vec::new();
    for name in names.iter().filter(|name| **name != ACCESS_ACL) {
        if let Err(cause) = copy_one(name) {
            let name = shown(OsStr::from_bytes(name).as_ref());
            warnings.push(format!("{} loses its attribute {name}: {cause}", shown(path)));
        }
    }
    // The ACL comes last, because it may take away the write permission that the others need.
    if names.contains(&ACCESS_ACL) {
        copy_one(ACCESS_ACL).map_err(|cause| Error::file("keep the ACL of", path, cause))?;
    } else {
        // The new file may have inherited one from its directory.
        remove(&new, ACCESS_ACL, path)?;
    }
    Ok(warnings)
}

/// Whether a directory has an ACL of its own, or one that new entries inherit.
pub fn has_acls(dir: impl AsFd) -> bool {
    has(&dir, ACCESS_ACL) || has(&dir, DEFAULT_ACL)
}

/// Removes both of a directory's ACLs.
pub fn remove_acls(dir: impl AsFd, path: &Path) -> Result<()> {
    remove(&dir, ACCESS_ACL, path)?;
    remove(&dir, DEFAULT_ACL, path)
}

fn remove(fd: impl AsFd, acl: &[u8], path: &Path) -> Result<()> {
    if !has(&fd, acl) {
        return Ok(());
    }
    fs::fremovexattr(&fd, acl).map_err(|cause| Error::file("remove the ACL of", path, cause))
}

fn has(fd: impl AsFd, name: &[u8]) -> bool {
    // An empty buffer asks only for the size.
    fs::fgetxattr(fd, name, &mut [0u8; 0][..]).is_ok()
}
