//! The one rule for whether a value holds as a condition.
//!
//! Inputs, outputs, labels and facts arrive as text, and the engine takes any text but the empty one for true. Nobody
//! means `false` or `no` to be true, so every place that asks for a value's truth goes through this module.

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, State, Value, filters};

use super::usage;

/// The test that `instrument` puts before a branch. It refuses an undefined value, as the branch itself would.
pub const CONDITION: &str = "<condition>";
/// The test for `select` and its like when they name none. An item that lacks the attribute does not pass.
pub const SELECTED: &str = "<selected>";

const FALSE_WORDS: [&str; 4] = ["false", "no", "off", "0"];

pub fn install(environment: &mut Environment<'_>) {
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
