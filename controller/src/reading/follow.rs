//! Merges a run's events and its attempts' output into one stream that can be resumed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use leasehand_model::{Attempt, AttemptId, Event, EventKind, RunId, Stream};
use leasehand_proto::v1::follow_response::Update;
use leasehand_proto::{Wire, v1};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tonic::Status;

use super::log::RunEvents;
use super::memory::Share;
use super::output::{End, Reader};
use crate::api::ResponseSink;
use crate::node::Node;

/// An attempt's host is first asked for output after this long. Most tiny jobs have ended by then, and their output
/// comes with their result.
const FIRST_READ_AFTER: Duration = Duration::from_millis(25);
/// Each attempt that is running already adds to that, because a wide run's tiny jobs take longer.
const FIRST_READ_SPREAD: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(500));
/// Each adds at least this, whatever that bound, so that the widest run does not keep its own results waiting behind reads.
const FIRST_READ_PACE: Duration = Duration::from_micros(500);
/// Ended attempts whose output is read at once, which bounds the calls on the blob store when history is replayed.
const READ_AHEAD: usize = 16;

/// The readers of one attempt's two streams.
struct StreamReaders {
    ends: [watch::Sender<Option<End>>; 2],
    tasks: JoinSet<()>,
}

/// The state of one `Follow` call.
///
/// Events are sent in order by [`forward`](Self::forward). Each open attempt has a task for each of its streams, which
/// sends output to the same sink. Dropping the session aborts those tasks.
struct FollowSession {
    node: Arc<Node>,
    sink: ResponseSink<v1::FollowResponse>,
    positions: HashMap<(AttemptId, Stream), u64>,
    open: BTreeMap<AttemptId, StreamReaders>,
    ended_reads: Arc<Semaphore>,
    memory: Share,
}

/// Streams a run from the event and the output positions in `request`, until the run finishes.
pub async fn follow_run(
    node: Arc<Node>,
    run: RunId,
    request: v1::FollowRequest,
    sink: ResponseSink<v1::FollowResponse>,
) -> Result<(), Status> {
    let position = |at: v1::Position| Ok(((Wire::from_wire(at.attempt)?, Wire::from_wire(at.stream)?), at.offset));
    let positions = request.positions.into_iter().map(position).collect::<Result<_, Status>>()?;
    let (first_event, finished) = match node.log.first_event(run) {
        Some(first_event) => (first_event, false),
        None => node.outline(run).await.map(|(record, finished)| (record.first_event, finished))?,
    };
    let mut log = RunEvents::new(node.clone(), run, first_event - 1);
    let ended_reads = Arc::new(Semaphore::new(READ_AHEAD));
    let memory = node.output_memory.share();
    let mut session = FollowSession { node, sink, positions, open: BTreeMap::new(), ended_reads, memory };
    // A run can outlast the retention of its first events. An attempt whose start event has expired is first seen at
    // its end, and its output must still be sent. So the attempts seen are recorded, unless the run's first event turns
    // up and shows that none has expired.
    let mut seen = Some(HashSet::new());
    // The events that the client already has are read again, to learn which attempts were running where it left off.
    let mut unended = BTreeMap::new();
    while let Some(events) = log.next(!finished).await? {
        events.iter().for_each(|event| session.end_readers_early(event));
        for event in events {
            let attempt = attempt_of(&event).filter(|_| !request.without_output);
            if event.seq <= request.after_seq
                && let Some(attempt) = attempt
            {
                if event.kind == EventKind::JobStarted {
                    unended.insert(attempt.id, attempt.clone());
                } else {
                    unended.remove(&attempt.id);
                }
            }
            if event.seq >= request.after_seq {
                std::mem::take(&mut unended).values().for_each(|attempt| session.start_readers(attempt));
            }
            if event.seq == first_event {
                seen = None;
            }
            let newly_seen = attempt.filter(|attempt| seen.as_mut().is_some_and(|seen| seen.insert(attempt.id)));
            if event.seq > request.after_seq {
                if let (Some(attempt), EventKind::JobFinished | EventKind::JobRetrying) = (newly_seen, event.kind) {
                    session.start_readers(attempt);
                }
                session.forward(&event, attempt).await?;
            }
            if event.kind == EventKind::RunFinished {
                return Ok(());
            }
        }
    }
    Err(Status::not_found(format!("the events of run {run} are past retention; `leasehand show` still has its result")))
}

