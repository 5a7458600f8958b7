//! A checked manifest, and where it says that each file's content is stored.

use std::ops::Range;

use bytes::Bytes;
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, EntryKind, TreeEntry};
use leasehand_types::Upload;
use leasehand_types::limits::MAX_UPLOAD_BYTES;
use leasehand_types::syntax::format_size;
use prost::{Message, encoding};

use crate::validate::{MAX_ENTRIES, TreeValidator};
use crate::{Error, Result};

pub const VERSION: u32 = 1;
pub const MAX_MANIFEST_BYTES: u64 = 64 << 20;
pub const MAX_BLOBS: usize = 50_000;
/// Room for the most entries, and for the blobs and excludes beside them.
const MAX_FIELDS: usize = 2 * MAX_ENTRIES;

pub struct Manifest {
    pub(crate) entries: Vec<TreeEntry>,
    pub(crate) excludes: Vec<String>,
    /// For each entry, the index of the first one that is not below it.
    ends: Vec<usize>,
    blobs: Vec<Upload>,
}

/// Some bytes of one of [`Manifest::blobs`].
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub blob: usize,
    pub range: Range<u64>,
}

impl Manifest {
    pub fn decode(bytes: Bytes) -> Result<Manifest> {
        check_field_count(&bytes)?;
        let wire = v1::Manifest::decode(bytes).map_err(malformed)?;
        if wire.version != VERSION {
            return Err(Error::Version(wire.version));
        } else if wire.entries.is_empty() || wire.blobs.len() > MAX_BLOBS {
            return Err(malformed(format!("it needs an entry, and may have {MAX_BLOBS} blobs")));
        }
        let blobs: Vec<Upload> = Wire::from_wire(wire.blobs).map_err(malformed)?;
        let mut starts = vec![0];
        for blob in &blobs {
            blob.check().map_err(malformed)?;
            if !(1..=MAX_UPLOAD_BYTES).contains(&blob.size) {
                return Err(malformed("a blob is empty or too large"));
            }
            starts.push(starts[starts.len() - 1] + blob.size);
        }
        let is_stored = |entry: &TreeEntry| {
            let start = blobs.get(entry.blob as usize).filter(|blob| entry.offset < blob.size);
            start.is_some_and(|_| entry.size <= starts[blobs.len()] - starts[entry.blob as usize] - entry.offset)
        };
        let (mut validator, mut open) = (TreeValidator::default(), Vec::new());
        let mut ends = vec![wire.entries.len(); wire.entries.len()];
        for (index, entry) in wire.entries.iter().enumerate() {
            let depth = validator.check(entry)?;
            open.drain(depth.min(open.len())..).for_each(|closed: usize| ends[closed] = index);
            open.push(index);
            if (entry.kind() == EntryKind::File && entry.sha256.len() != 32) || (entry.size > 0 && !is_stored(entry)) {
                return Err(malformed(format!("entry {index} has no digest, or lies outside the blobs")));
            }
        }
        Ok(Manifest { entries: wire.entries, excludes: wire.excludes, ends, blobs })
    }

    pub fn blobs(&self) -> &[Upload] {
        &self.blobs
    }

    /// The index of each entry.
    pub fn all_entries(&self) -> Vec<u32> {
        (0..self.entries.len() as u32).collect()
    }

