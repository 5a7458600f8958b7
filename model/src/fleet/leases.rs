//! Grants and ends hosts' epochs, and decides when a host's lease has certainly run out.
//!
//! The numbered lease rules in `docs/architecture.md` give the race that each step here closes.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::{Connection, Fleet, HostEntry};
use crate::context::{Culprit, LeaderContext, Timer};
use crate::limits::{MARGIN, MAX_FACTS_BYTES, MAX_SLOTS};
use crate::link::{Closing, Command, Hello, Instance, LeaderMessage, Order, SessionAction, Welcome, facts_size};
use crate::records::{Grant, HostRecord};
use crate::syntax::format_duration;
use crate::{ControllerId, Epoch, Event, EventKind, HostName, Moment, SessionId};

/// How long a conflict is shown after the second agent last tried.
const DUPLICATE_MEMORY: Duration = Duration::from_secs(60);

/// An attach that has passed its checks, and is yet to be given to [`Fleet::grant`].
pub(crate) struct Admission {
    /// Set if the agent is not the instance that had the last epoch, and so has none of its attempts.
    pub replacement: Option<Replacement>,
    controller: ControllerId,
    session: SessionId,
    ttl: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Replacement {
    Rebooted,
    NewStateDirectory,
}

impl Fleet {
    /// A new leader keeps a host's epoch if its controller's registration stands, so those must be set first.
    pub fn load(&mut self, cx: &mut LeaderContext, mut record: HostRecord) {
        self.labels.intern(&mut record.labels);
        self.features.intern(&mut record.features);
        let name = record.name.clone();
        let mut host = HostEntry::new(record);
        if host.record.online
            && !host.record.revoked
            && let Some(peer) = self.controllers.get_mut(&host.record.grant.controller)
        {
            peer.hosts.insert(name.clone());
            host.connection = Connection::Attached;
        }
        if host.record.rival.is_some() {
            cx.timers.set(Timer::DuplicateAgent(name.clone()), cx.now().steady + DUPLICATE_MEMORY);
        }
        let has_lost_its_epoch = host.record.online && host.connection != Connection::Attached;
        self.hosts.insert(name.clone(), host);
        if has_lost_its_epoch {
            self.await_return(cx, &name);
        }
        self.arm_removal(cx, &name);
    }

    /// Checks an attach. If it is refused, or needs nothing done, this deals with it and returns None.
    pub fn admit(
        &mut self,
        cx: &mut LeaderContext,
        (controller, session): (ControllerId, SessionId),
        name: &HostName,
        key: &str,
        hello: &Hello,
    ) -> Option<Admission> {
        if self.holds_epoch(controller, session, name) {
            // The gateway asked again on a new link, on which the welcome is repeated anyway.
            return None;
        }
        let ttl = match self.check_attach(cx, controller, name, key, hello) {
            Ok(ttl) => ttl,
            Err(closing) => {
                cx.send(
                    controller,
                    LeaderMessage { host: name.clone(), session, action: SessionAction::Close(closing) },
                );
                return None;
            }
        };
        let previous = &self.hosts[name].record.grant.instance;
        let replacement = if previous.boot != hello.instance.boot {
            Some(Replacement::Rebooted)
        } else {
            (*previous != hello.instance).then_some(Replacement::NewStateDirectory)
        };
        Some(Admission { replacement, controller, session, ttl })
    }

    /// Commits a new epoch in place of the last, and welcomes the host.
    pub fn grant(&mut self, cx: &mut LeaderContext, name: &HostName, admission: Admission, hello: &Hello) {
        self.close_epoch(cx, name, Closing::retry("the host has attached again"));
        let Some(host) = self.hosts.get_mut(name) else { return };
        let Admission { controller, session, ttl, replacement } = admission;
        let epoch = Epoch(cx.head().epoch.0 + 1);
        cx.head_mut().epoch = epoch;
        // If the welcome is lost, the host goes on by its earlier lease, and its jobs would outlive a shorter one. So
        // the lease is shortened only while the host has no job.
        let lease =
            if host.running.is_empty() { cx.config.lease } else { cx.config.lease.max(host.record.grant.lease) };
        if replacement.is_some() {
            host.former = Some(host.record.grant.instance.clone());
            host.record.rival = None;
        }
        if let Some(peer) = self.controllers.get_mut(&controller) {
            peer.hosts.insert(name.clone());
        }
        let instance = hello.instance.clone();
        host.record.grant = Grant { epoch, controller, session, instance, attach_number: hello.number, lease, ttl };
        host.record.facts = hello.facts.clone();
        host.record.slots = hello.slots;
        host.record.via = hello.via.clone();
        host.record.features = hello.features.clone().into();
        self.features.intern(&mut host.record.features);
        let lingering = hello.attempts.iter().filter(|known| known.running && !host.running.contains(&known.attempt));
        host.record.lingering = lingering.take(MAX_SLOTS as usize).cloned().collect();
        host.connection = Connection::Attached;
        host.granted = cx.now().steady;
        let has_returned = !host.record.online;
        if has_returned {
            host.record.online = true;
            host.record.since = cx.now().wall;
        }
        cx.timers.clear(Timer::HostOffline(name.clone()));
        self.arm_removal(cx, name);
        self.save(cx, name);
        if has_returned {
            self.changed.push(name.clone());
            cx.event(Event::new(EventKind::HostOnline, name, "system").data(json!({"host": name})));
        }
        self.welcome(cx, name);
    }

