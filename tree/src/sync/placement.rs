//! Where a source goes, and which mode each of its entries is to have there.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use leasehand_proto::v1::{EntryKind, TreeEntry};
use rustix::fs::FileType;

use crate::dir::Metadata;
use crate::permissions::SET_ID;
use crate::{Links, Owner};

pub(super) const STICKY: u32 = 0o1000;

/// Where a source goes, and how.
pub struct Placement<'a> {
    pub dest: &'a Path,
    /// Which links on the way to `dest` are followed.
    pub links: Links,
    pub owner: Owner,
    pub mode: Option<u32>,
    pub keep_modes: bool,
    pub in_place: bool,
    pub delete: bool,
    pub dry_run: bool,
    pub diff: bool,
    /// What to mask in diffs, as made by [`digest_secrets`](super::digest_secrets).
    pub secret_digests: &'a [u8],
    pub excludes: &'a [String],
    pub templates: &'a BTreeMap<String, String>,
}

impl Placement<'_> {
    /// The mode for a file or directory, given what has its name now.
    pub(super) fn mode_of(&self, entry: &TreeEntry, old: Option<Metadata>) -> u32 {
        let (kind, own) = match entry.kind() {
            EntryKind::Directory => (FileType::Directory, entry.mode),
            _ => (FileType::RegularFile, self.mode.unwrap_or(entry.mode)),
        };
        old.filter(|old| self.keep_modes && old.kind == kind).map_or(own, |old| self.kept_mode(old, own))
    }

    /// What an entry keeps of its mode, where a new one would get `own`.
    ///
    /// A user could put it there first, with a mode that serves them once it is root's. So one that is taken from an
    /// ordinary user grants nothing that a new one would not.
    pub(super) fn kept_mode(&self, old: Metadata, own: u32) -> u32 {
        if self.owner.takes_over(old) {
            // The sticky bit of a directory takes a right away.
            old.mode & own | if old.kind.is_dir() { (old.mode | own) & STICKY } else { 0 }
        } else if old.kind.is_file() && !old.belongs_to(self.owner) {
            old.mode & (own | !SET_ID)
        } else {
            old.mode
        }
    }
}

/// The directory and name for a lone file called `own_name`. It becomes `dest`, or goes into it if that is a directory.
pub fn place_of_lone_file<'a>(dest: &'a Path, own_name: &'a OsStr) -> (&'a Path, &'a OsStr) {
    // This follows any link, but only chooses between two paths, and the one that is chosen is then checked.
    let into = dest.is_dir() || [&b"/"[..], b"/."].iter().any(|end| dest.as_os_str().as_bytes().ends_with(end));
    match (dest.parent(), dest.file_name()) {
        (Some(parent), Some(name)) if !into => (parent, name),
        _ => (dest, own_name),
    }
}
