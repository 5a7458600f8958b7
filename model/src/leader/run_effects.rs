//! Moves runs on, and carries out what they ask of the scheduler and the catalog.

use super::Leader;
use crate::RunId;
use crate::records::{Stop, StopKind};
use crate::request::Origin;
use crate::run::{Effect, RunInput};

impl Leader {
    /// Gives a run an input, and carries out its effects.
    pub(super) fn tell_run(&mut self, id: RunId, input: RunInput) {
        for effect in self.runs.handle(&mut self.cx, &self.fleet, &mut self.catalog, id, input) {
            match effect {
                Effect::Enqueue(job) => self.scheduler.enqueue(job),
                Effect::Adopt(attempt) => self.dispatcher().adopt(&attempt),
                Effect::Abort(running) => self.dispatcher().abort(id, running),
                Effect::WakeJobs => self.scheduler.wake_run(id),
                Effect::RequestRunLock(lock) => {
                    if self.scheduler.request_run_lock(&mut self.cx, &lock) {
                        self.tell_run(id, RunInput::RunLockGranted);
                    }
                }
                Effect::WithdrawRunLock(lock) => self.scheduler.withdraw_run_lock(&mut self.cx, &lock),
                Effect::KeepRunLock(lock, since) => self.scheduler.keep_run_lock(&lock, since),
                Effect::Finished(lock) => {
                    if let Some(lock) = lock {
                        self.scheduler.release_run_lock(&mut self.cx, &lock);
                    }
                    if let Some(Origin::Rule(name)) = self.runs.retire(&mut self.cx, id) {
                        self.catalog.rules.wake(&mut self.cx, &name);
                    }
                }
            }
        }
    }

    /// A run that has run out of time says what it was waiting for, which it cannot know itself.
    pub(super) fn advance_run(&mut self, id: RunId) {
        if let Some(mut stop) = self.runs.get(id).and_then(|run| run.overdue(self.cx.now().steady)) {
            if let Some(wait) = self.view().wait_of_run(id) {
                stop.reason += &format!(", waiting for {}", wait.text);
            }
            self.tell_run(id, RunInput::Stop(stop));
        }
        self.end_if_playbook_is_over(id);
        self.tell_run(id, RunInput::Advance);
        self.end_waits_if_revoked(id);
    }

    /// A runner that is cut off may go on, and so the leader itself ends its sessions. A new leader advances every run,
    /// so this outlasts a failover.
    fn end_if_playbook_is_over(&mut self, id: RunId) {
        let execution = self.runs.get(id).map(|run| run.execution()).filter(|run| run.progress().stop.is_none());
        let play = execution.and_then(|run| run.record().mandate.play);
        if play.is_some_and(|play| self.runs.running_play(play.attempt).is_none()) {
            let stop = Stop { kind: StopKind::Cancel, reason: "its playbook has ended".into(), ..Default::default() };
            self.tell_run(id, RunInput::Stop(stop));
        }
    }

    /// A revoked user's running jobs go on, and nothing else of theirs does. A new leader advances every run, so this
    /// outlasts a failover.
    fn end_waits_if_revoked(&mut self, id: RunId) {
        let Some(run) = self.runs.get(id) else { return };
        let Err(refusal) = self.catalog.users.check_not_revoked(run.execution().record()) else { return };
        if run.gate().is_some() && run.execution().progress().stop.is_none() {
            let stop = Stop { kind: StopKind::Failures, reason: refusal.message, ..Default::default() };
            self.tell_run(id, RunInput::Stop(stop));
        }
        self.dispatcher().abort(id, Vec::new());
    }
}
