//! Stores and reads the bytes that users upload and that hosts save, named by their content.
//!
//! The parts of an upload go under `uploads/SHA256/TRY/`. Only once they are verified does `uploads/SHA256/done` name
//! that try, so wrong bytes can never stand in for right ones.

mod artifact;
mod download;
mod proof;
mod trees;

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use aws_lc_rs::digest::{Context, SHA256};
use bytes::{Bytes, BytesMut};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use leasehand_model::Upload;
use leasehand_model::limits::MAX_UPLOAD_BYTES;
use leasehand_model::syntax::format_size;
use tonic::Status;

pub use self::artifact::ArtifactUpload;
pub use self::download::download;
pub use self::proof::{store_for, touch_all_for};
pub use self::trees::{Manifests, manifest, read_entries};
use crate::blobs::Blobs;
use crate::disk::{DiskFull, Disks, Priority};
use crate::layout::UPLOADS;

/// Every part but the last is exactly this long.
const PART_BYTES: usize = 2 << 20;
/// Bounds what each download holds in its receiver's memory.
const PIECE_BYTES: usize = leasehand_proto::DOWNLOAD_PIECE_BYTES;
/// What one compressed message of an upload may give.
const MAX_COMPRESSED_BYTES: usize = 1 << 20;
/// Uploads that one request looks up at once.
const AT_ONCE: usize = 16;
/// An upload this new is not written to again when it is used. Retention keeps any for an hour at least.
const FRESH_FOR: Duration = Duration::from_secs(600);

/// The bytes that one message of an upload brings.
pub fn bytes_of(message: leasehand_proto::v1::UploadRequest) -> Result<Bytes, Status> {
    let expanded = message.compressed.map(|compressed| compressed.expand(MAX_COMPRESSED_BYTES));
    expanded.unwrap_or(Ok(message.data)).map_err(|error| Status::invalid_argument(error.to_string()))
}

/// Stores an upload, unless it is there already. It becomes readable only once its size and SHA-256 match those
/// announced.
async fn store(
    blobs: &Blobs,
    disks: &Disks,
    upload: &Upload,
    bytes: impl Stream<Item = Result<Bytes, Status>>,
) -> Result<(), Status> {
    if touch(blobs, upload).await? { Ok(()) } else { store_new(blobs, disks, upload, bytes).await }
}

async fn store_new(
    blobs: &Blobs,
    disks: &Disks,
    upload: &Upload,
    bytes: impl Stream<Item = Result<Bytes, Status>>,
) -> Result<(), Status> {
    if upload.size > MAX_UPLOAD_BYTES {
        return Err(Status::invalid_argument(format!(
            "the upload is too large; the limit is {}",
            format_size(MAX_UPLOAD_BYTES)
        )));
    }
    let attempt = format!("{:016x}", fastrand::u64(..));
    let folder = format!("{UPLOADS}/{}/{attempt}", upload.sha256);
    if let Err(error) = store_parts(blobs, disks, upload, &folder, bytes).await {
        _ = blobs.delete_all(&folder).await;
        return Err(error);
    }
    Ok(blobs.put(&done(upload), format!("{attempt} {}", upload.size).into()).await?)
}

/// Restarts the retention of each upload that is stored, and returns those that are missing.
pub async fn touch_all(blobs: &Blobs, uploads: BTreeSet<Upload>) -> Result<Vec<Upload>, Status> {
    let check = |upload: Upload| async move { Ok((!touch(blobs, &upload).await?).then_some(upload)) };
    let checked: Result<Vec<_>, Status> = stream::iter(uploads).map(check).buffered(AT_ONCE).try_collect().await;
    Ok(checked?.into_iter().flatten().collect())
}

/// Whether the upload is stored. If so, its retention starts again.
async fn touch(blobs: &Blobs, upload: &Upload) -> Result<bool, Status> {
    let Some((attempt, since)) = finished_try(blobs, upload).await? else { return Ok(false) };
    if since.elapsed().is_ok_and(|age| age > FRESH_FOR)
        && blobs.untouched_for(&format!("{UPLOADS}/{}", upload.sha256), FRESH_FOR).await?
    {
        // Retention may have deleted the upload since `done` was read. Writing `done` again would then point to parts
        // that are gone, so it is read once more first.
        if finished_try(blobs, upload).await?.is_none() {
            return Ok(false);
        }
        blobs.put(&done(upload), format!("{attempt} {}", upload.size).into()).await?;
    }
    Ok(true)
}

