//! One run's records, and everything that follows from them: which jobs it has, and where each stands.
//!
//! Only jobs that have started or ended are stored. The leader and the readers of history derive the rest here.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::admission::{clipped, ensure};
use crate::records::{JobRecord, Progress, Record, RunRecord, Stop, StopKind};
use crate::syntax::{Amount, Batches};
use crate::{HostName, Job, JobCounts, JobKey, JobState, Refusal, Run, RunState, Step, Workflow};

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
}

impl Course {
    pub fn new(record: RunRecord) -> Course {
        let batches = batches(&record.workflow, record.hosts.len());
        let (progress, jobs, failed, started, halted_by) = Default::default();
        Course { record, progress, jobs, batches, failed, started, halted: None, halted_by, begun: None }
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
        let own = std::collections::BTreeSet::from_iter(own.filter(|target| !target.is_empty()));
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

    pub fn attempts(&self, key: JobKey) -> &[crate::Attempt] {
        self.jobs.get(&key).map_or(&[], |record| &record.job.attempts)
    }

    pub fn job(&self, key: JobKey) -> Job {
        if let Some(record) = self.jobs.get(&key) {
            return record.job.clone();
        }
        let step = self.step(key.step);
        let (state, reason) = self.derived(key);
        Job {
            run: self.record.id,
            key,
            host: self.subject(key).cloned(),
            step: step.id.clone(),
            item: step.items.get(key.item as usize).cloned().unwrap_or_default(),
            state,
            reason: reason.to_owned(),
            timeout: step.timeout,
            attempts: Vec::new(),
            waiting_for: None,
        }
    }

    /// What a retry submits: the same steps, at once, on the hosts that failed or were not reached.
    pub fn retry(&self) -> Result<(Workflow, Vec<HostName>), Refusal> {
        let (id, hosts) = (self.record.id, self.unfinished_hosts());
        ensure(self.progress.finished.is_some(), || {
            format!("run {id} has not ended; wait for it, or cancel it first")
        })?;
        ensure(!hosts.is_empty(), || format!("run {id} has no host that failed or was not reached"))?;
        let RunRecord { after, workflow, schedule, .. } = &self.record;
        let gated = (after.is_some() || !workflow.after.is_empty()) && schedule.is_empty();
        ensure(!gated || self.progress.cleared.is_some(), || {
            let awaited = after.map_or_else(|| workflow.after.clone(), |run| run.to_string());
            format!(
                "run {id} ended before it was cleared to follow run {awaited}, and a retry would not wait; submit it again"
            )
        })?;
        let mut workflow = Workflow { after: String::new(), delay: Default::default(), ..self.record.workflow.clone() };
        if hosts.len() < self.record.hosts.len() {
            workflow.hosts = hosts.iter().map(HostName::as_str).collect::<Vec<_>>().join(",");
        }
        Ok((workflow, hosts))
    }

    fn unfinished_hosts(&self) -> Vec<HostName> {
        let mut lanes = BTreeSet::new();
        for key in self.main_keys(JobKey::default()) {
            let done = self.jobs.get(&key).is_some_and(|record| !record.job.state.is_failure());
            match done {
                true => {}
                false if self.is_solo(key.step) => lanes.extend(self.batches[key.batch as usize].clone()),
                false => lanes.extend([key.lane]),
            }
        }
        lanes.into_iter().map(|lane| self.record.hosts[lane as usize].clone()).collect()
    }

    pub(crate) fn state(&self) -> RunState {
        if self.progress.started_at.is_some() { RunState::Running } else { RunState::Pending }
    }

    /// The state that it ends in, once its last step is over.
    pub(crate) fn verdict(&self) -> RunState {
        let fine = |key| self.jobs.get(&key).is_some_and(|record| !record.job.state.is_failure());
        match self.progress.stop.as_ref().map(|stop| stop.kind) {
            // A cancel that came too late to prevent anything does not hide that the work was done.
            _ if self.keys(JobKey::default()).all(fine) => RunState::Succeeded,
            Some(StopKind::Cancel | StopKind::AfterBatch) => RunState::Cancelled,
            _ => RunState::Failed,
        }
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

    /// Whether the run's windows decide when this job may start.
    pub(crate) fn heeds_windows(&self, key: JobKey) -> bool {
        let is_lone_retry = self.record.workflow.steps.len() == 1 && !self.attempts(key).is_empty();
        self.is_main(key.step) && (self.begun < Some(key.batch) || is_lone_retry)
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
        let current = JobKey { batch: self.progress.batch, step: self.progress.step, ..Default::default() };
        let latest = self.jobs.range(current..).filter_map(|(_, record)| record.job.attempts.last());
        latest.filter(|attempt| attempt.state == JobState::Running)
    }

    pub(crate) fn keep(&mut self, record: JobRecord) {
        let Job { key, state, host, attempts, .. } = &record.job;
        let step = self.step(key.step);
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
            self.failed.extend(subject.filter(|_| drops_out));
            self.begun = self.begun.max((!attempts.is_empty()).then_some(key.batch));
            if drops_out && self.is_solo(key.step) {
                self.halted = Some(key.batch);
                self.halted_by.extend(host.as_ref().or(attempts.last().map(|attempt| &attempt.host)).cloned());
            }
        }
        self.jobs.insert(*key, record);
    }

    pub(crate) fn step(&self, index: u32) -> &Step {
        self.record.workflow.all_steps().nth(index as usize).expect("job keys come from the workflow's steps")
    }

    pub(crate) fn is_main(&self, step: u32) -> bool {
        (step as usize) < self.record.workflow.steps.len()
    }

    pub(crate) fn is_over(&self) -> bool {
        let Workflow { steps, on_failure, always, .. } = &self.record.workflow;
        self.progress.step as usize >= steps.len() + on_failure.len() + always.len()
    }

    /// What ends this step's live jobs, if anything does.
    pub(crate) fn abort(&self, step: u32) -> Option<&Stop> {
        let stop = self.progress.stop.as_ref()?;
        (stop.job_state() != JobState::Skipped && (stop.cleanup || self.is_main(step))).then_some(stop)
    }

    /// The lanes that take part in the current step.
    pub(crate) fn open_lanes(&self) -> Vec<u32> {
        let Progress { batch, step, .. } = self.progress;
        let subjects = self.subjects();
        let on_failure = self.record.workflow.steps.len() + self.record.workflow.on_failure.len();
        let called_off = self.progress.stop.as_ref().is_some_and(|stop| stop.kind != StopKind::Failures);
        let wanted = match self.step(step) {
            _ if self.is_main(step) => !subjects.is_empty(),
            // A run that was stopped before it touched anything has nothing to clean up, and may not hold its run lock.
            _ if self.progress.started_at.is_none() && called_off => false,
            own if own.hosts.is_empty() => !subjects.is_empty(),
            _ => {
                step as usize >= on_failure
                    || self.halted.is_some()
                    || !self.failed.is_empty()
                    || self.progress.stop.is_some()
            }
        };
        match wanted {
            false => Vec::new(),
            true if self.is_solo(step) => self.lanes(batch, step).collect(),
            true => subjects,
        }
    }

    /// The hosts of which one may execute a job of the current step.
    pub(crate) fn candidates(&self, key: JobKey) -> Vec<HostName> {
        let step = self.step(key.step);
        match self.record.step_hosts.get(&key.step) {
            Some(hosts) if step.any || !step.delegate.is_empty() => hosts.clone(),
            None if step.any => self.subjects().iter().map(|lane| self.record.hosts[*lane as usize].clone()).collect(),
            _ => vec![self.lane_hosts(key.step)[key.lane as usize].clone()],
        }
    }

    /// Moves on from a step that is over, or that will not be opened.
    pub(crate) fn pass_step(&mut self) {
        let steps = self.record.workflow.steps.len() as u32;
        let was_main = self.progress.step < steps;
        self.progress.opened = None;
        self.progress.step += 1;
        if !was_main {
            // What ended `on_failure` leaves `always` its turn.
            let always = steps + self.record.workflow.on_failure.len() as u32;
            if let Some(stop) = &mut self.progress.stop
                && self.progress.step == always
                && stop.kind != StopKind::Restore
            {
                stop.cleanup = false;
            }
            return;
        }
        let batch_over = self.progress.step == steps;
        if batch_over {
            (self.progress.batch, self.progress.step) = (self.progress.batch + 1, 0);
        }
        if self.progress.batch as usize == self.batches.len() {
            return self.begin_cleanup();
        }
        if self.progress.stop.is_none() {
            self.progress.stop = self.too_many_failures(batch_over);
        }
        if self.progress.stop.as_ref().is_some_and(|stop| batch_over || stop.kind != StopKind::AfterBatch) {
            self.begin_cleanup();
        }
    }

    /// Words for a stop's reason that name the clean-up steps that it ends, if it comes during any.
    pub(crate) fn during(&self) -> &'static str {
        let Workflow { steps, on_failure, .. } = &self.record.workflow;
        match self.progress.step as usize {
            step if step < steps.len() => "",
            step if step < steps.len() + on_failure.len() => " during `on_failure`",
            _ => " during `always`",
        }
    }

