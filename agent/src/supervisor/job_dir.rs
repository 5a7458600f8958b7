//! The directory that holds one job's outputs file and script.
//!
//! It belongs to the job's user, so that tools such as `sed -i` can replace the file. That rules out /dev/shm: when a
//! user's last login ends, logind's `RemoveIPC` deletes all that they own there, even under a running job.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir};

/// Directories that any user can reach, unlike the state directory, the best first. /run is in memory on nearly every
/// host, so it has room when the disk is full. An agent that is not root cannot write there.
const PLACES: [&str; 3] = ["/run", "/tmp", "/dev/shm"];
/// For root's jobs where /run is on a disk, on which making the directory can take as long as a tiny job. logind
/// leaves root's files alone.
const PLACES_IN_MEMORY_FIRST: [&str; 3] = ["/dev/shm", "/run", "/tmp"];
/// What a place must have free besides the script.
const SPARE_BYTES: u64 = 1 << 20;

/// It is removed, with the files in it, when this is dropped.
pub struct JobDir {
    path: PathBuf,
    handle: File,
}

impl JobDir {
    pub fn create(marker: &str, for_root: bool, script_bytes: usize, last_resort: &Path) -> io::Result<JobDir> {
        let is_on_disk = |place| !rustix::fs::statfs(place).is_ok_and(|found| found.f_type == libc::TMPFS_MAGIC);
        let places = if for_root && is_on_disk("/run") { PLACES_IN_MEMORY_FIRST } else { PLACES };
        let has_room = |place: &&str| {
            let free = rustix::fs::statvfs(*place).map_or(0, |found| found.f_bavail.saturating_mul(found.f_frsize));
            free >= script_bytes as u64 + SPARE_BYTES
        };
        let create = |place: &Path| {
            let path = place.join(name(marker));
            DirBuilder::new().mode(0o711).create(&path)?;
            JobDir::open(path.clone()).inspect_err(|_| drop(fs::remove_dir(&path)))
        };
        // Where all are nearly full, the job that would free one must still start.
        let mut tried = places.into_iter().filter(has_room).chain(places);
        tried.find_map(|place| create(place.as_ref()).ok()).map_or_else(|| create(last_resort), Ok)
    }

    /// Makes an empty file that only its owner can use. Call it before the directory is given to the job's user.
    pub fn create_file(&self, name: &str) -> io::Result<(PathBuf, File)> {
        let path = self.path.join(name);
        File::options().write(true).create_new(true).mode(0o600).open(&path).map(|file| (path, file))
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
    /// This may be root at work among a user's files. So it goes by the descriptor, since in /tmp the user could put a
    /// link in the directory's place, and it does not descend, since the user chooses how deep a tree is.
    fn drop(&mut self) {
        let entries = Dir::read_from(&self.handle).into_iter().flatten().map_while(Result::ok);
        for entry in entries.filter(|entry| ![c".", c".."].contains(&entry.file_name())) {
            let unlink = |flags| rustix::fs::unlinkat(&self.handle, entry.file_name(), flags);
            let _ = unlink(AtFlags::empty()).or_else(|_| unlink(AtFlags::REMOVEDIR));
        }
        if fs::remove_dir(&self.path).is_err() {
            // What the job has built there stays until the next boot, out of its user's reach.
            let _ = rustix::fs::fchown(&self.handle, Some(rustix::process::geteuid()), None);
            let _ = rustix::fs::fchmod(&self.handle, rustix::fs::Mode::RWXU);
        }
    }
}

fn name(marker: &str) -> String {
    format!("{marker}.d")
}
