//! The requests that concern notifiers.

use crate::records::NotifierCursor;
use crate::{Notifier, Timestamp};

/// Adds or replaces a notifier.
#[derive(Clone, Debug)]
pub struct PutNotifier {
    pub notifier: Notifier,
    pub user: String,
    /// Only check it.
    pub plan: bool,
}

#[derive(Clone, Debug)]
pub struct RemoveNotifier {
    pub name: String,
    pub user: String,
}

/// Puts in the audit trail that a user has a sample sent. The reply is the notifier to send it with.
#[derive(Clone, Debug)]
pub struct TestNotifier {
    pub name: String,
    pub user: String,
}

/// Tells the leader what the [dispatcher](crate::notify::Dispatcher) has done since its last report.
#[derive(Clone, Debug)]
pub struct ReportNotifiers(pub Vec<NotifierReport>);

/// Stores how far each notifier has read. The reply is the event after which retention must keep the log for them.
#[derive(Clone, Debug)]
pub struct SaveNotifierCursors;

#[derive(Clone, Debug)]
pub struct NotifierReport {
    pub name: String,
    /// Its [`NotifierRecord::id`](crate::records::NotifierRecord::id).
    pub id: u64,
    pub backlog: NotifierBacklog,
    /// Its cursor, unless it has only passed over events.
    pub cursor: Option<Box<NotifierCursor>>,
    pub losses: Vec<Loss>,
}

/// What waits for a notifier. It changes with every event, so the leader keeps it only in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NotifierBacklog {
    /// Nothing waits up to this event.
    pub after: u64,
    pub events: u64,
    /// More may wait in the part of the log that it has not read.
    pub is_capped: bool,
    pub oldest: Option<Timestamp>,
    pub retry_at: Option<Timestamp>,
}

/// Events that a notifier has given up: those that it wanted from `first` to `last`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loss {
    pub first: u64,
    pub last: u64,
    /// Zero if they could not be read.
    pub count: u64,
    /// The least of their depths.
    pub depth: u32,
    pub reason: String,
}
