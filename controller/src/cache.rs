//! Keeps the few segments, runs or manifests that were read last.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::OnceCell;

pub struct Cache<K, T> {
    capacity: usize,
    /// The most recently used first.
    entries: Mutex<VecDeque<(K, Arc<T>)>>,
}

/// A cache whose readers share one read of what is not in it yet, as when a whole fleet wants the same thing at once.
pub type SharedReads<K, T> = Cache<K, OnceCell<Arc<T>>>;

impl<K: PartialEq, T> Cache<K, T> {
    pub fn new(capacity: usize) -> Cache<K, T> {
        Cache { capacity, entries: Mutex::default() }
    }

    pub fn get(&self, key: K) -> Option<Arc<T>> {
        let mut entries = self.lock();
        let index = entries.iter().position(|(known, _)| *known == key)?;
        entries.make_contiguous()[..=index].rotate_right(1);
        Some(entries[0].1.clone())
    }

    pub fn keep(&self, key: K, contents: T) -> Arc<T> {
        self.put_first(key, |_| Arc::new(contents))
    }

    fn put_first(&self, key: K, choose: impl FnOnce(Option<Arc<T>>) -> Arc<T>) -> Arc<T> {
        let mut entries = self.lock();
        let earlier = entries.iter().position(|(known, _)| *known == key).and_then(|index| entries.remove(index));
        let contents = choose(earlier.map(|(_, contents)| contents));
        entries.push_front((key, contents.clone()));
        entries.truncate(self.capacity);
        contents
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<(K, Arc<T>)>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<K: PartialEq, T> SharedReads<K, T> {
    /// If the read fails or is dropped, the next reader that waits makes its own.
    pub async fn get_or_read<E>(&self, key: K, read: impl Future<Output = Result<T, E>>) -> Result<Arc<T>, E> {
        let shared = self.put_first(key, Option::unwrap_or_default);
        shared.get_or_try_init(async || read.await.map(Arc::new)).await.cloned()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn readers_share_one_read_until_it_is_the_oldest_and_no_failure_is_kept() {
        let (cache, reads) = (SharedReads::new(2), Cell::new(0));
        let get = async |key: u8, succeeds: bool| {
            let read = async {
                reads.set(reads.get() + 1);
                tokio::task::yield_now().await;
                succeeds.then_some(key).ok_or(())
            };
            cache.get_or_read(key, read).await.map(|found| *found)
        };
        assert_eq!(tokio::join!(get(1, false), get(1, true), get(1, true)), (Err(()), Ok(1), Ok(1)));
        assert_eq!(reads.get(), 2);
        for (key, total) in [(2, 3), (1, 3), (3, 4), (1, 4), (2, 5)] {
            assert_eq!((get(key, true).await, reads.get()), (Ok(key), total));
        }
    }
}
