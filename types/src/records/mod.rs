//! What the leader commits, and what a new leader starts from.

mod approvals;
mod artifacts;
mod derived;
mod head;
mod kept;
mod logins;
mod notifiers;
mod runs;
mod stages;
mod triggers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

pub use self::approvals::{ApprovalRecord, Mandate, PlaySession, RunbookCursor, RunbookRecord, RunbookRef, StartGate};
pub use self::head::{GENERATION_SHIFT, Head};
pub use self::kept::{Kept, KeptAttempt, KeptBatch, KeptResult, KeptStage, ResumePoint};
pub use self::logins::{IssuerRecord, LoginRecord, MatchedClaims, SignInRecord, fits};
pub use self::notifiers::{NotifierCursor, NotifierRecord, OpenAlert};
pub use self::runs::{JobRecord, LateResult, LostAttempt, Progress, Quarantine, RunRecord, Stop, StopKind, name_bytes};
pub use self::stages::{FixedBatch, Lanes, Roster, RunPart, StageProgress};
pub use self::triggers::{RuleCursor, RuleRecord, ScheduleCursor, ScheduleRecord};
use crate::link::{Instance, Known};
use crate::{
    AttemptId, Budget, ControllerId, Epoch, Event, HostName, JobKey, Moment, Policy, RunId, SessionId, Timestamp, Token,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostRecord {
    pub name: HostName,
    /// The fingerprint of its key.
    pub key: String,
    pub labels: Arc<BTreeMap<String, String>>,
    pub facts: BTreeMap<String, String>,
    pub slots: u32,
    pub draining: bool,
    pub revoked: bool,
    pub ephemeral: Option<Duration>,
    /// Its latest epoch, which is alive only while `online`.
    pub grant: Grant,
    pub online: bool,
    pub since: Timestamp,
    /// Another instance that claimed this identity while the epoch was alive.
    pub rival: Option<Instance>,
    /// Lost attempts that it still ran when it last attached. They take slots.
    pub lingering: Vec<Known>,
    /// The relays of its last attach.
    pub via: Vec<HostName>,
    /// The features that its agent knew at its last attach.
    pub features: Arc<Vec<String>>,
}

/// An epoch, and to whom it was given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grant {
    pub epoch: Epoch,
    pub controller: ControllerId,
    pub session: SessionId,
    pub instance: Instance,
    pub attach_number: u64,
    pub lease: Duration,
    /// The TTL of that controller's registration.
    pub ttl: Duration,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TokenRecord {
    pub token: Token,
    pub secret_hash: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UserRecord {
    pub user: crate::User,
    /// The fingerprint of their key. It is empty for a user who signs in, each of whose logins has its own.
    pub key: String,
    pub sign_in: Option<SignInRecord>,
    /// Their runs up to this serial number are from before a revocation, and a new key does not revive them.
    pub revoked_through: u64,
    /// How often they have been revoked.
    pub revocations: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SecretRecord {
    pub secret: crate::Secret,
    pub sealed: crate::secret::Sealed,
}

/// A user's latest manual submission.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LastRun {
    /// Their name, or [`LastRun::sessions_of`] it.
    pub user: String,
    pub run: RunId,
}

impl LastRun {
    /// The name under which a user's latest ssh session is kept apart. No user's name has a colon.
    pub fn sessions_of(user: &str) -> String {
        format!("{user}:ssh")
    }
}

/// An idempotency key in use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeyRecord {
    /// A hash of the user and the key.
    pub key: String,
    /// A hash of what was submitted.
    pub content: String,
    pub run: RunId,
    /// The event that it made, if it made no run.
    pub event: u64,
    /// Set when the run is archived.
    pub forget: Option<Moment>,
}

/// The request ids of runs that were archived together, kept while a client may still repeat one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RecentRequests {
    pub first: RunId,
    pub requests: Vec<u64>,
    /// The run that each request made.
    pub runs: Vec<RunId>,
    pub forget: Moment,
}

/// Stands in for [`RecentRequests`] where those would take too much room.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequestFingerprints {
    pub first: RunId,
    pub last: RunId,
    /// Three bytes of each request id, sorted.
    pub prints: Bytes,
    pub forget: Moment,
}

/// A host that counts against a budget, because a run started on it and did not succeed there.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FailedHost {
    pub budget: String,
    pub host: HostName,
    pub run: RunId,
    /// The last fencing token when this was recorded.
    pub fence: u64,
}

/// The [features](crate::features) that the cluster has used. No build that lacks one may lead it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EnabledFeatures {
    pub names: Vec<String>,
    /// The store's format that they call for.
    pub format: u32,
}

