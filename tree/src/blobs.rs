//! How the contents of files are divided into blobs.
//!
//! A large file becomes blobs of its own, so that an upload resumes at the one that broke. Small files are packed, and
//! a pack ends where a file's digest says, so that changing, adding or removing one file leaves the other packs alone.

pub const BLOB_BYTES: usize = crate::checksum::BLOCK_BYTES;
/// A file of this size is not packed.
pub const SMALL_BYTES: usize = 256 << 10;
/// A pack's usual weight: its bytes, and `FILE_WEIGHT` for each file.
const PACK_WEIGHT: u32 = 1 << 20;
const FILE_WEIGHT: u32 = 1 << 10;

/// Whether a pack that has `pack_bytes` now ends with the file of this length and digest.
pub fn ends_pack(pack_bytes: usize, length: usize, sha256: &[u8]) -> bool {
    let lot = u32::from_be_bytes([0, sha256[0], sha256[1], sha256[2]]) % PACK_WEIGHT;
    lot < length as u32 + FILE_WEIGHT || pack_bytes + SMALL_BYTES > BLOB_BYTES
}
