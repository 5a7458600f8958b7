//! Counts what one expansion costs, and ends it at the limits.
//!
//! The engine's fuel pays for instructions and for what they produce. It does not pay for what they only go through,
//! such as the keys of a sort, so that is counted apart, as work. The count is in a thread-local, because the engine
//! drops its own state when a template fails.

use std::cell::Cell;

use minijinja::{Error, ErrorKind, State};

use crate::limits::{MAX_TEMPLATE_FUEL, MAX_TEMPLATE_WORK};

/// The fuel that the engine is given. Probes use its fuel too but are not held against the template, so this is above
/// the template's limit, which [`charge_work`] enforces.
pub const ENGINE_FUEL: u64 = 2 * MAX_TEMPLATE_FUEL;

thread_local! {
    static CURRENT: Cell<Usage> = Cell::default();
}

/// What the template that is running on this thread has cost so far.
///
/// Checks add to it with [`charge_work`] before they do the work, and must pass its error on to stop the template.
/// Whoever runs a template calls [`take`] afterwards, even after a failure or a panic. There is one count for each
/// thread, so one template must not be run from within another.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// The engine's count when it was last seen.
    pub engine_fuel: u64,
    /// The part of `engine_fuel` that probes took.
    probe_fuel: u64,
    pub work: u64,
    /// Work that fuel has already paid for, but at less than its real cost. It is charged to the meter, and does not
    /// count against the limit on work.
    pub paid_work: u64,
}

impl Usage {
    /// The operations that count against the template.
    pub fn fuel(&self) -> u64 {
        self.engine_fuel.saturating_sub(self.probe_fuel)
    }
}

/// Ends the count, and starts the next from zero.
pub fn take() -> Usage {
    CURRENT.take()
}

/// Charges for work that is about to be done.
pub fn charge_work(state: &State, work: u64) -> Result<(), Error> {
    let mut usage = CURRENT.get();
    usage.engine_fuel = state.fuel_levels().map_or(0, |(spent, _)| spent);
    let allowed = usage.work.saturating_add(work) <= MAX_TEMPLATE_WORK;
    // Work that is refused is never done, so it is not counted.
    if allowed {
        usage.work += work;
    }
    CURRENT.set(usage);
    if usage.fuel() > MAX_TEMPLATE_FUEL {
        return Err(ErrorKind::OutOfFuel.into());
    }
    if !allowed {
        return Err(Error::new(ErrorKind::InvalidOperation, work_limit_message()));
    }
    Ok(())
}

/// Gives back the fuel of instructions that the template's author did not write.
pub fn refund(fuel: u64) {
    let usage = CURRENT.get();
    CURRENT.set(Usage { probe_fuel: usage.probe_fuel + fuel, ..usage });
}

pub fn note_paid_work(work: u64) {
    let usage = CURRENT.get();
    CURRENT.set(Usage { paid_work: usage.paid_work + work, ..usage });
}

pub fn work_limit_message() -> String {
    format!("the template goes through more than the limit of {MAX_TEMPLATE_WORK} values")
}
