//! Gives each field of a stored definition its key in the display, as [`describe`](super::describe) does for a workflow.

use leasehand_client::{Budget, Issuer, Notifier, Policy, Rule, Runbook, Schedule};
use leasehand_model::exhaustive::{Exhaustive, Twin};
use serde_json::Value;

use super::describe::{approvers, workflow};
use super::node::Node;

pub fn rule(rule: Rule) -> Node {
    let Twin::<Rule> {
        name,
        tag,
        when,
        from,
        concurrency,
        rate,
        timeout,
        wait_online,
        workflow: body,
        runbook,
        inputs,
        owner,
        from_config,
    } = rule.into_twin();
    Node::fields([
        ("name", Node::Text(name)),
        ("match", Node::Text(tag)),
        ("when", Node::Text(when)),
        ("from", Node::list(from, Node::Text)),
        ("concurrency", Node::optional(concurrency, |count| Node::Json(count.into()))),
        ("rate", Node::Text(rate)),
        ("wait_online", Node::optional(wait_online, Node::Duration)),
        ("timeout", Node::optional(timeout, Node::Duration)),
        ("owner", Node::Text(owner)),
        ("from_config", Node::unless_default(from_config)),
        ("runbook", Node::Text(runbook)),
        ("inputs", Node::map(inputs, Node::Text)),
        ("workflow", workflow(body)),
    ])
}

pub fn schedule(schedule: Schedule) -> Node {
    let Twin::<Schedule> {
        name,
        cron,
        every,
        timezone,
        overlap,
        timeout,
        workflow: body,
        runbook,
        inputs,
        owner,
        from_config,
    } = schedule.into_twin();
    Node::fields([
        ("name", Node::Text(name)),
        ("cron", Node::Text(cron)),
        ("every", Node::optional(every, Node::Duration)),
        ("timezone", Node::Text(timezone)),
        ("overlap", Node::Text(overlap.to_string())),
        ("timeout", Node::optional(timeout, Node::Duration)),
        ("owner", Node::Text(owner)),
        ("from_config", Node::unless_default(from_config)),
        ("runbook", Node::Text(runbook)),
        ("inputs", Node::map(inputs, Node::Text)),
        ("workflow", workflow(body)),
    ])
}

pub fn runbook(runbook: Runbook) -> Node {
    let Twin::<Runbook> { name, description, callers, approve, owner, workflow: body, from_config } =
        runbook.into_twin();
    Node::fields([
        ("name", Node::Text(name)),
        ("description", Node::Text(description)),
        ("callers", Node::list(callers, Node::Text)),
        ("approve", Node::optional(approve, approvers)),
        ("owner", Node::Text(owner)),
        ("from_config", Node::unless_default(from_config)),
        ("workflow", workflow(body)),
    ])
}

pub fn policy(policy: Policy) -> Node {
    let Twin::<Policy> { name, description, hosts, approve, except, record_sessions, from_config } = policy.into_twin();
    Node::fields([
        ("name", Node::Text(name)),
        ("description", Node::Text(description)),
        ("hosts", Node::Text(hosts)),
        ("approve", Node::optional(approve, approvers)),
        ("except", Node::list(except, Node::Text)),
        ("record_sessions", Node::unless_default(record_sessions)),
        ("from_config", Node::unless_default(from_config)),
    ])
}

pub fn budget(budget: Budget) -> Node {
    let Twin::<Budget> { name, hosts, max_out, per, from_config } = budget.into_twin();
    Node::fields([
        ("name", Node::Text(name)),
        ("hosts", Node::Text(hosts)),
        ("max_out", Node::Text(max_out)),
        ("per", Node::Text(per)),
        ("from_config", Node::unless_default(from_config)),
    ])
}

pub fn notifier(notifier: &Notifier) -> Node {
    from_json(notifier.to_json())
}

pub fn issuer(issuer: &Issuer) -> Node {
    from_json(issuer.to_json())
}

/// A definition that has the keys of its file already. Its name is put first.
fn from_json(value: Value) -> Node {
    match value {
        Value::String(text) => Node::Text(text),
        Value::Array(items) => Node::list(items, from_json),
        Value::Object(entries) => {
            let mut entries = Vec::from_iter(entries);
            entries.sort_by_key(|(key, _)| key != "name");
            Node::map(entries, from_json)
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => Node::Json(value),
    }
}
