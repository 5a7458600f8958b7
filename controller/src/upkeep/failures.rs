//! Tells every controller which of the leader's upkeep is failing, so that any of them can say so in `status`.
//!
//! The leader keeps the list in the store, under the lease of its registration. Readers look only at the list of the
//! controller that leads, so a former leader's is never taken for the present.

use std::collections::BTreeMap;
use std::time::Duration;

use leasehand_model::ControllerId;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::node::Node;
use crate::store::{Op, StoreError};

/// Outside the layout's root, so that neither a backup nor an older controller takes a list for a record.
const LISTS: &str = "/leasehand/upkeep/";
/// An S3 server's error can be a whole page.
const MAX_CAUSE_CHARS: usize = 1_000;
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// One kind of upkeep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Archiving,
    Retention,
    Compaction,
    Weighing,
}

/// The latest error of each task that keeps failing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Failures(BTreeMap<String, String>);

impl Task {
    pub const ALL: [Task; 4] = [Task::Archiving, Task::Retention, Task::Compaction, Task::Weighing];

    /// Its word in the log, in metrics and in the store.
    pub fn name(self) -> &'static str {
        match self {
            Task::Archiving => "archiving",
            Task::Retention => "retention",
            Task::Compaction => "compaction",
            Task::Weighing => "weighing",
        }
    }

    fn consequence(self) -> &'static str {
        match self {
            Task::Archiving => "archiving is failing, so finished runs and events stay in the store",
            Task::Retention => "retention is failing, so what is past --retain is not deleted",
            Task::Compaction => "compaction is failing, so the store's history grows",
            Task::Weighing => "weighing the store is failing, so --high-water does not apply",
        }
    }
}

impl Failures {
    /// Those of the controller that leads, whichever that is.
    pub async fn read(node: &Node) -> Result<Failures, StoreError> {
        let leader = node.members.borrow().leader.as_ref().map(|leader| leader.id);
        let Some(leader) = leader else { return Ok(Failures::default()) };
        let list = node.store.get(&key(leader)).await?;
        Ok(Failures(list.and_then(|item| serde_json::from_slice(&item.value).ok()).unwrap_or_default()))
    }

    /// A sentence for `status`, if the task is failing.
    pub fn problem(&self, task: Task) -> Option<String> {
        self.0.get(task.name()).map(|cause| format!("{}: {cause}", task.consequence()))
    }

    pub(super) fn insert(&mut self, task: Task, cause: &str) {
        let words = cause.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
        let line = words.collect::<Vec<_>>().join(" ");
        self.0.insert(task.name().to_owned(), line.chars().take(MAX_CAUSE_CHARS).collect());
    }

    /// Returns whether the task was failing.
    pub(super) fn remove(&mut self, task: Task) -> bool {
        self.0.remove(task.name()).is_some()
    }
}

/// Keeps this leader's list in the store, and never returns. It begins by deleting the list of any earlier term under
/// the same registration.
pub(super) async fn publish(node: &Node, mut failures: watch::Receiver<Failures>) {
    loop {
        let (list, registered) = (failures.borrow_and_update().clone(), node.registration.borrow().registered);
        let op = registered.map(|me| match list.0.is_empty() {
            true => Op::Delete(key(me.id)),
            false => {
                let value = serde_json::json!(list.0).to_string().into();
                Op::Put { key: key(me.id), value, lease: Some(me.lease) }
            }
        });
        let stored = match op {
            Some(op) => node.store.commit(Vec::new(), vec![op]).await.is_ok(),
            None => false,
        };
        if !stored || failures.changed().await.is_err() {
            sleep(RETRY_AFTER).await;
        }
    }
}

fn key(leader: ControllerId) -> String {
    format!("{LISTS}{leader}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cause_becomes_one_bounded_line() {
        let mut failures = Failures::default();
        failures.insert(Task::Retention, "<Error>\r\n  <Code>\x1b[2JDenied");
        failures.insert(Task::Compaction, &"é".repeat(5_000));
        assert!(failures.problem(Task::Retention).unwrap().ends_with("deleted: <Error> <Code> [2JDenied"));
        assert_eq!(failures.problem(Task::Compaction).unwrap().matches('é').count(), MAX_CAUSE_CHARS);
        assert!(failures.remove(Task::Retention) && failures.problem(Task::Retention).is_none());
    }
}
