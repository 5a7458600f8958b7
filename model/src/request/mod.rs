//! Everything that a client, or a controller's own upkeep, can ask the leader to change.
//!
//! Each request is a plain value with a reply of its own type. Questions are not here: those go to a
//! [`View`](crate::leader::View), which cannot write.

mod artifacts;
mod emission;
mod logins;
mod notifiers;
mod runbooks;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::emission::Emission;
pub use self::logins::{LogIn, LogOut, LoggedIn, LoginId, PutIssuer, ReinstateUser, RemoveIssuer, Requester};
pub use self::notifiers::{
    Loss, NotifierBacklog, NotifierReport, PutNotifier, RemoveNotifier, ReportNotifiers, SaveNotifierCursors,
    TestNotifier,
};
pub use self::runbooks::{Decide, PutPolicy, PutRunbook, RemovePolicy, RemoveRunbook, RunSchedule, RunbookStart};
use crate::records::{Kept, Lanes, Mandate, RunRecord};
use crate::secret::Sealed;
use crate::trace::TraceContext;
use crate::{
    Artifact, AttemptId, Budget, BudgetStatus, Change, ControllerId, Event, EventKind, HostChange, HostName, Policy,
    Rule, RuleStatus, RunId, RunState, RunbookStatus, Schedule, ScheduleStatus, Secret, SecretSpec, Token, TokenSpec,
    User, UserSpec, Workflow,
};

/// Ties a request to the type of its reply, so that callers need not match on [`Reply`].
pub trait Call: Into<Request> {
    type Reply;

    /// Panics if `reply` answers another kind of request.
    fn unwrap_reply(reply: Reply) -> Self::Reply;
}

/// Makes [`Request`], [`Reply`] and each [`Call`] from one list.
macro_rules! requests {
    ($($name:ident -> $reply:ty,)*) => {
        /// Any request.
        #[derive(Clone, Debug)]
        pub enum Request {
            $($name(Box<$name>),)*
        }

        /// The reply to the request of the same name.
        #[derive(Clone, Debug)]
        pub enum Reply {
            $($name($reply),)*
        }

        $(
            impl From<$name> for Request {
                fn from(request: $name) -> Request {
                    Request::$name(Box::new(request))
                }
            }

            impl Call for $name {
                type Reply = $reply;

                fn unwrap_reply(reply: Reply) -> $reply {
                    let Reply::$name(reply) = reply else { panic!("{} got another request's reply", stringify!($name)) };
                    reply
                }
            }
        )*
    };
}

requests! {
    Submission -> Submitted,
    SubmitUnlessArchived -> Screened,
    Cancel -> Vec<RunId>,
    Pause -> (),
    RecordArtifact -> (),
    SetBudget -> BudgetStatus,
    RemoveBudget -> (),
    ReleaseHost -> (),
    Emission -> Emitted,
    ChangeHosts -> Vec<HostName>,
    CreateToken -> Token,
    RevokeToken -> (),
    Enrolment -> (),
    AddUser -> User,
    RekeyUser -> User,
    RevokeUser -> Revoked,
    ReinstateUser -> (),
    PutIssuer -> Box<crate::Issuer>,
    RemoveIssuer -> (),
    LogIn -> Box<LoggedIn>,
    LogOut -> (),
    SetSecret -> Secret,
    RemoveSecret -> (),
    PutNotifier -> Box<crate::NotifierStatus>,
    RemoveNotifier -> (),
    TestNotifier -> Arc<crate::records::NotifierRecord>,
    ReportNotifiers -> (),
    SaveNotifierCursors -> Option<u64>,
    PutSchedule -> Box<ScheduleStatus>,
    ChangeSchedule -> (),
    RunSchedule -> RunId,
    PutRunbook -> Box<RunbookStatus>,
    RemoveRunbook -> (),
    PutPolicy -> Policy,
    RemovePolicy -> (),
    Decide -> (),
    PutRule -> Box<StoredRule>,
    ChangeRule -> (),
    EnableFeatures -> (),
    Audit -> (),
    DeliverEvents -> (),
    SaveRuleCursors -> Option<u64>,
    ForgetRuns -> (),
    ForgetEvents -> (),
    ForgetLateResults -> (),
    SetFull -> (),
}

