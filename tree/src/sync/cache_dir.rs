//! Keeps encoded [`DigestCache`](super::DigestCache)s in a private directory, one for each tree.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};

use super::MAX_DIGEST_CACHE_BYTES;

/// Past either, those that were written longest ago are deleted.
const MAX_FILES: usize = 256;
const MAX_BYTES: u64 = 256 << 20;

/// The place of one tree's cache.
#[derive(Clone)]
pub struct CacheFile {
    dir: PathBuf,
    name: String,
}

impl CacheFile {
    /// `tree` is any bytes that tell this tree from others.
    pub fn new(dir: PathBuf, tree: &[u8]) -> CacheFile {
        CacheFile { dir, name: hex::encode(&digest(&SHA256, tree).as_ref()[..16]) }
    }

    /// Fails if anybody else could have written it, since a forged digest would decide what is synced.
    pub fn load(&self) -> io::Result<Vec<u8>> {
        check_private(&fs::metadata(&self.dir)?)?;
        let file = File::open(self.dir.join(&self.name))?;
        let found = file.metadata()?;
        check_private(&found)?;
        let mut encoded = Vec::with_capacity(MAX_DIGEST_CACHE_BYTES.min(found.len() as usize));
        file.take(MAX_DIGEST_CACHE_BYTES as u64).read_to_end(&mut encoded).map(|_| encoded)
    }

    /// Under sudo the home may be another user's, where nothing is made.
    pub fn save(&self, encoded: &[u8]) -> io::Result<()> {
        let nearest = self.dir.ancestors().find_map(|dir| fs::metadata(dir).ok()).ok_or(io::ErrorKind::NotFound)?;
        if nearest.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        check_private(&fs::metadata(&self.dir)?)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.dir)?;
        draft.write_all(encoded)?;
        draft.persist(self.dir.join(&self.name))?;
        evict(&self.dir)
    }

    pub fn remove(&self) -> io::Result<()> {
        check_private(&fs::metadata(&self.dir)?)?;
        fs::remove_file(self.dir.join(&self.name))
    }
}

fn check_private(found: &fs::Metadata) -> io::Result<()> {
    let is_private = found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o022 == 0;
    if is_private { Ok(()) } else { Err(io::ErrorKind::PermissionDenied.into()) }
}

fn evict(dir: &Path) -> io::Result<()> {
    let described = |entry: fs::DirEntry| {
        let found = entry.metadata().ok()?;
        Some((found.modified().ok()?, found.len(), entry.path()))
    };
    let mut files = Vec::from_iter(fs::read_dir(dir)?.flatten().filter_map(described));
    files.sort_unstable();
    let mut bytes = 0;
    for (count, (_, size, path)) in files.iter().rev().enumerate() {
        bytes += size;
        if count >= MAX_FILES || bytes > MAX_BYTES {
            // Another process may have been quicker.
            _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn the_directory_is_bounded_and_is_not_believed_once_others_can_write_to_it() {
        let home = tempfile::tempdir().unwrap();
        let dir = home.path().join("cache/digests");
        (0..300u32).for_each(|tree| CacheFile::new(dir.clone(), &tree.to_le_bytes()).save(b"old").unwrap());
        let file = CacheFile::new(dir.clone(), b"tree");
        file.save(b"new").unwrap();
        assert_eq!((fs::read_dir(&dir).unwrap().count(), file.load().unwrap()), (MAX_FILES, b"new".into()));
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o770)).unwrap();
        assert!(file.load().is_err() && file.save(b"newer").is_err());
    }
}
