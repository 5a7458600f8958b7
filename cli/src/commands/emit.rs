//! `leasehand emit`: adds an event to the log.

use leasehand_args::{EventArgs, cause};
use leasehand_client::{Emission, Emitted};
use serde_json::json;

use crate::console::Tone;
use crate::context::Context;
use crate::exit::Failure;

const EXAMPLES: &str = "\
Examples:
  leasehand emit deploy/web/done --data '{\"version\": \"1.4\"}'
  leasehand emit alert/disk --data @alert.json --key alert-8812

It prints the event's number once the cluster has stored it.";

/// Add an event to the log, for rules and followers
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    event: EventArgs,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let EventArgs { tag, data, key } = args.event;
    let data = read_data(data).await?;
    let emission = Emission::new(tag).data(data).key(key.unwrap_or_default());
    let emission = cause().into_iter().fold(emission, Emission::cause);
    let Emitted { seq, existing, .. } = cx.connect().await?.emit(emission).await?;
    if existing && !cx.json {
        cx.console.note(Tone::Dim, "an earlier use of this key made the event");
    }
    cx.answer(&json!({"seq": seq, "existing": existing}), seq);
    Ok(())
}

/// On a thread of its own, so that Ctrl-C still works while standard input is awaited.
pub async fn read_data(given: Option<String>) -> Result<String, Failure> {
    let read = tokio::task::spawn_blocking(move || EventArgs::read_data(given.as_deref())).await;
    read.map_err(Failure::internal)?.map_err(Failure::invalid)
}