/// Streams one stream of one attempt.
pub async fn follow_output(
    node: Arc<Node>,
    from: v1::Position,
    follow: bool,
    sink: ResponseSink<v1::Chunk>,
) -> Result<(), Status> {
    let (id, stream) = (AttemptId::from_wire(from.attempt)?, Stream::from_wire(from.stream)?);
    // The attempt could end between the read of its record and the start of the log's reader, and that end would be
    // missed. So the log position is taken first.
    let before = if follow { node.head().await?.event } else { 0 };
    let attempt = node.attempt(id).await?;
    let following = follow && !attempt.state.is_final();
    let end = watch::Sender::new(End::of(&attempt, stream).or((!following).then_some(End::Present)));
    let mut reader =
        Reader::new(node.clone(), node.output_memory.share(), &attempt, stream, from.offset, end.subscribe());
    let copy = async {
        while let Some(chunk) = reader.next().await? {
            sink.send(chunk.to_wire()).await?;
        }
        Ok(())
    };
    let await_end = async {
        let mut log = RunEvents::new(node, id.run, before);
        while let Some(events) = log.next(true).await? {
            if let Some(ended) =
                events.iter().filter_map(|event| attempt_of(event)).find(|one| one.id == id && one.state.is_final())
            {
                end.send_replace(Some(End::of(ended, stream).unwrap_or(End::Stored)));
                break;
            }
        }
        std::future::pending().await
    };
    tokio::select! {
        copied = copy => copied,
        failed = await_end, if following => failed,
    }
}

impl FollowSession {
    /// Tells an attempt's readers where to stop as soon as its last event has been read. Events are forwarded one at a
    /// time, and each waits for its readers, so without this the attempts of one batch would be drained one after
    /// another.
    fn end_readers_early(&self, event: &Event) {
        if let Some(attempt) = attempt_of(event)
            && let Some(readers) = self.open.get(&attempt.id)
        {
            readers.end(attempt);
        }
    }

    /// An attempt's output follows its started event, and precedes the event that ends it.
    async fn forward(&mut self, event: &Event, attempt: Option<&Attempt>) -> Result<(), Status> {
        let started = attempt.filter(|_| event.kind == EventKind::JobStarted);
        if let Some(attempt) = attempt
            && let Some(mut readers) = self.open.remove(&attempt.id)
        {
            readers.end(attempt);
            while let Some(ended) = readers.tasks.join_next().await {
                ended.map_err(|error| Status::internal(format!("cannot read attempt {}: {error}", attempt.id)))?;
            }
        }
        let update = Some(Update::Event(event.clone().with_data().to_wire()));
        self.sink.send(v1::FollowResponse { update, sent_at: crate::clock::now().wall.0 }).await?;
        if let Some(attempt) = started {
            self.start_readers(attempt);
        }
        Ok(())
    }

    fn start_readers(&mut self, attempt: &Attempt) {
        let mut tasks = JoinSet::new();
        let open = self.open.len() as u32;
        let first_read_after =
            FIRST_READ_AFTER + (FIRST_READ_SPREAD.0 * open).min(FIRST_READ_SPREAD.1).max(FIRST_READ_PACE * open);
        let ends = [Stream::Stdout, Stream::Stderr].map(|stream| {
            let (end, mut ended) = watch::channel(None);
            let offset = self.positions.remove(&(attempt.id, stream)).unwrap_or(0);
            let mut reader =
                Reader::new(self.node.clone(), self.memory.clone(), attempt, stream, offset, end.subscribe());
            let (sink, ended_reads) = (self.sink.clone(), self.ended_reads.clone());
            tasks.spawn(async move {
                _ = tokio::time::timeout(first_read_after, ended.changed()).await;
                let copy = async {
                    loop {
                        // Readers that hold a permit may be waiting for memory. A reader with buffered bytes holds
                        // some, and could deadlock with them if it waited for a permit, so it sends those bytes without
                        // one.
                        let needs_turn = ended.borrow().is_some() && !reader.has_ready();
                        let _turn = if needs_turn { ended_reads.acquire().await.ok() } else { None };
                        let Some(chunk) = reader.next().await? else { return Ok(()) };
                        sink.send(v1::FollowResponse { update: Some(Update::Output(chunk.to_wire())), sent_at: 0 })
                            .await?;
                    }
                };
                // The failure ends the whole stream before this attempt's last event can be sent.
                if let Err(status) = copy.await {
                    sink.fail(status).await;
                }
            });
            end
        });
        self.open.insert(attempt.id, StreamReaders { ends, tasks });
    }
}

impl StreamReaders {
    fn end(&self, attempt: &Attempt) {
        for (end, stream) in self.ends.iter().zip([Stream::Stdout, Stream::Stderr]) {
            if attempt.state.is_final() && end.borrow().is_none() {
                end.send_replace(Some(End::of(attempt, stream).unwrap_or(End::Stored)));
            }
        }
    }
}

fn attempt_of(event: &Event) -> Option<&Attempt> {
    event.job.as_ref()?.attempts.last()
}
