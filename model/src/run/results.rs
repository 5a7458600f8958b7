//! Finds what the jobs of an earlier step came to, in this run or in the one that it goes on from.

use std::collections::BTreeMap;

use super::Execution;
use crate::records::KeptResult;
use crate::{AttemptId, Ending, HostName, Job, JobKey, JobState, Outcome, Phase};

static NO_OUTPUTS: BTreeMap<String, String> = BTreeMap::new();

/// Which of a step's jobs somebody sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Sight {
    All,
    /// Those of one batch of this run, and those of one batch that was kept. `None` is no such batch.
    Batch {
        batch: Option<u32>,
        kept: Option<usize>,
    },
    /// Those of one lane of a step that has one for each host.
    Lane {
        batch: Option<u32>,
        lane: u32,
    },
}

/// What one job came to.
#[derive(Clone, Copy)]
pub(super) struct JobResult<'a> {
    pub host: Option<&'a HostName>,
    /// `skipped` if the job has been done again since. Whether it changed anything, and its outputs, still count.
    pub state: JobState,
    pub exit_code: Option<i32>,
    pub changed: bool,
    pub outputs: &'a BTreeMap<String, String>,
    /// Its attempt, if nobody knows how that ended.
    pub unknown: Option<AttemptId>,
    /// See [`KeptResult::is_for_rollback`].
    pub is_for_rollback: bool,
}

/// Where the late results of lost attempts are looked up. Only what serves a rollback has it.
pub(super) type Late<'a> = Option<&'a BTreeMap<AttemptId, Outcome>>;

impl Execution {
    /// The jobs of an earlier step that the job `viewer` sees: those of its own host if it has one that took part in the
    /// step, or else those of its batch or its host's, or else all.
    pub(super) fn sight(&self, step: u32, viewer: JobKey) -> Sight {
        let (seen, own) = (self.plan.step(step), self.plan.step(viewer.step));
        let own_lane = own.placement.is_per_host().then_some(viewer.lane);
        let (batch, lane) = match (seen.stage, own.stage) {
            (stage, own_stage) if stage == own_stage => (Some(viewer.batch), own_lane),
            (Some(stage), own_stage) => {
                let host = own_lane.and_then(|lane| own_stage.map_or(Some(lane), |own| self.host_index(own, lane)));
                let lane = host.and_then(|host| self.lane_of(stage, host));
                // A clean-up job looks back at the batch that its host was in.
                let Some(lane) = lane.filter(|_| seen.placement.is_per_host() || own_stage.is_none()) else {
                    return Sight::All;
                };
                (self.stage(stage).batch_of.get(&lane).copied(), Some(lane))
            }
            (None, _) => return Sight::All,
        };
        match (lane, seen.stage) {
            (Some(lane), _) if seen.placement.is_per_host() => Sight::Lane { batch, lane },
            (_, Some(stage)) => self.sight_of_batch(stage, batch, lane),
            (_, None) => Sight::Batch { batch, kept: None },
        }
    }

    /// A batch, with the kept one that this lane was in, or else the batch's first lane.
    pub(super) fn sight_of_batch(&self, stage: u32, batch: Option<u32>, lane: Option<u32>) -> Sight {
        let first = || self.stage(stage).batching.lanes(batch?).first().copied();
        let kept = match self.plan.is_rollback {
            true => batch.map(|batch| batch as usize),
            false => lane.or_else(first).and_then(|lane| self.kept_index.batch_of(stage, lane)),
        };
        // Only steps for the whole batch had started, so no lane leads to that batch.
        let bare = || self.kept_stage(stage)?.batches.iter().rposition(|batch| batch.lanes.0.is_empty());
        Sight::Batch { batch, kept: kept.or_else(bare) }
    }

