//! Chooses the faults of a random history.

use fastrand::Rng;

use super::{Ms, Node, SECOND, World};

/// How many kinds `strike` knows.
const KINDS: u8 = 24;

pub(super) fn plan(world: &mut World, rng: &mut Rng, within: Ms) {
    // A few kinds at a time meet each other more often than all would.
    let kinds = Vec::from_iter((0..rng.usize(2..8)).map(|_| rng.u8(..KINDS)));
    let mut at = 0;
    for _ in 0..rng.usize(..10) {
        // Races live where one fault follows close on another.
        at = if rng.bool() { rng.u64(..within) } else { (at + rng.u64(..4 * SECOND)).min(within) };
        let (kind, mut rng) = (kinds[rng.usize(..kinds.len())], rng.fork());
        world.later(at, move |world| strike(world, &mut rng, kind));
    }
    if rng.u8(..10) == 0 {
        let age = rng.u64(..within / 2);
        world.later(rng.u64(..within / 2), move |world| world.back_up_and_restore(age));
    }
}

fn strike(world: &mut World, rng: &mut Rng, kind: u8) {
    let (lease, controllers) = (world.ctx.setup.lease, world.controllers.len());
    let length = [rng.u64(..3 * SECOND), rng.u64(lease / 2..lease * 3 / 2), rng.u64(lease..3 * lease)][rng.usize(..3)];
    let hosts = 0..world.ctx.setup.hosts;
    let busy = Vec::from_iter(hosts.clone().filter(|host| !world.machines[*host].journal.is_empty()));
    let host = rng.choice(busy).filter(|_| rng.u8(..4) > 0).unwrap_or(rng.usize(hosts));
    let favourites = [world.leader(), world.controller_of(host), None];
    let controller = favourites[rng.usize(..3)].unwrap_or(rng.usize(..controllers));
    let (machine, own) = (Node::Host(host), Node::Controller(controller));
    let other = Node::Controller((controller + rng.usize(1..3)) % controllers);
    match kind {
        0 | 1 => world.cut(machine, None, length),
        2 => world.cut(machine, Some(own), length),
        3 if rng.bool() => world.hinder(Some(machine), None, rng.bool().then(|| rng.u64(..lease / 2)), length),
        3 => world.hinder(None, Some(machine), rng.bool().then(|| rng.u64(..lease / 2)), length),
        4 => world.break_stream(machine, rng.bool()),
        5 => world.freeze_agent(host, length),
        6 => world.kill_agent(host, length),
        7 => world.pause_host(host, length),
        8 => world.reboot(host, length, rng.bool()),
        9 => world.kill_supervisor(host),
        10 => world.clone_host(host, length),
        11 | 12 => world.kill_controller(controller, length, rng.bool()),
        13 => world.freeze_controller(controller, length),
        14 => world.cut(own, None, length),
        15 => world.cut(own, Some(other), length),
        16 => world.cut(own, Some(Node::Store), length),
        17 => world.break_stream(own, rng.bool()),
        18 => world.revoke_registration(controller),
        19 => world.lag_watch(controller, length),
        20 => world.step_wall_clock(controller, rng.i64(-40_000..90_000)),
        21 => world.stop_store(length),
        22 => world.shake_store(length),
        _ => {
            world.kill_controller(controller, length, true);
            world.reboot(host, 3 * lease, true);
        }
    }
}
