//! Reads one stream of one attempt: stored chunks from blobs, the rest from the host's spool or the attempt's record.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use leasehand_model::{Attempt, AttemptId, Chunk, Ending, Extent, HostName, Stream};
use leasehand_proto::v1::SpoolRead;
use leasehand_transport::Backoff;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::memory::Share;
use super::spool::spool_read;
use super::stored::{Found, Listing};
use crate::chunks::Cause;
use crate::node::Node;

/// How long a host holds a read for which it has nothing yet.
const LONG_POLL: Duration = Duration::from_secs(30);
/// How long a reader looks in the blob store while a host is away, before it asks for the host again.
const STORED_READ_WITHIN: Duration = Duration::from_millis(400);
/// The pauses of a controller's readers grow by their own length for each time that there are this many.
const UNHURRIED_READERS: usize = 200;
/// The most bytes in one message. A connection that is not read keeps a few messages, and nothing can take those back.
const MESSAGE_BYTES: usize = 256 << 10;

/// The time-outs for the output of a lost attempt. The event that reports the loss is sent after that output, so a
/// failing blob store must not hold it up for long. The listing gets a short time, and each chunk a longer one.
const WHEN_LOST: BlobTimeouts = BlobTimeouts { listing: Duration::from_secs(1), chunk: Duration::from_secs(10) };
/// The blob store has a deadline of its own.
const UNLIMITED: BlobTimeouts = BlobTimeouts { listing: Duration::MAX, chunk: Duration::MAX };

/// Where a reader stops.
#[derive(Clone, Debug)]
pub enum End {
    /// The host has said how long the stream is.
    Known(Extent),
    /// The host has said how much of the stream it still found after a crash. It may have uploaded more before that, so
    /// the reader goes on as for [`End::Stored`].
    AtLeast(Extent),
    /// At the end of whatever is stored. The attempt is lost, and its event waits for this reader, so the reader gives
    /// up if the blob store is slow.
    Stored,
    /// At whatever is stored or on the host just now.
    Present,
}

/// Reads one stream of one attempt in order, from wherever each byte is now.
///
/// Call [`next`](Self::next) until it returns `None`. While the `end` channel holds `None`, the reader follows the
/// running attempt and waits for more, so the owner must send an [`End`] when the attempt finishes. Missing bytes are
/// reported as gaps, never skipped silently. A large chunk counts against the follower's memory until its bytes are
/// dropped.
pub struct Reader {
    node: Arc<Node>,
    memory: Share,
    attempt: AttemptId,
    host: HostName,
    stream: Stream,
    /// How far the stream has been read, which is past `gap` and `ready`.
    offset: u64,
    /// None while the attempt runs and the reader follows it.
    end: watch::Receiver<Option<End>>,
    /// The host has said that whatever it kept below this is in blobs.
    stored: u64,
    listing: Listing,
    ready: VecDeque<Chunk>,
    /// A gap that may yet grow. A job on a full disk makes one for each chunk, and they are told as one.
    gap: Option<Chunk>,
    /// The follower of a running job has been told that the present gap has begun.
    gap_announced: bool,
    /// The reader has given up, and said so.
    cut: bool,
    backoff: Backoff,
    /// Every reader of this controller holds one, so that they can be counted.
    crowd: Arc<()>,
}

/// How long each kind of call on the blob store may take.
#[derive(Clone, Copy)]
struct BlobTimeouts {
    listing: Duration,
    chunk: Duration,
}

impl End {
    pub fn of(attempt: &Attempt, stream: Stream) -> Option<End> {
        let outcome = attempt.result.as_ref().or(attempt.late_result.as_ref())?;
        let extent = outcome.extent(stream).clone();
        Some(if outcome.ending == Ending::Unknown && outcome.ran { End::AtLeast(extent) } else { End::Known(extent) })
    }

    pub fn extent(&self) -> Option<&Extent> {
        match self {
            End::Known(extent) | End::AtLeast(extent) => Some(extent),
            End::Stored | End::Present => None,
        }
    }
}

impl Reader {
    pub fn new(
        node: Arc<Node>,
        memory: Share,
        attempt: &Attempt,
        stream: Stream,
        offset: u64,
        end: watch::Receiver<Option<End>>,
    ) -> Reader {
        Reader {
            listing: Listing::new(node.blobs.clone(), attempt.id, stream),
            crowd: node.readers.clone(),
            node,
            memory,
            attempt: attempt.id,
            host: attempt.host.clone(),
            stream,
            offset,
            end,
            stored: 0,
            ready: VecDeque::new(),
            gap: None,
            gap_announced: false,
            cut: false,
            backoff: Backoff::new(Duration::from_millis(20), Duration::from_millis(500)),
        }
    }

    /// Whether the next chunk is in memory already.
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Each chunk begins where the last ended, but for the bytes that it marks as dropped.
    pub async fn next(&mut self) -> Result<Option<Chunk>, Status> {
        while self.ready.is_empty() {
            match self.read().await? {
                Some(gap) if gap.data.is_empty() && !gap.cut => self.queue_gap(gap),
                Some(chunk) => self.queue_data(chunk),
                None => return Ok(self.gap.take()),
            }
        }
        Ok(self.ready.pop_front())
    }

    fn queue_gap(&mut self, next: Chunk) {
        match &mut self.gap {
            Some(gap) if gap.cause == next.cause => {
                gap.offset = next.offset;
                gap.dropped += next.dropped;
            }
            _ => self.ready.extend(self.gap.replace(next)),
        }
        if !self.gap_announced && self.end.borrow().is_none() {
            self.gap_announced = true;
            self.ready.extend(self.gap.take());
        }
    }

