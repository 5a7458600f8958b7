//! Words the failure of a template for its author.

use minijinja::{Error, ErrorKind};

use super::Meter;
use crate::admission::clipped;
use crate::contain::Panic;
use crate::limits::{MAX_RUN_BYTES, MAX_TEMPLATE_FUEL};

/// The meter's units for a panic.
const PANIC_COST: u64 = 1_000;

/// Why a template cannot be expanded. The message is meant for its author.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct TemplateError {
    message: String,
}

impl TemplateError {
    pub(super) fn new(message: String) -> TemplateError {
        TemplateError { message }
    }
}

/// Turns the engine's error into a message that quotes the tag at fault.
pub(super) fn explain(error: &Error, source: &str) -> TemplateError {
    let line = error
        .line()
        .filter(|_| source.trim_end().contains('\n'))
        .map(|line| format!(" on line {line}"))
        .unwrap_or_default();
    let tag = tag_at(source, error.range().map_or(0, |range| range.start));
    let cause = match error.kind() {
        ErrorKind::UndefinedError => "a value is undefined".to_owned(),
        ErrorKind::OutOfFuel => format!("the template takes more than the limit of {MAX_TEMPLATE_FUEL} operations"),
        ErrorKind::WriteFailure => format!("the template gives more than the limit of {MAX_RUN_BYTES} bytes"),
        kind => error.detail().map_or_else(|| kind.to_string(), |detail| clipped(detail, 200)),
    };
    TemplateError::new(format!("{cause}{line}, in `{tag}`"))
}

/// The whole tag around a position in the source, which says more than the one token there.
pub(super) fn tag_at(source: &str, offset: usize) -> String {
    let start = source.get(..offset).and_then(|before| before.rfind("{{").max(before.rfind("{%")));
    let rest = &source[start.unwrap_or(0)..];
    let close = ["}}", "%}"].iter().filter_map(|delimiter| rest.find(delimiter)).min();
    clipped(&rest[..close.map_or(rest.len(), |close| close + 2)], 120)
}

pub(super) fn explain_panic(panic: &Panic, source: &str, meter: &Meter) -> TemplateError {
    meter.charge(PANIC_COST);
    let jumps = source.contains("with") && (source.contains("break") || source.contains("continue"));
    let hint = if jumps { "; `break` and `continue` cannot leave a `with` block" } else { "" };
    let cause = clipped(&panic.message, 120);
    let source = clipped(source, 120);
    TemplateError::new(format!("the template engine failed ({cause}), in `{source}`{hint}"))
}
