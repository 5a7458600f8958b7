//! One run's records, and everything that follows from them: which jobs it has, and where each stands.
//!
//! Only jobs that have started or ended are stored. The leader and the readers of history derive the rest here.

mod counts;
mod progress;
mod retry;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::admission::clipped;
use crate::expansion::Memo;
use crate::limits::{MAX_REPEATED_ITEM_BYTES, MAX_STORED_ITEM_BYTES, SHORT_ITEM_BYTES};
use crate::records::{JobRecord, Progress, Record, RunRecord, StopKind};
use crate::syntax::Batches;
use crate::{HostName, Job, JobKey, JobState, Run, RunState, Step, Workflow};

const PAGE_BYTES: usize = 8 << 20;

/// A run and its jobs.
#[derive(Clone, Debug)]
pub struct Course {
    pub record: RunRecord,
    pub progress: Progress,
    jobs: BTreeMap<JobKey, JobRecord>,
    batches: Vec<Range<u32>>,
    /// The hosts that have dropped out, by index.
    failed: BTreeSet<u32>,
    /// The hosts on whose behalf a job has started.
    started: BTreeSet<u32>,
    /// The batch in which a step that runs once for all its hosts has failed, so that none can go on.
    halted: Option<u32>,
    /// The hosts on which it failed.
    halted_by: BTreeSet<HostName>,
    /// The latest batch of which a job has had an attempt.
    begun: Option<u32>,
    /// The jobs that have a running attempt.
    running: BTreeSet<JobKey>,
    tally: counts::Tally,
    /// Its loop items are too much to repeat for each attempt.
    is_bulky: bool,
    /// What its templates have needed so far.
    pub(crate) memo: Memo,
}

impl Course {
    pub fn new(record: RunRecord) -> Course {
        let batches = batches(&record.workflow, record.hosts.len());
        let (progress, jobs, failed, started, halted_by, running, tally, memo) = Default::default();
        let course = Course {
            record,
            progress,
            jobs,
            batches,
            failed,
            started,
            halted: None,
            halted_by,
            begun: None,
            running,
            tally,
            memo,
            is_bulky: false,
        };
        Course { is_bulky: course.item_bytes() > MAX_REPEATED_ITEM_BYTES, ..course }
    }

    /// Gathers runs from their records, where each run's own record comes before its others.
    pub fn gather(records: impl IntoIterator<Item = Record>) -> Vec<Course> {
        let mut courses: Vec<Course> = Vec::new();
        for record in records {
            match (record, courses.last_mut()) {
                (Record::Run(run), _) => courses.push(Course::new(*run)),
                (Record::Progress(run, progress), Some(last)) if run == last.record.id => last.progress = *progress,
                (Record::Job(job), Some(last)) if job.job.run == last.record.id => last.keep(*job),
                _ => {}
            }
        }
        courses
    }

