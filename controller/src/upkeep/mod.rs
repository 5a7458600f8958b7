//! Keeps the store's size in step with live work, and the blob store's with retention.
//!
//! The leader runs three loops side by side, so that a blob store that hangs delays neither compaction nor the
//! high-water mark.

mod archiver;
mod copy;
mod eviction;
mod failures;
mod rescue;
mod retention;
mod space;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub(crate) use copy::BATCH_EVENTS;
pub use eviction::Eviction;
pub use failures::{Failures, Task};
use leasehand_model::Timestamp;
use leasehand_transport::Backoff;
pub use rescue::rescue;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::archive::{Archive, ArchiveError};
use crate::blobs::{BlobError, Blobs};
use crate::disk::Disks;
use crate::leadership::{CallError, LeaderHandle};
use crate::node::Node;
use crate::store::{Span, Store, StoreError};
use crate::{clock, layout};

/// The least time between two looks at a busy store.
const PAUSE: Duration = Duration::from_millis(100);
/// How often the error of a task that keeps failing is brought up to date. Each time is a write to the store.
const REPORT_EVERY: Duration = Duration::from_secs(60);

/// A result whose error is an [`UpkeepError`].
pub type Result<T> = std::result::Result<T, UpkeepError>;

/// A piece of upkeep could not be done now. Nothing is lost by that.
#[derive(Debug, thiserror::Error)]
pub enum UpkeepError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Archive(#[from] ArchiveError),
    #[error(transparent)]
    Blobs(#[from] BlobError),
    #[error("this controller no longer leads")]
    Deposed,
    #[error("{0}")]
    Fault(String),
}

struct Upkeep {
    store: Arc<dyn Store>,
    blobs: Blobs,
    disks: Disks,
    archive: Archive,
    leader: LeaderHandle,
    retain: Duration,
    audit_retain: Duration,
    high_water: u64,
    /// The store is above the high-water mark or short of disk, so nothing waits for a full batch.
    pressed: AtomicBool,
    /// Tells the archiver that `pressed` has been set.
    pressure: Notify,
    /// Tells the compactor that the archiver has deleted something.
    freed: Notify,
    failures: watch::Sender<Failures>,
}

/// Looks after the store and the blobs, and ends when `leader` is deposed.
pub async fn run(node: Arc<Node>, leader: LeaderHandle) {
    let upkeep = Upkeep {
        store: node.store.clone(),
        blobs: node.blobs.clone(),
        disks: node.disks.clone(),
        archive: node.archive.clone(),
        leader,
        retain: node.settings.retain,
        audit_retain: node.settings.audit_retain,
        high_water: node.settings.high_water,
        pressed: AtomicBool::default(),
        pressure: Notify::new(),
        freed: Notify::new(),
        failures: watch::Sender::default(),
    };
    tokio::select! {
        () = archiver::run(&upkeep) => {}
        () = space::run(&upkeep) => {}
        () = retention::run(&upkeep) => {}
        () = failures::publish(&node, upkeep.failures.subscribe()) => {}
    }
}

/// Drops all of the store's history.
pub async fn compact_history(store: &dyn Store) -> std::result::Result<(), StoreError> {
    store.compact(store.range(&Span::key(layout::HEAD), 1, None).await?.revision).await
}

impl Upkeep {
    /// The longest that anything waits to be archived, and the time between two sweeps for what is past retention.
    fn period(&self) -> Duration {
        (self.retain / 10).clamp(Duration::from_millis(500), Duration::from_secs(3600))
    }

    /// Repeats a piece of upkeep until it is done. `None` if this controller no longer leads.
    ///
    /// A single failure is common around a failover, so `status` shows a task from its second in a row.
    async fn persist<T, F: Future<Output = Result<T>>>(&self, task: Task, mut attempt: impl FnMut() -> F) -> Option<T> {
        let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(15));
        let (what, mut failed, mut next_report) = (task.name(), false, Instant::now());
        loop {
            match attempt().await {
                Ok(done) => {
                    if failed {
                        tracing::info!("{what} works again");
                        self.failures.send_if_modified(|failures| failures.remove(task));
                    }
                    return Some(done);
                }
                Err(UpkeepError::Deposed) => return None,
                Err(error) if failed => {
                    tracing::debug!(%error, "{what} is still postponed");
                    if Instant::now() >= next_report {
                        self.failures.send_modify(|failures| failures.insert(task, &error.to_string()));
                        next_report = Instant::now() + REPORT_EVERY;
                    }
                }
                Err(error) => tracing::warn!(%error, "{what} is postponed"),
            }
            failed = true;
            tokio::time::sleep(PAUSE + backoff.next_delay()).await;
        }
    }
}

/// What the wall clock showed `span` ago.
fn wall_before(span: Duration) -> Timestamp {
    Timestamp(clock::now().wall.0.saturating_sub_unsigned(span.as_millis().try_into().unwrap_or(u64::MAX)))
}

impl From<CallError> for UpkeepError {
    fn from(error: CallError) -> UpkeepError {
        match error {
            CallError::Deposed { .. } => UpkeepError::Deposed,
            CallError::Fault(_) | CallError::Refused(_) => UpkeepError::Fault(error.to_string()),
        }
    }
}
