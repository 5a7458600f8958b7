//! What can be done to a world. Each fault notes itself in the history, and undoes itself after its length.

use std::collections::BTreeMap;

use leasehand_model::ControllerId;
use leasehand_model::leader::Leader;
use leasehand_model::records::{GENERATION_SHIFT, Head, Key, Record};

use super::context::span;
use super::leader_driver::config;
use super::network::{Node, Obstacle};
use super::{Ms, SECOND, TTL, World};
use crate::history::{FaultKind, Restore};

impl World {
    /// Lets nothing pass between a node and another, or all others.
    pub fn cut(&mut self, one: Node, other: Option<Node>, length: Ms) {
        self.hinder(Some(one), other, None, length);
        self.hinder(other, Some(one), None, length);
    }

    /// Delays by `lag` what goes one way, or with no lag lets nothing pass that way. None stands for every node.
    pub fn hinder(&mut self, from: Option<Node>, to: Option<Node>, lag: Option<Ms>, length: Ms) {
        trace!(self.ctx, "FAULT {from:?} to {to:?}: lag {lag:?} for {length}");
        self.ctx.network.obstacles.push(Obstacle { from, to, until: self.ctx.now + length, lag });
        let length = length + lag.unwrap_or(0);
        match (from, to, lag) {
            (Some(Node::Host(host)), None, None) => self.silence(host, length),
            (Some(Node::Host(host)), ..) | (_, Some(Node::Host(host)), _) => self.impair(host, length),
            _ => self.upset_controller(length),
        }
    }

    /// Breaks one of a node's streams, with a reset or without a word.
    pub fn break_stream(&mut self, node: Node, quietly: bool) {
        let Some((end, peer)) = self.ctx.rng.choice(self.ctx.network.ends(node)) else { return };
        trace!(self.ctx, "FAULT the stream of {node:?} and {peer:?} breaks, quietly: {quietly}");
        match (node, peer) {
            (Node::Host(host), _) | (_, Node::Host(host)) => {
                self.impair(host, if quietly { self.ctx.setup.lease * 2 / 5 } else { 0 });
            }
            _ if node == peer => return,
            _ => self.upset_controller(if quietly { TTL + SECOND } else { 0 }),
        }
        if quietly { self.ctx.network.swallow(end) } else { self.ctx.reset(end) }
    }

    pub fn freeze_agent(&mut self, host: usize, length: Ms) {
        trace!(self.ctx, "FAULT the agent of h{host} freezes for {length}");
        self.silence(host, length);
        extend(&mut self.machines[host].frozen_until, self.ctx.now + length);
        self.later(length, move |world| world.ctx.thaw(Node::Host(host)));
    }

    pub fn kill_agent(&mut self, host: usize, length: Ms) {
        trace!(self.ctx, "FAULT the agent of h{host} dies for {length}");
        self.silence(host, length);
        let until = self.ctx.now + length;
        self.machines[host].kill_agent(&mut self.ctx, until, false);
    }

    /// Stops the whole machine, as a hypervisor does.
    pub fn pause_host(&mut self, host: usize, length: Ms) {
        self.freeze_agent(host, length);
        trace!(self.ctx, "FAULT its supervisors too");
        self.ctx.fault(FaultKind::Paused(self.machines[host].name.clone()), length);
        extend(&mut self.machines[host].paused_until, self.ctx.now + length);
    }

    /// Reboots in order, or `abruptly`, which closes no stream and loses the journal.
    pub fn reboot(&mut self, host: usize, length: Ms, abruptly: bool) {
        trace!(self.ctx, "FAULT h{host} reboots for {length}, abruptly: {abruptly}");
        self.silence(host, length);
        self.ctx.fault(FaultKind::Wrecked(self.machines[host].name.clone()), length);
        let until = self.ctx.now + length;
        self.machines[host].reboot(&mut self.ctx, until, abruptly, abruptly);
    }

    /// Kills a supervisor whose agent is there to end the tree.
    pub fn kill_supervisor(&mut self, host: usize) {
        let machine = &mut self.machines[host];
        let attended = self.ctx.now >= machine.dead_until.max(machine.frozen_until);
        if let Some(supervisor) = machine.journal.values_mut().find(|one| attended && one.outcome.is_none()) {
            trace!(self.ctx, "FAULT a supervisor of h{host} is killed");
            supervisor.vanish(&mut self.ctx);
            self.ctx.fault(FaultKind::Wrecked(machine.name.clone()), 0);
            self.ctx.alarm(Node::Host(host), self.ctx.now);
        }
    }

    /// Boots a copy of a host's disk, and destroys it after `length`.
    pub fn clone_host(&mut self, host: usize, length: Ms) {
        trace!(self.ctx, "FAULT h{host} is cloned for {length}");
        let index = self.machines.len();
        let clone = self.machines[host].copy(&mut self.ctx, index);
        self.clones.push((clone.name.clone(), self.ctx.now, self.ctx.now + length));
        self.machines.push(clone);
        self.later(length, move |world| world.machines[index].reboot(&mut world.ctx, Ms::MAX, false, true));
    }

