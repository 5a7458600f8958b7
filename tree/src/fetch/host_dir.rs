//! The directory `DEST_DIR/HOST`, whose mode 0700 is all that keeps fetched files from the client's other users.
//!
//! A user who makes that directory first could read whatever root fetches into it. But it looks just the same when root
//! has handed an earlier fetch to that user. So it is not refused, and the entries themselves are closed instead.

use std::rc::Rc;

use crate::Result;
use crate::dir::{Dir, Metadata};
use crate::permissions::is_trusted;
use crate::staged::StagedFile;

/// The ordinary user who owns `host_dir`, if this process is root's and nothing shows that the user is meant to read it.
pub fn untrusted_owner(parent: Metadata, host_dir: &Rc<Dir>) -> Result<Option<u32>> {
    let owner = Metadata::of(host_dir, &host_dir.path)?.uid;
    if !rustix::process::geteuid().is_root() || is_trusted(owner) {
        return Ok(None);
    }
    let is_caller = std::env::var("SUDO_UID").is_ok_and(|uid| uid.parse() == Ok(owner));
    let was_given_by_root = is_trusted(parent.uid) && parent.mode & 0o022 == 0;
    Ok((!is_caller && !was_given_by_root && !is_owner_of_new_files(host_dir, owner)?).then_some(owner))
}

/// FAT, SMB and NFS with `root_squash` give all that root makes to one other user, the host's directory included.
fn is_owner_of_new_files(dir: &Rc<Dir>, uid: u32) -> Result<bool> {
    let probe = StagedFile::new(dir, "probe".as_ref(), 0o600);
    probe.map_or(Ok(false), |probe| Ok(Metadata::of(&probe, &dir.path)?.uid == uid))
}
