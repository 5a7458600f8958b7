//! Remembers the digests of a tree's files from one sync to the next, so that an unchanged file is not read.
//!
//! A file is known by its device, inode, size, and times of modification and change. No user can set the last of those.
//! A file that changed just before it was read could change again within the same tick of the file system's clock, and
//! keep its times, so it is not remembered.
//!
//! The encoded form is a version byte, the entries, and the SHA-256 of both. An entry is a key, a count as four
//! little-endian bytes, and so many digests. Anything else counts as empty, so losing a cache costs only time.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::digest::{SHA256, digest};
use rustix::fs::Timespec;

use crate::checksum::Sha256;
use crate::dir::Metadata;

/// Room for the most entries of a tree.
pub const MAX_DIGEST_CACHE_BYTES: usize = 32 << 20;
const VERSION: u8 = 1;
/// The resolution of times that have a fraction, with room to spare, and of those that have none, as on FAT.
const TICKS: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(3));
/// A tree that weighs less is read as quickly as its cache would be. A file weighs its size, and `FILE_WEIGHT`.
const MIN_WEIGHT: u64 = 1 << 20;
const FILE_WEIGHT: u64 = 8 << 10;

type Key = [u8; 48];

/// What the last sync remembered, and what this one will.
pub struct DigestCache {
    old: Arc<Remembered>,
    new: Vec<u8>,
    weight: u64,
    /// Before any file was read.
    began: SystemTime,
}

#[derive(Default)]
pub(super) struct Remembered {
    encoded: Vec<u8>,
    places: HashMap<Key, Range<usize>>,
}

impl Default for DigestCache {
    fn default() -> DigestCache {
        DigestCache { old: Arc::default(), new: vec![VERSION], weight: 0, began: SystemTime::now() }
    }
}

impl DigestCache {
    pub fn decode(encoded: Vec<u8>) -> DigestCache {
        let old = index(&encoded).map(|places| Remembered { encoded, places });
        DigestCache { old: Arc::new(old.unwrap_or_default()), ..DigestCache::default() }
    }

    /// None if it is as it was, or not worth keeping.
    pub fn encode(mut self) -> Option<Vec<u8>> {
        let sha256 = digest(&SHA256, &self.new);
        self.new.extend(sha256.as_ref());
        let is_worthwhile = self.weight >= MIN_WEIGHT && self.new.len() <= MAX_DIGEST_CACHE_BYTES;
        (is_worthwhile && self.new != self.old.encoded).then_some(self.new)
    }

    /// For looking up, on any thread.
    pub(super) fn remembered(&self) -> Arc<Remembered> {
        self.old.clone()
    }

    /// Keeps a file's digests, whether they were remembered or just made. `found` must be from before it was read, and
    /// have the size that was read, which a file of /proc or /sys has not.
    pub(super) fn keep_file(&mut self, found: Metadata, digests: &[Sha256]) {
        if found.size > 0 && self.is_settled(found.modified) && self.is_settled(found.changed) {
            self.weight = self.weight.saturating_add(found.size + FILE_WEIGHT);
            self.keep(file_key(found), digests);
        }
    }

    /// Keeps the digest of a pack, under the digest of its files' digests.
    pub(super) fn keep_pack(&mut self, members: Sha256, sha256: Sha256) {
        self.keep(pack_key(members), &[sha256]);
    }

    fn keep(&mut self, key: Key, digests: &[Sha256]) {
        self.new.extend(key);
        self.new.extend((digests.len() as u32).to_le_bytes());
        self.new.extend(digests.as_flattened());
    }

    fn is_settled(&self, time: Timespec) -> bool {
        let tick = if time.tv_nsec == 0 { TICKS.1 } else { TICKS.0 };
        let since_epoch = Duration::new(time.tv_sec.max(0) as u64, time.tv_nsec as u32);
        self.began.duration_since(UNIX_EPOCH).is_ok_and(|began| began.saturating_sub(tick) > since_epoch)
    }
}

impl Remembered {
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn of_file(&self, found: Metadata) -> Option<&[Sha256]> {
        self.get(&file_key(found))
    }

    pub fn of_pack(&self, members: Sha256) -> Option<Sha256> {
        self.get(&pack_key(members))?.first().copied()
    }

    fn get(&self, key: &Key) -> Option<&[Sha256]> {
        Some(self.encoded[self.places.get(key)?.clone()].as_chunks().0)
    }
}

fn index(encoded: &[u8]) -> Option<HashMap<Key, Range<usize>>> {
    let (body, sha256) = encoded.split_last_chunk::<32>()?;
    let mut rest = body.strip_prefix(&[VERSION]).filter(|_| digest(&SHA256, body).as_ref() == sha256)?;
    let mut places = HashMap::with_capacity(rest.len() / (size_of::<Key>() + 4 + size_of::<Sha256>()));
    while !rest.is_empty() {
        let (key, after_key) = rest.split_first_chunk()?;
        let (count, digests) = after_key.split_first_chunk()?;
        rest = digests.get((u32::from_le_bytes(*count) as usize).checked_mul(size_of::<Sha256>())?..)?;
        places.insert(*key, body.len() - digests.len()..body.len() - rest.len());
    }
    Some(places)
}

fn file_key(found: Metadata) -> Key {
    let fractions = (found.modified.tv_nsec as u64) << 32 | found.changed.tv_nsec as u64;
    let words =
        [found.device, found.inode, found.modified.tv_sec as u64, found.changed.tv_sec as u64, fractions, found.size];
    words.map(u64::to_le_bytes).as_flattened().try_into().expect("six words make a key")
}

/// It ends in a size that no file has.
fn pack_key(members: Sha256) -> Key {
    let mut key = [0xff; 48];
    key[..32].copy_from_slice(&members);
    key
}

#[cfg(test)]
impl DigestCache {
    /// As if every file had been left alone for a minute.
    pub(super) fn later(self) -> DigestCache {
        DigestCache { began: self.began + Duration::from_secs(60), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found() -> Metadata {
        let file = tempfile::tempfile().unwrap();
        file.set_len(MIN_WEIGHT).unwrap();
        Metadata::of(&file, "file".as_ref()).unwrap()
    }

    #[test]
    fn a_file_that_changed_within_a_tick_of_the_read_is_not_remembered() {
        let kept = |tv_sec, tv_nsec| {
            let mut cache = DigestCache { began: UNIX_EPOCH + Duration::from_millis(100_500), ..Default::default() };
            let modified = Timespec { tv_sec: 5, tv_nsec: 5 };
            cache.keep_file(Metadata { modified, changed: Timespec { tv_sec, tv_nsec }, ..found() }, &[[1; 32]]);
            cache.encode().is_some()
        };
        let times = [(100, 300_000_000), (100, 450_000_000), (97, 0), (99, 0), (200, 1)];
        assert_eq!(times.map(|(seconds, fraction)| kept(seconds, fraction)), [true, false, true, false, false]);
    }

    #[test]
    fn a_cache_that_is_damaged_or_cut_anywhere_counts_as_empty() {
        let (mut cache, found) = (DigestCache::default().later(), found());
        cache.keep_file(found, &[[1; 32], [2; 32]]);
        let encoded = cache.encode().unwrap();
        assert_eq!(DigestCache::decode(encoded.clone()).old.of_file(found), Some(&[[1; 32], [2; 32]][..]));
        for at in 0..encoded.len() {
            let mut damaged = encoded.clone();
            damaged[at] ^= 1;
            assert!(
                DigestCache::decode(damaged).old.is_empty() && DigestCache::decode(encoded[..at].into()).old.is_empty()
            );
        }
    }
}
