//! Keeps one connection from filling the queue of a slow link.
//!
//! TCP sends until a packet is lost, so a modem with seconds of buffer ends up holding seconds of data ("bufferbloat").
//! Heartbeats cross the same modem on another connection, arrive that much later, and can cost a healthy host its lease.
//! So a sender keeps only as much unacknowledged as the link delivers in about a quarter of a second. On a fast link that is
//! more than the kernel would take anyway.

use std::os::fd::BorrowedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

use super::kernel;

/// The queueing delay to stay under. Two round trips are added, so that a long fast link is still kept full.
const TARGET_DELAY: Duration = Duration::from_millis(250);
const FIRST_WINDOW: u64 = 32 << 10;
const MIN_WINDOW: u64 = 8 << 10;
const MAX_WINDOW: u64 = 1 << 30;
/// A link can let a first burst through at far above its rate, so one measurement raises the window to no more than
/// this many times what it saw delivered.
const MAX_GROWTH: u64 = 4;
/// Nothing wakes a task when an acknowledgement arrives, so a writer that waits looks again after this long.
const POLL_INTERVAL: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(50));

/// The send window of one TCP connection. Ask [`poll_room`](Self::poll_room) before each write, and tell
/// [`wrote`](Self::wrote) after it. Small messages rarely cost it a system call, and never a timer.
#[derive(Default)]
pub struct Pacer {
    window: Window,
    pause: Option<Pin<Box<Sleep>>>,
}

/// The arithmetic, with no socket and no clock.
struct Window {
    size: u64,
    written: u64,
    /// As of the last look, so it may be too low.
    acknowledged: u64,
    /// The shortest round trip seen, which is the path's own delay.
    base_delay: Option<Duration>,
    trial: Option<Trial>,
}

/// A measurement of how long the link takes to deliver what was outstanding at one moment.
struct Trial {
    began: Instant,
    acknowledged: u64,
    written: u64,
}

/// One look at the kernel.
struct Reading {
    at: Instant,
    backlog: u64,
    round_trip: Duration,
    segment: u64,
}

impl Pacer {
    /// How many of `wanted` bytes may be written now. It is at least one.
    pub fn poll_room(&mut self, cx: &mut Context<'_>, tcp: BorrowedFd<'_>, wanted: usize) -> Poll<usize> {
        loop {
            if self.window.needs_reading(wanted as u64, Instant::now) {
                // The write is let through to report the error.
                let Some((round_trip, segment)) = kernel::path(tcp) else { return Poll::Ready(wanted) };
                self.window.update(Reading { at: Instant::now(), backlog: kernel::backlog(tcp), round_trip, segment });
            }
            if self.window.room() > 0 {
                self.pause = None;
                return Poll::Ready(wanted.min(self.window.room() as usize));
            }
            let waited = self.window.trial.as_ref().map_or(Duration::ZERO, |trial| trial.began.elapsed());
            let interval = (waited / 4).clamp(POLL_INTERVAL.0, POLL_INTERVAL.1);
            ready!(self.pause.get_or_insert_with(|| Box::pin(sleep(interval))).as_mut().poll(cx));
            self.pause = None;
        }
    }

    /// Counts bytes that the kernel has taken.
    pub fn wrote(&mut self, bytes: usize) {
        self.window.written += bytes as u64;
    }

    pub(super) fn written(&self) -> u64 {
        self.window.written
    }
}

impl Default for Window {
    fn default() -> Window {
        Window { size: FIRST_WINDOW, written: 0, acknowledged: 0, base_delay: None, trial: None }
    }
}

impl Window {
    fn room(&self) -> u64 {
        self.size.saturating_sub(self.written - self.acknowledged)
    }

    /// A window that has grown large is rarely full. It is checked by the clock too, because the link may have slowed.
    fn needs_reading(&self, wanted: u64, now: impl FnOnce() -> Instant) -> bool {
        let is_bulk = self.written - self.acknowledged + wanted > MIN_WINDOW;
        wanted > self.room() || (is_bulk && self.trial.as_ref().is_none_or(|trial| now() - trial.began >= TARGET_DELAY))
    }

