//! Reads a source once, to make its manifest and to cut its content into blobs.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use aws_lc_rs::digest::{Context, Digest, SHA256, digest};
use bytes::Bytes;
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, EntryKind, TreeEntry};
use leasehand_types::Upload;
use leasehand_types::limits::MAX_UPLOAD_BYTES;
use leasehand_types::syntax::format_size;
use prost::Message;

use super::hash::{FileRef, HashQueue, HashedFile};
use super::parallel::parallel_map;
use crate::blobs::{BLOB_BYTES, SMALL_BYTES, ends_pack};
use crate::checksum::Checksum;
use crate::dir::{Dir, Metadata};
use crate::manifest::{MAX_BLOBS, VERSION, past_limits};
use crate::walk::{Visitor, entry, read_piece, walk};
use crate::{Error, Excludes, Links, MAX_MANIFEST_BYTES, PIECE_BYTES, Result};

/// The text rides in the run's record, and in each job's order.
const MAX_TEMPLATE_BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct Scan {
    /// The encoded manifest.
    pub manifest: Bytes,
    pub blobs: Vec<Blob>,
    pub templates: BTreeMap<String, String>,
    /// The devices, sockets and pipes that were left out.
    pub skipped: Vec<PathBuf>,
}

/// A blob, and the way to read it again if the cluster lacks it.
#[derive(Default)]
pub struct Blob {
    pub upload: Upload,
    /// Each is a file, an offset and a length.
    parts: Vec<(PathBuf, u64, usize)>,
}

#[derive(Default)]
struct Scanner {
    scan: Scan,
    as_templates: bool,
    template_bytes: usize,
    /// `None` stands for a file that has gone.
    entries: Vec<Option<TreeEntry>>,
    hash_queue: HashQueue,
    /// Files that were read, and are placed while the next ones are.
    unplaced: Vec<(FileRef, Option<HashedFile>)>,
    /// The open pack's place among the blobs, and its digest so far.
    pack: Option<(usize, Context)>,
    /// The blob and offset of each content, by its size and digest.
    places: HashMap<(u64, Bytes), (u32, u64)>,
    buffer: Vec<u8>,
}

pub fn scan(path: &Path, links: Links, excludes: &[String], as_templates: bool) -> Result<Scan> {
    let mut scanner = Scanner { as_templates, ..Scanner::default() };
    walk(path, links, &Excludes::new(excludes)?, &mut scanner)?;
    scanner.hash_queued()?;
    scanner.place_unplaced()?;
    scanner.close_pack();
    let Scanner { mut scan, entries, .. } = scanner;
    let entries = entries.into_iter().flatten().collect();
    let blobs = scan.blobs.iter().map(|blob| blob.upload.clone().to_wire()).collect();
    let manifest = v1::Manifest { version: VERSION, entries, blobs, excludes: excludes.into() };
    scan.manifest = manifest.encode_to_vec().into();
    if scan.manifest.len() as u64 > MAX_MANIFEST_BYTES || scan.blobs.len() > MAX_BLOBS {
        return Err(Error::refused(path, format!("{}; sync it in parts", past_limits())));
    }
    Ok(scan)
}

impl Visitor for Scanner {
    fn visit(&mut self, mut entry: TreeEntry, path: &Path, _: Metadata, file: Option<File>) -> Result<()> {
        if let Some(file) = file {
            self.read(&mut entry, path, &file)?;
        }
        self.entries.push(Some(entry));
        Ok(())
    }

    fn find(&mut self, dir: &Rc<Dir>, name: OsString, relative: Vec<u8>) -> Result<()> {
        let is_full = self.hash_queue.add(dir, name, self.entries.len());
        self.entries.push(Some(entry(relative, EntryKind::File, 0)));
        if is_full { self.hash_queued() } else { Ok(()) }
    }

    fn skip(&mut self, path: &Path) {
        self.scan.skipped.push(path.into());
    }
}

impl Scanner {
    fn hash_queued(&mut self) -> Result<()> {
        let (hash_queue, as_templates, mut placed) = (std::mem::take(&mut self.hash_queue), self.as_templates, Ok(()));
        self.unplaced =
            hash_queue.read(|_, hashed| hashed.filter(|_| !as_templates), || placed = self.place_unplaced());
        placed
    }

    fn place_unplaced(&mut self) -> Result<()> {
        for ((dir, name, index), hashed) in std::mem::take(&mut self.unplaced) {
            let (Some(mut entry), path) = (self.entries[index].take(), dir.path.join(&name)) else { continue };
            if let Some(hashed) = hashed {
                entry.mode = hashed.found.mode;
                entry.size = hashed.found.size;
                entry.sha256 = Bytes::copy_from_slice(hashed.sha256.as_ref());
                self.place(&mut entry, |scanner, sha256| scanner.pack(path, &hashed.bytes, sha256));
            } else {
                let Some((file, found)) = self.open(&dir, &name)? else { continue };
                entry.mode = found.mode;
                self.read(&mut entry, &path, &file)?;
            }
            self.entries[index] = Some(entry);
        }
        Ok(())
    }

    fn read(&mut self, entry: &mut TreeEntry, path: &Path, file: &File) -> Result<()> {
        if self.as_templates { self.template(entry, path, file) } else { self.content(entry, path, file) }
    }

