//! Counts a run's jobs by state without visiting them, since a listing shows the counts of runs with a million each.

use std::collections::BTreeMap;

use super::Course;
use crate::records::StopKind;
use crate::{JobCounts, JobKey, JobState};

/// What [`Course::keep`] keeps up to date.
#[derive(Clone, Debug, Default)]
pub(super) struct Tally {
    /// The jobs that have records, by state.
    stored: BTreeMap<JobState, u32>,
    /// How many of those belong to the main steps.
    stored_main: usize,
    /// The latest batch and main step that has a job with a record.
    place: (u32, u32),
    /// The records there, but for those of hosts that have dropped out.
    stored_in_place: usize,
}

impl Course {
    /// Whether every job of the main steps has a record, and no record shows a failure.
    pub(super) fn all_went_well(&self) -> bool {
        let has_failure = self.tally.stored.iter().any(|(state, count)| state.is_failure() && *count > 0);
        !has_failure && self.tally.stored_main == self.main_size()
    }

    pub(crate) fn counts(&self) -> JobCounts {
        let stop = self.progress.stop.as_ref();
        // These give the jobs that were not reached another state than skipped. Each ends the run at once.
        if stop.is_some_and(|stop| stop.kind == StopKind::Restore) {
            return self.keys(JobKey::default()).map(|key| (self.state_of(key), 1)).collect();
        }
        let pending = self.unreached();
        let mut passed_over = self.main_size() - self.tally.stored_main - pending;
        let mut stopped = None;
        if let Some(stop) = stop.filter(|_| self.jobs.is_empty() && (self.progress.batch, self.progress.step) > (0, 0))
        {
            let first_step = self.jobs_in(0, 0);
            passed_over -= first_step;
            stopped = Some((stop.job_state(), first_step as u32));
        }
        let derived = [(JobState::Pending, pending as u32), (JobState::Skipped, passed_over as u32)];
        self.tally.stored.iter().map(|(state, count)| (*state, *count)).chain(derived).chain(stopped).collect()
    }

    /// A job's record is about to be kept. `drops_out` is the host that newly drops out with it, if one does.
    pub(super) fn count_record(&mut self, key: JobKey, state: JobState, drops_out: Option<u32>) {
        let earlier = self.jobs.get(&key).map(|record| record.job.state);
        if let Some(count) = earlier.and_then(|state| self.tally.stored.get_mut(&state)) {
            *count -= 1;
        }
        *self.tally.stored.entry(state).or_default() += 1;
        if !self.is_main(key.step) {
            return;
        }
        self.tally.stored_main += usize::from(earlier.is_none());
        let place = (key.batch, key.step);
        if place > self.tally.place {
            self.tally.place = place;
            self.tally.stored_in_place = 0;
        }
        let (batch, step) = self.tally.place;
        let had_dropped_out = !self.is_solo(key.step) && self.failed.contains(&key.lane);
        if earlier.is_none() && place == (batch, step) && !had_dropped_out {
            self.tally.stored_in_place += 1;
        }
        if let Some(lane) = drops_out.filter(|_| !self.is_solo(step)) {
            let first = |lane| JobKey { batch, step, lane, item: 0 };
            let this_one = usize::from(earlier.is_none() && place == (batch, step));
            self.tally.stored_in_place -= self.jobs.range(first(lane)..first(lane + 1)).count() + this_one;
        }
    }

    /// The jobs with no record that the run may yet come to.
    fn unreached(&self) -> usize {
        let (batch, step) = (self.progress.batch, self.progress.step);
        let Some(hosts) = self.batches.get(batch as usize) else { return 0 };
        let dropped_out = self.failed.range(hosts.clone()).count();
        let later_batches = self.batches.len() - batch as usize - 1;
        let later_hosts = self.record.hosts.len() - hosts.end as usize;
        let of_step = |index: u32| {
            let (now, later) = match self.is_solo(index) {
                true => (self.lanes(batch, index).len(), self.lanes(batch, index).len() * later_batches),
                false => (hosts.len() - dropped_out, later_hosts),
            };
            (if index >= step { now + later } else { later }) * self.step(index).items.len().max(1)
        };
        let ahead: usize = (0..self.record.workflow.steps.len() as u32).map(of_step).sum();
        ahead - if self.tally.place == (batch, step) { self.tally.stored_in_place } else { 0 }
    }

    /// How many jobs it has if every step runs.
    pub(crate) fn size(&self) -> usize {
        (0..self.record.workflow.all_steps().count() as u32).map(|step| self.size_of(step)).sum()
    }

    /// The bytes of loop items in all the attempts that its jobs may have.
    pub(super) fn item_bytes(&self) -> usize {
        let of_step = |index: u32| {
            let crate::Step { items, retries, .. } = self.step(index);
            self.size_of(index) / items.len().max(1)
                * (*retries as usize + 1)
                * items.iter().map(String::len).sum::<usize>()
        };
        (0..self.record.workflow.all_steps().count() as u32).map(of_step).sum()
    }

    fn main_size(&self) -> usize {
        (0..self.record.workflow.steps.len() as u32).map(|step| self.size_of(step)).sum()
    }

    fn size_of(&self, step: u32) -> usize {
        match self.is_solo(step) {
            true if self.is_main(step) => self.jobs_in(0, step) * self.batches.len(),
            true => self.jobs_in(0, step),
            false => self.record.hosts.len() * self.step(step).items.len().max(1),
        }
    }

    fn jobs_in(&self, batch: u32, step: u32) -> usize {
        self.lanes(batch, step).len() * self.step(step).items.len().max(1)
    }
}
