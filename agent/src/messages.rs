//! What agent and supervisor tell each other, over their socket and through the journal.
//!
//! An upgraded agent adopts older supervisors, so fields are only ever added. Each message holds the sender's whole
//! state: a later one stands for any that were skipped, and a new connection needs no history.

use std::time::Duration;

use bytes::Bytes;
use leasehand_model::agent::Lease;
use leasehand_model::link::{Start, Task};
use leasehand_model::{Ending, Moment, Outcome, Stream, limits};
use leasehand_proto::{Wire, v1};
use prost::Message;

use crate::clock::NEVER;
use crate::process_tree::Process;

/// The streams, in the order of every per-stream array.
pub const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

/// A new supervisor's task. It comes in a memory file, so that variables and secrets reach neither argv nor the disk.
#[derive(Clone, PartialEq, Message)]
pub struct Assignment {
    #[prost(message, required, tag = "1")]
    pub start: v1::Start,
    #[prost(message, required, tag = "2")]
    pub spec: AttemptSpec,
    #[prost(message, required, tag = "3")]
    pub lease: LeaseStamp,
    /// The journal entry's directory.
    #[prost(bytes = "vec", tag = "4")]
    pub home: Vec<u8>,
    /// Where the entry overflows to, or empty.
    #[prost(bytes = "vec", tag = "5")]
    pub reserve: Vec<u8>,
    /// The limit on open files that the agent was started with, before it raised its own.
    #[prost(uint64, optional, tag = "6")]
    pub open_files: Option<u64>,
}

/// What any agent must know to look after an attempt. It is journalled before the spawn.
#[derive(Clone, PartialEq, Message)]
pub struct AttemptSpec {
    #[prost(string, tag = "1")]
    pub boot: String,
    #[prost(string, tag = "2")]
    pub directory: String,
    /// The random name of the job's `LEASEHAND_OUTPUT` file. It also marks the environment of the job's processes.
    #[prost(string, tag = "3")]
    pub marker: String,
    #[prost(bool, tag = "4")]
    pub guarded: bool,
    #[prost(uint64, tag = "5")]
    pub lost_after_ms: u64,
    #[prost(uint64, tag = "6")]
    pub grace_ms: u64,
    #[prost(uint64, optional, tag = "7")]
    pub times_out_at: Option<u64>,
    #[prost(uint64, tag = "8")]
    pub spool_limit: u64,
    /// Its streams pass through the agent process that started it, and cannot be taken over.
    #[prost(bool, tag = "9")]
    pub ssh: bool,
    /// The attempt's id. Entries' directories are reused, so after a crash one can have a new attempt's name and an old
    /// attempt's record. Recovery compares the two, and drops the entry if they differ.
    #[prost(string, tag = "10")]
    pub attempt: String,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct LeaseStamp {
    #[prost(uint64, tag = "1")]
    from: u64,
    #[prost(uint64, tag = "2")]
    length_ms: u64,
}

/// From the agent.
#[derive(Clone, PartialEq, Message)]
pub struct Orders {
    #[prost(message, optional, tag = "1")]
    pub lease: Option<LeaseStamp>,
    /// End the tree, and report this `v1::Ending`.
    #[prost(int32, optional, tag = "2")]
    pub kill: Option<i32>,
    /// For each stream, the offset below which the spool is no longer needed.
    #[prost(uint64, repeated, tag = "3")]
    pub stored: Vec<u64>,
}

/// From the supervisor: at once on a new connection, as output comes, and at the end.
#[derive(Clone, PartialEq, Message)]
pub struct AttemptStatus {
    #[prost(message, required, tag = "1")]
    pub lease: LeaseStamp,
    #[prost(message, repeated, tag = "2")]
    pub streams: Vec<StreamProgress>,
    /// The result, but for its extents.
    #[prost(message, optional, tag = "3")]
    pub outcome: Option<v1::Outcome>,
}

/// How far one stream has come.
#[derive(Clone, PartialEq, Message)]
pub struct StreamProgress {
    /// Bytes that the job wrote.
    #[prost(uint64, tag = "1")]
    pub size: u64,
    /// The offset just past the last byte in the spool. Bytes from there to `size` are being dropped.
    #[prost(uint64, tag = "2")]
    pub spooled: u64,
    /// Bytes in the holes below `spooled`.
    #[prost(uint64, tag = "3")]
    pub holes: u64,
    /// The last bytes, spooled or not.
    #[prost(bytes = "bytes", tag = "4")]
    pub tail: Bytes,
    /// When the job last wrote, or else started.
    #[prost(uint64, tag = "5")]
    pub wrote_at: u64,
}

/// A journal entry. It is appended in parts, each with one field.
#[derive(Clone, PartialEq, Message)]
pub struct Record {
    #[prost(message, optional, tag = "1")]
    pub spec: Option<AttemptSpec>,
    /// Written before the job's program can run.
    #[prost(message, optional, tag = "2")]
    pub processes: Option<JobProcesses>,
    #[prost(message, optional, tag = "3")]
    pub end: Option<AttemptStatus>,
}

/// The job's supervisor and main process, by which the agent finds the job if the supervisor dies.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct JobProcesses {
    #[prost(message, required, tag = "1")]
    pub supervisor: Process,
    #[prost(message, required, tag = "2")]
    pub main: Process,
}

