//! Lays a workflow's tree out for a terminal, in the manner of a workflow file.
//!
//! Whoever submitted the run chose its texts, and whoever reads them may be auditing it. So no text can act on the
//! terminal or pass for a key: it is quoted and escaped, or indented below its own key.

use leasehand_model::syntax::{format_duration, format_size, parse_size};

use super::node::Node;
use crate::console::scrub;

/// A list that is longer than this gets a line for each item.
pub const MAX_INLINE_LIST: usize = 80;

/// How a node is written after its key or its dash.
enum Layout {
    /// On the same line.
    Inline(String),
    /// The lines of a text, below a `|`, or below a `|-` if the last has no line end.
    Literal(&'static str, Vec<String>),
    /// Lines that have keys or dashes of their own.
    Nested(Vec<String>),
}

pub fn lines(tree: &Node) -> Vec<String> {
    match layout(tree) {
        Layout::Inline(line) => vec![line],
        Layout::Literal(_, lines) | Layout::Nested(lines) => lines,
    }
}

fn layout(node: &Node) -> Layout {
    match node {
        Node::Unset => Layout::Inline("null".to_owned()),
        Node::Text(text) if is_literal(text) => {
            Layout::Literal(if text.ends_with('\n') { "|" } else { "|-" }, text.lines().map(scrub::line).collect())
        }
        Node::Text(text) => Layout::Inline(scalar(text, &[])),
        Node::Json(value) => Layout::Inline(scrub::line(&value.to_string())),
        Node::Duration(duration) => Layout::Inline(format_duration(*duration)),
        Node::Size(bytes) => Layout::Inline(exact_size(*bytes)),
        Node::List(items) => match inline_list(items) {
            Some(line) => Layout::Inline(line),
            None => Layout::Nested(items.iter().flat_map(item).collect()),
        },
        Node::Names(names) => layout(&Node::list(names.clone(), Node::Text)),
        Node::Given(node) | Node::Binary(_, node) => layout(node),
        Node::Map(entries) => mapping(entries.iter().map(|(name, node)| (scalar(name, &[':', ' ']), node))),
        Node::Fields(fields) => {
            let given = fields.iter().filter(|(_, node)| !node.is_blank());
            mapping(given.map(|(key, node)| ((*key).to_owned(), node)))
        }
    }
}

fn mapping<'a>(entries: impl Iterator<Item = (String, &'a Node)>) -> Layout {
    let lines: Vec<_> = entries.flat_map(|(key, node)| entry(&key, node)).collect();
    if lines.is_empty() { Layout::Inline("{}".to_owned()) } else { Layout::Nested(lines) }
}

fn entry(key: &str, node: &Node) -> Vec<String> {
    match layout(node) {
        Layout::Inline(value) => vec![format!("{key}: {value}")],
        Layout::Literal(mark, lines) => indented(format!("{key}: {mark}"), lines),
        Layout::Nested(lines) => indented(format!("{key}:"), lines),
    }
}

fn item(node: &Node) -> Vec<String> {
    match layout(node) {
        Layout::Inline(value) => vec![format!("- {value}")],
        Layout::Literal(mark, lines) => indented(format!("- {mark}"), lines),
        Layout::Nested(lines) => {
            let mut lines = lines.into_iter();
            indented(format!("- {}", lines.next().unwrap_or_default()), lines)
        }
    }
}

fn indented(head: String, lines: impl IntoIterator<Item = String>) -> Vec<String> {
    let below = lines.into_iter().map(|line| if line.is_empty() { line } else { format!("  {line}") });
    std::iter::once(head).chain(below).collect()
}

/// The list in brackets, if it is short and each item fits on a line.
fn inline_list(items: &[Node]) -> Option<String> {
    let word = |node: &Node| match node {
        Node::Text(text) if !is_literal(text) => Some(scalar(text, &[',', '[', ']', ' '])),
        Node::Json(value) => Some(scrub::line(&value.to_string())),
        _ => None,
    };
    let words: Vec<_> = items.iter().map(word).collect::<Option<_>>()?;
    Some(format!("[{}]", words.join(", "))).filter(|line| line.chars().count() <= MAX_INLINE_LIST)
}

/// Whether the text has lines, and no control character but tabs. Any other is quoted, where an escape is unambiguous.
fn is_literal(text: &str) -> bool {
    text.contains('\n') && !text.trim().is_empty() && !text.contains(|c| scrub::is_unsafe(c) && c != '\n' && c != '\t')
}

/// The text on one line. It is quoted if it could be misread, or if it has one of the `separators` around it.
fn scalar(text: &str, separators: &[char]) -> String {
    let plain = !text.is_empty()
        && text.trim() == text
        && !text.starts_with(['"', '[', '{', '|'])
        && !text.starts_with("- ")
        && !text.contains(|c| scrub::is_unsafe(c) || separators.contains(&c));
    if plain {
        return text.to_owned();
    }
    format!("\"{}\"", scrub::line(&text.replace('\\', r"\\").replace('"', "\\\"")))
}

/// `4MiB` if that is exactly the size, or else the number of bytes.
pub fn exact_size(bytes: u64) -> String {
    let short = format_size(bytes);
    if parse_size(&short).is_ok_and(|parsed| parsed == bytes) { short } else { format!("{bytes}B") }
}