    pub(crate) fn begin_cleanup(&mut self) {
        self.progress.batch = self.batches.len() as u32;
        self.progress.step = self.record.workflow.steps.len() as u32;
    }

    pub(crate) fn keys(&self, from: JobKey) -> impl Iterator<Item = JobKey> {
        let cleanup = JobKey { batch: self.batches.len() as u32, ..Default::default() }.max(from);
        self.main_keys(from).chain(self.jobs.range(cleanup..).map(|(key, _)| *key))
    }

    pub(crate) fn state_of(&self, key: JobKey) -> JobState {
        self.jobs.get(&key).map_or_else(|| self.derived(key).0, |record| record.job.state)
    }

    /// How many jobs it has if every step runs.
    pub(crate) fn size(&self) -> usize {
        let jobs = |(index, step): (usize, &Step)| {
            let index = index as u32;
            let lanes = match self.is_solo(index) {
                true if self.is_main(index) => self.lanes(0, index).len() * self.batches.len(),
                true => self.lanes(0, index).len(),
                false => self.record.hosts.len(),
            };
            lanes * step.items.len().max(1)
        };
        self.record.workflow.all_steps().enumerate().map(jobs).sum()
    }

    pub(crate) fn batch_sizes(&self) -> Vec<u32> {
        self.batches.iter().map(|batch| batch.len() as u32).collect()
    }

