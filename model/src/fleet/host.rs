//! What the leader knows of one host.

use std::collections::BTreeSet;

use crate::limits::SPARE_SSH_SLOTS;
use crate::link::Instance;
use crate::records::HostRecord;
use crate::syntax::Candidate;
use crate::{AttemptId, Host, HostState, Moment};

pub(crate) struct HostEntry {
    pub(super) record: HostRecord,
    pub(super) connection: Connection,
    /// When its epoch was granted; zero if an earlier leader granted it.
    pub(super) granted: Moment,
    /// The instance that the current one replaced.
    pub(super) former: Option<Instance>,
    pub(super) running: BTreeSet<AttemptId>,
    pub(super) last_fence: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Connection {
    Attached,
    /// Its epoch is alive, but its stream has closed.
    Detached,
    /// Its epoch has ended, and its lease may not have.
    Ending,
    Offline,
}

impl HostEntry {
    pub(super) fn new(record: HostRecord) -> HostEntry {
        HostEntry {
            record,
            connection: Connection::Offline,
            granted: Moment(0),
            former: None,
            running: BTreeSet::new(),
            last_fence: 0,
        }
    }

    pub fn record(&self) -> &HostRecord {
        &self.record
    }

    pub fn connection(&self) -> Connection {
        self.connection
    }

    /// The attempts that it has been given, and that have neither ended nor been lost.
    pub fn running(&self) -> &BTreeSet<AttemptId> {
        &self.running
    }

    /// The fencing token of its latest attempt. Among equally loaded hosts the lowest goes first, so they take turns.
    pub fn last_fence(&self) -> u64 {
        self.last_fence
    }

    /// Its taken slots. A lost attempt that still runs takes one too.
    pub fn load(&self) -> usize {
        self.running.len() + self.record.lingering.len()
    }

    pub fn is_free(&self) -> bool {
        self.connection == Connection::Attached && !self.record.draining && self.load() < self.record.slots as usize
    }

    /// Somebody who drains a host is about to work on it, so it takes ssh sessions even then.
    pub fn takes_session(&self) -> bool {
        self.connection == Connection::Attached && self.load() < self.record.slots as usize + SPARE_SSH_SLOTS
    }

    pub fn candidate(&self) -> Candidate<'_> {
        Candidate { name: &self.record.name, labels: &self.record.labels, facts: &self.record.facts }
    }

    pub fn state(&self) -> HostState {
        match self.connection {
            _ if self.record.revoked => HostState::Revoked,
            Connection::Offline => HostState::Offline,
            _ if self.record.draining => HostState::Draining,
            _ => HostState::Online,
        }
    }

    /// The host as users see it.
    pub fn summary(&self) -> Host {
        let record = &self.record;
        let conflict = |other: &Instance| format!("a second agent (boot id {}) claims this identity", other.boot);
        Host {
            name: record.name.clone(),
            state: self.state(),
            labels: (*record.labels).clone(),
            facts: record.facts.clone(),
            controller: if self.has_epoch() { record.grant.controller.to_string() } else { String::new() },
            slots: record.slots,
            running: self.load() as u32,
            since: record.since,
            via: record.via.clone(),
            behind: record.facts.get(crate::link::VERSION_FACT).is_some_and(|agent| is_older(agent, RELEASE)),
            conflict: record.rival.as_ref().map(conflict).unwrap_or_default(),
        }
    }

    pub(super) fn has_epoch(&self) -> bool {
        matches!(self.connection, Connection::Attached | Connection::Detached)
    }
}

const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// A host may report any text. What is no version is not called older.
fn is_older(release: &str, than: &str) -> bool {
    let [release, than] = [release, than].map(semver::Version::parse);
    release.is_ok_and(|release| than.is_ok_and(|than| release.cmp_precedence(&than).is_lt()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn releases_are_compared_as_numbers() {
        let older = ["0.9.0", "0.10.0-rc.1", "0.10.0", "0.10.0+a", "0.11.0", "", "new"]
            .map(|it| super::is_older(it, "0.10.0+b"));
        assert_eq!(older, [true, true, false, false, false, false, false]);
    }
}
