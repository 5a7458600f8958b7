//! Takes events from users, hosts and webhooks into the log.

use super::Leader;
use super::submit::{KEY_MEMORY, REQUEST_MEMORY};
use crate::admission::{clipped, ensure};
use crate::limits::{MAX_EVENT_BYTES, MAX_TAG_BYTES};
use crate::records::KeyRecord;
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
    /// Hashes of the idempotency key and of the content.
    pub key: Option<(String, String)>,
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
        ensure(!RESERVED.iter().any(|reserved| reserved.eq_ignore_ascii_case(family)), || {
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

impl Leader {
    /// Returns the event's number, and whether an earlier request with its key made it.
    pub fn emit(&mut self, emission: Emission) -> Result<(u64, bool), Refusal> {
        let event = emission.event()?;
        let keyed = emission.key.is_some();
        let memory = if keyed { KEY_MEMORY } else { REQUEST_MEMORY };
        let key = emission
            .key
            .or_else(|| (emission.request != 0).then(|| (format!("{:016x}", emission.request), String::new())));
        if let Some((key, content)) = &key
            && let Some(earlier) = self.key_record(key, content)?
        {
            return Ok((earlier.event, keyed));
        }
        self.check_room()?;
        let depth = emission.cause.and_then(|run| self.depth_of(run)).unwrap_or(0);
        self.out.event(self.now, Event { depth, ..event });
        let event = self.out.head.event;
        if let Some((key, content)) = key {
            self.save_key(KeyRecord {
                key,
                content,
                event,
                forget: Some(self.now.steady + memory),
                ..Default::default()
            });
        }
        Ok((event, false))
    }

    fn depth_of(&self, run: RunId) -> Option<u32> {
        self.runs.get(&run).map(|run| run.course.record.depth).or_else(|| self.finished.get(run).map(|run| run.depth))
    }
}
