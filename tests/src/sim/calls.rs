//! What clients and the archiver ask of the leader, and what it answers.

use leasehand_model::leader::{Failure, Fault, Leader};
use leasehand_model::request::{self, Call as _, IdempotencyKey, LoginId, Requester};
use leasehand_model::secret::Sealed;
use leasehand_model::{
    ApprovalState, Artifact, AttemptId, Budget, Change, HostChange, HostName, Invocation, Issuer, Now, Policy, Refusal,
    Rule, RunFilter, RunId, RunState, Runbook, Schedule, SecretSpec, TokenSpec, Upload, UserSpec, Workflow,
};

use super::versions::NEWEST;

pub(super) type CallId = usize;

#[derive(Clone, Debug)]
pub enum Call {
    Enrol(HostName),
    /// A workflow, with an idempotency key or an empty one. Its `after` is empty or a whole run id.
    Submit(Box<Workflow>, String),
    /// A retry, a rollback or a child, whole but for its user and request id.
    SubmitPrepared(Box<request::Submission>),
    /// Whether the run is to be paused, or resumed.
    Pause(RunId, bool),
    /// A controller has received all of an attempt's artifact from its host.
    SaveArtifact(AttemptId, HostName),
    SetBudget(Budget),
    RemoveBudget(String),
    ReleaseHost(String, HostName),
    /// It cancels the runs that are bound to this one too.
    Cancel(RunId),
    CancelAfterBatch(RunId),
    CancelMatching(RunFilter),
    ChangeHost(HostName, HostChange),
    PutSchedule(Box<Schedule>),
    /// The same from a client that knows no feature.
    PutScheduleFromOldClient(Box<Schedule>),
    ChangeSchedule(String, Change),
    /// A tag, its data, and an idempotency key or an empty one.
    Emit(String, String, String),
    PutRule(Box<Rule>),
    ChangeRule(String, Change),
    RunSchedule(String),
    PutRunbook(Box<Runbook>),
    RemoveRunbook(String),
    /// Its input `name` is its run's name.
    Start(Box<Invocation>),
    PutPolicy(Box<Policy>),
    RemovePolicy(String),
    /// Reviews a run, and approves what that shows.
    Approve(RunId),
    /// Approves the requests with these digests.
    ApproveReviewed(RunId, Vec<String>),
    Reject(RunId),
    /// Adds or replaces a user.
    AddUser(String, UserSpec),
    RekeyUser(String),
    RevokeUser(String),
    ReinstateUser(String),
    PutIssuer(Box<Issuer>),
    RemoveIssuer(String),
    /// A controller has verified the token's signature.
    LogIn(Box<request::LogIn>),
    LogOut(LoginId),
    /// The login's user submits a workflow with it.
    SubmitWithLogin(Box<Workflow>, LoginId),
    /// A secret's name, and the users who may have it.
    SetSecret(String, Vec<String>),
    RemoveSecret(String),
    PutNotifier(Box<leasehand_model::Notifier>),
    RemoveNotifier(String),
    /// The archiver asks for at most so many runs.
    Archivable(usize),
    /// The archiver has copied these runs, and the events up to this one.
    Forget(Vec<RunId>, u64),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Done,
    Submitted(RunId),
    Emitted(u64),
    Cancelled(Vec<RunId>),
    Archivable(Vec<RunId>, u64),
    Refused(Refusal),
    Faulted(Fault),
}

/// A call as it reaches the leader.
pub(super) struct LeaderCall {
    pub call: Call,
    pub user: &'static str,
    /// The same for every repeat.
    pub request: u64,
    /// The run that a submission follows, as its controller looked it up.
    pub after: Option<(RunId, RunState)>,
}

impl Call {
    /// Submits a run that is cancelled with its parent.
    pub fn child_of(parent: RunId, workflow: Workflow) -> Call {
        let submission =
            request::Submission { workflow, parent: Some(parent), with_parent: true, ..Default::default() };
        Call::SubmitPrepared(Box::new(submission))
    }
}

