//! A host's machine: the agent's driver, its journal and its supervisors.

use std::collections::BTreeMap;
use std::time::Duration;

use leasehand_model::agent::{AgentAction, AgentState, Lease};
use leasehand_model::link::{Closing, FromAgent, Instance, ToAgent};
use leasehand_model::{AttemptId, HostName};

use super::clock::Clock;
use super::context::{SimContext, millis, span};
use super::network::{End, Node, Packet};
use super::supervisor::Supervisor;
use super::{Ms, SECOND, Sabotage};
use crate::history::{FaultKind, Renewal};

const FIRST_BACKOFF: Ms = 50;
/// The wait after an attach that was refused.
const REFUSAL_PAUSE: Ms = SECOND;
const SPAWNS_PER_FACT: u64 = 8;

pub(super) struct Machine {
    pub name: HostName,
    /// The attempts that it has written down, with their supervisors.
    pub journal: BTreeMap<AttemptId, Supervisor>,
    pub agent: Option<Agent>,
    pub dead_until: Ms,
    pub frozen_until: Ms,
    /// Until then not even its supervisors run.
    pub paused_until: Ms,
    /// Whether it is a copy of the machine that enrolled.
    cloned: bool,
    /// It has not been welcomed since it rebooted.
    rebooted: bool,
    node: Node,
    clock: Clock,
    instance: Instance,
    /// What the supervisors were last told.
    lease: Lease,
    /// How many attempts it has started.
    spawned: u64,
}

pub(super) struct Agent {
    state: AgentState,
    pub stream: Option<End>,
    pub controller: usize,
    pub welcomed: bool,
    /// When it dials, or gives up the dial under way. None once a controller has answered.
    pub redial: Option<Ms>,
    backoff: Ms,
}

impl Machine {
    pub fn new(ctx: &mut SimContext, index: usize, name: HostName) -> Machine {
        let (node, clock) = (Node::Host(index), Clock::boot(ctx));
        let instance = Instance { boot: ctx.rng.u32(..).to_string(), directory: name.to_string() };
        ctx.alarm(node, ctx.now);
        let (journal, agent, dead_until, frozen_until, paused_until, cloned, rebooted, lease) = Default::default();
        Machine {
            name,
            journal,
            agent,
            dead_until,
            frozen_until,
            paused_until,
            cloned,
            rebooted,
            node,
            clock,
            instance,
            lease,
            spawned: 0,
        }
    }

    /// They change with every few attempts, so that changes meet whatever faults the work does.
    pub fn facts(&self) -> BTreeMap<String, String> {
        [("local.wear".into(), (self.spawned / SPAWNS_PER_FACT).to_string())].into()
    }

    /// Boots a copy of its disk.
    pub fn copy(&self, ctx: &mut SimContext, index: usize) -> Machine {
        let journal = self.journal.iter().map(|(id, supervisor)| (*id, supervisor.copied())).collect();
        Machine { journal, cloned: true, ..Machine::new(ctx, index, self.name.clone()) }
    }

    pub fn kill_agent(&mut self, ctx: &mut SimContext, until: Ms, quietly: bool) {
        self.agent = None;
        self.dead_until = self.dead_until.max(until);
        ctx.close_all(self.node, quietly);
        ctx.alarm(self.node, ctx.now);
    }

    /// Cuts the power. The journal is never synced, so `forgetful` loses it.
    pub fn reboot(&mut self, ctx: &mut SimContext, until: Ms, quietly: bool, forgetful: bool) {
        self.kill_agent(ctx, until, quietly);
        self.journal.values_mut().for_each(|supervisor| supervisor.vanish(ctx));
        self.journal.retain(|_, _| !forgetful);
        self.clock = Clock::boot(ctx);
        self.lease = Lease::default();
        self.rebooted = true;
        self.instance.boot = ctx.rng.u32(..).to_string();
    }

    /// Does whatever is due, after reading what has arrived at `end`.
    pub fn wake(&mut self, ctx: &mut SimContext, end: Option<End>) {
        if ctx.now < self.paused_until {
            return ctx.alarm(self.node, self.paused_until);
        }
        self.supervise(ctx);
        let held_until = self.dead_until.max(self.frozen_until);
        let due = if ctx.now < held_until { held_until } else { self.run_agent(ctx, end) };
        let due = self.supervise(ctx).map_or(due, |supervisor| supervisor.min(due));
        let uncollected = self.journal.values().any(|supervisor| supervisor.outcome.is_some() && !supervisor.collected);
        ctx.alarm(self.node, if uncollected { held_until.min(due) } else { due });
    }

    fn supervise(&mut self, ctx: &mut SimContext) -> Option<Ms> {
        self.journal.values_mut().filter_map(|supervisor| supervisor.wake(ctx, self.clock, self.lease)).min()
    }

    fn run_agent(&mut self, ctx: &mut SimContext, end: Option<End>) -> Ms {
        let mut agent = self.agent.take().unwrap_or_else(|| self.start_agent(ctx));
        let now = self.clock.steady(ctx.now);
        while let Some(packet) = end.and_then(|end| ctx.receive(end)) {
            self.handle_packet(ctx, &mut agent, packet);
            self.act(ctx, &mut agent);
        }
        for (id, supervisor) in self.journal.iter_mut().filter(|(_, supervisor)| !supervisor.collected) {
            if let Some(outcome) = supervisor.outcome.clone() {
                supervisor.collected = true;
                agent.state.handle_finished(now, *id, outcome);
            }
        }
        agent.state.handle_timeout(now);
        self.act(ctx, &mut agent);
        if agent.redial.is_some_and(|at| ctx.now >= at) {
            self.dial(ctx, &mut agent);
        }
        let due = agent.redial.or(agent.state.next_deadline().map(|due| self.clock.when(due)));
        self.agent = Some(agent);
        due.expect("an agent that does not dial has a deadline")
    }

