//! Reads a source once, to make its manifest and to cut its content into blobs.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, EntryKind, TreeEntry};
use leasehand_types::Upload;
use leasehand_types::limits::MAX_UPLOAD_BYTES;
use leasehand_types::syntax::format_size;
use prost::Message;

use super::DigestCache;
use super::hash::{FileRef, HashQueue, HashedFile};
use super::pack::OpenPack;
use super::parallel::parallel_map;
use crate::blobs::{BLOB_BYTES, SMALL_BYTES, ends_pack};
use crate::checksum::{Checksum, Sha256, sha256, to_array};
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
    pack: Option<OpenPack>,
    cache: DigestCache,
    /// The blob and offset of each content, by its size and digest.
    places: HashMap<(u64, Sha256), (u32, u64)>,
    buffer: Vec<u8>,
}

pub fn scan(
    path: &Path,
    links: Links,
    excludes: &[String],
    as_templates: bool,
    cache: &mut DigestCache,
) -> Result<Scan> {
    let mut scanner = Scanner { as_templates, cache: std::mem::take(cache), ..Scanner::default() };
    walk(path, links, &Excludes::new(excludes)?, &mut scanner)?;
    scanner.hash_queued()?;
    scanner.place_unplaced()?;
    scanner.close_pack()?;
    *cache = scanner.cache;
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
    fn visit(&mut self, mut entry: TreeEntry, path: &Path, found: Metadata, file: Option<File>) -> Result<()> {
        if let Some(file) = file {
            self.read(&mut entry, path, &file, found)?;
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
        let is_packed = |hashed: &HashedFile| !as_templates && hashed.found.size < SMALL_BYTES as u64;
        self.unplaced = hash_queue.read(
            &self.cache.remembered(),
            |_, hashed| hashed.filter(is_packed),
            || placed = self.place_unplaced(),
        );
        placed
    }

    fn place_unplaced(&mut self) -> Result<()> {
        for ((dir, name, index), hashed) in std::mem::take(&mut self.unplaced) {
            let (Some(mut entry), path) = (self.entries[index].take(), dir.path.join(&name)) else { continue };
            if let Some(hashed) = hashed {
                entry.mode = hashed.found.mode;
                self.cache.keep_file(hashed.found, &[hashed.sha256]);
                self.place_small(&mut entry, path, hashed.found.size, hashed.sha256, hashed.bytes)?;
            } else {
                let Some((file, found)) = self.open(&dir, &name)? else { continue };
                entry.mode = found.mode;
                self.read(&mut entry, &path, &file, found)?;
            }
            self.entries[index] = Some(entry);
        }
        Ok(())
    }

    fn read(&mut self, entry: &mut TreeEntry, path: &Path, file: &File, found: Metadata) -> Result<()> {
        if self.as_templates { self.template(entry, path, file) } else { self.content(entry, path, file, found) }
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

    fn content(&mut self, entry: &mut TreeEntry, path: &Path, file: &File, found: Metadata) -> Result<()> {
        let remembered = self.cache.remembered().of_file(found).map(<[_]>::to_vec);
        let (size, blocks) = match remembered.filter(|_| found.size >= SMALL_BYTES as u64) {
            Some(blocks) => (found.size, blocks),
            None => {
                read_piece(file, path, SMALL_BYTES, &mut self.buffer)?;
                match self.buffer.len() {
                    length @ ..SMALL_BYTES => (length as u64, vec![sha256(&self.buffer)]),
                    _ => hash_blocks(path, file)?,
                }
            }
        };
        if size == found.size {
            self.cache.keep_file(found, &blocks);
        }
        let digest = Checksum::of_blocks(&blocks);
        if size < SMALL_BYTES as u64 && size == self.buffer.len() as u64 {
            return self.place_small(entry, path.into(), size, digest, Some(self.buffer.clone()));
        }
        self.place(entry, size, digest, |scanner| {
            let first = scanner.scan.blobs.len() as u32;
            for (block, offset) in blocks.iter().zip((0..size).step_by(BLOB_BYTES)) {
                let length = (size - offset).min(BLOB_BYTES as u64);
                let upload = Upload::new(hex::encode(block), length);
                scanner.scan.blobs.push(Blob { upload, parts: vec![(path.into(), offset, length as usize)] });
            }
            Ok((first, 0))
        })
    }

    /// Points an entry at its content, which goes to a `new` place unless an earlier file has the same.
    fn place(
        &mut self,
        entry: &mut TreeEntry,
        size: u64,
        digest: Sha256,
        new: impl FnOnce(&mut Scanner) -> Result<(u32, u64)>,
    ) -> Result<()> {
        (entry.size, entry.sha256) = (size, Bytes::copy_from_slice(&digest));
        if let Some(place) = self.places.get(&(size, digest)) {
            (entry.blob, entry.offset) = *place;
        } else if size > 0 {
            (entry.blob, entry.offset) = new(self)?;
            self.places.insert((size, digest), (entry.blob, entry.offset));
        }
        Ok(())
    }

    /// Places a file in the open pack.
    fn place_small(
        &mut self,
        entry: &mut TreeEntry,
        path: PathBuf,
        size: u64,
        digest: Sha256,
        content: Option<Vec<u8>>,
    ) -> Result<()> {
        self.place(entry, size, digest, |scanner| {
            let open = scanner.pack.get_or_insert_with(|| {
                scanner.scan.blobs.push(Blob::default());
                OpenPack::new(scanner.scan.blobs.len() - 1)
            });
            open.add(digest, content);
            let pack = &mut scanner.scan.blobs[open.index];
            let place = (open.index as u32, pack.upload.size);
            pack.parts.push((path, 0, size as usize));
            pack.upload.size += size;
            if ends_pack(pack.upload.size as usize, size as usize, &digest) {
                scanner.close_pack()?;
            }
            Ok(place)
        })
    }

    fn close_pack(&mut self) -> Result<()> {
        if let Some(open) = self.pack.take() {
            let pack = &mut self.scan.blobs[open.index];
            pack.upload.sha256 = hex::encode(open.close(&pack.parts, &mut self.cache)?);
        }
        Ok(())
    }
}

/// Reads a file for as long as it turns out to be. Returns its size, and the digest of each blob that it makes.
fn hash_blocks(path: &Path, file: &File) -> Result<(u64, Vec<Sha256>)> {
    let (mut size, mut digests) = (0, Vec::new());
    loop {
        let claimed = file.metadata().map_or(0, |metadata| metadata.len()).max(size);
        if claimed > MAX_UPLOAD_BYTES {
            let limit = format_size(MAX_UPLOAD_BYTES);
            return Err(Error::refused(path, format!("is larger than the limit of {limit} for one file")));
        }
        let offsets = Vec::from_iter((size..=claimed).step_by(BLOB_BYTES));
        for hashed in parallel_map(&offsets, 1, |offset| Some(hash_blob(file, *offset)), || {}).into_iter().flatten() {
            let (length, sha256) = hashed.map_err(|cause| Error::file("read", path, cause))?;
            size += length as u64;
            if length > 0 || size == 0 {
                digests.push(sha256);
            }
            if length < BLOB_BYTES {
                return Ok((size, digests));
            }
        }
    }
}

/// The length and digest of the blob that begins at `offset`.
fn hash_blob(file: &File, offset: u64) -> std::io::Result<(usize, Sha256)> {
    let (mut length, mut digest, mut piece) = (0, Context::new(&SHA256), vec![0; PIECE_BYTES]);
    while let read @ 1.. = file.read_at(&mut piece[..PIECE_BYTES.min(BLOB_BYTES - length)], offset + length as u64)? {
        digest.update(&piece[..read]);
        length += read;
    }
    Ok((length, to_array(digest.finish())))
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
        if hex::encode(sha256(bytes)) != self.upload.sha256 {
            let others = if self.parts.len() > 1 { "or a file after it " } else { "" };
            return Err(Error::refused(
                &self.parts[0].0,
                format!("{others}changed while it was read; try again, with --checksum if this lasts"),
            ));
        }
        Ok(())
    }
}
