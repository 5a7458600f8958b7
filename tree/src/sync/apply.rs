//! Makes a destination match a manifest.
//!
//! One pass finds the files whose content differs. The next makes directories and writes those files. Links and
//! removals come last, so that a link never points at files that are still on their way, and a failed transfer removes
//! nothing. A dry run has the same first pass, and `preview` in place of the others.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use aws_lc_rs::digest::{SHA256, digest};
use leasehand_proto::v1::{EntryKind, TreeEntry};
use rustix::fs::{self, AtFlags, FileType};

use super::adjust::ModeSupport;
use super::hash::HashQueue;
use super::text_diff::TextDiffer;
use super::write::Written;
use super::{Basis, DigestCache, Placement, place_of_lone_file};
use crate::dir::{Dir, Metadata};
use crate::permissions::{self, initial_mode};
use crate::resolve::Resolved;
use crate::staged::Batch;
use crate::validate::name;
use crate::{Error, Excludes, Manifest, Result, shown};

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
    /// Asks for the contents of these entries, `bytes` in all, which are then read one after another. The
    /// supply may take parts of them from `basis`.
    fn request(&mut self, entries: &[u32], bytes: u64, basis: Basis) -> io::Result<()>;

    /// Fails once the job is to stop.
    fn check_cancelled(&mut self) -> io::Result<()>;

    /// Takes a change that was made, or that would have been in a dry run.
    fn report(&mut self, change: Change, path: &Path);

    /// Takes whole lines that show how the file that was last reported differs.
    fn show_diff(&mut self, lines: &str);

    /// Takes a sentence about something that the user may not have meant.
    fn warn(&mut self, warning: &str);
}

/// The state of one [`apply`]. Its passes are in `diff`, in this module with `write` and `adjust`, and in `prune`.
pub(super) struct Applier<'a> {
    pub manifest: &'a Manifest,
    pub placement: &'a Placement<'a>,
    pub excludes: &'a Excludes,
    pub supply: &'a mut dyn Supply,
    pub delete: bool,
    /// The entries of the files that must be written.
    pub stale: BTreeMap<usize, Stale>,
    pub hash_queue: HashQueue,
    pub cache: &'a mut DigestCache,
    pub basis: Basis,
    pub buffer: Vec<u8>,
    pub batch: Batch<Written>,
    pub differ: Option<TextDiffer>,
    pub mode_support: ModeSupport,
    pub has_warned_of_group: bool,
    /// The entries of the directories that were opened up to be filled, each with the mode to put back.
    opened: BTreeMap<usize, u32>,
}

/// Why a file must be written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stale {
    /// It is missing, or holds something else.
    Content,
    /// Its content is right, but only a new inode may be given the owner or mode.
    Inode,
}

/// What a file is to hold.
pub(super) struct Content<'a> {
    pub size: u64,
    pub sha256: Cow<'a, [u8]>,
    /// A template's text, which comes with the order and not from the supply.
    pub text: Option<&'a str>,
}

pub fn apply(
    manifest: &Manifest,
    placement: &Placement<'_>,
    supply: &mut dyn Supply,
    cache: &mut DigestCache,
) -> Result<()> {
    apply_with_root(Path::new("/"), manifest, placement, supply, cache)
}

pub(super) fn apply_with_root(
    root: &Path,
    manifest: &Manifest,
    placement: &Placement<'_>,
    supply: &mut dyn Supply,
    cache: &mut DigestCache,
) -> Result<()> {
    let excludes = &Excludes::new(placement.excludes.iter().chain(&manifest.excludes))?;
    let is_tree = manifest.entries[0].kind() == EntryKind::Directory;
    let mut job = Applier {
        manifest,
        placement,
        excludes,
        supply,
        delete: placement.delete && is_tree,
        stale: BTreeMap::new(),
        hash_queue: HashQueue::default(),
        cache,
        basis: Basis::default(),
        buffer: Vec::new(),
        batch: Batch::default(),
        differ: placement.diff.then(|| TextDiffer::new(placement.secret_digests)).transpose()?,
        mode_support: ModeSupport::default(),
        has_warned_of_group: false,
        opened: BTreeMap::new(),
    };
    if is_tree { job.tree(root) } else { job.lone_file() }
}

impl<'a> Applier<'a> {
    fn lone_file(&mut self) -> Result<()> {
        let Placement { dest, links, dry_run, .. } = *self.placement;
        let manifest = self.manifest;
        let (parent, name) = place_of_lone_file(dest, name(&manifest.entries[0]));
        let resolved = Resolved::new(parent, links, "open")?;
        if dry_run {
            let dir = resolved.found().map(|_| resolved.dir()).transpose()?;
            self.diff_entry(dir.as_ref(), name, 0)?;
            self.request()?;
            return self.preview_file(dir.as_ref(), name, &parent.join(name), 0);
        }
        let dir = resolved.create_dir(0o755)?;
        self.diff_entry(Some(&dir), name, 0)?;
        self.request()?;
        self.write_if_stale(&dir, name, 0)?;
        self.commit()
    }

