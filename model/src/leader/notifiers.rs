//! Answers questions about notifiers.

use std::sync::Arc;

use super::View;
use crate::records::{NotifierCursor, NotifierRecord, SecretRecord};
use crate::{NotifierStatus, Refusal, Timestamp};

/// What the metrics show of a notifier. The fields are those of [`NotifierStatus`].
#[derive(Clone, Debug, PartialEq)]
pub struct NotifierLag {
    pub name: String,
    pub backlog: u64,
    pub oldest: Option<Timestamp>,
    pub failing_since: Option<Timestamp>,
    pub delivered: u64,
    pub given_up: u64,
    pub failed_attempts: u64,
}

impl View<'_> {
    pub fn notifier(self, name: &str) -> Result<NotifierStatus, Refusal> {
        self.catalog.notifiers.status(name)
    }

    /// A page of the notifiers whose names come after `after`.
    pub fn notifiers(self, after: &str, limit: usize) -> Vec<NotifierStatus> {
        self.catalog.notifiers.page(after, limit)
    }

    pub fn notifier_lags(self) -> Vec<NotifierLag> {
        let lags = self.catalog.notifiers.progress().map(|(cursor, backlog)| NotifierLag {
            name: cursor.name.clone(),
            backlog: backlog.events,
            oldest: backlog.oldest,
            failing_since: cursor.failing_since,
            delivered: cursor.delivered,
            given_up: cursor.given_up,
            failed_attempts: cursor.failed_attempts,
        });
        lags.collect()
    }

    /// This changes whenever [`View::notifiers_to_dispatch`] has other definitions.
    pub fn notifiers_revision(self) -> (usize, u64) {
        self.catalog.notifiers.revision()
    }

    /// What a [`Dispatcher`](crate::notify::Dispatcher) works from. In safe mode that is nothing.
    pub fn notifiers_to_dispatch(self) -> Vec<(Arc<NotifierRecord>, NotifierCursor)> {
        if self.cx.config.safe_mode { Vec::new() } else { self.catalog.notifiers.stored() }
    }

    /// The secrets that a notifier sends with, as they now are.
    pub fn secrets_of_notifier(self, record: &NotifierRecord) -> Result<Vec<SecretRecord>, Refusal> {
        Ok(self.catalog.secrets.of_receiver(&record.notifier.receiver, &record.author)?.into_iter().cloned().collect())
    }
}
