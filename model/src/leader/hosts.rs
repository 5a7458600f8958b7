//! The enrolled hosts: selecting, listing and changing them.

use std::collections::BTreeSet;

use serde_json::json;

use super::timers::Timer;
use super::{Leader, cost};
use crate::admission::ensure;
use crate::limits::{MAX_LABELS, MAX_SELECTION_COST, SPARE_SSH_SLOTS};
use crate::link::Instance;
use crate::records::{HostRecord, Key, Record};
use crate::rights::Rights;
use crate::syntax::{Candidate, Target, check_label};
use crate::{AttemptId, Event, EventKind, Host, HostChange, HostName, HostState, Moment, Refusal};

pub(super) struct HostEntry {
    pub record: HostRecord,
    pub link: Link,
    /// When its epoch was granted; zero if an earlier leader granted it.
    pub granted: Moment,
    /// The instance that the current one replaced.
    pub former: Option<Instance>,
    pub running: BTreeSet<AttemptId>,
    /// The fence of its latest attempt, so that equally loaded hosts take turns.
    pub last_fence: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Link {
    Attached,
    /// Its epoch is alive, but its stream has closed.
    Detached,
    /// Its epoch has ended, and its lease may not have.
    Ending,
    Offline,
}

impl HostEntry {
    pub fn new(record: HostRecord) -> HostEntry {
        let (granted, former, running, last_fence) = Default::default();
        HostEntry { record, link: Link::Offline, granted, former, running, last_fence }
    }

    pub fn load(&self) -> usize {
        self.running.len() + self.record.lingering.len()
    }

    pub fn has_epoch(&self) -> bool {
        matches!(self.link, Link::Attached | Link::Detached)
    }

    pub fn is_free(&self) -> bool {
        self.link == Link::Attached && !self.record.draining && self.load() < self.record.slots as usize
    }

    /// A drained host is one that somebody is about to work on, so it takes sessions too.
    pub fn takes_ssh(&self) -> bool {
        self.link == Link::Attached && self.load() < self.record.slots as usize + SPARE_SSH_SLOTS
    }

    pub fn candidate(&self) -> Candidate<'_> {
        Candidate { name: &self.record.name, labels: &self.record.labels, facts: &self.record.facts }
    }

    pub fn state(&self) -> HostState {
        match self.link {
            _ if self.record.revoked => HostState::Revoked,
            Link::Offline => HostState::Offline,
            _ if self.record.draining => HostState::Draining,
            _ => HostState::Online,
        }
    }

    fn view(&self) -> Host {
        let (record, state) = (&self.record, self.state());
        let conflict = |rival: &Instance| format!("a second agent (boot id {}) claims this identity", rival.boot);
        Host {
            name: record.name.clone(),
            state,
            labels: record.labels.clone(),
            facts: record.facts.clone(),
            controller: if self.has_epoch() { record.grant.controller.to_string() } else { String::new() },
            slots: record.slots,
            running: self.load() as u32,
            since: record.since,
            via: record.via.clone(),
            conflict: record.rival.as_ref().map(conflict).unwrap_or_default(),
        }
    }
}

impl Leader {
    /// The hosts that a target matches, by name. An empty target matches all, and may match none.
    pub fn select(&self, target: &str) -> Result<Vec<HostName>, Refusal> {
        if target.is_empty() {
            return Ok(self.hosts.keys().cloned().collect());
        }
        let target: Target = target.parse()?;
        self.meter.charge(self.check_selection(&target, &mut 0)?);
        match target.plain_names() {
            Some(names) if names.iter().all(|name| self.hosts.contains_key(name)) => Ok(names),
            _ => Ok(target.select(self.hosts.values().map(HostEntry::candidate))?),
        }
    }

    /// The same among a user's hosts. A target that makes sense only with other hosts is denied, and never narrowed.
    pub fn select_for(&self, target: &str, rights: &Rights) -> Result<Vec<HostName>, Refusal> {
        if !rights.limits_hosts() {
            return self.select(target);
        }
        let theirs =
            self.hosts.values().map(HostEntry::candidate).filter(|host| rights.reaches(host.name, host.labels));
        if target.is_empty() {
            return Ok(theirs.map(|host| host.name.clone()).collect());
        }
        let parsed: Target = target.parse()?;
        self.meter.charge(self.check_selection(&parsed, &mut 0)? + cost::HOST * self.hosts.len() as u64);
        parsed.select(theirs).map_err(|mistake| match self.select(target) {
            Ok(_) => rights.beyond(&format!("the target `{}`", crate::admission::clipped(target, 200))),
            Err(_) => mistake.into(),
        })
    }

