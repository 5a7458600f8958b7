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

/// The controller's whole budget for buffered output. Each follower takes one [`Share`], and reserves from it before it
/// buffers a chunk.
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
    /// Waits until `bytes` fit both budgets. A wide run has thousands of readers, which could crowd other followers out
    /// of the queue for the total, so each waits for its follower's own budget first.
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

/// A chunk's length comes from its blob's name, which could be damaged. Waiting for more permits than exist would never
/// end, so the request is capped.
fn permits(bytes: u64) -> u32 {
    bytes.min(FOLLOWER_BYTES as u64) as u32
}
