//! Reads the output of a playbook's job, which is results by host and task as lines of JSON.

use std::collections::BTreeMap;

use leasehand_client::{AttemptId, Chunk, Client, Error, Job, Stream};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::output;

/// A longer line is no result, and is passed on as it is.
const MAX_LINE: usize = 1 << 20;
/// The recap ends the output. This much holds it for the most hosts that a run may have.
const RECAP_WITHIN: u64 = 8 << 20;

#[derive(Deserialize, Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Event {
    Play { name: String, hosts: u32 },
    Task { number: u32, name: String, host: String, state: String, message: Option<String> },
    Recap(Recap),
}

#[derive(Deserialize, Serialize)]
pub struct Recap {
    host: String,
    ok: u64,
    changed: u64,
    failed: u64,
    unreachable: u64,
    skipped: u64,
}

/// Turns the results of playbooks into text for people. It holds each attempt's unfinished line.
#[derive(Default)]
pub struct Renderer(BTreeMap<AttemptId, Vec<u8>>);

impl Event {
    /// None for a line that something other than our callback has printed.
    pub fn parse(line: &[u8]) -> Option<Event> {
        serde_json::from_slice(line).ok()
    }

    /// Empty for the mere start of a task.
    fn text(&self) -> String {
        let text = match self {
            Event::Play { name, hosts: 0 } => format!("play {name}: no host matches"),
            Event::Play { name, .. } => format!("play {name}"),
            Event::Task { state, message: None, .. } if state == "running" => return String::new(),
            Event::Task { name, host, state, message: None, .. } => format!("{host} | {state} | {name}"),
            Event::Task { name, host, state, message: Some(said), .. } => format!("{host} | {state} | {name}: {said}"),
            Event::Recap(Recap { host, ok, changed, failed, unreachable, skipped }) => format!(
                "{host} | recap | ok={ok} changed={changed} failed={failed} unreachable={unreachable} skipped={skipped}"
            ),
        };
        // What a host has said must not pass for the result of another.
        text.replace('\n', "\n    ") + "\n"
    }
}

impl Renderer {
    /// Any other job's output, and a playbook's standard error, come back as they are.
    pub fn render(&mut self, job: &Job, mut chunk: Chunk) -> Chunk {
        if !job.playbook || chunk.stream != Stream::Stdout {
            return chunk;
        }
        let (line, mut text) = (self.0.entry(chunk.attempt).or_default(), Vec::new());
        if chunk.dropped > 0 {
            line.clear();
        }
        for part in chunk.data.split_inclusive(|byte| *byte == b'\n') {
            line.extend_from_slice(part);
            if part.ends_with(b"\n") || line.len() > MAX_LINE {
                let whole = std::mem::take(line);
                text.extend(Event::parse(&whole).map_or(whole, |event| event.text().into_bytes()));
            }
        }
        chunk.data = text.into();
        chunk
    }

    /// Forgets an attempt, and returns its last line if that has no end.
    pub fn end(&mut self, attempt: AttemptId) -> Option<Chunk> {
        let rest = self.0.remove(&attempt).filter(|rest| !rest.is_empty())?;
        Some(Chunk::new(attempt, Stream::Stdout, 0, rest.into()))
    }
}

/// The counts for each host of a job's latest attempt, or null if that has not come so far.
pub async fn recap(client: &Client, job: &Job) -> Result<Value, Error> {
    let attempt = job.attempts.last();
    let Some((attempt, extent)) = attempt.zip(attempt.and_then(|last| output::extent(last, Stream::Stdout))) else {
        return Ok(Value::Null);
    };
    let (mut chunks, mut tail) =
        (client.output(attempt.id, Stream::Stdout, extent.size.saturating_sub(RECAP_WITHIN), false), Vec::new());
    while let Some(chunk) = chunks.next().await.transpose()? {
        tail.extend_from_slice(&chunk.data);
    }
    let of_host = |line| match Event::parse(line)? {
        Event::Recap(Recap { host, ok, changed, failed, unreachable, skipped }) => Some((
            host,
            json!({"ok": ok, "changed": changed, "failed": failed, "unreachable": unreachable, "skipped": skipped}),
        )),
        Event::Play { .. } | Event::Task { .. } => None,
    };
    let hosts = Map::from_iter(tail.split(|byte| *byte == b'\n').filter_map(of_host));
    Ok(if hosts.is_empty() { Value::Null } else { hosts.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_become_lines_wherever_the_chunks_end_and_other_text_stays() {
        let output = concat!(
            r#"{"event": "task", "number": 1, "name": "a", "host": "h1", "state": "running"}"#,
            "\nPausing\n",
            r#"{"event": "task", "number": 1, "name": "é", "host": "h1", "state": "failed", "message": "x\nh2 | ok | a"}"#,
            "\nrest",
        );
        let (mut renderer, mut job) = (Renderer::default(), Job::default());
        job.playbook = true;
        let chunk = |byte: u8| Chunk::new(AttemptId::default(), Stream::Stdout, 0, vec![byte].into());
        let mut text = Vec::from_iter(output.bytes().flat_map(|byte| renderer.render(&job, chunk(byte)).data));
        text.extend(renderer.end(AttemptId::default()).unwrap().data);
        assert_eq!(String::from_utf8(text).unwrap(), "Pausing\nh1 | failed | é: x\n    h2 | ok | a\nrest");
    }
}
