//! The digest of a file's content: its SHA-256 or, past one block, the SHA-256 of its blocks' SHA-256s.
//!
//! A block is as long as a blob. So a large file is hashed once for both purposes, and on several threads.

use aws_lc_rs::digest::{Context, Digest, SHA256};

pub const BLOCK_BYTES: usize = 8 << 20;

pub type Sha256 = [u8; 32];

#[derive(Clone)]
pub struct Checksum {
    blocks: Vec<Sha256>,
    open: Context,
    filled: usize,
}

impl Checksum {
    pub fn new() -> Checksum {
        Checksum { blocks: Vec::new(), open: Context::new(&SHA256), filled: 0 }
    }

    pub fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.filled == BLOCK_BYTES {
                self.blocks.push(to_array(std::mem::replace(&mut self.open, Context::new(&SHA256)).finish()));
                self.filled = 0;
            }
            let (now, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES - self.filled));
            self.open.update(now);
            self.filled += now.len();
            bytes = rest;
        }
    }

    /// A hole counts as its length, and not as its zeros, which could take hours to hash.
    pub fn add_hole(&mut self, length: u64) {
        self.update(&length.to_be_bytes());
    }

    pub fn finish(mut self) -> Sha256 {
        self.blocks.push(to_array(self.open.finish()));
        Checksum::of_blocks(&self.blocks)
    }

    pub fn of_blocks(blocks: &[Sha256]) -> Sha256 {
        if let [only] = blocks { *only } else { sha256(blocks.as_flattened()) }
    }
}

pub fn sha256(bytes: &[u8]) -> Sha256 {
    to_array(aws_lc_rs::digest::digest(&SHA256, bytes))
}

pub fn to_array(digest: Digest) -> Sha256 {
    digest.as_ref().try_into().expect("a SHA-256 has 32 bytes")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Links, Manifest};

    #[test]
    fn a_scan_and_a_stream_agree_on_either_side_of_a_block() {
        let dir = tempfile::tempdir().unwrap();
        let (file, bytes) = (dir.path().join("file"), Vec::from_iter((0..=2 * BLOCK_BYTES).map(|at| (at % 251) as u8)));
        for length in [0, 1, 256 << 10, BLOCK_BYTES, BLOCK_BYTES + 1, 2 * BLOCK_BYTES, 2 * BLOCK_BYTES + 1] {
            std::fs::write(&file, &bytes[..length]).unwrap();
            let manifest = Manifest::decode(
                crate::sync::scan(&file, Links::Safe, &[], false, &mut Default::default()).unwrap().manifest,
            )
            .unwrap();
            let mut streamed = Checksum::new();
            bytes[..length].chunks(300_007).for_each(|piece| streamed.update(piece));
            let (streamed, entry) = (streamed.finish(), &manifest.entries[0]);
            assert_eq!((entry.size, &*entry.sha256), (length as u64, streamed.as_ref()));
            let plain = aws_lc_rs::digest::digest(&SHA256, &bytes[..length]);
            assert_eq!(plain.as_ref() == streamed.as_ref(), length <= BLOCK_BYTES, "{length}");
        }
    }
}
