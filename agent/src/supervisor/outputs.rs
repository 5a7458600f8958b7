//! The file named by `LEASEHAND_OUTPUT`, in which a job leaves `key=value` lines.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::mask::Mask;

/// Directories that any user can reach, unlike the state directory. The first still has room when the disk is full.
const SHARED_DIRS: [&str; 3] = ["/dev/shm", "/tmp", "/run"];

/// An empty file that only its owner can use. It is removed when this is dropped.
pub struct OutputFile {
    path: PathBuf,
    file: File,
}

impl OutputFile {
    pub fn create(name: &str, last_resort: &Path) -> io::Result<OutputFile> {
        create_private(name, last_resort).map(|(path, file)| OutputFile { path, file })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the pairs in the first `max` bytes, and a warning that is empty if all was well.
    pub fn collect(self, max: usize, mask: &Mask) -> (BTreeMap<String, String>, String) {
        match self.read(max) {
            Ok(bytes) => parse(&bytes, max, mask),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Default::default(),
            Err(error) => (BTreeMap::new(), format!("LEASEHAND_OUTPUT was ignored: {error}")),
        }
    }

    /// Reads the file by its path, because tools such as `sed -i` replace it instead of writing to it.
    ///
    /// The job controls that path and this process may be root, so a link there could leak a file that the job cannot
    /// read, and a FIFO could hang the supervisor. Only a regular file that belongs to the job's user is accepted.
    fn read(&self, max: usize) -> io::Result<Vec<u8>> {
        let refused = || io::Error::other("it is no longer a plain file of the job's user");
        let named = self.path.symlink_metadata()?;
        if !named.is_file() {
            return Err(refused());
        }
        let mut bytes = Vec::new();
        if named.len() > 0 {
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
            let file = File::options().read(true).custom_flags(flags).open(&self.path)?;
            let found = file.metadata()?;
            if !found.is_file() || found.uid() != self.file.metadata()?.uid() {
                return Err(refused());
            }
            file.take(max as u64 + 1).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }
}

impl AsFd for OutputFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Makes an empty file that only its owner can use, where any user can reach it.
pub(super) fn create_private(name: &str, last_resort: &Path) -> io::Result<(PathBuf, File)> {
    let create = |dir: &Path| {
        let path = dir.join(name);
        File::options().write(true).create_new(true).mode(0o600).open(&path).map(|file| (path, file))
    };
    SHARED_DIRS.iter().find_map(|dir| create(dir.as_ref()).ok()).map_or_else(|| create(last_resort), Ok)
}

/// Removes the files of a supervisor that was killed.
pub fn discard(name: &str) {
    for dir in SHARED_DIRS {
        let _ = fs::remove_file(Path::new(dir).join(name));
        let _ = fs::remove_file(Path::new(dir).join(format!("{name}{}", super::script::SUFFIX)));
    }
}

fn parse(bytes: &[u8], max: usize, mask: &Mask) -> (BTreeMap<String, String>, String) {
    let mut warning = String::new();
    let mut whole = bytes;
    if bytes.len() > max {
        warning = format!("LEASEHAND_OUTPUT is over its limit of {max} bytes; the lines past that were ignored");
        whole = &bytes[..bytes[..max].iter().rposition(|byte| *byte == b'\n').unwrap_or(0)];
    }
    // A secret may contain `=` or a line break, and would not be recognised once split. So masking comes first.
    let whole = mask.apply(whole);
    let mut pairs = BTreeMap::new();
    for (index, line) in
        whole.split(|byte| *byte == b'\n').enumerate().filter(|(_, line)| !line.trim_ascii().is_empty())
    {
        let text = str::from_utf8(line).ok().map(|text| text.trim_start_matches('\u{feff}').trim_end_matches('\r'));
        match text.and_then(|text| text.split_once('=')).filter(|(key, _)| !key.trim().is_empty()) {
            Some((key, value)) => drop(pairs.insert(key.trim().to_owned(), value.to_owned())),
            None if warning.is_empty() => {
                warning = format!("line {} of LEASEHAND_OUTPUT was ignored: it is not key=value in UTF-8", index + 1);
            }
            None => {}
        }
    }
    (pairs, warning)
}
