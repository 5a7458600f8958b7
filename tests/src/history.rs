//! What was asked of a cluster, what it said, what its hosts really did, and what was done to it.
//!
//! The simulator and the suite of real processes each fill in a [`History`], and [`crate::check`] judges both alike.
//! Nothing here is a verdict: record what you saw, and leave out what you cannot see.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use leasehand_model::{AttemptId, Chunk, Event, HostName, Job, Rule, Run, RunId, Schedule, Stream, Workflow};

/// Time since the history began, on the observer's one clock.
pub type Time = Duration;

/// One cluster's life, from an empty store until the faults had stopped and every run had had time to end.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub bounds: Bounds,
    /// Every request for a run, answered or not. A run in the log that nobody asked for is a violation.
    pub submissions: Vec<Submission>,
    /// Every schedule that was added.
    pub schedules: Vec<Schedule>,
    /// Every rule that was added. Each names its runs `{{ event.seq }}`, which is how they are matched with events.
    pub rules: Vec<Rule>,
    /// Every acknowledged cancel, one entry per run. Leave out those with `after_batch`, which end no job.
    pub cancels: Vec<Cancellation>,
    /// The whole event log in order, with any events that a restore later undid.
    pub log: Vec<Logged>,
    pub event_readers: Vec<EventReader>,
    /// Runs as they were shown along the way, in order of time.
    pub samples: Vec<View>,
    /// Every run as it was shown at the end.
    pub finals: Vec<View>,
    pub processes: Vec<Process>,
    pub readings: Vec<Reading>,
    pub inspections: Vec<Inspection>,
    /// In any order. They may overlap.
    pub faults: Vec<Fault>,
    pub restores: Vec<Restore>,
    /// The acknowledgements that each host received, in order. They sharpen NoFalseLoss, and only a simulator has them.
    pub renewals: BTreeMap<HostName, Vec<Renewal>>,
    /// The names of the workflows, rules and schedules that were made to harm the cluster. Only these may be quarantined.
    pub hostile: BTreeSet<String>,
    /// Why a controller stopped or stepped down, each time that nothing which was done to it accounts for that.
    pub breakdowns: Vec<String>,
    /// The features that each host's agent knows. One that is not here knows none.
    pub agent_features: BTreeMap<HostName, Vec<String>>,
    /// The start orders that controllers made or passed on. Only a simulator has them.
    pub handlings: Vec<Handling>,
    /// Every notifier that was added, by name.
    pub subscribers: BTreeMap<String, Subscriber>,
}

/// A notifier with the default `from`, and what its receiver took.
#[derive(Clone, Debug, Default)]
pub struct Subscriber {
    /// Its `match`.
    pub tags: Vec<String>,
    /// Whether its `when` is `event.seq is even`. Otherwise it has none.
    pub wants_only_even: bool,
    /// The numbers of the events in the messages that the receiver accepted.
    pub received: BTreeSet<u64>,
    /// It was given time to deal with every event up to this one.
    pub through: u64,
}

/// The settings that the guarantees are stated in.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bounds {
    /// A host's lease.
    pub lease: Duration,
    /// The TTL of a controller's registration, as the store granted it.
    pub ttl: Duration,
    /// The longest that an agent may take to attach once nothing stands in its way: a dial's time-out and a backoff.
    pub reconnect: Duration,
    /// How far the observer's times may be off, and how long a busy machine may keep a process waiting.
    /// It widens every deadline, but never excuses two holders of a lock.
    pub slack: Duration,
}

/// One request for a run, however often its client repeated it.
#[derive(Clone, Debug, Default)]
pub struct Submission {
    /// Its `name` must be its own, since that is how an unanswered request is matched with its run. Only submissions
    /// with the same key share a name, and their workflows are equal.
    pub workflow: Workflow,
    /// The idempotency key, or empty.
    pub key: String,
    /// The run that the answer named. None if it was refused or never answered.
    pub run: Option<RunId>,
}

/// A cancel that was acknowledged.
#[derive(Clone, Copy, Debug)]
pub struct Cancellation {
    pub run: RunId,
    /// When the answer came.
    pub at: Time,
}

/// An entry of the event log.
#[derive(Clone, Debug)]
pub struct Logged {
    /// When it was committed. With all processes on one machine, the event's own `time` is near enough.
    pub at: Time,
    pub event: Event,
}

