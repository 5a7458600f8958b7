//! Keeps the sealed secrets, and decides which users and hosts may have each.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::registry::{Registry, Resource};
use crate::admission::{Location, clipped, ensure};
use crate::context::{LeaderContext, cost};
use crate::fleet::Fleet;
use crate::limits::{MAX_ALL_SECRETS_BYTES, MAX_JOB_SECRETS_BYTES, MAX_SECRETS};
use crate::records::{Record, RunRecord, SecretRecord};
use crate::request::{RemoveSecret, SetSecret};
use crate::rights::Rights;
use crate::secret::Delivery;
use crate::syntax::{Candidate, Target, check_name, format_size};
use crate::{Event, EventKind, HostName, Receiver, Refusal, RefusalKind, Secret, Step};

/// The secrets that one diff can mask. They all ride in its start order.
const MAX_MASKED_SECRETS: usize = 1_000;

#[derive(Default)]
pub(crate) struct Secrets {
    registry: Registry<SecretEntry>,
}

struct SecretEntry {
    record: SecretRecord,
    /// None if there is no limit, or one that only a newer version can read.
    hosts: Option<Target>,
}

impl Resource for SecretEntry {
    const NOUN: &str = "secret";
    const LIMIT: usize = MAX_SECRETS;

    fn name(&self) -> &str {
        &self.record.secret.name
    }

    fn records(&self) -> Vec<Record> {
        vec![Record::Secret(Box::new(self.record.clone()))]
    }

    fn missing(name: &str) -> Refusal {
        let name = clipped(name, 130);
        Refusal::not_found(format!("there is no secret {name:?}; `leasehand secret list` shows them to an admin"))
    }
}

impl Secrets {
    pub fn load(&mut self, record: SecretRecord) {
        self.registry.load(SecretEntry::new(record));
    }

    /// A limit that the request leaves out stays as it was, so that rotating a value does not widen its use.
    pub fn set(&mut self, cx: &mut LeaderContext, fleet: &Fleet, request: SetSecret) -> Result<Secret, Refusal> {
        let SetSecret { name, spec, sealed, user } = request;
        check_name("secret", &name)?;
        let spec = spec.checked()?;
        let earlier = self.registry.get(&name).map(|entry| entry.record.secret.clone());
        let (replaced, earlier) = (earlier.is_some(), earlier.unwrap_or_default());
        if let Some(hosts) = spec.hosts.as_ref().filter(|hosts| **hosts != earlier.hosts) {
            fleet.check_limit(cx, hosts)?;
        }
        let secret = Secret {
            name: name.clone(),
            hosts: spec.hosts.unwrap_or(earlier.hosts),
            users: spec.users.unwrap_or(earlier.users),
            set_by: user.clone(),
            set_at: cx.now().wall,
            unreadable: false,
        };
        let entry = SecretEntry::new(SecretRecord { secret: secret.clone(), sealed });
        self.check_room_for(&entry)?;
        let data = json!({"secret": name, "hosts": secret.hosts, "users": secret.users, "replaced": replaced});
        cx.event(Event::new(EventKind::SecretSet, name, format!("user/{user}")).data(data));
        self.registry.put(cx, entry);
        Ok(secret)
    }

    pub fn remove(&mut self, cx: &mut LeaderContext, RemoveSecret { name, user }: RemoveSecret) -> Result<(), Refusal> {
        self.registry.remove(cx, &name)?;
        cx.event(Event::new(EventKind::SecretRemoved, &name, format!("user/{user}")).data(json!({"secret": name})));
        Ok(())
    }

    /// A page of the secrets whose names come after `after`.
    pub fn page(&self, after: &str, limit: usize) -> Vec<SecretRecord> {
        self.registry.after(after).take(limit).map(|entry| entry.record.clone()).collect()
    }

    pub fn is_open_to(&self, rights: &Rights, name: &str) -> bool {
        self.registry.get(name).is_some_and(|entry| rights.may_use(&entry.record.secret))
    }

    /// Refuses a step unless this user may have all its secrets, on whatever host.
    pub fn check_step(&self, step: &Step, rights: &Rights) -> Result<(), Refusal> {
        self.of_step(step, rights).map(drop)
    }

