//! Reads from the faults when a host may have been out of touch with the leader.

use std::time::Duration;

use leasehand_model::HostName;

use crate::history::{FaultKind, History, Time};

/// An unbroken time in which a host may have gone unacknowledged.
#[derive(Clone, Copy, Debug)]
pub struct Spell {
    pub from: Time,
    pub until: Time,
    /// Some of it was the host's doing, and not the control plane's.
    pub own: bool,
}

/// The host's spells of trouble in order, each with the time that it takes to reconnect.
pub fn spells(history: &History, host: &HostName) -> Vec<Spell> {
    let bounds = history.bounds;
    let mut spells = Vec::new();
    for (index, fault) in history.faults.iter().enumerate() {
        let (from, until) = (fault.from, fault.until + bounds.reconnect);
        match &fault.kind {
            FaultKind::Silent(name) | FaultKind::Impaired(name) if name == host => {
                spells.push(Spell { from, until, own: true });
            }
            FaultKind::Outage => spells.push(Spell { from, until, own: false }),
            FaultKind::Controller => {
                // One failed controller is left behind within a failover. Two may take all of an agent's tries.
                let failover = (bounds.ttl + Duration::from_secs(1)).max(bounds.lease * 2 / 5);
                spells.push(Spell { from, until: from + failover, own: false });
                let others = history.faults[..index].iter().filter(|other| other.kind == FaultKind::Controller);
                let both = others.map(|other| (from.max(other.from), until.min(other.until + bounds.reconnect)));
                spells.extend(both.filter(|(from, until)| from < until).map(|(from, until)| Spell {
                    from,
                    until,
                    own: false,
                }));
            }
            _ => {}
        }
    }
    spells.sort_by_key(|spell| spell.from);
    // A host that is back for less than a heartbeat may not have been acknowledged in between.
    spells.dedup_by(|next, spell| {
        let joined = next.from <= spell.until + bounds.lease / 5;
        if joined {
            (spell.until, spell.own) = (spell.until.max(next.until), spell.own || next.own);
        }
        joined
    });
    spells
}

/// Whether a fault of this kind was in force at any time from `from` to `until`.
pub fn struck(history: &History, kind: &FaultKind, from: Time, until: Time) -> bool {
    let slack = history.bounds.slack;
    let mut faults = history.faults.iter().filter(|fault| fault.kind == *kind);
    faults.any(|fault| fault.from <= until.saturating_add(slack) && from <= fault.until + slack)
}
