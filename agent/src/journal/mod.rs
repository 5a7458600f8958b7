//! The journal: a directory for each attempt, from before its spawn until its result and output are safe.
//!
//! Nothing here is synced to disk. Within a boot the page cache is the truth, and an entry from another boot is never
//! started. When the disk is full, an entry goes to, or overflows into, a private directory on a tmpfs: the reserve.

mod entry;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use leasehand_model::AttemptId;
use leasehand_model::link::Instance;
use leasehand_transport::files;
use rustix::fs::{Access, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;
use tokio::sync::Notify;

use entry::Spare;
pub use entry::{Entry, RESERVE_LIMIT};

use crate::error::Fatal;
use crate::messages::AttemptSpec;

const SPARE: &str = "spare-";
const MAX_SPARES: usize = 32;
/// Spares go once no attempt has ended for this long.
const SPARE_IDLE_TIMEOUT: Duration = Duration::from_secs(3);

/// The record of this host's attempts, from which a restarted agent adopts them.
///
/// [`Journal::begin`] must return before an attempt is given to a supervisor, or a crash could leave a job that no
/// agent knows. [`Journal::end`] may be called only once the result is committed and the output stored. The methods
/// that touch files block, so once heartbeats have begun they must be called through `disk::run`.
pub struct Journal {
    pub instance: Instance,
    dir: PathBuf,
    tmpfs: Option<PathBuf>,
    /// Emptied entries that are kept for reuse. On ext4, creating and removing an entry's three inodes can take longer
    /// than a tiny job does.
    spares: Mutex<Vec<Spare>>,
    spared: Notify,
}

impl Journal {
    pub fn open(state: &Path, boot: String) -> Result<Journal, Fatal> {
        let tmpfs = ["/run", "/dev/shm"].map(PathBuf::from).into_iter().find(|dir| is_usable_tmpfs(dir));
        let mut dir = state.join("journal");
        let directory = match (identify(&dir), &tmpfs) {
            (Ok(directory), _) => directory,
            (Err(error), Some(tmpfs)) if !dir.join("id").exists() => {
                let state = state.metadata().map_err(Fatal::file("open", state))?;
                dir = tmpfs.join(format!("leasehand-journal-{:x}-{:x}", state.dev(), state.ino()));
                tracing::warn!("{error}; keeping the journal in {} instead", dir.display());
                entry::claim_private(&dir).map_err(Fatal::file("create", &dir))?;
                identify(&dir)?
            }
            (Err(error), _) => return Err(error),
        };
        // An earlier process may not have finished emptying its spares.
        let names = fs::read_dir(&dir).into_iter().flatten().flatten();
        for spare in names.filter(|name| name.file_name().as_encoded_bytes().starts_with(SPARE.as_bytes())) {
            let _ = fs::remove_dir_all(spare.path());
        }
        Ok(Journal {
            instance: Instance { boot, directory },
            dir,
            tmpfs,
            spares: Mutex::default(),
            spared: Notify::new(),
        })
    }

    /// The entries that earlier processes left.
    pub fn entries(&self) -> Result<Vec<(AttemptId, Entry)>, Fatal> {
        let mut attempts = attempts_in(&self.dir, "").map_err(Fatal::file("read", &self.dir))?;
        attempts.extend(self.tmpfs.iter().flat_map(|tmpfs| attempts_in(tmpfs, &self.prefix())).flatten());
        let entry = |attempt: AttemptId| {
            let entry = self.on_disk(attempt);
            if entry.home.is_dir() { Some(entry) } else { entry.in_reserve().filter(|it| entry::is_private(&it.home)) }
        };
        Ok(attempts.into_iter().filter_map(|attempt| Some((attempt, entry(attempt)?))).collect())
    }

    /// Records an attempt, and returns the listening socket that its supervisor is to hold.
    pub fn begin(&self, attempt: AttemptId, spec: &AttemptSpec) -> io::Result<(Entry, OwnedFd)> {
        let entry = self.on_disk(attempt);
        let spare = self.lock_spares().pop();
        match (entry.create(spec, spare), entry.in_reserve()) {
            (Ok(listener), _) => Ok((entry, listener)),
            (Err(error), Some(reserve)) if error.kind() != io::ErrorKind::AlreadyExists => {
                tracing::warn!("cannot write to {}: {error}; using {}", self.dir.display(), reserve.home.display());
                reserve.create(spec, None).map(|listener| (reserve, listener))
            }
            (Err(error), _) => Err(error),
        }
    }

    /// Removes an entry whose result and output are safe. With a `listener` that no other process holds, it becomes a spare.
    pub fn end(&self, entry: &Entry, listener: Option<OwnedFd>) {
        let on_disk = entry.home.starts_with(&self.dir) && entry.dirs().count() == 1;
        if let Some(listener) = listener.filter(|_| on_disk && self.lock_spares().len() < MAX_SPARES) {
            let dir = self.dir.join(format!("{SPARE}{}", random_id()));
            if entry.vacate(&dir).is_ok() {
                self.lock_spares().push(Spare { dir, listener });
                return self.spared.notify_one();
            }
            let _ = fs::remove_dir_all(dir);
        }
        entry.remove();
    }

    pub async fn remove_spares_when_idle(&self) -> Infallible {
        loop {
            self.spared.notified().await;
            while tokio::time::timeout(SPARE_IDLE_TIMEOUT, self.spared.notified()).await.is_ok() {}
            let spares = std::mem::take(&mut *self.lock_spares());
            crate::disk::run(move || spares.into_iter().for_each(|spare| _ = fs::remove_dir_all(spare.dir))).await;
        }
    }

    /// A file with no name and room for `size` bytes. Any user may read it, so that a job can reopen /dev/stdin.
    pub fn create_scratch_file(&self, size: u64) -> io::Result<File> {
        let create = |dir: &Path| {
            let file = rustix::fs::open(dir, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR)?;
            rustix::fs::fchmod(&file, Mode::from_raw_mode(0o444))?;
            match rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, size.max(1)) {
                Ok(()) | Err(Errno::OPNOTSUPP) => Ok(File::from(file)),
                Err(error) => Err(io::Error::from(error)),
            }
        };
        create(&self.dir).or_else(|error| match &self.tmpfs {
            Some(tmpfs) if size <= RESERVE_LIMIT => create(tmpfs),
            _ => Err(error),
        })
    }

    pub fn is_in_memory(&self, entry: &Entry) -> bool {
        self.tmpfs.is_some() && entry.reserve.is_none()
    }

    fn on_disk(&self, attempt: AttemptId) -> Entry {
        let reserve = self.tmpfs.as_ref().map(|tmpfs| tmpfs.join(format!("{}{attempt}", self.prefix())));
        Entry { home: self.dir.join(attempt.to_string()), reserve }
    }

    fn lock_spares(&self) -> MutexGuard<'_, Vec<Spare>> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn prefix(&self) -> String {
        format!("leasehand-{}-", self.instance.directory)
    }
}

