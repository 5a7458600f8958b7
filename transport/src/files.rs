//! Reads and durably writes the small private files that hold keys and their settings.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::CredentialsError;

const MAX_BYTES: u64 = 1 << 20;

/// Reads a TOML file that has a `format` number, refusing one above `known`. A missing file is `None`.
pub fn read_versioned<T: DeserializeOwned>(path: &Path, known: u32) -> Result<Option<T>, CredentialsError> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let Some(text) = read(path)? else { return Ok(None) };
    let damaged = |e: toml::de::Error| CredentialsError::Invalid(e.to_string().trim_end().into()).in_file(path);
    // The number is read alone first, because a newer file need not fit `T`.
    let Header { format: found } = toml::from_str(&text).map_err(damaged)?;
    if found > known {
        return Err(CredentialsError::Newer { path: path.into(), found, known });
    }
    toml::from_str(&text).map(Some).map_err(damaged)
}

/// Reads a text file that must exist.
pub fn require(path: &Path) -> Result<String, CredentialsError> {
    read(path)?.ok_or_else(|| failed("read", path)(io::Error::new(io::ErrorKind::NotFound, "it is missing")))
}

/// Reads up to 1 MiB of text, without any byte-order mark. A missing file is `None`.
pub fn read(path: &Path) -> Result<Option<String>, CredentialsError> {
    let file = match File::open(path) {
        Err(e) if e.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(failed("read", path))?,
    };
    let mut text = String::new();
    file.take(MAX_BYTES + 1).read_to_string(&mut text).map_err(failed("read", path))?;
    if text.len() as u64 > MAX_BYTES {
        return Err(CredentialsError::Invalid("it is larger than 1 MiB".into()).in_file(path));
    }
    Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
}

/// A warning if users other than its owner can read this file, which holds a key or a token.
///
/// A file of another user's that we read through its group was shared with us on purpose.
pub fn exposure(path: &Path) -> Option<String> {
    let metadata = fs::metadata(path).ok()?;
    let is_ours = metadata.uid() == rustix::process::geteuid().as_raw();
    let mode = metadata.mode() & 0o777;
    (mode & 0o004 != 0 || (is_ours && mode & 0o040 != 0)).then(|| {
        format!("other users can read {} (mode {mode:04o}), which is a secret; `chmod go-r` it", path.display())
    })
}

/// Makes a directory and its parents with mode 0700. One that exists keeps its mode.
pub fn create_dir(dir: &Path) -> Result<(), CredentialsError> {
    if dir.is_dir() {
        return Ok(());
    }
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .and_then(|()| sync_parent(dir))
        .map_err(failed("create", dir))
}

/// Replaces a file in one step, with mode 0600. It is on disk when this returns.
pub fn replace(path: &Path, text: &str) -> Result<(), CredentialsError> {
    publish(path, text, |draft| fs::rename(draft, path)).map_err(failed("write", path))
}

/// Like [`replace`], but leaves an existing file alone and returns false.
pub fn create(path: &Path, text: &str) -> Result<bool, CredentialsError> {
    match publish(path, text, |draft| fs::hard_link(draft, path)) {
        Ok(()) => Ok(true),
        Err(e) if e.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(e) => Err(failed("write", path)(e)),
    }
}

pub(crate) fn remove(path: &Path) -> Result<(), CredentialsError> {
    match fs::remove_file(path) {
        Err(e) if e.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.and_then(|()| sync_parent(path)).map_err(failed("remove", path)),
    }
}

fn publish(path: &Path, text: &str, install: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let draft = draft_name(path);
    let written = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft).and_then(|mut file| {
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        install(&draft)
    });
    let _ = fs::remove_file(&draft);
    written.and_then(|()| sync_parent(path))
}

/// Several commands can renew one profile at once, so each writer has a draft of its own.
fn draft_name(path: &Path) -> PathBuf {
    path.with_added_extension(format!("{:016x}.tmp", RandomState::new().hash_one(path)))
}

fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|p| !p.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

fn failed(action: &'static str, path: &Path) -> impl Fn(io::Error) -> CredentialsError {
    move |cause| CredentialsError::Io { action, path: path.into(), cause }
}
