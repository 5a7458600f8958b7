//! Fetches an upload that an attempt needs, resuming after any break, and verifies it.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::time::Duration;

use aws_lc_rs::digest;
use leasehand_model::Upload;
use leasehand_proto::{Wire, v1};
use leasehand_transport::{Backoff, explain};
use tokio::sync::Semaphore;
use tonic::Code;

use super::Attempt;
use crate::disk;

/// Bounds the memory that downloads hold. They do not share the uploads' permits, because a long download would then
/// hold up other jobs' output.
static PERMITS: Semaphore = Semaphore::const_new(4);

#[derive(Debug, thiserror::Error)]
pub enum DownloadError {
    #[error("the controller refused it: {0}")]
    Refused(String),
    #[error("it does not match its size and SHA-256; the stored copy is damaged, so submit the run again")]
    Damaged,
    #[error("cannot save it on the host: {0}")]
    Disk(#[from] io::Error),
}

struct Partial {
    file: File,
    hash: digest::Context,
    size: u64,
}

impl Attempt {
    /// Downloads `upload` into an unnamed file. Transient failures are retried without limit, so the caller must bound
    /// the wait by dropping the future.
    pub(super) async fn download(&self, upload: &Upload) -> Result<File, DownloadError> {
        let _permit = PERMITS.acquire().await;
        let (context, size) = (self.context.clone(), upload.size);
        let file = disk::run(move || context.journal.create_scratch_file(size)).await?;
        let mut partial = Partial { file, hash: digest::Context::new(&digest::SHA256), size: 0 };
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        while partial.size < upload.size {
            let broke_off;
            (partial, broke_off) = self.download_more(upload, partial, &mut backoff).await?;
            match broke_off {
                None => break,
                Some(status) if is_refusal(&status) => {
                    return Err(DownloadError::Refused(explain(&status)));
                }
                Some(status) => tracing::debug!(attempt = %self.id, "a download broke off: {}", explain(&status)),
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
        if partial.size != upload.size || hex::encode(partial.hash.finish()) != upload.sha256 {
            return Err(DownloadError::Damaged);
        }
        partial.file.rewind()?;
        Ok(partial.file)
    }

    /// Follows one stream to its end, or to the status that breaks it.
    async fn download_more(
        &self,
        upload: &Upload,
        mut partial: Partial,
        backoff: &mut Backoff,
    ) -> io::Result<(Partial, Option<tonic::Status>)> {
        let request = v1::DownloadRequest {
            attempt: self.id.to_wire(),
            upload: upload.clone().to_wire(),
            offset: partial.size,
            takes_compressed: true,
            ..Default::default()
        };
        let route = self.context.bulk.route().await;
        let mut pieces = match route.call(|mut client| async move { client.download(request).await }).await {
            Ok(response) => response.into_inner(),
            Err(status) => return Ok((partial, Some(status))),
        };
        while partial.size < upload.size {
            let piece = match route.wait_for(pieces.message()).await {
                Ok(Some(piece)) => piece,
                ended => return Ok((partial, ended.err())),
            };
            backoff.reset();
            partial = disk::run(move || {
                let data = piece.into_data()?;
                partial.hash.update(&data);
                partial.size += data.len() as u64;
                partial.file.write_all(&data).map(|()| partial)
            })
            .await?;
        }
        Ok((partial, None))
    }
}

/// Whether asking again would make no difference.
pub(super) fn is_refusal(status: &tonic::Status) -> bool {
    matches!(status.code(), Code::NotFound | Code::PermissionDenied | Code::InvalidArgument)
}
