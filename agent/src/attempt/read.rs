//! Answers a controller's request for output that may not be stored yet.

use std::sync::Arc;
use std::time::Duration;

use leasehand_model::{Moment, Stream};
use leasehand_proto::{Wire, v1};
use tokio::sync::{Semaphore, mpsc};

use super::{Attempt, AttemptState};
use crate::bulk::BulkRoute;
use crate::clock;

const MAX_WAIT: Duration = Duration::from_secs(300);
const MAX_ANSWER_BYTES: usize = 1 << 20;
/// A larger answer could delay a heartbeat, and goes by the second connection.
const MAX_LINK_ANSWER_BYTES: usize = 4 << 10;
/// A controller waits this long for an answer, and then asks again. On a slow link, large answers that come too late would
/// crowd out the uploads for ever. So after one such, output goes in small answers until the uploads have caught up.
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const LAST_BYTES: usize = 256;

/// Bounds the large answers in memory.
static PERMITS: Semaphore = Semaphore::const_new(4);

impl Attempt {
    /// Answers one read of live output: on the control stream (`link`) if the answer is small, and otherwise by
    /// `route`. A failure to send is ignored, because the controller repeats a read that gets no answer.
    pub async fn answer(
        self: Arc<Self>,
        read: v1::SpoolRead,
        link: mpsc::Sender<v1::AgentMessage>,
        route: Arc<BulkRoute>,
    ) {
        let index = usize::from(matches!(Stream::from_wire(read.stream), Ok(Stream::Stderr)));
        let (mut permit, mut max) = (None, MAX_LINK_ANSWER_BYTES);
        let (offset, data) = if read.last {
            let progress = self.output(index).progress;
            let data = progress.tail.slice(progress.tail.len().saturating_sub(LAST_BYTES)..);
            (progress.size - data.len() as u64, data)
        } else {
            let wait = Duration::from_millis(read.wait_ms).min(MAX_WAIT);
            let _ = tokio::time::timeout(wait, self.until(|state| can_answer(state, index, read.offset))).await;
            let output = self.output(index);
            if read.offset >= output.stored
                && output.available().saturating_sub(read.offset) > max as u64
                && !route.is_slow()
            {
                permit = Some(PERMITS.acquire().await);
                max = MAX_ANSWER_BYTES;
            }
            self.unstored(index, read.offset, max).await.unwrap_or((read.offset, Default::default()))
        };
        let output = self.output(index);
        let quiet = (output.progress.wrote_at > 0).then(|| clock::now().since(Moment(output.progress.wrote_at)));
        let quiet_ms = quiet.unwrap_or_default().to_wire();
        let answer = v1::SpoolAnswer { id: read.id, unknown: false, stored: output.stored, offset, data, quiet_ms };
        if answer.data.len() <= MAX_LINK_ANSWER_BYTES {
            let _ = link.send(v1::AgentMessage { body: Some(v1::agent_message::Body::Answer(answer)) }).await;
        } else {
            let call = Box::pin(route.call(|mut client| async move { client.answer_read(answer).await }));
            match tokio::time::timeout(ANSWER_WITHIN, call).await {
                Ok(Ok(_)) => {}
                Ok(Err(status)) => tracing::debug!(attempt = %self.id, "cannot answer a read: {}", status.message()),
                Err(_) => route.mark_slow(),
            }
        }
        drop(permit);
    }

    async fn unstored(&self, index: usize, offset: u64, max: usize) -> Option<(u64, bytes::Bytes)> {
        if offset < self.output(index).stored {
            return None;
        }
        let piece = self.piece(index, offset, max).await.ok()?;
        // An upload may have finished during the read and deleted its segment. The gap would look like dropped output,
        // so the bytes are used only if `offset` is still not stored.
        (offset >= self.output(index).stored && !piece.1.is_empty()).then_some(piece)
    }
}

fn can_answer(state: &AttemptState, index: usize, offset: u64) -> bool {
    let output = &state.outputs[index];
    // Bytes that are about to be uploaded are not sent twice.
    let being_uploaded = output.has_full_chunk() && !output.failing && !output.is_tail_only();
    state.settled || offset < output.stored || (offset < output.available() && !being_uploaded)
}
