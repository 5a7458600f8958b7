//! What is stored of a notifier.

use crate::{Notification, Notifier, Timestamp};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NotifierRecord {
    pub notifier: Notifier,
    pub author: String,
    /// A random number that outlasts replacements. It tells this notifier from a removed one of the same name, and keeps
    /// the ids of its messages apart from those of any other cluster.
    pub id: u64,
    /// The event with which it was last added or replaced.
    pub version: u64,
}

/// The part of a notifier that its deliveries rewrite.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NotifierCursor {
    pub name: String,
    /// Every event up to this one has been delivered, given up or passed over.
    pub through: u64,
    pub delivered: u64,
    pub given_up: u64,
    pub failed_attempts: u64,
    pub failing_since: Option<Timestamp>,
    pub last_error: String,
    pub last_delivered_at: Option<Timestamp>,
    /// Newest first.
    pub deliveries: Vec<Notification>,
    /// Oldest first.
    pub alerts: Vec<OpenAlert>,
}

/// A PagerDuty alert that was triggered, and is resolved once all that it is about has recovered.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OpenAlert {
    pub dedup_key: String,
    /// A hash of each host, schedule or the like that has not recovered. One alert may have thousands.
    pub subjects: Vec<u64>,
}
