//! NothingIgnored: no controller or agent that lacks a feature runs work that uses it.
//!
//! A case is a request whose workflow requires a feature.

use leasehand_model::{Action, Step};

use super::ledger::AttemptFacts;
use super::{Finding, Ledger};

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let history = ledger.history;
    let requiring = history.submissions.iter().filter(|one| !one.workflow.required_features().is_empty());
    finding.examined += requiring.count() as u64;
    let knows = |known: &[String], required: &[String]| required.iter().all(|name| known.contains(name));
    for AttemptFacts { id, host, step, .. } in ledger.attempts.values().filter(|one| !one.processes.is_empty()) {
        let known = history.agent_features.get(*host).map_or(&[][..], Vec::as_slice);
        let used = used_by(step);
        finding.require(knows(known, &used), || format!("{id} ran on {host}, which lacks {used:?}"));
    }
    for handling in &history.handlings {
        let Some(AttemptFacts { id, step, .. }) = ledger.attempts.get(&handling.attempt) else { continue };
        let required = if handling.leads { ledger.runs[&id.run].workflow.required_features() } else { used_by(step) };
        finding.require(knows(&handling.features, &required), || {
            format!("the order for {id} went through a controller that lacks {required:?}")
        });
    }
}

/// The features that a step names or uses. The model's own list has no say in this.
fn used_by(step: &Step) -> Vec<String> {
    let mut used = step.requires.clone();
    if let Action::Sync(sync) = &step.action {
        let options = [
            (sync.dry_run, "sync-dry-run"),
            (sync.diff, "sync-diff"),
            (sync.keep_modes, "sync-keep-modes"),
            (sync.in_place, "sync-in-place"),
        ];
        used.extend(options.into_iter().filter(|(is_on, _)| *is_on).map(|(_, name)| name.to_owned()));
    }
    used.extend(matches!(step.action, Action::Save(_)).then(|| "artifacts".to_owned()));
    used.extend(matches!(step.action, Action::Playbook(_)).then(|| "playbooks".to_owned()));
    used
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::NothingIgnored;
    use super::super::example::*;
    use crate::history::Handling;

    #[test]
    fn a_job_on_an_older_agent_is_caught() {
        assert_caught(NothingIgnored, "ran on b", |history| _ = history.agent_features.remove(&host("b")));
    }

    #[test]
    fn an_order_through_an_older_controller_is_caught() {
        assert_caught(NothingIgnored, "went through", |history| {
            let attempt = attempt(history, LOSS).id;
            history.handlings.push(Handling { attempt, leads: false, features: Vec::new() });
        });
    }
}
