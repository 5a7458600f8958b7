//! One notifier's place in the log, the events that wait for its receiver, and the message that is on its way.
//!
//! A long backlog waits in the log, and not here. The buffer is bounded, and a full one stops the reading.

mod batch;
mod crashes;
mod losses;
mod rejections;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use self::crashes::{Evidence, Probes};
use self::rejections::Standing;
use super::alerts::Subject;
use super::filter::{Filter, Offer, Page};
use super::message::AlertAction;
use super::pace::Pace;
use super::{Entry, Message, SendError};
use crate::context::cost;
use crate::records::{NotifierCursor, NotifierRecord};
use crate::request::{Loss, NotifierBacklog, NotifierReport};
use crate::template::Meter;
use crate::{EventKind, Moment, Now, Receiver, Timestamp};

/// The most events that it buffers, and about their bytes. Once full, it reads on when it is below half of both.
const BUFFER_EVENTS: usize = 2_000;
const BUFFER_BYTES: usize = 2 << 20;
/// What it may spend on one read of the log, in a [`Meter`]'s units: about 50 ms.
const TURN: u64 = 1_000_000;
/// After a costly read it rests this many times as long, so that a heavy `when` leaves the others most of the time.
const REST_FACTOR: u32 = 9;

pub(super) struct Outbox {
    record: Arc<NotifierRecord>,
    /// None if this version cannot read the notifier. It then reads no events.
    filter: Option<Filter>,
    cursor: NotifierCursor,
    /// The log has been read up to here, and what was wanted is in `buffer`.
    read: u64,
    buffer: VecDeque<Item>,
    buffer_bytes: usize,
    is_full: bool,
    rests_until: Moment,
    /// The subjects that will have an open alert once the buffer has been sent. Only their recoveries are of interest.
    alerting: BTreeSet<u64>,
    pace: Pace,
    /// When an event that was set aside is tried again, if no other waits.
    aside_pace: Pace,
    probes: Probes,
    /// The most events in any message, and in the next. A rejection halves the latter, to find the event at fault.
    largest_batch: usize,
    batch_limit: usize,
    /// The message of the items that are marked. It stays the same until it is delivered, split or given up.
    pending: Option<Pending>,
    /// While the receiver fails, events from before this time are given up.
    cutoff: Option<Timestamp>,
    retry_at: Option<Timestamp>,
    /// What the leader has yet to hear.
    losses: Vec<Loss>,
    has_cursor_changed: bool,
    reported: Option<NotifierBacklog>,
}

struct Item {
    entry: Entry,
    purpose: Purpose,
    bytes: usize,
    due: Moment,
    is_pending: bool,
    standing: Standing,
    /// How often the receiver has rejected it alone.
    rejections: u32,
    evidence: Evidence,
}

#[derive(PartialEq)]
enum Purpose {
    /// For any receiver that has no alerts.
    Tell,
    Trigger(Subject),
    /// The subject with this hash is well again.
    Recover(u64),
}

struct Pending {
    message: Message,
    is_in_flight: bool,
    /// It opens an alert that a later leader might not know to resolve, and waits for the next report.
    awaits_report: bool,
}

impl Outbox {
    pub fn new(record: Arc<NotifierRecord>, mut cursor: NotifierCursor) -> Outbox {
        let notifier = &record.notifier;
        if !matches!(notifier.receiver, Receiver::PagerDuty(_)) {
            cursor.alerts.clear();
        }
        let largest_batch = batch::largest(&notifier.receiver);
        let mut outbox = Outbox {
            filter: Filter::new(notifier),
            pace: Pace::new(&notifier.receiver),
            aside_pace: Pace::default(),
            probes: Probes::default(),
            read: cursor.through,
            buffer: VecDeque::new(),
            buffer_bytes: 0,
            is_full: false,
            rests_until: Moment(0),
            alerting: BTreeSet::new(),
            largest_batch,
            batch_limit: largest_batch,
            pending: None,
            cutoff: None,
            retry_at: None,
            losses: Vec::new(),
            has_cursor_changed: false,
            reported: None,
            record,
            cursor,
        };
        outbox.recount_alerting();
        outbox
    }

    /// The new version reads again what the old one had not delivered, and tries its receiver without delay.
    pub fn replaced_by(mut self, record: Arc<NotifierRecord>) -> Outbox {
        self.cursor.through = self.dealt_with();
        Outbox { losses: self.losses, has_cursor_changed: true, ..Outbox::new(record, self.cursor) }
    }

