//! The JSON that commands print. Its field names are a promise, so they are spelled out here and not derived.

mod output;
mod rule;
mod run;
mod workflow;

use std::fmt::Write;
use std::time::Duration;

use leasehand_client::{Event, Host, LockStatus, Plan, Progress, ScheduleStatus, Status, Timestamp, Token};
use serde::Serialize;
use serde_json::{Value, json};

pub use output::{Pieces, print_run};
pub use rule::{reaction, rule};
pub use run::{explanation, job, run};
pub use workflow::workflow;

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
fn embedded(text: &str) -> Value {
    given(text).map_or(Value::Null, |text| serde_json::from_str(text).unwrap_or_else(|_| text.into()))
}

fn millis(duration: Duration) -> u64 {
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
    let Progress { job, attempt, spent, left, .. } = progress;
    let host = words::host_of(job);
    let data = json!({
        "run": job.run, "host": host, "step": job.step, "item": embedded(&job.item), "attempt": attempt.number,
        "spent_ms": millis(*spent), "left_ms": left.map(millis),
    });
    let tag = format!("job/{}/{host}/progress", job.run);
    print(console, &EventLine { seq: None, time: words::now(), tag: &tag, source: "client", data });
}

pub fn host(host: &Host) -> Value {
    json!({
        "name": host.name, "state": host.state, "labels": host.labels, "facts": host.facts,
        "controller": given(&host.controller), "slots": host.slots, "running": host.running, "since": host.since,
        "conflict": given(&host.conflict), "via": host.via,
    })
}

pub fn status(status: &Status) -> Value {
    let controllers = status.controllers.iter().map(|controller| {
        json!({
            "id": controller.id, "address": controller.address, "leader": controller.leader,
            "version": controller.version, "since": controller.since,
        })
    });
    let store = &status.store;
    json!({
        "controllers": controllers.collect::<Value>(),
        "store": {
            "kind": store.kind, "healthy": store.healthy, "problems": store.problems, "size_bytes": store.size_bytes,
            "used_bytes": store.used_bytes, "generation": store.generation,
        },
        "blobs": {"healthy": status.blobs_problem.is_empty(), "problem": given(&status.blobs_problem)},
        "hosts": status.hosts, "hosts_online": status.hosts_online,
    })
}

pub fn token(token: &Token) -> Value {
    let spec = &token.spec;
    json!({
        "id": token.id, "labels": spec.labels, "name": given(&spec.name), "replace": spec.replace,
        "uses": Some(spec.uses.unwrap_or(1)).filter(|uses| *uses > 0), "used": token.used,
        "ephemeral_ms": spec.ephemeral.map(millis), "created_by": token.created_by, "expires_at": token.expires_at,
    })
}

pub fn plan(plan: &Plan) -> Value {
    let steps = plan.steps.iter().map(|step| {
        json!({"id": step.id, "command": step.command, "guarded": step.guarded, "any": step.any, "hosts": step.hosts})
    });
    json!({"hosts": plan.hosts, "offline": plan.offline, "batches": plan.batches, "steps": steps.collect::<Value>()})
}

pub fn lock(lock: &LockStatus) -> Value {
    json!({
        "name": lock.name, "run_lock": lock.run_lock, "limit": lock.limit,
        "holders": lock.holders.iter().map(run::claimant).collect::<Value>(), "holder_count": lock.holder_count,
        "waiters": lock.waiters.iter().map(run::claimant).collect::<Value>(), "waiter_count": lock.waiter_count,
    })
}

pub fn schedule(status: &ScheduleStatus) -> Value {
    let schedule = &status.schedule;
    let timeout = schedule.timeout.unwrap_or(leasehand_model::limits::DEFAULT_TRIGGERED_TIMEOUT);
    json!({
        "name": schedule.name, "cron": given(&schedule.cron), "every_ms": schedule.every.map(millis),
        "timezone": given(&schedule.timezone).unwrap_or("UTC"), "overlap": schedule.overlap,
        "timeout_ms": Some(millis(timeout)).filter(|ms| *ms > 0), "target": schedule.workflow.hosts,
        "author": status.author, "paused": status.paused, "next": status.next, "last_run": status.last_run,
        "live_runs": status.live_runs, "skipped": status.skipped, "missed": status.missed,
    })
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
