//! Reads the top of a workflow, and checks the texts that shape its run.

use std::fmt::Display;
use std::fs::File;
use std::io::Read as _;

use leasehand_model::exhaustive::{ExhaustiveStruct, FieldsMut};
use leasehand_model::expansion::{Growth, Scope};
use leasehand_model::limits::{MAX_STEPS, MAX_WINDOWS};
use leasehand_model::syntax::target::MAX_LIST_BYTES;
use leasehand_model::syntax::{Amount, Batches, Target, Window, check_lock_name, expand_lists};
use leasehand_model::template::Context;
use leasehand_model::{Content, Step, Timestamp, Workflow};

use super::draft::Local;
use super::fields::Fields;
use super::inputs::{self, Given};
use super::keys;
use super::yaml::Node;
use crate::{Error, Result};

/// A workflow as far as it has been read.
pub struct Reader {
    pub workflow: Workflow,
    pub locals: Vec<Local>,
    /// Whether the file sets `wait_online`, which has another default in a rule.
    pub sets_wait_online: bool,
    /// Whether an event will start it.
    pub event: bool,
    /// The inputs, which are all that is known before submission.
    pub known: Context,
}

pub fn read(node: &Node, given: Given<'_>, narrow: Option<&str>, event: bool) -> Result<Reader> {
    let top = Fields::new(node, keys::WORKFLOW)?;
    let mut workflow = Workflow::default();
    workflow.templates = true;
    workflow.inputs = inputs::resolve(node, top.get("inputs"), given)?;
    let known = Context::default().with_inputs(&workflow.inputs);
    let sets_wait_online = top.get("wait_online").is_some();
    let mut reader = Reader { workflow, locals: Vec::new(), sets_wait_online, event, known };
    reader.read_run_settings(&top)?;
    reader.read_steps(&top)?;
    reader.read_hosts(&top, narrow)?;
    reader.check_whole(&top)?;
    Ok(reader)
}

