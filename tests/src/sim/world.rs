//! A whole cluster, and the loop that hands each happening to its part.

use std::collections::BTreeSet;

use leasehand_model::HostName;

use super::clients::Errand;
use super::controller::Controller;
use super::machine::Machine;
use super::network::{End, Node};
use super::stage::{Happening, Stage, span};
use super::store::Store;
use super::{Call, Ms, SECOND, Setup};
use crate::history::{Fault, FaultKind, Follower};

pub struct World {
    pub(super) stage: Stage,
    pub(super) store: Store,
    pub(super) controllers: Vec<Controller>,
    /// The enrolled hosts' machines, then any clones.
    pub(super) machines: Vec<Machine>,
    pub(super) errands: Vec<Errand>,
    /// The hosts that were removed or revoked.
    pub(super) banished: BTreeSet<HostName>,
    /// Each clone's name, and from when until when it ran.
    pub(super) clones: Vec<(HostName, Ms, Ms)>,
    leaderless_since: Option<Ms>,
}

impl World {
    /// A cluster that has elected a leader, with every host enrolled and attached.
    pub fn new(setup: Setup) -> World {
        let mut stage = Stage::new(setup);
        stage.history.followers = vec![Follower::default(), Follower { after: 3, events: Vec::new() }];
        let controllers = (0..stage.setup.controllers).map(|index| Controller::new(&mut stage, index)).collect();
        let (store, machines, errands, banished, clones, leaderless_since) = Default::default();
        let mut world = World { stage, store, controllers, machines, errands, banished, clones, leaderless_since };
        world.until("a leader", |world| world.leader().is_some());
        for index in 0..world.stage.setup.hosts {
            let name: HostName = format!("h{index}").parse().expect("the name is valid");
            world.send(Call::Enrol(name.clone()));
            world.machines.push(Machine::new(&mut world.stage, index, name));
        }
        world.until("every host", |world| (0..world.machines.len()).all(|host| world.controller_of(host).is_some()));
        world.stage.history.faults.clear();
        world.observe();
        world
    }

    pub fn now(&self) -> Ms {
        self.stage.now
    }

    /// Lets this much time pass.
    pub fn pass(&mut self, time: Ms) {
        let limit = self.stage.now + time;
        while self.step(limit) {}
    }

    /// Runs until a condition holds, and panics if it does not within ten minutes.
    #[track_caller]
    pub fn until(&mut self, what: &str, condition: impl Fn(&World) -> bool) {
        let limit = self.stage.now + 600 * SECOND;
        while !condition(self) {
            assert!(self.step(limit), "waited in vain for {what}");
        }
    }

    /// Does something after a delay.
    pub fn later(&mut self, delay: Ms, act: impl FnOnce(&mut World) + 'static) {
        self.stage.after(delay, Happening::Act(Box::new(act)));
    }

    /// The controller that holds the leader key and can use it.
    pub fn leader(&self) -> Option<usize> {
        let (now, (id, key)) = (self.stage.now, self.store.membership.leader?);
        let index = *self.store.membership.registrations.get(&id)?;
        let leads = self.controllers[index].reign(now).is_some_and(|reign| reign.key == key);
        (leads && self.stage.network.cut_until(now, Node::Controller(index), Node::Store).is_none()).then_some(index)
    }

    /// The controller at which a host's agent believes that it is attached.
    pub fn controller_of(&self, host: usize) -> Option<usize> {
        self.machines[host].agent.as_ref().filter(|agent| agent.welcomed).map(|agent| agent.controller)
    }

    fn step(&mut self, limit: Ms) -> bool {
        let Some(happening) = self.stage.next(limit) else { return false };
        match happening {
            Happening::Wake(node) => self.wake(node, None),
            Happening::Deliver(end) => _ = self.stage.network.node(end).map(|node| self.wake(node, Some(end))),
            Happening::ToStore(from, request) => self.store.handle(&mut self.stage, from, request),
            Happening::FromStore(to, reply) => {
                self.controllers[to].process.as_mut().map(|process| process.inbox.push(reply)).unwrap_or_default();
                self.wake(Node::Controller(to), None);
            }
            Happening::Try(call) => self.try_call(call),
            Happening::Answer(call, answer) => self.handle_answer(call, answer),
            Happening::Act(act) => act(self),
        }
        self.note_leadership();
        true
    }

    fn wake(&mut self, node: Node, end: Option<End>) {
        match node {
            Node::Host(index) => self.machines[index].wake(&mut self.stage, end),
            Node::Controller(index) => self.controllers[index].wake(&mut self.stage, index, end),
            Node::Store => self.store.wake(&mut self.stage),
        }
    }

    fn note_leadership(&mut self) {
        if self.leader().is_none() {
            self.leaderless_since.get_or_insert(self.stage.now);
        } else if let Some(since) = self.leaderless_since.take() {
            let outage = Fault { kind: FaultKind::Outage, from: span(since), until: self.stage.time() };
            self.stage.history.faults.push(outage);
        }
    }

    fn observe(&mut self) {
        self.sample();
        let most = self.stage.rng.usize(..40);
        self.follow_events(most);
        let pause = self.stage.rng.u64(SECOND..5 * SECOND);
        self.later(pause, World::observe);
    }
}