impl AttemptSpec {
    /// The part of the spec that follows from the start order alone.
    pub fn of(start: &Start, now: Moment) -> AttemptSpec {
        AttemptSpec {
            attempt: start.attempt.to_string(),
            guarded: start.guarded,
            ssh: matches!(start.task, Some(Task::Ssh(_))),
            lost_after_ms: start.lost_after.to_wire(),
            grace_ms: start.grace.to_wire(),
            times_out_at: start.timeout.map(|timeout| (now + timeout).0),
            ..AttemptSpec::default()
        }
    }

    /// When the job must be sent TERM, unless the lease is extended first.
    pub fn expiry(&self, lease: Lease) -> Moment {
        if self.guarded { lease.deadline(Duration::from_millis(self.lost_after_ms)) } else { NEVER }
    }

    pub fn timeout(&self) -> Moment {
        self.times_out_at.map_or(NEVER, Moment)
    }

    /// When to send KILL after a TERM sent `now`. The leader frees a guarded job's locks one grace after its lease
    /// expires, whenever TERM was sent. So a late TERM gets a shorter grace, or the job would outlive its locks.
    pub fn end_of_grace(&self, now: Moment, lease: Lease) -> Moment {
        now.min(self.expiry(lease)) + Duration::from_millis(self.grace_ms)
    }
}

impl AttemptStatus {
    /// The last status of an attempt that has no output, or whose output is added afterwards.
    pub fn ended(ending: Ending, ran: bool, detail: &str) -> AttemptStatus {
        let mut outcome = Outcome::default();
        outcome.ending = ending;
        outcome.ran = ran;
        outcome.detail = detail[..detail.floor_char_boundary(limits::MAX_DETAIL_BYTES)].into();
        AttemptStatus { outcome: outcome.to_wire(), ..AttemptStatus::default() }
    }
}

impl StreamProgress {
    pub fn tail_start(&self) -> u64 {
        self.size.saturating_sub(self.tail.len() as u64)
    }

    /// Bytes that are neither in the spool nor in the tail.
    pub fn dropped(&self) -> u64 {
        self.holes + self.tail_start().saturating_sub(self.spooled)
    }
}

impl From<Lease> for LeaseStamp {
    fn from(lease: Lease) -> LeaseStamp {
        LeaseStamp { from: lease.from.0, length_ms: lease.length.to_wire() }
    }
}

impl From<LeaseStamp> for Lease {
    fn from(stamp: LeaseStamp) -> Lease {
        Lease { from: Moment(stamp.from), length: Duration::from_millis(stamp.length_ms) }
    }
}