    /// Those jobs' results, the kept ones first. Jobs that were skipped have none.
    pub(super) fn results<'a>(
        &'a self,
        step: u32,
        sight: Sight,
        late: Late<'a>,
    ) -> impl Iterator<Item = JobResult<'a>> {
        let own = self.own_jobs(step, sight).map(move |job| JobResult::of(job, late));
        let kept = self.kept_results_seen(step, sight, late).into_iter();
        kept.filter(move |result| late.is_some() || !result.is_for_rollback).chain(own)
    }

    /// The late results that a job's templates see. Only a rollback's do, since a late result decides nothing else.
    pub(super) fn late_for(&self, viewer: u32) -> Late<'_> {
        (self.plan.step(viewer).phase == Phase::Rollback).then_some(&self.late)
    }

    fn own_jobs(&self, step: u32, sight: Sight) -> impl Iterator<Item = &Job> {
        let only = |batch: Option<u32>| batch.map_or(0..0, |batch| batch..batch + 1);
        let (batches, lanes) = match (sight, self.plan.step(step).stage) {
            (Sight::All, Some(stage)) => (0..self.stage(stage).batching.count(), 0..u32::MAX),
            (Sight::All, None) => (only(Some(self.plan.cleanup_batch)), 0..u32::MAX),
            (Sight::Batch { batch, .. }, _) => (only(batch), 0..u32::MAX),
            (Sight::Lane { batch, lane }, _) => (only(batch), lane..lane + 1),
        };
        let jobs = batches.flat_map(move |batch| self.records_of(batch, step, lanes.clone()));
        jobs.filter(|job| job.state != JobState::Skipped)
    }

    fn kept_results_seen<'a>(&'a self, step: u32, sight: Sight, late: Late<'a>) -> Vec<JobResult<'a>> {
        let Some((stage, kept)) = self.plan.step(step).stage.and_then(|stage| Some((stage, self.kept_stage(stage)?)))
        else {
            return Vec::new();
        };
        if !self.is_per_host(step) {
            let batches = match sight {
                Sight::Batch { kept: place, .. } => place.and_then(|place| kept.batches.get(place..=place)),
                Sight::All | Sight::Lane { .. } => Some(&kept.batches[..]),
            };
            let is_redone = self.own_jobs(step, sight).next().is_some();
            let results = batches.into_iter().flatten().flat_map(|batch| &batch.results);
            let undone = if sight == Sight::All && kept.batches.is_empty() { &kept.results[..] } else { &[] };
            let results = results.chain(undone).filter(|one| one.step == step);
            return results.map(|result| JobResult::kept(result, result.host.as_ref(), is_redone, late)).collect();
        }
        let results: Vec<_> = match sight {
            Sight::All => self.kept_results(step, 0..u32::MAX).collect(),
            Sight::Lane { lane, .. } => self.kept_results(step, lane..lane + 1).collect(),
            Sight::Batch { batch, .. } => {
                let lanes = batch.map_or(&[][..], |batch| self.stage(stage).batching.lanes(batch));
                lanes.iter().flat_map(|lane| self.kept_results(step, *lane..lane + 1)).collect()
            }
        };
        let of_lane = |(lane, result)| {
            let batch = self.stage(stage).batch_of.get(&lane).copied();
            let is_redone = self.own_jobs(step, Sight::Lane { batch, lane }).next().is_some();
            JobResult::kept(result, self.host_of_lane(stage, lane), is_redone, late)
        };
        results.into_iter().map(of_lane).collect()
    }
}

impl<'a> JobResult<'a> {
    fn of(job: &'a Job, late: Late<'a>) -> JobResult<'a> {
        let (outcome, last) = (job.result(), job.attempts.last().filter(|last| last.state.is_final()));
        let is_known = outcome.is_some_and(|outcome| outcome.ending != Ending::Unknown);
        JobResult {
            host: job.host.as_ref(),
            state: job.state,
            exit_code: job.exit_code(),
            changed: job.changed(),
            outputs: outcome.map_or(&NO_OUTPUTS, |outcome| &outcome.outputs),
            unknown: last.filter(|_| !is_known).map(|last| last.id),
            is_for_rollback: false,
        }
        .with_late(late)
    }

    fn kept(result: &'a KeptResult, host: Option<&'a HostName>, is_redone: bool, late: Late<'a>) -> JobResult<'a> {
        let &KeptResult { state, exit_code, changed, ref outputs, unknown, is_for_rollback, .. } = result;
        let result = JobResult { host, state, exit_code, changed, outputs, unknown, is_for_rollback }.with_late(late);
        if is_redone { JobResult { state: JobState::Skipped, unknown: None, ..result } } else { result }
    }

    fn with_late(self, late: Late<'a>) -> JobResult<'a> {
        let outcome = late.zip(self.unknown).and_then(|(late, attempt)| late.get(&attempt));
        let Some(outcome) = outcome.filter(|outcome| outcome.ending != Ending::Unknown) else { return self };
        JobResult {
            state: outcome.state(),
            exit_code: outcome.exit_code,
            changed: outcome.changed(),
            outputs: &outcome.outputs,
            unknown: None,
            ..self
        }
    }
}
