//! Puts into words what each waiting job waits for, and who holds each lock.

use std::collections::HashMap;
use std::ops::Bound;
use std::time::Duration;

use super::locks::LockState;
use super::placement::choose;
use super::queue::{Blocked, WaitQueueId, WaitingJob};
use super::{Scheduler, latest_attempt, live_job};
use crate::context::{LeaderContext, Timer};
use crate::fleet::{Connection, Fleet, HostEntry};
use crate::job::{Jobs, RunLock, SortKey};
use crate::syntax::format_age;
use crate::{AttemptId, Claimant, HostName, JobKey, LockStatus, RunId, Wait, WaitKind, waits};

const MAX_BLOCKERS: usize = 3;
const MAX_CLAIMANTS: usize = 100;
/// A listing has hundreds of waits, which cannot each look at a larger pool of hosts than this.
const MAX_POOL: usize = 1_000;

/// The scheduler together with what it must read to answer a question.
#[derive(Clone, Copy)]
pub(crate) struct Explainer<'a> {
    state: &'a Scheduler,
    cx: &'a LeaderContext,
    fleet: &'a Fleet,
    jobs: &'a dyn Jobs,
}

/// What each queue for hosts was found to wait for, so that a scan looks at its hosts once and not once for each job.
#[derive(Default)]
pub(crate) struct HostWaits(HashMap<WaitQueueId, Blocked>);

impl Scheduler {
    pub fn explainer<'a>(&'a self, cx: &'a LeaderContext, fleet: &'a Fleet, jobs: &'a dyn Jobs) -> Explainer<'a> {
        Explainer { state: self, cx, fleet, jobs }
    }
}

