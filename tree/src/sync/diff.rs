//! Finds the files of a destination whose content differs, and mends those that differ only in owner or mode.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::path::Path;
use std::rc::Rc;

use leasehand_proto::v1::{EntryKind, TreeEntry};
use rustix::fs::FileType;

use super::apply::{Applier, Stale};
use super::delta::MIN_FILE_BYTES;
use super::hash::{self, HashedFile};
use crate::checksum::{Checksum, Sha256};
use crate::dir::{self, Dir, Metadata};
use crate::validate::name;
use crate::walk::read_piece;
use crate::{Error, PIECE_BYTES, Result};

impl<'a> Applier<'a> {
    /// Finds what is stale below the top.
    pub(super) fn diff(&mut self, top: Option<&Rc<Dir>>) -> Result<()> {
        self.diff_directory(top, 0)?;
        self.diff_queued()
    }

    /// `dir` is `None` where the destination has no such directory yet.
    fn diff_directory(&mut self, dir: Option<&Rc<Dir>>, directory: usize) -> Result<()> {
        // Opening a device can have side effects. So a file is opened without a `stat` first only if the directory
        // listing says that it is a regular file.
        let listing = dir.and_then(|dir| dir.listing().ok()).unwrap_or_default();
        let is_file = |name: &OsStr| {
            listing.binary_search_by(|(listed, _)| (**listed).cmp(name)).is_ok_and(|at| listing[at].1.is_file())
        };
        let may_be_remembered = !self.cache.remembered().is_empty();
        for (index, entry) in self.children(directory) {
            let is_quick = entry.kind() == EntryKind::File && (may_be_remembered || entry.size <= hash::MAX_BYTES);
            match dir.filter(|_| is_quick && is_file(name(entry))) {
                Some(dir) if self.hash_queue.add(dir, name(entry).into(), index) => self.diff_queued()?,
                Some(_) => {}
                None => self.diff_entry(dir, name(entry), index)?,
            }
        }
        Ok(())
    }

    /// Hashes the queued files in parallel, and passes those that differ from the manifest in any way to `diff_entry`.
    fn diff_queued(&mut self) -> Result<()> {
        self.check_cancelled()?;
        let (entries, placement) = (&self.manifest.entries, self.placement);
        let if_right = |index: usize, hashed: Option<HashedFile>| {
            let (entry, HashedFile { found, sha256, .. }) = (&entries[index], hashed?);
            let is_right = (found.size, &sha256[..]) == (entry.size, &entry.sha256)
                && found.mode == placement.mode_of(entry, Some(found))
                && found.belongs_to(placement.owner);
            is_right.then_some((found, sha256))
        };
        for ((dir, name, index), right) in
            std::mem::take(&mut self.hash_queue).read(&self.cache.remembered(), if_right, || {})
        {
            match right {
                Some((found, sha256)) => self.cache.keep_file(found, &[sha256]),
                None => self.diff_entry(Some(&dir), &name, index)?,
            }
        }
        Ok(())
    }

    pub(super) fn diff_entry(&mut self, dir: Option<&Rc<Dir>>, name: &OsStr, index: usize) -> Result<()> {
        let entry = &self.manifest.entries[index];
        let old = dir.map(|dir| dir.stat(name)).transpose()?.flatten();
        let place = dir.zip(old);
        if let Some((dir, old)) = place {
            self.check_replaceable(dir, name, old, entry)?;
            self.warn_if_group_is_lost(&dir.path.join(name), old);
        }
        match (entry.kind(), place) {
            (EntryKind::Link, _) => {}
            (EntryKind::Directory, Some((dir, old))) if old.kind.is_dir() => {
                self.diff_directory(Some(&dir.enter(name)?), index)?;
            }
            (EntryKind::Directory, _) => self.diff_directory(None, index)?,
            (_, Some((dir, old))) => {
                if let Some(stale) = self.reuse(dir, name, old, entry)? {
                    // If it may not be written in place, that is said before anything is written.
                    self.writes_in_place(dir, name, Some(old))?;
                    self.stale.insert(index, stale);
                    self.add_to_basis(dir, name, old, index);
                }
            }
            (_, None) => _ = self.stale.insert(index, Stale::Content),
        }
        Ok(())
    }

