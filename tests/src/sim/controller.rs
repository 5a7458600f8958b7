//! A controller's driver: its registration, its campaign, its gateway and its link to the leader.

use std::collections::BTreeMap;

use leasehand_model::gateway::{Gateway, GatewayAction};
use leasehand_model::link::{Closing, FromAgent, ToAgent};
use leasehand_model::{ControllerId, HostName, Moment, SessionId};

use super::clock::Clock;
use super::context::{SimContext, span};
use super::leader_driver::{Arrival, LeaderDriver};
use super::network::{End, Node, Packet};
use super::store::{Membership, Reply, Request};
use super::{Ms, Sabotage, TTL};

const TICK: Ms = TTL / 3;
/// A pause longer than this is reported to the gateway.
const GATEWAY_STALL: Ms = 600;
const RELINK_PAUSE: Ms = 100;

/// A controller's machine.
pub(super) struct Controller {
    pub clock: Clock,
    pub process: Option<Process>,
    pub dead_until: Ms,
    pub frozen_until: Ms,
    /// Until then its watch shows it nothing new.
    pub lagging_until: Ms,
}

pub(super) struct Process {
    index: usize,
    pub id: ControllerId,
    pub driver: Option<LeaderDriver>,
    /// The store's replies that it has not read.
    pub inbox: Vec<Reply>,
    pub frozen_at: Option<Ms>,
    membership: Membership,
    gateway: Gateway,
    streams: BTreeMap<End, (HostName, Option<SessionId>)>,
    uplink: Option<Uplink>,
    next_tick: Ms,
    next_link: Ms,
    /// Until then a campaign may yet be answered, or a resignation be seen.
    undecided_until: Ms,
}

struct Uplink {
    end: End,
    leader: (ControllerId, u64),
    heard: Ms,
}

impl Controller {
    pub fn new(ctx: &mut SimContext, index: usize) -> Controller {
        ctx.alarm(Node::Controller(index), 0);
        Controller { clock: Clock::boot(ctx), process: None, dead_until: 0, frozen_until: 0, lagging_until: 0 }
    }

    /// Does whatever is due, after reading what has arrived at `end`.
    pub fn wake(&mut self, ctx: &mut SimContext, index: usize, end: Option<End>) {
        let node = Node::Controller(index);
        if ctx.now < self.dead_until {
            end.filter(|end| ctx.receive(*end).is_some()).inspect(|end| ctx.close(*end, Closing::retry("refused")));
            return ctx.alarm(node, self.dead_until);
        }
        if ctx.now < self.frozen_until {
            return ctx.alarm(node, self.frozen_until);
        }
        let (clock, now) = (self.clock, self.clock.steady(ctx.now));
        let process = self.process.get_or_insert_with(|| Process::start(ctx, index, now));
        if let Some(since) = process.frozen_at.take() {
            process.thaw(ctx, now, ctx.now - since);
        }
        for reply in std::mem::take(&mut process.inbox) {
            process.handle_reply(ctx, clock, reply, ctx.now < self.lagging_until);
        }
        while let Some((end, packet)) = end.and_then(|end| Some((end, ctx.receive(end)?))) {
            process.handle_packet(ctx, now, end, packet);
        }
        process.tick(ctx, now);
        process.follow(ctx);
        process.gateway.handle_timeout(now);
        process.act(ctx);
        if process.driver.as_mut().is_some_and(|driver| !driver.turn(ctx, clock)) {
            process.step_down(ctx);
        }
        let relink = Some(process.next_link).filter(|at| *at > ctx.now);
        let gateway = process.gateway.next_deadline().map(|due| clock.when(due));
        let driver = process.driver.as_ref().and_then(|driver| driver.next_deadline(clock));
        ctx.alarm(node, [relink, gateway, driver].into_iter().flatten().fold(process.next_tick, Ms::min));
    }

    /// Its leadership, if it believes that it leads and is running.
    pub fn driver(&self, now: Ms) -> Option<&LeaderDriver> {
        self.process.as_ref()?.driver.as_ref().filter(|driver| driver.established && now >= self.frozen_until)
    }
}

