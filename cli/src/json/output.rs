//! Jobs' output as JSON: cut to a limit inside a run's document, or whole in a stream of lines.

use std::cell::Cell;
use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::{StreamExt, stream};
use leasehand_client::Client;
use leasehand_client::{AttemptId, Chunk, Job, Run, Stream};
use serde_json::{Value, json};

use super::EventLine;
use crate::console::{Console, Source, scrub};
use crate::exit::Failure;
use crate::{output, words};

/// Output of one stream in a run's document.
const MAX_STREAM: usize = 1 << 20;
/// Output of all streams in a run's document. Once it is spent, each further stream still gets `MIN_STREAM`.
const MAX_TOTAL: usize = 64 << 20;
const MIN_STREAM: usize = 2 << 10;

/// Prints a run with its jobs and their output. Only a few jobs' output is in memory at once.
pub async fn print_run(console: &Console, client: &Client, run: &Run, jobs: &[Job]) -> Result<(), Failure> {
    let head = super::text(&super::run(run));
    console.raw(head.strip_suffix('}').unwrap_or(&head).as_bytes());
    console.raw(br#","jobs":["#);
    let mut separator = "";
    with_output(client, jobs, async |view| {
        console.raw(std::mem::replace(&mut separator, ",").as_bytes());
        console.raw(super::text(&view).as_bytes());
        Ok(console.make_room().await?)
    })
    .await?;
    console.raw(b"]}\n");
    Ok(())
}

/// Gives each job, with the start of its output, to `take`.
pub async fn with_output(
    client: &Client,
    jobs: &[Job],
    mut take: impl AsyncFnMut(Value) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let left = Cell::new(MAX_TOTAL);
    let limit = || left.get().clamp(MIN_STREAM, MAX_STREAM);
    let read = async |job| {
        let of = |stream| Excerpt::read(client, job, stream, limit());
        (job, futures::join!(of(Stream::Stdout), of(Stream::Stderr)))
    };
    let mut jobs = stream::iter(jobs).map(read).buffered(output::READERS);
    while let Some((job, excerpts)) = jobs.next().await {
        let mut view = super::run::job(job);
        for (stream, mut excerpt) in Stream::ALL.iter().zip(<[Excerpt; 2]>::from(excerpts)) {
            excerpt.cut(limit());
            left.set(left.get().saturating_sub(excerpt.bytes.len()));
            excerpt.add_to(&mut view, *stream);
        }
        if job.playbook {
            // As with output, the job's state is worth having even if this cannot be read.
            view["recap"] = crate::play::recap(client, job).await.unwrap_or_default();
        }
        take(view).await?;
    }
    Ok(())
}

/// The start of one stream of a job's latest attempt.
#[derive(Default)]
struct Excerpt {
    bytes: Vec<u8>,
    size: u64,
    dropped: u64,
    truncated: bool,
    error: Option<String>,
}

impl Excerpt {
    async fn read(client: &Client, job: &Job, stream: Stream, limit: usize) -> Excerpt {
        let mut excerpt = Excerpt::default();
        let Some(attempt) = job.attempts.last() else { return excerpt };
        let mut chunks = output::read(client, attempt, stream);
        while let Some(chunk) = chunks.next().await {
            match chunk {
                Ok(chunk) => excerpt.push(&chunk, limit),
                // The document has begun, and the jobs' states are worth having without their output.
                Err(error) => (excerpt.error, excerpt.truncated) = (Some(error.to_string()), true),
            }
            if excerpt.truncated {
                break;
            }
        }
        if let Some(extent) = output::extent(attempt, stream) {
            excerpt.size = extent.size.max(excerpt.size);
            excerpt.dropped = extent.dropped.max(excerpt.dropped);
        }
        excerpt
    }

    fn push(&mut self, chunk: &Chunk, limit: usize) {
        self.size = chunk.end();
        self.dropped += chunk.dropped;
        // Text from both sides of a gap would read as if it were one.
        if chunk.cut || chunk.dropped > 0 && !self.bytes.is_empty() {
            self.stop();
        } else {
            self.bytes.extend_from_slice(&chunk.data);
            self.cut(limit);
        }
    }

    fn cut(&mut self, limit: usize) {
        if self.bytes.len() > limit {
            self.bytes.truncate(limit);
            self.stop();
        }
    }

    /// Half a character at the cut must not turn text into base64.
    fn stop(&mut self) {
        self.bytes.truncate(self.bytes.len() - scrub::unfinished_character(&self.bytes));
        self.truncated = true;
    }

    fn add_to(self, job: &mut Value, stream: Stream) {
        job[format!("{stream}_size")] = self.size.into();
        job[format!("{stream}_dropped")] = self.dropped.into();
        job[format!("{stream}_truncated")] = (self.truncated || self.dropped > 0).into();
        if let Some(error) = self.error {
            job[format!("{stream}_error")] = error.into();
        }
        add_bytes(job, stream.as_str(), &self.bytes);
    }
}

fn add_bytes(object: &mut Value, key: &str, bytes: &[u8]) {
    match str::from_utf8(bytes) {
        Ok(text) => object[key] = text.into(),
        Err(_) => object[format!("{key}_base64")] = BASE64_STANDARD.encode(bytes).into(),
    }
}

/// Prints output piece by piece: as lines that have the shape of events, or as the items of one array.
pub struct Pieces<'a> {
    console: &'a Console,
    /// In an array, what goes before the next item.
    separator: Option<&'static str>,
    /// Half a character waits for its other half, so that text stays text wherever the chunks end.
    unfinished: BTreeMap<Source, Chunk>,
}