impl<'a> Explainer<'a> {
    /// The run's jobs that are in the queue, in the order of their keys.
    pub fn queued_jobs(self, run: RunId) -> impl Iterator<Item = JobKey> + 'a {
        self.state.queue.of_run(run).map(|waiter| waiter.key.job)
    }

    pub fn is_queued(self, run: RunId, job: JobKey) -> bool {
        self.state.queue.get(run, job).is_some()
    }

    /// None if the job is not in the queue.
    pub fn wait_of_job(self, run: RunId, job: JobKey) -> Option<Wait> {
        self.state.queue.get(run, job).map(|waiter| self.wait_of(waiter))
    }

    pub fn wait_for_run_lock(self, RunLock { lock, key }: &RunLock) -> Option<Wait> {
        let state = self.state.run_locks.all.get(&lock.name)?;
        Some(self.wait_for_lock(WaitKind::RunLock, &lock.name, state, *key))
    }

    /// A page of the locks or run locks whose names come after `after`.
    pub fn locks(self, run_lock: bool, after: &str, limit: usize) -> Vec<LockStatus> {
        let status = |(name, state): (&String, &LockState)| LockStatus {
            name: name.clone(),
            run_lock,
            limit: state.limit(),
            holders: self.holders(state).take(MAX_CLAIMANTS).collect(),
            waiters: state.waiters.keys().take(MAX_CLAIMANTS).map(|key| self.claimant_of_waiter(key)).collect(),
            holder_count: state.holders.len() as u32,
            waiter_count: state.waiters.len() as u32,
        };
        let locks = if run_lock { &self.state.run_locks } else { &self.state.locks };
        locks.all.range::<str, _>((Bound::Excluded(after), Bound::Unbounded)).take(limit).map(status).collect()
    }

    /// Shows `visit` the kind and the age of each waiting job's wait, from `first` on, until that has cost `budget`.
    /// Returns the job to go on from, if there are more.
    pub fn scan(
        self,
        first: (RunId, JobKey),
        budget: &mut usize,
        seen: &mut HostWaits,
        mut visit: impl FnMut(WaitKind, Duration),
    ) -> Option<(RunId, JobKey)> {
        for waiter in self.state.queue.starting_at(first) {
            if *budget == 0 {
                return Some((waiter.key.run, waiter.key.job));
            }
            let mut cost = 1;
            // A job deep in a queue is not woken each time that its hosts change, so they are looked at afresh.
            let blocked = waiter.queue.map_or(waiter.blocked, |queue| {
                *seen.0.entry(queue).or_insert_with(|| {
                    cost = waiter.hosts.len().max(1);
                    choose(self.cx, self.fleet, &waiter.hosts).err().unwrap_or(Blocked::No)
                })
            });
            *budget = budget.saturating_sub(cost);
            visit(blocked.kind(waiter.key.since), self.cx.now().steady.since(waiter.queued));
        }
        None
    }

    pub fn claimant_of_run(self, run: RunId) -> Claimant {
        self.jobs.claimant(run).unwrap_or_else(|| Claimant { run, since: self.cx.now().wall, ..Default::default() })
    }

    pub(super) fn wait_of(self, waiter: &WaitingJob) -> Wait {
        let SortKey { run, job, since, .. } = waiter.key;
        let info = live_job(self.jobs, run, job);
        let tries = info.attempts().len() as u32;
        match waiter.blocked {
            Blocked::No => waits::for_leader(self.cx),
            Blocked::Until(until) if until == since => {
                waits::until(self.cx, WaitKind::Retry, &format!("attempt {}", tries + 1), until)
            }
            Blocked::Until(until) => {
                let what = "guarded jobs from before the restore to be dead";
                waits::until(self.cx, WaitKind::LostAttempt, what, until)
            }
            Blocked::Window(opens) => waits::for_window(self.cx, info.windows, opens),
            Blocked::Approval(index) => match self.jobs.approval(run, index) {
                Some(approval) => waits::for_approval(self.cx, run, approval),
                None => waits::for_leader(self.cx),
            },
            Blocked::LostAttempt => {
                let until = self.cx.timers.get(&Timer::LostAttempt(AttemptId { run, job, number: tries }));
                let what = format!("its lost attempt {tries} to be certainly dead");
                waits::until(self.cx, WaitKind::LostAttempt, &what, until.unwrap_or_default())
            }
            Blocked::Undoing(attempt) => {
                let Some(lost) = self.state.lost.get(attempt) else { return waits::for_leader(self.cx) };
                let (step, host, give_up) = (&lost.step, &lost.host, since + info.options.wait_online);
                let what = format!("the end of step `{step}`, which was lost on {host}, or else its time-out");
                let wait = waits::until(self.cx, WaitKind::LostAttempt, &what, give_up);
                Wait { name: host.to_string(), blockers: vec![self.claimant_of_attempt(attempt, host)], ..wait }
            }
            Blocked::Lock => match self.state.locks.obstacle(&info.options.locks, waiter.key) {
                Some(lock) => {
                    self.wait_for_lock(WaitKind::Lock, &lock.name, &self.state.locks.all[&lock.name], waiter.key)
                }
                None => waits::for_leader(self.cx),
            },
            Blocked::Offline | Blocked::Reconnecting | Blocked::Draining | Blocked::Slot => {
                self.wait_for_host(waiter, info.options.wait_online)
            }
        }
    }

    /// The hosts are looked at afresh, because a job deep in a queue is not woken each time that they change.
    fn wait_for_host(self, waiter: &WaitingJob, wait_online: Duration) -> Wait {
        let (run, now) = (waiter.key.run, self.cx.now());
        let (name, which) = match &waiter.hosts[..] {
            [host] => (host.to_string(), format!("host {host}")),
            hosts => (String::new(), format!("one of its {} hosts", hosts.len())),
        };
        let known = waiter.hosts.iter().filter_map(|host| self.fleet.get(host));
        let chosen = if waiter.hosts.len() > MAX_POOL {
            Err(waiter.blocked)
        } else {
            choose(self.cx, self.fleet, &waiter.hosts)
        };
        match chosen {
            Ok(_) => waits::for_leader(self.cx),
            Err(Blocked::Slot) => {
                let blockers: Vec<_> = known.flat_map(|host| self.occupants(host)).take(MAX_BLOCKERS).collect();
                let by =
                    blockers.first().map(|first| format!(", where all are taken, one by {}", self.describe(first)));
                let text = format!("a free slot on {which}{}", by.unwrap_or_default());
                let remedy = waits::cancel_other(blockers.first().map_or(run, |first| first.run), run);
                Wait { blockers, ..waits::new(WaitKind::Slot, name, text, remedy) }
            }
            Err(Blocked::Draining) => {
                let draining = known.map(HostEntry::record).find(|record| record.draining && record.online);
                let remedy =
                    draining.map(|record| format!("leasehand host resume {}", record.name)).unwrap_or_default();
                waits::new(WaitKind::Drain, name, format!("{which}, which is draining"), remedy)
            }
            Err(Blocked::Reconnecting) => {
                waits::new(WaitKind::Host, name, format!("{which} to reconnect"), String::new())
            }
            Err(_) => {
                let until = waiter.offline_since.map(|since| since + wait_online);
                let left = until.map(|until| format!(", for {} more", format_age(until.since(now.steady))));
                let text = format!("{which}, which is offline{}", left.unwrap_or_default());
                Wait {
                    until: until.map(|until| now.wall_at(until)),
                    ..waits::new(WaitKind::Host, name, text, String::new())
                }
            }
        }
    }

    fn wait_for_lock(self, kind: WaitKind, name: &str, state: &LockState, key: SortKey) -> Wait {
        let what = if kind == WaitKind::RunLock { "run lock" } else { "lock" };
        let own_limit = state.waiters.get(&key).copied().unwrap_or(1);
        let is_full = state.holders.len() >= state.limit().min(own_limit) as usize;
        let (blockers, how): (Vec<_>, _) = if is_full {
            (self.holders(state).take(MAX_BLOCKERS).collect(), "held by")
        } else {
            let ahead = state.waiters.range(..key).map(|(ahead, _)| self.claimant_of_waiter(ahead));
            (ahead.take(MAX_BLOCKERS).collect(), "in line behind")
        };
        let Some(first) = blockers.first() else { return waits::for_leader(self.cx) };
        let others = match state.holders.len() {
            2 if is_full => ", and by 1 other".to_owned(),
            holders @ 3.. if is_full => format!(", and by {} others", holders - 1),
            _ => String::new(),
        };
        let text = format!("{what} `{name}`, {how} {}{others}", self.describe(first));
        // A lost holder lets go by itself, and cancelling it would change nothing.
        let lost_holder = first.attempt.filter(|id| self.state.lost.is_held(*id));
        let until = lost_holder.and_then(|id| self.cx.timers.get(&Timer::LostAttempt(id)));
        let remedy = if until.is_some() { String::new() } else { waits::cancel_other(first.run, key.run) };
        Wait {
            until: until.map(|until| self.cx.now().wall_at(until)),
            blockers,
            ..waits::new(kind, name, text, remedy)
        }
    }

    fn describe(self, claimant: &Claimant) -> String {
        let on = claimant.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        let connection = claimant.host.as_ref().and_then(|host| self.fleet.get(host)).map(HostEntry::connection);
        let note = match claimant.attempt {
            Some(id) if self.state.lost.is_held(id) => " (lost, and not yet certainly dead)",
            Some(id) if self.state.lost.get(id).is_some() => " (lost, but still running)",
            Some(_) if connection != Some(Connection::Attached) => " (its host is not connected)",
            _ => "",
        };
        format!("run {}{on}{note} for {}", claimant.run, waits::age(self.cx, claimant.since))
    }

    fn holders(self, state: &LockState) -> impl Iterator<Item = Claimant> {
        state.holders.iter().map(move |(id, holder)| match &holder.host {
            Some(host) => Claimant {
                run: id.run,
                attempt: Some(*id),
                host: Some(host.clone()),
                since: holder.since,
                ..Default::default()
            },
            None => Claimant { since: holder.since, ..self.claimant_of_run(id.run) },
        })
    }

    /// The attempts that take a host's slots.
    fn occupants(self, host: &HostEntry) -> impl Iterator<Item = Claimant> {
        let lingering = host.record().lingering.iter().map(|known| known.attempt);
        host.running().iter().copied().chain(lingering).map(move |id| self.claimant_of_attempt(id, &host.record().name))
    }

    fn claimant_of_attempt(self, id: AttemptId, host: &HostName) -> Claimant {
        let started_at = latest_attempt(self.jobs, id).map(|attempt| attempt.started_at);
        let since = started_at.or(self.state.lost.get(id).map(|lost| lost.started_at)).unwrap_or(self.cx.now().wall);
        Claimant { run: id.run, attempt: Some(id), host: Some(host.clone()), since, ..Default::default() }
    }

    fn claimant_of_waiter(self, key: &SortKey) -> Claimant {
        let hosts = self.state.queue.get(key.run, key.job).map(|waiter| &waiter.hosts[..]);
        let host = if let Some([host]) = hosts { Some(host.clone()) } else { None };
        Claimant { run: key.run, host, since: self.cx.now().wall_at(key.since), ..Default::default() }
    }
}
