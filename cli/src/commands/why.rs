//! `leasehand why`: what a run's jobs wait for, down to the root cause.

use leasehand_client::Stream;

use crate::context::Context;
use crate::exit::Failure;
use crate::follow::summary;
use crate::{explain, json};

const EXAMPLES: &str = "\
Examples:
  leasehand why last
  leasehand why 7k2m --json";

/// Say what a run's jobs wait for, and what would clear it
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A run's id, a unique prefix of one, or `last`
    run: String,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let (console, (run, explanations)) = (&cx.console, cx.connect().await?.why(&args.run).await?);
    if cx.json {
        let mut view = json::run(&run);
        view["waits"] = explanations.iter().map(json::explanation).collect();
        json::print(console, &view);
        return Ok(());
    }
    console.painted(Stream::Stdout, &summary::headline(console, Stream::Stdout, &run));
    explanations.iter().flat_map(explain::lines).for_each(|line| console.say(line));
    if explanations.is_empty() {
        console.say(format_args!("no job is waiting; `leasehand show {}` says where each stands", run.id));
    }
    Ok(())
}
