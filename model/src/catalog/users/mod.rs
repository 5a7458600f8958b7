//! Users: adding and ending them. `authority` has their rights as they now stand, and `sign_in` those who come with a token.

mod authority;
mod issuers;
mod logins;
mod sign_in;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use self::issuers::Issuers;
use self::logins::Logins;
use super::registry::{Registry, Resource};
use crate::context::{LeaderContext, Timer};
use crate::fleet::Fleet;
use crate::limits::MAX_USERS;
use crate::records::{Record, UserRecord};
use crate::request::{AddUser, RekeyUser};
use crate::rights::Rights;
use crate::syntax::{check_name, is_login_name};
use crate::{Event, EventKind, Refusal, Role, Timestamp, User, UserSpec, UserState};

pub use crate::api::user::FOUNDER;
/// A user with a TTL is kept so long after it, so that a pipeline is told why it is refused.
const EXPIRED_MEMORY: Duration = Duration::from_secs(86_400);
/// A pipeline may have a subject for each branch. Such a user is forgotten after so long without a login.
const IDLE_MEMORY: Duration = Duration::from_secs(30 * 86_400);

#[derive(Default)]
pub(crate) struct Users {
    pub issuers: Issuers,
    pub logins: Logins,
    registry: Registry<UserEntry>,
    /// Pairs of a group and an active user in it.
    members: BTreeSet<(String, String)>,
    /// The names of those who sign in, by their issuer's URL and their subject.
    subjects: BTreeMap<(String, String), String>,
    /// The same by their issuer's name and their subject. A person has several if that issuer's URL has changed.
    aliases: BTreeMap<(String, String), BTreeSet<String>>,
}

