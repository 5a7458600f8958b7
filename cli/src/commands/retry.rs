//! `leasehand retry`: runs again where a run did not succeed.

use super::run::start::Start;
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::follow::View;

const EXAMPLES: &str = "\
Examples:
  leasehand retry last
  leasehand retry 7k2m --detach";

/// Start a new run on the hosts where a run failed, or that it did not reach
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// An ended run's id, a unique prefix of one, or `last`
    run: String,
    /// Print only the new run's id, and return
    #[arg(long, conflicts_with_all = ["group", "json_lines", "poll"])]
    detach: bool,
    #[command(flatten)]
    pub view: View,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    let mut start = Start::new(cx)?;
    let client = start.prepare(cx.connect()).await?;
    let submitted = start.submit(client.retry(&args.run)).await?;
    start.follow_or_detach(&client, &submitted, (!args.detach).then_some(&args.view), None).await
}
