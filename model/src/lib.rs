//! Leasehand's rules, with no I/O. Time and randomness are arguments.
//!
//! The types at the top level are the ones that users see, and the SDK re-exports them. The modules
//! are for Leasehand's own components, and are not a stable interface.
//!
//! The engine is [`leader`] and the parts that it owns. Each part uses only those after it in this list: `leader`,
//! [`run`], `scheduler`, `plan`, `catalog`, `fleet` and `context`. `run` and `scheduler` do not use each other, and
//! share only the types in `job`.

#[doc(hidden)]
#[macro_use]
pub mod exhaustive;
#[macro_use]
mod words;

pub mod agent;
pub mod contain;
pub mod expansion;
pub mod features;
pub mod gateway;
pub mod id_token;
pub mod leader;
pub mod limits;
pub mod link;
pub mod notify;
pub mod records;
pub mod request;
pub mod rights;
pub mod run;
pub mod secret;
pub mod syntax;
pub mod template;
pub mod trace;

mod admission;
mod audit;
mod catalog;
mod context;
mod fleet;
mod idempotency;
mod inputs;
mod job;
mod plan;
mod scheduler;
mod types;
mod waits;
mod windows;

pub use secret::{Secret, SecretSpec};
pub use syntax::HostName;
pub use types::action::{
    Action, Content, Fetch, FileSync, Login, Save, Script, Source, TerminalSize, Tunnel, Upload, WaitFor,
};
pub use types::approval::{Approval, ApprovalKind, ApprovalState, ApprovedRun, Approvers, Policy, Review};
pub use types::budget::{Budget, BudgetStatus, OutCause, OutHost};
#[doc(hidden)]
pub use types::definition::{Assumed, Definition};
pub use types::event::{AuditDetails, Event, EventKind};
pub use types::fleet::{Controller, Host, HostChange, HostState, Status, StoreStatus, Token, TokenSpec};
pub use types::ids::{AttemptId, ControllerId, Epoch, JobKey, RunId, SessionId, Term};
pub use types::input::{Input, InputKind};
#[doc(hidden)]
pub use types::issuer::check_secure_url;
pub use types::issuer::{Identity, Issuer, IssuerStatus, LoginGrant};
pub use types::notifier::{
    EmailReceiver, MailTls, Notification, NotificationState, Notifier, NotifierStatus, PagerDutyReceiver, Receiver,
    Severity, SlackReceiver, WebhookReceiver,
};
pub use types::playbook::Playbook;
pub use types::refusal::{Refusal, RefusalKind};
pub use types::rule::{Reaction, Rule, RuleStatus};
pub use types::run::{
    Attempt, Chunk, Ending, Extent, Job, JobCounts, JobState, Outcome, Plan, PlannedStep, Run, RunFilter, RunState,
    Stream,
};
#[doc(hidden)]
pub use types::runbook::admit_owner;
pub use types::runbook::{Invocation, Runbook, RunbookStatus, RunbookVersion};
pub use types::schedule::{Change, Overlap, Schedule, ScheduleStatus};
pub use types::stage::{Artifact, Phase, PlannedStage, Rollback, RunStage, Stage, StageState};
pub use types::time::{Moment, Now, Timestamp};
pub use types::user::{Role, User, UserSpec, UserState};
pub use types::wait::{Claimant, Explanation, LockStatus, Wait, WaitKind};
pub use types::workflow::{Lock, Step, Workflow};