/// Anything that the leader stores.
#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Host(Box<HostRecord>),
    Run(Box<RunRecord>),
    Progress(RunId, Box<Progress>),
    Job(Box<JobRecord>),
    RunPart(RunId, Box<RunPart>),
    LostAttempt(Box<LostAttempt>),
    Late(Box<LateResult>),
    Event(Box<Event>),
    Token(Box<TokenRecord>),
    User(Box<UserRecord>),
    Issuer(Box<IssuerRecord>),
    Login(Box<LoginRecord>),
    Secret(Box<SecretRecord>),
    Notifier(Box<NotifierRecord>),
    NotifierCursor(Box<NotifierCursor>),
    LastRun(LastRun),
    Key(KeyRecord),
    Requests(RecentRequests),
    Fingerprints(RequestFingerprints),
    Schedule(Box<ScheduleRecord>),
    Cursor(ScheduleCursor),
    Rule(Box<RuleRecord>),
    RuleCursor(RuleCursor),
    Runbook(Box<RunbookRecord>),
    RunbookCursor(RunbookCursor),
    Policy(Box<Policy>),
    Budget(Budget),
    FailedHost(FailedHost),
    Features(EnabledFeatures),
}

/// Where a [`Record`] is stored.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Host(HostName),
    Run(RunId),
    Progress(RunId),
    Job(RunId, JobKey),
    RunPart(RunId, String),
    LostAttempt(AttemptId),
    Late(AttemptId),
    Event(u64),
    Token(String),
    User(String),
    Issuer(String),
    Login(String),
    Secret(String),
    Notifier(String),
    NotifierCursor(String),
    LastRun(String),
    Key(String),
    Requests(RunId),
    Schedule(String),
    Cursor(String),
    Rule(String),
    RuleCursor(String),
    Runbook(String, u32),
    RunbookCursor(String),
    Policy(String),
    Budget(String),
    FailedHost(String, HostName),
    Features,
}

/// One change to the store.
#[derive(Clone, Debug, PartialEq)]
pub enum Write {
    Put(Record),
    Delete(Key),
    /// Deletes all the records of every run from the first to the second.
    DeleteRuns(RunId, RunId),
    /// Deletes every event up to this one.
    DeleteEvents(u64),
    /// Deletes a controller's registration.
    Evict(ControllerId),
}

impl Record {
    pub fn key(&self) -> Key {
        match self {
            Record::Host(host) => Key::Host(host.name.clone()),
            Record::Run(run) => Key::Run(run.id),
            Record::Progress(run, _) => Key::Progress(*run),
            Record::Job(record) => Key::Job(record.job.run, record.job.key),
            Record::RunPart(run, part) => Key::RunPart(*run, part.key()),
            Record::Runbook(record) => Key::Runbook(record.runbook.name.clone(), record.version.number),
            Record::RunbookCursor(cursor) => Key::RunbookCursor(cursor.name.clone()),
            Record::Policy(policy) => Key::Policy(policy.name.clone()),
            Record::Budget(budget) => Key::Budget(budget.name.clone()),
            Record::FailedHost(failed) => Key::FailedHost(failed.budget.clone(), failed.host.clone()),
            Record::LostAttempt(lost) => Key::LostAttempt(lost.attempt),
            Record::Late(late) => Key::Late(late.attempt),
            Record::Event(event) => Key::Event(event.seq),
            Record::Token(record) => Key::Token(record.token.id.clone()),
            Record::User(record) => Key::User(record.user.name.clone()),
            Record::Issuer(record) => Key::Issuer(record.issuer.name.clone()),
            Record::Login(login) => Key::Login(login.key.clone()),
            Record::Secret(record) => Key::Secret(record.secret.name.clone()),
            Record::Notifier(record) => Key::Notifier(record.notifier.name.clone()),
            Record::NotifierCursor(cursor) => Key::NotifierCursor(cursor.name.clone()),
            Record::LastRun(last) => Key::LastRun(last.user.clone()),
            Record::Key(key) => Key::Key(key.key.clone()),
            Record::Requests(requests) => Key::Requests(requests.first),
            Record::Fingerprints(prints) => Key::Requests(prints.first),
            Record::Schedule(record) => Key::Schedule(record.schedule.name.clone()),
            Record::Cursor(cursor) => Key::Cursor(cursor.name.clone()),
            Record::Rule(record) => Key::Rule(record.rule.name.clone()),
            Record::RuleCursor(cursor) => Key::RuleCursor(cursor.name.clone()),
            Record::Features(_) => Key::Features,
        }
    }
}
