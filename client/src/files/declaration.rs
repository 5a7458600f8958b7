//! Reads what a workflow declares of one input.

use leasehand_types::exhaustive::{ExhaustiveStruct, FieldsMut};
use leasehand_types::template::Context;
use leasehand_types::{Input, InputKind};
use serde_json::Value as Json;

use super::fields::Fields;
use super::keys;
use super::yaml::{Entry, Node, Value};
use crate::Result;

/// An entry is a map of keys, or else only a default. Patterns are matched on the budget of `context`.
pub fn read(entry: &Entry, context: &Context) -> Result<Input> {
    let mut input = Input::default();
    input.name = entry.key.to_string();
    let is_map = matches!(entry.node.value, Value::Map(_));
    let fields = is_map.then(|| Fields::new(&entry.node, keys::INPUT)).transpose()?;
    match &fields {
        Some(fields) => read_keys(fields, &mut input)?,
        None if entry.node.is_null() => input.required = true,
        None => {
            input.kind = implied_by(&entry.node);
            input.default = Some(value(input.kind, &entry.node)?.to_string());
        }
    }
    input.check_declaration(context).map_err(|(key, problem)| match key {
        "name" => entry.place.fault(problem),
        _ => fields.and_then(|fields| fields.get(key)).unwrap_or(&entry.node).fault(problem),
    })?;
    if let Some(default) = input.default.as_deref().and_then(|text| serde_json::from_str(text).ok()) {
        input.default = Some(entry.node.blame(input.accept(default, context))?.to_string());
    }
    Ok(input)
}

/// A node as a value of this type.
pub fn value(kind: InputKind, node: &Node) -> Result<Json> {
    match kind {
        InputKind::Any => {}
        InputKind::List => _ = node.list()?,
        InputKind::Map => _ = node.entries()?,
        _ => return node.blame(kind.parse(node.text()?)),
    }
    node.json(&|_, text| Ok(text.to_owned()))
}

fn read_keys(fields: &Fields<'_>, input: &mut Input) -> Result<()> {
    let FieldsMut::<Input> {
        kind,
        description,
        required,
        default,
        choices,
        pattern,
        min,
        max,
        within,
        name: _,
        is_untrusted: _,
    } = input.fields_mut();
    let number = |node: &Node| value(InputKind::Number, node).map(|number| number.to_string());
    (*min, *max) = (fields.read("min", number)?, fields.read("max", number)?);
    fields.set("within", within, Node::joined)?;
    fields.set("description", description, |node| node.text().map(str::to_owned))?;
    fields.set("pattern", pattern, |node| node.word().and(node.text()).map(str::to_owned))?;
    let written_default = fields.get("default");
    *kind = match fields.get("type") {
        Some(node) => node.blame(node.word()?.parse().map_err(|refusal| format!("the type {refusal}")))?,
        None if !within.is_empty() => InputKind::Host,
        None if min.is_some() || max.is_some() => InputKind::Number,
        None => written_default.map_or(InputKind::Any, implied_by),
    };
    *required = fields.read("required", Node::flag)?.unwrap_or(written_default.is_none());
    // With `required: true`, even a default of null is a contradiction, which the model's check reports.
    if let Some(node) = written_default.filter(|node| *required || !node.is_null()) {
        *default = Some(value(*kind, node)?.to_string());
    }
    let of_choice = if matches!(*kind, InputKind::List | InputKind::Map) { InputKind::Any } else { *kind };
    fields.set("choices", choices, |node| match node.list()? {
        [] => Err(node.fault("`choices` is empty, so no value would do; name some, as in choices: [nginx, app]")),
        nodes => nodes.iter().map(|node| node.text().and(value(of_choice, node)).map(|it| it.to_string())).collect(),
    })
}

/// A default that looks like a number may be a version, so it leaves the type open.
fn implied_by(default: &Node) -> InputKind {
    match &default.value {
        Value::List(_) => InputKind::List,
        Value::Map(_) => InputKind::Map,
        Value::Scalar { plain: false, .. } => InputKind::String,
        Value::Scalar { text, .. } if ["true", "false"].contains(&&*text.to_ascii_lowercase()) => InputKind::Boolean,
        _ => InputKind::Any,
    }
}
