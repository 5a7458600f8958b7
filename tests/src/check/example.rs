//! A small history that keeps every guarantee, for the checkers' tests to spoil.
//!
//! Run 1 holds the lock `db` on host `a`, which goes silent. It is retried on `b`. Run 2 waits for the lock, starts,
//! and is cancelled. Run 3 has a budget of one host, and starts once both are online and a policy's approver has agreed.
//! A notifier then delivers one event, and gives up another.

use leasehand_model::*;

use super::{Guarantee, check};
use crate::history::*;

/// The places in the log of the loss, and of the end of the cancelled job.
pub const LOSS: usize = 5;
pub const CANCELLED: usize = 11;
/// Those of host `a` coming online, and of the start of the job that has a budget.
pub const RETURN: usize = 17;
pub const BUDGETED: usize = 23;
/// Those of host `b` getting the label that the policy covers, and of the approval.
pub const LABELLED: usize = 14;
pub const APPROVAL: usize = 21;

const POLICY: &str = r#"{"hosts": "env=prod", "approve": {"by": ["user/ann"]}}"#;

/// Spoils the good history, and requires a violation that contains `expected`.
#[track_caller]
pub fn assert_caught(guarantee: Guarantee, expected: &str, spoil: impl FnOnce(&mut History)) -> History {
    let mut history = good();
    spoil(&mut history);
    let report = check(&history);
    assert!(report.violations(guarantee).iter().any(|violation| violation.contains(expected)), "{report}");
    assert!(report.verdict(|_| 0).is_err());
    history
}

