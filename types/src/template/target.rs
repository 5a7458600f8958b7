//! What a `{{ }}` may insert into a target, or a pattern of tags.

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

use super::inserted_text;
use crate::admission::clipped;

/// Writes a value into a target that the user who wrote it submits. A list stands for the union of its entries.
pub fn write_any(value: &Value) -> Result<String, Error> {
    write_union(value, inserted_text)
}

/// Writes a value into a rule's target. The sender of an event could insert a pattern such as `*` and widen the target,
/// so the value must be a plain name, or a list of them.
pub fn write_names(value: &Value) -> Result<String, Error> {
    write_union(value, |value| {
        let text = inserted_text(value)?;
        if is_plain_name(&text) {
            return Ok(text);
        }
        let hint = if text.contains(',') { "; several names must come as a list" } else { "" };
        let refusal =
            format!("{:?} is not a plain name, and an event may not widen a target{hint}", clipped(&text, 60));
        Err(Error::new(ErrorKind::InvalidOperation, refusal))
    })
}

/// Whether a text can stand for no more than one host in a target.
pub fn is_plain_name(text: &str) -> bool {
    let is_plain = !text.is_empty() && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c));
    is_plain && !text.eq_ignore_ascii_case("all")
}

/// Whether a value is a list that [`write_any`] would write as a union of plain names.
pub fn is_list_of_names(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) && write_names(value).is_ok()
}

/// Writes a value into a pattern of tags, where it must stand for itself.
pub fn write_literal(value: &Value) -> Result<String, Error> {
    let text = inserted_text(value)?;
    if text.contains(['*', '?']) {
        let refusal =
            format!("{:?} is a pattern, and may not widen the events that are waited for", clipped(&text, 60));
        return Err(Error::new(ErrorKind::InvalidOperation, refusal));
    }
    Ok(text)
}

/// Several entries go in parentheses. Without them, `role=db&{{ list }}` would limit only the first.
fn write_union(value: &Value, write: impl Fn(&Value) -> Result<String, Error>) -> Result<String, Error> {
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) {
        return write(value);
    }
    let entries = value.try_iter()?.map(|entry| write(&entry)).collect::<Result<Vec<_>, _>>()?;
    match &entries[..] {
        [] => Err(Error::new(ErrorKind::InvalidOperation, "the list of hosts is empty")),
        [only] => Ok(only.clone()),
        _ => Ok(format!("({})", entries.join(","))),
    }
}
