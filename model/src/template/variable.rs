//! The value of one name that templates see.

use std::collections::BTreeMap;

use minijinja::Value;
use minijinja::value::Serde;
use serde_json::Value as Json;

use super::Meter;
use super::weight::size_of;

/// Its clones share their parts.
#[derive(Clone, Debug)]
pub(crate) struct Variable(pub(super) Value);

impl Variable {
    pub fn of(json: &Json, meter: &Meter) -> Variable {
        let value = Value::from(Serde(json));
        meter.charge(4 * size_of(&value).work());
        Variable(value)
    }

    /// It is undefined if the text is not JSON, as empty text is not.
    pub fn parse(text: &str, meter: &Meter) -> Variable {
        meter.charge_json(text.len());
        serde_json::from_str(text).map_or(Variable(Value::UNDEFINED), |json| Variable::of(&json, meter))
    }

    /// Each input is JSON text.
    pub fn of_inputs(inputs: &BTreeMap<String, String>, meter: &Meter) -> Variable {
        meter.charge_json(inputs.values().map(String::len).sum());
        let inputs = inputs.iter().map(|(name, text)| (name.clone(), serde_json::from_str(text).unwrap_or(Json::Null)));
        Variable::of(&Json::Object(inputs.collect()), meter)
    }

    pub fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Variable)>) -> Variable {
        let entries = entries.into_iter().map(|(name, variable)| (Value::from(name), variable.0));
        Variable(Value::from_object(BTreeMap::from_iter(entries)))
    }
}