impl<'a> Pieces<'a> {
    pub fn lines(console: &'a Console) -> Pieces<'a> {
        Pieces { console, separator: None, unfinished: BTreeMap::new() }
    }

    pub fn array(console: &'a Console) -> Pieces<'a> {
        Pieces { console, separator: Some("["), unfinished: BTreeMap::new() }
    }

    pub fn push(&mut self, job: &Job, mut chunk: Chunk) {
        let source = (chunk.attempt, chunk.stream);
        match self.unfinished.remove(&source) {
            Some(start) if chunk.dropped > 0 || chunk.cut => self.print(job, &start),
            Some(start) => (chunk.offset, chunk.data) = (start.offset, [start.data, chunk.data].concat().into()),
            None => {}
        }
        let rest = chunk.data.split_off(chunk.data.len() - scrub::unfinished_character(&chunk.data));
        if !rest.is_empty() {
            self.unfinished.insert(source, Chunk::new(chunk.attempt, chunk.stream, chunk.end(), rest.to_vec().into()));
        }
        if !chunk.data.is_empty() || chunk.dropped > 0 || chunk.cut {
            self.print(job, &chunk);
        }
    }

    pub fn end(&mut self, job: &Job, attempt: AttemptId) {
        for stream in Stream::ALL {
            if let Some(rest) = self.unfinished.remove(&(attempt, *stream)) {
                self.print(job, &rest);
            }
        }
    }

    pub fn finish(self) {
        match self.separator {
            Some("[") => self.console.raw(b"[]\n"),
            Some(_) => self.console.raw(b"]\n"),
            None => {}
        }
    }

    fn print(&mut self, job: &Job, chunk: &Chunk) {
        let (run, host) = (chunk.attempt.run, words::host_of(job));
        let mut piece = json!({
            "run": run, "host": host, "step": job.step, "attempt": chunk.attempt.number, "stream": chunk.stream,
            "offset": chunk.offset, "dropped": chunk.dropped,
        });
        if chunk.cut {
            piece["cut"] = true.into();
        }
        if !chunk.cause.is_empty() {
            piece["cause"] = chunk.cause.as_str().into();
        }
        add_bytes(&mut piece, "text", &chunk.data);
        if let Some(separator) = &mut self.separator {
            self.console.raw(std::mem::replace(separator, ",").as_bytes());
            return self.console.raw(super::text(&piece).as_bytes());
        }
        let (tag, source) = (format!("job/{run}/{host}/output"), format!("host/{host}"));
        super::print(
            self.console,
            &EventLine { seq: None, time: words::now(), tag: &tag, source: &source, data: piece },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunk(offset: u64, data: &[u8]) -> Chunk {
        Chunk::new(AttemptId::default(), Stream::Stdout, offset, data.to_vec().into())
    }

    fn shown(chunks: &[Chunk], limit: usize) -> Value {
        let (mut excerpt, mut job) = (Excerpt::default(), json!({}));
        chunks.iter().for_each(|chunk| excerpt.push(chunk, limit));
        excerpt.add_to(&mut job, Stream::Stdout);
        job
    }

    #[test]
    fn output_that_just_fits_is_whole() {
        let expected = json!({"stdout": "aé", "stdout_size": 3, "stdout_dropped": 0, "stdout_truncated": false});
        assert_eq!(shown(&[chunk(0, b"a\xc3"), chunk(2, b"\xa9")], 3), expected);
    }

    #[test]
    fn long_text_is_cut_between_characters_and_marked() {
        let expected = json!({"stdout": "é", "stdout_size": 4, "stdout_dropped": 0, "stdout_truncated": true});
        assert_eq!(shown(&[chunk(0, "éé".as_bytes())], 3), expected);
    }

    #[test]
    fn other_bytes_come_as_base64() {
        let job = shown(&[chunk(0, b"\xff\0")], 9);
        assert_eq!((job.get("stdout"), &job["stdout_base64"]), (None, &json!("/wA=")));
    }

    #[test]
    fn an_excerpt_stops_at_a_gap() {
        let mut after = chunk(10, b"tail");
        after.dropped = 6;
        let expected = json!({"stdout": "head", "stdout_size": 14, "stdout_dropped": 6, "stdout_truncated": true});
        assert_eq!(shown(&[chunk(0, b"head"), after], 99), expected);
    }

    #[test]
    fn streamed_text_survives_a_chunk_that_ends_inside_a_character() {
        let (console, job) = (Console::default(), Job::default());
        let mut lines = Pieces::lines(&console);
        lines.push(&job, chunk(0, b"a\xc3"));
        lines.push(&job, chunk(2, b"\xa9\xc3"));
        lines.end(&job, AttemptId::default());
        let data: Vec<_> =
            console.text().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["data"].take()).collect();
        assert_eq!((&data[0]["text"], &data[1]["text"], &data[1]["offset"]), (&json!("a"), &json!("é"), &json!(1)));
        assert_eq!((&data[2]["text_base64"], data.len()), (&json!("ww=="), 3));
    }
}
