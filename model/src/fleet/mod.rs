//! The enrolled hosts and the registered controllers: who they are, who is connected, and whose lease has run out.
//!
//! The fleet counts the attempts that take each host's slots, and knows nothing else of them. What a host's coming and
//! going means for its attempts is for the scheduler to decide, and `leader/hosts.rs` calls the two in the right order.

mod controllers;
mod host;
mod hosts;
mod leases;
mod select;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Bound;

pub use self::controllers::Member;
use self::controllers::Peer;
pub(crate) use self::host::{Connection, HostEntry};
pub(crate) use self::leases::Replacement;
use crate::interner::Interner;
use crate::rights::{Labels, Rights};
use crate::{ControllerId, HostName, Moment};

pub(crate) struct Fleet {
    hosts: BTreeMap<HostName, HostEntry>,
    labels: Interner<Labels>,
    features: Interner<Vec<String>>,
    controllers: BTreeMap<ControllerId, Peer>,
    /// The controllers whose hosts are being sent their orders again, each with the last host that has been.
    relinks: BTreeMap<ControllerId, Option<HostName>>,
    /// When this leader last took over or recovered from a stall. Hosts could not attach before then, so each gets a
    /// full lease from here before it is declared offline.
    available_since: Moment,
    /// What [`Fleet::next_changed`] has yet to return.
    changed: Vec<HostName>,
}

impl Fleet {
    pub fn new(available_since: Moment) -> Fleet {
        let (hosts, labels, features, controllers, relinks, changed) = Default::default();
        Fleet { hosts, labels, features, controllers, relinks, available_since, changed }
    }

    /// A host that has come, gone or been relabelled since it was last returned.
    pub fn next_changed(&mut self) -> Option<HostName> {
        self.changed.pop()
    }

    pub fn available_since(&self) -> Moment {
        self.available_since
    }

    /// Until `now`, this process or its store was not answering.
    pub fn note_stall(&mut self, now: Moment) {
        self.available_since = now;
    }

    pub fn get(&self, name: &HostName) -> Option<&HostEntry> {
        self.hosts.get(name)
    }

    /// The same for text that need not be a valid name.
    pub fn named(&self, name: &str) -> Option<&HostEntry> {
        self.hosts.get(name)
    }

    /// The hosts in the order of their names, from `first` on.
    pub fn starting_at(&self, first: Option<&HostName>) -> impl Iterator<Item = &HostEntry> {
        let from = first.map_or(Bound::Unbounded, Bound::Included);
        self.hosts.range::<HostName, _>((from, Bound::Unbounded)).map(|(_, host)| host)
    }

    pub fn names(&self) -> Vec<HostName> {
        self.hosts.keys().cloned().collect()
    }

    /// Whether a host is within a user's limits. None if there is no such host.
    pub fn is_within(&self, rights: &Rights, name: &HostName) -> Option<bool> {
        self.hosts.get(name).map(|host| rights.reaches(name, &host.record.labels))
    }
}
