//! A whole cluster, and the loop that hands each event to its part.

use std::collections::BTreeSet;

use leasehand_model::HostName;

use super::clients::ClientCall;
use super::context::{SimContext, SimEvent, span};
use super::controller::Controller;
use super::machine::Machine;
use super::network::{End, Node};
use super::notifiers::Receivers;
use super::store::Store;
use super::{Call, Ms, SECOND, Setup};
use crate::history::{EventReader, Fault, FaultKind};

pub struct World {
    pub(super) ctx: SimContext,
    pub(super) store: Store,
    pub(super) controllers: Vec<Controller>,
    /// The enrolled hosts' machines, then any clones.
    pub(super) machines: Vec<Machine>,
    pub(super) client_calls: Vec<ClientCall>,
    /// The hosts that were removed or revoked.
    pub(super) removed_hosts: BTreeSet<HostName>,
    /// Each clone's name, and from when until when it ran.
    pub(super) clones: Vec<(HostName, Ms, Ms)>,
    pub(super) receivers: Receivers,
    leaderless_since: Option<Ms>,
}

impl World {
    /// A cluster that has elected a leader, with every host enrolled and attached.
    pub fn new(setup: Setup) -> World {
        let mut ctx = SimContext::new(setup);
        ctx.history.event_readers = vec![EventReader::default(), EventReader { after: 3, events: Vec::new() }];
        let controllers = (0..ctx.setup.controllers).map(|index| Controller::new(&mut ctx, index)).collect();
        let (store, machines, client_calls, removed_hosts, clones, receivers, leaderless_since) = Default::default();
        let mut world = World {
            ctx,
            store,
            controllers,
            machines,
            client_calls,
            removed_hosts,
            clones,
            receivers,
            leaderless_since,
        };
        world.until("a leader", |world| world.leader().is_some());
        for index in 0..world.ctx.setup.hosts {
            let name: HostName = format!("h{index}").parse().expect("the name is valid");
            world.send(Call::Enrol(name.clone()));
            world.machines.push(Machine::new(&mut world.ctx, index, name));
        }
        world.until("every host", |world| (0..world.machines.len()).all(|host| world.controller_of(host).is_some()));
        world.ctx.history.faults.clear();
        world.observe();
        world
    }

    pub fn now(&self) -> Ms {
        self.ctx.now
    }

    /// Lets this much time pass.
    pub fn pass(&mut self, time: Ms) {
        let limit = self.ctx.now + time;
        while self.step(limit) {}
    }

    /// Runs until a condition holds, and panics if it does not within ten minutes.
    #[track_caller]
    pub fn until(&mut self, what: &str, condition: impl Fn(&World) -> bool) {
        let limit = self.ctx.now + 600 * SECOND;
        while !condition(self) {
            assert!(self.step(limit), "waited in vain for {what}");
        }
    }

    /// Does something after a delay.
    pub fn later(&mut self, delay: Ms, act: impl FnOnce(&mut World) + 'static) {
        self.ctx.after(delay, SimEvent::Act(Box::new(act)));
    }

    /// The controller that holds the leader key and can use it.
    pub fn leader(&self) -> Option<usize> {
        let (now, (id, key)) = (self.ctx.now, self.store.membership.leader?);
        let index = *self.store.membership.registrations.get(&id)?;
        let leads = self.controllers[index].driver(now).is_some_and(|driver| driver.key == key);
        (leads && self.ctx.network.cut_until(now, Node::Controller(index), Node::Store).is_none()).then_some(index)
    }

    /// The controller at which a host's agent believes that it is attached.
    pub fn controller_of(&self, host: usize) -> Option<usize> {
        self.machines[host].agent.as_ref().filter(|agent| agent.welcomed).map(|agent| agent.controller)
    }

    fn step(&mut self, limit: Ms) -> bool {
        let Some(event) = self.ctx.next(limit) else { return false };
        match event {
            SimEvent::Wake(node) => self.wake(node, None),
            SimEvent::Deliver(end) => _ = self.ctx.network.node(end).map(|node| self.wake(node, Some(end))),
            SimEvent::ToStore(from, request) => self.store.handle(&mut self.ctx, from, request),
            SimEvent::FromStore(to, reply) => {
                self.controllers[to].process.as_mut().map(|process| process.inbox.push(reply)).unwrap_or_default();
                self.wake(Node::Controller(to), None);
            }
            SimEvent::Try(call) => self.try_call(call),
            SimEvent::Answer(call, answer) => self.handle_answer(call, answer),
            SimEvent::Act(act) => act(self),
        }
        self.note_leadership();
        true
    }

    fn wake(&mut self, node: Node, end: Option<End>) {
        match node {
            Node::Host(index) => self.machines[index].wake(&mut self.ctx, end),
            Node::Controller(index) => self.controllers[index].wake(&mut self.ctx, index, end),
            Node::Store => self.store.wake(&mut self.ctx),
        }
    }

    fn note_leadership(&mut self) {
        if self.leader().is_none() {
            self.leaderless_since.get_or_insert(self.ctx.now);
        } else if let Some(since) = self.leaderless_since.take() {
            let outage = Fault { kind: FaultKind::Outage, from: span(since), until: self.ctx.time() };
            self.ctx.history.faults.push(outage);
        }
    }

    fn observe(&mut self) {
        self.sample();
        let most = self.ctx.rng.usize(..40);
        self.follow_events(most);
        let pause = self.ctx.rng.u64(SECOND..5 * SECOND);
        self.later(pause, World::observe);
    }
}
