//! The Rust SDK for Leasehand: submit work to a fleet, follow it, and manage hosts, tokens and schedules.
//!
//! ```no_run
//! use leasehand_client::{Client, Step, Update, Workflow};
//!
//! # async fn example() -> leasehand_client::Result<()> {
//! let client = Client::connect().await?;
//! let submitted = client.submit(Workflow::new("role=web", Step::exec(["uname", "-a"]))).await?;
//! let mut follower = client.follow(submitted.run);
//! while let Some(update) = follower.next().await {
//!     match update? {
//!         Update::Event(event) => eprintln!("{}", event.tag),
//!         Update::Output(chunk) => print!("{}", String::from_utf8_lossy(&chunk.data)),
//!         _ => {}
//!     }
//! }
//! # Ok(())
//! # }
//! ```
//!
//! [`Client::watch`] does the same through [`Callbacks`], and [`files`] reads workflows from YAML. [`Client::start`] runs
//! a stored [`Runbook`], and [`Client::review`] shows a run that waits for your approval. [`SignIn`] trades an
//! OpenID Connect token for an identity.
//!
//! # Failover
//!
//! A [`Client`] talks to one controller at a time, learns of the others from it, and moves to another when that one
//! fails or freezes. Calls are repeated for as long as [`ClientBuilder::patience`] allows, and a repeat never makes a
//! second run. Streams resume where they were, with no gap and nothing twice. When a call does fail, [`Error`] says
//! whether anything can have happened.
//!
//! # Tracing
//!
//! Each call carries the current `tracing` span, if the program's subscriber has a layer of `tracing-opentelemetry`
//! 0.34, or else OpenTelemetry's current context. A run then joins the trace of whatever submitted it, and its jobs get
//! `TRACEPARENT`. The SDK itself exports nothing.
//!
//! # Ownership
//!
//! Runs belong to the cluster. Dropping a client, a stream or a call's future cancels no run and disturbs no other
//! stream. The one exception is an [`Ssh`] session, which ends with its [`SshOutput`] or [`TunnelSession`].
//!
//! Everything works on any Tokio runtime that has I/O and time enabled, a current-thread one included.
//!
//! Wherever a method takes a run as `impl Display` or `impl Into<String>`, it accepts a [`RunId`], or the text of an
//! id, of a unique prefix of one, or `last`.
//!
//! # Parents
//!
//! In a job, `LEASEHAND_RUN` names its run. Every run and session that the job's program starts records that one as its
//! [parent](Run::parent). Cancelling the parent ends the sessions, and only the runs that
//! [ask for it](Submission::with_parent).
//!
//! # What is promised
//!
//! The items in this documentation keep working in later releases. Hidden ones serve the command line, and may change
//! or go. A type that is marked non-exhaustive may gain fields or variants: start from its constructor or its
//! `default()` and assign fields, and match it with `..` or `_`. The error of a `parse` is promised only to be a
//! [`std::error::Error`], and no message's wording is promised.
//!
//! The types of other crates in this interface are [`Bytes`], Tokio's `AsyncRead` and `AsyncWrite`, and serde's
//! `Serialize`, each at version 1.

#![deny(missing_docs)]
// Built beside the engine, the types are not marked non-exhaustive.
#![allow(unreachable_patterns)]

pub mod files;

mod admin;
mod approvals;
mod artifacts;
mod budgets;
mod builder;
mod callbacks;
mod config;
mod content;
mod dial;
mod emit;
mod error;
mod features;
mod fetch;
mod issuers;
mod notifiers;
mod parent;
mod pipe;
mod policies;
mod profile;
mod rerun;
mod retry;
mod retry_budget;
mod rules;
mod runbooks;
mod runs;
mod secrets;
mod session;
mod sign_in;
mod source;
mod ssh;
mod stream;
mod stubs;
mod tunnel;
mod users;

use std::fmt;
use std::sync::Arc;

pub use bytes::Bytes;
pub use leasehand_types::{
    Action, Approval, ApprovalKind, ApprovalState, ApprovedRun, Approvers, Artifact, Attempt, AttemptId, AuditDetails,
    Budget, BudgetStatus, Change, Chunk, Claimant, Content, Controller, Ending, Event, EventKind, Explanation, Extent,
    Fetch, FileSync, Host, HostChange, HostName, HostState, Identity, Input, InputKind, Invocation, Issuer,
    IssuerStatus, Job, JobCounts, JobKey, JobState, Lock, LockStatus, LoginGrant, OutCause, OutHost, Outcome, Overlap,
    Phase, Plan, PlannedStage, PlannedStep, Playbook, Policy, Reaction, Review, Role, Rollback, Rule, RuleStatus, Run,
    RunFilter, RunId, RunStage, RunState, Runbook, RunbookStatus, RunbookVersion, Save, Schedule, ScheduleStatus,
    Script, Secret, SecretSpec, Source, Stage, StageState, Status, Step, StoreStatus, Stream, TerminalSize, Timestamp,
    Token, TokenSpec, Upload, User, UserSpec, UserState, Wait, WaitFor, WaitKind, Workflow,
};

pub use crate::approvals::{ReviewedFile, ReviewedKind};
pub use crate::builder::ClientBuilder;
pub use crate::callbacks::Callbacks;
pub use crate::emit::{Emission, Emitted};
pub use crate::error::{Error, Result};
pub use crate::fetch::Fetched;
pub use crate::notifiers::*;
pub use crate::profile::{default_profile, dev_profile, named_profile};
pub use crate::rerun::Rerun;
pub use crate::runs::{Cancelled, DeletedOutput, FoundRuns, Submission, Submitted};
#[doc(hidden)]
pub use crate::sign_in::Provider;
pub use crate::sign_in::{SignIn, SignedIn};
pub use crate::source::{SourceOptions, SourceProgress};
pub use crate::ssh::{Ssh, SshInput, SshOutput, SshUpdate};
pub use crate::stream::{EventReader, Follower, OutputReader, Progress, RecordingReader, Update};
pub use crate::tunnel::{Tunnel, TunnelSession};

/// One user's connection to a cluster. Clones are cheap, and share it.
#[derive(Clone)]
pub struct Client {
    session: Arc<session::Session>,
}

impl Client {
    /// Connects with every setting at its default; see [`ClientBuilder`].
    pub async fn connect() -> Result<Client> {
        Client::builder().connect().await
    }

    /// Starts to describe a connection.
    pub fn builder() -> ClientBuilder {
        ClientBuilder::default()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("controllers", &self.session.addresses()).finish_non_exhaustive()
    }
}
