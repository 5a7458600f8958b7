//! Named bytes in a directory or an S3 bucket: output, files and finished runs.
//!
//! A name is segments joined by `/`. A prefix is whole segments, like a directory, with or without a last slash: `a/b`
//! covers `a/b/c` but not `a/bc`. No name may be the prefix of another.

mod directory;
mod s3;

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use directory::{Cache, Directory};
use futures::{Stream, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
pub use s3::S3Settings;

/// How long a call may go without an answer. S3 gives up sooner; this is for a network file system that hangs. A
/// listing grows with the cluster's history, so it gets this long for each entry, and has no limit as a whole.
const DEADLINE: Duration = Duration::from_secs(120);
const MAX_NAME_BYTES: usize = 768;
const MAX_SEGMENT_BYTES: usize = 230;

/// A result whose error is a [`BlobError`].
pub type Result<T> = std::result::Result<T, BlobError>;

/// A blob store: a directory or an S3 bucket. Clones are cheap, and share the store.
///
/// A write is atomic, and durable when it returns. One that fails may still have landed, whole. A missing blob is no
/// error: reads return `None`, and deletes succeed. Every call has a deadline, so none hangs with its file system.
/// There are no transactions, so a caller that writes several blobs writes last the one that makes the others visible.
#[derive(Clone, Debug)]
pub struct Blobs {
    objects: Arc<dyn ObjectStore>,
    /// Set when `objects` is a directory, whose whole blobs are read and written directly.
    directory: Option<Directory>,
    location: Arc<str>,
    deadline: Duration,
}

/// One blob in a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The whole name, prefix included.
    pub name: String,
    pub size: u64,
    pub modified: SystemTime,
}

/// A blob store could not be opened or used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlobError {
    /// The location or its settings are wrong.
    #[error("cannot keep blobs in {location:?}: {reason}")]
    Location { location: String, reason: String },
    /// The caller made a name that no store takes.
    #[error("{0:?} is not a valid blob name")]
    Name(String),
    /// The store failed or refused. A write may still have landed, whole.
    #[error("cannot {action} {name:?} in the blob store {location}: {cause}")]
    Failed { action: &'static str, name: String, location: String, cause: String },
}

impl Blobs {
    /// Opens a path, `file:///path` or `s3://bucket/prefix`. A directory is made if it is missing. S3 takes
    /// [`S3Settings::from_env`], and is first contacted by the first call.
    pub fn open(location: &str) -> Result<Self> {
        let location = location.trim();
        let refuse = |reason: &str| BlobError::Location { location: location.into(), reason: reason.into() };
        let path = match location.split_once("://") {
            None if location.is_empty() => return Err(refuse("give a directory or s3://BUCKET/PREFIX")),
            None => location,
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("file") && path.starts_with('/') => path,
            Some((scheme, _)) if scheme.eq_ignore_ascii_case("s3") => {
                return Self::open_s3(location, &S3Settings::from_env());
            }
            Some(_) => return Err(refuse("give a directory, file:///PATH or s3://BUCKET/PREFIX")),
        };
        let (directory, objects) = Directory::open(path.as_ref()).map_err(|e| refuse(&e.to_string()))?;
        Ok(Self {
            objects: Arc::new(objects),
            directory: Some(directory),
            location: location.into(),
            deadline: DEADLINE,
        })
    }

    /// Opens `s3://bucket/prefix` with these settings.
    pub fn open_s3(location: &str, settings: &S3Settings) -> Result<Self> {
        let objects =
            settings.open(location).map_err(|reason| BlobError::Location { location: location.into(), reason })?;
        Ok(Self { objects, directory: None, location: location.into(), deadline: DEADLINE })
    }

    /// Where it is, as it was given.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// The directory that holds the blobs, unless a bucket does.
    pub(crate) fn directory(&self) -> Option<&std::path::Path> {
        self.directory.as_ref().map(Directory::root)
    }

    /// Writes or replaces a blob. Readers see all of it or none, and it is durable when this returns.
    pub async fn put(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.run("write", name, self.write(&blob(name)?, bytes, PutMode::Overwrite)).await
    }

    /// Like [`put`](Self::put), but returns false and changes nothing if the blob exists. On S3 the blob that exists
    /// can be this call's own, from a try whose answer was lost.
    pub async fn create(&self, name: &str, bytes: Bytes) -> Result<bool> {
        let path = blob(name)?;
        self.run("create", name, async {
            match self.write(&path, bytes, PutMode::Create).await {
                Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
                other => other.map(|()| true),
            }
        })
        .await
    }

