//! Bounds the output that a host can have stored for one attempt.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use leasehand_model::limits::{MAX_INLINE_OUTPUT, MAX_OUTPUT_CHUNK};
use leasehand_model::{Attempt, AttemptId, Chunk, Step, Stream};
use tonic::Status;

use super::output::End;
use crate::chunks;
use crate::node::Node;

/// An agent sends bytes again after a lost answer or a restart, so it may send twice its limit, and this much more.
const SPARE_BYTES: u64 = 8 * MAX_OUTPUT_CHUNK as u64;
/// Past this many streams, all counts begin again.
const MAX_STREAMS: usize = 200_000;

/// How many more bytes a host may upload for each stream. The counts are in this controller's memory only, so they
/// bound a runaway host and are not exact.
#[derive(Default)]
pub struct OutputQuotas(Mutex<HashMap<(AttemptId, Stream), StreamQuota>>);

#[derive(Clone, Copy)]
struct StreamQuota {
    max_output: u64,
    /// The bytes that may still be uploaded. Chunks can overlap, so a limit on offsets alone would let a host store any
    /// amount.
    left: u64,
}

/// Stores a chunk from the attempt's own host. OUT_OF_RANGE tells the agent not to send it again.
pub async fn accept_chunk(node: &Node, attempt: &Attempt, chunk: Chunk) -> Result<(), Status> {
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
        None => {
            let (record, _) = node.outline(id.run).await?;
            record.workflow.all_steps().nth(id.job.step as usize).map_or(0, Step::output_limit)
        }
    };
    node.output_quotas.take(&chunk, max_output).map_err(refuse)?;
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
    Ok(())
}

impl OutputQuotas {
    fn take(&self, chunk: &Chunk, max_output: u64) -> Result<(), &'static str> {
        // Past the limit, only the stream's tail is kept.
        if chunk.end() > max_output && chunk.data.len() > MAX_INLINE_OUTPUT {
            return Err("is past its max_output");
        }
        let mut streams = self.lock();
        if streams.len() >= MAX_STREAMS {
            streams.clear();
        }
        let fresh = StreamQuota { max_output, left: max_output.saturating_mul(2).saturating_add(SPARE_BYTES) };
        let StreamQuota { left, .. } = streams.entry((chunk.attempt, chunk.stream)).or_insert(fresh);
        *left = left.checked_sub(chunk.data.len() as u64).ok_or("comes after more than twice its max_output")?;
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<(AttemptId, Stream), StreamQuota>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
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
