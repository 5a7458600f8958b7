//! Trades tokens for logins, and keeps the records of the users who sign in.

use serde_json::json;

use super::Users;
use crate::context::{LeaderContext, cost};
use crate::id_token::{IdToken, refused};
use crate::limits::{DEFAULT_LOGIN_TTL, MAX_USERS, USERS_KEPT_FREE};
use crate::records::{LoginRecord, SignInRecord, UserRecord};
use crate::request::{LogIn, LoggedIn, LoginId};
use crate::{Event, EventKind, Issuer, Refusal, RefusalKind, User, UserSpec, UserState};

impl Users {
    pub fn log_in(&mut self, cx: &mut LeaderContext, request: LogIn) -> Result<LoggedIn, Refusal> {
        let LogIn { issuer, payload, token: hash, nonce_secret, key } = request;
        if self.issuers.find(&issuer.name)?.issuer != issuer {
            return Err(Refusal::conflict(format!("issuer {} has just been changed; sign in again", issuer.name)));
        }
        if let Some(earlier) = self.logins.made_from(&hash).filter(|earlier| earlier.key == key) {
            // The answer to an earlier request was lost.
            return self.logged_in(cx, earlier);
        }
        let now = cx.now().wall;
        cx.meter.charge(cost::of_bytes(payload.to_string().len()) + issuer.grants.len() as u64);
        let token = IdToken::check(&payload, &issuer, &nonce_secret, now)?;
        if let Some(earlier) = self.logins.made_from(&hash) {
            return Err(refused(format_args!("has been used already, by {}; get a new one", earlier.user)));
        } else if self.logins.get(&key).is_some() {
            return Err(Refusal::conflict("another login has this key; make a new one"));
        }
        let earlier = self.subjects.get(&(issuer.url.clone(), token.subject.clone()));
        let earlier = earlier.and_then(|name| self.registry.get(name)).map(|entry| &entry.record);
        if let Some(User { name, state, .. }) = earlier.map(|it| &it.user).filter(|it| it.state != UserState::Active) {
            return Err(Refusal::new(RefusalKind::Denied, format!("user {name} is {state}")));
        }
        // A provider that has moved keeps its subjects, and its leavers must not return under another name.
        let mut aliases = self.aliases.get(&(issuer.name.clone(), token.subject.clone())).into_iter().flatten();
        let is_revoked =
            |name: &&String| self.registry.get(name).is_some_and(|it| it.record.user.state == UserState::Revoked);
        if let Some(name) = aliases.find(is_revoked) {
            let message = format!("user {name} is revoked, and had this subject when the issuer had another `url`");
            return Err(Refusal::new(RefusalKind::Denied, message));
        }
        let (grant, claims) = token.grant(&issuer).ok_or_else(|| token.explain_denial(&issuer))?;
        let mut record = earlier.cloned().map_or_else(|| self.newcomer(cx, &issuer, &token), Ok)?;
        let user = record.user.name.clone();
        self.logins.check_room(&key, &user)?;

        let expires_at = now + grant.spec.ttl.or(issuer.ttl).unwrap_or(DEFAULT_LOGIN_TTL);
        let UserSpec { role, hosts, run_as, groups, .. } = &grant.spec;
        let data = json!({
            "user": user, "issuer": issuer.name, "subject": token.subject, "claims": claims.values, "role": role,
            "groups": groups, "hosts": hosts, "run_as": run_as, "expires_at": expires_at,
        });
        cx.event(Event::new(EventKind::UserLoggedIn, &user, format!("user/{user}")).data(data));
        record.user.spec = grant.rights();
        record.user.issuer.clone_from(&issuer.name);
        record.user.last_login_at = Some(now);
        record.sign_in.get_or_insert_default().claims = claims.clone();
        let answer = LoggedIn { user: record.user.clone(), expires_at };
        self.save(cx, record);
        let (seq, token_usable_until) = (cx.head().event, token.usable_until);
        let login =
            LoginRecord { key, user, claims, seq, expires_at, has_ended: false, token: hash, token_usable_until };
        self.logins.save(cx, login);
        Ok(answer)
    }

    pub fn log_out(&mut self, cx: &mut LeaderContext, LoginId { user, key }: LoginId) {
        if let Some(login) = self.logins.get(&key).filter(|login| login.user == user && !login.has_ended).cloned() {
            cx.event(Event::new(EventKind::UserLoggedOut, &user, format!("user/{user}")).data(json!({"user": user})));
            self.logins.save(cx, LoginRecord { has_ended: true, ..login });
        }
    }

    /// Takes one of [`Users::names_of`], and calls `before_change` once that has been checked. The logins and runs from
    /// before the revocation stay void.
    pub fn reinstate(
        &mut self,
        cx: &mut LeaderContext,
        name: &str,
        source: &str,
        before_change: impl FnOnce(&mut LeaderContext),
    ) -> Result<(), Refusal> {
        let mut record = self.registry.find(name)?.record.clone();
        if record.sign_in.is_none() {
            return Err(Refusal::conflict(format!(
                "user {name} does not sign in with an issuer; `user add --replace` gives that name a new key"
            )));
        } else if record.user.state != UserState::Active {
            before_change(cx);
            record.user.state = UserState::Active;
            record.revoked_through = cx.head().run;
            cx.event(Event::new(EventKind::UserReinstated, name, source).data(json!({"user": name})));
            self.save(cx, record);
        }
        Ok(())
    }

    /// A login that is still good, with the rights that it has now.
    pub(super) fn logged_in(&self, cx: &LeaderContext, login: &LoginRecord) -> Result<LoggedIn, Refusal> {
        let UserRecord { user, sign_in, .. } = &self.registry.find(&login.user)?.record;
        let standing = (user.state, sign_in.as_ref().map_or(u64::MAX, |sign_in| sign_in.revoked_at));
        let issuer = self.issuers.find(&login.claims.issuer).ok();
        let spec = login.check(standing, issuer, cx.now().wall)?.rights();
        Ok(LoggedIn { user: User { spec, ..user.clone() }, expires_at: login.expires_at })
    }

    /// The record of somebody who signs in for the first time. They keep its name, whatever their claims say later.
    fn newcomer(&self, cx: &LeaderContext, issuer: &Issuer, token: &IdToken) -> Result<UserRecord, Refusal> {
        if self.subjects.len() >= MAX_USERS - USERS_KEPT_FREE {
            let message = format!("{} users have signed in, which is the limit", self.subjects.len());
            return Err(Refusal::new(RefusalKind::Full, message));
        }
        let (names, is_named_by_subject) = token.user_names(issuer);
        let name = names.into_iter().find(|name| self.registry.get(name).is_none());
        let name = name.ok_or_else(|| Refusal::conflict("every name for this user is taken; ask an admin"))?;
        self.registry.check_room(&name)?;
        let user = User {
            name,
            state: UserState::Active,
            created_by: format!("issuer/{}", issuer.name),
            created_at: cx.now().wall,
            subject: token.subject.clone(),
            ..Default::default()
        };
        Ok(UserRecord {
            user,
            sign_in: Some(SignInRecord { is_named_by_subject, ..Default::default() }),
            ..Default::default()
        })
    }
}