/// A request for a run.
#[derive(Clone, Debug, Default)]
pub struct Submission {
    pub workflow: Workflow,
    pub user: String,
    pub key: Option<IdempotencyKey>,
    /// Recognises the same request when a client repeats it; zero if there is none.
    pub request: u64,
    /// Zero for no cap.
    pub max_hosts: u32,
    /// The run that `workflow.after` names, and its state when it was looked up.
    pub after: Option<(RunId, RunState)>,
    /// For a retry, whose workflow is already frozen: these hosts, sorted, instead of what the target matches now.
    pub hosts: Option<Vec<HostName>>,
    /// For a run that resumes or rolls back another. Its workflow is frozen too, and it has that run's hosts.
    pub sequel: Option<Box<Sequel>>,
    /// The run whose job submits it. The caller must have checked that the user may read that run.
    pub parent: Option<RunId>,
    /// Cancelling the parent cancels it too. That is always so for a session.
    pub with_parent: bool,
    pub origin: Origin,
    /// How many rules led to it, each triggered by the run of the one before.
    pub depth: u32,
    /// A client waits for its streams. No other submission may have an ssh step.
    pub attended: bool,
    /// The registration of the controller at which that client waits. One of the first release does not say.
    pub attendant: Option<ControllerId>,
    /// The submitter's span.
    pub trace: Option<TraceContext>,
    /// The runbook to start, in place of `workflow`.
    pub start: Option<Box<RunbookStart>>,
    /// What a schedule, a rule or the run that it repeats has to say. No client can set any of it.
    pub mandate: Mandate,
    /// The playbook whose identity asks for this session. Its run then supplies the user, the parent and the mandate.
    pub play: Option<crate::AttemptId>,
}

/// What a run takes over from the one that it resumes or rolls back.
#[derive(Clone, Debug, Default)]
pub struct Sequel {
    pub(crate) hosts: Vec<HostName>,
    pub(crate) stage_hosts: Vec<Lanes>,
    pub(crate) step_hosts: BTreeMap<u32, Vec<HostName>>,
    pub(crate) left_out: Vec<HostName>,
    pub(crate) kept: Kept,
}

/// What starts a run.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    #[default]
    User,
    Schedule(String),
    Rule(String),
}

/// A user's own name for a run or an event, under which it is made only once.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct IdempotencyKey {
    /// A hash of the key and its owner.
    pub key: String,
    /// A hash of what is asked for. The same key with other content is refused.
    pub content: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Submitted {
    pub run: RunId,
    /// An earlier request with the same idempotency key made it.
    pub existing: bool,
}

/// A submission whose request id may belong to a run that an earlier leader has archived.
#[derive(Clone, Debug)]
pub struct SubmitUnlessArchived(pub Submission);

#[derive(Clone, Debug)]
pub enum Screened {
    Submitted(Submitted),
    /// The caller must search these archived batches, each given by its first and last run, and submit only if none of
    /// them has the request.
    MaybeArchived(Box<Submission>, Vec<(RunId, RunId)>),
}

/// Stops runs, and ends their lost attempts. The reply is those of them that were live.
#[derive(Clone, Debug, Default)]
pub struct Cancel {
    pub runs: Vec<RunId>,
    pub user: String,
    pub after_batch: bool,
    /// Recognises the same request when a client repeats it; zero if there is none.
    pub request: u64,
}

/// Pauses a live run, or resumes it. Repeating it changes nothing.
#[derive(Clone, Debug)]
pub struct Pause {
    pub run: RunId,
    pub paused: bool,
    pub user: String,
}

/// A controller has checked and stored all of this artifact. It is refused unless its `attempt` is running a `save`
/// step on its `host`. The leader fills in its name.
#[derive(Clone, Debug)]
pub struct RecordArtifact(pub Artifact);

/// Adds or replaces a disruption budget.
#[derive(Clone, Debug)]
pub struct SetBudget {
    pub budget: Budget,
    pub user: String,
}

#[derive(Clone, Debug)]
pub struct RemoveBudget {
    pub name: String,
    pub user: String,
}

