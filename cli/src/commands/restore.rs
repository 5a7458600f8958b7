//! `leasehand restore`: loads a backup straight into a store, with no controller running.

use std::path::PathBuf;

use clap::ValueHint;
use serde_json::json;

use super::controller::Storage;
use crate::console::Tone;
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::words;

const EXAMPLES: &str = "\
Examples:
  leasehand restore leasehand.backup --dir /var/lib/leasehand
  leasehand restore leasehand.backup --dir /var/lib/leasehand --etcd https://etcd-1:2379 --blobs s3://leasehand

Stop every controller first. Runs that were unfinished in the backup end as lost, so nothing runs twice.";

const BLOBS_MISSING: &str = "warning: the cluster's blobs were not copied to this blob store, so it lacks archived \
    runs, output and uploads; if you still have them, copy them there and restore again before starting a controller";

/// Load a backup into the embedded store or into etcd
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A file from `leasehand backup`
    #[arg(value_hint = ValueHint::FilePath)]
    file: PathBuf,
    #[command(flatten)]
    storage: Storage,
    /// Move a cluster that was on etcd to the embedded store
    #[arg(long, conflicts_with = "etcd")]
    leave_etcd: bool,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    let settings = args.storage.settings();
    let store = settings.store_name();
    let restored =
        leasehand_controller::restore(&settings, &args.file, args.leave_etcd).await.map_err(Failure::invalid)?;
    let (generation, records, ended) = (restored.generation, restored.records, restored.ended_runs);
    let text = format!(
        "restored {} into {store} as generation {generation}, and ended {}",
        words::count(records, "record"),
        words::count(ended, "unfinished run")
    );
    let missing = restored.blobs_missing;
    if missing {
        cx.console.note(Tone::Warning, BLOBS_MISSING);
    }
    let json = json!({
        "store": store, "generation": generation, "records": records, "ended_runs": ended, "blobs_missing": missing,
    });
    cx.answer(&json, text);
    Ok(Code::Success)
}
