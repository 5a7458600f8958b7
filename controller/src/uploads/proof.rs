//! Remembers which limited users have shown that they have an upload's bytes.
//!
//! Digests are no secret: they are in the definitions of runs, and in logs and lock files elsewhere. If naming one were enough,
//! a limited user could have any upload copied to a host of their own. So for them an upload exists only once they have sent it
//! whole. The proof is a blob beside the upload, and expires with it.

use std::collections::BTreeSet;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use leasehand_model::Upload;
use leasehand_model::rights::Rights;
use leasehand_transport::fingerprint;
use tonic::Status;

use super::{AT_ONCE, differs, store, store_new, touch, touch_all};
use crate::blobs::Blobs;
use crate::disk::Disks;
use crate::layout::UPLOADS;

/// Stores an upload for a user with these rights. A limited one must send all of it, even if it is there already.
pub async fn store_for(
    blobs: &Blobs,
    disks: &Disks,
    rights: &Rights,
    upload: &Upload,
    bytes: impl Stream<Item = Result<Bytes, Status>>,
) -> Result<(), Status> {
    if !rights.is_limited() {
        return store(blobs, disks, upload, bytes).await;
    }
    store_whole(blobs, disks, upload, bytes).await?;
    Ok(blobs.put(&proof(upload, rights), upload.size.to_string().into()).await?)
}

/// Stores an upload. If it is there already, the bytes are verified all the same, as proof that the sender has them.
pub(super) async fn store_whole(
    blobs: &Blobs,
    disks: &Disks,
    upload: &Upload,
    bytes: impl Stream<Item = Result<Bytes, Status>>,
) -> Result<(), Status> {
    if touch(blobs, upload).await? { verify(upload, bytes).await } else { store_new(blobs, disks, upload, bytes).await }
}

/// Like [`touch_all`], but to a limited user the uploads of others are missing too.
pub async fn touch_all_for(
    blobs: &Blobs,
    rights: &Rights,
    mut uploads: BTreeSet<Upload>,
) -> Result<Vec<Upload>, Status> {
    let mut missing = Vec::new();
    if rights.is_limited() {
        let check = |upload: Upload| async move {
            upload.check().map_err(crate::api::refused)?;
            Ok::<_, Status>(blobs.size(&proof(&upload, rights)).await?.is_none().then_some(upload))
        };
        let unproven: Vec<_> = stream::iter(uploads.clone()).map(check).buffered(AT_ONCE).try_collect().await?;
        missing.extend(unproven.into_iter().flatten());
        for upload in &missing {
            uploads.remove(upload);
        }
    }
    missing.extend(touch_all(blobs, uploads).await?);
    Ok(missing)
}

async fn verify(upload: &Upload, bytes: impl Stream<Item = Result<Bytes, Status>>) -> Result<(), Status> {
    let (mut bytes, mut digest, mut size) = (std::pin::pin!(bytes), Context::new(&SHA256), 0);
    while size <= upload.size
        && let Some(piece) = bytes.try_next().await?
    {
        size += piece.len() as u64;
        digest.update(&piece);
    }
    if size == upload.size && hex::encode(digest.finish()) == upload.sha256 { Ok(()) } else { Err(differs()) }
}

fn proof(upload: &Upload, rights: &Rights) -> String {
    format!("{UPLOADS}/{}/by-{}", upload.sha256, &fingerprint(rights.user.as_bytes())[..32])
}