/// Those of the upload's bytes that are in `range`, a piece for each part.
pub async fn read(
    blobs: Blobs,
    upload: Upload,
    range: Range<u64>,
) -> Result<impl Stream<Item = Result<Bytes, Status>>, Status> {
    let missing = || Status::not_found("the upload is no longer stored, or not whole");
    let (attempt, _) = finished_try(&blobs, &upload).await?.ok_or_else(missing)?;
    let folder = format!("{UPLOADS}/{}/{attempt}", upload.sha256);
    let (part, end) = (PART_BYTES as u64, range.end.min(upload.size));
    Ok(stream::iter(range.start / part..end.div_ceil(part)).then(move |index| {
        let (blobs, name) = (blobs.clone(), format!("{folder}/{index:08}"));
        let within = range.start.min(end).saturating_sub(index * part)..part.min(end - index * part);
        async move {
            let piece = blobs.get_range(&name, within.clone()).await?;
            piece.filter(|piece| piece.len() as u64 == within.end - within.start).ok_or_else(missing)
        }
    }))
}

/// Cuts what was read into pieces that are each fit for a message.
pub fn in_pieces(parts: impl Stream<Item = Result<Bytes, Status>>) -> impl Stream<Item = Result<Bytes, Status>> {
    let pieces = parts.map_ok(|part| {
        let starts = (0..part.len()).step_by(PIECE_BYTES);
        stream::iter(starts.map(move |start| Ok(part.slice(start..part.len().min(start + PIECE_BYTES)))))
    });
    pieces.try_flatten()
}

async fn store_parts(
    blobs: &Blobs,
    disks: &Disks,
    upload: &Upload,
    folder: &str,
    bytes: impl Stream<Item = Result<Bytes, Status>>,
) -> Result<(), Status> {
    let no_room = |full: DiskFull| Status::resource_exhausted(full.refusal_of_upload(upload.size));
    // Refuse early if the whole upload cannot fit. This reserves nothing, and others write meanwhile, so each part
    // claims its own space below.
    disks.check(upload.size, Priority::Bulk).await.map_err(no_room)?;
    let mut bytes = std::pin::pin!(bytes.fuse());
    let (mut digest, mut buffer, mut size) = (Context::new(&SHA256), BytesMut::new(), 0);
    let mut part = Bytes::new();
    for index in 0_u64.. {
        let store = async {
            if !part.is_empty() {
                let _claim = disks.claim(part.len() as u64, Priority::Bulk).await.map_err(no_room)?;
                blobs.put(&format!("{folder}/{:08}", index - 1), part).await?;
            }
            Ok::<_, Status>(())
        };
        let receive = async {
            while buffer.len() < PART_BYTES
                && size <= upload.size
                && let Some(next) = bytes.next().await.transpose()?
            {
                size += next.len() as u64;
                digest.update(&next);
                buffer.reserve(PART_BYTES.min(upload.size as usize).saturating_sub(buffer.len()));
                buffer.extend_from_slice(&next);
            }
            if size > upload.size { Err(differs()) } else { Ok(buffer.split_to(buffer.len().min(PART_BYTES)).freeze()) }
        };
        // Each part is stored while the next arrives. A write always ends first, or it could outlive the clean-up.
        let (stored, received) = tokio::join!(store, receive);
        part = stored.and(received)?;
        if part.is_empty() {
            break;
        }
    }
    if size != upload.size || hex::encode(digest.finish()) != upload.sha256 {
        return Err(differs());
    }
    Ok(())
}

fn differs() -> Status {
    Status::invalid_argument("the bytes differ from those announced; did the file change while it was read?")
}

/// The try that holds the upload, and when that was last vouched for.
async fn finished_try(blobs: &Blobs, upload: &Upload) -> Result<Option<(String, SystemTime)>, Status> {
    upload.check().map_err(crate::api::refused)?;
    let Some((text, written)) = blobs.get_dated(&done(upload)).await? else { return Ok(None) };
    Ok(String::from_utf8_lossy(&text)
        .strip_suffix(&format!(" {}", upload.size))
        .map(|attempt| (attempt.into(), written)))
}

fn done(upload: &Upload) -> String {
    format!("{UPLOADS}/{}/done", upload.sha256)
}
