//! Reads one stream of one attempt: stored chunks from blobs, the rest from the host's spool or the attempt's record.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use leasehand_model::{Attempt, AttemptId, Chunk, Claimant, Extent, HostName, Stream, Timestamp};
use leasehand_proto::v1::peers_client::PeersClient;
use leasehand_proto::v1::{ReadSpoolRequest, SpoolAnswer, SpoolRead};
use leasehand_proto::{MAX_MESSAGE_BYTES, Wire};
use leasehand_transport::Backoff;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::Status;

use crate::blobs::{Blobs, Entry};
use crate::clock;
use crate::layout::OUTPUT;
use crate::node::Node;

/// How long a host holds a read for which it has nothing yet.
const LONG_POLL: Duration = Duration::from_secs(30);
/// How long `why` waits for a holder's last words. Its host may well be frozen.
const LAST_WORDS_WITHIN: Duration = Duration::from_millis(400);
const LAST_WORDS_BYTES: u64 = 256;
/// How long the news of a loss waits for a first sign of life from the blob store, and then for each chunk.
const LOST_LISTING_WITHIN: Duration = Duration::from_secs(1);
const LOST_CHUNK_WITHIN: Duration = Duration::from_secs(10);

/// Where a reader stops.
#[derive(Clone, Debug)]
pub enum End {
    /// The host has said how long the stream is.
    Known(Extent),
    /// At whatever is stored. The attempt is lost, and a failing blob store may not hold up that news.
    Stored,
    /// At whatever is stored or on the host just now.
    Present,
}

pub struct Reader {
    node: Arc<Node>,
    attempt: AttemptId,
    host: HostName,
    stream: Stream,
    offset: u64,
    /// None while the attempt runs and the reader follows it.
    end: watch::Receiver<Option<End>>,
    /// The host has said that whatever it kept below this is in blobs.
    stored: u64,
    listed: VecDeque<Piece>,
    last_listed: String,
    /// The reader has given up, and said so.
    cut: bool,
    backoff: Backoff,
}

/// A stored chunk. Its name has both its offset and its length, so a repeated upload never shortens an earlier one.
struct Piece {
    offset: u64,
    entry: Entry,
}

impl End {
    pub fn of(attempt: &Attempt, stream: Stream) -> Option<End> {
        let outcome = attempt.result.as_ref().or(attempt.late_result.as_ref())?;
        Some(End::Known(outcome.extent(stream).clone()))
    }
}

impl Reader {
    pub fn new(
        node: Arc<Node>,
        attempt: &Attempt,
        stream: Stream,
        offset: u64,
        end: watch::Receiver<Option<End>>,
    ) -> Reader {
        let (attempt, host) = (attempt.id, attempt.host.clone());
        let backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
        Reader {
            node,
            attempt,
            host,
            stream,
            offset,
            end,
            stored: 0,
            listed: VecDeque::new(),
            last_listed: String::new(),
            cut: false,
            backoff,
        }
    }

    pub async fn next(&mut self) -> Result<Option<Chunk>, Status> {
        loop {
            let end = self.end.borrow_and_update().clone();
            let extent = if let Some(End::Known(extent)) = &end { Some(extent) } else { None };
            let tail_at = extent.map_or(u64::MAX, |extent| extent.size.saturating_sub(extent.tail.len() as u64));
            if let Some(extent) = extent.filter(|_| self.offset >= tail_at) {
                return Ok((self.offset < extent.size).then(|| self.deliver(tail_at, extent.tail.clone())));
            }
            if extent.is_some_and(|extent| !extent.unsent) {
                self.stored = tail_at;
            }
            if self.offset < self.stored {
                let stored = self.next_stored().await?;
                return Ok(Some(stored.unwrap_or_else(|| self.deliver(self.stored.min(tail_at), Bytes::new()))));
            }
            if let Some(End::Stored) = end {
                return Ok(self.next_of_lost().await);
            }
            let wait = if end.is_some() { Duration::ZERO } else { LONG_POLL };
            let read = SpoolRead {
                offset: self.offset,
                wait_ms: wait.as_millis() as u64,
                ..spool_read(self.attempt, self.stream)
            };
            let answer = tokio::select! {
                answer = self.node.read_spool(&self.host, read) => answer,
                Ok(()) = self.end.changed() => continue,
            };
            match answer {
                Some(answer) if answer.stored > self.offset && answer.data.is_empty() => self.stored = answer.stored,
                Some(answer) if answer.offset.saturating_add(answer.data.len() as u64) > self.offset => {
                    self.backoff.reset();
                    return Ok(Some(self.deliver(answer.offset, answer.data)));
                }
                // A host that is only between streams still has the rest.
                None if extent.is_some()
                    && self.node.directory.host(&self.host).is_some_and(|host| host.controller.is_some()) =>
                {
                    sleep(self.backoff.next_delay()).await;
                }
                _ if extent.is_some() => self.stored = tail_at,
                _ if end.is_some() => return self.next_stored().await,
                Some(answer) if !answer.unknown => _ = timeout(self.backoff.next_delay(), self.end.changed()).await,
                // The host is away, or has forgotten the attempt because it has ended. What it stored can be read.
                _ => {
                    if timeout(self.backoff.next_delay(), self.end.changed()).await.is_err()
                        && self.last_listed.is_empty()
                        && let Ok(Ok(Some(chunk))) = timeout(LAST_WORDS_WITHIN, self.next_stored()).await
                    {
                        return Ok(Some(chunk));
                    }
                }
            }
        }
    }

