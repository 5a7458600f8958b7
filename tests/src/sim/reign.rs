//! The leader's driver: feeds it inputs, commits what it decides, and only then sends directives and answers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use leasehand_model::leader::{Config, Leader, Transition};
use leasehand_model::link::{Closing, Directive, Notice};
use leasehand_model::records::{Head, Record};
use leasehand_model::{ControllerId, Event};

use super::calls::{Answer, Asked, CallId};
use super::clock::Clock;
use super::network::{End, Packet};
use super::sabotage::Saboteur;
use super::stage::{Happening, Stage, span};
use super::store::{Membership, Request, Transaction};
use super::{Ms, SECOND, TTL};

/// A commit or a pause longer than this is reported to the leader.
const STALL: Ms = SECOND;
const COMMIT_TIMEOUT: Ms = SECOND;
const COMMIT_TRIES: u32 = 3;
/// etcd takes 128 operations in a transaction, and a transition is never split.
const MAX_WRITES: usize = 100;
/// More rounds than this without time passing mean that the leader spins.
const MAX_ROUNDS: usize = 100_000;
pub(super) const RETAIN: Duration = Duration::from_secs(3600);

pub(super) struct Reign {
    pub leader: Leader,
    /// The create revision of its leader key.
    pub key: u64,
    /// Its first commit has landed.
    pub established: bool,
    index: usize,
    commits: u64,
    inputs: VecDeque<Input>,
    decided: VecDeque<Transition>,
    answers: Vec<(CallId, Answer)>,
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

pub(super) enum Input {
    Controllers(Membership),
    Link(ControllerId, End),
    Heard(ControllerId, Option<Notice>),
    Call(CallId, Box<Asked>),
    Feed(u64, Vec<Arc<Event>>),
}

struct Commit {
    transaction: Rc<Transaction>,
    directives: Vec<(ControllerId, Directive)>,
    began: Ms,
    tries: u32,
    due: Ms,
}

impl Reign {
    pub fn begin(
        stage: &mut Stage,
        index: usize,
        clock: Clock,
        membership: &Membership,
        head: Head,
        commits: u64,
        mut records: Vec<Record>,
    ) -> Reign {
        let (me, key) = membership.leader.expect("the winner holds the leader key");
        trace!(stage, "c{index} leads");
        let saboteur = Saboteur::new(stage.setup.sabotage);
        saboteur.load(&mut records);
        let mut leader = Leader::load(config(stage, me), clock.read(stage.now), head, records, &standing(membership));
        let first = Transition { head: leader.head(), ..Default::default() };
        leader.seed_founder("key");
        let (established, inputs, decided, answers, commit, links, routes, stalled) = Default::default();
        let mut reign = Reign {
            leader,
            key,
            established,
            index,
            commits,
            inputs,
            decided,
            answers,
            commit,
            links,
            routes,
            reading: BTreeSet::new(),
            stalled,
            busy: true,
            saboteur,
        };
        reign.begin_commit(stage, vec![first]);
        reign
    }

    pub fn push(&mut self, input: Input) {
        self.inputs.push_back(input);
    }

    pub fn held_up(&mut self, pause: Ms) {
        self.stalled |= pause > STALL;
    }

    pub fn handle_packet(&mut self, stage: &mut Stage, end: End, packet: Packet) {
        match (packet, self.links.get(&end).copied()) {
            (Packet::Link(id), _) => {
                self.links.insert(end, id);
                self.push(Input::Link(id, end));
            }
            (Packet::Notice(notice), Some(id)) => self.push(Input::Heard(id, Some(notice))),
            (Packet::Ping, Some(id)) => {
                stage.send(end, Packet::Pong);
                self.push(Input::Heard(id, None));
            }
            _ => self.drop_link(stage, end),
        }
    }

    /// False if the commit was refused.
    pub fn handle_committed(&mut self, stage: &mut Stage, guards: (u64, u64), done: bool) -> bool {
        let Some(commit) = self.commit.take_if(|commit| commit.transaction.guards == guards) else { return true };
        if done {
            (self.commits, self.established) = (self.commits + 1, true);
            self.held_up(stage.now - commit.began);
            self.direct(stage, commit.directives);
        }
        done
    }

