//! Isolated: a process sees its own step's text, byte for byte, and nothing of another's. A case is a process.

use std::collections::BTreeSet;

use leasehand_model::{Action, RunId};
use serde_json::Value;

use super::ledger::AttemptFacts;
use super::{Finding, Ledger};

pub fn check(ledger: &Ledger, finding: &mut Finding) {
    let steps = ledger.runs.values().flat_map(|run| run.workflow.all_steps());
    let names: BTreeSet<_> = steps.flat_map(|step| step.env.keys()).collect();
    for AttemptFacts { id, host, fence, step, processes, .. } in ledger.attempts.values() {
        let meant = |text: &String| expanded(ledger, id.run, text).unwrap_or_else(|| text.clone());
        for process in processes {
            finding.examined += 1;
            let own = [
                ("LEASEHAND_HOST", host.to_string()),
                ("LEASEHAND_RUN", id.run.to_string()),
                ("LEASEHAND_ATTEMPT", id.number.to_string()),
                ("LEASEHAND_FENCE", fence.to_string()),
            ];
            let given = names.iter().map(|name| (name.as_str(), step.env.get(*name).map(meant)));
            for (name, wanted) in given.chain(own.map(|(name, value)| (name, Some(value)))) {
                let seen = process.env.get(name).cloned();
                // A scripted story checks for itself what its templates come to.
                let is_scripted = step.env.get(name).is_some_and(|text| is_scripted(text));
                finding.require(seen == wanted || (is_scripted && seen.is_some()), || {
                    format!("{id} saw {name} as {seen:?}, and was given {wanted:?}")
                });
            }
            let faithful = match &step.action {
                Action::Exec(argv) | Action::Reboot(argv) => {
                    Vec::from_iter(argv.iter().map(meant)).ends_with(&process.args)
                }
                Action::Shell(text) => process.args.last().is_none_or(|last| last == text),
                _ => true,
            };
            finding.require(faithful, || {
                format!("{id} saw the words {:?}, and was given {:?}", process.args, step.action)
            });
        }
    }
}

fn is_scripted(text: &str) -> bool {
    ["{{ host.", "{{ steps.", "{{ batch."].iter().any(|start| text.contains(start))
}

/// What a text stands for, if it is one of the templates that histories use. The real engine has no say in this.
fn expanded(ledger: &Ledger, id: RunId, text: &str) -> Option<String> {
    let run = ledger.runs.get(&id).filter(|run| run.workflow.templates)?;
    let value: Value = match text {
        // A run that goes on from another has the id of the first, which steps may have put in paths.
        "{{ run.id }}" => {
            let earlier = |id: &RunId| {
                let run = ledger.runs.get(id)?.submitted.event.run.as_ref()?;
                run.resumes.or(run.rolls_back)
            };
            return std::iter::successors(Some(id), earlier).last().map(|first| first.to_string());
        }
        "{{ inputs.text }}" => serde_json::from_str(run.workflow.inputs.get("text")?).ok()?,
        "{{ event.data.text }}" => {
            let seq: u64 = run.submitted.event.run.as_ref()?.name.parse().ok()?;
            let event = &ledger.history.log.iter().find(|logged| logged.event.seq == seq)?.event;
            serde_json::from_str::<Value>(&event.data).ok()?["text"].take()
        }
        _ => return None,
    };
    value.as_str().map(str::to_owned)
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
