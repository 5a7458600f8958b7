//! One run's records, and everything that follows from them: which jobs it has, and where each stands.
//!
//! Only jobs that have started or ended are stored. The leader and the readers of history derive the rest here.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::approvals::Approvals;
use super::counts::Tally;
use super::kept::KeptIndex;
use super::stage::StageExecution;
use super::templates::Memo;
use crate::limits::{MAX_STORED_ITEM_BYTES, SHORT_ITEM_BYTES};
use crate::plan::{ExecutionPlan, Placement};
use crate::records::{JobRecord, Progress, Record, RunPart, RunRecord, Stop, StopKind};
use crate::{Artifact, Attempt, AttemptId, HostName, Job, JobKey, JobState, Outcome, Phase, Step};

const PAGE_BYTES: usize = 8 << 20;

/// A run and its jobs.
///
/// Everything here follows from the run's records, in whatever order they are kept. That is what lets a new leader go
/// on where the last one stopped, and lets any controller show a run from the store or the archive.
#[derive(Clone, Debug)]
pub struct Execution {
    pub(super) record: RunRecord,
    pub(super) plan: ExecutionPlan,
    /// It always has an entry for each stage, unlike the [stored form](Execution::stored_progress).
    pub(super) progress: Progress,
    /// Each under the first step of its list, so that they come list by list.
    jobs: BTreeMap<(u32, JobKey), JobRecord>,
    pub(super) stages: Vec<StageExecution>,
    pub(super) cleanup_tally: Tally,
    /// The jobs that have a running attempt.
    running: BTreeSet<JobKey>,
    /// What hosts have since reported of the lost attempts that it may have to roll back.
    pub(super) late: BTreeMap<AttemptId, Outcome>,
    /// The latest that each `save` step has stored, whether or not its attempt went on to succeed.
    saved: BTreeMap<String, Artifact>,
    pub(super) approvals: Approvals,
    pub(super) kept_index: KeptIndex,
    /// What its templates have needed so far.
    pub(super) memo: Memo,
}

/// All the records of one run.
#[derive(Default)]
pub(crate) struct StoredRun {
    pub record: RunRecord,
    pub progress: Progress,
    pub parts: Vec<RunPart>,
    pub jobs: Vec<JobRecord>,
}

impl StoredRun {
    /// Adds a record to its run, which is the last so far unless the record begins a new one. Others are passed over.
    pub fn collect(runs: &mut Vec<StoredRun>, record: Record) {
        match (record, runs.last_mut()) {
            (Record::Run(run), _) => runs.push(StoredRun { record: *run, ..Default::default() }),
            (Record::Progress(run, progress), Some(last)) if run == last.record.id => last.progress = *progress,
            (Record::RunPart(run, part), Some(last)) if run == last.record.id => last.parts.push(*part),
            (Record::Job(job), Some(last)) if job.job.run == last.record.id => last.jobs.push(*job),
            _ => {}
        }
    }
}

impl From<StoredRun> for Execution {
    fn from(StoredRun { record, progress, parts, mut jobs }: StoredRun) -> Execution {
        let mut execution = Execution::new(record);
        // A stage's batches are cut from its roster, and cutting them again after each one would take too long.
        let mut batches = Vec::new();
        for part in parts {
            match part {
                RunPart::Batch(batch) => batches.push(batch),
                other => execution.keep_part(other),
            }
        }
        batches.sort_by_key(|batch| (batch.stage, batch.batch));
        for of_stage in batches.chunk_by(|one, next| one.stage == next.stage) {
            let stage = of_stage[0].stage;
            execution.stages[stage as usize].fix_batches(execution.plan.stage(stage), of_stage);
        }
        execution.set_progress(progress);
        // Which hosts a playbook's job had depends on those that dropped out before it.
        jobs.sort_by_key(|record| record.job.key);
        for job in jobs {
            execution.keep(job);
        }
        execution
    }
}

impl Execution {
    pub fn new(record: RunRecord) -> Execution {
        let plan = ExecutionPlan::new(&record);
        Execution::with_plan(record, plan)
    }

