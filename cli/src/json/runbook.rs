//! Runbooks, policies and requests for approval as JSON.

use leasehand_client::{Approval, Approvers, Policy, RunbookStatus};
use leasehand_model::limits::DEFAULT_APPROVAL_TIMEOUT;
use serde_json::{Value, json};

use super::{given, millis};
use crate::definition;

pub fn runbook(status: &RunbookStatus) -> Value {
    let runbook = &status.runbook;
    let versions = status
        .versions
        .iter()
        .map(|version| json!({"version": version.number, "author": version.author, "added_at": version.added_at}));
    json!({
        "name": runbook.name, "description": given(&runbook.description), "version": status.version,
        "owner": status.owner, "expires_at": status.expires_at, "callers": runbook.callers,
        "approve": runbook.approve.as_ref().map(approvers), "versions": versions.collect::<Value>(),
        "problem": status.problem, "lapsed_exceptions": status.lapsed_exceptions,
        "definition": definition::runbook(runbook.clone()).into_json(),
    })
}

pub fn policy(policy: &Policy) -> Value {
    json!({
        "name": policy.name, "description": given(&policy.description), "hosts": policy.hosts,
        "approve": policy.approve.as_ref().map(approvers), "except": policy.except,
        "record_sessions": policy.record_sessions, "from_config": policy.from_config,
    })
}

/// The keys are those that the request has in an event.
pub fn approval(approval: &Approval) -> Value {
    json!({
        "kind": approval.kind, "name": approval.name, "state": approval.state, "by": approval.approvers.by,
        "count": approval.approvers.required(), "hosts": approval.hosts, "digest": given(&approval.digest),
        "requested_at": approval.requested_at, "expires_at": approval.expires_at, "approved_by": approval.approved_by,
        "rejected_by": approval.rejected_by, "reason": given(&approval.reason),
    })
}

fn approvers(approvers: &Approvers) -> Value {
    let timeout = approvers.timeout.unwrap_or(DEFAULT_APPROVAL_TIMEOUT);
    json!({"by": approvers.by, "count": approvers.required(), "timeout_ms": millis(timeout)})
}
