//! Limits rates. Each use costs time, which passing time pays off, and a use that would owe too much is refused.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

/// A leaky-bucket rate limiter. It holds the time at which all that was spent will have been paid off.
#[derive(Default)]
pub struct RateLimiter(Option<Instant>);

/// A rate limiter for each caller, with a `T` beside it. Both may be forgotten once the caller owes nothing.
#[derive(Default)]
pub struct KeyedRateLimiter<T = ()> {
    each: HashMap<String, (RateLimiter, T)>,
    prune_at: usize,
}

impl RateLimiter {
    /// Adds `cost` and returns what is then owed, unless that would be over `limit`.
    pub fn spend(&mut self, cost: Duration, limit: Duration, now: Instant) -> Option<Duration> {
        let owed = Some(self.owed(now) + cost).filter(|owed| *owed <= limit)?;
        self.0 = Some(now + owed);
        Some(owed)
    }

    fn owed(&self, now: Instant) -> Duration {
        self.0.map_or(Duration::ZERO, |paid_at| paid_at.saturating_duration_since(now))
    }
}

impl<T: Default> KeyedRateLimiter<T> {
    pub fn of(&mut self, caller: &str, now: Instant) -> &mut (RateLimiter, T) {
        if self.each.len() >= self.prune_at {
            self.each.retain(|_, (limiter, _)| !limiter.owed(now).is_zero());
            self.prune_at = 2 * self.each.len() + 1024;
        }
        self.each.entry(caller.to_owned()).or_default()
    }
}
