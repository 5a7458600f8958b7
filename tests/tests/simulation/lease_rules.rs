//! Breaks each lease rule in turn. Every story keeps all guarantees as it is, and loses one when sabotaged.

use leasehand_tests::check::Guarantee;
use leasehand_tests::sim::{Ms, Node, Program, SECOND, Sabotage, Setup, World};

use crate::{locking, work};

/// Some races need a fault to fall at the right point between two heartbeats, so each story begins at several.
const PHASES: u64 = 8;
const LONG: Ms = 40 * SECOND;
const HOLDER: Node = Node::Host(0);

#[test]
fn rule_1_a_lease_counts_from_when_the_heartbeat_was_sent() {
    assert_needed(Sabotage::LeaseFromReceipt, Guarantee::Exclusive, |world| {
        contend(world);
        world.hinder(None, Some(HOLDER), Some(1_800), LONG);
        world.pass(4 * SECOND);
        world.hinder(Some(HOLDER), None, None, LONG);
    });
}

#[test]
fn rule_2_a_controller_acknowledges_only_while_its_registration_is_confirmed() {
    assert_needed(Sabotage::AcknowledgeUnconfirmed, Guarantee::Exclusive, |world| {
        let [_, own, _] = seat_holder(world);
        contend(world);
        maroon(world, own);
    });
}

#[test]
fn rule_3_a_stale_attach_is_refused() {
    assert_needed(Sabotage::GrantStaleAttach, Guarantee::Exclusive, |world| {
        let [_, own, _] = seat_holder(world);
        contend(world);
        // Its next hello is held up on the way, and arrives when the host has long been attached elsewhere.
        let next = (own + 1) % 3;
        world.break_stream(HOLDER, false);
        world.until("a hello", |world| world.is_attaching(0));
        world.hinder(Some(HOLDER), Some(Node::Controller(next)), None, 6 * SECOND);
    });
}

#[test]
fn rule_4_a_closed_socket_decides_nothing() {
    assert_needed(Sabotage::TrustClosedSocket, Guarantee::NoFalseLoss, |world| {
        world.run("h0", work(20));
        world.kill_agent(0, 2 * SECOND);
    });
}

#[test]
fn rule_4_a_controller_that_the_leader_cannot_hear_is_evicted() {
    assert_needed(Sabotage::NeverEvict, Guarantee::NoOrphans, |world| {
        let [leader, own, _] = seat_holder(world);
        world.run("h0", work(60));
        world.cut(Node::Controller(own), Some(Node::Controller(leader)), LONG);
        world.cut(HOLDER, None, LONG);
    });
}

#[test]
fn rule_5_the_hosts_of_a_lost_registration_get_a_ttl_more() {
    assert_needed(Sabotage::WaitWithoutTtl, Guarantee::Exclusive, |world| {
        // The grant must come from an earlier leader, and belong to a follower.
        while {
            seat_holder(world);
            world.fail_over();
            world.pass(5 * SECOND);
            world.leader() == world.controller_of(0)
        } {}
        contend(world);
        let own = world.controller_of(0).unwrap();
        maroon(world, own);
        world.revoke_registration(own);
    });
}

#[test]
fn rule_6_a_host_ends_its_guarded_jobs_when_its_lease_runs_out() {
    assert_needed(Sabotage::OutliveLease, Guarantee::Exclusive, |world| {
        contend(world);
        world.cut(HOLDER, None, LONG);
    });
}

/// The supervisor sees the same expired lease and sends TERM at once, so it takes a job that ignores TERM to show it.
#[test]
fn rule_7_nothing_starts_without_a_lease() {
    assert_needed(Sabotage::StartWithoutLease, Guarantee::Exclusive, |world| {
        world.freeze_agent(0, 25 * SECOND);
        contend(world);
    });
}

#[test]
fn rule_8_a_start_is_repeated_only_to_the_same_boot() {
    assert_needed(Sabotage::HideReboot, Guarantee::AtMostOnce, |world| {
        world.run("h0", work(20));
        world.reboot(0, SECOND, true);
    });
}

#[test]
fn rule_9_a_clone_is_refused_while_the_epoch_lives() {
    assert_needed(Sabotage::AdmitClone, Guarantee::NoFalseLoss, |world| {
        world.run("h0", work(20));
        world.clone_host(0, 10 * SECOND);
    });
}

#[track_caller]
fn assert_needed(sabotage: Sabotage, guarantee: Guarantee, story: impl Fn(&mut World)) {
    let tell = |seed, sabotage| {
        let mut world = World::new(Setup { seed, sabotage, hosts: 2, ..Setup::default() });
        world.pass(15 * SECOND + seed * 2 * SECOND / PHASES);
        story(&mut world);
        world.finish()
    };
    (0..PHASES)
        .for_each(|seed| tell(seed, None).verdict().unwrap_or_else(|problems| panic!("seed {seed}: {problems}")));
    let caught = (0..PHASES).any(|seed| !tell(seed, Some(sabotage)).report.violations(guarantee).is_empty());
    assert!(caught, "{guarantee:?} did not catch {sabotage:?}");
}

/// Gives `h0` a job that holds a lock and ignores TERM, and `h1` one that waits for the lock.
fn contend(world: &mut World) {
    world.run("h0", locking(Program { stubborn: true, ..Program::lasting(60 * SECOND) }.step(), &["db"]));
    world.run("h1", locking(work(30), &["db"]));
}

/// Moves `h0` to a follower and `h1` to the leader. Returns the leader, that follower and the other.
fn seat_holder(world: &mut World) -> [usize; 3] {
    let leader = world.leader().unwrap();
    let seats = [0, 1, 2].map(|offset| (leader + offset) % 3);
    world.move_host(0, seats[1]);
    world.move_host(1, leader);
    seats
}

/// Leaves `h0` and its controller with only each other.
fn maroon(world: &mut World, own: usize) {
    world.cut(Node::Controller(own), Some(Node::Store), LONG);
    for other in (0..3).filter(|other| *other != own).map(Node::Controller) {
        world.cut(Node::Controller(own), Some(other), LONG);
        world.cut(HOLDER, Some(other), LONG);
    }
}
