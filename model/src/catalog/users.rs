//! Users: adding and ending them, and their rights as they now stand.

use std::collections::BTreeSet;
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
use crate::{Event, EventKind, Refusal, RefusalKind, Role, Timestamp, User, UserSpec, UserState};

/// The user whose profile `init` writes. That key works while there is no record of this name, so the record stays.
pub const FOUNDER: &str = "admin";
/// A user with a TTL is kept so long after it, so that a pipeline is told why it is refused.
const EXPIRED_MEMORY: Duration = Duration::from_secs(86_400);

#[derive(Default)]
pub(crate) struct Users {
    registry: Registry<UserEntry>,
    /// Pairs of a group and an active user in it.
    members: BTreeSet<(String, String)>,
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
        self.index_groups(&record.user);
        self.registry.load(UserEntry::new(record));
    }

    /// Adds the first admin, whom `init` made before there was a store.
    pub fn seed_founder(&mut self, cx: &mut LeaderContext, key: String) {
        if self.registry.get(FOUNDER).is_none() {
            let user = User { created_at: cx.now().wall, ..User::founder() };
            self.save(cx, UserRecord { user, key, revoked_through: 0 });
        }
    }

    /// `before_change` is called once the request has been checked. It is given the name if that was revoked, and is
    /// about to get a new key.
    pub fn add(
        &mut self,
        cx: &mut LeaderContext,
        fleet: &Fleet,
        request: AddUser,
        before_change: impl FnOnce(&mut LeaderContext, Option<&str>) -> Result<(), Refusal>,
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
        let is_revived = earlier.is_some_and(|earlier| earlier.user.state == UserState::Revoked);
        before_change(cx, is_revived.then_some(&name))?;
        let revoked_through = match earlier {
            Some(_) if is_revived => cx.head().run,
            Some(earlier) => earlier.revoked_through,
            None => 0,
        };
        let created_by = source.strip_prefix("user/").unwrap_or(&source).to_owned();
        let user = User { name, spec, state: UserState::Active, created_by, created_at: cx.now().wall };
        let UserSpec { role, hosts, run_as, tags, groups, own_runs, .. } = &user.spec;
        let data = json!({
            "user": user.name, "role": role, "hosts": hosts, "run_as": run_as, "tags": tags, "expires_at": user.expires_at(),
            "groups": groups, "own_runs": own_runs,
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
        let rights = self.at_least(name, least)?;
        if rights.role < Role::Operator { Err(rights.denied("is a viewer, and may start nothing")) } else { Ok(rights) }
    }

    /// The rights of an active user, of any role.
    pub fn active(&self, name: &str) -> Result<Arc<Rights>, Refusal> {
        self.at_least(name, UserState::Active)
    }

    /// The rights that a definition by `author` has, if it names this owner or none.
    pub fn owner_for(&self, author: &Arc<Rights>, owner: &str) -> Result<Arc<Rights>, Refusal> {
        if owner.is_empty() || owner == author.user {
            return Ok(author.clone());
        } else if author.role < Role::Admin {
            return Err(author.denied("is no admin, and may not name another user as `owner`"));
        }
        let rights = self.registry.find(owner).and_then(|_| self.operator(owner, UserState::Active));
        rights.map_err(|refusal| Refusal::invalid(format!("owner: {refusal}")))
    }

    /// Whether a definition counts as an admin's. One from the first release goes by its author's present role.
    pub fn is_by_admin(&self, recorded: Option<bool>, author: &str) -> bool {
        recorded.unwrap_or_else(|| self.rights(author).is_some_and(|rights| rights.role == Role::Admin))
    }

    /// Why a definition that has this user's rights cannot start a run.
    pub fn problem_of_owner(&self, name: &str) -> Option<String> {
        self.operator(name, UserState::Active).err().map(|refusal| format!("it has its owner's rights, and {refusal}"))
    }

    pub fn expires_at(&self, name: &str) -> Option<Timestamp> {
        self.registry.get(name)?.record.user.expires_at()
    }

    /// The active users that `user/NAME` or `group/NAME` stands for.
    pub fn named_by<'a>(&'a self, principal: &'a str) -> impl Iterator<Item = &'a str> {
        let user = principal.strip_prefix("user/").filter(|name| self.active(name).is_ok());
        let of_group = move |group: &'a str| {
            let from = self.members.range((group.to_owned(), String::new())..);
            from.take_while(move |(other, _)| other == group).map(|(_, user)| user.as_str())
        };
        user.into_iter().chain(principal.strip_prefix("group/").into_iter().flat_map(of_group))
    }

    /// Refuses a run whose user or owner has been revoked since its submission, even if the name has a new key by now.
    pub fn check_not_revoked(&self, run: &RunRecord) -> Result<(), Refusal> {
        for UserEntry { record, rights } in run.sponsors().filter_map(|name| self.registry.get(name)) {
            if record.user.state == UserState::Revoked {
                return Err(rights.denied("is revoked"));
            } else if run.id.number() <= record.revoked_through {
                return Err(rights.denied("was revoked after submitting this run"));
            }
        }
        Ok(())
    }

    fn at_least(&self, name: &str, least: UserState) -> Result<Arc<Rights>, Refusal> {
        let unknown = || Refusal::new(RefusalKind::Denied, format!("user {name} is no longer on record"));
        let UserEntry { record, rights } = self.registry.get(name).ok_or_else(unknown)?;
        match record.user.state {
            state if state < least => Err(rights.denied(format_args!("is {state}"))),
            _ => Ok(rights.clone()),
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
        self.index_groups(&record.user);
        self.registry.put(cx, UserEntry::new(record));
    }

    /// Call it while the registry still has the user's earlier record.
    fn index_groups(&mut self, user: &User) {
        for group in self.registry.get(&user.name).iter().flat_map(|earlier| &earlier.record.user.spec.groups) {
            self.members.remove(&(group.clone(), user.name.clone()));
        }
        let groups = user.spec.groups.iter().filter(|_| user.state == UserState::Active);
        self.members.extend(groups.map(|group| (group.clone(), user.name.clone())));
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
        users.add(&mut cx, &fleet, admin("temporary", Some(Duration::from_secs(60))), |_, _| Ok(())).unwrap();
        assert!(users.revoke(&mut cx, revoke()).unwrap_err().message.contains("the last admin"));
        users.add(&mut cx, &fleet, admin("permanent", None), |_, _| Ok(())).unwrap();
        users.revoke(&mut cx, revoke()).unwrap();
        assert!(users.operator(FOUNDER, UserState::Expired).unwrap_err().message.contains("is revoked"));
    }
}
