//! Reads from the faults when a host may have been out of touch with the leader.

use std::time::Duration;

use leasehand_model::HostName;

use crate::history::{FaultKind, History, Time};

/// An unbroken time in which a host may have gone unacknowledged.
#[derive(Clone, Copy, Debug)]
pub struct Disruption {
    pub from: Time,
    pub until: Time,
    /// Some of it was the host's doing, and not the control plane's.
    pub own: bool,
}

/// The host's disruptions in order, each with the time that it takes to reconnect.
pub fn disruptions(history: &History, host: &HostName) -> Vec<Disruption> {
    let bounds = history.bounds;
    let mut disruptions = Vec::new();
    for (index, fault) in history.faults.iter().enumerate() {
        let (from, until) = (fault.from, fault.until + bounds.reconnect);
        match &fault.kind {
            FaultKind::Silent(name) | FaultKind::Impaired(name) if name == host => {
                disruptions.push(Disruption { from, until, own: true });
            }
            FaultKind::Outage => disruptions.push(Disruption { from, until, own: false }),
            FaultKind::Controller => {
                // An agent gets away from one failed controller within a failover. If two are down at once it may try
                // only those, so their whole overlap counts as well.
                let failover = (bounds.ttl + Duration::from_secs(1)).max(bounds.lease * 2 / 5);
                disruptions.push(Disruption { from, until: from + failover, own: false });
                let others = history.faults[..index].iter().filter(|other| other.kind == FaultKind::Controller);
                let both = others.map(|other| (from.max(other.from), until.min(other.until + bounds.reconnect)));
                disruptions.extend(both.filter(|(from, until)| from < until).map(|(from, until)| Disruption {
                    from,
                    until,
                    own: false,
                }));
            }
            _ => {}
        }
    }
    disruptions.sort_by_key(|disruption| disruption.from);
    // A host that is back for less than a heartbeat may not have been acknowledged in between.
    disruptions.dedup_by(|next, disruption| {
        let joined = next.from <= disruption.until + bounds.lease / 5;
        if joined {
            disruption.until = disruption.until.max(next.until);
            disruption.own |= next.own;
        }
        joined
    });
    disruptions
}

/// Whether a fault of this kind was in force at any time from `from` to `until`.
pub fn fault_overlaps(history: &History, kind: &FaultKind, from: Time, until: Time) -> bool {
    let slack = history.bounds.slack;
    let mut faults = history.faults.iter().filter(|fault| fault.kind == *kind);
    faults.any(|fault| fault.from <= until.saturating_add(slack) && from <= fault.until + slack)
}
