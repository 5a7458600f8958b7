//! Accepts work that requires a [feature](crate::features) only where nothing could ignore that feature.

use serde_json::json;

use super::Leader;
use crate::admission::ensure;
use crate::features::{self, first_missing, upgrade_advice};
use crate::records::{EnabledFeatures, Record};
use crate::{Event, HostName, Refusal, Workflow};

impl Leader {
    /// Refuses features that this controller, or another that is registered, does not know.
    pub fn check_features(&self, required: &[String]) -> Result<(), Refusal> {
        if required.is_empty() {
            return Ok(());
        }
        features::check(required)?;
        let own = features::names(self.config.features);
        let others = self.peers.iter().map(|(id, peer)| (id, &peer.member.features));
        for (id, known) in [(&self.config.me, &own)].into_iter().chain(others) {
            if let Some(missing) = first_missing(required, known) {
                return Err(Refusal::conflict(upgrade_advice(&format!("controller {id}"), missing)));
            }
        }
        Ok(())
    }

    /// Records the first use of features. From then on, a controller that lacks one can neither join nor lead.
    pub fn enable_features(&mut self, required: &[String], user: &str) -> Result<(), Refusal> {
        self.check_features(required)?;
        let mut added: Vec<_> = required.iter().filter(|name| !self.enabled.names.contains(name)).cloned().collect();
        if added.is_empty() {
            return Ok(());
        }
        added.sort();
        added.dedup();
        let mut names = [&self.enabled.names[..], &added].concat();
        names.sort();
        let in_use = self.config.features.iter().filter(|feature| names.iter().any(|name| name == feature.name));
        self.enabled = EnabledFeatures { format: features::format(in_use), names };
        self.out.put(Record::Features(self.enabled.clone()));
        // Old clients read an event of no known kind as `other`, and `cluster/` has always been reserved.
        let event =
            Event { tag: "cluster/features/enabled".into(), source: format!("user/{user}"), ..Event::default() };
        self.out.event(self.now, event.data(json!({"features": added, "format": self.enabled.format})));
        Ok(())
    }

    /// The format that the store's marker must have at least.
    pub fn store_format(&self) -> u32 {
        self.enabled.format.max(features::BASE_FORMAT)
    }

    /// A feature that the cluster uses and this build lacks. If there is one, this controller must not lead.
    pub fn missing_feature(&self) -> Option<String> {
        first_missing(&self.enabled.names, &features::names(self.config.features)).map(str::to_owned)
    }

    /// Refuses a client that would replace a rule whose definition it cannot have read whole.
    pub fn check_rule_client(&self, name: &str, known: &[String]) -> Result<(), Refusal> {
        self.rules.get(name).map_or(Ok(()), |reactor| check_client("rule", &reactor.record.rule.workflow, known))
    }

    /// The same for a schedule.
    pub fn check_schedule_client(&self, name: &str, known: &[String]) -> Result<(), Refusal> {
        let stored = self.schedules.get(name).map(|ticker| &ticker.record.schedule.workflow);
        stored.map_or(Ok(()), |workflow| check_client("schedule", workflow, known))
    }

    /// Refuses a host whose agent lacks a feature. The controller that holds its stream must know the feature too,
    /// because that one encodes each order afresh and would leave the feature's fields out.
    pub(super) fn check_host_features(&self, name: &HostName, required: &[String]) -> Result<(), Refusal> {
        let Some(host) = self.hosts.get(name).map(|host| &host.record) else { return Ok(()) };
        let gateway = host.grant.controller;
        if let Some(missing) = self.peers.get(&gateway).and_then(|peer| first_missing(required, &peer.member.features))
        {
            return Err(Refusal::conflict(upgrade_advice(
                &format!("controller {gateway}, which serves {name},"),
                missing,
            )));
        }
        match first_missing(required, &host.features) {
            Some(missing) => Err(Refusal::conflict(upgrade_advice(&format!("the agent of {name}"), missing))),
            None => Ok(()),
        }
    }
}

/// A client drops what it does not know from a definition that it lists, and would put the rest back as if whole.
fn check_client(kind: &str, stored: &Workflow, known: &[String]) -> Result<(), Refusal> {
    let required = stored.required_features();
    let missing = first_missing(&required, known);
    ensure(missing.is_none(), || {
        format!(
            "the stored {kind} uses the feature {:?}, which this client does not know and would drop; upgrade the \
             client, or remove the {kind} first",
            missing.unwrap_or_default()
        )
    })
}
