//! Starts and ends attempts, and decides whether a job gets another.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Leader;
use super::agenda::{Flow, Task};
use super::hosts::Link;
use super::quarantine::Culprit;
use super::timers::Timer;
use crate::admission::clipped;
use crate::course::Course;
use crate::limits::*;
use crate::link::{self, Command, Report, Start};
use crate::records::{JobRecord, Record};
use crate::syntax::{format_duration, parse_duration};
use crate::{Attempt, AttemptId, Ending, Event, EventKind, HostName, Job, JobKey, JobState, Outcome, RunId, Step};

/// The exit code with which a job asks to go back in the queue: EX_TEMPFAIL.
const TRY_LATER: i32 = 75;

impl Leader {
    /// Gives a job to a host. The attempt is committed before the order is sent, so it is never given twice.
    pub(super) fn dispatch(&mut self, run: RunId, key: JobKey, name: HostName) {
        let (course, host) = (&self.runs[&run].course, &self.hosts[&name]);
        let mut record = course.record_of(key);
        let id = AttemptId { run, job: key, number: record.job.attempts.len() as u32 + 1 };
        if let Some(outcome) = record.job.attempts.last_mut().and_then(|earlier| earlier.result.as_mut()) {
            // Only the last attempt's are of use, and a thousand of each would not fit a record.
            outcome.outputs.clear();
            outcome.detail.clear();
        }
        let (fence, started_at) = (self.out.head.fence + 1, self.now.wall);
        let attempt =
            Attempt { id, host: name.clone(), state: JobState::Running, fence, started_at, ..Default::default() };
        let start = match self.start_order(&attempt) {
            Ok(start) => start,
            Err(refusal) => {
                return self.end_waiting(run, key, JobState::Failed, clipped(&refusal.message, MAX_DETAIL_BYTES));
            }
        };
        if course.step(key.step).any {
            record.job.host = Some(name.clone());
        }
        (record.job.state, record.job.reason) = (JobState::Running, String::new());
        record.instance = host.record.grant.instance.clone();
        record.job.attempts.push(attempt.clone());
        self.out.head.fence = fence;
        self.note_start(&attempt);
        self.mark_started(run);
        self.save_job(record, EventKind::JobStarted, true);
        self.occupy(&attempt);
        self.order(&name, Command::Start(start));
        self.withdraw(run, key);
    }

    /// Takes the slot and the locks of a running attempt.
    pub(super) fn occupy(&mut self, attempt: &Attempt) {
        let step = self.runs[&attempt.id.run].course.step(attempt.id.job.step);
        self.locks.hold(&step.locks, attempt.id, Some(&attempt.host), attempt.started_at);
        let Some(host) = self.hosts.get_mut(&attempt.host) else { return };
        host.running.insert(attempt.id);
        host.last_fence = attempt.fence;
        if step.is_reboot() {
            self.await_reboot(attempt);
        } else if host.link == Link::Offline {
            self.arm_loss(attempt.id);
        }
    }

    /// Sends a host the orders that still hold, but no start for the attempts that it is known to have.
    pub(super) fn repeat_orders(&mut self, name: &HostName, known: &BTreeSet<AttemptId>) {
        let Some(host) = self.hosts.get(name) else { return };
        let mut commands = Vec::new();
        for id in &host.running {
            let course = &self.runs[&id.run].course;
            if course.abort(id.job.step).is_some() {
                commands.push(Command::Kill(*id));
            } else if !known.contains(id) {
                self.agenda.push(Flow::Run(id.run), Task::Resend(*id));
            }
        }
        let doomed = host.record.lingering.iter().filter(|known| known.guarded || self.strays.must_die(known.attempt));
        commands.extend(doomed.map(|known| Command::Kill(known.attempt)));
        commands.into_iter().for_each(|command| self.order(name, command));
    }

    /// Sends an attempt's start order again, unless its host has reported on it or been told to end it.
    pub(super) fn resend_start(&mut self, id: AttemptId) {
        let Some(attempt) = self.attempt(id).filter(|one| one.state == JobState::Running && one.result.is_none())
        else {
            return;
        };
        let course = &self.runs[&id.run].course;
        if course.abort(id.job.step).is_some() {
            return;
        }
        // The order is made afresh, and a secret, a right or a fact that it needs may be gone by now. The attempt may
        // well be running, so that is no cause to end it. A refusal fails it only if its host never had it.
        let quarantined = course.quarantine(id.job.step).map(|stop| Err(stop.reason.clone()));
        let start = quarantined.unwrap_or_else(|| self.start_order(attempt).map_err(|refusal| refusal.message));
        let start = start.unwrap_or_else(|reason| {
            let task = Some(link::Task::Refuse(clipped(&reason, MAX_DETAIL_BYTES)));
            Box::new(Start { attempt: id, task, ..Default::default() })
        });
        self.order(&attempt.host.clone(), Command::Start(start));
    }

