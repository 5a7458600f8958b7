//! Finds what differs between a run and the last approved one of its runbook.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use leasehand_client::{ApprovedRun, HostName, Review, Workflow};
use similar::{Algorithm, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use super::work::Work;
use crate::words;

const CONTEXT_LINES: usize = 2;
/// After this long, a comparison is still right, but may be longer than it need be.
const PATIENCE: Duration = Duration::from_secs(1);

/// For each part of the work, the lines that have gone, behind `-`, and those that have come, behind `+`.
pub fn between(
    (earlier, then): (&ApprovedRun, &Work),
    (review, now): (&Review, &Work),
) -> [(&'static str, Vec<String>); 4] {
    [
        ("inputs", diff(&input_lines(&earlier.workflow), &input_lines(&review.workflow), 0)),
        ("hosts", hosts(&earlier.hosts, &review.all_hosts)),
        ("definition", diff(&then.definition, &now.definition, CONTEXT_LINES)),
        ("files", diff(&then.file_lines(), &now.file_lines(), CONTEXT_LINES)),
    ]
}

/// Each value is JSON, which shows where a text begins and ends.
pub fn input_lines(workflow: &Workflow) -> Vec<String> {
    workflow.inputs.iter().map(|(name, value)| format!("{name}: {value}")).collect()
}

fn hosts(old: &[HostName], new: &[HostName]) -> Vec<String> {
    let (old, new) = (BTreeSet::from_iter(old), BTreeSet::from_iter(new));
    let sides = [('-', Vec::from_iter(old.difference(&new))), ('+', Vec::from_iter(new.difference(&old)))];
    let changed = sides.into_iter().filter(|(_, hosts)| !hosts.is_empty());
    changed.map(|(sign, hosts)| format!("{sign} {}", words::list(&hosts))).collect()
}

fn diff(old: &[String], new: &[String], context: usize) -> Vec<String> {
    let operations = capture_diff_slices_deadline(Algorithm::Patience, old, new, Some(Instant::now() + PATIENCE));
    let mut lines = Vec::new();
    for group in group_diff_ops(operations, context) {
        if !lines.is_empty() && context > 0 {
            lines.push("...".to_owned());
        }
        for (tag, gone, come) in group.iter().map(|operation| operation.as_tag_tuple()) {
            let sign = if tag == DiffTag::Equal { ' ' } else { '-' };
            lines.extend(old[gone].iter().map(|line| format!("{sign} {line}")));
            if tag != DiffTag::Equal {
                lines.extend(new[come].iter().map(|line| format!("+ {line}")));
            }
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_is_listed_with_its_neighbours() {
        let lines = |text: &str| Vec::from_iter(text.chars().map(String::from));
        assert!(diff(&lines("abc"), &lines("abc"), 1).is_empty());
        assert_eq!(diff(&lines("abcdef"), &lines("Abcdefg"), 1), ["- a", "+ A", "  b", "...", "  f", "+ g"]);
        assert_eq!(diff(&[], &lines("a"), 0), ["+ a"]);
    }
}
