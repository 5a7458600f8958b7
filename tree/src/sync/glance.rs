//! Reads and hashes small files on several threads, which is most of the work of a sync that changes little.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::rc::Rc;

use aws_lc_rs::digest::{Digest, SHA256, digest};

use super::threads::side_by_side;
use crate::dir::{Dir, Found};

/// The files that are read together, and the directories that they may keep open.
const AT_ONCE: (usize, usize) = (1024, 48);
/// Larger files are read one by one, in pieces.
pub const MAX_BYTES: u64 = 32 << 10;
/// The files that a thread takes at a time.
const SHARE: usize = 32;

/// A file's directory and name, and its index among the entries.
pub type Place = (Rc<Dir>, OsString, usize);

/// Regular files that are yet to be read.
#[derive(Default)]
pub struct Unread {
    files: Vec<Place>,
    dirs: usize,
}

pub struct Glance {
    pub found: Found,
    pub bytes: Vec<u8>,
    pub sha256: Digest,
}

impl Unread {
    /// Returns whether it is time to read them.
    pub fn add(&mut self, dir: &Rc<Dir>, name: OsString, index: usize) -> bool {
        self.dirs += usize::from(self.files.last().is_none_or(|(last, ..)| !Rc::ptr_eq(last, dir)));
        self.files.push((dir.clone(), name, index));
        self.files.len() == AT_ONCE.0 || self.dirs == AT_ONCE.1
    }

    /// `judge` gets each file's index, and no glance if it is large or anything is amiss.
    pub fn read<R: Send + Default>(
        self,
        judge: impl Fn(usize, Option<Glance>) -> R + Sync,
        meanwhile: impl FnOnce(),
    ) -> Vec<(Place, R)> {
        let files = Vec::from_iter(self.files.iter().map(|(dir, name, index)| (&**dir, name, *index)));
        let verdicts = side_by_side(&files, SHARE, |(dir, name, index)| judge(*index, glance(dir, name)), meanwhile);
        self.files.into_iter().zip(verdicts).collect()
    }
}

fn glance(dir: &Dir, name: &OsStr) -> Option<Glance> {
    let (mut file, found) = dir.read(name).ok().filter(|(_, found)| found.size <= MAX_BYTES)?;
    // A read that stops at the stated size, with room for more, has found the end.
    let mut bytes = vec![0; found.size as usize + 1];
    file.read(&mut bytes).ok().filter(|length| *length as u64 == found.size)?;
    bytes.pop();
    Some(Glance { found, sha256: digest(&SHA256, &bytes), bytes })
}
