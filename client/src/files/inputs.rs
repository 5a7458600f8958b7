//! Gives each input that a workflow declares its value, from the caller or its default.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::Value as Json;

use super::fields::{Fields, nearest};
use super::keys;
use super::place::{Text, quote};
use super::value::{boolean, typed};
use super::yaml::{self, Entry, Node, Value};
use crate::{Error, Result};

const MAX_INPUTS: usize = 1_000;

/// Where values come from.
#[derive(Clone, Copy)]
pub enum Given<'a> {
    Texts(&'a [(String, String)]),
    /// The `inputs` of a schedule or rule.
    Entries(&'a [Entry]),
}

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
    required: bool,
    value: Option<Json>,
}

/// Each input's value as JSON text.
pub fn resolve(workflow: &Node, declared: Option<&Node>, given: Given<'_>) -> Result<BTreeMap<String, String>> {
    let entries = declared.filter(|node| !node.is_null()).map(Node::entries).transpose()?.unwrap_or_default();
    if let Some(entry) = entries.get(MAX_INPUTS) {
        return Err(entry.place.fault(format_args!("a workflow may have {MAX_INPUTS} inputs")));
    }
    let mut inputs = entries.iter().map(Input::declare).collect::<Result<Vec<_>>>()?;
    match given {
        Given::Texts(texts) => {
            for (index, (name, text)) in texts.iter().enumerate() {
                if texts[..index].iter().any(|(earlier, _)| earlier == name) {
                    return Err(Error::Invalid(format!("the input {} is given twice", quote(name))));
                }
                let input = declared.unwrap_or(workflow).blame(find(&mut inputs, name))?;
                let refuse = |problem| input.entry.place.fault(format_args!("input {}: {problem}", quote(name)));
                input.check_given(text).map_err(refuse)?;
                input.value = Some(input.kind.parse(text).map_err(refuse)?);
            }
        }
        Given::Entries(entries) => {
            for Entry { place, key, node } in entries {
                let input = find(&mut inputs, key).map_err(|problem| place.fault(problem))?;
                if let Value::Scalar { text, .. } = &node.value {
                    node.blame(input.check_given(text))?;
                }
                input.value = Some(input.kind.read(node)?);
            }
        }
    }
    inputs.iter().map(|input| Ok((input.entry.key.to_string(), input.value(given)?.to_string()))).collect()
}

fn find<'i, 'a>(inputs: &'i mut [Input<'a>], name: &str) -> Result<&'i mut Input<'a>, String> {
    let names: Vec<&str> = inputs.iter().map(|input| input.entry).map(|entry| &*entry.key).collect();
    let hint = match nearest(name, names.iter().copied()) {
        Some(near) => format!("did you mean `{near}`?"),
        None if names.is_empty() => "declare it, as in inputs: {version: {required: true}}".to_owned(),
        None => format!("it has {}", quote(&names.join(", "))),
    };
    let found = inputs.iter_mut().find(|input| &*input.entry.key == name);
    found.ok_or_else(|| format!("the workflow has no input {}; {hint}", quote(name)))
}

impl<'a> Input<'a> {
    fn declare(entry: &'a Entry) -> Result<Input<'a>> {
        let name = &entry.key;
        if !name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        {
            let problem = "cannot name an input; use letters, digits and `_`, as in `app_version`";
            return Err(entry.place.fault(format_args!("{} {problem}", quote(name))));
        }
        let (mut kind, mut description, mut required) = (None, "", None);
        let mut default = Some(&entry.node).filter(|node| !node.is_null());
        if let Value::Map(_) = entry.node.value {
            let fields = Fields::new(&entry.node, keys::INPUT)?;
            kind = fields.read("type", Type::named)?;
            default = fields.get("default");
            fields.set("description", &mut description, Node::text)?;
            required = fields.read("required", Node::flag)?;
        }
        if let (Some(true), Some(default)) = (required, default) {
            return Err(default.fault("a required input would never use its default; give one of the two"));
        }
        let kind = kind.unwrap_or_else(|| default.map_or(Type::Any, Type::of));
        let value = match (default, kind) {
            (Some(node), _) if !node.is_null() => Some(kind.read(node)?),
            (None, _) if required != Some(false) => None,
            (_, Type::Any | Type::String | Type::Number) => Some("".into()),
            (_, Type::Boolean) => Some(false.into()),
            (_, Type::List) => Some(Json::Array(Vec::new())),
            (_, Type::Map) => Some(Json::Object(Default::default())),
        };
        Ok(Input { entry, kind, description, required: value.is_none(), value })
    }

    /// Empty text is what an unset shell variable comes to.
    fn check_given(&self, text: &str) -> Result<(), String> {
        if self.required && text.trim().is_empty() {
            return Err("it is required, and its value is empty; `required: false` allows that".to_owned());
        }
        Ok(())
    }

    fn value(&self, given: Given<'_>) -> Result<&Json> {
        self.value.as_ref().ok_or_else(|| {
            let name = &self.entry.key;
            let about = if self.description.is_empty() { String::new() } else { format!(" ({})", self.description) };
            let remedy = match given {
                Given::Texts(_) => format!("give it with --input {name}=VALUE"),
                Given::Entries(_) => format!("give it beside `workflow`, as in inputs: {{{name}: VALUE}}"),
            };
            self.entry.place.fault(format_args!("the input `{name}`{about} is required; {remedy}"))
        })
    }
}

impl Type {
    fn named(node: &Node) -> Result<Type> {
        Ok(match node.word()?.to_ascii_lowercase().as_str() {
            "string" => Type::String,
            "number" => Type::Number,
            "boolean" => Type::Boolean,
            "list" => Type::List,
            "map" => Type::Map,
            _ => return Err(node.fault("a type is one of string, number, boolean, list, map")),
        })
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
