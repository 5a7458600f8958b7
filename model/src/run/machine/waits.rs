//! Ends the jobs of `wait` and `approve` steps, which need no host and never come to the scheduler.

use super::{Gate, Turn};
use crate::api::rule::Trigger;
use crate::context::cost;
use crate::job::JobChange;
use crate::records::StopKind;
use crate::run::progress::{Cursor, Track};
use crate::syntax::format_duration;
use crate::{Action, JobKey, JobState, Moment, Phase, Refusal, WaitFor};

/// A `wait` job whose condition has been found to hold.
pub(super) struct Waiting {
    /// The tags of the events that it waits for, or empty.
    pub tags: String,
    /// Names the latest event for which its condition could not be evaluated.
    last_error: Option<String>,
}

impl Turn<'_> {
    /// Ends a track's current step if that is a `wait` whose time or event has come. Otherwise it becomes the track's gate.
    pub(super) fn poll_wait(&mut self, track: Track) {
        let execution = &self.run.execution;
        let Cursor { batch, step, opened } = execution.cursor(track);
        let is_open = execution.definition(step).is_wait() && self.run.track(track).busy_lanes == Some(1);
        let Some(opened) = opened.filter(|_| is_open) else { return };
        let (key, action) = (JobKey { batch, step, lane: 0, item: 0 }, execution.definition(step).action.clone());
        let ending = self.reason_to_end(key).or_else(|| {
            let found = match &action {
                Action::Approve(approvers) => self.poll_approval(track, key, approvers),
                Action::Wait(wait) => {
                    let due = opened + wait.duration;
                    self.run.track_mut(track).gate =
                        Some(if wait.event.is_empty() { Gate::Sleep(due) } else { Gate::Event(due) });
                    self.look(track, key, wait, due)
                }
                _ => unreachable!("only those two kinds of step wait"),
            };
            found.unwrap_or_else(|refusal| Some((JobState::Failed, refusal.message)))
        });
        // The job gets no record, like any that was not reached, so that a retry does not take it for done.
        if ending.is_none() && self.is_needless(track, key) {
            self.stop_waiting(track);
            return self.withdraw_request_of(key);
        }
        let Some((state, reason)) = ending else { return };
        self.stop_waiting(track);
        let mut record = self.run.execution.record_of(key);
        (record.job.state, record.job.reason) = (state, reason);
        self.store_job(record, JobChange::Dropped);
        self.seal();
        self.withdraw_request_of(key);
    }

    fn stop_waiting(&mut self, track: Track) {
        self.surroundings.listeners.remove((self.run.id(), track));
        let track = self.run.track_mut(track);
        (track.waiting, track.gate, track.busy_lanes) = (None, None, Some(0));
    }

    /// Why the job ends, whatever it waits for.
    fn reason_to_end(&self, key: JobKey) -> Option<(JobState, String)> {
        let execution = &self.run.execution;
        if let Some(stop) = execution.abort_of(key.step) {
            return Some((stop.job_state(), stop.reason.clone()));
        }
        if let Some(stop) = execution.quarantine_of(key.step) {
            return Some((JobState::Failed, stop.reason.clone()));
        }
        let refusal = self.surroundings.catalog.users.check_not_revoked(&execution.record).err()?;
        Some((JobState::Failed, refusal.message))
    }

    /// After a failure a batch is finished only so that no host is left half done. A wait that no job follows would just
    /// put the rollback off.
    fn is_needless(&self, track: Track, key: JobKey) -> bool {
        let execution = &self.run.execution;
        let is_last =
            |stage| (key.step..execution.plan.stage(stage).steps.end).all(|step| execution.definition(step).is_wait());
        execution.progress.stop.as_ref().is_some_and(|stop| stop.kind == StopKind::Failures)
            && execution.plan.step(key.step).phase == Phase::Steps
            && track.is_some_and(is_last)
    }

    /// None if the job goes on waiting.
    fn look(
        &mut self,
        track: Track,
        key: JobKey,
        wait: &WaitFor,
        due: Moment,
    ) -> Result<Option<(JobState, String)>, Refusal> {
        if self.cx.config.safe_mode {
            return Ok(None);
        }
        if self.run.track(track).waiting.is_none() {
            if !self.run.execution.is_wanted(key, None, &self.cx.meter)? {
                return Ok(Some((JobState::Skipped, "its `when` is false".to_owned())));
            }
            let tags = if wait.event.is_empty() { String::new() } else { self.listen(track, key, wait)? };
            self.run.track_mut(track).waiting = Some(Box::new(Waiting { tags, last_error: None }));
        }
        let (id, is_due) = ((self.run.id(), track), self.cx.now().steady >= due);
        if wait.event.is_empty() {
            return Ok(is_due.then(|| (JobState::Succeeded, String::new())));
        }
        let enough = self.cx.meter.total() + cost::QUANTUM;
        while let Some(event) = self.surroundings.listeners.next_event(id) {
            match self.run.execution.is_awaited(key, &wait.when, &event, &self.cx.meter) {
                Ok(true) => return Ok(Some((JobState::Succeeded, format!("event {} came", event.seq)))),
                Ok(false) => {}
                // Anybody may send an event that lacks a field, and that must not fail somebody else's run.
                // The error might quote the event, which the run's readers may have no right to.
                Err(_) => {
                    if let Some(waiting) = &mut self.run.track_mut(track).waiting {
                        waiting.last_error =
                            Some(format!("; its `when` could not be evaluated for event {}", event.seq));
                    }
                }
            }
            if self.cx.meter.total() >= enough {
                self.cx.ready.advance(id.0);
                return Ok(None);
            }
        }
        if !is_due || !self.surroundings.listeners.has_missed(self.cx, id) {
            return Ok(None);
        }
        let Some(Waiting { tags, last_error }) = self.run.track(track).waiting.as_deref() else { return Ok(None) };
        let (after, error) = (format_duration(wait.duration), last_error.as_deref().unwrap_or_default());
        Ok(Some((JobState::TimedOut, format!("no event `{tags}` came in {after}{error}"))))
    }

    /// Begins to read the log from the start of the job's stage. Returns the tags that it looks for.
    fn listen(&mut self, track: Track, key: JobKey, wait: &WaitFor) -> Result<String, Refusal> {
        let execution = &self.run.execution;
        let tags = execution.awaited_tags(key, &wait.event, &self.cx.meter)?;
        let trigger = Trigger::new(&tags, &wait.from)?;
        // A workflow with no stages, and the clean-up steps, see the events since the run was submitted.
        let stage = track.filter(|_| execution.has_stages());
        let read = stage.map_or(execution.record.first_event, |stage| execution.stage_progress(stage).last_event);
        self.surroundings.listeners.add((execution.record.id, track), &execution.record, trigger, read)?;
        Ok(tags)
    }
}
