//! What follows from the records of one stage: who takes part, in which batches, and what has become of each.

use std::collections::{BTreeMap, BTreeSet};

use super::Execution;
use super::batches::Batching;
use super::counts::Tally;
use crate::catalog::HostOutcome;
use crate::plan::{Placement, StagePlan};
use crate::records::{FixedBatch, KeptStage, Roster};
use crate::{AttemptId, HostName, Job, JobKey, Phase};

/// A *lane* here is the index of a host among the run's. A stage that runs on any one host, or on none, has the one
/// lane 0 instead, because its keys must be known before its host is.
#[derive(Clone, Debug, Default)]
pub(super) struct StageExecution {
    pub roster: Option<Roster>,
    pub batching: Batching,
    /// The host of a stage that runs on any one, once that is known.
    pub host: Option<u32>,
    pub steps: Outcomes,
    pub rollback: Outcomes,
    /// The batch of each lane that has a record.
    pub batch_of: BTreeMap<u32, u32>,
    /// If the stage has a budget, the fencing token of each lane's last attempt at its `steps`.
    pub last_fence: BTreeMap<u32, u64>,
    /// The hosts on which a step for a whole batch has failed.
    pub halted_by: BTreeSet<HostName>,
    /// The last attempts that ended without their hosts' word, by batch, and by lane if their step has one for each.
    pub lost: BTreeSet<(u32, Option<u32>, AttemptId)>,
    /// The lanes that the failed job of a playbook has named.
    pub play_failures: BTreeMap<JobKey, BTreeSet<u32>>,
    pub tally: Tally,
}

/// What the jobs of one list of steps have come to.
#[derive(Clone, Debug, Default)]
pub(super) struct Outcomes {
    /// The lanes for which a job has started.
    pub started: BTreeSet<u32>,
    /// The lanes in which a job has failed.
    pub failed: BTreeSet<u32>,
    /// Those of them that went no further for it.
    pub dropped: BTreeSet<u32>,
    /// The batches of which a job has started.
    pub begun: BTreeSet<u32>,
    /// The batches in which a step for all their hosts has failed, so that none of those can go on.
    pub halted: BTreeSet<u32>,
    /// Those, and the batches in which such a step has failed and let them go on.
    pub spoiled: BTreeSet<u32>,
}

impl StageExecution {
    pub fn new(plan: &StagePlan, kept: Option<&KeptStage>, is_rollback: bool) -> StageExecution {
        let mut stage = StageExecution { host: kept.and_then(|kept| kept.host), ..Default::default() };
        match kept {
            Some(kept) if kept.is_done => {}
            Some(kept) if is_rollback => stage.take_over(kept),
            _ if plan.has_one_lane() => stage.batching = Batching::new(vec![0], None),
            _ if plan.is_chosen_late => {}
            _ => {
                let is_done = |host: &u32| kept.is_some_and(|kept| kept.done.0.binary_search(host).is_ok());
                let hosts = plan.hosts.iter().copied().filter(|host| !is_done(host));
                stage.batching = Batching::new(hosts.collect(), plan.sizes.as_ref());
            }
        }
        stage
    }

    pub fn set_roster(&mut self, plan: &StagePlan, roster: Roster) {
        if !plan.has_one_lane() {
            self.batching = Batching::new(roster.hosts.0.clone(), plan.sizes.as_ref());
        }
        self.roster = Some(roster);
    }

    /// Takes in the next batches that a budget has allowed.
    pub fn fix_batches(&mut self, plan: &StagePlan, batches: &[FixedBatch]) {
        if plan.any {
            self.host = batches.first().and_then(|batch| batch.hosts.0.first().copied()).or(self.host);
            self.batching.fix(batches.iter().map(|_| &[0][..]), None);
        } else {
            self.batching.fix(batches.iter().map(|batch| &batch.hosts.0[..]), plan.sizes.as_ref());
        }
    }

    /// A run that rolls another back has that run's batches, as if it had started them itself.
    fn take_over(&mut self, kept: &KeptStage) {
        self.batching = Batching::of(kept.batches.iter().map(|batch| &batch.lanes.0[..]));
        for (number, batch) in (0..).zip(&kept.batches) {
            self.steps.begun.insert(number);
            self.steps.started.extend(&batch.lanes.0);
            self.batch_of.extend(batch.lanes.0.iter().map(|lane| (*lane, number)));
            self.lost.extend(batch.lost.iter().map(|lost| (number, lost.lane, lost.attempt)));
        }
    }
}

impl Execution {
    pub(super) fn stage(&self, stage: u32) -> &StageExecution {
        &self.stages[stage as usize]
    }

    /// The index of a lane's host among the run's, if it has one by now.
    pub(super) fn host_index(&self, stage: u32, lane: u32) -> Option<u32> {
        if self.plan.stage(stage).has_one_lane() { self.stage(stage).host } else { Some(lane) }
    }

