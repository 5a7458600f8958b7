//! The leader's state machine: the one place where anything is decided.
//!
//! Its driver calls [`Leader::at`] and one input, lets [`Leader::work`] catch up, commits what
//! [`Leader::take_transitions`] returns, and only then sends directives and replies. If a commit fails, the driver
//! throws the whole machine away. This file only routes; each module beside it owns one piece of the state.

mod access;
mod attempts;
mod cancel;
mod emit;
mod explain;
mod finished;
mod hosts;
mod launch;
mod leases;
mod load;
mod locks;
mod notes;
mod outbox;
mod placement;
mod queue;
mod reactions;
mod reboots;
mod repeats;
mod rules;
mod runs;
mod schedules;
mod secrets;
mod strays;
mod submit;
mod survey;
mod timers;
mod users;
mod views;

use std::collections::BTreeMap;
use std::time::Duration;

pub use access::Enrolment;
pub use cancel::Cancel;
pub use emit::Emission;
pub use finished::Backlog;
pub use notes::{Interval, Note, Tracer};
pub use outbox::Transition;
pub use submit::{Submission, Submitted};
pub use survey::{Survey, Tally};
pub use users::{FOUNDER, NewUser};

use self::timers::Timer;
use crate::link::{News, Notice};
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
    hosts: BTreeMap<HostName, hosts::HostEntry>,
    runs: BTreeMap<RunId, runs::LiveRun>,
    agenda: runs::Agenda,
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
    /// The work that templates have done.
    meter: Meter,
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

    pub fn handle_notice(&mut self, from: ControllerId, Notice { host, session, news }: Notice) {
        match news {
            News::Attach { key, hello } => self.attach(from, session, host, &key, *hello),
            _ if !self.holds_epoch(from, session, &host) => self.dismiss(from, session, host),
            News::Detached => self.detach(&host),
            News::Silent => self.silence(&host),
            News::Report(report) => self.report(&host, *report),
        }
        self.seal();
    }

    /// Until now, this process or its store was not answering, so hosts could not have attached.
    pub fn handle_stall(&mut self) {
        self.calm_since = self.now.steady;
    }

    /// Does at most `budget` pieces of due work, so that a wide change yields to inputs. True if more is due.
    pub fn work(&mut self, budget: usize) -> bool {
        for _ in 0..budget {
            if let Some(timer) = self.timers.pop_due(self.now.steady) {
                self.fire(timer);
            } else if let Some(run) = self.agenda.pop() {
                self.advance(run);
            } else if let Some((ticket, wakers)) = self.queue.pop_ready() {
                self.place(ticket);
                wakers.iter().for_each(|host| self.wake_host(host));
            } else {
                return false;
            }
            self.seal();
        }
        true
    }

    /// When `work` is next due, on the driver's clock.
    pub fn next_deadline(&self) -> Option<Moment> {
        self.timers.earliest().map(|due| Moment(due.0.saturating_add_signed(-self.offset)))
    }

    /// What has been decided, in order. Any prefix leaves the store consistent.
    pub fn take_transitions(&mut self) -> Vec<Transition> {
        self.seal();
        self.out.take()
    }

    fn fire(&mut self, timer: Timer) {
        match timer {
            Timer::Peer(peer) => self.evict(peer),
            Timer::Verdict(host) => self.declare_offline(&host),
            Timer::Rival(host) => self.forget_rival(&host),
            Timer::Ephemeral(host) => self.remove_host(&host, "system"),
            Timer::Lose(attempt) => self.lose_to_silence(attempt),
            Timer::Stray(attempt) => self.release_stray(attempt),
            Timer::Run(run) => self.agenda.push(run),
            Timer::Job(run, job) => self.queue.wake_job(run, job),
            Timer::Schedule(name) => self.tick(&name),
            Timer::Rule(name) => self.react(&name),
            Timer::Reboot(attempt) => self.give_up_reboot(attempt),
            Timer::Token(id) => self.drop_token(&id),
            Timer::User(name) => self.age_user(&name),
            Timer::Key(key) => self.drop_key(&key),
            Timer::Requests(first) => self.drop_requests(first),
        }
    }

    fn seal(&mut self) {
        self.out.seal(self.now);
    }
}