/// Stops counting a host against a budget for having failed.
#[derive(Clone, Debug)]
pub struct ReleaseHost {
    pub budget: String,
    pub host: HostName,
    pub user: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Emitted {
    pub seq: u64,
    /// An earlier request with the same idempotency key made it.
    pub existing: bool,
}

/// Changes all the hosts of a target, or none. The reply is their names.
#[derive(Clone, Debug)]
pub struct ChangeHosts {
    pub target: String,
    pub change: HostChange,
    pub user: String,
}

#[derive(Clone, Debug)]
pub struct CreateToken {
    pub id: String,
    pub secret_hash: String,
    pub spec: TokenSpec,
    pub user: String,
}

#[derive(Clone, Debug)]
pub struct RevokeToken {
    pub id: String,
    pub user: String,
}

/// A machine's request to join.
#[derive(Clone, Debug, Default)]
pub struct Enrolment {
    pub token_id: String,
    pub secret_hash: String,
    pub name: HostName,
    /// The fingerprint of the key that it has proved it holds.
    pub key: String,
}

#[derive(Clone, Debug, Default)]
pub struct AddUser {
    pub name: String,
    pub spec: UserSpec,
    /// The fingerprint of the key that the user will hold.
    pub key: String,
    /// Take over the name if it is on record, which ends its old key.
    pub replace: bool,
    /// Who asks, as an event's source.
    pub source: String,
}

#[derive(Clone, Debug)]
pub struct RekeyUser {
    pub name: String,
    /// The fingerprint of the new key.
    pub key: String,
    /// Who asks, as an event's source.
    pub source: String,
}

#[derive(Clone, Debug)]
pub struct RevokeUser {
    pub name: String,
    /// Who asks, as an event's source.
    pub source: String,
}

/// The rules and schedules of a revoked user, which are paused.
#[derive(Clone, Debug)]
pub struct Revoked {
    pub rules: Vec<String>,
    pub schedules: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct SetSecret {
    pub name: String,
    pub spec: SecretSpec,
    /// It must have been sealed for this name.
    pub sealed: Sealed,
    pub user: String,
}

#[derive(Clone, Debug)]
pub struct RemoveSecret {
    pub name: String,
    pub user: String,
}

/// Adds or replaces a schedule.
#[derive(Clone, Debug)]
pub struct PutSchedule {
    pub schedule: Schedule,
    pub user: String,
    /// Only say what that would give.
    pub plan: bool,
    /// The [features](crate::features) that the client knows.
    pub client_features: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct ChangeSchedule {
    pub name: String,
    pub change: Change,
    pub user: String,
}

/// Adds or replaces a rule.
#[derive(Clone, Debug)]
pub struct PutRule {
    pub rule: Rule,
    pub user: String,
    /// The [features](crate::features) that the client knows.
    pub client_features: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct StoredRule {
    pub status: RuleStatus,
    /// The end of the log, up to which the caller counts the rule's backlog.
    pub last_event: u64,
}

#[derive(Clone, Debug)]
pub struct ChangeRule {
    pub name: String,
    pub change: Change,
    pub user: String,
}

/// Records the first use of [features](crate::features).
#[derive(Clone, Debug)]
pub struct EnableFeatures {
    pub features: Vec<String>,
    pub user: String,
}

/// Records a denial or a backup, which change nothing else.
#[derive(Clone, Debug)]
pub struct Audit {
    pub kind: EventKind,
    pub source: String,
    /// JSON text.
    pub data: String,
}

/// Gives the rules that have read the log up to `after` the committed events that come next.
#[derive(Clone, Debug)]
pub struct DeliverEvents {
    pub after: u64,
    pub events: Vec<Arc<Event>>,
}

/// Stores how far each rule has read. The reply is the event after which retention must keep the log for them.
#[derive(Clone, Debug)]
pub struct SaveRuleCursors;

/// These runs, in order, are safely in the archive.
#[derive(Clone, Debug)]
pub struct ForgetRuns(pub Vec<RunId>);

/// Events up to this one are safely in the archive.
#[derive(Clone, Debug)]
pub struct ForgetEvents(pub u64);

/// The late results of these attempts are past retention.
#[derive(Clone, Debug)]
pub struct ForgetLateResults(pub Vec<AttemptId>);

/// Refuses new runs and events for this reason, or accepts them again.
#[derive(Clone, Debug)]
pub struct SetFull(pub Option<String>);

impl Origin {
    pub(crate) fn of(record: &RunRecord) -> Origin {
        if !record.schedule.is_empty() {
            Origin::Schedule(record.schedule.clone())
        } else if !record.rule.is_empty() {
            Origin::Rule(record.rule.clone())
        } else {
            Origin::User
        }
    }

    /// The source of the event with which a run of `user` is submitted.
    pub(crate) fn source(&self, user: &str) -> String {
        match self {
            Origin::User => format!("user/{user}"),
            Origin::Schedule(name) => format!("schedule/{name}"),
            Origin::Rule(name) => format!("rule/{name}"),
        }
    }
}