    /// Refuses a run unless each step may have its secrets on every host that could execute it.
    pub fn check_run(&self, fleet: &Fleet, run: &RunRecord, rights: &Rights) -> Result<(), Refusal> {
        // Many steps and secrets may share one limit and one long list of hosts, so each such pair is checked once.
        let mut checked = BTreeSet::new();
        for (index, Location { step, stage, .. }) in (0..).zip(run.workflow.locations()) {
            let own = run.step_hosts.get(&index);
            for entry in self.of_step(step, rights)? {
                let limit = &entry.record.secret.hosts;
                if !limit.is_empty() && !step.is_wait() && checked.insert((limit, stage, own.map(|_| index))) {
                    let hosts = own.map_or_else(|| run.hosts_of(stage), |own| own.iter().collect());
                    // A retry may name a host that is gone, where nothing will start.
                    let mut hosts = hosts.into_iter().filter(|name| fleet.get(name).is_some());
                    hosts.try_for_each(|host| entry.check_host(fleet, host))?;
                }
            }
        }
        Ok(())
    }

    /// The secrets of an attempt that starts now, by their limits as they now stand.
    pub fn deliveries(
        &self,
        fleet: &Fleet,
        step: &Step,
        rights: &Rights,
        host: &HostName,
    ) -> Result<Vec<Delivery>, Refusal> {
        let deliver = |(variable, entry): (&String, &SecretEntry)| {
            entry.check_host(fleet, host)?;
            let (name, sealed) = (entry.name().to_owned(), Some(entry.record.sealed.clone()));
            Ok(Delivery { variable: variable.clone(), name, sealed, ..Default::default() })
        };
        step.secrets.keys().zip(self.of_step(step, rights)?).map(deliver).collect()
    }

    /// The secrets that a diff on this host must mask. The host gets only their digests.
    ///
    /// A user with limits could test guesses against the masks, so theirs cover only the secrets that they may use.
    pub fn to_mask(
        &self,
        cx: &LeaderContext,
        fleet: &Fleet,
        rights: &Rights,
        host: &HostName,
    ) -> Result<Vec<Delivery>, Refusal> {
        let (mut masked, mut bytes) = (Vec::new(), 0);
        for entry in self.registry.iter() {
            let SecretRecord { secret, sealed } = &entry.record;
            cx.meter.charge(cost::HOST + entry.hosts.as_ref().map_or(0, Target::cost) + secret.users.len() as u64);
            if (!rights.is_limited() || secret.users.contains(&rights.user)) && entry.may_go_to(fleet, host) {
                bytes += sealed.ciphertext.len();
                masked.push(Delivery { name: secret.name.clone(), sealed: Some(sealed.clone()), ..Default::default() });
            }
            ensure(masked.len() <= MAX_MASKED_SECRETS && bytes <= MAX_JOB_SECRETS_BYTES, || {
                format!(
                    "a diff can mask {MAX_MASKED_SECRETS} secrets of {} together, and more than that may go to {host}; \
                     narrow their --hosts, or sync without a diff",
                    format_size(MAX_JOB_SECRETS_BYTES as u64)
                )
            })?;
        }
        cx.meter.charge(cost::of_bytes(bytes));
        Ok(masked)
    }

    /// The secrets of a notifier's receiver, if its author may have them all. They go to no host, so only their limits
    /// on users count.
    pub fn of_receiver(&self, receiver: &Receiver, author: &str) -> Result<Vec<&SecretRecord>, Refusal> {
        let find = |name: &String| {
            let record = &self.registry.find(name)?.record;
            if record.secret.users.is_empty() || record.secret.users.iter().any(|user| user == author) {
                return Ok(record);
            }
            let why = format!("user {author} may not use secret {name} unless its --users names them");
            Err(Refusal::new(RefusalKind::Denied, why))
        };
        receiver.secrets().map(find).collect()
    }

    /// A step's secrets in the order of their variables, if this user may have them all.
    fn of_step(&self, step: &Step, rights: &Rights) -> Result<Vec<&SecretEntry>, Refusal> {
        let find = |name: &String| {
            let (name, entry) = (clipped(name, 130), self.registry.find(name));
            match entry {
                Ok(entry) if rights.may_use(&entry.record.secret) => Ok(entry),
                // A limited user gets one answer for a secret that is closed and for none, and so learns no names.
                _ if rights.is_limited() => Err(rights.denied(format_args!(
                    "has limits, and so may not use secret {name} unless its --users names them"
                ))),
                Ok(_) => Err(rights.denied(format_args!("may not use secret {name} unless its --users names them"))),
                Err(missing) => Err(missing),
            }
        };
        let entries = step.secrets.values().map(find).collect::<Result<Vec<_>, Refusal>>()?;
        let bytes: usize = entries.iter().map(|entry| entry.record.sealed.ciphertext.len()).sum();
        ensure(bytes <= MAX_JOB_SECRETS_BYTES, || {
            format!("a job's secrets may have {} together", format_size(MAX_JOB_SECRETS_BYTES as u64))
        })?;
        Ok(entries)
    }

