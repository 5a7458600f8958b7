//! Unpacks a stream of frames, which may come from a hostile host, into one directory and nowhere else.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use leasehand_proto::v1::fetch_frame::Body;
use leasehand_proto::v1::{EntryKind, FetchFrame, TreeEntry};
use leasehand_types::HostName;
use leasehand_types::syntax::format_size;
use prost::Message;
use rustix::fs::{self, AtFlags, Timespec};

use super::host_dir::untrusted_owner;
use super::{KEPT_MODE, MAGIC, MAX_HOLE_BYTES, VERSION};
use crate::dir::{Dir, Metadata, only_modified};
use crate::permissions::try_set_mode;
use crate::resolve::Resolved;
use crate::staged::{Batch, StagedFile};
use crate::validate::{TreeValidator, name};
use crate::{Error, Links, Owner, PIECE_BYTES, Result, shown};

const MAX_FRAME_BYTES: usize = PIECE_BYTES + 16;
/// What is kept of a mode where the host's directory belongs to a user who is not to read the files.
const PRIVATE_MODE: u32 = 0o700;
/// The directories that may wait for their times. Each holds a descriptor.
const MAX_FINISHED_DIRS: usize = 64;

#[derive(Default)]
pub struct Received {
    pub files: u64,
    pub bytes: u64,
    /// A sentence about something that the user may not expect.
    pub warning: Option<String>,
}

/// A directory, and the time that it had on the host.
type TimedDir = (Rc<Dir>, Option<Timespec>);

struct Receiver<F> {
    /// Gives the next frame.
    frames: F,
    /// The host's directory, and those below it down to the latest entry.
    dirs: Vec<TimedDir>,
    /// Directories that get no more entries. Their times are set after the batch, which would change them again.
    finished: Vec<TimedDir>,
    batch: Batch<()>,
    /// The bits of an entry's mode that it keeps.
    kept_mode: u32,
    hole_bytes: u64,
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
    let dest = Resolved::new(dest, Links::on_client(false), "open")?.create_dir(0o755)?;
    let host_dir = dest.create(OsStr::new(host.as_str()), 0o700)?;
    write_frames(|| read_frame(&mut stream), Metadata::of(&dest, &dest.path)?, host_dir)
}

/// Writes what the frames describe into `host_dir`, which is in the directory that `parent` describes.
pub fn write_frames(frames: impl FnMut() -> Result<Body>, parent: Metadata, host_dir: Rc<Dir>) -> Result<Received> {
    let (mut kept_mode, mut received) = (KEPT_MODE, Received::default());
    if let Some(user) = untrusted_owner(parent, &host_dir)? {
        kept_mode = PRIVATE_MODE;
        received.warning = Some(format!(
            "{} belongs to user {user}, who could have made it first, so only root can read what was fetched; \
             use chown to hand that over",
            shown(&host_dir.path)
        ));
    }
    let (dirs, batch) = (vec![(host_dir, None)], Batch::default());
    Receiver { frames, dirs, finished: Vec::new(), batch, kept_mode, hole_bytes: 0, received }.run()
}

impl<F: FnMut() -> Result<Body>> Receiver<F> {
    fn run(mut self) -> Result<Received> {
        let mut validator = TreeValidator::default();
        loop {
            match (self.frames)()? {
                Body::Entry(entry) => match validator.check(&entry)? {
                    0 => {}
                    depth => self.entry(&entry, depth)?,
                },
                Body::End(count) if count == validator.count as u64 => {
                    self.finished.append(&mut self.dirs);
                    return self.commit().map(|()| self.received);
                }
                _ => return Err(out_of_place()),
            }
        }
    }

    fn entry(&mut self, entry: &TreeEntry, depth: usize) -> Result<()> {
        self.finished.extend(self.dirs.drain(depth..));
        if self.finished.len() >= MAX_FINISHED_DIRS {
            self.commit()?;
        }
        let (dir, name, modified) = (self.dirs[depth - 1].0.clone(), name(entry), modified(entry));
        match entry.kind() {
            EntryKind::File => self.file(&dir, name, entry.mode & self.kept_mode | 0o400, modified),
            EntryKind::Link => {
                remove_obstacle(&dir, name)?;
                dir.link(name, &entry.target, Owner::default())?;
                if let Some(time) = modified {
                    _ = fs::utimensat(&dir, name, &only_modified(time), AtFlags::SYMLINK_NOFOLLOW);
                }
                Ok(())
            }
            EntryKind::Directory => {
                if let Some(old) = dir.stat(name)?.filter(|old| !old.kind.is_dir()) {
                    dir.remove(name, old.kind)?;
                }
                let mode = entry.mode & self.kept_mode | 0o700;
                let inner = dir.create(name, mode)?;
                try_set_mode(&inner, &inner.path, mode)?;
                self.dirs.push((inner, modified));
                Ok(())
            }
            EntryKind::Template | EntryKind::Unknown => Err(out_of_place()),
        }
    }

    fn file(&mut self, dir: &Rc<Dir>, name: &OsStr, mode: u32, modified: Option<Timespec>) -> Result<()> {
        let mut staged = StagedFile::new(dir, name, mode)?;
        let sha256 = loop {
            match (self.frames)()? {
                Body::Data(data) => {
                    staged.write(&data)?;
                    self.received.bytes += data.len() as u64;
                }
                Body::Hole(length) if length > MAX_HOLE_BYTES - self.hole_bytes => {
                    let limit = format_size(MAX_HOLE_BYTES);
                    return Err(Error::refused(staged.path(), format!("takes the holes past their limit of {limit}")));
                }
                Body::Hole(length) => {
                    staged.add_hole(length)?;
                    self.hole_bytes += length;
                    self.received.bytes += length;
                }
                Body::Sha256(sha256) => break sha256,
                _ => return Err(out_of_place()),
            }
        };
        self.received.files += 1;
        staged.verify(&sha256, &staged.path())?;
        try_set_mode(&staged, &staged.path(), mode)?;
        modified.into_iter().for_each(|time| staged.set_modified(time));
        if self.batch.add(staged, ()) { self.commit() } else { Ok(()) }
    }

    fn commit(&mut self) -> Result<()> {
        std::mem::take(&mut self.batch)
            .commit(|staged, ()| remove_obstacle(&staged.dir, &staged.name).and_then(|()| staged.publish()))?;
        for (dir, modified) in self.finished.drain(..) {
            if let Some(time) = modified {
                _ = fs::futimens(&dir, &only_modified(time));
            }
        }
        Ok(())
    }
}

fn read_frame(stream: &mut impl Read) -> Result<Body> {
    let mut length = [0; 4];
    read(stream, &mut length)?;
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_FRAME_BYTES {
        return Err(Error::Malformed(format!("a frame has {length} bytes, and the limit is {MAX_FRAME_BYTES}")));
    }
    let mut frame = vec![0; length];
    read(stream, &mut frame)?;
    FetchFrame::decode(Bytes::from(frame)).ok().and_then(|frame| frame.body).ok_or_else(out_of_place)
}

/// An agent of the first release sends no times.
fn modified(entry: &TreeEntry) -> Option<Timespec> {
    Some(Timespec { tv_sec: entry.modified_s?, tv_nsec: entry.modified_ns.min(999_999_999) as _ })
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
