//! Bounds how long a job's stream is still read after its main process has ended.
//!
//! A script that logs through `exec > >(tee log)` ends before `tee` has passed its last lines on, so a stream that
//! still has a writer is read to its end. But the writer may be a daemon, which never closes it, so the wait must be
//! short. A stream with no writer is at its end already, and costs no wait at all.

use std::time::Duration;

/// A writer that says nothing for this long is taken for a daemon.
const QUIET: Duration = Duration::from_millis(500);
/// All waits together, for a daemon that writes now and then. Time spent in passing output on does not count.
const TOTAL: Duration = Duration::from_secs(2);
/// For a daemon that writes without pause. It is twice what a pipe can hold: the job's own, and its helper's.
const BYTES: usize = 2 << 20;

/// What one stream has used of its allowance.
#[derive(Default)]
pub struct DrainBudget {
    waited: Duration,
    bytes: usize,
}

impl DrainBudget {
    /// How long to wait for the next bytes, or `None` if no more are to be read. A wait that runs out ends the stream.
    pub fn next_wait(&self) -> Option<Duration> {
        (self.bytes < BYTES).then(|| QUIET.min(TOTAL.saturating_sub(self.waited)))
    }

    pub fn record(&mut self, waited: Duration, bytes: usize) {
        self.waited += waited;
        self.bytes += bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trickle_uses_up_the_time_and_a_flood_the_bytes() {
        let mut budget = DrainBudget::default();
        assert_eq!(budget.next_wait(), Some(QUIET));
        budget.record(TOTAL, 1);
        // What is in the pipe already is still read.
        assert_eq!(budget.next_wait(), Some(Duration::ZERO));
        budget.record(Duration::ZERO, BYTES);
        assert_eq!(budget.next_wait(), None);
    }
}
