//! Reboot steps, whose attempts end by a new boot id or by their time-out, and never by silence.

use super::{Dispatcher, JobOwner, latest_attempt, live_job};
use crate::context::{Blame, Culprit, Timer};
use crate::fleet::{Connection, HostEntry};
use crate::job::{JobChange, JobKind};
use crate::limits::DEFAULT_REBOOT_TIMEOUT;
use crate::link::Command;
use crate::syntax::format_duration;
use crate::{Attempt, AttemptId, Ending, HostName, JobState, Outcome};

impl<J: JobOwner> Dispatcher<'_, J> {
    /// The host is back with a new boot id.
    pub fn finish_reboots(&mut self, name: &HostName) {
        for id in self.running_on(name) {
            if !self.is_reboot(id) {
                continue;
            }
            let reported =
                latest_attempt(&self.jobs, id).and_then(|attempt| attempt.result.clone()).unwrap_or_default();
            let (ending, detail) = (Ending::Exited, String::new());
            let outcome = Outcome { ending, detail, ran: true, exit_code: Some(0), signal: None, ..reported };
            self.on_behalf_of(Culprit::Run(id.run), |dispatcher| {
                dispatcher.end_attempt(id, JobState::Succeeded, String::new(), Some(outcome));
            });
            self.cx.seal();
        }
    }

    /// Its time is up, or its run has been stopped.
    pub fn give_up_reboot(&mut self, id: AttemptId) {
        let Some(Attempt { host, result, .. }) = latest_attempt(&self.jobs, id).cloned() else { return };
        let info = live_job(&self.jobs, id.run, id.job);
        let (state, reason) = match info.abort {
            Some(stop) => (stop.job_state(), format!("{}; the host may still reboot", stop.reason)),
            None => {
                let timeout = format_duration(info.options.timeout.unwrap_or(DEFAULT_REBOOT_TIMEOUT));
                (JobState::TimedOut, format!("the host did not come back with a new boot id in {timeout}"))
            }
        };
        if result.is_none() {
            // The command may be running, so its host must end it, now or on its return.
            let connection = self.fleet.get(&host).map_or(Connection::Offline, HostEntry::connection);
            if connection == Connection::Attached {
                self.fleet.order(self.cx, &host, Command::Kill(id));
            }
            // As after any cancel, the host's word or its silence ends the attempt.
            if info.abort.is_some() && connection != Connection::Offline {
                return;
            }
            self.track_lost(id, &reason, self.cx.config.lease);
        }
        self.end_attempt(id, state, reason, result);
    }

    pub(super) fn is_reboot(&self, id: AttemptId) -> bool {
        live_job(&self.jobs, id.run, id.job).options.kind == JobKind::Reboot
    }

    pub(super) fn await_reboot(&mut self, attempt: &Attempt) {
        let (info, now) = (live_job(&self.jobs, attempt.id.run, attempt.id.job), self.cx.now());
        let timeout = info.options.timeout.unwrap_or(DEFAULT_REBOOT_TIMEOUT);
        // A new leader has only the wall clock to tell how much of the time has passed. That may be wrong, or the host
        // may have been back long ago with no leader to tell, so the host gets a lease at least.
        let left = timeout.saturating_sub(now.wall.since(attempt.started_at)).max(timeout.min(self.cx.config.lease));
        self.cx
            .timers
            .set(Timer::Reboot(attempt.id), if info.abort.is_some() { now.steady } else { now.steady + left });
    }

    /// Keeps the result of a command that may have begun a reboot, and goes on waiting. False if it cannot have.
    pub(super) fn note_reboot_begun(&mut self, id: AttemptId, outcome: &Outcome) -> bool {
        // The shutdown may well kill the command, or its supervisor.
        let was_killed =
            outcome.ending == Ending::Unknown || (outcome.ending == Ending::Exited && outcome.signal.is_some());
        let info = live_job(&self.jobs, id.run, id.job);
        let has_begun = info.abort.is_none() && (was_killed || outcome.state() == JobState::Succeeded);
        let Some(mut record) = info.record.filter(|_| has_begun).cloned() else { return false };
        // The agent will forget the attempt, so only this result keeps its order from being sent again.
        if let Some(attempt) = record.job.attempts.last_mut() {
            attempt.result = Some(outcome.clone());
        }
        self.jobs.job_changed(self.cx, self.fleet, record, JobChange::Reported);
        true
    }
}
