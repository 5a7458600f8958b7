//! Takes a stage's batches through its `rollback` steps, from the last batch that began to the first.

use std::collections::BTreeSet;

use super::Turn;
use super::stages::MAX_STAGE_REASON_BYTES;
use crate::admission::clipped;
use crate::catalog::HostOutcome;
use crate::context::cost;
use crate::plan::Placement;
use crate::records::{Stop, StopKind};
use crate::run::Execution;
use crate::run::progress::Cursor;
use crate::run::results::Sight;
use crate::run::summary::MAX_NOT_ROLLED_BACK;
use crate::syntax::format_duration;
use crate::template::Meter;
use crate::{AttemptId, EventKind, HostName, JobKey, Moment, Phase, Rollback, StageState};

/// The names of the hosts that one stage did not roll back, as far as its progress lists them.
const MAX_LISTED_BYTES: usize = 640;

impl Turn<'_> {
    /// This does nothing if the stage has no such steps, or has started no job.
    pub(super) fn begin_rollback(&mut self, stage: u32) {
        let execution = &mut self.run.execution;
        let last = execution.stage(stage).steps.begun.last().copied();
        if let Some(batch) = last.filter(|_| !execution.plan.stage(stage).rollback.is_empty()) {
            execution.progress.stages[stage as usize].rollback = Some(Rollback { running: true, ..Default::default() });
            self.enter_batch(stage, batch);
        }
    }

    /// True if the rollback has moved on.
    pub(super) fn advance_rollback(&mut self, stage: u32) -> bool {
        if let Some((due, after)) = self.rollback_deadline(stage).zip(self.run.execution.plan.timeout)
            && due <= self.cx.now().steady
        {
            let reason = format!("the run timed out after {} during `rollback`", format_duration(after));
            self.stop_rollback(stage, &Stop { kind: StopKind::Timeout, reason, ..Default::default() });
            self.end_aborted_jobs();
        }
        let Cursor { batch, step, .. } = self.run.execution.cursor(Some(stage));
        if step < self.run.execution.plan.stage(stage).rollback.end {
            return self.advance_step(Some(stage));
        }
        self.settle(stage, Phase::Rollback, batch);
        self.count_batch(stage, batch);
        match self.run.execution.stage(stage).steps.begun.range(..batch).next_back().copied() {
            Some(earlier) => self.enter_batch(stage, earlier),
            None => self.end_rollback(stage),
        }
        true
    }

    /// Ends a stage's rollback early, if it is under way. The caller must see to its running jobs.
    pub(super) fn stop_rollback(&mut self, stage: u32, stop: &Stop) {
        let progress = &mut self.run.execution.progress.stages[stage as usize];
        if progress.is_rolling_back() && progress.rollback_stop.is_none() {
            progress.rollback_stop =
                Some(Stop { reason: clipped(&stop.reason, MAX_STAGE_REASON_BYTES), ..stop.clone() });
            self.is_dirty = true;
        }
    }

    /// A rollback must be able to run after the run's time-out, and must not hang the run either. So each of its steps
    /// gets as long again.
    pub(super) fn rollback_deadline(&self, stage: u32) -> Option<Moment> {
        let Execution { plan, .. } = &self.run.execution;
        let progress = self.run.execution.stage_progress(stage);
        let is_timed = progress.is_rolling_back() && progress.rollback_stop.is_none();
        self.run.execution.time_out_at(progress.opened.filter(|_| is_timed)?, plan.timeout?)
    }

    fn enter_batch(&mut self, stage: u32, batch: u32) {
        let step = self.run.execution.plan.stage(stage).rollback.start;
        self.set_cursor(Some(stage), Cursor { batch, step, opened: None });
        self.hold(stage, Phase::Rollback, batch);
    }

    fn count_batch(&mut self, stage: u32, batch: u32) {
        let execution = &self.run.execution;
        let mut rollback = execution.stage_progress(stage).rollback.clone().unwrap_or_default();
        let mut outcomes = execution.rollback_outcomes(stage, batch);
        // The hosts that only the resumed run worked on are left to `leasehand rollback`, which must not go unsaid.
        let steps = &execution.stage(stage).steps;
        if steps.begun.first() == Some(&batch) {
            let earlier = execution.kept_stage(stage).into_iter().flat_map(|kept| &kept.batches);
            let left = earlier.flat_map(|batch| &batch.lanes.0).filter(|lane| !steps.started.contains(lane));
            outcomes.extend(left.map(|lane| (execution.host_of_lane(stage, *lane), false)));
        }
        for (host, is_undone) in outcomes {
            self.cx.meter.charge(cost::HOST);
            if is_undone {
                rollback.rolled_back += 1;
                continue;
            }
            rollback.not_rolled_back += 1;
            let listed = &mut rollback.not_rolled_back_hosts;
            if listed.len() < MAX_NOT_ROLLED_BACK
                && listed.iter().map(|host| host.as_str().len()).sum::<usize>() < MAX_LISTED_BYTES
            {
                listed.extend(host.cloned());
            }
        }
        self.run.execution.progress.stages[stage as usize].rollback = Some(rollback);
        self.is_dirty = true;
    }

    fn end_rollback(&mut self, stage: u32) {
        if let Some(rollback) = &mut self.run.execution.progress.stages[stage as usize].rollback {
            rollback.running = false;
        }
        self.leave_budget_queue(stage);
        let execution = &self.run.execution;
        if !execution.plan.is_rollback {
            return self.announce_stage(EventKind::RollbackFinished, stage);
        }
        // In a run that only rolls back, that is all there is of the stage. The earlier stages are not rolled back from
        // under one that is still in place.
        let (state, reason) = match execution.abort() {
            _ if execution.is_rolled_back(stage) => (StageState::Succeeded, String::new()),
            Some(stop) if stop.kind == StopKind::Cancel => (StageState::Cancelled, stop.reason.clone()),
            Some(stop) => (StageState::Failed, stop.reason.clone()),
            None => (StageState::Failed, "it was not rolled back everywhere".to_owned()),
        };
        // The two events share a transition, or a new leader could find a running stage with nothing left to run.
        self.cx.event(execution.stage_event(EventKind::RollbackFinished, stage));
        self.end_stage(stage, state, &reason);
    }
}

