//! The requests about runbooks, approvals and policies, and what schedules and rules submit.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Origin, Submission};
use crate::records::Mandate;
use crate::{Invocation, Policy, Rule, RunId, Runbook, Schedule};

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

    /// What each tick submits.
    pub(crate) fn of_schedule(schedule: &Schedule, author: &str) -> Submission {
        Submission {
            workflow: schedule.workflow.triggered(schedule.timeout),
            start: start_of(&schedule.runbook, &schedule.inputs, schedule.timeout, None),
            ..triggered_by(Origin::Schedule(schedule.name.clone()), author, &schedule.owner)
        }
    }

    /// What each reaction submits, before its event is put in.
    pub(crate) fn of_rule(rule: &Rule, author: &str) -> Submission {
        Submission {
            workflow: rule.workflow.reacting(rule.timeout, rule.wait_online),
            start: start_of(&rule.runbook, &rule.inputs, rule.timeout, rule.wait_online),
            ..triggered_by(Origin::Rule(rule.name.clone()), author, &rule.owner)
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
