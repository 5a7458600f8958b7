//! The `wait` jobs that wait for an event, and how far each has read the log.
//!
//! None of this is stored. A new leader's jobs read the log again from the start of their stages, as rules do from their
//! cursors: they say where they want to read, and the driver delivers the events there.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::progress::Track;
use crate::admission::ensure;
use crate::api::rule::Trigger;
use crate::catalog::{Audience, as_heard_by};
use crate::context::{LeaderContext, cost};
use crate::limits::MAX_EVENT_WAITS;
use crate::records::{MatchedClaims, RunRecord};
use crate::{Event, Refusal, RunId};

/// The most events that one listener buffers. It reads on only once its run has looked at them all.
const BUFFER_EVENTS: usize = 64;
/// No further event is buffered past this many bytes of their data.
const BUFFER_BYTES: usize = 16 << 10;
/// The positions that the driver is told of at each end of the log. The others catch up with those, or come next.
const MAX_DEMAND: usize = 8;

pub(super) type ListenerId = (RunId, Track);

#[derive(Default)]
pub(crate) struct Listeners {
    all: BTreeMap<ListenerId, Listener>,
    /// Those whose buffers are empty, by the event up to which they have read.
    reading: BTreeMap<u64, BTreeSet<ListenerId>>,
    per_user: BTreeMap<String, usize>,
}

struct Listener {
    user: String,
    /// Its run's.
    claims: Vec<MatchedClaims>,
    trigger: Trigger,
    read: u64,
    /// The events that fit its tags and sources, for its run to put its condition to.
    buffer: VecDeque<Arc<Event>>,
    /// The end of the log when its time ran out. It fails only once it has read that far.
    last_chance: Option<u64>,
}

impl Listeners {
    /// The positions in the log after which some listener wants to read.
    pub fn demand(&self, cx: &LeaderContext) -> impl Iterator<Item = u64> {
        let behind = self.reading.range(..cx.head().event).map(|(read, _)| *read);
        behind.clone().take(MAX_DEMAND).chain(behind.rev().take(MAX_DEMAND))
    }

    /// Gives the committed events that come after `after` to the listeners that have yet to read some of them. Once that
    /// has cost a round, the others go on wanting them, and get them from the next call.
    pub fn deliver(&mut self, cx: &mut LeaderContext, audience: Audience, after: u64, events: &[Arc<Event>]) {
        let Some(last) = events.last().map(|event| event.seq).filter(|last| *last > after) else { return };
        let mut spent = 0;
        while spent < cost::ROUND
            && let Some(id) = self.reading.range(after..last).next().and_then(|(_, ids)| ids.first().copied())
        {
            self.stop_reading(id);
            let Some(listener) = self.all.get_mut(&id) else { continue };
            spent += cost::WAKE + listener.take_in(audience, events);
            if listener.buffer.is_empty() {
                self.reading.entry(listener.read).or_default().insert(id);
            }
            if !listener.buffer.is_empty() || listener.has_read_all() {
                cx.ready.advance(id.0);
            }
        }
        cx.meter.charge(spent);
    }

    /// The size of its largest index.
    pub fn len(&self) -> usize {
        self.all.len().max(self.reading.len()).max(self.per_user.len())
    }

    /// Begins to look for events after `read`.
    pub(super) fn add(&mut self, id: ListenerId, run: &RunRecord, trigger: Trigger, read: u64) -> Result<(), Refusal> {
        let (user, claims) = (run.owner(), run.mandate.claims.clone());
        let count = self.per_user.entry(user.to_owned()).or_default();
        ensure(*count < MAX_EVENT_WAITS, || {
            format!("{MAX_EVENT_WAITS} jobs of user {user} wait for events already, which is the limit")
        })?;
        *count += 1;
        let listener =
            Listener { user: user.to_owned(), claims, trigger, read, buffer: VecDeque::new(), last_chance: None };
        self.all.insert(id, listener);
        self.reading.entry(read).or_default().insert(id);
        Ok(())
    }

    pub(super) fn remove(&mut self, id: ListenerId) {
        self.stop_reading(id);
        let Some(Listener { user, .. }) = self.all.remove(&id) else { return };
        if let Some(count) = self.per_user.get_mut(&user) {
            *count -= 1;
            if *count == 0 {
                self.per_user.remove(&user);
            }
        }
    }

    /// The next event that fits the listener's tags and sources.
    pub(super) fn next_event(&mut self, id: ListenerId) -> Option<Arc<Event>> {
        let listener = self.all.get_mut(&id)?;
        let event = listener.buffer.pop_front()?;
        if listener.buffer.is_empty() {
            self.reading.entry(listener.read).or_default().insert(id);
        }
        Some(event)
    }

    /// The listener's time is up. True once it has seen every event that there was by then, since one that came in time
    /// must count even if a new leader has yet to read it.
    pub(super) fn has_missed(&mut self, cx: &LeaderContext, id: ListenerId) -> bool {
        self.all.get_mut(&id).is_none_or(|listener| {
            listener.last_chance.get_or_insert(cx.head().event);
            listener.buffer.is_empty() && listener.has_read_all()
        })
    }

    fn stop_reading(&mut self, id: ListenerId) {
        let Some(read) = self.all.get(&id).map(|listener| listener.read) else { return };
        if let Some(ids) = self.reading.get_mut(&read) {
            ids.remove(&id);
            if ids.is_empty() {
                self.reading.remove(&read);
            }
        }
    }
}

impl Listener {
    /// Returns what that cost.
    fn take_in(&mut self, audience: Audience, events: &[Arc<Event>]) -> u64 {
        let (mut spent, mut bytes) = (0, 0);
        let rights = audience.users.rights_of_run(&self.user, &self.claims);
        for event in &events[events.partition_point(|event| event.seq <= self.read)..] {
            if self.buffer.len() >= BUFFER_EVENTS || bytes >= BUFFER_BYTES || spent >= cost::ROUND {
                break;
            }
            spent += self.trigger.cost(event);
            self.read = event.seq;
            // A rule of a user who is gone hears everything, so as to fail visibly. A wait would go on to run jobs.
            let may_hear = || rights.is_some() && audience.may_hear(rights.as_deref(), event);
            if self.trigger.tag.matches(&event.tag) && audience.accepts(&self.trigger, event) && may_hear() {
                // The details for the audit trail may be large, and are not counted.
                bytes += if event.audit.is_some() { BUFFER_BYTES } else { event.data.len() };
                self.buffer.push_back(as_heard_by(rights.as_deref(), event));
            }
        }
        spent
    }

    fn has_read_all(&self) -> bool {
        self.last_chance.is_some_and(|last| self.read >= last)
    }
}
