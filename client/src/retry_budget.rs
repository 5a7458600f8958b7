//! The retry budget: how long a call may keep trying, and how long it pauses between tries.

use std::time::Duration;

use leasehand_transport::Backoff;
use tokio::time::{Instant, sleep};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// How much longer a call may keep trying. Call [`RetryBudget::pause`] after each failure, and stop when it returns
/// false.
pub(crate) struct RetryBudget {
    limit: Duration,
    since: Option<Instant>,
    backoff: Backoff,
}

impl RetryBudget {
    pub(crate) fn from_now(limit: Duration) -> RetryBudget {
        RetryBudget { since: Some(Instant::now()), ..RetryBudget::from_first_failure(limit) }
    }

    /// A budget whose time starts at the first failure, for work such as an upload that can take long without failing.
    pub(crate) fn from_first_failure(limit: Duration) -> RetryBudget {
        RetryBudget { limit, since: None, backoff: Backoff::new(FIRST_PAUSE, LONGEST_PAUSE) }
    }

    /// Waits until the next try is due, or returns false if there is to be none.
    pub(crate) async fn pause(&mut self) -> bool {
        let left = self.limit.saturating_sub(self.since.get_or_insert_with(Instant::now).elapsed());
        let delay = self.backoff.next_delay().min(left);
        if !delay.is_zero() {
            sleep(delay).await;
        }
        !left.is_zero()
    }
}
