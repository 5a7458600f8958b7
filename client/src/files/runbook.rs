//! Reads runbooks, and the `approve` that they share with policies and steps.

use leasehand_types::{Approvers, Runbook};

use super::draft::Draft;
use super::fields::Fields;
use super::keys;
use super::trigger::{name, owner, workflow};
use super::workflow::Purpose;
use super::yaml::Node;
use crate::Result;

pub fn read(node: &Node) -> Result<Draft<Runbook>> {
    let fields = Fields::new(node, keys::RUNBOOK)?;
    let mut runbook = Runbook::default();
    runbook.name = name(&fields, "runbook", "restart-web")?;
    // The runbook is checked after each key, so that a fault is that key's.
    if let Some(node) = fields.get("description") {
        runbook.description = node.text()?.trim().to_owned();
        node.blame(runbook.admit())?;
    }
    for node in fields.get("callers").filter(|node| !node.is_null()).map(Node::one_or_many).unwrap_or_default() {
        runbook.callers.push(node.word()?.to_owned());
        node.blame(runbook.admit())?;
    }
    runbook.approve = fields.read("approve", approvers)?;
    fields.set("owner", &mut runbook.owner, owner)?;
    let files;
    (runbook.workflow, files) = workflow(&fields, Purpose::Runbook)?.finish();
    Ok(Draft::new(runbook, files, |runbook| &mut runbook.workflow))
}

pub fn approvers(node: &Node) -> Result<Approvers> {
    if node.entries().is_err() {
        return Err(node.fault("`approve` says who may approve, as in approve: {by: [group/sre]}"));
    }
    let fields = Fields::new(node, keys::APPROVE)?;
    let mut approvers = Approvers::default();
    let by = fields.require("by", "[group/sre]")?;
    for node in by.one_or_many() {
        approvers.by.push(node.word()?.to_owned());
        node.blame(approvers.admit())?;
    }
    by.blame(approvers.admit())?;
    if let Some(node) = fields.get("count") {
        approvers.count = Some(node.whole()?);
        node.blame(approvers.admit())?;
    }
    if let Some(node) = fields.get("timeout") {
        approvers.timeout = Some(node.duration()?);
        node.blame(approvers.admit())?;
    }
    Ok(approvers)
}
