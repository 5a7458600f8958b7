//! Chooses which of the waiting events make the next message.

use super::rejections::Standing;
use super::{Item, Outbox, Purpose};
use crate::notify::Message;
use crate::notify::alerts::dedup_key;
use crate::notify::message::AlertAction;
use crate::notify::text::share_headline;
use crate::{EventKind, Moment, Receiver};

/// The most events in one message, and about their bytes. A larger event goes alone.
const MESSAGE_EVENTS: usize = 500;
const MESSAGE_BYTES: usize = 256 << 10;
/// A message for Slack is short, and has room for this many headlines.
const SLACK_HEADLINES: usize = 10;
/// So many hosts that go offline together share one alert.
const OUTAGE_HOSTS: usize = 4;

/// The most events that a receiver gets in one message.
pub(super) fn largest(receiver: &Receiver) -> usize {
    if matches!(receiver, Receiver::Webhook(hook) if hook.takes_one_event()) { 1 } else { MESSAGE_EVENTS }
}

impl Outbox {
    /// When it next has a message to send.
    pub(super) fn due(&self) -> Option<Moment> {
        match &self.pending {
            Some(pending) if pending.is_in_flight || pending.awaits_report => None,
            Some(_) => Some(self.pace.not_before()),
            None => {
                self.due_in_line().into_iter().chain(self.probe_due()).min().map(|due| due.max(self.pace.not_before()))
            }
        }
    }

    /// When the events that are no suspects are due. A full message does not wait for further ones.
    fn due_in_line(&self) -> Option<Moment> {
        let (count, bytes) = self.in_line().fold((0, 0), |(count, bytes), (_, item)| (count + 1, bytes + item.bytes));
        match self.in_line().next() {
            Some(_) if count >= self.batch_limit || bytes >= MESSAGE_BYTES => Some(Moment(0)),
            Some((_, first)) => Some(first.due),
            None => {
                self.buffer.iter().any(|item| item.standing == Standing::Aside).then(|| self.aside_pace.not_before())
            }
        }
    }

    fn probe_due(&self) -> Option<Moment> {
        self.least_suspect().next().map(|_| self.probes.pace.not_before())
    }

    /// The items that the message which is being made may have, with their places.
    fn ready(&self) -> Box<dyn Iterator<Item = (usize, &Item)> + '_> {
        if self.probes.is_active { Box::new(self.least_suspect()) } else { Box::new(self.in_line()) }
    }

    /// Marks the items of the next message, and returns that. None if only recoveries that resolve nothing were due.
    pub(super) fn compose(&mut self, now: Moment) -> Option<Message> {
        self.buffer.iter_mut().for_each(|item| item.is_pending = false);
        // If both are due they take turns, so that neither can starve the other.
        let [is_line_due, is_probe_due] =
            [self.due_in_line(), self.probe_due()].map(|due| due.is_some_and(|due| due <= now));
        self.probes.is_active = is_probe_due && !(is_line_due && self.probes.is_active);
        if !self.probes.is_active {
            self.recall_one_if_idle();
        }
        loop {
            let (place, first) = self.ready().next()?;
            let Purpose::Recover(subject) = first.purpose else { break };
            self.has_cursor_changed = true;
            if let Some(key) = crate::notify::alerts::recover(&mut self.cursor, subject) {
                return Some(self.mark(vec![place], Some(AlertAction::Resolve(key))));
            }
            let absorbed = self.buffer.remove(place)?;
            self.release(absorbed.bytes);
        }
        if now < self.due()? {
            return None;
        }
        let (_, first) = self.ready().next()?;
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
        let (mut headlines, mut previous) = (0, None);
        let is_slack = matches!(self.record.notifier.receiver, Receiver::Slack(_));
        let limit = if self.probes.is_active { self.probes.limit } else { self.batch_limit };
        let in_reach = self.ready().take_while(|(_, item)| !matches!(item.purpose, Purpose::Recover(_)));
        for (place, item) in in_reach.filter(|(_, item)| fits(item)).take(limit) {
            bytes += item.bytes;
            let entry = &item.entry;
            headlines += usize::from(!previous.replace(entry).is_some_and(|previous| share_headline(previous, entry)));
            if (bytes > MESSAGE_BYTES && !chosen.is_empty()) || (is_slack && headlines > SLACK_HEADLINES) {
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
