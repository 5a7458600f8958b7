//! Reads the event log from any position: the newest from memory, older ones from the store, the rest from blobs.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::StreamExt;
use leasehand_model::records::Record;
use leasehand_model::{Event, EventKind, RunId};
use leasehand_proto::v1;
use tokio::sync::{mpsc, watch};
use tonic::Status;

use crate::archive::EventFilter;
use crate::node::Node;
use crate::store::{Change, Span, StoreError};
use crate::{cluster, layout};

/// The most events, and bytes of them, that stay in memory.
const RECENT: usize = 4_096;
const RECENT_BYTES: usize = 32 << 20;
/// What one read takes from memory. The store and the archive have limits of their own.
const PAGE: usize = 256;
const PAGE_BYTES: usize = 2 << 20;
/// What may wait for one follower. A slower one is dropped, and catches up from the log by itself.
const BACKLOG: usize = 4_096;
const BACKLOG_BYTES: usize = 8 << 20;

/// An event, and about what it takes in memory.
type SizedEvent = (Arc<Event>, usize);

/// The newest events in memory, and the subscribers to each run's events.
///
/// Only [`watch_log`] writes to it. Read through [`Node::events_after`] or [`RunEvents`], which fall back to the store
/// and the archive. The writer never waits for a subscriber: one that falls behind is dropped, and its [`RunEvents`]
/// catches up and subscribes again.
#[derive(Default)]
pub struct Log {
    inner: Mutex<Inner>,
    /// The last event that this controller has seen.
    last: watch::Sender<u64>,
}

#[derive(Default)]
struct Inner {
    /// Consecutive, up to `last`.
    recent: VecDeque<SizedEvent>,
    recent_bytes: usize,
    /// The first event of each run that began among those.
    begun: HashMap<RunId, u64>,
    subscribers: HashMap<RunId, Vec<Subscriber>>,
}

struct Subscriber {
    events: mpsc::Sender<SizedEvent>,
    queued_bytes: Arc<AtomicUsize>,
}

struct Subscription {
    /// Events after this number come on the channel.
    from: u64,
    events: mpsc::Receiver<SizedEvent>,
    queued_bytes: Arc<AtomicUsize>,
}

/// Reads one run's events in order. It is woken by no other run's.
pub struct RunEvents {
    node: Arc<Node>,
    run: RunId,
    cursor: u64,
    live: Option<Subscription>,
}

impl RunEvents {
    pub fn new(node: Arc<Node>, run: RunId, after: u64) -> RunEvents {
        RunEvents { node, run, cursor: after, live: None }
    }

    /// The next events, of which there may be none. It waits for more only if `wait`; otherwise None is the log's end.
    pub async fn next(&mut self, wait: bool) -> Result<Option<Vec<Arc<Event>>>, Status> {
        let live = self.live.get_or_insert_with(|| self.node.log.subscribe(self.run));
        let mut events = Vec::new();
        if self.cursor < live.from || !wait {
            let filter = EventFilter { run: Some(self.run), ..EventFilter::default() };
            events = self.node.seek_events(&mut self.cursor, filter).await?;
            if events.is_empty() {
                self.cursor = self.cursor.max(live.from);
                return Ok(wait.then_some(events));
            }
        } else {
            let mut received = Vec::new();
            live.events.recv_many(&mut received, PAGE).await;
            live.queued_bytes.fetch_sub(received.iter().map(|(_, bytes)| bytes).sum(), Ordering::Relaxed);
            events.extend(received.into_iter().map(|(event, _)| event));
            if events.is_empty() {
                self.live = None;
            }
        }
        events.retain(|event| event.seq > self.cursor);
        self.cursor = events.last().map_or(self.cursor, |event| event.seq);
        events.retain(|event| event.run_id() == Some(self.run));
        Ok(Some(events))
    }
}

impl Drop for RunEvents {
    fn drop(&mut self) {
        self.live = None;
        let subscribers = &mut self.node.log.lock().subscribers;
        if let Some(of_run) = subscribers.get_mut(&self.run) {
            of_run.retain(|subscriber| !subscriber.events.is_closed());
            if of_run.is_empty() {
                subscribers.remove(&self.run);
            }
        }
    }
}

impl Node {
    /// The next events after `seq`, with no gap among them; none at the end of the log.
    pub async fn events_after(&self, seq: u64) -> Result<Vec<Arc<Event>>, Status> {
        self.read_events(&mut { seq }, EventFilter::default()).await
    }

    /// Like `events_after`, but first moves `cursor` past archived events of no interest, without reading them.
    /// Those that it returns may be of no interest either.
    pub async fn seek_events(&self, cursor: &mut u64, filter: EventFilter) -> Result<Vec<Arc<Event>>, Status> {
        self.read_events(cursor, filter).await.inspect(|events| self.meters.count_events_read(events.len()))
    }

