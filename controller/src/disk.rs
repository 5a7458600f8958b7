//! Keeps room for the store on a controller's disks.
//!
//! A single controller has its store and its blobs on one disk. If output filled that, nothing could be committed, not
//! even the cancel of the job that writes it. So part of the disk is a reserve, and as the free space falls:
//!
//! | below | what gives way |
//! | --- | --- |
//! | the reserve | uploads are refused, and output is dropped but for the start of each stream |
//! | half of it | all output is dropped |
//! | a quarter | new runs are refused |
//! | a sixteenth | the newest output is [evicted](crate::upkeep::Eviction) |
//!
//! The archive is never held back, because it is what keeps the store small.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use leasehand_model::limits::MAX_OUTPUT_CHUNK;
use leasehand_model::syntax::format_size;

use crate::Settings;
use crate::blobs::Blobs;

/// Or a quarter of the disk, if that is less.
const DEFAULT_RESERVE: u64 = 256 << 20;
/// A network file system can hang. Its free space is then unknown, and nothing is refused on account of it.
const MEASURE_WITHIN: Duration = Duration::from_secs(1);
const REMEDY: &str = "free some space, or have an admin run `leasehand output delete RUN`";

/// The disks that a controller writes to. Clones share their state.
#[derive(Clone)]
pub struct Disks {
    /// `None` for a bucket.
    blobs: Option<Arc<Path>>,
    /// `None` for etcd.
    store: Option<Arc<Path>>,
    reserve: Option<u64>,
    /// Bytes of blobs that are being written, and that the disk may not count yet.
    claimed: Arc<AtomicU64>,
}

/// How far into the reserve a blob may go.
#[derive(Clone, Copy)]
pub enum Priority {
    /// Not at all.
    Bulk,
    /// Halfway. It is for the little output that lets an admin find out what is wrong.
    Essential,
}

/// Room for one blob, until this is dropped.
pub struct Claim {
    claimed: Arc<AtomicU64>,
    bytes: u64,
}

/// A blob would take the disk into its reserve.
#[derive(Debug, thiserror::Error)]
#[error(
    "the controller's disk is full ({} free, and {} is reserved for the store)",
    format_size(self.0.free),
    format_size(self.0.reserve)
)]
pub struct DiskFull(Space);

/// One disk at one moment, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    /// What any user may still write.
    pub free: u64,
    /// The same with the blocks that the file system keeps for root, if this process is root's. The drastic steps go by
    /// this, so that they are not taken while the store can well be written.
    pub usable: u64,
    pub reserve: u64,
}

impl Disks {
    pub fn new(settings: &Settings, blobs: &Blobs) -> Disks {
        Disks {
            blobs: blobs.directory().map(Arc::from),
            store: settings.etcd.is_none().then(|| settings.dir.as_path().into()),
            reserve: settings.disk_reserve,
            claimed: Arc::default(),
        }
    }

    /// Makes sure that a blob of this size may be written.
    pub async fn claim(&self, bytes: u64, priority: Priority) -> Result<Claim, DiskFull> {
        let others = self.claimed.fetch_add(bytes, Ordering::Relaxed);
        let claim = Claim { claimed: self.claimed.clone(), bytes };
        self.check(others + bytes, priority).await.map(|()| claim)
    }

    /// Whether so many bytes would fit just now.
    pub async fn check(&self, bytes: u64, priority: Priority) -> Result<(), DiskFull> {
        let Some(space) = self.measure(&self.blobs).await else { return Ok(()) };
        let floor = match priority {
            Priority::Bulk => space.reserve,
            Priority::Essential => space.reserve / 2,
        };
        if space.free < floor.saturating_add(bytes) { Err(DiskFull(space)) } else { Ok(()) }
    }

    /// Says so if output is being dropped.
    pub async fn blobs_problem(&self) -> Option<String> {
        let full = self.check(MAX_OUTPUT_CHUNK as u64, Priority::Bulk).await.err()?;
        Some(format!("{full}, so output is dropped and uploads are refused; {REMEDY}"))
    }

    /// Says so if what is left must be kept for the runs that have been accepted.
    pub async fn store_problem(&self) -> Option<String> {
        let space = self.measure(&self.store).await.filter(|space| space.usable < space.reserve / 4)?;
        Some(format!("{}, so it takes no new runs; {REMEDY}", DiskFull(space)))
    }

    /// The space of the disk that the store and the blobs share, if they do.
    pub async fn shared_space(&self) -> Option<Space> {
        let (store, blobs, reserve) = (self.store.clone()?, self.blobs.clone()?, self.reserve);
        off_runtime(move || {
            let shared = store.metadata().ok()?.dev() == blobs.metadata().ok()?.dev();
            Space::of(&store, reserve).filter(|_| shared)
        })
        .await
    }

    async fn measure(&self, path: &Option<Arc<Path>>) -> Option<Space> {
        let (path, reserve) = (path.clone()?, self.reserve);
        off_runtime(move || Space::of(&path, reserve)).await
    }
}

impl DiskFull {
    /// What a user is told whose upload does not fit.
    pub fn refusal_of_upload(&self, size: u64) -> String {
        format!("an upload of {} does not fit: {self}; {REMEDY}", format_size(size))
    }
}

impl Space {
    /// `None` for a file system that does not tell, as some that are not on a disk report no blocks at all.
    fn of(path: &Path, reserve: Option<u64>) -> Option<Space> {
        let found = rustix::fs::statvfs(path).ok().filter(|found| found.f_blocks > 0)?;
        let bytes = |blocks: u64| blocks.saturating_mul(found.f_frsize);
        Some(Space {
            free: bytes(found.f_bavail),
            usable: bytes(if rustix::process::geteuid().is_root() { found.f_bfree } else { found.f_bavail }),
            reserve: reserve.unwrap_or(DEFAULT_RESERVE.min(bytes(found.f_blocks) / 4)),
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.claimed.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

async fn off_runtime(measure: impl FnOnce() -> Option<Space> + Send + 'static) -> Option<Space> {
    tokio::time::timeout(MEASURE_WITHIN, tokio::task::spawn_blocking(measure)).await.ok()?.ok()?
}
