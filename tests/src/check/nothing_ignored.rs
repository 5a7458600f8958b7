//! NothingIgnored: no controller or agent that lacks a feature runs work that uses it.
//!
//! A case is a request whose workflow requires a feature.

use super::ledger::AttemptFacts;
use super::{Finding, Ledger};

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let history = ledger.history;
    let requiring = history.submissions.iter().filter(|one| !one.workflow.required_features().is_empty());
    finding.examined += requiring.count() as u64;
    let knows = |known: &[String], required: &[String]| required.iter().all(|name| known.contains(name));
    for AttemptFacts { id, host, step, .. } in ledger.attempts.values().filter(|one| !one.processes.is_empty()) {
        let known = history.agent_features.get(*host).map_or(&[][..], Vec::as_slice);
        finding
            .require(knows(known, &step.requires), || format!("{id} ran on {host}, which lacks {:?}", step.requires));
    }
    for handling in &history.handlings {
        let Some(AttemptFacts { id, step, .. }) = ledger.attempts.get(&handling.attempt) else { continue };
        let required =
            if handling.leads { ledger.runs[&id.run].workflow.required_features() } else { step.requires.clone() };
        finding.require(knows(&handling.features, &required), || {
            format!("the order for {id} went through a controller that lacks {required:?}")
        });
    }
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
