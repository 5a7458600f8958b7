//! Finished runs and old events, in the blob store.
//!
//! They are kept in segments, which never change and whose names say which numbers they hold. A segment is written
//! before its contents leave the store, so segments may overlap each other and the store, and readers drop repeats.

mod artifacts;
mod audit;
mod catalog;
mod expiry;
mod index;
mod read;
#[cfg(test)]
mod tests;
mod write;

use std::sync::Arc;

use catalog::Catalog;
use catalog::Segment;
pub use index::EventFilter;
use leasehand_model::run::Execution;
use leasehand_model::{Event, Run};
use leasehand_proto::v1::EventIndex;

use crate::blobs::{BlobError, Blobs};
use crate::cache::Cache;
use crate::layout::FORMAT;

const RUNS: &str = "archive/runs";
const EVENTS: &str = "archive/events";
const EVENT_INDEXES: &str = "archive/event-indexes";
/// Holds what is left of expired segments of events.
const AUDIT: &str = "archive/audit";
/// Holds a folder for each segment of runs, with the records that the segment points into.
const RECORDS: &str = "archive/records";

const CACHED_RUN_SEGMENTS: usize = 16;
const CACHED_EVENT_SEGMENTS: usize = 2;
const CACHED_EVENT_INDEXES: usize = 256;
/// Reading a run's output looks the run up once for each attempt.
const CACHED_COURSES: usize = 4;
/// A run whose records take more than this is not worth its room in memory.
const MAX_CACHED_EXECUTION_BYTES: u64 = 32 << 20;

/// A result whose error is an [`ArchiveError`].
pub type Result<T> = std::result::Result<T, ArchiveError>;

/// The finished runs and old events of one blob store. Clones share their caches.
///
/// - Write with [`write_runs`](Self::write_runs) and [`write_events`](Self::write_events), and delete the originals
///   from the store only after the write has succeeded. Repeating a write is harmless.
/// - Any controller may read, with no leader. Ask the store first and the archive second, because data moves only in
///   that direction.
/// - The `expire_*` methods apply retention. They may run beside readers, to whom a deleted segment is simply absent.
#[derive(Clone)]
pub struct Archive {
    blobs: Blobs,
    runs: Arc<SegmentSet<Vec<IndexedRun>>>,
    events: Arc<SegmentSet<Vec<Event>>>,
    indexes: Arc<SegmentSet<EventIndex>>,
    audit: Arc<Catalog>,
    /// By run number.
    executions: Arc<Cache<u64, Execution>>,
}

/// The segments of one kind, and the contents of those last read.
struct SegmentSet<T> {
    catalog: Catalog,
    cache: Cache<u64, T>,
}

/// An archived run, and where its records are.
struct IndexedRun {
    run: Run,
    request: u64,
    /// Empty if it has too many, or if the first release archived it.
    hosts: Vec<String>,
    bytes: std::ops::Range<u64>,
    part_bytes: u64,
}

/// The highest numbers in the archive, or zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub last_run: u64,
    pub last_event: u64,
}

/// The archive could not be read or written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ArchiveError {
    #[error(transparent)]
    Blobs(#[from] BlobError),
    #[error("the blob {name} is damaged ({reason}); put back a copy of it, or delete it to give up what it held")]
    Damaged { name: String, reason: String },
    #[error("the blob {name} has format {format}, which is newer than this version's {FORMAT}; upgrade leasehand here")]
    Newer { name: String, format: u32 },
}

impl Archive {
    pub fn new(blobs: Blobs) -> Archive {
        let runs = SegmentSet { catalog: Catalog::new(blobs.clone(), RUNS), cache: Cache::new(CACHED_RUN_SEGMENTS) };
        let events =
            SegmentSet { catalog: Catalog::new(blobs.clone(), EVENTS), cache: Cache::new(CACHED_EVENT_SEGMENTS) };
        let indexes =
            SegmentSet { catalog: Catalog::new(blobs.clone(), EVENT_INDEXES), cache: Cache::new(CACHED_EVENT_INDEXES) };
        Archive {
            audit: Arc::new(Catalog::new(blobs.clone(), AUDIT)),
            blobs,
            runs: Arc::new(runs),
            events: Arc::new(events),
            indexes: Arc::new(indexes),
            executions: Arc::new(Cache::new(CACHED_COURSES)),
        }
    }
}

fn part_name(segment: u64, part: u64) -> String {
    format!("{}/{part:06}", parts_folder(segment))
}

fn parts_folder(segment: u64) -> String {
    format!("{RECORDS}/{segment:016x}")
}

fn damaged(name: &str, reason: impl ToString) -> ArchiveError {
    ArchiveError::Damaged { name: name.into(), reason: reason.to_string() }
}
