//! Gives the owner and mode to entries that keep their inode, and says when a mode opens an entry to more users.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::rc::Rc;

use leasehand_proto::v1::TreeEntry;

use super::apply::{Applier, Change};
use super::attributes;
use super::placement::STICKY;
use crate::dir::{Dir, Metadata};
use crate::permissions;
use crate::staged::StagedFile;
use crate::{Error, Result, shown};

const READ_OR_WRITE_BY_OTHERS: u32 = 0o066;

/// What a sync has found out about file systems that do not keep modes.
#[derive(Default)]
pub struct ModeSupport {
    /// The latest device on which chmod was refused even for a new file.
    refusing_device: Option<u64>,
    has_warned: bool,
}

impl Applier<'_> {
    /// Adjusts a destination that exists. It keeps its mode, or syncing a private directory into /etc would lock
    /// everyone out.
    pub(super) fn adjust_top(&mut self, top: &Rc<Dir>) -> Result<()> {
        let old = Metadata::of(top, &top.path)?;
        let mode = self.placement.kept_mode(old, self.manifest.entries[0].mode);
        self.warn_if_group_is_lost(&top.path, old);
        if self.adjust_directory_to(top, old, mode)? != old.mode {
            let verb = if self.placement.dry_run { "would narrow" } else { "narrows" };
            let (path, Metadata { uid, mode: old, .. }) = (shown(&top.path), old);
            self.supply.warn(&format!(
                "this {verb} the mode of {path} from {old:04o} to {mode:04o}, since it belonged to user {uid}"
            ));
        }
        Ok(())
    }

    /// Adjusts a directory below the destination, and returns its mode.
    pub(super) fn adjust_directory(&mut self, dir: &Rc<Dir>, entry: &TreeEntry) -> Result<u32> {
        let old = Metadata::of(dir, &dir.path)?;
        self.adjust_directory_to(dir, old, self.placement.mode_of(entry, Some(old)))
    }

    fn adjust_directory_to(&mut self, dir: &Rc<Dir>, old: Metadata, mut mode: u32) -> Result<u32> {
        if self.placement.dry_run {
            self.remove_acls_if_taken(dir, old)?;
        } else if mode != old.mode || !old.belongs_to(self.placement.owner) {
            mode = self.set_up_directory(dir, mode)?;
            dir.flush()?;
        }
        self.report_adjustment(&dir.path, old, mode);
        Ok(mode)
    }

    /// Gives a directory the sync's owner and this mode. Returns the mode that it has afterwards.
    pub(super) fn set_up_directory(&mut self, dir: &Rc<Dir>, mode: u32) -> Result<u32> {
        let (old, mut owner) = (Metadata::of(dir, &dir.path)?, self.placement.owner);
        // Its former owner chose its group.
        if owner.takes_over(old) && owner.gid.is_none() {
            owner.gid = dir.stat("..".as_ref())?.map(permissions::group_of_new_entries);
        }
        permissions::set_owner(dir, &dir.path, owner)?;
        self.remove_acls_if_taken(dir, old)?;
        self.change_mode(dir, dir, &dir.path, mode)
    }

    /// Through an ACL, a directory's former owner would keep access to it, and get access to each new file in it.
    fn remove_acls_if_taken(&mut self, dir: &Dir, old: Metadata) -> Result<()> {
        if self.placement.owner.takes_over(old) && attributes::has_acls(dir) {
            if !self.placement.dry_run {
                attributes::remove_acls(dir, &dir.path)?;
            }
            let verb = if self.placement.dry_run { "would remove" } else { "removes" };
            let (path, user) = (shown(&dir.path), old.uid);
            self.supply.warn(&format!("this {verb} the ACLs of {path}, which belonged to user {user}"));
        }
        Ok(())
    }

    /// Says, once for the job, that what is taken from an ordinary user does not keep its group.
    pub(super) fn warn_if_group_is_lost(&mut self, path: &Path, old: Metadata) {
        let owner = self.placement.owner;
        let is_lost = owner.takes_over(old) && owner.gid.is_none() && old.gid != rustix::process::getegid().as_raw();
        if is_lost && !std::mem::replace(&mut self.has_warned_of_group, true) {
            self.supply.warn(&format!(
                "{} belonged to user {}, so it gets the group of a new entry, as do further such entries; to keep \
                 the group {}, name it in --owner",
                shown(path),
                old.uid,
                old.gid
            ));
        }
    }

    /// Adjusts a file whose content is right.
    pub(super) fn adjust_file(&mut self, dir: &Rc<Dir>, file: &File, path: &Path, mut mode: u32) -> Result<()> {
        let old = Metadata::of(file, path)?;
        if !self.placement.dry_run {
            permissions::set_owner(file, path, self.placement.owner)?;
            mode = self.change_mode(dir, file, path, mode)?;
        }
        self.report_adjustment(path, old, mode);
        Ok(())
    }

    /// Sets the mode of `dir` or of a file in it, if the file system has modes. Returns the mode that it has afterwards.
    pub(super) fn change_mode(&mut self, dir: &Rc<Dir>, fd: impl AsFd, path: &Path, mode: u32) -> Result<u32> {
        let old = Metadata::of(&fd, path)?;
        if old.mode == mode {
            return Ok(mode);
        }
        let actual = match permissions::set_mode(&fd, mode) {
            Ok(actual) => actual,
            Err(cause) if permissions::is_refusal(cause) && self.refuses_chmod(dir, old, mode) => old.mode,
            Err(cause) => {
                let cause = io::Error::from(cause);
                let advised = io::Error::new(cause.kind(), format!("{cause}; --keep-modes leaves it as it is"));
                return Err(Error::file("set the mode of", path, advised));
            }
        };
        self.check_mode(path, old.kind.is_file(), mode, actual).map(|()| actual)
    }

    /// A refusal can also mean that an entry is someone else's, or immutable. Trying a new file tells those apart.
    fn refuses_chmod(&mut self, dir: &Rc<Dir>, old: Metadata, mode: u32) -> bool {
        let is_refused = |probe: StagedFile| permissions::set_mode(&probe, mode).is_err_and(permissions::is_refusal);
        let known = &mut self.mode_support.refusing_device;
        if *known != Some(old.device) && StagedFile::new(dir, "probe".as_ref(), 0o600).is_ok_and(is_refused) {
            *known = Some(old.device);
        }
        *known == Some(old.device)
    }

    /// Deals with a mode that the file system did not take. It is an error only if the user named the mode, and others
    /// could read or write a file against it.
    pub(super) fn check_mode(&mut self, path: &Path, is_file: bool, wanted: u32, actual: u32) -> Result<()> {
        if actual == wanted {
            return Ok(());
        }
        let problem = format!("cannot have the mode {wanted:04o} on its file system, which gives it {actual:04o}");
        if is_file && self.placement.mode.is_some() && actual & !wanted & READ_OR_WRITE_BY_OTHERS != 0 {
            return Err(Error::refused(path, problem + "; leave out --mode to accept that"));
        } else if !std::mem::replace(&mut self.mode_support.has_warned, true) {
            self.supply.warn(&format!("{} {problem}; further such entries are not named", shown(path)));
        }
        Ok(())
    }

    fn report_adjustment(&mut self, path: &Path, old: Metadata, mode: u32) {
        if mode != old.mode || !old.belongs_to(self.placement.owner) {
            self.supply.report(Change::Adjusted, path);
            self.warn_if_wider(path, old, mode);
        }
    }

    /// A source's modes are often an accident of a checkout's umask, while those on the host were chosen.
    pub(super) fn warn_if_wider(&mut self, path: &Path, old: Metadata, mode: u32) {
        // The sticky bit of a directory is the one bit that takes a right away.
        let rights = |mode: u32| if old.kind.is_dir() { mode ^ STICKY } else { mode & !STICKY };
        if rights(mode) & !rights(old.mode) != 0 {
            let verb = if self.placement.dry_run { "would widen" } else { "widens" };
            let (path, old) = (shown(path), old.mode);
            self.supply.warn(&format!("this {verb} the mode of {path} from {old:04o} to {mode:04o}; see --keep-modes"));
        }
    }
}