    pub fn record(&self) -> &NotifierRecord {
        &self.record
    }

    /// The position after which it wants to read now.
    pub fn demand(&self, now: Moment) -> Option<u64> {
        (self.filter.is_some() && !self.is_full && now >= self.rests_until).then_some(self.read)
    }

    pub fn take_in(&mut self, now: Now, page: &Page) {
        let (before, read) = (page.meter.total(), self.read);
        for offer in page.events.iter().filter(|offer| offer.event.seq > read) {
            if self.is_full || page.meter.total() - before >= TURN {
                break;
            }
            if offer.event.seq > self.read + 1 {
                let reason = "they are no longer in the log".into();
                self.lose(now, Loss { first: self.read + 1, last: offer.event.seq - 1, reason, ..Default::default() });
            }
            self.read = offer.event.seq;
            self.consider(now.steady, offer, page.meter);
        }
        let spent = page.meter.total() - before;
        if spent > cost::ROUND {
            self.rests_until = now.steady + cost::duration(spent) * REST_FACTOR;
        }
        self.give_up_expired(now);
    }

    pub fn take_message(&mut self, now: Moment) -> Option<Message> {
        if self.due().is_none_or(|due| now < due) {
            return None;
        }
        if self.pending.is_none() {
            let message = self.compose(now)?;
            let awaits_report = self.record_ahead(&message);
            self.pending = Some(Pending { message, is_in_flight: false, awaits_report });
        }
        let pending = self.pending.as_mut().filter(|pending| !pending.awaits_report)?;
        pending.is_in_flight = true;
        Some(pending.message.clone())
    }

    pub fn finish(&mut self, now: Now, result: Result<String, SendError>, rng: &mut fastrand::Rng) {
        let Some(mut pending) = self.pending.take() else { return };
        self.has_cursor_changed = true;
        super::history::record_attempt(
            &mut self.cursor,
            now.wall,
            &pending.message,
            result.as_deref().map_err(SendError::detail),
        );
        let Err(error) = result else { return self.settle(now.steady, &pending.message) };
        pending.is_in_flight = false;
        match &error {
            SendError::Failed { retry_after, .. } => {
                self.pace.back_off(now.steady, *retry_after, rng);
                self.pending = Some(pending);
            }
            SendError::Rejected(detail) => self.note_rejection(now, &pending.message, detail, rng),
            SendError::Crashed(detail) => self.note_crash(now, pending, detail, rng),
        }
        self.retry_at = self.due().map(|due| now.wall_at(due.max(now.steady)));
        self.advance_cutoff(now);
    }

    pub fn has_news(&self) -> bool {
        self.has_cursor_changed || self.reported != Some(self.backlog())
    }

    pub fn take_report(&mut self) -> Option<NotifierReport> {
        if !self.has_news() {
            return None;
        }
        if let Some(pending) = &mut self.pending {
            pending.awaits_report = false;
        }
        let backlog = *self.reported.insert(self.backlog());
        let cursor = std::mem::take(&mut self.has_cursor_changed).then(|| Box::new(self.cursor.clone()));
        let (name, losses) = (self.record.notifier.name.clone(), std::mem::take(&mut self.losses));
        Some(NotifierReport { name, id: self.record.id, backlog, cursor, losses })
    }

    pub fn next_deadline(&self, now: Moment) -> Option<Moment> {
        self.due().into_iter().chain(Some(self.rests_until).filter(|until| *until > now)).min()
    }

    /// An event for which `when` cannot be evaluated is sent. A mistake in the condition must not silence a pager.
    fn consider(&mut self, now: Moment, offer: &Offer, meter: &Meter) {
        let Some(filter) = &self.filter else { return };
        let (event, wanted) = (offer.event, filter.wants(offer, meter));
        let has_alerts = matches!(self.record.notifier.receiver, Receiver::PagerDuty(_));
        if !self.alerting.is_empty() {
            for subject in Subject::recovering_in(event) {
                if self.alerting.remove(&subject) {
                    self.push(now, Entry { event: event.clone(), error: None }, Purpose::Recover(subject));
                }
            }
        }
        if wanted == Ok(false) {
            return;
        }
        let purpose = if has_alerts { Subject::failing_in(event).map(Purpose::Trigger) } else { Some(Purpose::Tell) };
        let Some(purpose) = purpose else { return };
        if let Err(error) = &wanted {
            self.cursor.last_error = format!("event {}: {error}", event.seq);
            self.has_cursor_changed = true;
        }
        self.alerting.extend(purpose.alerts_for());
        self.push(now, Entry { event: event.clone(), error: wanted.err() }, purpose);
    }

