//! Filters that read JSON, and that write it as Python does, so that a file which Ansible wrote is not changed.

use minijinja::value::{Serde, ValueKind};
use minijinja::{Error, Value};

use super::call::{
    BYTES_PER_WORK, Buffer, Call, Function, Outcome, entries_of, function, invalid, items_of, mismatch, text_of,
};
use crate::template::cache::parsed_bytes;
use crate::template::inserted_text;

pub const FILTERS: &[Function] = &[
    function("from_json", "", read),
    function("to_json", "* indent sort_keys ensure_ascii separators", |call| write(call, call.indent()?)),
    function("to_nice_json", "indent sort_keys * ensure_ascii", |call| write(call, call.indent()?.or(Some(4)))),
];

struct Writer {
    out: Buffer,
    indent: Option<usize>,
    comma: String,
    colon: String,
    is_ascii: bool,
}

fn read(call: &Call) -> Outcome {
    let text = call.input()?;
    call.charge((parsed_bytes(&text) / BYTES_PER_WORK) as u64)?;
    let json: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| invalid(format!("the text is not JSON: {error}")))?;
    Ok(Value::from(Serde(&json)))
}

fn write(call: &Call, indent: Option<usize>) -> Outcome {
    let (comma, colon) = match call.get("separators") {
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
        Some(given) => match &items_of(given)?[..] {
            [comma, colon] => (text_of(comma)?.into_owned(), text_of(colon)?.into_owned()),
            _ => return Err(mismatch("two separators", given)),
        },
    };
    let is_ascii = call.flag_or("ensure_ascii", true);
    let mut writer = Writer { out: Buffer::default(), indent, comma, colon, is_ascii };
    writer.value(call.value, 0)?;
    writer.out.finish()
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let (brackets, entries): (_, Vec<_>) = match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => (["[", "]"], value.try_iter()?.map(|item| (None, item)).collect()),
            ValueKind::Map => {
                (["{", "}"], entries_of(value)?.into_iter().map(|(key, item)| (Some(key), item)).collect())
            }
            ValueKind::None | ValueKind::Bool | ValueKind::Number => return self.out.push(&inserted_text(value)?),
            _ => return self.text(&text_of(value)?),
        };
        self.out.push(brackets[0])?;
        for (index, (key, item)) in entries.iter().enumerate() {
            self.out.push(if index == 0 { "" } else { &self.comma })?;
            self.new_line(depth + 1)?;
            if let Some(key) = key {
                self.text(&inserted_text(key)?)?;
                self.out.push(&self.colon)?;
            }
            self.value(item, depth + 1)?;
        }
        if !entries.is_empty() {
            self.new_line(depth)?;
        }
        self.out.push(brackets[1])
    }

    fn text(&mut self, text: &str) -> Result<(), Error> {
        write_string(&mut self.out, text, |letter| self.is_ascii && letter > '~')
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.indent else { return Ok(()) };
        self.out.push("\n")?;
        self.out.repeat(" ", indent * depth)
    }
}

/// Writes text between double quotes. Beyond what JSON demands, it escapes the letters that `is_unwanted` picks.
pub fn write_string(out: &mut Buffer, text: &str, is_unwanted: impl Fn(char) -> bool) -> Result<(), Error> {
    out.push("\"")?;
    for letter in text.chars() {
        match letter {
            '"' => out.push("\\\""),
            '\\' => out.push("\\\\"),
            '\n' => out.push("\\n"),
            '\r' => out.push("\\r"),
            '\t' => out.push("\\t"),
            '\u{8}' => out.push("\\b"),
            '\u{c}' => out.push("\\f"),
            _ if letter < ' ' || is_unwanted(letter) => {
                letter.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| out.push(&format!("\\u{unit:04x}")))
            }
            _ => out.push(letter.encode_utf8(&mut [0; 4])),
        }?;
    }
    out.push("\"")
}