    /// An old file that is far larger than the new one would take longer to read than that does to send.
    fn add_to_basis(&mut self, dir: &Dir, name: &OsStr, old: Metadata, index: usize) {
        let entry = &self.manifest.entries[index];
        let may_pay =
            entry.size >= MIN_FILE_BYTES && (MIN_FILE_BYTES..entry.size.saturating_mul(8)).contains(&old.size);
        if may_pay
            && old.kind.is_file()
            && !self.placement.dry_run
            && self.basis.has_room()
            && let Ok((file, found)) = dir.read(name)
        {
            self.basis.add(file, found.size, index);
        }
    }

    /// The digest of a file that has just been opened.
    fn digest_of(&mut self, file: &File, path: &Path, found: Metadata) -> Result<Sha256> {
        if let Some(&[sha256]) = self.cache.remembered().of_file(found) {
            self.cache.keep_file(found, &[sha256]);
            return Ok(sha256);
        }
        let (mut digest, mut size) = (Checksum::new(), 0);
        loop {
            self.check_cancelled()?;
            read_piece(file, path, PIECE_BYTES, &mut self.buffer)?;
            digest.update(&self.buffer);
            size += self.buffer.len() as u64;
            if self.buffer.len() < PIECE_BYTES {
                break;
            }
        }
        let sha256 = digest.finish();
        if size == found.size {
            self.cache.keep_file(found, &[sha256]);
        }
        Ok(sha256)
    }

    /// Refuses, before any content is written, to destroy more than the one name that the source has.
    fn check_replaceable(&self, dir: &Dir, name: &OsStr, old: Metadata, entry: &TreeEntry) -> Result<()> {
        let obstacle = if self.delete {
            return Ok(());
        } else if dir::is_special(old.kind) {
            "a device, socket or pipe"
        } else if old.kind.is_dir() && entry.kind() != EntryKind::Directory && !dir.enter(name)?.names()?.is_empty() {
            "a directory that is not empty"
        } else {
            return Ok(());
        };
        let problem = format!("is {obstacle}, and in the way; remove it, or sync its directory with `delete`");
        Err(Error::refused(dir.path.join(name), problem))
    }

    /// Returns why the file must be written. If it need not be, it has the right owner and mode afterwards.
    fn reuse(&mut self, dir: &Rc<Dir>, name: &OsStr, old: Metadata, entry: &'a TreeEntry) -> Result<Option<Stale>> {
        let (content, path) = (self.content(entry)?, dir.path.join(name));
        if old.kind != FileType::RegularFile || old.size != content.size {
            return Ok(Some(Stale::Content));
        }
        let (file, old) = match dir.read(name) {
            Err(error) if error.is(io::ErrorKind::PermissionDenied) || error.is(io::ErrorKind::NotFound) => {
                return Ok(Some(Stale::Content));
            }
            other => other?,
        };
        let (is_owned, mode) = (old.belongs_to(self.placement.owner), self.placement.mode_of(entry, Some(old)));
        if self.digest_of(&file, &path, old)? != *content.sha256 {
            return Ok(Some(Stale::Content));
        } else if is_owned && old.mode == mode {
            return Ok(None);
        }
        // A former owner may have the file open for writing, which no chown undoes. And a change of mode would also
        // apply to the file's other hard links, which may be outside the destination.
        if (!is_owned || old.has_hard_links) && !self.writes_in_place(dir, name, Some(old))? {
            return Ok(Some(Stale::Inode));
        }
        self.adjust_file(dir, &file, &path, mode).map(|()| None)
    }
}
