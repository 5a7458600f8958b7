//! Waits for conditions, with a limit.

use std::time::{Duration, Instant};

/// The limit of every wait. It is long because it only decides how soon a failing test says so.
pub const PATIENCE: Duration = Duration::from_secs(60);

const LONGEST_PAUSE: Duration = Duration::from_millis(25);

/// Probes until there is an answer. `what` completes "gave up waiting for".
pub async fn wait_for<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = in_time(what, probe()).await {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        tokio::time::sleep((began.elapsed() / 8).min(LONGEST_PAUSE)).await;
    }
}

/// Waits for a condition that can be checked at once.
pub async fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, async || condition().then_some(())).await;
}

/// Turns a hang into a failure.
pub async fn in_time<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}
