//! `leasehand pause` and `resume`: hold a run between its batches and stages, and let it go on.

use serde_json::json;

use crate::context::Context;
use crate::exit::Failure;

const EXAMPLES: &str = "\
Examples:
  leasehand pause last
  leasehand resume 7k2m

The batches that have begun go on to their end. For a run that has ended, see `leasehand retry --resume`.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A live run's id, a unique prefix of one, or `last`
    run: String,
}

pub async fn pause(cx: &Context, args: Args) -> Result<(), Failure> {
    let run = cx.connect().await?.pause(&args.run).await?;
    let text = format_args!("paused run {run}; no batch or stage starts until `leasehand resume {run}`");
    cx.answer(&json!({"id": run, "paused": true}), text);
    Ok(())
}

pub async fn resume(cx: &Context, args: Args) -> Result<(), Failure> {
    let run = cx.connect().await?.resume(&args.run).await?;
    cx.answer(&json!({"id": run, "paused": false}), format_args!("resumed run {run}"));
    Ok(())
}
