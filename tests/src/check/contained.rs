//! Contained: what a user, host or event supplies fails its own run or reaction, and nothing else.
//!
//! A case is a workflow, rule or schedule that was made to do harm. Whether it delays other jobs' deadlines is checked
//! by NoOrphans, which allows no extra time for hostile input.

use leasehand_model::EventKind;

use super::{Finding, Ledger};

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let history = ledger.history;
    finding.examined += history.hostile.len() as u64;
    finding.violations.extend(history.breakdowns.iter().map(|why| format!("a controller broke down: {why}")));
    for event in history.log.iter().map(|logged| &logged.event) {
        let (reason, names) = match (&event.run, event.kind) {
            (Some(run), _) => (&run.reason, vec![&*run.name, &run.rule, &run.schedule]),
            (_, EventKind::RuleFailed | EventKind::ScheduleSkipped) => {
                (&event.data, event.tag.split('/').skip(1).take(1).collect())
            }
            _ => continue,
        };
        let is_hostile = names.iter().any(|name| history.hostile.contains(*name));
        finding.require(is_hostile || !reason.contains("quarantined"), || {
            format!("{} did no harm, and was quarantined: {reason}", event.tag)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::Contained;
    use super::super::example::*;

    #[test]
    fn a_controller_that_breaks_down_is_caught() {
        assert_caught(Contained, "broke down", |history| history.breakdowns.push("a commit is too large".into()));
    }

    #[test]
    fn the_quarantine_of_a_bystander_is_caught() {
        assert_caught(Contained, "did no harm", |history| {
            history.log[8].event.run.as_mut().unwrap().reason = "quarantined after a fault".into();
        });
    }
}
