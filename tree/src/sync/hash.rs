//! Reads and hashes small files on several threads, which is most of the work of a sync that changes little.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::rc::Rc;

use super::digest_cache::Remembered;
use super::parallel::parallel_map;
use crate::checksum::{Sha256, sha256};
use crate::dir::{Dir, Metadata};

/// The files that are read together, and the directories that they may keep open.
const AT_ONCE: (usize, usize) = (1024, 48);
/// Larger files are read one by one, in pieces.
pub const MAX_BYTES: u64 = 32 << 10;
/// The files that a thread takes at a time.
const SHARE: usize = 32;

/// A file's directory and name, and its index among the entries.
pub type FileRef = (Rc<Dir>, OsString, usize);

/// Regular files that are yet to be read.
#[derive(Default)]
pub struct HashQueue {
    files: Vec<FileRef>,
    dirs: usize,
}

/// A small file that has been read whole, or a file of any size with one remembered digest.
pub struct HashedFile {
    pub found: Metadata,
    /// None if it was not read.
    pub bytes: Option<Vec<u8>>,
    pub sha256: Sha256,
}

impl HashQueue {
    /// Returns whether it is time to read them.
    pub fn add(&mut self, dir: &Rc<Dir>, name: OsString, index: usize) -> bool {
        self.dirs += usize::from(self.files.last().is_none_or(|(last, ..)| !Rc::ptr_eq(last, dir)));
        self.files.push((dir.clone(), name, index));
        self.files.len() == AT_ONCE.0 || self.dirs == AT_ONCE.1
    }

    /// Reads and hashes the files in parallel, while this thread first runs `meanwhile`. `process` gets each file's
    /// index and its content, or `None` if the file is large, has changed size or cannot be read.
    pub fn read<R: Send + Default>(
        self,
        remembered: &Remembered,
        process: impl Fn(usize, Option<HashedFile>) -> R + Sync,
        meanwhile: impl FnOnce(),
    ) -> Vec<(FileRef, R)> {
        let files = Vec::from_iter(self.files.iter().map(|(dir, name, index)| (&**dir, name, *index)));
        let results = parallel_map(
            &files,
            SHARE,
            |(dir, name, index)| process(*index, hash_file(dir, name, remembered)),
            meanwhile,
        );
        self.files.into_iter().zip(results).collect()
    }
}

fn hash_file(dir: &Dir, name: &OsStr, remembered: &Remembered) -> Option<HashedFile> {
    if !remembered.is_empty()
        && let Some(found) = dir.stat(name).ok()?.filter(|found| found.kind.is_file())
        && let Some(&[sha256]) = remembered.of_file(found)
    {
        return Some(HashedFile { found, bytes: None, sha256 });
    }
    let (mut file, found) = dir.read(name).ok().filter(|(_, found)| found.size <= MAX_BYTES)?;
    // A read that stops at the stated size, with room for more, has found the end.
    let mut bytes = vec![0; found.size as usize + 1];
    file.read(&mut bytes).ok().filter(|length| *length as u64 == found.size)?;
    bytes.pop();
    Some(HashedFile { found, sha256: sha256(&bytes), bytes: Some(bytes) })
}
