//! Users: adding and ending them, their rights as they now stand, and the record of what they were denied.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::Leader;
use super::timers::Timer;
use super::views::page;
use crate::limits::MAX_USERS;
use crate::records::{Key, Record, UserRecord};
use crate::rights::Rights;
use crate::syntax::check_name;
use crate::{Event, EventKind, HostName, Refusal, RefusalKind, Role, RunId, User, UserSpec, UserState};

/// The user whose profile `init` writes. That key works while there is no record of this name, so the record stays.
pub const FOUNDER: &str = "admin";
/// A user with a TTL is kept so long after it, so that a pipeline is told why it is refused.
const EXPIRED_MEMORY: Duration = Duration::from_secs(86_400);

pub(super) struct UserEntry {
    record: UserRecord,
    rights: Arc<Rights>,
}

/// A request for a user.
#[derive(Clone, Debug, Default)]
pub struct NewUser {
    pub name: String,
    pub spec: UserSpec,
    /// The fingerprint of the key that the user will hold.
    pub key: String,
    /// Take over the name if it is on record, which ends its old key.
    pub replace: bool,
    /// Who asks, as an event's source.
    pub source: String,
}

impl Leader {
    pub fn add_user(&mut self, NewUser { name, spec, key, replace, source }: NewUser) -> Result<User, Refusal> {
        let (name, spec) = (name.trim().to_ascii_lowercase(), spec.checked()?);
        check_name("user", &name)?;
        match self.users.get(&name).map(|entry| &entry.record) {
            // The answer to an earlier request was lost.
            Some(UserRecord { user, key: held })
                if *held == key && user.state == UserState::Active && user.spec == spec =>
            {
                return Ok(user.clone());
            }
            Some(earlier) if earlier.key == key => {
                return Err(Refusal::conflict(format!("user {name} has had this key; make a new one")));
            }
            Some(UserRecord { user, .. }) if !replace && user.state != UserState::Expired => {
                return Err(Refusal::conflict(format!(
                    "user {name} exists, and is {}; --replace gives that name a new key and new rights",
                    user.state
                )));
            }
            None if self.users.len() >= MAX_USERS => {
                return Err(Refusal::new(
                    RefusalKind::Full,
                    format!("there are {MAX_USERS} users, which is the limit"),
                ));
            }
            _ => {}
        }
        if !is_keeper(&spec) {
            self.check_other_keeper(&name)?;
        }
        let created_by = source.strip_prefix("user/").unwrap_or(&source).to_owned();
        let user = User { name, spec, state: UserState::Active, created_by, created_at: self.now.wall };
        let UserSpec { role, hosts, run_as, tags, .. } = &user.spec;
        let data = json!({
            "user": user.name, "role": role, "hosts": hosts, "run_as": run_as, "tags": tags, "expires_at": user.expires_at(),
        });
        self.out.event(self.now, Event::new(EventKind::UserAdded, &user.name, source).data(data));
        self.save_user(UserRecord { user: user.clone(), key });
        Ok(user)
    }

    pub fn revoke_user(&mut self, name: &str, source: &str) -> Result<(), Refusal> {
        let name = name.trim().to_ascii_lowercase();
        let missing = || Refusal::not_found(format!("there is no user {name:.130?}; `leasehand user list` shows them"));
        if self.users.get(&name).ok_or_else(missing)?.record.user.state != UserState::Revoked {
            self.check_other_keeper(&name)?;
            self.end_user(&name, UserState::Revoked, Event::new(EventKind::UserRevoked, &name, source));
        }
        Ok(())
    }

    /// A page of the users whose names come after `after`.
    pub fn users(&self, after: &str, limit: usize) -> Vec<User> {
        page(&self.users, after, limit).map(|(_, entry)| entry.record.user.clone()).collect()
    }

    /// Adds the first admin, whom `init` made before there was a store.
    pub fn seed_founder(&mut self, key: &str) {
        if !self.users.contains_key(FOUNDER) {
            let user = User { created_at: self.now.wall, ..User::founder() };
            self.save_user(UserRecord { user, key: key.to_owned() });
        }
    }

    /// Records a denial or a backup, which change nothing else. `data` is JSON text.
    pub fn audit(&mut self, kind: EventKind, source: &str, data: String) {
        let who = source.rsplit('/').next().unwrap_or_default();
        self.out.event(self.now, Event { data, ..Event::new(kind, who, source) });
    }

