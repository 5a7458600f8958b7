//! Writes the files that are stale: each as a new inode that is renamed into place, or into the file that is there.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::rc::Rc;

use super::apply::{Applier, Change, Stale};
use super::{attributes, text_diff};
use crate::dir::{Dir, HeldFile, Metadata};
use crate::permissions::{self, is_trusted};
use crate::staged::StagedFile;
use crate::{Error, Links, PIECE_BYTES, Result};

/// What is to be said of a file once it is in place.
pub struct Written {
    pub stale: Stale,
    /// The regular file that had its name.
    pub old: Option<Metadata>,
    pub mode: u32,
    pub diff: String,
}

impl Applier<'_> {
    pub(super) fn write_if_stale(&mut self, dir: &Rc<Dir>, name: &OsStr, index: usize) -> Result<()> {
        let Some(&stale) = self.stale.get(&index) else { return Ok(()) };
        self.check_cancelled()?;
        let (entry, path) = (&self.manifest.entries[index], dir.path.join(name));
        let before = dir.stat(name)?.filter(|old| old.kind.is_file());
        let in_place = self.writes_in_place(dir, name, before)?;
        let mut staged = if in_place {
            StagedFile::scratch(dir, name)?
        } else {
            let staged = StagedFile::new(dir, name, self.placement.mode_of(entry, before));
            staged.map_err(|error| if before.is_some() { self.advise_in_place(error) } else { error })?
        };
        let text = self.receive(index, |bytes| staged.write(bytes))?;
        staged.verify(&self.content(entry)?.sha256, &path)?;

        // A download can take long, so the old file is looked up again.
        let old = dir.hold(name)?;
        let found = old.as_ref().map(|old| old.found);
        let (mode, diff) = (self.placement.mode_of(entry, found), self.render_diff(stale, &path, old.as_ref(), text)?);
        let mut written = Written { stale, old: found, mode, diff };
        if in_place {
            let old = old.filter(|old| before.is_some_and(|before| before.is_same(old.found)));
            written.mode = self.overwrite(dir, &old.ok_or_else(|| Error::swapped(&path))?, &path, &staged, mode)?;
            self.announce(Change::Updated, &path, written);
            return Ok(());
        }
        written.mode = self.succeed(&staged, old.as_ref(), stale, mode)?;
        if self.batch.add(staged, written) { self.commit() } else { Ok(()) }
    }

    /// Whether `old` keeps its inode. One whose user changes never does, because its former owner may have it open.
    pub(super) fn writes_in_place(&self, dir: &Dir, name: &OsStr, old: Option<Metadata>) -> Result<bool> {
        let placement = self.placement;
        let Some(old) = old.filter(|old| placement.in_place && old.kind.is_file()) else { return Ok(false) };
        if placement.owner.changes_user_of(old) {
            return Ok(false);
        }
        // A hard link has no owner of its own, so it is judged by who could have made it.
        if old.has_hard_links && placement.links == Links::Safe {
            let parent = Metadata::of(dir, &dir.path)?;
            if parent.mode & 0o022 != 0 || !(is_trusted(parent.uid) || parent.uid == old.uid) {
                return Err(Error::refused(
                    dir.path.join(name),
                    "is a hard link in a directory that another user can write to, so it is not written in place; \
                     give --follow-unsafe-links if you trust that user",
                ));
            }
        }
        Ok(true)
    }

    /// Passes an entry's content to `write`. Also returns it, if a diff is to show it.
    pub(super) fn receive(
        &mut self,
        index: usize,
        mut write: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Option<Vec<u8>>> {
        let (entry, mut kept) = (&self.manifest.entries[index], self.shows_content(index).then(Vec::new));
        let mut take = |bytes: &[u8]| {
            kept.iter_mut().for_each(|kept| kept.extend_from_slice(bytes));
            write(bytes)
        };
        take(self.content(entry)?.text.unwrap_or_default().as_bytes())?;
        let mut left = entry.size;
        while left > 0 {
            self.buffer.resize(left.min(PIECE_BYTES as u64) as usize, 0);
            self.supply.read_exact(&mut self.buffer).map_err(Error::Cut)?;
            take(&self.buffer)?;
            left -= self.buffer.len() as u64;
        }
        Ok(kept)
    }

    /// Whether a diff needs this entry's content.
    pub(super) fn shows_content(&self, index: usize) -> bool {
        let is_small = self.manifest.entries[index].size <= text_diff::MAX_FILE_BYTES;
        self.placement.diff && is_small && self.stale.get(&index) == Some(&Stale::Content)
    }

    pub(super) fn render_diff(
        &mut self,
        stale: Stale,
        path: &Path,
        old: Option<&HeldFile>,
        new: Option<Vec<u8>>,
    ) -> Result<String> {
        match &mut self.differ {
            Some(differ) if stale == Stale::Content => {
                differ.render(path, old, new.as_deref(), &mut || self.supply.check_cancelled()).map_err(Error::Cut)
            }
            _ => Ok(String::new()),
        }
    }

    /// Gives a new inode its owner and mode, and what it keeps of the old one. Returns the mode that it has.
    fn succeed(&mut self, staged: &StagedFile, old: Option<&HeldFile>, stale: Stale, mode: u32) -> Result<u32> {
        let (path, owner) = (staged.path(), self.placement.owner);
        permissions::set_owner(staged, &path, owner.or_that_of(old.map(|old| old.found)))?;
        if let Some(old) = old {
            if stale == Stale::Inode {
                staged.set_modified(old.found.modified);
            }
            // The attributes were the former owner's to choose, and an ACL would let that user back in.
            if !owner.changes_user_of(old.found) {
                attributes::copy(old, staged, &path)?.iter().for_each(|warning| self.supply.warn(warning));
            }
        }
        let actual = permissions::try_set_mode(staged, &path, mode)?;
        self.check_mode(&path, true, mode, actual).map(|()| actual)
    }

    /// Copies verified content into the file that is there. Returns the mode that the file has.
    fn overwrite(&mut self, dir: &Rc<Dir>, old: &HeldFile, path: &Path, staged: &StagedFile, mode: u32) -> Result<u32> {
        let failure = |cause| Error::file("write", path, cause);
        let file = std::fs::File::options().write(true).open(old.proc_path()).map_err(failure)?;
        // Whatever can be refused comes first, and a private mode is in force before the content arrives.
        permissions::set_owner(&file, path, self.placement.owner)?;
        self.change_mode(dir, &file, path, mode)?;
        staged.copy_into(&file).map_err(failure)?;
        // A write clears the set-id bits.
        self.change_mode(dir, &file, path, mode)
    }

    pub(super) fn commit(&mut self) -> Result<()> {
        std::mem::take(&mut self.batch).commit(|staged, written| {
            self.warn_if_link_to_directory(&staged.dir, &staged.name);
            let (change, path) = (self.remove_obstacle(&staged.dir, &staged.name)?, staged.path());
            staged.publish().map_err(|error| self.advise_in_place(error))?;
            self.announce(change, &path, written);
            Ok(())
        })
    }

    pub(super) fn announce(&mut self, change: Change, path: &Path, written: Written) {
        self.supply.report(if written.stale == Stale::Inode { Change::Adjusted } else { change }, path);
        self.supply.show_diff(&written.diff);
        if let Some(old) = written.old {
            self.warn_if_wider(path, old, written.mode);
        }
    }

    /// Adds advice to the errors of a file that is a mount point, or whose directory is closed to this user.
    fn advise_in_place(&self, error: Error) -> Error {
        let kinds = [ErrorKind::ResourceBusy, ErrorKind::PermissionDenied, ErrorKind::ReadOnlyFilesystem];
        match error {
            Error::File { action, path, cause } if kinds.contains(&cause.kind()) => {
                let advice = match self.placement.in_place {
                    true => "a file whose owner changes is replaced, even with --in-place",
                    false => "--in-place writes into a file that cannot be replaced",
                };
                Error::file(action, path, io::Error::new(cause.kind(), format!("{cause}; {advice}")))
            }
            other => other,
        }
    }
}
