//! `leasehand attach`: follows a run from its beginning.

use crate::console::Tone;
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::follow::{RunPrinter, View};
use crate::signals;

const EXAMPLES: &str = "\
Examples:
  leasehand attach last
  leasehand attach 7k2m --group

Ctrl-C only detaches. The exit code is the run's.";

/// Follow a run's output from its beginning to its end
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A run's id, a unique prefix of one, or `last`
    run: String,
    #[command(flatten)]
    pub view: View,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    let client = cx.connect().await?;
    let run = client.run(&args.run).await?.id;
    let interrupts = signals::interrupts()?;
    cx.console.note(Tone::Dim, format_args!("run {run}"));
    let printer = RunPrinter { cx, client: &client, view: &args.view, run, hint: None };
    signals::until_terminated(cx, run, printer.follow_until_interrupted(interrupts)).await
}
