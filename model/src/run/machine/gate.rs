//! What a run can wait for, besides its jobs.

use crate::{Moment, RunId, Timestamp, WaitKind};

/// What keeps a run, or one of its stages, from going on, where that is not a job in the queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Gate {
    After(RunId),
    Delay(Moment),
    /// With the time at which it opens.
    Window(Option<Timestamp>),
    RunLock,
    Paused,
    Budget,
    /// A `wait` step that ends at this time.
    Sleep(Moment),
    /// A `wait` step that ends with an event, or else at this time.
    Event(Moment),
    /// The request for approval with this index.
    Approval(u32),
}

impl Gate {
    pub fn kind(self) -> WaitKind {
        match self {
            Gate::After(_) => WaitKind::Run,
            Gate::Delay(_) | Gate::Sleep(_) => WaitKind::Delay,
            Gate::Window(_) => WaitKind::Window,
            Gate::RunLock => WaitKind::RunLock,
            Gate::Paused => WaitKind::Pause,
            Gate::Budget => WaitKind::Budget,
            Gate::Event(_) => WaitKind::Event,
            Gate::Approval(_) => WaitKind::Approval,
        }
    }
}
