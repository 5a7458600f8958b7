//! Freezes a local file or tree for a sync, uploading what the cluster lacks.

use std::collections::BTreeSet;
use std::fmt;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use futures::{StreamExt, stream};
use leasehand_proto::{Wire, v1};
use leasehand_tree::Links;
use leasehand_tree::sync::{Blob, CacheFile, DigestCache, Scan, scan};

use crate::content::blocking;
use crate::error::decode;
use crate::retry::Effect;
use crate::stubs::rpc;
use crate::{Client, Error, Result, Source, Upload};

/// Each holds a blob of up to 8 MiB in memory.
const UPLOADS_AT_ONCE: usize = 3;
/// Uploads in one question to the controller, which looks up each before it answers.
const ASKED_AT_ONCE: usize = 500;

/// How [`Client::source`] reads a file or tree.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SourceOptions {
    /// Patterns of paths to leave out, such as `*.log`, `cache/` or `/etc/local.conf`. A sync never removes them.
    pub excludes: Vec<String>,
    /// Every file is a template: UTF-8 text, 512 KiB in all. The workflow needs [`templates`](crate::Workflow).
    pub template: bool,
    /// Read every file. Otherwise the digests of those that have not changed since the last time are taken from
    /// `leasehand/digests` in `$XDG_CACHE_HOME` or `~/.cache`.
    pub checksum: bool,
}

/// News from [`Client::source_with`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum SourceProgress<'a> {
    /// This device, socket or pipe is left out.
    Skipped(&'a Path),
    /// How far the upload has come.
    #[non_exhaustive]
    Uploaded {
        /// The bytes so far.
        done: u64,
        /// The bytes of content that the cluster lacked.
        total: u64,
    },
}

impl Client {
    /// Reads a file or tree for a [`FileSync`](crate::FileSync), and uploads whatever of it the cluster lacks.
    ///
    /// `path` itself may be a link; links below it are copied as links. Devices, sockets and pipes are left out.
    /// A process of root's is refused an ordinary user's link to something of another's, and must name the real path.
    pub async fn source(&self, path: impl AsRef<Path>, options: &SourceOptions) -> Result<Source> {
        self.source_with(path, options, |_| {}).await
    }

