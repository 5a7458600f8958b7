//! Checks that a list of entries describes one tree, and that no path leaves it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use leasehand_proto::v1::{EntryKind, TreeEntry};

use crate::{Error, Result, shown};

pub const MAX_ENTRIES: usize = 250_000;
/// Each level holds a descriptor and a stack frame.
pub const MAX_DEPTH: usize = 128;
pub const MAX_PATH_BYTES: usize = 4_095;

/// Checks entries from an untrusted manifest or fetch stream. Each must pass [`check`](Self::check), in order, before
/// its path is used. After an error, the rest of the list must be refused too.
#[derive(Default)]
pub struct TreeValidator {
    /// The names in the latest entry's path.
    latest: Vec<Vec<u8>>,
    latest_kind: EntryKind,
    /// The first entry was the top directory, and not a lone file.
    is_tree: bool,
    pub count: usize,
}

impl TreeValidator {
    /// Returns how many names the entry's path has.
    ///
    /// The strict order means that no path comes twice, and that each parent was listed as a directory. So no entry
    /// can be below a link.
    pub fn check(&mut self, entry: &TreeEntry) -> Result<usize> {
        let path = Path::new(OsStr::from_bytes(&entry.path[..entry.path.len().min(200)]));
        let refuse = |problem| Err(Error::Malformed(format!("the entry \"{}\" {problem}", shown(path))));
        let (kind, first) = (entry.kind(), self.count == 0);
        self.count += 1;
        if self.count > MAX_ENTRIES {
            return Err(Error::TooMany);
        } else if kind == EntryKind::Unknown || entry.mode > 0o7777 {
            return refuse("has an unknown kind or mode");
        } else if first && entry.path.is_empty() && kind == EntryKind::Directory {
            self.is_tree = true;
            self.latest_kind = kind;
            return Ok(0);
        }
        let names: Vec<_> = entry.path.split(|byte| *byte == b'/').take(MAX_DEPTH + 1).map(<[u8]>::to_vec).collect();
        let parent = &names[..names.len() - 1];
        let enterable = self.latest.len() - usize::from(self.latest_kind != EntryKind::Directory && !first);
        if names.len() > MAX_DEPTH || entry.path.len() > MAX_PATH_BYTES {
            return Err(Error::TooDeep(path.into()));
        } else if names.iter().any(|name| matches!(&name[..], b"" | b"." | b"..") || name.contains(&0)) {
            return refuse("is not a plain relative path");
        } else if !(self.is_tree || (first && matches!(kind, EntryKind::File | EntryKind::Template))) {
            return refuse("comes without a top directory");
        } else if !self.latest[..enterable].starts_with(parent) {
            return refuse("is not inside a directory that was listed before it");
        } else if names <= self.latest {
            return refuse("is repeated, or out of order");
        }
        self.latest = names;
        self.latest_kind = kind;
        Ok(self.latest.len())
    }
}

/// The last name of an entry's path.
pub fn name(entry: &TreeEntry) -> &OsStr {
    OsStr::from_bytes(entry.path.rsplit(|byte| *byte == b'/').next().unwrap_or_default())
}

/// The path of `name` in the directory `parent`, both counted from the top of the tree.
pub fn join(parent: &[u8], name: &OsStr) -> Vec<u8> {
    if parent.is_empty() { name.as_bytes().into() } else { [parent, b"/", name.as_bytes()].concat() }
}
