//! Writes a file or tree as a stream of frames.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use bytes::Bytes;
use leasehand_model::syntax::format_size;
use leasehand_proto::v1::fetch_frame::Body;
use leasehand_proto::v1::{FetchFrame, TreeEntry};
use prost::Message;

use super::{MAGIC, VERSION};
use crate::checksum::Checksum;
use crate::walk::{Visitor, read_piece, walk};
use crate::{Error, Excludes, PIECE_BYTES, Result};

struct Sender<'a, W, S> {
    src: &'a Path,
    out: W,
    skipped: S,
    limit: u64,
    written: u64,
    entries: u64,
    buffer: Vec<u8>,
}

/// Fails rather than write more than `limit` bytes. `skipped` is told of each device, socket and pipe.
pub fn send(src: &Path, excludes: &[String], limit: u64, out: impl Write, skipped: impl FnMut(&Path)) -> Result<()> {
    let mut sender = Sender { src, out, skipped, limit, written: 0, entries: 0, buffer: Vec::new() };
    walk(src, &Excludes::new(excludes)?, &mut sender)?;
    sender.frame(Body::End(sender.entries))?;
    sender.out.flush().map_err(Error::Cut)
}

impl<W: Write, S: FnMut(&Path)> Visitor for Sender<'_, W, S> {
    fn visit(&mut self, entry: TreeEntry, path: &Path, file: Option<File>) -> Result<()> {
        if self.entries == 0 {
            self.write(&[&MAGIC[..], &[VERSION]].concat())?;
        }
        self.entries += 1;
        self.frame(Body::Entry(entry))?;
        let Some(file) = file else { return Ok(()) };
        // The size is not announced, because logs grow and files in /proc claim to be empty.
        let mut digest = Checksum::new();
        loop {
            read_piece(&file, path, PIECE_BYTES, &mut self.buffer)?;
            digest.update(&self.buffer);
            if !self.buffer.is_empty() {
                self.frame(Body::Data(Bytes::copy_from_slice(&self.buffer)))?;
            }
            if self.buffer.len() < PIECE_BYTES {
                return self.frame(Body::Sha256(Bytes::copy_from_slice(digest.finish().as_ref())));
            }
        }
    }

    fn skip(&mut self, path: &Path) {
        (self.skipped)(path);
    }
}

impl<W: Write, S> Sender<'_, W, S> {
    fn frame(&mut self, body: Body) -> Result<()> {
        let frame = FetchFrame { body: Some(body) }.encode_to_vec();
        self.write(&(frame.len() as u32).to_be_bytes())?;
        self.write(&frame)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.written += bytes.len() as u64;
        if self.written > self.limit {
            let problem = format!("is larger than the job's limit of {} of output", format_size(self.limit));
            return Err(Error::refused(self.src, problem + "; fetch it in parts, or raise `max_output`"));
        }
        self.out.write_all(bytes).map_err(Error::Cut)
    }
}
