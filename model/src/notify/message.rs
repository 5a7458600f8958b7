//! A message before it is written out, and what its sender must look up for it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::alerts::dedup_key;
use crate::admission::clipped;
use crate::records::NotifierRecord;
use crate::run::Execution;
use crate::{
    AttemptId, Event, EventKind, HostName, Job, JobKey, JobState, Outcome, Receiver, Run, RunId, RunState, Timestamp,
};

/// The end of each stream of a job that a message has, if output is asked for.
pub const OUTPUT_BYTES: usize = 2 << 10;
/// Of one run: the failed hosts that are named, the failed jobs that are explained, and those that show their output.
const NAMED_HOSTS: usize = 100;
const EXPLAINED_JOBS: usize = 10;
const JOBS_WITH_OUTPUT: usize = 3;

/// Some events that go to a receiver together.
#[derive(Clone, Debug)]
pub struct Message {
    /// It follows from the notifier and the events, so a new leader that sends the same ones gives them the same id.
    pub id: String,
    pub record: Arc<NotifierRecord>,
    /// At least one, in the order of the log.
    pub entries: Vec<Entry>,
    pub(super) alert: Option<AlertAction>,
    pub(super) is_sample: bool,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub event: Arc<Event>,
    /// Why `when` could not be evaluated for it.
    pub error: Option<String>,
}

/// What a message does to the alert with this key.
#[derive(Clone, Debug)]
pub(super) enum AlertAction {
    Trigger(String),
    Resolve(String),
}

/// Why a message was not delivered. Its text must hold no secret, because it is stored and shown.
#[derive(Clone, Debug, PartialEq)]
pub enum SendError {
    /// The same message may get through later.
    Failed { detail: String, retry_after: Option<Duration> },
    /// The fault may be in this message, so that another would get through.
    Rejected(String),
    /// The receiver broke down as it handled this message. That may pass, or happen whenever it gets one of the events.
    Crashed(String),
}

/// What a message says beyond its events. It is sent without whatever could not be looked up.
#[derive(Clone, Debug, Default)]
pub struct Details {
    pub failures: BTreeMap<RunId, Arc<Failures>>,
    /// The end of each attempt's standard output and standard error.
    pub output: BTreeMap<AttemptId, [String; 2]>,
}

/// Where and why a run failed.
#[derive(Clone, Debug, Default)]
pub struct Failures {
    pub host_count: usize,
    /// The first of those hosts.
    pub hosts: Vec<HostName>,
    /// The first of its failed jobs.
    pub jobs: Vec<FailedJob>,
}

#[derive(Clone, Debug, Default)]
pub struct FailedJob {
    pub host: Option<HostName>,
    pub step: String,
    pub state: JobState,
    pub reason: String,
    pub exit_code: Option<i32>,
    pub attempt: Option<AttemptId>,
}

impl Message {
    pub(super) fn new(record: Arc<NotifierRecord>, entries: Vec<Entry>, alert: Option<AlertAction>) -> Message {
        let mut hash = Sha256::new_with_prefix(record.id.to_be_bytes());
        entries.iter().for_each(|entry| hash.update(entry.event.seq.to_be_bytes()));
        if let Some(AlertAction::Resolve(key)) = &alert {
            hash.update(key);
        }
        Message { id: format!("msg_{}", hex::encode(&hash.finalize()[..16])), record, entries, alert, is_sample: false }
    }

    /// What `notifier test` sends: a failed run that never was. An alert for it is resolved by a second message.
    pub fn samples(record: Arc<NotifierRecord>, time: Timestamp, random: u64) -> (Vec<Message>, Details) {
        let (id, name) = (RunId::new(0, random as u32), &record.notifier.name);
        let run = Run {
            id,
            name: format!("test of notifier {name}"),
            target: "example-host".into(),
            user: record.author.clone(),
            state: RunState::Failed,
            reason: "this is only a test, and nothing has failed".into(),
            hosts: 1,
            counts: [(JobState::Failed, 1)].into_iter().collect(),
            ..Default::default()
        };
        let host = run.target.parse().ok();
        let (step, reason) = ("example".into(), "exit code 1".into());
        let job = FailedJob { host, step, state: JobState::Failed, reason, exit_code: Some(1), attempt: None };
        let failures = Failures { host_count: 1, hosts: Vec::from_iter(job.host.clone()), jobs: vec![job] };
        let event = Arc::new(Event { time, run: Some(run), ..Event::new(EventKind::RunFinished, id, "system") });
        let key = dedup_key(name, &format!("test/{id}"));
        let alerts = match record.notifier.receiver {
            Receiver::PagerDuty(_) => vec![Some(AlertAction::Trigger(key.clone())), Some(AlertAction::Resolve(key))],
            _ => vec![None],
        };
        let message = |alert| Message {
            id: format!("msg_test{random:016x}"),
            record: record.clone(),
            entries: vec![Entry { event: event.clone(), error: None }],
            alert,
            is_sample: true,
        };
        let details = Details { failures: [(id, Arc::new(failures))].into(), ..Default::default() };
        (alerts.into_iter().map(message).collect(), details)
    }

