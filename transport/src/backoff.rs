//! The one retry schedule.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

/// Delays that double up to a cap. The first retry is at once; each later one is between half and all of its step,
/// so that a fleet that failed together does not return together.
#[derive(Debug)]
pub struct Backoff {
    base: Duration,
    cap: Duration,
    step: Duration,
}

impl Backoff {
    /// Starts a schedule whose steps are zero, `base`, twice `base`, and so on up to `cap`.
    pub fn new(base: Duration, cap: Duration) -> Self {
        Self { base, cap, step: Duration::ZERO }
    }

    /// How long to wait before the next try.
    pub fn next_delay(&mut self) -> Duration {
        let step = self.step;
        self.step = step.saturating_mul(2).max(self.base).min(self.cap);
        step - jitter(step / 2)
    }

    /// Starts again, after a success.
    pub fn reset(&mut self) {
        self.step = Duration::ZERO;
    }
}

/// A random part of `span`, by which a fleet that failed together does not return together.
pub fn jitter(span: Duration) -> Duration {
    span.mul_f64(fastrand::Rng::with_seed(RandomState::new().hash_one(())).f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_start_at_zero_and_double_up_to_the_cap() {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_millis(500));
        for _ in 0..2 {
            for step in [0, 100, 200, 400, 500, 500].map(Duration::from_millis) {
                assert!((step / 2..=step).contains(&backoff.next_delay()));
            }
            backoff.reset();
        }
    }

    #[test]
    fn two_schedules_differ() {
        let delays = || {
            let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(9));
            [(); 4].map(|()| backoff.next_delay())
        };
        assert_ne!(delays(), delays());
    }
}
