//! The leader's deadlines, as data.

use std::collections::{BTreeMap, BTreeSet};

use crate::{AttemptId, ControllerId, HostName, JobKey, Moment, RunId};

/// What a deadline is for. Each has at most one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// A controller has not been heard for its TTL.
    SilentController(ControllerId),
    /// A host's lease has certainly run out.
    HostOffline(HostName),
    /// A second agent has stopped claiming a host's identity.
    DuplicateAgent(HostName),
    /// An ephemeral host has been offline long enough to be removed.
    EphemeralHost(HostName),
    /// An attempt's `lost_after` has run out.
    LoseAttempt(AttemptId),
    /// A lost attempt is certainly dead, or is no longer expected back.
    LostAttempt(AttemptId),
    /// A host has not come back from a reboot step in time.
    Reboot(AttemptId),
    /// A rule may start a run again.
    Rule(String),
    /// A run's gate opens, or its time is up.
    Run(RunId),
    /// A waiting job's pause is over, or it has waited too long.
    Job(RunId, JobKey),
    /// A schedule's next tick is due.
    Schedule(String),
    /// An expired join token can be forgotten.
    Token(String),
    /// A user's TTL has run out, or it is time to forget them.
    User(String),
    /// The login with this key has expired, or its token has.
    Login(String),
    /// An idempotency key can be forgotten.
    IdempotencyKey(String),
    /// The request ids of the archived batch that begins with this run can be forgotten.
    Requests(RunId),
}

#[derive(Default)]
pub(crate) struct Timers {
    due: BTreeMap<Timer, Moment>,
    /// Apart from the others, so that however many of those are due, none can delay the end of a lease.
    leases: BTreeSet<(Moment, Timer)>,
    others: BTreeSet<(Moment, Timer)>,
}

impl Timer {
    /// Whether a guarantee states a deadline that rests on it.
    fn is_lease(&self) -> bool {
        matches!(
            self,
            Timer::SilentController(_) | Timer::HostOffline(_) | Timer::LoseAttempt(_) | Timer::LostAttempt(_)
        )
    }
}

impl Timers {
    pub fn set(&mut self, timer: Timer, due: impl Into<Option<Moment>>) {
        self.clear(timer.clone());
        if let Some(due) = due.into() {
            self.due.insert(timer.clone(), due);
            self.order_of(&timer).insert((due, timer));
        }
    }

    pub fn clear(&mut self, timer: Timer) {
        if let Some(due) = self.due.remove(&timer) {
            self.order_of(&timer).remove(&(due, timer));
        }
    }

    pub fn get(&self, timer: &Timer) -> Option<Moment> {
        self.due.get(timer).copied()
    }

    pub fn len(&self) -> usize {
        self.leases.len() + self.others.len()
    }

    pub fn earliest(&self) -> Option<Moment> {
        self.leases.first().into_iter().chain(self.others.first()).map(|(due, _)| *due).min()
    }

    pub fn pop_due(&mut self, now: Moment) -> Option<Timer> {
        let has_due = |order: &&mut BTreeSet<(Moment, Timer)>| order.first().is_some_and(|(due, _)| *due <= now);
        let (_, timer) = [&mut self.leases, &mut self.others].into_iter().find(has_due)?.pop_first()?;
        self.due.remove(&timer);
        Some(timer)
    }

    /// Brings each lease's deadline forward to what it is in `earlier`, which is of the same term and clock.
    pub fn keep_earlier_leases(&mut self, earlier: &Timers) {
        for (due, timer) in &earlier.leases {
            if self.get(timer).is_some_and(|later| *due < later) {
                self.set(timer.clone(), *due);
            }
        }
    }

    fn order_of(&mut self, timer: &Timer) -> &mut BTreeSet<(Moment, Timer)> {
        if timer.is_lease() { &mut self.leases } else { &mut self.others }
    }
}
