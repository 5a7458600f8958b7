//! What is new in one stream of one attempt. A reader who is far behind gets the end, and skips the rest. A
//! recording is read from its start, a part at a time.

use base64::prelude::{BASE64_STANDARD, Engine};
use leasehand_client::{AttemptId, Chunk, Client, RunId, Stream};
use serde_json::{Value, json};

use super::seek;
use crate::exit::Failure;
use crate::play;
use crate::query::Query;

/// The most that one answer holds.
const WINDOW: u64 = 256 << 10;

pub async fn read(client: &Client, query: &Query) -> Result<Value, Failure> {
    let (attempt, stream): (AttemptId, Stream) = (query.required("attempt")?, query.required("stream")?);
    let asked: u64 = query.optional("offset")?.unwrap_or(0);
    let (mut start, mut chunks) = (asked, window(client, attempt, stream, asked).await?);
    if let Some(known) = chunks.last().map(Chunk::end).filter(|_| size(&chunks) > WINDOW) {
        let probe = |offset| {
            let mut reader = client.output(attempt, stream, offset, false);
            async move { reader.next().await.transpose().map(|chunk| chunk.map(|it| it.end()).filter(|end| *end > offset)) }
        };
        start = seek::end(known, probe).await?.saturating_sub(WINDOW).max(asked);
        chunks = window(client, attempt, stream, start).await?;
    }
    let (mut room, mut next, mut pieces) = (WINDOW as usize, start, Vec::new());
    for chunk in &chunks {
        let data = &chunk.data[..chunk.data.len().min(room)];
        room -= data.len();
        next = chunk.offset + data.len() as u64;
        pieces.push(json!({"dropped": chunk.dropped, "data": BASE64_STANDARD.encode(data)}));
    }
    Ok(json!({"skipped": start - asked, "pieces": pieces, "next": next, "more": size(&chunks) > WINDOW}))
}

/// The next results of a playbook, from whole lines of its output. Unlike [`read`], it skips nothing.
pub async fn results(client: &Client, query: &Query) -> Result<Value, Failure> {
    let (attempt, offset) = (query.required::<AttemptId>("attempt")?, query.optional::<u64>("offset")?.unwrap_or(0));
    let chunks = window(client, attempt, Stream::Stdout, offset).await?;
    let (mut line, mut next, mut events) = (Vec::new(), offset, Vec::new());
    for chunk in &chunks {
        let mut end = chunk.offset;
        for part in chunk.data.split_inclusive(|byte| *byte == b'\n') {
            end += part.len() as u64;
            line.extend_from_slice(part);
            // No result is as long as the window, so such a line is passed over.
            if part.ends_with(b"\n") || line.len() as u64 > WINDOW {
                events.extend(play::Event::parse(&std::mem::take(&mut line)));
                next = end;
            }
        }
    }
    let has_gap = chunks.iter().any(|chunk| chunk.dropped > 0 || chunk.cut);
    Ok(json!({"events": events, "next": next, "more": size(&chunks) > WINDOW, "gap": has_gap}))
}

/// The next lines of a recording. With none, that is all there is so far.
pub async fn recording(client: &Client, query: &Query) -> Result<Value, Failure> {
    let (run, offset) = (query.required::<RunId>("run")?, query.optional::<u64>("offset")?.unwrap_or(0));
    let (mut reader, mut lines) = (client.recording(run, offset), Vec::new());
    while (lines.len() as u64) < WINDOW
        && let Some(more) = reader.next().await.transpose()?
    {
        lines.extend_from_slice(&more);
    }
    Ok(json!({"lines": String::from_utf8_lossy(&lines), "next": offset + lines.len() as u64}))
}

/// The chunks from `offset`, up to the first that passes the window.
async fn window(client: &Client, attempt: AttemptId, stream: Stream, offset: u64) -> Result<Vec<Chunk>, Failure> {
    let (mut reader, mut chunks) = (client.output(attempt, stream, offset, false), Vec::new());
    while size(&chunks) <= WINDOW
        && let Some(chunk) = reader.next().await
    {
        chunks.push(chunk?);
    }
    Ok(chunks)
}

fn size(chunks: &[Chunk]) -> u64 {
    chunks.iter().map(|chunk| chunk.data.len() as u64).sum()
}
