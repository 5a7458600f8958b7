//! Says which rights a user has, in each of the ways in which they can be used.
//!
//! A user whom an admin added has one set of rights. One who signs in has as many as they have logins, because parallel
//! jobs of a pipeline may share a subject and match different grants. None of those may gain from another:
//!
//! | what uses them | it has |
//! | --- | --- |
//! | a call | the grant of its own login |
//! | a runbook, schedule or rule | what both the login that added it and the user's latest login allow |
//! | a run | what its call or its definition had when it was submitted |

use std::sync::Arc;

use super::{UserEntry, Users};
use crate::context::LeaderContext;
use crate::records::{MatchedClaims, RunRecord};
use crate::rights::Rights;
use crate::{Refusal, RefusalKind, Role, UserState};

impl Users {
    /// The rights of an active user who makes a request.
    pub fn caller(&self, cx: &LeaderContext, name: &str) -> Result<Arc<Rights>, Refusal> {
        let entry = self.at_least(name, UserState::Active)?;
        match self.claims_of_call(cx, name)? {
            Some(claims) => self.earned(entry, [claims]),
            None => self.earned(entry, entry.latest_claims()),
        }
    }

    /// The same, of one who may start work.
    pub fn operator(&self, cx: &LeaderContext, name: &str) -> Result<Arc<Rights>, Refusal> {
        as_operator(self.caller(cx, name)?)
    }

    /// The rights of an active user for a definition that has kept these claims. If they set it off themselves, it gets
    /// no more than their login has.
    pub fn lent(&self, cx: &LeaderContext, name: &str, kept: &[MatchedClaims]) -> Result<Arc<Rights>, Refusal> {
        let entry = self.at_least(name, UserState::Active)?;
        self.earned(entry, kept.iter().chain(entry.latest_claims()).chain(self.claims_of_call(cx, name)?))
    }

    /// The same, of one who may start work.
    pub fn owner(&self, cx: &LeaderContext, name: &str, kept: &[MatchedClaims]) -> Result<Arc<Rights>, Refusal> {
        as_operator(self.lent(cx, name, kept)?)
    }

    /// The rights with which a run's jobs start. A run goes on when its user's TTL or login runs out.
    pub fn of_run(&self, run: &RunRecord) -> Result<Arc<Rights>, Refusal> {
        self.check_not_revoked(run)?;
        self.at_work(run.owner(), &run.mandate.claims)
    }

    /// The same by a run's owner and claims, for a caller that has checked for revocations.
    pub fn at_work(&self, owner: &str, claims: &[MatchedClaims]) -> Result<Arc<Rights>, Refusal> {
        as_operator(self.earned(self.at_least(owner, UserState::Expired)?, claims)?)
    }

    /// The rights of an active user who is not the caller.
    pub fn active(&self, name: &str) -> Result<Arc<Rights>, Refusal> {
        let entry = self.at_least(name, UserState::Active)?;
        self.earned(entry, entry.latest_claims())
    }

    /// The rights of a user who is on record, in whatever state, for a definition that has kept these claims.
    pub fn rights(&self, name: &str, kept: &[MatchedClaims]) -> Option<Arc<Rights>> {
        let entry = self.registry.get(name)?;
        Some(self.earned(entry, kept.iter().chain(entry.latest_claims())).unwrap_or_else(|_| entry.rights.clone()))
    }

    /// The same for a run that has these claims.
    pub fn rights_of_run(&self, name: &str, claims: &[MatchedClaims]) -> Option<Arc<Rights>> {
        self.earned(self.registry.get(name)?, claims).ok()
    }

    /// The rights that a definition by `author` has, if it names this owner or none.
    pub fn owner_for(&self, author: &Arc<Rights>, owner: &str) -> Result<Arc<Rights>, Refusal> {
        if owner.is_empty() || owner == author.user {
            return Ok(author.clone());
        } else if author.role < Role::Admin {
            return Err(author.denied("is no admin, and may not name another user as `owner`"));
        }
        let rights = self.registry.find(owner).and_then(|_| as_operator(self.active(owner)?));
        rights.map_err(|refusal| Refusal::invalid(format!("owner: {refusal}")))
    }

    /// Whether a definition counts as an admin's. One from the first release goes by its author's present role.
    pub fn is_by_admin(&self, recorded: Option<bool>, author: &str) -> bool {
        recorded.unwrap_or_else(|| self.rights(author, &[]).is_some_and(|rights| rights.role == Role::Admin))
    }

    /// Why a definition that has this user's rights, and has kept these claims, cannot start a run.
    pub fn problem_of_owner(&self, name: &str, kept: &[MatchedClaims]) -> Option<String> {
        let entry = self.at_least(name, UserState::Active);
        let rights = entry.and_then(|entry| self.earned(entry, kept.iter().chain(entry.latest_claims())));
        rights.and_then(as_operator).err().map(|refusal| format!("it has its owner's rights, and {refusal}"))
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

    /// How often a user has been revoked.
    pub fn revocations(&self, name: &str) -> u32 {
        self.registry.get(name).map_or(0, |entry| entry.record.revocations)
    }

    /// Those of the login with which the present request is made, if it is this user's.
    fn claims_of_call(&self, cx: &LeaderContext, name: &str) -> Result<Option<&MatchedClaims>, Refusal> {
        let Some(id) = cx.requester.login.as_ref().filter(|id| id.user == name) else { return Ok(None) };
        let ended = || Refusal::new(RefusalKind::Denied, format!("this login of {name} has ended; sign in again"));
        let login = self.logins.get(&id.key).filter(|login| login.user == name).ok_or_else(ended)?;
        self.logged_in(cx, login).map(|_| Some(&login.claims))
    }

    fn at_least(&self, name: &str, least: UserState) -> Result<&UserEntry, Refusal> {
        let unknown = || Refusal::new(RefusalKind::Denied, format!("user {name} is no longer on record"));
        let entry = self.registry.get(name).ok_or_else(unknown)?;
        match entry.record.user.state {
            state if state < least => Err(entry.rights.denied(format_args!("is {state}"))),
            _ => Ok(entry),
        }
    }

    /// What all of these claims earn. A user who does not sign in has none, and has the rights of their record.
    fn earned<'a>(
        &self,
        entry: &UserEntry,
        claims: impl IntoIterator<Item = &'a MatchedClaims>,
    ) -> Result<Arc<Rights>, Refusal> {
        if entry.record.sign_in.is_none() {
            return Ok(entry.rights.clone());
        }
        let (mut distinct, mut grants) = (Vec::new(), Vec::new());
        for claims in claims {
            if !distinct.iter().any(|(other, _)| other == claims) {
                let lost = || entry.rights.denied(format_args!("no longer has that grant of issuer {}", claims.issuer));
                let (issuer, rights) = self.issuers.rights(claims).ok_or_else(lost)?;
                grants.push(rights);
                distinct.push((claims.clone(), issuer.clone()));
            }
        }
        Ok(Arc::new(Rights::earned(&entry.record.user.name, distinct, &grants)))
    }
}

impl UserEntry {
    fn latest_claims(&self) -> Option<&MatchedClaims> {
        self.record.sign_in.as_ref().map(|sign_in| &sign_in.claims)
    }
}

fn as_operator(rights: Arc<Rights>) -> Result<Arc<Rights>, Refusal> {
    if rights.role < Role::Operator { Err(rights.denied("is a viewer, and may start nothing")) } else { Ok(rights) }
}
