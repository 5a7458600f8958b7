//! A stand-in for etcd and the archive: leases, the leader key, and guarded transactions.
//!
//! What it is given has been through the controller's own packing, encoding and limits.

use std::collections::BTreeMap;
use std::rc::Rc;

use leasehand_controller::store::Op;
use leasehand_controller::{Transaction as Packed, layout};
use leasehand_model::leader::Transition;
use leasehand_model::records::{Head, Key, Record};
use leasehand_model::run::Execution;
use leasehand_model::{ControllerId, Event, JobKey, Moment, RunId};
use leasehand_proto::v1;

use super::context::{SimContext, SimEvent};
use super::network::Node;
use super::{Ms, SECOND, TTL};
use crate::history::Logged;

#[derive(Clone)]
pub(super) enum Request {
    /// Grants a lease and registers under it, then answers as `Confirm` does.
    Register(ControllerId, Moment),
    /// Renews the lease and reads the registration. The moment of sending is echoed.
    Confirm(ControllerId, Moment),
    Campaign(ControllerId),
    /// Deletes the leader key, if it is still the one that was made at this revision.
    Resign(u64),
    Commit(Rc<Transaction>),
    /// Reads all records again, for the leader with these guards.
    Load((u64, u64)),
}

pub(super) struct Transaction {
    /// Its guards: the leader key's create revision, and how many commits came before.
    pub preconditions: (u64, u64),
    pub ops: Vec<Op>,
}

pub(super) enum Reply {
    Confirmed { id: ControllerId, sent: Moment, registered: bool, membership: Membership },
    Watched(Membership),
    Won { membership: Membership, head: Head, commits: u64, records: Vec<Record> },
    Committed { preconditions: (u64, u64), done: bool },
    Loaded { preconditions: (u64, u64), head: Head, records: Vec<Record> },
}

/// What controllers watch.
#[derive(Clone, Default)]
pub(super) struct Membership {
    pub revision: u64,
    /// Each registration, and the controller that made it.
    pub registrations: BTreeMap<ControllerId, usize>,
    /// The leader key's holder and create revision.
    pub leader: Option<(ControllerId, u64)>,
}

#[derive(Default)]
pub(super) struct Store {
    pub membership: Membership,
    pub head: Head,
    pub records: BTreeMap<Key, Record>,
    /// Where the real layout puts each of them.
    places: BTreeMap<String, Key>,
    pub archived_runs: BTreeMap<RunId, Execution>,
    pub archived_events: BTreeMap<u64, Event>,
    /// It has no quorum until then.
    pub down_until: Ms,
    /// Until then requests are lost, late or unanswered.
    pub shaky_until: Ms,
    commits: u64,
    expiries: BTreeMap<ControllerId, Ms>,
}

impl SimContext {
    pub fn ask_store(&mut self, from: usize, request: Request) {
        if self.network.cut_until(self.now, Node::Controller(from), Node::Store).is_none() {
            let delay = self.latency();
            self.after(delay, SimEvent::ToStore(from, request));
        }
    }

    fn answer_controller(&mut self, to: usize, reply: Reply) {
        if self.network.cut_until(self.now, Node::Store, Node::Controller(to)).is_none() {
            let delay = self.latency();
            self.after(delay, SimEvent::FromStore(to, reply));
        }
    }
}

impl Store {
    pub fn handle(&mut self, ctx: &mut SimContext, from: usize, request: Request) {
        let (down, shaky) = (ctx.now < self.down_until, ctx.now < self.shaky_until);
        if down || (shaky && ctx.rng.bool()) {
            if ctx.rng.bool() {
                let late = self.down_until.saturating_sub(ctx.now) + ctx.rng.u64(..4 * SECOND);
                ctx.after(late, SimEvent::ToStore(from, request));
            }
        } else if let Some(reply) = self.serve(ctx, from, request).filter(|_| !shaky || ctx.rng.bool()) {
            ctx.answer_controller(from, reply);
        }
    }

    /// Expires leases. None does without a quorum, and all begin afresh when it returns.
    pub fn wake(&mut self, ctx: &mut SimContext) {
        self.expiries.values_mut().for_each(|expiry| *expiry = (self.down_until + TTL).max(*expiry));
        let now = ctx.now;
        for (id, _) in self.expiries.clone().into_iter().filter(|(_, expiry)| *expiry <= now) {
            self.revoke(ctx, id);
        }
        if let Some(next) = self.expiries.values().min() {
            ctx.alarm(Node::Store, *next);
        }
    }

    pub fn revoke(&mut self, ctx: &mut SimContext, id: ControllerId) {
        self.expiries.remove(&id);
        self.membership.leader.take_if(|(leader, _)| *leader == id);
        self.membership.registrations.remove(&id);
        self.announce(ctx);
    }

    /// Commits transitions outside any term.
    pub fn apply_all(&mut self, ctx: &mut SimContext, transitions: Vec<Transition>) {
        Packed::pack(transitions).for_each(|transaction| self.apply(ctx, &transaction.into_ops()));
    }

    pub fn replace(&mut self, records: BTreeMap<Key, Record>) {
        self.places = records.keys().map(|key| (layout::key(key), key.clone())).collect();
        self.records = records;
    }

