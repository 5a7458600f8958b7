//! Join tokens, and the checks that a machine must pass to enrol with one.

use std::time::Duration;

use serde_json::json;

use super::registry::{Registry, Resource};
use crate::admission::ensure;
use crate::context::{LeaderContext, Timer};
use crate::limits::{MAX_DURATION, MAX_LABELS};
use crate::records::{HostRecord, Record, TokenRecord};
use crate::request::{CreateToken, Enrolment, RevokeToken};
use crate::syntax::{check_label, glob};
use crate::{Event, EventKind, HostName, Refusal, RefusalKind, Token, TokenSpec};

const DEFAULT_TTL: Duration = Duration::from_secs(3600);
/// An expired token is kept so long, so that its holder is told that it expired.
const EXPIRED_MEMORY: Duration = Duration::from_secs(86_400);

#[derive(Default)]
pub(crate) struct Tokens {
    registry: Registry<TokenRecord>,
}

impl Resource for TokenRecord {
    const NOUN: &str = "token";
    const LIMIT: usize = 100_000;

    fn name(&self) -> &str {
        &self.token.id
    }

    fn records(&self) -> Vec<Record> {
        vec![Record::Token(Box::new(self.clone()))]
    }

    /// What was given for an id may be a whole token, which is a secret, so it is not repeated.
    fn missing(_: &str) -> Refusal {
        Refusal::not_found("there is no token with that id; `leasehand token list` shows them")
    }
}

impl Tokens {
    pub fn load(&mut self, cx: &mut LeaderContext, record: TokenRecord) {
        arm_expiry(cx, &record.token);
        self.registry.load(record);
    }

    pub fn create(&mut self, cx: &mut LeaderContext, request: CreateToken) -> Result<Token, Refusal> {
        let CreateToken { id, secret_hash, spec, user } = request;
        let mut spec = checked(spec)?;
        self.registry.check_room(&id)?;
        spec.uses.get_or_insert(1);
        let expires_at = cx.now().wall + *spec.ttl.get_or_insert(DEFAULT_TTL);
        let data = json!({"labels": spec.labels, "uses": spec.uses, "expires_at": expires_at});
        cx.event(Event::new(EventKind::TokenCreated, &id, format!("user/{user}")).data(data));
        let token = Token { id, spec, used: 0, created_by: user, expires_at };
        self.save(cx, TokenRecord { token: token.clone(), secret_hash });
        Ok(token)
    }

    pub fn revoke(&mut self, cx: &mut LeaderContext, RevokeToken { id, user }: RevokeToken) -> Result<(), Refusal> {
        self.registry.remove(cx, &id)?;
        cx.event(Event::new(EventKind::TokenRevoked, &id, format!("user/{user}")).data(json!({})));
        cx.timers.clear(Timer::Token(id));
        Ok(())
    }

    /// The token expired long ago.
    pub fn forget(&mut self, cx: &mut LeaderContext, id: &str) {
        _ = self.registry.remove(cx, id);
    }

    /// Those that have not expired.
    pub fn list(&self, cx: &LeaderContext) -> Vec<Token> {
        let tokens = self.registry.iter().map(|record| &record.token);
        tokens.filter(|token| cx.now().wall < token.expires_at).cloned().collect()
    }

