//! Tests that are put into a compiled template, to charge for an operand before the engine goes through it.
//!
//! No template can name them. They are tests and not filters because the engine charges a filter by its value's size.

use std::slice::from_ref;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, State, Value};

use super::tally;
use super::weight::{self, Purpose, glance};

/// A charge for the value on top of the stack, named for what is about to happen to that value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// The value is about to be indexed or looped over.
    Glance,
    /// It is about to be sliced, which may step over all its items.
    Skip,
    /// It is about to be compared, as a key is.
    Read,
    /// It is about to be made into text.
    Print,
    /// It is about to be given to `loop.changed`.
    Keep,
    /// It came from a call that may have built it.
    Returned,
}

impl Probe {
    pub const ALL: [Probe; 6] = [Probe::Glance, Probe::Skip, Probe::Read, Probe::Print, Probe::Keep, Probe::Returned];

    /// The name of the test that makes the charge.
    pub fn name(self) -> &'static str {
        match self {
            Probe::Glance => "<glance>",
            Probe::Skip => "<skip>",
            Probe::Read => "<read>",
            Probe::Print => "<print>",
            Probe::Keep => "<keep>",
            Probe::Returned => "<returned>",
        }
    }
}

/// Takes nothing. It gives a price to instructions that the engine runs for free, and notes the fuel so far.
pub const TICK: &str = "<tick>";
/// Takes a long name that is about to be looked up.
pub const NAME: &str = "<name>";
/// Takes a slice, and says whether it is a view. The filter of the same name then copies it.
pub const VIEW: &str = "<view>";

pub fn install(environment: &mut Environment<'_>) {
    for probe in Probe::ALL {
        environment.add_test(probe.name(), move |state: &State, value: &Value| {
            tally::refund(1);
            charge(state, probe, value).map(|()| true)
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

fn charge(state: &State, probe: Probe, value: &Value) -> Result<(), Error> {
    let read = |purpose| weight::read(state, from_ref(value), purpose).map(drop);
    let is_object = value.as_object().is_some();
    match probe {
        Probe::Read => read(Purpose::Operand),
        Probe::Keep => read(Purpose::Kept),
        Probe::Print if is_object => read(Purpose::Operand),
        Probe::Returned if is_object => read(Purpose::Built),
        Probe::Skip if is_object => tally::spend(state, value.len().unwrap_or(0) as u64 / 12),
        // A text that is sliced with a step is decoded letter by letter.
        Probe::Skip => tally::spend(state, 4 * glance(value)),
        Probe::Glance | Probe::Print | Probe::Returned => tally::spend(state, glance(value)),
    }
}