    async fn write(&self, path: &Path, bytes: Bytes, mode: PutMode) -> object_store::Result<()> {
        match &self.directory {
            Some(directory) => directory.write(path, bytes, mode).await,
            None => self.objects.put_opts(path, bytes.into(), mode.into()).await.map(drop),
        }
    }

    /// Reads a whole blob.
    pub async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        Ok(self.get_dated(name).await?.map(|(bytes, _)| bytes))
    }

    /// Like [`get`](Self::get), with the time at which the blob was written.
    pub(crate) async fn get_dated(&self, name: &str) -> Result<Option<(Bytes, SystemTime)>> {
        self.read(name, Cache::Keep).await
    }

    /// Like [`get`](Self::get), for a blob that is seldom read twice, and so should push nothing out of the page cache.
    pub(crate) async fn get_once(&self, name: &str) -> Result<Option<Bytes>> {
        Ok(self.read(name, Cache::Drop).await?.map(|(bytes, _)| bytes))
    }

    async fn read(&self, name: &str, cache: Cache) -> Result<Option<(Bytes, SystemTime)>> {
        let path = blob(name)?;
        let fetch = async {
            let found = self.objects.get(&path).await?;
            let written = found.meta.last_modified.into();
            Ok((found.bytes().await?, written))
        };
        match &self.directory {
            Some(directory) => self.run("read", name, directory.read(&path, cache)).await,
            None => self.run("read", name, optional(fetch)).await,
        }
    }

    /// Reads the part of `range` that the blob has, which may be nothing.
    pub async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        // S3 servers parse the end of a range as a signed number, so it is clamped to `i64::MAX`.
        let (path, range) = (blob(name)?, range.start..range.end.min(i64::MAX.unsigned_abs()));
        let read = async {
            match self.objects.get_range(&path, range.clone()).await {
                // object_store reports a range that is empty, or begins past the end, as a generic error. The blob's
                // size tells that case from a real failure.
                Err(error @ object_store::Error::Generic { .. }) => {
                    let size = self.objects.head(&path).await?.size;
                    if range.start >= size.min(range.end) { Ok(Bytes::new()) } else { Err(error) }
                }
                other => other,
            }
        };
        self.run("read", name, optional(read)).await
    }

    /// A blob's length.
    pub async fn size(&self, name: &str) -> Result<Option<u64>> {
        Ok(self.run("read", name, optional(self.objects.head(&blob(name)?))).await?.map(|found| found.size))
    }

    /// Every blob under a prefix, at any depth, sorted by name.
    pub async fn list(&self, prefix: &str) -> Result<Vec<Entry>> {
        self.drain("list", prefix, self.objects.list(Some(&folder(prefix)?))).await.map(sorted)
    }

    /// Those of [`list`](Self::list) that sort after the whole name `name`, which need not exist.
    pub async fn list_after(&self, prefix: &str, name: &str) -> Result<Vec<Entry>> {
        let listing = self.objects.list_with_offset(Some(&folder(prefix)?), &blob(name)?);
        self.drain("list", prefix, listing).await.map(sorted)
    }

    /// The names of the subdirectories directly under a prefix. For the blobs `a/b/c` and `a/d`, the prefix `a` gives
    /// `b`.
    pub async fn folders(&self, prefix: &str) -> Result<Vec<String>> {
        let path = folder(prefix)?;
        if let Some(directory) = &self.directory {
            let mut names: Vec<_> = self.drain("list", prefix, directory.folders(&path)).await?;
            names.sort_unstable();
            return Ok(names);
        }
        // This one call fetches every page, so only the time-out of each request to S3 applies.
        let listing = self.objects.list_with_delimiter(Some(&path)).await;
        let listing = listing.map_err(|error| self.failed("list", prefix, leasehand_transport::explain(&error)))?;
        Ok(listing.common_prefixes.iter().filter_map(Path::filename).map(str::to_owned).collect())
    }

    /// Whether no blob under a prefix was written in the last `span`.
    pub async fn untouched_for(&self, prefix: &str, span: Duration) -> Result<bool> {
        Ok(self.list(prefix).await?.iter().all(|entry| entry.is_older_than(span)))
    }

    /// Deletes a blob, if it exists.
    pub async fn delete(&self, name: &str) -> Result<()> {
        self.run("delete", name, optional(self.objects.delete(&blob(name)?))).await.map(drop)
    }

    /// Deletes every blob under a prefix, which must not be empty.
    pub async fn delete_all(&self, prefix: &str) -> Result<()> {
        let path = blob(prefix.strip_suffix('/').unwrap_or(prefix))?;
        if let Some(directory) = &self.directory {
            return self.run("delete", prefix, directory.remove_tree(&path)).await;
        }
        let names = self.objects.list(Some(&path)).map_ok(|found| found.location).boxed();
        self.drain("delete", prefix, self.objects.delete_stream(names).map_ok(drop)).await.map(drop)
    }

    /// Collects a stream, with a deadline for each item.
    async fn drain<T>(
        &self,
        action: &'static str,
        name: &str,
        stream: impl Stream<Item = object_store::Result<T>>,
    ) -> Result<Vec<T>> {
        let (mut stream, mut items) = (pin!(stream), Vec::new());
        while let Some(item) = self.run(action, name, stream.try_next()).await? {
            items.push(item);
        }
        Ok(items)
    }

    async fn run<T>(
        &self,
        action: &'static str,
        name: &str,
        call: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        let cause = match tokio::time::timeout(self.deadline, call).await {
            Ok(Ok(done)) => return Ok(done),
            Ok(Err(error)) => leasehand_transport::explain(&error),
            Err(_) => format!("no answer in {:?}", self.deadline),
        };
        Err(self.failed(action, name, cause))
    }

    fn failed(&self, action: &'static str, name: &str, cause: String) -> BlobError {
        BlobError::Failed { action, name: name.into(), location: self.location.to_string(), cause }
    }
}