    /// Whether this is the session of the host's live epoch. What any other session says is stale.
    pub fn holds_epoch(&self, controller: ControllerId, session: SessionId, name: &HostName) -> bool {
        self.hosts.get(name).is_some_and(|host| {
            let grant = &host.record.grant;
            host.has_epoch() && (grant.controller, grant.session) == (controller, session)
        })
    }

    /// The session of the host's live epoch has sent its facts again. Only a change is stored.
    pub fn update_facts(&mut self, cx: &mut LeaderContext, name: &HostName, facts: BTreeMap<String, String>) {
        if let Some(host) = self.hosts.get_mut(name)
            && host.record.facts != facts
            && facts_size(&facts) <= MAX_FACTS_BYTES
        {
            host.record.facts = facts;
            self.save(cx, name);
        }
    }

    /// The host's stream has closed. Its jobs may well be running, so this alone ends neither its epoch nor its lease.
    pub fn detach(&mut self, name: &HostName) {
        if let Some(host) = self.hosts.get_mut(name) {
            host.connection = Connection::Detached;
        }
    }

    /// Ends the host's epoch, and closes its session. Its lease may go on.
    pub fn close_epoch(&mut self, cx: &mut LeaderContext, name: &HostName, closing: Closing) {
        self.tell(cx, name, SessionAction::Close(closing));
        let Some(host) = self.hosts.get_mut(name).filter(|host| host.connection != Connection::Offline) else { return };
        host.connection = Connection::Ending;
        if let Some(peer) = self.controllers.get_mut(&host.record.grant.controller) {
            peer.hosts.remove(name);
        }
    }

    /// The host has been silent for its lease. True if it is now offline, and false if its failover grace puts that off.
    pub fn expire_lease(&mut self, cx: &mut LeaderContext, name: &HostName) -> bool {
        let Some(host) = self.hosts.get(name) else { return false };
        if let Some(due) = self.failover_grace(cx, name) {
            cx.timers.set(Timer::HostOffline(name.clone()), due);
            return false;
        }
        let reason = format!("no heartbeat for {}", format_duration(host.record.grant.lease));
        self.mark_offline(cx, name, &reason);
        true
    }

    /// A host that tried to attach while no leader could commit is silent through no fault of its own. This is when
    /// that excuse ends, if it still holds.
    pub fn failover_grace(&self, cx: &LeaderContext, name: &HostName) -> Option<Moment> {
        let host = self.hosts.get(name)?;
        let due = self.available_since + (host.record.grant.lease + MARGIN);
        (host.granted < self.available_since && cx.now().steady < due).then_some(due)
    }

    /// Its epoch must have been ended.
    pub fn mark_offline(&mut self, cx: &mut LeaderContext, name: &HostName, reason: &str) {
        let Some(host) = self.hosts.get_mut(name) else { return };
        host.connection = Connection::Offline;
        host.record.online = false;
        host.record.since = cx.now().wall;
        host.record.rival = None;
        host.record.lingering.clear();
        self.changed.push(name.clone());
        cx.timers.clear(Timer::HostOffline(name.clone()));
        self.save(cx, name);
        cx.event(Event::new(EventKind::HostOffline, name, "system").data(json!({"host": name, "reason": reason})));
        cx.seal();
        self.arm_removal(cx, name);
    }

    /// No second agent has claimed the host's identity for a while.
    pub fn forget_duplicate(&mut self, cx: &mut LeaderContext, name: &HostName) {
        if let Some(host) = self.hosts.get_mut(name).filter(|host| host.record.rival.is_some()) {
            host.record.rival = None;
            self.save(cx, name);
        }
    }

    /// Sends an order, if the host has an epoch. If it has none, its next attach brings all orders that still hold.
    pub fn order(&self, cx: &mut LeaderContext, name: &HostName, command: Command) {
        if let Some(host) = self.hosts.get(name) {
            let order = Order { epoch: host.record.grant.epoch, term: cx.head().term, command };
            self.tell(cx, name, SessionAction::Order(order));
        }
    }

