//! Reads the log for the rules that want more of it. It sleeps unless the driver says that one does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use leasehand_model::request::DeliverEvents;
use tokio::sync::watch;

use super::LeaderHandle;
use crate::node::Node;

/// Positions in the log that are read at once, so that a rule whose backlog is in a slow blob store delays no other.
const MAX_READS: usize = 8;
/// Events in one call on the leader, which matches each against every rule that waits there.
const BATCH_EVENTS: usize = 1_024;
/// The pause after a read that failed.
const RETRY: Duration = Duration::from_secs(1);

pub async fn run(node: Arc<Node>, leader: LeaderHandle, mut demand: watch::Receiver<BTreeSet<u64>>) {
    let (mut positions, mut reads) = (BTreeSet::new(), FuturesUnordered::new());
    loop {
        // The newest come first, because they are in memory and soon done. The oldest has a read too, or it could starve.
        let wanted = demand.borrow_and_update().clone();
        for &after in wanted.first().into_iter().chain(wanted.iter().rev()) {
            if positions.len() < MAX_READS && positions.insert(after) {
                reads.push(deliver_batch(&node, &leader, after));
            }
        }
        tokio::select! {
            Some(after) = reads.next() => {
                positions.remove(&after);
            }
            changed = demand.changed() => if changed.is_err() { return },
        }
    }
}

async fn deliver_batch(node: &Node, leader: &LeaderHandle, after: u64) -> u64 {
    // The event is committed, and waiting for the watch to bring it saves a read of the store.
    node.log.wait_past(after).await;
    let problem = match node.events_after(after).await {
        Ok(events) if events.is_empty() => "they are in neither the store nor the archive".to_owned(),
        Ok(mut events) => {
            events.truncate(BATCH_EVENTS);
            _ = leader.serve(DeliverEvents { after, events }).await;
            return after;
        }
        Err(status) => status.message().to_owned(),
    };
    tracing::warn!("rules wait for the events after {after}: {problem}");
    tokio::time::sleep(RETRY).await;
    after
}
