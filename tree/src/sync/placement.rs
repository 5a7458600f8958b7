//! Where a source goes, and which mode each of its entries is to have there.

use std::collections::BTreeMap;
use std::path::Path;

use leasehand_proto::v1::{EntryKind, TreeEntry};
use rustix::fs::FileType;

use crate::dir::Metadata;
use crate::{Links, Owner};

const SET_ID: u32 = 0o6000;
const WRITABLE_BY_OTHERS: u32 = 0o022;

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
        let Some(old) = old.filter(|old| self.keep_modes && old.kind == kind) else { return own };
        // A user could put a file there first, with a mode that serves them once the file is root's.
        let mut not_kept = 0;
        if kind.is_file() && !old.belongs_to(self.owner) {
            not_kept |= SET_ID;
        }
        if self.owner.takes_over(old) {
            not_kept |= WRITABLE_BY_OTHERS;
        }
        old.mode & (own | !not_kept)
    }
}
