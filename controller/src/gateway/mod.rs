//! Holds agents' streams, and carries control messages between them and the leader.

mod receipt;
mod runtime;
mod sessions;
mod uplink;

use std::sync::Arc;
use std::time::Duration;

pub use receipt::{check_receipt, receipt};
pub use runtime::HostRuntime;
pub use sessions::{Outbound, Sessions};
pub use uplink::{in_batches, stay_linked};

use crate::clock::{self, Watchdog};
use crate::node::Node;

/// After a pause this long, heartbeats may be lying unread in the sockets.
const STALL: Duration = Duration::from_millis(600);

/// Reports hosts whose leases have run out. It must run on the [`HostRuntime`], because it takes its own lateness as the
/// sign that heartbeats may be unread.
pub async fn watch_silence(node: Arc<Node>) -> anyhow::Result<()> {
    let mut watchdog = Watchdog::new(STALL);
    loop {
        let now = clock::steady();
        // Nothing wakes this loop when a deadline is added. That is safe, because a new deadline is at least a lease
        // away, which is longer than the watchdog ever sleeps.
        Watchdog::sleep_until(node.sessions.handle_timeout(now, watchdog.stalled(now))).await;
    }
}
