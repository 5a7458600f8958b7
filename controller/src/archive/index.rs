//! Lets a reader pass over the segments of events that hold nothing for it.
//!
//! A segment's name has the time of its newest event, and a small blob of the same name in another folder has the rest.
//! That index is only a short cut: a segment whose index is missing or damaged, as the first release's are, is read.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures::{StreamExt, stream};
use leasehand_model::{Event, RunId, Timestamp};
use leasehand_proto::v1::EventIndex;
use prost::Message;

use super::{Archive, Result, Segment};

const INDEXES_AT_ONCE: usize = 16;

/// The events that a reader wants. Every part that is given must match, and the default is all events.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EventFilter {
    pub run: Option<RunId>,
    /// Only those of the audit trail.
    pub audited: bool,
    pub since: Option<Timestamp>,
}

impl EventFilter {
    pub fn matches(&self, event: &Event) -> bool {
        self.run.is_none_or(|run| event.run_id() == Some(run))
            && (!self.audited || event.is_audited())
            && self.since.is_none_or(|since| event.time >= since)
    }
}

impl Archive {
    /// Skips the archived segments after `seq` in which no event can match `filter`. Returns the number of the last
    /// event skipped, or `seq` if there is none.
    pub async fn skip_unmatched(&self, seq: u64, filter: EventFilter) -> Result<u64> {
        if filter == EventFilter::default() {
            return Ok(seq);
        }
        let mut segments = self.events.catalog.known().await?;
        if !segments.iter().any(|segment| segment.covers(seq.saturating_add(1))) {
            segments = self.events.catalog.current().await?;
        }
        // Retention may have left a gap in the numbers, which the reader must be told of. So only the segments before
        // the first gap can be skipped.
        let mut unbroken = Vec::<Segment>::new();
        for segment in segments.iter() {
            if segment.covers(unbroken.last().map_or(seq, |previous| previous.last).saturating_add(1)) {
                unbroken.push(*segment);
            }
        }
        let judge = |segment: Segment| async move { (segment.last, self.may_hold(&segment, filter).await) };
        let (mut judged, mut passed) = (stream::iter(unbroken).map(judge).buffered(INDEXES_AT_ONCE), seq);
        while let Some((last, false)) = judged.next().await {
            passed = last;
        }
        Ok(passed)
    }

    pub(super) async fn write_index(&self, segment: &Segment, events: &[Event]) -> Result<()> {
        let runs: BTreeSet<_> = events.iter().filter_map(Event::run_id).map(|run| run.number()).collect();
        let index = EventIndex { runs: runs.into_iter().collect(), audited: events.iter().any(Event::is_audited) };
        let encoded = index.encode_to_vec();
        let blob = [&crc_fast::crc32_iscsi(&encoded).to_be_bytes()[..], &encoded].concat();
        Ok(self.blobs.put(&self.indexes.catalog.name(segment), blob.into()).await?)
    }

    pub(super) async fn may_hold(&self, segment: &Segment, filter: EventFilter) -> bool {
        if filter.since.is_some_and(|since| segment.newest < since) {
            return false;
        }
        let Some(index) = self.index_of(segment).await else { return true };
        filter.run.is_none_or(|run| index.runs.binary_search(&run.number()).is_ok())
            && (!filter.audited || index.audited)
    }

    async fn index_of(&self, segment: &Segment) -> Option<Arc<EventIndex>> {
        if let Some(index) = self.indexes.cache.get(segment.id) {
            return Some(index);
        }
        let blob = self.blobs.get(&self.indexes.catalog.name(segment)).await.ok()??;
        Some(self.indexes.cache.keep(segment.id, decode(blob)?))
    }
}

/// Decodes an index. A truncated protobuf message can still decode, and would then make readers skip runs, so the
/// checksum must match too.
fn decode(mut blob: Bytes) -> Option<EventIndex> {
    let crc = blob.try_get_u32().ok()?;
    EventIndex::decode(&*blob).ok().filter(|_| crc == crc_fast::crc32_iscsi(&blob))
}
