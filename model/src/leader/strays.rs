//! Lost attempts that may still be alive: the locks that they keep, and their late results.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Leader;
use super::attempts::job_event;
use super::timers::Timer;
use crate::limits::MARGIN;
use crate::link::Command;
use crate::records::{Key, LateResult, Record, Stray};
use crate::{Attempt, AttemptId, Ending, EventKind, HostName, Job, JobState, Outcome, RunId};

#[derive(Default)]
pub(super) struct Strays {
    all: BTreeMap<AttemptId, Stray>,
    by_host: BTreeSet<(HostName, AttemptId)>,
}

impl Strays {
    pub fn get(&self, id: AttemptId) -> Option<&Stray> {
        self.all.get(&id)
    }

    /// Whether it is guarded and may not be dead yet.
    pub fn is_held(&self, id: AttemptId) -> bool {
        self.get(id).is_some_and(|stray| !stray.hold.is_zero())
    }

    pub fn must_die(&self, id: AttemptId) -> bool {
        self.get(id).is_some_and(|stray| stray.kill)
    }

    pub fn len(&self) -> usize {
        self.all.len().max(self.by_host.len())
    }

    pub fn any_of(&self, run: RunId) -> bool {
        self.all.range(AttemptId::all_of(run)).next().is_some()
    }
}

impl Leader {
    /// Records that a running attempt is about to be lost.
    pub(super) fn stray(&mut self, id: AttemptId, lease_left: Duration) {
        let course = &self.runs[&id.run].course;
        let (Some(attempt), Some(record), step) = (self.attempt(id), course.stored(id.job), course.step(id.job.step))
        else {
            return;
        };
        let cancelled = course.abort(id.job.step).is_some_and(|stop| stop.job_state() != JobState::Lost);
        let stray = Stray {
            attempt: id,
            host: attempt.host.clone(),
            instance: record.instance.clone(),
            step: step.id.clone(),
            started_at: attempt.started_at,
            locks: step.locks.clone(),
            hold: if step.is_guarded() { lease_left + step.grace() + MARGIN } else { Duration::ZERO },
            kill: cancelled || step.is_guarded() || step.is_reboot(),
            reboot: step.is_reboot(),
            forget: self.now.steady + self.config.retain,
        };
        self.out.put(Record::Stray(Box::new(stray.clone())));
        self.keep_stray(stray);
    }

    pub(super) fn keep_stray(&mut self, stray: Stray) {
        let held = !stray.hold.is_zero();
        if held {
            self.locks.hold(&stray.locks, stray.attempt, Some(&stray.host), stray.started_at);
        }
        self.timers.set(Timer::Stray(stray.attempt), if held { self.now.steady + stray.hold } else { stray.forget });
        self.strays.by_host.insert((stray.host.clone(), stray.attempt));
        self.strays.all.insert(stray.attempt, stray);
    }

    /// The attempt is dead if it is guarded, so its locks and its job's retry may go ahead.
    pub(super) fn release_stray(&mut self, id: AttemptId) {
        let Some(mut stray) = self.strays.all.remove(&id) else { return };
        stray.hold = Duration::ZERO;
        self.release_locks(&std::mem::take(&mut stray.locks), id);
        self.queue.wake_job(id.run, id.job);
        if self.now.steady < stray.forget {
            self.out.put(Record::Stray(Box::new(stray.clone())));
            self.keep_stray(stray);
        } else {
            self.timers.clear(Timer::Stray(id));
            self.strays.by_host.remove(&(stray.host, id));
            self.out.delete(Key::Stray(id));
        }
    }

    pub(super) fn late_result(&mut self, name: &HostName, id: AttemptId, outcome: Outcome) {
        let Some(host) = self.hosts.get_mut(name) else { return };
        let reporter = host.record.grant.instance.clone();
        if host.record.lingering.extract_if(.., |known| known.attempt == id).count() > 0 {
            self.save_host(name, None);
            self.wake_host(name);
        }
        let now = self.now;
        let Some(stray) = self.strays.get(id).filter(|stray| stray.host == *name && now.steady < stray.forget) else {
            return;
        };
        // A clone has a copy of the journal too. Only the instance that ran the attempt can say that it is dead, and
        // that one may yet return with the real result, or have to be told of a cancel.
        let dead = stray.instance == reporter;
        let conclusive = dead || outcome.ending != Ending::Unknown;
        let (host, state, late_result) = (name.clone(), JobState::Lost, Some(outcome.clone()));
        let attempt = Attempt { id, host, state, started_at: stray.started_at, late_result, ..Default::default() };
        let (host, step) = (Some(name.clone()), stray.step.clone());
        let job = Job { run: id.run, key: id.job, host, step, state, attempts: vec![attempt], ..Default::default() };

        if !stray.reboot {
            self.out.put(Record::Late(Box::new(LateResult { attempt: id, outcome, reported_at: now.wall })));
            self.out.event(now, job_event(EventKind::JobLateResult, job));
        }
        if conclusive {
            self.stop_expecting(id, dead);
        }
    }

    /// Stops expecting results for a host's strays, but for those that it knows.
    pub(super) fn dismiss_strays(&mut self, name: &HostName, known: &BTreeSet<AttemptId>) {
        let of_host =
            self.strays.by_host.range((name.clone(), AttemptId::default())..).take_while(|(host, _)| host == name);
        let reporter = self.hosts.get(name).map(|host| &host.record.grant.instance);
        // Another instance cannot speak for the one that has the attempt, which may yet come back and have to kill it.
        let absent = |id: &AttemptId| {
            !known.contains(id) && reporter.is_none_or(|reporter| *reporter == self.strays.all[id].instance)
        };
        for id in of_host.map(|(_, id)| *id).filter(absent).collect::<Vec<_>>() {
            self.stop_expecting(id, false);
            self.seal();
        }
    }

    /// Makes the hosts of a run's lost attempts end them, now or on their return.
    pub(super) fn doom_strays(&mut self, run: RunId) {
        let spared =
            self.strays.all.range_mut(AttemptId::all_of(run)).map(|(_, stray)| stray).filter(|stray| !stray.kill);
        let doomed = spared.map(|stray| {
            stray.kill = true;
            stray.clone()
        });
        for stray in doomed.collect::<Vec<_>>() {
            let (host, id) = (stray.host.clone(), stray.attempt);
            self.out.put(Record::Stray(Box::new(stray)));
            if self.hosts.get(&host).is_some_and(|host| host.record.lingering.iter().any(|known| known.attempt == id)) {
                self.order(&host, Command::Kill(id));
            }
            self.seal();
        }
    }

    fn stop_expecting(&mut self, id: AttemptId, dead: bool) {
        let Some(stray) = self.strays.all.get_mut(&id) else { return };
        stray.forget = self.now.steady;
        if dead || stray.hold.is_zero() {
            self.release_stray(id);
        } else {
            self.out.put(Record::Stray(Box::new(stray.clone())));
        }
    }
}