    fn push(&mut self, now: Moment, entry: Entry, purpose: Purpose) {
        let bytes = entry.estimated_bytes(self.record.notifier.output);
        let (due, standing) = (self.pace.gather(now), Standing::InLine);
        self.buffer.push_back(Item {
            entry,
            purpose,
            bytes,
            due,
            is_pending: false,
            standing,
            rejections: 0,
            evidence: Evidence::default(),
        });
        self.buffer_bytes += bytes;
        self.is_full = self.buffer.len() >= BUFFER_EVENTS || self.buffer_bytes >= BUFFER_BYTES;
    }

    /// Enters the alert for hosts that are offline in the cursor before it is raised, and says whether this is one.
    ///
    /// Its key depends on which hosts came together. The next leader may group them otherwise, and would then never
    /// resolve this one. Any other alert gets the same key again.
    fn record_ahead(&mut self, message: &Message) -> bool {
        let is_outage = message.entries.iter().any(|entry| entry.event.kind == EventKind::HostOffline);
        let (Some(AlertAction::Trigger(key)), true) = (&message.alert, is_outage) else { return false };
        let marked = self.buffer.iter().filter(|item| item.is_pending);
        super::alerts::open_alert(&mut self.cursor, key, marked.filter_map(|item| item.purpose.alerts_for()));
        self.has_cursor_changed = true;
        true
    }

    /// The receiver has taken the pending message.
    fn settle(&mut self, now: Moment, message: &Message) {
        match &message.alert {
            // Its item stays, since the subject may be in another alert too.
            Some(AlertAction::Resolve(key)) => self.cursor.alerts.retain(|alert| alert.dedup_key != *key),
            Some(AlertAction::Trigger(key)) => {
                let sent = self.remove(|item| item.is_pending);
                super::alerts::open_alert(
                    &mut self.cursor,
                    key,
                    sent.iter().filter_map(|item| item.purpose.alerts_for()),
                );
            }
            None => _ = self.remove(|item| item.is_pending),
        }
        self.batch_limit = self.largest_batch.min(2 * self.batch_limit);
        self.recall_rejected(now);
        self.note_receiver_well(now);
        self.cutoff = None;
        self.retry_at = None;
        self.pace.go_on(now);
    }

    fn remove(&mut self, is_gone: impl Fn(&Item) -> bool) -> Vec<Item> {
        let (gone, kept): (Vec<_>, Vec<_>) = self.buffer.drain(..).partition(is_gone);
        self.buffer = kept.into();
        self.release(gone.iter().map(|item| item.bytes).sum());
        gone
    }

    /// Items of so many bytes have left the buffer.
    fn release(&mut self, bytes: usize) {
        self.buffer_bytes -= bytes;
        self.is_full &= self.buffer.len() >= BUFFER_EVENTS / 2 || self.buffer_bytes >= BUFFER_BYTES / 2;
    }

    fn recount_alerting(&mut self) {
        self.alerting = self.cursor.alerts.iter().flat_map(|alert| alert.subjects.iter().copied()).collect();
        for item in &self.buffer {
            match &item.purpose {
                Purpose::Recover(subject) => _ = self.alerting.remove(subject),
                purpose => self.alerting.extend(purpose.alerts_for()),
            }
        }
    }

    fn dealt_with(&self) -> u64 {
        self.buffer.front().map_or(self.read, |item| item.entry.event.seq - 1)
    }

    fn backlog(&self) -> NotifierBacklog {
        NotifierBacklog {
            after: self.dealt_with(),
            events: self.buffer.len() as u64,
            is_capped: self.is_full,
            oldest: self.buffer.front().map(|item| item.entry.event.time),
            retry_at: self.retry_at.filter(|_| !self.buffer.is_empty()),
        }
    }
}

impl Purpose {
    /// The subject whose recovery will resolve the alert that this raises.
    fn alerts_for(&self) -> Option<u64> {
        match self {
            Purpose::Trigger(subject) if subject.can_recover => Some(subject.hash),
            Purpose::Trigger(_) | Purpose::Tell | Purpose::Recover(_) => None,
        }
    }
}
