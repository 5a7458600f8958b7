//! Reads the top of a workflow, and checks the texts that shape its run.

use leasehand_types::exhaustive::{ExhaustiveStruct, FieldsMut};
use leasehand_types::expansion::Growth;
use leasehand_types::limits::MAX_WINDOWS;
use leasehand_types::syntax::{Amount, Batches, Target, Window, check_lock_name};
use leasehand_types::template::Context;
use leasehand_types::{Input, Phase, Step, Timestamp, Workflow};
use serde_json::Value as Json;

use super::draft::LocalFiles;
use super::fields::Fields;
use super::include::may_use;
use super::inputs::{self, Given};
use super::keys;
use super::list::{Defaults, Enclosing, List};
use super::names::Names;
use super::place::quote;
use super::site::{File, Site, UsedBytes};
use super::yaml::Node;
use crate::{Error, Result};

/// What a workflow is read for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// To be submitted as it is, now or by a schedule.
    Submission,
    /// To be started by an event.
    Rule,
    /// To be started by callers, who give the values of its inputs.
    Runbook,
    /// Only to find its faults. Whatever depends on an input with no value is passed over.
    Check { event: bool },
}

/// A workflow as far as it has been read.
pub struct Reader {
    pub workflow: Workflow,
    pub locals: LocalFiles,
    /// Whether the file sets `wait_online`, which has another default in a rule.
    pub sets_wait_online: bool,
    pub purpose: Purpose,
    /// The inputs that have no value yet. Until the reading ends each is null in the workflow, so that its name is known.
    open: Vec<Input>,
    /// The workflow's own file, and then each that is being read for a `use` in the one before.
    pub files: Vec<File>,
    /// How many `use` steps there have been.
    pub uses: usize,
    pub used_bytes: UsedBytes,
    pub growth: Growth,
}

pub fn read(node: &Node, given: Given<'_>, narrow: Option<&str>, purpose: Purpose) -> Result<Reader> {
    let top = Fields::new(node, keys::WORKFLOW)?;
    let mut workflow = Workflow::default();
    workflow.templates = true;
    let inputs = inputs::resolve(node, top.get("inputs"), given, purpose)?;
    let mut open = Vec::new();
    for (input, value) in inputs {
        match value {
            Some(value) => add_known_input(&mut workflow, input, &value, purpose),
            None => {
                workflow.declared_inputs.extend((purpose == Purpose::Runbook).then(|| input.clone()));
                open.push(input);
            }
        }
    }
    let known = Context::default().with_inputs(&workflow.inputs);
    workflow.inputs.extend(open.iter().map(|input| (input.name.clone(), Json::Null.to_string())));
    let own_inputs = || workflow.inputs.keys().map(|name| (name.clone(), format!("inputs.{name}"))).collect();
    let names = may_use(&top).then(|| Names { inputs: own_inputs(), ..Names::default() });
    let path = node.place.text.path.clone();
    let files = vec![File { real_path: path.canonicalize().ok(), path, known, names, prefix: String::new() }];
    let sets_wait_online = top.get("wait_online").is_some();
    let (locals, uses, used_bytes, growth) = Default::default();
    let mut reader = Reader { workflow, locals, sets_wait_online, purpose, open, files, uses, used_bytes, growth };
    // Each side is a whole target by itself, so neither can reach out of its parentheses.
    narrow.map(str::parse::<Target>).transpose().map_err(|error| Error::Invalid(error.to_string()))?;
    reader.read_run_settings(&top)?;
    match top.get("stages") {
        Some(stages) => reader.read_staged(&top, stages, narrow)?,
        None => reader.read_plain(&top, narrow)?,
    }
    reader.check_whole(&top)?;
    if purpose == Purpose::Runbook {
        reader.leave_inputs_to_callers(&top)?;
    }
    Ok(reader)
}

/// Only a controller can tell whether a host is `within` a target, so an input with that is declared to it. In a runbook
/// a caller may give every declared input, so this one has its value as its only choice.
pub fn add_known_input(workflow: &mut Workflow, mut input: Input, value: &Json, purpose: Purpose) {
    let text = value.to_string();
    workflow.inputs.insert(input.name.clone(), text.clone());
    if input.within.is_empty() || value == "" {
        return;
    }
    if purpose == Purpose::Runbook {
        (input.required, input.default, input.choices) = (false, Some(text.clone()), vec![text]);
    }
    workflow.declared_inputs.push(input);
}

impl Reader {
    pub fn finish(self) -> (Workflow, LocalFiles) {
        (self.workflow, self.locals)
    }

