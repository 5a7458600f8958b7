//! Keeps the answers that are slow to make for a moment, and has those who want the same one share its making.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::exit::Failure;

/// No answer is used after this long.
const KEPT_AT_MOST: Duration = Duration::from_secs(10);

pub struct Memo<K, V>(Mutex<HashMap<K, Arc<Slot<V>>>>);

/// Its lock is held while the answer is made.
type Slot<V> = tokio::sync::Mutex<Option<Kept<V>>>;

pub struct Kept<V> {
    pub value: Arc<V>,
    made: Instant,
    /// How long that took.
    cost: Duration,
}

impl<K, V> Default for Memo<K, V> {
    fn default() -> Memo<K, V> {
        Memo(Mutex::default())
    }
}

impl<K: Eq + Hash, V> Memo<K, V> {
    /// The answer that is kept if it `is_good`, or else a new one. A failure is not kept.
    pub async fn get(
        &self,
        key: K,
        is_good: impl FnOnce(&Kept<V>) -> bool,
        make: impl Future<Output = Result<V, Failure>>,
    ) -> Result<Arc<V>, Failure> {
        let slot = {
            let mut slots = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            let is_recent =
                |slot: &Slot<V>| slot.try_lock().is_ok_and(|kept| kept.as_ref().is_some_and(Kept::is_recent));
            slots.retain(|_, slot| Arc::strong_count(slot) > 1 || is_recent(slot));
            slots.entry(key).or_default().clone()
        };
        let mut kept = slot.lock().await;
        if let Some(kept) = kept.as_ref().filter(|kept| kept.is_recent() && is_good(kept)) {
            return Ok(kept.value.clone());
        }
        let (began, value) = (Instant::now(), Arc::new(make.await?));
        *kept = Some(Kept { value: value.clone(), made: Instant::now(), cost: began.elapsed() });
        Ok(value)
    }
}

impl<V> Kept<V> {
    /// Whether it is younger than so many times what it took to make. Keeping it that long bounds the share of the
    /// cluster's time that goes into it.
    pub fn is_within(&self, times_its_cost: u32) -> bool {
        self.age() < self.cost * times_its_cost
    }

    pub fn age(&self) -> Duration {
        self.made.elapsed()
    }

    fn is_recent(&self) -> bool {
        self.age() < KEPT_AT_MOST
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn those_who_ask_together_share_one_answer_and_a_failure_is_not_kept() {
        let (memo, made) = (Memo::default(), Cell::new(0));
        let make = async || {
            tokio::task::yield_now().await;
            Ok(made.replace(made.get() + 1))
        };
        assert!(memo.get("a", |_| true, async { Err(Failure::invalid("no")) }).await.is_err());
        let asked = futures::future::try_join_all(["a", "a", "b", "a"].map(|key| memo.get(key, |_| true, make())));
        assert_eq!(Vec::from_iter(asked.await.unwrap().iter().map(|value| **value)), [0, 0, 1, 0]);
        assert_eq!(*memo.get("a", |_| false, make()).await.unwrap(), 2);
    }
}
