//! Adds, changes and removes hosts, and counts what takes their slots.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::{Fleet, HostEntry};
use crate::admission::ensure;
use crate::context::{LeaderContext, Timer};
use crate::limits::MAX_LABELS;
use crate::link::Known;
use crate::records::{HostRecord, Key, Record};
use crate::request::Enrolment;
use crate::syntax::check_label;
use crate::{Attempt, AttemptId, Event, EventKind, HostChange, HostName, Refusal, TokenSpec};

impl Fleet {
    /// Adds a host that has redeemed a token, in place of any of that name. That one's epoch must have been ended.
    pub fn enrol(&mut self, cx: &mut LeaderContext, enrolment: &Enrolment, token: TokenSpec) {
        let Enrolment { name, key, token_id, .. } = enrolment;
        let data = json!({"host": name, "labels": token.labels, "token": token_id});
        let mut record = HostRecord {
            name: name.clone(),
            key: key.clone(),
            labels: token.labels.into(),
            ephemeral: token.ephemeral,
            since: cx.now().wall,
            ..Default::default()
        };
        self.labels.intern(&mut record.labels);
        self.hosts.insert(name.clone(), HostEntry::new(record));
        self.changed.push(name.clone());
        self.save(cx, name);
        cx.event(Event::new(EventKind::HostEnrolled, name, format!("host/{name}")).data(data));
        self.arm_removal(cx, name);
    }

    /// The records that these hosts would have after a change. It fails if any one of them cannot have it, so that a
    /// request changes all its hosts or none. Revoked hosts take no jobs either way, so a drain or a resume leaves them out.
    pub fn prepare_change(&self, names: &[HostName], change: &HostChange) -> Result<Vec<HostRecord>, Refusal> {
        let is_about_jobs = matches!(change, HostChange::Drain | HostChange::Resume);
        let records = names.iter().filter_map(|name| self.hosts.get(name)).map(|host| &host.record);
        let (left_out, wanted): (Vec<_>, Vec<_>) = records.partition(|record| is_about_jobs && record.revoked);
        ensure(left_out.is_empty() || !wanted.is_empty(), || {
            let name = &left_out[0].name;
            format!("{name} is revoked, which cannot be undone; `leasehand host remove` it, and enrol it again")
        })?;
        wanted.into_iter().map(|record| changed(record, change)).collect()
    }

    /// Stores a record from [`Fleet::prepare_change`]. False if the host is like that already.
    pub fn apply_change(&mut self, cx: &mut LeaderContext, record: HostRecord, source: &str) -> bool {
        let name = record.name.clone();
        let Some(host) = self.hosts.get_mut(&name).filter(|host| host.record != record) else { return false };
        let data = json!({"labels": record.labels, "draining": record.draining, "revoked": record.revoked});
        host.record = record;
        self.labels.intern(&mut host.record.labels);
        self.changed.push(name.clone());
        self.save(cx, &name);
        cx.event(Event::new(EventKind::HostChanged, &name, source).data(data));
        true
    }

    /// Its epoch must have been ended. False if there is no such host.
    pub fn remove(&mut self, cx: &mut LeaderContext, name: &HostName, source: &str) -> bool {
        if self.hosts.remove(name).is_none() {
            return false;
        }
        self.changed.push(name.clone());
        cx.timers.clear(Timer::EphemeralHost(name.clone()));
        cx.delete(Key::Host(name.clone()));
        cx.event(Event::new(EventKind::HostRemoved, name, source).data(json!({"host": name})));
        true
    }

    /// Takes a slot. Slots are not stored, since they follow from the jobs' records.
    pub fn occupy(&mut self, attempt: &Attempt) {
        if let Some(host) = self.hosts.get_mut(&attempt.host) {
            host.running.insert(attempt.id);
            host.last_fence = attempt.fence;
        }
    }

    pub fn vacate(&mut self, name: &HostName, attempt: AttemptId) {
        if let Some(host) = self.hosts.get_mut(name) {
            host.running.remove(&attempt);
        }
    }

    /// Takes a slot for a lost attempt that is still running.
    pub fn add_lingering(&mut self, cx: &mut LeaderContext, name: &HostName, attempt: Known) {
        if let Some(host) = self.hosts.get_mut(name) {
            host.record.lingering.push(attempt);
            self.save(cx, name);
        }
    }

    /// Frees the slot of a lost attempt that has ended. False if it had none.
    pub fn remove_lingering(&mut self, cx: &mut LeaderContext, name: &HostName, attempt: AttemptId) -> bool {
        let Some(host) = self.hosts.get_mut(name) else { return false };
        let had_slot = host.record.lingering.iter().any(|known| known.attempt == attempt);
        if had_slot {
            host.record.lingering.retain(|known| known.attempt != attempt);
            self.save(cx, name);
        }
        had_slot
    }

    pub(super) fn save(&self, cx: &mut LeaderContext, name: &HostName) {
        if let Some(host) = self.hosts.get(name) {
            cx.put(Record::Host(Box::new(host.record.clone())));
        }
    }

    /// Starts the countdown of an ephemeral host that is offline, and stops that of one that is online.
    pub(super) fn arm_removal(&self, cx: &mut LeaderContext, name: &HostName) {
        let Some(HostEntry { record, .. }) = self.hosts.get(name) else { return };
        let now = cx.now();
        // The time may have run out while no controller was there to attach to. The host then still gets a lease.
        let left = |after: Duration| after.saturating_sub(now.wall.since(record.since)).max(after.min(cx.config.lease));
        let due = record.ephemeral.filter(|_| !record.online).map(|after| now.steady + left(after));
        cx.timers.set(Timer::EphemeralHost(name.clone()), due);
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
            let labels = Arc::make_mut(&mut record.labels);
            labels.retain(|key, _| !remove.iter().any(|gone| gone.trim().eq_ignore_ascii_case(key)));
            for (key, value) in set {
                let (key, value) = check_label(key, value)?;
                labels.insert(key, value);
            }
            ensure(record.labels.len() <= MAX_LABELS, || {
                format!("{} would have over {MAX_LABELS} labels", record.name)
            })?;
        }
    }
    Ok(record)
}
