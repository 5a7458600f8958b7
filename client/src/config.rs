//! What keeping the stored definitions in a folder needs: checks that store nothing, and the files that they carry.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{self, SHA256};
use leasehand_proto::v1::check_definition_request::Definition as Kind;
use leasehand_proto::v1::{EntryKind, TreeEntry};
use leasehand_proto::{Wire, v1};
use leasehand_tree::{Manifest, shown};
use leasehand_types::Definition;
use prost::Message;
use tokio::io::AsyncWriteExt;
use tonic::Response;

use crate::content::blocking;
use crate::retry::Effect;
use crate::retry_budget::RetryBudget;
use crate::stubs::{self, rpc};
use crate::{Bytes, Client, Error, Result, Runbook, Source, Upload};

const SET_ID: u32 = 0o6000;

impl Client {
    /// Fails as storing a definition would, once this runbook and these budgets are stored. It stores nothing, and its
    /// uploads are not looked for.
    #[doc(hidden)]
    pub async fn check_definition(
        &self,
        definition: Definition,
        runbook: Option<Runbook>,
        budgets: Vec<String>,
    ) -> Result<()> {
        let (features, definition) = match definition {
            Definition::Runbook(it) => {
                ([it.required_features(), it.workflow.template_features()].concat(), Kind::Runbook(it.to_wire()))
            }
            Definition::Schedule(it) => {
                ([it.required_features(), it.workflow.template_features()].concat(), Kind::Schedule(it.to_wire()))
            }
            Definition::Rule(it) => {
                ([it.required_features(), it.template_features()].concat(), Kind::Rule(it.to_wire()))
            }
            Definition::Policy(it) => (it.required_features(), Kind::Policy(it.to_wire())),
            Definition::Budget(it) => (Vec::new(), Kind::Budget(it.to_wire())),
        };
        self.require(features, Effect::None).await?;
        let request = v1::CheckDefinitionRequest {
            definition: Some(definition),
            assumed_runbook: runbook.and_then(Wire::to_wire),
            assumed_budgets: budgets,
        };
        self.session.unary(Effect::None, request, rpc!(config.check_definition)).await?;
        Ok(())
    }

    /// Writes an upload of a stored definition to a file, in a folder of the caller's own, and checks its digest.
    #[doc(hidden)]
    pub async fn export_upload(&self, upload: &Upload, path: &Path) -> Result<()> {
        let session = &self.session;
        // A try that breaks off starts again. A local failure is the inner error, which no repeat would mend.
        let download = |channel| async move {
            let request = v1::ExportUploadRequest { upload: upload.clone().to_wire() };
            let mut pieces = session.with_timeout(stubs::config(channel).export_upload(request)).await?.into_inner();
            let (mut file, mut sha256) = match tokio::fs::File::create(path).await {
                Ok(file) => (file, digest::Context::new(&SHA256)),
                Err(cause) => return Ok(Response::new(Err(cause))),
            };
            while let Some(v1::ReadUploadResponse { data }) = session.with_timeout(pieces.message()).await? {
                sha256.update(&data);
                if let Err(cause) = file.write_all(&data).await {
                    return Ok(Response::new(Err(cause)));
                }
            }
            Ok(Response::new(file.flush().await.map(|()| hex::encode(sha256.finish()))))
        };
        let mut budget = RetryBudget::from_first_failure(session.patience.calls);
        let (written, _) = session.call_with_retries(Effect::None, &mut budget, download).await?;
        if written.map_err(|cause| unwritable(path, cause))? != upload.sha256 {
            return Err(Error::Protocol(format!("the stored copy of upload {} is damaged", upload.sha256)));
        }
        Ok(())
    }

    /// Writes the source of a stored sync, with its modes. `dir` must not exist, and becomes the tree or holds the lone
    /// file. Returns the path to sync, and the patterns that were left out as the source was read.
    #[doc(hidden)]
    pub async fn export_source(&self, source: &Source, dir: &Path) -> Result<(PathBuf, Vec<String>)> {
        let blobs = tempfile::tempdir_in(dir.parent().unwrap_or(dir)).map_err(|cause| unwritable(dir, cause))?;
        let listing = blobs.path().join("manifest");
        self.export_upload(&source.tree, &listing).await?;
        let encoded = Bytes::from(tokio::fs::read(&listing).await.map_err(|cause| unwritable(&listing, cause))?);
        // This proves that every path is relative and plain, comes once, and is below a directory and not a link.
        let manifest = Manifest::decode(encoded.clone()).map_err(Error::malformed)?;
        let v1::Manifest { entries, excludes, .. } = v1::Manifest::decode(encoded).map_err(Error::malformed)?;
        // Whoever added the definition would get a program that runs as whoever exports it.
        if let Some(entry) = entries.iter().find(|it| it.kind() != EntryKind::Directory && it.mode & SET_ID != 0) {
            let name = shown(path_of(entry));
            return Err(Error::Invalid(format!("it syncs {name} with a set-id mode, and export writes no such file")));
        }
        for (index, blob) in manifest.blobs().iter().enumerate() {
            self.export_upload(blob, &blobs.path().join(index.to_string())).await?;
        }
        let top = if entries[0].path.is_empty() { dir.to_owned() } else { dir.join(path_of(&entries[0])) };
        let (to, templates) = (dir.to_owned(), source.templates.clone());
        let written = blocking(move || write_tree(&manifest, &entries, &templates, blobs.path(), &to)).await;
        written.map(|()| (top, excludes)).map_err(|cause| unwritable(dir, cause))
    }
}

/// `blobs` has each of the manifest's blobs under its index.
fn write_tree(
    manifest: &Manifest,
    entries: &[TreeEntry],
    templates: &BTreeMap<String, String>,
    blobs: &Path,
    dir: &Path,
) -> io::Result<()> {
    fs::create_dir(dir)?;
    for (index, entry) in entries.iter().enumerate().filter(|(_, entry)| !entry.path.is_empty()) {
        let path = dir.join(path_of(entry));
        match entry.kind() {
            EntryKind::Directory => fs::create_dir(path)?,
            EntryKind::Link => symlink(OsStr::from_bytes(&entry.target), path)?,
            EntryKind::Template => {
                let text = templates.get(&*path_of(entry).to_string_lossy()).map_or("", String::as_str);
                io::copy(&mut text.as_bytes(), &mut File::create_new(path)?)?;
            }
            EntryKind::File | EntryKind::Unknown => {
                let mut file = File::create_new(path)?;
                for span in manifest.spans(&[index as u32], 0).map_err(io::Error::other)? {
                    let mut blob = File::open(blobs.join(span.blob.to_string()))?;
                    blob.seek(SeekFrom::Start(span.range.start))?;
                    io::copy(&mut blob.take(span.range.end - span.range.start), &mut file)?;
                }
            }
        }
    }
    // Contents come before their directory, whose mode may forbid reaching them.
    let mut with_modes = entries.iter().rev().filter(|entry| entry.kind() != EntryKind::Link);
    with_modes.try_for_each(|entry| fs::set_permissions(dir.join(path_of(entry)), Permissions::from_mode(entry.mode)))
}

fn path_of(entry: &TreeEntry) -> &Path {
    Path::new(OsStr::from_bytes(&entry.path))
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    Error::io(format_args!("write {}", path.display()), cause)
}
