//! Takes the chunks that a host uploads: in order, and only as many as its attempt may have stored.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use leasehand_model::limits::{MAX_INLINE_OUTPUT, MAX_OUTPUT_CHUNK};
use leasehand_model::{Attempt, AttemptId, Chunk, Step, Stream};
use tokio::sync::Notify;
use tonic::Status;

use super::output::End;
use crate::chunks;
use crate::node::Node;

/// An agent sends bytes again after a lost answer or a restart, so it may send twice its limit, and this much more.
const SPARE_BYTES: u64 = 8 * MAX_OUTPUT_CHUNK as u64;
/// Past this many streams, all counts begin again.
const MAX_STREAMS: usize = 200_000;

/// How long a chunk that came early waits for the one before it.
const TURN_WITHIN: Duration = Duration::from_secs(30);

/// How many more bytes a host may upload for each stream. The counts are in this controller's memory only, so they
/// bound a runaway host and are not exact.
#[derive(Default)]
pub struct OutputQuotas {
    streams: Mutex<HashMap<(AttemptId, Stream), StreamQuota>>,
    advanced: Notify,
}

#[derive(Clone, Copy)]
struct StreamQuota {
    max_output: u64,
    /// The bytes that may still be uploaded. Chunks can overlap, so a limit on offsets alone would let a host store any
    /// amount.
    left: u64,
    /// The end of the furthest chunk that this controller has stored.
    stored: u64,
}

/// Stores a chunk from the attempt's own host. OUT_OF_RANGE tells the agent not to send it again.
pub async fn accept_chunk(node: &Node, attempt: &Attempt, chunk: Chunk) -> Result<(), Status> {
    if chunk.data.len() > MAX_OUTPUT_CHUNK || chunk.offset > i64::MAX as u64 {
        return Err(Status::invalid_argument(format!("a chunk may have {MAX_OUTPUT_CHUNK} bytes")));
    }
    let (id, stream, length) = (attempt.id, chunk.stream, chunk.data.len() as u64);
    let refuse = |why: &str| Status::out_of_range(format!("the chunk of {stream} of attempt {id} {why}"));
    match End::of(attempt, stream).as_ref().and_then(End::extent) {
        Some(extent) if chunk.end() > extent.size => return Err(refuse("is past the stream's end")),
        // The result says that all is stored, so this is a late repeat, and must not change what was printed.
        Some(extent) if !extent.unsent => return Ok(()),
        _ if length == 0 => return Ok(()),
        _ => {}
    }
    let known = node.output_quotas.lock().get(&(id, stream)).map(|quota| quota.max_output);
    let max_output = match known {
        Some(max_output) => max_output,
        None => node.run_of(id).await?.workflow.all_steps().nth(id.job.step as usize).map_or(0, Step::output_limit),
    };
    node.output_quotas.take(&chunk, max_output).map_err(refuse)?;
    let end = chunk.end();
    match chunks::store(&node.blobs, &node.disks, chunk).await {
        Ok(true) => {}
        Ok(false) => node.meters.count_dropped_output(length),
        Err(error) => {
            // The agent will send the chunk again. The bytes are refunded, so that an outage of the blob store does not
            // use up the quota.
            if let Some(quota) = node.output_quotas.lock().get_mut(&(id, stream)) {
                quota.left = quota.left.saturating_add(length);
            }
            return Err(error.into());
        }
    }
    node.output_quotas.lock().entry((id, stream)).and_modify(|quota| quota.stored = quota.stored.max(end));
    node.output_quotas.advanced.notify_waiters();
    Ok(())
}

impl OutputQuotas {
    /// How far this controller knows a stream to be stored.
    pub fn stored(&self, attempt: AttemptId, stream: Stream) -> u64 {
        self.lock().get(&(attempt, stream)).map_or(0, |quota| quota.stored)
    }

    /// Readers take a hole before a stored chunk for lost output. So one that was sent before its predecessor was
    /// answered waits here, until the stream is stored up to `after`.
    pub async fn await_turn(&self, attempt: &Attempt, stream: Stream, after: u64) -> Result<(), Status> {
        if End::of(attempt, stream).as_ref().and_then(End::extent).is_some_and(|extent| !extent.unsent) {
            return Ok(());
        }
        let turn = tokio::time::timeout(TURN_WITHIN, self.until_stored(attempt.id, stream, after)).await;
        turn.map_err(|_| Status::unavailable("the chunk before this one has not been stored"))
    }

    async fn until_stored(&self, attempt: AttemptId, stream: Stream, offset: u64) {
        loop {
            let advanced = self.advanced.notified();
            if self.stored(attempt, stream) >= offset {
                return;
            }
            advanced.await;
        }
    }

    fn take(&self, chunk: &Chunk, max_output: u64) -> Result<(), &'static str> {
        // Past the limit, only the stream's tail is kept.
        if chunk.end() > max_output && chunk.data.len() > MAX_INLINE_OUTPUT {
            return Err("is past its max_output");
        }
        let mut streams = self.lock();
        if streams.len() >= MAX_STREAMS {
            streams.clear();
        }
        let fresh =
            StreamQuota { max_output, left: max_output.saturating_mul(2).saturating_add(SPARE_BYTES), stored: 0 };
        let StreamQuota { left, .. } = streams.entry((chunk.attempt, chunk.stream)).or_insert(fresh);
        *left = left.checked_sub(chunk.data.len() as u64).ok_or("comes after more than twice its max_output")?;
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<(AttemptId, Stream), StreamQuota>> {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_chunks_use_the_allowance_up() {
        let (output_quotas, limit) = (OutputQuotas::default(), 2 * MAX_OUTPUT_CHUNK as u64);
        let chunk = |offset| Chunk::new(AttemptId::default(), Stream::Stdout, offset, vec![0; MAX_OUTPUT_CHUNK].into());
        assert_eq!((0..100).take_while(|offset| output_quotas.take(&chunk(*offset), limit).is_ok()).count(), 12);
    }
}
