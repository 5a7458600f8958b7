//! Checks a template against what it can see from where it stands, and gives it as the workflow will hold it.

use std::cell::Cell;
use std::fmt::Display;
use std::fs;
use std::io::Read as _;
use std::path::PathBuf;

use leasehand_types::expansion::Scope;
use leasehand_types::syntax::target::MAX_LIST_BYTES;
use leasehand_types::syntax::{Target, expand_lists};
use leasehand_types::template::Context;
use leasehand_types::template::substitute::{Access, substitute};
use leasehand_types::{Input, Workflow};

use super::names::Names;
use super::step::condition;
use super::workflow::Purpose;
use super::yaml::Node;
use crate::Result;

/// What `use` may bring into one workflow: each file as often as it is used, and what its templates grow by.
const MAX_USED_BYTES: usize = 8 << 20;

/// The workflow's own file, or one that it uses.
pub struct File {
    /// Its path, as messages give it and without links.
    pub path: PathBuf,
    pub real_path: Option<PathBuf>,
    /// Those of its inputs that are known before submission.
    pub known: Context,
    /// None if the workflow has no `use`, so that its templates stay as they are written.
    pub names: Option<Names>,
    /// What goes before the ids of its steps.
    pub prefix: String,
}

/// A running total against [`MAX_USED_BYTES`].
#[derive(Default)]
pub struct UsedBytes(Cell<usize>);

/// A place in a workflow that is being read.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub workflow: &'a Workflow,
    pub file: &'a File,
    /// The step's index among all steps.
    pub step: Option<usize>,
    /// The stage's index, for its own `when` and `hosts`.
    pub stage: Option<usize>,
    pub purpose: Purpose,
    /// The workflow's inputs that have no value yet.
    pub open: &'a [Input],
    pub used_bytes: &'a UsedBytes,
}

impl UsedBytes {
    pub fn add(&self, bytes: usize) -> Result<(), String> {
        self.0.set(self.0.get() + bytes);
        if self.0.get() > MAX_USED_BYTES {
            let limit = MAX_USED_BYTES >> 20;
            return Err(format!("the used files, each counted as often as it is used, pass the limit of {limit} MiB"));
        }
        Ok(())
    }
}

impl<'a> Site<'a> {
    /// Checks a text that is expanded for each job.
    pub fn late(&self, node: &Node, text: &str) -> Result<String> {
        let text = node.blame(self.translate(text, false))?;
        node.blame(self.scope().check_text(&text)).map(|()| text)
    }

    /// Checks a text that is expanded at submission and, unless it needs an event, what it will expand to.
    pub fn early<T, E: Display>(
        &self,
        node: &Node,
        text: &str,
        check: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<String> {
        let text = self.at_submission().late(node, text)?;
        if self.is_known(&text) {
            node.blame(check(&node.blame(self.file.known.render(&text))?))?;
        }
        Ok(text)
    }

    /// Expands a name that must be known as the file is read. There is none if it [lacks a value](Self::lacks_value).
    pub fn name(&self, node: &Node) -> Result<Option<String>> {
        let text = self.late(node, node.word()?)?;
        let Ok(paths) = self.file.known.meter().check(&text, &["inputs"]) else {
            return Err(node.fault("this name is fixed when the file is read, so it can use only inputs known by then"));
        };
        if self.lacks_value(node, &paths, "this name")? {
            return Ok(None);
        }
        node.blame(self.file.known.render(&text)).map(Some)
    }

    /// Whether a text that only the reader can expand, and that reads these paths, needs an input with no value. A check
    /// passes such a text over, and a runbook cannot have one.
    pub fn lacks_value(&self, node: &Node, paths: &[String], what: &str) -> Result<bool> {
        match self.first_open(paths) {
            Some(Input { name, .. }) if self.purpose == Purpose::Runbook => Err(node.fault(format_args!(
                "{what} is fixed when the runbook is added, so it cannot depend on the input `{name}`, which a caller \
                 gives; write a step with `when` for each value, or fix it beside `workflow`, as in inputs: {{{name}: VALUE}}"
            ))),
            found => Ok(found.is_some()),
        }
    }

    /// The first input with no value that one of these paths may read.
    pub fn first_open(&self, paths: &[String]) -> Option<&'a Input> {
        let mut of_inputs = paths.iter().map(|path| path.split('.')).filter_map(|mut parts| {
            (parts.next() == Some("inputs"))
                .then(|| parts.next().filter(|name| self.workflow.inputs.contains_key(*name)))
        });
        // A path that names no single input, as in `inputs[key]`, may read any.
        of_inputs.find_map(|name| self.open.iter().find(|input| name.is_none_or(|name| name == input.name)))
    }

