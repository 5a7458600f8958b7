//! What follows from a stored record alone.

use super::{RunRecord, RunbookRecord, StartGate, Stop};
use crate::trace::TraceContext;
use crate::{ApprovalKind, Attempt, Run, RunId, RunState, Step};

impl RunbookRecord {
    /// Gives a run of the version with this stamp the entries of `except` that cover it. `self` is the newest version.
    ///
    /// An exception for a schedule or rule is for the work that an admin has seen, so the runbook must be an admin's too.
    pub fn amend_exemptions(&self, stamp: u64, exemptions: &mut Vec<String>) {
        if self.by_admin && stamp == self.stamp {
            exemptions.push(format!("runbook/{}", self.runbook.name));
        } else {
            exemptions.clear();
        }
    }
}

impl Stop {
    /// The stop of a run that was to follow another, which did not succeed.
    pub fn after(awaited: RunId, state: RunState) -> Stop {
        Stop { reason: format!("it was to follow run {awaited}, which ended as {state}"), ..Default::default() }
    }
}

impl StartGate {
    /// Asks an `approve` step's question before its run starts.
    pub fn of_step(step: &Step) -> Option<StartGate> {
        let approvers = step.approvers()?.clone();
        Some(StartGate { kind: ApprovalKind::Step, name: step.id.clone(), approvers })
    }
}

impl RunRecord {
    /// The parts of a summary that are frozen at submission, and need no look at the workflow.
    pub fn identity(&self) -> Run {
        let kept_from =
            |rolls_back| self.kept.as_ref().filter(|kept| kept.rolls_back == rolls_back).map(|kept| kept.from);
        Run {
            id: self.id,
            user: self.user.clone(),
            schedule: self.schedule.clone(),
            rule: self.rule.clone(),
            depth: self.depth,
            submitted_at: self.submitted_at,
            hosts: self.hosts.len() as u32,
            owner: self.mandate.owner.clone(),
            runbook: self.mandate.runbook.as_ref().map(|of| of.name.clone()),
            runbook_version: self.mandate.runbook.as_ref().map(|of| of.version),
            parent: self.parent,
            in_playbook: self.mandate.play.is_some(),
            resumes: kept_from(false),
            rolls_back: kept_from(true),
            ..Default::default()
        }
    }

    /// The span below which an attempt's host works.
    pub fn trace_of(&self, attempt: &Attempt) -> Option<TraceContext> {
        let run = self.trace.as_ref()?;
        Some(if self.trace_parent.is_some() { run.derive(attempt.fence) } else { run.clone() })
    }
}
