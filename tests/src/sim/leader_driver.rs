//! The leader's driver: feeds it inputs, commits what it decides, and only then sends messages and answers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use leasehand_controller::store::{Precondition, check_commit};
use leasehand_controller::{Transaction as Packed, layout};
use leasehand_model::leader::{Config, Input, Leader, Member, Transition, cost};
use leasehand_model::link::{Closing, HostMessage, LeaderMessage, SessionAction};
use leasehand_model::records::{Head, Record};
use leasehand_model::request::{DeliverEvents, ReportNotifiers};
use leasehand_model::{ControllerId, Event, features};

use super::calls::{Answer, CallId, LeaderCall};
use super::clock::Clock;
use super::context::{SimContext, SimEvent, span};
use super::network::{End, Packet};
use super::notifiers::Dispatching;
use super::sabotage::Saboteur;
use super::store::{Membership, Request, Transaction};
use super::{Ms, SECOND, TTL, poison};

/// A commit or a pause longer than this is reported to the leader.
const STALL: Ms = SECOND;
const COMMIT_TIMEOUT: Ms = SECOND;
const COMMIT_TRIES: u32 = 3;
/// More rounds than this without time passing mean that the leader spins.
const MAX_ROUNDS: usize = 100_000;
pub(super) const RETAIN: Duration = Duration::from_secs(3600);

pub(super) struct LeaderDriver {
    pub leader: Leader,
    /// The create revision of its leader key.
    pub key: u64,
    /// Its first commit has landed.
    pub established: bool,
    pub dispatching: Dispatching,
    index: usize,
    commits: u64,
    me: ControllerId,
    inputs: VecDeque<Arrival>,
    decided: VecDeque<Transition>,
    packed: VecDeque<Packed>,
    answers: Vec<(CallId, Answer)>,
    /// A commit, or the reading of the store after a fault.
    commit: Option<Commit>,
    links: BTreeMap<End, ControllerId>,
    /// The link that each controller opened last.
    routes: BTreeMap<ControllerId, End>,
    /// The places in the log that are being read for rules.
    reading: BTreeSet<u64>,
    stalled: bool,
    busy: bool,
    saboteur: Saboteur,
}

pub(super) enum Arrival {
    Controllers(Membership),
    Link(ControllerId, End),
    Heard(ControllerId, Option<HostMessage>),
    Call(CallId, Box<LeaderCall>),
    Events(u64, Vec<Arc<Event>>),
    Notifiers(ReportNotifiers),
}

struct Commit {
    request: Request,
    leader_messages: Vec<(ControllerId, LeaderMessage)>,
    began: Ms,
    tries: u32,
    due: Ms,
}

impl LeaderDriver {
    /// None if the cluster uses a feature that this controller lacks. It is then upgraded, as its error says to.
    pub fn begin(
        ctx: &mut SimContext,
        index: usize,
        clock: Clock,
        membership: &Membership,
        head: Head,
        commits: u64,
        mut records: Vec<Record>,
    ) -> Option<LeaderDriver> {
        let (me, key) = membership.leader.expect("the winner holds the leader key");
        trace!(ctx, "c{index} leads");
        let saboteur = Saboteur::new(ctx.setup.sabotage);
        saboteur.load(&mut records);
        let mut leader =
            Leader::load(config(ctx, me), clock.read(ctx.now), head, records, &registrations(ctx, membership));
        if leader.view().missing_feature().is_some() {
            ctx.after(0, SimEvent::Act(Box::new(move |world| world.upgrade_controller(index, SECOND))));
            return None;
        }
        let first = Packed::of_head(leader.opening_head());
        leader.handle(clock.read(ctx.now), Input::Founder("key".into()));
        let (established, inputs, decided, packed, answers, commit, links, routes, stalled) = Default::default();
        let mut driver = LeaderDriver {
            leader,
            key,
            established,
            dispatching: Dispatching::new(key),
            index,
            commits,
            me,
            inputs,
            decided,
            packed,
            answers,
            commit,
            links,
            routes,
            reading: BTreeSet::new(),
            stalled,
            busy: true,
            saboteur,
        };
        driver.begin_commit(ctx, first);
        Some(driver)
    }

