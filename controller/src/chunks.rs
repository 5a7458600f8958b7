//! How output is kept in the blob store.
//!
//! Each stream has a folder, `output/RUN/JOB-ATTEMPT-STREAM`, and the recording of a session has
//! `output/RUN/recording`, to which no host can write. The name of each blob in one says which bytes it stands for, in hex,
//! so a repeated upload never shortens an earlier one, and chunks may overlap.
//!
//! | name | what it is |
//! | --- | --- |
//! | `OFFSET-LENGTH-CRC` | a chunk, with its CRC-32C |
//! | `OFFSET-LENGTH` | a chunk of the first release, of which only the length can be checked |
//! | `OFFSET-LENGTH-full`, `OFFSET-LENGTH-deleted` | an empty tombstone, which says why those bytes are missing |
//!
//! The first release reads only a name's offset, and takes the length from the blob. So it reads all three rightly.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use leasehand_model::{AttemptId, Chunk, RunId, Stream};

use crate::blobs::{Blobs, Entry, Result};
use crate::disk::{Disks, Priority};
use crate::layout::OUTPUT;

/// So much of the start of each stream is still stored on a disk that is nearly full.
const ESSENTIAL_BYTES: u64 = 64 << 10;
const DELETES_AT_ONCE: usize = 16;

/// One blob of a stream: a chunk or a tombstone.
#[derive(Clone, Debug)]
pub struct Piece {
    pub span: Range<u64>,
    pub entry: Entry,
    content: Content,
}

#[derive(Clone, Copy, Debug)]
enum Content {
    Bytes { crc: Option<u32> },
    Tombstone(Cause),
}

/// Why bytes that reached a controller are not there.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Full,
    Deleted,
    Damaged,
}

/// Stores a chunk and returns true, or if the disk is too full for that, drops it and returns false.
///
/// To its host a dropped chunk is as good as stored. If it were refused, the job would be held up for nothing.
pub async fn store(blobs: &Blobs, disks: &Disks, chunk: Chunk) -> Result<bool> {
    store_in(blobs, disks, &folder(chunk.attempt, chunk.stream), chunk.offset, chunk.data).await
}

/// The same for a part of a session's recording.
pub async fn store_recording(blobs: &Blobs, disks: &Disks, run: RunId, offset: u64, data: Bytes) -> Result<bool> {
    store_in(blobs, disks, &recording_folder(run), offset, data).await
}

/// A recording's pieces in the order of their offsets.
pub async fn list_recording(blobs: &Blobs, run: RunId) -> Result<Vec<Piece>> {
    blobs.list(&recording_folder(run)).await.map(pieces)
}

async fn store_in(blobs: &Blobs, disks: &Disks, folder: &str, offset: u64, data: Bytes) -> Result<bool> {
    let span = offset..offset + data.len() as u64;
    let priority = if span.end <= ESSENTIAL_BYTES { Priority::Essential } else { Priority::Bulk };
    let Ok(_claim) = disks.claim(data.len() as u64, priority).await else {
        // Without its tombstone the gap is still marked, only not explained.
        if disks.check(0, Priority::Essential).await.is_ok() {
            _ = put_tombstone(blobs, folder, &span, Cause::Full).await;
        }
        return Ok(false);
    };
    let name = format!("{}-{:08x}", stem(folder, &span), crc_fast::crc32_iscsi(&data));
    blobs.put(&name, data).await.map(|()| true)
}

/// A stream's pieces in the order of their offsets: all of them, or those whose names sort after `after`.
pub async fn list(blobs: &Blobs, attempt: AttemptId, stream: Stream, after: Option<&str>) -> Result<Vec<Piece>> {
    let folder = folder(attempt, stream);
    Ok(pieces(match after {
        Some(name) => blobs.list_after(&folder, name).await?,
        None => blobs.list(&folder).await?,
    }))
}

/// The chunks of one run or of all, without tombstones, in the order of their names.
pub async fn list_chunks(blobs: &Blobs, run: Option<RunId>) -> Result<Vec<Piece>> {
    let folder = run.map_or(OUTPUT.to_owned(), |run| format!("{OUTPUT}/{run}"));
    let mut chunks = pieces(blobs.list(&folder).await?);
    chunks.retain(|piece| piece.tombstone().is_none());
    Ok(chunks)
}

