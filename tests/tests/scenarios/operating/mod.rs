//! The commands with which users watch, hold, find, resume and undo releases.

mod budgets;
mod display;
mod parents;
mod pause;
mod reruns;
mod search;

use leasehand_tests::harness::{Cluster, Launch};
use serde_json::Value;

/// `apply` of this file. `WORK` stands for the directory in which its jobs are to work.
fn apply(cluster: &Cluster, text: &str) -> Launch {
    let file = cluster.sandbox.write("workflow.yaml", text.replace("WORK", &cluster.sandbox.work("")));
    cluster.cli(["apply", &file])
}

/// A command of the admin's, whose words hold no space.
fn admin(cluster: &Cluster, line: &str) -> Launch {
    cluster.cli(line.split(' '))
}

/// Submits without following, and gives the run's id.
async fn detach(launch: Launch) -> String {
    launch.args(["--detach"]).run().await.exits(0).stdout.trim().to_owned()
}

async fn shown(cluster: &Cluster, run: &str) -> Value {
    cluster.cli(["show", run, "--json"]).run().await.exits(0).json()
}

/// One field of each item of an array, as text.
fn each<'a>(items: &'a Value, field: &str) -> Vec<&'a str> {
    items.as_array().unwrap().iter().map(|item| item[field].as_str().unwrap_or("null")).collect()
}

/// The words of each line of a table that has `word` among them.
fn rows<'a>(table: &'a str, word: &str) -> Vec<Vec<&'a str>> {
    table.lines().map(|line| Vec::from_iter(line.split_whitespace())).filter(|row| row.contains(&word)).collect()
}
