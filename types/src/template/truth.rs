//! The one rule for whether a value holds as a condition.
//!
//! Inputs, outputs, labels and facts arrive as text, and the engine takes any text but the empty one for true. Nobody
//! means `false` or `no` to be true, so every place that asks for a value's truth goes through this module.

use std::sync::Arc;

use minijinja::value::{Object, ObjectRepr, ValueKind};
use minijinja::{Environment, Error, State, Value, filters};

use super::usage;

/// The test that `instrument` puts before a branch. It refuses an undefined value, as the branch itself would.
pub const CONDITION: &str = "<condition>";
/// The test for `select` and its like when they name none. An item that lacks the attribute does not pass.
pub const SELECTED: &str = "<selected>";
/// The filters that make a [`Pair`], and that take either side of one. Any other value passes through those two.
pub const PAIR: &str = "<pair>";
pub const PAIRED_VALUE: &str = "<pair-value>";
pub const PAIRED_CONDITION: &str = "<pair-condition>";

const FALSE_WORDS: [&str; 4] = ["false", "no", "off", "0"];

/// What an expression with `and` or `or` comes to as a value, and as a condition. Only a variable ever holds one.
#[derive(Debug)]
struct Pair([Value; 2]);

impl Object for Pair {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

pub fn install(environment: &mut Environment<'_>) {
    environment.add_filter(PAIR, |value: Value, condition: Value| Value::from_object(Pair([value, condition])));
    for (side, name) in [PAIRED_VALUE, PAIRED_CONDITION].into_iter().enumerate() {
        environment.add_filter(name, move |value: &Value| {
            usage::refund(1);
            value.downcast_object_ref::<Pair>().map_or(value, |pair| &pair.0[side]).clone()
        });
    }
    let strictly = |state: &State, value: &Value| Ok::<_, Error>(filters::bool(state, value)? && decide(state, value)?);
    environment.add_filter("bool", strictly);
    environment.add_test(CONDITION, move |state: &State, value: &Value| {
        usage::refund(1);
        strictly(state, value)
    });
    environment.add_test(SELECTED, decide);
    // These agree with `== true` and `== false`. Otherwise `is not false` would hold for the text `false`.
    for (word, flag) in [("true", true), ("false", false)] {
        environment.add_test(word, move |state: &State, value: &Value| {
            charge_trimming(state, value)?;
            Ok::<_, Error>(match value.as_str() {
                Some(text) => text.trim().eq_ignore_ascii_case(word),
                None => value.kind() == ValueKind::Bool && value.is_true() == flag,
            })
        });
    }
}

pub fn is_true(value: &Value) -> bool {
    let spells_false = |text: &str| FALSE_WORDS.iter().any(|word| text.eq_ignore_ascii_case(word));
    value.is_true() && !value.as_str().map(str::trim).is_some_and(spells_false)
}

/// The same as [`is_true`], for use while a template runs.
pub fn decide(state: &State, value: &Value) -> Result<bool, Error> {
    charge_trimming(state, value).map(|()| is_true(value))
}

/// Only the spaces around a text are gone through, and there may be millions of them.
fn charge_trimming(state: &State, value: &Value) -> Result<(), Error> {
    match value.as_str().map_or(0, |text| text.len() - text.trim().len()) / 16 {
        0 => Ok(()),
        work => usage::charge_work(state, work as u64),
    }
}
