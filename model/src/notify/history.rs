//! Keeps a notifier's counts, and its log of deliveries.

use super::Message;
use crate::admission::clipped;
use crate::records::NotifierCursor;
use crate::request::Loss;
use crate::{Notification, NotificationState, Timestamp};

/// The entries that the log keeps.
const MAX_DELIVERIES: usize = 20;
const MAX_DETAIL_BYTES: usize = 400;

impl Message {
    /// The entry of the log for its latest attempt.
    pub fn notification(&self, time: Timestamp, attempts: u32, result: Result<&str, &str>) -> Notification {
        let (Ok(detail) | Err(detail)) = result;
        Notification {
            id: self.id.clone(),
            time,
            state: if result.is_ok() { NotificationState::Delivered } else { NotificationState::Failed },
            first_event: self.entries.first().map_or(0, |entry| entry.event.seq),
            last_event: self.entries.last().map_or(0, |entry| entry.event.seq),
            events: self.entries.len() as u64,
            attempts,
            detail: clipped(detail, MAX_DETAIL_BYTES),
        }
    }
}

impl NotifierCursor {
    /// A message has one entry, however often it is sent.
    pub(super) fn record_attempt(&mut self, time: Timestamp, message: &Message, result: Result<&str, &str>) {
        let earlier = self.deliveries.iter().position(|entry| entry.id == message.id);
        let attempts = earlier.map_or(0, |index| self.deliveries.remove(index).attempts);
        let entry = message.notification(time, attempts.saturating_add(1), result);
        if result.is_ok() {
            self.delivered += entry.events;
            self.last_delivered_at = Some(time);
            self.failing_since = None;
        } else {
            self.failed_attempts += 1;
            self.failing_since.get_or_insert(time);
            self.last_error = entry.detail.clone();
        }
        self.log(entry);
    }

    /// A long backlog is given up a page at a time, and makes one entry.
    pub(crate) fn record_loss(&mut self, time: Timestamp, loss: &Loss) {
        let (state, detail) = (NotificationState::GivenUp, clipped(&loss.reason, MAX_DETAIL_BYTES));
        self.given_up += loss.count;
        match self.deliveries.first_mut().filter(|latest| latest.state == state && latest.detail == detail) {
            Some(latest) => {
                latest.time = time;
                latest.last_event = latest.last_event.max(loss.last);
                latest.events += loss.count;
            }
            None => {
                let (first_event, last_event, events) = (loss.first, loss.last, loss.count);
                self.log(Notification { time, state, first_event, last_event, events, detail, ..Default::default() });
            }
        }
    }

    fn log(&mut self, entry: Notification) {
        self.deliveries.insert(0, entry);
        self.deliveries.truncate(MAX_DELIVERIES);
    }
}