pub fn good() -> History {
    use {EventKind::*, JobState::*};
    let log = [
        (0.0, run_event(RunSubmitted, 1, RunState::Pending)),
        (0.0, run_event(RunStarted, 1, RunState::Running)),
        (0.0, job_event(JobStarted, Running, tried(1, 1, Running))),
        (1.0, run_event(RunSubmitted, 2, RunState::Pending)),
        (1.0, run_event(RunStarted, 2, RunState::Running)),
        (15.0, job_event(JobRetrying, Pending, tried(1, 1, Lost))),
        (21.0, job_event(JobStarted, Running, tried(1, 2, Running))),
        (22.0, job_event(JobFinished, Succeeded, tried(1, 2, Succeeded))),
        (22.0, run_event(RunFinished, 1, RunState::Succeeded)),
        (23.0, job_event(JobStarted, Running, tried(2, 1, Running))),
        (25.0, run_event(RunStopping, 2, RunState::Running)),
        (26.0, job_event(JobFinished, Cancelled, tried(2, 1, Cancelled))),
        (26.0, run_event(RunFinished, 2, RunState::Cancelled)),
        (51.0, tagged(HostEnrolled, "host/a/enrolled", "{}")),
        (51.0, tagged(HostEnrolled, "host/b/enrolled", r#"{"labels": {"env": "prod"}}"#)),
        (51.0, tagged(BudgetChanged, "cluster/one/budget_changed", r#"{"hosts": "all", "max_out": "1"}"#)),
        (51.0, tagged(HostOnline, "host/b/online", "{}")),
        (51.0, tagged(HostOnline, "host/a/online", "{}")),
        (51.0, tagged(PolicyChanged, "cluster/prod/policy_changed", POLICY)),
        (52.0, run_event(RunSubmitted, 3, RunState::Pending)),
        (52.0, approval_event(ApprovalRequested, "system")),
        (52.0, approval_event(RunApproved, "user/ann")),
        (52.0, run_event(RunStarted, 3, RunState::Running)),
        (52.0, job_event(JobStarted, Running, tried(3, 1, Running))),
        (53.0, job_event(JobFinished, Succeeded, tried(3, 1, Succeeded))),
        (53.0, run_event(RunFinished, 3, RunState::Succeeded)),
        (54.0, tagged(NotifierChanged, "cluster/pager/notifier_changed", "{}")),
        (55.0, tagged(Emitted, "disk/full", "{}")),
        (55.0, tagged(Emitted, "disk/slow", "{}")),
        (56.0, tagged(NotifierGaveUp, "cluster/pager/notifier_gave_up", r#"{"first": 29, "last": 29}"#)),
    ];
    let log = Vec::from_iter((1..).zip(log).map(|(seq, (time, mut event))| {
        event.seq = seq;
        Logged { at: at(time), event }
    }));
    let retried = job(1, Succeeded, vec![tried(1, 1, Lost), tried(1, 2, Succeeded)]);
    let cancelled = job(2, Cancelled, vec![tried(2, 1, Cancelled)]);
    let budgeted = job(3, Succeeded, vec![tried(3, 1, Succeeded)]);
    let pager = Subscriber { tags: vec!["disk/*".into()], received: [28].into(), through: 30, ..Default::default() };
    History {
        bounds: Bounds { lease: at(10.0), ttl: at(3.0), reconnect: at(2.0), slack: at(0.0) },
        submissions: [1, 2, 3]
            .map(|n| Submission { workflow: workflow(n), key: format!("k{n}"), run: Some(run(n)) })
            .into(),
        cancels: vec![Cancellation { run: run(2), at: at(25.0) }],
        event_readers: vec![EventReader { after: 0, events: log.iter().map(|logged| logged.event.clone()).collect() }],
        log,
        samples: vec![view(2.0, RunState::Pending, waiter())],
        finals: vec![
            view(60.0, RunState::Succeeded, retried),
            view(60.0, RunState::Cancelled, cancelled),
            view(60.0, RunState::Succeeded, budgeted),
        ],
        processes: vec![
            process(1, 1, 0.1, 19.0, None),
            process(1, 2, 21.1, 21.9, Some(0)),
            process(2, 1, 23.1, 25.5, None),
            process(3, 1, 52.1, 52.9, Some(0)),
        ],
        readings: vec![reading()],
        inspections: vec![Inspection { place: "host a".into(), leftovers: Vec::new() }],
        faults: vec![fault(FaultKind::Silent(host("a")), 5.0, 50.0)],
        subscribers: [("pager".into(), pager)].into(),
        hostile: [workflow(2).name].into(),
        agent_features: ["a", "b"].map(|name| (host(name), vec!["new".into()])).into(),
        ..Default::default()
    }
}

pub fn at(seconds: f64) -> Time {
    Time::from_secs_f64(seconds)
}

pub fn run(number: u64) -> RunId {
    RunId::new(number, 0)
}

pub fn host(name: &str) -> HostName {
    name.parse().unwrap()
}

pub fn fault(kind: FaultKind, from: f64, until: f64) -> Fault {
    Fault { kind, from: at(from), until: at(until) }
}

/// The step of a submission.
pub fn step(history: &mut History, submission: usize) -> &mut Step {
    &mut history.submissions[submission].workflow.steps[0]
}

/// The attempt that an entry of the log is about.
pub fn attempt(history: &mut History, entry: usize) -> &mut Attempt {
    &mut history.log[entry].event.job.as_mut().unwrap().attempts[0]
}

fn workflow(number: u64) -> Workflow {
    let mut step = Step::exec(["echo", "$(whoami)"]);
    (step.any, step.retry_lost, step.locks) = (true, true, vec!["db".parse().unwrap()]);
    step.env.insert(format!("ONLY_{number}"), "$HOME".into());
    step.requires = vec!["new".into()];
    let mut workflow = Workflow::new("all", step);
    workflow.name = format!("request {number}");
    workflow.budget = if number == 3 { "one".into() } else { String::new() };
    workflow
}

fn summary(id: RunId, state: RunState) -> Run {
    let mut summary = Run::default();
    (summary.id, summary.name, summary.state) = (id, workflow(id.number()).name, state);
    summary
}

fn tried(of: u64, number: u32, state: JobState) -> Attempt {
    let mut attempt = Attempt::default();
    attempt.id = AttemptId { run: run(of), number, ..Default::default() };
    attempt.fence = 2 * (of - 1) + u64::from(number);
    (attempt.host, attempt.state) = (host(if attempt.fence == 1 { "a" } else { "b" }), state);
    if matches!(state, JobState::Lost | JobState::Cancelled) {
        attempt.reason = format!("it was {state}");
    }
    if matches!(state, JobState::Succeeded | JobState::Cancelled) {
        attempt.result.insert(Outcome::default()).ran = true;
    }
    attempt
}

fn job(of: u64, state: JobState, attempts: Vec<Attempt>) -> Job {
    let mut job = Job::default();
    job.host = attempts.last().map(|attempt| attempt.host.clone());
    (job.run, job.state, job.attempts) = (run(of), state, attempts);
    job
}

fn waiter() -> Job {
    let (mut holder, mut wait) = (Claimant::default(), Wait::default());
    (holder.run, holder.attempt) = (run(1), Some(tried(1, 1, JobState::Running).id));
    (wait.kind, wait.name, wait.blockers) = (WaitKind::Lock, "db".into(), vec![holder]);
    (wait.text, wait.remedy) = ("lock `db`".into(), format!("leasehand cancel {}", run(1)));
    let mut job = job(2, JobState::Pending, Vec::new());
    job.waiting_for = Some(wait);
    job
}

fn run_event(kind: EventKind, number: u64, state: RunState) -> Event {
    let mut event = Event::default();
    (event.kind, event.run) = (kind, Some(summary(run(number), state)));
    event
}

fn approval_event(kind: EventKind, source: &str) -> Event {
    let (mut event, mut approval) = (run_event(kind, 3, RunState::Pending), Approval::default());
    (approval.kind, approval.name) = (ApprovalKind::Policy, "prod".into());
    event.run.as_mut().unwrap().approvals.push(approval);
    event.source = source.into();
    event
}

fn tagged(kind: EventKind, tag: &str, data: &str) -> Event {
    let mut event = Event::default();
    (event.kind, event.tag, event.data) = (kind, tag.into(), data.into());
    event
}

fn job_event(kind: EventKind, state: JobState, attempt: Attempt) -> Event {
    let mut event = Event::default();
    (event.kind, event.job) = (kind, Some(job(attempt.id.run.number(), state, vec![attempt])));
    event
}

fn view(time: f64, state: RunState, job: Job) -> View {
    View { at: at(time), run: summary(job.run, state), jobs: vec![job] }
}

fn process(of: u64, number: u32, started: f64, ended: f64, exit_code: Option<i32>) -> Process {
    let Attempt { host, fence, .. } = tried(of, number, JobState::Running);
    let mut env = workflow(of).steps.remove(0).env;
    let own = [("HOST", host.to_string()), ("RUN", run(of).to_string())].into_iter();
    let own = own.chain([("ATTEMPT", number.to_string()), ("FENCE", fence.to_string())]);
    env.extend(own.map(|(name, value)| (format!("LEASEHAND_{name}"), value)));
    Process {
        host,
        fence,
        started: at(started),
        ended: Some(at(ended)),
        exit_code,
        args: vec!["$(whoami)".into()],
        env,
    }
}

fn reading() -> Reading {
    let attempt = tried(1, 2, JobState::Succeeded).id;
    let mut chunks =
        [(0, "ab"), (4, "ef")].map(|(offset, data)| Chunk::new(attempt, Stream::Stdout, offset, data.into()));
    chunks[1].dropped = 2;
    Reading { attempt, written: "abcdef".into(), chunks: chunks.into(), whole: true, ..Default::default() }
}
