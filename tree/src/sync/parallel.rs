//! Shares work among a few threads, which last only as long as it does.

use std::sync::{Mutex, OnceLock, PoisonError};

const MAX_THREADS: usize = 4;

/// A thread takes `share` items at a time. The results are in the order of the items.
///
/// This thread joins in once it has done `first`.
pub fn parallel_map<T: Sync, R: Send + Default>(
    items: &[T],
    share: usize,
    work: impl Fn(&T) -> R + Sync,
    first: impl FnOnce(),
) -> Vec<R> {
    static CORES: OnceLock<usize> = OnceLock::new();
    let mut results = Vec::from_iter(items.iter().map(|_| R::default()));
    let shares = Mutex::new(items.chunks(share).zip(results.chunks_mut(share)));
    let next = || shares.lock().unwrap_or_else(PoisonError::into_inner).next();
    let help = || {
        for (item, result) in std::iter::from_fn(next).flat_map(|(items, results)| items.iter().zip(results)) {
            *result = work(item);
        }
    };
    let cores = || *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from));
    std::thread::scope(|scope| {
        for _ in (1..MAX_THREADS.min(items.len() / share)).take_while(|count| *count < cores()) {
            // Without it, the others do its share.
            _ = std::thread::Builder::new().spawn_scoped(scope, help);
        }
        first();
        help();
    });
    results
}