    /// Kills its process, or `abruptly` its machine, which closes no stream.
    pub fn kill_controller(&mut self, index: usize, length: Ms, abruptly: bool) {
        trace!(self.ctx, "FAULT c{index} dies for {length}, abruptly: {abruptly}");
        let (node, controller) = (Node::Controller(index), &mut self.controllers[index]);
        controller.process = None;
        extend(&mut controller.dead_until, self.ctx.now + length);
        self.ctx.close_all(node, abruptly);
        self.ctx.alarm(node, self.ctx.now);
        if abruptly { self.hinder(Some(node), None, None, length) } else { self.upset_controller(length) }
    }

    /// Restarts every controller, with `--safe-mode` or without.
    pub fn restart_controllers(&mut self, safe_mode: bool) {
        self.ctx.setup.safe_mode = safe_mode;
        (0..self.controllers.len()).for_each(|index| self.kill_controller(index, SECOND, false));
    }

    pub fn freeze_controller(&mut self, index: usize, length: Ms) {
        trace!(self.ctx, "FAULT c{index} freezes for {length}");
        let controller = &mut self.controllers[index];
        extend(&mut controller.frozen_until, self.ctx.now + length);
        controller.process.iter_mut().for_each(|process| _ = process.frozen_at.get_or_insert(self.ctx.now));
        self.upset_controller(length);
        self.later(length, move |world| world.ctx.thaw(Node::Controller(index)));
    }

    /// Revokes a healthy controller's lease, as etcd sometimes does.
    pub fn revoke_registration(&mut self, index: usize) {
        if let Some(id) = self.controllers[index].process.as_ref().map(|process| process.id) {
            trace!(self.ctx, "FAULT the lease of c{index} is revoked");
            self.upset_controller(SECOND);
            self.store.revoke(&mut self.ctx, id);
        }
    }

    pub fn lag_watch(&mut self, index: usize, length: Ms) {
        trace!(self.ctx, "FAULT the watch of c{index} lags for {length}");
        extend(&mut self.controllers[index].lagging_until, self.ctx.now + length);
        // A leader that does not see registrations come and go cannot act on them.
        self.ctx.fault(FaultKind::Outage, length + SECOND);
    }

    pub fn step_wall_clock(&mut self, index: usize, by: i64) {
        trace!(self.ctx, "FAULT the wall clock of c{index} steps by {by}");
        self.controllers[index].clock.wall += by;
    }

    /// Takes the store's quorum away.
    pub fn stop_store(&mut self, length: Ms) {
        trace!(self.ctx, "FAULT the store stops for {length}");
        extend(&mut self.store.down_until, self.ctx.now + length);
        self.ctx.fault(FaultKind::Outage, length + SECOND);
    }

    /// Makes the store lose, delay and fail to answer requests, so that commits are in doubt.
    pub fn shake_store(&mut self, length: Ms) {
        trace!(self.ctx, "FAULT the store shakes for {length}");
        extend(&mut self.store.shaky_until, self.ctx.now + length);
        self.ctx.fault(FaultKind::Outage, length + SECOND);
    }

    /// Takes a backup now. After `age`, stops every controller and restores it.
    pub fn back_up_and_restore(&mut self, age: Ms) {
        trace!(self.ctx, "a backup is taken");
        let (backup, head, records) = (self.ctx.now, self.store.head, self.store.records.clone());
        self.later(age, move |world| world.restore(backup, head, records));
    }

    fn restore(&mut self, backup: Ms, mut head: Head, records: BTreeMap<Key, Record>) {
        trace!(self.ctx, "FAULT the backup is restored");
        (0..self.controllers.len()).for_each(|index| self.kill_controller(index, SECOND, false));
        for id in self.store.membership.registrations.clone().into_keys() {
            self.store.revoke(&mut self.ctx, id);
        }
        let generation = (self.store.head.event >> GENERATION_SHIFT) + 1;
        head.run = self.store.archived_runs.keys().map(|run| run.number()).fold(head.run, u64::max);
        self.store.replace(records);
        let (config, now) = (config(&mut self.ctx, ControllerId(0)), self.controllers[0].clock.read(self.ctx.now));
        let (head, transitions) =
            Leader::restore(config, now, head, &self.store.load(), generation).expect("every fault has a culprit");
        self.store.apply_all(&mut self.ctx, transitions);
        self.store.head = head;
        self.ctx.history.restores.push(Restore { backup: span(backup), at: self.ctx.time() });
    }

    fn silence(&mut self, host: usize, length: Ms) {
        // The start of the silence moves if packets that were on their way are heard, and the impairment's does not.
        self.impair(host, length);
        self.ctx.fault(FaultKind::Silent(self.machines[host].name.clone()), length);
    }

    fn impair(&mut self, host: usize, length: Ms) {
        self.ctx.fault(FaultKind::Impaired(self.machines[host].name.clone()), length);
    }

    fn upset_controller(&mut self, length: Ms) {
        let kind = if self.controllers.len() == 1 { FaultKind::Outage } else { FaultKind::Controller };
        // The two directions of one cut are one fault.
        let (from, until) = (self.ctx.time(), span(self.ctx.now + length));
        let last = self.ctx.history.faults.last();
        if last.is_none_or(|last| (&last.kind, last.from, last.until) != (&kind, from, until)) {
            self.ctx.fault(kind, length);
        }
    }
}

fn extend(until: &mut Ms, to: Ms) {
    *until = to.max(*until);
}
