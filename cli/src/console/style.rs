//! Colours, by what they mean.

use leasehand_client::{ApprovalState, HostState, JobState, RunState, StageState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Strong,
    Dim,
    Name,
    Good,
    Warning,
    Bad,
}

impl Tone {
    pub(super) fn apply(self, text: &str) -> String {
        let code = match self {
            Tone::Plain => return text.to_owned(),
            Tone::Strong => 1,
            Tone::Dim => 2,
            Tone::Bad => 31,
            Tone::Good => 32,
            Tone::Warning => 33,
            Tone::Name => 36,
        };
        format!("\x1b[{code}m{text}\x1b[0m")
    }
}

impl From<JobState> for Tone {
    fn from(state: JobState) -> Tone {
        match state {
            JobState::Succeeded => Tone::Good,
            JobState::Running => Tone::Name,
            JobState::Pending | JobState::Cancelled => Tone::Warning,
            JobState::Skipped => Tone::Dim,
            _ => Tone::Bad,
        }
    }
}

impl From<RunState> for Tone {
    fn from(state: RunState) -> Tone {
        match state {
            RunState::Succeeded => Tone::Good,
            RunState::Running => Tone::Name,
            RunState::Pending | RunState::Cancelled => Tone::Warning,
            _ => Tone::Bad,
        }
    }
}

impl From<StageState> for Tone {
    fn from(state: StageState) -> Tone {
        match state {
            StageState::Succeeded => Tone::Good,
            StageState::Running => Tone::Name,
            StageState::Cancelled => Tone::Warning,
            StageState::Pending | StageState::Skipped => Tone::Dim,
            _ => Tone::Bad,
        }
    }
}

impl From<HostState> for Tone {
    fn from(state: HostState) -> Tone {
        match state {
            HostState::Online => Tone::Good,
            HostState::Draining => Tone::Warning,
            HostState::Revoked => Tone::Dim,
            _ => Tone::Bad,
        }
    }
}

impl From<ApprovalState> for Tone {
    fn from(state: ApprovalState) -> Tone {
        match state {
            ApprovalState::Approved => Tone::Good,
            ApprovalState::Pending => Tone::Warning,
            ApprovalState::Withdrawn => Tone::Dim,
            _ => Tone::Bad,
        }
    }
}
