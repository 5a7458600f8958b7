//! How a run moves on: which step comes next, on which hosts, and how the run ends.

use std::sync::Arc;

use super::Execution;
use crate::job::JobInfo;
use crate::plan::{FailureLimit, Placement, Stage};
use crate::records::{Progress, Quarantine, Stop, StopKind};
use crate::{HostName, JobKey, JobState, RunId, RunState};

impl Execution {
    /// The job as the scheduler sees it.
    pub(crate) fn job_info(&self, key: JobKey) -> JobInfo<'_> {
        let record = self.jobs.get(&key);
        // A batch that has begun goes on when its window closes, or its hosts would be left half done. That danger
        // does not arise for the retry of a run's only step.
        let is_lone_retry =
            self.plan.steps_of(Stage::Main).len() == 1 && record.is_some_and(|record| !record.job.attempts.is_empty());
        JobInfo {
            options: &self.plan.step(key.step).options,
            record,
            abort: self.abort_of(key.step),
            quarantine: self.quarantine_of(key.step),
            windows: &self.plan.windows,
            heeds_windows: self.plan.is_main(key.step) && (self.begun < Some(key.batch) || is_lone_retry),
        }
    }

    /// Whether the jobs of the current step must end.
    pub(crate) fn is_aborted(&self) -> bool {
        self.abort_of(self.progress.step).is_some()
    }

    /// The stop that ends this step's live jobs, if one does.
    pub(super) fn abort_of(&self, step: u32) -> Option<&Stop> {
        let stop = self.progress.stop.as_ref()?;
        (stop.job_state() != JobState::Skipped && (stop.cleanup || self.plan.is_main(step))).then_some(stop)
    }

    /// Why no further job of this step may start after a fault in the leader, if that is so.
    pub(super) fn quarantine_of(&self, step: u32) -> Option<&Stop> {
        let least = if self.plan.is_main(step) { Quarantine::Steps } else { Quarantine::Cleanup };
        self.progress.stop.as_ref().filter(|_| self.progress.quarantine >= least)
    }

    /// Whether the current step has anything to do, and may do it.
    pub(super) fn has_work(&self) -> bool {
        !self.is_aborted() && self.quarantine_of(self.progress.step).is_none() && !self.open_lanes().is_empty()
    }

    /// The lanes that take part in the current step.
    pub(super) fn open_lanes(&self) -> Vec<u32> {
        let Progress { batch, step, stop, started_at, .. } = &self.progress;
        let (placement, hosts) = (&self.plan.step(*step).placement, self.current_hosts());
        let was_called_off = started_at.is_none() && stop.as_ref().is_some_and(|stop| stop.kind != StopKind::Failures);
        let is_wanted = match self.plan.stage_of(*step) {
            Stage::Main => !hosts.is_empty(),
            // A run that was stopped before it touched anything has nothing to clean up, and may not hold its run lock.
            _ if was_called_off => false,
            _ if !placement.has_own_hosts() => !hosts.is_empty(),
            Stage::OnFailure => self.halted.is_some() || !self.failed.is_empty() || stop.is_some(),
            Stage::Always => true,
        };
        match is_wanted {
            false => Vec::new(),
            true if placement.is_per_host() => hosts,
            true => self.plan.lanes(*batch, *step).collect(),
        }
    }

    /// The hosts of which one must execute a job of the current step.
    pub(super) fn executors(&self, key: JobKey) -> Arc<[HostName]> {
        let of_run = |index: u32| self.record.hosts[index as usize].clone();
        match &self.plan.step(key.step).placement {
            Placement::EachHost => [of_run(key.lane)].into(),
            Placement::OwnHosts(hosts) => [hosts[key.lane as usize].clone()].into(),
            Placement::Delegate(hosts) | Placement::AnyOf(hosts) => hosts.clone(),
            Placement::AnyOfBatch => self.current_hosts().into_iter().map(of_run).collect(),
        }
    }

    /// Moves on from a step that is over, or that will not be opened.
    pub(super) fn pass_step(&mut self) {
        let stage = self.plan.stage_of(self.progress.step);
        self.progress.opened = None;
        self.progress.step += 1;
        let is_stage_over = self.progress.step == self.plan.steps_of(stage).end;
        match stage {
            Stage::Main => self.pass_main_step(is_stage_over),
            Stage::OnFailure => {
                // A cancel or a time-out that ended `on_failure` leaves `always` its turn.
                if is_stage_over
                    && let Some(stop) = &mut self.progress.stop
                    && stop.kind != StopKind::Restore
                {
                    stop.cleanup = false;
                }
            }
            Stage::Always => {}
        }
    }

    pub(super) fn begin_cleanup(&mut self) {
        self.progress.batch = self.plan.cleanup_batch();
        self.progress.step = self.plan.steps_of(Stage::OnFailure).start;
    }

    /// Words for a stop's reason that name the clean-up stage that it ends, if it comes during one.
    pub(super) fn during(&self) -> &'static str {
        match self.plan.stage_of(self.progress.step) {
            Stage::Main => "",
            Stage::OnFailure => " during `on_failure`",
            Stage::Always => " during `always`",
        }
    }

    pub(super) fn is_over(&self) -> bool {
        self.progress.step >= self.plan.step_count()
    }

    /// The state that it ends in, once its last step is over.
    pub(super) fn final_state(&self) -> RunState {
        match self.progress.stop.as_ref().map(|stop| stop.kind) {
            // A cancel that came too late to prevent anything does not hide that the work was done.
            _ if self.all_went_well() && self.progress.quarantine < Quarantine::Cleanup => RunState::Succeeded,
            Some(StopKind::Cancel | StopKind::AfterBatch) => RunState::Cancelled,
            _ => RunState::Failed,
        }
    }

    fn pass_main_step(&mut self, is_batch_over: bool) {
        if is_batch_over {
            self.progress.batch += 1;
            self.progress.step = 0;
        }
        if self.progress.batch == self.plan.cleanup_batch() {
            return self.begin_cleanup();
        }
        if self.progress.stop.is_none() {
            self.progress.stop = self.too_many_failures(is_batch_over);
        }
        if self.progress.stop.as_ref().is_some_and(|stop| is_batch_over || stop.kind != StopKind::AfterBatch) {
            self.begin_cleanup();
        }
    }

    fn too_many_failures(&self, is_batch_over: bool) -> Option<Stop> {
        let allowed = match self.plan.failure_limit {
            FailureLimit::None => None,
            FailureLimit::AfterEachStep(allowed) => Some(allowed),
            FailureLimit::AfterEachBatch(allowed) => is_batch_over.then_some(allowed),
        };
        let reason = if self.halted.is_some() {
            "stopped: a step that runs once for the whole batch failed".to_owned()
        } else {
            let allowed = allowed.filter(|allowed| self.failed.len() > *allowed)?;
            format!("stopped: {} of the hosts failed, and max_failures is {allowed}", self.failed.len())
        };
        Some(Stop { kind: StopKind::Failures, reason, ..Default::default() })
    }

    /// The run's hosts that the current step is for, by index.
    fn current_hosts(&self) -> Vec<u32> {
        match self.plan.stage_of(self.progress.step) {
            Stage::Main => {
                let batch = self.plan.batches()[self.progress.batch as usize].clone();
                batch.filter(|index| !self.failed.contains(index)).collect()
            }
            Stage::OnFailure => self.dropped_out().into_iter().collect(),
            Stage::Always => self.started.iter().copied().collect(),
        }
    }
}

impl Stop {
    /// The stop of a run that was to follow another, which did not succeed.
    pub(super) fn after(awaited: RunId, state: RunState) -> Stop {
        Stop { reason: format!("it was to follow run {awaited}, which ended as {state}"), ..Default::default() }
    }
}
