//! Decides whether a waiting job starts, ends or goes on waiting.

use super::queue::{Blocked, WaitingJob};
use super::{Dispatcher, JobOwner, live_job};
use crate::context::{LeaderContext, Timer, cost};
use crate::fleet::{Connection, Fleet, HostEntry};
use crate::job::{Clearance, JobKind, SortKey};
use crate::syntax::format_duration;
use crate::{AttemptId, HostName, JobKey, JobState, Moment, RunId};

/// A job with no slot gives up its turn at its locks, so that it holds up no other host. After this many such turns
/// it keeps its position, or a busy lock and a busy host could starve it between them.
const MAX_MISSED_TURNS: u32 = 3;

/// Among more hosts than this, a job for any host takes the best of so many free ones, and not the best of all.
const SAMPLE: usize = 64;

/// What is to become of a waiting job.
enum Decision {
    /// It starts on this host, if it has its approvals and can have its locks.
    Start(HostName),
    /// It is looked at again when what blocks it changes, or else at this time.
    Wait(Blocked, Option<Moment>),
    End(JobState, String),
    /// It fails, because its user may start nothing more.
    Deny(String),
}

impl<J: JobOwner> Dispatcher<'_, J> {
    /// Looks at everything that a woken job needs, afresh. Waking a job for no reason is therefore harmless.
    pub fn place(&mut self, key: SortKey) {
        let offers = self.state.queue.take_offers(key);
        if let Some(waiter) = self.state.queue.get(key.run, key.job).filter(|waiter| waiter.key == key) {
            let expires = waiter.expires;
            match self.decide(waiter, &offers) {
                Decision::Start(host) => match self.jobs.clear_for(self.cx, self.fleet, key.run, key.job, &host) {
                    Clearance::Granted => self.start_with_locks(key, host, expires),
                    Clearance::Pending(index) => self.park(key, Blocked::Approval(index), expires),
                    Clearance::Refused(reason) => self.end_waiting(key.run, key.job, JobState::Cancelled, reason),
                },
                Decision::Wait(blocked, until) => self.park(key, blocked, until),
                Decision::End(state, reason) => self.end_waiting(key.run, key.job, state, reason),
                Decision::Deny(reason) => {
                    self.jobs.record_denial(self.cx, key.run, key.job, None, &reason);
                    self.end_waiting(key.run, key.job, JobState::Failed, reason);
                }
            }
        }
        // The slots that it was offered and has not taken go to the next in line.
        for host in &offers {
            self.offer_slot(host);
        }
    }

    /// A host may have a free slot, which is offered to the first job that waits for it.
    pub fn offer_slot(&mut self, name: &HostName) {
        if self.fleet.get(name).is_some_and(HostEntry::is_free) {
            self.state.queue.offer(name);
        }
    }

    /// The host has gone offline, or an admin has changed it. Jobs that have no other usable host are woken, since
    /// they may now have to give up.
    pub fn host_changed(&mut self, name: &HostName) {
        let has_no_usable_host = |hosts: &[HostName]| {
            // Hosts often go offline in the order of their names, so one that is still online is likeliest to come next.
            let (before, after) = hosts.split_at(hosts.partition_point(|other| other < name));
            let mut known = after.iter().chain(before).filter_map(|name| self.fleet.get(name));
            known.all(|host| host.connection() == Connection::Offline || host.record().draining)
        };
        self.state.queue.wake_queues(name, has_no_usable_host);
        self.offer_slot(name);
    }

    /// Takes a job out of every queue.
    pub(super) fn withdraw(&mut self, run: RunId, job: JobKey) {
        self.cx.timers.clear(Timer::Job(run, job));
        let Some(key) = self.state.queue.remove(run, job) else { return };
        let next = self.state.locks.leave(&live_job(&self.jobs, run, job).options.locks, key);
        self.state.queue.wake_all(next);
        for host in self.state.queue.take_offers(key) {
            self.offer_slot(&host);
        }
    }

    fn decide(&self, waiter: &WaitingJob, offers: &[HostName]) -> Decision {
        if let Some(decision) = self.await_undone(waiter) {
            return decision;
        }
        if let Some((state, reason)) = self.reason_to_end(waiter) {
            return Decision::End(state, reason);
        }
        let SortKey { run, job, since, .. } = waiter.key;
        if let Err(refusal) = self.jobs.check_run(run) {
            return Decision::Deny(refusal.message);
        }
        let (info, now) = (live_job(&self.jobs, run, job), self.cx.now());
        let wait =
            |blocked, until: Option<Moment>| Decision::Wait(blocked, until.into_iter().chain(waiter.expires).min());

        let not_before = if info.options.is_guarded { since.max(self.cx.head().guarded_from) } else { since };
        if now.steady < not_before {
            return wait(Blocked::Until(not_before), Some(not_before));
        }
        if self.state.lost.is_held(AttemptId { run, job, number: info.attempts().len() as u32 }) {
            return Decision::Wait(Blocked::LostAttempt, None);
        }
        // The window was open when the batch began, but the job may have waited for something else since.
        if info.heeds_windows
            && let Err(closed) = info.windows.check_open(self.cx.now().wall, &self.cx.meter)
        {
            return wait(Blocked::Window(closed.opens), closed.opens.map(|opens| now.steady + opens.since(now.wall)));
        }
        match self.find_host(waiter, info.options.kind, offers) {
            Ok(host) => Decision::Start(host),
            Err(Blocked::Offline) => {
                let give_up = waiter.offline_since.unwrap_or(now.steady) + info.options.wait_online;
                match unreachable(self.fleet, &waiter.hosts, now.steady >= give_up) {
                    Some(reason) => Decision::End(JobState::Unreachable, reason),
                    None => wait(Blocked::Offline, Some(give_up)),
                }
            }
            Err(Blocked::Draining) if info.options.gives_up_on_drain => {
                let give_up = waiter.key.since + info.options.wait_online;
                match now.steady >= give_up {
                    true => Decision::End(JobState::Unreachable, "its host is draining".to_owned()),
                    false => wait(Blocked::Draining, Some(give_up)),
                }
            }
            Err(blocked) => wait(blocked, None),
        }
    }

    /// A rollback must never run beside the attempt that it undoes. Its condition may read that attempt's late result,
    /// so this comes before the condition too.
    fn await_undone(&self, waiter: &WaitingJob) -> Option<Decision> {
        let SortKey { run, job, since, .. } = waiter.key;
        let info = live_job(&self.jobs, run, job);
        if info.abort.is_some() || info.quarantine.is_some() || !waiter.is_unexamined() || !info.attempts().is_empty() {
            return None;
        }
        let attempts = self.jobs.attempts_to_undo(self.cx, run, job);
        let lost = attempts.into_iter().find_map(|id| self.state.lost.maybe_alive(self.fleet, id))?;
        let give_up = since + info.options.wait_online;
        if self.cx.now().steady < give_up {
            return Some(Decision::Wait(Blocked::Undoing(lost.attempt), Some(give_up)));
        }
        let (step, host, waited) = (&lost.step, &lost.host, info.options.wait_online);
        let rest = match waited.is_zero() {
            true => format!("; try again once it has ended, or end it with `leasehand cancel {}`", lost.attempt.run),
            false => format!(", which has not reported its end in {}", format_duration(waited)),
        };
        let reason = format!("step `{step}` may still be running on {host}{rest}");
        Some(Decision::End(JobState::Unreachable, reason))
    }

    /// Why the job ends without another attempt, whatever hosts and locks are free.
    fn reason_to_end(&self, waiter: &WaitingJob) -> Option<(JobState, String)> {
        let SortKey { run, job, .. } = waiter.key;
        let info = live_job(&self.jobs, run, job);
        let is_untried = info.attempts().is_empty();
        if let Some(stop) = info.abort {
            let when = if is_untried && stop.job_state() != JobState::Lost { " before it started" } else { "" };
            return Some((stop.job_state(), format!("{}{when}", stop.reason)));
        }
        if let Some(stop) = info.quarantine {
            return Some((JobState::Failed, stop.reason.clone()));
        }
        // A job's condition is evaluated only the first time that it is looked at.
        if is_untried && waiter.is_unexamined() {
            match self.jobs.is_wanted(self.cx, self.fleet, run, job) {
                Ok(true) => {}
                Ok(false) => return Some((JobState::Skipped, "its `when` is false".to_owned())),
                Err(refusal) => return Some((JobState::Failed, refusal.message)),
            }
        }
        if waiter.expires.is_some_and(|expires| self.cx.now().steady >= expires) {
            let after = format_duration(info.options.expire.unwrap_or_default());
            let wait = self.state.explainer(self.cx, self.fleet, &self.jobs).wait_of(waiter);
            return Some((JobState::TimedOut, format!("expired after {after}, waiting for {}", wait.text)));
        }
        None
    }

    fn find_host(&self, waiter: &WaitingJob, kind: JobKind, offers: &[HostName]) -> Result<HostName, Blocked> {
        if kind == JobKind::Session
            && let Some(name) = waiter.hosts.first()
            && self.fleet.get(name).is_some_and(HostEntry::takes_session)
        {
            return Ok(name.clone());
        }
        // A job that has waited found every host busy. So in a large pool, those that now offer it a slot are tried
        // before all are looked at again.
        match choose(self.cx, self.fleet, offers) {
            Ok(offered) if waiter.hosts.len() > SAMPLE => Ok(offered),
            _ => choose(self.cx, self.fleet, &waiter.hosts),
        }
    }

    fn start_with_locks(&mut self, key: SortKey, host: HostName, expires: Option<Moment>) {
        let locks = &live_job(&self.jobs, key.run, key.job).options.locks;
        self.state.locks.join(locks, key);
        if self.state.locks.obstacle(locks, key).is_some() {
            self.park(key, Blocked::Lock, expires);
        } else {
            self.start(key.run, key.job, host);
        }
    }

    /// Puts a job in the queues of what it waits for, and takes it out of the others.
    fn park(&mut self, key: SortKey, blocked: Blocked, until: Option<Moment>) {
        let SortKey { run, job, .. } = key;
        let Some(waiter) = self.state.queue.get_mut(run, job) else { return };
        if (waiter.blocked, blocked) == (Blocked::Lock, Blocked::Slot) {
            waiter.missed_turns += 1;
        }
        waiter.offline_since =
            (blocked == Blocked::Offline).then(|| waiter.offline_since.unwrap_or(self.cx.now().steady));
        let (for_host, for_locks) = match blocked {
            Blocked::No | Blocked::Until(_) | Blocked::Window(_) => (false, false),
            Blocked::LostAttempt | Blocked::Undoing(_) | Blocked::Approval(_) => (false, false),
            Blocked::Offline | Blocked::Draining => (true, false),
            Blocked::Slot => (true, waiter.missed_turns >= MAX_MISSED_TURNS),
            // This lasts a lease at most, and a failover should not reorder the queues.
            Blocked::Reconnecting => (true, true),
            Blocked::Lock => (false, true),
        };
        self.state.queue.set_blocked(run, job, blocked);
        if for_host {
            self.state.queue.join_queue(run, job);
        } else {
            self.state.queue.leave_queue(run, job);
        }
        let locks = &live_job(&self.jobs, run, job).options.locks;
        if for_locks {
            self.state.locks.join(locks, key);
        } else {
            let next = self.state.locks.leave(locks, key);
            self.state.queue.wake_all(next);
        }
        self.cx.timers.set(Timer::Job(run, job), until);
    }
}

