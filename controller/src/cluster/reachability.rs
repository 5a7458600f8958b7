//! Decides when a leader should make way because the other controllers cannot reach it.
//!
//! Such a leader still reaches the store, so nothing else would ever end its term, while it evicts every follower in turn.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use leasehand_model::Moment;
use tokio::sync::watch;
use tracing::warn;

use super::LogThrottle;
use crate::clock;
use crate::node::Node;

/// How many evictions of one peer suggest that it cannot reach this leader. A dead controller is evicted once at most,
/// so one that is evicted again is alive and has registered again.
const EVICTIONS: u32 = 2;
/// A controller that has not been evicted for this many TTLs has gone.
const MEMORY_TTLS: u32 = 10;

/// Tracks whether the other controllers can reach this one while it leads.
///
/// The leader's driver reports each peer that it hears or evicts. The election runs [`lost`](Self::lost) for the length
/// of each term, and steps down if it returns.
#[derive(Default)]
pub struct Reachability {
    evicted: watch::Sender<Evicted>,
    /// The times that it has made way since it last heard a peer.
    step_downs: AtomicU32,
    log_throttle: LogThrottle,
}

/// By address: the evictions in this term since any peer was heard, and when they are to be forgotten.
#[derive(Default)]
struct Evicted(BTreeMap<String, (u32, Moment)>);

impl Reachability {
    pub fn handle_heard(&self) {
        self.step_downs.store(0, Relaxed);
        self.forget();
    }

    pub fn handle_evicted(&self, address: &str, ttl: Duration) {
        let now = clock::steady();
        if self.log_throttle.allows(address, now) {
            warn!(
                "evicting the controller at {address}, which has not been heard for a TTL; if it is running, check \
                 that it can reach this controller's --advertise address"
            );
        }
        self.evicted.send_modify(|evicted| evicted.add(address, now, ttl));
    }

    /// Whether the others should have the first try at the leader key.
    pub fn is_doubtful(&self) -> bool {
        self.step_downs.load(Relaxed) > 0
    }

    /// Watches over one term. Returns, with the reason, when this controller should step down.
    pub async fn lost(&self, node: &Node) -> String {
        self.forget();
        let mut evicted = self.evicted.subscribe();
        loop {
            _ = evicted.changed().await;
            let unheard = evicted.borrow_and_update().persistent(self.step_downs.load(Relaxed));
            let our_fault = match unheard.as_slice() {
                [] => false,
                // With only one peer unheard, either end could be at fault. Step down only if our own address cannot be
                // dialled and the peer's can.
                [peer] => {
                    let (ours, theirs) = tokio::join!(node.peers.dial(&node.address), node.peers.dial(peer));
                    ours.is_err() && theirs.is_ok()
                }
                _ => true,
            };
            if our_fault && !evicted.borrow().0.is_empty() {
                self.step_downs.fetch_add(1, Relaxed);
                return format!(
                    "no other controller ({}) reaches this one at {}; check --advertise and the firewall",
                    unheard.join(", "),
                    node.address
                );
            }
        }
    }

    fn forget(&self) {
        self.evicted.send_if_modified(|evicted| !std::mem::take(&mut evicted.0).is_empty());
    }
}

impl Evicted {
    fn add(&mut self, address: &str, now: Moment, ttl: Duration) {
        self.0.retain(|_, (_, until)| now < *until);
        let (count, until) = self.0.entry(address.to_owned()).or_default();
        *count = count.saturating_add(1);
        *until = now + ttl * MEMORY_TTLS;
    }

    /// The peers that keep registering and being evicted. Where no controller reaches any other, the lead would circle
    /// for ever, so each step-down doubles the evictions needed for the next.
    fn persistent(&self, step_downs: u32) -> Vec<String> {
        let needed = EVICTIONS << step_downs.min(16);
        self.0.iter().filter(|(_, (count, _))| *count >= needed).map(|(address, _)| address.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TTL: Duration = Duration::from_secs(3);

    #[test]
    fn only_controllers_that_keep_coming_back_count() {
        let mut evicted = Evicted::default();
        for address in ["dead", "cut", "cut"] {
            evicted.add(address, Moment(0), TTL);
        }
        assert_eq!(evicted.persistent(0), ["cut"]);
        assert!(evicted.persistent(1).is_empty());
        evicted.add("dead", Moment(0) + TTL * MEMORY_TTLS, TTL);
        assert!(evicted.persistent(0).is_empty());
    }

    #[test]
    fn hearing_any_peer_clears_the_doubt() {
        let reachability = Reachability { step_downs: 1.into(), ..Default::default() };
        (0..4).for_each(|_| reachability.handle_evicted("cut", TTL));
        reachability.handle_heard();
        assert!(!reachability.is_doubtful() && reachability.evicted.borrow().persistent(0).is_empty());
    }
}
