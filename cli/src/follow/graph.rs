//! Lays out stages as lines of a graph, in which a stage hangs below the last one that it needs.
//!
//! ```text
//! * build
//! * migrate
//! |-* workers
//! | * drain
//! `-* web
//! ```

use std::collections::HashMap;

use leasehand_client::RunStage;

/// Branches that are nested deeper than this are not indented further.
const MAX_INDENT: usize = 16;

/// One stage's line.
#[derive(Debug)]
pub struct Node {
    /// The stage's place in the run.
    pub index: usize,
    /// The branches that lead to it, and its id.
    pub text: String,
}

/// The lines in the order in which to print them. A stage needs only stages that come before it.
pub fn layout(stages: &[RunStage]) -> Vec<Node> {
    let (mut places, mut roots, mut children) = (HashMap::new(), Vec::new(), vec![Vec::new(); stages.len()]);
    for (index, stage) in stages.iter().enumerate() {
        match stage.needs.iter().filter_map(|need| places.get(need).copied()).max() {
            Some(parent) => Vec::push(&mut children[parent], index),
            None => roots.push(index),
        }
        places.insert(&stage.id, index);
    }
    // Each entry has the stage, what stands before it, and what stands before those below it.
    let (mut nodes, mut stack) = (Vec::new(), Vec::<(usize, String, String)>::new());
    let branch = |stack: &mut Vec<_>, siblings: &[usize], indent: &str| {
        for (place, index) in siblings.iter().enumerate().rev() {
            let (own, below) = match siblings.len() - place {
                _ if siblings.len() == 1 => ("", ""),
                1 => ("`-", "  "),
                _ => ("|-", "| "),
            };
            let below = if indent.len() < MAX_INDENT { below } else { "" };
            stack.push((*index, format!("{indent}{own}"), format!("{indent}{below}")));
        }
    };
    branch(&mut stack, &roots, "");
    while let Some((index, own, below)) = stack.pop() {
        nodes.push(Node { index, text: format!("{own}* {}", stages[index].id) });
        branch(&mut stack, &children[index], &below);
    }
    nodes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_stays_in_its_column_and_a_fork_branches() {
        let stage = |(id, needs): (&str, &[&str])| {
            let mut stage = RunStage::default();
            (stage.id, stage.needs) = (id.into(), needs.iter().map(|need| need.to_string()).collect());
            stage
        };
        let stages = [("a", &[][..]), ("b", &["a"]), ("c", &["b"]), ("d", &["b"]), ("e", &["c"]), ("f", &["a", "d"])];
        let lines = Vec::from_iter(layout(&stages.map(stage)).into_iter().map(|node| node.text));
        assert_eq!(lines, ["* a", "* b", "|-* c", "| * e", "`-* d", "  * f"]);
    }
}
