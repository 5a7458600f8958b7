//! Isolated: a process sees its own step's text, byte for byte, and nothing of another's. A case is a process.

use std::collections::BTreeSet;

use leasehand_model::Action;

use super::ledger::AttemptFacts;
use super::{Finding, Ledger};

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let steps = ledger.runs.values().flat_map(|run| run.workflow.all_steps());
    let names: BTreeSet<_> = steps.flat_map(|step| step.env.keys()).collect();
    for AttemptFacts { id, host, fence, step, processes, .. } in ledger.attempts.values() {
        for process in processes {
            finding.examined += 1;
            let own = [
                ("LEASEHAND_HOST", host.to_string()),
                ("LEASEHAND_RUN", id.run.to_string()),
                ("LEASEHAND_ATTEMPT", id.number.to_string()),
                ("LEASEHAND_FENCE", fence.to_string()),
            ];
            let given = names.iter().map(|name| (name.as_str(), step.env.get(*name)));
            for (name, wanted) in given.chain(own.iter().map(|(name, value)| (*name, Some(value)))) {
                let seen = process.env.get(name);
                finding.require(seen == wanted, || format!("{id} saw {name} as {seen:?}, and was given {wanted:?}"));
            }
            let faithful = match &step.action {
                Action::Exec(argv) => argv.ends_with(&process.args),
                Action::Shell(text) => process.args.last().is_none_or(|last| last == text),
                _ => true,
            };
            finding.require(faithful, || {
                format!("{id} saw the words {:?}, and was given {:?}", process.args, step.action)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Guarantee::Isolated;
    use super::super::example::*;

    #[test]
    fn a_variable_of_another_run_is_caught() {
        assert_caught(Isolated, "saw ONLY_1", |history| {
            history.processes[2].env.insert("ONLY_1".into(), "$HOME".into());
        });
    }

    #[test]
    fn expanded_text_is_caught() {
        assert_caught(Isolated, "saw the words", |history| history.processes[0].args = vec!["root".into()]);
    }
}
