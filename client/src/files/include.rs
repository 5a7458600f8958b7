//! Reads a `use` step, and puts the steps of the file that it names in its place.
//!
//! A value that is known now becomes one of the workflow's inputs, under a name of its own, so its text is never taken
//! for a template. One that is known only later stays the caller's expression, and is written into the used templates.
//! There the controller still sees that it comes from an event, a host or a runbook's caller.

use std::collections::BTreeMap;
use std::path::PathBuf;

use leasehand_types::syntax::check_name;
use leasehand_types::template::is_template;
use leasehand_types::template::substitute::{list_of, literal, map_of, operands};
use leasehand_types::{Input, Step};
use serde_json::Value as Json;

use super::fields::Fields;
use super::inputs::{Argument, Inputs};
use super::keys;
use super::list::{Defaults, Enclosing, List, required_steps};
use super::names::Names;
use super::site::{File, Site};
use super::workflow::{Purpose, Reader, add_known_input};
use super::yaml::{self, Entry, Node, Value};
use crate::{Error, Result};

/// Files that are used within each other.
const MAX_DEPTH: usize = 8;

/// What a `use` step says, in the terms of the whole workflow.
struct Call<'a> {
    path: PathBuf,
    prefix: String,
    when: Option<(&'a Node, String)>,
    arguments: Vec<(&'a Entry, Option<Argument>)>,
}

impl Reader {
    pub fn read_use(&mut self, list: List, path: &Node, step: &Fields<'_>, defaults: &[Defaults<'_>]) -> Result<()> {
        step.only(keys::BESIDE_USE, |key| format!("`{key}` does not go with `use`; put it in the used file"))?;
        // The step's texts see what a step in its place would see.
        let index = self.workflow.all_steps().count();
        self.list(list).push(Step::default());
        let call = Site { step: Some(index), ..self.site() }.read_call(path, step)?;
        self.list(list).pop();
        // Only a check goes on without knowing the file. A stand-in keeps the list of steps from being empty.
        let Some(call) = call else {
            self.list(list).push(Step::exec(["true"]));
            return Ok(());
        };

        let real_path = self.check_nesting(path, &call.path)?;
        let used_here = |error| match error {
            Error::Invalid(message) => Error::Invalid(format!("{message}\n  used at {}", path.place)),
            other => other,
        };
        let root = yaml::load(&call.path).map_err(used_here)?;
        path.blame(self.used_bytes.add(root.place.text.body.len().max(root.expanded_bytes())))?;
        let top = used_top(&root).map_err(used_here)?;
        let context = self.files[0].known.clone();
        let mut inputs = Inputs::declare(top.get("inputs"), &context).map_err(used_here)?;
        call.arguments.into_iter().try_for_each(|(entry, argument)| inputs.pass(entry, argument, self.purpose))?;
        let values = inputs.arguments(path)?;
        let (names, known) = self.add_inputs(path, values)?;
        let known = context.with_inputs(&known);
        let file = self.files.len();
        self.locals.included.push(call.path.clone());
        self.files.push(File {
            path: call.path,
            real_path: Some(real_path),
            known,
            names: Some(names),
            prefix: call.prefix,
        });
        let inner = [
            Defaults { fields: step, file: file - 1, kind: Enclosing::Use(call.when) },
            Defaults { fields: &top, file, kind: Enclosing::Steps },
        ];
        let read = required_steps(&top).and_then(|steps| self.read_steps(list, steps, &[defaults, &inner].concat()));
        self.files.pop();
        read.map_err(used_here)
    }

    /// Refuses a file that is open already, or one too many. Gives its path without links.
    fn check_nesting(&self, node: &Node, path: &std::path::Path) -> Result<PathBuf> {
        let unreadable = |cause: &dyn std::fmt::Display| {
            node.fault(format_args!("cannot read {}: {cause}; the path is relative to this file", path.display()))
        };
        let real_path = path.canonicalize().map_err(|cause| unreadable(&cause))?;
        if !real_path.is_file() {
            return Err(unreadable(&"it is not a file"));
        }
        let chain = |from: usize| {
            let paths = self.files[from..].iter().map(|file| file.path.as_path()).chain([path]);
            Vec::from_iter(paths.map(|path| path.display().to_string())).join(" -> ")
        };
        if let Some(first) = self.files.iter().position(|file| file.real_path.as_ref() == Some(&real_path)) {
            return Err(node.fault(format_args!("`use` makes a cycle: {}", chain(first))));
        }
        if self.files.len() > MAX_DEPTH {
            return Err(node.fault(format_args!("`use` is nested deeper than the limit of {MAX_DEPTH}: {}", chain(0))));
        }
        Ok(real_path)
    }

    /// Adds the known values to the workflow's inputs. Gives the used file's names, and the entries that they refer to.
    fn add_inputs(&mut self, node: &Node, values: Vec<(Input, Argument)>) -> Result<(Names, BTreeMap<String, String>)> {
        // The used file may read the steps before it, by the ids that its caller knows.
        let steps = self.site().file.names.as_ref().map(|names| names.steps.clone()).unwrap_or_default();
        let (mut names, mut known) = (Names { inputs: BTreeMap::new(), steps }, BTreeMap::new());
        self.uses += 1;
        for (mut input, value) in values {
            let name = input.name.clone();
            let operand = match value {
                Argument::Known(value) => {
                    let (mut entry, text) = (format!("_use{}_{name}", self.uses), value.to_string());
                    while self.workflow.inputs.contains_key(&entry) {
                        entry.push('_');
                    }
                    node.blame(self.growth.add(entry.len() + text.len()))?;
                    input.name.clone_from(&entry);
                    add_known_input(&mut self.workflow, input, &value, self.purpose);
                    known.insert(entry.clone(), text);
                    format!("inputs.{entry}")
                }
                late => late.operand(),
            };
            names.inputs.insert(name, operand);
        }
        Ok((names, known))
    }
}

