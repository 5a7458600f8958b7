//! One entry of the audit trail, as it is printed.

use std::collections::BTreeSet;

use leasehand_client::{AuditDetails, Event, EventKind, HostName, Timestamp, Workflow};
use leasehand_model::syntax::format_size;
use serde::Serialize;
use serde_json::Value;

use crate::{definition, words};

/// How many steps the table shows of a workflow.
const SHOWN_COMMANDS: usize = 3;

#[derive(Serialize)]
pub struct Entry {
    pub seq: u64,
    pub time: Timestamp,
    source: String,
    /// The user behind it, who for a rule or a schedule is its author.
    pub user: Option<String>,
    /// Whose rights the run has, or the runbook that was added, if those are lent.
    pub owner: Option<String>,
    /// The runbook that the run is of.
    runbook: Option<String>,
    runbook_version: Option<u32>,
    /// The caller's IP address.
    pub address: Option<String>,
    pub action: String,
    /// The hosts or the thing acted on, or for a denied call the caller's address.
    pub r#where: String,
    pub detail: String,
    pub denied: bool,
    data: Value,
    /// The hosts that a run's targets matched.
    hosts: Vec<HostName>,
    /// The accounts that the steps name. An empty one is the agent's own.
    accounts: BTreeSet<String>,
    secrets: BTreeSet<String>,
    /// Those of the scripts, standard inputs and manifests that the definition does not hold itself.
    digests: BTreeSet<String>,
    /// The workflow, runbook, rule or schedule, with every setting.
    definition: Option<Value>,
}

impl From<Event> for Entry {
    fn from(mut event: Event) -> Entry {
        let data: Value = serde_json::from_str(&event.data).unwrap_or_default();
        let details = event.audit.take().map(|details| *details).unwrap_or_default();
        let workflow = workflow_of(&details);
        let (r#where, detail) = describe(&event, &data, workflow);
        let author = event.run.as_ref().map(|run| run.user.as_str());
        let author = author.or(data["user"].as_str().filter(|_| event.kind == EventKind::AuditDefinition));
        let steps = workflow.into_iter().flat_map(Workflow::all_steps);
        Entry {
            seq: event.seq,
            time: event.time,
            user: event.source.strip_prefix("user/").or(author).map(str::to_owned),
            owner: event.run.as_ref().and_then(|run| run.owner.as_deref()).or(data["owner"].as_str()).map(Into::into),
            runbook: event.run.as_ref().and_then(|run| run.runbook.clone()),
            runbook_version: event.run.as_ref().and_then(|run| run.runbook_version),
            address: Some(details.address.as_str())
                .filter(|address| !address.is_empty())
                .or(data["from"].as_str())
                .map(str::to_owned),
            action: match event.kind {
                EventKind::Other => event.tag,
                kind => kind.as_str().trim_start_matches("audit/").to_owned(),
            },
            r#where,
            detail,
            denied: event.kind == EventKind::AuditDenied,
            accounts: steps.clone().map(|step| step.user.clone()).collect(),
            secrets: steps.flat_map(|step| step.secrets.values().cloned()).collect(),
            digests: workflow.into_iter().flat_map(Workflow::uploads).map(|upload| upload.sha256.clone()).collect(),
            definition: (details.workflow.map(definition::workflow_json))
                .or(details.runbook.map(|runbook| definition::runbook(runbook).into_json()))
                .or(details.rule.map(definition::rule_json))
                .or(details.schedule.map(definition::schedule_json)),
            hosts: details.hosts,
            source: event.source,
            data,
        }
    }
}

impl Entry {
    pub fn who(&self) -> String {
        match &self.user {
            Some(user) if self.source.starts_with("user/") => user.clone(),
            Some(author) => format!("{} ({author})", self.source),
            None => self.source.clone(),
        }
    }
}

fn workflow_of(details: &AuditDetails) -> Option<&Workflow> {
    let of_rule = details.rule.as_ref().map(|rule| &rule.workflow);
    let of_schedule = details.schedule.as_ref().map(|schedule| &schedule.workflow);
    details.workflow.as_ref().or(of_rule).or(of_schedule).or(details.runbook.as_ref().map(|runbook| &runbook.workflow))
}

/// The columns WHERE and DETAIL.
fn describe(event: &Event, data: &Value, workflow: Option<&Workflow>) -> (String, String) {
    let text = |key: &str| data[key].as_str().unwrap_or_default().to_owned();
    let commands = workflow.map(commands).unwrap_or_default();
    match (&event.run, event.kind) {
        (Some(run), _) => {
            // A run's name is its user's choice, and proves nothing. An unnamed one is called by its command already.
            let named =
                if commands.is_empty() || commands == run.name { String::new() } else { format!(" [{commands}]") };
            let targets = [std::slice::from_ref(&run.target), &run.step_targets].concat().join("; ");
            let origins = words::origins(run).map(|(relation, other)| format!(" ({relation} run {other})"));
            let runbook = words::runbook_of(run).map(|runbook| format!(" (runbook {runbook})"));
            let owner = run.owner.as_ref().map(|owner| format!(" (for {}, with the rights of {owner})", run.user));
            let approval = event.approval().map(|approval| format!(": {}", words::approval(approval)));
            let remarks = String::from_iter(origins.chain(runbook).chain(owner).chain(approval));
            (targets, format!("run {}: {}{named}{remarks}", run.id, run.name))
        }
        (_, EventKind::PolicyOverridden) => (format!("run {}", text("run")), text("reason")),
        (_, EventKind::IssuerChanged) => {
            let grants = data["definition"].get("grants").map(|grants| format!(": {grants}")).unwrap_or_default();
            (format!("issuer {}", text("issuer")), text("change") + &grants)
        }
        (_, EventKind::UserLoggedIn) => {
            let (role, claims, subject) = (text("role"), &data["claims"], &data["subject"]);
            (format!("issuer {}", text("issuer")), format!("as {role}, by {claims}, with the subject {subject}"))
        }
        (_, EventKind::PolicyChanged) => (format!("policy {}", text("policy")), event.data.clone()),
        (_, EventKind::RunbookChanged) => {
            let added = data["version"].as_u64().map(|number| format!(" version {number}, with the rights of "));
            let added = added.map(|added| format!(":{added}{} [{commands}]", text("owner"))).unwrap_or_default();
            (format!("runbook {}", text("runbook")), text("change") + &added)
        }
        (_, EventKind::AuditDenied) if data["run"].is_string() => {
            (text("host"), format!("a job of run {}: {}", text("run"), text("reason")))
        }
        (_, EventKind::AuditDenied) => {
            (format!("from {}", text("from")), format!("{}: {}", text("call"), text("reason")))
        }
        (_, EventKind::AuditDefinition) => (text("of"), commands),
        (_, EventKind::BudgetChanged) => (format!("budget {}", text("budget")), event.data.clone()),
        (_, EventKind::Emitted) => (event.tag.clone(), String::new()),
        (_, EventKind::AuditBackup) => Default::default(),
        (_, EventKind::AuditOutputDeleted) => {
            (format!("run {}", text("run")), format_size(data["bytes"].as_u64().unwrap_or_default()))
        }
        _ => (event.tag.split('/').nth(1).unwrap_or_default().to_owned(), event.data.clone()),
    }
}

fn commands(workflow: &Workflow) -> String {
    let mut shown = Vec::from_iter(workflow.all_steps().take(SHOWN_COMMANDS).map(|step| step.action.summary()));
    if let more @ 1.. = workflow.all_steps().count() - shown.len() {
        shown.push(words::count(more, "more step"));
    }
    shown.join("; ")
}
