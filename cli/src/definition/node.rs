//! The tree that describes a workflow, and its JSON form.

use std::time::Duration;

use leasehand_client::Bytes;
use serde_json::Value;

use crate::json::millis;

pub enum Node {
    /// A setting that is not given.
    Unset,
    Text(String),
    /// A number, a flag, or a user's own JSON value, such as an input or a loop item.
    Json(Value),
    /// In JSON it is in milliseconds, and its key ends in `_ms`.
    Duration(Duration),
    /// A number of bytes.
    Size(u64),
    /// Bytes that are not UTF-8. JSON has them as lossy text, as programs expect. People get the node, because two such
    /// contents must not look alike.
    Binary(Bytes, Box<Node>),
    List(Vec<Node>),
    /// A list of names that says something even when it is empty, as `needs: []` does.
    Names(Vec<String>),
    /// A setting that says something even when it is blank, as `default: ""` does.
    Given(Box<Node>),
    /// Entries under names that a user chose. An entry counts even if its value is blank.
    Map(Vec<(String, Node)>),
    /// Settings under keys of ours.
    Fields(Vec<(&'static str, Node)>),
}

impl Node {
    /// Those of the settings that are given.
    pub fn fields(fields: impl IntoIterator<Item = (&'static str, Node)>) -> Node {
        Node::fields_with([], fields)
    }

    /// The `promised` settings, which JSON has even when they are blank, and those of the others that are given.
    pub fn fields_with(
        promised: impl IntoIterator<Item = (&'static str, Node)>,
        others: impl IntoIterator<Item = (&'static str, Node)>,
    ) -> Node {
        let given = others.into_iter().filter(|(_, node)| !node.is_blank());
        Node::Fields(promised.into_iter().chain(given).collect())
    }

    pub fn given(node: Node) -> Node {
        Node::Given(Box::new(node))
    }

    pub fn list<T>(items: Vec<T>, describe: impl Fn(T) -> Node) -> Node {
        Node::List(items.into_iter().map(describe).collect())
    }

    pub fn map<T>(entries: impl IntoIterator<Item = (String, T)>, describe: impl Fn(T) -> Node) -> Node {
        Node::Map(entries.into_iter().map(|(name, value)| (name, describe(value))).collect())
    }

    pub fn optional<T>(value: Option<T>, describe: impl FnOnce(T) -> Node) -> Node {
        value.map_or(Node::Unset, describe)
    }

    /// A number or flag, which counts as not given while it is zero or false.
    pub fn unless_default<T: Default + PartialEq + Into<Value>>(value: T) -> Node {
        if value == T::default() { Node::Unset } else { Node::Json(value.into()) }
    }

    /// The setting under a key, if this has settings.
    pub fn get_mut(&mut self, key: &str) -> Option<&mut Node> {
        let Node::Fields(fields) = self else { return None };
        fields.iter_mut().find(|(other, _)| *other == key).map(|(_, node)| node)
    }

    /// Removes a setting, and returns it.
    pub fn take(&mut self, key: &str) -> Node {
        let Node::Fields(fields) = self else { return Node::Unset };
        fields.iter().position(|(other, _)| *other == key).map_or(Node::Unset, |index| fields.remove(index).1)
    }

    pub fn set(&mut self, key: &'static str, node: Node) {
        self.replace(key, key, node);
    }

    /// Puts a setting in the place of the one under `old_key`, or last if there is none.
    pub fn replace(&mut self, old_key: &str, key: &'static str, node: Node) {
        let Node::Fields(fields) = self else { return };
        match fields.iter_mut().find(|(other, _)| *other == old_key) {
            Some(field) => *field = (key, node),
            None => fields.push((key, node)),
        }
    }

    /// Adds a setting after the first `index` others.
    pub fn insert(&mut self, index: usize, key: &'static str, node: Node) {
        if let Node::Fields(fields) = self {
            fields.insert(index.min(fields.len()), (key, node));
        }
    }

    pub fn is_blank(&self) -> bool {
        match self {
            Node::Unset | Node::Json(Value::Null) => true,
            Node::Text(text) | Node::Json(Value::String(text)) => text.is_empty(),
            Node::Json(Value::Array(items)) => items.is_empty(),
            Node::Json(Value::Object(entries)) => entries.is_empty(),
            Node::Json(Value::Bool(_) | Value::Number(_)) | Node::Duration(_) | Node::Size(_) => false,
            Node::Names(_) | Node::Given(_) | Node::Binary(..) => false,
            Node::List(items) => items.is_empty(),
            Node::Map(entries) => entries.is_empty(),
            Node::Fields(fields) => fields.is_empty(),
        }
    }

    pub fn into_json(self) -> Value {
        match self {
            Node::Unset => Value::Null,
            Node::Text(text) => text.into(),
            Node::Json(value) => value,
            Node::Duration(duration) => millis(duration).into(),
            Node::Size(bytes) => bytes.into(),
            Node::Binary(bytes, _) => String::from_utf8_lossy(&bytes).into(),
            Node::List(items) => items.into_iter().map(Node::into_json).collect(),
            Node::Names(names) => names.into(),
            Node::Given(node) => node.into_json(),
            Node::Map(entries) => entries.into_iter().map(|(name, node)| (name, node.into_json())).collect(),
            Node::Fields(fields) => {
                let entry = |(key, node): (&str, Node)| {
                    let unit = if matches!(node, Node::Duration(_)) { "_ms" } else { "" };
                    (format!("{key}{unit}"), node.into_json())
                };
                fields.into_iter().map(entry).collect()
            }
        }
    }
}
