//! Exit codes, and the one place where results and errors are mapped to them.

use std::fmt::Display;
use std::io;

use leasehand_client::Error;
use leasehand_client::{JobState, Run, RunId, RunState, Stream};
use leasehand_model::syntax::SyntaxError;
use serde_json::json;

use crate::console::{Console, Tone};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Success,
    Failed,
    BadInput,
    HostLost,
    NoController,
    InDoubt,
    /// What ssh would exit with, or what Ansible did.
    Foreign(u8),
}

/// Why a command could not do its own work. A run that fails is a result, and not one of these.
#[derive(Debug)]
pub struct Failure {
    kind: Kind,
    message: String,
    run: Option<RunId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Usage,
    Invalid,
    NotFound,
    Conflict,
    Full,
    Denied,
    Unavailable,
    Profile,
    InDoubt,
    Disconnected,
    /// The user, or a signal, ended the command.
    Interrupted,
    /// TERM came while it followed its run.
    Terminated,
    /// Whoever read our output has gone.
    PipeClosed,
    /// Something on this machine went wrong, or a controller reported a fault of its own.
    Internal,
}

impl Code {
    pub fn number(self) -> u8 {
        match self {
            Code::Success => 0,
            Code::Failed => 1,
            Code::BadInput => 2,
            Code::HostLost => 3,
            Code::NoController => 4,
            Code::InDoubt => 5,
            Code::Foreign(number) => number,
        }
    }

    pub fn of(run: &Run) -> Code {
        match run.state {
            _ if run.counts.get(JobState::Lost) > 0 || run.counts.get(JobState::Unreachable) > 0 => Code::HostLost,
            RunState::Succeeded => Code::Success,
            _ => Code::Failed,
        }
    }
}

impl From<Code> for std::process::ExitCode {
    fn from(code: Code) -> Self {
        Self::from(code.number())
    }
}

impl Failure {
    pub fn new(kind: Kind, message: impl Display) -> Failure {
        // The alternate form spells out an error's causes.
        Failure { kind, message: format!("{message:#}"), run: None }
    }

    pub fn invalid(message: impl Display) -> Failure {
        Failure::new(Kind::Invalid, message)
    }

    pub fn internal(message: impl Display) -> Failure {
        Failure::new(Kind::Internal, message)
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Whatever goes wrong once a run exists, it can no longer be said that nothing ran.
    pub fn while_following(self, run: RunId) -> Failure {
        Failure { run: Some(run), ..self }
    }

    pub fn code(&self) -> Code {
        match self.kind {
            _ if self.run.is_some() => Code::InDoubt,
            Kind::Usage | Kind::Invalid | Kind::NotFound | Kind::Conflict | Kind::Full | Kind::Interrupted => {
                Code::BadInput
            }
            Kind::Denied | Kind::Unavailable | Kind::Profile => Code::NoController,
            Kind::InDoubt | Kind::Disconnected | Kind::Terminated => Code::InDoubt,
            Kind::PipeClosed => Code::Success,
            Kind::Internal => Code::Failed,
        }
    }

    pub fn report(&self, console: &Console, json: bool) {
        if matches!(self.kind, Kind::PipeClosed | Kind::Terminated) {
            if let Some(run) = self.run {
                console.note(Tone::Plain, going_on(run));
            }
            return;
        }
        let mut lines = self.message.lines();
        let (tone, lead) =
            if self.kind == Kind::Interrupted { (Tone::Warning, "note:") } else { (Tone::Bad, "error:") };
        let first = console.paint(Stream::Stderr, Tone::Plain, lines.next().unwrap_or_default());
        console.painted(Stream::Stderr, &format!("{} {first}", console.paint(Stream::Stderr, tone, lead)));
        lines.for_each(|line| console.note(Tone::Plain, line));
        if let Some(run) = self.run {
            console.note(Tone::Plain, going_on(run));
        } else if self.kind == Kind::InDoubt {
            console.note(
                Tone::Plain,
                "if a run was made, `leasehand runs` lists it and `leasehand attach last` follows it",
            );
        }
        if json {
            crate::json::print(console, &json!({"error": self.to_json()}));
        }
    }

    pub fn to_json(&self) -> serde_json::Value {
        json!({"kind": self.kind, "message": self.message, "exit_code": self.code().number(), "run": self.run})
    }
}

/// What a command says when it exits, and leaves its run as it is.
fn going_on(run: RunId) -> String {
    format!(
        "run {run} may be going on; follow it with `leasehand attach {run}`, or end it with `leasehand cancel {run}`"
    )
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let kind = match &error {
            Error::Invalid(_) | Error::Io(_) => Kind::Invalid,
            Error::NotFound(_) => Kind::NotFound,
            Error::Conflict(_) => Kind::Conflict,
            Error::Full(_) => Kind::Full,
            Error::Denied(_) => Kind::Denied,
            Error::Unavailable(_) => Kind::Unavailable,
            Error::Profile(_) => Kind::Profile,
            Error::InDoubt(_) => Kind::InDoubt,
            Error::Disconnected(_) => Kind::Disconnected,
            _ => Kind::Internal,
        };
        Failure::new(kind, error)
    }
}

impl From<SyntaxError> for Failure {
    fn from(error: SyntaxError) -> Failure {
        Failure::invalid(error)
    }
}

/// A failure to print. Every other I/O error is given its file's name where it happens.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Failure {
        let kind = if error.kind() == io::ErrorKind::BrokenPipe { Kind::PipeClosed } else { Kind::Internal };
        Failure::new(kind, format_args!("cannot write the output: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_or_unreachable_host_wins_over_a_failure() {
        let code = |state, jobs: &[JobState]| {
            let mut run = Run::default();
            (run.state, run.counts) = (state, jobs.iter().map(|job| (*job, 1)).collect());
            Code::of(&run).number()
        };
        assert_eq!(code(RunState::Succeeded, &[JobState::Succeeded, JobState::Skipped]), 0);
        assert_eq!(code(RunState::Failed, &[JobState::Succeeded, JobState::TimedOut]), 1);
        assert_eq!(code(RunState::Cancelled, &[JobState::Skipped]), 1);
        assert_eq!(code(RunState::Failed, &[JobState::Failed, JobState::Unreachable]), 3);
        assert_eq!(code(RunState::Cancelled, &[JobState::Lost]), 3);
    }

    #[test]
    fn a_failure_after_submitting_never_claims_that_nothing_ran() {
        let (console, run) = (Console::default(), RunId::default());
        let failure = Failure::new(Kind::Unavailable, "no answer").while_following(run);
        assert_eq!(failure.code(), Code::InDoubt);
        failure.report(&console, false);
        assert!(console.text().contains(&format!("leasehand attach {run}")));
    }
}
