//! The JSON that commands print. Its field names are a promise, so they are spelled out here and not derived.

mod admin;
mod output;
mod run;
mod runbook;
mod trigger;

use std::fmt::Write;
use std::time::Duration;

use leasehand_client::{Event, Progress, Timestamp};
use serde::Serialize;
use serde_json::{Value, json};

pub use admin::{budget, host, identity, issuer, secret, status, token, user};
pub use output::{Pieces, print_run, with_output};
pub use run::{explanation, job, lock, plan, run};
pub use runbook::{approval, policy, runbook};
pub use trigger::{reaction, rule, schedule};

use crate::console::{Console, scrub};
use crate::words;

/// Prints one value on one line.
pub fn print(console: &Console, value: &impl Serialize) {
    console.say(text(value));
}

/// Prints an array on one line, holding only one item's tree at a time.
pub fn print_list<T>(console: &Console, items: &[T], view: impl Fn(&T) -> Value) {
    let items: Vec<_> = items.iter().map(|item| text(&view(item))).collect();
    console.say(format_args!("[{}]", items.join(",")));
}

/// JSON text in which even the control characters that JSON allows are escaped.
fn text(value: &impl Serialize) -> String {
    let plain = serde_json::to_string(value).expect("every key is text");
    if !plain.contains(scrub::is_unsafe) {
        return plain;
    }
    let mut escaped = String::with_capacity(plain.len());
    for c in plain.chars() {
        if scrub::is_unsafe(c) { _ = write!(escaped, "\\u{:04x}", c as u32) } else { escaped.push(c) }
    }
    escaped
}

pub fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

/// The value that JSON text stands for.
pub fn embedded(text: &str) -> Value {
    given(text).map_or(Value::Null, |text| serde_json::from_str(text).unwrap_or_else(|_| text.into()))
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

/// A line of `events`. People read these as they come, so the fields keep this order.
#[derive(Serialize)]
pub struct EventLine<'a> {
    seq: Option<u64>,
    time: Timestamp,
    tag: &'a str,
    source: &'a str,
    data: Value,
}

pub fn event(event: &Event) -> EventLine<'_> {
    let Event { seq, time, tag, source, data, .. } = event;
    EventLine { seq: Some(*seq), time: *time, tag, source, data: embedded(data) }
}

/// Prints a tick in the shape of an event.
pub fn print_progress(console: &Console, progress: &Progress) {
    let job = &progress.job;
    print_derived(console, &format!("job/{}/{}/progress", job.run, words::host_of(job)), self::progress(progress));
}

pub fn progress(progress: &Progress) -> Value {
    let Progress { job, attempt, spent, left, .. } = progress;
    json!({
        "run": job.run, "host": words::host_of(job), "step": job.step, "item": embedded(&job.item), "attempt": attempt.number,
        "spent_ms": millis(*spent), "left_ms": left.map(millis),
    })
}

/// Prints news that is in no log, in the shape of an event.
pub fn print_derived(console: &Console, tag: &str, data: Value) {
    print(console, &EventLine { seq: None, time: words::now(), tag, source: "client", data });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_safe_on_a_terminal_and_reads_back_the_same() {
        let value = json!({"\u{9b}": "\x1b[2J\x7f\u{85}\u{202e}é"});
        let text = text(&value);
        assert_eq!(text, r#"{"\u009b":"\u001b[2J\u007f\u0085\u202eé"}"#);
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), value);
    }

    #[test]
    fn an_events_data_is_json_and_not_a_string() {
        let mut logged = Event::default();
        logged.data = r#"{"hosts":3}"#.into();
        let expected = r#"{"seq":0,"time":"1970-01-01T00:00:00.000Z","tag":"","source":"","data":{"hosts":3}}"#;
        assert_eq!(text(&event(&logged)), expected);
    }
}
