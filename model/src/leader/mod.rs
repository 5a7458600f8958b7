//! The leader's state machine: the one place where anything is decided.
//!
//! Its driver makes each call inside [`Leader::contain`], lets [`Leader::work`] catch up, commits what
//! [`Leader::take_transitions`] returns, and only then sends directives and replies. If a commit fails, the driver
//! throws the whole machine away.

mod access;
mod agenda;
mod attempts;
mod cancel;
pub mod cost;
mod emit;
mod explain;
mod features;
mod finished;
mod hosts;
mod launch;
mod leases;
mod load;
mod locks;
mod notes;
mod outbox;
mod placement;
mod quarantine;
mod queue;
mod reactions;
mod reboots;
mod repeats;
mod restore;
mod rules;
mod runs;
mod schedules;
mod secrets;
mod strays;
mod submit;
mod survey;
#[cfg(test)]
mod testing;
mod timers;
mod users;
mod views;
mod work;
mod write_off;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub use access::Enrolment;
pub use cancel::Cancel;
pub use emit::Emission;
pub use finished::Backlog;
pub use leases::Member;
pub use notes::{Interval, Note, Tracer};
pub use outbox::Transition;
pub use quarantine::{Culprit, Fault};
pub use submit::{Submission, Submitted};
pub use survey::{Survey, Tally};
pub use users::{FOUNDER, NewUser};

use crate::features::Feature;
use crate::link::{HostEvent, HostMessage};
use crate::records::{EnabledFeatures, Head, Write};
use crate::template::Meter;
use crate::{ControllerId, HostName, Moment, Now, RunId};

/// A change between the two clocks that counts as a step of the wall clock.
const CLOCK_STEP_MS: u64 = 1_000;

/// What the leader's controller was started with.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The leader's own registration.
    pub me: ControllerId,
    pub lease: Duration,
    pub retain: Duration,
    /// Seeds run ids and retry jitter.
    pub seed: u64,
    /// The bytes that a write takes in a commit, as the store counts them.
    pub measure: fn(Write) -> usize,
    /// What this build knows.
    pub features: &'static [Feature],
    /// Keep leases and serve reads, cancels and removals, but advance no run, rule or schedule.
    pub safe_mode: bool,
}

/// The live state of the cluster.
pub struct Leader {
    config: Config,
    /// On the cluster's steady clock, which is the driver's plus `offset`.
    now: Now,
    offset: i64,
    /// The wall clock less the steady one, when deadlines by the calendar were last worked out.
    skew: i64,
    /// The end of the latest time in which no attach could have been committed.
    calm_since: Moment,
    rng: fastrand::Rng,
    out: outbox::Outbox,
    timers: timers::Timers,
    peers: BTreeMap<ControllerId, leases::Peer>,
    /// The controllers whose hosts are being sent their orders again, each with the last host that has been.
    relinks: BTreeMap<ControllerId, Option<HostName>>,
    hosts: BTreeMap<HostName, hosts::HostEntry>,
    runs: BTreeMap<RunId, runs::LiveRun>,
    agenda: agenda::Agenda,
    /// The last round ended early, to commit before a heavy task.
    has_deferred: bool,
    queue: queue::Queue,
    locks: locks::Locks,
    run_locks: locks::Locks,
    strays: strays::Strays,
    finished: finished::Finished,
    intake: submit::Intake,
    access: access::Access,
    users: BTreeMap<String, users::UserEntry>,
    secrets: BTreeMap<String, secrets::SecretEntry>,
    schedules: BTreeMap<String, schedules::Ticker>,
    rules: BTreeMap<String, reactions::Reactor>,
    tracer: Option<Tracer>,
    /// The [cost] of the work that has been done, but for what the outbox counts.
    meter: Meter,
    enabled: EnabledFeatures,
    /// The head with which this term begins.
    opening: Head,
    working_for: Option<Culprit>,
    fault: Option<Fault>,
    /// The rules, schedules and hosts whose definitions or attaches this leader no longer touches, after a fault.
    isolated: BTreeSet<Culprit>,
}

impl Leader {
    /// Sets the time for the next input.
    pub fn at(&mut self, now: Now) -> &mut Leader {
        self.seal();
        let steady = Moment(now.steady.0.saturating_add_signed(self.offset)).max(self.now.steady);
        self.now = Now { steady, wall: now.wall };
        let skew = now.wall.0 - steady.0 as i64;
        if skew.abs_diff(self.skew) >= CLOCK_STEP_MS {
            self.skew = skew;
            self.recheck_windows();
            self.rearm_schedules();
        }
        self
    }

    pub fn handle_notice(&mut self, from: ControllerId, HostMessage { host, session, event }: HostMessage) {
        self.on_behalf_of(Culprit::Host(host.clone()), |leader| match event {
            HostEvent::Attach { key, hello } => leader.attach(from, session, host, &key, *hello),
            _ if !leader.holds_epoch(from, session, &host) => leader.dismiss(from, session, host),
            HostEvent::Detached => leader.detach(&host),
            HostEvent::Silent => leader.silence(&host),
            HostEvent::Report(report) => leader.report(&host, *report),
        });
        self.seal();
    }

    /// Until now, this process or its store was not answering, so hosts could not have attached.
    pub fn handle_stall(&mut self) {
        self.calm_since = self.now.steady;
    }

    /// What has been decided, in order. Any prefix leaves the store consistent.
    pub fn take_transitions(&mut self) -> Vec<Transition> {
        self.seal();
        self.out.take()
    }

    fn seal(&mut self) {
        self.out.seal(self.now);
    }
}
