//! Judges the logins of a history by its log: a token is taken at most once, a revoked user does not sign in, and a
//! login has no more than its grant, for no longer than it lasts.
//!
//! A token's id is its group and a number. A run that is submitted with a login is named `GOOD-TOKEN-SERIAL`, or
//! `VOID-TOKEN-SERIAL` if its client had by then been told that the login was logged out.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use leasehand_model::{Event, EventKind, Role, Run, Timestamp};
use serde_json::{Value, json};

use crate::history::History;

pub(super) const GOOD: &str = "login";
pub(super) const VOID: &str = "void";
/// How long each login lasts.
pub(super) const TTL: Duration = Duration::from_secs(20);

/// What the log has said so far.
#[derive(Default)]
struct Standing {
    /// The issuer's, as in its file.
    grants: Vec<Value>,
    revoked: BTreeSet<String>,
    used_tokens: BTreeSet<String>,
    /// The user and the expiry of each login that nothing has voided, by its token.
    logins: BTreeMap<String, (String, Timestamp)>,
}

/// Returns each breach. A restore forgets used tokens and revocations, so a history that has one is not judged.
pub fn audit_logins(history: &History) -> Vec<String> {
    let mut standing = Standing::default();
    let events = history.log.iter().map(|logged| &logged.event).filter(|_| history.restores.is_empty());
    let breach = |event: &Event| Some(format!("event {}, {}: {}", event.seq, event.tag, standing.follow(event).err()?));
    events.filter_map(breach).collect()
}

impl Standing {
    fn follow(&mut self, event: &Event) -> Result<(), &'static str> {
        let data = || serde_json::from_str::<Value>(&event.data).unwrap_or_default();
        match (event.kind, &event.run) {
            (EventKind::IssuerChanged, _) => {
                self.grants = data()["definition"]["grants"].as_array().cloned().unwrap_or_default();
                if self.grants.is_empty() {
                    self.logins.clear();
                }
            }
            (EventKind::UserRevoked, _) => {
                let user = text(&data()["user"]).to_owned();
                self.logins.retain(|_, (holder, _)| *holder != user);
                self.revoked.insert(user);
            }
            (EventKind::UserReinstated, _) => _ = self.revoked.remove(text(&data()["user"])),
            (EventKind::UserLoggedIn, _) => return self.log_in(&data(), event.time),
            (EventKind::RunSubmitted, Some(run)) => return self.check_run(run, event.time),
            _ => {}
        }
        Ok(())
    }

    fn log_in(&mut self, data: &Value, time: Timestamp) -> Result<(), &'static str> {
        let (user, token) = (text(&data["user"]), text(&data["claims"]["jti"]));
        self.logins.insert(token.to_owned(), (user.to_owned(), time + TTL));
        require(self.used_tokens.insert(token.to_owned()), "the token had been used")?;
        require(!self.revoked.contains(user), "the user is revoked")?;
        let grant = self.grant(token)?;
        let is_as_granted = ["role", "hosts"].iter().all(|right| text(&data[right]) == text(&grant[right]));
        require(is_as_granted, "the login's rights are not those of its grant")
    }

    fn check_run(&self, run: &Run, time: Timestamp) -> Result<(), &'static str> {
        let [kind @ (GOOD | VOID), token, _] = Vec::from_iter(run.name.split('-'))[..] else { return Ok(()) };
        require(kind == GOOD, "the login was logged out")?;
        let (_, expiry) = self.logins.get(token).ok_or("the login is void")?;
        require(time < *expiry, "the login has expired")?;
        let grant = self.grant(token)?;
        let is_allowed = grant["role"] == json!(Role::Operator) && ["", &run.target].contains(&text(&grant["hosts"]));
        require(is_allowed, "the login's grant does not allow this run")
    }

    fn grant(&self, token: &str) -> Result<&Value, &'static str> {
        let group = token.trim_end_matches(|c: char| c.is_ascii_digit());
        self.grants.iter().find(|grant| grant["claims"]["groups"][0] == group).ok_or("no grant matches the token")
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn require(holds: bool, breach: &'static str) -> Result<(), &'static str> {
    if holds { Ok(()) } else { Err(breach) }
}