    /// The runs whose [`Failures`] it tells of.
    pub fn failed_runs(&self) -> Vec<RunId> {
        self.entries.iter().filter_map(|entry| entry.failed_run().map(|run| run.id)).collect()
    }

    /// The attempts whose output it shows. There are none unless the notifier asks for output.
    pub fn attempts_with_output(&self, details: &Details) -> Vec<AttemptId> {
        let of_runs = details.failures.values().flat_map(|failures| failures.jobs.iter().take(JOBS_WITH_OUTPUT));
        let of_jobs = self.entries.iter().filter_map(Entry::ended_attempt);
        of_runs.filter_map(|job| job.attempt).chain(of_jobs).filter(|_| self.record.notifier.output).collect()
    }
}

impl Entry {
    pub(super) fn ended_attempt(&self) -> Option<AttemptId> {
        let attempt = self.event.job.as_ref()?.attempts.last()?;
        attempt.state.is_final().then_some(attempt.id)
    }

    /// The run that this event ends, if some of its jobs failed.
    pub(super) fn failed_run(&self) -> Option<&Run> {
        let run = self.event.run.as_ref().filter(|_| self.event.kind == EventKind::RunFinished)?;
        (run.state != RunState::Succeeded && failed_jobs(run) > 0).then_some(run)
    }

    /// About what it takes in memory or in a message, whichever is more.
    pub(super) fn estimated_bytes(&self, has_output: bool) -> usize {
        let Event { tag, data, run, job, audit, .. } = &*self.event;
        let output = if has_output { 2 * OUTPUT_BYTES } else { 0 };
        let of_outcome = |outcome: &Outcome| {
            let outputs: usize = outcome.outputs.iter().map(|(key, value)| key.len() + value.len()).sum();
            outputs + outcome.stdout.tail.len() + outcome.stderr.tail.len()
        };
        let of_job = job
            .as_ref()
            .map_or(0, |job| 200 + job.item.len() + 2 * job.reason.len() + job.result().map_or(0, of_outcome) + output);
        let of_run =
            run.as_ref().map_or(0, |run| 400 + 2 * (run.name.len() + run.reason.len()) + 200 * run.stages.len());
        let failed = self.failed_run().map_or(0, failed_jobs);
        let of_failures =
            30 * failed.min(NAMED_HOSTS) + 150 * failed.min(EXPLAINED_JOBS) + output * failed.min(JOBS_WITH_OUTPUT);
        // No message has the details for the audit trail. The buffer shares them with every other reader of the event.
        let of_audit = audit.as_ref().map_or(0, |audit| 30 * audit.hosts.len());
        200 + tag.len() + data.len() + of_job + of_run + of_failures + of_audit
    }
}

impl SendError {
    pub fn failed(detail: impl ToString) -> SendError {
        SendError::Failed { detail: detail.to_string(), retry_after: None }
    }

    pub fn detail(&self) -> &str {
        let (SendError::Failed { detail, .. } | SendError::Rejected(detail) | SendError::Crashed(detail)) = self;
        detail
    }
}

impl Failures {
    /// Jobs that were cancelled count only if none failed by itself, since one failure may cancel thousands.
    pub fn of(execution: &Execution) -> Failures {
        let summary = execution.summary();
        let has_own_failure = failed_jobs(&summary) > summary.counts.get(JobState::Cancelled) as usize;
        let counts = |job: &Job| job.has_failed() && !(has_own_failure && job.state == JobState::Cancelled);
        let (mut hosts, mut jobs) = (BTreeSet::new(), Vec::new());
        for job in execution.jobs(JobKey::default()).filter(counts) {
            if jobs.len() < EXPLAINED_JOBS {
                jobs.push(FailedJob::of(&job));
            }
            hosts.extend(job.host);
        }
        Failures { host_count: hosts.len(), hosts: hosts.into_iter().take(NAMED_HOSTS).collect(), jobs }
    }
}

impl FailedJob {
    pub(super) fn of(job: &Job) -> FailedJob {
        let (attempt, outcome) = (job.attempts.last(), job.result());
        let said = [Some(&job.reason), attempt.map(|attempt| &attempt.reason), outcome.map(|outcome| &outcome.detail)];
        let reason = match (said.into_iter().flatten().find(|text| !text.is_empty()), outcome) {
            (Some(text), _) => clipped(text, 300),
            (None, Some(Outcome { exit_code: Some(code), .. })) => format!("exit code {code}"),
            (None, Some(Outcome { signal: Some(signal), .. })) => format!("killed by signal {signal}"),
            (None, _) => String::new(),
        };
        let (host, step, attempt) = (job.host.clone(), job.step.clone(), attempt.map(|attempt| attempt.id));
        FailedJob { host, step, state: job.state, reason, exit_code: job.exit_code(), attempt }
    }
}

fn failed_jobs(run: &Run) -> usize {
    run.counts.iter().filter(|(state, _)| state.is_failure()).map(|(_, count)| count as usize).sum()
}
