//! Reads what admins lay down for groups of hosts: policies and disruption budgets.

use leasehand_types::limits::MAX_LIMIT_BYTES;
use leasehand_types::syntax::{Amount, Target, check_label};
use leasehand_types::{Budget, Policy};

use super::fields::Fields;
use super::keys;
use super::runbook::approvers;
use super::trigger::name;
use super::yaml::Node;
use crate::Result;

pub fn policy(node: &Node) -> Result<Policy> {
    let fields = Fields::new(node, keys::POLICY)?;
    let mut policy = Policy::default();
    policy.name = name(&fields, "policy", "prod")?;
    let hosts = fields.require("hosts", "env=prod")?;
    policy.hosts = hosts.joined()?;
    fields.set("record_sessions", &mut policy.record_sessions, Node::flag)?;
    if !policy.record_sessions {
        fields.require("approve", "{by: [group/sre]}")?;
    }
    policy.approve = fields.read("approve", approvers)?;
    // The policy is checked after each key, so that a fault is that key's.
    hosts.blame(policy.admit())?;
    if let Some(node) = fields.get("description") {
        policy.description = node.text()?.trim().to_owned();
        node.blame(policy.admit())?;
    }
    for node in fields.get("except").filter(|node| !node.is_null()).map(Node::one_or_many).unwrap_or_default() {
        policy.except.push(node.word()?.to_owned());
        node.blame(policy.admit())?;
    }
    Ok(policy)
}

/// Each value has the form in which a controller stores it.
pub fn budget(node: &Node) -> Result<Budget> {
    let fields = Fields::new(node, keys::BUDGET)?;
    let name = name(&fields, "budget", "web")?;
    let hosts = fields.require("hosts", "role=web")?;
    let text = hosts.joined()?;
    let target: Target = hosts.blame(text.parse())?;
    if text.len() > MAX_LIMIT_BYTES {
        return Err(hosts.fault(format_args!("a budget's `hosts` may have {MAX_LIMIT_BYTES} bytes")));
    } else if target.uses_facts() {
        return Err(hosts.fault("a budget cannot go by a fact, which a host reports itself; use names and labels"));
    }
    let max_out = fields.require("max_out", "10%")?;
    let max_out: Amount = max_out.blame(max_out.word()?.parse())?;
    let mut budget = Budget::new(name, target.to_string(), max_out.to_string());
    fields.set("per", &mut budget.per, |node| Ok(node.blame(check_label(node.word()?, "any"))?.0))?;
    Ok(budget)
}