    fn queue_data(&mut self, mut chunk: Chunk) {
        self.gap_announced = false;
        self.ready.extend(self.gap.take());
        while chunk.data.len() > MESSAGE_BYTES {
            let rest = chunk.data.split_off(MESSAGE_BYTES);
            let rest = Chunk::new(self.attempt, self.stream, chunk.end(), rest);
            self.ready.push_back(std::mem::replace(&mut chunk, rest));
        }
        self.ready.push_back(chunk);
    }

    async fn read(&mut self) -> Result<Option<Chunk>, Status> {
        loop {
            let end = self.end.borrow_and_update().clone();
            let extent = end.as_ref().and_then(End::extent);
            let tail_at = extent.map_or(u64::MAX, |extent| extent.size.saturating_sub(extent.tail.len() as u64));
            match &end {
                Some(End::Known(extent)) if self.offset >= extent.size => return Ok(None),
                Some(End::AtLeast(extent)) if self.offset >= extent.size => return Ok(self.read_of_lost().await),
                Some(End::Stored) => return Ok(self.read_of_lost().await),
                Some(End::Known(extent) | End::AtLeast(extent)) if self.offset >= tail_at => {
                    return Ok(Some(self.advance(tail_at, extent.tail.clone())));
                }
                Some(End::Known(extent) | End::AtLeast(extent)) if !extent.unsent => self.stored = tail_at,
                _ => {}
            }
            if self.offset < self.stored {
                return self.read_stored(tail_at, UNLIMITED).await;
            }
            let wait = if end.is_some() { Duration::ZERO } else { LONG_POLL };
            let read = SpoolRead {
                offset: self.offset,
                wait_ms: wait.as_millis() as u64,
                ..spool_read(self.attempt, self.stream)
            };
            let answer = tokio::select! {
                answer = self.node.read_spool_within(&self.memory, &self.host, read) => answer,
                Ok(()) = self.end.changed() => continue,
            };
            match answer {
                Some(answer) if answer.stored > self.offset && answer.data.is_empty() => self.stored = answer.stored,
                Some(answer) if answer.offset.saturating_add(answer.data.len() as u64) > self.offset => {
                    self.backoff.reset();
                    return Ok(Some(self.advance(answer.offset, answer.data)));
                }
                // The attempt has ended and the host did not answer, but it is still online, so it is probably
                // reconnecting. Its spool has the rest, so ask again instead of reporting a gap.
                None if extent.is_some()
                    && self.node.directory.host(&self.host).is_some_and(|host| host.controller.is_some()) =>
                {
                    sleep(self.backoff.next_delay()).await;
                }
                _ if extent.is_some() => self.stored = tail_at,
                _ if end.is_some() => return self.read_stored(tail_at, UNLIMITED).await,
                Some(answer) if !answer.unknown => _ = timeout(self.next_pause(), self.end.changed()).await,
                // The host is away, or has forgotten the attempt because it has ended. What it stored can be read.
                _ => {
                    if timeout(self.next_pause(), self.end.changed()).await.is_err()
                        && !self.listing.is_used_up(self.offset)
                        && let Ok(Ok(Some(chunk))) =
                            timeout(STORED_READ_WITHIN, self.read_stored(tail_at, UNLIMITED)).await
                    {
                        return Ok(Some(chunk));
                    }
                }
            }
        }
    }

    /// Until the next look at a running attempt. Thousands of hosts can be away at once, and asking after each twice a
    /// second would take the whole controller.
    fn next_pause(&mut self) -> Duration {
        self.backoff.next_delay() * (1 + Arc::strong_count(&self.crowd) / UNHURRIED_READERS) as u32
    }

    async fn read_of_lost(&mut self) -> Option<Chunk> {
        if self.cut {
            return None;
        }
        self.read_stored(u64::MAX, WHEN_LOST).await.unwrap_or_else(|_| {
            self.cut = true;
            let mut mark = self.advance(self.offset, Bytes::new());
            mark.cut = true;
            Some(mark)
        })
    }

    /// The next stored bytes or the next gap. A gap ends at `tail_at`, from where the attempt's record has the bytes.
    async fn read_stored(&mut self, tail_at: u64, timeouts: BlobTimeouts) -> Result<Option<Chunk>, Status> {
        let late = |_| Status::unavailable("the blob store does not answer");
        loop {
            match timeout(timeouts.listing, self.listing.find(self.offset, self.stored)).await.map_err(late)?? {
                Found::Nothing => return Ok(None),
                Found::Gap { end, cause } => {
                    let mut gap = self.advance(end.min(tail_at), Bytes::new());
                    gap.cause = cause.map_or("", Cause::explanation).to_owned();
                    return Ok(Some(gap));
                }
                Found::Chunk(piece) => {
                    let reservation = self.memory.reserve(piece.len()).await;
                    match timeout(timeouts.chunk, piece.read(&self.node.blobs)).await.map_err(late)?? {
                        Ok(data) => return Ok(Some(self.advance(piece.span.start, reservation.hold(data)))),
                        Err(cause) => self.listing.discard(cause),
                    }
                }
            }
        }
    }

    /// Takes bytes that begin at `at`: before the reader's offset, at it, or past a gap.
    fn advance(&mut self, at: u64, data: Bytes) -> Chunk {
        let seen = (self.offset.saturating_sub(at) as usize).min(data.len());
        let mut chunk = Chunk::new(self.attempt, self.stream, at.max(self.offset), data.slice(seen..));
        chunk.dropped = at.saturating_sub(self.offset);
        self.offset = chunk.end();
        chunk
    }
}