    /// Gathers runs from their records, where each run's own record comes before its others.
    pub fn gather(records: impl IntoIterator<Item = Record>) -> Vec<Execution> {
        let mut runs = Vec::new();
        records.into_iter().for_each(|record| StoredRun::collect(&mut runs, record));
        runs.into_iter().map(Execution::from).collect()
    }

    pub fn record(&self) -> &RunRecord {
        &self.record
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Its jobs from `from` on, one list of steps after another. Those of rescue, rollback and clean-up steps appear once
    /// they have started or ended.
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
        self.stored(key).map_or(&[], |record| &record.job.attempts)
    }

    pub fn job(&self, key: JobKey) -> Job {
        let (step, plan) = (self.definition(key.step), self.plan.step(key.step));
        let item = || step.items.get(key.item as usize).cloned().unwrap_or_default();
        if let Some(JobRecord { job, .. }) = self.stored(key) {
            // A large item is left out of the job's record, and the first release stored no phase.
            let item = if job.item.is_empty() { item() } else { job.item.clone() };
            return Job { item, phase: plan.phase, ..job.clone() };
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
            timeout: plan.options.timeout.filter(|_| !step.is_wait()),
            attempts: Vec::new(),
            waiting_for: None,
            stage: plan.stage.map_or("", |stage| self.stage_id(stage)).to_owned(),
            phase: plan.phase,
            ignored: false,
            quiet: step.until.is_some(),
            playbook: step.is_playbook(),
        }
    }

    /// Those that its `save` steps have made, and those that it has kept of an earlier run.
    pub fn artifacts(&self) -> impl Iterator<Item = &Artifact> {
        let names = BTreeSet::from_iter(self.stored_artifacts().map(|artifact| artifact.name.as_str()));
        names.into_iter().filter_map(|name| self.artifact(name))
    }

    pub fn artifact(&self, name: &str) -> Option<&Artifact> {
        let has_succeeded = |Artifact { attempt: id, .. }: &&Artifact| {
            self.attempts(id.job).last().is_some_and(|last| last.id == *id && last.state == JobState::Succeeded)
        };
        let kept = || self.record.kept.as_ref()?.artifacts.iter().find(|artifact| artifact.name == name);
        self.saved.get(name).filter(has_succeeded).or_else(kept)
    }

    /// The same with those whose attempts have not succeeded yet.
    pub(crate) fn stored_artifacts(&self) -> impl Iterator<Item = &Artifact> {
        self.saved.values().chain(self.record.kept.iter().flat_map(|kept| &kept.artifacts))
    }

    pub(crate) fn with_plan(record: RunRecord, plan: ExecutionPlan) -> Execution {
        let of_stage = |(index, stage)| {
            let kept = record.kept.as_ref().and_then(|kept| kept.stages.get::<usize>(index));
            StageExecution::new(stage, kept, plan.is_rollback)
        };
        let mut execution = Execution {
            stages: plan.stages.iter().enumerate().map(of_stage).collect(),
            kept_index: KeptIndex::new(record.kept.as_deref()),
            record,
            plan,
            progress: Progress::default(),
            jobs: BTreeMap::new(),
            cleanup_tally: Tally::default(),
            running: BTreeSet::new(),
            late: BTreeMap::new(),
            saved: BTreeMap::new(),
            approvals: Approvals::default(),
            memo: Memo::default(),
        };
        execution.set_progress(Progress::default());
        execution
    }

    pub(crate) fn plan(&self) -> &ExecutionPlan {
        &self.plan
    }

    /// A step as it was submitted, with the texts that are expanded for each job.
    pub(crate) fn definition(&self, step: u32) -> &Step {
        let plan = self.plan.step(step);
        &self.record.workflow.step_list(plan.stage.unwrap_or(0) as usize, plan.phase)[(step - plan.first) as usize]
    }

    /// The key may be any that a host has sent.
    pub(crate) fn stored(&self, key: JobKey) -> Option<&JobRecord> {
        self.jobs.get(&(self.plan.find_step(key.step)?.first, key))
    }

    pub(crate) fn stored_count(&self) -> usize {
        self.jobs.len()
    }

