//! Recognises a caller's text that a step has written to an output, so that it does not pass for a host's own.
//!
//! No analysis can follow a value through a program, and distrusting every output would refuse a path from `mktemp`. So
//! this compares values, and finds only text that has come back unchanged.

use minijinja::Value;
use minijinja::value::ValueKind;

use super::shell::is_plain;
use super::trace::Insertion;
use super::{CallerText, Sources, Taint};
use crate::template::Meter;

/// The bytes that are searched for one text. A caller who gives more values than that allows has every output distrusted.
const MAX_SEARCHED_BYTES: usize = 4 << 20;
/// Taking one of the caller's values costs about as much as searching this many bytes.
const BYTES_PER_VALUE: usize = 256;

/// Counts as the caller's each part of `text` that comes from a host and repeats one of their `inputs`.
pub fn mark(text: &str, insertions: &mut [Insertion], caller: &CallerText, inputs: &Value, meter: &Meter) {
    let cost = |typed: &str| text.len() + insertions.len() * (BYTES_PER_VALUE + typed.len());
    let typed = texts_in(caller.inputs().iter().filter_map(|name| inputs.get_attr(name).ok()), cost, meter);
    for insertion in insertions.iter_mut().filter(|insertion| insertion.site.taint.all().has_host()) {
        // `quote` adds characters around a value and within it, so both sides are compared without any of those.
        let added: &[char] = if insertion.is_quoted { &['\'', '"', '\\'] } else { &[] };
        let value = text[insertion.range.clone()].replace(added, "");
        let is_echo = |typed: &Value| {
            let typed = typed.as_str().unwrap_or_default();
            let is_harmful = typed.contains("..") || !is_plain(typed);
            match typed.replace(added, "").as_str() {
                "" => value.is_empty(),
                typed if is_harmful => value.contains(typed),
                // Elsewhere than at the start, a plain word can be no option, program or absolute path.
                typed => value.starts_with(typed),
            }
        };
        if typed.as_ref().is_none_or(|typed| typed.iter().any(is_echo)) {
            insertion.site.taint |= Taint::raw(Sources::CALLER);
        }
    }
}

/// Every text within some values, the keys of maps too. None if searching for them all would cost too much.
fn texts_in(values: impl Iterator<Item = Value>, cost_of: impl Fn(&str) -> usize, meter: &Meter) -> Option<Vec<Value>> {
    let (mut pending, mut texts, mut room) = (Vec::from_iter(values), Vec::new(), MAX_SEARCHED_BYTES);
    while let Some(value) = pending.pop() {
        let cost = match value.as_str() {
            Some(text) => cost_of(text),
            None => BYTES_PER_VALUE * (1 + value.len().unwrap_or(0)),
        };
        room = room.checked_sub(cost)?;
        meter.charge_text(cost);
        let members = || value.try_iter().into_iter().flatten();
        match value.kind() {
            ValueKind::String => texts.push(value.clone()),
            ValueKind::Seq => pending.extend(members()),
            ValueKind::Map => pending.extend(members().flat_map(|key| [value.get_item(&key).unwrap_or_default(), key])),
            _ => {}
        }
    }
    Some(texts)
}
