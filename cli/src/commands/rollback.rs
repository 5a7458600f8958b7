//! `leasehand rollback`: undoes a run that has ended.

use clap::builder::NonEmptyStringValueParser;
use leasehand_client::Rerun;

use super::retry::RerunOptions;
use crate::context::Context;
use crate::exit::{Code, Failure};

const EXAMPLES: &str = "\
Examples:
  leasehand rollback last
  leasehand rollback 7k2m --stage web --stage workers

It goes last stage first, on the hosts where each stage started a job, and its steps see that run's outputs.";

/// Start a new run of an ended run's rollback steps
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// An ended run's id, a unique prefix of one, or `last`
    run: String,
    /// Only this stage; repeat for more [default: every stage]
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    stage: Vec<String>,
    #[command(flatten)]
    pub options: RerunOptions,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    args.options.start(cx, Rerun::rollback(args.run, &args.stage)).await
}
