//! Users: adding and ending them, and their rights as they now stand.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::registry::{Registry, Resource};
use crate::context::{LeaderContext, Timer};
use crate::fleet::Fleet;
use crate::limits::MAX_USERS;
use crate::records::{Record, RunRecord, UserRecord};
use crate::request::{AddUser, RekeyUser, RevokeUser};
use crate::rights::Rights;
use crate::syntax::check_name;
use crate::{Event, EventKind, Refusal, RefusalKind, Role, User, UserSpec, UserState};

/// The user whose profile `init` writes. That key works while there is no record of this name, so the record stays.
pub const FOUNDER: &str = "admin";
/// A user with a TTL is kept so long after it, so that a pipeline is told why it is refused.
const EXPIRED_MEMORY: Duration = Duration::from_secs(86_400);

#[derive(Default)]
pub(crate) struct Users {
    registry: Registry<UserEntry>,
}

struct UserEntry {
    record: UserRecord,
    rights: Arc<Rights>,
}

impl Resource for UserEntry {
    const NOUN: &str = "user";
    const LIMIT: usize = MAX_USERS;

    fn name(&self) -> &str {
        &self.record.user.name
    }

    fn records(&self) -> Vec<Record> {
        vec![Record::User(Box::new(self.record.clone()))]
    }
}

impl Users {
    pub fn load(&mut self, cx: &mut LeaderContext, record: UserRecord) {
        arm_expiry(cx, &record.user);
        self.registry.load(UserEntry::new(record));
    }

    /// Adds the first admin, whom `init` made before there was a store.
    pub fn seed_founder(&mut self, cx: &mut LeaderContext, key: String) {
        if self.registry.get(FOUNDER).is_none() {
            let user = User { created_at: cx.now().wall, ..User::founder() };
            self.save(cx, UserRecord { user, key, revoked_through: 0 });
        }
    }

    /// `before_revival` is called with the name, before one that was revoked gets a new key.
    pub fn add(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        request: AddUser,
        before_revival: impl FnOnce(&mut LeaderContext, &str),
    ) -> Result<User, Refusal> {
        let AddUser { name, spec, key, replace, source } = request;
        let (name, spec) = (name.trim().to_ascii_lowercase(), spec.checked()?);
        check_name("user", &name)?;
        if let Some(UserEntry { record: earlier, .. }) = self.registry.get(&name) {
            let state = earlier.user.state;
            if earlier.key == key && state == UserState::Active && earlier.user.spec == spec {
                // The answer to an earlier request was lost.
                return Ok(earlier.user.clone());
            }
            if earlier.key == key {
                return Err(Refusal::conflict(format!("user {name} has had this key; make a new one")));
            }
            if !replace && state != UserState::Expired {
                return Err(Refusal::conflict(format!(
                    "user {name} exists, and is {state}; --replace gives that name a new key and new rights"
                )));
            }
        }
        self.registry.check_room(&name)?;
        if !is_permanent_admin(&spec) {
            self.check_not_last_admin(&name)?;
        }
        let earlier = self.registry.get(&name).map(|entry| &entry.record);
        // A pipeline gives the same limit each time, and must not fail on the day that an excluded host is retired.
        if earlier.is_none_or(|earlier| earlier.user.spec.hosts != spec.hosts) {
            fleet.check_limit(cx, &spec.hosts)?;
        }
        let revoked_through = match earlier {
            Some(earlier) if earlier.user.state == UserState::Revoked => {
                before_revival(cx, &name);
                cx.head().run
            }
            Some(earlier) => earlier.revoked_through,
            None => 0,
        };
        let created_by = source.strip_prefix("user/").unwrap_or(&source).to_owned();
        let user = User { name, spec, state: UserState::Active, created_by, created_at: cx.now().wall };
        let UserSpec { role, hosts, run_as, tags, .. } = &user.spec;
        let data = json!({
            "user": user.name, "role": role, "hosts": hosts, "run_as": run_as, "tags": tags, "expires_at": user.expires_at(),
        });
        cx.event(Event::new(EventKind::UserAdded, &user.name, source).data(data));
        self.save(cx, UserRecord { user: user.clone(), key, revoked_through });
        Ok(user)
    }

    pub fn rekey(
        &mut self,
        cx: &mut LeaderContext,
        RekeyUser { name, key, source }: RekeyUser,
    ) -> Result<User, Refusal> {
        let record = self.registry.find(&name.trim().to_ascii_lowercase())?.record.clone();
        let user = record.user.clone();
        if user.state != UserState::Active {
            let (name, state) = (&user.name, user.state);
            return Err(Refusal::conflict(format!(
                "user {name} is {state}; `user add --replace` gives that name rights again"
            )));
        }
        // With the same key, the answer to an earlier request was lost.
        if record.key != key {
            cx.event(Event::new(EventKind::UserRekeyed, &user.name, source).data(json!({"user": user.name})));
            self.save(cx, UserRecord { key, ..record });
        }
        Ok(user)
    }

    /// Returns the name as it is on record.
    pub fn revoke(
        &mut self,
        cx: &mut LeaderContext,
        RevokeUser { name, source }: RevokeUser,
    ) -> Result<String, Refusal> {
        let name = name.trim().to_ascii_lowercase();
        let record = self.registry.find(&name)?.record.clone();
        if record.user.state != UserState::Revoked {
            self.check_not_last_admin(&name)?;
            self.end(cx, record, UserState::Revoked, Event::new(EventKind::UserRevoked, &name, source));
        }
        Ok(name)
    }

