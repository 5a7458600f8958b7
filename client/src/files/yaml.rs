//! Parses YAML into a tree that keeps each scalar's text and each node's place, within limits.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::rc::Rc;

use granit_parser::{ErrorKind, Event, Marker, Parser, ScalarStyle, ScanError, Span};

use super::place::{Place, Text, quote};
use crate::{Error, Result};

const MAX_DEPTH: usize = 32;
/// Values in a document, and bytes in them, with every alias counted as a copy.
const MAX_NODES: usize = 200_000;
const MAX_BYTES: usize = 8 << 20;

#[derive(Clone, Debug)]
pub struct Node {
    pub place: Place,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    /// Nothing was written.
    Empty,
    /// `plain` text has no quotes, and so may be meant as a number or a boolean.
    Scalar {
        text: Rc<str>,
        plain: bool,
    },
    List(Rc<[Node]>),
    Map(Rc<[Entry]>),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub place: Place,
    pub key: Rc<str>,
    pub node: Node,
}

#[derive(Clone, Copy, Default)]
struct Weight {
    nodes: usize,
    bytes: usize,
    depth: usize,
}

/// A collection whose end is still to come.
struct Open {
    place: Place,
    anchor: usize,
    children: Vec<Node>,
    weight: Weight,
}

struct Builder {
    text: Rc<Text>,
    open: Vec<Open>,
    anchors: HashMap<usize, (Node, Weight)>,
    total: Weight,
    root: Option<Node>,
}

pub fn load(path: &Path) -> Result<Node> {
    parse(Text::read(path)?)
}

pub fn parse(text: Rc<Text>) -> Result<Node> {
    let (open, anchors, total, root) = Default::default();
    let mut builder = Builder { text: text.clone(), open, anchors, total, root };
    for event in Parser::new_from_str(&text.body) {
        let (event, span) = event.map_err(|error| builder.explain(&error))?;
        builder.take(&event, span)?;
    }
    builder.root.ok_or_else(|| text.at(0).fault("the file is empty"))
}

impl Builder {
    fn take(&mut self, event: &Event<'_>, span: Span) -> Result<()> {
        let (place, anchor) = (self.place(&span.start), event.anchor_id().unwrap_or(0));
        if event.tag().is_some_and(|tag| tag.is_custom()) {
            let place = self.place(&span.tag_start().unwrap_or(span.start));
            return Err(place.fault("YAML reads `!` here as a tag; put the whole value in quotes, as in \"!web-3\""));
        }
        let one = Weight { nodes: 1, ..Weight::default() };
        match event {
            Event::Scalar { value, style, .. } => {
                let plain = matches!(style, ScalarStyle::Plain { .. })
                    && !event.tag().is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                let weight = Weight { bytes: value.len(), ..one };
                // The parser fills a gap with `~`, which is also something that people pass to commands.
                let gap = matches!(style, ScalarStyle::Plain { implicit: true, .. });
                let value = if gap { Value::Empty } else { Value::Scalar { text: value.as_ref().into(), plain } };
                self.charge(&place, weight)?;
                self.add(Node { place, value }, weight, anchor)
            }
            Event::Alias { anchor_id, .. } => {
                let known = self.anchors.get(anchor_id).cloned();
                let (node, weight) =
                    known.ok_or_else(|| place.fault("this alias is inside the value that it names"))?;
                self.charge(&place, weight)?;
                self.add(node, weight, 0)
            }
            Event::SequenceStart { .. } | Event::MappingStart { .. } => {
                self.charge(&place, Weight { depth: 1, ..one })?;
                self.open.push(Open { place, anchor, children: Vec::new(), weight: one });
                Ok(())
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let Some(Open { place, anchor, children, weight }) = self.open.pop() else { return Ok(()) };
                let value = match event {
                    Event::SequenceEnd { .. } => Value::List(children.into()),
                    _ => Value::Map(entries(&place, &children)?.into()),
                };
                self.add(Node { place, value }, Weight { depth: weight.depth + 1, ..weight }, anchor)
            }
            _ => Ok(()),
        }
    }

    fn charge(&mut self, place: &Place, weight: Weight) -> Result<()> {
        self.total.nodes += weight.nodes;
        self.total.bytes += weight.bytes;
        if self.open.len() + weight.depth > MAX_DEPTH {
            return Err(place.fault(format_args!("values are nested deeper than the limit of {MAX_DEPTH}")));
        }
        if self.total.nodes > MAX_NODES || self.total.bytes > MAX_BYTES {
            return Err(place.fault(format_args!(
                "with its aliases expanded, the file passes the limit of {MAX_NODES} values or {} MiB",
                MAX_BYTES >> 20
            )));
        }
        Ok(())
    }

