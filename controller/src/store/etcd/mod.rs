//! The store of a cluster: etcd, with the failover that etcd-client lacks.

mod fault;
mod maintenance;
mod members;
mod rights;
mod settings;
mod snapshot;
mod watch;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use etcd_client::{
    CompactionOptions, Compare, CompareOp, DeleteOptions, GetOptions, KeyValue, PutOptions, ResponseHeader, Txn, TxnOp,
};
use futures::stream::BoxStream;
use members::{Members, Repeat};
pub use settings::EtcdSettings;

use super::{
    Change, Health, Item, Lease, LeaseId, Op, Outcome, Page, Precondition, Result, Revision, Span, Store, StoreError,
    limits,
};

/// These time-outs apply to each member in turn. A frozen or isolated member returns no error, so only a time-out moves
/// a call on.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);
const MAINTENANCE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_PAGE_BYTES: usize = 16 << 20;

/// A [`Store`] on an etcd cluster.
///
/// Calls go to one member until it fails, and then to the next. A read is repeated there. A commit is repeated only if
/// it was certainly not sent, and otherwise fails as [`StoreError::InDoubt`].
pub struct EtcdStore {
    members: Arc<Members>,
    /// Our name to etcd's authentication.
    user: Option<String>,
    /// etcd has once allowed everything. Asking it takes a write to its log, so it is not asked again.
    has_all_rights: AtomicBool,
}

impl EtcdStore {
    /// Checks the settings. No member needs to be up yet: each call connects as it needs to.
    pub async fn connect(settings: EtcdSettings) -> Result<Self> {
        let members = Arc::new(Members::new(settings.members().await?));
        Ok(Self { members, user: settings.user(), has_all_rights: AtomicBool::new(false) })
    }

    /// A transaction that crosses the quota while it is being applied takes effect, and is still answered with "no
    /// space". So that answer is believed only if one of the values turns out not to be there.
    async fn confirm_no_space(&self, ops: &[Op]) -> StoreError {
        for op in ops {
            let Op::Put { key, value, .. } = op else { continue };
            match self.range(&Span::key(key), 1, None).await {
                Ok(page) if page.items.first().is_some_and(|item| item.value == value) => {}
                Ok(_) => return StoreError::NoSpace,
                Err(_) => break,
            }
        }
        StoreError::InDoubt(StoreError::NoSpace.to_string())
    }
}

#[async_trait]
impl Store for EtcdStore {
    async fn range(&self, span: &Span, limit: usize, at: Option<Revision>) -> Result<Page> {
        let (start, end) = bounds(span);
        let mut limit = limits::page_limit(limit);
        let mut reply = loop {
            let read =
                self.members.call(READ_TIMEOUT, Repeat::Always, |client| {
                    let options =
                        GetOptions::new().with_range(end).with_limit(limit as i64).with_revision(at.unwrap_or(0));
                    // etcd limits a page only by count. If this one is too large, or too slow, the next try asks for less.
                    limit = limit.div_ceil(4);
                    async move {
                        client.kv_client().max_decoding_message_size(MAX_PAGE_BYTES).get(start, Some(options)).await
                    }
                });
            match read.await {
                Err(StoreError::TooLarge(_)) if limit > 1 => {}
                other => break other?,
            }
        };
        let items = reply.take_kvs().into_iter().map(item).collect::<Result<_>>()?;
        Ok(Page { items, more: reply.more(), revision: at.map_or_else(|| revision(reply.header()), Ok)? })
    }

