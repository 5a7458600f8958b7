//! What is stored of issuers, and of the logins that their tokens were traded for.

use std::collections::BTreeMap;

use crate::{Issuer, LoginGrant, Refusal, RefusalKind, Timestamp, UserState};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct IssuerRecord {
    pub issuer: Issuer,
    /// The number of the event since which it has had this name, URL and audience. Earlier logins are void.
    pub since: u64,
}

/// The values by which a token matched a grant. They are kept instead of the rights that they earned, which are looked up
/// at each use, so that an admin's change to a grant binds every login, run and schedule at once.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MatchedClaims {
    /// The issuer's name.
    pub issuer: String,
    /// Its URL then.
    pub url: String,
    pub values: BTreeMap<String, String>,
}

/// What a user who signs in has in place of a key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SignInRecord {
    /// Those of their latest login.
    pub claims: MatchedClaims,
    /// The number of the event that last revoked them. Earlier logins stay void if they are reinstated.
    pub revoked_at: u64,
    /// Their name follows from their subject, so that nobody else would get it if they were forgotten.
    pub is_named_by_subject: bool,
}

/// One certificate that a token was traded for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoginRecord {
    /// The fingerprint of its key.
    pub key: String,
    pub user: String,
    pub claims: MatchedClaims,
    /// The number of its event.
    pub seq: u64,
    pub expires_at: Timestamp,
    /// It has expired, or its holder has logged out. It is then kept only so that its token is not taken again.
    pub has_ended: bool,
    /// A hash of that token.
    pub token: String,
    pub token_usable_until: Timestamp,
}

impl LoginRecord {
    /// The grant that it now has, or why it is void. The leader and every controller go by this. `revoked_at` is as in
    /// [`SignInRecord`].
    pub fn check<'a>(
        &self,
        (state, revoked_at): (UserState, u64),
        issuer: Option<&'a IssuerRecord>,
        now: Timestamp,
    ) -> Result<&'a LoginGrant, Refusal> {
        let grant = issuer.and_then(|issuer| self.grant_in(issuer));
        let (user, issuer) = (&self.user, &self.claims.issuer);
        let problem = match grant {
            _ if state != UserState::Active => return Err(denied(format!("user {user} is {state}"))),
            _ if self.expires_at <= now => format!("expired at {}", self.expires_at),
            _ if self.has_ended || self.seq < revoked_at => "has ended".to_owned(),
            None => format!("has lost its grant, because issuer {issuer} was changed or removed"),
            Some(grant) => return Ok(grant),
        };
        Err(denied(format!("this login of {user} {problem}; sign in again")))
    }

    /// The grant that its issuer has for it, whatever has become of the login itself.
    pub fn grant_in<'a>(&self, IssuerRecord { issuer, since }: &'a IssuerRecord) -> Option<&'a LoginGrant> {
        issuer.grants.get(self.claims.position_in(issuer).filter(|_| *since < self.seq)?)
    }
}

fn denied(message: String) -> Refusal {
    Refusal::new(RefusalKind::Denied, message)
}

impl MatchedClaims {
    /// The position of the first grant that they match in the issuer as it now is.
    pub fn position_in(&self, issuer: &Issuer) -> Option<usize> {
        let matches = |grant: &LoginGrant| {
            grant.claims.iter().all(|(name, patterns)| self.values.get(name).is_some_and(|value| fits(patterns, value)))
        };
        issuer.grants.iter().position(matches).filter(|_| issuer.url == self.url)
    }
}

/// Whether the value of a claim fits one of a grant's patterns.
pub fn fits(patterns: &[String], value: &str) -> bool {
    patterns.iter().any(|pattern| crate::syntax::glob::matches(pattern, value))
}
