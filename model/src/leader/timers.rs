//! The leader's deadlines, as data.

use std::collections::{BTreeMap, BTreeSet};

use crate::{AttemptId, ControllerId, HostName, JobKey, Moment, RunId};

/// What a deadline is for. Each has at most one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    /// A controller has not been heard for its TTL.
    Peer(ControllerId),
    /// A host's lease has certainly run out.
    Verdict(HostName),
    /// A second agent has stopped claiming a host's identity.
    Rival(HostName),
    Ephemeral(HostName),
    /// An attempt's `lost_after` has run out.
    Lose(AttemptId),
    /// A lost attempt is certainly dead, or is no longer expected back.
    Stray(AttemptId),
    /// A host has not come back from a reboot step in time.
    Reboot(AttemptId),
    Rule(String),
    Run(RunId),
    Job(RunId, JobKey),
    Schedule(String),
    Token(String),
    /// A user's TTL has run out, or it is time to forget them.
    User(String),
    Key(String),
    Requests(RunId),
}

#[derive(Default)]
pub(super) struct Timers {
    due: BTreeMap<Timer, Moment>,
    order: BTreeSet<(Moment, Timer)>,
}

impl Timers {
    pub fn set(&mut self, timer: Timer, due: impl Into<Option<Moment>>) {
        self.clear(timer.clone());
        if let Some(due) = due.into() {
            self.due.insert(timer.clone(), due);
            self.order.insert((due, timer));
        }
    }

    pub fn clear(&mut self, timer: Timer) {
        if let Some(due) = self.due.remove(&timer) {
            self.order.remove(&(due, timer));
        }
    }

    pub fn get(&self, timer: &Timer) -> Option<Moment> {
        self.due.get(timer).copied()
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }

    pub fn earliest(&self) -> Option<Moment> {
        self.order.first().map(|(due, _)| *due)
    }

    pub fn pop_due(&mut self, now: Moment) -> Option<Timer> {
        self.earliest().filter(|due| *due <= now)?;
        let (_, timer) = self.order.pop_first()?;
        self.due.remove(&timer);
        Some(timer)
    }
}
