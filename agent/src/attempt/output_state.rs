//! Where one stream of an attempt stands, between its supervisor and the controllers.

use leasehand_model::limits::{MAX_INLINE_ATTEMPT, MAX_OUTPUT_CHUNK};
use leasehand_model::{AttemptId, Extent};

use crate::messages::StreamProgress;

/// The upload state of one output stream: what the supervisor has announced, and how much of it the controllers have.
///
/// All offsets count from the start of the stream. The last bytes, the tail, can be sent inline with the result, so a
/// job with little output needs no upload at all.
#[derive(Clone, Default)]
pub struct OutputState {
    pub progress: StreamProgress,
    /// Below this offset, the controllers have whatever was kept.
    pub stored: u64,
    /// The backlog at which an upload begins without waiting.
    pub chunk: u64,
    /// `progress` is final.
    pub ended: bool,
    /// The latest upload failed, or is overdue.
    pub failing: bool,
    /// A result that lacks the tail may already have been committed. The tail would then never reach the controllers
    /// inline, so it must be uploaded like the rest.
    pub upload_tail: bool,
}

impl OutputState {
    /// The offset up to which bytes can be read or uploaded. While output is being dropped, the tail lies beyond the
    /// spool and changes with every write, so it becomes available only when the job has ended.
    pub fn available(&self) -> u64 {
        if self.ended { self.progress.size } else { self.progress.spooled }
    }

    pub fn backlog(&self) -> u64 {
        self.available().saturating_sub(self.stored)
    }

    pub fn has_full_chunk(&self) -> bool {
        self.backlog() >= self.chunk.max(1)
    }

    /// Whether a chunk that begins at `from` is due. Once output has been dropped, chunks' ends cannot be foreseen.
    pub fn can_send_ahead(&self, from: u64) -> bool {
        let is_full = self.available() >= from + MAX_OUTPUT_CHUNK as u64;
        self.progress.dropped() == 0 && (is_full || self.ended && from < self.progress.tail_start())
    }

    /// Whether every kept byte that is not stored is in the tail.
    pub fn is_tail_only(&self) -> bool {
        self.stored >= self.progress.tail_start().min(self.progress.spooled)
    }

    /// Whether the result can carry all that is not stored.
    pub fn is_reportable(&self, attempt: AttemptId) -> bool {
        self.ended && (self.backlog() == 0 || (self.is_tail_only() && attempt.number <= MAX_INLINE_ATTEMPT))
    }

    pub fn is_finished(&self, attempt: AttemptId) -> bool {
        self.is_reportable(attempt) && (self.backlog() == 0 || !self.upload_tail)
    }

    pub fn extent(&self, attempt: AttemptId) -> Extent {
        let StreamProgress { size, tail, .. } = &self.progress;
        let mut extent = Extent::default();
        extent.size = *size;
        extent.dropped = self.progress.dropped();
        extent.unsent = !self.is_reportable(attempt);
        if !extent.unsent {
            extent.tail = tail.slice(tail.len() - self.backlog().min(tail.len() as u64) as usize..);
        }
        extent
    }
}
