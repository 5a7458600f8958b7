//! Reads a node as text, a flag, a number, a duration or JSON.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use leasehand_types::InputKind;
use leasehand_types::syntax::parse_duration;
use serde_json::Value as Json;

use super::place::quote;
use super::yaml::{Entry, Node, Value};
use crate::{Error, Result};

impl Node {
    pub fn fault(&self, problem: impl Display) -> Error {
        self.place.fault(problem)
    }

    /// Gives this node's place to a check that failed.
    pub fn blame<T>(&self, result: Result<T, impl Display>) -> Result<T> {
        result.map_err(|problem| self.fault(problem))
    }

    /// The scalar as it was written, so that `no`, `0644` and `1.10` stay what they are.
    pub fn text(&self) -> Result<&str> {
        match &self.value {
            Value::Scalar { text, .. } => Ok(text),
            _ => Err(self.mismatch("text")),
        }
    }

    /// A setting's text, trimmed. A workflow reads empty text as "not given", which `user: ""` must not come to mean.
    pub fn word(&self) -> Result<&str> {
        match self.text()?.trim() {
            word if word.is_empty() || self.is_null() => Err(self.fault(NO_VALUE)),
            word => Ok(word),
        }
    }

    pub fn is_null(&self) -> bool {
        match &self.value {
            Value::Scalar { text, plain } => *plain && ["null", "Null", "NULL", "~"].contains(&&**text),
            other => matches!(other, Value::Empty),
        }
    }

    pub fn flag(&self) -> Result<bool> {
        let word = self.word()?;
        boolean(word).ok_or_else(|| self.fault(format_args!("{} is neither `true` nor `false`", quote(word))))
    }

    pub fn whole<T: FromStr>(&self) -> Result<T> {
        let word = self.word()?;
        word.parse().map_err(|_| self.fault(format_args!("{} is not a whole number in range, such as 3", quote(word))))
    }

    pub fn duration(&self) -> Result<Duration> {
        self.blame(parse_duration(self.word()?))
    }

    /// A duration above zero, or `none`.
    pub fn limit(&self) -> Result<Option<Duration>> {
        if ["none", "never"].contains(&self.word()?.to_ascii_lowercase().as_str()) {
            return Ok(None);
        }
        match self.duration()? {
            Duration::ZERO => Err(self.fault("this must be more than zero, such as `30s`; write `none` for no limit")),
            limit => Ok(Some(limit)),
        }
    }

    pub fn list(&self) -> Result<&[Node]> {
        match &self.value {
            Value::List(nodes) => Ok(nodes),
            _ => Err(self.mismatch("a list, with `- ` before each entry or as in [a, b]")),
        }
    }

    /// A list's entries, or else the node itself.
    pub fn one_or_many(&self) -> &[Node] {
        if let Value::List(nodes) = &self.value { nodes } else { std::slice::from_ref(self) }
    }

    /// Text, or a list as text with commas.
    pub fn joined(&self) -> Result<String> {
        let words = self.one_or_many().iter().map(Node::word).collect::<Result<Vec<_>>>()?;
        if words.is_empty() { Err(self.fault("this list is empty")) } else { Ok(words.join(",")) }
    }

    pub fn entries(&self) -> Result<&[Entry]> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            _ => Err(self.mismatch("`key: value` pairs, with a space after each colon")),
        }
    }

    /// The value as templates see it. `text` gives the value of each scalar that is not a number or a boolean.
    pub fn json(&self, text: &impl Fn(&Node, &str) -> Result<String>) -> Result<Json> {
        Ok(match &self.value {
            Value::Empty => Json::Null,
            Value::Scalar { text: written, plain } => match typed(written).filter(|_| *plain) {
                Some(value) => value,
                None => Json::String(text(self, written)?),
            },
            Value::List(nodes) => Json::Array(nodes.iter().map(|node| node.json(text)).collect::<Result<_>>()?),
            Value::Map(entries) => {
                let pairs = entries.iter().map(|entry| Ok((entry.key.to_string(), entry.node.json(text)?)));
                Json::Object(pairs.collect::<Result<_>>()?)
            }
        })
    }

    /// About its size as text, with every alias written out.
    pub fn expanded_bytes(&self) -> usize {
        2 + match &self.value {
            Value::Empty => 0,
            Value::Scalar { text, .. } => text.len(),
            Value::List(nodes) => nodes.iter().map(Node::expanded_bytes).sum(),
            Value::Map(entries) => entries.iter().map(|entry| entry.key.len() + entry.node.expanded_bytes()).sum(),
        }
    }

    fn mismatch(&self, wanted: &str) -> Error {
        let found = match &self.value {
            Value::Empty => return self.fault(NO_VALUE),
            Value::Scalar { text, .. } => quote(text),
            Value::List(_) => "a list".to_owned(),
            Value::Map(_) => "`key: value` pairs".to_owned(),
        };
        let remedy = if wanted == "text" { "; put it in quotes if it holds `: ` or starts with a bracket" } else { "" };
        self.fault(format_args!("expected {wanted}, but found {found}{remedy}"))
    }
}

const NO_VALUE: &str = "this has no value; give one, or leave it out";

pub fn boolean(word: &str) -> Option<bool> {
    InputKind::Boolean.parse(word).ok()?.as_bool()
}

/// The boolean, number or null that text stands for, but only if a template would write it back the same.
fn typed(text: &str) -> Option<Json> {
    InputKind::Any.parse(text).ok().filter(|value| !value.is_string())
}
