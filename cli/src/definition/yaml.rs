//! Writes a tree as a YAML file.

use leasehand_model::syntax::format_duration;
use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_saphyr::FlowSeq;

use super::node::Node;
use super::text::{MAX_INLINE_LIST, exact_size};
use crate::exit::Failure;

struct InFile<'a>(&'a Node);

/// As a person would write it, with few quotes, and with texts of several lines as blocks.
pub fn readable(tree: &Node) -> Result<String, Failure> {
    let options = serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX, compact_list_indent: false };
    serde_saphyr::to_string_with_options(&InFile(tree), options).map_err(Failure::internal)
}

/// As JSON, which is YAML with every text in quotes. It is for a text that the other form does not bring back whole.
pub fn quoted(tree: &Node) -> Result<String, Failure> {
    serde_json::to_string_pretty(&InFile(tree)).map(|text| text + "\n").map_err(Failure::internal)
}

impl Serialize for InFile<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Node::Unset => out.serialize_unit(),
            Node::Text(text) => out.serialize_str(text),
            Node::Json(value) => value.serialize(out),
            Node::Duration(duration) => out.serialize_str(&format_duration(*duration)),
            Node::Size(bytes) => out.serialize_str(&exact_size(*bytes)),
            Node::List(items) if fits_a_line(items) => FlowSeq(Vec::from_iter(items.iter().map(InFile))).serialize(out),
            Node::List(items) => out.collect_seq(items.iter().map(InFile)),
            Node::Names(names) => FlowSeq(names).serialize(out),
            Node::Given(node) | Node::Binary(_, node) => InFile(node).serialize(out),
            Node::Map(entries) => out.collect_map(entries.iter().map(|(name, node)| (name, InFile(node)))),
            Node::Fields(fields) => {
                let given = fields.iter().filter(|(_, node)| !node.is_blank());
                out.collect_map(Vec::from_iter(given.map(|(key, node)| (key, InFile(node)))))
            }
        }
    }
}

fn fits_a_line(items: &[Node]) -> bool {
    let width = |node: &Node| match node {
        Node::Text(text) | Node::Json(Value::String(text)) => (!text.contains('\n')).then_some(text.len() + 2),
        Node::Json(value @ (Value::Number(_) | Value::Bool(_))) => Some(value.to_string().len() + 2),
        _ => None,
    };
    items.iter().map(width).sum::<Option<usize>>().is_some_and(|width| width <= MAX_INLINE_LIST)
}