/// Replaces chunks by tombstones, one for each stream, from the first of its chunks to the last.
pub async fn delete(blobs: &Blobs, chunks: Vec<Piece>, cause: Cause) -> Result<()> {
    let mut streams = BTreeMap::<String, Vec<Piece>>::new();
    for chunk in chunks {
        let folder = chunk.entry.name.rsplit_once('/').map_or("", |(folder, _)| folder);
        streams.entry(folder.to_owned()).or_default().push(chunk);
    }
    let deletions = stream::iter(streams).map(|(folder, chunks)| delete_of_stream(blobs, folder, chunks, cause));
    deletions.buffer_unordered(DELETES_AT_ONCE).try_collect().await
}

async fn delete_of_stream(blobs: &Blobs, folder: String, chunks: Vec<Piece>, cause: Cause) -> Result<()> {
    let start = chunks.iter().map(|chunk| chunk.span.start).min().unwrap_or(0);
    let span = start..chunks.iter().map(|chunk| chunk.span.end).max().unwrap_or(0);
    // Nothing else tells how long a lost attempt's stream was, so the tombstone comes first. But a disk can be too
    // full even for that, and then it has to come last.
    let marked = put_tombstone(blobs, &folder, &span, cause).await.is_ok();
    for chunk in chunks {
        blobs.delete(&chunk.entry.name).await?;
    }
    if marked { Ok(()) } else { put_tombstone(blobs, &folder, &span, cause).await }
}

impl Piece {
    /// The chunk's bytes if they are as they were written, or else why they cannot be had.
    pub async fn read(&self, blobs: &Blobs) -> Result<std::result::Result<Bytes, Cause>> {
        let crc = match self.content {
            Content::Bytes { crc } => crc,
            Content::Tombstone(cause) => return Ok(Err(cause)),
        };
        if self.entry.size == self.len() {
            let Some(data) = blobs.get_once(&self.entry.name).await? else { return Ok(Err(Cause::Deleted)) };
            if data.len() as u64 == self.len() && crc.is_none_or(|crc| crc == crc_fast::crc32_iscsi(&data)) {
                return Ok(Ok(data));
            }
        }
        tracing::warn!("the blob {} is damaged, so its output is marked as dropped; put back a copy", self.entry.name);
        Ok(Err(Cause::Damaged))
    }

    /// Why its bytes are missing, if it is a tombstone.
    pub fn tombstone(&self) -> Option<Cause> {
        match self.content {
            Content::Tombstone(cause) => Some(cause),
            Content::Bytes { .. } => None,
        }
    }

    pub fn len(&self) -> u64 {
        self.span.end - self.span.start
    }

    /// Other files, such as a copying tool's temporary ones, are no pieces.
    fn parse(entry: Entry) -> Option<Piece> {
        let mut parts = entry.name.rsplit('/').next()?.splitn(3, '-');
        let mut number = || u64::from_str_radix(parts.next()?, 16).ok();
        let (offset, length) = (number()?, number()?);
        let content = match parts.next() {
            None => Content::Bytes { crc: None },
            Some(word) => match [Cause::Full, Cause::Deleted].into_iter().find(|cause| cause.suffix() == word) {
                Some(cause) => Content::Tombstone(cause),
                None => Content::Bytes { crc: Some(u32::from_str_radix(word, 16).ok()?) },
            },
        };
        Some(Piece { span: offset..offset.checked_add(length)?, entry, content })
    }
}

impl Cause {
    /// What a reader is told.
    pub fn explanation(self) -> &'static str {
        match self {
            Cause::Full => "the controller's disk was full",
            Cause::Deleted => "it was deleted",
            Cause::Damaged => "it is damaged in the blob store",
        }
    }

    fn suffix(self) -> &'static str {
        match self {
            Cause::Full => "full",
            Cause::Deleted => "deleted",
            Cause::Damaged => "damaged",
        }
    }
}

async fn put_tombstone(blobs: &Blobs, folder: &str, span: &Range<u64>, cause: Cause) -> Result<()> {
    blobs.put(&format!("{}-{}", stem(folder, span), cause.suffix()), Bytes::new()).await
}

fn pieces(entries: Vec<Entry>) -> Vec<Piece> {
    entries.into_iter().filter_map(Piece::parse).collect()
}

fn stem(folder: &str, span: &Range<u64>) -> String {
    format!("{folder}/{:016x}-{:08x}", span.start, span.end - span.start)
}

fn folder(attempt: AttemptId, stream: Stream) -> String {
    format!("{OUTPUT}/{}/{}-{}-{stream}", attempt.run, attempt.job, attempt.number)
}

fn recording_folder(run: RunId) -> String {
    format!("{OUTPUT}/{run}/recording")
}