impl Process {
    fn start(ctx: &mut SimContext, index: usize, now: Moment) -> Process {
        let (id, driver, inbox, frozen_at, membership, gateway, streams, uplink) = Default::default();
        let (next_tick, next_link, undecided_until) = (0, 0, 0);
        let mut process = Process {
            index,
            id,
            driver,
            inbox,
            frozen_at,
            membership,
            gateway,
            streams,
            uplink,
            next_tick,
            next_link,
            undecided_until,
        };
        process.register(ctx, now);
        process
    }

    fn register(&mut self, ctx: &mut SimContext, now: Moment) {
        self.id = ControllerId(u64::from(ctx.rng.u32(..)));
        self.next_tick = ctx.now + TICK;
        ctx.older_registrations.extend(ctx.setup.older_controllers.contains(&self.index).then_some(self.id));
        ctx.ask_store(self.index, Request::Register(self.id, now));
    }

    fn thaw(&mut self, ctx: &mut SimContext, now: Moment, pause: Ms) {
        ctx.thaw(Node::Controller(self.index));
        if pause > GATEWAY_STALL {
            self.gateway.handle_stall(now);
        }
        self.driver.iter_mut().for_each(|driver| driver.held_up(pause));
    }

    fn handle_reply(&mut self, ctx: &mut SimContext, clock: Clock, reply: Reply, lagging: bool) {
        let now = clock.steady(ctx.now);
        match reply {
            Reply::Confirmed { id, sent, registered: true, membership } if id == self.id => {
                self.gateway.handle_confirmed(now, sent, span(TTL));
                self.handle_reply(ctx, clock, Reply::Watched(membership), lagging);
            }
            Reply::Confirmed { id, .. } if id == self.id => {
                self.gateway.handle_unregistered();
                self.unlink(ctx);
                self.step_down(ctx);
                self.register(ctx, now);
            }
            Reply::Watched(membership) if !lagging && membership.revision > self.membership.revision => {
                self.membership = membership;
                let key = self.membership.leader.map(|(_, key)| key);
                match &mut self.driver {
                    Some(driver) if key == Some(driver.key) => {
                        driver.push(Arrival::Controllers(self.membership.clone()))
                    }
                    _ => self.step_down(ctx),
                }
            }
            // An answer that comes after the key was given up for lost is of no use.
            Reply::Won { membership, head, commits, records }
                if membership.revision >= self.membership.revision
                    && membership.leader.is_some_and(|(winner, _)| winner == self.id) =>
            {
                self.driver = LeaderDriver::begin(ctx, self.index, clock, &membership, head, commits, records);
                self.membership = membership;
            }
            Reply::Loaded { preconditions, head, records } => {
                if let Some(driver) = self.driver.take() {
                    // A controller that holds the leader key and has no leader driver resigns.
                    self.driver = driver.reload(ctx, clock, preconditions, head, records, &self.membership);
                }
            }
            Reply::Committed { preconditions, done } => {
                let refused =
                    self.driver.as_mut().is_some_and(|driver| !driver.handle_committed(ctx, preconditions, done));
                refused.then(|| self.step_down(ctx));
            }
            _ => {}
        }
    }

    fn handle_packet(&mut self, ctx: &mut SimContext, now: Moment, end: End, packet: Packet) {
        if let Some(uplink) = self.uplink.as_mut().filter(|uplink| uplink.end == end) {
            uplink.heard = ctx.now;
            match packet {
                Packet::Accept => self.gateway.handle_link(true),
                Packet::LeaderMessage(message) => self.gateway.handle_leader_message(now, message),
                Packet::Close(_) => self.unlink(ctx),
                _ => {}
            }
        } else if let Some((host, session)) = self.streams.get_mut(&end) {
            ctx.heard(host);
            match (packet, *session) {
                (Packet::FromAgent(FromAgent::Hello(hello)), None) => {
                    *session = Some(self.gateway.handle_hello(host.clone(), host.to_string(), hello));
                }
                (Packet::FromAgent(message), Some(session)) => self.gateway.handle_message(now, session, message),
                (_, session) => {
                    self.streams.remove(&end);
                    session.inspect(|session| self.gateway.handle_closed(*session));
                }
            }
        } else if let Packet::Dial(host) = packet {
            self.streams.insert(end, (host, None));
            ctx.send(end, Packet::Accept);
        } else if let Some(driver) = &mut self.driver {
            driver.handle_packet(ctx, end, packet);
        } else {
            ctx.close(end, Closing::retry("it does not lead"));
        }
        self.act(ctx);
    }

