//! The ordered, transactional key-value store under the control plane: redb for one controller, etcd for several.

mod embedded;
mod etcd;
mod limits;
mod pages;
mod span;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
pub use embedded::EmbeddedStore;
pub use etcd::{EtcdSettings, EtcdStore};
use futures::stream::BoxStream;
pub use limits::{MAX_COMMIT_BYTES, MAX_OPS, MAX_PAGE, check_commit};
pub use pages::Pages;
pub use span::Span;

/// A result whose error is a [`StoreError`].
pub type Result<T> = std::result::Result<T, StoreError>;

/// Rises with every commit that changes something, not always by one.
pub type Revision = i64;

/// How long a snapshot whose reader has stalled or gone keeps old data alive.
pub const SNAPSHOT_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// An ordered key-value store with etcd's semantics: revisions, conditional commits, watches and leases. The embedded
/// store and etcd both implement it.
///
/// # Calling contract
///
/// - Every call ends by itself, and none retries for long. After [`StoreError::Unavailable`] the caller backs off and
///   tries again.
/// - A commit that fails with [`StoreError::InDoubt`], or whose future is dropped, may have been applied or may be yet.
///   Repeat it only under a [`Precondition`] that its first success would break. Any other error means that it was not
///   applied.
/// - To keep a copy of a span, `list` it and then `watch` from the revision that the listing returned. After
///   [`StoreError::Compacted`], list it again.
#[async_trait]
pub trait Store: Send + Sync {
    /// Reads the first keys of a span, linearizably.
    ///
    /// A page holds at most `limit` items (0 means [`MAX_PAGE`]), and fewer when they are large, so only
    /// [`Page::more`] tells whether the span has ended. `at` pins a snapshot on etcd; the embedded store ignores it.
    async fn range(&self, span: &Span, limit: usize, at: Option<Revision>) -> Result<Page>;

    /// Reads a span as it stood at one moment, in pages, however much is written or compacted meanwhile. Keys under a
    /// lease may be left out. It can fail with [`StoreError::Compacted`] if no page is asked for in
    /// [`SNAPSHOT_IDLE_TIMEOUT`].
    fn snapshot(self: Arc<Self>, span: Span) -> BoxStream<'static, Result<Vec<Item>>>;

    /// Applies all of `ops`, durably, if every precondition holds.
    ///
    /// It takes [`MAX_OPS`] of each and [`MAX_COMMIT_BYTES`] in all. No key may come twice, nor be put inside a
    /// deleted span. Dropping the future leaves the commit in doubt.
    async fn commit(&self, preconditions: Vec<Precondition>, ops: Vec<Op>) -> Result<Outcome>;

    /// Follows the changes in a span after a revision, with no gap or repeat, in batches of whole commits.
    ///
    /// It waits out an outage, and ends with [`StoreError::Compacted`] when the history that it needs is gone.
    fn watch(&self, span: Span, after: Revision) -> BoxStream<'static, Result<Vec<Change>>>;

    /// Starts a lease, which may be longer than was asked for.
    async fn grant(&self, ttl: Duration) -> Result<Lease>;

    /// Restarts a lease's time, or fails with [`StoreError::LeaseGone`].
    async fn renew(&self, id: LeaseId) -> Result<()>;

    /// Ends a lease and deletes its keys. One that has ended already is no error.
    async fn revoke(&self, id: LeaseId) -> Result<()>;

    /// Forgets history, so that a watch can start after `up_to` but no earlier. It spares what a snapshot needs.
    async fn compact(&self, up_to: Revision) -> Result<()>;

    /// Describes the store and its members.
    async fn health(&self) -> Result<Health>;

    /// Checks, changing nothing, that the store allows what controllers ask of it.
    ///
    /// It fails with [`StoreError::Broken`] if a cluster could not last on this store. It returns a warning if a
    /// cluster could, but lacks a right that it needs to recover. Both say what to grant.
    async fn check_rights(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Gives the space that compaction freed back to etcd's quota, and lifts its NOSPACE alarm. Each member pauses in
    /// turn. The embedded store needs none of this.
    async fn reclaim(&self) -> Result<()>;
}

impl dyn Store {
    /// Reads one key.
    pub async fn get(&self, key: &str) -> Result<Option<Item>> {
        Ok(self.range(&Span::key(key), 1, None).await?.items.pop())
    }

    /// Reads a whole span. Later pages can be newer than the returned revision, which is the first page's, so a watch
    /// from there misses nothing but can repeat what was listed.
    pub async fn list(&self, span: Span) -> Result<(Vec<Item>, Revision)> {
        let Page { mut items, mut more, revision } = self.range(&span, MAX_PAGE, None).await?;
        let mut fitted = items.len();
        while let Some(last) = items.last().filter(|_| more) {
            // etcd limits a page by count only, and builds a reply even if it is too large to receive. So ask for no
            // more than twice the number of items that last fitted.
            let page = self.range(&span.after(&last.key), fitted * 2, None).await?;
            more = page.more;
            fitted = page.items.len();
            items.extend(page.items);
        }
        Ok((items, revision))
    }
}

/// Names a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LeaseId(pub i64);

/// A lease, with the lifetime that the store really gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub id: LeaseId,
    pub ttl: Duration,
}

/// A key and its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub key: String,
    pub value: Bytes,
    /// When it last came into being.
    pub created: Revision,
    /// When it was last put.
    pub modified: Revision,
}

/// The first items of a span, in key order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Page {
    pub items: Vec<Item>,
    /// Whether the span holds further keys.
    pub more: bool,
    /// The state that was read.
    pub revision: Revision,
}

/// A condition on a commit. An absent key counts as created and modified at revision 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Precondition {
    Absent(String),
    Created(String, Revision),
    Modified(String, Revision),
}

/// One write of a commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Op {
    /// With a lease, the key is deleted when that ends. Without one, it leaves any lease that it had.
    Put {
        key: String,
        value: Bytes,
        lease: Option<LeaseId>,
    },
    Delete(String),
    DeleteSpan(Span),
}

/// How a commit ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    /// Its revision, or the current one if it changed nothing.
    Committed(Revision),
    /// A precondition did not hold.
    Refused,
}

/// What a commit did to one key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub key: String,
    /// `None` when it was deleted.
    pub value: Option<Bytes>,
    /// When it came into being, or 0 when it was deleted.
    pub created: Revision,
    pub revision: Revision,
}

/// The state of the store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Health {
    /// `embedded` or `etcd`.
    pub kind: &'static str,
    /// Bytes of the largest member's file, which is what etcd's quota counts.
    pub size: u64,
    /// Bytes of it that are in use.
    pub used: u64,
    /// `NOSPACE` or `CORRUPT`.
    pub alarms: Vec<String>,
    /// In the order in which they were configured.
    pub members: Vec<MemberHealth>,
}

/// The state of one member.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberHealth {
    pub endpoint: String,
    /// It answers, and knows a leader.
    pub healthy: bool,
    pub leader: bool,
    /// Empty if it did not answer.
    pub version: String,
}

/// A call failed. A commit was not applied, unless the error is `InDoubt`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// Trying again later may work.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// The write may have committed, or may yet.
    #[error("the store did not confirm a write: {0}")]
    InDoubt(String),
    #[error("the store is full; free space on its disk, or raise etcd's --quota-backend-bytes")]
    NoSpace,
    #[error("the store no longer has the history that was asked for")]
    Compacted,
    #[error("the store lease has ended")]
    LeaseGone,
    #[error("too large for the store: {0}")]
    TooLarge(String),
    /// Trying again will not help.
    #[error("{0}")]
    Broken(String),
}
