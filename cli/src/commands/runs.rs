//! `leasehand runs`: lists runs, newest first.

use clap::builder::NonEmptyStringValueParser;
use leasehand_client::{Run, RunFilter, RunState};

use crate::console::{Cell, Table};
use crate::context::Context;
use crate::exit::Failure;
use crate::{json, words};

const EXAMPLES: &str = "\
Examples:
  leasehand runs
  leasehand runs --state pending,running
  leasehand runs --schedule inventory --limit 5 --json";

/// List runs, newest first
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    filter: Filter,
    /// List at most this many
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    limit: u32,
}

// An empty name is refused, because a filter would read it as "any".
#[derive(clap::Args)]
pub struct Filter {
    /// Only runs in these states: pending, running, succeeded, failed, cancelled
    #[arg(long, value_name = "S,...", value_delimiter = ',')]
    state: Vec<RunState>,
    /// Only runs that this schedule started
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    schedule: Option<String>,
    /// Only runs that this rule started
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    rule: Option<String>,
    /// Only runs that this user submitted
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let runs = cx.connect().await?.runs(args.filter.into(), args.limit).await?;
    cx.list(&runs, json::run, table, "no runs");
    Ok(())
}

fn table(runs: &[Run]) -> Table {
    let mut table = Table::new(&["ID", "STATE", "AGE", "USER", "TARGET", "JOBS", "NAME"]);
    for run in runs {
        table.row([
            Cell::plain(run.id),
            Cell::state(run.state),
            Cell::plain(words::age(run.submitted_at)),
            Cell::plain(&run.user),
            Cell::plain(&run.target),
            Cell::plain(words::tally(&run.counts)),
            Cell::plain(&run.name),
        ]);
    }
    table
}

impl From<Filter> for RunFilter {
    fn from(given: Filter) -> RunFilter {
        let mut filter = RunFilter::default();
        filter.states = given.state;
        filter.rule = given.rule.unwrap_or_default();
        filter.schedule = given.schedule.unwrap_or_default();
        filter.user = given.user.unwrap_or_default();
        filter
    }
}
