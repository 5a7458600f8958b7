//! Grants and ends hosts' epochs, and decides when a host's lease has certainly run out.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use serde_json::json;

use super::Leader;
use super::hosts::{HostEntry, Link};
use super::quarantine::Culprit;
use super::timers::Timer;
use crate::limits::{MARGIN, MAX_FACTS_BYTES, MAX_SLOTS};
use crate::link::{Closing, Command, Hello, Instance, LeaderMessage, Order, SessionAction, Welcome};
use crate::records::{Grant, HostRecord, Write};
use crate::syntax::format_duration;
use crate::{ControllerId, Epoch, Event, EventKind, HostName, Moment, SessionId};

/// How long a conflict is shown after the second agent last tried.
const RIVAL_MEMORY: Duration = Duration::from_secs(60);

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
    hosts: BTreeSet<HostName>,
}

impl Leader {
    /// These are the registrations that stand.
    pub fn handle_controllers(&mut self, standing: &BTreeMap<ControllerId, Member>) {
        let gone: Vec<_> = self.peers.extract_if(.., |id, _| !standing.contains_key(id)).collect();
        for (id, peer) in gone {
            self.timers.clear(Timer::Peer(id));
            peer.hosts.iter().for_each(|host| self.await_return(host));
        }
        for (id, member) in standing {
            if !self.peers.contains_key(id) {
                self.peers.insert(*id, Peer { member: member.clone(), hosts: BTreeSet::new() });
                self.handle_heard(*id);
            }
        }
    }

    /// Something has arrived from this controller.
    pub fn handle_heard(&mut self, id: ControllerId) {
        if let Some(peer) = self.peers.get(&id).filter(|_| id != self.config.me) {
            self.timers.set(Timer::Peer(id), self.now.steady + peer.member.ttl);
        }
    }

    /// A controller has opened a link. Whatever went to it before may be lost, so all that still holds is sent again.
    pub fn handle_link(&mut self, id: ControllerId) {
        self.handle_heard(id);
        self.relinks.insert(id, None);
    }

    /// Does that for one more host, since a controller may have tens of thousands. False if none is left.
    pub(super) fn relink_next_host(&mut self) -> bool {
        let Some((id, last)) = self.relinks.pop_first() else { return false };
        let after = last.map_or(Bound::Unbounded, Bound::Excluded);
        let next = self.peers.get(&id).and_then(|peer| peer.hosts.range((after, Bound::Unbounded)).next()).cloned();
        if let Some(name) = next {
            self.welcome(&name);
            self.repeat_orders(&name, &BTreeSet::new());
            self.relinks.insert(id, Some(name));
        }
        true
    }

    pub(super) fn load_host(&mut self, record: HostRecord) {
        let name = record.name.clone();
        let mut host = HostEntry::new(record);
        let (online, peer) = (host.record.online, self.peers.get_mut(&host.record.grant.controller));
        if let Some(peer) = peer.filter(|_| online && !host.record.revoked) {
            peer.hosts.insert(name.clone());
            host.link = Link::Attached;
        }
        self.timers.set(Timer::Rival(name.clone()), host.record.rival.as_ref().map(|_| self.now.steady + RIVAL_MEMORY));
        let unheld = online && host.link != Link::Attached;
        self.hosts.insert(name.clone(), host);
        if unheld {
            self.await_return(&name);
        }
        self.arm_ephemeral(&name);
    }

    pub(super) fn attach(&mut self, from: ControllerId, session: SessionId, name: HostName, key: &str, hello: Hello) {
        if self.holds_epoch(from, session, &name) {
            // The gateway asked again on a new link, on which the welcome is repeated anyway.
            return;
        }
        let ttl = match self.vet(from, &name, key, &hello) {
            Ok(ttl) => ttl,
            Err(closing) => {
                return self
                    .out
                    .send(from, LeaderMessage { host: name, session, action: SessionAction::Close(closing) });
            }
        };
        // Attempts are lost before the new instance is committed, so that no leader could send them to it.
        let previous = self.hosts[&name].record.grant.clone();
        if previous.instance != hello.instance {
            let rebooted = previous.instance.boot != hello.instance.boot;
            if rebooted {
                self.finish_reboots(&name);
            }
            self.lose_all(
                &name,
                if rebooted { "the host rebooted" } else { "the agent's state directory was replaced" },
            );
        }
        self.close_epoch(&name, Closing::retry("the host has attached again"));
        self.grant(&name, Grant { controller: from, session, ttl, ..previous }, &hello);
        self.welcome(&name);
        self.seal();
        let known = hello.attempts.iter().map(|known| known.attempt).collect();
        self.repeat_orders(&name, &known);
        self.dismiss_strays(&name, &known);
        self.wake_host(&name);
    }

