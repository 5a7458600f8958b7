//! Bounds what callers without a certificate can hold. All that they may do is a short call, to enrol, renew or log in.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Context;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::CancellationToken;

use super::Conn;

/// Longer than an agent waits for its answer.
const LIFETIME: Duration = Duration::from_secs(15);
/// Room for 10,000 hosts that enrol at once.
const MAX_CONNECTIONS: u64 = 10_240;
/// All that one connection may ever send, and so a bound on what is buffered for it.
const MAX_BYTES: usize = 32 << 10;

/// The open connections, oldest first: when each may be displaced, and its closer.
type Open = Arc<Mutex<BTreeMap<u64, (Instant, CancellationToken)>>>;

/// Limits the number, lifetime and bytes of the connections that showed no certificate. Pass each through
/// [`admit`](Self::admit) before serving it.
pub struct Anonymous {
    open: Open,
    admitted: u64,
    capacity: usize,
    lifetime: Duration,
}

/// The time and bytes that one anonymous connection has left. Dropping it frees the connection's slot.
pub(super) struct ConnectionQuota {
    open: Open,
    number: u64,
    bytes: usize,
    end: Pin<Box<Sleep>>,
}

impl Default for Anonymous {
    /// Leaves half of the descriptors to callers with a certificate.
    fn default() -> Self {
        let capacity = (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 2).min(MAX_CONNECTIONS);
        Self::new(capacity as usize, LIFETIME)
    }
}

impl Anonymous {
    pub(super) fn new(capacity: usize, lifetime: Duration) -> Self {
        Self { open: Open::default(), admitted: 0, capacity, lifetime }
    }

    /// Puts a connection under the limits.
    ///
    /// When there are too many, the oldest goes if it has had a third of its life, and otherwise the newest. Always
    /// closing the newest would let idle callers keep every host out. Always closing the oldest would, in a rush, cut
    /// off just those that are next to be answered. A host that is cut off asks again, and uses its token only once.
    pub fn admit(&mut self, mut connection: Conn) -> Conn {
        self.admitted += 1;
        let (mut open, now) = (self.open.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        open.insert(self.admitted, (now + self.lifetime / 3, connection.peer().closer.clone()));
        if open.len() > self.capacity {
            let has_had_its_turn = open.values().next().is_some_and(|(safe_until, _)| *safe_until <= now);
            let displaced = if has_had_its_turn { open.pop_first() } else { open.pop_last() };
            if let Some((_, (_, closer))) = displaced {
                closer.cancel();
            }
        }
        let end = Box::pin(sleep(self.lifetime));
        connection.quota =
            Some(ConnectionQuota { open: self.open.clone(), number: self.admitted, bytes: MAX_BYTES, end });
        connection
    }
}

impl ConnectionQuota {
    /// Fails once the time is up, and wakes the task then.
    pub fn check(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        if self.end.as_mut().poll(cx).is_ready() { Err(used_up()) } else { Ok(()) }
    }

    pub fn spend(&mut self, bytes: usize) -> io::Result<()> {
        self.bytes = self.bytes.checked_sub(bytes).ok_or_else(used_up)?;
        Ok(())
    }
}

impl Drop for ConnectionQuota {
    fn drop(&mut self) {
        self.open.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.number);
    }
}

fn used_up() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "a connection without a certificate has used its allowance")
}
