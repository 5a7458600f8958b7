//! Reads a file or tree once, and hands over each blob as soon as it is full. The manifest comes last.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use bytes::Bytes;
use leasehand_proto::v1::{self, SavedBlob, TreeEntry};
use prost::Message;

use super::too_large;
use crate::blobs::{BLOB_BYTES, SMALL_BYTES, ends_pack};
use crate::checksum::{self, Checksum, Sha256};
use crate::dir::Metadata;
use crate::fetch::{KEPT_MODE, Selection};
use crate::manifest::{self, MAX_BLOBS, VERSION};
use crate::permissions::SET_ID;
use crate::walk::{Visitor, read_piece, walk};
use crate::{Error, Excludes, MAX_MANIFEST_BYTES, Result, shown};

/// Where an artifact's blobs go.
pub trait Sink {
    /// Takes the next blob, of at most 8 MiB.
    fn send(&mut self, blob: SavedBlob, bytes: &[u8]) -> io::Result<()>;

    /// Takes a sentence about something that the artifact lacks.
    fn warn(&mut self, warning: &str);
}

/// An artifact whose blobs have all been handed over.
pub struct Packed {
    /// The encoded manifest.
    pub manifest: Bytes,
    /// How many regular files it has.
    pub files: u64,
    /// Their size together.
    pub bytes: u64,
}

struct Packer<'a> {
    src: &'a Path,
    sink: &'a mut dyn Sink,
    limit: u64,
    manifest: v1::Manifest,
    /// The least that the entries take in the manifest. It bounds their memory before the manifest is encoded.
    name_bytes: u64,
    files: u64,
    bytes: u64,
    /// The open pack's content, and the entries in it. They learn their blob's index when it is sent.
    pack: Vec<u8>,
    packed: Vec<usize>,
    buffer: Vec<u8>,
}

/// Fails rather than read more than `limit` bytes. Holes are read as zeros, since a sync does not keep them.
pub fn pack(selection: &Selection<'_>, limit: u64, sink: &mut dyn Sink) -> Result<Packed> {
    let mut packer = Packer {
        src: selection.src,
        sink,
        limit,
        manifest: v1::Manifest { version: VERSION, excludes: selection.excludes.into(), ..Default::default() },
        name_bytes: 0,
        files: 0,
        bytes: 0,
        pack: Vec::new(),
        packed: Vec::new(),
        buffer: Vec::new(),
    };
    walk(selection.src, selection.links, &Excludes::new(selection.excludes)?, &mut packer)?;
    packer.close_pack()?;
    if packer.manifest.encoded_len() as u64 > MAX_MANIFEST_BYTES {
        return Err(packer.past_manifest_limits());
    }
    Ok(Packed { manifest: packer.manifest.encode_to_vec().into(), files: packer.files, bytes: packer.bytes })
}

impl Visitor for Packer<'_> {
    fn visit(&mut self, mut entry: TreeEntry, path: &Path, found: Metadata, file: Option<File>) -> Result<()> {
        self.name_bytes += (entry.path.len() + entry.target.len()) as u64;
        if self.name_bytes > MAX_MANIFEST_BYTES {
            return Err(self.past_manifest_limits());
        }
        if file.is_some() && entry.mode & SET_ID != 0 {
            self.sink.warn(&format!("{} is saved without its set-id bits", shown(path)));
        }
        entry.mode &= KEPT_MODE;
        let Some(file) = file else {
            self.manifest.entries.push(entry);
            return Ok(());
        };
        self.check_room(found.size)?;
        self.files += 1;
        // The size that was found is only a hint, because logs grow and files in /proc claim to be empty.
        read_piece(&file, path, SMALL_BYTES, &mut self.buffer)?;
        if self.buffer.len() < SMALL_BYTES { self.add_small(entry) } else { self.add_large(entry, path, &file) }
    }

    fn skip(&mut self, path: &Path) {
        self.sink.warn(&format!("skipped {}: it is a device, socket or pipe", shown(path)));
    }
}

impl Packer<'_> {
    /// Adds the file that is whole in the buffer.
    fn add_small(&mut self, mut entry: TreeEntry) -> Result<()> {
        self.count_buffer()?;
        let (length, sha256) = (self.buffer.len(), checksum::sha256(&self.buffer));
        entry.size = length as u64;
        entry.sha256 = Bytes::copy_from_slice(sha256.as_ref());
        if length > 0 {
            entry.offset = self.pack.len() as u64;
            self.pack.extend_from_slice(&self.buffer);
            self.packed.push(self.manifest.entries.len());
        }
        self.manifest.entries.push(entry);
        if ends_pack(self.pack.len(), length, sha256.as_ref()) { self.close_pack() } else { Ok(()) }
    }

    /// Adds the file whose start is in the buffer. A blob is a block of the file's digest, so one hash serves both.
    fn add_large(&mut self, mut entry: TreeEntry, path: &Path, file: &File) -> Result<()> {
        entry.blob = self.manifest.blobs.len() as u32;
        let mut blocks = Vec::new();
        loop {
            let room = BLOB_BYTES - self.buffer.len();
            self.buffer.reserve_exact(room);
            let read = file.take(room as u64).read_to_end(&mut self.buffer);
            read.map_err(|cause| Error::file("read", path, cause))?;
            let length = self.buffer.len();
            if length > 0 {
                self.count_buffer()?;
                let bytes = std::mem::take(&mut self.buffer);
                blocks.push(self.send(&bytes, Vec::new())?);
                self.buffer = bytes;
                self.buffer.clear();
                entry.size += length as u64;
            }
            if length < BLOB_BYTES {
                break;
            }
        }
        entry.sha256 = Bytes::copy_from_slice(Checksum::of_blocks(&blocks).as_ref());
        self.manifest.entries.push(entry);
        Ok(())
    }

    fn close_pack(&mut self) -> Result<()> {
        let (pack, mut files) = (std::mem::take(&mut self.pack), Vec::new());
        for index in self.packed.drain(..) {
            let entry = &mut self.manifest.entries[index];
            entry.blob = self.manifest.blobs.len() as u32;
            files.push(entry.size as u32);
        }
        if files.is_empty() { Ok(()) } else { self.send(&pack, files).map(drop) }
    }

    fn send(&mut self, bytes: &[u8], files: Vec<u32>) -> Result<Sha256> {
        if self.manifest.blobs.len() == MAX_BLOBS {
            return Err(self.past_manifest_limits());
        }
        let sha256 = checksum::sha256(bytes);
        let upload = v1::Upload { sha256: hex::encode(sha256), size: bytes.len() as u64 };
        self.manifest.blobs.push(upload.clone());
        self.sink.send(SavedBlob { upload: Some(upload), files }, bytes).map_err(Error::Cut)?;
        Ok(sha256)
    }

    fn count_buffer(&mut self) -> Result<()> {
        self.check_room(self.buffer.len() as u64)?;
        self.bytes += self.buffer.len() as u64;
        Ok(())
    }

    fn check_room(&self, more: u64) -> Result<()> {
        if more > self.limit - self.bytes { Err(Error::refused(self.src, too_large(self.limit))) } else { Ok(()) }
    }

    fn past_manifest_limits(&self) -> Error {
        Error::refused(self.src, format!("{}; save it in parts", manifest::past_limits()))
    }
}
