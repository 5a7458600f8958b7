//! The agent's side of the lease, and which orders it obeys.
//!
//! The caller owns the stream, the journal and the processes. It feeds in what happens, on
//! CLOCK_BOOTTIME, and carries out [`AgentState::take_actions`] in order.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::link::{Command, FromAgent, Hello, Instance, Known, Order, Report, Start, ToAgent, Welcome};
use crate::{AttemptId, Ending, Moment, Outcome, features};

/// How long an attach may take before any lease is known, and the least that it is given.
const MIN_ATTACH_WAIT: Duration = Duration::from_secs(4);

/// What the agent must do.
#[derive(Clone, Debug, PartialEq)]
pub enum AgentAction {
    Send(FromAgent),
    /// Drop the stream, and attach again, at another controller if there is one.
    Abandon(&'static str),
    /// Tell the supervisors of guarded attempts that the lease now stands so.
    Extend(Lease),
    /// Journal the attempt, then start it.
    Spawn(Box<Start>),
    /// End the attempt's process tree, and report this ending.
    Kill(AttemptId, Ending),
    /// The result is committed. The journal entry may go once the output is stored.
    Forget(AttemptId),
}

/// A lease, counted from when the last acknowledged message was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Lease {
    pub from: Moment,
    pub length: Duration,
}

/// One agent process's view of its lease and attempts. It does no I/O and reads no clock.
///
/// Its methods are of three kinds:
///
/// - Inputs: [`attach`](Self::attach), [`adopt`](Self::adopt) and the `handle_` methods. Adopt the journal's attempts
///   before the first attach, which lists them to the leader.
/// - Outputs: after an input, call [`take_actions`](Self::take_actions) and carry them out in order. The order matters,
///   because a kill for a lapsed lease comes before the extension that follows it.
/// - The timer: call [`handle_timeout`](Self::handle_timeout) at [`next_deadline`](Self::next_deadline), which any
///   input can change. An early call does nothing.
///
/// Every `now` must come from one clock that never goes back and that runs on during a suspend.
///
/// An attempt is spawned only under a valid lease, and never while it is known here. Its result is repeated until the
/// leader settles it. Stopping a job when the lease expires is left to its supervisor.
pub struct AgentState {
    instance: Instance,
    link: LinkState,
    lease: Lease,
    attach_number: u64,
    attempts: BTreeMap<AttemptId, AttemptEntry>,
    /// Attempts that were cancelled before their start arrived, in this epoch.
    cancelled: BTreeSet<AttemptId>,
    actions: Vec<AgentAction>,
}

enum LinkState {
    Down,
    Attaching { sent: Moment },
    Attached { welcome: Welcome, heartbeat_sent: Moment, answered: bool },
}

enum AttemptEntry {
    Running { guarded: bool, lost_after: Duration, killed: bool },
    Ended { outcome: Box<Outcome>, sent: Moment },
}

impl Lease {
    /// When a guarded attempt with this `lost_after` must be sent TERM.
    pub fn deadline(self, lost_after: Duration) -> Moment {
        self.from + self.length.max(lost_after)
    }
}

impl AgentState {
    /// `lease` is what an earlier process on this boot last gave the supervisors, or the default.
    pub fn new(instance: Instance, lease: Lease) -> AgentState {
        let (attempts, cancelled, actions) = Default::default();
        AgentState { instance, link: LinkState::Down, lease, attach_number: 0, attempts, cancelled, actions }
    }

    /// Takes over an attempt from the journal. Follow with `handle_finished` if it has ended.
    pub fn adopt(&mut self, attempt: AttemptId, guarded: bool, lost_after: Duration) {
        self.attempts.insert(attempt, AttemptEntry::Running { guarded, lost_after, killed: false });
    }

