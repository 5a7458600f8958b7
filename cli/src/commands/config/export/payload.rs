//! Writes a definition's scripts, standard inputs and synced trees to a folder beside its file.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use leasehand_client::{Client, Content, Source};

use super::unwritable;
use crate::exit::Failure;
use crate::words;

pub struct Payloads<'a> {
    pub client: &'a Client,
    /// It is made when the first one is written.
    pub dir: &'a Path,
}

impl Payloads<'_> {
    /// Writes a file, and returns the path by which the definition names it.
    pub async fn content(&self, name: &str, content: &Content) -> Result<String, Failure> {
        let path = self.dir.join(name);
        fs::create_dir_all(self.dir).map_err(unwritable(self.dir))?;
        match content {
            Content::Inline(bytes) => fs::write(&path, bytes).map_err(unwritable(&path))?,
            Content::Uploaded(upload) => self.client.export_upload(upload, &path).await?,
        }
        Ok(self.relative(&path))
    }

    /// The same for the source of a sync. It also returns the patterns that the source was read with.
    pub async fn source(&self, name: &str, source: &Source) -> Result<(String, Vec<String>), Failure> {
        fs::create_dir_all(self.dir).map_err(unwritable(self.dir))?;
        let (path, excludes) = self.client.export_source(source, &self.dir.join(name)).await?;
        Ok((self.relative(&path), excludes))
    }

    fn relative(&self, path: &Path) -> String {
        path.strip_prefix(self.dir.parent().unwrap_or(self.dir)).unwrap_or(path).to_string_lossy().into_owned()
    }
}

/// Names what a checkout of the trees in a definition's folder would have otherwise. Applying that would change the
/// hosts, and might open a private file to every account.
pub fn git_warning(files: &Path) -> Option<String> {
    let entries = |dir: &Path| Vec::from_iter(fs::read_dir(dir).into_iter().flatten().flatten().map(|it| it.path()));
    // The files at the top are scripts and inputs, whose modes are not sent.
    let mut pending = Vec::<PathBuf>::from_iter(entries(files).into_iter().filter(|path| path.is_dir()));
    let mut lost = Vec::new();
    while let Some(path) = pending.pop() {
        let Some(status) = path.symlink_metadata().ok().filter(|status| !status.is_symlink()) else { continue };
        let (mode, members) = (status.permissions().mode() & 0o7777, entries(&path));
        if [".git", ".gitattributes", ".gitignore"].iter().any(|name| path.ends_with(name)) {
            lost.push(format!("what {} governs", path.display()));
            continue;
        } else if mode != 0o755 && (mode != 0o644 || status.is_dir()) {
            lost.push(format!("{} (mode {mode:04o})", path.display()));
        } else if status.is_dir() && members.is_empty() {
            lost.push(format!("{} (empty)", path.display()));
        }
        pending.extend(members);
    }
    lost.sort();
    (!lost.is_empty()).then(|| {
        format!(
            "git may not keep {} as it is, and applying a checkout would then change that on the hosts too, unless \
             the sync's `mode` overrides it",
            words::some_of(&lost, 5, lost.len())
        )
    })
}
