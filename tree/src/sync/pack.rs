//! Finds the digest of a blob of small files, without reading them if it is remembered.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use aws_lc_rs::digest::{Context, SHA256};

use super::DigestCache;
use crate::checksum::{Sha256, sha256, to_array};
use crate::{Error, Result};

/// A pack that is being filled.
pub struct OpenPack {
    /// Its place among the blobs.
    pub index: usize,
    digests: Vec<Sha256>,
    /// Those of the files that have been read.
    contents: Vec<Option<Vec<u8>>>,
}

impl OpenPack {
    pub fn new(index: usize) -> OpenPack {
        OpenPack { index, digests: Vec::new(), contents: Vec::new() }
    }

    pub fn add(&mut self, sha256: Sha256, content: Option<Vec<u8>>) {
        self.digests.push(sha256);
        self.contents.push(content);
    }

    /// `parts` has each file's path, offset and length.
    pub fn close(self, parts: &[(PathBuf, u64, usize)], cache: &mut DigestCache) -> Result<Sha256> {
        let members = sha256(self.digests.as_flattened());
        let digest = cache.remembered().of_pack(members).map_or_else(|| self.hash(parts), Ok)?;
        cache.keep_pack(members, digest);
        Ok(digest)
    }

    fn hash(self, parts: &[(PathBuf, u64, usize)]) -> Result<Sha256> {
        let mut whole = Context::new(&SHA256);
        for ((content, digest), (path, _, length)) in self.contents.into_iter().zip(self.digests).zip(parts) {
            let read_now = || {
                let mut bytes = Vec::with_capacity(*length);
                let read = File::open(path).and_then(|file| file.take(*length as u64).read_to_end(&mut bytes));
                read.map_err(|cause| Error::file("read", path, cause))?;
                let changed =
                    || Error::refused(path, "changed while it was read; try again, with --checksum if this lasts");
                if sha256(&bytes) == digest { Ok(bytes) } else { Err(changed()) }
            };
            whole.update(&content.map_or_else(read_now, Ok)?);
        }
        Ok(to_array(whole.finish()))
    }
}
