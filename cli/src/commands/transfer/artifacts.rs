//! `leasehand artifacts`: lists what a run's `save` steps have kept, or downloads one of them.

use std::cell::Cell as Shared;
use std::path::{Path, PathBuf};

use clap::ValueHint;
use leasehand_client::{Artifact, Client};
use leasehand_model::syntax::format_size;
use leasehand_tree::shown;
use serde_json::{Value, json};

use super::bar;
use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::Failure;
use crate::words;

const EXAMPLES: &str = "\
Examples:
  leasehand artifacts last
  leasehand artifacts 7k2m app dist

A tree's contents go into DEST. A file becomes DEST, or goes into it if that is a directory or ends in /. The host that
saved an artifact chose the names in it, so give it a directory of its own.";

/// List a run's artifacts, or download one
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A run's id, a unique prefix of one, or `last`
    run: String,
    /// The artifact to download
    #[arg(requires = "dest")]
    name: Option<String>,
    /// Where it goes; missing directories are made
    #[arg(value_hint = ValueHint::AnyPath)]
    dest: Option<PathBuf>,
    /// On the way to DEST, follow even a link of one user's that leads to something of another's
    #[arg(long, requires = "dest")]
    follow_unsafe_links: bool,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let client = cx.connect().await?;
    if let (Some(name), Some(dest)) = (&args.name, &args.dest) {
        return download(cx, &client, &args, name, dest).await;
    }
    cx.list(&client.artifacts(&args.run).await?, to_json, table, "the run has no artifacts");
    Ok(())
}

async fn download(cx: &Context, client: &Client, args: &Args, name: &str, dest: &Path) -> Result<(), Failure> {
    let bytes = Shared::new((0, 0));
    let tell = |done, total| bytes.set((done, total));
    let downloading = client.download_artifact_with(&args.run, name, dest, args.follow_unsafe_links, tell);
    let text = || format!("downloading {}", bar::line(bytes.get().0, bytes.get().1));
    let fetched = bar::showing(&cx.console, text, downloading).await?;
    if let Some(warning) = &fetched.warning {
        cx.console.note(Tone::Warning, format_args!("warning: {warning}"));
    }
    let dir = shown(if fetched.dir.as_os_str().is_empty() { Path::new(".") } else { &fetched.dir });
    let text = format!("{name}: {} ({}) in {dir}", words::count(fetched.files, "file"), format_size(fetched.bytes));
    cx.answer(&json!({"name": name, "dir": dir, "files": fetched.files, "bytes": fetched.bytes}), text);
    Ok(())
}

fn to_json(artifact: &Artifact) -> Value {
    let Artifact { name, attempt, host, entries, bytes, tree, .. } = artifact;
    json!({"name": name, "run": attempt.run, "host": host, "entries": entries, "bytes": bytes, "manifest": tree.sha256})
}

fn table(artifacts: &[Artifact]) -> Table {
    let mut table = Table::new(&["NAME", "SIZE", "ENTRIES", "HOST", "RUN"]);
    for artifact in artifacts {
        table.row([
            Cell::plain(&artifact.name),
            Cell::plain(format_size(artifact.bytes)),
            Cell::plain(artifact.entries),
            Cell::plain(&artifact.host),
            Cell::plain(artifact.attempt.run),
        ]);
    }
    table
}
