//! The value of one name that templates see.

use std::collections::BTreeMap;

use minijinja::Value;
use minijinja::value::Serde;
use serde_json::Value as Json;

use super::Meter;
use super::weight::size_of;

/// A value in the engine's form, ready to be put into a context. Making one from JSON charges the meter by its size. It
/// never changes, and clones are cheap because they share their parts.
#[derive(Clone, Debug)]
pub struct Variable(pub(super) Value);

impl Variable {
    pub fn of(json: &Json, meter: &Meter) -> Variable {
        let value = Value::from(Serde(json));
        meter.charge(4 * size_of(&value).work());
        Variable(value)
    }

    /// Parses JSON text. If the text is empty or is not valid JSON, the value is undefined.
    pub fn parse(text: &str, meter: &Meter) -> Variable {
        meter.charge_json(text.len());
        serde_json::from_str(text).map_or(Variable(Value::UNDEFINED), |json| Variable::of(&json, meter))
    }

    /// Makes a map from inputs, each of which is JSON text. One that is not valid becomes null.
    pub fn of_inputs(inputs: &BTreeMap<String, String>, meter: &Meter) -> Variable {
        meter.charge_json(inputs.values().map(String::len).sum());
        let inputs = inputs.iter().map(|(name, text)| (name.clone(), serde_json::from_str(text).unwrap_or(Json::Null)));
        Variable::of(&Json::Object(inputs.collect()), meter)
    }

    /// A map with one more entry.
    pub fn with(&self, name: &str, entry: Variable) -> Variable {
        let own =
            self.0.try_iter().into_iter().flatten().map(|key| (key.clone(), self.0.get_item(&key).unwrap_or_default()));
        Variable(Value::from_object(BTreeMap::from_iter(own.chain([(Value::from(name), entry.0)]))))
    }

    pub fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Variable)>) -> Variable {
        let entries = entries.into_iter().map(|(name, variable)| (Value::from(name), variable.0));
        Variable(Value::from_object(BTreeMap::from_iter(entries)))
    }
}