    pub(super) fn welcome(&self, cx: &mut LeaderContext, name: &HostName) {
        if let Some(host) = self.hosts.get(name) {
            let Grant { epoch, lease, .. } = host.record.grant;
            self.tell(cx, name, SessionAction::Welcome(Welcome { epoch, term: cx.head().term, lease }));
        }
    }

    /// The registration of the host's controller is gone. That controller may not know it yet, and can go on
    /// acknowledging heartbeats for a TTL. The last of those lasts a lease, so the host is not offline before both have passed.
    pub(super) fn await_return(&mut self, cx: &mut LeaderContext, name: &HostName) {
        if let Some(host) = self.hosts.get_mut(name) {
            host.connection = Connection::Ending;
            let Grant { ttl, lease, .. } = host.record.grant;
            cx.timers.set(Timer::HostOffline(name.clone()), cx.now().steady + (ttl + lease + MARGIN));
        }
    }

    /// Returns the TTL of the controller that asks.
    fn check_attach(
        &mut self,
        cx: &mut LeaderContext,
        controller: ControllerId,
        name: &HostName,
        key: &str,
        hello: &Hello,
    ) -> Result<Duration, Closing> {
        let peer =
            self.controllers.get(&controller).ok_or_else(|| Closing::retry("the controller is not registered"))?;
        let ttl = peer.member.ttl;
        let Some(host) = self.hosts.get(name).filter(|host| host.record.key == key && !host.record.revoked) else {
            return Err(Closing::refuse(format!("host {name} is revoked, removed or enrolled with another key")));
        };
        if cx.quarantined.contains(&Culprit::Host(name.clone())) {
            return Err(Closing::refuse("a message of this host caused a fault in the leader; see the leader's log"));
        }
        check_limits(hello)?;
        let grant = &host.record.grant;
        if grant.instance == hello.instance {
            // A controller that was frozen may deliver an attach that the agent gave up long ago. Granting it would
            // take the epoch away from the session that the agent really uses.
            let is_latest = hello.number > grant.attach_number;
            return if is_latest { Ok(ttl) } else { Err(Closing::retry("a later attach stands")) };
        }
        // Another instance is either the same machine after a reboot, or a clone. A reboot closes the old stream, and
        // an instance that has been seen alive beside the current one cannot be a reboot of it.
        let was_seen_beside =
            [&host.record.rival, &host.former].iter().any(|other| other.as_ref() == Some(&hello.instance));
        if host.connection == Connection::Attached || (host.record.online && was_seen_beside) {
            self.note_duplicate(cx, name, &hello.instance);
            return Err(Closing::refuse(format!(
                "conflict: another agent holds the identity of {name}; if this machine is a clone, empty its state \
                 directory and enrol it under a name of its own"
            )));
        }
        Ok(ttl)
    }

    fn note_duplicate(&mut self, cx: &mut LeaderContext, name: &HostName, duplicate: &Instance) {
        cx.timers.set(Timer::DuplicateAgent(name.clone()), cx.now().steady + DUPLICATE_MEMORY);
        if let Some(host) = self.hosts.get_mut(name).filter(|host| host.record.rival.is_none()) {
            host.record.rival = Some(duplicate.clone());
            self.save(cx, name);
            let data = json!({"host": name, "boot_id": duplicate.boot});
            cx.event(Event::new(EventKind::HostConflict, name, "system").data(data));
        }
    }

    fn tell(&self, cx: &mut LeaderContext, name: &HostName, action: SessionAction) {
        if let Some(host) = self.hosts.get(name).filter(|host| host.has_epoch()) {
            let Grant { controller, session, .. } = host.record.grant;
            cx.send(controller, LeaderMessage { host: name.clone(), session, action });
        }
    }
}

/// What a host says of itself goes into its record, so each part of it has a bound.
fn check_limits(hello: &Hello) -> Result<(), Closing> {
    crate::features::check(&hello.features).map_err(|refusal| Closing::refuse(refusal.message))?;
    let facts = facts_size(&hello.facts);
    if facts > MAX_FACTS_BYTES || hello.instance.boot.len().max(hello.instance.directory.len()) > 128 {
        return Err(Closing::refuse(format!("its facts take more than {MAX_FACTS_BYTES} bytes")));
    }
    if !(1..=MAX_SLOTS).contains(&hello.slots) {
        return Err(Closing::refuse(format!("--slots must be from 1 to {MAX_SLOTS}")));
    }
    Ok(())
}
