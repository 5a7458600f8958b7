//! Gives each input that a workflow declares its value, from the caller or its default.

use std::collections::BTreeMap;
use std::rc::Rc;

use leasehand_model::template::Context;
use serde_json::Value as Json;

use super::fields::{Fields, nearest};
use super::keys;
use super::names::is_identifier;
use super::pattern::Pattern;
use super::place::{Text, quote};
use super::value::{boolean, typed};
use super::yaml::{self, Entry, Node, Value};
use crate::{Error, Result};

const MAX_INPUTS: usize = 1_000;

/// Where values come from.
#[derive(Clone, Copy)]
pub enum Given<'a> {
    /// Texts, over the entries of a file of inputs.
    Texts(&'a [(String, String)], &'a [Entry]),
    /// The `inputs` of a schedule or rule.
    Entries(&'a [Entry]),
}

/// An input's value. Only a `use` step can give one that is not known yet.
pub enum Argument {
    Known(Json),
    /// An operand that will give it.
    Late(String),
    /// The same, where it is sure to give text.
    Joined(String),
}

/// The inputs that a file declares.
pub struct Inputs<'a>(Vec<Input<'a>>);

#[derive(Clone, Copy, PartialEq)]
enum Type {
    /// Text, or the number or boolean that is written exactly so.
    Any,
    String,
    Number,
    Boolean,
    List,
    Map,
}

struct Input<'a> {
    entry: &'a Entry,
    kind: Type,
    description: &'a str,
    pattern: Option<Pattern<'a>>,
    required: bool,
    /// It is optional and has no default, so it may be empty whatever its pattern.
    may_be_empty: bool,
    value: Option<Argument>,
}

/// Each input's value as JSON text.
pub fn resolve(workflow: &Node, declared: Option<&Node>, given: Given<'_>) -> Result<BTreeMap<String, String>> {
    let context = Context::default();
    let mut inputs = Inputs::declare(declared, &context)?;
    match given {
        Given::Texts(texts, entries) => {
            let mut kept = entries.iter().filter(|entry| !texts.iter().any(|(name, _)| *name == *entry.key));
            kept.try_for_each(|entry| inputs.pass(entry, None))?;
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
    let value = |input: &Input<'_>| {
        let name = &input.entry.key;
        if let Some(Argument::Known(value)) = &input.value {
            return Ok((name.to_string(), value.to_string()));
        }
        Err(input.entry.place.fault(input.missing(&match given {
            Given::Texts(..) => format!("give it with --input {name}=VALUE"),
            Given::Entries(_) => format!("give it beside `workflow`, as in inputs: {{{name}: VALUE}}"),
        })))
    };
    inputs.0.iter().map(value).collect()
}

impl<'a> Inputs<'a> {
    /// Patterns are matched on the budget of `context`.
    pub fn declare(declared: Option<&'a Node>, context: &'a Context) -> Result<Inputs<'a>> {
        let entries = declared.filter(|node| !node.is_null()).map(Node::entries).transpose()?.unwrap_or_default();
        if let Some(entry) = entries.get(MAX_INPUTS) {
            return Err(entry.place.fault(format_args!("a workflow may have {MAX_INPUTS} inputs")));
        }
        entries.iter().map(|entry| Input::declare(entry, context)).collect::<Result<_>>().map(Inputs)
    }

    /// Takes an entry as it is written, or else the `argument` that its templates come to. Null gives no value.
    pub fn pass(&mut self, entry: &Entry, argument: Option<Argument>) -> Result<()> {
        let input = self.named_by(entry)?;
        match argument {
            None if entry.node.is_null() => Ok(()),
            None => input.give_node(&entry.node),
            Some(argument) => {
                let given = input.give_argument(argument, &entry.node.value);
                given.map_err(|problem| entry.node.fault(format_args!("input {}: {problem}", quote(&entry.key))))
            }
        }
    }

    /// Each input's value, for the `use` step at `node`.
    pub fn arguments(self, node: &Node) -> Result<BTreeMap<String, Argument>> {
        let argument = |mut input: Input<'_>| {
            let name = &input.entry.key;
            let value = input.value.take().ok_or_else(|| {
                node.fault(input.missing(&format!("give it beside `use`, as in inputs: {{{name}: VALUE}}")))
            })?;
            Ok((name.to_string(), value))
        };
        self.0.into_iter().map(argument).collect()
    }

    fn named_by(&mut self, entry: &Entry) -> Result<&mut Input<'a>> {
        self.find(&entry.key).map_err(|problem| entry.place.fault(problem))
    }

    fn find(&mut self, name: &str) -> Result<&mut Input<'a>, String> {
        if let Some(index) = self.0.iter().position(|input| &*input.entry.key == name) {
            return Ok(&mut self.0[index]);
        }
        let names: Vec<&str> = self.0.iter().map(|input| &*input.entry.key).collect();
        let hint = match nearest(name, names.iter().copied()) {
            Some(near) => format!("did you mean `{near}`?"),
            None if names.is_empty() => "declare it, as in inputs: {version: {required: true}}".to_owned(),
            None => format!("it has {}", quote(&names.join(", "))),
        };
        Err(format!("the workflow has no input {}; {hint}", quote(name)))
    }
}