    fn counts(&self) -> JobCounts {
        self.keys(JobKey::default()).map(|key| (self.state_of(key), 1)).collect()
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

    fn too_many_failures(&self, batch_over: bool) -> Option<Stop> {
        let Workflow { batch, max_failures, .. } = &self.record.workflow;
        // Within a batch the other hosts go on, so that none is left half done.
        let counted = if batch.is_empty() { !max_failures.is_empty() } else { batch_over };
        let allowed = max_failures.parse::<Amount>().unwrap_or_default().of(self.record.hosts.len());
        let reason = if self.halted.is_some() {
            "stopped: a step that runs once for the whole batch failed".to_owned()
        } else if counted && self.failed.len() > allowed {
            format!("stopped: {} of the hosts failed, and max_failures is {allowed}", self.failed.len())
        } else {
            return None;
        };
        Some(Stop { kind: StopKind::Failures, reason, ..Default::default() })
    }

    /// The hosts that failed, and those that a step for their whole batch left half done.
    fn dropped_out(&self) -> BTreeSet<u32> {
        let stranded =
            self.halted.into_iter().flat_map(|batch| self.started.range(self.batches[batch as usize].clone()));
        self.failed.iter().chain(stranded).copied().collect()
    }

    /// The run's hosts that the current step is for.
    fn subjects(&self) -> Vec<u32> {
        let Workflow { steps, on_failure, .. } = &self.record.workflow;
        match self.batches.get(self.progress.batch as usize) {
            Some(batch) => batch.clone().filter(|lane| !self.failed.contains(lane)).collect(),
            None if (self.progress.step as usize) < steps.len() + on_failure.len() => {
                self.dropped_out().into_iter().collect()
            }
            None => self.started.iter().copied().collect(),
        }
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

impl Stop {
    /// The state of the jobs that it ends or prevents.
    pub(crate) fn job_state(&self) -> JobState {
        match self.kind {
            StopKind::Cancel => JobState::Cancelled,
            StopKind::Timeout => JobState::TimedOut,
            StopKind::Restore => JobState::Lost,
            StopKind::AfterBatch | StopKind::Failures => JobState::Skipped,
        }
    }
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

    #[test]
    fn a_retry_does_not_bypass_the_run_that_was_to_come_first() {
        let workflow = Workflow { after: "first".into(), ..Workflow::new("a", Step::default()) };
        let mut course = Course::new(RunRecord { workflow, hosts: vec!["a".parse().unwrap()], ..Default::default() });
        course.progress.finished = Some(Run::default());
        assert!(course.retry().unwrap_err().message.contains("to follow run first"));
        course.progress.cleared = Some(Default::default());
        assert_eq!(course.retry().unwrap().0.after, "");
    }
}
