//! `leasehand backup`: saves the store to a file that is either whole or absent.

use std::io;
use std::path::{Path, PathBuf};

use clap::ValueHint;
use leasehand_model::syntax::format_size;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::context::Context;
use crate::exit::{Failure, Kind};
use crate::signals::StopSignals;

const EXAMPLES: &str = "\
Examples:
  leasehand backup /var/backups/leasehand.backup

A backup holds the store. Copy the controller's keys and the blobs separately.";

/// Save a snapshot of the cluster's store to a file
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The file to write; an existing one is replaced only by a whole backup
    #[arg(value_hint = ValueHint::FilePath)]
    file: PathBuf,
}

pub async fn run(cx: &Context, Args { file }: Args) -> Result<(), Failure> {
    let refuse = |error: io::Error| Failure::invalid(format_args!("cannot write {}: {error}", file.display()));
    // Renaming over /dev/null or /dev/stdout would replace the device.
    if file.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(refuse(io::Error::other("it exists, and is not a regular file")));
    }
    let client = cx.connect().await?;
    let mut stops = StopSignals::new()?;
    let dir = file.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // It is made with mode 0600, and removed if it is dropped.
    let (partial, path) =
        tempfile::Builder::new().prefix(".leasehand-backup").tempfile_in(dir).map_err(refuse)?.into_parts();
    let mut partial = tokio::fs::File::from_std(partial);
    let size = tokio::select! {
        size = client.backup(&mut partial) => size?,
        () = stops.next(true) => return Err(Failure::new(Kind::Interrupted, "interrupted; no backup was written")),
    };
    partial.flush().await.map_err(refuse)?;
    partial.sync_all().await.map_err(refuse)?;
    path.persist(&file).map_err(|error| refuse(error.error))?;
    std::fs::File::open(dir).and_then(|dir| dir.sync_all()).map_err(refuse)?;
    let name = file.display().to_string();
    cx.answer(&json!({"file": name, "size_bytes": size}), format_args!("wrote {} to {name}", format_size(size)));
    Ok(())
}
