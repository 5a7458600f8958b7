//! How a run moves on: which step comes next, on which hosts, and how the run ends.

use super::Course;
use crate::records::{Progress, Quarantine, Stop, StopKind};
use crate::syntax::Amount;
use crate::{HostName, JobKey, JobState, RunState, Workflow};

impl Course {
    /// The lanes that take part in the current step.
    pub(crate) fn open_lanes(&self) -> Vec<u32> {
        let Progress { batch, step, .. } = self.progress;
        let subjects = self.subjects();
        let on_failure = self.record.workflow.steps.len() + self.record.workflow.on_failure.len();
        let called_off = self.progress.stop.as_ref().is_some_and(|stop| stop.kind != StopKind::Failures);
        let wanted = match self.step(step) {
            _ if self.is_main(step) => !subjects.is_empty(),
            // A run that was stopped before it touched anything has nothing to clean up, and may not hold its run lock.
            _ if self.progress.started_at.is_none() && called_off => false,
            own if own.hosts.is_empty() => !subjects.is_empty(),
            _ => {
                step as usize >= on_failure
                    || self.halted.is_some()
                    || !self.failed.is_empty()
                    || self.progress.stop.is_some()
            }
        };
        match wanted {
            false => Vec::new(),
            true if self.is_solo(step) => self.lanes(batch, step).collect(),
            true => subjects,
        }
    }

    /// The hosts of which one may execute a job of the current step.
    pub(crate) fn candidates(&self, key: JobKey) -> Vec<HostName> {
        let step = self.step(key.step);
        match self.record.step_hosts.get(&key.step) {
            Some(hosts) if step.any || !step.delegate.is_empty() => hosts.clone(),
            None if step.any => self.subjects().iter().map(|lane| self.record.hosts[*lane as usize].clone()).collect(),
            _ => vec![self.lane_hosts(key.step)[key.lane as usize].clone()],
        }
    }

    /// Whether the run's windows decide when this job may start.
    pub(crate) fn heeds_windows(&self, key: JobKey) -> bool {
        let is_lone_retry = self.record.workflow.steps.len() == 1 && !self.attempts(key).is_empty();
        self.is_main(key.step) && (self.begun < Some(key.batch) || is_lone_retry)
    }

    /// What ends this step's live jobs, if anything does.
    pub(crate) fn abort(&self, step: u32) -> Option<&Stop> {
        let stop = self.progress.stop.as_ref()?;
        (stop.job_state() != JobState::Skipped && (stop.cleanup || self.is_main(step))).then_some(stop)
    }

    /// Why no further job of this step may start after a fault in the leader, if that is so.
    pub(crate) fn quarantine(&self, step: u32) -> Option<&Stop> {
        let least = if self.is_main(step) { Quarantine::Steps } else { Quarantine::Cleanup };
        self.progress.stop.as_ref().filter(|_| self.progress.quarantine >= least)
    }

    /// Whether no further job of this step may start, for either cause.
    pub(crate) fn is_closed(&self, step: u32) -> bool {
        self.abort(step).is_some() || self.quarantine(step).is_some()
    }

    /// Moves on from a step that is over, or that will not be opened.
    pub(crate) fn pass_step(&mut self) {
        let steps = self.record.workflow.steps.len() as u32;
        let was_main = self.progress.step < steps;
        self.progress.opened = None;
        self.progress.step += 1;
        if !was_main {
            // What ended `on_failure` leaves `always` its turn.
            let always = steps + self.record.workflow.on_failure.len() as u32;
            if let Some(stop) = &mut self.progress.stop
                && self.progress.step == always
                && stop.kind != StopKind::Restore
            {
                stop.cleanup = false;
            }
            return;
        }
        let batch_over = self.progress.step == steps;
        if batch_over {
            (self.progress.batch, self.progress.step) = (self.progress.batch + 1, 0);
        }
        if self.progress.batch as usize == self.batches.len() {
            return self.begin_cleanup();
        }
        if self.progress.stop.is_none() {
            self.progress.stop = self.too_many_failures(batch_over);
        }
        if self.progress.stop.as_ref().is_some_and(|stop| batch_over || stop.kind != StopKind::AfterBatch) {
            self.begin_cleanup();
        }
    }

    pub(crate) fn begin_cleanup(&mut self) {
        self.progress.batch = self.batches.len() as u32;
        self.progress.step = self.record.workflow.steps.len() as u32;
    }

    /// Words for a stop's reason that name the clean-up steps that it ends, if it comes during any.
    pub(crate) fn during(&self) -> &'static str {
        let Workflow { steps, on_failure, .. } = &self.record.workflow;
        match self.progress.step as usize {
            step if step < steps.len() => "",
            step if step < steps.len() + on_failure.len() => " during `on_failure`",
            _ => " during `always`",
        }
    }

    pub(crate) fn is_over(&self) -> bool {
        let Workflow { steps, on_failure, always, .. } = &self.record.workflow;
        self.progress.step as usize >= steps.len() + on_failure.len() + always.len()
    }

    /// The state that it ends in, once its last step is over.
    pub(crate) fn verdict(&self) -> RunState {
        match self.progress.stop.as_ref().map(|stop| stop.kind) {
            // A cancel that came too late to prevent anything does not hide that the work was done.
            _ if self.all_went_well() && self.progress.quarantine < Quarantine::Cleanup => RunState::Succeeded,
            Some(StopKind::Cancel | StopKind::AfterBatch) => RunState::Cancelled,
            _ => RunState::Failed,
        }
    }

    fn too_many_failures(&self, batch_over: bool) -> Option<Stop> {
        let Workflow { batch, max_failures, .. } = &self.record.workflow;
        // Within a batch the other hosts go on, so that none is left half done.
        let counted = if batch.is_empty() { !max_failures.is_empty() } else { batch_over };
        let allowed = max_failures.parse::<Amount>().unwrap_or_default().of(self.record.hosts.len());
        let reason = if self.halted.is_some() {
            "stopped: a step that runs once for the whole batch failed".to_owned()
        } else if counted && self.failed.len() > allowed {
            format!("stopped: {} of the hosts failed, and max_failures is {allowed}", self.failed.len())
        } else {
            return None;
        };
        Some(Stop { kind: StopKind::Failures, reason, ..Default::default() })
    }

    /// The run's hosts that the current step is for.
    fn subjects(&self) -> Vec<u32> {
        let Workflow { steps, on_failure, .. } = &self.record.workflow;
        match self.batches.get(self.progress.batch as usize) {
            Some(batch) => batch.clone().filter(|lane| !self.failed.contains(lane)).collect(),
            None if (self.progress.step as usize) < steps.len() + on_failure.len() => {
                self.dropped_out().into_iter().collect()
            }
            None => self.started.iter().copied().collect(),
        }
    }
}

impl Stop {
    /// The state of the jobs that it ends or prevents.
    pub(crate) fn job_state(&self) -> JobState {
        match self.kind {
            StopKind::Cancel => JobState::Cancelled,
            StopKind::Timeout => JobState::TimedOut,
            StopKind::Restore => JobState::Lost,
            StopKind::AfterBatch | StopKind::Failures => JobState::Skipped,
        }
    }
}
