//! Loses the attempts of hosts that are gone, and keeps track of those that may still be alive: the locks that they
//! keep, and their late results.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Dispatcher, JobOwner, Scheduler, latest_attempt, live_job};
use crate::admission::clipped;
use crate::context::{Blame, Culprit, LeaderContext, Timer};
use crate::fleet::Fleet;
use crate::job::{JobKind, JobOptions, MAX_ATTEMPT_REASON_BYTES, job_event};
use crate::limits::MARGIN;
use crate::link::{Command, Known};
use crate::records::{JobRecord, Key, LateResult, LostAttempt, Record};
use crate::syntax::format_duration;
use crate::{Attempt, AttemptId, Ending, EventKind, HostName, Job, JobState, Outcome, RunId};

#[derive(Default)]
pub(super) struct LostAttempts {
    all: BTreeMap<AttemptId, LostAttempt>,
    by_host: BTreeSet<(HostName, AttemptId)>,
}

impl LostAttempts {
    pub fn get(&self, id: AttemptId) -> Option<&LostAttempt> {
        self.all.get(&id)
    }

    /// Whether it is guarded and may not be dead yet.
    pub fn is_held(&self, id: AttemptId) -> bool {
        self.get(id).is_some_and(|lost| !lost.hold.is_zero())
    }

    /// The attempt, unless its host has reported on it, has come back without it, or has rebooted since.
    pub fn maybe_alive(&self, fleet: &Fleet, id: AttemptId) -> Option<&LostAttempt> {
        self.get(id).filter(|lost| {
            let attached = fleet.get(&lost.host).map(|host| host.record()).filter(|record| record.online);
            attached.is_none_or(|record| record.grant.instance.boot == lost.instance.boot)
        })
    }

    pub fn must_die(&self, id: AttemptId) -> bool {
        self.get(id).is_some_and(|lost| lost.kill)
    }

    pub fn len(&self) -> usize {
        self.all.len().max(self.by_host.len())
    }

    pub fn any_of(&self, run: RunId) -> bool {
        self.all.range(AttemptId::all_of(run)).next().is_some()
    }

    fn on_host(&self, name: &HostName) -> impl Iterator<Item = &LostAttempt> {
        let from_host = self.by_host.range((name.clone(), AttemptId::default())..);
        from_host.take_while(move |(host, _)| host == name).map(|(_, id)| &self.all[id])
    }
}

impl Scheduler {
    /// Takes in a lost attempt that is stored already. A new leader cannot tell how much of its hold has passed, so it
    /// waits all of it again.
    pub fn load_lost(&mut self, cx: &mut LeaderContext, lost: LostAttempt) {
        let mut due = lost.forget;
        if !lost.hold.is_zero() {
            self.locks.hold(&lost.locks, lost.attempt, Some(&lost.host), lost.started_at);
            due = cx.now().steady + lost.hold;
        }
        cx.timers.set(Timer::LostAttempt(lost.attempt), due);
        self.lost.by_host.insert((lost.host.clone(), lost.attempt));
        self.lost.all.insert(lost.attempt, lost);
    }

    /// Takes over an attempt of a run that was written off. It is lost as if its host had been revoked, so its locks
    /// are held until it is surely dead.
    pub fn adopt_written_off(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &mut Fleet,
        attempt: &Attempt,
        record: &JobRecord,
        options: &JobOptions,
    ) {
        let grant = fleet.get(&attempt.host).map(|host| host.record().grant.clone()).unwrap_or_default();
        let lease_left = grant.ttl + grant.lease.max(options.lost_after);
        self.save_lost(cx, lost_attempt(cx, attempt, record, &attempt.reason, options, lease_left));
        // The host is told to end a guarded attempt that lingers as soon as its controller links.
        fleet.add_lingering(
            cx,
            &attempt.host,
            Known { attempt: attempt.id, running: true, guarded: options.is_guarded },
        );
    }

    /// The attempt is dead by now if it is guarded, so its locks and its job's retry may go ahead. It is forgotten once
    /// no result is expected any more.
    pub fn release_lost(&mut self, cx: &mut LeaderContext, id: AttemptId) {
        let Some(mut lost) = self.lost.all.remove(&id) else { return };
        lost.hold = Duration::ZERO;
        let woken = self.locks.release(&std::mem::take(&mut lost.locks), id);
        self.queue.wake_all(woken);
        self.queue.wake_job(id.run, id.job);
        self.queue.wake_undoing(id);
        if cx.now().steady < lost.forget {
            self.save_lost(cx, lost);
        } else {
            cx.timers.clear(Timer::LostAttempt(id));
            self.lost.by_host.remove(&(lost.host, id));
            cx.delete(Key::LostAttempt(id));
        }
    }

