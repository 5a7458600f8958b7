//! What rules and schedules, which both start runs, have in common when they are shown.

use std::time::Duration;

use leasehand_client::{Timestamp, Workflow};
use leasehand_model::limits::DEFAULT_TRIGGERED_TIMEOUT;

use crate::console::{Cell, Console, Tone};
use crate::context::Context;
use crate::definition::{self, Node};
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
    warn(&cx.console, expiry_warning(owner, expires_at).as_slice());
}

pub fn expiry_warning(owner: &str, expires_at: Option<Timestamp>) -> Option<String> {
    expires_at.map(|time| {
        format!(
            "it has the rights of {owner}, who expires {} ({time}), and stops working then; an admin can give it an \
             `owner` that does not expire",
            words::relative(time)
        )
    })
}

/// One for each of the policies that bind a definition though their `except` names it.
pub fn exception_warnings(lapsed: &[String]) -> Vec<String> {
    let warning = |policy| {
        format!(
            "policy {policy} names it in `except`, but its runs there wait for approval until an admin has added it, \
             and any runbook that it starts"
        )
    };
    lapsed.iter().map(warning).collect()
}

/// `inventory (active, by ann)`.
pub fn headline(name: &str, state: State, author: &str) -> String {
    format!("{name} ({}, by {author})", state.word())
}

/// Whose rights it has, and for how long.
pub fn owner(name: &str, expires_at: Option<Timestamp>) -> String {
    match expires_at {
        Some(time) if time > words::now() => format!("{name} (expires {})", words::relative(time)),
        Some(time) => format!("{name} (expired {})", words::relative(time)),
        None => name.to_owned(),
    }
}

/// Prints a whole definition below the lines that sum it up.
pub fn show_definition(console: &Console, tree: Node) {
    console.say("");
    definition::say(console, &Node::fields([("definition", tree)]));
}

/// `3 steps on role=db`, or `runbook restart`.
pub fn work(runbook: &str, workflow: &Workflow) -> String {
    if !runbook.is_empty() {
        return format!("runbook {runbook}");
    }
    format!("{} on {}", words::count(workflow.all_steps().count(), "step"), workflow.target_summary())
}

/// Whether a schedule or rule starts runs.
#[derive(Clone, Copy)]
pub enum State {
    Active,
    Paused,
    /// It is not paused, and still cannot start its next run.
    Problem,
}

impl State {
    pub fn of(is_paused: bool, has_problem: bool) -> State {
        match (is_paused, has_problem) {
            (true, _) => State::Paused,
            (false, true) => State::Problem,
            (false, false) => State::Active,
        }
    }

    pub fn cell(self) -> Cell {
        let tone = match self {
            State::Active => Tone::Good,
            State::Paused => Tone::Warning,
            State::Problem => Tone::Bad,
        };
        Cell::toned(tone, self.word())
    }

    fn word(self) -> &'static str {
        match self {
            State::Active => "active",
            State::Paused => "paused",
            State::Problem => "problem",
        }
    }
}
