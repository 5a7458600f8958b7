//! Turns bytes and files into content that a workflow can name, uploading what is too large to ride in it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use aws_lc_rs::digest::{self, SHA256};
use futures::{StreamExt, stream};
use leasehand_proto::{Wire, v1};
use leasehand_types::limits::{MAX_INLINE_CONTENT, MAX_UPLOAD_BYTES};
use leasehand_types::syntax::format_size;

use crate::retry::Effect;
use crate::retry_budget::RetryBudget;
use crate::{Bytes, Client, Content, Error, Result, Upload, stubs};

const PIECE_BYTES: usize = 256 << 10;

/// Bytes that can be read again for another try.
#[derive(Clone)]
enum Source {
    Memory(Bytes),
    File(Arc<File>),
}

enum Examined {
    Small(Bytes),
    Large(Upload, Source),
}

impl Client {
    /// Content for [`Step::stdin`](crate::Step::stdin). More than 16 KiB is uploaded, unless the cluster has it.
    pub async fn content(&self, bytes: impl Into<Bytes>) -> Result<Content> {
        let bytes = bytes.into();
        if bytes.len() <= MAX_INLINE_CONTENT {
            return Ok(Content::Inline(bytes));
        }
        let hashed = bytes.clone();
        let sha256 = blocking(move || Ok(hex::encode(digest::digest(&SHA256, &hashed)))).await.map_err(Error::Io)?;
        self.upload(Upload::new(sha256, bytes.len() as u64), Source::Memory(bytes), "the content", false).await
    }

    /// Like [`content`](Client::content), from a file of up to 64 GiB, in constant memory.
    ///
    /// A pipe, such as `/dev/stdin`, is first read to its end into a temporary file.
    pub async fn content_from_file(&self, path: impl AsRef<Path>) -> Result<Content> {
        of_file(Some(self), path).await
    }

    pub(crate) async fn upload_bytes(&self, upload: Upload, bytes: Bytes, compress: bool) -> Result<()> {
        let send = |compress| self.upload(upload.clone(), Source::Memory(bytes.clone()), "the content", compress);
        match send(compress).await {
            // A failover may have led to an older controller, to which compressed pieces look empty.
            Err(Error::Invalid(_)) if compress => send(false).await.map(drop),
            sent => sent.map(drop),
        }
    }

    async fn upload(&self, upload: Upload, source: Source, name: &str, compress: bool) -> Result<Content> {
        // A request stream cannot fail, only end. The controller refuses the short upload, and this holds the reason.
        let unreadable = Arc::new(OnceLock::new());
        let send = |channel| {
            let head = v1::UploadRequest { upload: upload.clone().to_wire(), ..Default::default() };
            let body = source.clone().pieces(upload.size, compress, unreadable.clone());
            async move { stubs::runs(channel).upload(stream::iter([head]).chain(body).boxed()).await }
        };
        let mut budget = RetryBudget::from_first_failure(self.session.patience.calls);
        match (self.session.call_with_retries(Effect::None, &mut budget, send).await, unreadable.get()) {
            (Ok(_), _) => Ok(Content::Uploaded(upload)),
            (Err(_), Some(cause)) => {
                Err(Error::io(format_args!("read {name}"), io::Error::new(cause.kind(), cause.to_string())))
            }
            (Err(failed), None) => Err(failed.error),
        }
    }
}

/// The content of a file. With no client nothing is uploaded, and it is only good for comparing.
pub(crate) async fn of_file(client: Option<&Client>, path: impl AsRef<Path>) -> Result<Content> {
    let path = path.as_ref().to_owned();
    let name = path.display().to_string();
    match (blocking(move || examine(&path)).await, client) {
        (Ok(Examined::Small(bytes)), _) => Ok(Content::Inline(bytes)),
        (Ok(Examined::Large(upload, source)), Some(client)) => client.upload(upload, source, &name, false).await,
        (Ok(Examined::Large(upload, _)), None) => Ok(Content::Uploaded(upload)),
        (Err(cause), _) => Err(Error::io(format_args!("read {name}"), cause)),
    }
}

impl Source {
    fn pieces(
        self,
        size: u64,
        compress: bool,
        unreadable: Arc<OnceLock<io::Error>>,
    ) -> stream::BoxStream<'static, v1::UploadRequest> {
        let read = move |offset: u64| {
            let (source, unreadable) = (self.clone(), unreadable.clone());
            async move {
                let length = Some((size - offset).min(PIECE_BYTES as u64)).filter(|length| *length > 0)?;
                let data = source.read(offset, length as usize).await.map_err(|cause| unreadable.set(cause)).ok()?;
                let compressed = if compress { v1::Compressed::of(&data) } else { None };
                let data = if compressed.is_some() { Bytes::new() } else { data };
                Some((v1::UploadRequest { upload: None, data, compressed }, offset + length))
            }
        };
        stream::unfold(0, read).boxed()
    }

    async fn read(self, offset: u64, length: usize) -> io::Result<Bytes> {
        match self {
            Source::Memory(bytes) => Ok(bytes.slice(offset as usize..offset as usize + length)),
            Source::File(file) => {
                let mut piece = vec![0; length];
                blocking(move || file.read_exact_at(&mut piece, offset).map(|()| piece.into())).await
            }
        }
    }
}

/// Reads a file once, to name it by its digest.
fn examine(path: &Path) -> io::Result<Examined> {
    // Standard input cannot be opened by name when it is a socket, or another user's pipe.
    let inherited = path == Path::new("/dev/stdin");
    let mut file = if inherited { io::stdin().as_fd().try_clone_to_owned()?.into() } else { File::open(path)? };
    let metadata = file.metadata()?;
    check_length(metadata.len())?;
    let mut piece = Vec::new();
    (&mut file).take(MAX_INLINE_CONTENT as u64 + 1).read_to_end(&mut piece)?;
    if piece.len() <= MAX_INLINE_CONTENT {
        return Ok(Examined::Small(piece.into()));
    }
    // Files in /proc claim to be empty, and differ each time that they are read.
    let rereadable = !inherited && metadata.is_file() && metadata.len() > 0;
    let unspooled = |cause| io::Error::other(format!("cannot copy it to a temporary file ({cause}); set TMPDIR"));
    let mut spool = (!rereadable).then(tempfile::tempfile).transpose().map_err(unspooled)?;
    let (mut sha256, mut size) = (digest::Context::new(&SHA256), 0);
    while !piece.is_empty() {
        sha256.update(&piece);
        size += piece.len() as u64;
        check_length(size)?;
        if let Some(spool) = &mut spool {
            spool.write_all(&piece).map_err(unspooled)?;
        }
        piece.clear();
        (&mut file).take(PIECE_BYTES as u64).read_to_end(&mut piece)?;
    }
    let source = Source::File(Arc::new(spool.unwrap_or(file)));
    Ok(Examined::Large(Upload::new(hex::encode(sha256.finish()), size), source))
}

fn check_length(length: u64) -> io::Result<()> {
    if length <= MAX_UPLOAD_BYTES {
        return Ok(());
    }
    let problem = format!("it is larger than the limit of {} for one upload", format_size(MAX_UPLOAD_BYTES));
    Err(io::Error::new(io::ErrorKind::FileTooLarge, problem))
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
