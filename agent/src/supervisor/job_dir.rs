//! The directory that holds one job's outputs file and script.
//!
//! It belongs to the job's user, so that tools such as `sed -i` can replace the file. That user can then put any amount
//! there, even in a file that has no name. So an ordinary user's is in /tmp, which they could fill anyway, and not in
//! /run, which the system needs. /dev/shm is only a fallback: when a user's last login ends, logind's `RemoveIPC`
//! deletes all that they own there, even under a running job.

use std::ffi::CStr;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

/// For root's jobs, the best first. /run is in memory on nearly every host, so it has room when the disk is full.
const PLACES: [&str; 3] = ["/run", "/tmp", "/dev/shm"];
/// For root's jobs where /run is on a disk, on which making the directory can take as long as a tiny job. logind
/// leaves root's files alone.
const PLACES_IN_MEMORY_FIRST: [&str; 3] = ["/dev/shm", "/run", "/tmp"];
/// For other users' jobs: where any user can write already.
const PUBLIC_PLACES: [&str; 2] = ["/tmp", "/dev/shm"];
/// What a place must have free besides the script.
const SPARE_BYTES: u64 = 1 << 20;
/// How much is removed of what a job leaves. Its user chooses how deep a tree is, and can keep adding to it.
const MAX_REMOVED_DEPTH: usize = 32;
const MAX_REMOVED_ENTRIES: usize = 100_000;

/// It is removed, with what is in it, when this is dropped.
pub struct JobDir {
    path: PathBuf,
    handle: File,
}

/// Empties a directory of the job's. This may be root at work among a user's files, so it goes by descriptors, follows
/// no link, and removes only what that user could have removed.
struct Remover {
    user: u32,
    entries_left: usize,
}

impl JobDir {
    pub fn create(marker: &str, for_root: bool, script_bytes: usize, last_resort: &Path) -> io::Result<JobDir> {
        let is_on_disk = |place| !rustix::fs::statfs(place).is_ok_and(|found| found.f_type == libc::TMPFS_MAGIC);
        let places: &[&str] = match for_root {
            true if is_on_disk("/run") => &PLACES_IN_MEMORY_FIRST,
            true => &PLACES,
            false => &PUBLIC_PLACES,
        };
        let has_room = |place: &&str| {
            let free = rustix::fs::statvfs(*place).map_or(0, |found| found.f_bavail.saturating_mul(found.f_frsize));
            free >= script_bytes as u64 + SPARE_BYTES
        };
        let create = |place: &Path| {
            let path = place.join(name(marker));
            DirBuilder::new().mode(0o711).create(&path)?;
            JobDir::open(path.clone()).inspect_err(|_| drop(fs::remove_dir(&path)))
        };
        // Where all are nearly full, the job that would free one must still start. Where both public places are missing
        // or read-only, /run is the last that any user can reach, unlike the state directory.
        let mut tried = places.iter().copied().filter(has_room).chain(places.iter().copied()).chain(["/run"]);
        let dir = tried.find_map(|place| create(place.as_ref()).ok()).map_or_else(|| create(last_resort), Ok)?;
        if dir.path.starts_with("/tmp") {
            // systemd-tmpfiles deletes what is old in /tmp, but skips a directory that is locked.
            let _ = rustix::fs::flock(&dir.handle, FlockOperation::NonBlockingLockShared);
        }
        Ok(dir)
    }

    /// Makes an empty file that only its owner can use. Call it before the directory is given to the job's user.
    pub fn create_file(&self, name: &str) -> io::Result<(PathBuf, File)> {
        let path = self.path.join(name);
        File::options().write(true).create_new(true).mode(0o600).open(&path).map(|file| (path, file))
    }

    /// Removes what is in it.
    pub fn empty(&self) {
        if let Ok(found) = rustix::fs::fstat(&self.handle) {
            Remover { user: found.st_uid, entries_left: MAX_REMOVED_ENTRIES }.empty(self.handle.as_fd(), 0);
        }
    }

    /// Removes the files of a supervisor that was killed.
    pub fn discard(marker: &str) {
        for place in PLACES.map(Path::new) {
            drop(JobDir::open(place.join(name(marker))));
            // A supervisor of the first release, which an upgraded agent adopts, makes no directory.
            let _ = fs::remove_file(place.join(marker));
            let _ = fs::remove_file(place.join(format!("{marker}.script")));
        }
    }

    fn open(path: PathBuf) -> io::Result<JobDir> {
        let handle = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(&path)?;
        Ok(JobDir { path, handle })
    }
}

impl AsFd for JobDir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

impl Drop for JobDir {
    fn drop(&mut self) {
        if fs::remove_dir(&self.path).is_ok() {
            return;
        }
        self.empty();
        if fs::remove_dir(&self.path).is_err() && self.path.starts_with("/run") {
            // What is left must not stay a place where its user can write to /run. Elsewhere it is theirs to remove.
            let _ = rustix::fs::fchown(&self.handle, Some(rustix::process::geteuid()), None);
            let _ = rustix::fs::fchmod(&self.handle, Mode::RWXU);
        }
    }
}

impl Remover {
    fn empty(&mut self, dir: BorrowedFd<'_>, depth: usize) {
        let entries = Dir::read_from(dir).into_iter().flatten().map_while(Result::ok);
        for entry in entries.filter(|entry| ![c".", c".."].contains(&entry.file_name())) {
            if self.entries_left == 0 {
                return;
            }
            self.entries_left -= 1;
            let _ = self.remove(dir, entry.file_name(), depth);
        }
    }

    fn remove(&mut self, dir: BorrowedFd<'_>, name: &CStr, depth: usize) -> Result<(), Errno> {
        let unlink = |flags| rustix::fs::unlinkat(dir, name, flags);
        match unlink(AtFlags::empty()).or_else(|_| unlink(AtFlags::REMOVEDIR)) {
            // A mount point gives `BUSY` instead, and so is never entered.
            Err(Errno::NOTEMPTY) if depth < MAX_REMOVED_DEPTH => {}
            other => return other,
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let inner = rustix::fs::openat(dir, name, flags, Mode::empty())?;
        // The user could have moved a directory of someone else's here, for root to empty.
        if rustix::fs::fstat(&inner)?.st_uid == self.user {
            self.empty(inner.as_fd(), depth + 1);
        }
        unlink(AtFlags::REMOVEDIR)
    }
}

/// The dot keeps it from a job that runs `rm -rf /tmp/*`.
fn name(marker: &str) -> String {
    format!(".{marker}.d")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removal_stops_at_its_limits() {
        let top = tempfile::tempdir().unwrap();
        for (levels, stays) in [(MAX_REMOVED_DEPTH, false), (MAX_REMOVED_DEPTH + 1, true)] {
            let path = top.path().join(levels.to_string());
            let deepest = path.join("d/".repeat(levels));
            fs::create_dir_all(&deepest).unwrap();
            fs::write(deepest.join("file"), "").unwrap();
            drop(JobDir::open(path.clone()).unwrap());
            assert_eq!(path.exists(), stays, "{levels}");
        }

        let wide = top.path().join("wide");
        (0..5).for_each(|name| fs::create_dir_all(wide.join(name.to_string())).unwrap());
        let mut remover = Remover { user: rustix::process::geteuid().as_raw(), entries_left: 3 };
        remover.empty(File::open(&wide).unwrap().as_fd(), 0);
        assert_eq!(fs::read_dir(&wide).unwrap().count(), 2);
    }
}