struct UserEntry {
    record: UserRecord,
    /// A user who signs in has none here, since theirs come from their issuer.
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
        arm_expiry(cx, &record);
        self.index(&record);
        self.registry.load(UserEntry::new(record));
    }

    /// Adds the first admin, whom `init` made before there was a store.
    pub fn seed_founder(&mut self, cx: &mut LeaderContext, key: String) {
        if self.registry.get(FOUNDER).is_none() {
            let user = User { created_at: cx.now().wall, ..User::founder() };
            self.save(cx, UserRecord { user, key, ..Default::default() });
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
        if is_login_name(&name) {
            return Err(Refusal::invalid(
                "a name with `@` is for those who sign in with an issuer, and cannot be added",
            ));
        }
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
        let revocations = self.revocations(&name);
        let created_by = source.strip_prefix("user/").unwrap_or(&source).to_owned();
        let user =
            User { name, spec, state: UserState::Active, created_by, created_at: cx.now().wall, ..Default::default() };
        let UserSpec { role, hosts, run_as, tags, groups, own_runs, .. } = &user.spec;
        let data = json!({
            "user": user.name, "role": role, "hosts": hosts, "run_as": run_as, "tags": tags, "expires_at": user.expires_at(),
            "groups": groups, "own_runs": own_runs,
        });
        cx.event(Event::new(EventKind::UserAdded, &user.name, source).data(data));
        self.save(cx, UserRecord { user: user.clone(), key, sign_in: None, revoked_through, revocations });
        Ok(user)
    }

    pub fn rekey(
        &mut self,
        cx: &mut LeaderContext,
        RekeyUser { name, key, source }: RekeyUser,
    ) -> Result<User, Refusal> {
        let record = self.registry.find(&name.trim().to_ascii_lowercase())?.record.clone();
        let user = record.user.clone();
        if record.sign_in.is_some() {
            return Err(Refusal::conflict(format!(
                "user {} signs in with an issuer, and has no lasting key",
                user.name
            )));
        } else if user.state != UserState::Active {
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

    /// The name as it is on record, and any others that its holder has had from the same issuer.
    pub fn names_of(&self, name: &str) -> Result<Vec<String>, Refusal> {
        let user = &self.registry.find(&name.trim().to_ascii_lowercase())?.record.user;
        let aliases = self.aliases.get(&(user.issuer.clone(), user.subject.clone()));
        Ok(aliases.map_or_else(|| vec![user.name.clone()], |names| names.iter().cloned().collect()))
    }

    /// Takes one of [`Users::names_of`].
    pub fn revoke(&mut self, cx: &mut LeaderContext, name: &str, source: &str) -> Result<(), Refusal> {
        let record = self.registry.find(name)?.record.clone();
        if record.user.state != UserState::Revoked {
            self.check_not_last_admin(name)?;
            self.end(cx, record, UserState::Revoked, Event::new(EventKind::UserRevoked, name, source));
        }
        Ok(())
    }

    /// A user's TTL has run out, or the day after it has, or they have not signed in for long. One who is `in_use` is
    /// kept: the jobs of their live runs, and the definitions of one who signs in, are held to their rights.
    pub fn age(&mut self, cx: &mut LeaderContext, name: &str, is_in_use: bool) {
        let Some(UserEntry { record, .. }) = self.registry.get(name) else { return };
        if record.user.state == UserState::Active && record.sign_in.is_none() {
            self.end(cx, record.clone(), UserState::Expired, Event::new(EventKind::UserExpired, name, "system"));
        } else if name == FOUNDER || is_in_use {
            cx.timers.set(Timer::User(name.to_owned()), cx.now().steady + EXPIRED_MEMORY);
        } else {
            self.unindex(name);
            _ = self.registry.remove(cx, name);
        }
    }

    /// A page of the users whose names come after `after`. One who signs in has the rights that their latest login would
    /// get now, and is shown as expired if it would get none.
    pub fn page(&self, after: &str, limit: usize) -> Vec<User> {
        let current = |UserEntry { record, .. }: &UserEntry| {
            let user = record.user.clone();
            match record.sign_in.as_ref().map(|sign_in| self.issuers.grant(&sign_in.claims)) {
                Some(Some(grant)) => User { spec: grant.rights(), ..user },
                Some(None) => User { state: user.state.min(UserState::Expired), ..user },
                None => user,
            }
        };
        self.registry.after(after).take(limit).map(current).collect()
    }

    pub fn expires_at(&self, name: &str) -> Option<Timestamp> {
        self.registry.get(name)?.record.user.expires_at()
    }

    /// The active users that `user/NAME` or `group/NAME` stands for. Somebody whose grant has gained the group since they
    /// last signed in is not found.
    pub fn named_by<'a>(&'a self, principal: &'a String) -> impl Iterator<Item = &'a str> {
        let of_group = move |group: &'a str| {
            let from = self.members.range((group.to_owned(), String::new())..);
            from.take_while(move |(other, _)| other == group).map(|(_, user)| user.as_str())
        };
        let members = principal.strip_prefix("group/").into_iter().flat_map(of_group);
        let is_named =
            |name: &&str| self.active(name).is_ok_and(|rights| rights.is_among(std::slice::from_ref(principal)));
        principal.strip_prefix("user/").into_iter().chain(members).filter(is_named)
    }

    fn end(&mut self, cx: &mut LeaderContext, mut record: UserRecord, state: UserState, event: Event) {
        record.user.state = state;
        record.revocations += u32::from(state == UserState::Revoked);
        cx.event(event.data(json!({"user": record.user.name})));
        if let Some(sign_in) = &mut record.sign_in {
            sign_in.revoked_at = cx.head().event;
        }
        self.save(cx, record);
    }

    /// A cluster whose every admin expires would in the end have none, and nobody could add one.
    fn check_not_last_admin(&self, name: &str) -> Result<(), Refusal> {
        let is_admin = |entry: &&UserEntry| {
            let User { state, spec, .. } = &entry.record.user;
            *state == UserState::Active && is_permanent_admin(spec) && entry.record.sign_in.is_none()
        };
        let has_other = || self.registry.iter().filter(is_admin).any(|entry| entry.name() != name);
        if self.registry.get(name).filter(is_admin).is_some() && !has_other() {
            return Err(Refusal::conflict(format!("{name} is the last admin who does not expire; add another first")));
        }
        Ok(())
    }

    fn save(&mut self, cx: &mut LeaderContext, record: UserRecord) {
        arm_expiry(cx, &record);
        self.index(&record);
        self.registry.put(cx, UserEntry::new(record));
    }

    /// Call it while the registry still has the user's earlier record.
    fn index(&mut self, UserRecord { user, sign_in, .. }: &UserRecord) {
        self.unindex(&user.name);
        if let Some(sign_in) = sign_in {
            self.subjects.insert((sign_in.claims.url.clone(), user.subject.clone()), user.name.clone());
            self.aliases.entry((user.issuer.clone(), user.subject.clone())).or_default().insert(user.name.clone());
        }
        let groups = user.spec.groups.iter().filter(|_| user.state == UserState::Active);
        self.members.extend(groups.map(|group| (group.clone(), user.name.clone())));
    }

    fn unindex(&mut self, name: &str) {
        let Some(UserRecord { user, sign_in, .. }) = self.registry.get(name).map(|entry| &entry.record) else { return };
        for group in &user.spec.groups {
            self.members.remove(&(group.clone(), name.to_owned()));
        }
        if let Some(sign_in) = sign_in {
            self.subjects.remove(&(sign_in.claims.url.clone(), user.subject.clone()));
        }
        if let Entry::Occupied(mut names) = self.aliases.entry((user.issuer.clone(), user.subject.clone())) {
            names.get_mut().remove(name);
            if names.get().is_empty() {
                names.remove();
            }
        }
    }
}

impl UserEntry {
    fn new(record: UserRecord) -> UserEntry {
        let rights = match record.sign_in {
            Some(_) => Rights::earned(&record.user.name, Vec::new(), &[]),
            None => Rights::of(&record.user),
        };
        UserEntry { rights: Arc::new(rights), record }
    }
}

/// A revoked user who signs in is never forgotten, or they could sign in again.
fn arm_expiry(cx: &mut LeaderContext, UserRecord { user, sign_in, .. }: &UserRecord) {
    let due = match (sign_in, user.state) {
        (Some(sign_in), UserState::Active) if sign_in.is_named_by_subject => {
            user.last_login_at.map(|at| at + IDLE_MEMORY)
        }
        (Some(_), _) => None,
        (None, UserState::Active) => user.expires_at(),
        (None, _) => user.expires_at().map(|end| end + EXPIRED_MEMORY),
    };
    cx.timers.set(Timer::User(user.name.clone()), due.map(|due| cx.now().steady + due.since(cx.now().wall)));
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
        let admin = |name: &str, ttl| {
            let spec = UserSpec { role: Role::Admin, ttl, ..Default::default() };
            AddUser { name: name.into(), spec, key: name.into(), ..Default::default() }
        };
        users.add(&mut cx, &fleet, admin("temporary", Some(Duration::from_secs(60))), |_, _| Ok(())).unwrap();
        assert!(users.revoke(&mut cx, FOUNDER, "user/admin").unwrap_err().message.contains("the last admin"));
        users.add(&mut cx, &fleet, admin("permanent", None), |_, _| Ok(())).unwrap();
        users.revoke(&mut cx, FOUNDER, "user/admin").unwrap();
        assert!(users.operator(&cx, FOUNDER).unwrap_err().message.contains("is revoked"));
    }
}
