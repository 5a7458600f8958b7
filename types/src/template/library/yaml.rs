//! Filters that read and write YAML. As in Ansible, it is YAML 1.1, where `yes` is a boolean and `0644` is octal.

use std::collections::BTreeMap;

use granit_parser::{Event, Parser, ScalarStyle};
use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::call::{
    Buffer, Call, Function, Outcome, WORK_PER_MAP, entries_of, function, invalid, is_list, items_of, list,
};
use super::json::write_string;
use crate::limits::MAX_TEMPLATE_VALUE_DEPTH;
use crate::template::inserted_text;

pub const FILTERS: &[Function] = &[
    function("from_yaml", "", |call| {
        if call.value.as_str().is_none() {
            return Ok(call.value.clone());
        }
        match &read(call)?[..] {
            [] => Ok(().into()),
            [document] => Ok(document.clone()),
            _ => Err(invalid("the text has several documents; use `from_yaml_all`")),
        }
    }),
    function("from_yaml_all", "", |call| list(read(call)?)),
    function("to_nice_yaml", "indent * width sort_keys explicit_start allow_unicode default_flow_style", |call| {
        write(call, 4, Some(false))
    }),
    function("to_yaml", "* indent width sort_keys explicit_start allow_unicode default_flow_style", |call| {
        write(call, 2, None)
    }),
];

/// The parser's work for each event, on top of one unit for each byte.
const WORK_PER_EVENT: u64 = 20;

const TRUE_WORDS: [&str; 9] = ["true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON"];
const FALSE_WORDS: [&str; 9] = ["false", "False", "FALSE", "no", "No", "NO", "off", "Off", "OFF"];
const NULL_WORDS: [&str; 5] = ["", "~", "null", "Null", "NULL"];

struct Writer {
    out: Buffer,
    indent: usize,
    /// Whether lists and maps are written in brackets. By default, those that hold no others are.
    is_flow: Option<bool>,
}

fn read(call: &Call) -> Result<Vec<Value>, Error> {
    let text = call.input()?;
    call.charge(text.len() as u64)?;
    // The values so far of the stream and of each collection that is open, and the anchor of each such collection.
    let (mut values, mut outer) = (Vec::new(), Vec::new());
    let mut anchors = BTreeMap::new();
    for event in Parser::new_from_str(&text) {
        call.charge(WORK_PER_EVENT)?;
        let (event, _) = event.map_err(|error| invalid(format!("the text is not YAML: {error}")))?;
        if event.tag().is_some_and(|tag| tag.is_custom()) {
            return Err(invalid("the YAML has a tag of its own"));
        }
        let mut anchor = event.anchor_id().unwrap_or(0);
        let value = match &event {
            Event::Scalar { value, style, .. } => {
                let is_plain = matches!(style, ScalarStyle::Plain { .. })
                    && !event.tag().is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                is_plain.then(|| resolve(value)).flatten().unwrap_or_else(|| Value::from(&**value))
            }
            Event::Alias { anchor_id, .. } => {
                let value: &Value =
                    anchors.get(anchor_id).ok_or_else(|| invalid("an alias is inside its own value"))?;
                // Aliases of aliases double a value's size or depth at each step, and this refuses one past the limits.
                call.traverse(value)?;
                anchor = 0;
                value.clone()
            }
            Event::SequenceStart { .. } | Event::MappingStart { .. } => {
                if outer.len() >= MAX_TEMPLATE_VALUE_DEPTH {
                    return Err(invalid(format!(
                        "a value is nested deeper than the limit of {MAX_TEMPLATE_VALUE_DEPTH}"
                    )));
                }
                outer.push((std::mem::take(&mut values), anchor));
                continue;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let parent;
                (parent, anchor) = outer.pop().unwrap_or_default();
                let children = std::mem::replace(&mut values, parent);
                if matches!(event, Event::SequenceEnd { .. }) { children.into() } else { map_of(call, &children)? }
            }
            _ => continue,
        };
        if anchor != 0 {
            anchors.insert(anchor, value.clone());
        }
        values.push(value);
    }
    Ok(values)
}

/// Pairs keys with values. `<<` brings in the entries of other maps, under those that are written here.
fn map_of(call: &Call, children: &[Value]) -> Outcome {
    call.charge(WORK_PER_MAP)?;
    let mut map = BTreeMap::new();
    for [key, value] in children.as_chunks().0 {
        if key.as_object().is_some() {
            return Err(invalid("a key in the YAML is a list or a map"));
        } else if key.as_str() != Some("<<") {
            map.insert(key.clone(), value.clone());
            continue;
        }
        call.charge(8 * call.traverse(value)?.work())?;
        for source in if is_list(value) { items_of(value)? } else { vec![value.clone()] } {
            for (key, value) in entries_of(&source)? {
                map.entry(key).or_insert(value);
            }
        }
    }
    Ok(Value::from_pairs(map))
}

/// What a scalar without quotes stands for, unless it is text.
fn resolve(text: &str) -> Option<Value> {
    if NULL_WORDS.contains(&text) {
        return Some(().into());
    }
    if TRUE_WORDS.contains(&text) || FALSE_WORDS.contains(&text) {
        return Some(TRUE_WORDS.contains(&text).into());
    }
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    if !digits.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
        return None;
    }
    let (digits, sign) = (digits.replace('_', ""), if text.starts_with('-') { -1 } else { 1 });
    if digits.contains('.') {
        let has_bare_exponent = digits.split_once(['e', 'E']).is_some_and(|(_, power)| !power.starts_with(['+', '-']));
        let number = digits.parse::<f64>().ok().filter(|number| number.is_finite() && !has_bare_exponent)?;
        return Some((sign as f64 * number).into());
    }
    let prefixes = [("0x", 16), ("0b", 2), ("0", 8)].into_iter().filter(|_| digits != "0");
    let mut prefixed = prefixes.filter_map(|(prefix, radix)| Some((digits.strip_prefix(prefix)?, radix)));
    let (digits, radix) = prefixed.next().unwrap_or((&digits, 10));
    let number = i64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with(['+', '-']))?;
    Some((sign * number).into())
}

