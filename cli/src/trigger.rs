//! What rules and schedules, which both start runs, have in common when they are shown.

use std::time::Duration;

use leasehand_client::{Timestamp, Workflow};
use leasehand_model::limits::DEFAULT_TRIGGERED_TIMEOUT;

use crate::console::{Cell, Console, Tone};
use crate::context::Context;
use crate::words;

/// The limit of each run, if there is one. `own` is the rule's or the schedule's, in which zero means none.
pub fn timeout(own: Option<Duration>, workflow: &Workflow) -> Option<Duration> {
    Some(own.or(workflow.timeout).unwrap_or(DEFAULT_TRIGGERED_TIMEOUT)).filter(|timeout| !timeout.is_zero())
}

/// Prints each text behind its label, in a column, and leaves out those that are empty.
pub fn describe(console: &Console, lines: &[(&str, String)]) {
    let width = lines.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    for (label, text) in lines.iter().filter(|(_, text)| !text.is_empty()) {
        console.say(format_args!("{label:width$}  {text}"));
    }
}

/// Prints a definition's warnings on standard error.
pub fn warn(console: &Console, warnings: &[String]) {
    warnings.iter().for_each(|warning| console.note(Tone::Warning, format_args!("warning: {warning}")));
}

/// Warns that a definition which has just been added stops working when the identity whose rights it has expires.
pub fn warn_of_expiry(cx: &Context, owner: &str, expires_at: Option<Timestamp>) {
    let Some(time) = expires_at else { return };
    let warning = format!(
        "it has the rights of {owner}, who expires {} ({time}), and stops working then; an admin can give it an \
         `owner` that does not expire",
        words::relative(time)
    );
    warn(&cx.console, &[warning]);
}

/// `inventory (active, by ann)`.
pub fn headline(name: &str, paused: bool, author: &str) -> String {
    format!("{name} ({}, by {author})", state(paused))
}

/// `3 steps on role=db`.
pub fn work(workflow: &Workflow) -> String {
    format!("{} on {}", words::count(workflow.all_steps().count(), "step"), workflow.target_summary())
}

pub fn state_cell(paused: bool) -> Cell {
    Cell::toned(if paused { Tone::Warning } else { Tone::Good }, state(paused))
}

fn state(paused: bool) -> &'static str {
    if paused { "paused" } else { "active" }
}
