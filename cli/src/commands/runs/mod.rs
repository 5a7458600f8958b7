//! `leasehand runs`: lists runs, newest first.

mod tree;

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use leasehand_client::{ApprovalState, Client, FoundRuns, HostName, Run, RunFilter, RunState, Stream, Timestamp};
use leasehand_model::syntax::parse_duration;

use self::tree::Row;
use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::Failure;
use crate::{json, words};

const HEADINGS: &[&str] = &["ID", "STATE", "AGE", "USER", "TARGET", "JOBS", "NAME"];

const EXAMPLES: &str = "\
Examples:
  leasehand runs
  leasehand runs --state pending,running
  leasehand runs --host db-1 --since 24h --name 'release*'
  leasehand runs --parent 7k2m
  leasehand runs --schedule inventory --limit 5 --json

On a terminal, the runs that a job submitted are folded under that job's run.";

/// List runs, newest first
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pub filter: Filter,
    /// List at most this many
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub limit: u32,
    /// Give every run a row of its own, even on a terminal
    #[arg(long)]
    no_fold: bool,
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
    /// Only runs whose targets matched this host
    #[arg(long, value_name = "H")]
    host: Option<HostName>,
    /// Only runs that were submitted in this last stretch of time, such as 24h
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Only runs whose whole name fits this; * is any text, and ? any character
    #[arg(long, value_name = "GLOB", value_parser = NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Only runs that a job of this run submitted
    #[arg(long, value_name = "RUN", value_parser = NonEmptyStringValueParser::new())]
    parent: Option<String>,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let client = cx.connect().await?;
    let filter = args.filter.resolve(&client).await?;
    let folds = cx.console.is_terminal(Stream::Stdout) && !args.no_fold && filter.parent.is_none();
    let FoundRuns { runs, cut_short_at, .. } = client.find_runs(filter, args.limit).await?;
    cx.list(&runs, json::run, if folds { folded_table } else { table }, "no runs");
    if let Some(time) = cut_short_at {
        let advice = "earlier ones may match too, so narrow it with other filters";
        cx.console.note(Tone::Warning, format_args!("the search was cut short at the runs of {time}; {advice}"));
    }
    Ok(())
}

fn table(runs: &[Run]) -> Table {
    let mut table = Table::new(HEADINGS);
    runs.iter().for_each(|run| table.row(cells(run, "")));
    table
}

fn folded_table(runs: &[Run]) -> Table {
    let mut table = Table::new(HEADINGS);
    for (depth, row) in tree::rows(runs) {
        let indent = if depth == 0 { String::new() } else { "  ".repeat(depth - 1) + "`-" };
        let mut remark = |first: String, text: String| {
            let blanks = std::iter::repeat_n(" ".to_owned(), HEADINGS.len() - 2);
            table.row([first].into_iter().chain(blanks).chain([text]).map(|text| Cell::toned(Tone::Dim, text)));
        };
        match row {
            Row::Run(run) => table.row(cells(run, &indent)),
            Row::Unlisted(id) => remark(id.to_string(), "(their parent, which is not in this listing)".into()),
            Row::Folded { parent, runs } => {
                let failed = runs.iter().filter(|run| run.state == RunState::Failed).count();
                let failed = if failed == 0 { String::new() } else { format!("{failed} failed; ") };
                remark(format!("{indent}{} more", runs.len()), format!("({failed}leasehand runs --parent {parent})"));
            }
        }
    }
    table
}

fn cells(run: &Run, indent: &str) -> [Cell; 7] {
    let paused = if run.paused && !run.state.is_final() { "paused: " } else { "" };
    let is_gated = run.approvals.iter().any(|approval| approval.state == ApprovalState::Pending);
    let gated = if is_gated { "needs approval: " } else { "" };
    [
        Cell::plain(format_args!("{indent}{}", run.id)),
        Cell::state(run.state),
        Cell::plain(words::age(run.submitted_at)),
        Cell::plain(&run.user),
        Cell::plain(&run.target),
        Cell::plain(format_args!("{paused}{gated}{}", words::tally(&run.counts))),
        Cell::plain(&run.name),
    ]
}

impl Filter {
    /// It asks the cluster only if `--parent` is a prefix or `last`.
    pub async fn resolve(self, client: &Client) -> Result<RunFilter, Failure> {
        let mut filter = RunFilter::default();
        filter.states = self.state;
        filter.rule = self.rule.unwrap_or_default();
        filter.schedule = self.schedule.unwrap_or_default();
        filter.user = self.user.unwrap_or_default();
        filter.host = self.host;
        filter.since = self.since.map(|span| Timestamp(words::now().0.saturating_sub_unsigned(json::millis(span))));
        filter.name = self.name.unwrap_or_default();
        if let Some(parent) = self.parent {
            filter.parent = Some(match parent.parse() {
                Ok(id) => id,
                Err(_) => client.run(&parent).await?.id,
            });
        }
        Ok(filter)
    }
}
