//! Where each record lives in the store, and how it is encoded.

use bytes::Bytes;
use leasehand_model::records::{Head, Key, Record, Write};
use leasehand_model::{ControllerId, RunId};
use leasehand_proto::{Wire, v1};
use prost::Message;

use crate::store::{Item, Op, Span, StoreError};

/// The version of everything stored, in the store and in blobs. It is also in [`ROOT`]. The first use of a
/// [feature](leasehand_model::features) raises that of the store alone.
pub const FORMAT: u32 = leasehand_model::features::BASE_FORMAT;

/// Outside [`ROOT`], so that any version finds it and can refuse a newer format.
pub const MARKER: &str = "/leasehand/marker";
pub const ROOT: &str = "/leasehand/v1/";
pub const HEAD: &str = "/leasehand/v1/head";
/// Holds the leased keys, so that one watch sees both registrations and the leader.
pub const MEMBERS: &str = "/leasehand/v1/members/";
pub const LEADER: &str = "/leasehand/v1/members/leader";
/// Says why nobody may lead. Only a restore removes it.
pub const HALTED: &str = "/leasehand/v1/members/halted";
pub const RUNS: &str = "/leasehand/v1/runs/";
pub const EVENTS: &str = "/leasehand/v1/events/";
pub const LATE: &str = "/leasehand/v1/late/";
pub const HOSTS: &str = "/leasehand/v1/hosts/";
pub const USERS: &str = "/leasehand/v1/users/";

/// The blob store's folder for each attempt's output, by run.
pub const OUTPUT: &str = "output";
/// The blob store's folder for uploaded bytes, by digest.
pub const UPLOADS: &str = "uploads";

/// The folders under [`ROOT`] that a new leader loads: all but events, late results and members.
pub const LIVE: [&str; 13] = [
    "hosts",
    "users",
    "secrets",
    "tokens",
    "strays",
    "last",
    "keys",
    "requests",
    "schedules",
    "cursors",
    "rules",
    "rule-cursors",
    "runs",
];

/// Keys sort as their records do, and a run's own record sorts before its others.
pub fn key(key: &Key) -> String {
    match key {
        Key::Host(name) => format!("{HOSTS}{name}"),
        Key::Run(run) => format!("{}_", run_prefix(*run)),
        Key::Progress(run) => format!("{}progress", run_prefix(*run)),
        Key::Job(run, job) => format!("{}job/{job}", run_prefix(*run)),
        Key::Stray(attempt) => format!("{ROOT}strays/{attempt}"),
        Key::Late(attempt) => format!("{LATE}{attempt}"),
        Key::Event(seq) => format!("{EVENTS}{seq:016x}"),
        Key::Token(id) => format!("{ROOT}tokens/{id}"),
        Key::User(name) => format!("{USERS}{name}"),
        Key::Secret(name) => format!("{ROOT}secrets/{name}"),
        Key::LastRun(user) => format!("{ROOT}last/{user}"),
        Key::Key(hash) => format!("{ROOT}keys/{hash}"),
        Key::Requests(first) => format!("{ROOT}requests/{first}"),
        Key::Schedule(name) => format!("{ROOT}schedules/{name}"),
        Key::Cursor(name) => format!("{ROOT}cursors/{name}"),
        Key::Rule(name) => format!("{ROOT}rules/{name}"),
        Key::RuleCursor(name) => format!("{ROOT}rule-cursors/{name}"),
        // Every release loads this folder, and one that cannot read a record in it does not lead.
        Key::Features => format!("{ROOT}keys/features"),
    }
}

pub fn registration(id: ControllerId) -> String {
    format!("{MEMBERS}{id}")
}

/// Every record of the runs from `first` to `last`.
pub fn runs(first: RunId, last: RunId) -> Span {
    Span { start: run_prefix(first), end: Span::prefix(&run_prefix(last)).end }
}

/// The records of the run with this serial number, whatever the rest of its id.
pub fn run_numbered(number: u64) -> Span {
    Span::prefix(&format!("{RUNS}{number:010x}-"))
}

pub fn events_after(seq: u64) -> Span {
    Span { start: key(&Key::Event(seq.saturating_add(1))), end: Span::prefix(EVENTS).end }
}

pub fn late_results(run: RunId) -> Span {
    Span::prefix(&format!("{LATE}{run}-"))
}

pub fn op(write: Write) -> Op {
    match write {
        Write::Put(record) => Op::Put { key: key(&record.key()), value: encode(record), lease: None },
        Write::Delete(gone) => Op::Delete(key(&gone)),
        Write::DeleteRuns(first, last) => Op::DeleteSpan(runs(first, last)),
        Write::DeleteEvents(through) => {
            Op::DeleteSpan(Span { start: EVENTS.to_owned(), end: events_after(through).start })
        }
        Write::Evict(id) => Op::Delete(registration(id)),
    }
}

/// What a write counts towards the size of a commit.
pub fn size(write: Write) -> usize {
    op(write).size()
}

pub fn put_head(head: Head) -> Op {
    Op::Put { key: HEAD.to_owned(), value: Wire::<v1::Head>::to_wire(head).encode_to_vec().into(), lease: None }
}

pub fn encode(record: Record) -> Bytes {
    Wire::<v1::Record>::to_wire(record).encode_to_vec().into()
}

pub fn record(item: &Item) -> Result<Record, StoreError> {
    decode::<v1::Record, _>(&item.key, &item.value)
}

pub fn head(item: &Item) -> Result<Head, StoreError> {
    decode::<v1::Head, _>(&item.key, &item.value)
}

/// `place` says where the bytes came from. They are copied, so that no record pins the page that held it.
pub fn decode<P: Message + Default, T: Wire<P>>(place: &str, bytes: &[u8]) -> Result<T, StoreError> {
    T::from_wire(message(place, bytes)?).map_err(|error| damaged(place, error))
}

pub fn message<P: Message + Default>(place: &str, bytes: &[u8]) -> Result<P, StoreError> {
    P::decode(bytes).map_err(|error| damaged(place, error))
}

fn damaged(place: &str, error: impl std::fmt::Display) -> StoreError {
    StoreError::Broken(format!("the record at {place} cannot be read: {error}"))
}

fn run_prefix(run: RunId) -> String {
    format!("{RUNS}{:010x}-{run}/", run.number())
}