    /// Begins an attach on a new stream. Nothing more may be fed in from an older stream.
    ///
    /// `number` must be above any that an earlier process used on this boot: CLOCK_BOOTTIME in
    /// microseconds is, and needs no disk.
    pub fn attach(&mut self, now: Moment, number: u64, slots: u32, facts: BTreeMap<String, String>) -> Hello {
        self.link = LinkState::Attaching { sent: now };
        self.cancelled.clear();
        self.attach_number = number.max(self.attach_number + 1);
        let known = |(attempt, entry): (&AttemptId, &AttemptEntry)| match entry {
            AttemptEntry::Running { guarded, .. } => Known { attempt: *attempt, running: true, guarded: *guarded },
            AttemptEntry::Ended { .. } => Known { attempt: *attempt, running: false, guarded: false },
        };
        let attempts = self.attempts.iter().map(known).collect();
        let (instance, features) = (self.instance.clone(), features::names(features::KNOWN));
        Hello { instance, number: self.attach_number, slots, facts, attempts, via: Vec::new(), features }
    }

    pub fn handle_closed(&mut self) {
        self.link = LinkState::Down;
    }

    pub fn handle_message(&mut self, now: Moment, message: ToAgent) {
        match (message, &mut self.link) {
            (ToAgent::Welcome(welcome), &mut LinkState::Attaching { sent }) => {
                self.link = LinkState::Attached { welcome, heartbeat_sent: sent, answered: true };
                self.extend(now, Lease { from: sent, length: welcome.lease });
                self.resend_reports(now, Moment(u64::MAX));
            }
            (ToAgent::Ack(echo), LinkState::Attached { welcome, heartbeat_sent, answered })
                if echo == heartbeat_sent.0 =>
            {
                *answered = true;
                let lease = Lease { from: *heartbeat_sent, length: welcome.lease };
                self.extend(now, lease);
            }
            (ToAgent::Order(order), _) => self.handle_order(now, order),
            _ => {}
        }
    }

    /// The attempt's main process has ended. If it was killed, its whole tree is dead.
    pub fn handle_finished(&mut self, now: Moment, attempt: AttemptId, outcome: Outcome) {
        if matches!(self.link, LinkState::Attached { .. }) {
            self.actions.push(report(attempt, &outcome));
        }
        self.attempts.insert(attempt, AttemptEntry::Ended { outcome: Box::new(outcome), sent: now });
    }

    pub fn handle_timeout(&mut self, now: Moment) {
        if self.next_deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        match &mut self.link {
            LinkState::Down => {}
            LinkState::Attaching { .. } => self.abandon("the attach was not answered"),
            LinkState::Attached { answered: false, .. } => self.abandon("a heartbeat was not answered"),
            LinkState::Attached { heartbeat_sent, answered, .. } => {
                let previous = std::mem::replace(heartbeat_sent, now);
                *answered = false;
                self.actions.push(AgentAction::Send(FromAgent::Heartbeat(now.0)));
                // A report is dropped if its gateway has no leader, so it is repeated until it is settled.
                self.resend_reports(now, previous);
            }
        }
    }

    /// When `handle_timeout` is next due.
    pub fn next_deadline(&self) -> Option<Moment> {
        match &self.link {
            LinkState::Down => None,
            LinkState::Attaching { sent } => Some(*sent + (self.lease.length * 2 / 5).max(MIN_ATTACH_WAIT)),
            LinkState::Attached { welcome, heartbeat_sent, .. } => Some(*heartbeat_sent + welcome.lease / 5),
        }
    }

    /// The longest pause before the next dial, where the last controller `asked` for so much. Half of what is left of the
    /// lease is kept for the attach.
    pub fn redial_within(&self, now: Moment, asked: Duration) -> Duration {
        asked.min(self.lease.deadline(Duration::ZERO).since(now) / 2)
    }

    pub fn take_actions(&mut self) -> Vec<AgentAction> {
        std::mem::take(&mut self.actions)
    }

