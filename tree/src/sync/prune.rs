//! Removes what the source lacks, and what stands in its way, but nothing that is excluded. A dry run only reports it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::apply::{Applier, Change};
use crate::dir::Dir;
use crate::permissions;
use crate::validate::{self, MAX_DEPTH};
use crate::{Error, Result};

impl Applier<'_> {
    /// Returns whether it found anything that the source lacks.
    pub(super) fn prune(&mut self, dir: &Dir, directory: usize) -> Result<bool> {
        let entries = &self.manifest.entries;
        let listed: Vec<_> = self.manifest.children(directory).map(|index| validate::name(&entries[index])).collect();
        let mut extra = dir.names()?;
        extra.retain(|name| listed.binary_search(&name.as_os_str()).is_err());
        for name in &extra {
            self.remove(dir, name, &validate::join(&entries[directory].path, name), 0)?;
        }
        Ok(!extra.is_empty())
    }

    /// Removes a directory that a file or link is about to replace. Returns what that replacement will be.
    pub(super) fn remove_obstacle(&mut self, dir: &Dir, name: &OsStr) -> Result<Change> {
        let Some(old) = dir.stat(name)? else { return Ok(Change::Created) };
        if old.kind.is_dir() && self.delete {
            let path = dir.path.join(name);
            let relative = path.strip_prefix(self.placement.dest).unwrap_or(&path);
            if !self.remove(dir, name, relative.as_os_str().as_bytes(), 0)? {
                return Err(Error::refused(path, "is in the way, but is or holds an excluded path; move it"));
            }
        } else if old.kind.is_dir() && !self.placement.dry_run {
            dir.remove(name, old.kind)?;
        }
        Ok(Change::Updated)
    }

    /// Returns whether all of it is gone.
    fn remove(&mut self, dir: &Dir, name: &OsStr, relative: &[u8], depth: usize) -> Result<bool> {
        self.check_cancelled()?;
        let Some(found) = dir.stat(name)? else { return Ok(true) };
        if self.excludes.matches(relative, found.kind.is_dir()) {
            return Ok(false);
        } else if depth > MAX_DEPTH {
            return Err(Error::TooDeep(dir.path.join(name)));
        }
        if found.kind.is_dir() {
            let (inner, mut emptied) = (dir.enter(name)?, true);
            // Its owner must open a read-only directory to empty it. For anyone else, the removal says what is wrong.
            let is_closed = found.mode & 0o700 != 0o700 && !self.placement.dry_run;
            let is_opened = is_closed && permissions::set_mode(&inner, found.mode | 0o700).is_ok();
            for name in inner.names()? {
                emptied &= self.remove(&inner, &name, &validate::join(relative, &name), depth + 1)?;
            }
            if !emptied {
                if is_opened {
                    _ = permissions::set_mode(&inner, found.mode);
                }
                return Ok(false);
            }
        }
        if !self.placement.dry_run {
            dir.remove(name, found.kind)?;
        }
        self.supply.report(Change::Deleted, &dir.path.join(name));
        Ok(true)
    }
}