    /// Makes the hosts of a run's lost attempts end them, now or on their return.
    pub fn kill_lost(&mut self, cx: &mut LeaderContext, fleet: &Fleet, run: RunId) {
        for (id, lost) in self.lost.all.range_mut(AttemptId::all_of(run)).filter(|(_, lost)| !lost.kill) {
            lost.kill = true;
            cx.put(Record::LostAttempt(Box::new(lost.clone())));
            let mut lingering = fleet.get(&lost.host).into_iter().flat_map(|host| &host.record().lingering);
            if lingering.any(|known| known.attempt == *id) {
                fleet.order(cx, &lost.host, Command::Kill(*id));
            }
            cx.seal();
        }
    }

    fn save_lost(&mut self, cx: &mut LeaderContext, lost: LostAttempt) {
        cx.put(Record::LostAttempt(Box::new(lost.clone())));
        self.load_lost(cx, lost);
    }

    /// No result will come. Unless the attempt is known to be dead, its locks are still held for their full time.
    fn stop_expecting(&mut self, cx: &mut LeaderContext, id: AttemptId, is_dead: bool) {
        let Some(lost) = self.lost.all.get_mut(&id) else { return };
        lost.forget = cx.now().steady;
        if is_dead || lost.hold.is_zero() {
            self.release_lost(cx, id);
        } else {
            cx.put(Record::LostAttempt(Box::new(lost.clone())));
        }
    }
}

impl<J: JobOwner> Dispatcher<'_, J> {
    /// The host has been silent for its lease. Each of its attempts is lost once its own `lost_after` has passed too.
    pub fn host_fell_silent(&mut self, name: &HostName) {
        self.host_changed(name);
        for id in self.running_on(name) {
            self.arm_loss(id);
        }
    }

    /// The timer that [`Dispatcher::host_fell_silent`] set has fired.
    pub fn lose_to_silence(&mut self, id: AttemptId) {
        let Some(attempt) = latest_attempt(&self.jobs, id) else { return };
        let Some((_, tolerated)) = self.silences(id) else { return };
        match self.fleet.failover_grace(self.cx, &attempt.host) {
            Some(due) => self.cx.timers.set(Timer::LoseAttempt(id), due),
            None => self.lose(id, format!("no heartbeat for {}", format_duration(tolerated)), Duration::ZERO),
        }
    }

    /// Loses every attempt on a host whose lease may still be running.
    pub fn lose_all(&mut self, name: &HostName, reason: &str) {
        let Some(ttl) = self.fleet.get(name).map(|host| host.record().grant.ttl) else { return };
        for id in self.running_on(name) {
            let tolerated = self.silences(id).map(|(_, tolerated)| tolerated).unwrap_or_default();
            self.lose(id, reason.to_owned(), ttl + tolerated);
            self.cx.seal();
        }
    }

    /// Stops expecting results for a host's lost attempts, except for those that it knows.
    pub fn dismiss_lost(&mut self, name: &HostName, known: &BTreeSet<AttemptId>) {
        for lost in self.state.lost.on_host(name) {
            self.state.queue.wake_undoing(lost.attempt);
        }
        // Another instance cannot speak for the one that has the attempt, which may yet come back and have to kill it.
        let reporter = self.fleet.get(name).map(|host| &host.record().grant.instance);
        let is_gone = |lost: &&LostAttempt| {
            !known.contains(&lost.attempt) && reporter.is_none_or(|reporter| *reporter == lost.instance)
        };
        for id in Vec::from_iter(self.state.lost.on_host(name).filter(is_gone).map(|lost| lost.attempt)) {
            self.state.stop_expecting(self.cx, id, false);
            self.cx.seal();
        }
    }

    /// The attempt's host has just been found silent for its lease.
    pub(super) fn arm_loss(&mut self, id: AttemptId) {
        let now = self.cx.now().steady;
        if self.is_reboot(id) {
            // A rebooting host is expected to be silent. Only a stop that was waiting for its word ends the attempt.
            if live_job(&self.jobs, id.run, id.job).abort.is_some() {
                self.cx.timers.set(Timer::Reboot(id), now);
            }
        } else if let Some((lease, tolerated)) = self.silences(id) {
            self.cx.timers.set(Timer::LoseAttempt(id), now + (tolerated - lease));
        }
    }

    /// Records that a running attempt is about to end without its host's word. `lease_left` is how long it may yet be
    /// before the host sends it TERM.
    pub(super) fn track_lost(&mut self, id: AttemptId, reason: &str, lease_left: Duration) {
        let info = live_job(&self.jobs, id.run, id.job);
        let (Some(attempt), Some(record)) = (latest_attempt(&self.jobs, id), info.record) else { return };
        let mut lost = lost_attempt(self.cx, attempt, record, reason, info.options, lease_left);
        lost.reboot = info.options.kind == JobKind::Reboot;
        // A restore stops runs too, but asks for nothing to be killed.
        let is_cancelled = info.abort.is_some_and(|stop| stop.job_state() != JobState::Lost);
        lost.kill |= is_cancelled || lost.reboot;
        self.state.save_lost(self.cx, lost);
    }

    /// A host has reported on an attempt that it does not have a slot for any more.
    pub(super) fn late_result(&mut self, name: &HostName, id: AttemptId, outcome: Outcome) {
        if self.fleet.remove_lingering(self.cx, name, id) {
            self.offer_slot(name);
        }
        let (Some(host), now) = (self.fleet.get(name), self.cx.now()) else { return };
        let Some(lost) = self.state.lost.get(id).filter(|lost| lost.host == *name && now.steady < lost.forget) else {
            return;
        };
        // A clone has a copy of the journal too. Only the instance that ran the attempt can say that it is dead, and
        // that one may yet return with the real result, or have to be told of a cancel.
        let reporter = host.record().grant.instance.clone();
        let is_dead = lost.instance == reporter;
        let is_conclusive = is_dead || outcome.ending != Ending::Unknown;
        // An agent repeats its report until it is answered, and its controller may have reported for it too.
        if !is_conclusive && lost.reported_by.as_ref() == Some(&reporter) {
            return;
        }
        if !lost.reboot {
            let job = job_with_late_result(lost, outcome.clone());
            let late = LateResult { attempt: id, outcome, reported_at: now.wall };
            self.jobs.late_result(self.cx, self.fleet, &late);
            self.cx.put(Record::Late(Box::new(late)));
            self.cx.event(job_event(EventKind::JobLateResult, job));
        }
        if is_conclusive {
            self.state.stop_expecting(self.cx, id, is_dead);
        } else if let Some(lost) = self.state.lost.all.get_mut(&id) {
            lost.reported_by = Some(reporter);
            self.cx.put(Record::LostAttempt(Box::new(lost.clone())));
        }
    }

    /// The lease of the attempt's host, and the silence that the attempt tolerates, which is at least that.
    fn silences(&self, id: AttemptId) -> Option<(Duration, Duration)> {
        let lease = self.fleet.get(&latest_attempt(&self.jobs, id)?.host)?.record().grant.lease;
        Some((lease, lease.max(live_job(&self.jobs, id.run, id.job).options.lost_after)))
    }

    fn lose(&mut self, id: AttemptId, reason: String, lease_left: Duration) {
        self.on_behalf_of(Culprit::Run(id.run), |dispatcher| {
            dispatcher.track_lost(id, &reason, lease_left);
            dispatcher.end_attempt(id, JobState::Lost, reason, None);
        });
    }
}