    async fn next_of_lost(&mut self) -> Option<Chunk> {
        if self.cut {
            return None;
        }
        let read = async {
            timeout(LOST_LISTING_WITHIN, self.list_more()).await.ok()?.ok()?;
            timeout(LOST_CHUNK_WITHIN, self.next_listed()).await.ok()?.ok()
        };
        read.await.unwrap_or_else(|| {
            let mut mark = self.deliver(self.offset, Bytes::new());
            (mark.cut, self.cut) = (true, true);
            Some(mark)
        })
    }

    /// Chunks are uploaded in order, so a hole before a stored chunk will never be filled.
    async fn next_stored(&mut self) -> Result<Option<Chunk>, Status> {
        self.list_more().await?;
        self.next_listed().await
    }

    async fn list_more(&mut self) -> Result<(), Status> {
        let offset = self.offset;
        self.listed.retain(|piece| piece.offset + piece.entry.size > offset);
        if self.listed.is_empty() {
            let pieces = list(&self.node.blobs, self.attempt, self.stream, &self.last_listed).await?;
            self.last_listed = pieces.last().map_or(self.last_listed.clone(), |piece| piece.entry.name.clone());
            self.listed.extend(pieces.into_iter().filter(|piece| piece.offset + piece.entry.size > offset));
        }
        Ok(())
    }

    async fn next_listed(&mut self) -> Result<Option<Chunk>, Status> {
        let offset = self.offset;
        let Some(piece) = self.listed.front() else { return Ok(None) };
        let (at, data) = (piece.offset, self.node.blobs.get_once(&piece.entry.name).await?);
        Ok(data.filter(|data| at + data.len() as u64 > offset).map(|data| self.deliver(at, data)))
    }

    /// Takes bytes that begin at `at`: before the reader's offset, at it, or past a hole.
    fn deliver(&mut self, at: u64, data: Bytes) -> Chunk {
        let seen = (self.offset.saturating_sub(at) as usize).min(data.len());
        let mut chunk = Chunk::new(self.attempt, self.stream, at.max(self.offset), data.slice(seen..));
        chunk.dropped = at.saturating_sub(self.offset);
        self.offset = chunk.end();
        chunk
    }
}

impl Node {
    /// Asks a host for output, through whichever controller holds its stream. None if it cannot be asked.
    async fn read_spool(&self, host: &HostName, read: SpoolRead) -> Option<SpoolAnswer> {
        let holder = self.directory.host(host)?.controller?;
        if self.standing.borrow().registered.is_some_and(|me| me.id == holder) {
            return self.sessions.read_spool(host, read).await;
        }
        let address = self.members.borrow().controllers.get(&holder)?.address.clone();
        let mut peer =
            PeersClient::new(self.peers.shared(&address).await.ok()?).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Some(peer.read_spool(ReadSpoolRequest { host: host.to_string(), read: Some(read) }).await.ok()?.into_inner())
    }
}

pub async fn store_chunk(blobs: &Blobs, chunk: Chunk) -> Result<(), Status> {
    let name = format!("{}/{:016x}-{:08x}", folder(chunk.attempt, chunk.stream), chunk.offset, chunk.data.len());
    Ok(blobs.put(&name, chunk.data).await?)
}

/// Adds to a claimant the last line that its attempt printed, on either stream.
pub async fn last_words(node: &Node, claimant: &mut Claimant) {
    let (Some(attempt), Some(host)) = (claimant.attempt, &claimant.host) else { return };
    let of = async |stream| {
        let asked = node.read_spool(host, SpoolRead { last: true, ..spool_read(attempt, stream) });
        if let Some(answer) = timeout(LAST_WORDS_WITHIN, asked).await.ok().flatten().filter(|answer| !answer.unknown) {
            let at = Timestamp(clock::now().wall.0.saturating_sub_unsigned(answer.quiet_ms));
            return Some((at, last_line(&answer.data)?));
        }
        let stored = async {
            let Piece { entry, .. } = list(&node.blobs, attempt, stream, "").await.ok()?.pop()?;
            let data = node
                .blobs
                .get_range(&entry.name, entry.size.saturating_sub(LAST_WORDS_BYTES)..entry.size)
                .await
                .ok()??;
            Some((clock::timestamp(entry.modified), last_line(&data)?))
        };
        timeout(LAST_WORDS_WITHIN, stored).await.ok()?
    };
    let (stdout, stderr) = tokio::join!(of(Stream::Stdout), of(Stream::Stderr));
    if let Some((at, line)) = stdout.into_iter().chain(stderr).max_by_key(|(at, _)| *at) {
        (claimant.last_output, claimant.last_output_at) = (line, Some(at));
    }
}

fn last_line(data: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(&data[data.len().saturating_sub(LAST_WORDS_BYTES as usize)..]);
    text.split(['\n', '\r']).map(str::trim).rfind(|line| !line.is_empty()).map(str::to_owned)
}

async fn list(blobs: &Blobs, attempt: AttemptId, stream: Stream, after: &str) -> Result<Vec<Piece>, Status> {
    let folder = folder(attempt, stream);
    let entries = if after.is_empty() { blobs.list(&folder).await? } else { blobs.list_after(&folder, after).await? };
    let piece = |entry: Entry| {
        let (offset, _) = entry.name.rsplit('/').next()?.split_once('-')?;
        Some(Piece { offset: u64::from_str_radix(offset, 16).ok()?, entry })
    };
    Ok(entries.into_iter().filter_map(piece).collect())
}

fn folder(attempt: AttemptId, stream: Stream) -> String {
    format!("{OUTPUT}/{}/{}-{}-{stream}", attempt.run, attempt.job, attempt.number)
}

fn spool_read(attempt: AttemptId, stream: Stream) -> SpoolRead {
    SpoolRead { attempt: attempt.to_string(), stream: stream.to_wire(), ..Default::default() }
}