    /// What a leader starts from, in the order in which it reads the store.
    pub fn load(&self) -> Vec<Record> {
        let in_folder = |folder| {
            let prefix = format!("{}{folder}/", layout::ROOT);
            self.places.range(prefix.clone()..).take_while(move |(place, _)| place.starts_with(&prefix))
        };
        layout::LIVE.into_iter().flat_map(in_folder).map(|(_, key)| self.records[key].clone()).collect()
    }

    fn apply(&mut self, ctx: &mut SimContext, ops: &[Op]) {
        self.commits += 1;
        for op in ops {
            match op {
                Op::Put { key, value, .. } if key == layout::HEAD => {
                    self.head = layout::decode::<v1::Head, _>(key, value).expect("the head can be read");
                }
                Op::Put { key, value, .. } => {
                    let record: Record = layout::decode::<v1::Record, _>(key, value).expect("the record can be read");
                    if let Record::Event(event) = &record {
                        trace!(ctx, "event {} {}", event.tag, (**event).clone().with_data().data);
                        ctx.history.log.push(Logged { at: ctx.time(), event: (**event).clone() });
                    }
                    self.places.insert(key.clone(), record.key());
                    self.records.insert(record.key(), record);
                }
                Op::Delete(place) => {
                    self.places.remove(place).and_then(|key| self.records.remove(&key));
                    let mut registered = self.membership.registrations.keys().copied();
                    if let Some(id) = registered.find(|id| layout::registration(*id) == *place) {
                        self.revoke(ctx, id);
                    }
                }
                Op::DeleteSpan(span) => {
                    for (_, key) in self.places.extract_if(span.start.clone()..span.end.clone(), |_, _| true) {
                        self.records.remove(&key);
                    }
                }
            }
        }
    }

    /// A run that is in the store or the archive.
    pub fn execution(&self, run: RunId) -> Option<Execution> {
        let own = [Key::Run(run), Key::Progress(run)].map(|key| self.records.get(&key));
        let jobs =
            self.records.range(Key::Job(run, JobKey::default())..).take_while(|(key, _)| run_of(key) == Some(run));
        let parts =
            self.records.range(Key::RunPart(run, String::new())..).take_while(|(key, _)| run_of(key) == Some(run));
        let jobs = jobs.filter(|(key, _)| matches!(key, Key::Job(..))).chain(parts);
        let records = own.into_iter().flatten().chain(jobs.map(|(_, record)| record));
        Execution::gather(records.cloned()).pop().or_else(|| self.archived_runs.get(&run).cloned())
    }

    /// The first event after this one, in the store or the archive.
    pub fn event_after(&self, seq: u64) -> Option<&Event> {
        let stored = match self.records.range(Key::Event(seq + 1)..).next() {
            Some((_, Record::Event(event))) => Some(&**event),
            _ => None,
        };
        let archived = self.archived_events.range(seq + 1..).next().map(|(_, event)| event);
        stored.into_iter().chain(archived).min_by_key(|event| event.seq)
    }

    fn serve(&mut self, ctx: &mut SimContext, from: usize, request: Request) -> Option<Reply> {
        match request {
            Request::Register(id, sent) => {
                self.membership.registrations.insert(id, from);
                self.announce(ctx);
                self.serve(ctx, from, Request::Confirm(id, sent))
            }
            Request::Confirm(id, sent) => {
                let registered = self.membership.registrations.contains_key(&id);
                if registered {
                    // etcd looks for expired leases twice a second.
                    let expiry = (ctx.now + TTL).next_multiple_of(500);
                    self.expiries.insert(id, expiry);
                    ctx.alarm(Node::Store, expiry);
                }
                Some(Reply::Confirmed { id, sent, registered, membership: self.membership.clone() })
            }
            Request::Campaign(id) => {
                if self.membership.leader.is_some() || !self.membership.registrations.contains_key(&id) {
                    return None;
                }
                self.membership.leader = Some((id, self.membership.revision + 1));
                self.announce(ctx);
                let Store { head, commits, .. } = *self;
                Some(Reply::Won { membership: self.membership.clone(), head, commits, records: self.load() })
            }
            Request::Load(preconditions) => {
                Some(Reply::Loaded { preconditions, head: self.head, records: self.load() })
            }
            Request::Resign(key) => {
                self.membership.leader.take_if(|(_, made)| *made == key)?;
                self.announce(ctx);
                None
            }
            Request::Commit(transaction) => {
                let preconditions @ (key, commits) = transaction.preconditions;
                let leads = self.membership.leader.is_some_and(|(_, made)| made == key);
                // A repeat finds that the first copy has landed, as reading the head would show.
                let done = leads && (commits..=commits + 1).contains(&self.commits);
                if done && commits == self.commits {
                    self.apply(ctx, &transaction.ops);
                }
                Some(Reply::Committed { preconditions, done })
            }
        }
    }

    fn announce(&mut self, ctx: &mut SimContext) {
        self.membership.revision += 1;
        trace!(ctx, "store: {:?}, led by {:?}", self.membership.registrations, self.membership.leader);
        for controller in 0..ctx.setup.controllers {
            ctx.answer_controller(controller, Reply::Watched(self.membership.clone()));
        }
    }
}

fn run_of(key: &Key) -> Option<RunId> {
    match key {
        Key::Run(run) | Key::Progress(run) | Key::Job(run, _) | Key::RunPart(run, _) => Some(*run),
        _ => None,
    }
}
