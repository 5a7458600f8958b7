//! Spares a host the bytes that its old files have already.
//!
//! Both ends cut content into chunks at places that the content itself decides, so an insertion changes only the chunks
//! around it. The host describes its old files as a [`Basis`], and the controller's [`Matcher`] names those chunks in place
//! of sending them. Nothing of this is stored.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use fastcdc::v2020::FastCDC;
use leasehand_proto::v1::{OldFile, Signature};

use crate::{Error, Result};

/// A smaller file, old or new, is sent whole.
pub const MIN_FILE_BYTES: u64 = 256 << 10;
/// Each takes a descriptor until it is replaced.
const MAX_FILES: usize = 128;
const MAX_CHUNKS: usize = 32_768;
const CHUNK_BYTES: RangeInclusive<u32> = 32 << 10..=1 << 20;
const READ_BYTES: u64 = 2 << 20;

type ChunkId = [u8; 16];

/// The old files from which a sync may take chunks.
#[derive(Default)]
pub struct Basis {
    files: Vec<BasisFile>,
    chunks: Vec<OldChunk>,
}

struct BasisFile {
    /// None once its successor has arrived. If it stayed open, its space on the disk would not be freed.
    file: Option<File>,
    size: u64,
    /// The index of its successor's entry.
    entry: usize,
    /// Where that ends in the download.
    until: u64,
}

struct OldChunk {
    file: usize,
    offset: u64,
    length: usize,
    id: ChunkId,
}

/// Turns new content into what a host with a signature needs of it.
pub struct Matcher {
    cutter: Cutter,
    /// Each chunk's index, and the offset from which the host no longer has it.
    known: HashMap<ChunkId, (u32, u64)>,
    offset: u64,
}

/// A stretch of new content.
#[derive(Debug, PartialEq)]
pub enum Delta {
    Literal(Vec<u8>),
    /// These chunks of the signature, which have so many bytes together.
    Reused(Vec<u32>, u64),
}

/// Cuts a stream at the same places however it arrives.
struct Cutter {
    usual: usize,
    uncut: Vec<u8>,
}

impl Basis {
    pub fn has_room(&self) -> bool {
        self.files.len() < MAX_FILES
    }

    pub fn add(&mut self, file: File, size: u64, entry: usize) {
        self.files.push(BasisFile { file: Some(file), size, entry, until: u64::MAX });
    }

    /// Takes the entries that are to be downloaded, in their order, each with its size.
    pub(super) fn schedule(&mut self, entries: impl Iterator<Item = (usize, u64)>) {
        self.files.sort_unstable_by_key(|old| old.entry);
        let mut end = 0u64;
        for (entry, size) in entries {
            end = end.saturating_add(size);
            if let Ok(at) = self.files.binary_search_by_key(&entry, |old| old.entry) {
                self.files[at].until = end;
            }
        }
    }

    /// Closes the files whose successors lie before this offset of the download.
    pub fn release(&mut self, offset: u64) {
        self.files.iter_mut().take_while(|old| old.until <= offset).for_each(|old| old.file = None);
    }

