//! Bounds the output that a controller holds in memory for its followers.
//!
//! A reader reserves room before it takes a chunk in, and the room is given back when the last of those bytes has been
//! handed to the connection. Followers that stop reading cannot keep the room from the others, because only a few of
//! them are left open; see [`StallLimits`](crate::api::StallLimits).

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// For all followers together.
pub const TOTAL_BYTES: usize = 128 << 20;
/// For one follower, however many streams its run has.
pub const FOLLOWER_BYTES: usize = 8 << 20;

/// The controller's whole budget.
pub struct OutputMemory(Arc<Semaphore>);

/// One follower's part of it. Clones share that.
#[derive(Clone)]
pub struct Share {
    own: Arc<Semaphore>,
    total: Arc<Semaphore>,
}

/// Reserved room, until this is dropped.
pub struct Reservation {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

struct Held {
    data: Bytes,
    _reservation: Reservation,
}

impl Default for OutputMemory {
    fn default() -> OutputMemory {
        OutputMemory(Arc::new(Semaphore::new(TOTAL_BYTES)))
    }
}

impl OutputMemory {
    pub fn share(&self) -> Share {
        Share { own: Arc::new(Semaphore::new(FOLLOWER_BYTES)), total: self.0.clone() }
    }
}

impl Share {
    /// The follower's own limit comes first, so that a wide run cannot crowd the queue for the total.
    pub async fn reserve(&self, bytes: u64) -> Reservation {
        let own = self.own.clone().acquire_many_owned(permits(bytes)).await.ok();
        Reservation { _permits: [own, self.total.clone().acquire_many_owned(permits(bytes)).await.ok()] }
    }

    pub fn try_reserve(&self, bytes: u64) -> Option<Reservation> {
        let take = |from: &Arc<Semaphore>| from.clone().try_acquire_many_owned(permits(bytes)).ok();
        Some(Reservation { _permits: [Some(take(&self.own)?), Some(take(&self.total)?)] })
    }
}

impl Reservation {
    /// The same bytes, which keep this room for as long as any slice of them exists.
    pub fn hold(self, data: Bytes) -> Bytes {
        Bytes::from_owner(Held { data, _reservation: self })
    }
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

/// A damaged name can claim any length, and a wait for more than there is would never end.
fn permits(bytes: u64) -> u32 {
    bytes.min(FOLLOWER_BYTES as u64) as u32
}
