//! Reads schedules and rules, each with the workflow that it starts.

use std::time::Duration;

use leasehand_model::syntax::cadence::dialect;
use leasehand_model::syntax::{Cadence, TagPattern, check_name};
use leasehand_model::{Rule, Schedule};

use super::draft::Draft;
use super::fields::Fields;
use super::inputs::Given;
use super::keys;
use super::step::condition;
use super::workflow::{self, Reader};
use super::yaml::{self, Node, Value};
use crate::Result;

pub fn schedule(node: &Node) -> Result<Draft<Schedule>> {
    let fields = Fields::new(node, keys::SCHEDULE)?;
    let mut schedule = Schedule::default();
    schedule.name = name(&fields, "schedule")?;
    fields.set("cron", &mut schedule.cron, |node| {
        let line = node.blame(dialect::admit(node.word()?))?;
        node.blame(Cadence::cron(node.word()?, None)).map(|_| line)
    })?;
    fields.set("timezone", &mut schedule.timezone, |node| {
        node.blame(Cadence::cron("* * * * *", Some(node.word()?))).and(node.word().map(str::to_owned))
    })?;
    schedule.every = fields.read("every", Node::duration)?;
    fields.get("every").or(fields.get("cron")).unwrap_or(node).blame(schedule.cadence())?;
    fields.set("overlap", &mut schedule.overlap, |node| node.blame(node.word()?.parse()))?;
    schedule.timeout = fields.read("timeout", timeout)?;
    let read = workflow(&fields, false)?;
    schedule.workflow = read.workflow;
    Ok(Draft::new(schedule, read.locals, |schedule| &mut schedule.workflow))
}

pub fn rule(node: &Node) -> Result<Draft<Rule>> {
    let fields = Fields::new(node, keys::RULE)?;
    let mut rule = Rule::default();
    rule.name = name(&fields, "rule")?;
    let tag = fields.require("match", "deploy/**")?;
    rule.tag = tag.word()?.to_owned();
    tag.blame(rule.tag.parse::<TagPattern>())?;
    // The rule is checked after each key, so that a fault is that key's.
    if let Some(node) = fields.get("when") {
        rule.when = condition(node)?;
        node.blame(rule.check())?;
    }
    fields.set("from", &mut rule.from, sources)?;
    if let Some(node) = fields.get("concurrency") {
        rule.concurrency = Some(node.whole()?);
        node.blame(rule.check())?;
    }
    if let Some(node) = fields.get("rate") {
        rule.rate = node.word()?.to_owned();
        node.blame(rule.check())?;
    }
    rule.timeout = fields.read("timeout", timeout)?;
    let read = workflow(&fields, true)?;
    let own_wait = read.sets_wait_online.then_some(read.workflow.wait_online);
    rule.wait_online = fields.read("wait_online", Node::duration)?.or(own_wait);
    rule.workflow = read.workflow;
    Ok(Draft::new(rule, read.locals, |rule| &mut rule.workflow))
}

/// The `from` of a rule or a wait.
pub fn sources(node: &Node) -> Result<Vec<String>> {
    if node.one_or_many().is_empty() {
        return Err(node.fault("`from` is empty; name a source, as in from: [users, role=switch], or leave it out"));
    }
    let mut probe = Rule::default();
    (probe.name, probe.tag) = ("probe".to_owned(), "probe".to_owned());
    for node in node.one_or_many() {
        probe.from.push(node.word()?.to_owned());
        node.blame(probe.check())?;
    }
    Ok(probe.from)
}

fn name(fields: &Fields<'_>, what: &str) -> Result<String> {
    let node = fields.require("name", "nightly-backup")?;
    node.blame(check_name(what, node.word()?)).and(node.word().map(str::to_owned))
}

/// Schedules and rules write "no time-out" as zero.
fn timeout(node: &Node) -> Result<Duration> {
    node.limit().map(Option::unwrap_or_default)
}

fn workflow(fields: &Fields<'_>, event: bool) -> Result<Reader> {
    let given = Given::Entries(fields.read("inputs", Node::entries)?.unwrap_or_default());
    let node = fields.require("workflow", "backup.yaml")?;
    let Value::Scalar { .. } = node.value else { return workflow::read(node, given, None, event) };
    let path = node.place.resolve(node.word()?);
    if let Err(cause) = path.metadata() {
        return Err(
            node.fault(format_args!("cannot read {}: {cause}; the path is relative to this file", path.display()))
        );
    }
    workflow::read(&yaml::load(&path)?, given, None, event)
}