    /// Reads the files. One that cannot be read offers no more chunks, and only `check_cancelled` can fail this.
    pub fn sign(&mut self, mut check_cancelled: impl FnMut() -> io::Result<()>) -> io::Result<Option<Signature>> {
        // Chunks come out somewhat larger than is asked for, so this many fit.
        let total = self.files.iter().fold(0, |total: u64, old| total.saturating_add(old.size));
        let fitting = (total / MAX_CHUNKS as u64).next_power_of_two();
        let chunk_bytes = fitting.clamp((*CHUNK_BYTES.start()).into(), (*CHUNK_BYTES.end()).into()) as u32;
        let (mut piece, mut files) = (Vec::new(), Vec::new());
        for (index, BasisFile { file, until, .. }) in self.files.iter().enumerate() {
            let (Some(file), before) = (file, self.chunks.len()) else { continue };
            let (mut cutter, mut offset, mut ended) = (Cutter::new(chunk_bytes), 0, false);
            while !ended && self.chunks.len() < MAX_CHUNKS {
                check_cancelled()?;
                piece.clear();
                ended = !file.take(READ_BYTES).read_to_end(&mut piece).is_ok_and(|read| read as u64 == READ_BYTES);
                cutter.push(&piece, ended, |chunk| {
                    self.chunks.push(OldChunk { file: index, offset, length: chunk.len(), id: id_of(chunk) });
                    offset += chunk.len() as u64;
                });
            }
            self.chunks.truncate(MAX_CHUNKS);
            files.push(OldFile { chunks: (self.chunks.len() - before) as u32, until: *until });
        }
        let digests = Bytes::from_iter(self.chunks.iter().flat_map(|chunk| chunk.id));
        Ok((!digests.is_empty()).then_some(Signature { chunk_bytes, digests, files }))
    }

    /// A chunk of the signature, unless its file has changed there since.
    pub fn read(&self, index: u32) -> Option<Bytes> {
        let chunk = self.chunks.get(index as usize)?;
        let mut bytes = vec![0; chunk.length];
        self.files[chunk.file].file.as_ref()?.read_exact_at(&mut bytes, chunk.offset).ok()?;
        (id_of(&bytes) == chunk.id).then(|| bytes.into())
    }
}

impl Matcher {
    /// `offset` is where in the download its content begins.
    pub fn new(Signature { chunk_bytes, digests, files }: &Signature, offset: u64) -> Result<Matcher> {
        let (ids, rest) = digests.as_chunks();
        if !CHUNK_BYTES.contains(chunk_bytes)
            || !chunk_bytes.is_power_of_two()
            || !rest.is_empty()
            || ids.len() > MAX_CHUNKS
        {
            return Err(Error::Malformed(format!("a signature has up to {MAX_CHUNKS} chunks of 32 KiB to 1 MiB")));
        }
        let lasts = files.iter().flat_map(|file| std::iter::repeat_n(file.until, file.chunks as usize));
        // Of equal chunks, this keeps the one that lasts longest.
        let known = ids.iter().copied().zip((0..).zip(lasts)).collect();
        Ok(Matcher { cutter: Cutter::new(*chunk_bytes), known, offset })
    }

    /// Takes more content, and gives as much as can be decided. It holds back less than one chunk's most.
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> Vec<Delta> {
        let mut deltas = Vec::new();
        let mut find = |chunk: &[u8]| {
            let start = self.offset;
            self.offset = start.saturating_add(chunk.len() as u64);
            self.known.get(&id_of(chunk)).filter(|(_, until)| start < *until).map(|(index, _)| *index)
        };
        self.cutter.push(bytes, is_last, |chunk| match (find(chunk), deltas.last_mut()) {
            (Some(index), Some(Delta::Reused(indexes, bytes))) => {
                indexes.push(index);
                *bytes += chunk.len() as u64;
            }
            (Some(index), _) => deltas.push(Delta::Reused(vec![index], chunk.len() as u64)),
            (None, Some(Delta::Literal(bytes))) => bytes.extend_from_slice(chunk),
            (None, _) => deltas.push(Delta::Literal(chunk.into())),
        });
        deltas
    }
}

impl Cutter {
    fn new(usual: u32) -> Cutter {
        Cutter { usual: usual as usize, uncut: Vec::new() }
    }

    fn push(&mut self, bytes: &[u8], is_last: bool, mut take: impl FnMut(&[u8])) {
        self.uncut.extend_from_slice(bytes);
        let (most, mut done) = (self.usual * 4, 0);
        let mut chunks = FastCDC::new(&self.uncut, (self.usual / 4) as _, self.usual as _, most as _);
        // A cut that was looked for in less than the most could fall elsewhere once more has come.
        while (is_last || self.uncut.len() - done >= most)
            && let Some(chunk) = chunks.next()
        {
            take(&self.uncut[done..][..chunk.length]);
            done += chunk.length;
        }
        self.uncut.drain(..done);
    }
}

