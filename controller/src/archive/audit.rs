//! Keeps the audit trail after the rest of the log has expired.
//!
//! Before retention deletes a segment of events, those of them that belong to the trail are copied to a segment of the same
//! name in another folder. So a reader that finds a gap in the log always finds the gap's entries here.

use std::ops::Range;

use leasehand_model::{Event, Timestamp};
use leasehand_proto::{Wire, v1};
use prost::Message;

use super::{Archive, ArchiveError, EventFilter, Result, Segment, damaged};
use crate::layout::FORMAT;

impl Archive {
    /// The first of the trail's expired entries whose numbers are in `wanted`, as far as one segment has them. None if there
    /// are no more. Segments from before `since` are not read.
    pub async fn expired_audit_entries(&self, wanted: Range<u64>, since: Option<Timestamp>) -> Result<Vec<Event>> {
        for relist in [false, true] {
            // Segments are added in the order of their numbers, so an old listing can only lack the last ones.
            let listed = if relist { self.audit.current().await? } else { self.audit.known().await? };
            for segment in listed.iter().filter(|segment| segment.last >= wanted.start && segment.first < wanted.end) {
                if since.is_some_and(|since| segment.newest < since) {
                    continue;
                }
                let name = self.audit.name(segment);
                let Some(v1::EventSegment { events, .. }) = self.read(&name).await? else { continue };
                let mut events = Vec::<Event>::from_wire(events).map_err(|error| damaged(&name, error))?;
                events.retain(|event| wanted.contains(&event.seq));
                if !events.is_empty() {
                    return Ok(events);
                }
            }
        }
        Ok(Vec::new())
    }

    /// Copies a segment's entries, unless they too are from before `cutoff`. Repeating it is harmless.
    pub(super) async fn keep_audit_entries(&self, segment: &Segment, cutoff: Timestamp) -> Result<()> {
        if !self.may_hold(segment, EventFilter { audited: true, since: Some(cutoff), run: None }).await {
            return Ok(());
        }
        let mut events = match self.events_of(segment, 0).await {
            Ok(events) => events.unwrap_or_default(),
            // It will never be readable, and waiting for that would stop retention for good.
            Err(error @ ArchiveError::Damaged { .. }) => {
                tracing::warn!(%error, "the audit entries of an expired segment are lost");
                Vec::new()
            }
            Err(error) => return Err(error),
        };
        events.retain(Event::is_audited);
        if let (Some(first), Some(last)) = (events.first(), events.last()) {
            let name = self.audit.name(&Segment { first: first.seq, last: last.seq, ..*segment });
            let contents = v1::EventSegment { format: FORMAT, events: events.to_wire() };
            self.blobs.put(&name, contents.encode_to_vec().into()).await?;
        }
        Ok(())
    }

    /// Deletes the copies whose last event came before `cutoff`.
    pub(super) async fn expire_audit_entries(&self, cutoff: Timestamp) -> Result<()> {
        for segment in self.audit.current().await?.iter().take_while(|segment| segment.newest < cutoff) {
            self.blobs.delete(&self.audit.name(segment)).await?;
        }
        Ok(())
    }
}
