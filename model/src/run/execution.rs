//! One run's records, and everything that follows from them: which jobs it has, and where each stands.
//!
//! Only jobs that have started or ended are stored. The leader and the readers of history derive the rest here.

use std::collections::{BTreeMap, BTreeSet};

use super::counts::Tally;
use super::templates::Memo;
use crate::admission::clipped;
use crate::limits::{MAX_STORED_ITEM_BYTES, SHORT_ITEM_BYTES};
use crate::plan::{ExecutionPlan, Placement, Stage};
use crate::records::{JobRecord, Progress, Record, RunRecord, StopKind};
use crate::{Attempt, HostName, Job, JobKey, JobState, Run, RunFilter, RunState, Step};

const PAGE_BYTES: usize = 8 << 20;

/// A run and its jobs.
///
/// Everything here follows from the run's records, in whatever order they are kept. That is what lets a new leader go
/// on where the last one stopped, and lets any controller show a run from the store or the archive.
#[derive(Clone, Debug)]
pub struct Execution {
    pub(super) record: RunRecord,
    pub(super) plan: ExecutionPlan,
    pub(super) progress: Progress,
    pub(super) jobs: BTreeMap<JobKey, JobRecord>,
    /// The hosts that have failed a step and dropped out, by index.
    pub(super) failed: BTreeSet<u32>,
    /// The hosts on whose behalf a job has started, by index.
    pub(super) started: BTreeSet<u32>,
    /// The batch in which a step that runs once for all its hosts has failed, so that none can go on.
    pub(super) halted: Option<u32>,
    /// The hosts on which it failed.
    halted_by: BTreeSet<HostName>,
    /// The latest batch of which a job has had an attempt.
    pub(super) begun: Option<u32>,
    /// The jobs that have a running attempt.
    running: BTreeSet<JobKey>,
    pub(super) tally: Tally,
    /// What its templates have needed so far.
    pub(super) memo: Memo,
}

impl Execution {
    pub fn new(record: RunRecord) -> Execution {
        let plan = ExecutionPlan::new(&record);
        Execution::with_plan(record, plan)
    }

    /// Gathers runs from their records, where each run's own record comes before its others.
    pub fn gather(records: impl IntoIterator<Item = Record>) -> Vec<Execution> {
        let mut runs: Vec<Execution> = Vec::new();
        for record in records {
            match (record, runs.last_mut()) {
                (Record::Run(run), _) => runs.push(Execution::new(*run)),
                (Record::Progress(run, progress), Some(last)) if run == last.record.id => last.progress = *progress,
                (Record::Job(job), Some(last)) if job.job.run == last.record.id => last.keep(*job),
                _ => {}
            }
        }
        runs
    }

    pub fn record(&self) -> &RunRecord {
        &self.record
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn summary(&self) -> Run {
        if let Some(run) = &self.progress.finished {
            return run.clone();
        }
        let RunRecord { workflow, step_hosts, .. } = &self.record;
        let own = step_hosts.keys().map(|index| self.definition(*index)).flat_map(|step| [&step.hosts, &step.delegate]);
        let own = BTreeSet::from_iter(own.filter(|target| !target.is_empty()));
        Run {
            step_targets: own.into_iter().take(8).map(|target| clipped(target, 100)).collect(),
            id: self.record.id,
            name: if workflow.name.is_empty() { self.definition(0).action.summary() } else { workflow.name.clone() },
            target: clipped(&workflow.hosts, 200),
            user: self.record.user.clone(),
            schedule: self.record.schedule.clone(),
            rule: self.record.rule.clone(),
            depth: self.record.depth,
            state: self.state(),
            reason: self.progress.stop.as_ref().map(|stop| stop.reason.clone()).unwrap_or_default(),
            submitted_at: self.record.submitted_at,
            started_at: self.progress.started_at,
            finished_at: None,
            hosts: self.record.hosts.len() as u32,
            batches: self.plan.batches().len() as u32,
            counts: self.counts(),
            waiting_for: None,
        }
    }

    /// Its jobs in order, from `from` on. Clean-up jobs appear once they have started or ended.
    pub fn jobs(&self, from: JobKey) -> impl Iterator<Item = Job> {
        self.keys(from).map(|key| self.job(key))
    }

    /// At most `limit` of those, and fewer where loop items or attempts make them large.
    pub fn page(&self, from: JobKey, limit: usize) -> Vec<Job> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        for job in self.jobs(from).take(limit) {
            bytes += bulk(&job);
            page.push(job);
            if bytes >= PAGE_BYTES {
                break;
            }
        }
        page
    }

    /// Whether more jobs may follow such a page.
    pub fn is_full_page(page: &[Job], limit: usize) -> bool {
        page.len() == limit || page.iter().map(bulk).sum::<usize>() >= PAGE_BYTES
    }

    pub fn attempts(&self, key: JobKey) -> &[Attempt] {
        self.jobs.get(&key).map_or(&[], |record| &record.job.attempts)
    }

