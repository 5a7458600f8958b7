//! What clients and the archiver ask of the leader, and what it answers.

use leasehand_model::leader::{Cancel, Emission, Enrolment, Leader, Submission};
use leasehand_model::{
    Change, HostChange, HostName, Refusal, Rule, RunFilter, RunId, RunState, Schedule, TokenSpec, Workflow,
};

pub(super) type CallId = usize;

const USER: &str = leasehand_model::leader::FOUNDER;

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
}

/// A call as it reaches the leader.
pub(super) struct Asked {
    pub call: Call,
    /// The same for every repeat.
    pub request: u64,
    /// The run that a submission follows, as its controller looked it up.
    pub after: Option<(RunId, RunState)>,
}

impl Asked {
    pub fn put_to(self, leader: &mut Leader) -> Answer {
        self.try_put_to(leader).unwrap_or_else(Answer::Refused)
    }

    fn try_put_to(self, leader: &mut Leader) -> Result<Answer, Refusal> {
        let Asked { call, request, after } = self;
        let cancel = Cancel { user: USER.into(), after_batch: false, request };
        match call {
            Call::Enrol(name) => {
                let key = name.to_string();
                leader.create_token(key.clone(), key.clone(), TokenSpec::default(), USER)?;
                leader.enrol(Enrolment { token_id: key.clone(), secret_hash: key.clone(), name, key })?;
            }
            Call::Submit(workflow, key) => {
                let key = (!key.is_empty()).then(|| (key, workflow.name.clone()));
                let submission =
                    Submission { workflow: *workflow, user: USER.into(), key, request, after, ..Default::default() };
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
            Call::ChangeHost(name, change) => _ = leader.change_hosts(&[name], &change, USER)?,
            Call::PutSchedule(schedule) => _ = leader.put_schedule(*schedule, USER, false)?,
            Call::ChangeSchedule(name, change) => leader.change_schedule(&name, change, USER)?,
            Call::Emit(tag, data, key) => {
                let (key, source) = ((!key.is_empty()).then(|| (key, data.clone())), format!("user/{USER}"));
                return Ok(Answer::Emitted(leader.emit(Emission { tag, data, source, key, request, cause: None })?.0));
            }
            Call::PutRule(rule) => _ = leader.put_rule(*rule, USER)?,
            Call::ChangeRule(name, change) => leader.change_rule(&name, change, USER)?,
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
