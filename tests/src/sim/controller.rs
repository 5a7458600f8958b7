//! A controller's driver: its registration, its campaign, its gateway and its link to the leader.

use std::collections::BTreeMap;

use leasehand_model::gateway::{Gateway, GatewayAction};
use leasehand_model::link::{Closing, FromAgent, ToAgent};
use leasehand_model::{ControllerId, HostName, Moment, SessionId};

use super::clock::Clock;
use super::network::{End, Node, Packet};
use super::reign::{Input, Reign};
use super::stage::{Stage, span};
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
    pub reign: Option<Reign>,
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
    pub fn new(stage: &mut Stage, index: usize) -> Controller {
        stage.alarm(Node::Controller(index), 0);
        Controller { clock: Clock::boot(stage), process: None, dead_until: 0, frozen_until: 0, lagging_until: 0 }
    }

    /// Does whatever is due, after reading what has arrived at `end`.
    pub fn wake(&mut self, stage: &mut Stage, index: usize, end: Option<End>) {
        let node = Node::Controller(index);
        if stage.now < self.dead_until {
            end.filter(|end| stage.receive(*end).is_some()).inspect(|end| stage.close(*end, Closing::retry("refused")));
            return stage.alarm(node, self.dead_until);
        }
        if stage.now < self.frozen_until {
            return stage.alarm(node, self.frozen_until);
        }
        let (clock, now) = (self.clock, self.clock.steady(stage.now));
        let process = self.process.get_or_insert_with(|| Process::start(stage, index, now));
        if let Some(since) = process.frozen_at.take() {
            process.thaw(stage, now, stage.now - since);
        }
        for reply in std::mem::take(&mut process.inbox) {
            process.handle_reply(stage, clock, reply, stage.now < self.lagging_until);
        }
        while let Some((end, packet)) = end.and_then(|end| Some((end, stage.receive(end)?))) {
            process.handle_packet(stage, now, end, packet);
        }
        process.tick(stage, now);
        process.follow(stage);
        process.gateway.handle_timeout(now);
        process.act(stage);
        if process.reign.as_mut().is_some_and(|reign| !reign.turn(stage, clock)) {
            process.step_down(stage);
        }
        let relink = Some(process.next_link).filter(|at| *at > stage.now);
        let gateway = process.gateway.next_deadline().map(|due| clock.when(due));
        let reign = process.reign.as_ref().and_then(|reign| reign.next_deadline(clock));
        stage.alarm(node, [relink, gateway, reign].into_iter().flatten().fold(process.next_tick, Ms::min));
    }

    /// Its leadership, if it believes that it leads and is running.
    pub fn reign(&self, now: Ms) -> Option<&Reign> {
        self.process.as_ref()?.reign.as_ref().filter(|reign| reign.established && now >= self.frozen_until)
    }
}

