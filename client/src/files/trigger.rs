//! Reads schedules and rules, each with the workflow or the runbook that it starts.

use std::collections::BTreeMap;
use std::time::Duration;

use leasehand_types::syntax::cadence::dialect;
use leasehand_types::syntax::{Cadence, TagPattern, check_name};
use leasehand_types::template;
use leasehand_types::{Rule, Schedule, admit_owner};

use super::draft::{Draft, LocalFiles};
use super::fields::Fields;
use super::include::has_template;
use super::inputs::{self, Given};
use super::keys;
use super::step::condition;
use super::workflow::{self, Purpose, Reader};
use super::yaml::{self, Node, Value};
use crate::Result;

pub fn schedule(node: &Node) -> Result<Draft<Schedule>> {
    let fields = Fields::new(node, keys::SCHEDULE)?;
    let mut schedule = Schedule::default();
    schedule.name = name(&fields, "schedule", "nightly-backup")?;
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
    fields.set("owner", &mut schedule.owner, owner)?;
    let mut files = LocalFiles::default();
    match runbook(&fields)? {
        Some(start) => (schedule.runbook, schedule.inputs) = start,
        None => (schedule.workflow, files) = workflow(&fields, Purpose::Submission)?.finish(),
    }
    Ok(Draft::new(schedule, files, |schedule| &mut schedule.workflow))
}

pub fn rule(node: &Node) -> Result<Draft<Rule>> {
    let fields = Fields::new(node, keys::RULE)?;
    let mut rule = Rule::default();
    rule.name = name(&fields, "rule", "on-deploy")?;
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
    rule.wait_online = fields.read("wait_online", Node::duration)?;
    fields.set("owner", &mut rule.owner, owner)?;
    let mut files = LocalFiles::default();
    if let Some(start) = runbook(&fields)? {
        (rule.runbook, rule.inputs) = start;
        let entries = fields.read("inputs", Node::entries)?.unwrap_or_default();
        entries.iter().try_for_each(|entry| check_event_template(&entry.node))?;
    } else {
        let read = workflow(&fields, Purpose::Rule)?;
        rule.wait_online = rule.wait_online.or(read.sets_wait_online.then_some(read.workflow.wait_online));
        (rule.workflow, files) = read.finish();
    }
    Ok(Draft::new(rule, files, |rule| &mut rule.workflow))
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

pub fn name(fields: &Fields<'_>, what: &str, example: &str) -> Result<String> {
    name_of(what, fields.require("name", example)?)
}

pub fn owner(node: &Node) -> Result<String> {
    let mut owner = node.word()?.to_owned();
    node.blame(admit_owner(&mut owner)).map(|()| owner)
}

fn name_of(what: &str, node: &Node) -> Result<String> {
    node.blame(check_name(what, node.word()?)).and(node.word().map(str::to_owned))
}

/// The runbook that a schedule or rule starts in place of a workflow, and the texts for its inputs.
fn runbook(fields: &Fields<'_>) -> Result<Option<(String, BTreeMap<String, String>)>> {
    match (fields.get("runbook"), fields.get("workflow")) {
        (Some(node), Some(_)) => Err(node.fault("`runbook` takes the place of `workflow`; give one of the two")),
        (Some(node), None) => {
            let entries = fields.read("inputs", Node::entries)?.unwrap_or_default();
            Ok(Some((name_of("runbook", node)?, inputs::texts(entries)?)))
        }
        (None, Some(_)) => Ok(None),
        (None, None) => Err(fields
            .node
            .fault(format_args!("{} needs `workflow`, as in workflow: backup.yaml, or else `runbook`", fields.name()))),
    }
}

/// A list or a map goes to the controller as JSON, whose quotes an event's text could close if it were put in there.
fn check_event_template(node: &Node) -> Result<()> {
    match &node.value {
        Value::Scalar { text, .. } => node.blame(template::check(text, &["event"])).map(drop),
        _ if has_template(node) => Err(node
            .fault("a list or map cannot hold templates here; make it one, as in \"{{ [event.data.disk, 'sda'] }}\"")),
        _ => Ok(()),
    }
}

/// Schedules and rules write "no time-out" as zero.
fn timeout(node: &Node) -> Result<Duration> {
    node.limit().map(Option::unwrap_or_default)
}

/// The workflow that is written under `workflow`, or whose file is named there.
pub fn workflow(fields: &Fields<'_>, purpose: Purpose) -> Result<Reader> {
    let given = Given::Entries(fields.read("inputs", Node::entries)?.unwrap_or_default());
    let node = fields.require("workflow", "backup.yaml")?;
    let Value::Scalar { .. } = node.value else { return workflow::read(node, given, None, purpose) };
    let path = node.place.resolve(node.word()?);
    if let Err(cause) = path.metadata() {
        return Err(
            node.fault(format_args!("cannot read {}: {cause}; the path is relative to this file", path.display()))
        );
    }
    let mut read = workflow::read(&yaml::load(&path)?, given, None, purpose)?;
    read.locals.included.push(path);
    Ok(read)
}
