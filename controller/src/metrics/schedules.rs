//! The metrics of each schedule.
//!
//! Whether a schedule has a problem is found by trying its tick, and trying 10,000 could take the leader many seconds.
//! So a scrape refreshes as many as its budget allows, from where the last one stopped, and reports the others as they
//! were last seen.

use std::collections::BTreeMap;
use std::sync::Arc;

use leasehand_model::Timestamp;
use leasehand_model::leader::{ScheduleHealth, cost};
use prometheus_client::registry::Registry;

use super::Gauges;
use crate::node::Node;

/// What one scrape may cost the leader. It is spent a round at a time, with the leader's own work in between.
const BUDGET: u64 = 100 * cost::ROUND;

#[derive(Default)]
pub struct Schedules {
    seen: BTreeMap<String, ScheduleHealth>,
    /// The name of the one that was refreshed last.
    latest: String,
}

impl Schedules {
    /// What it has refreshed is kept if the call is dropped. None if this controller does not lead.
    pub async fn refresh(&mut self, node: &Node) -> Option<()> {
        let Some(leader) = node.leading.borrow().clone() else {
            *self = Schedules::default();
            return None;
        };
        let mut names = leader.read(|view| view.schedule_names()).await.ok()?;
        self.seen.retain(|name, _| names.binary_search(name).is_ok());
        let next = names.partition_point(|name| *name <= self.latest);
        names.rotate_left(next);
        let (names, mut done, mut spent) = (Arc::new(names), 0, 0);
        while done < names.len() && spent < BUDGET {
            let all = names.clone();
            let read = leader.read(move |view| view.schedule_health(&all[done..]));
            // A schedule whose trial is at fault must not keep those behind it from their turn.
            self.latest = names[done].clone();
            let (slice, cost) = read.await.ok()?;
            for health in slice {
                self.latest = names[done].clone();
                self.seen.extend(health.map(|health| (self.latest.clone(), health)));
                done += 1;
            }
            spent += cost;
        }
        Some(())
    }

    pub fn register(&self, registry: &mut Registry) {
        let [paused, problem, result, success, due] = std::array::from_fn(|_| Gauges::default());
        let seconds = |time: Timestamp| time.0 as f64 / 1000.0;
        for (name, health) in &self.seen {
            let mut labels = vec![("schedule", name.clone())];
            paused.get_or_create(&labels).set(health.is_paused.into());
            problem.get_or_create(&labels).set(health.has_problem.into());
            success.get_or_create(&labels).set(health.last_success_at.map_or(0.0, seconds));
            if let Some(time) = health.due_at {
                due.get_or_create(&labels).set(seconds(time));
            }
            labels.push(("state", health.last_state.map_or("none", |state| state.as_str()).to_owned()));
            result.get_or_create(&labels).set(1.0);
        }
        registry.register("schedule_paused", "Whether it is paused", paused);
        registry.register("schedule_problem", "Whether its next tick cannot start a run", problem);
        registry.register("schedule_last_result", "How the last of its runs to end has ended", result);
        registry.register("schedule_last_success_timestamp_seconds", "When a run last succeeded, or zero", success);
        registry.register("schedule_due_timestamp_seconds", "Its first tick after its last success", due);
    }
}
