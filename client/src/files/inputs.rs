//! Gives each input that a workflow declares its value, from the caller or its default, or leaves it open.

use std::collections::BTreeMap;
use std::rc::Rc;

use leasehand_types::template::Context;
use leasehand_types::{Input, InputKind};
use serde_json::Value as Json;

use super::declaration;
use super::fields::nearest;
use super::place::{Text, quote};
use super::workflow::Purpose;
use super::yaml::{self, Entry, Node, Value};
use crate::{Error, Result};

/// Where values come from.
#[derive(Clone, Copy)]
pub enum Given<'a> {
    /// Texts, over the entries of a file of inputs.
    Texts(&'a [(String, String)], &'a [Entry]),
    /// The `inputs` of a schedule, a rule or a runbook.
    Entries(&'a [Entry]),
}

/// An input's value. Only a `use` step can give one that is not known yet.
pub enum Argument {
    Known(Json),
    /// An operand that will give it.
    Late(String),
    /// The same, where it is sure to give text.
    Joined(String),
    /// The whole value of an input that a runbook's caller will give.
    Open(Box<Input>),
}

/// The inputs that a file declares.
pub struct Inputs<'a> {
    all: Vec<Declared<'a>>,
}

/// One of them, with its value so far.
struct Declared<'a> {
    entry: &'a Entry,
    context: &'a Context,
    input: Input,
    value: Option<Argument>,
    /// The value is not its default.
    is_given: bool,
}

/// The inputs of a workflow's own file, in its order. Those with no value are open: they get one only later.
pub fn resolve(
    workflow: &Node,
    declared: Option<&Node>,
    given: Given<'_>,
    purpose: Purpose,
) -> Result<Vec<(Input, Option<Json>)>> {
    let context = Context::default();
    let mut inputs = Inputs::declare(declared, &context)?;
    match given {
        Given::Texts(texts, entries) => {
            let mut kept = entries.iter().filter(|entry| !texts.iter().any(|(name, _)| *name == *entry.key));
            kept.try_for_each(|entry| inputs.pass(entry, None, purpose))?;
            for (index, (name, text)) in texts.iter().enumerate() {
                if texts[..index].iter().any(|(earlier, _)| earlier == name) {
                    return Err(Error::Invalid(format!("the input {} is given twice", quote(name))));
                }
                let input = declared.unwrap_or(workflow).blame(inputs.find(name))?;
                let place = &input.entry.place;
                input
                    .give_text(text)
                    .map_err(|problem| place.fault(format_args!("input {}: {problem}", quote(name))))?;
            }
        }
        Given::Entries(entries) => {
            entries.iter().try_for_each(|entry| inputs.named_by(entry)?.give_node(&entry.node))?
        }
    }
    let settle = |Declared { entry, input, value, is_given, context: _ }: Declared<'_>| match (value, purpose) {
        (_, Purpose::Runbook) if !is_given => {
            input.check_sizes().map_err(|problem| entry.place.fault(problem)).map(|()| (input, None))
        }
        (Some(Argument::Known(value)), _) => Ok((input, Some(value))),
        (_, Purpose::Check { .. }) => Ok((input, None)),
        _ => Err(entry.place.fault(missing(
            &input,
            &match given {
                Given::Texts(..) => format!("give it with --input {}=VALUE", input.name),
                Given::Entries(_) => format!("give it beside `workflow`, as in inputs: {{{}: VALUE}}", input.name),
            },
        ))),
    };
    inputs.all.into_iter().map(settle).collect()
}

/// The entries of a map as texts, for a controller to read as a runbook's inputs. A list or a map becomes JSON, and
/// null gives no value.
pub fn texts(entries: &[Entry]) -> Result<BTreeMap<String, String>> {
    let text = |Entry { key, node, .. }: &Entry| match &node.value {
        Value::Scalar { text, .. } => Ok((key.to_string(), text.to_string())),
        _ => Ok((key.to_string(), declaration::value(InputKind::Any, node)?.to_string())),
    };
    entries.iter().filter(|entry| !entry.node.is_null()).map(text).collect()
}

