//! When a notifier sends: how long it gathers a burst, how soon it sends again, and how it backs off.

use std::time::Duration;

use crate::{Moment, Receiver};

/// How long an event waits for others to share its message: at first, and while a burst goes on.
const FIRST_WINDOW: Duration = Duration::from_secs(1);
const LONGEST_WINDOW: Duration = Duration::from_secs(10);
/// The pause after the first failure in a row. It doubles from there, up to the longest.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// The longest `Retry-After` that is heeded in full.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3_600);

#[derive(Default)]
pub(super) struct Pace {
    /// The least time between two messages.
    gap: Duration,
    window: Duration,
    window_ends: Moment,
    /// How many events came in the latest window.
    gathered: usize,
    /// The attempts that have failed in a row.
    failures: u32,
    not_before: Moment,
}

impl Pace {
    pub fn new(receiver: &Receiver) -> Pace {
        let gap = match receiver {
            Receiver::Webhook(_) => Duration::ZERO,
            Receiver::PagerDuty(_) => Duration::from_millis(250),
            Receiver::Slack(_) | Receiver::Email(_) => Duration::from_secs(1),
        };
        Pace { gap, ..Default::default() }
    }

    pub fn not_before(&self) -> Moment {
        self.not_before
    }

    /// When an event that comes now is due. A window that closely follows a busy one is twice as long.
    pub fn gather(&mut self, now: Moment) -> Moment {
        if now >= self.window_ends {
            let is_burst = self.gathered > 1 && now < self.window_ends + self.window;
            self.window = if is_burst { LONGEST_WINDOW.min(2 * self.window) } else { FIRST_WINDOW };
            self.window_ends = now + self.window;
            self.gathered = 0;
        }
        self.gathered += 1;
        self.window_ends
    }

    /// The receiver has answered, and may have the next message soon.
    pub fn go_on(&mut self, now: Moment) {
        self.failures = 0;
        self.not_before = now + self.gap;
    }

    /// The jitter keeps notifiers that failed together from returning together.
    pub fn back_off(&mut self, now: Moment, retry_after: Option<Duration>, rng: &mut fastrand::Rng) {
        let step = LONGEST_BACKOFF.min(FIRST_BACKOFF * (1 << self.failures.min(16)));
        let asked = retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER);
        self.failures += 1;
        self.not_before = now + step.mul_f64(1.0 - rng.f64() / 4.0).max(asked).max(self.gap);
    }
}