/// What one reader of the unfiltered log received, over all its reconnections.
#[derive(Clone, Debug, Default)]
pub struct EventReader {
    /// It asked for the events after this one.
    pub after: u64,
    pub events: Vec<Event>,
}

/// A run and its jobs, as a client was shown them.
#[derive(Clone, Debug)]
pub struct View {
    /// When the client asked.
    pub at: Time,
    pub run: Run,
    pub jobs: Vec<Job>,
}

/// One start of a job's program, as the program itself or its machine saw it. A second start is a second entry.
#[derive(Clone, Debug, Default)]
pub struct Process {
    /// The host whose agent started it.
    pub host: HostName,
    /// Its `LEASEHAND_FENCE`, which tells which attempt it is.
    pub fence: u64,
    /// When it was first known to be alive.
    pub started: Time,
    /// When it, or a descendant that should die with it, was last known to be alive. None if one still is.
    pub ended: Option<Time>,
    /// The code that it exited with of its own accord. None if it was killed.
    pub exit_code: Option<i32>,
    /// The last words of its command line, as many as it could see: `"$@"` in a shell.
    pub args: Vec<String>,
    /// Its environment: at least the `LEASEHAND_*` variables, and those that any workflow of the history sets.
    pub env: BTreeMap<String, String>,
}

/// What one reader received of one output stream, over all its reconnections.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub attempt: AttemptId,
    pub stream: Stream,
    /// All that the job wrote, or would have written had it not been killed.
    pub written: Bytes,
    /// The offset that the reader asked for.
    pub from: u64,
    pub chunks: Vec<Chunk>,
    /// The job ran to its end and the reader read to the end, so every byte must be there or be marked as dropped.
    pub whole: bool,
}

/// A search for what attempts left behind, made once all had ended.
#[derive(Clone, Debug, Default)]
pub struct Inspection {
    /// What was searched, such as `the agent of web-1`.
    pub place: String,
    /// Each process, zombie, descriptor, journal entry or lock that should have gone.
    pub leftovers: Vec<String>,
}

/// Something that was done to the cluster.
#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub from: Time,
    /// When it was undone: equal to `from` for an instant, and the history's end if it never was.
    pub until: Time,
}

/// What a [`Fault`] was. A blow that does two things, such as a reboot that also silences its host, is two faults.
#[derive(Clone, Debug, PartialEq)]
pub enum FaultKind {
    /// No controller could hear the host: its agent was dead or frozen, or all its links were cut.
    Silent(HostName),
    /// The host may have been heard, but was hindered: some of its links were cut, or a clone vied for its name.
    Impaired(HostName),
    /// Nothing on the host could act: the whole machine was paused, or a supervisor was frozen or died with its agent.
    Paused(HostName),
    /// The host lost track of attempts, or lost its standing: a reboot, a killed supervisor, a removal, a clone.
    Wrecked(HostName),
    /// One controller was dead, frozen, cut off or had its registration revoked, while others could serve.
    /// NoOrphans counts from its start.
    Controller,
    /// Nothing could be decided: the store had no quorum, was changing its leader or was slow, or no controller led.
    /// NoOrphans counts from its end.
    Outage,
}

/// The store was replaced with a backup, which undid all that happened between the two times.
#[derive(Clone, Copy, Debug)]
pub struct Restore {
    /// When the backup was begun.
    pub backup: Time,
    /// When the restore was done, before any controller used the new store.
    pub at: Time,
}

/// A controller has made an attempt's start order, or passed it on.
#[derive(Clone, Debug)]
pub struct Handling {
    pub attempt: AttemptId,
    /// Whether it did so as the leader, which must know the run's own features too.
    pub leads: bool,
    /// The features that it knows.
    pub features: Vec<String>,
}

/// A welcome or a heartbeat's acknowledgement.
#[derive(Clone, Copy, Debug)]
pub struct Renewal {
    /// When the host sent what was acknowledged.
    pub sent: Time,
    pub received: Time,
}

impl History {
    /// The attempt that was given this fence, once the log is filled in.
    pub fn attempt_with_fence(&self, fence: u64) -> Option<AttemptId> {
        let mut attempts = self.log.iter().filter_map(|logged| logged.event.job.as_ref()?.attempts.last());
        attempts.find(|attempt| attempt.fence == fence).map(|attempt| attempt.id)
    }
}
