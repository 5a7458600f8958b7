//! What every part of the engine needs from the leader: the time, a place for its decisions, and a way to be called
//! again later.

mod clock;
pub mod cost;
mod fault;
mod outbox;
mod ready;
mod sample;
mod timers;

use std::collections::BTreeSet;
use std::time::Duration;

use self::clock::Clock;
pub(crate) use self::fault::Blame;
pub use self::fault::{Culprit, Fault};
use self::outbox::Outbox;
pub use self::outbox::Transition;
pub(crate) use self::ready::{Flow, ReadyQueue, Task};
pub use self::sample::{FinishedSpan, Sample, Tracer};
pub(crate) use self::timers::{Timer, Timers};
use crate::features::Feature;
use crate::link::LeaderMessage;
use crate::records::{Head, Key, Record, Write};
use crate::request::Requester;
use crate::template::Meter;
use crate::{ControllerId, Event, Moment, Now, Refusal, RefusalKind, RunId};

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

/// The services that the leader lends to a part for the length of one call. It is called `cx` everywhere.
///
/// A part that is given `&LeaderContext` can only read, and count its cost. One that is given `&mut LeaderContext` can
/// also write records, send messages, set timers and queue tasks. Writes and messages gather in the open transition,
/// which the store takes whole or not at all, and which the leader closes after each input, task and timer. A change to
/// many things calls [`LeaderContext::seal`] after each one, because a transition has a size limit.
pub(crate) struct LeaderContext {
    pub config: Config,
    pub timers: Timers,
    pub ready: ReadyQueue,
    /// The [cost] of the work that has been done, apart from writes and messages.
    pub meter: Meter,
    pub rng: fastrand::Rng,
    pub tracer: Option<Tracer>,
    /// The rules, schedules and hosts whose definitions or attaches this leader no longer touches, after a fault.
    pub quarantined: BTreeSet<Culprit>,
    /// The caller whose request or question is being served.
    pub requester: Requester,
    clock: Clock,
    outbox: Outbox,
    working_for: Option<Culprit>,
}

impl LeaderContext {
    /// Continues the cluster's clock and counters from `head`.
    pub fn new(config: Config, now: Now, head: Head) -> LeaderContext {
        let clock = Clock::continue_from(&head, now);
        let head = Head { steady: clock.now().steady, wall: now.wall, ..head };
        LeaderContext {
            config,
            timers: Timers::default(),
            ready: ReadyQueue::default(),
            meter: Meter::default(),
            rng: fastrand::Rng::with_seed(config.seed),
            tracer: None,
            quarantined: BTreeSet::new(),
            requester: Requester::default(),
            clock,
            outbox: Outbox::new(head, config.measure),
            working_for: None,
        }
    }

    /// Takes over what outlasts a reload within one term: the clock, the randomness and what is in quarantine.
    pub fn inherit(&mut self, earlier: &LeaderContext) {
        self.clock = earlier.clock;
        self.rng = earlier.rng.clone();
        self.tracer = earlier.tracer;
        self.quarantined = earlier.quarantined.clone();
    }

    /// The time of the current call. Its steady part is on the cluster's clock, and not on the driver's.
    pub fn now(&self) -> Now {
        self.clock.now()
    }

    /// Moves the clock to the driver's time. True if the wall clock has stepped, which outdates deadlines by the calendar.
    pub fn set_time(&mut self, now: Now) -> bool {
        self.seal();
        self.clock.set(now)
    }

    /// When the next timer or rest ends, on the driver's clock.
    pub fn next_deadline(&self) -> Option<Moment> {
        let due = self.timers.earliest().into_iter().chain(self.ready.next_deadline()).min();
        due.map(|due| self.clock.on_drivers_clock(due))
    }

    /// The cluster's counters, with all that has been decided so far.
    pub fn head(&self) -> &Head {
        &self.outbox.head
    }

    pub fn head_mut(&mut self) -> &mut Head {
        &mut self.outbox.head
    }

    /// The id for a new run.
    pub fn next_run_id(&mut self) -> RunId {
        RunId::new(self.outbox.head.count_run(&mut self.rng), self.rng.u32(..))
    }

    pub fn put(&mut self, record: Record) {
        self.outbox.put(record);
    }

    pub fn delete(&mut self, key: Key) {
        self.outbox.delete(key);
    }

    pub fn write(&mut self, write: Write) {
        self.outbox.write(write);
    }

    /// Adds an event to the log, with the next number and the current time.
    pub fn event(&mut self, mut event: Event) {
        if let Some(address) = self.requester.address.filter(|_| event.is_audited()) {
            event.audit.get_or_insert_default().address = address.to_string();
        }
        self.outbox.event(self.clock.now(), event);
    }

    /// Sends a message to a gateway, once the open transition is committed.
    pub fn send(&mut self, to: ControllerId, message: LeaderMessage) {
        self.outbox.send(to, message);
    }

    /// Reports something to the metrics, once the open transition is committed. That must have a write.
    pub fn sample(&mut self, sample: Sample) {
        self.outbox.sample(sample);
    }

    /// Closes the open transition. The store must be consistent here, since a leader may die before the next.
    pub fn seal(&mut self) {
        self.outbox.seal(self.clock.now());
    }

    pub fn take_transitions(&mut self) -> Vec<Transition> {
        self.seal();
        self.outbox.take()
    }

    /// Drops the transition that a panic has left unfinished, and says whom the leader was working for.
    pub fn abandon_work(&mut self) -> Option<Culprit> {
        self.outbox.discard_open();
        self.working_for.take()
    }

    /// What has been spent since the last call.
    pub fn take_cost(&mut self) -> u64 {
        self.meter.take() + self.outbox.take_cost()
    }

    /// Refuses what would start or define work, whose templates could be what brought the cluster down.
    pub fn check_not_safe_mode(&self) -> Result<(), Refusal> {
        let reason = "the leader is in safe mode, and takes no new work; restart it without --safe-mode";
        if self.config.safe_mode { Err(Refusal::new(RefusalKind::Full, reason)) } else { Ok(()) }
    }
}

#[cfg(test)]
impl Config {
    /// The real encoding is in a crate above this one, so every write counts as small.
    pub(crate) fn for_tests() -> Config {
        let (lease, retain) = (Duration::from_secs(10), Duration::from_secs(3_600));
        Config { me: ControllerId(1), lease, retain, seed: 0, measure: |_| 100, features: &[], safe_mode: false }
    }
}

#[cfg(test)]
impl LeaderContext {
    pub fn for_tests() -> LeaderContext {
        LeaderContext::new(Config::for_tests(), Now::default(), Head::default())
    }

    /// Lets time pass on both clocks.
    pub fn pass(&mut self, span: Duration) {
        let now = self.now();
        self.set_time(Now { steady: self.clock.on_drivers_clock(now.steady + span), wall: now.wall + span });
    }

    pub fn take_writes(&mut self) -> Vec<Write> {
        self.take_transitions().into_iter().flat_map(|transition| transition.writes).collect()
    }
}
