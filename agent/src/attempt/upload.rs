//! Uploads an attempt's output in order, and decides how long its result waits for that.

use std::io;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use leasehand_model::Extent;
use leasehand_model::limits::MAX_OUTPUT_CHUNK;
use leasehand_proto::{Wire, v1};
use leasehand_transport::{Backoff, explain};
use tokio::sync::Semaphore;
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

/// Bounds the chunks in memory.
static PERMITS: Semaphore = Semaphore::const_new(4);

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

    /// Uploads the next chunk, and frees its space in the spool.
    ///
    /// If the controllers have forgotten the attempt or accept no more of its output, retrying would block the job for
    /// ever. So `wanted` is cleared, and from then on output is freed without being uploaded.
    async fn store_next(&self, index: usize, wanted: &mut bool) -> Result<(), tonic::Status> {
        let mut stored = self.output(index).available();
        if *wanted {
            let mut put = pin!(async { tokio::join!(self.put(index), self.free(index)).0 });
            let answer = match timeout(STALL_TIMEOUT, &mut put).await {
                Ok(answer) => answer,
                Err(_) => {
                    self.update_output(index, |output| output.failing = true);
                    put.await
                }
            };
            match answer {
                Err(status) if status.code() == Code::NotFound => *wanted = false,
                Err(status) if status.code() == Code::OutOfRange => {
                    tracing::warn!(attempt = %self.id, "dropping the rest of the output: {}", explain(&status));
                    *wanted = false;
                }
                other => stored = other?,
            }
        }
        self.update_output(index, |output| {
            output.stored = stored;
            output.failing = false;
        });
        // If another upload follows at once, it frees the spool while it sends, which saves a wait here.
        if !self.output(index).has_full_chunk() || self.output(index).is_finished(self.id) {
            self.free(index).await;
        }
        Ok(())
    }

    async fn free(&self, index: usize) {
        if let (Some(entry), stored @ 1..) = (self.entry.get().cloned(), self.output(index).stored) {
            // A segment that cannot be removed now goes with the entry.
            let _ = disk::run(move || spool::free(&entry, STREAMS[index], stored)).await;
        }
    }

    /// Returns the offset up to which the stream is then stored.
    async fn put(&self, index: usize) -> Result<u64, tonic::Status> {
        let route = self.context.bulk.route().await;
        let _permit = PERMITS.acquire().await;
        let stored = self.output(index).stored;
        let (offset, data) = self.piece(index, stored, MAX_OUTPUT_CHUNK).await?;
        let end = offset + data.len() as u64;
        if !data.is_empty() {
            let (attempt, stream) = (self.id.to_wire(), STREAMS[index].to_wire());
            let chunk = v1::Chunk { attempt, stream, offset, dropped: offset - stored, data, ..Default::default() };
            route.call(|mut client| async move { client.put_output(chunk).await }).await?;
        }
        Ok(end)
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
