//! Reboot steps, whose attempts end by a new boot id or by their time-out, and never by silence.

use super::Leader;
use super::hosts::Link;
use super::quarantine::Culprit;
use super::timers::Timer;
use crate::limits::DEFAULT_REBOOT_TIMEOUT;
use crate::link::Command;
use crate::records::Record;
use crate::syntax::format_duration;
use crate::{Attempt, AttemptId, Ending, HostName, JobState, Outcome};

impl Leader {
    pub(super) fn is_reboot(&self, id: AttemptId) -> bool {
        self.runs[&id.run].course.step(id.job.step).is_reboot()
    }

    pub(super) fn await_reboot(&mut self, attempt: &Attempt) {
        let timeout =
            self.runs[&attempt.id.run].course.step(attempt.id.job.step).timeout.unwrap_or(DEFAULT_REBOOT_TIMEOUT);
        // Under a new leader the host gets a lease at least, whatever the wall clock says.
        let left = timeout.saturating_sub(self.now.wall.since(attempt.started_at)).max(timeout.min(self.config.lease));
        let stopped = self.runs[&attempt.id.run].course.abort(attempt.id.job.step).is_some();
        self.timers.set(Timer::Reboot(attempt.id), if stopped { self.now.steady } else { self.now.steady + left });
    }

    /// Keeps the result of a command that may have begun a reboot, and goes on waiting. False if it cannot have.
    pub(super) fn reboot_begun(&mut self, id: AttemptId, outcome: &Outcome) -> bool {
        // The shutdown may well kill the command, or its supervisor.
        let killed =
            outcome.ending == Ending::Unknown || (outcome.ending == Ending::Exited && outcome.signal.is_some());
        let Some(course) = self.runs.get_mut(&id.run).map(|run| &mut run.course) else { return false };
        let begun = course.abort(id.job.step).is_none() && (killed || outcome.state() == JobState::Succeeded);
        let Some(mut record) = course.stored(id.job).filter(|_| begun).cloned() else { return false };
        // The agent will forget the attempt, so only this keeps its order from being sent again.
        record.job.attempts.last_mut().into_iter().for_each(|attempt| attempt.result = Some(outcome.clone()));
        self.out.put(Record::Job(Box::new(record.clone())));
        course.keep(record);
        true
    }

    /// The host is back with a new boot id.
    pub(super) fn finish_reboots(&mut self, name: &HostName) {
        let running = self.hosts.get(name).into_iter().flat_map(|host| &host.running).copied();
        for id in running.filter(|id| self.is_reboot(*id)).collect::<Vec<_>>() {
            let reported = self.attempt(id).and_then(|attempt| attempt.result.clone()).unwrap_or_default();
            let (ending, detail) = (Ending::Exited, String::new());
            let outcome = Outcome { ending, detail, ran: true, exit_code: Some(0), signal: None, ..reported };
            let finish =
                |leader: &mut Leader| leader.end_attempt(id, JobState::Succeeded, String::new(), Some(outcome));
            self.on_behalf_of(Culprit::Run(id.run), finish);
            self.seal();
        }
    }

    /// Its time is up, or its run has been stopped.
    pub(super) fn give_up_reboot(&mut self, id: AttemptId) {
        let Some(Attempt { host, result, .. }) = self.attempt(id).cloned() else { return };
        let course = &self.runs[&id.run].course;
        let timeout = course.step(id.job.step).timeout.unwrap_or(DEFAULT_REBOOT_TIMEOUT);
        let (state, reason) = match course.abort(id.job.step) {
            Some(stop) => (stop.job_state(), format!("{}; the host may still reboot", stop.reason)),
            None => (
                JobState::TimedOut,
                format!("the host did not come back with a new boot id in {}", format_duration(timeout)),
            ),
        };
        if result.is_none() {
            // The command may be running, so its host must end it, now or on its return.
            let (stopped, link) = (course.abort(id.job.step).is_some(), self.hosts.get(&host).map(|host| &host.link));
            let can_answer = link.is_some_and(|link| *link != Link::Offline);
            if link == Some(&Link::Attached) {
                self.order(&host, Command::Kill(id));
            }
            // As after any cancel, the host's word or its silence ends the attempt.
            if stopped && can_answer {
                return;
            }
            self.stray(id, self.config.lease);
        }
        self.end_attempt(id, state, reason, result);
    }
}