    pub fn job(&self, key: JobKey) -> Job {
        let step = self.definition(key.step);
        let item = || step.items.get(key.item as usize).cloned().unwrap_or_default();
        match self.jobs.get(&key).map(|record| &record.job) {
            // A large item is left out of the job's record.
            Some(job) if job.item.is_empty() => return Job { item: item(), ..job.clone() },
            Some(job) => return job.clone(),
            None => {}
        }
        let (state, reason) = self.derived_state(key);
        Job {
            run: self.record.id,
            key,
            host: self.host_of(key).cloned(),
            step: step.id.clone(),
            item: item(),
            state,
            reason: reason.to_owned(),
            timeout: step.timeout,
            attempts: Vec::new(),
            waiting_for: None,
        }
    }

    pub(crate) fn with_plan(record: RunRecord, plan: ExecutionPlan) -> Execution {
        Execution {
            record,
            plan,
            progress: Progress::default(),
            jobs: BTreeMap::new(),
            failed: BTreeSet::new(),
            started: BTreeSet::new(),
            halted: None,
            halted_by: BTreeSet::new(),
            begun: None,
            running: BTreeSet::new(),
            tally: Tally::default(),
            memo: Memo::default(),
        }
    }

    pub(crate) fn plan(&self) -> &ExecutionPlan {
        &self.plan
    }

    /// A step as it was submitted, with the texts that are expanded for each job.
    pub(crate) fn definition(&self, step: u32) -> &Step {
        self.record.workflow.all_steps().nth(step as usize).expect("job keys come from the workflow's steps")
    }

    /// The state of a run that has not ended.
    pub(crate) fn state(&self) -> RunState {
        if self.progress.started_at.is_some() { RunState::Running } else { RunState::Pending }
    }

    pub(crate) fn matches(&self, filter: &RunFilter) -> bool {
        filter.matches(self.state(), &self.record.schedule, &self.record.rule, &self.record.user)
    }

    pub(crate) fn stored(&self, key: JobKey) -> Option<&JobRecord> {
        self.jobs.get(&key)
    }

    pub(crate) fn stored_count(&self) -> usize {
        self.jobs.len()
    }

    /// The host that a job is for, unless it is for any. A delegate may execute it on that one's behalf.
    pub(crate) fn host_of(&self, key: JobKey) -> Option<&HostName> {
        match &self.plan.step(key.step).placement {
            Placement::EachHost | Placement::Delegate(_) => self.record.hosts.get(key.lane as usize),
            Placement::OwnHosts(hosts) => hosts.get(key.lane as usize),
            Placement::AnyOfBatch | Placement::AnyOf(_) => None,
        }
    }

    /// The attempts that are running.
    pub(crate) fn running(&self) -> impl Iterator<Item = &Attempt> {
        self.running.iter().filter_map(|key| self.attempts(*key).last())
    }

    /// The record of a job as it stands, or as it would be if the job had one.
    pub(crate) fn record_of(&self, key: JobKey) -> JobRecord {
        let stored = self.jobs.get(&key).cloned();
        let mut record = stored.unwrap_or_else(|| JobRecord { job: self.job(key), ..Default::default() });
        let max_item_bytes = if self.plan.has_bulky_items { SHORT_ITEM_BYTES } else { MAX_STORED_ITEM_BYTES };
        if record.job.item.len() > max_item_bytes {
            record.job.item = String::new();
        }
        record
    }

    pub(crate) fn keys(&self, from: JobKey) -> impl Iterator<Item = JobKey> {
        let cleanup = JobKey { batch: self.plan.cleanup_batch(), ..Default::default() }.max(from);
        self.main_keys(from).chain(self.jobs.range(cleanup..).map(|(key, _)| *key))
    }

    pub(crate) fn state_of(&self, key: JobKey) -> JobState {
        self.jobs.get(&key).map_or_else(|| self.derived_state(key).0, |record| record.job.state)
    }

    /// Takes in a job's record, in place of any earlier one.
    pub(crate) fn keep(&mut self, record: JobRecord) {
        let Job { key, state, attempts, .. } = &record.job;
        let is_main = self.plan.is_main(key.step);
        self.memo.job_changed(key.step, is_main && (state.is_failure() || self.halted.is_some()));
        let drops_out = if is_main { self.note_main_job(&record.job) } else { None };
        self.count_record(*key, *state, drops_out);
        self.failed.extend(drops_out);
        if attempts.last().is_some_and(|attempt| attempt.state == JobState::Running) {
            self.running.insert(*key);
        } else {
            self.running.remove(key);
        }
        self.jobs.insert(*key, record);
    }

