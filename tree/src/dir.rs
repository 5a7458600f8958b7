//! An open directory. Its calls take one name and follow no link, so nobody can redirect them by swapping one in.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat, Timespec, Timestamps};
use rustix::io::Errno;

use crate::permissions::{initial_mode, set_owner};
use crate::{Error, Owner, Result, os};

const DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::RDONLY).union(OFlags::CLOEXEC);

/// An open directory, through which all access below the path that the user named goes.
///
/// A sync may run as root in a tree that another user can write to, and that user could swap a directory for a symbolic
/// link between a check and a write. So the methods work relative to the descriptor, and follow no link. Each `name`
/// must be a single component, which the caller ensures; `TreeValidator` does so for names from the network.
pub struct Dir {
    fd: OwnedFd,
    /// Only for messages.
    pub path: PathBuf,
}

/// The parts of `stat` that a transfer uses.
#[derive(Clone, Copy)]
pub struct Metadata {
    pub kind: FileType,
    pub mode: u32,
    pub size: u64,
    pub has_hard_links: bool,
    /// It takes less space than its size, so it may have holes.
    pub is_sparse: bool,
    pub modified: Timespec,
    pub changed: Timespec,
    pub uid: u32,
    pub gid: u32,
    pub device: u64,
    pub inode: u64,
}

/// A regular file, held by an `O_PATH` descriptor, so that all that is read from it or done to it concerns one inode.
pub struct HeldFile {
    fd: OwnedFd,
    pub found: Metadata,
}

impl Dir {
    pub fn new(fd: OwnedFd, path: PathBuf) -> Rc<Dir> {
        Rc::new(Dir { fd, path })
    }

    /// Opens a fixed path of the system, and follows its links. A path that a user named must go through `Resolved`.
    pub fn open(path: &Path) -> Result<Rc<Dir>> {
        let fd = fs::open(path, DIRECTORY, Mode::empty()).map_err(|cause| Error::file("open", path, cause))?;
        Ok(Dir::new(fd, path.into()))
    }

    pub fn enter(&self, name: &OsStr) -> Result<Rc<Dir>> {
        let fd = fs::openat(self, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty()).map_err(self.at("open", name))?;
        Ok(Dir::new(fd, self.path.join(name)))
    }

    /// Makes a directory, unless someone else just made one. `mode` is the one that the caller will give it.
    pub fn create(&self, name: &OsStr, mode: u32) -> Result<Rc<Dir>> {
        match fs::mkdirat(self, name, os::mode(initial_mode(mode)) | Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => self.enter(name),
            Err(cause) => Err(self.at("create", name)(cause)),
        }
    }

    /// The names in it, sorted, each with its kind if the file system tells it.
    pub fn listing(&self) -> Result<Vec<(OsString, FileType)>> {
        let named = |entry: fs::DirEntry| (OsString::from_vec(entry.file_name().to_bytes().into()), entry.file_type());
        let listing = fs::Dir::read_from(self).and_then(|listing| listing.map(|entry| entry.map(named)).collect());
        // A directory that may not be read is held by an `O_PATH` descriptor, which cannot be listed.
        let listing = listing.map_err(|cause: Errno| if cause == Errno::BADF { Errno::ACCESS } else { cause });
        let mut listing: Vec<_> = listing.map_err(|cause| Error::file("list", &self.path, cause))?;
        listing.retain(|(name, _)| name != "." && name != "..");
        listing.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        Ok(listing)
    }

    pub fn names(&self) -> Result<Vec<OsString>> {
        Ok(self.listing()?.into_iter().map(|(name, _)| name).collect())
    }

    /// Describes the directory that this one is in.
    pub fn parent(&self) -> Result<Metadata> {
        fs::statat(self, "..", AtFlags::empty()).map(Metadata::from).map_err(self.at("open", "..".as_ref()))
    }

    pub fn stat(&self, name: &OsStr) -> Result<Option<Metadata>> {
        match fs::statat(self, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            other => other.map(|stat| Some(stat.into())).map_err(self.at("examine", name)),
        }
    }

