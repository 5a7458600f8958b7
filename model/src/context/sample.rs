//! What the leader tells its driver to count and trace. Nothing is decided from these.

use std::time::Duration;

use crate::trace::TraceContext;
use crate::{JobState, RunState, Timestamp};

/// Samples a new span below this parent, or a new trace, and gives it an id.
pub type Tracer = fn(Option<&TraceContext>) -> Option<TraceContext>;

/// What is true once its transition is committed.
#[derive(Clone, Debug)]
pub enum Sample {
    /// `held` is whether it had to wait for anything but the leader.
    AttemptStarted {
        waited: Duration,
        held: bool,
    },
    AttemptLost,
    JobFinished(JobState),
    RunFinished(RunState),
    Span(Box<FinishedSpan>),
}

/// A span that has ended. It holds only names, numbers and states: nothing of a command, its variables or its output.
#[derive(Clone, Debug)]
pub struct FinishedSpan {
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
