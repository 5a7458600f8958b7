//! An event from a user, a host or the webhook, and the checks that it must pass to enter the log.

use super::IdempotencyKey;
use crate::admission::{clipped, ensure};
use crate::limits::MAX_TAG_BYTES;
use crate::{Event, EventKind, Refusal, RunId};

/// A request to add an event.
#[derive(Clone, Debug, Default)]
pub struct Emission {
    pub tag: String,
    /// JSON text; empty for `{}`.
    pub data: String,
    /// From the connection, never from the request.
    pub source: String,
    pub key: Option<IdempotencyKey>,
    /// Recognises the same request when a client repeats it; zero if there is none.
    pub request: u64,
    /// The run whose job emits it, so that a rule that triggers itself is noticed.
    pub cause: Option<RunId>,
}

impl Emission {
    /// The event, before it has a number.
    pub fn event(&self) -> Result<Event, Refusal> {
        let tag = self.tag.trim();
        let wrong = |why: String| format!("the tag {:?} {why}", clipped(tag, 80));
        ensure(tag.len() <= MAX_TAG_BYTES, || wrong(format!("is longer than {MAX_TAG_BYTES} bytes")))?;
        ensure(!tag.split('/').any(str::is_empty) && !tag.contains(|c: char| c.is_control() || c == '*'), || {
            wrong("must be segments joined by `/`, with no `*`, as in deploy/web/done".into())
        })?;
        let family = tag.split('/').next().unwrap_or_default();
        ensure(!Event::is_reserved(family), || {
            wrong(format!("is under {family}/, which is reserved for the system's own events"))
        })?;
        Ok(Event {
            kind: EventKind::Emitted,
            tag: tag.to_owned(),
            source: self.source.clone(),
            data: Event::checked_data(&self.data)?.to_owned(),
            ..Default::default()
        })
    }
}
