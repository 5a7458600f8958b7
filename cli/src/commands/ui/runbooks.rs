//! Runbooks: their catalogue, what a form for one needs, its plan, and its start.

use std::collections::BTreeMap;

use leasehand_client::{Client, Error, HostName, Input, Invocation, RunbookStatus, Submission};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::commands::run::plan::describe_steps;
use crate::exit::Failure;
use crate::query::Query;
use crate::{definition, json};

/// The names in one list of a plan. The rest are counted.
const MAX_NAMED_HOSTS: usize = 200;

/// What a form has been filled in with.
#[derive(Deserialize)]
struct Filled {
    runbook: String,
    /// The one that the form was made from, so that no other runs in its place.
    version: u32,
    inputs: BTreeMap<String, String>,
    hosts: String,
    skip_offline: bool,
}

pub async fn catalogue(client: &Client) -> Result<Value, Failure> {
    Ok(client.runbooks().await?.iter().map(brief).collect())
}

pub async fn form(client: &Client, query: &Query) -> Result<Value, Failure> {
    let status = client.runbook(query.text("name")).await?;
    let mut view = brief(&status);
    view["inputs"] = status.runbook.workflow.declared_inputs.iter().map(field).collect();
    view["definition"] = definition::lines(&definition::workflow(status.runbook.workflow)).into();
    Ok(view)
}

/// What a host input can be given, as far as the user may see it. That may be nothing, and they can still type a name.
pub async fn host_names(client: &Client, query: &Query) -> Result<Value, Failure> {
    match client.hosts(query.text("target")).await {
        Ok(hosts) => Ok(hosts.iter().map(|host| json!([host.name, host.state])).collect()),
        Err(Error::NotFound(_) | Error::Invalid(_)) => Ok(json!([])),
        Err(error) => Err(error.into()),
    }
}

pub async fn plan(client: &Client, body: &[u8]) -> Result<Value, Failure> {
    let invocation = invocation(body)?;
    let (name, version) = (invocation.runbook.clone(), invocation.version.unwrap_or_default());
    let plan = client.plan_runbook(invocation).await?;
    let notes = describe_steps(&plan, &client.runbook_version(&name, version).await?.runbook.workflow);
    let some = |hosts: &[HostName]| json!({"names": hosts[..hosts.len().min(MAX_NAMED_HOSTS)], "count": hosts.len()});
    let steps = plan
        .steps
        .iter()
        .zip(notes)
        .map(|(step, notes)| json!({"id": step.id, "stage": step.stage, "command": step.command, "notes": notes}));
    let stages = plan.stages.iter().map(|stage| {
        json!({
            "id": stage.id, "needs": stage.needs, "hosts": some(&stage.hosts), "batches": stage.batches.len(),
            "is_some": stage.any || !stage.chosen_by.is_empty(), "when": stage.when,
        })
    });
    Ok(json!({
        "hosts": some(&plan.hosts), "batches": plan.batches.len(), "offline": some(&plan.offline),
        "draining": some(&plan.draining), "left_out": some(&plan.left_out), "stages": Value::from_iter(stages),
        "steps": Value::from_iter(steps), "approvals": Value::from_iter(plan.approvals.iter().map(json::approval)),
    }))
}

/// The page gives each plan a key, so that pressing the button again after a lost answer makes no second run.
pub async fn start(client: &Client, query: &Query, body: &[u8]) -> Result<Value, Failure> {
    let submission = Submission::of_runbook(invocation(body)?).key(query.required::<String>("key")?);
    Ok(json!({"run": client.start(submission).await?.run}))
}

fn invocation(body: &[u8]) -> Result<Invocation, Failure> {
    let Filled { runbook, version, inputs, hosts, skip_offline } = serde_json::from_slice(body)
        .map_err(|error| Failure::invalid(format_args!("the form cannot be read: {error}")))?;
    let mut invocation = Invocation::new(runbook);
    (invocation.version, invocation.inputs) = (Some(version), inputs);
    // The command line reads `@FILE` as a list of hosts. Here that would be a file of the dashboard's machine.
    (invocation.limit, invocation.skip_offline) = (hosts, skip_offline);
    Ok(invocation)
}

fn brief(RunbookStatus { runbook, version, owner, problem, .. }: &RunbookStatus) -> Value {
    json!({
        "name": runbook.name, "description": runbook.description, "version": version, "owner": owner,
        "callers": runbook.callers, "approvers": runbook.approve.as_ref().map(|approvers| &approvers.by),
        "problem": problem, "input_names": Vec::from_iter(runbook.workflow.declared_inputs.iter().map(|input| &input.name)),
    })
}

/// Each value is the text that stands for it in a start, because a browser would round a large number.
fn field(input: &Input) -> Value {
    let text = |json: &String| serde_json::from_str::<String>(json).unwrap_or_else(|_| json.clone());
    json!({
        "name": input.name, "kind": input.kind, "description": input.description, "required": input.required,
        "default": input.default.as_ref().map(text), "choices": Vec::from_iter(input.choices.iter().map(text)),
        "pattern": input.pattern, "min": input.min, "max": input.max, "within": input.within,
    })
}
