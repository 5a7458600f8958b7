//! Cancellable: a cancel ends the job, at once or when its host is back, and tells the truth about whether it ran.
//!
//! Rollback and clean-up steps may run after a cancel, and are not checked. A case is an attempt of any other step that was running,
//! or had a live process, when its run was cancelled.

use std::time::Duration;

use leasehand_model::{AttemptId, Phase};

use super::ledger::AttemptFacts;
use super::trouble::{disruptions, fault_overlaps};
use super::{Finding, Ledger};
use crate::history::{Cancellation, FaultKind, History, Time};

/// For the order to reach the host, and the result to come back.
const ROUND_TRIP: Duration = Duration::from_secs(1);

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let history = ledger.history;
    for Cancellation { run, at } in history.cancels.iter().filter(|cancel| !ledger.undone(cancel.run)) {
        let attempts = ledger.attempts.range(AttemptId::all_of(*run)).map(|(_, attempt)| attempt);
        for attempt in attempts.filter(|one| matches!(one.phase, Phase::Steps | Phase::Rescue)) {
            let AttemptFacts { id, host, started, processes, .. } = attempt;
            finding.require(started.at <= *at + history.bounds.slack, || {
                format!("{id} was given out at {:?}, after the cancel at {at:?}", started.at)
            });
            let last_alive = processes.iter().map(|process| process.end()).fold(attempt.end(), Time::max);
            if last_alive > *at && !fault_overlaps(history, &FaultKind::Paused((*host).clone()), *at, last_alive) {
                let due = deadline(history, attempt, *at);
                finding.examined += 1;
                finding.require(last_alive <= due, || {
                    format!("{id} was cancelled at {at:?} and due to end by {due:?}, and went on until {last_alive:?}")
                });
            }
        }
    }
    for attempt in ledger.attempts.values() {
        let denied = attempt.ended.and_then(|(_, end)| end.result.as_ref()).is_some_and(|result| !result.ran);
        finding.require(!denied || attempt.processes.is_empty(), || format!("{} ran, and is said not to", attempt.id));
    }
}

fn deadline(history: &History, attempt: &AttemptFacts, cancelled: Time) -> Time {
    // A result that was dropped on the way is repeated within two heartbeats.
    let allowed = attempt.grace() + ROUND_TRIP + history.bounds.slack;
    let after_trouble = allowed + history.bounds.lease * 2 / 5;
    let mut due = cancelled + allowed;
    for disruption in disruptions(history, attempt.host) {
        if disruption.from <= due {
            due = due.max(disruption.until + after_trouble);
        }
    }
    due
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::Cancellable;
    use super::super::example::*;

    #[test]
    fn a_process_that_outlives_its_cancel_is_caught() {
        assert_caught(Cancellable, "went on until", |history| history.processes[2].ended = Some(at(40.0)));
    }

    #[test]
    fn a_start_after_the_cancel_is_caught() {
        assert_caught(Cancellable, "after the cancel", |history| history.cancels[0].at = at(22.0));
    }

    #[test]
    fn a_job_that_ran_and_is_said_not_to_is_caught() {
        assert_caught(Cancellable, "said not to", |history| {
            attempt(history, CANCELLED).result.as_mut().unwrap().ran = false;
        });
    }
}
