//! Makes a destination match a manifest.
//!
//! One pass finds the files whose content differs. The next makes directories and writes those files. Links and
//! removals come last, so that a link never points at files that are still on their way, and a failed transfer removes
//! nothing.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use aws_lc_rs::digest::{SHA256, digest};
use leasehand_proto::v1::{EntryKind, TreeEntry};
use rustix::fs::FileType;

use super::hash::HashQueue;
use crate::dir::{self, Dir, Owner};
use crate::staged::{Batch, StagedFile};
use crate::validate::name;
use crate::{Error, Excludes, Manifest, PIECE_BYTES, Result};

/// Where a source goes, and how.
pub struct Placement<'a> {
    pub dest: &'a Path,
    pub owner: Owner,
    pub mode: Option<u32>,
    pub delete: bool,
    pub excludes: &'a [String],
    pub templates: &'a BTreeMap<String, String>,
}

impl Placement<'_> {
    pub(super) fn mode_of(&self, file: &TreeEntry) -> u32 {
        self.mode.unwrap_or(file.mode)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    Created,
    Updated,
    /// Only the owner or mode differed.
    Adjusted,
    Deleted,
}

/// The source of file contents for a sync, and the receiver of its changes. [`apply`] makes at most one request, and
/// then reads the contents in the order that it asked for them.
pub trait Supply: Read {
    /// Asks for the contents of these entries, `bytes` in all, which are then read one after another.
    fn request(&mut self, entries: &[u32], bytes: u64) -> io::Result<()>;

    /// Fails once the job is to stop.
    fn check_cancelled(&mut self) -> io::Result<()>;

    fn report(&mut self, change: Change, path: &Path);
}

/// The state of one [`apply`]. Its passes are in `diff`, in this module and in `prune`.
pub(super) struct Applier<'a> {
    pub manifest: &'a Manifest,
    pub placement: &'a Placement<'a>,
    pub excludes: &'a Excludes,
    pub supply: &'a mut dyn Supply,
    pub delete: bool,
    /// The entries of the files that must be written, rising.
    pub stale: Vec<u32>,
    pub hash_queue: HashQueue,
    pub buffer: Vec<u8>,
    batch: Batch,
}

/// What a file is to hold.
pub(super) struct Content<'a> {
    pub size: u64,
    pub sha256: Cow<'a, [u8]>,
    text: Option<&'a str>,
}

pub fn apply(manifest: &Manifest, placement: &Placement<'_>, supply: &mut dyn Supply) -> Result<()> {
    apply_with_root(Path::new("/"), manifest, placement, supply)
}

fn apply_with_root(root: &Path, manifest: &Manifest, placement: &Placement<'_>, supply: &mut dyn Supply) -> Result<()> {
    let excludes = &Excludes::new(placement.excludes.iter().chain(&manifest.excludes))?;
    let is_tree = manifest.entries[0].kind() == EntryKind::Directory;
    let (delete, batch) = (placement.delete && is_tree, Batch::default());
    let mut job = Applier {
        manifest,
        placement,
        excludes,
        supply,
        delete,
        stale: Vec::new(),
        hash_queue: HashQueue::default(),
        buffer: Vec::new(),
        batch,
    };
    if is_tree { job.tree(root) } else { job.lone_file() }
}

impl<'a> Applier<'a> {
    fn lone_file(&mut self) -> Result<()> {
        let dest = self.placement.dest;
        let into = dest.is_dir() || [&b"/"[..], b"/."].iter().any(|end| dest.as_os_str().as_bytes().ends_with(end));
        let (parent, name) = match (dest.parent(), dest.file_name()) {
            (Some(parent), Some(name)) if !into => (parent, name),
            _ => (dest, name(&self.manifest.entries[0])),
        };
        let dir = Dir::open_or_create(parent)?;
        self.diff_entry(Some(&dir), name, 0)?;
        self.request()?;
        self.write_if_stale(&dir, name, 0)?;
        self.commit()
    }

