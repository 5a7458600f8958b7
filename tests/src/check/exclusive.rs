//! Exclusive: no lock has more holders than its limit, a guarded job never runs twice at once, and fences rise.
//!
//! Locks are judged by when processes really lived. A case is a process or run that took a lock which another had
//! taken before it, or a retry of a guarded job.

use std::collections::BTreeMap;

use leasehand_model::{AttemptId, EventKind};

use super::ledger::AttemptFacts;
use super::trouble::fault_overlaps;
use super::{Finding, Ledger};
use crate::history::{FaultKind, Process};

struct Holder<'a> {
    id: AttemptId,
    limit: u32,
    process: &'a Process,
}

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let mut locks = BTreeMap::<_, Vec<_>>::new();
    for attempt @ AttemptFacts { id, step, .. } in ledger.attempts.values().filter(|one| one.step.is_guarded()) {
        for process in stoppable_processes(ledger, attempt) {
            for lock in &step.locks {
                locks.entry(&lock.name).or_default().push(Holder { id: *id, limit: lock.limit, process });
            }
            let retry = ledger.attempts.get(&AttemptId { number: id.number + 1, ..*id });
            for retry in retry.iter().flat_map(|retry| &retry.processes) {
                finding.examined += 1;
                finding.require(process.end() <= retry.started, || {
                    format!("{id} lived until {:?}, and its retry started at {:?}", process.ended, retry.started)
                });
            }
        }
    }
    locks.into_iter().for_each(|(name, holders)| check_lock(name, holders, finding));
    check_run_locks(ledger, finding);
    check_fences(ledger, finding);
}

/// The attempt's processes, but for those that nothing on their host could have stopped.
fn stoppable_processes<'a>(ledger: &Ledger, attempt: &AttemptFacts<'a>) -> Vec<&'a Process> {
    let paused = FaultKind::Paused(attempt.host.clone());
    let processes = attempt.processes.iter().copied();
    processes.filter(|process| !fault_overlaps(ledger.history, &paused, attempt.started.at, process.end())).collect()
}

fn check_lock(name: &str, mut holders: Vec<Holder>, finding: &mut Finding) {
    holders.sort_by_key(|holder| (holder.process.started, holder.process.fence));
    let mut alive: Vec<&Holder> = Vec::new();
    for (earlier, holder) in holders.iter().zip(holders.iter().skip(1)) {
        let now = holder.process.started;
        alive.push(earlier);
        alive.retain(|other| other.process.end() > now);
        let limit = alive.iter().map(|other| other.limit).fold(holder.limit, u32::min);
        finding.examined += 1;
        finding.require(alive.len() < limit as usize, || {
            let others: Vec<_> =
                alive.iter().map(|other| format!("{} until {:?}", other.id, other.process.ended)).collect();
            format!("{} started at {now:?} under {name}:{limit}, which was held by {}", holder.id, others.join(", "))
        });
        finding.require(earlier.limit.min(holder.limit) > 1 || earlier.process.fence < holder.process.fence, || {
            format!("{} took {name} after {}, with a lower fence", holder.id, earlier.id)
        });
    }
}

fn check_run_locks(ledger: &Ledger, finding: &mut Finding) {
    let locked = ledger.runs.iter().filter(|(id, run)| !run.workflow.run_lock.is_empty() && !ledger.undone(**id));
    let mut spans = Vec::from_iter(locked.filter_map(|(id, run)| {
        Some((&run.workflow.run_lock, run.started?.event.seq, run.finished.map_or(u64::MAX, |end| end.event.seq), id))
    }));
    spans.sort();
    for ((name, _, end, first), (other, start, _, second)) in spans.iter().zip(spans.iter().skip(1)) {
        if name == other {
            finding.examined += 1;
            finding.require(end < start, || format!("run {second} started while {first} held the run lock {name}"));
        }
    }
}

fn check_fences(ledger: &Ledger, finding: &mut Finding) {
    let starts = ledger.history.log.iter().filter(|logged| logged.event.kind == EventKind::JobStarted);
    let mut highest = 0;
    for attempt in starts.filter_map(|logged| logged.event.job.as_ref()?.attempts.last()) {
        let (id, fence) = (attempt.id, attempt.fence);
        finding.require(fence > highest, || format!("{id} has fence {fence}, after {highest} was given out"));
        highest = highest.max(fence);
    }
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::Exclusive;
    use super::super::example::*;
    use super::*;

    #[test]
    fn two_holders_are_caught() {
        assert_caught(Exclusive, "which was held by", |history| history.processes[2].started = at(21.5));
    }

    #[test]
    fn the_smallest_limit_applies() {
        assert_caught(Exclusive, "under db:1", |history| {
            step(history, 1).locks[0].limit = 5;
            history.processes[2].started = at(21.5);
        });
    }

    #[test]
    fn a_retry_beside_its_lost_attempt_is_caught_unless_the_machine_was_paused() {
        let mut history = assert_caught(Exclusive, "its retry", |history| history.processes[0].ended = Some(at(22.0)));
        history.faults.push(fault(FaultKind::Paused(host("a")), 5.0, 22.0));
        assert!(super::super::check(&history).violations(Exclusive).is_empty());
    }

    #[test]
    fn two_runs_under_one_run_lock_are_caught() {
        assert_caught(Exclusive, "held the run lock", |history| {
            history.submissions.iter_mut().for_each(|submission| submission.workflow.run_lock = "release".into());
        });
    }

    #[test]
    fn a_fence_that_does_not_rise_is_caught() {
        assert_caught(Exclusive, "has fence 1", |history| attempt(history, LOSS + 1).fence = 1);
    }
}