    /// The store has been read after a fault. None if the leader cannot go on.
    pub fn reload(
        mut self,
        ctx: &mut SimContext,
        clock: Clock,
        preconditions: (u64, u64),
        head: Head,
        records: Vec<Record>,
        membership: &Membership,
    ) -> Option<LeaderDriver> {
        let Some(read) =
            self.commit.take_if(|commit| matches!(commit.request, Request::Load(own) if own == preconditions))
        else {
            return Some(self);
        };
        self.held_up(ctx.now - read.began);
        match self.leader.reload(clock.read(ctx.now), head, records, &registrations(ctx, membership)) {
            Ok(mut leader) => {
                for id in self.routes.keys() {
                    leader.handle(clock.read(ctx.now), Input::LinkOpened(*id));
                }
                Some(LeaderDriver { leader, busy: true, ..self })
            }
            Err(fault) => {
                ctx.history.breakdowns.push(fault.to_string());
                self.links.into_keys().for_each(|end| ctx.close(end, Closing::retry("it no longer leads")));
                None
            }
        }
    }

    pub fn push(&mut self, input: Arrival) {
        self.inputs.push_back(input);
    }

    pub fn held_up(&mut self, pause: Ms) {
        self.stalled |= pause > STALL;
    }

    pub fn handle_packet(&mut self, ctx: &mut SimContext, end: End, packet: Packet) {
        match (packet, self.links.get(&end).copied()) {
            (Packet::Link(id), _) => {
                self.links.insert(end, id);
                self.push(Arrival::Link(id, end));
            }
            (Packet::HostMessage(message), Some(id)) => self.push(Arrival::Heard(id, Some(message))),
            (Packet::Ping, Some(id)) => {
                ctx.send(end, Packet::Pong);
                self.push(Arrival::Heard(id, None));
            }
            _ => self.drop_link(ctx, end),
        }
    }

    /// False if the commit was refused.
    pub fn handle_committed(&mut self, ctx: &mut SimContext, preconditions: (u64, u64), done: bool) -> bool {
        let is_answered = |commit: &mut Commit| matches!(&commit.request, Request::Commit(sent) if sent.preconditions == preconditions);
        let Some(commit) = self.commit.take_if(is_answered) else { return true };
        if done {
            self.commits += 1;
            self.established = true;
            self.held_up(ctx.now - commit.began);
            self.direct(ctx, commit.leader_messages);
        }
        done
    }

    /// Works until it must wait. False if a commit stays in doubt.
    pub fn turn(&mut self, ctx: &mut SimContext, clock: Clock) -> bool {
        for _ in 0..MAX_ROUNDS {
            if let Some(commit) = &mut self.commit {
                if ctx.now >= commit.due {
                    commit.tries += 1;
                    commit.due = ctx.now + COMMIT_TIMEOUT;
                    ctx.ask_store(self.index, commit.request.clone());
                }
                return commit.tries <= COMMIT_TRIES;
            }
            if let Some(transaction) = self.packed.pop_front() {
                self.begin_commit(ctx, transaction);
                continue;
            }
            if !self.decided.is_empty() {
                let count = if ctx.rng.bool() { self.decided.len() } else { ctx.rng.usize(1..=self.decided.len()) };
                self.packed.extend(Packed::pack(self.decided.drain(..count).collect()));
                continue;
            }
            for (call, answer) in self.answers.drain(..) {
                let delay = ctx.latency();
                ctx.after(delay, SimEvent::Answer(call, answer));
            }
            if let Some(fault) = self.leader.fault() {
                trace!(ctx, "{fault}");
                self.ask(ctx, Request::Load((self.key, self.commits)), Vec::new());
                continue;
            }
            self.dispatching.update(self.leader.view());
            for after in self.leader.view().log_demand().into_iter().filter(|after| self.reading.insert(*after)) {
                let (index, key, delay) = (self.index, self.key, ctx.latency());
                ctx.after(delay, SimEvent::Act(Box::new(move |world| world.feed(index, key, after))));
            }
            if self.is_waiting(ctx.now, clock) {
                return true;
            }
            self.decide(ctx, clock);
        }
        panic!("the leader spins at {} ms", ctx.now);
    }

    /// Whether all that it knows is committed, and nothing is due.
    pub fn is_idle(&self, now: Ms, clock: Clock) -> bool {
        self.is_waiting(now, clock) && self.leader.view().index_sizes().contains(&("due tasks", 0))
    }

    /// The same, except that a heavy run may be resting between its tasks.
    fn is_waiting(&self, now: Ms, clock: Clock) -> bool {
        let waiting =
            self.commit.is_none() && self.packed.is_empty() && self.decided.is_empty() && self.inputs.is_empty();
        waiting && !self.busy && !self.stalled && self.next_deadline(clock).is_none_or(|due| now < due)
    }

