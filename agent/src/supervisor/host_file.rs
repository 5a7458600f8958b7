//! Reads the files in /etc that shape a login.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// A line that cannot be used. PAM skips such a line, so a job starts in spite of it too.
#[derive(Debug, PartialEq)]
pub struct Mistake {
    pub line: usize,
    pub problem: String,
}

/// The whole lines in the first `max` bytes of a file, without a byte order mark. One that cannot be read is empty.
pub fn read(path: &Path, max: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Ok(file) = File::open(path) {
        // With room from the start, the usual file takes one read and not a series of growing ones.
        bytes.reserve(8 << 10);
        let _ = file.take(max as u64 + 1).read_to_end(&mut bytes);
    }
    if bytes.len() > max {
        bytes.truncate(bytes[..max].iter().rposition(|byte| *byte == b'\n').unwrap_or(0));
    }
    if bytes.starts_with("\u{feff}".as_bytes()) {
        bytes.drain(..3);
    }
    bytes
}

/// Logs what jobs will ignore of a file. A supervisor has no log, so the agent does this when it starts.
pub fn warn(path: &Path, max: usize, mistakes: impl Iterator<Item = Mistake>) {
    for Mistake { line, problem } in mistakes.take(10) {
        tracing::warn!("{}:{line}: {problem}; jobs ignore this line", path.display());
    }
    if path.metadata().is_ok_and(|found| found.len() > max as u64) {
        tracing::warn!("{}: jobs ignore all but its first {} KiB", path.display(), max >> 10);
    }
}