    fn tree(&mut self, root: &Path) -> Result<()> {
        let Placement { dest, owner, .. } = *self.placement;
        if dest.metadata().is_ok_and(|found| !found.is_dir()) {
            return Err(Error::refused(dest, "is not a directory, and the source is one; remove it, or name another"));
        }
        let is_new = !dest.exists();
        let top = Dir::open_or_create(dest)?;
        if self.delete && top.is_same(&*Dir::open(root)?)? {
            return Err(Error::refused(dest, "is the root directory, which `delete` would empty; name one below it"));
        }
        // A directory that exists keeps its mode, or syncing a private directory into /etc would lock everyone out.
        let mode = is_new.then_some(self.manifest.entries[0].mode);
        if dir::set_owner_and_mode(&*top, dest, owner, mode.map(|mode| mode | 0o700))? || is_new {
            self.supply.report(if is_new { Change::Created } else { Change::Adjusted }, dest);
        }
        self.diff(&top)?;
        self.request()?;
        self.fill(&top, 0)?;
        self.commit()?;
        self.finish(&top, 0)?;
        dir::set_owner_and_mode(&*top, dest, Owner::default(), mode).map(drop)
    }

    fn request(&mut self) -> Result<()> {
        let size = |index: &u32| self.manifest.entries[*index as usize].size;
        let wanted: Vec<_> = self.stale.iter().copied().filter(|index| size(index) > 0).collect();
        let bytes = wanted.iter().map(size).fold(0, u64::saturating_add);
        if wanted.is_empty() { Ok(()) } else { self.supply.request(&wanted, bytes).map_err(Error::Cut) }
    }

    fn fill(&mut self, dir: &Rc<Dir>, directory: usize) -> Result<()> {
        for (index, entry) in self.children(directory) {
            if entry.kind() == EntryKind::Directory {
                let inner = self.directory(dir, entry)?;
                self.fill(&inner, index)?;
            } else {
                self.write_if_stale(dir, name(entry), index)?;
            }
        }
        Ok(())
    }

    fn directory(&mut self, parent: &Dir, entry: &TreeEntry) -> Result<Rc<Dir>> {
        self.check_cancelled()?;
        let (dir, change) = match parent.stat(name(entry))? {
            Some(old) if old.kind.is_dir() => (parent.enter(name(entry))?, None),
            Some(old) => {
                parent.remove(name(entry), old.kind)?;
                (parent.create(name(entry))?, Some(Change::Updated))
            }
            None => (parent.create(name(entry))?, Some(Change::Created)),
        };
        let adjusted = dir::set_owner_and_mode(&*dir, &dir.path, self.placement.owner, Some(entry.mode))?;
        if let Some(change) = change.or(adjusted.then_some(Change::Adjusted)) {
            self.supply.report(change, &dir.path);
        }
        if change.is_some() {
            parent.flush()?;
        }
        if is_closed(entry) {
            // If it is someone else's, whatever must be written in it will say so.
            _ = dir::set_owner_and_mode(&*dir, &dir.path, Owner::default(), Some(entry.mode | 0o700));
        }
        Ok(dir)
    }

    fn write_if_stale(&mut self, dir: &Rc<Dir>, name: &OsStr, index: usize) -> Result<()> {
        if self.stale.binary_search(&(index as u32)).is_err() {
            return Ok(());
        }
        self.check_cancelled()?;
        let entry = &self.manifest.entries[index];
        let (content, mut staged) = (self.content(entry)?, StagedFile::new(dir, name)?);
        staged.write(content.text.unwrap_or_default().as_bytes())?;
        let mut left = entry.size;
        while left > 0 {
            self.buffer.resize(left.min(PIECE_BYTES as u64) as usize, 0);
            self.supply.read_exact(&mut self.buffer).map_err(Error::Cut)?;
            staged.write(&self.buffer)?;
            left -= self.buffer.len() as u64;
        }
        let owner = self.placement.owner.or_that_of(dir.stat(name)?.filter(|old| old.kind == FileType::RegularFile));
        let staged = staged.seal(&content.sha256, owner, self.placement.mode_of(entry))?;
        if self.batch.add(staged) { self.commit() } else { Ok(()) }
    }

    fn commit(&mut self) -> Result<()> {
        std::mem::take(&mut self.batch).commit(|staged| {
            let (change, path) = (self.remove_obstacle(&staged.dir, &staged.name)?, staged.path());
            staged.publish()?;
            self.supply.report(change, &path);
            Ok(())
        })
    }