impl Execution {
    /// Whether a stage's rollback has ended, and has been through all its steps in every batch without a failure.
    pub(crate) fn is_rolled_back(&self, stage: u32) -> bool {
        let rollback = self.stage_progress(stage).rollback.as_ref();
        rollback.is_some_and(|rollback| !rollback.running && rollback.not_rolled_back == 0)
    }

    /// Whether a batch's rollback has succeeded for each host. If the batch started no job for a host of the stage, the
    /// hosts are those of the rollback's own steps, and a failure counts even if it had none.
    fn rollback_outcomes(&self, stage: u32, batch: u32) -> Vec<(Option<&HostName>, bool)> {
        let is_undone = |lane| self.outcome_of(stage, Phase::Rollback, batch, lane) == HostOutcome::Succeeded;
        let lanes = self.touched_lanes(stage, batch).map(|lane| (self.host_of_lane(stage, lane), is_undone(lane)));
        let mut outcomes = Vec::from_iter(lanes);
        if outcomes.is_empty() {
            let jobs =
                self.plan.stage(stage).rollback.clone().flat_map(|step| self.records_of(batch, step, 0..u32::MAX));
            let hosts = BTreeSet::from_iter(
                jobs.filter_map(|job| job.host.as_ref().or(job.attempts.last().map(|last| &last.host))),
            );
            let is_undone =
                !self.stage(stage).rollback.spoiled.contains(&batch) && self.has_reached_the_end(stage, batch);
            outcomes.extend(hosts.into_iter().map(|host| (Some(host), is_undone)));
            outcomes.extend((outcomes.is_empty() && !is_undone).then_some((None, false)));
        }
        outcomes
    }

    /// Whether a batch has come to the last of the rollback steps that need none of its hosts.
    fn has_reached_the_end(&self, stage: u32, batch: u32) -> bool {
        let last = self.plan.stage(stage).rollback.clone().rfind(|step| self.plan.step(*step).placement.is_elsewhere());
        last.is_none_or(|step| self.records_of(batch, step, 0..u32::MAX).next().is_some())
    }

    /// The lost attempts whose ends a rollback job must wait for. One for a host waits for that host's, for those of the
    /// steps for its whole batch, and for those whose results it reads. One for a whole batch waits for all of the batch's,
    /// but not a second time for a host that has been given up.
    ///
    /// In a run that resumes another, a host's `steps` wait for its lost attempts in that run too. So its rollback, which
    /// follows those steps, need not.
    pub(crate) fn attempts_to_undo(&self, key: JobKey, meter: &Meter) -> Vec<AttemptId> {
        let step = self.plan.step(key.step);
        let stage = match (step.stage, step.phase) {
            (Some(stage), Phase::Steps) if step.placement.is_per_host() => {
                return self.kept_index.lost(stage, Some(key.lane)).to_vec();
            }
            (Some(stage), Phase::Steps) if matches!(step.placement, Placement::OwnHosts(_)) => {
                let lost = self.kept_index.lost(stage, None).iter().copied();
                return lost.filter(|attempt| attempt.job.step == key.step).collect();
            }
            (Some(stage), Phase::Rollback) => stage,
            _ => return Vec::new(),
        };
        let kept = if self.plan.is_rollback { &[] } else { self.kept_index.lost(stage, None) };
        let state = self.stage(stage);
        if state.lost.is_empty() {
            return kept.to_vec();
        }
        let start = |batch, lane| (batch, lane, AttemptId::default());
        let of_lanes = match step.placement.is_per_host() {
            true => start(key.batch, Some(key.lane))..start(key.batch, Some(key.lane + 1)),
            false => start(key.batch, Some(0))..start(key.batch + 1, None),
        };
        let lost =
            state.lost.range(start(key.batch, None)..start(key.batch, Some(0))).chain(state.lost.range(of_lanes));
        let lost = lost.filter(|(_, lane, _)| lane.is_none_or(|lane| !state.rollback.dropped.contains(&lane)));
        let mut attempts = Vec::from_iter(lost.map(|(.., attempt)| attempt).chain(kept).copied());
        for read in self.steps_read_by(key.step, meter) {
            let sight = self.sight(read, key);
            if !matches!(sight, Sight::Lane { .. }) {
                attempts.extend(
                    self.results(read, sight, Some(&self.late))
                        .inspect(|_| meter.charge(1))
                        .filter_map(|result| result.unknown),
                );
            }
        }
        meter.charge(cost::HOST * attempts.len() as u64);
        attempts
    }

    /// Whether this run may have to roll an attempt back, and so needs its late result.
    pub(crate) fn may_undo(&self, attempt: AttemptId) -> bool {
        let stage = self.plan.find_step(attempt.job.step).and_then(|step| step.stage);
        stage.is_some_and(|stage| !self.plan.stage(stage).rollback.is_empty())
    }
}
