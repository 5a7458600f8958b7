//! Where a run stands: the position of each stage, what a stop ends, on which hosts a step runs, and how the run ends.

use std::sync::Arc;

use super::Execution;
use crate::job::JobInfo;
use crate::plan::Placement;
use crate::records::{Progress, Quarantine, StageProgress, Stop, StopKind};
use crate::{HostName, JobKey, JobState, Moment, Phase, RunState, StageState};

/// Something that goes through steps one at a time: a stage, by its index, or else the run's clean-up.
pub(crate) type Track = Option<u32>;

/// The position of a [`Track`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Cursor {
    pub batch: u32,
    pub step: u32,
    /// When the step's jobs began to wait. None while it is not open.
    pub opened: Option<Moment>,
}

impl Execution {
    /// Takes in the stored form of its progress.
    pub(super) fn set_progress(&mut self, mut progress: Progress) {
        progress.stages.resize_with(self.stages.len(), Default::default);
        for (stage, plan) in progress.stages.iter_mut().zip(&self.plan.stages) {
            stage.step = stage.step.max(plan.steps.start);
        }
        if self.plan.is_plain {
            let Progress { batch, step, opened, .. } = progress;
            let state = match (batch, step, opened) {
                (0, 0, None) => StageState::Pending,
                _ if batch < self.plan.cleanup_batch => StageState::Running,
                // The records of its jobs say how well it went.
                _ => StageState::Succeeded,
            };
            progress.stages[0] = StageProgress { state, batch, step, opened, ..Default::default() };
            if !state.is_final() {
                (progress.batch, progress.step, progress.opened) = (0, 0, None);
            }
        }
        self.progress = progress;
    }

    /// A plain run's progress is stored as the first release has it, so that one can go back to that release.
    pub(super) fn stored_progress(&self) -> Progress {
        let mut progress = self.progress.clone();
        if self.plan.is_plain
            && let Some(stage) = progress.stages.pop()
            && !self.is_cleaning_up()
        {
            (progress.batch, progress.step, progress.opened) = match stage.state.is_final() {
                true => (self.plan.cleanup_batch, self.plan.on_failure.start, None),
                false => (stage.batch, stage.step, stage.opened),
            };
        }
        progress
    }

    pub(crate) fn stage_progress(&self, stage: u32) -> &StageProgress {
        &self.progress.stages[stage as usize]
    }

    pub(crate) fn cursor(&self, track: Track) -> Cursor {
        let Progress { batch, step, opened, .. } = self.progress;
        let of_stage = |&StageProgress { batch, step, opened, .. }| Cursor { batch, step, opened };
        track.map_or(Cursor { batch, step, opened }, |stage| of_stage(self.stage_progress(stage)))
    }

    pub(super) fn set_cursor(&mut self, track: Track, Cursor { batch, step, opened }: Cursor) {
        match track.map(|stage| &mut self.progress.stages[stage as usize]) {
            Some(stage) => (stage.batch, stage.step, stage.opened) = (batch, step, opened),
            None => (self.progress.batch, self.progress.step, self.progress.opened) = (batch, step, opened),
        }
    }

    /// Whether every stage is over, and the clean-up steps have their turn.
    pub(crate) fn is_cleaning_up(&self) -> bool {
        self.progress.step > 0
    }

    /// Whether no step of the run has been opened yet.
    pub(super) fn is_unopened(&self) -> bool {
        let is_unopened = |(stage, plan): (&StageProgress, &crate::plan::StagePlan)| {
            (stage.batch, stage.step, stage.opened) == (0, plan.steps.start, None)
        };
        self.stored_count() == 0
            && !self.is_cleaning_up()
            && self.progress.stages.iter().zip(&self.plan.stages).all(is_unopened)
    }

