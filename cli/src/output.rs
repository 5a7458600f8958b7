//! Reads what an attempt has written so far.

use futures::stream::{self, LocalBoxStream, StreamExt};
use leasehand_client::{Attempt, Chunk, Ending, Extent, Stream};
use leasehand_client::{Client, Error};

/// How many jobs' output is read at once.
pub const READERS: usize = 8;

/// The size of a stream, once the host has reported it.
pub fn extent(attempt: &Attempt, stream: Stream) -> Option<&Extent> {
    attempt.result.as_ref().or(attempt.late_result.as_ref()).map(|outcome| outcome.extent(stream))
}

/// Makes no call if the whole stream came with the attempt's record.
pub fn read<'a>(client: &'a Client, attempt: &Attempt, stream: Stream) -> LocalBoxStream<'a, Result<Chunk, Error>> {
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