    /// A `when`, which the caller checks.
    pub fn condition(&self, node: &Node) -> Result<String> {
        node.blame(self.translate(&condition(node)?, true))
    }

    /// The `when` of a wait. There `event` is the one that has come, which an input from a rule's event must not read.
    pub fn wait_condition(&self, node: &Node) -> Result<String> {
        let (written, when) = (condition(node)?, self.condition(node)?);
        let reads = |text: &str| {
            let mut count = 0;
            _ = substitute(text, true, |name, _| {
                count += usize::from(name == "event");
                Ok(None)
            });
            count
        };
        if reads(&when) > reads(&written) {
            return Err(
                node.fault("here `event` is the awaited one, so this cannot use an input from the rule's event")
            );
        }
        Ok(when)
    }

    /// A target, or a list of them, with each `@FILE` replaced by its names.
    pub fn target(&self, node: &Node) -> Result<String> {
        let expanded = expand_lists(&node.joined()?, |path| {
            let (file, mut bytes) = (fs::File::open(node.place.resolve(path)), Vec::new());
            let read = file.and_then(|file| file.take(MAX_LIST_BYTES as u64 + 1).read_to_end(&mut bytes));
            read.map(|_| bytes).map_err(|error| error.to_string())
        });
        let target = Site { step: None, ..*self }.late(node, &node.blame(expanded)?)?;
        if self.is_known(&target) {
            node.blame(node.blame(self.file.known.render_target(&target))?.parse::<Target>())?;
        }
        Ok(target)
    }

    /// A template or an expression in the terms of the whole workflow.
    pub fn translate(&self, text: &str, is_expression: bool) -> Result<String, String> {
        let translated = match &self.file.names {
            Some(names) => names.translate(text, is_expression)?,
            None => text.to_owned(),
        };
        self.used_bytes.add(translated.len().saturating_sub(text.len()))?;
        if !self.workflow.stages.is_empty() && self.step.or(self.stage).is_some() {
            // The scope checks `steps.a` by itself, but not `steps['a-b']`, which may also be in a stage out of sight.
            substitute(&translated, is_expression, |name, access| match (name, access) {
                ("steps", Access::Item(id)) => self.scope().check_step_id(id).map(|()| None).map_err(|e| e.to_string()),
                _ => Ok(None),
            })?;
        }
        Ok(translated)
    }

    /// Whether a translated text can be expanded now.
    pub fn is_known(&self, text: &str) -> bool {
        self.file.known.meter().check(text, &["inputs"]).is_ok_and(|paths| self.first_open(&paths).is_none())
    }

    /// The same file, seen as a text that is expanded at submission sees it.
    pub fn at_submission(&self) -> Site<'a> {
        Site { step: None, stage: None, ..*self }
    }

    pub fn scope(&self) -> Scope<'a> {
        let Site { workflow, file, step, stage, purpose, open: _, used_bytes: _ } = *self;
        let event = matches!(purpose, Purpose::Rule | Purpose::Check { event: true });
        Scope { workflow, step, stage, event, is_new: true, meter: file.known.meter() }
    }
}