    /// Opens what was just seen to be a regular file. If a pipe has taken its place, this does not hang.
    pub fn read(&self, name: &OsStr) -> Result<(File, Metadata)> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = File::from(fs::openat(self, name, flags, Mode::empty()).map_err(self.at("read", name))?);
        let found = Metadata::from(fs::fstat(&file).map_err(self.at("examine", name))?);
        if found.kind == FileType::RegularFile { Ok((file, found)) } else { Err(Error::swapped(self.path.join(name))) }
    }

    /// Holds what has this name, if that is a regular file.
    #[cfg(target_os = "linux")]
    pub fn hold(&self, name: &OsStr) -> Result<Option<HeldFile>> {
        let fd = match fs::openat(self, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT) => return Ok(None),
            other => other.map_err(self.at("examine", name))?,
        };
        let found = Metadata::from(fs::fstat(&fd).map_err(self.at("examine", name))?);
        Ok(found.kind.is_file().then_some(HeldFile { fd, found }))
    }

    pub fn target(&self, name: &OsStr) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(self, name, Vec::new()).map_err(self.at("read the link", name))?.into_bytes())
    }

    /// Makes or replaces a symbolic link, atomically. Only on Linux may it be given an owner.
    pub fn link(&self, name: &OsStr, target: &[u8], owner: Owner) -> Result<()> {
        let staged = temporary_name();
        fs::symlinkat(OsStr::from_bytes(target), self, &staged).map_err(self.at("create the link", name))?;
        let publish = || {
            let (link, found) = os::hold(self, &staged, OFlags::NOFOLLOW).map_err(self.at("open", name))?;
            if Metadata::from(found).kind != FileType::Symlink {
                return Err(Error::swapped(self.path.join(name)));
            }
            set_owner(&link, &self.path.join(name), owner)?;
            fs::renameat(self, &staged, self, name).map_err(self.at("replace", name))
        };
        publish().inspect_err(|_| _ = fs::unlinkat(self, &staged, AtFlags::empty()))
    }

    /// Removes a name, which if it is a directory must be empty.
    pub fn remove(&self, name: &OsStr, kind: FileType) -> Result<()> {
        match fs::unlinkat(self, name, if kind.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() }) {
            Err(Errno::NOENT) => Ok(()),
            other => other.map_err(self.at("remove", name)),
        }
    }

    pub fn flush(&self) -> Result<()> {
        match fs::fsync(self) {
            // Some file systems cannot, and nor can a user who may not list the directory.
            Err(Errno::INVAL | Errno::BADF) => Ok(()),
            other => other.map_err(|cause| Error::file("flush", &self.path, cause)),
        }
    }

    pub fn at<E: Into<io::Error>>(&self, action: &'static str, name: &OsStr) -> impl FnOnce(E) -> Error {
        move |cause| Error::file(action, self.path.join(name), cause)
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl HeldFile {
    /// A path by which this very inode can be opened or asked for its attributes.
    pub fn proc_path(&self) -> PathBuf {
        proc_path(&self.fd)
    }
}

impl Metadata {
    pub fn of(fd: impl AsFd, path: &Path) -> Result<Metadata> {
        fs::fstat(fd).map(Metadata::from).map_err(|cause| Error::file("examine", path, cause))
    }

    /// Whether both describe one inode.
    pub fn is_same(&self, other: Metadata) -> bool {
        (self.device, self.inode) == (other.device, other.inode)
    }

    pub fn belongs_to(&self, owner: Owner) -> bool {
        owner.uid.is_none_or(|uid| uid == self.uid) && owner.gid.is_none_or(|gid| gid == self.gid)
    }
}

/// Whether it is a device, socket or pipe.
pub fn is_special(kind: FileType) -> bool {
    !matches!(kind, FileType::RegularFile | FileType::Directory | FileType::Symlink)
}

impl From<Stat> for Metadata {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
    fn from(stat: Stat) -> Metadata {
        Metadata {
            kind: FileType::from_raw_mode(stat.st_mode),
            mode: stat.st_mode as u32 & 0o7777,
            size: stat.st_size as u64,
            has_hard_links: stat.st_nlink > 1,
            is_sparse: (stat.st_blocks as u64) < (stat.st_size as u64).div_ceil(512),
            modified: Timespec { tv_sec: stat.st_mtime, tv_nsec: stat.st_mtime_nsec as _ },
            changed: Timespec { tv_sec: stat.st_ctime, tv_nsec: stat.st_ctime_nsec as _ },
            uid: stat.st_uid,
            gid: stat.st_gid,
            device: stat.st_dev as u64,
            inode: stat.st_ino,
        }
    }
}

/// Times that set when something was modified, and leave alone when it was read.
pub fn only_modified(time: Timespec) -> Timestamps {
    Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT }, last_modification: time }
}

pub fn proc_path(fd: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

pub fn temporary_name() -> OsString {
    format!(".leasehand-{:016x}", RandomState::new().hash_one(0u8)).into()
}
