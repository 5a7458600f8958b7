//! Leases and the keys that hang on them. Only controllers hold leases, so there are few of either.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::store::{Item, Lease, LeaseId, Result, Span, StoreError};

const MAX_TTL: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[derive(Default)]
pub(super) struct Leases {
    granted: i64,
    /// Each live lease's TTL and deadline.
    terms: BTreeMap<LeaseId, (Duration, Instant)>,
    keys: BTreeMap<String, (LeaseId, Item)>,
}

impl Leases {
    pub fn grant(&mut self, ttl: Duration) -> Lease {
        self.granted += 1;
        let lease = Lease { id: LeaseId(self.granted), ttl: ttl.min(MAX_TTL) };
        self.terms.insert(lease.id, (lease.ttl, Instant::now() + lease.ttl));
        lease
    }

    pub fn renew(&mut self, id: LeaseId) -> Result<()> {
        let (ttl, deadline) = self.terms.get_mut(&id).ok_or(StoreError::LeaseGone)?;
        *deadline = Instant::now() + *ttl;
        Ok(())
    }

    pub fn end(&mut self, id: LeaseId) {
        self.terms.remove(&id);
    }

    pub fn is_live(&self, id: LeaseId) -> bool {
        self.terms.contains_key(&id)
    }

    pub fn earliest(&self) -> Option<(Instant, LeaseId)> {
        self.terms.iter().map(|(id, (_, deadline))| (*deadline, *id)).min()
    }

    pub fn keys_of(&self, id: LeaseId) -> impl Iterator<Item = &String> {
        self.keys.iter().filter(move |(_, (lease, _))| *lease == id).map(|(key, _)| key)
    }

    pub fn get(&self, key: &str) -> Option<&Item> {
        self.keys.get(key).map(|(_, item)| item)
    }

    pub fn within(&self, span: &Span) -> impl Iterator<Item = &Item> {
        self.keys.values().map(|(_, item)| item).filter(|item| span.contains(&item.key))
    }

    pub fn attach(&mut self, id: LeaseId, item: Item) {
        self.keys.insert(item.key.clone(), (id, item));
    }

    pub fn detach(&mut self, key: &str) {
        self.keys.remove(key);
    }
}