    /// Works until it must wait. False if a commit stays in doubt.
    pub fn turn(&mut self, stage: &mut Stage, clock: Clock) -> bool {
        for _ in 0..MAX_ROUNDS {
            if let Some(commit) = &mut self.commit {
                if stage.now >= commit.due {
                    (commit.tries, commit.due) = (commit.tries + 1, stage.now + COMMIT_TIMEOUT);
                    stage.ask_store(self.index, Request::Commit(commit.transaction.clone()));
                }
                return commit.tries <= COMMIT_TRIES;
            }
            if !self.decided.is_empty() {
                let count = if stage.rng.bool() { self.decided.len() } else { stage.rng.usize(1..=self.decided.len()) };
                let prefix = self.decided.drain(..count).collect();
                self.begin_commit(stage, prefix);
                continue;
            }
            for (call, answer) in self.answers.drain(..) {
                let delay = stage.latency();
                stage.after(delay, Happening::Answer(call, answer));
            }
            for after in self.leader.hungry_rules().into_iter().filter(|after| self.reading.insert(*after)) {
                let (index, key, delay) = (self.index, self.key, stage.latency());
                stage.after(delay, Happening::Act(Box::new(move |world| world.feed(index, key, after))));
            }
            if self.is_idle(stage.now, clock) {
                return true;
            }
            self.decide(stage, clock);
        }
        panic!("the leader spins at {} ms", stage.now);
    }

    /// Whether all that it knows is committed, and nothing is due.
    pub fn is_idle(&self, now: Ms, clock: Clock) -> bool {
        let waiting = self.commit.is_none() && self.decided.is_empty() && self.inputs.is_empty();
        waiting && !self.busy && !self.stalled && self.next_deadline(clock).is_none_or(|due| now < due)
    }

    pub fn next_deadline(&self, clock: Clock) -> Option<Ms> {
        self.commit.as_ref().map(|commit| commit.due).or_else(|| Some(clock.when(self.leader.next_deadline()?)))
    }

    pub fn end(self, stage: &mut Stage) {
        self.links.into_keys().for_each(|end| stage.close(end, Closing::retry("it no longer leads")));
    }

    fn decide(&mut self, stage: &mut Stage, clock: Clock) {
        let now = clock.read(stage.now);
        if std::mem::take(&mut self.stalled) {
            self.leader.at(now).handle_stall();
        }
        while let Some(input) = self.inputs.pop_front() {
            let leader = self.leader.at(now);
            match input {
                Input::Controllers(membership) => leader.handle_controllers(&standing(&membership)),
                Input::Link(id, end) => {
                    leader.handle_link(id);
                    stage.send(end, Packet::Accept);
                    self.routes.insert(id, end).inspect(|former| self.drop_link(stage, *former));
                }
                Input::Heard(id, notice) => {
                    leader.handle_heard(id);
                    for (from, notice) in notice.into_iter().flat_map(|notice| self.saboteur.notice(id, notice)) {
                        trace!(
                            stage,
                            "leader hears {} {:?}: {:.150}",
                            notice.host,
                            notice.session,
                            format!("{:?}", notice.news)
                        );
                        leader.handle_notice(from, notice);
                    }
                }
                Input::Call(id, asked) => self.answers.push((id, asked.put_to(leader))),
                Input::Feed(after, events) => {
                    leader.feed_rules(after, &events);
                    self.reading.remove(&after);
                }
            }
        }
        self.busy = self.leader.at(now).work([1, 3, 64, 64][stage.rng.usize(..4)]);
        for mut transition in self.leader.take_transitions() {
            assert!(transition.writes.len() <= MAX_WRITES, "a transition has {} writes", transition.writes.len());
            self.saboteur.transition(&mut transition);
            self.decided.push_back(transition);
        }
    }

    fn begin_commit(&mut self, stage: &mut Stage, transitions: Vec<Transition>) {
        let (mut head, mut writes, mut directives) = Default::default();
        for transition in transitions {
            head = transition.head;
            Vec::extend(&mut writes, transition.writes);
            Vec::extend(&mut directives, transition.directives);
        }
        if writes.is_empty() && self.established {
            return self.direct(stage, directives);
        }
        let transaction = Rc::new(Transaction { guards: (self.key, self.commits), head, writes });
        self.commit = Some(Commit { transaction, directives, began: stage.now, tries: 0, due: stage.now });
    }

    fn direct(&mut self, stage: &mut Stage, directives: Vec<(ControllerId, Directive)>) {
        for (to, directive) in directives {
            if let Some(end) = self.routes.get(&to) {
                let Directive { host, session, verdict } = &directive;
                trace!(stage, "leader tells {host} {session:?}: {:.170}", format!("{verdict:?}"));
                stage.send(*end, Packet::Directive(directive));
            }
        }
    }

    fn drop_link(&mut self, stage: &mut Stage, end: End) {
        self.links.remove(&end);
        stage.close(end, Closing::retry("the link is stale"));
    }
}

pub(super) fn config(stage: &mut Stage, me: ControllerId) -> Config {
    Config { me, lease: span(stage.setup.lease), retain: RETAIN, seed: stage.rng.u64(..) }
}

fn standing(membership: &Membership) -> BTreeMap<ControllerId, Duration> {
    membership.registrations.keys().map(|id| (*id, span(TTL))).collect()
}