    fn snapshot(self: Arc<Self>, span: Span) -> BoxStream<'static, Result<Vec<Item>>> {
        snapshot::read(self, span)
    }

    async fn commit(&self, preconditions: Vec<Precondition>, ops: Vec<Op>) -> Result<Outcome> {
        limits::check_commit(&preconditions, &ops)?;
        let sent = self.members.call(WRITE_TIMEOUT, Repeat::IfUnsent, |mut client| {
            let compares: Vec<_> = preconditions.iter().map(compare).collect();
            let txn = Txn::new().when(compares).and_then(ops.iter().map(operation).collect::<Vec<_>>());
            async move { client.txn(txn).await }
        });
        match sent.await {
            Ok(reply) if reply.succeeded() => Ok(Outcome::Committed(revision(reply.header())?)),
            Ok(_) => Ok(Outcome::Refused),
            Err(StoreError::NoSpace) => Err(self.confirm_no_space(&ops).await),
            Err(other) => Err(other),
        }
    }

    fn watch(&self, span: Span, after: Revision) -> BoxStream<'static, Result<Vec<Change>>> {
        watch::follow(self.members.clone(), span, after)
    }

    async fn grant(&self, ttl: Duration) -> Result<Lease> {
        let seconds = ttl.as_secs_f64().ceil() as i64;
        // A grant whose answer was lost leaves only a lease without keys, which expires.
        let grant = |mut client: etcd_client::Client| async move { client.lease_grant(seconds, None).await };
        let reply = self.members.call(READ_TIMEOUT, Repeat::Always, grant).await?;
        Ok(Lease { id: LeaseId(reply.id()), ttl: Duration::from_secs(reply.ttl().unsigned_abs()) })
    }

    async fn renew(&self, id: LeaseId) -> Result<()> {
        // Opening the stream renews once, and fails if the answer is a TTL of zero.
        let renew = |mut client: etcd_client::Client| async move { client.lease_keep_alive(id.0).await.map(drop) };
        self.members.call(READ_TIMEOUT, Repeat::Always, renew).await
    }

    async fn revoke(&self, id: LeaseId) -> Result<()> {
        let revoke = |mut client: etcd_client::Client| async move { client.lease_revoke(id.0).await.map(drop) };
        match self.members.call(READ_TIMEOUT, Repeat::Always, revoke).await {
            Err(StoreError::LeaseGone) => Ok(()),
            Err(StoreError::Unavailable(why)) => Err(StoreError::InDoubt(why)),
            other => other,
        }
    }

    async fn compact(&self, up_to: Revision) -> Result<()> {
        // Reading the pins has a short time-out, so it also moves off a frozen member before the compaction could spend
        // its long time-out there.
        let up_to = snapshot::oldest_pin(self).await?.map_or(up_to, |pinned| pinned.min(up_to));
        let compacted = self.members.call(MAINTENANCE_TIMEOUT, Repeat::IfUnsent, |mut client| async move {
            // Waiting until the space is really free lets `reclaim` follow at once.
            client.compact(up_to, Some(CompactionOptions::new().with_physical())).await.map(drop)
        });
        match compacted.await {
            Err(StoreError::Compacted) => Ok(()),
            other => other,
        }
    }

    async fn health(&self) -> Result<Health> {
        maintenance::health(&self.members).await
    }

    async fn check_rights(&self) -> Result<Option<String>> {
        if self.has_all_rights.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let lacking = rights::check(&self.members, self.user.as_deref()).await?;
        self.has_all_rights.store(lacking.is_none(), Ordering::Relaxed);
        Ok(lacking)
    }

    async fn reclaim(&self) -> Result<()> {
        maintenance::reclaim(&self.members).await
    }
}

/// etcd refuses an empty start, and takes an empty or NUL end to mean something else than an empty span.
fn bounds(span: &Span) -> (&str, &str) {
    if span.is_empty() { ("\x01", "\x01") } else { (span.start.as_str().max("\0"), &span.end) }
}

fn compare(precondition: &Precondition) -> Compare {
    match precondition {
        Precondition::Absent(key) => Compare::create_revision(key.as_str(), CompareOp::Equal, 0),
        Precondition::Created(key, at) => Compare::create_revision(key.as_str(), CompareOp::Equal, *at),
        Precondition::Modified(key, at) => Compare::mod_revision(key.as_str(), CompareOp::Equal, *at),
    }
}

fn operation(op: &Op) -> TxnOp {
    match op {
        Op::Put { key, value, lease } => {
            TxnOp::put(key.as_str(), &value[..], lease.map(|id| PutOptions::new().with_lease(id.0)))
        }
        Op::Delete(key) => TxnOp::delete(key.as_str(), None),
        Op::DeleteSpan(span) => {
            let (start, end) = bounds(span);
            TxnOp::delete(start, Some(DeleteOptions::new().with_range(end)))
        }
    }
}

fn item(pair: KeyValue) -> Result<Item> {
    let (created, modified) = (pair.create_revision(), pair.mod_revision());
    let (key, value) = pair.into_key_value();
    let key = String::from_utf8(key).map_err(|e| {
        StoreError::Broken(format!("etcd holds a key that Leasehand did not write: {}", e.as_bytes().escape_ascii()))
    })?;
    Ok(Item { key, value: value.into(), created, modified })
}

fn revision(header: Option<&ResponseHeader>) -> Result<Revision> {
    header.map(ResponseHeader::revision).ok_or_else(|| StoreError::Broken("etcd answered without a revision".into()))
}
