//! Which hosts the job of a `playbook` step is for, and what it has made of each.
//!
//! It is one job for a whole batch, but it works on every host of that. So its hosts count as started, and those that it
//! reports as failed drop out one by one, as if each had had a job. If it fails with no such report, the batch halts.

use std::collections::BTreeSet;

use super::Execution;
use crate::plan::Placement;
use crate::{Attempt, AttemptId, HostName, Job, JobKey, JobState};

/// The output in which a playbook names the hosts that failed or were not reached, if all its others have finished.
const FAILED_HOSTS: &str = "failed_hosts";

impl Execution {
    pub(crate) fn is_play(&self, step: u32) -> bool {
        matches!(self.plan.step(step).placement, Placement::Runner(_))
    }

    /// The attempt, if it is a playbook's and has not ended. The id may be any that a caller has sent.
    pub(crate) fn running_play(&self, id: AttemptId) -> Option<&Attempt> {
        let attempt = self.attempts(id.job).last();
        attempt.filter(|last| last.id == id && last.state == JobState::Running && self.is_play(id.job.step))
    }

    /// The hosts that a playbook's job is to work on. Any other job has none.
    pub(crate) fn play_hosts(&self, key: JobKey) -> impl Iterator<Item = &HostName> {
        self.play_lanes(key).into_iter().map(|lane| &self.record.hosts[lane as usize])
    }

    pub(super) fn play_lanes(&self, key: JobKey) -> Vec<u32> {
        let mut lanes = if self.is_play(key.step) { self.lanes_of_step(key.batch, key.step) } else { Vec::new() };
        lanes.retain(|lane| !self.has_done_earlier(key, *lane));
        lanes
    }

    /// The lanes that a playbook's failed job has named. None if it has not said, or has named a host that is not one of
    /// its batch, such as `localhost`, whose tasks may have been for all.
    pub(super) fn reported_failures(&self, stage: u32, job: &Job) -> Option<BTreeSet<u32>> {
        let outcome = job.result().filter(|_| self.is_play(job.key.step) && job.state == JobState::Failed)?;
        let lane_of = |name: &str| {
            let lane = self.record.hosts.binary_search_by(|host| host.as_str().cmp(name)).ok()? as u32;
            self.stage(stage).batching.lanes(job.key.batch).binary_search(&lane).is_ok().then_some(lane)
        };
        outcome.outputs.get(FAILED_HOSTS)?.split(',').map(lane_of).collect()
    }

    /// Whether a playbook's job has been through all its tasks for this lane, in this run or in the one that it resumes.
    pub(super) fn has_played(&self, stage: u32, key: JobKey, lane: u32) -> bool {
        let went_well = |job: &Job| match self.stage(stage).play_failures.get(&key) {
            Some(failed) => !failed.contains(&lane),
            None => !job.has_failed(),
        };
        self.has_done_earlier(key, lane) || self.stored(key).is_some_and(|record| went_well(&record.job))
    }
}
