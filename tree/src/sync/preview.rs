//! The pass of a dry run that reports what the writing passes would do.
//!
//! It shares their decisions. `adjust_directory`, `link`, `remove_obstacle` and `prune` report in a dry run as they do
//! in a real one, and leave out only the system calls that change something.

use std::ffi::OsStr;
use std::path::Path;
use std::rc::Rc;

use leasehand_proto::v1::EntryKind;

use super::apply::{Applier, Change};
use super::write::Written;
use crate::Result;
use crate::dir::Dir;
use crate::validate::name;

impl Applier<'_> {
    /// `dir` is `None` where the directory at `path` would be new.
    pub(super) fn preview(&mut self, dir: Option<&Rc<Dir>>, path: &Path, directory: usize) -> Result<()> {
        for (index, entry) in self.children(directory) {
            self.check_cancelled()?;
            let (name, path) = (name(entry), path.join(name(entry)));
            match (entry.kind(), dir) {
                (EntryKind::Directory, Some(dir)) if dir.stat(name)?.is_some_and(|old| old.kind.is_dir()) => {
                    let inner = dir.enter(name)?;
                    self.adjust_directory(&inner, entry)?;
                    self.preview(Some(&inner), &path, index)?;
                }
                (EntryKind::Directory, _) => {
                    let change = self.preview_replacement(dir, name)?;
                    self.supply.report(change, &path);
                    self.preview(None, &path, index)?;
                }
                (EntryKind::Link, Some(dir)) => _ = self.link(dir, entry)?,
                (EntryKind::Link, None) => self.supply.report(Change::Created, &path),
                _ => self.preview_file(dir, name, &path, index)?,
            }
        }
        match dir {
            Some(dir) if self.delete => self.prune(dir, directory).map(drop),
            _ => Ok(()),
        }
    }

    pub(super) fn preview_file(
        &mut self,
        dir: Option<&Rc<Dir>>,
        name: &OsStr,
        path: &Path,
        index: usize,
    ) -> Result<()> {
        let Some(&stale) = self.stale.get(&index) else { return Ok(()) };
        let text = if self.shows_content(index) { self.receive(index, |_| Ok(()))? } else { None };
        let held = dir.map(|dir| dir.hold(name)).transpose()?.flatten();
        let (old, diff) = (held.as_ref().map(|held| held.found), self.render_diff(stale, path, held.as_ref(), text)?);
        let mode = self.placement.mode_of(&self.manifest.entries[index], old);
        let change = self.preview_replacement(dir, name)?;
        self.announce(change, path, Written { stale, old, mode, diff });
        Ok(())
    }

    /// What it would be to put a new file or directory at this name.
    fn preview_replacement(&mut self, dir: Option<&Rc<Dir>>, name: &OsStr) -> Result<Change> {
        let Some(dir) = dir else { return Ok(Change::Created) };
        self.warn_if_link_to_directory(dir, name);
        self.remove_obstacle(dir, name)
    }
}
