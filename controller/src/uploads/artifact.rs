//! Stores the blobs and the manifest that a host sends as an artifact, and checks each against the others.

use std::pin::pin;
use std::time::Instant;

use bytes::Bytes;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, TryStreamExt, stream};
use leasehand_model::syntax::format_size;
use leasehand_model::{Artifact, Upload};
use leasehand_proto::v1::SaveArtifactRequest;
use leasehand_proto::v1::save_artifact_request::Body;
use leasehand_proto::{SAVE_PIECE_BYTES, Wire};
use leasehand_tree::MAX_MANIFEST_BYTES;
use leasehand_tree::artifact::Ledger;
use tokio::sync::{Semaphore, SemaphorePermit};
use tonic::{Status, Streaming};

use super::proof::store_whole;
use super::trees::invalid;
use super::{FRESH_FOR, touch_all};
use crate::blobs::Blobs;
use crate::disk::Disks;

/// The blobs that one call holds in memory: some are written while the next arrives.
const BLOBS_AT_ONCE: usize = 4;

/// Where an artifact goes.
pub struct ArtifactUpload<'a> {
    pub blobs: &'a Blobs,
    pub disks: &'a Disks,
    /// Bounds the memory of all calls beyond one blob each. A permit is taken only for bytes that have all arrived, so
    /// a host that stalls holds up no other.
    pub writes: &'a Semaphore,
}

/// One call, as far as it has been read.
struct Incoming {
    messages: Streaming<SaveArtifactRequest>,
    ledger: Ledger,
    /// The manifest, once it has been announced.
    tree: Option<Upload>,
    /// When the retention of the blobs so far last started.
    touched: Instant,
}

impl ArtifactUpload<'_> {
    /// Takes the messages that follow the attempt's id. The result lacks its name, attempt and host.
    ///
    /// The blobs of an artifact that is refused stay until retention takes them, since others may use the same ones.
    pub async fn receive(
        &self,
        messages: Streaming<SaveArtifactRequest>,
        limit: u64,
        excludes: Vec<String>,
    ) -> Result<Artifact, Status> {
        let mut incoming = Incoming { messages, ledger: Ledger::new(limit), tree: None, touched: Instant::now() };
        self.store_blobs(&mut incoming).await?;
        let tree = incoming.tree.take().ok_or_else(out_of_place)?;
        let pieces = incoming.data(tree.size).await?;
        let (permit, ledger, encoded) = (self.permit().await?, incoming.ledger, pieces.clone());
        let mut artifact = Artifact::default();
        artifact.bytes = ledger.bytes();
        let settled = tokio::task::spawn_blocking(move || ledger.settle(encoded.concat().into(), &excludes)).await;
        artifact.entries = settled.map_err(|error| Status::internal(error.to_string()))?.map_err(invalid)?;
        artifact.tree = tree.clone();
        self.store(tree, pieces, permit).await.map(|()| artifact)
    }

    /// Returns once the manifest is announced, and every blob before it is stored.
    async fn store_blobs(&self, incoming: &mut Incoming) -> Result<(), Status> {
        let mut writes = FuturesUnordered::new();
        loop {
            let mut arrival = pin!(async {
                let Some((blob, pieces)) = incoming.next_blob(self.blobs).await? else { return Ok(None) };
                Ok::<_, Status>(Some(self.store(blob, pieces, self.permit().await?)))
            });
            let write = loop {
                tokio::select! {
                    arrived = &mut arrival, if writes.len() < BLOBS_AT_ONCE => break arrived?,
                    Some(written) = writes.next() => written?,
                }
            };
            let Some(write) = write else { return writes.try_collect().await };
            writes.push(write);
        }
    }

    async fn permit(&self) -> Result<SemaphorePermit<'_>, Status> {
        self.writes.acquire().await.map_err(|error| Status::internal(error.to_string()))
    }

    async fn store(&self, upload: Upload, pieces: Vec<Bytes>, _permit: SemaphorePermit<'_>) -> Result<(), Status> {
        store_whole(self.blobs, self.disks, &upload, stream::iter(pieces.into_iter().map(Ok))).await
    }
}

impl Incoming {
    /// `None` once the manifest is announced. A blob that would pass a limit is refused before its data is read.
    async fn next_blob(&mut self, blobs: &Blobs) -> Result<Option<(Upload, Vec<Bytes>)>, Status> {
        if self.touched.elapsed() > FRESH_FOR {
            // Nothing names these blobs yet, and a slow upload can outlast a short retention.
            touch_all(blobs, self.ledger.blobs().iter().cloned().collect()).await?;
            self.touched = Instant::now();
        }
        match self.next().await? {
            Body::Blob(blob) => {
                let upload = Upload::from_wire(blob.upload)?;
                self.ledger.check_room(&upload, &blob.files).map_err(invalid)?;
                let pieces = self.data(upload.size).await?;
                self.ledger.add(&upload, &blob.files, &pieces).map_err(invalid)?;
                Ok(Some((upload, pieces)))
            }
            Body::Manifest(tree) if tree.size > MAX_MANIFEST_BYTES => {
                Err(Status::invalid_argument(format!("a manifest may have {}", format_size(MAX_MANIFEST_BYTES))))
            }
            Body::Manifest(tree) => {
                self.tree = Some(Upload::from_wire(Some(tree))?);
                Ok(None)
            }
            Body::Attempt(_) | Body::Data(_) => Err(out_of_place()),
        }
    }

    /// The pieces must be full, or each byte could cost the memory of a whole message.
    async fn data(&mut self, mut left: u64) -> Result<Vec<Bytes>, Status> {
        let mut pieces = Vec::new();
        while left > 0 {
            match self.next().await? {
                Body::Data(piece) if piece.len() as u64 == left.min(SAVE_PIECE_BYTES) => {
                    left -= piece.len() as u64;
                    pieces.push(piece);
                }
                _ => return Err(out_of_place()),
            }
        }
        Ok(pieces)
    }

    async fn next(&mut self) -> Result<Body, Status> {
        let message = self.messages.message().await?;
        let message = message.ok_or_else(|| Status::cancelled("the save ended before its manifest was whole"))?;
        message.body.ok_or_else(out_of_place)
    }
}

fn out_of_place() -> Status {
    Status::invalid_argument("a message of the save is unknown, out of place, or of the wrong size")
}