impl<'a> Input<'a> {
    fn declare(entry: &'a Entry, context: &'a Context) -> Result<Input<'a>> {
        if !is_identifier(&entry.key) {
            let problem = "cannot name an input; use letters, digits and `_`, as in `app_version`";
            return Err(entry.place.fault(format_args!("{} {problem}", quote(&entry.key))));
        }
        let (mut kind, mut description, mut required, mut pattern) = (None, "", None, None);
        let mut default = Some(&entry.node).filter(|node| !node.is_null());
        if let Value::Map(_) = entry.node.value {
            let fields = Fields::new(&entry.node, keys::INPUT)?;
            kind = fields.read("type", Type::named)?;
            default = fields.get("default");
            fields.set("description", &mut description, Node::text)?;
            required = fields.read("required", Node::flag)?;
            pattern = fields.get("pattern");
        }
        if let (Some(true), Some(default)) = (required, default) {
            return Err(default.fault("a required input would never use its default; give one of the two"));
        }
        let kind = kind.unwrap_or_else(|| default.map_or(Type::Any, Type::of));
        if let Some(node) = pattern.filter(|_| kind == Type::Map) {
            return Err(node.fault("a map cannot have a `pattern`; text, a number or a list of them can"));
        }
        let pattern = pattern.map(|node| Pattern::read(node, context)).transpose()?;
        let required = default.is_none() && required != Some(false);
        let default = default.filter(|node| !node.is_null());
        let may_be_empty = !required && default.is_none();
        let value = may_be_empty.then(|| Argument::Known(kind.empty()));
        let mut input = Input { entry, kind, description, pattern, required, may_be_empty, value };
        default.map_or(Ok(()), |node| input.give_node(node)).map(|()| input)
    }

    fn give_text(&mut self, text: &str) -> Result<(), String> {
        self.check_given(text)?;
        self.set(self.kind.parse(text)?)
    }

    fn give_node(&mut self, node: &Node) -> Result<()> {
        if let Value::Scalar { text, .. } = &node.value {
            node.blame(self.check_given(text))?;
        }
        let value = self.kind.read(node)?;
        node.blame(self.set(value))
    }

    /// `written` is what gave the argument.
    fn give_argument(&mut self, argument: Argument, written: &Value) -> Result<(), String> {
        let mismatch = |kind: Type| Err(format!("it has the type {}, and this value does not", kind.name()));
        let (operand, shape) = match (argument, self.kind) {
            (Argument::Known(Json::String(text)), Type::Any) => {
                return self.check_given(&text).and_then(|()| self.set(text.into()));
            }
            // That is what the caller's own optional number is when it is not given.
            (Argument::Known(Json::String(text)), _) if text.is_empty() && self.may_be_empty => return Ok(()),
            (Argument::Known(Json::String(text)), _) => return self.give_text(&text),
            (Argument::Known(value), Type::Any)
            | (Argument::Known(value @ Json::Array(_)), Type::List)
            | (Argument::Known(value @ Json::Object(_)), Type::Map) => return self.set(value),
            (Argument::Known(value @ (Json::Number(_) | Json::Bool(_))), _) => {
                return self.give_text(&value.to_string());
            }
            (Argument::Known(_), kind) => return mismatch(kind),
            (Argument::Joined(operand), _) => (operand, Type::String),
            (Argument::Late(operand), _) => match written {
                Value::List(_) => (operand, Type::List),
                Value::Map(_) => (operand, Type::Map),
                Value::Scalar { .. } | Value::Empty => (operand, Type::Any),
            },
        };
        if self.pattern.is_some() {
            return Err("it has a `pattern`, which is checked as the file is read, and this is known only later".into());
        }
        self.value = Some(Argument::Late(match (self.kind, shape) {
            // Outputs and facts are text. These fail the job if the text is not what the type says.
            (Type::Number, Type::Any | Type::String) => format!("({operand} | string | from_json + 0)"),
            (Type::Boolean, Type::Any | Type::String) => format!("({operand} | bool)"),
            (kind, shape) if kind == shape || kind == Type::Any || shape == Type::Any => operand,
            (kind, _) => return mismatch(kind),
        }));
        Ok(())
    }

    fn set(&mut self, value: Json) -> Result<(), String> {
        if let Some(pattern) = self.pattern.as_ref().filter(|_| !(self.may_be_empty && value == "")) {
            pattern.check(&value)?;
        }
        self.value = Some(Argument::Known(value));
        Ok(())
    }

    /// Empty text is what an unset shell variable comes to.
    fn check_given(&self, text: &str) -> Result<(), String> {
        if self.required && text.trim().is_empty() {
            return Err("it is required, and its value is empty; `required: false` allows that".to_owned());
        }
        Ok(())
    }

    fn missing(&self, remedy: &str) -> String {
        let about = if self.description.is_empty() { String::new() } else { format!(" ({})", self.description) };
        format!("the input `{}`{about} is required; {remedy}", self.entry.key)
    }
}

