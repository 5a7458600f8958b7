//! Where each record lives in the store, and how it is encoded.

use bytes::Bytes;
use leasehand_model::records::{Head, Key, Record, Write, name_bytes};
use leasehand_model::{ControllerId, Event, RunId};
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
pub const ISSUERS: &str = "/leasehand/v1/issuers/";
pub const LOGINS: &str = "/leasehand/v1/logins/";

/// The blob store's folder for each attempt's output, by run.
pub const OUTPUT: &str = "output";
/// The blob store's folder for uploaded bytes, by digest.
pub const UPLOADS: &str = "uploads";

/// Makes [`key`] and [`LIVE`] from one table, so that no record can have a key without a decision on whether a new
/// leader loads it. Each folder under [`ROOT`] lists its kinds of [`Key`], each with the record's name in that folder.
macro_rules! folders {
    (
        loaded_by_leader { $($live:literal { $($live_key:pat => $live_name:expr),+ $(,)? })* }
        read_on_demand { $($other:literal { $($other_key:pat => $other_name:expr),+ $(,)? })* }
    ) => {
        /// The folders under [`ROOT`] that a new leader loads, in the order in which it is given their records.
        pub const LIVE: [&str; [$($live),*].len()] = [$($live),*];

        /// Keys sort as their records do, and a run's own record sorts before its others.
        pub fn key(key: &Key) -> String {
            match key {
                $($($live_key => format!("{ROOT}{}/{}", $live, $live_name),)+)*
                $($($other_key => format!("{ROOT}{}/{}", $other, $other_name),)+)*
            }
        }
    };
}

folders! {
    // Whatever the leader keeps in memory belongs here, or it is gone after the next failover.
    loaded_by_leader {
        "hosts" { Key::Host(name) => name }
        "users" { Key::User(name) => name }
        "issuers" { Key::Issuer(name) => name }
        "logins" { Key::Login(key) => key }
        "secrets" { Key::Secret(name) => name }
        "notifiers" { Key::Notifier(name) => name }
        "notifier-cursors" { Key::NotifierCursor(name) => name }
        "tokens" { Key::Token(id) => id }
        "strays" { Key::LostAttempt(attempt) => attempt }
        "last" { Key::LastRun(user) => user }
        "keys" {
            Key::Key(hash) => hash,
            // Every release loads this folder, and one that cannot read a record in it does not lead.
            Key::Features => "features",
        }
        "requests" { Key::Requests(first) => first }
        "schedules" { Key::Schedule(name) => name }
        "cursors" { Key::Cursor(name) => name }
        "rules" { Key::Rule(name) => name }
        "rule-cursors" { Key::RuleCursor(name) => name }
        "runbooks" { Key::Runbook(name, version) => format_args!("{name}/{version:010}") }
        "runbook-cursors" { Key::RunbookCursor(name) => name }
        "policies" { Key::Policy(name) => name }
        "budgets" { Key::Budget(name) => name }
        "budget-hosts" { Key::FailedHost(budget, host) => format_args!("{budget}/{host}") }
        "runs" {
            Key::Run(run) => format_args!("{}/_", run_folder(*run)),
            Key::Progress(run) => format_args!("{}/progress", run_folder(*run)),
            Key::Job(run, job) => format_args!("{}/job/{job}", run_folder(*run)),
            // Readers rely on the progress coming last.
            Key::RunPart(run, part) => format_args!("{}/part/{part}", run_folder(*run)),
        }
    }
    read_on_demand {
        "late" { Key::Late(attempt) => attempt }
        "events" { Key::Event(seq) => format_args!("{seq:016x}") }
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

/// The events after `seq`, up to `through`. etcd visits every key of a span to serve a page of it, so a reader of a long
/// log asks for no more than it will take.
pub fn events_between(seq: u64, through: u64) -> Span {
    Span { start: events_after(seq).start, end: events_after(through).start }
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
    format!("{RUNS}{}/", run_folder(run))
}

fn run_folder(run: RunId) -> String {
    format!("{:010x}-{run}", run.number())
}

/// About what an event takes in memory, given its size in the store. Its hosts may be compressed there.
pub(crate) fn expanded_size(event: &Event, stored: usize) -> usize {
    stored.max(event.audit.as_ref().map_or(0, |audit| name_bytes(&audit.hosts)))
}

#[cfg(test)]
mod tests {
    use leasehand_model::{AttemptId, JobKey};

    use super::*;

    #[test]
    fn the_prefixes_that_readers_list_are_those_of_the_keys() {
        let (run, job) = (RunId::new(26, 7), JobKey::default());
        let attempt = AttemptId { run, job, number: 1 };
        for (record, expected) in [
            (Key::Host("web-1".parse().unwrap()), format!("{HOSTS}web-1")),
            (Key::User("ann".into()), format!("{USERS}ann")),
            (Key::Issuer("corp".into()), format!("{ISSUERS}corp")),
            (Key::Login("ab".into()), format!("{LOGINS}ab")),
            (Key::Late(attempt), format!("{LATE}{attempt}")),
            (Key::Event(255), format!("{EVENTS}00000000000000ff")),
            (Key::Run(run), format!("{RUNS}000000001a-{run}/_")),
            (Key::Progress(run), format!("{}progress", run_prefix(run))),
            (Key::Job(run, job), format!("{}job/{job}", run_prefix(run))),
        ] {
            assert_eq!(key(&record), expected);
        }
    }
}