    async fn read_events(&self, cursor: &mut u64, filter: EventFilter) -> Result<Vec<Arc<Event>>, Status> {
        let events = loop {
            let seq = *cursor;
            if let Some(recent) = self.log.recent_after(seq) {
                return Ok(recent);
            }
            let stored = self.stored_events_after(seq).await?;
            let first = stored.first().map(|event| event.seq);
            if first == Some(seq.saturating_add(1)) || (first.is_none() && self.head().await?.event <= seq) {
                break stored;
            }
            *cursor = self.archive.skip_unmatched(seq, filter).await?;
            if *cursor == seq {
                let archived = self.archive.events_after(seq).await?;
                let comes_first = archived.first().is_some_and(|event| first.is_none_or(|first| event.seq < first));
                break if comes_first { archived } else { stored };
            }
        };
        let unbroken = events.chunk_by(|one, next| one.seq + 1 == next.seq).next().map_or(0, <[Event]>::len);
        Ok(events.into_iter().take(unbroken).map(Arc::new).collect())
    }

    /// The first of those that the store has, wherever they begin.
    async fn stored_events_after(&self, seq: u64) -> Result<Vec<Event>, StoreError> {
        let (through, mut items) = (seq.saturating_add(PAGE as u64), Vec::new());
        if through < *self.log.last.borrow() {
            items = self.store.range(&layout::events_between(seq, through), PAGE, None).await?.items;
        }
        if items.is_empty() {
            items = self.store.range(&layout::events_after(seq), PAGE, None).await?.items;
        }
        items.iter().map(|item| event(&item.key, &item.value)).collect()
    }
}

impl Log {
    pub async fn wait_past(&self, seq: u64) {
        _ = self.last.subscribe().wait_for(|last| *last > seq).await;
    }

    /// The first event of a run that was submitted lately, without asking the store.
    pub fn first_event(&self, run: RunId) -> Option<u64> {
        self.lock().begun.get(&run).copied()
    }

    fn recent_after(&self, seq: u64) -> Option<Vec<Arc<Event>>> {
        let recent = &self.lock().recent;
        let skip = usize::try_from(seq.checked_add(1)?.checked_sub(recent.front()?.0.seq)?).ok()?;
        let page = (skip < recent.len()).then(|| recent.range(skip..).take(PAGE))?;
        let fitting = page.scan(0, |taken, (event, bytes)| {
            (std::mem::replace(taken, *taken + bytes) < PAGE_BYTES).then(|| event.clone())
        });
        Some(fitting.collect())
    }

    fn subscribe(&self, run: RunId) -> Subscription {
        let ((sender, events), queued_bytes) = (mpsc::channel(BACKLOG), Arc::<AtomicUsize>::default());
        let mut inner = self.lock();
        inner
            .subscribers
            .entry(run)
            .or_default()
            .push(Subscriber { events: sender, queued_bytes: queued_bytes.clone() });
        Subscription { from: *self.last.borrow(), events, queued_bytes }
    }

    fn restart(&self, last: u64) {
        let mut inner = self.lock();
        *inner = Inner::default();
        self.last.send_replace(last);
    }

    fn append(&self, events: Vec<SizedEvent>) {
        let inner = &mut *self.lock();
        let Some(last) = events.last().map(|(event, _)| event.seq) else { return };
        for (event, bytes) in events {
            if let Some(subscribers) = event.run_id().and_then(|run| inner.subscribers.get_mut(&run)) {
                subscribers.retain(|subscriber| {
                    subscriber.queued_bytes.fetch_add(bytes, Ordering::Relaxed) < BACKLOG_BYTES
                        && subscriber.events.try_send((event.clone(), bytes)).is_ok()
                });
            }
            let follows = inner.recent.back().is_none_or(|(previous, _)| previous.seq + 1 == event.seq);
            while (!follows || inner.recent.len() >= RECENT || inner.recent_bytes + bytes > RECENT_BYTES)
                && let Some((old, freed)) = inner.recent.pop_front()
            {
                inner.recent_bytes -= freed;
                if let Some(run) = submitted(&old) {
                    inner.begun.remove(&run);
                }
            }
            if let Some(run) = submitted(&event) {
                inner.begun.insert(run, event.seq);
            }
            inner.recent_bytes += bytes;
            inner.recent.push_back((event, bytes));
        }
        self.last.send_replace(last);
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn watch_log(node: Arc<Node>) -> anyhow::Result<()> {
    let mut backoff = cluster::backoff();
    loop {
        if let Ok(page) = node.store.range(&Span::key(layout::HEAD), 1, None).await {
            node.log.restart(page.items.first().map(layout::head).transpose()?.unwrap_or_default().event);
            let mut watch = node.store.watch(Span::prefix(layout::EVENTS), page.revision);
            while let Some(Ok(changes)) = watch.next().await {
                backoff.reset();
                let added = changes
                    .iter()
                    .filter_map(|Change { key, value, .. }| value.as_ref().map(|value| sized_event(key, value)));
                node.log.append(added.collect::<Result<_, _>>()?);
            }
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
}

fn submitted(event: &Event) -> Option<RunId> {
    event.run_id().filter(|_| event.kind == EventKind::RunSubmitted)
}

fn sized_event(key: &str, value: &[u8]) -> Result<SizedEvent, StoreError> {
    let event = event(key, value)?;
    let bytes = layout::expanded_size(&event, value.len());
    Ok((Arc::new(event), bytes))
}

fn event(key: &str, value: &[u8]) -> Result<Event, StoreError> {
    match layout::decode::<v1::Record, Record>(key, value)? {
        Record::Event(event) => Ok(*event),
        _ => Err(StoreError::Broken(format!("the record at {key} is not an event"))),
    }
}