impl<'a> Inputs<'a> {
    /// Patterns are matched on the budget of `context`.
    pub fn declare(declared: Option<&'a Node>, context: &'a Context) -> Result<Inputs<'a>> {
        let entries = declared.filter(|node| !node.is_null()).map(Node::entries).transpose()?.unwrap_or_default();
        if let Some(entry) = entries.get(Input::MAX_COUNT) {
            return Err(entry.place.fault(format_args!("a workflow may have {} inputs", Input::MAX_COUNT)));
        }
        let declare = |entry| {
            let input = declaration::read(entry, context)?;
            let default = input.default.as_deref().and_then(|text| serde_json::from_str(text).ok());
            let value = default.or_else(|| input.may_be_empty().then(|| input.kind.empty())).map(Argument::Known);
            Ok(Declared { entry, context, input, value, is_given: false })
        };
        Ok(Inputs { all: entries.iter().map(declare).collect::<Result<_>>()? })
    }

    /// Takes an entry as it is written, or else the `argument` that its templates come to. Null gives no value.
    pub fn pass(&mut self, entry: &Entry, argument: Option<Argument>, purpose: Purpose) -> Result<()> {
        let input = self.named_by(entry)?;
        match argument {
            None if entry.node.is_null() => Ok(()),
            None => input.give_node(&entry.node),
            Some(argument) => {
                let given = input.give_argument(argument, &entry.node.value, purpose);
                given.map_err(|problem| entry.node.fault(format_args!("input {}: {problem}", quote(&entry.key))))
            }
        }
    }

    /// Each input with its value, for the `use` step at `node`.
    pub fn arguments(self, node: &Node) -> Result<Vec<(Input, Argument)>> {
        let argument = |Declared { input, value, .. }: Declared<'_>| match value {
            Some(value) => Ok((input, value)),
            None => {
                let remedy = format!("give it beside `use`, as in inputs: {{{}: VALUE}}", input.name);
                Err(node.fault(missing(&input, &remedy)))
            }
        };
        self.all.into_iter().map(argument).collect()
    }

    fn named_by(&mut self, entry: &Entry) -> Result<&mut Declared<'a>> {
        self.find(&entry.key).map_err(|problem| entry.place.fault(problem))
    }

    fn find(&mut self, name: &str) -> Result<&mut Declared<'a>, String> {
        if let Some(index) = self.all.iter().position(|declared| declared.input.name == name) {
            return Ok(&mut self.all[index]);
        }
        let names: Vec<&str> = self.all.iter().map(|declared| &*declared.input.name).collect();
        let hint = match nearest(name, names.iter().copied()) {
            Some(near) => format!("did you mean `{near}`?"),
            None if names.is_empty() => "declare it, as in inputs: {version: {required: true}}".to_owned(),
            None => format!("it has {}", quote(&names.join(", "))),
        };
        Err(format!("the workflow has no input {}; {hint}", quote(name)))
    }
}