    pub(super) fn host_of_lane(&self, stage: u32, lane: u32) -> Option<&HostName> {
        self.record.hosts.get(self.host_index(stage, lane)? as usize)
    }

    /// The lane that a host of the run has in a stage, if it takes part in that.
    pub(super) fn lane_of(&self, stage: u32, host: u32) -> Option<u32> {
        let (plan, state) = (self.plan.stage(stage), self.stage(stage));
        if plan.has_one_lane() {
            return (state.host == Some(host)).then_some(0);
        }
        let takes_part = match plan.is_chosen_late {
            true => state.batch_of.contains_key(&host) || self.kept_index.batch_of(stage, host).is_some(),
            false => plan.hosts.binary_search(&host).is_ok(),
        };
        takes_part.then_some(host)
    }

    /// The hosts among which a stage that runs on any one has its choice.
    pub(super) fn pool(&self, stage: u32) -> &[u32] {
        self.stage(stage).roster.as_ref().map_or(&self.plan.stage(stage).hosts, |roster| &roster.hosts.0)
    }

    /// How many hosts take part in a stage.
    pub(super) fn host_count(&self, stage: u32) -> usize {
        if self.plan.stage(stage).is_hostless { 0 } else { self.stage(stage).batching.lanes_from(0).len() }
    }

    /// Whether a stage can no longer succeed.
    pub(super) fn is_doomed(&self, stage: u32) -> bool {
        let steps = &self.stage(stage).steps;
        !steps.halted.is_empty() || steps.dropped.len() > self.allowed_failures(stage)
    }

    pub(super) fn allowed_failures(&self, stage: u32) -> usize {
        // Its only host is the whole of a stage that runs on any one, whatever the workflow's default tolerates.
        if self.plan.stage(stage).any { 0 } else { self.plan.stage(stage).max_failures.of(self.host_count(stage)) }
    }

    /// What a batch's `steps` or `rollback` have made of one lane, once none of their jobs is live.
    pub(super) fn outcome_of(&self, stage: u32, phase: Phase, batch: u32, lane: u32) -> HostOutcome {
        let state = self.stage(stage);
        let outcomes = if phase == Phase::Rollback { &state.rollback } else { &state.steps };
        // A host that lacks only a last wait, which another's failure has cut short, is in service.
        let steps = self.plan.stage(stage).list(phase);
        let is_needed = |step: &u32| phase == Phase::Rollback || !self.definition(*step).is_wait();
        let step = steps.clone().rfind(is_needed).unwrap_or(steps.end - 1);
        let (plan, item) = (self.plan.step(step), self.plan.step(step).jobs_per_lane - 1);
        let last = JobKey { batch, step, lane: if plan.placement.is_per_host() { lane } else { 0 }, item };
        // A host that stays in the run after such a failure is in service, but it has not been rolled back.
        let failed_batches = if phase == Phase::Rollback { &outcomes.spoiled } else { &outcomes.halted };
        let is_complete =
            !outcomes.failed.contains(&lane) && !failed_batches.contains(&batch) && self.stored(last).is_some();
        match (is_complete, outcomes.started.contains(&lane)) {
            (true, true) => HostOutcome::Succeeded,
            // A rollback whose conditions found nothing to undo has succeeded all the same.
            (true, false) if phase == Phase::Rollback => HostOutcome::Succeeded,
            (false, true) => HostOutcome::Failed,
            (_, false) => HostOutcome::Untouched,
        }
    }

    /// The hosts that failed, and those that were left half done when a step for their whole batch failed, by index.
    pub(super) fn dropped_out(&self) -> BTreeSet<u32> {
        let of_stage = |stage| {
            let StageExecution { steps, batching, .. } = self.stage(stage);
            let halted = steps.halted.iter().flat_map(|batch| batching.lanes(*batch));
            let stranded = halted.filter(|lane| steps.started.contains(lane));
            steps.dropped.iter().chain(stranded).filter_map(move |lane| self.host_index(stage, *lane))
        };
        self.plan.stage_indexes().flat_map(of_stage).collect()
    }

    /// The hosts on whose behalf a job has started, by index.
    pub(super) fn started_hosts(&self) -> BTreeSet<u32> {
        let of_stage =
            |stage| self.stage(stage).steps.started.iter().filter_map(move |lane| self.host_index(stage, *lane));
        self.plan.stage_indexes().flat_map(of_stage).collect()
    }

    /// What templates see as `run.failed_hosts`.
    pub(super) fn failed_hosts(&self) -> Vec<&HostName> {
        let dropped = self.dropped_out().into_iter().map(|index| &self.record.hosts[index as usize]);
        Vec::from_iter(dropped.chain(self.stages.iter().flat_map(|stage| &stage.halted_by)).collect::<BTreeSet<_>>())
    }