/// The least loaded host with a free slot, or else the most hopeful reason why there is none.
pub(super) fn choose(cx: &LeaderContext, fleet: &Fleet, names: &[HostName]) -> Result<HostName, Blocked> {
    // Each attempt's fencing token is one higher, so successive samples begin at different hosts.
    let start = if names.len() > SAMPLE { cx.head().fence as usize * SAMPLE % names.len() } else { 0 };
    let (before, after) = names.split_at(start);
    let known = after.iter().chain(before).filter_map(|name| {
        cx.meter.charge(cost::HOST);
        fleet.get(name)
    });
    let share_taken = |host: &&HostEntry| ((host.load() << 16) / host.record().slots as usize, host.last_fence());
    if let Some(host) = known.clone().filter(|host| host.is_free()).take(SAMPLE).min_by_key(share_taken) {
        return Ok(host.record().name.clone());
    }
    let mut blocked = Blocked::Offline;
    for host in known {
        match host.connection() {
            Connection::Offline => {}
            _ if host.record().draining => {
                if blocked == Blocked::Offline {
                    blocked = Blocked::Draining;
                }
            }
            Connection::Attached => return Err(Blocked::Slot),
            Connection::Detached | Connection::Ending => blocked = Blocked::Reconnecting,
        }
    }
    Err(blocked)
}

/// Why a job whose hosts are all offline waits no longer, if it does not.
fn unreachable(fleet: &Fleet, names: &[HostName], has_waited: bool) -> Option<String> {
    let may_return = names.iter().filter_map(|name| fleet.get(name)).any(|host| !host.record().revoked);
    match names {
        _ if may_return && !has_waited => None,
        [name] if may_return => Some(format!("host {name} is offline")),
        [name] => Some(format!("host {name} was revoked or removed")),
        _ => Some(format!("none of its {} hosts is online", names.len())),
    }
}
