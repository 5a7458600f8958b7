//! Reads and hashes small files on several threads, which is most of the work of a sync that changes little.

use std::ffi::OsStr;
use std::io::Read;
use std::sync::{Mutex, OnceLock, PoisonError};

use aws_lc_rs::digest::{Digest, SHA256, digest};

use crate::dir::{Dir, Found};

/// The files that are read together. Each may keep its directory open.
pub const AT_ONCE: usize = 256;
/// Larger files are read one by one, in pieces.
pub const MAX_BYTES: u64 = 64 << 10;
/// The files that a thread takes at a time.
const SHARE: usize = 16;
const MAX_THREADS: usize = 4;

pub struct Glance {
    pub found: Found,
    pub bytes: Vec<u8>,
    pub sha256: Digest,
}

/// Reads a small regular file that `fits`. For any other, or if anything is amiss, the caller must look closer.
pub fn glance(dir: &Dir, name: &OsStr, fits: impl Fn(&Found) -> bool) -> Option<Glance> {
    let fits = |found: &Found| found.kind.is_file() && found.size <= MAX_BYTES && fits(found);
    // Merely opening a device can set it off.
    dir.look(name).ok()?.filter(fits)?;
    let (mut file, found) = dir.read(name).ok().filter(|(_, found)| fits(found))?;
    // A read that stops at the stated size, with room for more, has found the end.
    let mut bytes = vec![0; found.size as usize + 1];
    file.read(&mut bytes).ok().filter(|length| *length as u64 == found.size)?;
    bytes.pop();
    Some(Glance { found, sha256: digest(&SHA256, &bytes), bytes })
}

/// The results are in the order of the items.
pub fn side_by_side<T: Sync, R: Send + Default>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    static CORES: OnceLock<usize> = OnceLock::new();
    let mut results = Vec::from_iter(items.iter().map(|_| R::default()));
    let shares = Mutex::new(items.chunks(SHARE).zip(results.chunks_mut(SHARE)));
    let next = || shares.lock().unwrap_or_else(PoisonError::into_inner).next();
    let help = || {
        for (item, result) in std::iter::from_fn(next).flat_map(|(items, results)| items.iter().zip(results)) {
            *result = work(item);
        }
    };
    let cores = || *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from));
    std::thread::scope(|scope| {
        for _ in (1..MAX_THREADS.min(items.len() / SHARE)).take_while(|count| *count < cores()) {
            // Without it, the others do its share.
            _ = std::thread::Builder::new().spawn_scoped(scope, help);
        }
        help();
    });
    results
}