    fn tree(&mut self, root: &Path) -> Result<()> {
        let Placement { dest, links, dry_run, .. } = *self.placement;
        let (resolved, mode) = (Resolved::new(dest, links, "open")?, self.manifest.entries[0].mode);
        let top = match resolved.found() {
            Some(found) if !found.kind.is_dir() => {
                let problem = "is not a directory, and the source is one; remove it, or name another";
                return Err(Error::refused(dest, problem));
            }
            Some(found) if self.delete && found.is_same(Metadata::of(&*Dir::open(root)?, root)?) => {
                return Err(Error::refused(
                    dest,
                    "is the root directory, which `delete` would empty; name one below it",
                ));
            }
            Some(_) => {
                let top = resolved.dir()?;
                self.adjust_top(&top)?;
                Some(top)
            }
            None if dry_run => {
                self.supply.report(Change::Created, dest);
                None
            }
            None => {
                let top = resolved.create_dir(initial_mode(mode) | 0o700)?;
                let mode = self.set_up_directory(&top, mode)?;
                self.supply.report(Change::Created, dest);
                self.open_up(&top, 0, mode);
                Some(top)
            }
        };
        self.diff(top.as_ref())?;
        self.request()?;
        match top {
            Some(top) if !dry_run => {
                self.fill(&top, 0)?;
                self.commit()?;
                self.finish(&top, 0)
            }
            top => self.preview(top.as_ref(), dest, 0),
        }
    }

    fn request(&mut self) -> Result<()> {
        let size = |index: usize| self.manifest.entries[index].size;
        let is_wanted = |index: &usize| size(*index) > 0 && (!self.placement.dry_run || self.shows_content(*index));
        let wanted = Vec::from_iter(self.stale.keys().copied().filter(is_wanted));
        let bytes = wanted.iter().copied().map(size).fold(0, u64::saturating_add);
        let wanted = Vec::from_iter(wanted.into_iter().map(|index| index as u32));
        let mut basis = std::mem::take(&mut self.basis);
        basis.schedule(wanted.iter().map(|index| (*index as usize, size(*index as usize))));
        if wanted.is_empty() { Ok(()) } else { self.supply.request(&wanted, bytes, basis).map_err(Error::Cut) }
    }

    fn fill(&mut self, dir: &Rc<Dir>, directory: usize) -> Result<()> {
        for (index, entry) in self.children(directory) {
            if entry.kind() == EntryKind::Directory {
                let (inner, mode) = self.directory(dir, entry)?;
                self.open_up(&inner, index, mode);
                self.fill(&inner, index)?;
            } else {
                self.write_if_stale(dir, name(entry), index)?;
            }
        }
        Ok(())
    }

    /// Makes or adjusts a directory, and returns it with its mode.
    fn directory(&mut self, parent: &Dir, entry: &TreeEntry) -> Result<(Rc<Dir>, u32)> {
        self.check_cancelled()?;
        let (name, old) = (name(entry), parent.stat(name(entry))?);
        if let Some(old) = old {
            if old.kind.is_dir() {
                let dir = parent.enter(name)?;
                return self.adjust_directory(&dir, entry).map(|mode| (dir, mode));
            }
            self.warn_if_link_to_directory(parent, name);
            parent.remove(name, old.kind)?;
        }
        let dir = parent.create(name, entry.mode)?;
        let mode = self.set_up_directory(&dir, entry.mode)?;
        self.supply.report(if old.is_some() { Change::Updated } else { Change::Created }, &dir.path);
        parent.flush()?;
        Ok((dir, mode))
    }

    /// Lets this process fill a directory whose mode would keep it out. `finish` puts the mode back.
    fn open_up(&mut self, dir: &Dir, index: usize, mode: u32) {
        let is_closed = mode & 0o700 != 0o700 && !rustix::process::geteuid().is_root();
        // If it is someone else's, whatever must be written in it will say so.
        if is_closed && permissions::set_mode(dir, mode | 0o700).is_ok() {
            self.opened.insert(index, mode);
        }
    }

    fn finish(&mut self, dir: &Dir, directory: usize) -> Result<()> {
        let mut linked = false;
        for (index, entry) in self.children(directory) {
            match entry.kind() {
                EntryKind::Directory => self.finish(&*dir.enter(name(entry))?, index)?,
                EntryKind::Link => linked |= self.link(dir, entry)?,
                _ => {}
            }
        }
        let pruned = self.delete && self.prune(dir, directory)?;
        if let Some(mode) = self.opened.remove(&directory) {
            permissions::try_set_mode(dir, &dir.path, mode)?;
        }
        if linked || pruned { dir.flush() } else { Ok(()) }
    }

    /// Returns whether the link differed.
    pub(super) fn link(&mut self, dir: &Dir, entry: &TreeEntry) -> Result<bool> {
        let (name, owner) = (name(entry), self.placement.owner);
        let old = dir.stat(name)?.filter(|old| old.kind == FileType::Symlink);
        let change = match old {
            Some(old) if dir.target(name)? == entry.target => match old.belongs_to(owner) {
                true => return Ok(false),
                false => Change::Adjusted,
            },
            _ => self.remove_obstacle(dir, name)?,
        };
        if !self.placement.dry_run {
            dir.link(name, &entry.target, owner.or_that_of(old))?;
        }
        self.supply.report(change, &dir.path.join(name));
        Ok(true)
    }

    /// A link such as `data -> /mnt/data` is often there on purpose, and replacing it hides what it leads to.
    pub(super) fn warn_if_link_to_directory(&mut self, dir: &Dir, name: &OsStr) {
        if let Ok(target) = dir.target(name)
            && fs::statat(dir, name, AtFlags::empty()).is_ok_and(|found| Metadata::from(found).kind.is_dir())
        {
            let (path, target) = (shown(&dir.path.join(name)), shown(OsStr::from_bytes(&target).as_ref()));
            let verb = if self.placement.dry_run { "would replace" } else { "replaces" };
            self.supply.warn(&format!(
                "this {verb} {path}, which is a link to the directory {target}; to keep such a link, exclude it"
            ));
        }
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
