//! One attempt's directory: its record, its supervisor's socket, and its spool.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use prost::Message;
use rustix::fs::{CWD, RenameFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::messages::{AttemptSpec, Record};

/// How much of one attempt's data may be in the reserve, which is memory.
pub const RESERVE_LIMIT: u64 = 16 << 20;

const RECORD: &str = "record";
const SOCKET: &str = "socket";
const BACKLOG: i32 = 128;

/// The paths of one attempt's journal entry. Creating or dropping this value touches no file.
///
/// The agent creates and removes the entry, and in between the supervisor and its child append to it. Any file may be
/// in either directory, so readers go through [`Entry::dirs`].
#[derive(Clone, Debug)]
pub struct Entry {
    pub home: PathBuf,
    /// A directory on a tmpfs for writes that fail in `home`, as on a full disk. It is created at the first such
    /// failure.
    pub reserve: Option<PathBuf>,
}

/// What an earlier entry left: a directory with an empty record, and the socket in it, which only the agent holds.
pub(super) struct Spare {
    pub dir: PathBuf,
    pub listener: OwnedFd,
}

impl Entry {
    pub(super) fn in_reserve(&self) -> Option<Entry> {
        self.reserve.clone().map(|home| Entry { home, reserve: None })
    }

    /// Makes the whole entry, or nothing, and returns its listening socket.
    pub(super) fn create(&self, spec: &AttemptSpec, spare: Option<Spare>) -> io::Result<OwnedFd> {
        let adopt = |spare: &Spare| {
            let renamed = rustix::fs::renameat_with(CWD, &spare.dir, CWD, &self.home, RenameFlags::NOREPLACE);
            renamed.inspect_err(|_| drop(fs::remove_dir_all(&spare.dir))).is_ok()
        };
        let spare = spare.filter(adopt);
        if spare.is_none() {
            DirBuilder::new().mode(0o700).create(&self.home)?;
        }
        let listen = |socket: &OwnedFd, address: &SocketAddrUnix| {
            rustix::net::bind(socket, address).and_then(|()| rustix::net::listen(socket, BACKLOG))
        };
        append_in(&self.home, &Record { spec: Some(spec.clone()), ..Record::default() })
            .and_then(|()| spare.map_or_else(|| self.socket(listen), |spare| Ok(spare.listener)))
            .inspect_err(|_| drop(fs::remove_dir_all(&self.home)))
    }

    /// Connects to the supervisor, or finds that there is none.
    ///
    /// The socket listens from before the spawn until the result is recorded, so there is no moment at which a live
    /// supervisor seems absent. A copy of the directory leads to no process.
    pub fn connect(&self) -> io::Result<Option<OwnedFd>> {
        match self.socket(|socket, address| rustix::net::connect(socket, address)) {
            Err(error) if matches!(error.kind(), io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound) => {
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    pub fn append(&self, part: &Record) -> io::Result<()> {
        append_in(&self.home, part).or_else(|error| append_in(self.create_overflow_dir(error)?, part))
    }

    /// Reads the record and merges its parts. A part that a crash or a full disk cut short is ignored.
    pub fn record(&self) -> io::Result<Record> {
        let mut record = Record::default();
        for dir in self.dirs() {
            let bytes = match fs::read(dir.join(RECORD)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                other => other?,
            };
            let mut rest = bytes.as_slice();
            while let Ok(part) = Record::decode_length_delimited(&mut rest) {
                record.spec = record.spec.or(part.spec);
                // A child that gave up is followed by another.
                record.processes = part.processes.or(record.processes);
                record.end = record.end.or(part.end);
            }
        }
        Ok(record)
    }

    /// The directory in which to try again after `error` in the home.
    pub fn create_overflow_dir(&self, error: io::Error) -> io::Result<&Path> {
        match &self.reserve {
            // `NotFound` means that the entry has been removed. Nothing would ever delete a reserve that was created
            // after that, so the write fails instead.
            Some(reserve) if error.kind() != io::ErrorKind::NotFound => claim_private(reserve).map(|()| &**reserve),
            _ => Err(error),
        }
    }

    /// The directories that hold something.
    pub fn dirs(&self) -> impl DoubleEndedIterator<Item = &Path> {
        std::iter::once(&*self.home).chain(self.reserve.as_deref().filter(|reserve| is_private(reserve)))
    }

    pub fn remove(&self) {
        for dir in self.dirs().rev() {
            if let Err(error) = fs::remove_dir_all(dir)
                && error.kind() != io::ErrorKind::NotFound
            {
                tracing::warn!("cannot remove {}: {error}", dir.display());
            }
        }
    }

    /// Moves the home to `spare`, and leaves nothing in it but the socket and an empty record.
    pub(super) fn vacate(&self, spare: &Path) -> io::Result<()> {
        fs::rename(&self.home, spare)?;
        for file in fs::read_dir(spare)? {
            let file = file?;
            match file.file_name().to_str() {
                Some(SOCKET) => {}
                Some(RECORD) => drop(File::create(file.path())?),
                _ => fs::remove_file(file.path())?,
            }
        }
        Ok(())
    }

    fn socket(&self, set_up: impl Fn(&OwnedFd, &SocketAddrUnix) -> Result<(), Errno>) -> io::Result<OwnedFd> {
        // A socket's path may have only 107 bytes, and the state directory's can be longer.
        let dir = File::open(&self.home)?;
        let address = SocketAddrUnix::new(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()))?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        set_up(&socket, &address)?;
        Ok(socket)
    }
}

fn append_in(dir: &Path, part: &Record) -> io::Result<()> {
    OpenOptions::new()
        .append(true)
        .create(true)
        .open(dir.join(RECORD))?
        .write_all(&part.encode_length_delimited_to_vec())
}

/// Creates a private directory under a world-writable one, such as /dev/shm. Another user could have put a directory or
/// a link there first, to read or redirect what the agent writes, so an existing one must be ours and private.
pub(super) fn claim_private(dir: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(dir) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists && is_private(dir) => Ok(()),
        other => other,
    }
}

pub(super) fn is_private(dir: &Path) -> bool {
    let me = rustix::process::geteuid().as_raw();
    dir.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == me && found.mode() & 0o077 == 0)
}
