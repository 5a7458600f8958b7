//! Gives the file and the leased keys in memory the behaviour of one etcd.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::disk::Disk;
use super::history::History;
use super::leases::Leases;
use super::snapshots::Snapshots;
use crate::store::{
    Change, Health, Item, LeaseId, MemberHealth, Op, Outcome, Page, Precondition, Result, Revision, Span, StoreError,
};

pub(super) const MAX_PAGE_BYTES: usize = 8 << 20;
/// How many revisions each write to the file reserves for commits that touch only leased keys. Those need no disk, so
/// elections and expiry go on when it is full, and yet no revision comes twice after a crash.
const RESERVE: Revision = 1000;
const EXPIRY_RETRY: Duration = Duration::from_millis(500);

/// The embedded store's state, which one thread owns. Its methods block on the disk.
///
/// The owner calls [`expire`](Self::expire) before each call and when [`next_expiry`](Self::next_expiry) is due. A
/// failed write closes the file, so each operation first reopens it and finds out whether that write landed.
pub(super) struct Engine {
    pub leases: Leases,
    /// Before `disk`, so that they end before the file is closed.
    pub snapshots: Snapshots,
    disk: Disk,
    revision: Revision,
    history: watch::Sender<History>,
    /// A commit whose write failed, until the file can be reopened to see whether it landed.
    doubtful: Option<Vec<Write>>,
    full: bool,
    no_expiry_before: Instant,
}

/// What a commit does to one key.
struct Write {
    key: String,
    /// `None` deletes it.
    item: Option<Item>,
    lease: Option<LeaseId>,
    touches_disk: bool,
}

impl Engine {
    pub fn open(path: &Path) -> Result<Self> {
        let disk = Disk::open(path)?;
        // One more than any revision handed out, because the leased keys have just vanished.
        let revision = disk.ceiling + 1;
        Ok(Self {
            leases: Leases::default(),
            snapshots: Snapshots::default(),
            disk,
            revision,
            history: watch::Sender::new(History::starting_after(revision)),
            doubtful: None,
            full: false,
            no_expiry_before: Instant::now(),
        })
    }

    pub fn history(&self) -> watch::Receiver<History> {
        self.history.subscribe()
    }

    pub fn range(&mut self, span: &Span, limit: usize) -> Result<Page> {
        self.recover()?;
        let (mut items, mut more) = self.disk.items(span, limit, MAX_PAGE_BYTES)?;
        let cut = items.last().filter(|_| more).map(|last| last.key.clone());
        items.extend(self.leases.within(span).filter(|item| cut.as_ref().is_none_or(|cut| item.key < *cut)).cloned());
        items.sort_by(|a, b| a.key.cmp(&b.key));
        more |= items.len() > limit;
        items.truncate(limit);
        Ok(Page { items, more, revision: self.revision })
    }

    pub fn begin_snapshot(&mut self) -> Result<u64> {
        self.recover()?;
        Ok(self.snapshots.begin(self.disk.view()?))
    }

    pub fn commit(&mut self, preconditions: &[Precondition], ops: Vec<Op>) -> Result<Outcome> {
        self.recover()?;
        for precondition in preconditions {
            let (created, modified) = self.revisions(precondition.key())?.unwrap_or_default();
            let holds = match precondition {
                Precondition::Absent(_) => created == 0,
                Precondition::Created(_, at) => created == *at,
                Precondition::Modified(_, at) => modified == *at,
            };
            if !holds {
                return Ok(Outcome::Refused);
            }
        }
        let writes = self.plan(ops)?;
        if !writes.is_empty() {
            self.write(writes)?;
        }
        Ok(Outcome::Committed(self.revision))
    }

    fn plan(&mut self, ops: Vec<Op>) -> Result<Vec<Write>> {
        let (mut writes, mut deleted) = (Vec::new(), HashSet::new());
        for op in ops {
            let span = match op {
                Op::Put { lease: Some(id), .. } if !self.leases.is_live(id) => return Err(StoreError::LeaseGone),
                Op::Put { key, value, lease } => {
                    let (old, modified) = (self.revisions(&key)?, self.revision + 1);
                    let touches_disk = lease.is_none() || old.is_some() && self.leases.get(&key).is_none();
                    let created = old.map_or(modified, |(created, _)| created);
                    let item = Some(Item { key: key.clone(), value, created, modified });
                    writes.push(Write { key, item, lease, touches_disk });
                    continue;
                }
                Op::Delete(key) => Span::key(&key),
                Op::DeleteSpan(span) => span,
            };
            let mut keys = self.disk.keys(&span)?;
            keys.extend(self.leases.within(&span).map(|item| item.key.clone()));
            keys.sort();
            for key in keys.into_iter().filter(|key| deleted.insert(key.clone())) {
                writes.push(Write { touches_disk: self.leases.get(&key).is_none(), key, item: None, lease: None });
            }
        }
        Ok(writes)
    }

