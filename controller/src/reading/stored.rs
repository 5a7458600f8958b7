//! Finds what the blob store has at an offset of one stream, with few listings and without ever inventing a gap.
//!
//! Chunks are uploaded in order, so it mostly suffices to list the names after the last one seen. But such a listing can
//! lack a chunk that is there: a restarted agent uploads again from an earlier offset, under a name that sorts before
//! those already seen, and a directory that is listed while it grows can show a chunk without the one before. So a gap
//! is believed only on a whole listing that began after the bytes beyond it were known to be stored.

use std::collections::VecDeque;
use std::ops::Range;

use leasehand_model::{AttemptId, Stream};

use crate::blobs::{Blobs, Result};
use crate::chunks::{self, Cause, Piece};

/// One reader's knowledge of a stream's blobs. The offsets that it is asked for must not fall.
pub struct Listing {
    blobs: Blobs,
    attempt: AttemptId,
    stream: Stream,
    /// Both are in the order of their offsets. Where they overlap, the chunk counts.
    chunks: VecDeque<Piece>,
    tombstones: VecDeque<(Range<u64>, Cause)>,
    last_name: Option<String>,
    /// No chunk below this offset is missing from `chunks`.
    complete_below: u64,
}

/// What is at an offset.
#[derive(Debug)]
pub enum Found {
    Chunk(Piece),
    Gap {
        end: u64,
        cause: Option<Cause>,
    },
    /// Nothing is stored here or further on, so far.
    Nothing,
}

impl Listing {
    pub fn new(blobs: Blobs, attempt: AttemptId, stream: Stream) -> Listing {
        Listing {
            blobs,
            attempt,
            stream,
            chunks: VecDeque::new(),
            tombstones: VecDeque::new(),
            last_name: None,
            complete_below: 0,
        }
    }

    /// `stored` is an offset below which the host has uploaded whatever it ever will. This is safe to cancel.
    pub async fn find(&mut self, offset: u64, stored: u64) -> Result<Found> {
        if let Some(found) = self.find_cached(offset, stored) {
            return Ok(found);
        }
        if let Some(last) = &self.last_name {
            let pieces = chunks::list(&self.blobs, self.attempt, self.stream, Some(last)).await?;
            self.add(pieces);
            if let Some(found) = self.find_cached(offset, stored) {
                return Ok(found);
            }
        }
        loop {
            let starts = [self.chunks.back().map(|it| it.span.start), self.tombstones.back().map(|it| it.0.start)];
            let known = starts.into_iter().flatten().fold(stored, u64::max);
            let pieces = chunks::list(&self.blobs, self.attempt, self.stream, None).await?;
            self.chunks.clear();
            self.tombstones.clear();
            self.add(pieces);
            self.complete_below = known;
            match self.find_cached(offset, stored) {
                Some(found) => return Ok(found),
                None if self.chunks.is_empty() && self.tombstones.is_empty() => return Ok(Found::Nothing),
                None => {}
            }
        }
    }

    /// Drops the chunk that was just found, because it cannot be read. Whatever part of it no other chunk covers
    /// becomes a gap with this cause.
    pub fn discard(&mut self, cause: Cause) {
        if let Some(chunk) = self.chunks.pop_front() {
            self.tombstones.push_front((chunk.span, cause));
        }
    }

    /// Whether blobs have been listed, and all the chunks among them passed.
    pub fn is_used_up(&self, offset: u64) -> bool {
        self.last_name.is_some() && self.chunks.iter().all(|chunk| chunk.span.end <= offset)
    }

    /// `None` if it takes another listing to be sure.
    fn find_cached(&mut self, offset: u64, stored: u64) -> Option<Found> {
        while self.chunks.pop_front_if(|chunk| chunk.span.end <= offset).is_some() {}
        while self.tombstones.pop_front_if(|(span, _)| span.end <= offset).is_some() {}
        let next_chunk = match self.chunks.front() {
            Some(chunk) if chunk.span.start <= offset => return Some(Found::Chunk(chunk.clone())),
            next => next.map(|chunk| chunk.span.start),
        };
        let next_tombstone = match self.tombstones.front() {
            Some((span, cause)) if span.start <= offset => {
                return Some(Found::Gap { end: span.end.min(next_chunk.unwrap_or(u64::MAX)), cause: Some(*cause) });
            }
            next => next.map(|(span, _)| span.start),
        };
        let end = next_chunk.into_iter().chain(next_tombstone).min().unwrap_or(stored);
        (offset < end && end <= self.complete_below).then_some(Found::Gap { end, cause: None })
    }

    fn add(&mut self, pieces: Vec<Piece>) {
        if let Some(last) = pieces.last() {
            self.last_name = Some(last.entry.name.clone());
        }
        for piece in pieces {
            match piece.tombstone() {
                Some(cause) => self.tombstones.push_back((piece.span, cause)),
                None => self.chunks.push_back(piece),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use leasehand_model::Chunk;

    use super::*;
    use crate::Settings;
    use crate::disk::Disks;

    fn open() -> (tempfile::TempDir, Listing) {
        let dir = tempfile::tempdir().unwrap();
        let blobs = Blobs::open(dir.path().to_str().unwrap()).unwrap();
        (dir, Listing::new(blobs, AttemptId::default(), Stream::Stdout))
    }

    async fn upload(listing: &Listing, span: Range<u64>) {
        let disks = Disks::new(&Settings { disk_reserve: Some(0), ..Settings::new("") }, &listing.blobs);
        let chunk = Chunk::new(listing.attempt, listing.stream, span.start, vec![0; span.count()].into());
        assert!(chunks::store(&listing.blobs, &disks, chunk).await.unwrap());
    }

    #[tokio::test]
    async fn a_chunk_whose_name_sorts_before_those_seen_is_found() {
        // With a later chunk and without, and whether or not the host has said how much is stored.
        for (later, stored) in [(false, 0), (false, 30), (true, 0), (true, 40)] {
            let (_dir, mut listing) = open();
            upload(&listing, 0..10).await;
            upload(&listing, 10..20).await;
            assert!(matches!(listing.find(10, 20).await.unwrap(), Found::Chunk(_)));
            upload(&listing, 0..30).await;
            if later {
                upload(&listing, 30..40).await;
            }
            let found = listing.find(20, stored).await.unwrap();
            assert!(matches!(&found, Found::Chunk(chunk) if chunk.span == (0..30)), "{found:?}");
        }
    }

    #[tokio::test]
    async fn a_gap_in_a_listing_that_raced_with_uploads_is_not_believed() {
        let (_dir, mut listing) = open();
        upload(&listing, 0..10).await;
        upload(&listing, 20..30).await;
        assert!(matches!(listing.find(0, 10).await.unwrap(), Found::Chunk(_)));
        upload(&listing, 10..15).await;
        assert!(matches!(listing.find(10, 10).await.unwrap(), Found::Chunk(chunk) if chunk.span == (10..15)));
        assert!(matches!(listing.find(15, 10).await.unwrap(), Found::Gap { end: 20, cause: None }));
        assert!(matches!(listing.find(30, 10).await.unwrap(), Found::Nothing));
    }
}
