//! Reads a text as the type of an input.

use granit_parser::{Event, Parser, ScalarStyle};
use serde_json::Value as Json;

use super::{MAX_DEPTH, shown};
use crate::InputKind;

#[doc(hidden)]
impl InputKind {
    /// The value that a text stands for. A host's name is only text here.
    pub fn parse(self, text: &str) -> Result<Json, String> {
        let value = match self {
            InputKind::Any => Some(scalar(text)),
            InputKind::String | InputKind::Host => Some(text.into()),
            InputKind::Number => serde_json::from_str(text).ok(),
            InputKind::Boolean => boolean(text).map(Json::Bool),
            InputKind::List if !text.trim_start().starts_with('[') => {
                Some(text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(scalar).collect())
            }
            InputKind::List | InputKind::Map => collection(text),
        };
        value.filter(|value| self.holds(value)).ok_or_else(|| self.mismatch(text))
    }

    /// The value of an optional input that is not given.
    pub fn empty(self) -> Json {
        match self {
            InputKind::Any | InputKind::String | InputKind::Number | InputKind::Host => "".into(),
            InputKind::Boolean => false.into(),
            InputKind::List => Json::Array(Vec::new()),
            InputKind::Map => Json::Object(Default::default()),
        }
    }

    pub(super) fn holds(self, value: &Json) -> bool {
        match self {
            InputKind::Any => true,
            InputKind::String | InputKind::Host => value.is_string(),
            InputKind::Number => value.is_number(),
            InputKind::Boolean => value.is_boolean(),
            InputKind::List => value.is_array(),
            InputKind::Map => value.is_object(),
        }
    }

    pub(super) fn mismatch(self, text: &str) -> String {
        let wanted = match self {
            InputKind::Any | InputKind::String | InputKind::Host => "text",
            InputKind::Number => "a number, such as 3",
            InputKind::Boolean => "`true` or `false`",
            InputKind::List => "a list, such as [a, b]",
            InputKind::Map => "a map, such as {a: 1}",
        };
        format!("{} is not {wanted}", shown(text))
    }
}

fn boolean(word: &str) -> Option<bool> {
    match word.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// The boolean, number or null that text stands for, if a template would write that back the same. Otherwise the text.
fn scalar(text: &str) -> Json {
    let is_exact = |value: &Json| match value {
        Json::Bool(_) | Json::Null => true,
        Json::Number(number) => !number.is_f64() || (text.len() <= 15 && !text.contains('e')),
        _ => false,
    };
    let is_written_back = |value: &Json| value.to_string().as_str() == text;
    serde_json::from_str(text).ok().filter(is_exact).filter(is_written_back).unwrap_or_else(|| text.into())
}

/// Reads one value of JSON or YAML. Aliases and tags are refused, so the value is never much larger than its text.
fn collection(text: &str) -> Option<Json> {
    // The children so far of the innermost open collection, and of each one around it. Keys alternate with values.
    let (mut children, mut outer) = (Vec::new(), Vec::new());
    let mut is_map = false;
    for event in Parser::new_from_str(text) {
        let (event, _) = event.ok().filter(|(event, _)| event.tag().is_none())?;
        let value = match &event {
            Event::Scalar { value, .. } if is_map && children.len() % 2 == 0 => Json::from(&**value),
            Event::Scalar { style: ScalarStyle::Plain { implicit: true, .. }, .. } => Json::Null,
            Event::Scalar { value, style: ScalarStyle::Plain { .. }, .. } => scalar(value),
            Event::Scalar { value, .. } => Json::from(&**value),
            Event::Alias { .. } => return None,
            Event::SequenceStart { .. } | Event::MappingStart { .. } if outer.len() == MAX_DEPTH => return None,
            Event::SequenceStart { .. } | Event::MappingStart { .. } => {
                outer.push((std::mem::take(&mut children), is_map));
                is_map = matches!(event, Event::MappingStart { .. });
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let closed = if is_map { object(children)? } else { Json::Array(children) };
                (children, is_map) = outer.pop()?;
                closed
            }
            _ => continue,
        };
        children.push(value);
    }
    children.pop().filter(|_| children.is_empty())
}

/// Refuses a key that is not text, that is given twice, or that asks for a merge.
fn object(children: Vec<Json>) -> Option<Json> {
    let (mut children, mut entries) = (children.into_iter(), serde_json::Map::new());
    while let Some(key) = children.next() {
        let key = key.as_str().filter(|key| *key != "<<")?;
        if entries.insert(key.to_owned(), children.next()?).is_some() {
            return None;
        }
    }
    Some(Json::Object(entries))
}