    /// The host that a job is for, unless it is for any or for none. A delegate may execute it on that one's behalf.
    pub(crate) fn host_of(&self, key: JobKey) -> Option<&HostName> {
        let step = self.plan.step(key.step);
        match (&step.placement, step.stage) {
            (Placement::EachHost | Placement::Delegate(_), Some(stage)) => self.host_of_lane(stage, key.lane),
            (Placement::EachHost | Placement::Delegate(_), None) => self.record.hosts.get(key.lane as usize),
            (Placement::OwnHosts(hosts), _) => hosts.get(key.lane as usize),
            (Placement::AnyOfBatch | Placement::AnyOf(_) | Placement::Runner(_) | Placement::Nowhere, _) => None,
        }
    }

    /// The attempts that are running.
    pub(crate) fn running(&self) -> impl Iterator<Item = &Attempt> {
        self.running.iter().filter_map(|key| self.attempts(*key).last())
    }

    /// The record of a job as it stands, or as it would be if the job had one.
    pub(crate) fn record_of(&self, key: JobKey) -> JobRecord {
        let stored = self.stored(key).cloned();
        let mut record = stored.unwrap_or_else(|| JobRecord { job: self.job(key), ..Default::default() });
        let max_item_bytes = if self.plan.has_bulky_items { SHORT_ITEM_BYTES } else { MAX_STORED_ITEM_BYTES };
        if record.job.item.len() > max_item_bytes {
            record.job.item = String::new();
        }
        record
    }

    pub(crate) fn keys(&self, from: JobKey) -> impl Iterator<Item = JobKey> {
        let from = (self.plan.find_step(from.step).map_or(u32::MAX, |step| step.first), from);
        let stored = move |steps: Range<u32>| {
            let (start, end) = ((steps.start, JobKey::default()), (steps.end, JobKey::default()));
            self.jobs.range(from.clamp(start, end)..end).map(|((_, key), _)| *key)
        };
        let of_stage = move |stage| {
            let plan = self.plan.stage(stage);
            let start = if from.0 == plan.steps.start { from.1 } else { JobKey::default() };
            let main = (from.0 <= plan.steps.start).then(|| self.main_keys(stage, start));
            main.into_iter().flatten().chain(stored(plan.rescue.start..plan.rollback.end))
        };
        self.plan.stage_indexes().flat_map(of_stage).chain(stored(self.plan.on_failure.start..self.plan.always.end))
    }

    pub(crate) fn state_of(&self, key: JobKey) -> JobState {
        self.stored(key).map_or_else(|| self.derived_state(key).0, |record| record.job.state)
    }

    /// Takes in a job's record, in place of any earlier one. Returns the lanes that newly drop out of its stage with it.
    pub(crate) fn keep(&mut self, record: JobRecord) -> Vec<u32> {
        let Job { key, attempts, .. } = &record.job;
        let (step, mut dropped) = (self.plan.step(key.step), Vec::new());
        let slot = (step.first, *key);
        if let Some(stage) = step.stage {
            dropped = self.note_job(stage, &record.job);
            let may_have_stranded = !self.stage(stage).steps.halted.is_empty();
            self.memo.forget_failed_hosts_if(record.job.has_failed() || may_have_stranded);
        }
        self.memo.forget_results(key.step);
        self.count_record(&record.job, &dropped);
        if attempts.last().is_some_and(|attempt| attempt.state == JobState::Running) {
            self.running.insert(*key);
        } else {
            self.running.remove(key);
        }
        self.jobs.insert(slot, record);
        dropped
    }

    /// Takes in a part. A stage's batches must come in their order, and after its roster.
    pub(super) fn keep_part(&mut self, part: RunPart) {
        match part {
            RunPart::Roster(roster) => {
                self.stages[roster.stage as usize].set_roster(self.plan.stage(roster.stage), roster);
            }
            RunPart::Batch(batch) => {
                self.stages[batch.stage as usize].fix_batches(self.plan.stage(batch.stage), &[batch]);
            }
            RunPart::Late(late) => {
                self.memo.forget_results(late.attempt.job.step);
                self.late.insert(late.attempt, late.outcome);
            }
            RunPart::Approval(record) => self.approvals.keep(record),
            RunPart::Artifact(artifact) => _ = self.saved.insert(artifact.name.clone(), artifact),
        }
    }

