//! Keeps the sealed secrets, and decides which users and hosts may have each.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::Leader;
use super::views::page;
use crate::admission::{clipped, ensure};
use crate::limits::{MAX_ALL_SECRETS_BYTES, MAX_JOB_SECRETS_BYTES, MAX_SECRETS};
use crate::records::{Key, Record, RunRecord, SecretRecord};
use crate::rights::Rights;
use crate::secret::{Delivery, Sealed};
use crate::syntax::{Candidate, Target, check_name, format_size};
use crate::{Event, EventKind, HostName, Refusal, RefusalKind, Secret, SecretSpec, Step};

pub(super) struct SecretEntry {
    record: SecretRecord,
    /// None if there is no limit, or one that only a newer version can read.
    hosts: Option<Target>,
}

impl Leader {
    /// `sealed` must have been made for this name.
    pub fn set_secret(&mut self, name: &str, spec: SecretSpec, sealed: Sealed, user: &str) -> Result<Secret, Refusal> {
        check_name("secret", name)?;
        let spec = spec.checked()?;
        let earlier = self.secrets.get(name).map(|entry| entry.record.secret.clone());
        let (replaced, earlier) = (earlier.is_some(), earlier.unwrap_or_default());
        let secret = Secret {
            name: name.to_owned(),
            hosts: spec.hosts.unwrap_or(earlier.hosts),
            users: spec.users.unwrap_or(earlier.users),
            set_by: user.to_owned(),
            set_at: self.now.wall,
            unreadable: false,
        };
        let record = SecretRecord { secret: secret.clone(), sealed };
        self.check_room_for(&record)?;
        let data = json!({"secret": name, "hosts": secret.hosts, "users": secret.users, "replaced": replaced});
        self.out.event(self.now, Event::new(EventKind::SecretSet, name, format!("user/{user}")).data(data));
        self.out.put(Record::Secret(Box::new(record.clone())));
        self.keep_secret(record);
        Ok(secret)
    }

    pub fn remove_secret(&mut self, name: &str, user: &str) -> Result<(), Refusal> {
        self.secrets.remove(name).ok_or_else(|| missing(name))?;
        self.out.delete(Key::Secret(name.to_owned()));
        let event = Event::new(EventKind::SecretRemoved, name, format!("user/{user}"));
        self.out.event(self.now, event.data(json!({"secret": name})));
        Ok(())
    }

    /// A page of the secrets whose names come after `after`.
    pub fn secrets(&self, after: &str, limit: usize) -> Vec<SecretRecord> {
        page(&self.secrets, after, limit).map(|(_, entry)| entry.record.clone()).collect()
    }

    pub(super) fn keep_secret(&mut self, record: SecretRecord) {
        let hosts = record.secret.hosts.parse().ok();
        self.secrets.insert(record.secret.name.clone(), SecretEntry { record, hosts });
    }

    /// Refuses a run unless each step may have its secrets on every host that could execute it.
    pub(super) fn check_secrets(&self, run: &RunRecord, rights: &Rights) -> Result<(), Refusal> {
        // Many steps and secrets share one limit and one list of hosts, which may be long.
        let mut checked = BTreeSet::new();
        for (index, step) in (0..).zip(run.workflow.all_steps()) {
            let own = run.step_hosts.get(&index);
            for entry in self.secrets_of(step, rights)? {
                let limit = &entry.record.secret.hosts;
                if !limit.is_empty() && checked.insert((limit, own.map(|_| index))) {
                    // A retry may name a host that is gone, where nothing will start.
                    let mut hosts = own.unwrap_or(&run.hosts).iter().filter(|name| self.hosts.contains_key(*name));
                    hosts.try_for_each(|host| self.check_host(entry, host))?;
                }
            }
        }
        Ok(())
    }

    /// The secrets of an attempt that starts now, by their limits as they now stand.
    pub(super) fn deliveries(&self, step: &Step, rights: &Rights, host: &HostName) -> Result<Vec<Delivery>, Refusal> {
        let deliver = |(variable, entry): (&String, &SecretEntry)| {
            self.check_host(entry, host)?;
            let (name, sealed) = (entry.record.secret.name.clone(), Some(entry.record.sealed.clone()));
            Ok(Delivery { variable: variable.clone(), name, sealed, ..Default::default() })
        };
        step.secrets.keys().zip(self.secrets_of(step, rights)?).map(deliver).collect()
    }

    /// A step's secrets in the order of their variables, if this user may have them all.
    pub(super) fn secrets_of(&self, step: &Step, rights: &Rights) -> Result<Vec<&SecretEntry>, Refusal> {
        let find = |name: &String| {
            let entry = self.secrets.get(name).ok_or_else(|| missing(name))?;
            let users = &entry.record.secret.users;
            if users.contains(&rights.user) || (users.is_empty() && !rights.is_limited()) {
                return Ok(entry);
            }
            let why = if users.is_empty() { "has limits, and so " } else { "" };
            Err(rights.denied(format_args!("{why}may not use secret {name} unless its --users names them")))
        };
        let entries = step.secrets.values().map(find).collect::<Result<Vec<_>, Refusal>>()?;
        let bytes: usize = entries.iter().map(|entry| entry.record.sealed.ciphertext.len()).sum();
        ensure(bytes <= MAX_JOB_SECRETS_BYTES, || {
            format!("a job's secrets may have {} together", format_size(MAX_JOB_SECRETS_BYTES as u64))
        })?;
        Ok(entries)
    }

    /// Facts play no part, because a host reports those itself.
    fn check_host(&self, entry: &SecretEntry, host: &HostName) -> Result<(), Refusal> {
        let Secret { name, hosts, .. } = &entry.record.secret;
        let matches = entry.hosts.as_ref().zip(self.hosts.get(host)).is_some_and(|(target, known)| {
            target.matches(&Candidate { name: host, labels: &known.record.labels, facts: &BTreeMap::new() })
        });
        if hosts.is_empty() || matches {
            return Ok(());
        }
        let why = format!("secret {name} may go only to the hosts `{}`, and not to {host}", clipped(hosts, 200));
        Err(Refusal::new(RefusalKind::Denied, why))
    }

    fn check_room_for(&self, new: &SecretRecord) -> Result<(), Refusal> {
        let weight = |SecretRecord { secret, sealed }: &SecretRecord| {
            sealed.ciphertext.len() + secret.hosts.len() + secret.users.iter().map(String::len).sum::<usize>()
        };
        let others = self.secrets.values().map(|entry| &entry.record).filter(|old| old.secret.name != new.secret.name);
        if others.clone().count() < MAX_SECRETS
            && others.chain([new]).map(weight).sum::<usize>() <= MAX_ALL_SECRETS_BYTES
        {
            return Ok(());
        }
        let size = format_size(MAX_ALL_SECRETS_BYTES as u64);
        let why = format!("a cluster may have {MAX_SECRETS} secrets, of {size} together; remove some");
        Err(Refusal::new(RefusalKind::Full, why))
    }
}

fn missing(name: &str) -> Refusal {
    Refusal::not_found(format!("there is no secret {name:.130?}; `leasehand secret list` shows them to an admin"))
}
