//! Turns stored content into the messages of a host's download: without the chunks that the host has, and compressed.

use std::sync::LazyLock;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use leasehand_proto::v1::{Compressed, DownloadResponse, Signature};
use leasehand_tree::sync::{Delta, Matcher};
use tokio::sync::Semaphore;
use tonic::Status;

use super::PIECE_BYTES;

/// The threads that match and compress for all downloads. A core is left to the heartbeats.
static WORKERS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from).saturating_sub(1).max(1))
});

pub fn download(
    parts: impl Stream<Item = Result<Bytes, Status>>,
    takes_compressed: bool,
    signature: Option<Signature>,
    offset: u64,
) -> Result<impl Stream<Item = Result<DownloadResponse, Status>>, Status> {
    let matcher = signature.as_ref().map(|signature| Matcher::new(signature, offset));
    let matcher = matcher.transpose().map_err(super::trees::invalid)?;
    let encoded = stream::try_unfold(Some((Box::pin(parts), matcher)), move |state| async move {
        let Some((mut parts, matcher)) = state else { return Ok::<_, Status>(None) };
        let part = parts.try_next().await?;
        let is_last = part.is_none();
        let (messages, matcher) = encode(part.unwrap_or_default(), is_last, takes_compressed, matcher).await?;
        Ok(Some((stream::iter(messages).map(Ok), (!is_last).then_some((parts, matcher)))))
    });
    Ok(encoded.try_flatten())
}

async fn encode(
    part: Bytes,
    is_last: bool,
    compress: bool,
    mut matcher: Option<Matcher>,
) -> Result<(Vec<DownloadResponse>, Option<Matcher>), Status> {
    // If every worker is busy, then the processors hold the downloads back and not the links, so compressing does not pay.
    let worker = match &matcher {
        Some(_) => WORKERS.acquire().await.ok(),
        None => WORKERS.try_acquire().ok().filter(|_| compress && !part.is_empty()),
    };
    let Some(worker) = worker else { return Ok((literal(part, false), matcher)) };
    let work = tokio::task::spawn_blocking(move || {
        let _worker = worker;
        let message = |delta| match delta {
            Delta::Literal(bytes) => literal(bytes.into(), compress),
            Delta::Reused(reused, reused_bytes) => {
                vec![DownloadResponse { reused, reused_bytes, ..Default::default() }]
            }
        };
        let messages = match &mut matcher {
            Some(matcher) => matcher.push(&part, is_last).into_iter().flat_map(message).collect(),
            None => literal(part, compress),
        };
        (messages, matcher)
    });
    work.await.map_err(|error| Status::internal(error.to_string()))
}

fn literal(bytes: Bytes, compress: bool) -> Vec<DownloadResponse> {
    let message = |piece: &[u8]| match compress.then(|| Compressed::of(piece)).flatten() {
        None => DownloadResponse { data: bytes.slice_ref(piece), ..Default::default() },
        compressed => DownloadResponse { compressed, ..Default::default() },
    };
    bytes.chunks(PIECE_BYTES).map(message).collect()
}