    fn revisions(&mut self, key: &str) -> Result<Option<(Revision, Revision)>> {
        match self.leases.get(key) {
            Some(item) => Ok(Some((item.created, item.modified))),
            None => self.disk.revisions(key),
        }
    }

    fn write(&mut self, writes: Vec<Write>) -> Result<()> {
        let revision = self.revision + 1;
        if revision > self.disk.ceiling || writes.iter().any(|write| write.touches_disk) {
            let durable = writes.iter().filter(|write| write.touches_disk);
            let durable =
                durable.map(|write| (write.key.as_str(), write.item.as_ref().filter(|_| write.lease.is_none())));
            let written = self.disk.write(durable, revision + RESERVE);
            self.full = written == Err(StoreError::NoSpace);
            if let Err(error) = written {
                self.doubtful = Some(writes);
                self.recover().map_err(|_| StoreError::InDoubt(error.to_string()))?;
                return if self.revision == revision { Ok(()) } else { Err(error) };
            }
        }
        self.publish(writes);
        Ok(())
    }

    /// Reopens the file if an error closed it, and settles the commit that was in doubt.
    fn recover(&mut self) -> Result<()> {
        self.disk.reopen()?;
        if let Some(writes) = self.doubtful.take()
            && self.disk.ceiling == self.revision + 1 + RESERVE
        {
            self.publish(writes);
        }
        Ok(())
    }

    fn publish(&mut self, writes: Vec<Write>) {
        self.revision += 1;
        let mut changes = Vec::with_capacity(writes.len());
        for Write { key, item, lease, .. } in writes {
            let (value, created) = item.as_ref().map_or((None, 0), |item| (Some(item.value.clone()), item.created));
            match lease.zip(item) {
                Some((lease, item)) => self.leases.attach(lease, item),
                None => self.leases.detach(&key),
            }
            changes.push(Change { key, value, created, revision: self.revision });
        }
        self.history.send_modify(|history| history.push(self.revision, changes));
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.leases.earliest().map(|(deadline, _)| deadline.max(self.no_expiry_before))
    }

    pub fn expire(&mut self, now: Instant) {
        self.snapshots.expire(now);
        while let Some((_, id)) = self.leases.earliest().filter(|(at, _)| self.no_expiry_before.max(*at) <= now) {
            if let Err(error) = self.revoke(id) {
                tracing::warn!(%error, "cannot end an expired lease yet");
                self.no_expiry_before = Instant::now() + EXPIRY_RETRY;
            }
        }
    }

    pub fn revoke(&mut self, id: LeaseId) -> Result<()> {
        // A commit in doubt may have added keys to this lease.
        self.recover()?;
        let deletes = self.leases.keys_of(id).cloned().map(Op::Delete).collect();
        let _ = self.commit(&[], deletes)?;
        self.leases.end(id);
        Ok(())
    }

    pub fn compact(&mut self, up_to: Revision) -> Result<()> {
        if up_to > self.revision {
            return Err(StoreError::Broken(format!("cannot compact to {up_to}, which is a future revision")));
        }
        self.history.send_modify(|history| history.forget(up_to));
        Ok(())
    }

    pub fn health(&mut self) -> Result<Health> {
        let healthy = self.recover().is_ok();
        let (endpoint, version) = (self.disk.path.display().to_string(), env!("CARGO_PKG_VERSION").into());
        Ok(Health {
            kind: "embedded",
            size: self.disk.path.metadata().map_or(0, |file| file.len()),
            used: self.disk.used,
            alarms: self.full.then(|| "NOSPACE".into()).into_iter().collect(),
            members: vec![MemberHealth { endpoint, healthy, leader: true, version }],
        })
    }
}