    /// The file that is being read, outside any stage or step.
    pub fn site(&self) -> Site<'_> {
        let Reader { workflow, files, purpose, open, used_bytes, .. } = self;
        Site { workflow, file: &files[files.len() - 1], step: None, stage: None, purpose: *purpose, open, used_bytes }
    }

    /// Reads the keys that concern the run as a whole.
    fn read_run_settings(&mut self, top: &Fields<'_>) -> Result<()> {
        // Checking a text borrows the workflow, so these are read before any field is set.
        let site = self.site();
        let given_name = top.read("name", |node| site.early(node, node.word()?, |_| Ok::<_, Error>(())))?;
        let given_batch = top.read("batch", |node| site.early(node, &node.joined()?, str::parse::<Batches>))?;
        let given_failures = top.read("max_failures", |node| site.early(node, node.word()?, str::parse::<Amount>))?;
        let given_run_lock = top.read("run_lock", |node| site.early(node, node.word()?, check_lock_name))?;
        let given_budget = top.read("budget", |node| site.budget(node))?;
        let FieldsMut::<Workflow> {
            name,
            batch,
            max_failures,
            run_lock,
            priority,
            expire,
            timeout,
            wait_online,
            not_during,
            only_during,
            budget,
            skip_offline,
            // `read`, `read_plain` and `read_staged` set these.
            stages: _,
            rescue: _,
            rollback: _,
            limit: _,
            templates: _,
            inputs: _,
            declared_inputs: _,
            steps: _,
            on_failure: _,
            always: _,
            hosts: _,
            // No file sets these.
            delay: _,
            after: _,
            event: _,
            requires: _,
            override_reason: _,
        } = self.workflow.fields_mut();
        *name = given_name.unwrap_or_default();
        *batch = given_batch.unwrap_or_default();
        *max_failures = given_failures.unwrap_or_default();
        *run_lock = given_run_lock.unwrap_or_default();
        *budget = given_budget.unwrap_or_default();
        top.set("offline", skip_offline, skips_offline)?;
        top.set("priority", priority, Node::whole)?;
        top.set("expire", expire, Node::limit)?;
        top.set("run_timeout", timeout, Node::limit)?;
        top.set("wait_online", wait_online, Node::duration)?;
        top.set("not_during", not_during, windows)?;
        top.set("only_during", only_during, windows)
    }

    fn read_plain(&mut self, top: &Fields<'_>, narrow: Option<&str>) -> Result<()> {
        let defaults = [Defaults { fields: top, file: 0, kind: Enclosing::Steps }];
        for phase in [Phase::Steps, Phase::Rescue, Phase::Rollback, Phase::OnFailure, Phase::Always] {
            self.read_list(List { stage: None, phase }, top, &defaults)?;
        }
        let Some(narrow) = narrow else {
            self.workflow.hosts = self.site().target(top.require("hosts", "role=web")?)?;
            return Ok(());
        };
        self.workflow.hosts = match top.read("hosts", |node| self.site().target(node))? {
            Some(own) if !own.eq_ignore_ascii_case("all") => format!("({own})&({narrow})"),
            _ => narrow.to_owned(),
        };
        Ok(())
    }

    fn read_staged(&mut self, top: &Fields<'_>, stages: &Node, narrow: Option<&str>) -> Result<()> {
        if let Some((key, node)) =
            ["steps", "rescue", "rollback"].into_iter().find_map(|key| Some((key, top.get(key)?)))
        {
            return Err(node.fault(format_args!("this workflow has `stages`, so `{key}` belongs in one of them")));
        }
        self.workflow.hosts = top.read("hosts", |node| self.site().target(node))?.unwrap_or_default();
        self.workflow.limit = narrow.unwrap_or_default().to_owned();
        let defaults = [Defaults { fields: top, file: 0, kind: Enclosing::Stages }];
        self.read_stages(stages, &defaults[0], narrow)?;
        self.read_list(List { stage: None, phase: Phase::OnFailure }, top, &defaults)?;
        self.read_list(List { stage: None, phase: Phase::Always }, top, &defaults)
    }

    /// Takes away the stand-ins for a runbook's inputs, and asks the controller's own check what a caller may decide.
    fn leave_inputs_to_callers(&mut self, top: &Fields<'_>) -> Result<()> {
        for input in &self.workflow.declared_inputs {
            self.workflow.inputs.remove(&input.name);
        }
        let Some((input, problem)) = self.workflow.find_unlimited_input(self.files[0].known.meter()) else {
            return Ok(());
        };
        let entries = top.read("inputs", Node::entries)?.unwrap_or_default();
        let place = entries.iter().find(|entry| *entry.key == input.name).map_or(&top.node.place, |entry| &entry.place);
        Err(place.fault(format_args!("input {}: {problem}", quote(&input.name))))
    }

    /// Asks the controller's own checks about what concerns several keys at once.
    fn check_whole(&self, top: &Fields<'_>) -> Result<()> {
        if self.workflow.stages.is_empty() {
            check_batching(&self.workflow.steps, top.get("batch"), top.get("budget"))?;
        }
        let mut probe = Workflow::new("all", Step::exec(["true"]));
        probe.not_during = self.workflow.not_during.clone();
        probe.only_during = self.workflow.only_during.clone();
        top.get("only_during").or(top.get("not_during")).unwrap_or(top.node).blame(probe.admit(Timestamp::default()))
    }
}

/// Asks the controller's own check whether these steps can go in batches, if either key is there to make some.
pub fn check_batching(steps: &[Step], batch: Option<&Node>, budget: Option<&Node>) -> Result<()> {
    let Some(node) = batch.or(budget) else { return Ok(()) };
    let mut step = Step::exec(["true"]);
    step.any = steps.iter().all(|step| step.any);
    let mut probe = Workflow::new("all", step);
    *(if batch.is_some() { &mut probe.batch } else { &mut probe.budget }) = "1".to_owned();
    node.blame(probe.admit(Timestamp::default()))
}

pub fn skips_offline(node: &Node) -> Result<bool> {
    match node.word()?.to_ascii_lowercase().as_str() {
        "skip" => Ok(true),
        "fail" => Ok(false),
        other => Err(node.fault(format_args!("`offline` is `skip` or `fail`, and not {}", quote(other)))),
    }
}

fn windows(node: &Node) -> Result<Vec<String>> {
    if let Some(extra) = node.one_or_many().get(MAX_WINDOWS) {
        return Err(extra.fault(format_args!("a run may have {MAX_WINDOWS} windows of each kind")));
    }
    let window = |node: &Node| node.blame(node.word()?.parse::<Window>()).and(node.word().map(str::to_owned));
    node.one_or_many().iter().map(window).collect()
}
