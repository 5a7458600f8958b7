//! Visits a file or tree in a manifest's order.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use leasehand_proto::v1::{EntryKind, TreeEntry};
use rustix::fs::FileType;

use crate::dir::{self, Dir, Metadata};
use crate::resolve::Resolved;
use crate::validate::{self, MAX_DEPTH, MAX_ENTRIES, MAX_PATH_BYTES};
use crate::{Error, Excludes, Links, Result};

pub trait Visitor {
    /// A regular file comes open.
    fn visit(&mut self, entry: TreeEntry, path: &Path, found: Metadata, file: Option<File>) -> Result<()>;

    /// Takes note of a device, socket or pipe.
    fn skip(&mut self, path: &Path);

    /// Takes a regular file below the top, not yet open.
    fn find(&mut self, dir: &Rc<Dir>, name: OsString, relative: Vec<u8>) -> Result<()> {
        let Some((file, found)) = self.open(dir, &name)? else { return Ok(()) };
        self.visit(entry(relative, EntryKind::File, found.mode), &dir.path.join(name), found, Some(file))
    }

    /// Opens a file that was found, unless it has gone, or a device is mounted over it.
    fn open(&mut self, dir: &Dir, name: &OsStr) -> Result<Option<(File, Metadata)>> {
        if dir.stat(name)?.is_some_and(|found| dir::is_special(found.kind)) {
            self.skip(&dir.path.join(name));
            return Ok(None);
        }
        unless_gone(dir.read(name))
    }
}

struct Walk<'a, V> {
    excludes: &'a Excludes,
    visitor: &'a mut V,
    count: usize,
}

/// Links on the way to `top`, and `top` itself, are followed as far as `links` allows. No link below it is.
pub fn walk(top: &Path, links: Links, excludes: &Excludes, visitor: &mut impl Visitor) -> Result<()> {
    let resolved = Resolved::new(top, links, "read")?;
    // Empty text would otherwise mean the working directory.
    let found = resolved.found().filter(|_| !top.as_os_str().is_empty());
    let found = found.ok_or_else(|| Error::file("read", top, rustix::io::Errno::NOENT))?;
    match (found.kind, top.file_name()) {
        (FileType::Directory, _) => {
            visitor.visit(entry(Vec::new(), EntryKind::Directory, found.mode), top, found, None)?;
            Walk { excludes, visitor, count: 1 }.directory(&resolved.dir()?, &[], 1)
        }
        (FileType::RegularFile, Some(name)) => visitor.visit(
            entry(name.as_bytes().into(), EntryKind::File, found.mode),
            top,
            found,
            Some(resolved.file()?),
        ),
        _ => Err(Error::refused(top, "is a device, socket or pipe; only files and directories can be transferred")),
    }
}

impl<V: Visitor> Walk<'_, V> {
    fn directory(&mut self, dir: &Rc<Dir>, parent: &[u8], depth: usize) -> Result<()> {
        for (name, listed) in dir.listing()? {
            let (relative, path) = (validate::join(parent, &name), || dir.path.join(&name));
            let (kind, found) = match listed {
                FileType::RegularFile => (listed, None),
                _ => match dir.stat(&name)? {
                    Some(found) => (found.kind, Some(found)),
                    // What was removed since the listing is simply not part of the tree.
                    None => continue,
                },
            };
            if self.excludes.matches(&relative, kind.is_dir()) {
                continue;
            } else if dir::is_special(kind) {
                self.visitor.skip(&path());
                continue;
            }
            self.count += 1;
            if self.count > MAX_ENTRIES {
                return Err(Error::TooMany);
            } else if depth > MAX_DEPTH || relative.len() > MAX_PATH_BYTES {
                return Err(Error::TooDeep(path()));
            }
            match (kind, found) {
                (FileType::Directory, Some(found)) => {
                    let Some(inner) = unless_gone(dir.enter(&name))? else { continue };
                    self.visitor.visit(
                        entry(relative.clone(), EntryKind::Directory, found.mode),
                        &path(),
                        found,
                        None,
                    )?;
                    self.directory(&inner, &relative, depth + 1)?;
                }
                (FileType::Symlink, Some(found)) => {
                    let Some(target) = unless_gone(dir.target(&name))? else { continue };
                    let link = TreeEntry { target: target.into(), ..entry(relative, EntryKind::Link, 0) };
                    self.visitor.visit(link, &path(), found, None)?;
                }
                _ => self.visitor.find(dir, name, relative)?,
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

pub fn entry(path: Vec<u8>, kind: EntryKind, mode: u32) -> TreeEntry {
    TreeEntry { path: path.into(), kind: kind.into(), mode, ..TreeEntry::default() }
}

fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is(io::ErrorKind::NotFound) => Ok(None),
        other => other.map(Some),
    }
}