    pub(super) fn holds_epoch(&self, from: ControllerId, session: SessionId, name: &HostName) -> bool {
        self.hosts.get(name).is_some_and(|host| {
            let grant = &host.record.grant;
            host.has_epoch() && (grant.controller, grant.session) == (from, session)
        })
    }

    pub(super) fn dismiss(&mut self, from: ControllerId, session: SessionId, host: HostName) {
        self.out.send(
            from,
            LeaderMessage { host, session, action: SessionAction::Close(Closing::retry("its epoch has ended")) },
        );
    }

    pub(super) fn detach(&mut self, name: &HostName) {
        self.hosts.entry(name.clone()).and_modify(|host| host.link = Link::Detached);
    }

    pub(super) fn silence(&mut self, name: &HostName) {
        self.close_epoch(name, Closing::retry("its lease ran out"));
        self.declare_offline(name);
    }

    pub(super) fn declare_offline(&mut self, name: &HostName) {
        let Some(host) = self.hosts.get(name) else { return };
        if let Some(due) = self.reprieve(host) {
            return self.timers.set(Timer::Verdict(name.clone()), due);
        }
        let lease = host.record.grant.lease;
        let running = host.running.clone();
        self.mark_offline(name, &format!("no heartbeat for {}", format_duration(lease)));
        running.into_iter().for_each(|attempt| self.arm_loss(attempt));
    }

    /// Ends the epoch by decree. The host's lease may still be running, so its locks stay held for all of it.
    pub(super) fn end_epoch_now(&mut self, name: &HostName, reason: &str) {
        self.close_epoch(name, Closing::refuse(reason));
        self.seal();
        self.lose_all(name, reason);
        if self.hosts.get(name).is_some_and(|host| host.record.online) {
            self.mark_offline(name, reason);
        }
    }

    /// Until when an outage of ours excuses this host's silence, if it still does.
    pub(super) fn reprieve(&self, host: &HostEntry) -> Option<Moment> {
        let due = self.calm_since + (host.record.grant.lease + MARGIN);
        (host.granted < self.calm_since && self.now.steady < due).then_some(due)
    }

    /// Deletes the registration of a controller that cannot reach us, or its hosts' silence would never be reported.
    pub(super) fn evict(&mut self, id: ControllerId) {
        let Some(peer) = self.peers.get(&id) else { return };
        if self.now.steady >= self.calm_since + peer.member.ttl {
            self.out.write(Write::Evict(id));
        }
        self.handle_heard(id);
    }

    pub(super) fn forget_rival(&mut self, name: &HostName) {
        if self.hosts.get_mut(name).and_then(|host| host.record.rival.take()).is_some() {
            self.save_host(name, None);
        }
    }

    pub(super) fn order(&mut self, name: &HostName, command: Command) {
        if let Some(epoch) = self.hosts.get(name).map(|host| host.record.grant.epoch) {
            self.direct(name, SessionAction::Order(Order { epoch, term: self.out.head.term, command }));
        }
    }

    /// Returns the TTL of the controller that asks.
    fn vet(&mut self, from: ControllerId, name: &HostName, key: &str, hello: &Hello) -> Result<Duration, Closing> {
        let ttl = self.peers.get(&from).ok_or_else(|| Closing::retry("the controller is not registered"))?.member.ttl;
        let host = self.hosts.get(name).filter(|host| host.record.key == key && !host.record.revoked);
        let host = host
            .ok_or_else(|| Closing::refuse(format!("host {name} is revoked, removed or enrolled with another key")))?;
        if self.isolated.contains(&Culprit::Host(name.clone())) {
            return Err(Closing::refuse("a message of this host caused a fault in the leader; see the leader's log"));
        }
        crate::features::check(&hello.features).map_err(|refusal| Closing::refuse(refusal.message))?;
        let facts: usize = hello.facts.iter().map(|(key, value)| key.len() + value.len() + 8).sum();
        if facts > MAX_FACTS_BYTES || hello.instance.boot.len().max(hello.instance.directory.len()) > 128 {
            return Err(Closing::refuse(format!("its facts take more than {MAX_FACTS_BYTES} bytes")));
        }
        if !(1..=MAX_SLOTS).contains(&hello.slots) {
            return Err(Closing::refuse(format!("--slots must be from 1 to {MAX_SLOTS}")));
        }
        let grant = &host.record.grant;
        if grant.instance == hello.instance {
            // A thawed controller may deliver an attach that the agent gave up long ago.
            return if hello.number > grant.attach_number {
                Ok(ttl)
            } else {
                Err(Closing::retry("a later attach stands"))
            };
        }
        // A reboot closes the old stream. An instance that was seen beside the current one is no reboot of it.
        let seen_beside =
            [&host.record.rival, &host.former].iter().any(|other| other.as_ref() == Some(&hello.instance));
        if host.link == Link::Attached || (host.record.online && seen_beside) {
            self.note_rival(name, &hello.instance);
            return Err(Closing::refuse(format!(
                "conflict: another agent holds the identity of {name}; if this machine is a clone, empty its state \
                 directory and enrol it under a name of its own"
            )));
        }
        Ok(ttl)
    }

