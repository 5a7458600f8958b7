//! Names segments, and remembers which exist.

use std::sync::Arc;
use std::time::{Duration, Instant};

use leasehand_model::Timestamp;
use tokio::sync::Mutex;

use super::Result;
use crate::blobs::Blobs;

/// How long a segment that retention deleted can still be answered from memory.
const TRUSTED_FOR: Duration = Duration::from_secs(60);

/// What a segment's name says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    /// The lowest run number or event number in it. A segment of runs may lack numbers between the two.
    pub first: u64,
    pub last: u64,
    /// When its last run ended or its last event happened. Retention counts from here.
    pub newest: Timestamp,
    /// Random, so that two writers never choose one name.
    pub id: u64,
}

/// The segments in one folder.
pub(super) struct Catalog {
    blobs: Blobs,
    folder: &'static str,
    /// The latest listing, and when it was asked for.
    listed: Mutex<Option<(Instant, Arc<[Segment]>)>>,
}

impl Catalog {
    pub fn new(blobs: Blobs, folder: &'static str) -> Catalog {
        Catalog { blobs, folder, listed: Mutex::default() }
    }

    /// A recent listing, in the order of the first numbers.
    pub async fn known(&self) -> Result<Arc<[Segment]>> {
        self.list(TRUSTED_FOR).await
    }

    /// A listing that has every segment written before this call. Callers that wait together share one.
    pub async fn current(&self) -> Result<Arc<[Segment]>> {
        self.list(Duration::ZERO).await
    }

    async fn list(&self, max_age: Duration) -> Result<Arc<[Segment]>> {
        let called = Instant::now();
        let mut listed = self.listed.lock().await;
        if let Some((_, segments)) = listed.as_ref().filter(|(asked, _)| *asked + max_age > called) {
            return Ok(segments.clone());
        }
        let asked = Instant::now();
        let entries = self.blobs.list(self.folder).await?;
        let segments: Arc<[Segment]> = entries.iter().filter_map(|entry| self.parse(&entry.name)).collect();
        *listed = Some((asked, segments.clone()));
        Ok(segments)
    }

    pub fn name(&self, Segment { first, last, newest, id }: &Segment) -> String {
        format!("{}/{first:016x}-{last:016x}-{:012x}-{id:016x}", self.folder, newest.0.max(0))
    }

    /// Returns `None` for any name that `name` would not produce, such as a copying tool's temporary file.
    fn parse(&self, name: &str) -> Option<Segment> {
        let numbers = name.rsplit('/').next()?.split('-').map(|part| u64::from_str_radix(part, 16).ok());
        let &[first, last, newest, id] = numbers.collect::<Option<Vec<_>>>()?.as_slice() else { return None };
        let segment = Segment { first, last, newest: Timestamp(newest.try_into().ok()?), id };
        (first <= last && self.name(&segment) == name).then_some(segment)
    }
}

impl Segment {
    pub fn covers(&self, number: u64) -> bool {
        (self.first..=self.last).contains(&number)
    }
}
