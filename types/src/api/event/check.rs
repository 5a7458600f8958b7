//! What an event's tag and data must be like, whoever emits it.

use super::Event;
use crate::Refusal;
use crate::admission::ensure;
use crate::limits::MAX_EVENT_BYTES;
use crate::syntax::format_size;

/// First segments that only the system's own events may have, now or later.
const RESERVED: [&str; 12] =
    ["run", "job", "host", "schedule", "rule", "token", "user", "secret", "controller", "cluster", "audit", "system"];

impl Event {
    /// Whether only the system's own events may have this first segment.
    #[doc(hidden)]
    pub fn is_reserved(family: &str) -> bool {
        RESERVED.iter().any(|reserved| reserved.eq_ignore_ascii_case(family))
    }

    /// The JSON text as it is stored.
    #[doc(hidden)]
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
