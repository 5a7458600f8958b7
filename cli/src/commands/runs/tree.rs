//! Orders a listing so that children come under their parent, and folds them if they are many.

use std::collections::{HashMap, HashSet};

use leasehand_client::{Run, RunId};

/// A parent has rows for this many children, down to this depth.
const SHOWN_CHILDREN: usize = 3;
const MAX_DEPTH: usize = 3;

#[derive(Debug)]
pub enum Row<'a> {
    Run(&'a Run),
    /// A parent of many of the listing's runs, which is not in it itself.
    Unlisted(RunId),
    /// The children of `parent` that have no row.
    Folded {
        parent: RunId,
        runs: Vec<&'a Run>,
    },
}

/// Each row with its depth. `runs` are newest first.
pub fn rows(runs: &[Run]) -> Vec<(usize, Row<'_>)> {
    let listed = HashSet::<_>::from_iter(runs.iter().map(|run| run.id));
    let mut children = HashMap::<RunId, Vec<&Run>>::new();
    for run in runs {
        if let Some(parent) = run.parent {
            children.entry(parent).or_default().push(run);
        }
    }
    let mut rows = Vec::new();
    for run in runs {
        match run.parent.map(|parent| (parent, &children[&parent])) {
            Some((parent, _)) if listed.contains(&parent) => {}
            // A playbook's sessions can fill a listing, and push their parent out of it.
            Some((parent, siblings)) if siblings.len() > SHOWN_CHILDREN => {
                if siblings[0].id == run.id {
                    rows.push((0, Row::Unlisted(parent)));
                    add_children(&mut rows, &children, parent, 1);
                }
            }
            _ => {
                rows.push((0, Row::Run(run)));
                add_children(&mut rows, &children, run.id, 1);
            }
        }
    }
    rows
}

fn add_children<'a>(
    rows: &mut Vec<(usize, Row<'a>)>,
    children: &HashMap<RunId, Vec<&'a Run>>,
    parent: RunId,
    depth: usize,
) {
    let Some(all) = children.get(&parent) else { return };
    let (shown, folded) = all.split_at(if depth > MAX_DEPTH { 0 } else { all.len().min(SHOWN_CHILDREN) });
    for run in shown {
        rows.push((depth, Row::Run(run)));
        add_children(rows, children, run.id, depth + 1);
    }
    if !folded.is_empty() {
        rows.push((depth, Row::Folded { parent, runs: folded.to_vec() }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each pair is a run's number and its parent's, or zero.
    fn drawn(pairs: &[(u64, u64)]) -> Vec<String> {
        let run = |&(number, parent): &(u64, u64)| {
            let mut run = Run::default();
            (run.id, run.parent) = (RunId::new(number, 0), (parent > 0).then(|| RunId::new(parent, 0)));
            run
        };
        let runs = Vec::from_iter(pairs.iter().map(run));
        let draw = |(depth, row)| match row {
            Row::Run(run) => format!("{}{}", "-".repeat(depth), run.id.number()),
            Row::Unlisted(id) => format!("({})", id.number()),
            Row::Folded { runs, .. } => format!("{}+{}", "-".repeat(depth), runs.len()),
        };
        rows(&runs).into_iter().map(draw).collect()
    }

    #[test]
    fn children_come_under_their_parent_and_only_the_newest_have_rows() {
        let pairs = [(9, 0), (8, 7), (7, 2), (6, 2), (5, 2), (4, 2), (3, 1), (2, 0)];
        assert_eq!(drawn(&pairs), ["9", "3", "2", "-7", "--8", "-6", "-5", "-+1"]);
    }

    #[test]
    fn many_children_of_a_run_that_is_not_listed_are_folded_too() {
        assert_eq!(drawn(&[(6, 1), (5, 0), (4, 1), (3, 1), (2, 1)]), ["(1)", "-6", "-4", "-3", "-+1", "5"]);
    }
}
