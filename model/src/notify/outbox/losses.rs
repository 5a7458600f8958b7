//! Gives events up, and records which and why.

use std::time::Duration;

use super::{Item, Outbox};
use crate::limits::DEFAULT_GIVE_UP_AFTER;
use crate::request::Loss;
use crate::syntax::format_duration;
use crate::{Now, Timestamp};

impl Outbox {
    /// An attempt has failed. Only that gives old events up, so a cluster that was down for days still tries them once.
    pub(super) fn advance_cutoff(&mut self, now: Now) {
        self.cutoff = Some(Timestamp(now.wall.0.saturating_sub(self.patience().as_millis() as i64)));
        self.give_up_expired(now);
    }

    /// The events of a message that is on its way are spared until its answer is in.
    pub(super) fn give_up_expired(&mut self, now: Now) {
        let Some(cutoff) = self.cutoff else { return };
        let is_in_flight = self.pending.as_ref().is_some_and(|pending| pending.is_in_flight);
        let is_expired = |item: &Item| item.entry.event.time < cutoff && !(is_in_flight && item.is_pending);
        if self.buffer.iter().any(is_expired) {
            let patience = format_duration(self.patience());
            self.give_up(now, format!("not delivered within {patience}: {}", self.cursor.last_error), is_expired);
        }
    }

    pub(super) fn give_up(&mut self, now: Now, reason: String, is_lost: impl Fn(&Item) -> bool) {
        let lost = self.remove(is_lost);
        let (Some(first), Some(last)) = (lost.first(), lost.last()) else { return };
        let (first, last) = (first.entry.event.seq, last.entry.event.seq);
        let depth = lost.iter().map(|item| item.entry.event.depth).min().unwrap_or(0);
        self.lose(now, Loss { first, last, count: lost.len() as u64, depth, reason });
        if lost.iter().any(|item| item.is_pending) {
            self.pending = None;
        }
        self.recount_alerting();
    }

    pub(super) fn lose(&mut self, now: Now, loss: Loss) {
        crate::notify::record_loss(&mut self.cursor, now.wall, &loss);
        self.has_cursor_changed = true;
        match self.losses.last_mut().filter(|latest| latest.reason == loss.reason) {
            Some(latest) => {
                latest.first = latest.first.min(loss.first);
                latest.last = latest.last.max(loss.last);
                latest.depth = latest.depth.min(loss.depth);
                latest.count += loss.count;
            }
            None => self.losses.push(loss),
        }
    }

    fn patience(&self) -> Duration {
        self.record.notifier.give_up_after.unwrap_or(DEFAULT_GIVE_UP_AFTER)
    }
}
