//! Downloads what a sync job asks for, and passes it on without touching the disk.

use std::io;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use leasehand_model::Upload;
use leasehand_proto::{Wire, v1};
use leasehand_transport::{Backoff, explain};
use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tonic::Status;

use super::Attempt;
use super::download::is_refusal;
use crate::sync_protocol::{MAX_REQUEST_BYTES, Reply, Request, framed, read_frame};

/// How long a job may leave downloaded data unread. An unread stream fills the flow-control window of a connection that
/// other jobs share, so after this it is dropped, and opened again once the job reads.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

/// The agent's end of a sync job's socket.
pub struct SyncProxy {
    socket: UnixStream,
    tree: Upload,
}

impl SyncProxy {
    pub fn new(socket: UnixStream, tree: Upload) -> SyncProxy {
        SyncProxy { socket, tree }
    }
}

impl Attempt {
    /// Returns when the job closes its end. The job's own time-out, cancel and lease bound every wait.
    pub(super) async fn serve_sync(&self, mut proxy: SyncProxy) -> io::Result<()> {
        loop {
            let request = read_frame(&mut proxy.socket, MAX_REQUEST_BYTES).await?;
            self.serve_sync_request(&mut proxy, Request::decode(request.as_slice())?).await?;
        }
    }

    async fn serve_sync_request(&self, proxy: &mut SyncProxy, request: Request) -> io::Result<()> {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        let mut offset = 0;
        while offset < request.bytes {
            let before = offset;
            let Some(status) = self.forward_download(proxy, &request, &mut offset).await? else { continue };
            if is_refusal(&status) {
                let failure = Some(format!("the controller refused the download: {}", explain(&status)));
                return proxy.socket.write_all(&framed(&Reply { data: Bytes::new(), failure })).await;
            }
            tracing::info!(attempt = %self.id, "a download will resume at byte {offset}: {}", explain(&status));
            if offset > before {
                backoff.reset();
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
        Ok(())
    }

    /// Follows one stream until the request is met or the job stalls, or to the status that breaks it.
    async fn forward_download(
        &self,
        proxy: &mut SyncProxy,
        wanted: &Request,
        offset: &mut u64,
    ) -> io::Result<Option<Status>> {
        let (attempt, upload) = (self.id.to_wire(), proxy.tree.clone().to_wire());
        let request = v1::DownloadRequest { attempt, upload, offset: *offset, entries: wanted.entries.clone() };
        let route = self.context.bulk.route().await;
        let mut pieces = match route.call(|mut client| async move { client.download(request).await }).await {
            Ok(response) => response.into_inner(),
            Err(status) => return Ok(Some(status)),
        };
        loop {
            let data = match route.wait_for(pieces.message()).await {
                Ok(Some(piece)) => piece.data,
                // Dropping a stream before its end sends an HTTP/2 reset, and too many resets close the connection. So
                // the stream is read to its end even when all the bytes are here.
                _ if *offset >= wanted.bytes => return Ok(None),
                Ok(None) => return Ok(Some(Status::unavailable("the stream ended early"))),
                Err(status) => return Ok(Some(status)),
            };
            *offset += data.len() as u64;
            let reply = framed(&Reply { data, failure: None });
            let mut write = pin!(proxy.socket.write_all(&reply));
            match tokio::time::timeout(STALL_TIMEOUT, &mut write).await {
                Ok(written) => written?,
                Err(_) => {
                    drop(pieces);
                    return write.await.map(|()| None);
                }
            }
        }
    }
}
