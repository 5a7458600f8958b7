//! The requests about runbooks, approvals and policies, and what schedules and rules submit.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Origin, Submission};
use crate::limits::DEFAULT_TRIGGERED_TIMEOUT;
use crate::records::Mandate;
use crate::{Invocation, Policy, Rule, RunId, Runbook, Schedule, Workflow};

/// Adds a version of a runbook, unless the newest is the same.
#[derive(Clone, Debug)]
pub struct PutRunbook {
    pub runbook: Runbook,
    pub user: String,
    /// The [features](crate::features) that the client knows.
    pub client_features: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct RemoveRunbook {
    pub name: String,
    pub user: String,
}

/// Adds or replaces a policy.
#[derive(Clone, Debug)]
pub struct PutPolicy {
    pub policy: Policy,
    pub user: String,
}

#[derive(Clone, Debug)]
pub struct RemovePolicy {
    pub name: String,
    pub user: String,
}

/// Approves or rejects a live run. Repeating it changes nothing.
#[derive(Clone, Debug, Default)]
pub struct Decide {
    pub run: RunId,
    pub user: String,
    pub approve: bool,
    /// The requests that the user has reviewed. A rejection needs none.
    pub digests: Vec<String>,
    /// Why it is rejected.
    pub reason: String,
}

/// Makes a tick of a schedule now.
#[derive(Clone, Debug)]
pub struct RunSchedule {
    pub name: String,
    pub user: String,
    /// Recognises the same request when a client repeats it; zero if there is none.
    pub request: u64,
}

/// The start of a runbook, by a user, a schedule or a rule.
#[derive(Clone, Debug, Default)]
pub struct RunbookStart {
    pub invocation: Invocation,
    /// As [`Schedule::timeout`] and [`Rule::timeout`].
    pub(crate) timeout: Option<Duration>,
    /// As [`Rule::wait_online`].
    pub(crate) wait_online: Option<Duration>,
}

impl Submission {
    pub fn of_invocation(invocation: Invocation, user: String) -> Submission {
        Submission {
            user,
            start: Some(Box::new(RunbookStart { invocation, ..Default::default() })),
            ..Default::default()
        }
    }
}

impl Schedule {
    /// What each tick submits.
    pub(crate) fn submission(&self, author: &str) -> Submission {
        Submission {
            workflow: self.workflow.triggered(self.timeout),
            start: start_of(&self.runbook, &self.inputs, self.timeout, None),
            ..triggered_by(Origin::Schedule(self.name.clone()), author, &self.owner)
        }
    }
}

impl Rule {
    /// What each reaction submits, before its event is put in.
    pub(crate) fn submission(&self, author: &str) -> Submission {
        Submission {
            workflow: self.workflow.reacting(self.timeout, self.wait_online),
            start: start_of(&self.runbook, &self.inputs, self.timeout, self.wait_online),
            ..triggered_by(Origin::Rule(self.name.clone()), author, &self.owner)
        }
    }
}

impl Workflow {
    /// The workflow as a rule with these settings submits it.
    pub(crate) fn reacting(&self, timeout: Option<Duration>, wait_online: Option<Duration>) -> Workflow {
        let own_wait = Some(self.wait_online).filter(|wait| !wait.is_zero());
        Workflow {
            wait_online: wait_online.or(own_wait).unwrap_or(DEFAULT_TRIGGERED_TIMEOUT),
            ..self.triggered(timeout)
        }
    }
}

fn triggered_by(origin: Origin, author: &str, owner: &str) -> Submission {
    let mandate = Mandate { owner: (!owner.is_empty()).then(|| owner.to_owned()), ..Default::default() };
    Submission { origin, user: author.to_owned(), mandate, ..Default::default() }
}

fn start_of(
    runbook: &str,
    inputs: &BTreeMap<String, String>,
    timeout: Option<Duration>,
    wait_online: Option<Duration>,
) -> Option<Box<RunbookStart>> {
    let invocation = || Invocation { inputs: inputs.clone(), ..Invocation::new(runbook) };
    (!runbook.is_empty()).then(|| Box::new(RunbookStart { invocation: invocation(), timeout, wait_online }))
}