    pub fn next_deadline(&self, clock: Clock) -> Option<Ms> {
        self.commit.as_ref().map(|commit| commit.due).or_else(|| Some(clock.when(self.leader.next_deadline()?)))
    }

    pub fn end(self, ctx: &mut SimContext) {
        self.links.into_keys().for_each(|end| ctx.close(end, Closing::retry("it no longer leads")));
    }

    fn decide(&mut self, ctx: &mut SimContext, clock: Clock) {
        let now = clock.read(ctx.now);
        if std::mem::take(&mut self.stalled) {
            self.leader.handle(now, Input::Stall);
        }
        while self.leader.fault().is_none()
            && let Some(input) = self.inputs.pop_front()
        {
            match input {
                Arrival::Controllers(membership) => {
                    self.leader.handle(now, Input::Controllers(registrations(ctx, &membership)));
                }
                Arrival::Link(id, end) => {
                    self.leader.handle(now, Input::LinkOpened(id));
                    ctx.send(end, Packet::Accept);
                    self.routes.insert(id, end).inspect(|former| self.drop_link(ctx, *former));
                }
                Arrival::Heard(id, message) => {
                    self.leader.handle(now, Input::Heard(id));
                    for (from, message) in message.into_iter().flat_map(|message| self.saboteur.intercept(id, message))
                    {
                        let HostMessage { host, session, event } = &message;
                        trace!(ctx, "leader hears {host} {session:?}: {:.150}", format!("{event:?}"));
                        self.leader.handle(now, Input::Host(from, message));
                    }
                }
                Arrival::Call(id, asked) => self.answers.push((id, asked.apply_to(&mut self.leader, now))),
                Arrival::Notifiers(report) => _ = self.leader.serve(now, report),
                Arrival::Events(after, events) => {
                    _ = self.leader.serve(now, DeliverEvents { after, events });
                    self.reading.remove(&after);
                }
            }
        }
        let budget = [1, 500, cost::ROUND, cost::ROUND][ctx.rng.usize(..4)];
        self.busy = self.leader.work(now, budget);
        for mut transition in self.leader.take_transitions() {
            self.saboteur.transition(&mut transition);
            self.decided.push_back(transition);
        }
    }

    fn begin_commit(&mut self, ctx: &mut SimContext, mut transaction: Packed) {
        let leader_messages = std::mem::take(&mut transaction.leader_messages);
        if !transaction.writes() && self.established {
            return self.direct(ctx, leader_messages);
        }
        let ops = transaction.into_ops();
        let preconditions =
            [Precondition::Created(layout::LEADER.into(), 0), Precondition::Modified(layout::HEAD.into(), 0)];
        ctx.history.breakdowns.extend(check_commit(&preconditions, &ops).err().map(|error| error.to_string()));
        self.ask(
            ctx,
            Request::Commit(Rc::new(Transaction { preconditions: (self.key, self.commits), ops })),
            leader_messages,
        );
    }

    fn ask(&mut self, ctx: &SimContext, request: Request, leader_messages: Vec<(ControllerId, LeaderMessage)>) {
        self.commit = Some(Commit { request, leader_messages, began: ctx.now, tries: 0, due: ctx.now });
    }

    fn direct(&mut self, ctx: &mut SimContext, leader_messages: Vec<(ControllerId, LeaderMessage)>) {
        for (to, message) in leader_messages {
            if let Some(end) = self.routes.get(&to) {
                let LeaderMessage { host, session, action } = &message;
                trace!(ctx, "leader tells {host} {session:?}: {:.170}", format!("{action:?}"));
                if let SessionAction::Order(order) = action {
                    ctx.note_order(self.me, true, order);
                }
                ctx.send(*end, Packet::LeaderMessage(message));
            }
        }
    }

    fn drop_link(&mut self, ctx: &mut SimContext, end: End) {
        self.links.remove(&end);
        ctx.close(end, Closing::retry("the link is stale"));
    }
}

pub(super) fn config(ctx: &mut SimContext, me: ControllerId) -> Config {
    let (lease, seed, safe_mode) = (span(ctx.setup.lease), ctx.rng.u64(..), ctx.setup.safe_mode);
    Config { me, lease, retain: RETAIN, seed, measure: poison::measure, features: ctx.features_of(me), safe_mode }
}

fn registrations(ctx: &SimContext, membership: &Membership) -> BTreeMap<ControllerId, Member> {
    let member = |id| Member { ttl: span(TTL), features: features::names(ctx.features_of(id)) };
    membership.registrations.keys().map(|id| (*id, member(*id))).collect()
}
