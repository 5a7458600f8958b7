//! Reads the event log from any position: the newest from memory, older ones from the store, the rest from blobs.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures::StreamExt;
use leasehand_model::records::Record;
use leasehand_model::{Event, RunId};
use leasehand_proto::v1;
use tokio::sync::{mpsc, watch};
use tonic::Status;

use crate::node::Node;
use crate::store::{Change, Span, StoreError};
use crate::{cluster, layout};

const RECENT: usize = 4_096;
const PAGE: usize = 256;
/// Events that may wait for one follower. A slower one is dropped, and catches up from the log by itself.
const BACKLOG: usize = 4_096;

#[derive(Default)]
pub struct Log {
    inner: Mutex<Inner>,
    /// The last event that this controller has seen.
    last: watch::Sender<u64>,
}

#[derive(Default)]
struct Inner {
    /// Consecutive, up to `last`.
    recent: VecDeque<Arc<Event>>,
    followers: HashMap<RunId, Vec<mpsc::Sender<Arc<Event>>>>,
}

/// Reads one run's events in order. It is woken by no other run's.
pub struct RunEvents {
    node: Arc<Node>,
    run: RunId,
    cursor: u64,
    /// Events after this number come on the channel.
    live: Option<(u64, mpsc::Receiver<Arc<Event>>)>,
}

impl RunEvents {
    pub fn new(node: Arc<Node>, run: RunId, after: u64) -> RunEvents {
        RunEvents { node, run, cursor: after, live: None }
    }

    /// The next events, of which there may be none. It waits for more only if `wait`; otherwise None is the log's end.
    pub async fn next(&mut self, wait: bool) -> Result<Option<Vec<Arc<Event>>>, Status> {
        let (from, channel) = self.live.get_or_insert_with(|| self.node.log.subscribe(self.run));
        let mut events = Vec::new();
        if self.cursor < *from || !wait {
            events = self.node.events_after(self.cursor).await?;
            if events.is_empty() {
                self.cursor = self.cursor.max(*from);
                return Ok(wait.then_some(events));
            }
        } else if channel.recv_many(&mut events, PAGE).await == 0 {
            self.live = None;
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
        let followers = &mut self.node.log.lock().followers;
        if let Some(of_run) = followers.get_mut(&self.run) {
            of_run.retain(|follower| !follower.is_closed());
            if of_run.is_empty() {
                followers.remove(&self.run);
            }
        }
    }
}

impl Node {
    /// The next events after `seq`, with no gap among them; none at the end of the log.
    pub async fn events_after(&self, seq: u64) -> Result<Vec<Arc<Event>>, Status> {
        if let Some(recent) = self.log.recent_after(seq) {
            return Ok(recent);
        }
        let page = self.store.range(&layout::events_after(seq), PAGE, None).await?;
        let mut events = page.items.iter().map(|item| event(&item.key, &item.value)).collect::<Result<Vec<_>, _>>()?;
        let first = events.first().map(|event| event.seq);
        if first != Some(seq.saturating_add(1)) && (first.is_some() || self.head().await?.event > seq) {
            let archived = self.archive.events_after(seq).await?;
            if archived.first().is_some_and(|event| first.is_none_or(|first| event.seq < first)) {
                events = archived;
            }
        }
        let unbroken = events.chunk_by(|one, next| one.seq + 1 == next.seq).next().map_or(0, <[Event]>::len);
        Ok(events.into_iter().take(unbroken).map(Arc::new).collect())
    }
}

impl Log {
    pub async fn wait_past(&self, seq: u64) {
        _ = self.last.subscribe().wait_for(|last| *last > seq).await;
    }

    fn recent_after(&self, seq: u64) -> Option<Vec<Arc<Event>>> {
        let recent = &self.lock().recent;
        let skip = usize::try_from(seq.checked_add(1)?.checked_sub(recent.front()?.seq)?).ok()?;
        (skip < recent.len()).then(|| recent.range(skip..).take(PAGE).cloned().collect())
    }

    fn subscribe(&self, run: RunId) -> (u64, mpsc::Receiver<Arc<Event>>) {
        let (follower, events) = mpsc::channel(BACKLOG);
        let mut inner = self.lock();
        inner.followers.entry(run).or_default().push(follower);
        (*self.last.borrow(), events)
    }

    fn restart(&self, last: u64) {
        let mut inner = self.lock();
        *inner = Inner::default();
        self.last.send_replace(last);
    }

    fn append(&self, events: Vec<Event>) {
        let mut inner = self.lock();
        let Some(last) = events.last().map(|event| event.seq) else { return };
        for event in events.into_iter().map(Arc::new) {
            if let Some(followers) = event.run_id().and_then(|run| inner.followers.get_mut(&run)) {
                followers.retain(|follower| follower.try_send(event.clone()).is_ok());
            }
            if inner.recent.back().is_some_and(|previous| previous.seq + 1 != event.seq) {
                inner.recent.clear();
            } else if inner.recent.len() == RECENT {
                inner.recent.pop_front();
            }
            inner.recent.push_back(event);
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
                let added = changes.iter().filter_map(|Change { key, value, .. }| Some(event(key, value.as_ref()?)));
                node.log.append(added.collect::<Result<_, _>>()?);
            }
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
}

fn event(place: &str, value: &[u8]) -> Result<Event, StoreError> {
    match layout::decode::<v1::Record, Record>(place, value)? {
        Record::Event(event) => Ok(*event),
        _ => Err(StoreError::Broken(format!("the record at {place} is not an event"))),
    }
}
