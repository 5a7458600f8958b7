//! Bounds the lists and maps that a template builds.
//!
//! Values share their parts, so twenty operations can build one that takes a million to print, compare or drop.

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use crate::limits::{MAX_TEMPLATE_VALUE_BYTES, MAX_TEMPLATE_VALUE_DEPTH};

/// Filters that no template can name: for a new value, and for one that goes into a namespace.
pub const BUILT: &str = "<built>";
pub const STORED: &str = "<stored>";
/// So much weight costs one operation.
const BYTES_PER_FUEL: usize = 64;

pub fn install(environment: &mut Environment<'_>) {
    for (name, depth) in [(BUILT, 0), (STORED, 1)] {
        environment.add_filter(name, move |state: &State, value: Value| -> Result<Value, Error> {
            charge(state, &value, depth)?;
            // A lazy sequence can wrap another, to a depth that no walk would see.
            Ok(if value.kind() == ValueKind::Iterable { value.try_iter()?.collect() } else { value })
        });
    }
}

/// Refuses a list or map that is too large or deep, and charges for the walk.
pub fn charge(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    let mut bytes = 0;
    if value.as_object().is_some() {
        weigh(value, depth, &mut bytes)?;
    }
    state.consume_fuel((bytes / BYTES_PER_FUEL) as u64)
}

fn weigh(value: &Value, depth: usize, bytes: &mut usize) -> Result<(), Error> {
    let refuse = |problem: String| Err(Error::new(ErrorKind::InvalidOperation, problem));
    *bytes += 1 + depth + value.as_str().map_or(0, str::len);
    if *bytes > MAX_TEMPLATE_VALUE_BYTES {
        return refuse(format!("a value is larger than the limit of {MAX_TEMPLATE_VALUE_BYTES} bytes"));
    }
    if depth > MAX_TEMPLATE_VALUE_DEPTH {
        return refuse(format!("a value is nested deeper than the limit of {MAX_TEMPLATE_VALUE_DEPTH}"));
    }
    // It could grow after it was weighed, or come to hold itself.
    if depth > 0 && value.as_object().is_some_and(|object| object.type_name().ends_with("Namespace")) {
        return refuse("a namespace cannot be put inside another value".to_owned());
    }
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.try_for_each(|item| weigh(&item, depth + 1, bytes)),
        ValueKind::Map => value.try_iter()?.try_for_each(|key| {
            weigh(&key, depth + 1, bytes).and_then(|()| weigh(&value.get_item(&key)?, depth + 1, bytes))
        }),
        _ => Ok(()),
    }
}
