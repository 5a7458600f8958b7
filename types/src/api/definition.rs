//! The stored definitions that a folder of configuration has.

use crate::{Budget, Policy, Rule, Runbook, Schedule};

/// A definition that is to be checked before any of its folder is stored.
#[derive(Clone, Debug)]
pub enum Definition {
    Runbook(Runbook),
    Schedule(Schedule),
    Rule(Rule),
    Policy(Policy),
    Budget(Budget),
}

/// What will have been stored by the time that a [`Definition`] is.
#[derive(Clone, Debug, Default)]
pub struct Assumed {
    /// The runbook that a schedule or rule names.
    pub runbook: Option<Runbook>,
    /// The names of budgets.
    pub budgets: Vec<String>,
    /// Who is to store them.
    pub author: String,
}

impl Assumed {
    #[doc(hidden)]
    pub const NOTHING: &Assumed = &Assumed { runbook: None, budgets: Vec::new(), author: String::new() };
}
