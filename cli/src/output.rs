//! Reads what an attempt has written so far.

use std::collections::VecDeque;

use futures::future::join_all;
use futures::stream::{self, LocalBoxStream, StreamExt};
use leasehand_client::{Attempt, Chunk, Ending, Extent, Stream};
use leasehand_client::{Client, Error};

/// How many jobs' output is read at once.
pub const READERS: usize = 8;

/// The streams that [`ReadAhead`] asks for at once, the most that one of them may have, and the most that all may.
const AHEAD: (usize, u64, u64) = (256, 1 << 20, 16 << 20);

type Chunks<'a> = LocalBoxStream<'a, Result<Chunk, Error>>;

/// Reads one stream of many attempts in their order, without a round trip for each.
///
/// Small streams are read whole, many at once. Any other is opened only in its turn, because a controller sheds streams
/// that are left unread.
pub struct ReadAhead<'a> {
    client: &'a Client,
    stream: Stream,
    unread: VecDeque<&'a Attempt>,
    ready: VecDeque<Chunks<'a>>,
}

impl<'a> ReadAhead<'a> {
    pub fn new(client: &'a Client, attempts: impl Iterator<Item = &'a Attempt>, stream: Stream) -> ReadAhead<'a> {
        ReadAhead { client, stream, unread: attempts.collect(), ready: VecDeque::new() }
    }

    /// The next attempt's output.
    pub async fn next(&mut self) -> Chunks<'a> {
        if self.ready.is_empty() {
            let (mut reads, mut bytes) = (Vec::new(), 0);
            while reads.len() < AHEAD.0
                && bytes < AHEAD.2
                && let Some(attempt) = self.unread.pop_front()
            {
                let chunks = read(self.client, attempt, self.stream);
                // After a crash, an attempt may have more than its result says.
                let is_exact = attempt.result.as_ref().is_some_and(|result| result.ending != Ending::Unknown);
                let size =
                    extent(attempt, self.stream).map(|extent| extent.size).filter(|size| is_exact && *size <= AHEAD.1);
                bytes += size.unwrap_or(0);
                reads.push(async move {
                    if size.is_some() { stream::iter(chunks.collect::<Vec<_>>().await).boxed_local() } else { chunks }
                });
            }
            self.ready = join_all(reads).await.into();
        }
        self.ready.pop_front().unwrap_or_else(|| stream::empty().boxed_local())
    }
}

/// The size of a stream, once the host has reported it.
pub fn extent(attempt: &Attempt, stream: Stream) -> Option<&Extent> {
    attempt.result.as_ref().or(attempt.late_result.as_ref()).map(|outcome| outcome.extent(stream))
}

/// Makes no call if the whole stream came with the attempt's record.
pub fn read<'a>(client: &'a Client, attempt: &Attempt, stream: Stream) -> Chunks<'a> {
    // A host that crashed may have uploaded more than it still found afterwards.
    let outcome = attempt.result.as_ref().or(attempt.late_result.as_ref());
    match extent(attempt, stream).filter(|_| outcome.is_some_and(|it| it.ending != Ending::Unknown || !it.ran)) {
        Some(extent) if extent.size == 0 => stream::empty().boxed_local(),
        Some(extent) if extent.size == extent.tail.len() as u64 => {
            stream::iter([Ok(Chunk::new(attempt.id, stream, 0, extent.tail.clone()))]).boxed_local()
        }
        _ => {
            let reader = client.output(attempt.id, stream, 0, false);
            stream::unfold(reader, async |mut reader| Some((reader.next().await?, reader))).boxed_local()
        }
    }
}
