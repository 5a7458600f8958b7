//! Writes a file or tree as a stream of frames.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::Path;

use bytes::Bytes;
use leasehand_proto::v1::fetch_frame::Body;
use leasehand_proto::v1::{FetchFrame, TreeEntry};
use leasehand_types::syntax::format_size;
use prost::Message;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use super::{MAGIC, VERSION};
use crate::checksum::Checksum;
use crate::dir::Metadata;
use crate::walk::{Visitor, read_piece, walk};
use crate::{Error, Excludes, Links, PIECE_BYTES, Result};

/// What to send, and how.
pub struct Selection<'a> {
    pub src: &'a Path,
    /// Which links on the way to `src` are followed.
    pub links: Links,
    pub excludes: &'a [String],
    /// The reader knows the frame for a hole. Otherwise holes are sent as zeros.
    pub sparse: bool,
}

struct Sender<'a, W, S> {
    selection: &'a Selection<'a>,
    out: W,
    skipped: S,
    limit: u64,
    written: u64,
    entries: u64,
    buffer: Vec<u8>,
}

/// Fails rather than write more than `limit` bytes. `skipped` is told of each device, socket and pipe.
pub fn send(selection: &Selection<'_>, limit: u64, out: impl Write, skipped: impl FnMut(&Path)) -> Result<()> {
    let mut sender = Sender { selection, out, skipped, limit, written: 0, entries: 0, buffer: Vec::new() };
    walk(selection.src, selection.links, &Excludes::new(selection.excludes)?, &mut sender)?;
    sender.frame(Body::End(sender.entries))?;
    sender.out.flush().map_err(Error::Cut)
}

impl<W: Write, S: FnMut(&Path)> Visitor for Sender<'_, W, S> {
    fn visit(&mut self, mut entry: TreeEntry, path: &Path, found: Metadata, file: Option<File>) -> Result<()> {
        if self.entries == 0 {
            self.write(&[&MAGIC[..], &[VERSION]].concat())?;
        }
        self.entries += 1;
        entry.modified_s = Some(found.modified.tv_sec);
        entry.modified_ns = found.modified.tv_nsec as u32;
        self.frame(Body::Entry(entry))?;
        let Some(file) = file else { return Ok(()) };
        // The size is not announced, because logs grow and files in /proc claim to be empty.
        let mut digest = Checksum::new();
        if self.selection.sparse && found.is_sparse {
            self.sparse_part(&file, path, found.size, &mut digest)?;
        }
        self.data(&file, path, u64::MAX, &mut digest)?;
        self.frame(Body::Sha256(Bytes::copy_from_slice(digest.finish().as_ref())))
    }

    fn skip(&mut self, path: &Path) {
        (self.skipped)(path);
    }
}

impl<W: Write, S> Sender<'_, W, S> {
    /// Sends the data and holes in about the first `size` bytes, and leaves the file's position after what it has sent.
    fn sparse_part(&mut self, mut file: &File, path: &Path, size: u64, digest: &mut Checksum) -> Result<()> {
        let mut offset = 0;
        while offset < size {
            let (start, end) = match seek(file, SeekFrom::Data(offset)) {
                Ok(start) => (start, seek(file, SeekFrom::Hole(start)).unwrap_or(size)),
                Err(Errno::NXIO) => (size, size),
                // This file system cannot tell where its holes are.
                Err(_) => break,
            };
            if start < offset || end <= offset || end < start {
                // Nor can one that accepts any seek and stays where it is.
                file.seek(io::SeekFrom::Start(offset)).map_err(|cause| Error::file("read", path, cause))?;
                break;
            } else if start > offset {
                digest.add_hole(start - offset);
                self.frame(Body::Hole(start - offset))?;
            }
            file.seek(io::SeekFrom::Start(start)).map_err(|cause| Error::file("read", path, cause))?;
            offset = start + self.data(file, path, end - start, digest)?;
            if offset < end {
                break;
            }
        }
        Ok(())
    }

    /// Sends the file's next `limit` bytes, or all that are left. Returns how many it sent.
    fn data(&mut self, file: &File, path: &Path, limit: u64, digest: &mut Checksum) -> Result<u64> {
        let mut sent = 0;
        while sent < limit {
            let wanted = (limit - sent).min(PIECE_BYTES as u64) as usize;
            read_piece(file, path, wanted, &mut self.buffer)?;
            digest.update(&self.buffer);
            sent += self.buffer.len() as u64;
            if !self.buffer.is_empty() {
                self.frame(Body::Data(Bytes::copy_from_slice(&self.buffer)))?;
            }
            if self.buffer.len() < wanted {
                break;
            }
        }
        Ok(sent)
    }

    fn frame(&mut self, body: Body) -> Result<()> {
        let frame = FetchFrame { body: Some(body) }.encode_to_vec();
        self.write(&(frame.len() as u32).to_be_bytes())?;
        self.write(&frame)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len() as u64;
        if self.written > self.limit {
            let problem = format!("is larger than the job's limit of {} of output", format_size(self.limit));
            return Err(Error::refused(self.selection.src, problem + "; fetch it in parts, or raise `max_output`"));
        }
        self.out.write_all(bytes).map_err(Error::Cut)
    }
}