    /// Notes what a job's record means for its stage's hosts. A new leader sees only a job's last record, so this goes by
    /// all its attempts, and not by what has changed. Returns the lanes that newly drop out of its `steps`.
    pub(super) fn note_job(&mut self, stage: u32, job: &Job) -> Vec<u32> {
        let Job { key, host, attempts, .. } = job;
        let (played, reported) = (self.play_lanes(*key), self.reported_failures(stage, job));
        let (plan, step, hosts) = (self.plan.stage(stage), self.plan.step(key.step), &self.record.hosts);
        let state = &mut self.stages[stage as usize];
        let index_of = |host: &HostName| hosts.binary_search(host).ok().map(|index| index as u32);
        if plan.any && step.placement == Placement::EachHost && step.phase == Phase::Steps {
            state.host = state.host.or_else(|| index_of(&attempts.first()?.host));
        }
        let lane_on = |host: Option<&HostName>| match step.placement {
            Placement::EachHost | Placement::Delegate(_) => Some(key.lane),
            Placement::AnyOfBatch => index_of(host?),
            Placement::OwnHosts(_) | Placement::AnyOf(_) | Placement::Runner(_) | Placement::Nowhere => None,
        };
        let lane = lane_on(host.as_ref());
        let lanes = || played.iter().copied().chain(lane);
        state.batch_of.extend(lanes().map(|lane| (lane, key.batch)));
        if step.phase != Phase::Rollback {
            let entry =
                |attempt: &crate::Attempt| (key.batch, step.placement.is_per_host().then_some(key.lane), attempt.id);
            // Only a guarded job is tried again after a loss, and only once the lost attempt is dead.
            if let [.., earlier, _] = &attempts[..] {
                state.lost.remove(&entry(earlier));
            }
            state.lost.extend(attempts.last().filter(|last| last.state.is_final() && last.result.is_none()).map(entry));
        }

        if let Some(last) = attempts.last().filter(|_| plan.budget.is_some() && step.phase == Phase::Steps) {
            for lane in lanes() {
                let fence = state.last_fence.entry(lane).or_default();
                *fence = last.fence.max(*fence);
            }
        }

        let has_host = !plan.any || state.host.is_some();
        let outcomes = match step.phase {
            Phase::Steps => &mut state.steps,
            Phase::Rollback => &mut state.rollback,
            Phase::Rescue | Phase::OnFailure | Phase::Always => return Vec::new(),
        };
        for attempt in attempts {
            outcomes.started.extend(lane_on(Some(&attempt.host)).filter(|_| has_host));
            outcomes.begun.insert(key.batch);
        }
        outcomes.started.extend(played.iter().filter(|_| !attempts.is_empty()));
        if !job.has_failed() {
            return Vec::new();
        }
        let is_for_all = !step.placement.is_per_host() && reported.is_none();
        let mut failed = Vec::from_iter(reported.iter().flatten().copied().chain(lane));
        state.play_failures.extend(reported.map(|lanes| (*key, lanes)));
        outcomes.failed.extend(&failed);
        outcomes.spoiled.extend(is_for_all.then_some(key.batch));
        if step.continues_on_error {
            return Vec::new();
        }
        failed.retain(|lane| outcomes.dropped.insert(*lane) && step.phase == Phase::Steps);
        if is_for_all {
            outcomes.halted.insert(key.batch);
            // A playbook's runner is not what it has failed on.
            let is_culprit = step.phase == Phase::Steps && !matches!(step.placement, Placement::Runner(_));
            let culprit = host.as_ref().or(attempts.last().map(|attempt| &attempt.host));
            state.halted_by.extend(culprit.filter(|_| is_culprit).cloned());
        }
        failed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::{JobRecord, RunRecord};
    use crate::{JobState, Step, Workflow};

    #[test]
    fn the_failed_hosts_are_those_left_half_done_and_the_one_that_stopped_them() {
        let mut workflow = Workflow::new("all", Step::default());
        workflow.steps.push(Step { hosts: "db".into(), ..Default::default() });
        let [web, db] = ["web", "db"].map(|name| name.parse::<HostName>().unwrap());
        let (hosts, step_hosts) = (vec![web.clone()], [(1, vec![db.clone()])].into());
        let mut run = Execution::new(RunRecord { workflow, hosts, step_hosts, ..Default::default() });
        for (step, state) in [(0, JobState::Succeeded), (1, JobState::Failed)] {
            let job =
                Job { state, attempts: vec![Default::default()], ..run.job(JobKey { step, ..Default::default() }) };
            run.keep(JobRecord { job, ..Default::default() });
        }
        assert_eq!(run.failed_hosts(), [&db, &web]);
    }
}
