//! Shows what a run was told to do, and what is stored, under the keys of their files.
//!
//! [`describe`] and [`stored`] turn a whole definition into a tree of nodes. The JSON and the text for a terminal are
//! both made from that tree, so neither can leave out what the other has.

mod describe;
mod node;
mod stored;
#[cfg(test)]
mod tests;
mod text;
pub mod yaml;

use leasehand_client::{Rule, Schedule, Stream, Workflow};
use serde_json::Value;

pub use self::describe::{input, workflow};
pub use self::node::Node;
pub use self::stored::{budget, issuer, notifier, policy, rule, runbook, schedule};
pub use self::text::lines;
use crate::console::Console;
use crate::json;

/// Prints text on a terminal, unless JSON is asked for. A pipe or a file always gets JSON, which scripts rely on.
pub fn print(console: &Console, definition: Workflow, wants_json: bool) {
    let tree = workflow(definition);
    if wants_json || !console.is_terminal(Stream::Stdout) {
        json::print(console, &tree.into_json());
        return;
    }
    say(console, &tree);
}

/// Prints a tree as text.
pub fn say(console: &Console, tree: &Node) {
    lines(tree).into_iter().for_each(|line| console.say(line));
}

pub fn workflow_json(definition: Workflow) -> Value {
    workflow(definition).into_json()
}

pub fn rule_json(definition: Rule) -> Value {
    rule(definition).into_json()
}

pub fn schedule_json(definition: Schedule) -> Value {
    schedule(definition).into_json()
}