/// 128 bits that nobody else can guess, in hex.
pub fn random_id() -> String {
    let keyed = RandomState::new();
    format!("{:016x}{:016x}", keyed.hash_one(0u8), keyed.hash_one(1u8))
}

/// Returns the journal's identity, by which the leader decides whether a start order is safe to repeat. It is a random
/// id, which changes if the journal is wiped, and the directory's inode, which changes if it is copied.
fn identify(dir: &Path) -> Result<String, Fatal> {
    files::create_dir(dir)?;
    let file = dir.join("id");
    let id = match files::read(&file)? {
        Some(id) if id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) => id,
        _ => {
            let id = random_id();
            files::replace(&file, &id)?;
            id
        }
    };
    Ok(format!("{id}.{:x}", dir.metadata().map_err(Fatal::file("open", dir))?.ino()))
}

fn attempts_in(dir: &Path, prefix: &str) -> io::Result<BTreeSet<AttemptId>> {
    let names = fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    Ok(names.iter().filter_map(|name| name.to_str()?.strip_prefix(prefix)?.parse().ok()).collect())
}

fn is_usable_tmpfs(dir: &Path) -> bool {
    rustix::fs::statfs(dir).is_ok_and(|found| found.f_type == libc::TMPFS_MAGIC)
        && rustix::fs::access(dir, Access::WRITE_OK).is_ok()
}