fn id_of(chunk: &[u8]) -> ChunkId {
    *digest(&SHA256, chunk).as_ref().first_chunk().expect("a digest has 32 bytes")
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;

    fn noise(length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        fastrand::Rng::with_seed(7).fill(&mut bytes);
        bytes
    }

    fn signed(old: &[u8]) -> (File, Basis, Signature) {
        let (mut file, mut basis) = (tempfile::tempfile().unwrap(), Basis::default());
        file.write_all(old).and_then(|()| file.rewind()).unwrap();
        basis.add(file.try_clone().unwrap(), old.len() as u64, 0);
        let signature = basis.sign(|| Ok(())).unwrap().unwrap();
        (file, basis, signature)
    }

    #[test]
    fn an_insertion_costs_the_chunks_around_it_however_the_content_arrives() {
        let old = noise(3_000_000);
        let (new, (_, basis, signature)) = ([&old[..1_000_000], &[1; 100], &old[1_000_000..]].concat(), signed(&old));
        for piece in [9_999, 2 << 20] {
            let mut matcher = Matcher::new(&signature, 0).unwrap();
            let mut deltas = Vec::from_iter(new.chunks(piece).flat_map(|piece| matcher.push(piece, false)));
            deltas.extend(matcher.push(&[], true));
            let (mut rebuilt, mut sent) = (Vec::new(), 0);
            for delta in deltas {
                match delta {
                    Delta::Literal(bytes) => {
                        sent += bytes.len();
                        rebuilt.extend(bytes);
                    }
                    Delta::Reused(indexes, _) => rebuilt.extend(indexes.iter().flat_map(|at| basis.read(*at).unwrap())),
                }
            }
            assert!(rebuilt == new && (100..300_000).contains(&sent), "{sent}");
        }
    }

    #[test]
    fn a_chunk_that_has_changed_or_gone_is_not_given() {
        let (file, basis, signature) = signed(&noise(1_000_000));
        let last = signature.digests.len() as u32 / 16 - 1;
        file.write_all_at(b"changed", 0).and_then(|()| file.set_len(999_999)).unwrap();
        assert_eq!([0, 1, last, last + 1].map(|index| basis.read(index).is_some()), [false, true, false, false]);
    }

    #[test]
    fn a_file_is_neither_named_nor_held_open_past_its_successor() {
        let old = noise(1_000_000);
        let (mut file, mut basis) = (tempfile::tempfile().unwrap(), Basis::default());
        file.write_all(&old).and_then(|()| file.rewind()).unwrap();
        basis.add(file, 1_000_000, 5);
        basis.schedule([(2, 7), (5, 1_000_000), (6, 1_000_000)].into_iter());
        let signature = basis.sign(|| Ok(())).unwrap().unwrap();
        let deltas = |offset| Matcher::new(&signature, offset).unwrap().push(&old, true);
        assert!(
            matches!(deltas(7)[..], [Delta::Reused(_, 1_000_000)])
                && deltas(1_000_007) == [Delta::Literal(old.clone())]
        );
        let mut has_first_at = |offset| {
            basis.release(offset);
            basis.read(0).is_some()
        };
        assert_eq!([has_first_at(1_000_006), has_first_at(1_000_007)], [true, false]);
    }

    #[test]
    fn a_signature_past_its_limits_is_refused() {
        for (chunk_bytes, length) in [(0, 16), (2 << 20, 16), (100_000, 16), (1 << 16, 17), (1 << 16, 16 * 32_769)] {
            let signature = Signature { chunk_bytes, digests: vec![0; length].into(), files: Vec::new() };
            assert!(Matcher::new(&signature, 0).is_err());
        }
    }
}
