//! Atomic file replacement: a file is written in its destination's directory, and renamed once it is whole and on disk.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, AtFlags, CWD, FallocateFlags, OFlags, Timespec};
use rustix::io::Errno;

use crate::checksum::Checksum;
use crate::dir::{self, Dir};
use crate::permissions::initial_mode;
use crate::{Error, Result, os};

/// A batch is bounded because each staged file holds a descriptor, and disk space beside that of the file it replaces.
const BATCH_FILES: usize = 64;
const BATCH_BYTES: u64 = 8 << 20;

/// The new content of a file, not yet visible under its name.
///
/// [`write`](Self::write) it, [`verify`](Self::verify) it, give it its owner and mode, and add it to a [`Batch`], whose
/// commit flushes it before it is [published](Self::publish). Dropping it at any earlier point leaves the destination
/// as it was.
pub struct StagedFile {
    pub dir: Rc<Dir>,
    pub name: OsString,
    file: File,
    /// It has no name until the end, where the file system allows, so that not even a crash leaves it behind.
    temporary: Option<OsString>,
    digest: Checksum,
    size: u64,
}

/// Staged files that are flushed together, so that many small files share each wait for the disk. Each has a `T` for
/// whoever publishes it.
pub struct Batch<T>(Vec<(StagedFile, T)>);

impl StagedFile {
    /// `mode` is the one that the caller will give it.
    pub fn new(dir: &Rc<Dir>, name: &OsStr, mode: u32) -> Result<StagedFile> {
        let (flags, mode) = (OFlags::RDWR | OFlags::CLOEXEC, os::mode(initial_mode(mode)));
        let created = match os::create_unnamed(dir, flags, mode) {
            Err(Errno::OPNOTSUPP | Errno::ISDIR) => {
                let temporary = dir::temporary_name();
                fs::openat(dir, &temporary, flags | OFlags::CREATE | OFlags::EXCL, mode).map(|fd| (fd, Some(temporary)))
            }
            other => other.map(|fd| (fd, None)),
        };
        let (fd, temporary) = created.map_err(dir.at("write", name))?;
        let digest = Checksum::new();
        Ok(StagedFile { dir: dir.clone(), name: name.into(), file: fd.into(), temporary, digest, size: 0 })
    }

    /// A private file for content that is to be [copied](Self::copy_into), and not renamed. It goes elsewhere if `dir`
    /// cannot be written to. In a container, /dev/shm may be the only place that can.
    pub fn scratch(dir: &Rc<Dir>, name: &OsStr) -> Result<StagedFile> {
        let elsewhere = |path: &str| StagedFile::new(&Dir::open(path.as_ref())?, name, 0o600);
        StagedFile::new(dir, name, 0o600).or_else(|_| elsewhere("/tmp")).or_else(|_| elsewhere("/dev/shm"))
    }

    pub fn path(&self) -> PathBuf {
        self.dir.path.join(&self.name)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.digest.update(bytes);
        self.file.write_all(bytes).map_err(self.dir.at("write", &self.name))?;
        let (before, size) = (self.size, self.size + bytes.len() as u64);
        if before / BATCH_BYTES != size / BATCH_BYTES {
            // The disk works on a large file while the rest arrives, and what it has done leaves the page cache.
            let from = (size / BATCH_BYTES).saturating_sub(3) * BATCH_BYTES;
            os::start_writing(&self.file, from);
        }
        self.size = size;
        Ok(())
    }

    /// Adds zeros that take no space.
    pub fn add_hole(&mut self, length: u64) -> Result<()> {
        self.digest.add_hole(length);
        self.size += length;
        let grown = self.file.set_len(self.size).and_then(|()| self.file.seek(io::SeekFrom::End(0)));
        grown.map(drop).map_err(self.dir.at("write", &self.name))
    }

    /// Checks the content against `sha256`. `path` is where it is to go.
    pub fn verify(&self, sha256: &[u8], path: &Path) -> Result<()> {
        if self.digest.clone().finish().as_ref() != sha256 {
            return Err(Error::refused(path, "was left as it was: what arrived does not match its SHA-256"));
        }
        Ok(())
    }

    /// The content matters more than its time, so a file system that refuses this is no failure.
    pub fn set_modified(&self, time: Timespec) {
        _ = fs::futimens(self, &dir::only_modified(time));
    }

    /// Makes the content that of `target`, which must be open for writing at its start. This is not atomic.
    #[cfg(target_os = "linux")]
    pub fn copy_into(&self, mut target: &File) -> io::Result<()> {
        // Where the file system can reserve space, a full disk shows before the old content is touched.
        if let Err(cause @ (Errno::NOSPC | Errno::DQUOT)) =
            fs::fallocate(target, FallocateFlags::KEEP_SIZE, 0, self.size)
        {
            return Err(cause.into());
        }
        let mut content = &self.file;
        content.rewind()?;
        io::copy(&mut content, &mut target)?;
        if target.metadata()?.len() > self.size {
            target.set_len(self.size)?;
        }
        match fs::fsync(target) {
            // The files of /proc and /sys have nothing to flush.
            Err(Errno::INVAL) => Ok(()),
            other => Ok(other?),
        }
    }

    /// Renames the file into place, which replaces anything but a directory.
    pub fn publish(mut self) -> Result<()> {
        let temporary = self.temporary.clone().unwrap_or_else(dir::temporary_name);
        if self.temporary.is_none() {
            let linked = fs::linkat(CWD, dir::proc_path(&self.file), &self.dir, &temporary, AtFlags::SYMLINK_FOLLOW);
            linked.map_err(self.dir.at("write", &self.name))?;
            self.temporary = Some(temporary.clone());
        }
        fs::renameat(&self.dir, &temporary, &self.dir, &self.name).map_err(self.dir.at("replace", &self.name))?;
        self.temporary = None;
        Ok(())
    }
}

impl AsFd for StagedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            _ = fs::unlinkat(&self.dir, temporary, AtFlags::empty());
        }
    }
}

impl<T> Default for Batch<T> {
    fn default() -> Batch<T> {
        Batch(Vec::new())
    }
}

impl<T> Batch<T> {
    /// Returns whether it is time to commit.
    pub fn add(&mut self, staged: StagedFile, extra: T) -> bool {
        // This starts the writing, so that a batch's first fsync commits the others too.
        os::start_writing(&staged, 0);
        self.0.push((staged, extra));
        self.0.len() >= BATCH_FILES || self.files().map(|staged| staged.size).sum::<u64>() >= BATCH_BYTES
    }

    /// Flushes every file, hands each to `publish`, and flushes their directories.
    pub fn commit(self, mut publish: impl FnMut(StagedFile, T) -> Result<()>) -> Result<()> {
        let mut dirs: Vec<_> = self.files().map(|staged| staged.dir.clone()).collect();
        dirs.dedup_by(|one, next| Rc::ptr_eq(one, next));
        self.files().try_for_each(|staged| staged.file.sync_all().map_err(staged.dir.at("write", &staged.name)))?;
        self.0.into_iter().try_for_each(|(staged, extra)| publish(staged, extra))?;
        dirs.iter().try_for_each(|dir| dir.flush())
    }

    fn files(&self) -> impl Iterator<Item = &StagedFile> {
        self.0.iter().map(|(staged, _)| staged)
    }
}