    fn tick(&mut self, ctx: &mut SimContext, now: Moment) {
        if ctx.now < self.next_tick {
            return;
        }
        self.next_tick = ctx.now + TICK;
        ctx.ask_store(self.index, Request::Confirm(self.id, now));
        if ctx.is_sabotaged(Sabotage::AcknowledgeUnconfirmed) {
            self.gateway.handle_confirmed(now, now, span(TTL));
        }
        match &self.uplink {
            Some(uplink) if ctx.now >= uplink.heard + TTL => self.unlink(ctx),
            Some(uplink) => ctx.send(uplink.end, Packet::Ping),
            None => {}
        }
    }

    /// Campaigns for the leader key if it is free, or links to whoever holds it.
    fn follow(&mut self, ctx: &mut SimContext) {
        let Membership { leader, registrations, .. } = &self.membership;
        let (leader, registered) = (*leader, registrations.contains_key(&self.id));
        let address = leader.and_then(|(id, _)| registrations.get(&id).copied());
        if self.uplink.as_ref().is_some_and(|uplink| Some(uplink.leader) != leader) {
            self.unlink(ctx);
        }
        let request = match leader {
            None if registered => Some(Request::Campaign(self.id)),
            Some((id, key)) if id == self.id && self.driver.is_none() => Some(Request::Resign(key)),
            _ => None,
        };
        if let Some(request) = request.filter(|_| ctx.now >= self.undecided_until) {
            self.undecided_until = ctx.now + TICK / 2;
            ctx.ask_store(self.index, request);
        }
        if let Some((leader, address)) = leader.zip(address)
            && (registered && self.uplink.is_none() && ctx.now >= self.next_link)
        {
            let end = ctx.dial(Node::Controller(self.index), Node::Controller(address), Packet::Link(self.id));
            self.uplink = Some(Uplink { end, leader, heard: ctx.now });
        }
    }

    fn act(&mut self, ctx: &mut SimContext) {
        for action in self.gateway.take_actions() {
            let stream = |id| self.streams.iter().find(|(_, (_, session))| *session == Some(id)).map(|(end, _)| *end);
            match action {
                GatewayAction::Send(id, message) => {
                    if let ToAgent::Order(order) = &message {
                        ctx.note_order(self.id, false, order);
                    }
                    stream(id).into_iter().for_each(|end| ctx.send(end, Packet::ToAgent(message.clone())));
                }
                GatewayAction::Notify(message) => {
                    self.uplink.as_ref().inspect(|uplink| ctx.send(uplink.end, Packet::HostMessage(message)));
                }
                GatewayAction::Close(id, closing) => {
                    if let Some(end) = stream(id) {
                        self.streams.remove(&end);
                        ctx.close(end, closing);
                    }
                }
            }
        }
    }

    fn unlink(&mut self, ctx: &mut SimContext) {
        if let Some(uplink) = self.uplink.take() {
            ctx.close(uplink.end, Closing::retry("it has dropped its link"));
            self.gateway.handle_link(false);
            self.next_link = ctx.now + RELINK_PAUSE;
        }
    }

    fn step_down(&mut self, ctx: &mut SimContext) {
        if let Some(driver) = self.driver.take() {
            trace!(ctx, "c{} steps down", self.index);
            ctx.ask_store(self.index, Request::Resign(driver.key));
            driver.end(ctx);
        }
    }
}