    /// Checks an enrolment, where `holder` is the host that has its name now. Returns what the token gives the new
    /// host, or None if this very machine is enrolled already, because the answer to its earlier request was lost.
    pub fn check_enrolment(
        &self,
        cx: &LeaderContext,
        Enrolment { token_id, secret_hash, name, key }: &Enrolment,
        holder: Option<&HostRecord>,
    ) -> Result<Option<TokenSpec>, Refusal> {
        let refuse = |why: &str| {
            let message = format!("the join token {why}; make one with `leasehand token create`");
            Refusal::new(RefusalKind::Unauthenticated, message)
        };
        let record = self.registry.get(token_id).filter(|record| record.secret_hash == *secret_hash);
        let Token { spec, used, expires_at, .. } = &record.ok_or_else(|| refuse("is unknown or was revoked"))?.token;
        if holder.is_some_and(|holder| holder.key == *key && !holder.revoked) {
            return Ok(None);
        }
        if cx.now().wall >= *expires_at {
            return Err(refuse(&format!("expired at {expires_at}")));
        }
        if spec.uses.is_some_and(|uses| uses != 0 && *used >= uses) {
            return Err(refuse("is spent: all its uses are used up"));
        }
        if !spec.name.is_empty() && !glob::matches(&spec.name, name.as_str()) {
            let message = format!("the join token is for names like {}, not {name}", spec.name);
            return Err(Refusal::new(RefusalKind::Denied, message));
        }
        let obstacle = match holder {
            Some(HostRecord { revoked: true, .. }) => "by a revoked host; free it with `leasehand host remove`",
            Some(HostRecord { online: true, .. }) => "by a host that is online; choose another --name",
            Some(_) if !spec.replace => "by an offline host; choose another --name, or use a token made with --replace",
            _ => return Ok(Some(spec.clone())),
        };
        Err(Refusal::conflict(format!("the name {name} is taken {obstacle}")))
    }

    /// A host has enrolled with this token.
    pub fn count_use(&mut self, cx: &mut LeaderContext, id: &str) {
        if let Some(mut record) = self.registry.get(id).cloned() {
            record.token.used += 1;
            self.save(cx, record);
        }
    }

    fn save(&mut self, cx: &mut LeaderContext, record: TokenRecord) {
        arm_expiry(cx, &record.token);
        self.registry.put(cx, record);
    }
}

fn checked(mut spec: TokenSpec) -> Result<TokenSpec, Refusal> {
    ensure(spec.labels.len() <= MAX_LABELS, || format!("a host may have {MAX_LABELS} labels"))?;
    spec.labels = spec.labels.iter().map(|(key, value)| check_label(key, value)).collect::<Result<_, _>>()?;
    spec.name = spec.name.trim().to_ascii_lowercase();
    if !spec.name.is_empty() {
        spec.name.replace(['*', '?'], "x").parse::<HostName>()?;
    }
    let in_range = spec.ttl.iter().chain(&spec.ephemeral).all(|span| !span.is_zero() && *span <= MAX_DURATION);
    ensure(in_range, || "--ttl and --ephemeral must be more than zero and at most ten years, such as 1h".into())?;
    Ok(spec)
}

fn arm_expiry(cx: &mut LeaderContext, token: &Token) {
    let left = (token.expires_at + EXPIRED_MEMORY).since(cx.now().wall);
    cx.timers.set(Timer::Token(token.id.clone()), cx.now().steady + left);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_admits_one_machine_and_answers_that_one_again() {
        let (mut cx, mut tokens) = (LeaderContext::for_tests(), Tokens::default());
        let create =
            CreateToken { id: "t".into(), secret_hash: "s".into(), spec: Default::default(), user: "ann".into() };
        tokens.create(&mut cx, create).unwrap();
        let enrolment =
            Enrolment { token_id: "t".into(), secret_hash: "s".into(), key: "k".into(), ..Default::default() };
        let guess = Enrolment { secret_hash: "guess".into(), ..enrolment.clone() };
        assert!(tokens.check_enrolment(&cx, &guess, None).unwrap_err().message.contains("unknown"));
        assert!(tokens.check_enrolment(&cx, &enrolment, None).unwrap().is_some());

        tokens.count_use(&mut cx, "t");
        assert!(tokens.check_enrolment(&cx, &enrolment, None).unwrap_err().message.contains("spent"));
        let enrolled = HostRecord { key: "k".into(), ..Default::default() };
        assert_eq!(tokens.check_enrolment(&cx, &enrolment, Some(&enrolled)), Ok(None));
    }
}
