//! The private file that holds a script, and the command that runs it.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::job_dir::JobDir;

/// The file, still empty. Only the child keeps it open, since a file that is open for writing cannot be executed.
pub struct ScriptFile {
    path: PathBuf,
    file: File,
}

impl ScriptFile {
    pub fn create(dir: &JobDir) -> io::Result<ScriptFile> {
        dir.create_file("script").map(|(path, file)| ScriptFile { path, file })
    }

    /// Writes the script, and returns the words that run it.
    ///
    /// The interpreter is started directly, as the kernel would start it, so that the file may be on a `noexec` mount.
    pub fn write(&self, script: &[u8]) -> io::Result<Vec<String>> {
        let script = script.strip_prefix("\u{feff}".as_bytes()).unwrap_or(script);
        let first = script.split(|byte| *byte == b'\n').next().unwrap_or_default();
        match str::from_utf8(script) {
            Ok(text) if first.ends_with(b"\r") => (&self.file).write_all(text.replace("\r\n", "\n").as_bytes())?,
            _ => (&self.file).write_all(script)?,
        }
        self.file.set_permissions(Permissions::from_mode(0o700))?;
        let line = String::from_utf8_lossy(first.strip_prefix(b"#!").unwrap_or_default());
        let line = Some(line.trim()).filter(|line| !line.is_empty()).unwrap_or("/bin/sh");
        let words = line.splitn(2, [' ', '\t']).map(|word| word.trim().to_owned());
        Ok(words.chain([self.path.to_string_lossy().into_owned()]).collect())
    }
}

impl AsFd for ScriptFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