    /// Where to find the contents of these entries, one after another, without the first `skip` bytes.
    pub fn spans(&self, entries: &[u32], mut skip: u64) -> Result<Vec<Span>> {
        if !entries.is_sorted_by(|one, next| one < next) {
            return Err(malformed("the wanted entries do not rise"));
        }
        let mut spans = Vec::<Span>::new();
        for index in entries {
            let entry = self.entries.get(*index as usize).ok_or_else(|| malformed(format!("no entry {index}")))?;
            let (mut blob, mut start, mut left) = (entry.blob as usize, entry.offset, entry.size);
            while left > 0 {
                let length = left.min(self.blobs[blob].size - start);
                let skipped = skip.min(length);
                let range = start + skipped..start + length;
                match spans.last_mut() {
                    _ if range.is_empty() => {}
                    Some(last) if last.blob == blob && last.range.end == range.start => last.range.end = range.end,
                    _ => spans.push(Span { blob, range }),
                }
                blob += 1;
                start = 0;
                left -= length;
                skip -= skipped;
            }
            // Many entries can name the same long run of blobs.
            if spans.len() > 1 << 20 {
                return Err(Error::TooMany);
            }
        }
        Ok(spans)
    }

    /// The indices of the entries directly in a directory, in the order of their names.
    pub(crate) fn children(&self, directory: usize) -> impl Iterator<Item = usize> {
        let inside = move |index: usize| Some(index).filter(|index| *index < self.ends[directory]);
        std::iter::successors(inside(directory + 1), move |index| inside(self.ends[*index]))
    }
}

/// What is wrong with a tree whose manifest is too large, to follow its name.
pub fn past_limits() -> String {
    format!("is past the limit of {} of names or {MAX_BLOBS} blobs", format_size(MAX_MANIFEST_BYTES))
}

/// An empty entry takes two bytes, and seventy times as much once it is decoded. So they are counted first.
fn check_field_count(mut bytes: &[u8]) -> Result<()> {
    for _ in 0..=MAX_FIELDS {
        if bytes.is_empty() {
            return Ok(());
        }
        let (tag, wire_type) = encoding::decode_key(&mut bytes).map_err(malformed)?;
        encoding::skip_field(wire_type, tag, &mut bytes, Default::default()).map_err(malformed)?;
    }
    Err(Error::TooMany)
}

pub fn malformed(problem: impl ToString) -> Error {
    Error::Malformed(problem.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(version: u32, files: &[(u32, u64, u64)]) -> Result<Manifest> {
        let top = TreeEntry { kind: EntryKind::Directory.into(), ..Default::default() };
        let file = |(&(blob, offset, size), name): (_, u8)| {
            let (path, sha256) = (vec![name].into(), vec![0; 32].into());
            TreeEntry { path, kind: EntryKind::File.into(), sha256, blob, offset, size, ..Default::default() }
        };
        let entries = [top].into_iter().chain(files.iter().zip(b'a'..).map(file)).collect();
        let blobs = vec![v1::Upload { sha256: "0".repeat(64), size: 10 }; 3];
        Manifest::decode(v1::Manifest { version, entries, blobs, excludes: Vec::new() }.encode_to_vec().into())
    }

    #[test]
    fn spans_join_neighbours_cross_blobs_and_resume_anywhere() {
        let manifest = decode(1, &[(0, 0, 4), (0, 4, 2), (0, 6, 4), (1, 0, 15)]).unwrap();
        let spans = |entries: &[u32], skip| {
            Vec::from_iter(manifest.spans(entries, skip).unwrap().into_iter().map(|span| (span.blob, span.range)))
        };
        assert_eq!(spans(&[1, 2, 4], 0), [(0, 0..6), (1, 0..10), (2, 0..5)]);
        assert_eq!(spans(&[1, 3], 1), [(0, 1..4), (0, 6..10)]);
        assert_eq!(spans(&[1, 4], 16), [(2, 2..5)]);
        assert!(manifest.spans(&[5], 0).is_err() && manifest.spans(&[1, 1], 0).is_err());
    }

    #[test]
    fn a_newer_format_and_content_outside_the_blobs_are_refused() {
        assert!(matches!(decode(2, &[]), Err(Error::Version(2))));
        for file in [(3, 0, 1), (0, 10, 1), (2, 5, 6), (0, 1, u64::MAX)] {
            assert!(matches!(decode(1, &[file]), Err(Error::Malformed(_))), "{file:?}");
        }
    }
}
