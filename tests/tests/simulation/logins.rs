//! Logins across failovers, and whether their audit would notice a breach.

use leasehand_model::request::{LogIn, LoginId};
use leasehand_model::{EventKind, Role, Workflow};
use leasehand_tests::history::History;
use leasehand_tests::sim::{Call, SECOND, World, audit_logins, issuer, simulate};

use crate::team::{done, refused, submitted};
use crate::{cluster, seconds, work};

const EVE: &str = "eve@corp";

fn grant(world: &mut World, role: Role, hosts: &str) {
    done(world, "admin", Call::PutIssuer(Box::new(issuer(&[("sre", role, hosts)]))));
}

fn log_in(token: &LogIn, key: &str) -> Call {
    Call::LogIn(Box::new(LogIn { key: key.into(), ..token.clone() }))
}

fn login(key: &str) -> LoginId {
    LoginId { user: EVE.into(), key: key.into() }
}

fn submit(world: &World, token: &LogIn, key: &str) -> Call {
    let mut workflow = Workflow::new("h1", work(1));
    workflow.name = format!("login-{}-{}", token.token, world.now());
    Call::SubmitWithLogin(Box::new(workflow), login(key))
}

#[test]
fn a_used_token_is_refused_by_a_new_leader_whose_clock_is_behind() {
    let mut world = cluster(2, 1);
    grant(&mut world, Role::Operator, "");
    let token = world.token("eve", "sre", seconds(10));
    done(&mut world, "admin", log_in(&token, "first"));
    done(&mut world, "admin", Call::LogOut(login("first")));
    world.pass(15 * SECOND);
    let leader = world.leader();
    for standby in (0..3).filter(|index| Some(*index) != leader) {
        world.step_wall_clock(standby, -30_000);
    }
    world.fail_over();
    refused(&mut world, "admin", log_in(&token, "second"), "has been used already");
    world.assert_sound();
}

/// Eve signs in, is revoked and reinstated, signs in again, gains a host, and runs something on it.
fn story() -> History {
    let mut world = cluster(2, 1);
    grant(&mut world, Role::Operator, "h0");
    let first = world.token("eve", "sre", seconds(600));
    done(&mut world, "admin", log_in(&first, "first"));
    done(&mut world, "admin", Call::RevokeUser(EVE.into()));
    world.fail_over();
    let second = world.token("eve", "sre", seconds(600));
    refused(&mut world, "admin", log_in(&second, "second"), "is revoked");
    done(&mut world, "admin", Call::ReinstateUser(EVE.into()));
    done(&mut world, "admin", log_in(&second, "second"));
    grant(&mut world, Role::Operator, "");
    let [stale, fresh] = [submit(&world, &first, "first"), submit(&world, &second, "second")];
    refused(&mut world, "admin", stale, "has ended");
    submitted(&mut world, "admin", fresh);
    let ending = world.finish();
    ending.verdict().unwrap_or_else(|problems| panic!("{problems}"));
    ending.history
}

#[test]
fn the_audit_of_logins_notices_a_breach() {
    let good = story();
    // What the audit says if the last event of a kind is in the log so many times.
    let breaches = |kind: EventKind, times: usize| {
        let mut history = good.clone();
        let place = history.log.iter().rposition(|logged| logged.event.kind == kind).unwrap();
        history.log.splice(place..=place, vec![good.log[place].clone(); times]);
        audit_logins(&history).join("\n")
    };
    assert!(breaches(EventKind::UserLoggedIn, 2).contains("the token had been used"));
    assert!(breaches(EventKind::UserLoggedIn, 0).contains("the login is void"));
    assert!(breaches(EventKind::UserReinstated, 0).contains("the user is revoked"));
    assert!(breaches(EventKind::IssuerChanged, 0).contains("does not allow this run"));
}

#[test]
fn random_histories_have_logins_for_the_audit_to_judge() {
    let mut unseen =
        vec![EventKind::UserLoggedIn, EventKind::UserLoggedOut, EventKind::UserReinstated, EventKind::RunSubmitted];
    let histories = (0..100).map(|seed| simulate(seed, false).history).filter(|history| history.restores.is_empty());
    let has_seen_all = histories.flat_map(|history| history.log).any(|logged| {
        if logged.event.run.is_none_or(|run| run.user.ends_with("@corp")) {
            unseen.retain(|kind| *kind != logged.event.kind);
        }
        unseen.is_empty()
    });
    assert!(has_seen_all, "no history had {unseen:?}");
}
