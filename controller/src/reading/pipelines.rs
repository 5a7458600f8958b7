//! Shares out the memory for chunks of output that hosts send ahead, before the earlier ones are answered.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use leasehand_model::limits::{MAX_OUTPUT_CHUNK, MAX_OUTPUT_WINDOW};
use leasehand_model::{AttemptId, Stream};
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::Status;

/// For all hosts together.
const EARLY_CHUNKS: usize = (128 << 20) / MAX_OUTPUT_CHUNK;
/// A stream counts as uploading for one to two of these after its last chunk.
const PERIOD: Duration = Duration::from_secs(1);

/// Each answer grants its stream an equal part of the room. Grants lag, so a chunk that finds none is refused too.
pub struct Pipelines {
    room: Semaphore,
    uploading: Mutex<Uploading>,
}

struct Uploading {
    since: Instant,
    now: HashSet<(AttemptId, Stream)>,
    /// How many there were in the period before.
    before: usize,
}

impl Default for Pipelines {
    fn default() -> Pipelines {
        let uploading = Uploading { since: Instant::now(), now: HashSet::new(), before: 0 };
        Pipelines { room: Semaphore::new(EARLY_CHUNKS), uploading: Mutex::new(uploading) }
    }
}

impl Pipelines {
    pub fn admit_early(&self) -> Result<SemaphorePermit<'_>, Status> {
        self.room
            .try_acquire()
            .map_err(|_| Status::resource_exhausted("there is no room for output that is sent ahead"))
    }

    /// How many chunks this stream may have unanswered.
    pub fn window(&self, attempt: AttemptId, stream: Stream) -> u32 {
        self.window_at(Instant::now(), attempt, stream)
    }

    fn window_at(&self, time: Instant, attempt: AttemptId, stream: Stream) -> u32 {
        let uploading = &mut *self.uploading.lock().unwrap_or_else(PoisonError::into_inner);
        let age = time.duration_since(uploading.since);
        if age >= PERIOD {
            let ended = std::mem::take(&mut uploading.now).len();
            (uploading.since, uploading.before) = (time, if age < 2 * PERIOD { ended } else { 0 });
        }
        // Past this, nobody has a share.
        if uploading.now.len() <= EARLY_CHUNKS {
            uploading.now.insert((attempt, stream));
        }
        (1 + EARLY_CHUNKS / uploading.now.len().max(uploading.before)).min(MAX_OUTPUT_WINDOW) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_narrow_in_a_crowd_and_widen_when_it_has_gone() {
        let (pipelines, start) = (Pipelines::default(), Instant::now());
        let window = |periods, number| {
            pipelines.window_at(start + PERIOD * periods, AttemptId { number, ..Default::default() }, Stream::Stdout)
        };
        let windows = Vec::from_iter((1..=1_000).map(|number| window(0, number)));
        assert_eq!([windows[0], windows[31], windows[999]], [8, 3, 1]);
        assert_eq!([window(1, 1), window(2, 1)], [1, 8]);
    }
}
