//! What the leader commits, and what a new leader starts from.

mod approvals;
mod artifacts;
mod derived;
mod kept;
mod logins;
mod notifiers;
mod stages;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

pub use self::approvals::{ApprovalRecord, Mandate, PlaySession, RunbookCursor, RunbookRecord, RunbookRef, StartGate};
pub use self::kept::{Kept, KeptAttempt, KeptBatch, KeptResult, KeptStage, ResumePoint};
pub use self::logins::{IssuerRecord, LoginRecord, MatchedClaims, SignInRecord, fits};
pub use self::notifiers::{NotifierCursor, NotifierRecord, OpenAlert};
pub use self::stages::{FixedBatch, Lanes, Roster, RunPart, StageProgress};
use crate::api::runbook::owner_or;
use crate::link::{Instance, Known};
use crate::trace::TraceContext;
use crate::{
    AttemptId, Budget, ControllerId, Epoch, Event, HostName, Job, JobKey, JobState, Lock, Moment, Outcome, Policy,
    Rule, Run, RunId, RunState, Schedule, SessionId, Term, Timestamp, Token, Workflow,
};

/// Where a cluster's first run number is drawn from. The first release counted from 1, and never got this far.
const FIRST_RUN_NUMBERS: std::ops::Range<u64> = 1 << 32..1 << 39;

/// Counters carry the store's generation above this bit, so that it orders them first.
pub const GENERATION_SHIFT: u32 = 40;

/// The cluster's counters, each the last value handed out. Every transaction writes them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Head {
    pub term: Term,
    pub event: u64,
    pub run: u64,
    /// The serial number from which runs are counted. It is random, so that the ids of two clusters begin differently.
    pub first_run: u64,
    /// How many runs the first release had numbered from 1 before that was chosen.
    pub early_runs: u64,
    pub fence: u64,
    pub epoch: Epoch,
    /// No guarded job starts before this. After a restore, holders that the backup never knew may live so long.
    pub guarded_from: Moment,
    /// The leader's clocks, from which the next leader continues the steady one.
    pub steady: Moment,
    pub wall: Timestamp,
}

impl Head {
    /// Hands out the next run's serial number.
    pub fn count_run(&mut self, rng: &mut fastrand::Rng) -> u64 {
        if self.run < FIRST_RUN_NUMBERS.start {
            self.early_runs = self.run;
            self.first_run = rng.u64(FIRST_RUN_NUMBERS);
            self.run = self.first_run;
        } else {
            self.run += 1;
        }
        self.run
    }