impl Declared<'_> {
    fn give_text(&mut self, text: &str) -> Result<(), String> {
        self.input.check_given(text)?;
        let kind = self.input.kind;
        // The model's parser must stand up to a runbook's callers, and so takes no anchors. A whole file may have some.
        let as_file = || {
            let root = yaml::parse(Rc::new(Text { path: Default::default(), body: text.to_owned() })).ok()?;
            declaration::value(kind, &root).ok().filter(|_| matches!(kind, InputKind::List | InputKind::Map))
        };
        self.set(kind.parse(text).or_else(|problem| as_file().ok_or(problem))?)
    }

    fn give_node(&mut self, node: &Node) -> Result<()> {
        if let Value::Scalar { text, .. } = &node.value {
            node.blame(self.input.check_given(text))?;
        }
        let value = declaration::value(self.input.kind, node)?;
        node.blame(self.set(value))
    }

    /// `written` is what gave the argument.
    fn give_argument(&mut self, argument: Argument, written: &Value, purpose: Purpose) -> Result<(), String> {
        use InputKind as Kind;
        let mismatch = |kind: Kind| Err(format!("it has the type {kind}, and this value does not"));
        let is_checked = matches!(purpose, Purpose::Check { .. })
            || matches!(&argument, Argument::Open(outer) if self.is_satisfied_by(outer));
        let (operand, shape) = match (argument, self.input.kind) {
            (Argument::Known(Json::String(text)), Kind::Any) => {
                return self.input.check_given(&text).and_then(|()| self.set(text.into()));
            }
            // That is what the caller's own optional number is when it is not given.
            (Argument::Known(Json::String(text)), _) if text.is_empty() && self.input.may_be_empty() => return Ok(()),
            (Argument::Known(Json::String(text)), _) => return self.give_text(&text),
            (Argument::Known(value), Kind::Any)
            | (Argument::Known(value @ Json::Array(_)), Kind::List)
            | (Argument::Known(value @ Json::Object(_)), Kind::Map) => return self.set(value),
            (Argument::Known(value @ (Json::Number(_) | Json::Bool(_))), _) => {
                return self.give_text(&value.to_string());
            }
            (Argument::Known(_), kind) => return mismatch(kind),
            (Argument::Joined(operand), _) => (operand, Kind::String),
            (Argument::Open(outer), kind) => {
                let is_exact = outer.kind == kind || matches!(outer.kind, Kind::List | Kind::Map);
                (format!("inputs.{}", outer.name), if is_exact { outer.kind } else { Kind::Any })
            }
            (Argument::Late(operand), _) => match written {
                Value::List(_) => (operand, Kind::List),
                Value::Map(_) => (operand, Kind::Map),
                Value::Scalar { .. } | Value::Empty => (operand, Kind::Any),
            },
        };
        if let Some(limit) = self.first_limit().filter(|_| !is_checked) {
            let remedy = match purpose {
                Purpose::Runbook => "; give the runbook an input with the same limits, and pass that by itself",
                _ => "",
            };
            return Err(format!(
                "it has {limit}, which is checked as the file is read, and this is known only later{remedy}"
            ));
        }
        self.value = Some(Argument::Late(match (self.input.kind, shape) {
            // Outputs and facts are text. These fail the job if the text is not what the type says.
            (Kind::Number, Kind::Any | Kind::String) => format!("({operand} | string | from_json + 0)"),
            (Kind::Boolean, Kind::Any | Kind::String) => format!("({operand} | bool)"),
            (Kind::Host, Kind::String) => operand,
            (kind, shape) if kind == shape || kind == Kind::Any || shape == Kind::Any => operand,
            (kind, _) => return mismatch(kind),
        }));
        Ok(())
    }

    /// A limit that can be checked only on a known value.
    fn first_limit(&self) -> Option<&'static str> {
        let input = &self.input;
        let limits = [
            (!input.pattern.is_empty(), "a `pattern`"),
            (!input.choices.is_empty(), "a list of `choices`"),
            (input.min.is_some() || input.max.is_some(), "a range"),
            (input.kind == InputKind::Host, "the type host"),
        ];
        limits.into_iter().find_map(|(has, limit)| has.then_some(limit))
    }

    /// Whether each value that a controller accepts for a runbook's input is sure to keep to this one's limits.
    fn is_satisfied_by(&self, outer: &Input) -> bool {
        let inner = &self.input;
        let is_accepted = |choice: &String| {
            let Ok(choice) = serde_json::from_str::<Json>(choice) else { return false };
            let value = if outer.kind == InputKind::List { Json::Array(vec![choice]) } else { choice };
            inner.accept(value.clone(), self.context).is_ok_and(|accepted| accepted == value)
        };
        let has_same_limits = inner.choices.is_empty()
            && (inner.pattern.is_empty() || inner.pattern == outer.pattern)
            && (inner.min.is_none() || inner.min == outer.min)
            && (inner.max.is_none() || inner.max == outer.max)
            && (inner.kind != InputKind::Host || outer.kind == InputKind::Host);
        (inner.may_be_empty() || !outer.may_be_empty())
            && (inner.within.is_empty() || inner.within == outer.within)
            && (has_same_limits || (!outer.choices.is_empty() && outer.choices.iter().all(is_accepted)))
    }

    fn set(&mut self, value: Json) -> Result<(), String> {
        self.value = Some(Argument::Known(self.input.accept(value, self.context)?));
        self.is_given = true;
        Ok(())
    }
}

fn missing(input: &Input, remedy: &str) -> String {
    let about = if input.description.is_empty() { String::new() } else { format!(" ({})", input.description) };
    format!("the input `{}`{about} is required; {remedy}", input.name)
}