    /// The job as the scheduler sees it.
    pub(crate) fn job_info(&self, key: JobKey) -> JobInfo<'_> {
        let (record, step) = (self.stored(key), self.plan.step(key.step));
        // A batch that has begun goes on when its window closes, or its hosts would be left half done. That danger
        // does not arise for the retry of a stage's only step.
        let heeds_windows = step.stage.filter(|_| step.phase == Phase::Steps).is_some_and(|stage| {
            let is_retry = record.is_some_and(|record| !record.job.attempts.is_empty());
            !self.stage(stage).steps.begun.contains(&key.batch) || (is_retry && self.plan.stage(stage).steps.len() == 1)
        });
        JobInfo {
            options: &step.options,
            record,
            abort: self.abort_of(key.step),
            quarantine: self.quarantine_of(key.step),
            windows: &self.plan.windows,
            heeds_windows,
            saved_by: step.options.saves_artifact.then(|| self.saved_by(key)).flatten(),
        }
    }

    /// The run's stop, if it is of a kind that ends live jobs.
    pub(super) fn abort(&self) -> Option<&Stop> {
        self.progress.stop.as_ref().filter(|stop| stop.job_state() != JobState::Skipped)
    }

    /// The stop that ends this step's live jobs, if one does.
    pub(crate) fn abort_of(&self, step: u32) -> Option<&Stop> {
        let (plan, abort) = (self.plan.step(step), self.abort());
        match plan.phase {
            Phase::Steps | Phase::Rescue => abort,
            Phase::Rollback => {
                let own = plan.stage.and_then(|stage| self.stage_progress(stage).rollback_stop.as_ref());
                abort.filter(|stop| self.plan.is_rollback || stop.kind == StopKind::Restore).or(own)
            }
            Phase::OnFailure | Phase::Always => abort.filter(|stop| stop.cleanup),
        }
    }

    /// Whether something that is under way has been told to end.
    pub(crate) fn is_aborted(&self) -> bool {
        self.live_parts().any(|(_, is_aborted)| is_aborted)
    }

    /// The lists of steps that are under way or about to be, each with whether its jobs must end.
    pub(super) fn live_parts(&self) -> impl Iterator<Item = (Phase, bool)> {
        let of_stage = |(stage, plan): (&StageProgress, &crate::plan::StagePlan)| match stage.state.is_final() {
            false => Some((Phase::Steps, self.abort().is_some() || stage.rollback_stop.is_some())),
            true => stage.is_rolling_back().then(|| (Phase::Rollback, self.abort_of(plan.rollback.start).is_some())),
        };
        let cleanup = self.is_cleaning_up().then(|| {
            let phase =
                if self.plan.on_failure.contains(&self.progress.step) { Phase::OnFailure } else { Phase::Always };
            (phase, self.abort().is_some_and(|stop| stop.cleanup))
        });
        self.progress.stages.iter().zip(&self.plan.stages).filter_map(of_stage).chain(cleanup)
    }

    /// Why no further job of this step may start after a fault in the leader, if that is so.
    pub(super) fn quarantine_of(&self, step: u32) -> Option<&Stop> {
        let is_main = self.plan.is_rollback || matches!(self.plan.step(step).phase, Phase::Steps | Phase::Rescue);
        let least = if is_main { Quarantine::Steps } else { Quarantine::Cleanup };
        self.progress.stop.as_ref().filter(|_| self.progress.quarantine >= least)
    }

    /// Whether a track's current step has anything to do, and may do it.
    pub(super) fn has_work(&self, track: Track) -> bool {
        let step = self.cursor(track).step;
        self.abort_of(step).is_none() && self.quarantine_of(step).is_none() && !self.open_lanes(track).is_empty()
    }

    /// The lanes that take part in a track's current step.
    pub(super) fn open_lanes(&self, track: Track) -> Vec<u32> {
        let Cursor { batch, step: index, .. } = self.cursor(track);
        let (step, lanes) = (self.plan.step(index), self.current_lanes(track));
        let Progress { stop, started_at, .. } = &self.progress;
        let was_called_off = started_at.is_none() && stop.as_ref().is_some_and(|stop| stop.kind != StopKind::Failures);
        let has_failure =
            || self.stages.iter().any(|stage| !stage.steps.halted.is_empty() || !stage.steps.dropped.is_empty());
        let is_wanted = match (step.phase, track) {
            (Phase::Rollback, Some(stage)) if self.stage(stage).rollback.halted.contains(&batch) => false,
            (Phase::Rollback, _) if step.placement.is_elsewhere() => true,
            (Phase::Steps, Some(stage)) if self.gates_later_work(stage, batch, index) => true,
            (Phase::Steps | Phase::Rescue | Phase::Rollback, _) => !lanes.is_empty(),
            // A run that was stopped before it touched anything has nothing to clean up, and may not hold its run lock.
            _ if was_called_off || self.plan.is_rollback => false,
            _ if !step.placement.is_elsewhere() => !lanes.is_empty(),
            (Phase::OnFailure, _) => stop.is_some() || has_failure(),
            (Phase::Always, _) => true,
        };
        match (is_wanted, step.placement.batch_lanes()) {
            (false, _) => Vec::new(),
            (true, None) => lanes,
            (true, Some(own)) => own.collect(),
        }
    }

    /// The hosts of which one must execute a job.
    pub(super) fn executors(&self, key: JobKey) -> Arc<[HostName]> {
        let (step, of_run) = (self.plan.step(key.step), |index: u32| self.record.hosts[index as usize].clone());
        match &step.placement {
            Placement::EachHost | Placement::OwnHosts(_) => match (self.host_of(key), step.stage) {
                (None, Some(stage)) => self.pool(stage).iter().copied().map(of_run).collect(),
                (host, _) => host.cloned().into_iter().collect(),
            },
            Placement::Delegate(hosts) | Placement::AnyOf(hosts) | Placement::Runner(hosts) => hosts.clone(),
            Placement::AnyOfBatch => self.current_lanes(step.stage).into_iter().map(of_run).collect(),
            Placement::Nowhere => Arc::default(),
        }
    }

    /// The lanes of a batch that are to be rolled back: those for which a job has started.
    pub(super) fn touched_lanes(&self, stage: u32, batch: u32) -> impl Iterator<Item = u32> {
        let state = self.stage(stage);
        state.batching.lanes(batch).iter().copied().filter(|lane| state.steps.started.contains(lane))
    }

    /// Words for a stop's reason that name what it ends, if that is only a rollback or clean-up steps.
    pub(super) fn during(&self) -> String {
        let mut live = self.live_parts().filter(|(_, is_aborted)| !is_aborted).map(|(phase, _)| phase);
        match live.by_ref().min() {
            Some(phase) if phase != Phase::Steps => format!(" during `{phase}`"),
            _ => String::new(),
        }
    }

    /// The state that it ends in, once its last step is over.
    pub(super) fn final_state(&self) -> RunState {
        let went_well = |stage| match self.stage_progress(stage) {
            _ if self.plan.is_plain => self.went_well(stage),
            progress => progress.is_satisfied() && (progress.state == StageState::Skipped || self.went_well(stage)),
        };
        let all_went_well = self.plan.stage_indexes().all(went_well) && !self.cleanup_tally.has_failure;
        match self.progress.stop.as_ref().map(|stop| stop.kind) {
            // A cancel that came too late to prevent anything does not hide that the work was done.
            _ if all_went_well && self.progress.quarantine < Quarantine::Cleanup => RunState::Succeeded,
            Some(StopKind::Cancel | StopKind::AfterBatch) => RunState::Cancelled,
            _ => RunState::Failed,
        }
    }

    /// The lanes of hosts that a track's current step is for.
    fn current_lanes(&self, track: Track) -> Vec<u32> {
        let Cursor { batch, step, .. } = self.cursor(track);
        self.lanes_of_step(batch, step)
    }

    /// The same for any step, as the records so far have it.
    pub(super) fn lanes_of_step(&self, batch: u32, step: u32) -> Vec<u32> {
        match (self.plan.step(step).stage, self.plan.step(step).phase) {
            (Some(stage), Phase::Rollback) => self
                .touched_lanes(stage, batch)
                .filter(|lane| !self.stage(stage).rollback.dropped.contains(lane))
                .collect(),
            (Some(stage), _) => {
                let state = self.stage(stage);
                state.batching.lanes(batch).iter().copied().filter(|lane| !state.steps.dropped.contains(lane)).collect()
            }
            (None, Phase::OnFailure) => self.dropped_out().into_iter().collect(),
            (None, _) => self.started_hosts().into_iter().collect(),
        }
    }
}
