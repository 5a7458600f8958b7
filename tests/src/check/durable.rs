//! Durable: what was acknowledged survives, and requests with one key make one run. A case is an answered request.

use std::collections::{BTreeMap, BTreeSet};

use leasehand_model::EventKind;

use super::{Finding, Ledger};

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let history = ledger.history;
    let shown: BTreeSet<_> = history.finals.iter().map(|view| view.run.id).collect();
    for submission in &history.submissions {
        let Some(id) = submission.run.filter(|id| !ledger.undone(*id)) else { continue };
        let name = &submission.workflow.name;
        let logged = ledger.runs.get(&id).and_then(|run| run.submitted.event.run.as_ref());
        finding.examined += 1;
        finding.require(shown.contains(&id), || format!("run {id} was acknowledged, and cannot be shown"));
        finding.require(logged.is_some_and(|run| run.name == *name), || {
            format!("run {id} was acknowledged for {name}, and the log does not have it so")
        });
    }

    let mut by_name = BTreeMap::new();
    let submitted = history.log.iter().filter(|logged| logged.event.kind == EventKind::RunSubmitted);
    for run in submitted.filter_map(|logged| logged.event.run.as_ref()) {
        finding.require(ledger.runs.contains_key(&run.id), || format!("nobody asked for run {}", run.id));
        if run.schedule.is_empty() && run.rule.is_empty() && !ledger.undone(run.id) {
            let first = *by_name.entry(&run.name).or_insert(run.id);
            finding.require(first == run.id, || format!("one request or key made both {first} and {}", run.id));
        }
    }

    let log: BTreeMap<_, _> = history.log.iter().map(|logged| (logged.event.seq, &logged.event)).collect();
    for event in history.event_readers.iter().flat_map(|follower| &follower.events) {
        let kept = log.get(&event.seq).map_or(!history.restores.is_empty(), |kept| *kept == event);
        finding.require(kept, || format!("event {} ({}) was read, and is not in the log so", event.seq, event.tag));
    }
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::Durable;
    use super::super::example::*;

    #[test]
    fn a_vanished_run_is_caught() {
        assert_caught(Durable, "cannot be shown", |history| _ = history.finals.remove(0));
    }

    #[test]
    fn two_runs_for_one_key_are_caught() {
        assert_caught(Durable, "made both", |history| {
            let mut twin = history.log[0].clone();
            twin.event.run.as_mut().unwrap().id = run(9);
            history.log.push(twin);
        });
    }

    #[test]
    fn an_event_that_changed_after_it_was_read_is_caught() {
        assert_caught(Durable, "was read", |history| history.log[3].event.source = "other".into());
    }
}
