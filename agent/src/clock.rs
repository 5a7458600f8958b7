//! The one clock for leases and time-outs: CLOCK_BOOTTIME, which never steps and runs on during a suspend.

use std::time::Duration;

use leasehand_model::Moment;
use rustix::time::{ClockId, clock_gettime};

/// A moment that does not come.
pub const NEVER: Moment = Moment(u64::MAX);

/// The runtime's timers stop during a suspend, so a long sleep is late by at most this.
const MAX_SLEEP: Duration = Duration::from_secs(60);

pub fn now() -> Moment {
    Moment(micros() / 1000)
}

pub fn micros() -> u64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

pub async fn sleep_until(moment: Moment) {
    if moment == NEVER {
        return std::future::pending().await;
    }
    while now() < moment {
        tokio::time::sleep(moment.since(now()).min(MAX_SLEEP)).await;
    }
}