    fn update(&mut self, Reading { at, backlog, round_trip, segment }: Reading) {
        self.acknowledged = self.written.saturating_sub(backlog);
        if self.base_delay.is_none() {
            // This is TCP's own first window, which is far larger than ours on loopback.
            self.size = self.size.max(10 * segment);
        }
        let base_delay = round_trip.min(self.base_delay.unwrap_or(Duration::MAX));
        self.base_delay = Some(base_delay);
        let target = TARGET_DELAY + 2 * base_delay;
        if let Some(trial) = &self.trial {
            let (elapsed, is_drained) = (at - trial.began, self.acknowledged >= trial.written);
            if !is_drained && elapsed < target {
                return;
            }
            let delivered = self.acknowledged.saturating_sub(trial.acknowledged);
            let fitting = (delivered as f64 * target.div_duration_f64(elapsed.max(Duration::from_micros(1)))) as u64;
            // A link that drained may have stood idle since, so that says only that it is at least this fast.
            let size = if is_drained { fitting.max(self.size) } else { fitting };
            // A receiver acknowledges every second segment at once, and a single one only after a delay.
            let floor = MIN_WINDOW.max(3 * segment);
            let proven = self.size.max(delivered.min(self.size) * MAX_GROWTH);
            self.size = size.min(proven).min(MAX_WINDOW).max(floor);
        }
        // What is about to be written counts too. Otherwise a trial that began with nothing outstanding would end at once.
        let written = self.written.max(self.acknowledged + 1);
        self.trial = Some(Trial { began: at, acknowledged: self.acknowledged, written });
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Sends as fast as the window allows over a link with an endless buffer, whose rate in bytes a second is given for each
    /// ten seconds. Returns for each of those the share of the rate that was used, and the longest queue in its last half.
    fn simulate(rates: &[u64], round_trip_ms: usize) -> Vec<(f64, Duration)> {
        let (mut window, start) = (Window::default(), Instant::now());
        let (mut delivered, mut acknowledgements) = (0, VecDeque::from(vec![0; round_trip_ms]));
        let mut results = Vec::new();
        for (period, rate) in (0..).zip(rates) {
            let (before, mut longest) = (delivered, Duration::ZERO);
            for ms in 0..10_000 {
                let at = start + Duration::from_millis(period * 10_000 + ms);
                delivered = window.written.min(delivered + rate / 1000);
                acknowledgements.push_back(delivered);
                let backlog = window.written - acknowledgements.pop_front().unwrap();
                let queue = Duration::from_secs_f64((window.written - delivered) as f64 / *rate as f64);
                if window.needs_reading(256 << 10, || at) {
                    let round_trip = Duration::from_millis(round_trip_ms as u64) + queue;
                    window.update(Reading { at, backlog, round_trip, segment: 1448 });
                }
                // The kernel's own buffer holds 4 MiB at most.
                window.written += window.room().min(256 << 10).min((4 << 20) - backlog);
                if ms >= 5_000 {
                    longest = longest.max(queue);
                }
            }
            results.push(((delivered - before) as f64 / (rate * 10) as f64, longest));
        }
        results
    }

    #[test]
    fn any_link_is_kept_full_with_a_short_queue() {
        for rate in [32_000, 64_000, 1_000_000, 12_000_000] {
            for round_trip_ms in [0, 30, 200] {
                let (used, queue) = simulate(&[rate, rate], round_trip_ms)[1];
                let bound = Duration::from_millis(300 + 2 * round_trip_ms as u64);
                assert!(used > 0.95 && queue < bound, "{rate} B/s, {round_trip_ms} ms: {used}, {queue:?}");
            }
        }
    }

    #[test]
    fn the_window_follows_a_link_that_slows_and_recovers() {
        let results = simulate(&[1_000_000, 64_000, 1_000_000], 20);
        assert!(results[1].1 < Duration::from_millis(400), "{results:?}");
        assert!(results[2].0 > 0.9, "{results:?}");
    }

    #[test]
    fn a_small_burst_that_passes_at_once_does_not_widen_the_window() {
        let (mut window, at, round_trip) = (Window::default(), Instant::now(), Duration::from_micros(100));
        window.update(Reading { at, backlog: 0, round_trip, segment: 1448 });
        window.written = FIRST_WINDOW;
        window.update(Reading { at: at + round_trip, backlog: FIRST_WINDOW - 3_000, round_trip, segment: 1448 });
        assert_eq!(window.size, FIRST_WINDOW);
    }

    #[tokio::test]
    async fn a_writer_that_waits_for_room_learns_of_a_reset() {
        use tokio::io::AsyncWriteExt;
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut socket =
            crate::Socket::from(tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap());
        let (unread, piece) = (listener.accept().await.unwrap(), vec![0; 1 << 20]);
        while tokio::time::timeout(2 * TARGET_DELAY, socket.write_all(&piece)).await.is_ok() {}
        drop(unread);
        assert!(tokio::time::timeout(Duration::from_secs(60), socket.write_all(&piece)).await.unwrap().is_err());
    }

    #[test]
    fn small_messages_ask_the_kernel_nothing() {
        assert!(!Window::default().needs_reading(4 << 10, || unreachable!()));
    }
}
