//! Who holds each lock, and who is next.
//!
//! A job waits in the queue of every lock that it needs, and takes them all once it is near enough the front of each.
//! All queues have the one order of sort keys, so no two jobs wait for each other, and none is passed for ever.

use std::collections::{BTreeMap, BTreeSet};

use crate::job::SortKey;
use crate::{AttemptId, HostName, Lock, Timestamp};

#[derive(Default)]
pub(super) struct Locks {
    pub all: BTreeMap<String, LockState>,
}

#[derive(Default)]
pub(super) struct LockState {
    pub holders: BTreeMap<AttemptId, Holder>,
    /// The holders again, by the limit that each asked for.
    limits: BTreeSet<(u32, AttemptId)>,
    /// Each with the limit that it asks for.
    pub waiters: BTreeMap<SortKey, u32>,
}

pub(super) struct Holder {
    pub host: Option<HostName>,
    pub since: Timestamp,
}

impl Locks {
    pub fn hold(&mut self, locks: &[Lock], by: AttemptId, host: Option<&HostName>, since: Timestamp) {
        for lock in locks {
            let state = self.all.entry(lock.name.clone()).or_default();
            state.holders.insert(by, Holder { host: host.cloned(), since });
            state.limits.insert((lock.limit, by));
        }
    }

    /// Returns the waiters whose turn may have come.
    pub fn release(&mut self, locks: &[Lock], by: AttemptId) -> Vec<SortKey> {
        self.change(locks, |state, lock| {
            state.limits.remove(&(lock.limit, by));
            state.holders.remove(&by).is_some()
        })
    }

    pub fn join(&mut self, locks: &[Lock], key: SortKey) {
        for lock in locks {
            self.all.entry(lock.name.clone()).or_default().waiters.insert(key, lock.limit);
        }
    }

    /// Returns the waiters whose turn may have come.
    pub fn leave(&mut self, locks: &[Lock], key: SortKey) -> Vec<SortKey> {
        self.change(locks, |state, _| state.waiters.remove(&key).is_some())
    }

    /// The first of these locks that the key, which has joined their queues, may not take yet.
    pub fn obstacle<'a>(&self, locks: &'a [Lock], key: SortKey) -> Option<&'a Lock> {
        locks.iter().find(|lock| self.all.get(&lock.name).is_some_and(|state| !state.front().any(|next| next == key)))
    }

    fn change(&mut self, locks: &[Lock], mut change: impl FnMut(&mut LockState, &Lock) -> bool) -> Vec<SortKey> {
        let mut next = Vec::new();
        for lock in locks {
            let Some(state) = self.all.get_mut(&lock.name) else { continue };
            if change(state, lock) {
                next.extend(state.front());
            }
            if state.holders.is_empty() && state.waiters.is_empty() {
                self.all.remove(&lock.name);
            }
        }
        next
    }
}

impl LockState {
    /// The smallest limit among the holders, or else the first waiter's.
    pub fn limit(&self) -> u32 {
        self.limits.first().map(|(limit, _)| limit).or(self.waiters.values().next()).copied().unwrap_or(1)
    }

    /// The waiters that could all hold it now, beside its holders.
    fn front(&self) -> impl Iterator<Item = SortKey> {
        let (mut count, mut limit) = (self.holders.len(), self.limit());
        self.waiters.iter().map_while(move |(key, asked)| {
            count += 1;
            limit = limit.min(*asked);
            (count <= limit as usize).then_some(*key)
        })
    }
}
