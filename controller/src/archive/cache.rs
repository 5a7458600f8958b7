//! Keeps the few segments or runs that were read last.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

pub(super) struct Cache<T> {
    capacity: usize,
    /// The most recently used first.
    entries: Mutex<VecDeque<(u64, Arc<T>)>>,
}

impl<T> Cache<T> {
    pub fn new(capacity: usize) -> Cache<T> {
        Cache { capacity, entries: Mutex::default() }
    }

    pub fn get(&self, id: u64) -> Option<Arc<T>> {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let index = entries.iter().position(|(known, _)| *known == id)?;
        entries.make_contiguous()[..=index].rotate_right(1);
        Some(entries[0].1.clone())
    }

    pub fn keep(&self, id: u64, contents: T) -> Arc<T> {
        let contents = Arc::new(contents);
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        entries.retain(|(known, _)| *known != id);
        entries.push_front((id, contents.clone()));
        entries.truncate(self.capacity);
        contents
    }
}
