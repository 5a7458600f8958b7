//! Mixed versions: some controllers and agents are of an older build, which has no features.

use std::sync::LazyLock;

use leasehand_model::features::{self, Feature};
use leasehand_model::link::{Command, Order, Task};
use leasehand_model::{ControllerId, HostName};

use super::context::SimContext;
use super::{Ms, World};
use crate::history::Handling;

/// What a workflow or a step may require.
pub const FEATURE: &str = "simulated";
/// The real features, and one more that any step can require.
pub(super) static NEWEST: LazyLock<Vec<Feature>> =
    LazyLock::new(|| [features::KNOWN, &[Feature { name: FEATURE, format: 2 }]].concat());

impl SimContext {
    /// What the controller that made this registration knows.
    pub fn features_of(&self, id: ControllerId) -> &'static [Feature] {
        if self.older_registrations.contains(&id) { &[] } else { &NEWEST }
    }

    /// Notes what a host's agent knows, and returns it.
    pub fn agent_features(&mut self, host: &HostName) -> Vec<String> {
        let is_older = self.setup.older_hosts.iter().any(|index| format!("h{index}") == host.as_str());
        let known = if is_older { Vec::new() } else { features::names(&NEWEST) };
        self.history.agent_features.insert(host.clone(), known.clone());
        known
    }

    /// Notes a start order that a controller has made or passed on.
    pub fn note_order(&mut self, by: ControllerId, leads: bool, order: &Order) {
        if let Command::Start(start) = &order.command
            && !matches!(start.task, Some(Task::Refuse(_)))
        {
            let features = features::names(self.features_of(by));
            self.history.handlings.push(Handling { attempt: start.attempt, leads, features });
        }
    }
}

impl World {
    /// Stops a controller for this long, and starts the newest build in its place.
    pub fn upgrade_controller(&mut self, index: usize, length: Ms) {
        self.ctx.setup.older_controllers.retain(|older| *older != index);
        self.kill_controller(index, length, false);
    }
}