    fn note_rival(&mut self, name: &HostName, rival: &Instance) {
        self.timers.set(Timer::Rival(name.clone()), self.now.steady + RIVAL_MEMORY);
        if let Some(host) = self.hosts.get_mut(name).filter(|host| host.record.rival.is_none()) {
            host.record.rival = Some(rival.clone());
            let data = json!({"host": name, "boot_id": rival.boot});
            self.save_host(name, Some(Event::new(EventKind::HostConflict, name, "system").data(data)));
        }
    }

    /// Commits a new epoch. `grant` has the new controller and session, and the rest of the previous grant.
    fn grant(&mut self, name: &HostName, grant: Grant, hello: &Hello) {
        let Some(host) = self.hosts.get_mut(name) else { return };
        self.out.head.epoch = Epoch(self.out.head.epoch.0 + 1);
        // If the welcome is lost, the host goes on by its earlier lease, so a shorter one waits for an idle moment.
        let lease = if host.running.is_empty() { self.config.lease } else { self.config.lease.max(grant.lease) };
        if grant.instance != hello.instance {
            host.former = Some(grant.instance.clone());
            host.record.rival = None;
        }
        self.peers.entry(grant.controller).and_modify(|peer| _ = peer.hosts.insert(name.clone()));
        let (epoch, instance) = (self.out.head.epoch, hello.instance.clone());
        host.record.grant = Grant { epoch, instance, attach_number: hello.number, lease, ..grant };
        host.record.facts = hello.facts.clone();
        host.record.slots = hello.slots;
        host.record.via = hello.via.clone();
        host.record.features = hello.features.clone();
        let lingering = hello.attempts.iter().filter(|known| known.running && !host.running.contains(&known.attempt));
        host.record.lingering = lingering.take(MAX_SLOTS as usize).cloned().collect();
        (host.link, host.granted) = (Link::Attached, self.now.steady);
        let returned = !std::mem::replace(&mut host.record.online, true);
        if returned {
            host.record.since = self.now.wall;
        }
        host.running.iter().for_each(|attempt| self.timers.clear(Timer::Lose(*attempt)));
        self.timers.clear(Timer::Verdict(name.clone()));
        self.arm_ephemeral(name);
        let event = Event::new(EventKind::HostOnline, name, "system").data(json!({"host": name}));
        self.save_host(name, returned.then_some(event));
    }

    fn welcome(&mut self, name: &HostName) {
        if let Some(Grant { epoch, lease, .. }) = self.hosts.get(name).map(|host| &host.record.grant) {
            self.direct(
                name,
                SessionAction::Welcome(Welcome { epoch: *epoch, term: self.out.head.term, lease: *lease }),
            );
        }
    }

    /// The host's registration is gone. Its controller may acknowledge for a TTL yet, and each such lasts a lease.
    fn await_return(&mut self, name: &HostName) {
        if let Some(host) = self.hosts.get_mut(name) {
            host.link = Link::Ending;
            let Grant { ttl, lease, .. } = host.record.grant;
            self.timers.set(Timer::Verdict(name.clone()), self.now.steady + (ttl + lease + MARGIN));
        }
    }

    fn close_epoch(&mut self, name: &HostName, closing: Closing) {
        self.direct(name, SessionAction::Close(closing));
        if let Some(host) = self.hosts.get_mut(name).filter(|host| host.link != Link::Offline) {
            host.link = Link::Ending;
            self.peers.entry(host.record.grant.controller).and_modify(|peer| _ = peer.hosts.remove(name));
        }
    }

    fn mark_offline(&mut self, name: &HostName, reason: &str) {
        let Some(host) = self.hosts.get_mut(name) else { return };
        host.link = Link::Offline;
        (host.record.online, host.record.since, host.record.rival) = (false, self.now.wall, None);
        host.record.lingering.clear();
        self.timers.clear(Timer::Verdict(name.clone()));
        let data = json!({"host": name, "reason": reason});
        self.save_host(name, Some(Event::new(EventKind::HostOffline, name, "system").data(data)));
        self.seal();
        self.arm_ephemeral(name);
        self.wake_lines(name);
    }

    fn direct(&mut self, name: &HostName, action: SessionAction) {
        if let Some(host) = self.hosts.get(name).filter(|host| host.has_epoch()) {
            let Grant { controller, session, .. } = host.record.grant;
            self.out.send(controller, LeaderMessage { host: name.clone(), session, action });
        }
    }
}
