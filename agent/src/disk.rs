//! Keeps file I/O off the thread that sends heartbeats.

use tokio::sync::Semaphore;

/// Calls that may be stuck on a slow disk at once.
const DISK_THREADS: usize = 3;
/// The size of the runtime's blocking pool. The threads beyond the disk's are for name look-ups, which a dial needs.
pub const BLOCKING_THREADS: usize = DISK_THREADS + 5;

static PERMITS: Semaphore = Semaphore::const_new(DISK_THREADS);

/// Runs `work` on another thread. Once begun, it finishes even if the caller goes.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let permit = PERMITS.acquire().await;
    let finished = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        work()
    });
    match finished.await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is stopping, and is about to drop the caller.
        Err(Err(_)) => std::future::pending().await,
    }
}
