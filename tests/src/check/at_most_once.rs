//! AtMostOnce: an attempt starts at most once, and only the retry policy makes another. A case is an attempt.

use std::collections::BTreeSet;

use leasehand_model::limits::{MAX_REQUEUES, MAX_RETRIES};
use leasehand_model::{Attempt, AttemptId, EventKind, JobState};

use super::ledger::AttemptFacts;
use super::trouble::fault_overlaps;
use super::{Finding, Ledger};
use crate::history::{FaultKind, Time};

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let mut given = BTreeSet::new();
    let starts = ledger.history.log.iter().filter(|logged| logged.event.kind == EventKind::JobStarted);
    for attempt in starts.filter_map(|logged| logged.event.job.as_ref()?.attempts.last()) {
        finding.require(given.insert(attempt.id), || format!("{} was given out twice", attempt.id));
    }
    for process in &ledger.history.processes {
        let known = ledger.by_fence.contains_key(&process.fence) || ledger.undone_at(process.started);
        finding.require(known, || format!("{} ran fence {}, which was never given out", process.host, process.fence));
    }
    for attempt @ AttemptFacts { id, host, processes, .. } in ledger.attempts.values() {
        finding.examined += 1;
        finding.require(processes.len() <= 1, || format!("{id} started {} times", processes.len()));
        finding.require(processes.iter().all(|process| process.host == **host), || format!("{id} ran off {host}"));
        if attempt.ended.is_some_and(|(_, end)| end.state == JobState::Succeeded) {
            let did = processes.iter().any(|process| process.exit_code == Some(0))
                || attempt.is_reboot() && has_booted(ledger, attempt);
            finding.require(did, || format!("{id} succeeded, but no process of it exited with 0"));
        }
        if id.number > 1 {
            finding.require(is_allowed(ledger, attempt), || format!("the retry policy does not allow {id}"));
        }
    }
}

/// Whether its host went down before it ended. A reboot step cannot tell what the cause was.
fn has_booted(ledger: &Ledger, attempt: &AttemptFacts) -> bool {
    fault_overlaps(ledger.history, &FaultKind::Wrecked(attempt.host.clone()), Time::ZERO, attempt.end())
}

fn is_allowed(ledger: &Ledger, AttemptFacts { id, step, started, .. }: &AttemptFacts) -> bool {
    let end_of = |number| ledger.attempts.get(&AttemptId { number, ..*id })?.ended;
    let earlier = (1..id.number).map(|number| end_of(number).filter(|(end, _)| end.event.seq < started.event.seq));
    let Some(earlier) = earlier.map(|end| Some(end?.1)).collect::<Option<Vec<_>>>() else { return false };
    let asked = earlier.iter().filter(|attempt| asked_for_retry(attempt)).count() as u32;
    let (last, retries) = (earlier[earlier.len() - 1], id.number - 1 - asked.min(MAX_REQUEUES));
    let allowed = if step.until.is_some() { MAX_RETRIES } else { step.retries };
    match last.state {
        _ if asked_for_retry(last) && asked <= MAX_REQUEUES => true,
        JobState::Failed | JobState::TimedOut => retries <= allowed,
        JobState::Lost => step.retry_lost && retries <= allowed.max(1),
        _ => false,
    }
}

fn asked_for_retry(attempt: &Attempt) -> bool {
    let result = attempt.result.as_ref();
    result.is_some_and(|result| result.exit_code == Some(75) && result.outputs.contains_key("retry_after"))
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::AtMostOnce;
    use super::super::example::*;

    #[test]
    fn a_second_start_is_caught() {
        assert_caught(AtMostOnce, "started 2 times", |history| history.processes.push(history.processes[0].clone()));
    }

    #[test]
    fn a_retry_that_nobody_asked_for_is_caught() {
        assert_caught(AtMostOnce, "does not allow", |history| step(history, 0).retry_lost = false);
    }

    #[test]
    fn a_success_that_never_ran_is_caught() {
        assert_caught(AtMostOnce, "no process of it", |history| _ = history.processes.remove(1));
    }
}