    fn start_agent(&mut self, ctx: &mut SimContext) -> Agent {
        let mut state = AgentState::new(self.instance.clone(), self.lease);
        for (id, supervisor) in &mut self.journal {
            supervisor.collected = false;
            state.adopt(*id, supervisor.start.guarded, supervisor.start.lost_after);
        }
        let controller = ctx.rng.usize(..ctx.setup.controllers);
        Agent { state, stream: None, controller, welcomed: false, redial: Some(ctx.now), backoff: 0 }
    }

    fn dial(&mut self, ctx: &mut SimContext, agent: &mut Agent) {
        if agent.stream.is_some() {
            return self.hang_up(ctx, agent, &Closing::retry("the dial timed out"));
        }
        agent.controller = (agent.controller + 1) % ctx.setup.controllers;
        agent.stream = Some(ctx.dial(self.node, Node::Controller(agent.controller), Packet::Dial(self.name.clone())));
        agent.redial = Some(ctx.now + ctx.setup.lease / 5);
    }

    fn handle_packet(&mut self, ctx: &mut SimContext, agent: &mut Agent, packet: Packet) {
        let now = self.clock.steady(ctx.now);
        match (packet, agent.stream) {
            (Packet::Accept, Some(end)) => {
                let mut hello = agent.state.attach(now, now.0 * 1_000, ctx.setup.slots, self.facts());
                hello.features = ctx.agent_features(&self.name);
                ctx.send(end, Packet::FromAgent(FromAgent::Hello(Box::new(hello))));
                agent.redial = None;
            }
            (Packet::ToAgent(message @ ToAgent::Order(_)), _) if ctx.is_sabotaged(Sabotage::StartWithoutLease) => {
                agent.state.handle_message(self.lease.from, message);
            }
            (Packet::ToAgent(message), _) => {
                if let ToAgent::Welcome(_) = message {
                    trace!(ctx, "{} ({:?}) is welcomed at c{}", self.name, self.node, agent.controller);
                    agent.welcomed = true;
                    agent.backoff = 0;
                    self.rebooted = false;
                }
                agent.state.handle_message(now, message);
            }
            (Packet::Close(closing), _) => self.hang_up(ctx, agent, &closing),
            (packet, _) => unreachable!("an agent was sent {packet:?}"),
        }
    }

    fn act(&mut self, ctx: &mut SimContext, agent: &mut Agent) {
        for action in agent.state.take_actions() {
            match action {
                AgentAction::Send(message) => _ = agent.stream.map(|end| ctx.send(end, Packet::FromAgent(message))),
                AgentAction::Abandon(why) => self.hang_up(ctx, agent, &Closing::retry(why)),
                AgentAction::Extend(lease) => self.extend(ctx, lease),
                AgentAction::Spawn(start) => {
                    self.journal.insert(start.attempt, Supervisor::spawn(ctx, &self.name, start));
                    self.spawned += 1;
                    if let Some(end) = agent.stream.filter(|_| self.spawned.is_multiple_of(SPAWNS_PER_FACT)) {
                        ctx.send(end, Packet::FromAgent(FromAgent::Facts(self.facts())));
                    }
                }
                AgentAction::Kill(id, ending) => {
                    _ = self.journal.get_mut(&id).map(|one| one.terminate(ctx.now, ending))
                }
                AgentAction::Forget(id) => _ = self.journal.remove(&id),
            }
        }
    }

    fn extend(&mut self, ctx: &mut SimContext, lease: Lease) {
        self.lease = lease;
        if ctx.is_sabotaged(Sabotage::LeaseFromReceipt) {
            self.lease.from = self.clock.steady(ctx.now);
        }
        if !self.cloned {
            let renewal = Renewal { sent: span(self.clock.when(lease.from)), received: ctx.time() };
            ctx.history.renewals.entry(self.name.clone()).or_default().push(renewal);
        }
    }

    fn hang_up(&mut self, ctx: &mut SimContext, agent: &mut Agent, closing: &Closing) {
        trace!(ctx, "{} ({:?}) leaves c{}: {:.60}", self.name, self.node, agent.controller, closing.reason);
        agent.stream.take().inspect(|end| ctx.close(*end, closing.clone()));
        // A new boot is taken for a clone until the old one's epoch has ended, which an outage can put off.
        if closing.refused && self.rebooted {
            ctx.fault(FaultKind::Impaired(self.name.clone()), REFUSAL_PAUSE);
        }
        agent.state.handle_closed();
        let pause = ctx.rng.u64(agent.backoff / 2..=agent.backoff) + if closing.refused { REFUSAL_PAUSE } else { 0 };
        // Half of the hosts are of a fleet so large that they wait as long as they may.
        let is_crowded = agent.welcomed && self.name.as_str().bytes().last().is_some_and(|last| last % 2 == 0);
        let asked = if is_crowded { Duration::MAX } else { Duration::ZERO };
        let spread = millis(agent.state.redial_within(self.clock.steady(ctx.now), asked));
        agent.welcomed = false;
        agent.redial = Some(ctx.now + pause + spread);
        agent.backoff = (agent.backoff * 2).clamp(FIRST_BACKOFF, ctx.setup.lease / 5);
    }
}
