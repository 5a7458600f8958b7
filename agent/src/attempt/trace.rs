//! Puts an attempt's time on its host in the run's trace, and hands the trace on to the job.

use leasehand_model::{JobState, Outcome};
use leasehand_proto::Wire;
use leasehand_telemetry::Span;

use super::Origin;
use crate::messages::AttemptStatus;

/// Adds the job's `TRACEPARENT` to the order, unless its step sets one. An attempt that was adopted has no span.
pub(super) fn begin(origin: &mut Origin) -> Option<Span> {
    let Origin::Ordered(start) = origin else { return None };
    let span = Span::server("execute", start.trace.take()?);
    span.set("leasehand.run", start.attempt.run.to_string());
    span.set("leasehand.attempt", i64::from(start.attempt.number));
    if let Some(host) = start.env.get("LEASEHAND_HOST") {
        span.set("leasehand.host", host.clone());
    }
    if let Some(context) = span.context().filter(|_| !start.env.contains_key("TRACEPARENT")) {
        start.env.insert("TRACEPARENT".into(), context.traceparent());
        if !context.state.is_empty() {
            start.env.entry("TRACESTATE".into()).or_insert_with(|| context.state.clone());
        }
    }
    Some(span)
}

pub(super) fn end(span: Option<Span>, status: &AttemptStatus) {
    let Some(span) = span else { return };
    let Some(outcome) = status.outcome.clone().and_then(|outcome| Outcome::from_wire(outcome).ok()) else { return };
    span.set("leasehand.ending", outcome.ending.as_str());
    if let Some(code) = outcome.exit_code {
        span.set("process.exit.code", i64::from(code));
    }
    if outcome.state() != JobState::Succeeded {
        span.fail(outcome.state().as_str());
    }
}
