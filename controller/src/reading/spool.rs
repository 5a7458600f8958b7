//! Asks a host for the output in its spool.

use std::time::Duration;

use leasehand_model::{AttemptId, Claimant, HostName, Stream, Timestamp};
use leasehand_proto::v1::peers_client::PeersClient;
use leasehand_proto::v1::{ReadSpoolRequest, SpoolAnswer, SpoolRead};
use leasehand_proto::{MAX_MESSAGE_BYTES, Wire};
use tokio::time::timeout;

use super::memory::Share;
use crate::node::Node;
use crate::{chunks, clock};

/// The most that a host puts in one answer.
const MAX_ANSWER_BYTES: u64 = 1 << 20;
/// An answer of this size takes about as much memory as its reader does, and needs no room of its own.
const SMALL_ANSWER_BYTES: usize = 4 << 10;
/// How long `why` waits for the last line of a holder's output. The host may well be frozen, so this is short.
const LAST_LINE_WITHIN: Duration = Duration::from_millis(400);
const LAST_LINE_BYTES: u64 = 256;

impl Node {
    /// Like `read_spool`, with the answer's bytes counted against a follower's memory.
    ///
    /// A read can wait long, and a wide run has thousands waiting, so room cannot be reserved for each beforehand. An
    /// answer that finds no room is thrown away instead, and asked for again once there is some.
    pub(super) async fn read_spool_within(
        &self,
        memory: &Share,
        host: &HostName,
        read: SpoolRead,
    ) -> Option<SpoolAnswer> {
        let mut answer = self.read_spool(host, read.clone()).await?;
        if answer.data.len() <= SMALL_ANSWER_BYTES {
            return Some(answer);
        }
        let reservation = match memory.try_reserve(answer.data.len() as u64) {
            Some(reservation) => reservation,
            None => {
                drop(answer);
                let reservation = memory.reserve(MAX_ANSWER_BYTES).await;
                answer = self.read_spool(host, SpoolRead { wait_ms: 0, ..read }).await?;
                reservation
            }
        };
        // Without bytes to hold it, the room is given back here, and is not kept while the reader waits.
        if !answer.data.is_empty() {
            answer.data = reservation.hold(answer.data);
        }
        Some(answer)
    }

    /// Asks a host for output, through whichever controller holds its stream. None if it cannot be asked.
    async fn read_spool(&self, host: &HostName, read: SpoolRead) -> Option<SpoolAnswer> {
        let holder = self.directory.host(host)?.controller?;
        if self.registration.borrow().registered.is_some_and(|me| me.id == holder) {
            return self.sessions.read_spool(host, read).await;
        }
        let address = self.members.borrow().controllers.get(&holder)?.address.clone();
        let mut peer =
            PeersClient::new(self.peers.shared(&address).await.ok()?).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Some(peer.read_spool(ReadSpoolRequest { host: host.to_string(), read: Some(read) }).await.ok()?.into_inner())
    }
}

/// Adds to a claimant the last line that its attempt printed, on either stream.
pub async fn add_last_line(node: &Node, claimant: &mut Claimant) {
    let (Some(attempt), Some(host)) = (claimant.attempt, &claimant.host) else { return };
    let of = async |stream| {
        let asked = node.read_spool(host, SpoolRead { last: true, ..spool_read(attempt, stream) });
        if let Some(answer) = timeout(LAST_LINE_WITHIN, asked).await.ok().flatten().filter(|answer| !answer.unknown) {
            let at = Timestamp(clock::now().wall.0.saturating_sub_unsigned(answer.quiet_ms));
            return Some((at, last_line(&answer.data)?));
        }
        let stored = async {
            let last = chunks::list(&node.blobs, attempt, stream, None).await.ok()?.pop()?;
            let end = last.len().saturating_sub(LAST_LINE_BYTES)..last.len();
            let data = node.blobs.get_range(&last.entry.name, end).await.ok()??;
            Some((clock::timestamp(last.entry.modified), last_line(&data)?))
        };
        timeout(LAST_LINE_WITHIN, stored).await.ok()?
    };
    let (stdout, stderr) = tokio::join!(of(Stream::Stdout), of(Stream::Stderr));
    if let Some((at, line)) = stdout.into_iter().chain(stderr).max_by_key(|(at, _)| *at) {
        claimant.last_output = line;
        claimant.last_output_at = Some(at);
    }
}

fn last_line(data: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(&data[data.len().saturating_sub(LAST_LINE_BYTES as usize)..]);
    text.split(['\n', '\r']).map(str::trim).rfind(|line| !line.is_empty()).map(str::to_owned)
}

pub(super) fn spool_read(attempt: AttemptId, stream: Stream) -> SpoolRead {
    SpoolRead { attempt: attempt.to_string(), stream: stream.to_wire(), ..Default::default() }
}
