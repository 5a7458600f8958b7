//! What clients and the archiver ask of the leader, and what it answers.

use leasehand_model::leader::{Cancel, Emission, Enrolment, Fault, Leader, NewUser, Submission};
use leasehand_model::secret::Sealed;
use leasehand_model::{
    Change, HostChange, HostName, Now, Refusal, Rule, RunFilter, RunId, RunState, Schedule, SecretSpec, TokenSpec,
    UserSpec, Workflow,
};

pub(super) type CallId = usize;

#[derive(Clone, Debug)]
pub enum Call {
    Enrol(HostName),
    /// A workflow, with an idempotency key or an empty one. Its `after` is empty or a whole run id.
    Submit(Box<Workflow>, String),
    Cancel(RunId),
    CancelAfterBatch(RunId),
    CancelMatching(RunFilter),
    ChangeHost(HostName, HostChange),
    PutSchedule(Box<Schedule>),
    ChangeSchedule(String, Change),
    /// A tag, its data, and an idempotency key or an empty one.
    Emit(String, String, String),
    PutRule(Box<Rule>),
    ChangeRule(String, Change),
    /// Adds or replaces a user.
    AddUser(String, UserSpec),
    RevokeUser(String),
    /// A secret's name, and the users who may have it.
    SetSecret(String, Vec<String>),
    RemoveSecret(String),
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

impl LeaderCall {
    pub fn apply_to(self, leader: &mut Leader, now: Now) -> Answer {
        leader
            .serve(now, |leader| self.try_put_to(leader).unwrap_or_else(Answer::Refused))
            .unwrap_or_else(Answer::Faulted)
    }

    fn try_put_to(self, leader: &mut Leader) -> Result<Answer, Refusal> {
        let LeaderCall { call, user, request, after } = self;
        let cancel = Cancel { user: user.into(), after_batch: false, request };
        match call {
            Call::Enrol(name) => {
                let key = name.to_string();
                leader.create_token(key.clone(), key.clone(), TokenSpec::default(), user)?;
                leader.enrol(Enrolment { token_id: key.clone(), secret_hash: key.clone(), name, key })?;
            }
            Call::Submit(workflow, key) => {
                let key = (!key.is_empty()).then(|| (key, workflow.name.clone()));
                let submission =
                    Submission { workflow: *workflow, user: user.into(), key, request, after, ..Default::default() };
                return Ok(Answer::Submitted(leader.submit(submission)?.run));
            }
            Call::Cancel(run) => {
                leader.cancel(run, &cancel);
                return Ok(Answer::Cancelled(vec![run]));
            }
            Call::CancelAfterBatch(run) => _ = leader.cancel(run, &Cancel { after_batch: true, ..cancel }),
            Call::CancelMatching(filter) => {
                let mut runs = leader.live_matching(&filter);
                runs.retain(|run| leader.cancel(*run, &cancel));
                return Ok(Answer::Cancelled(runs));
            }
            Call::ChangeHost(name, change) => _ = leader.change_hosts(&[name], &change, user)?,
            Call::PutSchedule(schedule) => _ = leader.put_schedule(*schedule, user, false)?,
            Call::ChangeSchedule(name, change) => leader.change_schedule(&name, change, user)?,
            Call::Emit(tag, data, key) => {
                let (key, source) = ((!key.is_empty()).then(|| (key, data.clone())), format!("user/{user}"));
                return Ok(Answer::Emitted(leader.emit(Emission { tag, data, source, key, request, cause: None })?.0));
            }
            Call::PutRule(rule) => _ = leader.put_rule(*rule, user)?,
            Call::ChangeRule(name, change) => leader.change_rule(&name, change, user)?,
            Call::AddUser(name, spec) => {
                let (key, source) = (request.to_string(), format!("user/{user}"));
                leader.add_user(NewUser { name, spec, key, replace: true, source })?;
            }
            Call::RevokeUser(name) => leader.revoke_user(&name, &format!("user/{user}"))?,
            Call::SetSecret(name, users) => {
                let mut spec = SecretSpec::default();
                spec.users = Some(users);
                leader.set_secret(&name, spec, Sealed { ciphertext: "sealed".into(), ..Default::default() }, user)?;
            }
            Call::RemoveSecret(name) => leader.remove_secret(&name, user)?,
            Call::Archivable(runs) => {
                return Ok(Answer::Archivable(leader.archivable(runs, usize::MAX), leader.backlog().last_event));
            }
            Call::Forget(runs, through) => {
                leader.forget_runs(&runs);
                leader.forget_events(through);
            }
        }
        Ok(Answer::Done)
    }
}
