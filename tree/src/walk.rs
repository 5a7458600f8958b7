//! Visits a file or tree in a manifest's order.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use leasehand_proto::v1::{EntryKind, TreeEntry};
use rustix::fs::FileType;

use crate::dir::{Dir, Found};
use crate::outline::{self, MAX_DEPTH, MAX_ENTRIES, MAX_PATH_BYTES};
use crate::{Error, Excludes, Result};

pub trait Visitor {
    /// A regular file comes open.
    fn visit(&mut self, entry: TreeEntry, path: &Path, file: Option<File>) -> Result<()>;

    /// Takes note of a device, socket or pipe.
    fn skip(&mut self, path: &Path);
}

struct Walk<'a, V> {
    excludes: &'a Excludes,
    visitor: &'a mut V,
    count: usize,
}

/// If `top` is itself a link, it is followed. No link below it is.
pub fn walk(top: &Path, excludes: &Excludes, visitor: &mut impl Visitor) -> Result<()> {
    let unreadable = |cause: io::Error| Error::file("read", top, cause);
    let found = Found::from(rustix::fs::stat(top).map_err(|cause| unreadable(cause.into()))?);
    match (found.kind, top.file_name()) {
        (FileType::Directory, _) => {
            visitor.visit(entry(Vec::new(), EntryKind::Directory, found.mode), top, None)?;
            Walk { excludes, visitor, count: 1 }.directory(&*Dir::open(top)?, &[], 1)
        }
        (FileType::RegularFile, Some(name)) => {
            let file = File::open(top).map_err(unreadable)?;
            visitor.visit(entry(name.as_bytes().into(), EntryKind::File, found.mode), top, Some(file))
        }
        _ => Err(Error::refused(top, "is a device, socket or pipe; only files and directories can be transferred")),
    }
}

impl<V: Visitor> Walk<'_, V> {
    fn directory(&mut self, dir: &Dir, parent: &[u8], depth: usize) -> Result<()> {
        for name in dir.names()? {
            let (relative, path) = (outline::join(parent, &name), dir.path.join(&name));
            // What was removed since the listing is simply not part of the tree.
            let Some(found) = dir.look(&name)? else { continue };
            if self.excludes.cover(&relative, found.kind.is_dir()) {
                continue;
            } else if found.is_special() {
                self.visitor.skip(&path);
                continue;
            }
            self.count += 1;
            if self.count > MAX_ENTRIES {
                return Err(Error::TooMany);
            } else if depth > MAX_DEPTH || relative.len() > MAX_PATH_BYTES {
                return Err(Error::TooDeep(path));
            }
            match found.kind {
                FileType::Directory => {
                    let Some(inner) = unless_gone(dir.enter(&name))? else { continue };
                    self.visitor.visit(entry(relative.clone(), EntryKind::Directory, found.mode), &path, None)?;
                    self.directory(&inner, &relative, depth + 1)?;
                }
                FileType::Symlink => {
                    let Some(target) = unless_gone(dir.target(&name))? else { continue };
                    let link = TreeEntry { target: target.into(), ..entry(relative, EntryKind::Link, 0) };
                    self.visitor.visit(link, &path, None)?;
                }
                _ => {
                    let Some((file, found)) = unless_gone(dir.read(&name))? else { continue };
                    self.visitor.visit(entry(relative, EntryKind::File, found.mode), &path, Some(file))?;
                }
            }
        }
        Ok(())
    }
}

/// Replaces `buffer` by the file's next `limit` bytes, or by all that are left.
pub fn read_piece(file: &File, path: &Path, limit: usize, buffer: &mut Vec<u8>) -> Result<()> {
    buffer.clear();
    buffer.reserve(limit);
    file.take(limit as u64).read_to_end(buffer).map(drop).map_err(|cause| Error::file("read", path, cause))
}

fn entry(path: Vec<u8>, kind: EntryKind, mode: u32) -> TreeEntry {
    TreeEntry { path: path.into(), kind: kind.into(), mode, ..TreeEntry::default() }
}

fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is(io::ErrorKind::NotFound) => Ok(None),
        other => other.map(Some),
    }
}
