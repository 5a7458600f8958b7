//! What a run and the scheduler tell each other about a job. Neither knows any more of the other.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use crate::limits::{
    DEFAULT_RETRY_DELAY, DEFAULT_RETRY_MAX_DELAY, DEFAULT_ROLLBACK_WAIT, DEFAULT_UNTIL_MAX_DELAY, MAX_RETRIES,
};
use crate::records::{JobRecord, Stop};
use crate::windows::Windows;
use crate::{
    Action, Approval, Attempt, AttemptId, Claimant, Event, EventKind, HostName, Job, JobKey, Lock, Moment, Phase,
    RunId, Step, WaitKind, Workflow,
};

/// An attempt keeps only this much of its job's reason, since a job may have a thousand.
pub(crate) const MAX_ATTEMPT_REASON_BYTES: usize = 200;

/// What the scheduler must know of a step to place, watch and retry its jobs, with every default filled in.
#[derive(Clone, Debug)]
pub(crate) struct JobOptions {
    /// The step's id.
    pub step: String,
    pub kind: JobKind,
    /// The job belongs to no host in advance, so its record names whichever one was chosen.
    pub any_host: bool,
    pub locks: Vec<Lock>,
    /// A second copy could start elsewhere, so a host must end the job when its lease runs out.
    pub is_guarded: bool,
    pub timeout: Option<Duration>,
    pub grace: Duration,
    /// The silence that an attempt tolerates, where that is longer than its host's lease.
    pub lost_after: Duration,
    pub retry: RetryPolicy,
    /// How long it may wait for its first attempt.
    pub expire: Option<Duration>,
    /// It fails unless a controller has recorded an artifact for its attempt.
    pub saves_artifact: bool,
    /// How long it waits for an offline host, or for the end of a lost attempt that it undoes.
    pub wait_online: Duration,
    /// It waits no longer than that for a draining host either, because the rollback of other hosts waits for it.
    pub gives_up_on_drain: bool,
    /// The features that its agent must know.
    pub requires: Vec<String>,
}

/// The kinds of job that the scheduler treats differently.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum JobKind {
    /// It ends when its host reports, or is lost when its host falls silent.
    Process,
    /// It ends when its host comes back with a new boot id, or by its time-out.
    Reboot,
    /// A client waits for it, so it may take a spare slot, and runs on a draining host too.
    Session,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RetryPolicy {
    /// Further attempts after a failure or a time-out.
    pub after_failure: u32,
    /// Further attempts after a loss.
    pub after_loss: u32,
    /// No failure is retried later than this after the first attempt started.
    pub until: Option<Duration>,
    pub first_delay: Duration,
    pub max_delay: Duration,
}

/// A job's position in every wait queue: by priority, then first come, first served. It is the same under any leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SortKey {
    pub priority: Reverse<i32>,
    /// When its step opened, or when the pause before its retry ends.
    pub since: Moment,
    pub run: RunId,
    pub job: JobKey,
}

/// A job that its run hands to the scheduler.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct QueuedJob {
    pub key: SortKey,
    /// The hosts of which one must execute it.
    pub hosts: Arc<[HostName]>,
    /// When it began to wait, for the metrics.
    pub queued: Moment,
    /// When it is timed out, if it has not started by then.
    pub expires: Option<Moment>,
}

/// A run's claim to the lock that lets only one such run go at a time.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RunLock {
    pub lock: Lock,
    pub key: SortKey,
}

/// A job of a live run, as it now stands.
#[derive(Clone, Copy)]
pub(crate) struct JobInfo<'a> {
    pub options: &'a JobOptions,
    /// None until it has started or ended.
    pub record: Option<&'a JobRecord>,
    /// Set if it must end, whether it waits or runs.
    pub abort: Option<&'a Stop>,
    /// Set if it may start no further attempt, after a fault in the leader.
    pub quarantine: Option<&'a Stop>,
    pub windows: &'a Windows,
    /// Whether `windows` must be open for its next attempt to start.
    pub heeds_windows: bool,
    /// Its latest attempt for which an artifact has been recorded.
    pub saved_by: Option<AttemptId>,
}

/// What the scheduler has done to a job's record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum JobChange {
    /// Its last attempt is new. `blocked_by` is what it last waited for, unless that was only the leader.
    Started { waited: Duration, blocked_by: Option<WaitKind> },
    /// Its last attempt has a result and goes on, as a reboot does once its command has exited.
    Reported,
    /// Its last attempt has ended, and it will have another.
    Retrying,
    /// It has ended with its last attempt.
    Finished,
    /// It has ended while it waited for an attempt.
    Dropped,
}

