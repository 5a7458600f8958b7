//! The part of the workload that has an issuer, and people who sign in, start work, and lose their rights.

use std::time::Duration;

use fastrand::Rng;
use leasehand_model::records::{Key, Record};
use leasehand_model::request::{LogIn, LoginId};
use leasehand_model::{Issuer, LoginGrant, Role, Workflow};
use serde_json::json;

use crate::sim::logins::{GOOD, TTL, VOID};
use crate::sim::{Answer, Call, Ms, Program, SECOND, World};

const ISSUER: &str = "corp";
const PEOPLE: [&str; 3] = ["eve", "fay", "gus"];
const GROUPS: [&str; 3] = ["sre", "dev", "qa"];
/// No clock is stepped so far, so a token that comes again is refused only if its use is remembered.
const TOKEN_LIFE: Duration = Duration::from_secs(3_600);

pub fn plan(world: &mut World, rng: &mut Rng, within: Ms) {
    if rng.u8(..3) > 0 {
        return;
    }
    world.send(Call::PutIssuer(Box::new(random_issuer(rng))));
    for serial in 0..rng.usize(30..70) {
        let mut own = rng.fork();
        world.later(rng.u64(..within), move |world| act(world, &mut own, serial));
    }
}

fn act(world: &mut World, rng: &mut Rng, serial: usize) {
    let (person, key) = (PEOPLE[rng.usize(..PEOPLE.len())], format!("key-{serial}"));
    let call = match rng.u8(..40) {
        0..=2 => Some(Call::PutIssuer(Box::new(random_issuer(rng)))),
        3 => Some(undone_soon(world, rng, Call::RemoveIssuer(ISSUER.into()))),
        4 | 5 => Some(undone_soon(world, rng, Call::RevokeUser(format!("{person}@{ISSUER}")))),
        6..=8 => recent_login(world, rng).map(|(_, login)| Call::LogOut(login)),
        9..=13 => {
            let sent = world.client_calls.iter().filter_map(|client_call| match &client_call.call {
                Call::LogIn(request) => Some(request),
                _ => None,
            });
            let (earlier, issuer) = (rng.choice(Vec::from_iter(sent)), stored_issuer(world));
            earlier.map(|earlier| Call::LogIn(Box::new(LogIn { issuer, key, ..(**earlier).clone() })))
        }
        14..=24 => {
            let token = world.token(person, GROUPS[rng.usize(..GROUPS.len())], TOKEN_LIFE);
            Some(Call::LogIn(Box::new(LogIn { key, ..token })))
        }
        _ => submission(world, rng, serial),
    };
    call.map(|call| world.send(call));
}

/// Arranges that the issuer or the user comes back, which must revive none of the earlier logins.
fn undone_soon(world: &mut World, rng: &mut Rng, call: Call) -> Call {
    let undo = match &call {
        Call::RevokeUser(name) => Call::ReinstateUser(name.clone()),
        _ => Call::PutIssuer(Box::new(random_issuer(rng))),
    };
    world.later(rng.u64(..10 * SECOND), move |world| _ = world.send(undo));
    call
}

/// Somebody starts work with a login, whether or not it is still good, and whether or not its grant allows that.
fn submission(world: &World, rng: &mut Rng, serial: usize) -> Option<Call> {
    let (token, login) = recent_login(world, rng)?;
    let has_logged_out = world.client_calls.iter().any(|client_call| {
        matches!(&client_call.call, Call::LogOut(ended) if *ended == login) && client_call.answer == Some(Answer::Done)
    });
    let mut workflow = Workflow::new(format!("h{}", rng.u8(..2)), Program::lasting(rng.u64(..3 * SECOND)).step());
    workflow.name = format!("{}-{token}-{serial}", if has_logged_out { VOID } else { GOOD });
    Some(Call::SubmitWithLogin(Box::new(workflow), login))
}

/// One of the last few logins that were acknowledged, and its token.
fn recent_login(world: &World, rng: &mut Rng) -> Option<(String, LoginId)> {
    let answered = world.client_calls.iter().rev().filter(|client_call| client_call.answer == Some(Answer::Done));
    let logins = answered.filter_map(|client_call| {
        let Call::LogIn(request) = &client_call.call else { return None };
        let user = format!("{}@{ISSUER}", request.payload["preferred_username"].as_str()?);
        Some((request.token.clone(), LoginId { user, key: request.key.clone() }))
    });
    rng.choice(Vec::from_iter(logins.take(4)))
}

/// The issuer as a controller would know it now.
fn stored_issuer(world: &World) -> Issuer {
    match world.store.records.get(&Key::Issuer(ISSUER.into())) {
        Some(Record::Issuer(record)) => record.issuer.clone(),
        _ => issuer(&[]),
    }
}

fn random_issuer(rng: &mut Rng) -> Issuer {
    let rights = [(Role::Operator, ""), (Role::Operator, ""), (Role::Operator, "h0"), (Role::Viewer, "")];
    let grants = GROUPS.into_iter().take(rng.usize(2..=GROUPS.len())).map(|group| {
        let (role, hosts) = rights[rng.usize(..rights.len())];
        (group, role, hosts)
    });
    issuer(&Vec::from_iter(grants))
}

/// The issuer `corp`, which grants each of these groups a role on some hosts.
pub fn issuer(grants: &[(&str, Role, &str)]) -> Issuer {
    let mut issuer = Issuer::default();
    (issuer.name, issuer.url, issuer.client_id) = (ISSUER.into(), "https://id.example.com".into(), "leasehand".into());
    issuer.ttl = Some(TTL);
    for (group, role, hosts) in grants {
        let mut grant = LoginGrant::default();
        // A claim that is matched is in the login's event, so the log says which token each login was made from.
        grant.claims = [("groups".into(), vec![(*group).to_owned()]), ("jti".into(), vec!["*".into()])].into();
        (grant.spec.role, grant.spec.hosts) = (*role, (*hosts).to_owned());
        issuer.grants.push(grant);
    }
    issuer
}

impl World {
    /// A new token of `corp`, in a request that lacks its key. Its id is its group and a number.
    pub fn token(&self, person: &str, group: &str, life: Duration) -> LogIn {
        let (issuer, id) = (stored_issuer(self), format!("{group}{}", self.client_calls.len()));
        let expiry = (self.ctx.setup.wall + Duration::from_millis(self.now()) + life).0 / 1_000;
        let payload = json!({
            "iss": issuer.url, "aud": issuer.client_id, "exp": expiry, "jti": id, "sub": format!("id of {person}"),
            "preferred_username": person, "groups": [group],
        });
        LogIn { issuer, payload, token: id, ..Default::default() }
    }
}
