//! Chooses which of the waiting events make the next message.

use super::{Item, Outbox, Purpose};
use crate::notify::Message;
use crate::notify::alerts::dedup_key;
use crate::notify::message::AlertAction;
use crate::{EventKind, Moment, Receiver};

/// The most events in one message, and about their bytes. A larger event goes alone.
const MESSAGE_EVENTS: usize = 500;
const MESSAGE_BYTES: usize = 256 << 10;
/// So many hosts that go offline together share one alert.
const OUTAGE_HOSTS: usize = 4;

/// The most events that a receiver gets in one message.
pub(super) fn largest(receiver: &Receiver) -> usize {
    if matches!(receiver, Receiver::Webhook(hook) if hook.takes_one_event()) { 1 } else { MESSAGE_EVENTS }
}

impl Outbox {
    /// When it next has a message to send. A full message does not wait for further events.
    pub(super) fn due(&self) -> Option<Moment> {
        let is_full = self.buffer.len() >= self.batch_limit || self.buffer_bytes >= MESSAGE_BYTES;
        match &self.pending {
            Some(pending) if pending.is_in_flight => None,
            Some(_) => Some(self.pace.not_before()),
            None => {
                self.buffer.front().map(|first| self.pace.not_before().max(if is_full { Moment(0) } else { first.due }))
            }
        }
    }

    /// Marks the items of the next message, and returns that. None if only recoveries that resolve nothing were due.
    pub(super) fn compose(&mut self, now: Moment) -> Option<Message> {
        self.buffer.iter_mut().for_each(|item| item.is_pending = false);
        while let Purpose::Recover(subject) = self.buffer.front()?.purpose {
            self.has_cursor_changed = true;
            if let Some(key) = self.cursor.recover(subject) {
                return Some(self.mark(vec![0], Some(AlertAction::Resolve(key))));
            }
            let absorbed = self.buffer.pop_front()?;
            self.release(absorbed.bytes);
        }
        if now < self.due()? {
            return None;
        }
        let first = self.buffer.front()?;
        let Purpose::Trigger(subject) = &first.purpose else { return Some(self.mark(self.choose(|_| true), None)) };
        let is_offline = |item: &Item| item.entry.event.kind == EventKind::HostOffline;
        let outage = if is_offline(first) { self.choose(is_offline) } else { Vec::new() };
        let (chosen, name) = if outage.len() >= OUTAGE_HOSTS {
            (outage, format!("hosts/{}", first.entry.event.seq))
        } else {
            (self.choose(|item| item.purpose == first.purpose), subject.name.clone())
        };
        let key = dedup_key(&self.record.notifier.name, &name);
        Some(self.mark(chosen, Some(AlertAction::Trigger(key))))
    }

    /// The places of as many fitting items as one message takes. None overtakes a recovery, which may be its own
    /// subject's.
    fn choose(&self, fits: impl Fn(&Item) -> bool) -> Vec<usize> {
        let (mut chosen, mut bytes) = (Vec::new(), 0);
        let in_reach = self.buffer.iter().take_while(|item| !matches!(item.purpose, Purpose::Recover(_)));
        for (place, item) in in_reach.enumerate().filter(|(_, item)| fits(item)).take(self.batch_limit) {
            bytes += item.bytes;
            if bytes > MESSAGE_BYTES && !chosen.is_empty() {
                break;
            }
            chosen.push(place);
        }
        chosen
    }

    fn mark(&mut self, chosen: Vec<usize>, alert: Option<AlertAction>) -> Message {
        let mut entries = Vec::new();
        for place in chosen {
            self.buffer[place].is_pending = true;
            entries.push(self.buffer[place].entry.clone());
        }
        Message::new(self.record.clone(), entries, alert)
    }
}