    fn add(&mut self, node: Node, weight: Weight, anchor: usize) -> Result<()> {
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), weight));
        }
        match self.open.last_mut() {
            Some(Open { children, weight: sum, .. }) => {
                children.push(node);
                let (nodes, bytes) = (sum.nodes + weight.nodes, sum.bytes + weight.bytes);
                *sum = Weight { nodes, bytes, depth: sum.depth.max(weight.depth) };
            }
            None if matches!(node.value, Value::Empty) => {}
            None if self.root.is_some() => {
                return Err(node.place.fault("a second document starts here; give each its own file, or remove `---`"));
            }
            None => self.root = Some(node),
        }
        Ok(())
    }

    fn place(&self, marker: &Marker) -> Place {
        Place { text: self.text.clone(), line: marker.line(), column: marker.col() + 1 }
    }

    fn explain(&self, error: &ScanError) -> Error {
        let mut place = self.place(error.marker());
        // The parser blames the scalar that the line with the tab would continue.
        if matches!(error.kind(), ErrorKind::TabInPlainScalar) {
            let tabbed = |line: &str| line.trim_start_matches(' ').starts_with('\t');
            if let Some(below) = self.text.body.split('\n').skip(place.line).position(tabbed) {
                place.line = place.line + below + 1;
                place.column = 1;
            }
        }
        let indent: String = place.whole_line().chars().take_while(|c| c.is_whitespace()).collect();
        // A colon before a no-break space ends no key, which the parser notices only at the next one.
        let body = &self.text.body;
        if let Some(found) = body.find(":\u{a0}").map(|at| self.text.at(at + 1)).filter(|at| at.line <= place.line) {
            return found.fault("this is a no-break space, and YAML needs a plain one after a colon");
        }
        let remedy = match error.kind() {
            _ if place.whole_line().starts_with("```") => "; remove this Markdown fence",
            _ if indent.contains('\t') => "; this line is indented with a tab, and YAML takes only spaces",
            _ if !indent.is_ascii() => "; this line is indented with no-break spaces, and YAML takes only plain ones",
            ErrorKind::TabInPlainScalar | ErrorKind::TabNotAllowed => "; indent with spaces, not tabs",
            ErrorKind::UnknownAnchor | ErrorKind::MissingAnchorOrAliasName | ErrorKind::UnexpectedCharacter { .. } => {
                "; a value that starts with one of * & @ % ` needs quotes, as in cron: \"*/5 * * * *\""
            }
            _ if place.whole_line().contains("{{") => TEMPLATE_QUOTES,
            ErrorKind::MappingValueNotAllowed | ErrorKind::InvalidColonPlacement => {
                "; check the indentation, and put text that holds `: ` in quotes"
            }
            ErrorKind::UnknownQuotedScalarEscape => "; a backslash stays as it is inside 'single quotes'",
            _ => "; check the indentation, brackets and quotes up to here",
        };
        place.fault(format_args!("this is not valid YAML ({}){remedy}", error.info()))
    }
}

const TEMPLATE_QUOTES: &str = "; text with a template needs quotes, as in \"{{ inputs.version }}\"";

/// Pairs keys with values. `<<` brings in the entries of other maps, under those that are written here.
fn entries(place: &Place, children: &[Node]) -> Result<Vec<Entry>> {
    let (mut own, mut merged) = (Vec::new(), Vec::new());
    let mut lines = HashMap::new();
    for [key, node] in children.as_chunks().0 {
        let Value::Scalar { text, plain } = &key.value else {
            return Err(place.fault(format_args!("a key must be text{TEMPLATE_QUOTES}")));
        };
        if *plain && text.starts_with(char::is_whitespace) {
            return Err(key.place.fault("this line is indented with no-break spaces, and YAML takes only plain ones"));
        }
        if *plain && &**text == "<<" {
            for source in node.one_or_many() {
                merged.extend(source.entries()?.iter().cloned());
            }
        } else if let Some(line) = lines.insert(text.clone(), key.place.line) {
            return Err(key.place.fault(format_args!("the key {} is given twice, first on line {line}", quote(text))));
        } else {
            // A gap has no place of its own.
            let place = if matches!(node.value, Value::Empty) { &key.place } else { &node.place };
            let node = Node { place: place.clone(), value: node.value.clone() };
            own.push(Entry { place: key.place.clone(), key: text.clone(), node });
        }
    }
    let mut seen: HashSet<_> = lines.into_keys().collect();
    own.extend(merged.into_iter().filter(|entry| seen.insert(entry.key.clone())));
    Ok(own)
}