    pub fn summary(&self) -> Run {
        if let Some(run) = &self.progress.finished {
            return run.clone();
        }
        let RunRecord { workflow, step_hosts, .. } = &self.record;
        let own = step_hosts.keys().map(|index| self.step(*index)).flat_map(|step| [&step.hosts, &step.delegate]);
        let own = BTreeSet::from_iter(own.filter(|target| !target.is_empty()));
        Run {
            step_targets: own.into_iter().take(8).map(|target| clipped(target, 100)).collect(),
            id: self.record.id,
            name: if workflow.name.is_empty() { self.step(0).action.summary() } else { workflow.name.clone() },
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
            batches: self.batches.len() as u32,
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
        let mut bytes = 0;
        let fitting = self.jobs(from).take(limit).take_while(|job| {
            let has_room = bytes < PAGE_BYTES;
            bytes += bulk(job);
            has_room
        });
        fitting.collect()
    }

    /// Whether more jobs may follow such a page.
    pub fn is_full_page(page: &[Job], limit: usize) -> bool {
        page.len() == limit || page.iter().map(bulk).sum::<usize>() >= PAGE_BYTES
    }

    pub fn attempts(&self, key: JobKey) -> &[crate::Attempt] {
        self.jobs.get(&key).map_or(&[], |record| &record.job.attempts)
    }

    pub fn job(&self, key: JobKey) -> Job {
        let step = self.step(key.step);
        let item = || step.items.get(key.item as usize).cloned().unwrap_or_default();
        match self.jobs.get(&key).map(|record| &record.job) {
            Some(job) if job.item.is_empty() => return Job { item: item(), ..job.clone() },
            Some(job) => return job.clone(),
            None => {}
        }
        let (state, reason) = self.derived(key);
        Job {
            run: self.record.id,
            key,
            host: self.subject(key).cloned(),
            step: step.id.clone(),
            item: item(),
            state,
            reason: reason.to_owned(),
            timeout: step.timeout,
            attempts: Vec::new(),
            waiting_for: None,
        }
    }

    pub(crate) fn state(&self) -> RunState {
        if self.progress.started_at.is_some() { RunState::Running } else { RunState::Pending }
    }

    pub(crate) fn stored(&self, key: JobKey) -> Option<&JobRecord> {
        self.jobs.get(&key)
    }

    /// The host that a job is for, unless it is for any.
    pub(crate) fn subject(&self, key: JobKey) -> Option<&HostName> {
        self.lane_hosts(key.step).get(key.lane as usize).filter(|_| !self.step(key.step).any)
    }

    pub(crate) fn failed_hosts(&self) -> Vec<&HostName> {
        let dropped = self.dropped_out().into_iter().map(|lane| &self.record.hosts[lane as usize]);
        Vec::from_iter(dropped.chain(&self.halted_by).collect::<BTreeSet<_>>())
    }

    /// The jobs of an earlier step that bear on the job `seer`: those of its own host, or else of its batch, or else all.
    pub(crate) fn jobs_seen_by(&self, step: u32, seer: JobKey) -> impl Iterator<Item = &Job> {
        let cleanup = self.batches.len() as u32;
        let own = !self.is_solo(seer.step);
        let batches = match () {
            () if !self.is_main(step) || self.is_main(seer.step) => seer.batch..seer.batch + 1,
            () if own => {
                let batch = self.batches.partition_point(|batch| batch.end <= seer.lane) as u32;
                batch..batch + 1
            }
            () => 0..cleanup,
        };
        let lanes = if own && !self.is_solo(step) { seer.lane..seer.lane + 1 } else { 0..u32::MAX };
        let key = move |batch, lane| JobKey { batch, step, lane, item: 0 };
        batches
            .flat_map(move |batch| self.jobs.range(key(batch, lanes.start)..key(batch, lanes.end)))
            .map(|(_, record)| &record.job)
    }

    pub(crate) fn matches(&self, filter: &crate::RunFilter) -> bool {
        filter.matches(self.state(), &self.record.schedule, &self.record.rule, &self.record.user)
    }

    pub(crate) fn stored_count(&self) -> usize {
        self.jobs.len()
    }

    /// The attempts that are running.
    pub(crate) fn running(&self) -> impl Iterator<Item = &crate::Attempt> {
        self.running.iter().filter_map(|key| self.attempts(*key).last())
    }

    /// The record of a job as it stands, or as it would be if the job had one.
    pub(crate) fn record_of(&self, key: JobKey) -> JobRecord {
        let stored = self.jobs.get(&key).cloned();
        let mut record = stored.unwrap_or_else(|| JobRecord { job: self.job(key), ..Default::default() });
        if record.job.item.len() > if self.is_bulky { SHORT_ITEM_BYTES } else { MAX_STORED_ITEM_BYTES } {
            record.job.item = String::new();
        }
        record
    }

    /// The loop item for an event about this job, unless repeating it there could fill the store.
    pub(crate) fn item_for_event(&self, record: &JobRecord) -> String {
        let item = self.step(record.job.key.step).items.get(record.job.key.item as usize);
        let is_repeated = self.is_bulky || (record.requeues > 0 && !record.job.state.is_final());
        item.filter(|item| !is_repeated || item.len() <= SHORT_ITEM_BYTES).cloned().unwrap_or_default()
    }

    pub(crate) fn keep(&mut self, record: JobRecord) {
        let Job { key, state, host, attempts, .. } = &record.job;
        self.memo.job_changed(key.step, self.is_main(key.step) && (state.is_failure() || self.halted.is_some()));
        let step = self.step(key.step);
        let mut dropped_out = None;
        if self.is_main(key.step) {
            let drops_out = state.is_failure() && !step.continue_on_error;
            let lane = |host: &HostName| {
                self.record.hosts.binary_search(host).ok().filter(|_| step.hosts.is_empty()).map(|lane| lane as u32)
            };
            let subject = host.as_ref().and_then(lane);
            // A new leader sees only a job's last record, so nothing here may rest on an earlier one.
            let tried = attempts.iter().filter_map(|attempt| if step.any { lane(&attempt.host) } else { subject });
            let tried: Vec<_> = tried.collect();
            self.started.extend(tried);
            dropped_out = subject.filter(|lane| drops_out && !self.failed.contains(lane));
            self.begun = self.begun.max((!attempts.is_empty()).then_some(key.batch));
            if drops_out && self.is_solo(key.step) {
                self.halted = Some(key.batch);
                self.halted_by.extend(host.as_ref().or(attempts.last().map(|attempt| &attempt.host)).cloned());
            }
        }
        self.count_record(*key, *state, dropped_out);
        self.failed.extend(dropped_out);
        if attempts.last().is_some_and(|attempt| attempt.state == JobState::Running) {
            self.running.insert(*key);
        } else {
            self.running.remove(key);
        }
        self.jobs.insert(*key, record);
    }

    pub(crate) fn step(&self, index: u32) -> &Step {
        self.record.workflow.all_steps().nth(index as usize).expect("job keys come from the workflow's steps")
    }

    pub(crate) fn is_main(&self, step: u32) -> bool {
        (step as usize) < self.record.workflow.steps.len()
    }

    pub(crate) fn keys(&self, from: JobKey) -> impl Iterator<Item = JobKey> {
        let cleanup = JobKey { batch: self.batches.len() as u32, ..Default::default() }.max(from);
        self.main_keys(from).chain(self.jobs.range(cleanup..).map(|(key, _)| *key))
    }

    pub(crate) fn state_of(&self, key: JobKey) -> JobState {
        self.jobs.get(&key).map_or_else(|| self.derived(key).0, |record| record.job.state)
    }

    pub(crate) fn batch_sizes(&self) -> Vec<u32> {
        self.batches.iter().map(|batch| batch.len() as u32).collect()
    }

    /// Whether the job has a record, and that shows no failure.
    fn is_fine(&self, key: JobKey) -> bool {
        self.jobs.get(&key).is_some_and(|record| !record.job.state.is_failure())
    }

    fn main_keys(&self, from: JobKey) -> impl Iterator<Item = JobKey> {
        let steps = self.record.workflow.steps.len() as u32;
        let places =
            (from.batch..self.batches.len() as u32).flat_map(move |batch| (0..steps).map(move |step| (batch, step)));
        places.filter(move |place| *place >= (from.batch, from.step)).flat_map(move |(batch, step)| {
            let items = self.step(step).items.len().max(1) as u32;
            let lanes =
                self.lanes(batch, step).filter(move |lane| (batch, step, *lane) >= (from.batch, from.step, from.lane));
            lanes
                .flat_map(move |lane| (0..items).map(move |item| JobKey { batch, step, lane, item }))
                .filter(move |key| *key >= from)
        })
    }

    /// The state and reason of a job that has no record.
    fn derived(&self, key: JobKey) -> (JobState, &str) {
        let Progress { batch, step, stop, .. } = &self.progress;
        let dropped_out = self.is_main(key.step) && !self.is_solo(key.step) && self.failed.contains(&key.lane);
        match stop {
            _ if dropped_out => (JobState::Skipped, "not reached: an earlier job of this host did not succeed"),
            _ if (key.batch, key.step) >= (*batch, *step) => (JobState::Pending, ""),
            Some(stop) if stop.kind == StopKind::Restore => (stop.job_state(), &stop.reason),
            Some(stop) if self.jobs.is_empty() && (key.batch, key.step) == (0, 0) => (stop.job_state(), &stop.reason),
            Some(stop) => (JobState::Skipped, &stop.reason),
            None => (JobState::Skipped, "not reached: an earlier job did not succeed"),
        }
    }

    /// The hosts that failed, and those that a step for their whole batch left half done.
    fn dropped_out(&self) -> BTreeSet<u32> {
        let stranded =
            self.halted.into_iter().flat_map(|batch| self.started.range(self.batches[batch as usize].clone()));
        self.failed.iter().chain(stranded).copied().collect()
    }

    /// Whether the step runs for its batch as a whole, and not for each of the batch's hosts.
    fn is_solo(&self, step: u32) -> bool {
        let step = self.step(step);
        step.any || !step.hosts.is_empty()
    }

    fn lanes(&self, batch: u32, index: u32) -> Range<u32> {
        match self.step(index) {
            step if step.any => 0..1,
            step if step.hosts.is_empty() => self.batches[batch as usize].clone(),
            _ => 0..self.lane_hosts(index).len() as u32,
        }
    }

    fn lane_hosts(&self, index: u32) -> &[HostName] {
        self.record
            .step_hosts
            .get(&index)
            .filter(|_| self.step(index).delegate.is_empty())
            .unwrap_or(&self.record.hosts)
    }
}

/// The bytes of what can make a job large.
fn bulk(job: &Job) -> usize {
    job.item.len() + job.attempts.len() * size_of::<crate::Attempt>()
}

fn batches(workflow: &Workflow, hosts: usize) -> Vec<Range<u32>> {
    let bounds =
        workflow.batch.parse::<Batches>().map_or_else(|_| std::iter::once(0..hosts).collect(), |b| b.bounds(hosts));
    bounds.into_iter().map(|batch| batch.start as u32..batch.end as u32).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_failed_hosts_are_those_left_half_done_and_the_one_that_stopped_them() {
        let mut workflow = Workflow::new("all", Step::default());
        workflow.steps.push(Step { hosts: "db".into(), ..Default::default() });
        let [web, db] = ["web", "db"].map(|name| name.parse::<HostName>().unwrap());
        let (hosts, step_hosts) = (vec![web.clone()], [(1, vec![db.clone()])].into());
        let mut course = Course::new(RunRecord { workflow, hosts, step_hosts, ..Default::default() });
        for (step, state) in [(0, JobState::Succeeded), (1, JobState::Failed)] {
            let job =
                Job { state, attempts: vec![Default::default()], ..course.job(JobKey { step, ..Default::default() }) };
            course.keep(JobRecord { job, ..Default::default() });
        }
        assert_eq!(course.failed_hosts(), [&db, &web]);
    }
}
