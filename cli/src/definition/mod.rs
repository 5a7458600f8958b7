//! Shows what a run was told to do, under the keys of a workflow file.
//!
//! [`describe`] turns the whole workflow into a tree of nodes. The JSON and the text for a terminal are both made
//! from that tree, so neither can leave out what the other has.

mod describe;
mod node;
#[cfg(test)]
mod tests;
mod text;

use leasehand_client::{Rule, Schedule, Stream, Workflow};
use serde_json::Value;

use crate::console::Console;
use crate::json;

/// Prints text on a terminal, unless JSON is asked for. A pipe or a file always gets JSON, which scripts rely on.
pub fn print(console: &Console, workflow: Workflow, wants_json: bool) {
    let tree = describe::workflow(workflow);
    if wants_json || !console.is_terminal(Stream::Stdout) {
        json::print(console, &tree.into_json());
        return;
    }
    for line in text::lines(&tree) {
        console.say(line);
    }
}

pub fn workflow_json(workflow: Workflow) -> Value {
    describe::workflow(workflow).into_json()
}

pub fn rule_json(rule: Rule) -> Value {
    describe::rule(rule).into_json()
}

pub fn schedule_json(schedule: Schedule) -> Value {
    describe::schedule(schedule).into_json()
}
