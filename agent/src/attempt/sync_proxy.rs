//! Downloads what a sync job asks for, and passes it on without touching the disk.

use std::io;
use std::pin::pin;
use std::time::Duration;

use leasehand_model::Upload;
use leasehand_proto::{Wire, v1};
use leasehand_transport::{Backoff, explain};
use leasehand_tree::sync::CacheFile;
use prost::Message;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tonic::Status;

use super::Attempt;
use super::download::is_refusal;
use crate::disk;
use crate::sync_protocol::{Download, MAX_REQUEST_BYTES, Reply, Request, Wish, framed, read_frame};

/// How long a job may leave downloaded data unread. An unread stream fills the flow-control window of a connection that
/// other jobs share, so after this it is dropped, and opened again once the job reads.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

/// The agent's end of a sync job's socket.
pub struct SyncProxy {
    socket: UnixStream,
    tree: Upload,
    /// Where the digests of its destination are kept. A playbook's folder is new each time, and has none.
    cache: Option<CacheFile>,
}

impl SyncProxy {
    pub fn new(socket: UnixStream, tree: Upload, cache: Option<CacheFile>) -> SyncProxy {
        SyncProxy { socket, tree, cache }
    }

    /// Does something to the cache, and replies with what that gives. A failure costs only time, so it gives nothing.
    async fn use_cache(
        &mut self,
        work: impl FnOnce(CacheFile) -> io::Result<Vec<u8>> + Send + 'static,
    ) -> io::Result<()> {
        let cache = self.cache.clone();
        let data = disk::run(move || work(cache?).ok()).await.unwrap_or_default().into();
        let piece = v1::DownloadResponse { data, ..Default::default() };
        self.socket.write_all(&framed(&Reply { piece, failure: None })).await
    }
}

impl Attempt {
    /// Returns when the job closes its end. The job's own time-out, cancel and lease bound every wait.
    pub(super) async fn serve_sync(&self, mut proxy: SyncProxy) -> io::Result<()> {
        loop {
            let request = read_frame(&mut proxy.socket, MAX_REQUEST_BYTES).await?;
            match Request::decode(bytes::Bytes::from(request))?.wish.ok_or(io::ErrorKind::InvalidData)? {
                Wish::Download(download) => self.serve_download(&mut proxy, download).await?,
                Wish::Recall(true) => proxy.use_cache(|cache| cache.load()).await?,
                Wish::Recall(false) => proxy.use_cache(|cache| cache.remove().map(|()| Vec::new())).await?,
                Wish::Remember(digests) => {
                    proxy.use_cache(move |cache| cache.save(&digests).map(|()| Vec::new())).await?
                }
            }
        }
    }

    async fn serve_download(&self, proxy: &mut SyncProxy, request: Download) -> io::Result<()> {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        let mut offset = request.offset;
        while offset < request.bytes {
            let before = offset;
            let Some(status) = self.forward_download(proxy, &request, &mut offset).await? else { continue };
            if is_refusal(&status) {
                let failure = Some(format!("the controller refused the download: {}", explain(&status)));
                return proxy.socket.write_all(&framed(&Reply { piece: Default::default(), failure })).await;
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
        wanted: &Download,
        offset: &mut u64,
    ) -> io::Result<Option<Status>> {
        let (attempt, upload) = (self.id.to_wire(), proxy.tree.clone().to_wire());
        let Download { entries, signature, .. } = wanted.clone();
        let request =
            v1::DownloadRequest { attempt, upload, offset: *offset, entries, takes_compressed: true, signature };
        let route = self.context.bulk.route().await;
        let mut pieces = match route.call(|mut client| async move { client.download(request).await }).await {
            Ok(response) => response.into_inner(),
            Err(status) => return Ok(Some(status)),
        };
        loop {
            let piece = match route.wait_for(pieces.message()).await {
                Ok(Some(piece)) => piece,
                // Dropping a stream before its end sends an HTTP/2 reset, and too many resets close the connection. So
                // the stream is read to its end even when all the bytes are here.
                _ if *offset >= wanted.bytes => return Ok(None),
                Ok(None) => return Ok(Some(Status::unavailable("the stream ended early"))),
                Err(status) => return Ok(Some(status)),
            };
            *offset = offset.saturating_add(piece.size());
            let reply = framed(&Reply { piece, failure: None });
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
