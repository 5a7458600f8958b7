//! Why a transfer fails, and how a path is written in a message.

use std::fmt::Write;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::validate::{MAX_DEPTH, MAX_ENTRIES, MAX_PATH_BYTES};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", shown(path))]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{} {problem}", shown(path))]
    Refused { path: PathBuf, problem: String },
    #[error("the exclude {pattern:?} {problem}")]
    Pattern { pattern: String, problem: &'static str },
    #[error("the tree has more than the limit of {MAX_ENTRIES} entries; exclude some, or transfer it in parts")]
    TooMany,
    #[error("{} is past the limit of {MAX_DEPTH} levels or {MAX_PATH_BYTES} bytes in a path", shown(.0))]
    TooDeep(PathBuf),
    #[error("the list of files is malformed: {0}")]
    Malformed(String),
    #[error("the list of files has format {0}, and this build reads only format 1; upgrade it")]
    Version(u32),
    #[error("the transfer stopped before its end: {0}")]
    Cut(io::Error),
}

impl Error {
    pub(crate) fn file(action: &'static str, path: impl Into<PathBuf>, cause: impl Into<io::Error>) -> Error {
        Error::File { action, path: path.into(), cause: cause.into() }
    }

    pub(crate) fn refused(path: impl Into<PathBuf>, problem: impl Into<String>) -> Error {
        Error::Refused { path: path.into(), problem: problem.into() }
    }

    pub(crate) fn swapped(path: impl Into<PathBuf>) -> Error {
        Error::refused(path, "was replaced during the transfer; run it again")
    }

    pub(crate) fn is(&self, kind: io::ErrorKind) -> bool {
        matches!(self, Error::File { cause, .. } if cause.kind() == kind)
    }
}

/// A path as one line of text, whatever bytes it holds.
pub fn shown(path: &Path) -> String {
    escape(path.as_os_str().as_bytes(), |letter| letter.is_control() || letter == '\\')
}

/// Bytes as text, with an escape for each byte that is not UTF-8 and for each character that `is_special` picks.
pub(crate) fn escape(bytes: &[u8], is_special: impl Fn(char) -> bool) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            if is_special(letter) { text.extend(letter.escape_default()) } else { text.push(letter) }
        }
        chunk.invalid().iter().for_each(|byte| _ = write!(text, "\\x{byte:02x}"));
    }
    text
}
