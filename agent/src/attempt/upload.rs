//! Uploads an attempt's output in order, and decides how long its result waits for that.

use std::io;
use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesOrdered;
use leasehand_model::limits::{MAX_OUTPUT_CHUNK, MAX_OUTPUT_WINDOW};
use leasehand_model::{Extent, Outcome};
use leasehand_proto::{Wire, v1};
use leasehand_transport::{Backoff, explain};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::{Attempt, AttemptState};
use crate::messages::STREAMS;
use crate::{disk, spool};

/// How long less than a chunk waits for more. It doubles each time, so that a trickle makes few blobs.
const FIRST_FLUSH_DELAY: Duration = Duration::from_secs(1);
const MAX_FLUSH_DELAY: Duration = Duration::from_secs(30);
/// How long a result, or a reader, waits for uploads that make no progress.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);

const CHUNK_BYTES: u64 = MAX_OUTPUT_CHUNK as u64;

/// Bounds the chunks in memory.
static PERMITS: Semaphore = Semaphore::const_new(4);
/// The same for those that are sent ahead. They have their own, so that one job's flood holds up no other's output.
static AHEAD_PERMITS: Semaphore = Semaphore::const_new(MAX_OUTPUT_WINDOW - 1);

impl Attempt {
    /// Returns once the job has ended, and all that was kept of the stream is stored or rides in the result.
    pub(super) async fn upload(&self, index: usize) {
        let mut flush_delay = FIRST_FLUSH_DELAY;
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        let mut wanted = true;
        loop {
            self.until(|state| state.outputs[index].ended || state.outputs[index].backlog() > 0).await;
            let is_due = |state: &AttemptState| {
                let output = &state.outputs[index];
                output.ended || output.failing || output.has_full_chunk()
            };
            if timeout(flush_delay, self.until(is_due)).await.is_err() {
                flush_delay = (flush_delay * 2).min(MAX_FLUSH_DELAY);
            }
            if self.output(index).is_finished(self.id) {
                return;
            }
            // Boxed, so that the many attempts that never upload do not each carry its state.
            match Box::pin(self.store_next(index, &mut wanted)).await {
                Ok(()) => backoff.reset(),
                Err(status) => {
                    if !self.output(index).failing {
                        tracing::warn!(attempt = %self.id, "cannot store output, and will retry: {}", explain(&status));
                    }
                    self.update_output(index, |output| output.failing = true);
                    sleep(backoff.next_delay()).await;
                }
            }
        }
    }

    /// Waits for the uploads of an ended job for as long as they advance, and describes what they have left.
    pub(super) async fn extents(&self) -> [Extent; 2] {
        let stored = |state: &AttemptState| state.outputs.each_ref().map(|output| output.stored);
        while !self.state.borrow().outputs.iter().all(|output| output.is_reportable(self.id)) {
            let before = stored(&self.state.borrow());
            if timeout(STALL_TIMEOUT, self.until(|state| stored(state) != before)).await.is_err() {
                break;
            }
        }
        [0, 1].map(|index| {
            let extent = self.output(index).extent(self.id);
            self.update_output(index, |output| output.upload_tail |= extent.unsent);
            extent
        })
    }

    /// Uploads the next chunk, and those that can follow before it is answered. It frees their space in the spool.
    ///
    /// If the controllers have forgotten the attempt or accept no more of its output, retrying would block the job for
    /// ever. So `wanted` is cleared, and from then on output is freed without being uploaded.
    async fn store_next(&self, index: usize, wanted: &mut bool) -> Result<(), tonic::Status> {
        if *wanted {
            match self.put_in_order(index).await {
                Err(status) if status.code() == Code::NotFound => *wanted = false,
                Err(status) if status.code() == Code::OutOfRange => {
                    tracing::warn!(attempt = %self.id, "dropping the rest of the output: {}", explain(&status));
                    *wanted = false;
                }
                other => other?,
            }
        }
        if !*wanted {
            self.record_stored(index, self.output(index).available());
        }
        // If another upload follows at once, it frees the spool while it sends, which saves a wait here.
        if !*wanted || !self.output(index).has_full_chunk() || self.output(index).is_finished(self.id) {
            self.free(index).await;
        }
        Ok(())
    }

