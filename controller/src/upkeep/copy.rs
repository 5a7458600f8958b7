//! Copies finished runs and events from the store into the archive.

use leasehand_model::records::Record;
use leasehand_model::{Event, RunId};

use super::Result;
use crate::archive::Archive;
use crate::layout;
use crate::store::{Pages, Span, Store};

pub(super) const BATCH_RUNS: usize = 1_000;
pub(super) const BATCH_JOBS: usize = 5_000;
pub(crate) const BATCH_EVENTS: u64 = 5_000;
/// The newest events stay in the store, so that a follower who is a little behind needs no blob.
pub(super) const KEPT_EVENTS: u64 = 1_000;
/// A store that is short of room keeps only the newest, by which a reader knows where the log ends.
pub(super) const KEPT_EVENTS_WHEN_FULL: u64 = 1;
/// Events carry small output, so their number alone does not bound a segment.
const BATCH_EVENT_BYTES: usize = 8 << 20;

/// Archives these runs, which are in order and had all ended before this call.
///
/// One that is missing from the store was archived by someone else. A run's progress is its last key and its records
/// are deleted together, so a run that is deleted while it is being read lacks that, and is passed over.
pub(super) async fn runs(store: &dyn Store, archive: &Archive, ids: &[RunId]) -> Result<()> {
    let mut writer = archive.write_runs();
    for span in spans(ids) {
        let mut pages = Pages::new(store, span);
        while let Some(items) = pages.next().await? {
            for item in items {
                let record = layout::record(&item)?;
                let ending = match &record {
                    Record::Progress(_, progress) => progress.finished.clone(),
                    _ => None,
                };
                if matches!(record, Record::Run(_)) {
                    writer.end_run(None);
                }
                writer.add(record).await?;
                if ending.is_some() {
                    writer.end_run(ending);
                }
            }
        }
    }
    writer.finish().await?;
    Ok(())
}

/// Archives a batch of the store's oldest events, none later than `through`, and returns the number of the last.
pub(super) async fn events(store: &dyn Store, archive: &Archive, through: u64) -> Result<Option<u64>> {
    let span = Span { start: layout::EVENTS.into(), end: layout::events_after(through).start };
    let (mut pages, mut events, mut bytes) = (Pages::new(store, span), Vec::new(), 0);
    while (events.len() as u64) < BATCH_EVENTS
        && bytes < BATCH_EVENT_BYTES
        && let Some(items) = pages.next().await?
    {
        for item in items {
            if bytes < BATCH_EVENT_BYTES
                && let Record::Event(event) = layout::record(&item)?
            {
                bytes += layout::expanded_size(&event, item.value.len());
                events.push(*event);
            }
        }
    }
    archive.write_events(&events).await?;
    Ok(events.last().map(|event| event.seq))
}

pub(super) async fn oldest_event(store: &dyn Store) -> Result<Option<Event>> {
    let page = store.range(&Span::prefix(layout::EVENTS), 1, None).await?;
    Ok(match page.items.first().map(layout::record).transpose()? {
        Some(Record::Event(event)) => Some(*event),
        _ => None,
    })
}

/// The records of these runs, which are in order, and of no other.
pub(super) fn spans(ids: &[RunId]) -> Vec<Span> {
    let stretches = ids.chunk_by(|one, next| one.number() + 1 == next.number());
    stretches.map(|ids| layout::runs(ids[0], ids[ids.len() - 1])).collect()
}
