//! Writes an artifact on a client's machine, by handing it to the receiver of a fetch.

use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use leasehand_proto::v1::fetch_frame::Body;
use leasehand_proto::v1::{EntryKind, TreeEntry};
use leasehand_types::Upload;

use crate::dir::is_special;
use crate::fetch::{KEPT_MODE, Received, write_frames};
use crate::manifest::malformed;
use crate::resolve::Resolved;
use crate::sync::place_of_lone_file;
use crate::validate::name;
use crate::{Error, Links, MAX_MANIFEST_BYTES, Manifest, PIECE_BYTES, Result};

/// Gives the frames that a fetch of the same files would have.
struct Frames<R> {
    stream: R,
    entries: std::vec::IntoIter<TreeEntry>,
    count: u64,
    /// How much of the current file is yet to come, and its digest.
    file: Option<(u64, Bytes)>,
}

/// Reads the manifest `tree` from `stream`, and then the contents of its files. `dest` means what it does to a sync.
///
/// Also returns the directory that holds the file, or the tree's contents.
pub fn unpack(mut stream: impl Read, tree: &Upload, dest: &Path, links: Links) -> Result<(PathBuf, Received)> {
    let encoded = read(&mut stream, tree.size.min(MAX_MANIFEST_BYTES))?;
    if hex::encode(digest(&SHA256, &encoded)) != tree.sha256 {
        return Err(malformed("it does not match its SHA-256; its stored copy is damaged"));
    }
    let mut entries = Manifest::decode(encoded)?.entries;
    let top = &mut entries[0];
    let dir = if top.kind() == EntryKind::Directory {
        let resolved = Resolved::new(dest, links, "open")?;
        if resolved.found().is_some_and(|found| !found.kind.is_dir()) {
            return Err(Error::refused(
                dest,
                "is not a directory, and the artifact is one; remove it, or name another",
            ));
        }
        resolved.create_dir(top.mode & KEPT_MODE | 0o700)?
    } else {
        let (parent, name) = place_of_lone_file(dest, name(top));
        let dir = Resolved::new(parent, links, "open")?.create_dir(0o755)?;
        if dir.stat(name)?.is_some_and(|old| is_special(old.kind)) {
            return Err(Error::refused(parent.join(name), "is a device, socket or pipe; name a file or directory"));
        }
        top.path = Bytes::copy_from_slice(name.as_bytes());
        dir
    };
    let (path, parent) = (dir.path.clone(), dir.parent()?);
    let mut frames = Frames { stream, count: entries.len() as u64, entries: entries.into_iter(), file: None };
    Ok((path, write_frames(|| frames.next(), parent, dir)?))
}

impl<R: Read> Frames<R> {
    fn next(&mut self) -> Result<Body> {
        match self.file.take() {
            Some((0, sha256)) => Ok(Body::Sha256(sha256)),
            Some((left, sha256)) => {
                let length = left.min(PIECE_BYTES as u64);
                self.file = Some((left - length, sha256));
                read(&mut self.stream, length).map(Body::Data)
            }
            None => {
                let Some(entry) = self.entries.next() else { return Ok(Body::End(self.count)) };
                self.file = (entry.kind() == EntryKind::File).then(|| (entry.size, entry.sha256.clone()));
                Ok(Body::Entry(entry))
            }
        }
    }
}

fn read(stream: &mut impl Read, length: u64) -> Result<Bytes> {
    let mut bytes = vec![0; length as usize];
    stream.read_exact(&mut bytes).map_err(|_| Error::Cut(io::Error::other("the download is cut short")))?;
    Ok(bytes.into())
}