    fn check_room_for(&self, new: &SecretEntry) -> Result<(), Refusal> {
        let others = self.registry.iter().filter(|entry| entry.name() != new.name());
        let bytes: usize = others.chain([new]).map(SecretEntry::bytes).sum();
        if self.registry.check_room(new.name()).is_ok() && bytes <= MAX_ALL_SECRETS_BYTES {
            return Ok(());
        }
        let size = format_size(MAX_ALL_SECRETS_BYTES as u64);
        let why = format!("a cluster may have {MAX_SECRETS} secrets, of {size} together; remove some");
        Err(Refusal::new(RefusalKind::Full, why))
    }
}

impl SecretEntry {
    fn new(record: SecretRecord) -> SecretEntry {
        SecretEntry { hosts: record.secret.hosts.parse().ok(), record }
    }

    fn bytes(&self) -> usize {
        let SecretRecord { secret, sealed } = &self.record;
        sealed.ciphertext.len() + secret.hosts.len() + secret.users.iter().map(String::len).sum::<usize>()
    }

    /// A host reports its own facts, and could claim any. So only its name and labels can earn it a secret.
    fn may_go_to(&self, fleet: &Fleet, host: &HostName) -> bool {
        let matches = self.hosts.as_ref().zip(fleet.get(host)).is_some_and(|(target, known)| {
            target.matches(&Candidate { name: host, labels: &known.record().labels, facts: &BTreeMap::new() })
        });
        self.record.secret.hosts.is_empty() || matches
    }

    fn check_host(&self, fleet: &Fleet, host: &HostName) -> Result<(), Refusal> {
        if self.may_go_to(fleet, host) {
            return Ok(());
        }
        let Secret { name, hosts, .. } = &self.record.secret;
        let why = format!("secret {name} may go only to the hosts `{}`, and not to {host}", clipped(hosts, 200));
        Err(Refusal::new(RefusalKind::Denied, why))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{SecretSpec, User};

    #[test]
    fn a_new_value_keeps_the_limit_on_hosts() {
        let (mut cx, mut secrets) = (LeaderContext::for_tests(), Secrets::default());
        let fleet = Fleet::for_tests(&mut cx, 2, 1);
        for hosts in [Some("h0".to_owned()), None] {
            let spec = SecretSpec { hosts, ..Default::default() };
            let set = SetSecret { name: "db".into(), spec, sealed: Default::default(), user: "ann".into() };
            secrets.set(&mut cx, &fleet, set).unwrap();
        }
        let step = Step { secrets: [("PASSWORD".into(), "db".into())].into(), ..Default::default() };
        let deliver =
            |host: &str| secrets.deliveries(&fleet, &step, &Rights::of(&User::founder()), &host.parse().unwrap());
        assert_eq!(deliver("h0").unwrap()[0].variable, "PASSWORD");
        assert_eq!(deliver("h1").unwrap_err().kind, RefusalKind::Denied);
    }

    #[test]
    fn a_diff_masks_what_may_go_to_its_host_and_tells_a_limited_user_nothing_of_the_rest() {
        let (mut cx, mut secrets) = (LeaderContext::for_tests(), Secrets::default());
        let fleet = Fleet::for_tests(&mut cx, 2, 1);
        for (name, hosts, user, size) in
            [("any", "all", None, 4), ("anns", "h0", Some("ann"), 4), ("big", "h1", None, 1 << 18)]
        {
            let spec = SecretSpec { hosts: Some(hosts.into()), users: user.map(|user| vec![user.into()]) };
            let sealed = crate::secret::Sealed { ciphertext: vec![0; size].into(), ..Default::default() };
            secrets.set(&mut cx, &fleet, SetSecret { name: name.into(), spec, sealed, user: "admin".into() }).unwrap();
        }
        let masked = |user: &User, host: &str| {
            let masked = secrets.to_mask(&cx, &fleet, &Rights::of(user), &host.parse().unwrap());
            masked.map(|masked| Vec::from_iter(masked.into_iter().map(|delivery| delivery.name)))
        };
        let mut limited = User { name: "ann".into(), ..User::founder() };
        limited.spec.run_as = vec!["app".into()];
        assert_eq!(masked(&User::founder(), "h0").unwrap(), ["anns", "any"]);
        assert_eq!(masked(&limited, "h0").unwrap(), ["anns"]);
        assert!(masked(&User::founder(), "h1").unwrap_err().message.contains("narrow their --hosts"));
    }
}