    /// Whether a live run is the user's own, or one that they could have submitted.
    pub fn may_cancel(&self, rights: &Rights, run: RunId) -> bool {
        let record = self.runs.get(&run).map(|run| &run.course.record);
        record.is_some_and(|run| run.user == rights.user || rights.covers(run, |host| self.reaches(rights, host)))
    }

    /// A limited user's rule hears of every job on their hosts, but not its reason, which can quote the command.
    pub(super) fn as_told_to(&self, name: &str, event: &Arc<Event>) -> Arc<Event> {
        let mut event = event.clone();
        if event.job.is_some() && self.users.get(name).is_none_or(|entry| entry.rights.is_limited()) {
            Arc::make_mut(&mut event).job.iter_mut().for_each(|job| job.reason.clear());
        }
        event
    }

    pub(super) fn reaches(&self, rights: &Rights, name: &HostName) -> Option<bool> {
        self.hosts.get(name).map(|host| rights.reaches(name, &host.record.labels))
    }

    /// The rights of a user whose state is `least` or better, and who may start work.
    pub(super) fn operator(&self, name: &str, least: UserState) -> Result<Arc<Rights>, Refusal> {
        let unknown = || Refusal::new(RefusalKind::Denied, format!("user {name} is no longer on record"));
        let UserEntry { record, rights } = self.users.get(name).ok_or_else(unknown)?;
        match record.user.state {
            state if state < least => Err(rights.denied(format_args!("is {state}"))),
            _ if rights.role < Role::Operator => Err(rights.denied("is a viewer, and may start nothing")),
            _ => Ok(rights.clone()),
        }
    }

    /// Whether a user's rule may react to an event. That of a user who is gone does, and then fails for all to see.
    pub(super) fn hears(&self, name: &str, event: &Event) -> bool {
        let rights = self.users.get(name).map(|entry| &*entry.rights);
        rights.is_none_or(|rights| rights.hears(event, |host| self.reaches(rights, host)))
    }

    pub(super) fn keep_user(&mut self, record: UserRecord) {
        let user = &record.user;
        let memory = if user.state == UserState::Active { Duration::ZERO } else { EXPIRED_MEMORY };
        let due = user.expires_at().map(|end| self.now.steady + (end + memory).since(self.now.wall));
        self.timers.set(Timer::User(user.name.clone()), due);
        self.users.insert(user.name.clone(), UserEntry { rights: Arc::new(Rights::of(user)), record });
    }

    /// A user's TTL has run out, or the day after it has.
    pub(super) fn age_user(&mut self, name: &str) {
        let Some(entry) = self.users.get(name) else { return };
        self.meter.charge(self.runs.len() as u64);
        if entry.record.user.state == UserState::Active {
            self.end_user(name, UserState::Expired, Event::new(EventKind::UserExpired, name, "system"));
        } else if name == FOUNDER || self.runs.values().any(|run| run.course.record.user == name) {
            self.timers.set(Timer::User(name.to_owned()), self.now.steady + EXPIRED_MEMORY);
        } else {
            self.users.remove(name);
            self.out.delete(Key::User(name.to_owned()));
        }
    }

    fn end_user(&mut self, name: &str, state: UserState, event: Event) {
        let mut record = self.users[name].record.clone();
        record.user.state = state;
        self.out.event(self.now, event.data(json!({"user": name})));
        self.save_user(record);
    }

    fn check_other_keeper(&self, name: &str) -> Result<(), Refusal> {
        let keeps =
            |entry: &UserEntry| entry.record.user.state == UserState::Active && is_keeper(&entry.record.user.spec);
        if self.users.get(name).is_some_and(keeps)
            && !self.users.iter().any(|(other, entry)| other != name && keeps(entry))
        {
            return Err(Refusal::conflict(format!("{name} is the last admin who does not expire; add another first")));
        }
        Ok(())
    }

    fn save_user(&mut self, record: UserRecord) {
        self.out.put(Record::User(Box::new(record.clone())));
        self.keep_user(record);
    }
}

impl User {
    #[doc(hidden)]
    pub fn founder() -> User {
        let spec = UserSpec { role: Role::Admin, ..Default::default() };
        User { name: FOUNDER.into(), spec, state: UserState::Active, created_by: "init".into(), ..Default::default() }
    }
}

fn is_keeper(spec: &UserSpec) -> bool {
    spec.role == Role::Admin && spec.ttl.is_none()
}
