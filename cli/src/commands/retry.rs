//! `leasehand retry`: runs again where a run did not succeed.

use leasehand_client::Rerun;

use super::run::start::Start;
use super::run::work::Override;
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::follow::View;
use crate::trigger;

const EXAMPLES: &str = "\
Examples:
  leasehand retry last
  leasehand retry last --resume
  leasehand retry 7k2m --detach";

/// Start a new run on the hosts where a run failed, or that it did not reach
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// An ended run's id, a unique prefix of one, or `last`
    run: String,
    /// Go on from each host's failed step, with the outputs and artifacts of the steps before it
    #[arg(long)]
    resume: bool,
    #[command(flatten)]
    pub options: RerunOptions,
}

/// The options that `retry` and `rollback` share.
#[derive(clap::Args)]
pub struct RerunOptions {
    /// Print only the new run's id, and return
    #[arg(long, conflicts_with_all = ["group", "json_lines", "poll"])]
    detach: bool,
    /// In a job: cancel the new run too if that job's run is cancelled
    #[arg(long)]
    with_parent: bool,
    #[command(flatten)]
    policies: Override,
    #[command(flatten)]
    pub view: View,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    args.options.start(cx, if args.resume { Rerun::resume(args.run) } else { Rerun::retry(args.run) }).await
}

impl RerunOptions {
    pub async fn start(&self, cx: &Context, rerun: Rerun) -> Result<Code, Failure> {
        let mut start = Start::new(cx)?;
        let client = start.prepare(cx.connect()).await?;
        let rerun = rerun.with_parent(self.with_parent).override_reason(self.policies.reason());
        let (submitted, warnings) = start.submit(client.rerun(rerun)).await?;
        trigger::warn(&cx.console, &warnings);
        start.follow_or_detach(&client, &submitted, (!self.detach).then_some(&self.view), None).await
    }
}
