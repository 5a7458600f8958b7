//! Reads the manifests of syncs, and the content that they name.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use leasehand_model::Upload;
use leasehand_model::syntax::format_size;
use leasehand_tree::{MAX_MANIFEST_BYTES, Manifest, Span};
use tonic::Status;

use super::{AT_ONCE, PART_BYTES};
use crate::blobs::Blobs;
use crate::cache::SharedReads;

/// Manifests below this size are read again for each host.
const CACHED_FROM_BYTES: u64 = 16 << 10;
const CACHED: usize = 4;

/// The large manifests that were read last.
pub struct Manifests(SharedReads<Upload, Manifest>);

impl Default for Manifests {
    fn default() -> Manifests {
        Manifests(SharedReads::new(CACHED))
    }
}

impl Manifests {
    pub async fn get(&self, blobs: &Blobs, tree: &Upload) -> Result<Arc<Manifest>, Status> {
        if tree.size < CACHED_FROM_BYTES {
            return Ok(Arc::new(manifest(blobs, tree).await?));
        }
        self.0.get_or_read(tree.clone(), manifest(blobs, tree)).await
    }

    /// The uploads that these manifests name.
    pub async fn contents(&self, blobs: &Blobs, trees: BTreeSet<Upload>) -> Result<BTreeSet<Upload>, Status> {
        let manifests = stream::iter(trees).map(|tree| async move { self.get(blobs, &tree).await });
        let add = |mut all: BTreeSet<_>, manifest: Arc<Manifest>| {
            all.extend(manifest.blobs().iter().cloned());
            std::future::ready(Ok(all))
        };
        manifests.buffer_unordered(AT_ONCE).try_fold(BTreeSet::new(), add).await
    }
}

pub async fn manifest(blobs: &Blobs, tree: &Upload) -> Result<Manifest, Status> {
    if tree.size > MAX_MANIFEST_BYTES {
        return Err(Status::invalid_argument(format!("a manifest may have {}", format_size(MAX_MANIFEST_BYTES))));
    }
    let pieces: Vec<_> = super::read(blobs.clone(), tree.clone(), 0..tree.size).await?.try_collect().await?;
    let decoded = tokio::task::spawn_blocking(move || Manifest::decode(pieces.concat().into())).await;
    decoded.map_err(|error| Status::internal(error.to_string()))?.map_err(invalid)
}

/// The contents of a manifest's entries, one after another, from `offset` on.
pub fn read_entries(
    blobs: Blobs,
    manifest: &Manifest,
    entries: &[u32],
    offset: u64,
) -> Result<impl Stream<Item = Result<Bytes, Status>> + use<>, Status> {
    // Spans that lie in one part take one read, however they are scattered.
    let part = |offset: u64| offset / PART_BYTES as u64;
    let spans = manifest.spans(entries, offset).map_err(invalid)?;
    let groups = spans.chunk_by(|one, next| {
        one.blob == next.blob && one.range.end <= next.range.start && part(one.range.start) == part(next.range.end - 1)
    });
    let groups: Vec<_> = groups.map(|group| (manifest.blobs()[group[0].blob].clone(), group.to_vec())).collect();
    Ok(stream::iter(groups).then(move |(blob, group)| read_group(blobs.clone(), blob, group)).try_flatten())
}

async fn read_group(
    blobs: Blobs,
    blob: Upload,
    group: Vec<Span>,
) -> Result<impl Stream<Item = Result<Bytes, Status>>, Status> {
    let (start, end) = (group[0].range.start, group[group.len() - 1].range.end);
    Ok(super::read(blobs, blob, start..end).await?.map_ok(move |piece| {
        if group.len() == 1 {
            return piece;
        }
        let mut wanted = BytesMut::new();
        for span in &group {
            wanted.extend_from_slice(&piece[(span.range.start - start) as usize..(span.range.end - start) as usize]);
        }
        wanted.freeze()
    }))
}

pub(super) fn invalid(error: leasehand_tree::Error) -> Status {
    Status::invalid_argument(error.to_string())
}