/// Whether a job may start on a host, as far as approvals go.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Clearance {
    Granted,
    /// It waits for the request with this index among its run's.
    Pending(u32),
    /// It never may, for this reason.
    Refused(String),
}

/// Where the scheduler looks jobs up.
pub(crate) trait Jobs {
    /// None if the run is not live.
    fn job(&self, run: RunId, key: JobKey) -> Option<JobInfo<'_>>;

    /// A live run as it shows to those who wait for it: by its first running attempt, if it has one.
    fn claimant(&self, run: RunId) -> Option<Claimant>;

    /// One of a live run's requests for approval.
    fn approval(&self, run: RunId, index: u32) -> Option<&Approval>;
}

impl JobOptions {
    pub fn new(step: &Step, phase: Phase, workflow: &Workflow) -> JobOptions {
        // Every field is named, so that a new one does not compile until it is decided whether the scheduler needs it.
        let Step {
            id,
            action,
            until,
            any,
            retries,
            retry_delay,
            retry_max_delay,
            retry_lost,
            lost_after,
            locks,
            requires,
            // `Step` has methods that fill in their defaults.
            timeout: _,
            grace: _,
            // These matter only to the host, and go into the start order.
            env: _,
            secrets: _,
            cwd: _,
            user: _,
            stdin: _,
            max_output: _,
            // These decide which jobs a run has, and are the plan's concern.
            hosts: _,
            delegate: _,
            items: _,
            items_from: _,
            when: _,
            continue_on_error: _,
            ignore_errors: _,
        } = step;
        // The pauses of a long `until` are stretched, so that its tries last to the end.
        let least_delay = until.unwrap_or_default() / (MAX_RETRIES - 1);
        let first_delay = retry_delay.unwrap_or(DEFAULT_RETRY_DELAY).max(least_delay);
        let usual_max_delay = if until.is_some() { DEFAULT_UNTIL_MAX_DELAY } else { DEFAULT_RETRY_MAX_DELAY };
        let is_rollback = phase == Phase::Rollback;
        JobOptions {
            step: id.clone(),
            kind: match action {
                Action::Exec(_) | Action::Shell(_) | Action::Script(_) | Action::Playbook(_) => JobKind::Process,
                Action::Sync(_) | Action::Fetch(_) | Action::Save(_) => JobKind::Process,
                // Its run sees to a wait, which never comes to the scheduler.
                Action::Wait(_) | Action::Approve(_) => JobKind::Process,
                Action::Reboot(_) => JobKind::Reboot,
                Action::Ssh(_) => JobKind::Session,
            },
            any_host: *any || step.is_playbook(),
            locks: locks.clone(),
            is_guarded: step.is_guarded(),
            timeout: step.attempt_timeout(),
            grace: step.grace_or_default(),
            lost_after: lost_after.unwrap_or_default(),
            retry: RetryPolicy {
                after_failure: if until.is_some() { MAX_RETRIES } else { *retries },
                until: *until,
                after_loss: if *retry_lost { (*retries).max(1) } else { 0 },
                first_delay,
                max_delay: retry_max_delay.unwrap_or(usual_max_delay.max(first_delay)).max(least_delay),
            },
            expire: workflow.expire.filter(|_| !is_rollback),
            saves_artifact: matches!(action, Action::Save(_)),
            wait_online: if is_rollback { rollback_wait(workflow) } else { workflow.wait_online },
            gives_up_on_drain: is_rollback,
            requires: requires.clone(),
        }
    }
}

/// A step that runs out of time ends the whole rollback. So a dead host is given up before that, and the others are
/// still rolled back.
fn rollback_wait(workflow: &Workflow) -> Duration {
    let wait = if workflow.wait_online.is_zero() { DEFAULT_ROLLBACK_WAIT } else { workflow.wait_online };
    workflow.timeout.map_or(wait, |timeout| wait.min(timeout / 2))
}

impl<'a> JobInfo<'a> {
    pub fn attempts(&self) -> &'a [Attempt] {
        self.record.map_or(&[], |record| &record.job.attempts)
    }
}

/// An event about a job, which it carries.
pub(crate) fn job_event(kind: EventKind, job: Job) -> Event {
    let subject = format!("{}/{}", job.run, job.host.as_ref().map_or("any", HostName::as_str));
    Event { job: Some(job), ..Event::new(kind, subject, "system") }
}
