//! Keeps the lanes of an open step going, job after job, and those of the hosts that are being rescued.

use std::sync::Arc;

use super::{Effect, Turn};
use crate::admission::clipped;
use crate::context::cost;
use crate::job::{JobChange, QueuedJob, job_event};
use crate::limits::MAX_REASON_BYTES;
use crate::plan::Placement;
use crate::records::{JobRecord, Record};
use crate::run::progress::{Cursor, Track};
use crate::run::{Execution, tracing};
use crate::{Event, EventKind, HostName, Job, JobKey, JobState, Moment, Phase};

/// Where one lane of a step stands.
#[derive(PartialEq)]
enum Lane {
    /// It has a job that waits or runs.
    Busy,
    Done,
    /// It goes no further, because a job failed or the run was stopped.
    Ended,
}

impl Turn<'_> {
    pub(super) fn open_lanes(&mut self, track: Track) {
        let Cursor { batch, step, .. } = self.run.execution.cursor(track);
        let lanes = self.run.execution.open_lanes(track);
        self.cx.meter.charge(cost::JOB * lanes.len() as u64);
        let is_busy = |lane: &u32| self.continue_lane(JobKey { batch, step, lane: *lane, item: 0 }) == Lane::Busy;
        let busy = lanes.into_iter().filter(is_busy).count();
        self.run.track_mut(track).busy_lanes = Some(busy);
    }

    /// Begins the rescue of a lane that has dropped out of this batch, or takes it up again after a failover.
    pub(super) fn start_rescue(&mut self, stage: u32, batch: u32, lane: u32) {
        let first = JobKey { batch, step: self.run.execution.plan.stage(stage).rescue.start, lane, item: 0 };
        if self.run.execution.host_index(stage, lane).is_some() && self.continue_rescue(stage, first) {
            self.run.track_mut(Some(stage)).rescuing += 1;
        }
    }

    pub(super) fn job_changed(&mut self, record: JobRecord, change: JobChange) {
        let key = record.job.key;
        let dropped = self.store_job(record, change);
        if matches!(change, JobChange::Started { .. } | JobChange::Reported) {
            return;
        }
        let step = self.run.execution.plan.step(key.step);
        let (track, phase) = (step.stage, step.phase);
        let left = match track.filter(|_| phase == Phase::Rescue) {
            Some(stage) if self.continue_rescue(stage, key) => None,
            Some(_) => Some(&mut self.run.track_mut(track).rescuing),
            None if self.continue_lane(key) == Lane::Busy => None,
            None => self.run.track_mut(track).busy_lanes.as_mut(),
        };
        let is_last = left.is_some_and(|left| {
            *left -= 1;
            *left == 0
        });
        // A stage that can no longer succeed stops the others before its own batch is over.
        let may_be_doomed = !self.run.execution.plan.is_plain
            && self.run.execution.progress.stop.is_none()
            && track.is_some_and(|stage| self.run.execution.is_doomed(stage));
        if is_last || may_be_doomed {
            self.cx.ready.advance(self.run.id());
        }
        if let Some(stage) = track {
            dropped.into_iter().for_each(|lane| self.start_rescue(stage, key.batch, lane));
        }
    }

    /// Stores a job's new record with its event. Returns the lanes that newly drop out of its stage with it.
    pub(super) fn store_job(&mut self, mut record: JobRecord, change: JobChange) -> Vec<u32> {
        self.run.execution.interpret(&mut record.job);
        record.job.reason = clipped(&record.job.reason, MAX_REASON_BYTES);
        tracing::sample_job(self.cx, &self.run.execution.record, &record.job, change);
        let kind = match change {
            JobChange::Started { .. } => Some(EventKind::JobStarted),
            JobChange::Reported => None,
            JobChange::Retrying => Some(EventKind::JobRetrying),
            JobChange::Finished | JobChange::Dropped => Some(EventKind::JobFinished),
        };
        if kind == Some(EventKind::JobStarted) && self.run.execution.progress.started_at.is_none() {
            self.run.execution.progress.started_at = Some(self.cx.now().wall);
            self.is_dirty = true;
            self.run.announce(self.cx, EventKind::RunStarted, "system");
        }
        self.cx.put(Record::Job(Box::new(record.clone())));
        if let Some(kind) = kind {
            let event = job_event(kind, self.job_for_event(&record, change));
            self.cx.event(Event { depth: self.run.execution.record.depth, ..event });
        }
        self.run.execution.keep(record)
    }

    /// Goes on with a lane's rescue from `from`. Unlike other steps, these do not wait for other hosts. False if it is over.
    fn continue_rescue(&mut self, stage: u32, from: JobKey) -> bool {
        for step in from.step..self.run.execution.plan.stage(stage).rescue.end {
            match self.continue_lane(JobKey { step, item: if step == from.step { from.item } else { 0 }, ..from }) {
                Lane::Busy => return true,
                Lane::Ended => return false,
                Lane::Done => {}
            }
        }
        false
    }

    /// Queues the lane's first unfinished job from `from` on, unless that is running.
    fn continue_lane(&mut self, from: JobKey) -> Lane {
        let execution = &self.run.execution;
        let step = execution.plan.step(from.step);
        let is_rescue = step.phase == Phase::Rescue;
        for item in from.item..step.jobs_per_lane {
            let job = JobKey { item, ..from };
            let since = match execution.stored(job) {
                Some(record) if record.job.state == JobState::Running => return Lane::Busy,
                Some(record) if record.job.state == JobState::Pending => record.not_before,
                Some(record) if record.job.has_failed() && !step.continues_on_error => return Lane::Ended,
                Some(_) => continue,
                // `poll_wait` ends it.
                None if step.placement == Placement::Nowhere => return Lane::Busy,
                // A step's first job is queued even after a cancel, so that it gets a record that says so.
                None if (item > 0 || is_rescue) && execution.abort_of(job.step).is_some() => return Lane::Ended,
                None if execution.quarantine_of(job.step).is_some() => return Lane::Ended,
                None if is_rescue => self.cx.now().steady,
                None => execution.cursor(step.stage).opened.unwrap_or_default(),
            };
            self.enqueue(job, since);
            return Lane::Busy;
        }
        Lane::Done
    }

    fn enqueue(&mut self, job: JobKey, since: Moment) {
        let hosts = self.executors(job);
        let execution = &self.run.execution;
        // A later loop item keeps its lane's position in every queue, but has not been waiting itself.
        let queued = if job.item > 0 { since.max(self.cx.now().steady) } else { since };
        let is_untried = job.item == 0 && execution.attempts(job).is_empty();
        let waits_since = if (job.batch, job.step) == (0, 0) { execution.record.submitted } else { since };
        let expire = execution.plan.step(job.step).options.expire.filter(|_| is_untried);
        let expires = expire.and_then(|after| execution.expires_at(waits_since, after));
        self.effects.push(Effect::Enqueue(QueuedJob { key: self.run.sort_key(since, job), hosts, queued, expires }));
    }

    /// The pool of a job for any host may be large, so it is found once for all of the step's loop items and attempts.
    fn executors(&mut self, job: JobKey) -> Arc<[HostName]> {
        let execution = &self.run.execution;
        let step = execution.plan.step(job.step);
        if !step.options.any_host || execution.host_of(job).is_some() {
            return execution.executors(job);
        }
        if let Some(pool) = &self.run.track(step.stage).pool {
            return pool.clone();
        }
        // The first job of a stage that runs on any one host chooses the host for all its steps.
        let mut requires = step.options.requires.clone();
        if let Some(stage) = step.stage.filter(|_| step.placement == Placement::EachHost) {
            let steps = execution.plan.stage(stage).steps.clone().map(|step| execution.plan.step(step));
            let own = steps.filter(|step| step.placement == Placement::EachHost);
            requires = Vec::from_iter(std::collections::BTreeSet::from_iter(
                own.flat_map(|step| step.options.requires.clone()),
            ));
        }
        let mut hosts = execution.executors(job);
        self.cx.meter.charge(cost::HOST * hosts.len() as u64);
        let is_able = |name: &&HostName| self.surroundings.fleet.supports(name, &requires);
        // If no host knows the features, all stay, and the job fails with the advice to upgrade.
        if !requires.is_empty() && hosts.iter().find(is_able).is_some() {
            hosts = hosts.iter().filter(is_able).cloned().collect();
        }
        let track = step.stage;
        self.run.track_mut(track).pool.insert(hosts).clone()
    }

    /// The job with only the attempt that the event is about, since it may have a thousand.
    fn job_for_event(&self, record: &JobRecord, change: JobChange) -> Job {
        let Job { host, step, reason, attempts, stage, .. } = &record.job;
        Job {
            host: host.clone(),
            step: step.clone(),
            item: self.run.execution.item_for_event(record),
            reason: reason.clone(),
            attempts: attempts.last().filter(|_| change != JobChange::Dropped).cloned().into_iter().collect(),
            waiting_for: None,
            stage: stage.clone(),
            ..record.job
        }
    }
}

impl Execution {
    /// Adds to a job's new record what the scheduler cannot know, since it knows nothing of workflows.
    fn interpret(&self, job: &mut Job) {
        let (key, step) = (job.key, self.definition(job.key.step));
        // A job that could not be started, or whose host went away, has told nothing about what it was to probe.
        let has_run = step.is_wait() || job.attempts.last().is_some_and(|last| last.state == job.state);
        job.ignored = step.ignore_errors
            && has_run
            && (job.state == JobState::TimedOut || (job.state == JobState::Failed && !step.is_wait()))
            && self.abort_of(key.step).is_none();
        if let Some(kept) =
            self.record.kept.as_ref().filter(|_| job.state == JobState::Skipped && self.was_done_earlier(key))
        {
            job.reason = format!("done in run {}", kept.from);
        }
        if job.phase == Phase::Rollback && job.has_failed() && job.attempts.is_empty() {
            job.reason = format!("not rolled back: {}", job.reason);
        }
    }
}
