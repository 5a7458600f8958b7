//! The registered controllers: which hosts each serves, whether it can be heard, and what features it knows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use super::Fleet;
use crate::context::{LeaderContext, Timer};
use crate::features::{self, first_missing, upgrade_advice};
use crate::records::Write;
use crate::{ControllerId, HostName, Refusal};

/// What a controller's registration says of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub ttl: Duration,
    /// The [features](crate::features) that it knows.
    pub features: Vec<String>,
}

/// A registered controller.
pub(super) struct Peer {
    pub member: Member,
    /// The hosts whose live epochs belong to it.
    pub hosts: BTreeSet<HostName>,
}

impl Fleet {
    /// These are the registrations that stand. The epochs of any other controller have ended with its registration.
    pub fn set_controllers(&mut self, cx: &mut LeaderContext, standing: &BTreeMap<ControllerId, Member>) {
        let gone: Vec<_> = self.controllers.extract_if(.., |id, _| !standing.contains_key(id)).collect();
        for (id, peer) in gone {
            cx.timers.clear(Timer::SilentController(id));
            for host in &peer.hosts {
                self.await_return(cx, host);
            }
        }
        for (id, member) in standing {
            if !self.controllers.contains_key(id) {
                self.controllers.insert(*id, Peer { member: member.clone(), hosts: BTreeSet::new() });
                self.note_heard(cx, *id);
            }
        }
    }

    pub fn has_controller(&self, id: ControllerId) -> bool {
        self.controllers.contains_key(&id)
    }

    /// Something has arrived from this controller.
    pub fn note_heard(&self, cx: &mut LeaderContext, id: ControllerId) {
        if let Some(peer) = self.controllers.get(&id).filter(|_| id != cx.config.me) {
            cx.timers.set(Timer::SilentController(id), cx.now().steady + peer.member.ttl);
        }
    }

    /// A controller has not been heard for its TTL. It may still be acknowledging heartbeats, and could never report a
    /// host's silence, so its registration is deleted. That is put off if this leader was itself away meanwhile.
    pub fn evict(&self, cx: &mut LeaderContext, id: ControllerId) {
        let Some(peer) = self.controllers.get(&id) else { return };
        if cx.now().steady >= self.available_since + peer.member.ttl {
            cx.write(Write::Evict(id));
        }
        self.note_heard(cx, id);
    }

    /// A controller has opened a link. Whatever went to it before may be lost, so all that still holds must be sent
    /// again. It may have tens of thousands of hosts, so [`Fleet::relink_next_host`] does that one host at a time.
    pub fn begin_relink(&mut self, cx: &mut LeaderContext, id: ControllerId) {
        self.note_heard(cx, id);
        self.relinks.insert(id, None);
    }

    pub fn is_relinking(&self) -> bool {
        !self.relinks.is_empty()
    }

    /// Welcomes one more host again, and returns it so that its orders can follow. None if a controller has no more.
    pub fn relink_next_host(&mut self, cx: &mut LeaderContext) -> Option<HostName> {
        let (id, last) = self.relinks.pop_first()?;
        let after = last.map_or(Bound::Unbounded, Bound::Excluded);
        let name = self.controllers.get(&id)?.hosts.range((after, Bound::Unbounded)).next()?.clone();
        self.welcome(cx, &name);
        self.relinks.insert(id, Some(name.clone()));
        Some(name)
    }

    /// Refuses features that this controller, or another that is registered, does not know.
    pub fn check_features(&self, cx: &LeaderContext, required: &[String]) -> Result<(), Refusal> {
        if required.is_empty() {
            return Ok(());
        }
        features::check(required)?;
        let own = features::names(cx.config.features);
        let others = self.controllers.iter().map(|(id, peer)| (id, &peer.member.features));
        for (id, known) in [(&cx.config.me, &own)].into_iter().chain(others) {
            if let Some(missing) = first_missing(required, known) {
                return Err(Refusal::conflict(upgrade_advice(&format!("controller {id}"), missing)));
            }
        }
        Ok(())
    }

    /// Refuses a host whose agent lacks a feature. The controller that holds its stream must know the feature too,
    /// because that one encodes each order afresh and would leave the feature's fields out.
    pub fn check_host_features(&self, name: &HostName, required: &[String]) -> Result<(), Refusal> {
        let Some(host) = self.hosts.get(name).map(|host| &host.record) else { return Ok(()) };
        let gateway = host.grant.controller;
        let peer = self.controllers.get(&gateway);
        if let Some(missing) = peer.and_then(|peer| first_missing(required, &peer.member.features)) {
            let who = format!("controller {gateway}, which serves {name},");
            return Err(Refusal::conflict(upgrade_advice(&who, missing)));
        }
        match first_missing(required, &host.features) {
            Some(missing) => Err(Refusal::conflict(upgrade_advice(&format!("the agent of {name}"), missing))),
            None => Ok(()),
        }
    }

    /// Whether the host is enrolled, and can be given work that requires these features.
    pub fn supports(&self, name: &HostName, required: &[String]) -> bool {
        self.hosts.contains_key(name) && self.check_host_features(name, required).is_ok()
    }
}
