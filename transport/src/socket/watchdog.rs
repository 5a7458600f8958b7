//! Tells a peer that has gone from a link that is only slow.
//!
//! HTTP/2 pings a silent peer, but a ping queues behind the data that is already on its way. On a slow link its answer is
//! then many seconds late, though all is well. So the ping has no deadline of its own. The connection is given up only when
//! nothing arrives, and nothing that is queued gets through either.

use std::io;
use std::os::fd::BorrowedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

use super::kernel;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
/// The kernel of a frozen peer still acknowledges pings and small requests, so only a larger backlog that moves counts.
const MIN_BACKLOG: u64 = 4 << 10;

/// When to ping, and when to give up. HTTP/2 must be set to ping at `interval`, also while no call is open.
#[derive(Clone, Copy, Debug)]
pub struct Keepalive {
    /// The silence after which the peer is pinged.
    pub interval: Duration,
    /// How long from then on the connection may show no sign of life.
    pub timeout: Duration,
}

impl Keepalive {
    /// The time-out to give HTTP/2 for its ping, which must never be the one that decides.
    pub const PING_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
}

pub(super) struct Watchdog {
    keepalive: Keepalive,
    heard_at: Instant,
    timer: Pin<Box<Sleep>>,
    overdue: Option<Overdue>,
}

/// The peer has been silent for longer than the interval.
struct Overdue {
    /// When that was noticed, or data last got through. If this process was itself suspended, it has only now sent its
    /// ping, so the time before does not count.
    since: Instant,
    acknowledged: u64,
    backlog: u64,
}

impl Watchdog {
    pub fn new(keepalive: Keepalive) -> Watchdog {
        Watchdog { keepalive, heard_at: Instant::now(), timer: Box::pin(sleep(keepalive.interval)), overdue: None }
    }

    pub fn heard(&mut self) {
        self.heard_at = Instant::now();
        self.overdue = None;
    }

    /// Call it whenever a read or write must wait. `written` counts all that the kernel has taken.
    pub fn poll_expired(&mut self, cx: &mut Context<'_>, tcp: BorrowedFd<'_>, written: u64) -> Poll<io::Error> {
        loop {
            ready!(self.timer.as_mut().poll(cx));
            let (now, due) = (Instant::now(), self.heard_at + self.keepalive.interval);
            if now < due {
                self.timer.as_mut().reset(due);
                continue;
            }
            let backlog = kernel::backlog(tcp);
            let acknowledged = written.saturating_sub(backlog);
            let since = match &self.overdue {
                Some(last) if last.backlog < MIN_BACKLOG || acknowledged <= last.acknowledged => last.since,
                Some(_) | None => now,
            };
            if now - since >= self.keepalive.timeout {
                let silence = (now - self.heard_at).as_secs();
                return Poll::Ready(io::Error::new(io::ErrorKind::TimedOut, format!("it was silent for {silence}s")));
            }
            self.overdue = Some(Overdue { since, acknowledged, backlog });
            self.timer.as_mut().reset((now + SAMPLE_INTERVAL).min(since + self.keepalive.timeout));
        }
    }
}