    /// The serial numbers of the latest `count` runs, the later stretch first.
    pub fn latest_runs(&self, count: u64) -> [std::ops::Range<u64>; 2] {
        let counted = (self.run.saturating_sub(count) + 1).max(self.first_run)..self.run + 1;
        let left = count - (counted.end - counted.start);
        [counted, self.early_runs.saturating_sub(left) + 1..self.early_runs + 1]
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostRecord {
    pub name: HostName,
    /// The fingerprint of its key.
    pub key: String,
    pub labels: BTreeMap<String, String>,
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
    pub features: Vec<String>,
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

/// What is frozen when a run is submitted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunRecord {
    pub id: RunId,
    pub workflow: Workflow,
    /// What its target matched, or those of all its stages, in the order of their names.
    pub hosts: Vec<HostName>,
    /// The hosts of each stage, if the workflow has stages.
    pub stage_hosts: Vec<Lanes>,
    /// The hosts that were left out because they were offline, in the order of their names.
    pub left_out: Vec<HostName>,
    /// The own hosts or the delegate of each step that has either, by step index.
    pub step_hosts: BTreeMap<u32, Vec<HostName>>,
    pub user: String,
    pub schedule: String,
    pub rule: String,
    pub depth: u32,
    /// The run that it waits for: to succeed, or only to end if a schedule queued this one.
    pub after: Option<RunId>,
    pub submitted_at: Timestamp,
    pub submitted: Moment,
    pub first_event: u64,
    /// The run's own span if it has one, or else its submitter's.
    pub trace: Option<TraceContext>,
    /// Set if the run has a span of its own: the id of that span's parent, or zero for none.
    pub trace_parent: Option<u64>,
    /// Recognises the same request when a client repeats it; zero if there is none.
    pub request: u64,
    /// The run whose job submitted it.
    pub parent: Option<RunId>,
    /// Cancelling that run cancels this one too.
    pub with_parent: bool,
    pub kept: Option<Box<Kept>>,
    pub mandate: Mandate,
    /// For a session, the registration of the controller that holds its client's stream.
    pub attendant: Option<ControllerId>,
    /// Its lists of hosts are stored compressed, because the record would otherwise be too large.
    pub packs_hosts: bool,
}

impl RunRecord {
    /// Whose rights its jobs have.
    pub fn owner(&self) -> &str {
        self.mandate.owner.as_deref().unwrap_or(&self.user)
    }

    /// The policy that has it recorded, if it is such a session.
    pub fn recorded_by(&self) -> Option<&str> {
        match &self.workflow.all_steps().next()?.action {
            crate::Action::Ssh(login) => login.recorded_by.as_deref(),
            _ => None,
        }
    }

    /// Who started it, if it is a run of a runbook that no schedule or rule has started.
    pub fn caller(&self) -> Option<&str> {
        (self.mandate.runbook.is_some() && self.schedule.is_empty() && self.rule.is_empty()).then_some(&self.user)
    }

    /// The users whose revocation ends it. A schedule or rule that has an owner outlives its author.
    pub fn sponsors(&self) -> impl Iterator<Item = &str> {
        let caller = self.mandate.runbook.as_ref().map(|_| self.user.as_str());
        caller.into_iter().chain([self.owner()])
    }

    /// What its targets matched, with those of its steps, in the order of their names.
    pub fn all_hosts(&self) -> Vec<HostName> {
        let all = std::collections::BTreeSet::from_iter(self.hosts.iter().chain(self.step_hosts.values().flatten()));
        all.into_iter().cloned().collect()
    }

    /// Whether one of its targets matched this host.
    pub fn has_host(&self, host: &HostName) -> bool {
        self.step_hosts.values().chain([&self.hosts]).any(|hosts| hosts.binary_search(host).is_ok())
    }

    /// The hosts of a stage, or all of the run's for a step that is in none.
    pub fn hosts_of(&self, stage: Option<usize>) -> Vec<&HostName> {
        match stage.and_then(|stage| self.stage_hosts.get(stage)) {
            Some(hosts) => hosts.0.iter().map(|index| &self.hosts[*index as usize]).collect(),
            None => self.hosts.iter().collect(),
        }
    }
}

/// How far a run has come.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    /// The position of each stage. A plain run stores none, and has its position in `batch`, `step` and `opened`
    /// throughout. In any other run those are only for the clean-up steps.
    pub stages: Vec<StageProgress>,
    /// Who has paused it.
    pub paused_by: Option<String>,
    pub batch: u32,
    pub step: u32,
    /// When the run stopped waiting for its delay and for another run. Its time-out counts from here.
    pub cleared: Option<Moment>,
    pub holds_run_lock: bool,
    /// When the current step's jobs began to wait. None while the batch may not start.
    pub opened: Option<Moment>,
    pub started_at: Option<Timestamp>,
    pub stop: Option<Stop>,
    /// The run as it ended.
    pub finished: Option<Run>,
    pub quarantine: Quarantine,
    /// Since when some request for approval has been pending.
    pub asking_since: Option<Moment>,
    /// How long it has waited for approvals before that, which its time-out does not count.
    pub excused: Duration,
    /// Every user and group that has been asked to approve it, and so may read it.
    pub approvers: Vec<String>,
}

words! {
    /// How much of a run the leader keeps away from, because working for it ended in a fault. Each fault is one more.
    pub enum Quarantine {
        /// None of it.
        None = "none",
        /// No further job of its main steps starts. Those that run go on, and so does its clean-up.
        Steps = "steps",
        /// No clean-up job starts either.
        Cleanup = "cleanup",
        /// It has ended at once, and its running attempts are lost.
        WrittenOff = "written_off",
    }
}

words! {
    /// What stops a run early.
    pub enum StopKind {
        /// A cancel, which ends its live jobs.
        Cancel = "cancel",
        /// A cancel that lets the current batch finish.
        AfterBatch = "after_batch",
        /// Its time-out or expiry, which ends its live jobs.
        Timeout = "timeout",
        /// Too many failures.
        Failures = "failures",
        /// A restore, after which nobody knows what the run went on to do.
        Restore = "restore",
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stop {
    pub kind: StopKind,
    pub reason: String,
    /// Whether it ends the `on_failure` and `always` steps too.
    pub cleanup: bool,
    /// The cancel request, so that a repeat of it is not taken for a second cancel.
    pub request: u64,
}

impl Stop {
    /// The state of the jobs that it ends or prevents.
    pub fn job_state(&self) -> JobState {
        match self.kind {
            StopKind::Cancel => JobState::Cancelled,
            StopKind::Timeout => JobState::TimedOut,
            StopKind::Restore => JobState::Lost,
            StopKind::AfterBatch | StopKind::Failures => JobState::Skipped,
        }
    }
}

/// A job that has started or ended. Other jobs are derived from their run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobRecord {
    pub job: Job,
    /// Where its latest attempt was sent.
    pub instance: Instance,
    /// When its next attempt may start.
    pub not_before: Moment,
    /// How many attempts ended by putting the job back in the queue.
    pub requeues: u32,
    /// When its first attempt started, if its step has `until`.
    pub first_try: Moment,
}

/// A lost attempt whose host has not yet said what became of it. It outlives its run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LostAttempt {
    pub attempt: AttemptId,
    pub host: HostName,
    pub instance: Instance,
    pub step: String,
    pub started_at: Timestamp,
    /// The locks that it keeps while it is held.
    pub locks: Vec<Lock>,
    /// How long a guarded attempt may yet live; zero once that has passed. A new leader waits it all again.
    pub hold: Duration,
    /// Whether the host must end it on return.
    pub kill: bool,
    /// It is a reboot's, which ended without being lost, so what its command reports is no late result.
    pub reboot: bool,
    /// When to stop expecting the host.
    pub forget: Moment,
}

/// A result that arrived after its attempt was lost.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LateResult {
    pub attempt: AttemptId,
    pub outcome: Outcome,
    pub reported_at: Timestamp,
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

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScheduleRecord {
    pub schedule: Schedule,
    pub author: String,
    /// When it was added. Fixed periods count from here.
    pub anchor: Timestamp,
    /// Whether its author was an admin then, which a policy's `except` asks. The first release did not record that.
    pub by_admin: Option<bool>,
    /// Those of the login that added it, if it has its author's rights. It never has more than they earn.
    pub claims: Vec<MatchedClaims>,
}

impl ScheduleRecord {
    /// Whose rights it has.
    pub fn owner(&self) -> &str {
        owner_or(&self.schedule.owner, &self.author)
    }
}

/// The part of a schedule that each tick rewrites, with the run that it starts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScheduleCursor {
    pub name: String,
    pub paused: bool,
    /// Every tick up to here has been dealt with.
    pub through: Timestamp,
    pub last_run: Option<RunId>,
    pub skipped: u64,
    pub missed: u64,
    pub last_state: Option<RunState>,
    pub last_success_at: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RuleRecord {
    pub rule: Rule,
    pub author: String,
    /// Whether its author was an admin then, which a policy's `except` asks. The first release did not record that.
    pub by_admin: Option<bool>,
    /// Those of the login that added it, if it has its author's rights. It never has more than they earn.
    pub claims: Vec<MatchedClaims>,
}

impl RuleRecord {
    /// Whose rights it has.
    pub fn owner(&self) -> &str {
        owner_or(&self.rule.owner, &self.author)
    }
}

/// The part of a rule that each reaction rewrites, with the run that it starts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RuleCursor {
    pub name: String,
    pub paused: bool,
    /// It was paused because its author was revoked, and passes over every event until it is resumed. A backlog would
    /// otherwise run with the rights of whoever took the rule over, and keep the log from expiring meanwhile.
    pub suspended: bool,
    /// Every event up to this one has been dealt with.
    pub through: u64,
    pub started: u64,
    pub failed: u64,
    pub last_error: String,
    pub last_run: Option<RunId>,
    pub last_start: Option<Moment>,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_of_the_first_release_jumps_to_a_random_number_once_and_its_earlier_runs_are_still_found() {
        let mut head = Head { run: 7, ..Default::default() };
        assert_eq!(head.latest_runs(5), [3..8, 1..1]);
        let mut rng = fastrand::Rng::with_seed(1);
        let first = head.count_run(&mut rng);
        assert!(FIRST_RUN_NUMBERS.contains(&first) && head.count_run(&mut rng) == first + 1);
        assert_eq!(head.latest_runs(5), [first..first + 2, 5..8]);
    }
}
