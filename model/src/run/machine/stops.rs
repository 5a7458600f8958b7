//! Halts a run before its end: by a cancel, a pause, or a limit on its time.

use super::{Effect, RunMachine, Turn};
use crate::admission::clipped;
use crate::job::JobKind;
use crate::limits::MAX_REASON_BYTES;
use crate::records::{Stop, StopKind};
use crate::run::Execution;
use crate::syntax::format_duration;
use crate::{EventKind, Moment, Phase};

impl Turn<'_> {
    pub(super) fn cancel(&mut self, user: &str, after_batch: bool, request: u64) {
        let execution = &self.run.execution;
        let earlier = execution.progress.stop.as_ref();
        // A second cancel ends the clean-up, so a client's repeat of the first must not be taken for one.
        let is_repeat = request != 0 && earlier.is_some_and(|stop| stop.request == request);
        let is_needless =
            if after_batch { earlier.is_some() } else { execution.live_parts().all(|(_, is_aborted)| is_aborted) };
        if is_repeat || is_needless {
            return;
        }
        let (kind, when) = match after_batch {
            true => (StopKind::AfterBatch, " after a batch".to_owned()),
            false => (StopKind::Cancel, execution.during()),
        };
        // Rollbacks and clean-up steps run after a cancel, so only a cancel that finds them running ends them.
        let stop =
            Stop { kind, reason: format!("cancelled by {user}{when}"), cleanup: execution.is_cleaning_up(), request };
        for stage in execution.plan.stage_indexes().filter(|_| !after_batch) {
            self.stop_rollback(stage, &stop);
        }
        self.stop(stop, &format!("user/{user}"));
    }

    pub(super) fn pause(&mut self, user: String, paused: bool) {
        let paused_by = &mut self.run.execution.progress.paused_by;
        if paused_by.is_some() == paused {
            return;
        }
        let source = format!("user/{user}");
        *paused_by = paused.then_some(user);
        self.is_dirty = true;
        self.run.announce(self.cx, if paused { EventKind::RunPaused } else { EventKind::RunResumed }, &source);
        self.cx.ready.advance_now(self.run.id());
    }

    /// Commits the intent to stop. Each job then ends in a transition of its own, however many there are.
    pub(super) fn stop(&mut self, stop: Stop, source: &str) {
        self.run.execution.progress.stop = Some(Stop { reason: clipped(&stop.reason, MAX_REASON_BYTES), ..stop });
        self.is_dirty = true;
        self.run.announce(self.cx, EventKind::RunStopping, source);
        self.cx.ready.advance_now(self.run.id());
        self.end_aborted_jobs();
        if self.run.execution.abort().is_some() || self.run.execution.is_unopened() {
            self.withdraw_all();
        }
    }

    pub(super) fn end_aborted_jobs(&mut self) {
        let execution = &self.run.execution;
        if execution.is_aborted() {
            let aborted = execution.running().filter(|attempt| execution.abort_of(attempt.id.job.step).is_some());
            self.effects.push(Effect::Abort(aborted.map(|attempt| (attempt.host.clone(), attempt.id)).collect()));
        }
    }
}

impl RunMachine {
    /// The stop that applies if the run's time is up.
    pub fn overdue(&self, now: Moment) -> Option<Stop> {
        self.time_limit().filter(|(due, _)| now >= *due).map(|(_, stop)| stop)
    }

    /// When the run as a whole runs out of time, and the stop that then applies.
    pub(super) fn time_limit(&self) -> Option<(Moment, Stop)> {
        let execution = &self.execution;
        let Execution { record, plan, progress, .. } = execution;
        let stop = |reason, cleanup| Stop { kind: StopKind::Timeout, reason, cleanup, request: 0 };
        // Once the first step is open, each of its jobs expires by itself.
        let expiry = (plan.expire.filter(|_| progress.stop.is_none() && execution.is_unopened())).and_then(|after| {
            Some((
                execution.expires_at(record.submitted, after)?,
                stop(format!("expired after {}", format_duration(after)), false),
            ))
        });
        // A rollback has a time limit of its own.
        let is_timed = || execution.live_parts().any(|(phase, is_aborted)| phase != Phase::Rollback && !is_aborted);
        let timeout = plan.timeout.zip(progress.cleared).filter(|_| !plan.is_rollback && is_timed()).and_then(
            |(after, cleared)| {
                // Clean-up must be able to run after a time-out, and must not hang the run either. So each of its steps
                // gets as long again.
                let is_cleaning_up = execution.is_cleaning_up();
                let began = if is_cleaning_up { progress.opened.unwrap_or(cleared + after) } else { cleared };
                let reason = format!("the run timed out after {}{}", format_duration(after), execution.during());
                Some((execution.time_out_at(began, after)?, stop(reason, is_cleaning_up)))
            },
        );
        expiry.into_iter().chain(timeout).min_by_key(|(due, _)| *due)
    }
}

impl Execution {
    /// When work that has waited since `since` expires. A session's `expire` is its client's patience with a host, which
    /// is far too short for an approval, so it stands still meanwhile.
    pub(super) fn expires_at(&self, since: Moment, after: std::time::Duration) -> Option<Moment> {
        let is_session = self.plan.step(0).options.kind == JobKind::Session;
        if is_session { self.time_out_at(since, after) } else { Some(since + after) }
    }
}
