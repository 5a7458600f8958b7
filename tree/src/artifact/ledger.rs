//! Keeps account of what a host has sent, so that its manifest can name that and nothing else.
//!
//! A manifest that could name any digest would let a host have another user's upload copied out. One whose entries
//! could share content would turn a small upload into a tree that fills every disk that it is synced to.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytes::Bytes;
use leasehand_proto::Wire;
use leasehand_proto::v1::{self, EntryKind, TreeEntry};
use leasehand_types::Upload;
use prost::Message;

use super::too_large;
use crate::blobs::BLOB_BYTES;
use crate::checksum::{self, Checksum, Sha256};
use crate::fetch::KEPT_MODE;
use crate::manifest::{self, MAX_BLOBS, VERSION, malformed};
use crate::validate::{MAX_ENTRIES, MAX_PATH_BYTES};
use crate::{Error, Manifest, Result, shown};

/// The blobs of one artifact, and the contents of files in them.
///
/// For each blob call [`check_room`](Self::check_room) before taking its bytes, and then [`add`](Self::add). The caller
/// must verify each blob against its own digest. [`settle`](Self::settle) then takes the manifest.
pub struct Ledger {
    limit: u64,
    bytes: u64,
    blobs: Vec<Upload>,
    /// The length and digest of each packed file and each block of a large one, by its blob and offset.
    extents: HashMap<(u32, u64), (u64, Sha256)>,
}

impl Ledger {
    /// For an artifact of at most `limit` bytes.
    pub fn new(limit: u64) -> Ledger {
        Ledger { limit, bytes: 0, blobs: Vec::new(), extents: HashMap::new() }
    }

    pub fn blobs(&self) -> &[Upload] {
        &self.blobs
    }

    /// The size of the blobs together, which is that of the files.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Refuses a blob that is announced, if it would pass a limit. `files` are the lengths of those that it packs.
    pub fn check_room(&self, blob: &Upload, files: &[u32]) -> Result<()> {
        blob.check().map_err(malformed)?;
        let packed: u64 = files.iter().copied().map(u64::from).sum();
        if !(1..=BLOB_BYTES as u64).contains(&blob.size) {
            Err(malformed(format!("a blob has {} bytes, and may have 1 to {BLOB_BYTES}", blob.size)))
        } else if files.contains(&0) || !(files.is_empty() || packed == blob.size) {
            Err(malformed("the files of a pack do not add up to it"))
        } else if blob.size > self.limit - self.bytes {
            Err(Error::refused("the artifact", too_large(self.limit)))
        } else if self.blobs.len() == MAX_BLOBS {
            Err(Error::refused("the artifact", manifest::past_limits()))
        } else if self.extents.len() + files.len() > MAX_ENTRIES + MAX_BLOBS {
            Err(Error::TooMany)
        } else {
            Ok(())
        }
    }

    /// Notes a blob for which there was room. `pieces` must have exactly its size.
    pub fn add(&mut self, blob: &Upload, files: &[u32], pieces: &[Bytes]) -> Result<()> {
        let index = self.blobs.len() as u32;
        if files.is_empty() {
            let sha256 = hex::decode(&blob.sha256).map_err(malformed)?;
            let sha256 = Sha256::try_from(&sha256[..]).map_err(malformed)?;
            self.extents.insert((index, 0), (blob.size, sha256));
        } else {
            let (pack, mut offset) = (pieces.concat(), 0);
            for length in files.iter().map(|length| *length as usize) {
                self.extents
                    .insert((index, offset as u64), (length as u64, checksum::sha256(&pack[offset..][..length])));
                offset += length;
            }
        }
        self.bytes += blob.size;
        self.blobs.push(blob.clone());
        Ok(())
    }

    /// Checks the manifest, and returns how many entries it has. `excludes` are those of the step: a sync never
    /// removes what its manifest excludes, so the host may not choose them.
    pub fn settle(mut self, encoded: Bytes, excludes: &[String]) -> Result<u64> {
        let manifest = Manifest::decode(encoded.clone())?;
        if manifest.blobs() != self.blobs {
            return Err(malformed("it names other blobs than those that were sent with it"));
        } else if manifest.excludes != excludes {
            return Err(malformed("its excludes are not those of the step"));
        }
        for entry in &manifest.entries {
            if let Some(problem) = self.claim(entry) {
                let path = Path::new(OsStr::from_bytes(&entry.path[..entry.path.len().min(200)]));
                return Err(malformed(format!("the entry \"{}\" {problem}", shown(path))));
            }
        }
        if !self.extents.is_empty() {
            return Err(malformed("some of what was sent belongs to no file"));
        }
        // A field that this build does not know has escaped these checks, and a newer host might act on it.
        let (count, entries, blobs) = (manifest.entries.len(), manifest.entries, self.blobs.to_wire());
        if (v1::Manifest { version: VERSION, entries, blobs, excludes: manifest.excludes }).encode_to_vec() != encoded {
            return Err(malformed("it has fields that are unknown, repeated or out of order"));
        }
        Ok(count as u64)
    }

    /// Takes an entry's content out of the ledger, so that no other can have it. Returns what is wrong with the entry.
    fn claim(&mut self, entry: &TreeEntry) -> Option<&'static str> {
        let is_path = (1..=MAX_PATH_BYTES).contains(&entry.target.len()) && !entry.target.contains(&0);
        match entry.kind() {
            _ if entry.mode & !KEPT_MODE != 0 => Some("is set-id, sticky, or writable by others than its owner"),
            EntryKind::File => match self.take_content(entry) {
                None => Some("overlaps another, or is not a whole file that was sent"),
                Some(sha256) => (sha256.as_ref() != entry.sha256).then_some("does not match its SHA-256"),
            },
            EntryKind::Template | EntryKind::Unknown => Some("is not a file, directory or link"),
            EntryKind::Directory | EntryKind::Link if entry.size > 0 => Some("has content, and is not a file"),
            EntryKind::Link if !is_path => Some("is a link whose target is not a path"),
            EntryKind::Directory | EntryKind::Link => None,
        }
    }

    fn take_content(&mut self, file: &TreeEntry) -> Option<Sha256> {
        let (mut place, mut left, mut blocks) = ((file.blob, file.offset), file.size, Vec::new());
        while left > 0 {
            let extent = self.extents.remove(&place);
            let (length, sha256) = extent.filter(|(length, _)| *length == left.min(BLOB_BYTES as u64))?;
            blocks.push(sha256);
            left -= length;
            place = (place.0 + 1, 0);
        }
        Some(Checksum::of_blocks(&blocks))
    }
}