    /// A host can end only an attempt that it was given. Any other report is settled and changes nothing.
    pub(super) fn report(&mut self, name: &HostName, report: Report) {
        // A gateway of the first release passes a report on as it came.
        let Report { attempt, outcome } = report.bounded();
        if self.hosts[name].running.contains(&attempt) {
            self.on_behalf_of(Culprit::Run(attempt.run), |leader| leader.settle(attempt, outcome));
        } else {
            self.late_result(name, attempt, outcome);
        }
        self.order(name, Command::Settled(attempt));
    }

    fn settle(&mut self, attempt: AttemptId, outcome: Outcome) {
        if outcome.ending == Ending::Cancelled {
            self.abandon_ssh(attempt);
        }
        if !(self.is_reboot(attempt) && self.reboot_begun(attempt, &outcome)) {
            let (state, reason) = judge(&self.runs[&attempt.run].course, attempt, &outcome);
            self.end_attempt(attempt, state, reason, Some(outcome));
        }
    }

    /// The attempt's host has just been found silent for its lease.
    pub(super) fn arm_loss(&mut self, id: AttemptId) {
        if self.is_reboot(id) {
            if self.runs[&id.run].course.abort(id.job.step).is_some() {
                self.timers.set(Timer::Reboot(id), self.now.steady);
            }
        } else if let Some((lease, patience)) = self.patience(id) {
            self.timers.set(Timer::Lose(id), self.now.steady + (patience - lease));
        }
    }

    pub(super) fn lose_to_silence(&mut self, id: AttemptId) {
        let (Some(attempt), Some((_, patience))) = (self.attempt(id), self.patience(id)) else { return };
        match self.reprieve(&self.hosts[&attempt.host]) {
            Some(due) => self.timers.set(Timer::Lose(id), due),
            None => self.lose(id, format!("no heartbeat for {}", format_duration(patience)), Duration::ZERO),
        }
    }

    /// Loses every attempt on a host whose lease may still be running.
    pub(super) fn lose_all(&mut self, name: &HostName, reason: &str) {
        let Some(host) = self.hosts.get(name) else { return };
        let ttl = host.record.grant.ttl;
        for id in host.running.clone() {
            let patience = self.patience(id).map(|(_, patience)| patience).unwrap_or_default();
            self.lose(id, reason.to_owned(), ttl + patience);
            self.seal();
        }
    }

    /// Ends a job that is waiting, for its first attempt or for a later one.
    pub(super) fn end_waiting(&mut self, run: RunId, key: JobKey, state: JobState, reason: String) {
        self.withdraw(run, key);
        let mut record = self.runs[&run].course.record_of(key);
        (record.job.state, record.job.reason) = (state, reason);
        self.save_job(record, EventKind::JobFinished, false);
        self.continue_lane(run, key);
    }

