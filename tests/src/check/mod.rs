//! One checker for each named guarantee, over a [`History`] of the simulator or of real processes.

mod approved;
mod at_most_once;
mod cancellable;
mod contained;
mod durable;
#[cfg(test)]
mod example;
mod exclusive;
mod explained;
mod finality;
mod gapless;
mod isolated;
mod killed_for_cause;
mod ledger;
mod no_false_loss;
mod no_leaks;
mod no_orphans;
mod nothing_ignored;
mod notified;
mod trouble;
mod within_budget;

use std::collections::BTreeMap;
use std::fmt;

use self::ledger::Ledger;
use crate::history::History;

/// Violations printed for each guarantee.
const SHOWN: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Guarantee {
    Durable,
    AtMostOnce,
    NoOrphans,
    NoFalseLoss,
    Exclusive,
    Final,
    Explained,
    Cancellable,
    NoLeaks,
    Gapless,
    Isolated,
    Contained,
    Notified,
    KilledForCause,
    NothingIgnored,
    Approved,
    WithinBudget,
}

/// What one checker found. A checker counts each case in `examined` and records each violation, so that a pass on a
/// history which never tested the guarantee can be told from a real one.
#[derive(Clone, Debug, Default)]
pub struct Finding {
    /// How many cases put the guarantee to the test. Each checker says what a case is.
    pub examined: u64,
    pub violations: Vec<String>,
}

/// What all the checkers found. It prints as a short table.
#[derive(Clone, Debug, Default)]
pub struct Report(BTreeMap<Guarantee, Finding>);

/// Runs every checker.
pub fn check(history: &History) -> Report {
    let ledger = Ledger::new(history);
    Report(Guarantee::ALL.into_iter().map(|guarantee| (guarantee, guarantee.check(&ledger))).collect())
}

impl Report {
    /// Fails on any violation, and on too little traffic: fewer cases than `least` gives for a guarantee.
    pub fn verdict(&self, least: impl Fn(Guarantee) -> u64) -> Result<(), String> {
        let mut problems = Vec::new();
        for guarantee in Guarantee::ALL {
            let examined = self.0.get(&guarantee).map_or(0, |finding| finding.examined);
            if !self.violations(guarantee).is_empty() {
                problems.push(format!("{guarantee:?} was violated"));
            } else if examined < least(guarantee) {
                problems
                    .push(format!("too little traffic: {guarantee:?} had {examined} of {} cases", least(guarantee)));
            }
        }
        if problems.is_empty() { Ok(()) } else { Err(format!("{}\n{self}", problems.join("\n"))) }
    }

    pub fn violations(&self, guarantee: Guarantee) -> &[String] {
        self.0.get(&guarantee).map_or(&[], |finding| &finding.violations)
    }

    /// Adds the findings of another history.
    pub fn merge(&mut self, other: Report) {
        for (guarantee, finding) in other.0 {
            let sum = self.0.entry(guarantee).or_default();
            sum.examined += finding.examined;
            sum.violations.extend(finding.violations);
        }
    }
}

impl Guarantee {
    pub const ALL: [Guarantee; 17] = {
        use Guarantee::*;
        [
            Durable,
            AtMostOnce,
            NoOrphans,
            NoFalseLoss,
            Exclusive,
            Final,
            Explained,
            Cancellable,
            NoLeaks,
            Gapless,
            Isolated,
            Contained,
            Notified,
            KilledForCause,
            NothingIgnored,
            Approved,
            WithinBudget,
        ]
    };

    fn check(self, ledger: &Ledger) -> Finding {
        let checker = match self {
            Guarantee::Durable => durable::check,
            Guarantee::AtMostOnce => at_most_once::check,
            Guarantee::NoOrphans => no_orphans::check,
            Guarantee::NoFalseLoss => no_false_loss::check,
            Guarantee::Exclusive => exclusive::check,
            Guarantee::Final => finality::check,
            Guarantee::Explained => explained::check,
            Guarantee::Cancellable => cancellable::check,
            Guarantee::NoLeaks => no_leaks::check,
            Guarantee::Gapless => gapless::check,
            Guarantee::Isolated => isolated::check,
            Guarantee::Contained => contained::check,
            Guarantee::Notified => notified::check,
            Guarantee::KilledForCause => killed_for_cause::check,
            Guarantee::NothingIgnored => nothing_ignored::check,
            Guarantee::Approved => approved::check,
            Guarantee::WithinBudget => within_budget::check,
        };
        let mut finding = Finding::default();
        checker(ledger, &mut finding);
        finding
    }
}

impl Finding {
    fn require(&mut self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds {
            self.violations.push(violation());
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (guarantee, Finding { examined, violations }) in &self.0 {
            writeln!(f, "{:<14} {examined:>9} cases {:>5} violations", format!("{guarantee:?}"), violations.len())?;
            violations.iter().take(SHOWN).try_for_each(|violation| writeln!(f, "    {violation}"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_good_history_passes_and_tests_every_guarantee() {
        check(&example::good()).verdict(|_| 1).unwrap();
    }

    #[test]
    fn too_little_traffic_fails() {
        let problem = check(&History::default()).verdict(|_| 1).unwrap_err();
        assert_eq!(problem.matches("too little traffic").count(), Guarantee::ALL.len());
    }
}
