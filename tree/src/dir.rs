//! An open directory. Its calls take one name and follow no link, so nobody can redirect them by swapping one in.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;

use crate::{Error, Result};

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
    uid: u32,
    gid: u32,
}

/// A user and a group, where they are given.
#[derive(Clone, Copy, Default)]
pub struct Owner {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

impl Dir {
    /// Opens a path that the user named, and so follows its links.
    pub fn open(path: &Path) -> Result<Rc<Dir>> {
        let named = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let fd = fs::open(named, DIRECTORY, Mode::empty()).map_err(|cause| Error::file("open", named, cause))?;
        Ok(Rc::new(Dir { fd, path: path.into() }))
    }

    /// Like [`open`](Self::open), but first makes whatever is missing.
    pub fn open_or_create(path: &Path) -> Result<Rc<Dir>> {
        use std::os::unix::fs::DirBuilderExt;
        match Dir::open(path) {
            Err(error) if error.is(io::ErrorKind::NotFound) => {
                let created = std::fs::DirBuilder::new().recursive(true).mode(0o755).create(path);
                created.map_err(|cause| Error::file("create", path, cause)).and_then(|()| Dir::open(path))
            }
            other => other,
        }
    }

    pub fn enter(&self, name: &OsStr) -> Result<Rc<Dir>> {
        let fd = fs::openat(self, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty()).map_err(self.at("open", name))?;
        Ok(Rc::new(Dir { fd, path: self.path.join(name) }))
    }

    /// Makes a private directory, unless someone else just made one.
    pub fn create(&self, name: &OsStr) -> Result<Rc<Dir>> {
        match fs::mkdirat(self, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => self.enter(name),
            Err(cause) => Err(self.at("create", name)(cause)),
        }
    }

    /// The names in it, sorted, each with its kind if the file system tells it.
    pub fn listing(&self) -> Result<Vec<(OsString, FileType)>> {
        let named = |entry: fs::DirEntry| (OsString::from_vec(entry.file_name().to_bytes().into()), entry.file_type());
        let listing = fs::Dir::read_from(self).and_then(|listing| listing.map(|entry| entry.map(named)).collect());
        let mut listing: Vec<_> = listing.map_err(|cause: Errno| Error::file("list", &self.path, cause))?;
        listing.retain(|(name, _)| name != "." && name != "..");
        listing.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        Ok(listing)
    }

    pub fn names(&self) -> Result<Vec<OsString>> {
        Ok(self.listing()?.into_iter().map(|(name, _)| name).collect())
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
        if found.kind == FileType::RegularFile { Ok((file, found)) } else { Err(self.swapped(name)) }
    }

    pub fn target(&self, name: &OsStr) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(self, name, Vec::new()).map_err(self.at("read the link", name))?.into_bytes())
    }

    /// Makes or replaces a symbolic link, atomically.
    pub fn link(&self, name: &OsStr, target: &[u8], owner: Owner) -> Result<()> {
        let staged = temporary_name();
        fs::symlinkat(OsStr::from_bytes(target), self, &staged).map_err(self.at("create the link", name))?;
        let publish = || {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let link = fs::openat(self, &staged, flags, Mode::empty()).map_err(self.at("open", name))?;
            if Metadata::of(&link, &self.path)?.kind != FileType::Symlink {
                return Err(self.swapped(name));
            }
            set_owner_and_mode(&link, &self.path.join(name), owner, None)?;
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
            // Some file systems cannot.
            Err(Errno::INVAL) => Ok(()),
            other => other.map_err(|cause| Error::file("flush", &self.path, cause)),
        }
    }

    pub fn is_same(&self, other: &Dir) -> Result<bool> {
        let identity = |dir: &Dir| {
            let stat = fs::fstat(dir).map_err(|cause| Error::file("examine", &dir.path, cause));
            stat.map(|stat| (stat.st_dev, stat.st_ino))
        };
        Ok(identity(self)? == identity(other)?)
    }

    pub fn at<E: Into<io::Error>>(&self, action: &'static str, name: &OsStr) -> impl FnOnce(E) -> Error {
        move |cause| Error::file(action, self.path.join(name), cause)
    }

    fn swapped(&self, name: &OsStr) -> Error {
        Error::refused(self.path.join(name), "was replaced during the transfer; run it again")
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Metadata {
    pub fn of(fd: impl AsFd, path: &Path) -> Result<Metadata> {
        fs::fstat(fd).map(Metadata::from).map_err(|cause| Error::file("examine", path, cause))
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
    fn from(stat: Stat) -> Metadata {
        let (kind, mode) = (FileType::from_raw_mode(stat.st_mode), stat.st_mode & 0o7777);
        let has_hard_links = stat.st_nlink > 1;
        Metadata { kind, mode, size: stat.st_size as u64, has_hard_links, uid: stat.st_uid, gid: stat.st_gid }
    }
}

impl Owner {
    /// Fills in what is not given from the file that is being replaced.
    pub(crate) fn or_that_of(self, old: Option<Metadata>) -> Owner {
        Owner { uid: self.uid.or(old.map(|old| old.uid)), gid: self.gid.or(old.map(|old| old.gid)) }
    }
}

/// Gives an open file this owner and mode. Returns whether it had others.
pub fn set_owner_and_mode(fd: impl AsFd, path: &Path, owner: Owner, mode: Option<u32>) -> Result<bool> {
    let found = Metadata::of(&fd, path)?;
    let give = !found.belongs_to(owner);
    if give {
        let (uid, gid) = (owner.uid.map(Uid::from_raw), owner.gid.map(Gid::from_raw));
        fs::chownat(&fd, "", uid, gid, AtFlags::EMPTY_PATH).map_err(|cause| match cause {
            Errno::PERM => Error::refused(
                path,
                "must get, or keep, an owner or group that this user cannot give it; run as root, or name others",
            ),
            cause => Error::file("set the owner of", path, cause),
        })?;
    }
    // A change of owner clears the set-id bits, so the mode comes second.
    let mode = mode.filter(|mode| give || *mode != found.mode);
    if let Some(mode) = mode {
        fs::fchmod(&fd, Mode::from_raw_mode(mode)).map_err(|cause| Error::file("set the mode of", path, cause))?;
    }
    Ok(give || mode.is_some())
}

pub fn temporary_name() -> OsString {
    format!(".leasehand-{:016x}", RandomState::new().hash_one(0u8)).into()
}
