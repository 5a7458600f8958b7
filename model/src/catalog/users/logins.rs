//! The live logins, and the used tokens that must not be taken again.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::catalog::registry::{Registry, Resource};
use crate::context::{LeaderContext, Timer};
use crate::limits::{MAX_LOGINS, MAX_USER_LOGINS};
use crate::records::{LoginRecord, Record};
use crate::{Refusal, RefusalKind};

/// A used token is remembered so long after its expiry. The next leader's clock may be behind this one's, and it would
/// then find the token both good and unused.
const CLOCK_MARGIN: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Logins {
    /// By their keys.
    registry: Registry<LoginRecord>,
    /// The key that each token was traded for.
    by_token: BTreeMap<String, String>,
    per_user: BTreeMap<String, usize>,
}

impl Resource for LoginRecord {
    const NOUN: &str = "login";
    const LIMIT: usize = MAX_LOGINS;

    fn name(&self) -> &str {
        &self.key
    }

    fn records(&self) -> Vec<Record> {
        vec![Record::Login(Box::new(self.clone()))]
    }
}

impl Logins {
    pub fn load(&mut self, cx: &mut LeaderContext, login: LoginRecord) {
        self.index(cx, &login);
        self.registry.load(login);
    }

    /// A login's time is up, or that of its token is. Controllers close its connections when they see it end.
    pub fn age(&mut self, cx: &mut LeaderContext, key: &str) {
        let Some(login) = self.registry.get(key) else { return };
        let now = cx.now().wall;
        // Timers go by the steady clock, and the wall clock may have been set back meanwhile.
        let has_ended = login.has_ended || login.expires_at <= now;
        if !has_ended || now < login.token_usable_until + CLOCK_MARGIN {
            return self.save(cx, LoginRecord { has_ended, ..login.clone() });
        }
        let Ok(LoginRecord { token, user, .. }) = self.registry.remove(cx, key) else { return };
        self.by_token.remove(&token);
        match self.per_user.get_mut(&user) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = self.per_user.remove(&user),
        }
    }

    pub(super) fn get(&self, key: &str) -> Option<&LoginRecord> {
        self.registry.get(key)
    }

    pub(super) fn made_from(&self, token: &str) -> Option<&LoginRecord> {
        self.registry.get(self.by_token.get(token)?)
    }

    pub(super) fn check_room(&self, key: &str, user: &str) -> Result<(), Refusal> {
        if self.per_user.get(user).is_some_and(|count| *count >= MAX_USER_LOGINS) {
            let message = format!(
                "user {user} has {MAX_USER_LOGINS} logins that are live or whose tokens are, which is the limit; \
                 an admin can give the grant a shorter `ttl`"
            );
            return Err(Refusal::new(RefusalKind::Full, message));
        }
        self.registry.check_room(key)
    }

    pub(super) fn save(&mut self, cx: &mut LeaderContext, login: LoginRecord) {
        self.index(cx, &login);
        self.registry.put(cx, login);
    }

    fn index(&mut self, cx: &mut LeaderContext, login: &LoginRecord) {
        if self.by_token.insert(login.token.clone(), login.key.clone()).is_none() {
            *self.per_user.entry(login.user.clone()).or_default() += 1;
        }
        let due = if login.has_ended { login.token_usable_until + CLOCK_MARGIN } else { login.expires_at };
        cx.timers.set(Timer::Login(login.key.clone()), cx.now().steady + due.since(cx.now().wall));
    }
}