impl Reader {
    /// Reads the keys that concern the run as a whole.
    fn read_run_settings(&mut self, top: &Fields<'_>) -> Result<()> {
        // Checking a text borrows the workflow, so these are read before any field is set.
        let given_name = top.read("name", |node| self.early(node, node.word()?, |_| Ok::<_, Error>(())))?;
        let given_batch = top.read("batch", |node| self.early(node, &joined(node)?, str::parse::<Batches>))?;
        let given_failures = top.read("max_failures", |node| self.early(node, node.word()?, str::parse::<Amount>))?;
        let given_run_lock = top.read("run_lock", |node| self.early(node, node.word()?, check_lock_name))?;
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
            // `read`, `read_steps` and `read_hosts` set these.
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
            stages: _,
            rescue: _,
            rollback: _,
            budget: _,
            skip_offline: _,
            limit: _,
        } = self.workflow.fields_mut();
        *name = given_name.unwrap_or_default();
        *batch = given_batch.unwrap_or_default();
        *max_failures = given_failures.unwrap_or_default();
        *run_lock = given_run_lock.unwrap_or_default();
        top.set("priority", priority, Node::whole)?;
        top.set("expire", expire, Node::limit)?;
        top.set("run_timeout", timeout, Node::limit)?;
        top.set("wait_online", wait_online, Node::duration)?;
        top.set("not_during", not_during, windows)?;
        top.set("only_during", only_during, windows)
    }

    fn read_steps(&mut self, top: &Fields<'_>) -> Result<()> {
        let steps = top.require("steps", "[{run: [uptime]}]")?;
        if steps.list()?.is_empty() {
            return Err(steps.fault("a workflow needs at least one step, as in steps: [{run: [uptime]}]"));
        }
        type Section = fn(&mut Workflow) -> &mut Vec<Step>;
        let sections: [(_, Section); 3] =
            [("steps", |w| &mut w.steps), ("on_failure", |w| &mut w.on_failure), ("always", |w| &mut w.always)];
        let mut growth = Growth::default();
        for (key, section) in sections {
            for node in top.get(key).filter(|node| !node.is_null()).map(Node::list).transpose()?.unwrap_or_default() {
                let index = self.workflow.all_steps().count();
                if index == MAX_STEPS {
                    return Err(node.fault(format_args!("a workflow may have {MAX_STEPS} steps")));
                }
                let fields = Fields::new(node, keys::STEP)?;
                // The step's texts are checked against the workflow, which must by then show whether the step loops.
                let head = self.step_head(&fields)?;
                section(&mut self.workflow).push(head.clone());
                let (step, local) = self.step(head, index, &fields, top)?;
                node.blame(growth.add(text_bytes(&step)))?;
                section(&mut self.workflow).pop();
                section(&mut self.workflow).push(step);
                self.locals.extend(local);
            }
        }
        Ok(())
    }

    fn read_hosts(&mut self, top: &Fields<'_>, narrow: Option<&str>) -> Result<()> {
        let Some(narrow) = narrow else {
            self.workflow.hosts = self.target(top.require("hosts", "role=web")?)?;
            return Ok(());
        };
        // Each side is a whole target by itself, so neither can reach out of its parentheses.
        narrow.parse::<Target>().map_err(|error| Error::Invalid(error.to_string()))?;
        self.workflow.hosts = match top.read("hosts", |node| self.target(node))? {
            Some(own) if !own.eq_ignore_ascii_case("all") => format!("({own})&({narrow})"),
            _ => narrow.to_owned(),
        };
        Ok(())
    }

    /// Asks the controller's own checks about what concerns several keys at once.
    fn check_whole(&self, top: &Fields<'_>) -> Result<()> {
        let mut step = Step::exec(["true"]);
        step.any = self.workflow.steps.iter().all(|step| step.any);
        let mut probe = Workflow::new("all", step);
        if let Some(node) = top.get("batch") {
            probe.batch = "1".to_owned();
            node.blame(probe.admit(Timestamp::default()))?;
        }
        probe.not_during = self.workflow.not_during.clone();
        probe.only_during = self.workflow.only_during.clone();
        top.get("only_during").or(top.get("not_during")).unwrap_or(top.node).blame(probe.admit(Timestamp::default()))
    }

    /// A target, or a list of them, with each `@FILE` replaced by its names.
    pub fn target(&self, node: &Node) -> Result<String> {
        let text = joined(node)?;
        let expanded = expand_lists(&text, |path| {
            let (file, mut bytes) = (File::open(node.place.resolve(path)), Vec::new());
            let read = file.and_then(|file| file.take(MAX_LIST_BYTES as u64 + 1).read_to_end(&mut bytes));
            read.map(|_| bytes).map_err(|error| error.to_string())
        });
        let target = node.blame(expanded)?;
        node.blame(self.scope(None).check_text(&target))?;
        if self.known.meter().check(&target, &["inputs"]).is_ok() {
            node.blame(node.blame(self.known.render_target(&target))?.parse::<Target>())?;
        }
        Ok(target)
    }

    /// Checks a text that is expanded at submission and, unless it needs an event, what it will expand to.
    pub fn early<T, E: Display>(
        &self,
        node: &Node,
        text: &str,
        check: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<String> {
        node.blame(self.scope(None).check_text(text))?;
        if self.known.meter().check(text, &["inputs"]).is_ok() {
            node.blame(check(&node.blame(self.known.render(text))?))?;
        }
        Ok(text.to_owned())
    }

    pub fn scope(&self, step: Option<usize>) -> Scope<'_> {
        Scope {
            workflow: &self.workflow,
            step,
            stage: None,
            event: self.event,
            is_new: true,
            meter: self.known.meter(),
        }
    }
}

/// The bytes of what a loop, or a setting at the top of the file, can put into every step.
fn text_bytes(step: &Step) -> usize {
    let variables = step.env.iter().chain(&step.secrets).flat_map(|(name, value)| [name, value]);
    let texts = step.items.iter().chain(variables).chain(step.locks.iter().map(|lock| &lock.name));
    let stdin = if let Some(Content::Inline(bytes)) = &step.stdin { bytes.len() } else { 0 };
    stdin + step.cwd.len() + step.user.len() + texts.map(|text| text.len() + 2).sum::<usize>()
}

/// Text, or a list as text with commas.
fn joined(node: &Node) -> Result<String> {
    let words = node.one_or_many().iter().map(Node::word).collect::<Result<Vec<_>>>()?;
    if words.is_empty() { Err(node.fault("this list is empty")) } else { Ok(words.join(",")) }
}

fn windows(node: &Node) -> Result<Vec<String>> {
    if let Some(extra) = node.one_or_many().get(MAX_WINDOWS) {
        return Err(extra.fault(format_args!("a run may have {MAX_WINDOWS} windows of each kind")));
    }
    let window = |node: &Node| node.blame(node.word()?.parse::<Window>()).and(node.word().map(str::to_owned));
    node.one_or_many().iter().map(window).collect()
}