    pub(super) fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        self.runs.get(&id.run)?.course.stored(id.job)?.job.attempts.last().filter(|attempt| attempt.id == id)
    }

    /// The lease of the attempt's host, and the silence that the attempt tolerates.
    fn patience(&self, id: AttemptId) -> Option<(Duration, Duration)> {
        let lease = self.hosts.get(&self.attempt(id)?.host)?.record.grant.lease;
        Some((lease, lease.max(self.runs[&id.run].course.step(id.job.step).lost_after.unwrap_or_default())))
    }

    /// `lease_left` is how long it may yet be before the host sends TERM.
    fn lose(&mut self, id: AttemptId, reason: String, lease_left: Duration) {
        self.on_behalf_of(Culprit::Run(id.run), |leader| {
            leader.stray(id, lease_left);
            leader.end_attempt(id, JobState::Lost, reason, None);
        });
    }

    pub(super) fn end_attempt(&mut self, id: AttemptId, state: JobState, reason: String, result: Option<Outcome>) {
        let course = &self.runs[&id.run].course;
        let (step, mut record) = (course.step(id.job.step), course.record_of(id.job));
        let Some(attempt) = record.job.attempts.last_mut() else { return };
        (attempt.state, attempt.reason, attempt.result) = (state, clipped(&reason, 200), result);
        attempt.finished_at = Some(self.now.wall);
        let host = attempt.host.clone();
        (record.job.state, record.job.reason) = (state, reason);
        let pause = (!course.is_closed(id.job.step)).then(|| next_try(&mut record, step, &mut self.rng)).flatten();
        let locks = step.locks.clone();
        if let Some(pause) = pause {
            (record.job.state, record.not_before) = (JobState::Pending, self.now.steady + pause);
        }
        self.save_job(record, if pause.is_some() { EventKind::JobRetrying } else { EventKind::JobFinished }, true);

        self.timers.clear(Timer::Lose(id));
        self.timers.clear(Timer::Reboot(id));
        self.hosts.entry(host.clone()).and_modify(|host| _ = host.running.remove(&id));
        self.wake_host(&host);
        if !self.strays.is_held(id) {
            self.release_locks(&locks, id);
        }
        self.continue_lane(id.run, id.job);
    }

    fn save_job(&mut self, mut record: JobRecord, kind: EventKind, about_attempt: bool) {
        record.job.reason = clipped(&record.job.reason, MAX_REASON_BYTES);
        let Job { run, key, host, step, state, reason, timeout, attempts, .. } = &record.job;
        let job = Job {
            run: *run,
            key: *key,
            host: host.clone(),
            step: step.clone(),
            item: self.runs[run].course.item_for_event(&record),
            state: *state,
            reason: reason.clone(),
            timeout: *timeout,
            attempts: attempts.last().filter(|_| about_attempt).cloned().into_iter().collect(),
            waiting_for: None,
        };
        self.note_end(kind, &job);
        self.out.put(Record::Job(Box::new(record.clone())));
        let depth = self.runs[run].course.record.depth;
        self.out.event(self.now, Event { depth, ..job_event(kind, job) });
        if let Some(run) = self.runs.get_mut(&record.job.run) {
            run.course.keep(record);
        }
    }
}

pub(super) fn job_event(kind: EventKind, job: Job) -> Event {
    let subject = format!("{}/{}", job.run, job.host.as_ref().map_or("any", HostName::as_str));
    Event { job: Some(job), ..Event::new(kind, subject, "system") }
}

fn judge(course: &Course, id: AttemptId, outcome: &Outcome) -> (JobState, String) {
    let reason = match (outcome.ending, course.abort(id.job.step)) {
        (Ending::Cancelled, Some(stop)) if outcome.ran => return (stop.job_state(), stop.reason.clone()),
        (Ending::Cancelled, Some(stop)) => return (stop.job_state(), format!("{} before it started", stop.reason)),
        (Ending::TimedOut, _) => {
            format!("timed out after {}", format_duration(course.step(id.job.step).timeout.unwrap_or_default()))
        }
        (Ending::LeaseExpired, _) => "the host's lease ran out, so it ended this guarded job".to_owned(),
        _ if outcome.detail.is_empty() => {
            outcome.signal.map(|signal| format!("killed by signal {signal}")).unwrap_or_default()
        }
        _ => outcome.detail.clone(),
    };
    (outcome.state(), reason)
}

/// The pause before the job's next attempt, if it gets one.
fn next_try(record: &mut JobRecord, step: &Step, rng: &mut fastrand::Rng) -> Option<Duration> {
    let attempt = record.job.attempts.last()?;
    let asking =
        attempt.result.as_ref().filter(|result| (result.ending, result.exit_code) == (Ending::Exited, Some(TRY_LATER)));
    match asking.and_then(|result| result.outputs.get("retry_after")).map(|text| parse_duration(text)) {
        Some(Ok(pause)) if record.requeues < MAX_REQUEUES => {
            record.requeues += 1;
            record.job.reason = format!("it asked to be retried after {}", format_duration(pause));
            return Some(pause);
        }
        Some(Ok(_)) => record.job.reason = format!("it asked to be retried more than {MAX_REQUEUES} times"),
        Some(Err(error)) => {
            record.job.reason = clipped(&format!("its retry_after is wrong: {error}"), MAX_DETAIL_BYTES)
        }
        None => {}
    }
    let allowed = match attempt.state {
        JobState::Failed | JobState::TimedOut => step.retries,
        JobState::Lost if step.retry_lost => step.retries.max(1),
        _ => 0,
    };
    let used = attempt.id.number - 1 - record.requeues;
    let first = step.retry_delay.unwrap_or(DEFAULT_RETRY_DELAY);
    let cap = step.retry_max_delay.unwrap_or(DEFAULT_RETRY_MAX_DELAY.max(first));
    // Jitter lengthens a pause, except at the cap, where it can only shorten it.
    let pause = first.saturating_mul(1 << used.min(30)).min(cap).mul_f64(1.0 + rng.f64() / 4.0);
    let pause = if pause > cap { (cap - (pause - cap)).max(first.min(cap)) } else { pause };
    (used < allowed).then_some(pause)
}
