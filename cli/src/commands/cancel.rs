//! `leasehand cancel`: stops one run, or all that a filter picks.

use serde_json::json;

use super::runs::Filter;
use crate::context::Context;
use crate::exit::Failure;
use crate::words;

const EXAMPLES: &str = "\
Examples:
  leasehand cancel last
  leasehand cancel 7k2m --after-batch
  leasehand cancel --schedule inventory --state pending

The cancel is durable when this returns. `leasehand attach RUN` waits for the jobs to end.
Of the runs that its jobs submitted, it ends only ssh sessions and those given --with-parent.";

/// Stop a run and kill its jobs
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A run's id, a unique prefix of one, or `last`; or give filters instead
    #[arg(required_unless_present = "Filter", conflicts_with = "Filter")]
    run: Option<String>,
    #[command(flatten)]
    filter: Filter,
    /// Let the current batch finish first
    #[arg(long)]
    after_batch: bool,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let client = cx.connect().await?;
    let cancelled = match &args.run {
        Some(run) if args.after_batch => client.cancel_after_batch(run).await?,
        Some(run) => client.cancel(run).await?,
        None => client.cancel_matching(args.filter.resolve(&client).await?, args.after_batch).await?,
    };
    let when = if args.after_batch { " after the current batch" } else { "" };
    let text = match (cancelled.run, cancelled.count) {
        (Some(run), 0) => format!("run {run} has already ended"),
        (Some(run), _) => format!("cancelling run {run}{when}"),
        (None, 0) => "no live run matches".to_owned(),
        (None, count) => format!("cancelling {}{when}", words::count(count, "run")),
    };
    let text = match cancelled.dependants {
        0 => text,
        count => format!("{text}; cancelling {} too", words::count(count, "child run")),
    };
    cx.answer(&json!({"id": cancelled.run, "cancelled": cancelled.count, "children": cancelled.dependants}), text);
    Ok(())
}
