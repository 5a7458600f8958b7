//! Fits the uploads of output to a link, from how long its full chunks take to be answered.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use leasehand_model::limits::MAX_OUTPUT_WINDOW;

/// A link that answers this soon is about as fast as the compressor, and is filled by a small window.
const NEAR: Duration = Duration::from_millis(25);
const NEAR_WINDOW: usize = 3;
/// A link that has taken this long is no longer thought to be near.
const FAR: Duration = Duration::from_millis(250);
/// A wider window on a link that takes longer would only queue, until the result stopped waiting for the uploads.
const SLOW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct UploadPace(Mutex<State>);

#[derive(Default)]
struct State {
    /// Zero for a controller of the first release, which takes one plain chunk at a time.
    window: usize,
    is_near: bool,
}

impl UploadPace {
    pub fn allow_pipelining(&self) {
        self.lock().window = 1;
    }

    pub fn is_pipelined(&self) -> bool {
        self.window() > 0
    }

    /// How many chunks of a stream may be unanswered.
    pub fn window(&self) -> usize {
        self.lock().window
    }

    pub fn compresses(&self) -> bool {
        self.is_pipelined() && !self.lock().is_near
    }

    /// A full chunk was answered after `took`, and the controller allows a window of `granted`.
    pub fn record(&self, took: Duration, granted: usize) {
        let state = &mut *self.lock();
        state.is_near = took < if state.is_near { FAR } else { NEAR };
        let wanted = if took < SLOW { state.window * 2 } else { state.window / 2 };
        let most = if state.is_near { NEAR_WINDOW } else { MAX_OUTPUT_WINDOW };
        state.window = wanted.min(most).min(granted).max(1);
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_far_link_is_filled_and_compressed_a_near_one_is_not_and_a_slow_one_takes_one_chunk() {
        let pace = UploadPace::default();
        assert!(!pace.is_pipelined() && !pace.compresses());
        pace.allow_pipelining();
        let after = |milliseconds, granted| {
            (0..4).for_each(|_| pace.record(Duration::from_millis(milliseconds), granted));
            (pace.window(), pace.compresses())
        };
        assert_eq!(
            [after(120, 8), after(120, 2), after(10, 8), after(60, 8)],
            [(8, true), (2, true), (3, false), (3, false)]
        );
        assert_eq!([after(400, 100), after(5_000, 8)], [(8, true), (1, true)]);
    }
}
