//! Puts into each entry of the audit trail what it needs to stand alone, since the trail outlives the runs.

use sha2::{Digest, Sha256};

use crate::context::LeaderContext;
use crate::records::{Record, RunRecord, Write};
use crate::rights::Rights;
use crate::{Action, AuditDetails, Content, Event, EventKind, Rule, Runbook, Schedule, Upload, Workflow};

/// Details of up to this size fit in one transition with the record that they describe, whatever else that has.
const MAX_SHARED_BYTES: usize = 512 << 10;

pub(crate) fn of_run(run: &RunRecord) -> AuditDetails {
    AuditDetails { workflow: Some(without_input(&run.workflow)), hosts: run.all_hosts(), ..Default::default() }
}

pub(crate) fn of_rule(rule: &Rule, author: &Rights) -> AuditDetails {
    AuditDetails {
        rule: Some(Rule { workflow: as_run_by(&rule.workflow, author), ..rule.clone() }),
        ..Default::default()
    }
}

pub(crate) fn of_runbook(runbook: &Runbook, owner: &Rights) -> AuditDetails {
    let runbook = Runbook { workflow: as_run_by(&runbook.workflow, owner), ..runbook.clone() };
    AuditDetails { runbook: Some(runbook), ..Default::default() }
}

pub(crate) fn of_schedule(schedule: &Schedule, author: &Rights) -> AuditDetails {
    let schedule = Schedule { workflow: as_run_by(&schedule.workflow, author), ..schedule.clone() };
    AuditDetails { schedule: Some(schedule), ..Default::default() }
}

/// Gives an event its details. Call it before the change that the event reports has written anything.
///
/// The largest workflow does not fit in a transition twice. Cutting it would let a user hide a command behind padding, so
/// it goes whole into an entry of its own, which is committed first.
pub(crate) fn with_details(cx: &mut LeaderContext, event: Event, details: AuditDetails) -> Event {
    let mut event = Event { audit: Some(Box::new(details)), ..event };
    if (cx.config.measure)(Write::Put(Record::Event(Box::new(event.clone())))) > MAX_SHARED_BYTES {
        let who = event.source.rsplit('/').next().unwrap_or_default();
        let data = serde_json::json!({"of": event.tag, "user": event.run.as_ref().map(|run| &run.user)});
        let own = Event::new(EventKind::AuditDefinition, who, &event.source).data(data);
        cx.seal();
        cx.event(Event { audit: event.audit.take(), depth: event.depth, ..own });
        cx.seal();
    }
    event
}

/// A step that names no account gets its author's default only when a run is made, and would here seem to run as root.
fn as_run_by(workflow: &Workflow, author: &Rights) -> Workflow {
    let mut workflow = without_input(workflow);
    for step in workflow.all_steps_mut().filter(|step| step.user.is_empty()) {
        step.user = author.default_account().to_owned();
    }
    workflow
}

/// The workflow with a digest for each standard input, where people pass what must not be kept for a year.
fn without_input(workflow: &Workflow) -> Workflow {
    let mut workflow = workflow.clone();
    for step in workflow.all_steps_mut() {
        if let Some(Content::Inline(bytes)) = &step.stdin {
            let sha256 = hex::encode(Sha256::digest(bytes));
            step.stdin = Some(Content::Uploaded(Upload::new(sha256, bytes.len() as u64)));
        }
        if let Action::Ssh(login) = &mut step.action {
            login.controller.clear();
            login.ticket = 0;
        }
    }
    workflow
}
