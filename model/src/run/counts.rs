//! Counts a run's jobs by state without visiting them, since a listing shows the counts of runs with a million each.

use std::collections::BTreeMap;

use super::Execution;
use crate::records::{StageProgress, StopKind};
use crate::{Job, JobCounts, JobKey, JobState, Phase};

/// What [`Execution::keep`] keeps up to date, for one stage or for the clean-up steps.
#[derive(Clone, Debug, Default)]
pub(super) struct Tally {
    /// The jobs that have records, by state.
    stored: BTreeMap<JobState, u32>,
    /// Whether any of those has failed, in a way that counts.
    pub has_failure: bool,
    /// How many are of the stage's `steps`.
    stored_main: usize,
    /// The latest batch and step among those.
    latest: (u32, u32),
    /// The records there, apart from those of hosts that have dropped out.
    stored_in_latest: usize,
}

impl Tally {
    fn counts(&self) -> impl Iterator<Item = (JobState, u32)> {
        self.stored.iter().map(|(state, count)| (*state, *count))
    }
}

impl Execution {
    pub(crate) fn counts(&self) -> JobCounts {
        let of_stages = self.plan.stage_indexes().flat_map(|stage| Vec::from_iter(self.stage_counts(stage).iter()));
        of_stages.chain(self.cleanup_tally.counts()).collect()
    }

    pub(crate) fn stage_counts(&self, stage: u32) -> JobCounts {
        let tally = &self.stage(stage).tally;
        // After a restore the jobs that were not reached are lost, and not skipped. Such a run ends at once, and its
        // counts are then stored, so this is the one case in which the jobs are visited.
        if self.progress.stop.as_ref().is_some_and(|stop| stop.kind == StopKind::Restore) {
            let unstored = self.main_keys(stage, JobKey::default()).filter(|key| self.stored(*key).is_none());
            return unstored.map(|key| (self.state_of(key), 1)).chain(tally.counts()).collect();
        }
        let pending = self.unreached(stage);
        let mut passed_over = self.main_job_count(stage) - tally.stored_main - pending;
        let stopped = self.stop_before_first_job().filter(|_| stage == 0 && passed_over > 0).map(|stop| {
            let first_step = self.plan.step(0).job_count(self.stage(0).batching.lanes(0).len(), 1);
            passed_over -= first_step;
            (stop.job_state(), first_step as u32)
        });
        let derived = [(JobState::Pending, pending as u32), (JobState::Skipped, passed_over as u32)];
        tally.counts().chain(derived).chain(stopped).collect()
    }

    /// Whether every job of a stage's `steps` has a record, and no record of the stage shows a failure.
    pub(super) fn went_well(&self, stage: u32) -> bool {
        let tally = &self.stage(stage).tally;
        !tally.has_failure && tally.stored_main == self.main_job_count(stage)
    }

    /// A job's record is about to be kept. `dropped` are the lanes that newly drop out with it.
    pub(super) fn count_record(&mut self, job: &Job, dropped: &[u32]) {
        let (key, step) = (job.key, self.plan.step(job.key.step));
        let earlier = self.stored(key).map(|record| record.job.state);
        let mut tally = std::mem::take(match step.stage {
            Some(stage) => &mut self.stages[stage as usize].tally,
            None => &mut self.cleanup_tally,
        });
        if let Some(count) = earlier.and_then(|state| tally.stored.get_mut(&state)) {
            *count -= 1;
        }
        *tally.stored.entry(job.state).or_default() += 1;
        tally.has_failure |= job.has_failed();
        let Some(stage) = step.stage else { return self.cleanup_tally = tally };
        if step.phase == Phase::Steps {
            self.count_main_record(stage, &mut tally, key, earlier.is_none(), dropped);
        }
        self.stages[stage as usize].tally = tally;
    }

    fn count_main_record(&self, stage: u32, tally: &mut Tally, key: JobKey, is_new: bool, dropped: &[u32]) {
        tally.stored_main += usize::from(is_new);
        let position = (key.batch, key.step);
        if position > tally.latest {
            tally.latest = position;
            tally.stored_in_latest = 0;
        }
        let (batch, step) = tally.latest;
        let is_new_in_latest = is_new && position == (batch, step);
        let had_dropped_out = self.is_per_host(key.step)
            && !dropped.contains(&key.lane)
            && self.stage(stage).steps.dropped.contains(&key.lane);
        if is_new_in_latest && !had_dropped_out {
            tally.stored_in_latest += 1;
        }
        for lane in dropped.iter().copied().filter(|_| self.is_per_host(step)) {
            let of_host = self.records_of(batch, step, lane..lane + 1).count() + usize::from(is_new_in_latest);
            tally.stored_in_latest -= of_host;
        }
    }

    /// The jobs with no record that the stage may yet come to.
    fn unreached(&self, stage: u32) -> usize {
        let (state, &StageProgress { batch, step, .. }) = (self.stage(stage), self.stage_progress(stage));
        if self.stage_progress(stage).state.is_final() || self.plan.is_rollback || batch >= state.batching.count() {
            return 0;
        }
        let dropped = state.steps.dropped.iter().filter(|lane| state.batch_of.get(lane) == Some(&batch)).count();
        let in_batch = state.batching.lanes(batch).len() - dropped;
        let later = (state.batching.lanes_from(batch + 1).len(), (state.batching.count() - batch - 1) as usize);
        let of_step = |index: u32| {
            let (lanes, batches) = if index >= step { (later.0 + in_batch, later.1 + 1) } else { later };
            self.plan.step(index).job_count(lanes, batches)
        };
        let ahead: usize = self.plan.stage(stage).steps.clone().map(of_step).sum();
        ahead - if state.tally.latest == (batch, step) { state.tally.stored_in_latest } else { 0 }
    }

    fn main_job_count(&self, stage: u32) -> usize {
        let batching = &self.stage(stage).batching;
        let (lanes, batches) = (batching.lanes_from(0).len(), batching.count() as usize);
        self.main_steps(stage).map(|step| self.plan.step(step).job_count(lanes, batches)).sum()
    }
}