impl Site<'_> {
    fn read_call<'a>(&self, path: &Node, step: &Fields<'a>) -> Result<Option<Call<'a>>> {
        let mut prefix = self.file.prefix.clone();
        if let Some(id) = step.get("id") {
            id.blame(check_name("step", id.word()?))?;
            prefix = format!("{prefix}{}_", id.word()?);
        }
        let when = step.read("when", |node| {
            let when = self.condition(node)?;
            node.blame(self.scope().check_condition(&when)).map(|()| (node, when))
        })?;
        let entries = step.get("inputs").filter(|node| !node.is_null()).map(Node::entries).transpose()?;
        let argument = |entry: &'a Entry| {
            let node = Some(&entry.node).filter(|node| has_template(node));
            Ok((entry, node.map(|node| self.argument(node)).transpose()?))
        };
        let arguments = entries.unwrap_or_default().iter().map(argument).collect::<Result<_>>()?;
        Ok(self.name(path)?.map(|name| Call { path: path.place.resolve(&name), prefix, when, arguments }))
    }

    /// The value of a node that may hold templates, or else an operand that will give it.
    pub fn argument(&self, node: &Node) -> Result<Argument> {
        let all =
            |nodes: &mut dyn Iterator<Item = &Node>| nodes.map(|node| self.argument(node)).collect::<Result<Vec<_>>>();
        let known = |parts: &[Argument]| parts.iter().map(|part| part.known().cloned()).collect::<Option<Vec<_>>>();
        Ok(match &node.value {
            Value::Scalar { text, .. } if is_template(text) => self.template_argument(node, text)?,
            Value::Scalar { .. } | Value::Empty => Argument::Known(node.json(&|_, text| Ok(text.to_owned()))?),
            Value::List(nodes) => {
                let items = all(&mut nodes.iter())?;
                known(&items).map_or_else(
                    || Argument::Late(list_of(items.iter().map(Argument::operand))),
                    |items| Argument::Known(items.into()),
                )
            }
            Value::Map(entries) => {
                let values = all(&mut entries.iter().map(|entry| &entry.node))?;
                let keys = || entries.iter().map(|entry| &*entry.key);
                known(&values).map_or_else(
                    || Argument::Late(map_of(keys().zip(values.iter().map(Argument::operand)))),
                    |values| Argument::Known(keys().zip(values).collect()),
                )
            }
        })
    }

    /// One tag alone gives its value, which may be a list or a number. Anything else gives text.
    fn template_argument(&self, node: &Node, text: &str) -> Result<Argument> {
        let text = self.late(node, text)?;
        let operands = operands(&text);
        if self.is_known(&text) {
            let value = node.blame(match operands.as_deref() {
                Some([only]) => self.file.known.evaluate(only),
                _ => self.file.known.render(&text).map(Json::String),
            })?;
            return node.blame(self.used_bytes.add(value.to_string().len())).map(|()| Argument::Known(value));
        }
        match operands.as_deref() {
            Some([only]) => {
                Ok(match self.open.iter().find(|input| only.strip_prefix("inputs.") == Some(input.name.as_str())) {
                    Some(input) => Argument::Open(Box::new(input.clone())),
                    None => Argument::Late(only.clone()),
                })
            }
            Some(several) => {
                let texts = several.iter().map(|operand| self.as_text(node, operand)).collect::<Result<Vec<_>>>()?;
                Ok(Argument::Joined(format!("({})", texts.join(" ~ "))))
            }
            // Once its inputs have values, the text will be known. Until then, any operand that reads them will do.
            None if matches!(self.purpose, Purpose::Check { .. })
                && self.file.known.meter().check(&text, &["inputs"]).is_ok() =>
            {
                Ok(Argument::Late("inputs".to_owned()))
            }
            None => Err(node.fault(
                "a value that is known only later cannot have `{% %}` tags; write one expression, as in \
                 \"{{ 'a' if host.labels.b else 'c' }}\"",
            )),
        }
    }

    /// An operand for `~`. That writes `True` and `None` where a tag writes JSON, so other values are made text first.
    fn as_text(&self, node: &Node, operand: &str) -> Result<String> {
        let tag = format!("{{{{ {operand} }}}}");
        if self.is_known(&tag) {
            let text = node.blame(self.file.known.render(&tag))?;
            return node.blame(self.used_bytes.add(text.len())).map(|()| literal(&text.into()));
        }
        // What a filter gives is left alone, since `quote` counts only where nothing follows it.
        let is_kept = operand == "host.name" || operand.contains(".outputs.") || operand.contains('|');
        Ok(if is_kept {
            operand.to_owned()
        } else {
            format!("({operand} if {operand} is string else {operand} | tojson)")
        })
    }
}

