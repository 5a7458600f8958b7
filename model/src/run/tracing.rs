//! Tells the driver what to count and trace of runs and their jobs. Nothing here decides anything.
//!
//! A run or an attempt may end under another leader than it began, so no span is held open. Its id is stored or
//! derived, and whoever commits its end reports the whole of it.

use crate::context::{FinishedSpan, LeaderContext, Sample};
use crate::job::JobChange;
use crate::records::RunRecord;
use crate::trace::TraceContext;
use crate::{Attempt, Job, JobState, Run, RunState, Timestamp, WaitKind};

/// Gives a new run a span of its own, if this leader traces. Otherwise the submitter's is only passed on to the hosts.
pub(super) fn begin(cx: &LeaderContext, record: &mut RunRecord, submitter: Option<TraceContext>) {
    let own = cx.tracer.and_then(|tracer| tracer(submitter.as_ref()));
    record.trace_parent = own.as_ref().map(|_| submitter.as_ref().map_or(0, |parent| parent.span));
    record.trace = own.or(submitter);
}

pub(super) fn sample_job(cx: &mut LeaderContext, record: &RunRecord, job: &Job, change: JobChange) {
    if matches!(change, JobChange::Finished | JobChange::Dropped) {
        cx.sample(Sample::JobFinished(job.state));
    }
    let Some(attempt) = job.attempts.last() else { return };
    match change {
        JobChange::Started { waited, blocked_by } => {
            cx.sample(Sample::AttemptStarted { waited, held: blocked_by.is_some() });
            if let Some(run) = sampled(cx, record)
                && let Some(reason) = blocked_by.filter(|reason| *reason != WaitKind::Retry)
            {
                let now = cx.now().wall;
                let mut span = FinishedSpan {
                    name: "wait",
                    context: run.derive(!attempt.fence),
                    start: Timestamp(now.0 - waited.as_millis() as i64),
                    end: now,
                    ..attempt_span(run, attempt, &job.step)
                };
                span.texts.push(("leasehand.reason", reason.to_string()));
                cx.sample(Sample::Span(Box::new(span)));
            }
        }
        JobChange::Retrying | JobChange::Finished => {
            if attempt.state == JobState::Lost {
                cx.sample(Sample::AttemptLost);
            }
            if let Some(run) = sampled(cx, record) {
                let mut span = attempt_span(run, attempt, &job.step);
                span.texts.push(("leasehand.state", attempt.state.to_string()));
                span.numbers.extend(job.exit_code().map(|code| ("process.exit.code", code.into())));
                span.failure = attempt.state.is_failure().then(|| attempt.state.as_str());
                cx.sample(Sample::Span(Box::new(span)));
            }
        }
        JobChange::Reported | JobChange::Dropped => {}
    }
}

/// The run has ended.
pub(super) fn sample_run(cx: &mut LeaderContext, record: &RunRecord, run: &Run) {
    cx.sample(Sample::RunFinished(run.state));
    let Some(context) = sampled(cx, record).cloned() else { return };
    let texts = [
        ("leasehand.run", run.id.to_string()),
        ("leasehand.state", run.state.to_string()),
        ("leasehand.user", run.user.clone()),
        ("leasehand.schedule", run.schedule.clone()),
        ("leasehand.rule", run.rule.clone()),
    ];
    cx.sample(Sample::Span(Box::new(FinishedSpan {
        name: "run",
        context,
        parent: record.trace_parent.unwrap_or_default(),
        start: run.submitted_at,
        end: cx.now().wall,
        texts: texts.into_iter().filter(|(_, text)| !text.is_empty()).collect(),
        numbers: vec![("leasehand.hosts", run.hosts.into())],
        failure: (run.state != RunState::Succeeded).then(|| run.state.as_str()),
    })));
}

/// The run's own span, if this leader is to report it.
fn sampled<'a>(cx: &LeaderContext, record: &'a RunRecord) -> Option<&'a TraceContext> {
    record.trace.as_ref().filter(|run| run.sampled && record.trace_parent.is_some() && cx.tracer.is_some())
}

fn attempt_span(run: &TraceContext, attempt: &Attempt, step: &str) -> FinishedSpan {
    FinishedSpan {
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