    /// A user's TTL has run out, or the day after it has. One who still has live runs is kept, since each of their jobs
    /// is held to their rights as it starts.
    pub fn age(&mut self, cx: &mut LeaderContext, name: &str, has_live_runs: impl FnOnce() -> bool) {
        let Some(UserEntry { record, .. }) = self.registry.get(name) else { return };
        if record.user.state == UserState::Active {
            self.end(cx, record.clone(), UserState::Expired, Event::new(EventKind::UserExpired, name, "system"));
        } else if name == FOUNDER || has_live_runs() {
            cx.timers.set(Timer::User(name.to_owned()), cx.now().steady + EXPIRED_MEMORY);
        } else {
            _ = self.registry.remove(cx, name);
        }
    }

    /// A page of the users whose names come after `after`.
    pub fn page(&self, after: &str, limit: usize) -> Vec<User> {
        self.registry.after(after).take(limit).map(|entry| entry.record.user.clone()).collect()
    }

    /// The rights of a user who is on record, in whatever state.
    pub fn rights(&self, name: &str) -> Option<&Rights> {
        self.registry.get(name).map(|entry| &*entry.rights)
    }

    /// The rights of a user whose state is `least` or better, and who may start work.
    pub fn operator(&self, name: &str, least: UserState) -> Result<Arc<Rights>, Refusal> {
        let unknown = || Refusal::new(RefusalKind::Denied, format!("user {name} is no longer on record"));
        let UserEntry { record, rights } = self.registry.get(name).ok_or_else(unknown)?;
        match record.user.state {
            state if state < least => Err(rights.denied(format_args!("is {state}"))),
            _ if rights.role < Role::Operator => Err(rights.denied("is a viewer, and may start nothing")),
            _ => Ok(rights.clone()),
        }
    }

    /// Refuses a run whose user has been revoked since they submitted it, even if the name has a new key by now.
    pub fn check_not_revoked(&self, run: &RunRecord) -> Result<(), Refusal> {
        let Some(UserEntry { record, rights }) = self.registry.get(&run.user) else { return Ok(()) };
        if record.user.state == UserState::Revoked {
            Err(rights.denied("is revoked"))
        } else if run.id.number() <= record.revoked_through {
            Err(rights.denied("was revoked after submitting this run"))
        } else {
            Ok(())
        }
    }

    fn end(&mut self, cx: &mut LeaderContext, mut record: UserRecord, state: UserState, event: Event) {
        record.user.state = state;
        cx.event(event.data(json!({"user": record.user.name})));
        self.save(cx, record);
    }

    /// A cluster whose every admin expires would in the end have none, and nobody could add one.
    fn check_not_last_admin(&self, name: &str) -> Result<(), Refusal> {
        let is_admin = |entry: &&UserEntry| {
            let User { state, spec, .. } = &entry.record.user;
            *state == UserState::Active && is_permanent_admin(spec)
        };
        let has_other = || self.registry.iter().filter(is_admin).any(|entry| entry.name() != name);
        if self.registry.get(name).filter(is_admin).is_some() && !has_other() {
            return Err(Refusal::conflict(format!("{name} is the last admin who does not expire; add another first")));
        }
        Ok(())
    }

    fn save(&mut self, cx: &mut LeaderContext, record: UserRecord) {
        arm_expiry(cx, &record.user);
        self.registry.put(cx, UserEntry::new(record));
    }
}

impl UserEntry {
    fn new(record: UserRecord) -> UserEntry {
        UserEntry { rights: Arc::new(Rights::of(&record.user)), record }
    }
}

impl User {
    #[doc(hidden)]
    pub fn founder() -> User {
        let spec = UserSpec { role: Role::Admin, ..Default::default() };
        User { name: FOUNDER.into(), spec, state: UserState::Active, created_by: "init".into(), ..Default::default() }
    }
}

fn arm_expiry(cx: &mut LeaderContext, user: &User) {
    let memory = if user.state == UserState::Active { Duration::ZERO } else { EXPIRED_MEMORY };
    let due = user.expires_at().map(|end| cx.now().steady + (end + memory).since(cx.now().wall));
    cx.timers.set(Timer::User(user.name.clone()), due);
}

fn is_permanent_admin(spec: &UserSpec) -> bool {
    spec.role == Role::Admin && spec.ttl.is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_admin_who_does_not_expire_cannot_be_revoked() {
        let (mut cx, mut users) = (LeaderContext::for_tests(), Users::default());
        let fleet = Fleet::for_tests(&mut cx, 0, 1);
        users.seed_founder(&mut cx, "key".into());
        let revoke = || RevokeUser { name: FOUNDER.into(), source: "user/admin".into() };
        let admin = |name: &str, ttl| {
            let spec = UserSpec { role: Role::Admin, ttl, ..Default::default() };
            AddUser { name: name.into(), spec, key: name.into(), ..Default::default() }
        };
        users.add(&mut cx, &fleet, admin("temporary", Some(Duration::from_secs(60))), |_, _| {}).unwrap();
        assert!(users.revoke(&mut cx, revoke()).unwrap_err().message.contains("the last admin"));
        users.add(&mut cx, &fleet, admin("permanent", None), |_, _| {}).unwrap();
        users.revoke(&mut cx, revoke()).unwrap();
        assert!(users.operator(FOUNDER, UserState::Expired).unwrap_err().message.contains("is revoked"));
    }
}