    /// Like [`source`](Client::source), and tells how it goes.
    pub async fn source_with(
        &self,
        path: impl AsRef<Path>,
        options: &SourceOptions,
        tell: impl FnMut(SourceProgress<'_>),
    ) -> Result<Source> {
        self.source_following(path, options, false, tell).await
    }

    /// Like [`source_with`](Client::source_with), with the choice of following any link on the way to `path`.
    #[doc(hidden)]
    pub async fn source_following(
        &self,
        path: impl AsRef<Path>,
        options: &SourceOptions,
        unsafe_links: bool,
        mut tell: impl FnMut(SourceProgress<'_>),
    ) -> Result<Source> {
        let (source, scan) = examine(path.as_ref(), options, unsafe_links).await?;
        scan.skipped.iter().for_each(|path| tell(SourceProgress::Skipped(path)));
        let tree = &source.tree;
        let (mut missing, compress) =
            self.missing(scan.blobs.iter().map(|blob| &blob.upload).chain([tree]).collect()).await?;
        let lacks_tree = missing.contains(tree);
        let blobs: Vec<_> = scan.blobs.into_iter().filter(|blob| missing.remove(&blob.upload)).collect();
        let (mut done, total) = (0, blobs.iter().map(|blob| blob.upload.size).sum());
        tell(SourceProgress::Uploaded { done, total });
        let mut uploads =
            stream::iter(blobs).map(|blob| self.upload_blob(blob, compress)).buffer_unordered(UPLOADS_AT_ONCE);
        while let Some(size) = uploads.next().await {
            done += size?;
            tell(SourceProgress::Uploaded { done, total });
        }
        if lacks_tree {
            self.upload_bytes(tree.clone(), scan.manifest, compress).await?;
        }
        Ok(source)
    }

    /// Also says whether they may be sent compressed.
    async fn missing(&self, uploads: Vec<&Upload>) -> Result<(BTreeSet<Upload>, bool)> {
        let (mut missing, mut compress) = (BTreeSet::new(), false);
        for some in uploads.chunks(ASKED_AT_ONCE) {
            let request = v1::FindMissingRequest { uploads: some.iter().map(|one| (*one).clone().to_wire()).collect() };
            let answer = self.session.unary(Effect::None, request, rpc!(runs.find_missing)).await?;
            missing.extend(decode::<_, Vec<Upload>>(answer.missing)?);
            compress = answer.takes_compressed;
        }
        Ok((missing, compress))
    }

    async fn upload_blob(&self, blob: Blob, compress: bool) -> Result<u64> {
        let upload = blob.upload.clone();
        let (bytes, blob) = on_files(move || Ok((blob.read()?, blob))).await?;
        match self.upload_bytes(upload.clone(), bytes.clone(), compress).await {
            Err(refusal @ Error::Invalid(_)) => on_files(move || blob.check(&bytes)).await.and(Err(refusal)),
            uploaded => uploaded.map(|()| upload.size),
        }
    }
}

/// The source that a path makes. With no client nothing is uploaded, and it is only good for comparing.
pub(crate) async fn of_path(
    client: Option<&Client>,
    path: &Path,
    options: &SourceOptions,
    unsafe_links: bool,
) -> Result<Source> {
    match client {
        Some(client) => client.source_following(path, options, unsafe_links, |_| {}).await,
        None => Ok(examine(path, options, unsafe_links).await?.0),
    }
}

/// Reads a file or tree once, to name it by the digest of its manifest.
async fn examine(path: &Path, options: &SourceOptions, unsafe_links: bool) -> Result<(Source, Scan)> {
    let (path, options) = (path.to_owned(), options.clone());
    let mut scan = on_files(move || scan_with_cache(&path, &options, Links::on_client(unsafe_links))).await?;
    let mut source = Source::default();
    source.tree = Upload::new(hex::encode(digest(&SHA256, &scan.manifest)), scan.manifest.len() as u64);
    source.templates = std::mem::take(&mut scan.templates);
    Ok((source, scan))
}

/// A cache that cannot be read or written costs only time, so that is no error.
fn scan_with_cache(path: &Path, options: &SourceOptions, links: Links) -> leasehand_tree::Result<Scan> {
    let file = cache_file(path, options);
    let remembered = match &file {
        Some(file) if options.checksum => file.remove().ok().and(None),
        file => file.as_ref().and_then(|file| file.load().ok()),
    };
    let mut cache = DigestCache::decode(remembered.unwrap_or_default());
    let scan = scan(path, links, &options.excludes, options.template, &mut cache)?;
    if let Some((file, encoded)) = file.zip(cache.encode()) {
        _ = file.save(&encoded);
    }
    Ok(scan)
}

fn cache_file(path: &Path, options: &SourceOptions) -> Option<CacheFile> {
    let named = |variable| std::env::var_os(variable).map(PathBuf::from).filter(|dir| dir.is_absolute());
    let dir = named("XDG_CACHE_HOME").or_else(|| Some(named("HOME")?.join(".cache")))?;
    let tree = [path.canonicalize().ok()?.as_os_str().as_bytes(), options.excludes.join("\0").as_bytes()].join(&0);
    (!options.template).then(|| CacheFile::new(dir.join("leasehand/digests"), &tree))
}

async fn on_files<T: Send + 'static>(work: impl FnOnce() -> leasehand_tree::Result<T> + Send + 'static) -> Result<T> {
    blocking(move || Ok(work())).await.map_err(Error::Io)?.map_err(|error| classify(error, "", Error::Invalid))
}

/// A local file's failure is [`Error::Io`], and any other is `otherwise`.
pub(crate) fn classify(error: leasehand_tree::Error, lead: impl fmt::Display, otherwise: fn(String) -> Error) -> Error {
    let message = format!("{lead}{error}");
    match error {
        leasehand_tree::Error::File { cause, .. } => Error::Io(io::Error::new(cause.kind(), message)),
        _ => otherwise(message),
    }
}
