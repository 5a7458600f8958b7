//! Decides what notifiers send, when they try again, and what they give up.
//!
//! This is a state machine of its own beside the leader's, so that no notifier takes any of the leader's time. The
//! leader only stores the definitions and the cursors.

mod alerts;
mod filter;
mod history;
mod layout;
mod message;
mod outbox;
mod pace;
mod payload;
#[cfg(test)]
mod tests;
mod text;
mod trial;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use self::filter::Page;
pub(crate) use self::history::record_loss;
pub use self::message::{Details, Entry, FailedJob, Failures, Message, OUTPUT_BYTES, SendError};
use self::outbox::Outbox;
pub use self::payload::Payload;
pub use self::trial::{try_body, warnings};
use crate::records::{NotifierCursor, NotifierRecord};
use crate::request::ReportNotifiers;
use crate::template::Meter;
use crate::{Event, Host, HostName, Moment, Now};

/// The least time between two reports, each of which may cost the leader a commit.
const REPORT_EVERY: Duration = Duration::from_secs(1);

/// Every notifier's place in the log, and its next messages. It does no I/O and reads no clock.
///
/// The leading controller has one for as long as its term lasts. Its driver calls [`Dispatcher::update`] at the start
/// and whenever the definitions change, and otherwise repeats these steps:
///
/// 1. It reads the log after each position of [`Dispatcher::demand`], and passes that to [`Dispatcher::deliver`].
/// 2. It sends what [`Dispatcher::take_messages`] returns, and passes each result to [`Dispatcher::finish`].
/// 3. It gives [`Dispatcher::take_report`] to the leader, and waits until that is stored. If that fails, it throws
///    the dispatcher away.
/// 4. It sleeps until one of those has ended, or until [`Dispatcher::next_deadline`].
///
/// A cursor is stored only after the receiver has answered, so the next dispatcher may repeat a message and cannot lose
/// one.
pub struct Dispatcher {
    outboxes: BTreeMap<String, Outbox>,
    /// Counts what conditions cost, and keeps them compiled.
    meter: Meter,
    rng: fastrand::Rng,
    next_report: Moment,
}

impl Dispatcher {
    /// `seed` is for the jitter of retries.
    pub fn new(seed: u64) -> Dispatcher {
        let rng = fastrand::Rng::with_seed(seed);
        Dispatcher { outboxes: BTreeMap::new(), meter: Meter::default(), rng, next_report: Moment(0) }
    }

    /// These are all the notifiers. The stored cursor counts only for one that is new here, since it lags.
    pub fn update(&mut self, stored: Vec<(Arc<NotifierRecord>, NotifierCursor)>) {
        let mut known = std::mem::take(&mut self.outboxes);
        for (record, cursor) in stored {
            let name = record.notifier.name.clone();
            let outbox = match known.remove(&name).filter(|outbox| outbox.record().id == record.id) {
                Some(outbox) if outbox.record().version == record.version => outbox,
                Some(outbox) => outbox.replaced_by(record),
                None => Outbox::new(record, cursor),
            };
            self.outboxes.insert(name, outbox);
        }
    }

    /// The positions in the log after which some notifier wants to read. Most share one.
    pub fn demand(&self, now: Moment) -> BTreeSet<u64> {
        self.outboxes.values().filter_map(|outbox| outbox.demand(now)).collect()
    }

    /// The hosts whose labels [`Dispatcher::deliver`] needs for these events.
    pub fn hosts_to_look_up(&self, events: &[Arc<Event>]) -> Vec<HostName> {
        if self.outboxes.values().all(|outbox| outbox.record().notifier.from.is_empty()) {
            return Vec::new();
        }
        let sources = events.iter().filter_map(|event| event.source.strip_prefix("host/")?.parse().ok());
        BTreeSet::from_iter(sources).into_iter().collect()
    }

    /// Offers every notifier the committed events that come next after `after`.
    pub fn deliver(&mut self, now: Now, after: u64, events: &[Arc<Event>], hosts: &[Host]) {
        let page = Page::new(events, hosts, &self.meter);
        for outbox in self.outboxes.values_mut() {
            if outbox.demand(now.steady).is_some_and(|read| read >= after) {
                outbox.take_in(now, &page);
            }
        }
    }

    /// The messages to send now. A notifier has no further one until [`Dispatcher::finish`] is called for this.
    pub fn take_messages(&mut self, now: Moment) -> Vec<Message> {
        self.outboxes.values_mut().filter_map(|outbox| outbox.take_message(now)).collect()
    }

    /// `result` has the receiver's answer in a few words.
    pub fn finish(&mut self, now: Now, message: &Message, result: Result<String, SendError>) {
        let outbox = self.outboxes.get_mut(&message.record.notifier.name);
        // If the notifier was replaced meanwhile, its new version has read these events again.
        if let Some(outbox) = outbox.filter(|outbox| outbox.record().version == message.record.version) {
            outbox.finish(now, result, &mut self.rng);
        }
    }

    pub fn take_report(&mut self, now: Moment) -> Option<ReportNotifiers> {
        if now < self.next_report {
            return None;
        }
        let reports = Vec::from_iter(self.outboxes.values_mut().filter_map(Outbox::take_report));
        if reports.is_empty() {
            return None;
        }
        self.next_report = now + REPORT_EVERY;
        Some(ReportNotifiers(reports))
    }

    pub fn next_deadline(&self, now: Moment) -> Option<Moment> {
        let report = self.outboxes.values().any(Outbox::has_news).then_some(self.next_report);
        self.outboxes.values().filter_map(|outbox| outbox.next_deadline(now)).chain(report).min()
    }
}