    fn finish(&mut self, dir: &Dir, directory: usize) -> Result<()> {
        let mut linked = false;
        for (index, entry) in self.children(directory) {
            match entry.kind() {
                EntryKind::Directory => {
                    let inner = dir.enter(name(entry))?;
                    self.finish(&inner, index)?;
                    if is_closed(entry) {
                        dir::set_owner_and_mode(&*inner, &inner.path, Owner::default(), Some(entry.mode))?;
                    }
                }
                EntryKind::Link => linked |= self.link(dir, entry)?,
                _ => {}
            }
        }
        let pruned = self.delete && self.prune(dir, directory)?;
        if linked || pruned { dir.flush() } else { Ok(()) }
    }

    /// Returns whether it changed anything.
    fn link(&mut self, dir: &Dir, entry: &TreeEntry) -> Result<bool> {
        let (name, owner) = (name(entry), self.placement.owner);
        let old = dir.stat(name)?.filter(|old| old.kind == FileType::Symlink);
        let change = match old {
            Some(old) if dir.target(name)? == entry.target => match old.belongs_to(owner) {
                true => return Ok(false),
                false => Change::Adjusted,
            },
            _ => self.remove_obstacle(dir, name)?,
        };
        dir.link(name, &entry.target, owner.or_that_of(old))?;
        self.supply.report(change, &dir.path.join(name));
        Ok(true)
    }

    /// A directory's entries, without those that are excluded.
    pub(super) fn children(&self, directory: usize) -> impl Iterator<Item = (usize, &'a TreeEntry)> + use<'a> {
        let (manifest, excludes) = (self.manifest, self.excludes);
        let children = manifest.children(directory).map(|index| (index, &manifest.entries[index]));
        children.filter(|(_, entry)| !excludes.matches(&entry.path, entry.kind() == EntryKind::Directory))
    }

    pub(super) fn content(&self, entry: &'a TreeEntry) -> Result<Content<'a>> {
        if entry.kind() == EntryKind::File {
            return Ok(Content { size: entry.size, sha256: Cow::Borrowed(&entry.sha256), text: None });
        }
        let text = str::from_utf8(&entry.path).ok().and_then(|path| self.placement.templates.get(path));
        let text = text.ok_or_else(|| Error::refused(name(entry), "is a template, but the source lacks its text"))?;
        let sha256 = digest(&SHA256, text.as_bytes()).as_ref().to_vec().into();
        Ok(Content { size: text.len() as u64, sha256, text: Some(text) })
    }

    pub(super) fn check_cancelled(&mut self) -> Result<()> {
        self.supply.check_cancelled().map_err(Error::Cut)
    }
}

/// Whether a directory's mode would keep this process from filling it.
fn is_closed(directory: &TreeEntry) -> bool {
    directory.mode & 0o700 != 0o700 && !rustix::process::geteuid().is_root()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    impl Supply for io::Empty {
        fn request(&mut self, _: &[u32], _: u64) -> io::Result<()> {
            Ok(())
        }

        fn check_cancelled(&mut self) -> io::Result<()> {
            Ok(())
        }

        fn report(&mut self, _: Change, _: &Path) {}
    }

    #[test]
    fn delete_refuses_the_root_by_any_name() {
        let (source, root) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let root = root.path();
        fs::create_dir_all(root.join("below/extra")).unwrap();
        std::os::unix::fs::symlink(root, root.join("link")).unwrap();
        let manifest = Manifest::decode(crate::sync::scan(source.path(), &[], false).unwrap().manifest).unwrap();
        let sync = |dest: &str| {
            let (dest, templates) = (&root.join(dest), &BTreeMap::new());
            let placement =
                Placement { dest, owner: Owner::default(), mode: None, delete: true, excludes: &[], templates };
            apply_with_root(root, &manifest, &placement, &mut io::empty())
        };
        for dest in ["", "below/..", "link", "missing/.."] {
            assert!(sync(dest).unwrap_err().to_string().contains("is the root directory"), "{dest}");
            assert!(root.join("below/extra").exists());
        }
        sync("below").unwrap();
        assert!(!root.join("below/extra").exists());
    }
}
