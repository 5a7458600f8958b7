//! KilledForCause: only a cancel, a time-out, its lease or the end of its session kills an attempt, and its record
//! says which. A case is an attempt whose process was killed, on a host that nobody wrecked meanwhile.

use leasehand_model::{EventKind, JobState, Phase};

use super::ledger::AttemptFacts;
use super::trouble::{disruptions, fault_overlaps};
use super::{Finding, Ledger};
use crate::history::{FaultKind, Time};

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let (history, slack) = (ledger.history, ledger.history.bounds.slack);
    for attempt @ AttemptFacts { id, host, step, started, .. } in ledger.intact_attempts() {
        let killed = attempt.processes.iter().find(|process| process.exit_code.is_none());
        let (Some(death), Some((_, end))) = (killed.and_then(|process| process.ended), attempt.ended) else { continue };
        if fault_overlaps(history, &FaultKind::Wrecked((*host).clone()), started.at, death.max(attempt.end())) {
            continue;
        }
        finding.examined += 1;
        let stopped = was_stopped(ledger, attempt, death + slack) || has_outlasted_run(ledger, attempt, death + slack);
        let timed_out = step.timeout.is_some_and(|timeout| attempt.end() + slack >= started.at + timeout);
        let has_cause = match end.state {
            JobState::Cancelled => stopped,
            JobState::TimedOut => stopped || timed_out,
            // A lost attempt runs on unless it is guarded, and so may yet meet its time-out or a cancel.
            JobState::Lost => {
                let out_of_touch =
                    disruptions(history, host).iter().any(|disruption| disruption.from <= attempt.end() + slack);
                stopped || step.timeout.is_some() || (step.is_guarded() && out_of_touch)
            }
            _ => false,
        };
        finding.require(has_cause, || format!("{id} was killed with no cause, and is {} ({})", end.state, end.reason));
        finding.require(!end.reason.is_empty(), || format!("{id} was killed, and its record does not say why"));
    }
}

/// The run's time-out bounds each step that follows a failure too, and the log has no event for that.
fn has_outlasted_run(ledger: &Ledger, attempt: &AttemptFacts, by: Time) -> bool {
    let run = &ledger.runs[&attempt.id.run];
    let follows_failure = run.step(attempt.id.job.step).is_some_and(|(_, phase, _)| phase != Phase::Steps);
    follows_failure && run.workflow.timeout.is_some_and(|timeout| by.max(attempt.end()) >= run.submitted.at + timeout)
}

/// A cancel of a run that has ended leaves no event, and still ends its lost attempts.
fn was_stopped(ledger: &Ledger, attempt: &AttemptFacts, by: Time) -> bool {
    let (history, run) = (ledger.history, attempt.id.run);
    let mut stops = history.log.iter().filter(|logged| logged.event.kind == EventKind::RunStopping);
    stops.any(|logged| logged.event.run_id() == Some(run) && logged.at <= by.max(attempt.end()))
        || history.cancels.iter().any(|cancel| cancel.run == run)
}

#[cfg(test)]
mod tests {
    use leasehand_model::JobState;

    use super::super::Guarantee::KilledForCause;
    use super::super::example::*;

    #[test]
    fn a_kill_that_nobody_asked_for_is_caught() {
        assert_caught(KilledForCause, "no cause", |history| {
            history.cancels.clear();
            history.log.remove(CANCELLED - 1);
        });
    }

    #[test]
    fn a_time_out_that_the_step_does_not_have_is_caught() {
        assert_caught(KilledForCause, "no cause", |history| attempt(history, LOSS).state = JobState::TimedOut);
    }

    #[test]
    fn a_record_that_gives_no_reason_is_caught() {
        assert_caught(KilledForCause, "does not say why", |history| attempt(history, CANCELLED).reason.clear());
    }
}
