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

/// A message has one entry, however often it is sent.
pub(super) fn record_attempt(
    cursor: &mut NotifierCursor,
    time: Timestamp,
    message: &Message,
    result: Result<&str, &str>,
) {
    let earlier = cursor.deliveries.iter().position(|entry| entry.id == message.id);
    let attempts = earlier.map_or(0, |index| cursor.deliveries.remove(index).attempts);
    let entry = message.notification(time, attempts.saturating_add(1), result);
    if result.is_ok() {
        cursor.delivered += entry.events;
        cursor.last_delivered_at = Some(time);
        cursor.failing_since = None;
    } else {
        cursor.failed_attempts += 1;
        cursor.failing_since.get_or_insert(time);
        cursor.last_error = entry.detail.clone();
    }
    log(cursor, entry);
}

/// A long backlog is given up a page at a time, and makes one entry.
pub(crate) fn record_loss(cursor: &mut NotifierCursor, time: Timestamp, loss: &Loss) {
    let (state, detail) = (NotificationState::GivenUp, clipped(&loss.reason, MAX_DETAIL_BYTES));
    cursor.given_up += loss.count;
    match cursor.deliveries.first_mut().filter(|latest| latest.state == state && latest.detail == detail) {
        Some(latest) => {
            latest.time = time;
            latest.last_event = latest.last_event.max(loss.last);
            latest.events += loss.count;
        }
        None => {
            let (first_event, last_event, events) = (loss.first, loss.last, loss.count);
            log(cursor, Notification { time, state, first_event, last_event, events, detail, ..Default::default() });
        }
    }
}

fn log(cursor: &mut NotifierCursor, entry: Notification) {
    cursor.deliveries.insert(0, entry);
    cursor.deliveries.truncate(MAX_DELIVERIES);
}