impl Argument {
    pub fn known(&self) -> Option<&Json> {
        if let Argument::Known(value) = self { Some(value) } else { None }
    }

    pub fn operand(&self) -> String {
        match self {
            Argument::Known(value) => literal(value),
            Argument::Late(operand) | Argument::Joined(operand) => operand.clone(),
            Argument::Open(input) => format!("inputs.{}", input.name),
        }
    }
}

/// Whether a workflow's file may have a `use` step.
pub fn may_use(top: &Fields<'_>) -> bool {
    let is_use = |entry: &Entry| entry.key.trim().eq_ignore_ascii_case("use");
    let has_use = |list: &Node| {
        let steps = list.list().unwrap_or_default();
        steps.iter().any(|step| step.entries().is_ok_and(|entries| entries.iter().any(is_use)))
    };
    let holds_use = |holder: &Fields<'_>| holder.nodes().any(has_use);
    let stages = top.get("stages").map(Node::one_or_many).unwrap_or_default();
    holds_use(top) || stages.iter().any(|stage| Fields::new(stage, keys::STAGE).is_ok_and(|stage| holds_use(&stage)))
}

pub fn has_template(node: &Node) -> bool {
    match &node.value {
        Value::Empty => false,
        Value::Scalar { text, .. } => is_template(text),
        Value::List(nodes) => nodes.iter().any(has_template),
        Value::Map(entries) => entries.iter().any(|entry| has_template(&entry.node)),
    }
}

/// The top of a used file, which may have nothing that would be lost.
fn used_top(root: &Node) -> Result<Fields<'_>> {
    let top = Fields::new(root, keys::WORKFLOW)?;
    top.only(keys::OF_USED_FILE, |key| {
        format!("`use` takes only a file's steps, so its `{key}` would be lost; move it to the file that uses this one")
    })?;
    Ok(top)
}
