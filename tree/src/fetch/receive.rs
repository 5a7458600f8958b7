//! Unpacks a stream of frames, which may come from a hostile host, into one directory and nowhere else.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use leasehand_model::HostName;
use leasehand_proto::v1::fetch_frame::Body;
use leasehand_proto::v1::{EntryKind, FetchFrame, TreeEntry};
use prost::Message;

use super::{MAGIC, VERSION};
use crate::dir::{self, Dir, Owner};
use crate::staged::{Batch, StagedFile};
use crate::validate::{TreeValidator, name};
use crate::{Error, PIECE_BYTES, Result};

const MAX_FRAME_BYTES: usize = PIECE_BYTES + 16;
/// No set-id or sticky bit, and no writing by others.
const KEPT_MODE: u32 = 0o755;

#[derive(Default)]
pub struct Received {
    pub files: u64,
    pub bytes: u64,
}

struct Receiver<R> {
    stream: R,
    /// The host's directory, and those below it down to the latest entry.
    dirs: Vec<Rc<Dir>>,
    batch: Batch,
    received: Received,
}

/// Writes below `dest/host`. After a failure, each file there is either as it was or whole.
pub fn receive(mut stream: impl Read, dest: &Path, host: &HostName) -> Result<Received> {
    let mut head = [0; 8];
    read(&mut stream, &mut head)?;
    if !head.starts_with(MAGIC) {
        return Err(Error::Malformed("it is not the output of a fetch".into()));
    } else if head[7] != VERSION {
        return Err(Error::Version(head[7].into()));
    }
    let top = Dir::open_or_create(dest)?.create(OsStr::new(host.as_str()))?;
    Receiver { stream, dirs: vec![top], batch: Batch::default(), received: Received::default() }.run()
}

impl<R: Read> Receiver<R> {
    fn run(mut self) -> Result<Received> {
        let mut validator = TreeValidator::default();
        loop {
            match self.frame()? {
                Body::Entry(entry) => match validator.check(&entry)? {
                    0 => {}
                    depth => self.entry(&entry, depth)?,
                },
                Body::End(count) if count == validator.count as u64 => return self.commit().map(|()| self.received),
                _ => return Err(out_of_place()),
            }
        }
    }

    fn entry(&mut self, entry: &TreeEntry, depth: usize) -> Result<()> {
        self.dirs.truncate(depth);
        let (dir, name) = (self.dirs[depth - 1].clone(), name(entry));
        match entry.kind() {
            EntryKind::File => self.file(StagedFile::new(&dir, name)?, entry.mode),
            EntryKind::Link => {
                remove_obstacle(&dir, name).and_then(|()| dir.link(name, &entry.target, Owner::default()))
            }
            EntryKind::Directory => {
                if let Some(old) = dir.stat(name)?.filter(|old| !old.kind.is_dir()) {
                    dir.remove(name, old.kind)?;
                }
                let inner = dir.create(name)?;
                dir::set_owner_and_mode(&*inner, &inner.path, Owner::default(), Some(entry.mode & KEPT_MODE | 0o700))?;
                self.dirs.push(inner);
                Ok(())
            }
            EntryKind::Template | EntryKind::Unknown => Err(out_of_place()),
        }
    }

    fn file(&mut self, mut staged: StagedFile, mode: u32) -> Result<()> {
        let sha256 = loop {
            match self.frame()? {
                Body::Data(data) => {
                    staged.write(&data)?;
                    self.received.bytes += data.len() as u64;
                }
                Body::Sha256(sha256) => break sha256,
                _ => return Err(out_of_place()),
            }
        };
        self.received.files += 1;
        let staged = staged.seal(&sha256, Owner::default(), mode & KEPT_MODE | 0o400)?;
        if self.batch.add(staged) { self.commit() } else { Ok(()) }
    }

    fn commit(&mut self) -> Result<()> {
        std::mem::take(&mut self.batch)
            .commit(|staged| remove_obstacle(&staged.dir, &staged.name).and_then(|()| staged.publish()))
    }

    fn frame(&mut self) -> Result<Body> {
        let mut length = [0; 4];
        read(&mut self.stream, &mut length)?;
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(Error::Malformed(format!("a frame has {length} bytes, and the limit is {MAX_FRAME_BYTES}")));
        }
        let mut frame = vec![0; length];
        read(&mut self.stream, &mut frame)?;
        FetchFrame::decode(Bytes::from(frame)).ok().and_then(|frame| frame.body).ok_or_else(out_of_place)
    }
}

/// Only an empty directory gives way: a host must not be able to remove what was fetched before.
fn remove_obstacle(dir: &Dir, name: &OsStr) -> Result<()> {
    match dir.stat(name)? {
        Some(old) if old.kind.is_dir() => dir.remove(name, old.kind),
        _ => Ok(()),
    }
}

fn read(stream: &mut impl Read, buffer: &mut [u8]) -> Result<()> {
    stream.read_exact(buffer).map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::Cut(io::Error::other("the host's stream is cut short")),
        _ => Error::Cut(cause),
    })
}

fn out_of_place() -> Error {
    Error::Malformed("a frame is unknown, or out of place".into())
}
