//! The waiting jobs, indexed by what they await, so that a change touches only those that it could start.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::{HostName, JobKey, Moment, RunId, Timestamp};

/// A job's place in every line: by priority, then first come, first served. It is the same under any leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket {
    pub priority: Reverse<i32>,
    pub since: Moment,
    pub run: RunId,
    pub job: JobKey,
}

pub(super) struct Waiter {
    pub ticket: Ticket,
    /// The hosts of which one must execute it.
    pub hosts: Arc<[HostName]>,
    pub blocked: Blocked,
    /// When it began to wait, or will have ended its pause before a retry.
    pub queued: Moment,
    /// Since when none of those hosts has been online.
    pub offline_since: Option<Moment>,
    /// How often its turn at its locks came while it had no slot.
    pub missed_turns: u32,
    pub line: Option<LineId>,
}

/// What held a job up when it was last looked at.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Blocked {
    No,
    Until(Moment),
    /// With the time at which it opens.
    Window(Option<Timestamp>),
    Stray,
    Offline,
    Reconnecting,
    Draining,
    Slot,
    Lock,
}

pub(super) type LineId = u64;

/// The jobs that wait for any one of the same hosts.
struct Line {
    hosts: Arc<[HostName]>,
    tickets: BTreeSet<Ticket>,
}

#[derive(Default)]
pub(super) struct Queue {
    waiters: BTreeMap<(RunId, JobKey), Waiter>,
    /// Jobs to look at, until the agenda takes them.
    woken: Vec<Ticket>,
    /// The hosts that have offered a job a slot. They offer it to the next job once this one has been looked at.
    offers: BTreeMap<Ticket, Vec<HostName>>,
    lines: BTreeMap<LineId, Line>,
    line_ids: BTreeMap<Arc<[HostName]>, LineId>,
    lines_of: BTreeMap<HostName, BTreeSet<LineId>>,
    last_line: LineId,
}

impl Queue {
    pub fn add(&mut self, ticket: Ticket, hosts: Arc<[HostName]>, queued: Moment) {
        let waiter =
            Waiter { ticket, hosts, blocked: Blocked::No, queued, offline_since: None, missed_turns: 0, line: None };
        self.waiters.insert((ticket.run, ticket.job), waiter);
        self.wake(ticket);
    }

    pub fn remove(&mut self, run: RunId, job: JobKey) -> Option<Ticket> {
        self.leave_line(run, job);
        self.waiters.remove(&(run, job)).map(|waiter| waiter.ticket)
    }

    pub fn get(&self, run: RunId, job: JobKey) -> Option<&Waiter> {
        self.waiters.get(&(run, job))
    }

    pub fn get_mut(&mut self, run: RunId, job: JobKey) -> Option<&mut Waiter> {
        self.waiters.get_mut(&(run, job))
    }

    pub fn of_run(&self, run: RunId) -> impl Iterator<Item = &Waiter> {
        self.waiters
            .range((run, JobKey::default())..)
            .map(|(_, waiter)| waiter)
            .take_while(move |waiter| waiter.ticket.run == run)
    }

    pub fn from(&self, first: (RunId, JobKey)) -> impl Iterator<Item = &Waiter> {
        self.waiters.range(first..).map(|(_, waiter)| waiter)
    }

    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    /// The size of the largest index of lines.
    pub fn line_count(&self) -> usize {
        self.lines.len().max(self.line_ids.len()).max(self.lines_of.len()).max(self.offers.len())
    }

    pub fn take_woken(&mut self) -> Vec<Ticket> {
        std::mem::take(&mut self.woken)
    }

    pub fn take_offers(&mut self, ticket: Ticket) -> Vec<HostName> {
        self.offers.remove(&ticket).unwrap_or_default()
    }

    pub fn wake(&mut self, ticket: Ticket) {
        self.woken.push(ticket);
    }

    pub fn wake_job(&mut self, run: RunId, job: JobKey) {
        if let Some(ticket) = self.get(run, job).map(|waiter| waiter.ticket) {
            self.wake(ticket);
        }
    }

    pub fn wake_run(&mut self, run: RunId) {
        let tickets: Vec<_> = self.of_run(run).map(|waiter| waiter.ticket).collect();
        self.woken.extend(tickets);
    }

    /// Offers a host's free slot to the first job that waits for it.
    pub fn offer(&mut self, host: &HostName) {
        let firsts = self.lines_of.get(host).into_iter().flatten().filter_map(|id| self.lines[id].tickets.first());
        if let Some(first) = firsts.min().copied() {
            self.woken.push(first);
            let offering = self.offers.entry(first).or_default();
            if !offering.contains(host) {
                offering.push(host.clone());
            }
        }
    }

    /// Wakes every job in those of a host's lines whose hosts meet a condition.
    pub fn wake_lines(&mut self, host: &HostName, condition: impl Fn(&[HostName]) -> bool) {
        let lines = self.lines_of.get(host).into_iter().flatten().map(|id| &self.lines[id]);
        self.woken.extend(lines.filter(|line| condition(&line.hosts)).flat_map(|line| &line.tickets));
    }

    pub fn join_line(&mut self, run: RunId, job: JobKey) {
        let Some(waiter) = self.waiters.get_mut(&(run, job)).filter(|waiter| waiter.line.is_none()) else { return };
        let id = *self.line_ids.entry(waiter.hosts.clone()).or_insert_with(|| {
            self.last_line += 1;
            for host in waiter.hosts.iter() {
                self.lines_of.entry(host.clone()).or_default().insert(self.last_line);
            }
            self.last_line
        });
        let line =
            self.lines.entry(id).or_insert_with(|| Line { hosts: waiter.hosts.clone(), tickets: BTreeSet::new() });
        line.tickets.insert(waiter.ticket);
        (waiter.line, waiter.hosts) = (Some(id), line.hosts.clone());
    }

    pub fn leave_line(&mut self, run: RunId, job: JobKey) {
        let Some(waiter) = self.waiters.get_mut(&(run, job)) else { return };
        let Some((id, line)) = waiter.line.take().and_then(|id| Some((id, self.lines.get_mut(&id)?))) else { return };
        line.tickets.remove(&waiter.ticket);
        if line.tickets.is_empty() {
            self.lines.remove(&id);
            self.line_ids.remove(&waiter.hosts);
            for host in waiter.hosts.iter() {
                if self.lines_of.get_mut(host).is_some_and(|lines| lines.remove(&id) && lines.is_empty()) {
                    self.lines_of.remove(host);
                }
            }
        }
    }
}
