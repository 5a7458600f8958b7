//! Tells the driver what to count and trace. Nothing here decides anything.
//!
//! A run or an attempt may end under another leader than it began, so no span is held open. Its id is stored or
//! derived, and whoever commits its end reports the whole of it.

use std::time::Duration;

use super::Leader;
use super::queue::Blocked;
use crate::records::RunRecord;
use crate::trace::TraceContext;
use crate::{Attempt, EventKind, Job, JobState, Run, RunState, Timestamp, WaitKind};

/// Samples a new span below this parent, or a new trace, and gives it an id.
pub type Tracer = fn(Option<&TraceContext>) -> Option<TraceContext>;

/// What is true once its transition is committed.
#[derive(Clone, Debug)]
pub enum Note {
    /// `held` is whether it had to wait for anything but the leader.
    AttemptStarted {
        waited: Duration,
        held: bool,
    },
    AttemptLost,
    JobFinished(JobState),
    RunFinished(RunState),
    Span(Box<Interval>),
}

/// A span that has ended. It holds only names, numbers and states: nothing of a command, its variables or its output.
#[derive(Clone, Debug)]
pub struct Interval {
    pub name: &'static str,
    pub context: TraceContext,
    /// Zero for none.
    pub parent: u64,
    pub start: Timestamp,
    pub end: Timestamp,
    pub texts: Vec<(&'static str, String)>,
    pub numbers: Vec<(&'static str, i64)>,
    /// The state in which it ended, if that is a failure.
    pub failure: Option<&'static str>,
}

impl Leader {
    /// Gives new runs spans of their own. Without this, a submitter's context is only passed on to the hosts.
    pub fn trace_with(&mut self, tracer: Tracer) {
        self.tracer = Some(tracer);
    }

    pub(super) fn begin_trace(&self, record: &mut RunRecord, submitter: Option<TraceContext>) {
        let own = self.tracer.and_then(|tracer| tracer(submitter.as_ref()));
        record.trace_parent = own.as_ref().map(|_| submitter.as_ref().map_or(0, |parent| parent.span));
        record.trace = own.or(submitter);
    }

    /// The attempt's job is still in the queue.
    pub(super) fn note_start(&mut self, attempt: &Attempt) {
        let Some(waiter) = self.queue.get(attempt.id.run, attempt.id.job) else { return };
        let (waited, blocked) = (self.now.steady.since(waiter.queued), waiter.blocked);
        let reason = blocked.kind(waiter.ticket.since);
        self.out.note(Note::AttemptStarted { waited, held: blocked != Blocked::No });
        let course = &self.runs[&attempt.id.run].course;
        if let Some(run) = self.sampled(&course.record).filter(|_| blocked != Blocked::No && reason != WaitKind::Retry)
        {
            let mut span = attempt_span(run, attempt, &course.step(attempt.id.job.step).id);
            (span.name, span.context) = ("wait", run.derive(!attempt.fence));
            (span.start, span.end) = (Timestamp(self.now.wall.0 - waited.as_millis() as i64), self.now.wall);
            span.texts.push(("leasehand.reason", reason.to_string()));
            self.out.note(Note::Span(Box::new(span)));
        }
    }

    /// `job` is as its event has it.
    pub(super) fn note_end(&mut self, kind: EventKind, job: &Job) {
        if kind == EventKind::JobFinished {
            self.out.note(Note::JobFinished(job.state));
        }
        let Some(attempt) = job.attempts.last().filter(|attempt| attempt.state.is_final()) else { return };
        if attempt.state == JobState::Lost {
            self.out.note(Note::AttemptLost);
        }
        if let Some(run) = self.sampled(&self.runs[&job.run].course.record) {
            let mut span = attempt_span(run, attempt, &job.step);
            span.texts.push(("leasehand.state", attempt.state.to_string()));
            span.numbers.extend(job.exit_code().map(|code| ("process.exit.code", code.into())));
            span.failure = attempt.state.is_failure().then(|| attempt.state.as_str());
            self.out.note(Note::Span(Box::new(span)));
        }
    }

    pub(super) fn note_finish(&mut self, run: &Run) {
        self.out.note(Note::RunFinished(run.state));
        let record = &self.runs[&run.id].course.record;
        let Some(context) = self.sampled(record).cloned() else { return };
        let texts = [
            ("leasehand.run", run.id.to_string()),
            ("leasehand.state", run.state.to_string()),
            ("leasehand.user", run.user.clone()),
            ("leasehand.schedule", run.schedule.clone()),
            ("leasehand.rule", run.rule.clone()),
        ];
        self.out.note(Note::Span(Box::new(Interval {
            name: "run",
            context,
            parent: record.trace_parent.unwrap_or_default(),
            start: run.submitted_at,
            end: self.now.wall,
            texts: texts.into_iter().filter(|(_, text)| !text.is_empty()).collect(),
            numbers: vec![("leasehand.hosts", run.hosts.into())],
            failure: (run.state != RunState::Succeeded).then(|| run.state.as_str()),
        })));
    }

    /// The run's own span, if this leader is to report it.
    fn sampled<'a>(&self, record: &'a RunRecord) -> Option<&'a TraceContext> {
        record.trace.as_ref().filter(|run| run.sampled && record.trace_parent.is_some() && self.tracer.is_some())
    }
}

impl RunRecord {
    /// The span below which an attempt's host works.
    pub(super) fn trace_of(&self, attempt: &Attempt) -> Option<TraceContext> {
        let run = self.trace.as_ref()?;
        Some(if self.trace_parent.is_some() { run.derive(attempt.fence) } else { run.clone() })
    }
}

fn attempt_span(run: &TraceContext, attempt: &Attempt, step: &str) -> Interval {
    Interval {
        name: "attempt",
        context: run.derive(attempt.fence),
        parent: run.span,
        start: attempt.started_at,
        end: attempt.finished_at.unwrap_or(attempt.started_at),
        texts: vec![
            ("leasehand.run", attempt.id.run.to_string()),
            ("leasehand.host", attempt.host.to_string()),
            ("leasehand.step", step.to_owned()),
        ],
        numbers: vec![("leasehand.attempt", attempt.id.number.into())],
        failure: None,
    }
}
