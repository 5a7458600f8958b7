//! `leasehand show`: a run and its jobs as they stand.

use leasehand_client::{Job, Run, Stream};
use leasehand_model::syntax::format_age;

use super::Context;
use crate::console::{Cell, Console, Table, Tone};
use crate::exit::Failure;
use crate::follow::{group, summary};
use crate::{definition, json, words};

const EXAMPLES: &str = "\
Examples:
  leasehand show last
  leasehand show 7k2m --group
  leasehand show 7k2m --workflow
  leasehand show 7k2m --json";

/// Show a run and its jobs as they stand
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A run's id, a unique prefix of one, or `last`
    run: String,
    /// Print each distinct output once with its hosts, rarest last
    #[arg(long)]
    group: bool,
    /// Print what it was told to do instead, with every setting: as text on a terminal, or else as JSON
    #[arg(long, conflicts_with = "group")]
    workflow: bool,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let (console, client) = (&cx.console, cx.connect().await?);
    if args.workflow {
        definition::print(console, client.workflow(&args.run).await?, cx.json);
        return Ok(());
    }
    let (run, jobs) = client.run_with_jobs(&args.run).await?;
    if cx.json {
        return json::print_run(console, &client, &run, &jobs).await;
    }
    describe(console, &run);
    if args.group {
        return group::print(console, &client, &jobs).await;
    }
    let mut table = Table::new(&["HOST", "STEP", "STATE", "EXIT", "ATTEMPTS", "TIME", "DETAIL"]);
    for job in &jobs {
        table.row([
            Cell::plain(words::host_of(job)),
            Cell::plain(words::step_of(job)),
            Cell::state(job.state),
            Cell::optional(job.exit_code()),
            Cell::plain(job.attempts.last().map_or(0, |attempt| attempt.id.number)),
            Cell::optional(time_spent(job)),
            Cell::plain(words::detail(job)),
        ]);
    }
    table.print(console, "it has no jobs");
    if console.is_terminal(Stream::Stdout) {
        console.note(Tone::Dim, format_args!("for the output: leasehand logs {}", run.id));
    }
    Ok(())
}

fn describe(console: &Console, run: &Run) {
    console.painted(Stream::Stdout, &summary::headline(console, Stream::Stdout, run));
    console.say(format_args!("name:       {}", run.name));
    console.say(format_args!("target:     {} ({})", run.target, words::count(run.hosts, "host")));
    if !run.step_targets.is_empty() {
        console.say(format_args!("steps on:   {}", run.step_targets.join("; ")));
    }
    let trigger = [("schedule", &run.schedule), ("rule", &run.rule)].into_iter().find(|(_, name)| !name.is_empty());
    let trigger = trigger.map(|(kind, name)| format!(", through {kind} {name}")).unwrap_or_default();
    let (at, ago) = (run.submitted_at, words::relative(run.submitted_at));
    console.say(format_args!("submitted:  {at} ({ago}) by {}{trigger}", run.user));
    if let Some(wait) = &run.waiting_for {
        console.say(format_args!("waits for:  {}", wait.text));
    }
    console.say("");
}

fn time_spent(job: &Job) -> Option<String> {
    let attempt = job.attempts.last()?;
    let by_controller = || attempt.finished_at.unwrap_or_else(words::now).since(attempt.started_at);
    Some(format_age(attempt.result.as_ref().map_or_else(by_controller, |result| result.runtime)))
}
