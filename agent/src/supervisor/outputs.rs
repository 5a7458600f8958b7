//! The file named by `LEASEHAND_OUTPUT`, in which a job leaves `key=value` lines.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use leasehand_model::limits::MAX_OUTPUTS_BYTES;
use rustix::fs::{AtFlags, FileType, Mode, OFlags};

use super::job_dir::JobDir;
use super::mask::Mask;
use super::sys;

/// The size at which the file is cut back while the job runs. It is often in memory, which a job that sends its log
/// there by mistake would otherwise fill.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// An empty file that only its owner can use. It is removed, with its directory, when this is dropped.
pub struct OutputFile {
    path: PathBuf,
    file: File,
    dir: JobDir,
}

impl OutputFile {
    /// The agent knows a job's processes by the `marker` at the end of this file's path in their environment.
    pub fn create(dir: JobDir, marker: &str) -> io::Result<OutputFile> {
        dir.create_file(marker).map(|(path, file)| OutputFile { path, file, dir })
    }

    /// What the job's user must own.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.file.as_fd(), self.dir.as_fd()]
    }

    /// Cuts the file back if it is far past what will be read, and has this process sent [`sys::WRITE_SIGNAL`] at the
    /// next write. Call it once the job has started, and again at each such signal. A job that leaves the file alone
    /// thus costs nothing.
    pub fn keep_bounded(&self) {
        // Asking comes before looking, so that no write falls between the two.
        sys::signal_next_write(self.dir.as_fd());
        if self.size().is_ok_and(|size| size > MAX_FILE_BYTES)
            && let Ok(file) = self.open(OFlags::WRONLY)
        {
            // The byte past the limit is how `collect` knows that there was more.
            let _ = file.set_len(MAX_OUTPUTS_BYTES as u64 + 1);
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the pairs in the first `max` bytes, and a warning that is empty if all was well.
    pub fn collect(&self, max: usize, mask: &Mask) -> (BTreeMap<String, String>, String) {
        match self.read(max) {
            Ok(bytes) => parse(&bytes, max, mask),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Default::default(),
            Err(error) => (BTreeMap::new(), format!("LEASEHAND_OUTPUT was ignored: {error}")),
        }
    }

    /// Removes the file and all beside it. The empty directory goes when what this returns is dropped.
    pub fn remove(self) -> JobDir {
        self.dir.empty();
        self.dir
    }

    fn read(&self, max: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if self.size()? > 0 {
            self.open(OFlags::RDONLY)?.take(max as u64 + 1).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    fn size(&self) -> io::Result<u64> {
        let named = rustix::fs::statat(&self.dir, self.name(), AtFlags::SYMLINK_NOFOLLOW)?;
        if FileType::from_raw_mode(named.st_mode).is_file() { Ok(named.st_size as u64) } else { Err(not_plain()) }
    }

    fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    /// Opens the file by its name, because tools such as `sed -i` replace it instead of writing to it.
    ///
    /// The job controls that name and this process may be root, so a link there could lead to a file that is closed to
    /// the job, and a FIFO could hang the supervisor. Only a regular file that belongs to the job's user is accepted.
    /// In /tmp the job can also put a link in the directory's place, so that is not looked up again.
    fn open(&self, access: OFlags) -> io::Result<File> {
        let flags = access | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(&self.dir, self.name(), flags, Mode::empty())?);
        let found = file.metadata()?;
        if found.is_file() && found.uid() == self.file.metadata()?.uid() { Ok(file) } else { Err(not_plain()) }
    }
}

fn not_plain() -> io::Error {
    io::Error::other("it is no longer a plain file of the job's user")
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
