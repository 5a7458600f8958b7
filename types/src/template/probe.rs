//! Tests that are put into a compiled template, to charge for an operand before the engine goes through it.
//!
//! No template can name them. They are tests and not filters because the engine charges a filter by its value's size.

use std::slice::from_ref;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, State, Value};

use super::usage;
use super::weight::{self, Purpose, access_work};

/// A charge for the value on top of the stack, named for what is about to happen to that value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// The value is about to be indexed or looped over.
    Access,
    /// The value is about to be sliced, which may step over all its items.
    Slice,
    /// The value is about to be traversed in full, as a key is when it is compared.
    Traverse,
    /// The value is about to be made into text.
    Print,
    /// The value is about to be given to `loop.changed`, which keeps it.
    Retain,
    /// The value came from a call that may have built it.
    Returned,
}

impl Probe {
    pub const ALL: [Probe; 6] =
        [Probe::Access, Probe::Slice, Probe::Traverse, Probe::Print, Probe::Retain, Probe::Returned];

    /// The name of the test that makes the charge.
    pub fn name(self) -> &'static str {
        match self {
            Probe::Access => "<access>",
            Probe::Slice => "<slice>",
            Probe::Traverse => "<traverse>",
            Probe::Print => "<print>",
            Probe::Retain => "<retain>",
            Probe::Returned => "<returned>",
        }
    }
}

/// A test with no operand. The engine runs some instructions for free, so a loop of them could run unchecked. This
/// charges one unit of work, and records the fuel used so far.
pub const TICK: &str = "<tick>";
/// A test that charges for a long name, which is about to be looked up.
pub const LONG_NAME: &str = "<long-name>";
/// A test that says whether a slice is a lazy view. If it is, the filter of the same name copies it.
pub const VIEW: &str = "<view>";

/// Each probe refunds the fuel of the instructions that were added for it, so it takes none from the template.
pub fn install(environment: &mut Environment<'_>) {
    for probe in Probe::ALL {
        environment.add_test(probe.name(), move |state: &State, value: &Value| {
            usage::refund(1);
            charge(state, probe, value).map(|()| true)
        });
    }
    environment.add_test(TICK, |state: &State| {
        usage::refund(1);
        usage::charge_work(state, 1).map(|()| true)
    });
    environment.add_test(LONG_NAME, |state: &State, name: &Value| {
        usage::refund(2);
        usage::charge_work(state, access_work(name)).map(|()| true)
    });
    environment.add_test(VIEW, |value: &Value| {
        usage::refund(2);
        value.kind() == ValueKind::Iterable
    });
    environment.add_filter(VIEW, |state: &State, value: &Value| {
        usage::refund(1);
        usage::charge_work(state, value.len().unwrap_or(0) as u64)?;
        weight::materialize(value)
    });
}

fn charge(state: &State, probe: Probe, value: &Value) -> Result<(), Error> {
    let traverse = |purpose| weight::charge_traversal(state, from_ref(value), purpose).map(drop);
    let is_object = value.as_object().is_some();
    match probe {
        Probe::Traverse => traverse(Purpose::Operand),
        Probe::Retain => traverse(Purpose::Retained),
        Probe::Print if is_object => traverse(Purpose::Operand),
        Probe::Returned if is_object => traverse(Purpose::Built),
        Probe::Slice if is_object => usage::charge_work(state, value.len().unwrap_or(0) as u64 / 12),
        // A text that is sliced with a step is decoded letter by letter.
        Probe::Slice => usage::charge_work(state, 4 * access_work(value)),
        Probe::Access | Probe::Print | Probe::Returned => usage::charge_work(state, access_work(value)),
    }
}
