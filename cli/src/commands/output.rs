//! `leasehand output`: manages the output that the cluster has stored.

use leasehand_model::syntax::format_size;
use serde_json::json;

use crate::context::Context;
use crate::exit::Failure;

const EXAMPLES: &str = "\
Examples:
  leasehand output delete 7k2m

The run and its results stay, and `leasehand logs` marks the output as dropped. The last 2 KiB of a stream may be part
of its job's result, and then stay too. A live run goes on writing, so cancel it first.";

/// Delete a run's stored output; for admins
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Delete a run's output from the blob store, to free space
    #[command(after_help = EXAMPLES)]
    Delete {
        /// A run's id, a unique prefix of one, or `last`
        run: String,
    },
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let Verb::Delete { run } = args.verb;
    let deleted = cx.connect().await?.delete_output(&run).await?;
    let text = format!("deleted {} of the output of run {}", format_size(deleted.bytes), deleted.run);
    cx.answer(&json!({"id": deleted.run, "deleted_bytes": deleted.bytes}), text);
    Ok(())
}
