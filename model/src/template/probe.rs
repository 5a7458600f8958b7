//! Tests that are put into a compiled template, to charge for an operand before the engine goes through it.
//!
//! No template can name them. They are tests and not filters because the engine charges a filter by its value's size.

use std::slice::from_ref;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, State, Value};

use super::tally;
use super::weight::{self, Purpose, glance};

/// The value is about to be indexed or looped over.
pub const GLANCE: &str = "<glance>";
/// It is about to be sliced, which may step over all its items.
pub const SKIP: &str = "<skip>";
/// It is about to be compared, as a key is.
pub const READ: &str = "<read>";
/// It is about to be made into text.
pub const PRINT: &str = "<print>";
/// It is about to be given to `loop.changed`.
pub const KEEP: &str = "<keep>";
/// It came from a call that may have built it.
pub const RETURNED: &str = "<returned>";
/// Each of these takes the value on top of the stack.
pub const OF_OPERANDS: [&str; 6] = [GLANCE, SKIP, READ, PRINT, KEEP, RETURNED];

/// Takes nothing. It gives a price to instructions that the engine runs for free, and notes the fuel so far.
pub const TICK: &str = "<tick>";
/// Takes a long name that is about to be looked up.
pub const NAME: &str = "<name>";
/// Takes a slice, and says whether it is a view. The filter of the same name then copies it.
pub const VIEW: &str = "<view>";

pub fn install(environment: &mut Environment<'_>) {
    for name in OF_OPERANDS {
        environment.add_test(name, move |state: &State, value: &Value| {
            tally::refund(1);
            charge(state, name, value).map(|()| true)
        });
    }
    environment.add_test(TICK, |state: &State| {
        tally::refund(1);
        tally::spend(state, 1).map(|()| true)
    });
    environment.add_test(NAME, |state: &State, name: &Value| {
        tally::refund(2);
        tally::spend(state, glance(name)).map(|()| true)
    });
    environment.add_test(VIEW, |value: &Value| {
        tally::refund(2);
        value.kind() == ValueKind::Iterable
    });
    environment.add_filter(VIEW, |state: &State, value: &Value| {
        tally::refund(1);
        tally::spend(state, value.len().unwrap_or(0) as u64)?;
        weight::settle(value)
    });
}

fn charge(state: &State, probe: &str, value: &Value) -> Result<(), Error> {
    let read = |purpose| weight::read(state, from_ref(value), purpose).map(drop);
    let is_object = value.as_object().is_some();
    match probe {
        READ => read(Purpose::Operand),
        KEEP => read(Purpose::Kept),
        PRINT if is_object => read(Purpose::Operand),
        RETURNED if is_object => read(Purpose::Built),
        SKIP if is_object => tally::spend(state, value.len().unwrap_or(0) as u64 / 12),
        // A text that is sliced with a step is decoded letter by letter.
        SKIP => tally::spend(state, 4 * glance(value)),
        _ => tally::spend(state, glance(value)),
    }
}