    /// Adds what matching a target costs to `total`, and refuses it if that passes the limit.
    pub(super) fn check_selection(&self, target: &Target, total: &mut u64) -> Result<u64, Refusal> {
        let known = target.plain_names().filter(|names| names.iter().all(|name| self.hosts.contains_key(name)));
        let cost = target.cost() * known.map_or(self.hosts.len(), |names| names.len()) as u64;
        *total += cost;
        ensure(*total <= MAX_SELECTION_COST, || {
            let hosts = self.hosts.len();
            format!("matching these targets against {hosts} hosts would take too long; use fewer terms or plain names")
        })?;
        Ok(cost)
    }

    pub fn hosts(&self, names: &[HostName]) -> Vec<Host> {
        names.iter().filter_map(|name| self.hosts.get(name)).map(HostEntry::view).collect()
    }

    /// Changes all of these hosts, or none, and returns their names. Revoked ones take no jobs either way, so a drain or
    /// a resume leaves them out.
    pub fn change_hosts(
        &mut self,
        names: &[HostName],
        change: &HostChange,
        user: &str,
    ) -> Result<Vec<HostName>, Refusal> {
        let about_jobs = matches!(change, HostChange::Drain | HostChange::Resume);
        let is_left_out = |name: &HostName| about_jobs && self.hosts.get(name).is_some_and(|host| host.record.revoked);
        let (left_out, names): (Vec<_>, Vec<_>) = names.iter().cloned().partition(is_left_out);
        ensure(left_out.is_empty() || !names.is_empty(), || {
            format!(
                "{} is revoked, which cannot be undone; `leasehand host remove` it, and enrol it again",
                left_out[0]
            )
        })?;
        let source = format!("user/{user}");
        let records = names.iter().filter_map(|name| self.hosts.get(name)).map(|host| changed(&host.record, change));
        for record in records.collect::<Result<Vec<_>, _>>()? {
            let name = record.name.clone();
            let data = json!({"labels": record.labels, "draining": record.draining, "revoked": record.revoked});
            if *change == HostChange::Remove {
                self.remove_host(&name, &source);
            } else if let Some(host) = self.hosts.get_mut(&name).filter(|host| host.record != record) {
                host.record = record;
                self.save_host(&name, Some(Event::new(EventKind::HostChanged, &name, &source).data(data)));
                if *change == HostChange::Revoke {
                    self.end_epoch_now(&name, "the host was revoked");
                }
                self.wake_lines(&name);
            }
            self.seal();
        }
        Ok(names)
    }

    pub(super) fn remove_host(&mut self, name: &HostName, source: &str) {
        self.end_epoch_now(name, "the host was removed");
        if self.hosts.remove(name).is_some() {
            self.timers.clear(Timer::Ephemeral(name.clone()));
            self.out.delete(Key::Host(name.clone()));
            self.out.event(self.now, Event::new(EventKind::HostRemoved, name, source).data(json!({"host": name})));
            self.seal();
            self.dismiss_strays(name, &BTreeSet::new());
            self.wake_lines(name);
        }
    }

    pub(super) fn save_host(&mut self, name: &HostName, event: Option<Event>) {
        if let Some(host) = self.hosts.get(name) {
            self.out.put(Record::Host(Box::new(host.record.clone())));
        }
        if let Some(event) = event {
            self.out.event(self.now, event);
        }
    }

    /// Starts the countdown of an ephemeral host that is offline.
    pub(super) fn arm_ephemeral(&mut self, name: &HostName) {
        let Some(record) = self.hosts.get(name).map(|host| &host.record) else { return };
        // After an outage of ours, a host is not forgotten before it has had time to return.
        let left = |after: std::time::Duration| {
            after.saturating_sub(self.now.wall.since(record.since)).max(after.min(self.config.lease))
        };
        let due = record.ephemeral.filter(|_| !record.online).map(|after| self.now.steady + left(after));
        self.timers.set(Timer::Ephemeral(name.clone()), due);
    }
}

fn changed(record: &HostRecord, change: &HostChange) -> Result<HostRecord, Refusal> {
    let mut record = record.clone();
    match change {
        HostChange::Resume => record.draining = false,
        HostChange::Drain => record.draining = true,
        HostChange::Revoke => record.revoked = true,
        HostChange::Remove => {}
        HostChange::Label { set, remove } => {
            record.labels.retain(|key, _| !remove.iter().any(|gone| gone.trim().eq_ignore_ascii_case(key)));
            for (key, value) in set {
                record.labels.extend([check_label(key, value)?]);
            }
            ensure(record.labels.len() <= MAX_LABELS, || {
                format!("{} would have over {MAX_LABELS} labels", record.name)
            })?;
        }
    }
    Ok(record)
}