    /// The records of some lanes of a step in one batch.
    pub(super) fn records_of(&self, batch: u32, step: u32, lanes: Range<u32>) -> impl Iterator<Item = &Job> {
        let slot = |lane| (self.plan.step(step).first, JobKey { batch, step, lane, item: 0 });
        self.jobs.range(slot(lanes.start)..slot(lanes.end)).map(|(_, record)| &record.job)
    }

    /// The attempt for which a `save` step's artifact was last recorded.
    pub(super) fn saved_by(&self, key: JobKey) -> Option<AttemptId> {
        self.saved.values().map(|artifact| artifact.attempt).find(|attempt| attempt.job == key)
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

    /// The `steps` of a stage that this run has jobs for.
    pub(super) fn main_steps(&self, stage: u32) -> Range<u32> {
        if self.plan.is_rollback { 0..0 } else { self.plan.stage(stage).steps.clone() }
    }

    /// The keys of the jobs of a stage's `steps`, from `from` on. It skips whole steps and lanes, so a late page is cheap.
    pub(crate) fn main_keys(&self, stage: u32, from: JobKey) -> impl Iterator<Item = JobKey> {
        let batching = &self.stage(stage).batching;
        let steps_of = move |batch| self.main_steps(stage).map(move |step| (batch, step));
        let positions = (from.batch..batching.count()).flat_map(steps_of);
        positions.filter(move |position| *position >= (from.batch, from.step)).flat_map(move |(batch, step)| {
            let (own, items) = (self.plan.step(step).placement.batch_lanes(), self.plan.step(step).jobs_per_lane);
            let of_hosts = if own.is_none() { batching.lanes(batch) } else { &[] };
            (of_hosts.iter().copied().chain(own.into_iter().flatten()))
                .filter(move |lane| (batch, step, *lane) >= (from.batch, from.step, from.lane))
                .flat_map(move |lane| (0..items).map(move |item| JobKey { batch, step, lane, item }))
                .filter(move |key| *key >= from)
        })
    }

    /// A run that was stopped before anything happened shows that in the jobs of its first step.
    pub(super) fn stop_before_first_job(&self) -> Option<&Stop> {
        let first = self.stage_progress(0);
        let was_stopped = first.state.is_final() && (self.plan.is_plain || !first.is_satisfied());
        self.progress.stop.as_ref().filter(|_| self.jobs.is_empty() && was_stopped)
    }

    /// The state and reason of a job that has no record.
    fn derived_state(&self, key: JobKey) -> (JobState, &str) {
        let step = self.plan.step(key.step);
        // Any other job is asked about only while it waits.
        let Some(stage) = step.stage.filter(|_| step.phase == Phase::Steps) else { return (JobState::Pending, "") };
        if self.is_per_host(key.step) && self.stage(stage).steps.dropped.contains(&key.lane) {
            return (JobState::Skipped, "not reached: an earlier job of this host did not succeed");
        }
        let progress = self.stage_progress(stage);
        if !progress.state.is_final() && (key.batch, key.step) >= (progress.batch, progress.step) {
            return (JobState::Pending, "");
        }
        match &self.progress.stop {
            _ if progress.state == crate::StageState::Skipped && progress.is_satisfied() => {
                (JobState::Skipped, "its stage's `when` is false")
            }
            // The job may have started after the backup was made, so nobody knows what became of it.
            Some(stop) if stop.kind == StopKind::Restore => (stop.job_state(), &stop.reason),
            Some(stop) if (key.batch, key.step) == (0, 0) && self.stop_before_first_job().is_some() => {
                (stop.job_state(), &stop.reason)
            }
            Some(stop) => (JobState::Skipped, &stop.reason),
            None => (JobState::Skipped, "not reached: an earlier job did not succeed"),
        }
    }
}

/// The bytes of what can make a job large.
fn bulk(job: &Job) -> usize {
    job.item.len() + job.attempts.len() * size_of::<Attempt>()
}