/// A guarded attempt gets TERM when its host's lease runs out, and KILL after its grace. It is held until then.
fn lost_attempt(
    cx: &LeaderContext,
    attempt: &Attempt,
    record: &JobRecord,
    reason: &str,
    options: &JobOptions,
    lease_left: Duration,
) -> LostAttempt {
    LostAttempt {
        attempt: attempt.id,
        host: attempt.host.clone(),
        instance: record.instance.clone(),
        step: options.step.clone(),
        stage: record.job.stage.clone(),
        phase: record.job.phase,
        fence: attempt.fence,
        started_at: attempt.started_at,
        lost_at: Some(cx.now().wall),
        reason: clipped(reason, MAX_ATTEMPT_REASON_BYTES),
        locks: options.locks.clone(),
        hold: if options.is_guarded { lease_left + options.grace + MARGIN } else { Duration::ZERO },
        kill: options.is_guarded,
        reboot: false,
        forget: cx.now().steady + cx.config.retain,
        reported_by: None,
    }
}

/// The job as the event of a late result shows it. Its run may be gone, so all comes from the lost attempt's record.
fn job_with_late_result(lost: &LostAttempt, outcome: Outcome) -> Job {
    let attempt = Attempt {
        id: lost.attempt,
        host: lost.host.clone(),
        state: JobState::Lost,
        reason: lost.reason.clone(),
        fence: lost.fence,
        started_at: lost.started_at,
        finished_at: lost.lost_at,
        result: None,
        late_result: Some(outcome),
    };
    Job {
        run: lost.attempt.run,
        key: lost.attempt.job,
        host: Some(lost.host.clone()),
        step: lost.step.clone(),
        stage: lost.stage.clone(),
        phase: lost.phase,
        state: JobState::Lost,
        attempts: vec![attempt],
        ..Default::default()
    }
}