    /// Notes what a job of the main stage means for the run's hosts. Returns the host that newly drops out with it.
    fn note_main_job(&mut self, Job { key, state, host, attempts, .. }: &Job) -> Option<u32> {
        let step = self.plan.step(key.step);
        let index_of = |host: &HostName| {
            let index = self.record.hosts.binary_search(host).ok()?;
            (!step.placement.has_own_hosts()).then_some(index as u32)
        };
        let own_index = host.as_ref().and_then(index_of);
        // A new leader sees only a job's last record, so this goes by all its attempts, and not by what has changed.
        for attempt in attempts {
            self.started.extend(if step.options.any_host { index_of(&attempt.host) } else { own_index });
            self.begun = self.begun.max(Some(key.batch));
        }
        if !state.is_failure() || step.continues_on_error {
            return None;
        }
        if !step.placement.is_per_host() {
            self.halted = Some(key.batch);
            self.halted_by.extend(host.as_ref().or(attempts.last().map(|attempt| &attempt.host)).cloned());
        }
        own_index.filter(|index| !self.failed.contains(index))
    }

    /// What templates see as `run.failed_hosts`.
    pub(super) fn failed_hosts(&self) -> Vec<&HostName> {
        let dropped = self.dropped_out().into_iter().map(|index| &self.record.hosts[index as usize]);
        Vec::from_iter(dropped.chain(&self.halted_by).collect::<BTreeSet<_>>())
    }

    /// The hosts that failed, and those that were left half done when a step for their whole batch failed.
    pub(super) fn dropped_out(&self) -> BTreeSet<u32> {
        let stranded =
            self.halted.iter().flat_map(|batch| self.started.range(self.plan.batches()[*batch as usize].clone()));
        self.failed.iter().chain(stranded).copied().collect()
    }

    /// The jobs of an earlier step whose results the job `viewer` sees: those of its own host if both steps have a lane
    /// for each host, or else those of its batch, or else all.
    pub(super) fn jobs_seen_by(&self, step: u32, viewer: JobKey) -> impl Iterator<Item = &Job> {
        let has_host = self.is_per_host(viewer.step);
        let batches = if !self.plan.is_main(step) || self.plan.is_main(viewer.step) {
            viewer.batch..viewer.batch + 1
        } else if has_host {
            // A clean-up job looks back at the batch that its host was in.
            let batch = self.plan.batches().partition_point(|batch| batch.end <= viewer.lane) as u32;
            batch..batch + 1
        } else {
            0..self.plan.cleanup_batch()
        };
        let lanes = if has_host && self.is_per_host(step) { viewer.lane..viewer.lane + 1 } else { 0..u32::MAX };
        let key = move |batch, lane| JobKey { batch, step, lane, item: 0 };
        batches
            .flat_map(move |batch| self.jobs.range(key(batch, lanes.start)..key(batch, lanes.end)))
            .map(|(_, record)| &record.job)
    }

    /// The loop item for an event about this job, unless repeating it there could fill the store.
    pub(super) fn item_for_event(&self, record: &JobRecord) -> String {
        let item = self.definition(record.job.key.step).items.get(record.job.key.item as usize);
        let is_repeated = self.plan.has_bulky_items || (record.requeues > 0 && !record.job.state.is_final());
        item.filter(|item| !is_repeated || item.len() <= SHORT_ITEM_BYTES).cloned().unwrap_or_default()
    }

    pub(super) fn is_per_host(&self, step: u32) -> bool {
        self.plan.step(step).placement.is_per_host()
    }

    /// The keys of the main stage's jobs, from `from` on. It skips whole steps and lanes, so a late page is cheap.
    pub(super) fn main_keys(&self, from: JobKey) -> impl Iterator<Item = JobKey> {
        let steps_of = move |batch| self.plan.steps_of(Stage::Main).map(move |step| (batch, step));
        let positions = (from.batch..self.plan.cleanup_batch()).flat_map(steps_of);
        positions.filter(move |position| *position >= (from.batch, from.step)).flat_map(move |(batch, step)| {
            let items = self.plan.step(step).jobs_per_lane;
            self.plan
                .lanes(batch, step)
                .filter(move |lane| (batch, step, *lane) >= (from.batch, from.step, from.lane))
                .flat_map(move |lane| (0..items).map(move |item| JobKey { batch, step, lane, item }))
                .filter(move |key| *key >= from)
        })
    }

    /// The state and reason of a job that has no record.
    fn derived_state(&self, key: JobKey) -> (JobState, &str) {
        let Progress { batch, step, stop, .. } = &self.progress;
        if self.plan.is_main(key.step) && self.is_per_host(key.step) && self.failed.contains(&key.lane) {
            return (JobState::Skipped, "not reached: an earlier job of this host did not succeed");
        }
        if (key.batch, key.step) >= (*batch, *step) {
            return (JobState::Pending, "");
        }
        match stop {
            // The job may have started after the backup was made, so nobody knows what became of it.
            Some(stop) if stop.kind == StopKind::Restore => (stop.job_state(), &stop.reason),
            // A run that was stopped before anything happened shows that in the jobs of its first step.
            Some(stop) if self.jobs.is_empty() && (key.batch, key.step) == (0, 0) => (stop.job_state(), &stop.reason),
            Some(stop) => (JobState::Skipped, &stop.reason),
            None => (JobState::Skipped, "not reached: an earlier job did not succeed"),
        }
    }
}

/// The bytes of what can make a job large.
fn bulk(job: &Job) -> usize {
    job.item.len() + job.attempts.len() * size_of::<Attempt>()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Workflow;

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