fn write(call: &Call, indent: usize, is_flow: Option<bool>) -> Outcome {
    let indent = call.indent()?.unwrap_or(indent).max(2);
    let is_flow = call.get("default_flow_style").map(|_| call.flag_or("default_flow_style", false)).or(is_flow);
    let mut writer = Writer { out: Buffer::default(), indent, is_flow };
    if call.flag_or("explicit_start", false) {
        writer.out.push(if writer.is_inline(call.value)? { "--- " } else { "---\n" })?;
    }
    writer.node(call.value, 0)?;
    writer.out.finish()
}

impl Writer {
    /// Writes a value and the line break after it. The output stands at `column`, where its further lines start too.
    fn node(&mut self, value: &Value, column: usize) -> Result<(), Error> {
        if self.is_inline(value)? {
            self.inline(value, false)?;
            return self.out.push("\n");
        }
        if is_list(value) {
            for (index, item) in value.try_iter()?.enumerate() {
                self.out.repeat(" ", if index == 0 { 0 } else { column })?;
                self.out.push("-")?;
                self.out.repeat(" ", if self.is_inline(&item)? { 1 } else { self.indent - 1 })?;
                self.node(&item, column + self.indent)?;
            }
            return Ok(());
        }
        for (index, (key, item)) in entries_of(value)?.iter().enumerate() {
            self.out.repeat(" ", if index == 0 { 0 } else { column })?;
            self.inline(key, false)?;
            let inner = if is_list(item) { column } else { column + self.indent };
            if self.is_inline(item)? {
                self.out.push(": ")?;
            } else {
                self.out.push(":\n")?;
                self.out.repeat(" ", inner)?;
            }
            self.node(item, inner)?;
        }
        Ok(())
    }

    fn is_inline(&self, value: &Value) -> Result<bool, Error> {
        let is_collection = |value: &Value| is_list(value) || value.kind() == ValueKind::Map;
        Ok(match self.is_flow {
            _ if !is_collection(value) || value.try_iter()?.next().is_none() => true,
            Some(is_flow) => is_flow,
            None if is_list(value) => !value.try_iter()?.any(|item| is_collection(&item)),
            None => !entries_of(value)?.iter().any(|(_, item)| is_collection(item)),
        })
    }

    /// Writes a value on one line. `is_in_brackets` says whether a comma or bracket would end it.
    fn inline(&mut self, value: &Value, is_in_brackets: bool) -> Result<(), Error> {
        if is_list(value) {
            self.out.push("[")?;
            for (index, item) in value.try_iter()?.enumerate() {
                self.out.push(if index == 0 { "" } else { ", " })?;
                self.inline(&item, true)?;
            }
            self.out.push("]")
        } else if value.kind() == ValueKind::Map {
            self.out.push("{")?;
            for (index, (key, item)) in entries_of(value)?.iter().enumerate() {
                self.out.push(if index == 0 { "" } else { ", " })?;
                self.inline(key, true)?;
                self.out.push(": ")?;
                self.inline(item, true)?;
            }
            self.out.push("}")
        } else if let Some(text) = value.as_str() {
            self.text(text, is_in_brackets)
        } else {
            self.out.push(&inserted_text(value)?)
        }
    }

    fn text(&mut self, text: &str, is_in_brackets: bool) -> Result<(), Error> {
        let is_special =
            |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}');
        if text.contains(is_special) {
            write_string(&mut self.out, text, is_special)
        } else if needs_quotes(text) || (is_in_brackets && text.contains([',', '[', ']', '{', '}', '?', ':'])) {
            self.out.push(&format!("'{}'", text.replace('\'', "''")))
        } else {
            self.out.push(text)
        }
    }
}

/// Whether a reader of YAML 1.1 or 1.2 could take this for anything but this text.
fn needs_quotes(text: &str) -> bool {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let is_made_of = |signs: &str| {
        unsigned.starts_with(|c: char| c.is_ascii_digit())
            && unsigned.chars().all(|c| c.is_ascii_digit() || signs.contains(c))
    };
    let is_date = text.as_bytes().get(4) == Some(&b'-') && text.matches('-').count() >= 2 && is_made_of("-+:.TtZ ");
    let is_number = text.parse::<f64>().is_ok() && text.contains(|c: char| c.is_ascii_digit());
    let is_base_60 = is_made_of(":_.") && text.matches('.').count() <= 1;
    let is_reserved = ["<<", "=", ".inf", ".nan"].iter().any(|word| unsigned.eq_ignore_ascii_case(word));
    let has_indicator = text.starts_with(|c: char| "#,[]{}&*!|>'\"%@` ".contains(c))
        || ["- ", "? ", "---", "...", "0x", "0o"].iter().any(|start| text.starts_with(start))
        || ["-", "?"].contains(&text)
        || text.ends_with([' ', ':'])
        || text.contains(": ")
        || text.contains(" #");
    resolve(text).is_some() || is_date || is_number || is_base_60 || is_reserved || has_indicator
}
