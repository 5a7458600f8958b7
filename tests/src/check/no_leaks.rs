//! NoLeaks: nothing outlasts its attempt. A case is an inspection, or a process that had to be killed.

use leasehand_model::JobState;

use super::trouble::fault_overlaps;
use super::{Finding, Ledger};
use crate::history::{FaultKind, Inspection};

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let history = ledger.history;
    let slack = history.bounds.slack;
    for Inspection { place, leftovers } in &history.inspections {
        finding.examined += 1;
        finding.require(leftovers.is_empty(), || format!("left in {place}: {}", leftovers.join(", ")));
    }
    for attempt in ledger.attempts.values() {
        for process in &attempt.processes {
            let (id, end) = (attempt.id, process.end());
            finding.examined += u64::from(process.exit_code.is_none());
            finding.require(process.ended.is_some(), || format!("{id} is still alive on {}", process.host));
            // A reboot step whose host never reports is ended by the leader alone. That state does not claim that its
            // process is dead, so it is not checked.
            let judged = attempt.ended.filter(|(_, end)| !attempt.is_reboot() || end.result.is_some());
            if judged.is_some_and(|(_, end)| matches!(end.state, JobState::Cancelled | JobState::TimedOut)) {
                finding
                    .require(end <= attempt.end() + slack, || format!("{id} was alive after it was said to be dead"));
            }
            let paused = fault_overlaps(history, &FaultKind::Paused(process.host.clone()), process.started, end);
            if let Some(timeout) = attempt.step.timeout.filter(|_| !paused) {
                let due = process.started + timeout + attempt.grace() + slack;
                finding.require(end <= due, || {
                    format!("{id} lived until {end:?}, past its time-out and grace at {due:?}")
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::NoLeaks;
    use super::super::example::*;

    #[test]
    fn a_leftover_is_caught() {
        assert_caught(NoLeaks, "zombie 7", |history| history.inspections[0].leftovers.push("zombie 7".into()));
    }

    #[test]
    fn a_descendant_that_survives_a_cancel_is_caught() {
        assert_caught(NoLeaks, "said to be dead", |history| history.processes[2].ended = Some(at(27.0)));
    }

    #[test]
    fn a_time_out_that_is_not_enforced_is_caught() {
        assert_caught(NoLeaks, "past its time-out", |history| step(history, 0).timeout = Some(at(1.0)));
    }
}