impl Entry {
    /// Whether it was last written more than `span` ago.
    pub fn is_older_than(&self, span: Duration) -> bool {
        self.modified.elapsed().is_ok_and(|age| age > span)
    }
}

async fn optional<T>(call: impl Future<Output = object_store::Result<T>>) -> object_store::Result<Option<T>> {
    match call.await {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        other => other.map(Some),
    }
}

fn folder(prefix: &str) -> Result<Path> {
    if prefix.is_empty() { Ok(Path::default()) } else { blob(prefix.strip_suffix('/').unwrap_or(prefix)) }
}

/// Parsing refuses `..` and control characters. `#` marks a directory's unfinished writes.
fn blob(name: &str) -> Result<Path> {
    let fits =
        name.len() <= MAX_NAME_BYTES && name.split('/').all(|part| (1..=MAX_SEGMENT_BYTES).contains(&part.len()));
    Path::parse(name).ok().filter(|_| fits && !name.contains('#')).ok_or_else(|| BlobError::Name(name.into()))
}

fn sorted(found: Vec<ObjectMeta>) -> Vec<Entry> {
    let entry =
        |meta: ObjectMeta| Entry { name: meta.location.into(), size: meta.size, modified: meta.last_modified.into() };
    let mut entries: Vec<_> = found.into_iter().map(entry).collect();
    entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    entries
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;
    use object_store::throttle::{ThrottleConfig, ThrottledStore};

    use super::*;

    const PACE: Duration = Duration::from_millis(20);

    /// Twenty blobs, in a store that takes `pace` over each of them and has a deadline of ten [`PACE`]s.
    async fn slow(pace: Duration) -> Blobs {
        let config = ThrottleConfig {
            wait_list_per_entry: pace,
            wait_list_with_delimiter_per_call: 20 * pace,
            wait_delete_per_call: pace,
            ..Default::default()
        };
        let objects = Arc::new(ThrottledStore::new(InMemory::new(), config));
        let blobs = Blobs { objects, directory: None, location: "memory".into(), deadline: 10 * PACE };
        for number in 10..30 {
            blobs.put(&format!("runs/{number}/a"), Bytes::new()).await.unwrap();
        }
        blobs
    }

    #[tokio::test]
    async fn a_listing_may_outlast_the_deadline_as_long_as_it_moves() {
        let blobs = slow(PACE).await;
        assert_eq!(blobs.list("runs").await.unwrap().len(), 20);
        assert_eq!(blobs.list_after("runs", "runs/10/a").await.unwrap().len(), 19);
        assert_eq!(blobs.folders("runs").await.unwrap().len(), 20);
        blobs.delete_all("runs").await.unwrap();
        assert_eq!(blobs.list("runs").await, Ok(Vec::new()));

        let stalled = slow(Duration::from_secs(3_600)).await.list("runs").await.unwrap_err();
        assert!(stalled.to_string().contains("no answer in 200ms"), "{stalled}");
    }
}