    fn handle_order(&mut self, now: Moment, order: Order) {
        let LinkState::Attached { welcome, .. } = &mut self.link else { return };
        if order.epoch != welcome.epoch || order.term < welcome.term {
            return;
        }
        welcome.term = order.term;
        match order.command {
            Command::Start(start) => self.start(now, start),
            Command::Kill(attempt) => self.cancel(now, attempt),
            Command::Settled(attempt) => {
                if let Some(AttemptEntry::Ended { .. }) = self.attempts.get(&attempt) {
                    self.attempts.remove(&attempt);
                    self.actions.push(AgentAction::Forget(attempt));
                }
            }
        }
    }

    fn start(&mut self, now: Moment, start: Box<Start>) {
        match self.attempts.get(&start.attempt) {
            Some(AttemptEntry::Running { .. }) => {}
            // A new leader repeats the order because it has not seen the result.
            Some(AttemptEntry::Ended { outcome, .. }) => self.actions.push(report(start.attempt, outcome)),
            None if self.cancelled.contains(&start.attempt) => {}
            // Nothing may start without a lease, and ignoring the order would leave the leader waiting for a result. So
            // the agent attaches again. That shows the leader that the attempt is not here, and it decides afresh.
            None if now >= self.lease.deadline(Duration::ZERO) => self.abandon("an order came after the lease ran out"),
            None => {
                self.adopt(start.attempt, start.guarded, start.lost_after);
                self.actions.push(AgentAction::Spawn(start));
            }
        }
    }

    fn cancel(&mut self, now: Moment, attempt: AttemptId) {
        match self.attempts.get_mut(&attempt) {
            Some(AttemptEntry::Running { killed: true, .. }) => {}
            Some(AttemptEntry::Running { killed, .. }) => {
                *killed = true;
                self.actions.push(AgentAction::Kill(attempt, Ending::Cancelled));
            }
            Some(AttemptEntry::Ended { outcome, .. }) => self.actions.push(report(attempt, outcome)),
            None => {
                self.cancelled.insert(attempt);
                self.handle_finished(now, attempt, Outcome { ending: Ending::Cancelled, ..Default::default() });
            }
        }
    }

    fn extend(&mut self, now: Moment, lease: Lease) {
        // If the old lease has lapsed, the leader may have given a guarded job's locks to another. A supervisor that
        // was slow to wake would see only the new lease and let the job run on, so it is sent a kill first.
        for (attempt, entry) in &mut self.attempts {
            if let AttemptEntry::Running { guarded: true, lost_after, killed: killed @ false } = entry
                && now >= self.lease.deadline(*lost_after)
            {
                *killed = true;
                self.actions.push(AgentAction::Kill(*attempt, Ending::LeaseExpired));
            }
        }
        self.lease = lease;
        self.actions.push(AgentAction::Extend(lease));
    }

    /// Reports again every unsettled result that was last sent at or before `before`.
    fn resend_reports(&mut self, now: Moment, before: Moment) {
        for (attempt, entry) in &mut self.attempts {
            if let AttemptEntry::Ended { outcome, sent } = entry
                && *sent <= before
            {
                *sent = now;
                self.actions.push(report(*attempt, outcome));
            }
        }
    }

    fn abandon(&mut self, why: &'static str) {
        self.link = LinkState::Down;
        self.actions.push(AgentAction::Abandon(why));
    }
}

fn report(attempt: AttemptId, outcome: &Outcome) -> AgentAction {
    AgentAction::Send(FromAgent::Report(Box::new(Report { attempt, outcome: outcome.clone() })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_before_a_dial_takes_no_more_than_half_of_the_lease_that_is_left() {
        let lease = Lease { from: Moment(10_000), length: Duration::from_secs(30) };
        let state = AgentState::new(Instance::default(), lease);
        let within = |now, asked| state.redial_within(Moment(now), Duration::from_secs(asked)).as_secs();
        assert_eq!([within(10_000, 4), within(10_000, 60), within(32_000, 60), within(41_000, 60)], [4, 15, 4, 0]);
    }
}
