//! The values that Leasehand's components exchange, and all that can be checked about them without a cluster: their
//! syntax, their limits and their templates. It does no I/O, and holds nothing of the engine.
//!
//! The types at the top level are the ones that users see, and the SDK re-exports them. The modules are for Leasehand's
//! own components, and are not a stable interface.

#[doc(hidden)]
#[macro_use]
pub mod exhaustive;
#[macro_use]
mod words;

#[doc(hidden)]
pub mod admission;
#[doc(hidden)]
pub mod api;
pub mod contain;
pub mod expansion;
pub mod features;
#[doc(hidden)]
pub mod inputs;
pub mod limits;
pub mod link;
pub mod records;
pub mod secret;
pub mod syntax;
pub mod template;
pub mod trace;
#[doc(hidden)]
pub mod windows;

pub use api::action::{
    Action, Content, Fetch, FileSync, Login, Save, Script, Source, TerminalSize, Tunnel, Upload, WaitFor,
};
pub use api::approval::{Approval, ApprovalKind, ApprovalState, ApprovedRun, Approvers, Policy, Review};
pub use api::budget::{Budget, BudgetStatus, OutCause, OutHost};
#[doc(hidden)]
pub use api::definition::{Assumed, Definition};
pub use api::event::{AuditDetails, Event, EventKind};
pub use api::fleet::{Controller, Host, HostChange, HostState, Status, StoreStatus, Token, TokenSpec};
pub use api::ids::{AttemptId, ControllerId, Epoch, JobKey, RunId, SessionId, Term};
pub use api::input::{Input, InputKind};
#[doc(hidden)]
pub use api::issuer::check_secure_url;
pub use api::issuer::{Identity, Issuer, IssuerStatus, LoginGrant};
pub use api::notifier::{
    EmailReceiver, MailTls, Notification, NotificationState, Notifier, NotifierStatus, PagerDutyReceiver, Receiver,
    Severity, SlackReceiver, WebhookReceiver,
};
pub use api::playbook::Playbook;
pub use api::refusal::{Refusal, RefusalKind};
pub use api::rule::{Reaction, Rule, RuleStatus};
pub use api::run::{
    Attempt, Chunk, Ending, Extent, Job, JobCounts, JobState, Outcome, Plan, PlannedStep, Run, RunFilter, RunState,
    Stream,
};
#[doc(hidden)]
pub use api::runbook::admit_owner;
pub use api::runbook::{Invocation, Runbook, RunbookStatus, RunbookVersion};
pub use api::schedule::{Change, Overlap, Schedule, ScheduleStatus};
pub use api::stage::{Artifact, Phase, PlannedStage, Rollback, RunStage, Stage, StageState};
pub use api::time::{Moment, Now, Timestamp};
pub use api::user::{Role, User, UserSpec, UserState};
pub use api::wait::{Claimant, Explanation, LockStatus, Wait, WaitKind};
pub use api::workflow::{Lock, Step, Workflow};
pub use secret::{Secret, SecretSpec};
pub use syntax::HostName;