    /// Returns once no call is under way. The first that fails drops those after it.
    async fn put_in_order(&self, index: usize) -> Result<(), tonic::Status> {
        let send = async |from: u64, ahead: Option<SemaphorePermit<'static>>| {
            (from, ahead.is_some(), tokio::join!(self.put(index, from, ahead), self.free(index)).0)
        };
        // Only the end of a full chunk is known before it is read.
        let end_of = |from: u64| Some(from + CHUNK_BYTES).filter(|end| *end <= self.output(index).available());
        let first = self.output(index).stored;
        let (mut calls, mut next) = (FuturesOrdered::from_iter([send(first, None)]), end_of(first));
        let mut overdue = pin!(sleep(STALL_TIMEOUT));
        while !calls.is_empty() {
            let from = next.filter(|_| calls.len() < self.context.bulk.window());
            let room_ahead = async {
                let from = from?;
                self.until(|state| state.outputs[index].can_send_ahead(from)).await;
                Some((from, AHEAD_PERMITS.acquire().await.ok()?))
            };
            tokio::select! {
                Some((from, was_ahead, answer)) = calls.next() => {
                    let end = match answer {
                        Err(status) if was_ahead && status.code() == Code::ResourceExhausted => return Ok(()),
                        other => other?,
                    };
                    self.record_stored(index, end);
                    overdue.set(sleep(STALL_TIMEOUT));
                    if end != from + CHUNK_BYTES {
                        return Ok(());
                    }
                }
                Some((from, permit)) = room_ahead => {
                    calls.push_back(send(from, Some(permit)));
                    next = end_of(from);
                }
                () = &mut overdue, if !self.output(index).failing => self.update_output(index, |output| output.failing = true),
            }
        }
        Ok(())
    }

    fn record_stored(&self, index: usize, stored: u64) {
        self.update_output(index, |output| (output.stored, output.failing) = (stored, false));
    }

    async fn free(&self, index: usize) {
        if let (Some(entry), stored @ 1..) = (self.entry.get().cloned(), self.output(index).stored) {
            // A segment that cannot be removed now goes with the entry.
            let _ = disk::run(move || spool::free(&entry, STREAMS[index], stored)).await;
        }
    }

    /// Uploads the chunk at `from`, which is `ahead` if the one before it is unanswered. Returns the offset up to which
    /// the stream is then stored.
    async fn put(&self, index: usize, from: u64, ahead: Option<SemaphorePermit<'_>>) -> Result<u64, tonic::Status> {
        let route = self.context.bulk.route().await;
        let _permit = if ahead.is_none() { PERMITS.acquire().await.ok() } else { None };
        let (offset, data) = self.piece(index, from, MAX_OUTPUT_CHUNK).await?;
        let (end, is_full) = (offset + data.len() as u64, data.len() == MAX_OUTPUT_CHUNK);
        if data.is_empty() {
            return Ok(end);
        }
        let (attempt, stream) = (self.id.to_wire(), STREAMS[index].to_wire());
        let mut chunk = v1::Chunk { attempt, stream, offset, dropped: offset - from, data, ..Default::default() };
        if !route.pace.is_pipelined() && ahead.is_none() {
            return route.call(|mut client| async move { client.put_output(chunk).await }).await.map(|_| end);
        }
        let mut request = v1::PipeOutputRequest { after: ahead.as_ref().map(|_| from), ..Default::default() };
        if route.pace.compresses() {
            let data = chunk.data.clone();
            request.compressed = disk::run(move || v1::Compressed::of(&data)).await;
        }
        if request.compressed.is_some() {
            chunk.data = Bytes::new();
        }
        if let Some((outcome, other_stored)) = self.result_once_stored(index, end) {
            (request.outcome, request.other_stored) = (outcome.to_wire(), other_stored);
        }
        let (request, began) = (v1::PipeOutputRequest { chunk: Some(chunk), ..request }, Instant::now());
        let answer = route.call(|mut client| async move { client.pipe_output(request).await }).await?;
        if is_full {
            route.pace.record(began.elapsed(), answer.get_ref().window as usize);
        }
        Ok(end)
    }

    /// If `end` is that of the whole stream: the result as it will be reported, and the offset up to which the other
    /// stream must be stored for that to be true.
    fn result_once_stored(&self, index: usize, end: u64) -> Option<(Outcome, u64)> {
        let state = self.state.borrow();
        let mut outcome = state.outcome.clone().filter(|_| end == state.outputs[index].available())?;
        let (mut outputs, mut other_stored) = (state.outputs.clone(), 0);
        outputs[index].stored = end;
        let other = &mut outputs[1 - index];
        if !other.is_reportable(self.id) {
            (other.stored, other_stored) = (other.available(), other.available());
        }
        [outcome.stdout, outcome.stderr] = outputs.map(|output| output.extent(self.id));
        Some((*outcome, other_stored))
    }

    /// The first bytes that were kept at or after `from`, with their offset. With none, the offset is where more can come.
    pub(super) async fn piece(&self, index: usize, from: u64, max: usize) -> io::Result<(u64, Bytes)> {
        let output = self.output(index);
        let (tail_start, available) = (output.progress.tail_start(), output.available());
        if from < tail_start.min(output.progress.spooled)
            && let Some(entry) = self.entry.get().cloned()
        {
            let span = from..output.progress.spooled;
            let (offset, data) = disk::run(move || spool::read(&entry, STREAMS[index], span, max)).await?;
            if !data.is_empty() {
                return Ok((offset, data));
            }
        }
        let start = from.max(tail_start);
        if start >= available {
            return Ok((from.max(available), Bytes::new()));
        }
        Ok((start, output.progress.tail.slice((start - tail_start) as usize..(available - tail_start) as usize)))
    }
}
