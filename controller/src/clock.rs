//! Reads the clocks for the state machines, and notices when this process has not been running.

use std::time::{Duration, SystemTime};

use leasehand_model::{Moment, Now, Timestamp};
use rustix::time::{ClockId, clock_gettime};

/// A loop that looks out for stalls wakes at least this often.
const WATCH_EVERY: Duration = Duration::from_millis(200);

pub fn now() -> Now {
    Now { steady: steady(), wall: timestamp(SystemTime::now()) }
}

/// CLOCK_BOOTTIME, which goes on through a suspend as the hosts' leases do.
pub fn steady() -> Moment {
    read(ClockId::Boottime)
}

/// How long the calling thread has computed.
pub fn thread_cpu() -> Moment {
    read(ClockId::ThreadCPUTime)
}

fn read(clock: ClockId) -> Moment {
    let time = clock_gettime(clock);
    Moment(time.tv_sec as u64 * 1_000 + time.tv_nsec as u64 / 1_000_000)
}

pub fn timestamp(time: SystemTime) -> Timestamp {
    Timestamp(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as i64)
}

/// Tells a loop that it was frozen or held up, so that it does not take its own deafness for others' silence.
pub struct Watchdog {
    threshold: Duration,
    last: Moment,
}

impl Watchdog {
    pub fn new(threshold: Duration) -> Watchdog {
        Watchdog { threshold, last: steady() }
    }

    /// Whether too long has passed since the last call.
    pub fn stalled(&mut self, now: Moment) -> bool {
        now.since(std::mem::replace(&mut self.last, now)) > self.threshold
    }

    /// Leaves this much of the time since the last call out of account.
    pub fn discount(&mut self, time: Duration) {
        self.last = self.last + time;
    }

    /// Sleeps until `deadline`, but never for so long that it could be taken for a stall.
    pub async fn sleep_until(deadline: Option<Moment>) {
        tokio::time::sleep(deadline.map_or(WATCH_EVERY, |deadline| deadline.since(steady()).min(WATCH_EVERY))).await;
    }
}