impl Process {
    fn start(stage: &mut Stage, index: usize, now: Moment) -> Process {
        let (id, reign, inbox, frozen_at, membership, gateway, streams, uplink) = Default::default();
        let (next_tick, next_link, undecided_until) = (0, 0, 0);
        let mut process = Process {
            index,
            id,
            reign,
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
        process.register(stage, now);
        process
    }

    fn register(&mut self, stage: &mut Stage, now: Moment) {
        (self.id, self.next_tick) = (ControllerId(u64::from(stage.rng.u32(..))), stage.now + TICK);
        stage.older_registrations.extend(stage.setup.older_controllers.contains(&self.index).then_some(self.id));
        stage.ask_store(self.index, Request::Register(self.id, now));
    }

    fn thaw(&mut self, stage: &mut Stage, now: Moment, pause: Ms) {
        stage.thaw(Node::Controller(self.index));
        if pause > GATEWAY_STALL {
            self.gateway.handle_stall(now);
        }
        self.reign.iter_mut().for_each(|reign| reign.held_up(pause));
    }

    fn handle_reply(&mut self, stage: &mut Stage, clock: Clock, reply: Reply, lagging: bool) {
        let now = clock.steady(stage.now);
        match reply {
            Reply::Confirmed { id, sent, standing: true, membership } if id == self.id => {
                self.gateway.handle_confirmed(now, sent, span(TTL));
                self.handle_reply(stage, clock, Reply::Watched(membership), lagging);
            }
            Reply::Confirmed { id, .. } if id == self.id => {
                self.gateway.handle_unregistered();
                self.unlink(stage);
                self.step_down(stage);
                self.register(stage, now);
            }
            Reply::Watched(membership) if !lagging && membership.revision > self.membership.revision => {
                self.membership = membership;
                let key = self.membership.leader.map(|(_, key)| key);
                match &mut self.reign {
                    Some(reign) if key == Some(reign.key) => reign.push(Input::Controllers(self.membership.clone())),
                    _ => self.step_down(stage),
                }
            }
            // An answer that comes after the key was given up for lost is of no use.
            Reply::Won { membership, head, commits, records }
                if membership.revision >= self.membership.revision
                    && membership.leader.is_some_and(|(winner, _)| winner == self.id) =>
            {
                self.reign = Reign::begin(stage, self.index, clock, &membership, head, commits, records);
                self.membership = membership;
            }
            Reply::Loaded { preconditions, head, records } => {
                if let Some(reign) = self.reign.take() {
                    // A controller that holds the leader key and has no reign resigns.
                    self.reign = reign.reload(stage, clock, preconditions, head, records, &self.membership);
                }
            }
            Reply::Committed { preconditions, done } => {
                let refused =
                    self.reign.as_mut().is_some_and(|reign| !reign.handle_committed(stage, preconditions, done));
                refused.then(|| self.step_down(stage));
            }
            _ => {}
        }
    }

    fn handle_packet(&mut self, stage: &mut Stage, now: Moment, end: End, packet: Packet) {
        if let Some(uplink) = self.uplink.as_mut().filter(|uplink| uplink.end == end) {
            uplink.heard = stage.now;
            match packet {
                Packet::Accept => self.gateway.handle_link(true),
                Packet::LeaderMessage(message) => self.gateway.handle_leader_message(now, message),
                Packet::Close(_) => self.unlink(stage),
                _ => {}
            }
        } else if let Some((host, session)) = self.streams.get_mut(&end) {
            stage.heard(host);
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
            stage.send(end, Packet::Accept);
        } else if let Some(reign) = &mut self.reign {
            reign.handle_packet(stage, end, packet);
        } else {
            stage.close(end, Closing::retry("it does not lead"));
        }
        self.act(stage);
    }

    fn tick(&mut self, stage: &mut Stage, now: Moment) {
        if stage.now < self.next_tick {
            return;
        }
        self.next_tick = stage.now + TICK;
        stage.ask_store(self.index, Request::Confirm(self.id, now));
        if stage.is_sabotaged(Sabotage::AcknowledgeUnconfirmed) {
            self.gateway.handle_confirmed(now, now, span(TTL));
        }
        match &self.uplink {
            Some(uplink) if stage.now >= uplink.heard + TTL => self.unlink(stage),
            Some(uplink) => stage.send(uplink.end, Packet::Ping),
            None => {}
        }
    }

    /// Campaigns for an empty seat, or links to whoever has it.
    fn follow(&mut self, stage: &mut Stage) {
        let Membership { leader, registrations, .. } = &self.membership;
        let (leader, registered) = (*leader, registrations.contains_key(&self.id));
        let address = leader.and_then(|(id, _)| registrations.get(&id).copied());
        if self.uplink.as_ref().is_some_and(|uplink| Some(uplink.leader) != leader) {
            self.unlink(stage);
        }
        let request = match leader {
            None if registered => Some(Request::Campaign(self.id)),
            Some((id, key)) if id == self.id && self.reign.is_none() => Some(Request::Resign(key)),
            _ => None,
        };
        if let Some(request) = request.filter(|_| stage.now >= self.undecided_until) {
            self.undecided_until = stage.now + TICK / 2;
            stage.ask_store(self.index, request);
        }
        if let Some((leader, address)) = leader.zip(address)
            && (registered && self.uplink.is_none() && stage.now >= self.next_link)
        {
            let end = stage.dial(Node::Controller(self.index), Node::Controller(address), Packet::Link(self.id));
            self.uplink = Some(Uplink { end, leader, heard: stage.now });
        }
    }

    fn act(&mut self, stage: &mut Stage) {
        for action in self.gateway.take_actions() {
            let stream = |id| self.streams.iter().find(|(_, (_, session))| *session == Some(id)).map(|(end, _)| *end);
            match action {
                GatewayAction::Send(id, message) => {
                    if let ToAgent::Order(order) = &message {
                        stage.note_order(self.id, false, order);
                    }
                    stream(id).into_iter().for_each(|end| stage.send(end, Packet::ToAgent(message.clone())));
                }
                GatewayAction::Notify(message) => {
                    self.uplink.as_ref().inspect(|uplink| stage.send(uplink.end, Packet::HostMessage(message)));
                }
                GatewayAction::Close(id, closing) => {
                    if let Some(end) = stream(id) {
                        self.streams.remove(&end);
                        stage.close(end, closing);
                    }
                }
            }
        }
    }

    fn unlink(&mut self, stage: &mut Stage) {
        if let Some(uplink) = self.uplink.take() {
            stage.close(uplink.end, Closing::retry("it has dropped its link"));
            self.gateway.handle_link(false);
            self.next_link = stage.now + RELINK_PAUSE;
        }
    }

    fn step_down(&mut self, stage: &mut Stage) {
        if let Some(reign) = self.reign.take() {
            trace!(stage, "c{} steps down", self.index);
            stage.ask_store(self.index, Request::Resign(reign.key));
            reign.end(stage);
        }
    }
}