    fn template(&mut self, entry: &mut TreeEntry, path: &Path, file: &File) -> Result<()> {
        read_piece(file, path, MAX_TEMPLATE_BYTES + 1, &mut self.buffer)?;
        self.template_bytes += self.buffer.len() + entry.path.len();
        let refuse = |problem: &str| Error::refused(path, format!("{problem}; sync it without `template`"));
        if self.template_bytes > MAX_TEMPLATE_BYTES {
            let limit = format_size(MAX_TEMPLATE_BYTES as u64);
            return Err(refuse(&format!("takes the source's templates past their limit of {limit}")));
        }
        let name = str::from_utf8(&entry.path).map_err(|_| refuse("has a name that is not UTF-8"))?;
        let text = str::from_utf8(&self.buffer).map_err(|_| refuse("is not UTF-8 text"))?;
        self.scan.templates.insert(name.into(), text.into());
        entry.set_kind(EntryKind::Template);
        Ok(())
    }

    fn content(&mut self, entry: &mut TreeEntry, path: &Path, file: &File) -> Result<()> {
        let first = self.scan.blobs.len();
        read_piece(file, path, SMALL_BYTES, &mut self.buffer)?;
        if self.buffer.len() < SMALL_BYTES {
            let bytes = std::mem::take(&mut self.buffer);
            entry.size = bytes.len() as u64;
            entry.sha256 = Bytes::copy_from_slice(digest(&SHA256, &bytes).as_ref());
            self.place(entry, |scanner, sha256| scanner.pack(path.into(), &bytes, sha256));
            self.buffer = bytes;
        } else {
            (entry.size, entry.sha256) = self.cut(path, file)?;
            if self.places.contains_key(&(entry.size, entry.sha256.clone())) {
                self.scan.blobs.truncate(first);
            }
            self.place(entry, |_, _| (first as u32, 0));
        }
        Ok(())
    }

    /// Points an entry at its content, which goes to a `new` place unless an earlier file has the same.
    fn place(&mut self, entry: &mut TreeEntry, new: impl FnOnce(&mut Scanner, &[u8]) -> (u32, u64)) {
        let content = (entry.size, entry.sha256.clone());
        if let Some(place) = self.places.get(&content) {
            (entry.blob, entry.offset) = *place;
        } else if entry.size > 0 {
            (entry.blob, entry.offset) = new(self, &entry.sha256);
            self.places.insert(content, (entry.blob, entry.offset));
        }
    }

    /// Makes blobs of a file, for as long as it turns out to be. Returns its size and digest.
    fn cut(&mut self, path: &Path, file: &File) -> Result<(u64, Bytes)> {
        let (mut size, mut digests, mut ended) = (0, Vec::new(), false);
        while !ended {
            let claimed = file.metadata().map_or(0, |metadata| metadata.len()).max(size);
            if claimed > MAX_UPLOAD_BYTES {
                let limit = format_size(MAX_UPLOAD_BYTES);
                return Err(Error::refused(path, format!("is larger than the limit of {limit} for one file")));
            }
            let offsets = Vec::from_iter((size..=claimed).step_by(BLOB_BYTES));
            for hashed in
                parallel_map(&offsets, 1, |offset| Some(hash_blob(file, *offset)), || {}).into_iter().flatten()
            {
                let (length, sha256) = hashed.map_err(|cause| Error::file("read", path, cause))?;
                if length > 0 {
                    let upload = Upload::new(hex::encode(sha256), length as u64);
                    self.scan.blobs.push(Blob { upload, parts: vec![(path.into(), size, length)] });
                    digests.push(sha256);
                }
                size += length as u64;
                ended = length < BLOB_BYTES;
                if ended {
                    break;
                }
            }
        }
        Ok((size, Bytes::copy_from_slice(Checksum::of_blocks(&digests).as_ref())))
    }

    /// Adds a file's bytes to the open pack, and returns its place.
    fn pack(&mut self, path: PathBuf, bytes: &[u8], sha256: &[u8]) -> (u32, u64) {
        let (index, digest) = self.pack.get_or_insert_with(|| {
            self.scan.blobs.push(Blob::default());
            (self.scan.blobs.len() - 1, Context::new(&SHA256))
        });
        let (pack, length) = (&mut self.scan.blobs[*index], bytes.len());
        let place = (*index as u32, pack.upload.size);
        digest.update(bytes);
        pack.parts.push((path, 0, length));
        pack.upload.size += length as u64;
        if ends_pack(pack.upload.size as usize, length, sha256) {
            self.close_pack();
        }
        place
    }

    fn close_pack(&mut self) {
        if let Some((index, digest)) = self.pack.take() {
            self.scan.blobs[index].upload.sha256 = hex::encode(digest.finish());
        }
    }
}

/// The length and digest of the blob that begins at `offset`.
fn hash_blob(file: &File, offset: u64) -> std::io::Result<(usize, Digest)> {
    let (mut length, mut digest, mut piece) = (0, Context::new(&SHA256), vec![0; PIECE_BYTES]);
    while let read @ 1.. = file.read_at(&mut piece[..PIECE_BYTES.min(BLOB_BYTES - length)], offset + length as u64)? {
        digest.update(&piece[..read]);
        length += read;
    }
    Ok((length, digest.finish()))
}

impl Blob {
    /// At most 8 MiB. The controller checks them against the digest.
    pub fn read(&self) -> Result<Bytes> {
        let (mut bytes, mut filled) = (vec![0; self.upload.size as usize], 0);
        for (path, offset, length) in &self.parts {
            let read = File::open(path).and_then(|file| file.read_exact_at(&mut bytes[filled..][..*length], *offset));
            read.map_err(|cause| Error::file("read again", path, cause))?;
            filled += length;
        }
        Ok(bytes.into())
    }

    /// Names the file, if one has changed since the scan.
    pub fn check(&self, bytes: &[u8]) -> Result<()> {
        if hex::encode(digest(&SHA256, bytes)) != self.upload.sha256 {
            let others = if self.parts.len() > 1 { "or a file after it " } else { "" };
            return Err(Error::refused(&self.parts[0].0, format!("{others}changed while it was read; try again")));
        }
        Ok(())
    }
}
