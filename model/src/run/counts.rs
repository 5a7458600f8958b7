//! Counts a run's jobs by state without visiting them, since a listing shows the counts of runs with a million each.

use std::collections::BTreeMap;

use super::Execution;
use crate::plan::Stage;
use crate::records::StopKind;
use crate::{JobCounts, JobKey, JobState};

/// What [`Execution::keep`] keeps up to date.
#[derive(Clone, Debug, Default)]
pub(super) struct Tally {
    /// The jobs that have records, by state.
    stored: BTreeMap<JobState, u32>,
    /// How many of those belong to the main stage.
    stored_main: usize,
    /// The latest batch and main step that has a job with a record.
    latest: (u32, u32),
    /// The records there, apart from those of hosts that have dropped out.
    stored_in_latest: usize,
}

impl Execution {
    pub(crate) fn counts(&self) -> JobCounts {
        let stop = self.progress.stop.as_ref();
        // After a restore the jobs that were not reached are lost, and not skipped. Such a run ends at once, and its
        // counts are then stored, so this is the one case in which the jobs are visited.
        if stop.is_some_and(|stop| stop.kind == StopKind::Restore) {
            return self.keys(JobKey::default()).map(|key| (self.state_of(key), 1)).collect();
        }
        let pending = self.unreached();
        let mut passed_over = self.main_job_count() - self.tally.stored_main - pending;
        let mut stopped = None;
        if let Some(stop) = stop
            && self.jobs.is_empty()
            && (self.progress.batch, self.progress.step) > (0, 0)
        {
            let first_step = self.plan.lanes(0, 0).len() * self.plan.step(0).jobs_per_lane as usize;
            passed_over -= first_step;
            stopped = Some((stop.job_state(), first_step as u32));
        }
        let derived = [(JobState::Pending, pending as u32), (JobState::Skipped, passed_over as u32)];
        self.tally.stored.iter().map(|(state, count)| (*state, *count)).chain(derived).chain(stopped).collect()
    }

    /// Whether every job of the main stage has a record, and no record shows a failure.
    pub(super) fn all_went_well(&self) -> bool {
        let has_failure = self.tally.stored.iter().any(|(state, count)| state.is_failure() && *count > 0);
        !has_failure && self.tally.stored_main == self.main_job_count()
    }

    /// A job's record is about to be kept. `drops_out` is the host that newly drops out with it, if one does.
    pub(super) fn count_record(&mut self, key: JobKey, state: JobState, drops_out: Option<u32>) {
        let earlier = self.jobs.get(&key).map(|record| record.job.state);
        if let Some(count) = earlier.and_then(|state| self.tally.stored.get_mut(&state)) {
            *count -= 1;
        }
        *self.tally.stored.entry(state).or_default() += 1;
        if !self.plan.is_main(key.step) {
            return;
        }
        self.tally.stored_main += usize::from(earlier.is_none());
        let position = (key.batch, key.step);
        if position > self.tally.latest {
            self.tally.latest = position;
            self.tally.stored_in_latest = 0;
        }
        let (batch, step) = self.tally.latest;
        let is_new_in_latest = earlier.is_none() && position == (batch, step);
        let had_dropped_out = self.is_per_host(key.step) && self.failed.contains(&key.lane);
        if is_new_in_latest && !had_dropped_out {
            self.tally.stored_in_latest += 1;
        }
        if let Some(lane) = drops_out.filter(|_| self.is_per_host(step)) {
            let first = |lane| JobKey { batch, step, lane, item: 0 };
            let of_host = self.jobs.range(first(lane)..first(lane + 1)).count() + usize::from(is_new_in_latest);
            self.tally.stored_in_latest -= of_host;
        }
    }

    /// The jobs with no record that the run may yet come to.
    fn unreached(&self) -> usize {
        let (batch, step) = (self.progress.batch, self.progress.step);
        let Some(hosts) = self.plan.batches().get(batch as usize) else { return 0 };
        let dropped_out = self.failed.range(hosts.clone()).count();
        let later_batches = self.plan.batches().len() - batch as usize - 1;
        let later_hosts = self.record.hosts.len() - hosts.end as usize;
        let of_step = |index: u32| {
            let (in_this_batch, in_later_batches) = if self.is_per_host(index) {
                (hosts.len() - dropped_out, later_hosts)
            } else {
                let lanes = self.plan.lanes(batch, index).len();
                (lanes, lanes * later_batches)
            };
            let lanes = if index >= step { in_this_batch + in_later_batches } else { in_later_batches };
            lanes * self.plan.step(index).jobs_per_lane as usize
        };
        let ahead: usize = self.plan.steps_of(Stage::Main).map(of_step).sum();
        ahead - if self.tally.latest == (batch, step) { self.tally.stored_in_latest } else { 0 }
    }

    fn main_job_count(&self) -> usize {
        self.plan.job_count(self.plan.steps_of(Stage::Main))
    }
}
