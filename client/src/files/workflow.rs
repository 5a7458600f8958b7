//! Reads the top of a workflow, and checks the texts that shape its run.

use leasehand_model::exhaustive::{ExhaustiveStruct, FieldsMut};
use leasehand_model::expansion::Growth;
use leasehand_model::limits::MAX_WINDOWS;
use leasehand_model::syntax::{Amount, Batches, Target, Window, check_lock_name};
use leasehand_model::template::Context;
use leasehand_model::{Phase, Step, Timestamp, Workflow};

use super::draft::Local;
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

/// A workflow as far as it has been read.
pub struct Reader {
    pub workflow: Workflow,
    pub locals: Vec<Local>,
    /// Whether the file sets `wait_online`, which has another default in a rule.
    pub sets_wait_online: bool,
    /// Whether an event will start it.
    event: bool,
    /// The workflow's own file, and then each that is being read for a `use` in the one before.
    pub files: Vec<File>,
    /// How many `use` steps there have been.
    pub uses: usize,
    pub used_bytes: UsedBytes,
    pub growth: Growth,
}

pub fn read(node: &Node, given: Given<'_>, narrow: Option<&str>, event: bool) -> Result<Reader> {
    let top = Fields::new(node, keys::WORKFLOW)?;
    let mut workflow = Workflow::default();
    workflow.templates = true;
    workflow.inputs = inputs::resolve(node, top.get("inputs"), given)?;
    let known = Context::default().with_inputs(&workflow.inputs);
    let own_inputs = || workflow.inputs.keys().map(|name| (name.clone(), format!("inputs.{name}"))).collect();
    let names = may_use(&top).then(|| Names { inputs: own_inputs(), ..Names::default() });
    let path = node.place.text.path.clone();
    let files = vec![File { real_path: path.canonicalize().ok(), path, known, names, prefix: String::new() }];
    let sets_wait_online = top.get("wait_online").is_some();
    let (locals, uses, used_bytes, growth) = Default::default();
    let mut reader = Reader { workflow, locals, sets_wait_online, event, files, uses, used_bytes, growth };
    // Each side is a whole target by itself, so neither can reach out of its parentheses.
    narrow.map(str::parse::<Target>).transpose().map_err(|error| Error::Invalid(error.to_string()))?;
    reader.read_run_settings(&top)?;
    match top.get("stages") {
        Some(stages) => reader.read_staged(&top, stages, narrow)?,
        None => reader.read_plain(&top, narrow)?,
    }
    reader.check_whole(&top)?;
    Ok(reader)
}

impl Reader {
    /// The file that is being read, outside any stage or step.
    pub fn site(&self) -> Site<'_> {
        let Reader { workflow, files, event, used_bytes, .. } = self;
        Site { workflow, file: &files[files.len() - 1], step: None, stage: None, event: *event, used_bytes }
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
            declared_inputs: _,
            override_reason: _,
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
            steps: _,
            on_failure: _,
            always: _,
            hosts: _,
            // No file sets these.
            delay: _,
            after: _,
            event: _,
            requires: _,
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
