//! An event from a user, a host or the webhook, and the checks that it must pass to enter the log.

use super::IdempotencyKey;
use crate::admission::{clipped, ensure};
use crate::limits::{MAX_EVENT_BYTES, MAX_TAG_BYTES};
use crate::syntax::format_size;
use crate::{Event, EventKind, Refusal, RunId};

/// First segments that only the system's own events may have, now or later.
const RESERVED: [&str; 12] =
    ["run", "job", "host", "schedule", "rule", "token", "user", "secret", "controller", "cluster", "audit", "system"];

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
        ensure(!Emission::is_reserved(family), || {
            wrong(format!("is under {family}/, which is reserved for the system's own events"))
        })?;
        Ok(Event {
            kind: EventKind::Emitted,
            tag: tag.to_owned(),
            source: self.source.clone(),
            data: Emission::checked_data(&self.data)?.to_owned(),
            ..Default::default()
        })
    }

    /// Whether only the system's own events may have this first segment.
    pub(crate) fn is_reserved(family: &str) -> bool {
        RESERVED.iter().any(|reserved| reserved.eq_ignore_ascii_case(family))
    }

    /// The JSON text as it is stored.
    pub fn checked_data(data: &str) -> Result<&str, Refusal> {
        ensure(data.len() <= MAX_EVENT_BYTES, || {
            format!("the event's data is too large; the limit is {}", format_size(MAX_EVENT_BYTES as u64))
        })?;
        let data = Some(data.trim_start_matches('\u{feff}').trim()).filter(|data| !data.is_empty()).unwrap_or("{}");
        // It is read again inside an envelope, so it must leave room under the parser's limit on nesting.
        serde_json::from_str::<serde::de::IgnoredAny>(data)
            .and_then(|_| serde_json::from_str::<serde_json::Value>(&format!("[[[[{data}]]]]")))
            .map_err(|error| Refusal::invalid(format!("the event's data is not JSON: {error}")))?;
        Ok(data)
    }
}
