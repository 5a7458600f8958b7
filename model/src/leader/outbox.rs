//! Collects what the leader decides into transitions.

use super::Note;
use crate::link::Directive;
use crate::records::{Head, Key, Record, Write};
use crate::{ControllerId, Event, Now};

/// Writes that are never split between transactions, and what may be sent once they are committed.
#[derive(Clone, Debug, Default)]
pub struct Transition {
    /// A handful at most.
    pub writes: Vec<Write>,
    /// The counters after these writes. A transaction stores those of its last transition.
    pub head: Head,
    pub directives: Vec<(ControllerId, Directive)>,
    pub notes: Vec<Note>,
}

#[derive(Default)]
pub(super) struct Outbox {
    pub head: Head,
    open: Transition,
    sealed: Vec<Transition>,
}

impl Outbox {
    pub fn write(&mut self, write: Write) {
        self.open.writes.push(write);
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

    pub fn send(&mut self, to: ControllerId, directive: Directive) {
        self.open.directives.push((to, directive));
    }

    /// It goes with the writes of the open transition, which must have some.
    pub fn note(&mut self, note: Note) {
        self.open.notes.push(note);
    }

    pub fn seal(&mut self, now: Now) {
        (self.head.steady, self.head.wall) = (now.steady, now.wall);
        if !self.open.writes.is_empty() || !self.open.directives.is_empty() {
            self.sealed.push(Transition { head: self.head, ..std::mem::take(&mut self.open) });
        }
    }

    pub fn take(&mut self) -> Vec<Transition> {
        std::mem::take(&mut self.sealed)
    }
}
