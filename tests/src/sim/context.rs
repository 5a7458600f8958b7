//! What all parts of a world share: true time, what is due, chance, the network and the history.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use leasehand_model::{ControllerId, HostName, Timestamp};

use super::calls::{Answer, CallId};
use super::network::{End, Network, Node};
use super::store::{Reply, Request};
use super::{Ms, SECOND, Sabotage, TTL, World};
use crate::history::{Bounds, Fault, FaultKind, History, Time};

/// Prints a line of a replayed history.
macro_rules! trace {
    ($ctx:expr, $($words:tt)*) => {
        if $ctx.setup.trace {
            println!("{:9.3} {}", $ctx.now as f64 / 1e3, format_args!($($words)*));
        }
    };
}

/// What a world begins with.
#[derive(Clone, Debug)]
pub struct Setup {
    pub seed: u64,
    pub controllers: usize,
    /// They are called `h0`, `h1` and so on.
    pub hosts: usize,
    pub slots: u32,
    pub lease: Ms,
    /// What a true wall clock shows at the start.
    pub wall: Timestamp,
    /// Whether clocks drift and disagree, and delays vary widely.
    pub rough: bool,
    pub sabotage: Option<Sabotage>,
    /// The controllers and hosts that run a build which lacks [`FEATURE`](super::FEATURE).
    pub older_controllers: Vec<usize>,
    pub older_hosts: Vec<usize>,
    /// Whether controllers that take the lead from now on do so in safe mode.
    pub safe_mode: bool,
    pub trace: bool,
}

pub(super) struct SimContext {
    pub setup: Setup,
    pub now: Ms,
    pub rng: fastrand::Rng,
    pub network: Network,
    pub history: History,
    /// What went wrong besides the named guarantees.
    pub problems: Vec<String>,
    pub older_registrations: BTreeSet<ControllerId>,
    due: BTreeMap<(Ms, u64), SimEvent>,
    scheduled: u64,
    alarms: BTreeMap<Node, Ms>,
}

pub(super) enum SimEvent {
    Wake(Node),
    /// Packets may be ready at this end of a stream.
    Deliver(End),
    ToStore(usize, Request),
    FromStore(usize, Reply),
    /// A client sends its request, or repeats it.
    Try(CallId),
    Answer(CallId, Answer),
    Act(Box<dyn FnOnce(&mut World)>),
}

impl Default for Setup {
    /// A calm cluster, half a minute before midnight UTC on 5 January 2027.
    fn default() -> Setup {
        let wall = Timestamp(1_799_193_570_000);
        let (rough, sabotage, older_controllers, older_hosts, safe_mode, trace) = Default::default();
        Setup {
            seed: 0,
            controllers: 3,
            hosts: 3,
            slots: 2,
            lease: 10 * SECOND,
            wall,
            rough,
            sabotage,
            older_controllers,
            older_hosts,
            safe_mode,
            trace,
        }
    }
}

impl SimContext {
    pub fn new(setup: Setup) -> SimContext {
        let (lease, ttl) = (span(setup.lease), span(TTL));
        // The slack covers the clocks' drift and a few messages' delay.
        let bounds = Bounds { lease, ttl, reconnect: lease * 2 / 5, slack: span(150) };
        let (history, rng) = (History { bounds, ..Default::default() }, fastrand::Rng::with_seed(setup.seed));
        let (now, network, problems, older_registrations, due, scheduled, alarms) = Default::default();
        SimContext { setup, now, rng, network, history, problems, older_registrations, due, scheduled, alarms }
    }

    pub fn after(&mut self, delay: Ms, event: SimEvent) {
        self.scheduled += 1;
        self.due.insert((self.now + delay, self.scheduled), event);
    }

    /// Wakes a node at this time, unless it is to be woken sooner, and will then ask again.
    pub fn alarm(&mut self, node: Node, at: Ms) {
        let at = at.max(self.now);
        if self.alarms.get(&node).is_none_or(|set| at < *set) {
            self.alarms.insert(node, at);
            self.after(at - self.now, SimEvent::Wake(node));
        }
    }

    /// Moves time to the next event, or to `limit` if none comes by then.
    pub fn next(&mut self, limit: Ms) -> Option<SimEvent> {
        loop {
            let Some(first) = self.due.first_entry().filter(|first| first.key().0 <= limit) else {
                self.now = limit;
                return None;
            };
            self.now = first.key().0;
            match first.remove() {
                SimEvent::Wake(node) if self.alarms.get(&node) != Some(&self.now) => {}
                SimEvent::Wake(node) => return self.alarms.remove(&node).map(|_| SimEvent::Wake(node)),
                event => return Some(event),
            }
        }
    }

    /// How long one message takes on a healthy network.
    pub fn latency(&mut self) -> Ms {
        let slow = self.setup.rough && self.rng.u8(..10) == 0;
        self.rng.u64(1..=if slow { 40 } else { 4 })
    }

    pub fn time(&self) -> Time {
        span(self.now)
    }

    pub fn is_sabotaged(&self, sabotage: Sabotage) -> bool {
        self.setup.sabotage == Some(sabotage)
    }

    /// Notes a fault that begins now.
    pub fn fault(&mut self, kind: FaultKind, length: Ms) {
        self.history.faults.push(Fault { kind, from: self.time(), until: span(self.now + length) });
    }

    /// A controller has read something from the host, perhaps sent long ago, so any silence counts from here.
    pub fn heard(&mut self, host: &HostName) {
        let now = self.time();
        for fault in &mut self.history.faults {
            if now < fault.until && matches!(&fault.kind, FaultKind::Silent(silent) if silent == host) {
                fault.from = now;
            }
        }
    }
}

pub(super) fn span(ms: Ms) -> Duration {
    Duration::from_millis(ms)
}

pub(super) fn millis(span: Duration) -> Ms {
    span.as_millis() as Ms
}
