//! Atomic file replacement: a file is written in its destination's directory, and renamed once it is whole and on disk.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::rc::Rc;

use rustix::fs::{self, Advice, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use crate::checksum::Checksum;
use crate::dir::{self, Dir, Owner};
use crate::{Error, Result};

/// A batch is bounded because each staged file holds a descriptor, and disk space beside that of the file it replaces.
const BATCH_FILES: usize = 64;
const BATCH_BYTES: u64 = 8 << 20;

/// The new content of a file, not yet visible under its name.
///
/// [`write`](Self::write) it, [`seal`](Self::seal) it, and add it to a [`Batch`], whose commit flushes it before it is
/// [published](Self::publish). Dropping it at any earlier point leaves the destination as it was.
pub struct StagedFile {
    pub dir: Rc<Dir>,
    pub name: OsString,
    file: File,
    /// It has no name until the end, where the file system allows, so that not even a crash leaves it behind.
    temporary: Option<OsString>,
    digest: Checksum,
    size: u64,
}

/// Staged files that are flushed together, so that many small files share each wait for the disk.
#[derive(Default)]
pub struct Batch(Vec<StagedFile>);

impl StagedFile {
    pub fn new(dir: &Rc<Dir>, name: &OsStr) -> Result<StagedFile> {
        let (flags, mode) = (OFlags::WRONLY | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
        let created = match fs::openat(dir, ".", flags | OFlags::TMPFILE, mode) {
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
            _ = fs::fadvise(&self.file, from, None, Advice::DontNeed);
        }
        self.size = size;
        Ok(())
    }

    /// Checks the content against `sha256`, and sets the owner and mode.
    pub fn seal(self, sha256: &[u8], owner: Owner, mode: u32) -> Result<StagedFile> {
        if self.digest.clone().finish().as_ref() != sha256 {
            return Err(Error::refused(self.path(), "was left as it was: what arrived does not match its SHA-256"));
        }
        dir::set_owner_and_mode(&self.file, &self.path(), owner, Some(mode))?;
        // This starts the writing, so that a batch's first fsync commits the others too.
        _ = fs::fadvise(&self.file, 0, None, Advice::DontNeed);
        Ok(self)
    }

    /// Renames the file into place, which replaces anything but a directory.
    pub fn publish(mut self) -> Result<()> {
        let temporary = self.temporary.clone().unwrap_or_else(dir::temporary_name);
        if self.temporary.is_none() {
            let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
            let linked = fs::linkat(CWD, own, &self.dir, &temporary, AtFlags::SYMLINK_FOLLOW);
            linked.map_err(self.dir.at("write", &self.name))?;
            self.temporary = Some(temporary.clone());
        }
        fs::renameat(&self.dir, &temporary, &self.dir, &self.name).map_err(self.dir.at("replace", &self.name))?;
        self.temporary = None;
        Ok(())
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            _ = fs::unlinkat(&self.dir, temporary, AtFlags::empty());
        }
    }
}

impl Batch {
    /// Returns whether it is time to commit.
    pub fn add(&mut self, staged: StagedFile) -> bool {
        self.0.push(staged);
        self.0.len() >= BATCH_FILES || self.0.iter().map(|staged| staged.size).sum::<u64>() >= BATCH_BYTES
    }

    /// Flushes every file, hands each to `publish`, and flushes their directories.
    pub fn commit(self, publish: impl FnMut(StagedFile) -> Result<()>) -> Result<()> {
        let mut dirs: Vec<_> = self.0.iter().map(|staged| staged.dir.clone()).collect();
        dirs.dedup_by(|one, next| Rc::ptr_eq(one, next));
        self.0.iter().try_for_each(|staged| staged.file.sync_all().map_err(staged.dir.at("write", &staged.name)))?;
        self.0.into_iter().try_for_each(publish)?;
        dirs.iter().try_for_each(|dir| dir.flush())
    }
}