impl Type {
    const NAMED: [(&str, Type); 5] = [
        ("string", Type::String),
        ("number", Type::Number),
        ("boolean", Type::Boolean),
        ("list", Type::List),
        ("map", Type::Map),
    ];

    fn named(node: &Node) -> Result<Type> {
        let word = node.word()?;
        let found = Type::NAMED.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(word));
        found.map(|(_, kind)| kind).ok_or_else(|| node.fault("a type is one of string, number, boolean, list, map"))
    }

    fn name(self) -> &'static str {
        Type::NAMED.into_iter().find(|(_, kind)| *kind == self).map_or("any", |(name, _)| name)
    }

    /// The value of an optional input that is not given.
    fn empty(self) -> Json {
        match self {
            Type::Any | Type::String | Type::Number => "".into(),
            Type::Boolean => false.into(),
            Type::List => Json::Array(Vec::new()),
            Type::Map => Json::Object(Default::default()),
        }
    }

    /// A default that looks like a number may be a version, so it leaves the type open.
    fn of(default: &Node) -> Type {
        match &default.value {
            Value::List(_) => Type::List,
            Value::Map(_) => Type::Map,
            Value::Scalar { plain: false, .. } => Type::String,
            Value::Scalar { text, .. } if ["true", "false"].contains(&&*text.to_ascii_lowercase()) => Type::Boolean,
            _ => Type::Any,
        }
    }

    fn read(self, node: &Node) -> Result<Json> {
        match self {
            Type::Any => {}
            Type::List => _ = node.list()?,
            Type::Map => _ = node.entries()?,
            _ => return node.blame(self.parse(node.text()?)),
        }
        node.json(&|_, text| Ok(text.to_owned()))
    }

    fn parse(self, text: &str) -> Result<Json, String> {
        let scalar = |text: &str| typed(text).unwrap_or_else(|| text.into());
        let (value, wanted) = match self {
            Type::Any => return Ok(scalar(text)),
            Type::String => return Ok(text.into()),
            Type::Number => (serde_json::from_str(text).ok().filter(Json::is_number), "a number, such as 3"),
            Type::Boolean => (boolean(text).map(Json::Bool), "`true` or `false`"),
            Type::List if !text.trim_start().starts_with('[') => {
                return Ok(text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(scalar).collect());
            }
            Type::List => (self.parse_yaml(text), "a list, such as [a, b]"),
            Type::Map => (self.parse_yaml(text), "a map, such as {a: 1}"),
        };
        value.ok_or_else(|| format!("{} is not {wanted}", quote(text)))
    }

    fn parse_yaml(self, text: &str) -> Option<Json> {
        self.read(&yaml::parse(Rc::new(Text { path: Default::default(), body: text.to_owned() })).ok()?).ok()
    }
}
