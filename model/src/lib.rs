//! Leasehand's rules, with no I/O. Time and randomness are arguments.
//!
//! The types at the top level are the ones that users see, and the SDK re-exports them. The modules
//! are for Leasehand's own components, and are not a stable interface.

#[doc(hidden)]
#[macro_use]
pub mod exhaustive;
#[macro_use]
mod words;

pub mod agent;
pub mod contain;
pub mod course;
pub mod expansion;
pub mod features;
pub mod gateway;
pub mod leader;
pub mod limits;
pub mod link;
pub mod records;
pub mod rights;
pub mod secret;
pub mod syntax;
pub mod template;
pub mod trace;

mod action;
mod admission;
mod event;
mod fleet;
mod ids;
mod refusal;
mod rule;
mod run;
mod schedule;
mod time;
mod user;
mod wait;
mod workflow;

pub use action::{Action, Content, Fetch, FileSync, Login, Script, Source, TerminalSize, Upload};
pub use event::{Event, EventKind};
pub use fleet::{Controller, Host, HostChange, HostState, Status, StoreStatus, Token, TokenSpec};
pub use ids::{AttemptId, ControllerId, Epoch, JobKey, RunId, SessionId, Term};
pub use refusal::{Refusal, RefusalKind};
pub use rule::{Reaction, Rule, RuleStatus};
pub use run::{
    Attempt, Chunk, Ending, Extent, Job, JobCounts, JobState, Outcome, Plan, PlannedStep, Run, RunFilter, RunState,
    Stream,
};
pub use schedule::{Change, Overlap, Schedule, ScheduleStatus};
pub use secret::{Secret, SecretSpec};
pub use syntax::HostName;
pub use time::{Moment, Now, Timestamp};
pub use user::{Role, User, UserSpec, UserState};
pub use wait::{Claimant, Explanation, LockStatus, Wait, WaitKind};
pub use workflow::{Lock, Step, Workflow};
