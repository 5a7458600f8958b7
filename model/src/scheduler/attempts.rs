//! Starts attempts, keeps their hosts' orders up to date, and ends them.

use std::collections::BTreeSet;

use super::queue::Blocked;
use super::retries::next_try;
use super::{Dispatcher, JobOwner, latest_attempt, live_job};
use crate::admission::clipped;
use crate::context::{Blame, Culprit, Flow, Task, Timer};
use crate::fleet::Connection;
use crate::job::{JobChange, JobInfo, JobKind, MAX_ATTEMPT_REASON_BYTES};
use crate::limits::MAX_DETAIL_BYTES;
use crate::link::{self, Command, Report, Start};
use crate::syntax::format_duration;
use crate::{Attempt, AttemptId, Ending, HostName, JobKey, JobState, Outcome, RefusalKind, RunId};

impl<J: JobOwner> Dispatcher<'_, J> {
    /// Takes the slot and the locks of a running attempt.
    pub fn adopt(&mut self, attempt: &Attempt) {
        let options = live_job(&self.jobs, attempt.id.run, attempt.id.job).options;
        self.state.locks.hold(&options.locks, attempt.id, Some(&attempt.host), attempt.started_at);
        self.fleet.occupy(attempt);
        let Some(host) = self.fleet.get(&attempt.host) else { return };
        if options.kind == JobKind::Reboot {
            self.await_reboot(attempt);
        } else if host.connection() == Connection::Offline {
            self.arm_loss(attempt.id);
        }
    }

    /// A run has been stopped. Its hosts are told to kill these attempts, and its waiting jobs are woken to end.
    pub fn abort(&mut self, run: RunId, running: Vec<(HostName, AttemptId)>) {
        for (host, id) in running {
            if self.is_reboot(id) {
                self.cx.timers.set(Timer::Reboot(id), self.cx.now().steady);
            } else {
                self.fleet.order(self.cx, &host, Command::Kill(id));
            }
        }
        self.state.queue.wake_run(run);
    }

    /// The host has a new epoch, and has said which attempts it knows.
    pub fn host_attached(&mut self, name: &HostName, known: &BTreeSet<AttemptId>) {
        for id in self.running_on(name) {
            self.cx.timers.clear(Timer::LoseAttempt(id));
        }
        self.repeat_orders(name, known);
        self.dismiss_lost(name, known);
        self.offer_slot(name);
    }

    /// Sends a host the orders that still hold, but no start for the attempts that it is known to have.
    pub fn repeat_orders(&mut self, name: &HostName, known: &BTreeSet<AttemptId>) {
        let Some(host) = self.fleet.get(name) else { return };
        for id in host.running() {
            if live_job(&self.jobs, id.run, id.job).abort.is_some() {
                self.fleet.order(self.cx, name, Command::Kill(*id));
            } else if !known.contains(id) {
                // Making a start order may be costly, so it takes its turn with the rest of its run's work.
                self.cx.ready.push(Flow::Run(id.run), Task::Resend(*id));
            }
        }
        for lingering in &host.record().lingering {
            if lingering.guarded || self.state.lost.must_die(lingering.attempt) {
                self.fleet.order(self.cx, name, Command::Kill(lingering.attempt));
            }
        }
    }

    /// Sends an attempt's start order again, unless its host has reported on it or been told to end it.
    pub fn resend_start(&mut self, id: AttemptId) {
        let Some(attempt) = latest_attempt(&self.jobs, id) else { return };
        let info = live_job(&self.jobs, id.run, id.job);
        if attempt.state != JobState::Running || attempt.result.is_some() || info.abort.is_some() {
            return;
        }
        let order = match info.quarantine {
            Some(stop) => Err(stop.reason.clone()),
            None => self.jobs.start_order(self.cx, self.fleet, attempt).map_err(|refusal| refusal.message),
        };
        // The order is made afresh, and a secret, a right or a fact that it needs may be gone by now. The attempt may
        // well be running, so that is no cause to end it. A refusal fails it only if its host never had it.
        let start = order.unwrap_or_else(|reason| {
            let task = Some(link::Task::Refuse(clipped(&reason, MAX_DETAIL_BYTES)));
            Box::new(Start { attempt: id, task, ..Default::default() })
        });
        self.fleet.order(self.cx, &attempt.host, Command::Start(start));
    }

    /// A host can end only an attempt that it was given. Any other report is at most a late result.
    pub fn report(&mut self, name: &HostName, Report { attempt, outcome }: Report) {
        if self.fleet.get(name).is_some_and(|host| host.running().contains(&attempt)) {
            self.on_behalf_of(Culprit::Run(attempt.run), |dispatcher| dispatcher.settle(attempt, outcome));
        } else {
            self.late_result(name, attempt, outcome);
        }
        self.fleet.order(self.cx, name, Command::Settled(attempt));
    }

    /// Gives a job to a host. The attempt is committed before the order is sent, so it is never given twice.
    pub(super) fn start(&mut self, run: RunId, key: JobKey, name: HostName) {
        let (Some(waiter), Some(host)) = (self.state.queue.get(run, key), self.fleet.get(&name)) else { return };
        let change = JobChange::Started {
            waited: self.cx.now().steady.since(waiter.queued),
            blocked_by: (waiter.blocked != Blocked::No).then(|| waiter.blocked.kind(waiter.key.since)),
        };
        let mut record = self.jobs.record_of(run, key);
        let attempt = Attempt {
            id: AttemptId { run, job: key, number: record.job.attempts.len() as u32 + 1 },
            host: name.clone(),
            state: JobState::Running,
            fence: self.cx.head().fence + 1,
            started_at: self.cx.now().wall,
            ..Default::default()
        };
        let order = match self.jobs.start_order(self.cx, self.fleet, &attempt) {
            Ok(order) => order,
            Err(refusal) => {
                let reason = clipped(&refusal.message, MAX_DETAIL_BYTES);
                if refusal.kind == RefusalKind::Denied {
                    self.jobs.record_denial(self.cx, run, key, Some(&name), &reason);
                }
                return self.end_waiting(run, key, JobState::Failed, reason);
            }
        };
        // Only the last attempt's outputs and detail are of use, and those of a thousand would not fit a record.
        if let Some(outcome) = record.job.attempts.last_mut().and_then(|earlier| earlier.result.as_mut()) {
            outcome.outputs.clear();
            outcome.detail.clear();
        }
        if live_job(&self.jobs, run, key).options.any_host {
            record.job.host = Some(name.clone());
        }
        if record.job.attempts.is_empty() && live_job(&self.jobs, run, key).options.retry.until.is_some() {
            record.first_try = self.cx.now().steady;
        }
        record.job.state = JobState::Running;
        record.job.reason.clear();
        record.job.attempts.push(attempt.clone());
        record.instance = host.record().grant.instance.clone();
        self.cx.head_mut().fence = attempt.fence;
        self.jobs.job_changed(self.cx, self.fleet, record, change);
        self.adopt(&attempt);
        self.fleet.order(self.cx, &name, Command::Start(order));
        self.withdraw(run, key);
    }

    /// Ends a job that is waiting, for its first attempt or for a later one.
    pub(super) fn end_waiting(&mut self, run: RunId, key: JobKey, state: JobState, reason: String) {
        self.withdraw(run, key);
        let mut record = self.jobs.record_of(run, key);
        record.job.state = state;
        record.job.reason = reason;
        if let Some(next) = self.jobs.job_changed(self.cx, self.fleet, record, JobChange::Dropped) {
            self.state.enqueue(next);
        }
    }

    /// Ends a running attempt, and with it its job, unless that gets another.
    pub(super) fn end_attempt(&mut self, id: AttemptId, state: JobState, reason: String, result: Option<Outcome>) {
        let mut record = self.jobs.record_of(id.run, id.job);
        let Some(attempt) = record.job.attempts.last_mut() else { return };
        attempt.state = state;
        attempt.reason = clipped(&reason, MAX_ATTEMPT_REASON_BYTES);
        attempt.result = result;
        attempt.finished_at = Some(self.cx.now().wall);
        let host = attempt.host.clone();
        record.job.state = state;
        record.job.reason = reason;

        let info = live_job(&self.jobs, id.run, id.job);
        let mut change = JobChange::Finished;
        if info.abort.is_none()
            && info.quarantine.is_none()
            && let Some(pause) = next_try(&mut record, &info.options.retry, self.cx.now().steady, &mut self.cx.rng)
        {
            record.job.state = JobState::Pending;
            record.not_before = self.cx.now().steady + pause;
            change = JobChange::Retrying;
        }
        let next = self.jobs.job_changed(self.cx, self.fleet, record, change);

        self.cx.timers.clear(Timer::LoseAttempt(id));
        self.cx.timers.clear(Timer::Reboot(id));
        self.fleet.vacate(&host, id);
        self.offer_slot(&host);
        // A guarded attempt that is lost may still be alive, and keeps its locks until it is surely dead.
        if !self.state.lost.is_held(id) {
            let woken = self.state.locks.release(&live_job(&self.jobs, id.run, id.job).options.locks, id);
            self.state.queue.wake_all(woken);
        }
        if let Some(next) = next {
            self.state.enqueue(next);
        }
    }

    pub(super) fn running_on(&self, name: &HostName) -> Vec<AttemptId> {
        self.fleet.get(name).into_iter().flat_map(|host| host.running()).copied().collect()
    }

    fn settle(&mut self, id: AttemptId, outcome: Outcome) {
        if self.is_reboot(id) && self.note_reboot_begun(id, &outcome) {
            return;
        }
        let (state, reason) = judge(live_job(&self.jobs, id.run, id.job), id, &outcome);
        self.end_attempt(id, state, reason, Some(outcome));
    }
}

/// The state and reason of an attempt whose host has reported.
fn judge(job: JobInfo, id: AttemptId, outcome: &Outcome) -> (JobState, String) {
    if job.options.saves_artifact && outcome.state() == JobState::Succeeded && job.saved_by != Some(id) {
        return (JobState::Failed, "the host reported success, but no controller has its artifact".to_owned());
    }
    let reason = match (outcome.ending, job.abort) {
        (Ending::Cancelled, Some(stop)) if outcome.ran => return (stop.job_state(), stop.reason.clone()),
        (Ending::Cancelled, Some(stop)) => return (stop.job_state(), format!("{} before it started", stop.reason)),
        (Ending::TimedOut, _) => {
            format!("timed out after {}", format_duration(job.options.timeout.unwrap_or_default()))
        }
        (Ending::LeaseExpired, _) => "the host's lease ran out, so it ended this guarded job".to_owned(),
        _ if outcome.detail.is_empty() => {
            outcome.signal.map(|signal| format!("killed by signal {signal}")).unwrap_or_default()
        }
        _ => outcome.detail.clone(),
    };
    (outcome.state(), reason)
}
