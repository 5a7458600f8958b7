//! Holds agents' streams, and carries control messages between them and the leader.

mod receipt;
mod sessions;
mod uplink;

use std::sync::Arc;
use std::time::Duration;

pub use receipt::{check_receipt, receipt};
pub use sessions::{Outbound, Sessions};
pub use uplink::{in_batches, stay_linked};

use crate::clock::{self, Watchdog};
use crate::node::Node;

/// After a pause this long, heartbeats may be lying unread in the sockets.
const STALL: Duration = Duration::from_millis(600);

/// Reports hosts whose leases have run out.
pub async fn watch_silence(node: Arc<Node>) -> anyhow::Result<()> {
    let mut watchdog = Watchdog::new(STALL);
    loop {
        let now = clock::steady();
        // A new deadline is at least a lease away, so none can fall within the nap.
        Watchdog::sleep_until(node.sessions.handle_timeout(now, watchdog.stalled(now))).await;
    }
}
