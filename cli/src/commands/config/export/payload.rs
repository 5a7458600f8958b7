//! Writes a definition's scripts, standard inputs and synced trees to a folder beside its file.

use std::fs;
use std::path::Path;

use leasehand_client::{Client, Content, Source};

use super::unwritable;
use crate::exit::Failure;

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
            _ => return Err(Failure::invalid("it has a kind of content that this version cannot write")),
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
