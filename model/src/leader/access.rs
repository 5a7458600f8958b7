//! Join tokens and enrolment.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::json;

use super::Leader;
use super::hosts::HostEntry;
use super::timers::Timer;
use crate::admission::ensure;
use crate::limits::{MAX_DURATION, MAX_LABELS};
use crate::records::{HostRecord, Key, Record, TokenRecord};
use crate::syntax::{check_label, glob};
use crate::{Event, EventKind, HostName, Refusal, RefusalKind, Token, TokenSpec};

const DEFAULT_TOKEN_TTL: Duration = Duration::from_secs(3600);
/// An expired token is kept so long, so that its holder is told that it expired.
const TOKEN_MEMORY: Duration = Duration::from_secs(86_400);
const MAX_TOKENS: usize = 100_000;

/// A machine's request to join.
#[derive(Clone, Debug, Default)]
pub struct Enrolment {
    pub token_id: String,
    pub secret_hash: String,
    pub name: HostName,
    /// The fingerprint of the key that it has proved it holds.
    pub key: String,
}

#[derive(Default)]
pub(super) struct Access {
    tokens: BTreeMap<String, TokenRecord>,
}

impl Leader {
    pub fn create_token(
        &mut self,
        id: String,
        secret_hash: String,
        mut spec: TokenSpec,
        user: &str,
    ) -> Result<Token, Refusal> {
        ensure(spec.labels.len() <= MAX_LABELS, || format!("a host may have {MAX_LABELS} labels"))?;
        spec.labels = spec.labels.iter().map(|(key, value)| check_label(key, value)).collect::<Result<_, _>>()?;
        spec.name = spec.name.trim().to_ascii_lowercase();
        if !spec.name.is_empty() {
            spec.name.replace(['*', '?'], "x").parse::<HostName>()?;
        }
        let spans = spec.ttl.iter().chain(&spec.ephemeral).all(|span| !span.is_zero() && *span <= MAX_DURATION);
        ensure(spans, || "--ttl and --ephemeral must be more than zero and at most ten years, such as 1h".into())?;
        if self.access.tokens.len() >= MAX_TOKENS {
            return Err(Refusal::new(RefusalKind::Full, format!("there are {MAX_TOKENS} tokens, which is the limit")));
        }
        spec.uses.get_or_insert(1);
        let expires_at = self.now.wall + *spec.ttl.get_or_insert(DEFAULT_TOKEN_TTL);
        let token = Token { id, spec, used: 0, created_by: user.to_owned(), expires_at };
        let data = json!({"labels": token.spec.labels, "uses": token.spec.uses, "expires_at": expires_at});
        self.out.event(self.now, Event::new(EventKind::TokenCreated, &token.id, format!("user/{user}")).data(data));
        self.save_token(TokenRecord { token: token.clone(), secret_hash });
        Ok(token)
    }

    pub fn tokens(&self) -> Vec<Token> {
        let tokens = self.access.tokens.values().map(|record| &record.token);
        tokens.filter(|token| self.now.wall < token.expires_at).cloned().collect()
    }

    pub fn revoke_token(&mut self, id: &str, user: &str) -> Result<(), Refusal> {
        if !self.access.tokens.contains_key(id) {
            return Err(Refusal::not_found("there is no token with that id; `leasehand token list` shows them"));
        }
        self.drop_token(id);
        self.out.event(self.now, Event::new(EventKind::TokenRevoked, id, format!("user/{user}")).data(json!({})));
        Ok(())
    }

    pub fn enrol(&mut self, Enrolment { token_id, secret_hash, name, key }: Enrolment) -> Result<(), Refusal> {
        let refuse = |why: &str| {
            Refusal::new(
                RefusalKind::Unauthenticated,
                format!("the join token {why}; make one with `leasehand token create`"),
            )
        };
        let record = self.access.tokens.get(&token_id).filter(|record| record.secret_hash == secret_hash);
        let mut record = record.ok_or_else(|| refuse("is unknown or was revoked"))?.clone();
        let Token { spec, used, expires_at, .. } = &mut record.token;
        let holder = self.hosts.get(&name).map(|host| &host.record);
        if holder.is_some_and(|holder| holder.key == key && !holder.revoked) {
            // The answer to an earlier request was lost.
            return Ok(());
        }
        if self.now.wall >= *expires_at {
            return Err(refuse(&format!("expired at {expires_at}")));
        }
        if spec.uses.is_some_and(|uses| uses != 0 && *used >= uses) {
            return Err(refuse("is spent: all its uses are used up"));
        }
        if !spec.name.is_empty() && !glob::matches(&spec.name, name.as_str()) {
            return Err(Refusal::new(
                RefusalKind::Denied,
                format!("the join token is for names like {}, not {name}", spec.name),
            ));
        }
        let obstacle = holder.and_then(|holder| match holder {
            HostRecord { revoked: true, .. } => Some("by a revoked host; free it with `leasehand host remove`"),
            HostRecord { online: true, .. } => Some("by a host that is online; choose another --name"),
            _ => (!spec.replace)
                .then_some("by an offline host; choose another --name, or use a token made with --replace"),
        });
        if let Some(obstacle) = obstacle {
            return Err(Refusal::conflict(format!("the name {name} is taken {obstacle}")));
        }
        self.end_epoch_now(&name, "another machine took over the host's name");
        *used += 1;
        let (labels, ephemeral) = (spec.labels.clone(), spec.ephemeral);
        let data = json!({"host": name, "labels": labels, "token": token_id});
        let host =
            HostRecord { name: name.clone(), key, labels, ephemeral, since: self.now.wall, ..Default::default() };
        self.hosts.insert(name.clone(), HostEntry::new(host));
        self.save_host(&name, Some(Event::new(EventKind::HostEnrolled, &name, format!("host/{name}")).data(data)));
        self.save_token(record);
        self.arm_ephemeral(&name);
        Ok(())
    }

    pub(super) fn keep_token(&mut self, record: TokenRecord) {
        let left = (record.token.expires_at + TOKEN_MEMORY).since(self.now.wall);
        self.timers.set(Timer::Token(record.token.id.clone()), self.now.steady + left);
        self.access.tokens.insert(record.token.id.clone(), record);
    }

    pub(super) fn drop_token(&mut self, id: &str) {
        self.access.tokens.remove(id);
        self.timers.clear(Timer::Token(id.to_owned()));
        self.out.delete(Key::Token(id.to_owned()));
    }

    fn save_token(&mut self, record: TokenRecord) {
        self.out.put(Record::Token(Box::new(record.clone())));
        self.keep_token(record);
    }
}