impl LeaderCall {
    pub fn apply_to(self, leader: &mut Leader, now: Now) -> Answer {
        match self.try_on(leader, now) {
            Ok(answer) => answer,
            Err(Failure::Refused(refusal)) => Answer::Refused(refusal),
            Err(Failure::Fault(fault)) => Answer::Faulted(fault),
        }
    }

    fn try_on(self, leader: &mut Leader, now: Now) -> Result<Answer, Failure> {
        let LeaderCall { call, user, request, after } = self;
        let (source, client_features) = (format!("user/{user}"), leasehand_model::features::names(&NEWEST));
        let cancel = |runs, after_batch| request::Cancel { runs, user: user.to_owned(), after_batch, request };
        let keyed =
            |key: String, content: &str| (!key.is_empty()).then(|| IdempotencyKey { key, content: content.into() });
        let user = user.to_owned();
        match call {
            Call::Enrol(name) => {
                let key = name.to_string();
                let (id, secret_hash) = (key.clone(), key.clone());
                leader.serve(now, request::CreateToken { id, secret_hash, spec: TokenSpec::default(), user })?;
                leader.serve(now, request::Enrolment { token_id: key.clone(), secret_hash: key.clone(), name, key })?;
            }
            Call::Submit(workflow, key) => {
                let key = keyed(key, &workflow.name);
                let submission =
                    request::Submission { workflow: *workflow, user, key, request, after, ..Default::default() };
                return Ok(Answer::Submitted(leader.serve(now, submission)?.run));
            }
            Call::Cancel(run) => {
                leader.serve(now, cancel(vec![run], false))?;
                let children = leader.read(now, |view| view.dependants(run)).map_err(Failure::Fault)?;
                let children = leader.serve(now, cancel(children, false))?;
                return Ok(Answer::Cancelled([vec![run], children].concat()));
            }
            Call::SubmitPrepared(submission) => {
                return Ok(Answer::Submitted(
                    leader.serve(now, request::Submission { user, request, ..*submission })?.run,
                ));
            }
            Call::Pause(run, paused) => leader.serve(now, request::Pause { run, paused, user })?,
            Call::SaveArtifact(attempt, host) => {
                let mut artifact = Artifact::default();
                (artifact.attempt, artifact.host) = (attempt, host);
                artifact.tree = Upload::new(format!("{:064x}", attempt.run.number()), 1);
                leader.serve(now, request::RecordArtifact(artifact))?;
            }
            Call::SetBudget(budget) => _ = leader.serve(now, request::SetBudget { budget, user })?,
            Call::RemoveBudget(name) => leader.serve(now, request::RemoveBudget { name, user })?,
            Call::ReleaseHost(budget, host) => leader.serve(now, request::ReleaseHost { budget, host, user })?,
            Call::CancelAfterBatch(run) => _ = leader.serve(now, cancel(vec![run], true))?,
            Call::CancelMatching(filter) => {
                let runs = leader.read(now, |view| view.live_matching(&filter)).map_err(Failure::Fault)?;
                return Ok(Answer::Cancelled(leader.serve(now, cancel(runs, false))?));
            }
            Call::ChangeHost(name, change) => {
                leader.serve(now, request::ChangeHosts { target: name.to_string(), change, user })?;
            }
            Call::PutSchedule(schedule) => {
                leader.serve(now, request::PutSchedule { schedule: *schedule, user, plan: false, client_features })?;
            }
            Call::PutScheduleFromOldClient(schedule) => {
                let client_features = Vec::new();
                leader.serve(now, request::PutSchedule { schedule: *schedule, user, plan: false, client_features })?;
            }
            Call::ChangeSchedule(name, change) => leader.serve(now, request::ChangeSchedule { name, change, user })?,
            Call::Emit(tag, data, key) => {
                let key = keyed(key, &data);
                let emitted = leader.serve(now, request::Emission { tag, data, source, key, request, cause: None })?;
                return Ok(Answer::Emitted(emitted.seq));
            }
            Call::PutRule(rule) => _ = leader.serve(now, request::PutRule { rule: *rule, user, client_features })?,
            Call::ChangeRule(name, change) => leader.serve(now, request::ChangeRule { name, change, user })?,
            Call::RunSchedule(name) => {
                return Ok(Answer::Submitted(leader.serve(now, request::RunSchedule { name, user, request })?));
            }
            Call::PutRunbook(runbook) => {
                leader.serve(now, request::PutRunbook { runbook: *runbook, user, client_features })?;
            }
            Call::RemoveRunbook(name) => leader.serve(now, request::RemoveRunbook { name, user })?,
            Call::Start(invocation) => {
                let submission =
                    request::Submission { request, ..request::Submission::of_invocation(*invocation, user) };
                return Ok(Answer::Submitted(leader.serve(now, submission)?.run));
            }
            Call::PutPolicy(policy) => _ = leader.serve(now, request::PutPolicy { policy: *policy, user })?,
            Call::RemovePolicy(name) => leader.serve(now, request::RemovePolicy { name, user })?,
            Call::Approve(run) => {
                // Every pending request is named, so that it is the leader that refuses those which are not this user's.
                let shown = leader.read(now, |view| view.run(run)).map_err(Failure::Fault)?.unwrap_or_default();
                let pending = shown.approvals.into_iter().filter(|approval| approval.state == ApprovalState::Pending);
                let digests = pending.map(|approval| approval.digest).collect();
                leader.serve(now, request::Decide { run, user, approve: true, digests, ..Default::default() })?;
            }
            Call::ApproveReviewed(run, digests) => {
                leader.serve(now, request::Decide { run, user, approve: true, digests, ..Default::default() })?;
            }
            Call::Reject(run) => leader.serve(now, request::Decide { run, user, ..Default::default() })?,
            Call::AddUser(name, spec) => {
                leader.serve(now, request::AddUser { name, spec, key: request.to_string(), replace: true, source })?;
            }
            Call::RekeyUser(name) => {
                _ = leader.serve(now, request::RekeyUser { name, key: request.to_string(), source })?
            }
            Call::RevokeUser(name) => _ = leader.serve(now, request::RevokeUser { name, source })?,
            Call::ReinstateUser(name) => leader.serve(now, request::ReinstateUser { name, source })?,
            Call::PutIssuer(issuer) => _ = leader.serve(now, request::PutIssuer { issuer: *issuer, user })?,
            Call::RemoveIssuer(name) => leader.serve(now, request::RemoveIssuer { name, user })?,
            Call::LogIn(log_in) => _ = leader.serve(now, *log_in)?,
            Call::LogOut(login) => leader.serve(now, request::LogOut(login))?,
            Call::SubmitWithLogin(workflow, login) => {
                let (workflow, user) = (*workflow, login.user.clone());
                let submission = request::Submission { workflow, user, request, ..Default::default() };
                let reply =
                    leader.serve_request(now, submission.into(), Requester { address: None, login: Some(login) })?;
                return Ok(Answer::Submitted(request::Submission::unwrap_reply(reply).run));
            }
            Call::SetSecret(name, users) => {
                let mut spec = SecretSpec::default();
                spec.users = Some(users);
                let sealed = Sealed { ciphertext: "sealed".into(), ..Default::default() };
                leader.serve(now, request::SetSecret { name, spec, sealed, user })?;
            }
            Call::RemoveSecret(name) => leader.serve(now, request::RemoveSecret { name, user })?,
            Call::PutNotifier(notifier) => {
                leader.serve(now, request::PutNotifier { notifier: *notifier, user, plan: false })?;
            }
            Call::RemoveNotifier(name) => leader.serve(now, request::RemoveNotifier { name, user })?,
            Call::Archivable(runs) => {
                let answer =
                    leader.read(now, |view| Answer::Archivable(view.archivable(runs, usize::MAX), view.head().event));
                return answer.map_err(Failure::Fault);
            }
            Call::Forget(runs, through) => {
                leader.serve(now, request::ForgetRuns(runs))?;
                leader.serve(now, request::ForgetEvents(through))?;
            }
        }
        Ok(Answer::Done)
    }
}
