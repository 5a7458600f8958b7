//! Collects what the leader decides into transitions.

use super::{Sample, cost};
use crate::limits::{MAX_TRANSITION_BYTES, MAX_TRANSITION_WRITES};
use crate::link::LeaderMessage;
use crate::records::{Head, Key, Record, Write};
use crate::{ControllerId, Event, Now};

/// Writes that are never split between transactions, and what may be sent once they are committed.
#[derive(Clone, Debug, Default)]
pub struct Transition {
    /// A handful at most.
    pub writes: Vec<Write>,
    /// The counters after these writes. A transaction stores those of its last transition.
    pub head: Head,
    pub messages: Vec<(ControllerId, LeaderMessage)>,
    /// For the metrics and the traces.
    pub samples: Vec<Sample>,
}

pub(super) struct Outbox {
    pub head: Head,
    open: Transition,
    open_bytes: usize,
    sealed: Vec<Transition>,
    measure: fn(Write) -> usize,
    cost: u64,
}

impl Outbox {
    pub fn new(head: Head, measure: fn(Write) -> usize) -> Outbox {
        Outbox { head, open: Transition::default(), open_bytes: 0, sealed: Vec::new(), measure, cost: 0 }
    }

    /// Panics if the store would refuse the open transition. Admission is there to prevent that, and otherwise the
    /// panic quarantines whatever the leader is working for.
    pub fn write(&mut self, write: Write) {
        let bytes = (self.measure)(write.clone());
        self.open_bytes += bytes;
        self.cost += cost::MESSAGE + cost::of_bytes(bytes);
        self.open.writes.push(write);
        assert!(
            self.open_bytes <= MAX_TRANSITION_BYTES && self.open.writes.len() <= MAX_TRANSITION_WRITES,
            "a change of {} bytes in {} writes is more than the store takes at once",
            self.open_bytes,
            self.open.writes.len()
        );
    }

    pub fn put(&mut self, record: Record) {
        self.write(Write::Put(record));
    }

    pub fn delete(&mut self, key: Key) {
        self.write(Write::Delete(key));
    }

    pub fn event(&mut self, now: Now, event: Event) {
        self.head.event += 1;
        self.put(Record::Event(Box::new(Event { seq: self.head.event, time: now.wall, ..event })));
    }

    pub fn send(&mut self, to: ControllerId, message: LeaderMessage) {
        self.cost += cost::MESSAGE;
        self.open.messages.push((to, message));
    }

    /// It goes with the writes of the open transition, which must have some.
    pub fn sample(&mut self, sample: Sample) {
        self.open.samples.push(sample);
    }

    pub fn seal(&mut self, now: Now) {
        self.head.steady = now.steady;
        self.head.wall = now.wall;
        if !self.open.writes.is_empty() || !self.open.messages.is_empty() {
            self.sealed.push(Transition { head: self.head, ..std::mem::take(&mut self.open) });
            self.open_bytes = 0;
        }
    }

    /// Drops the transition that a fault has left unfinished.
    pub fn discard_open(&mut self) {
        self.open = Transition::default();
        self.open_bytes = 0;
    }

    /// What the writes and messages since the last call cost.
    pub fn take_cost(&mut self) -> u64 {
        std::mem::take(&mut self.cost)
    }

    pub fn take(&mut self) -> Vec<Transition> {
        std::mem::take(&mut self.sealed)
    }
}
