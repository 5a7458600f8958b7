//! `leasehand show`: a run, its stages and its jobs as they stand.

mod jobs;

use leasehand_client::{HostName, Job, Run, Stream};

use super::Context;
use crate::console::{Cell, Console, Table, Tone};
use crate::exit::{Failure, Kind};
use crate::follow::rollback::{self, RolledBack};
use crate::follow::{group, stages, summary};
use crate::{definition, json, words};

const EXAMPLES: &str = "\
Examples:
  leasehand show last
  leasehand show last --failed --group
  leasehand show 7k2m --host web-3
  leasehand show 7k2m --workflow
  leasehand show 7k2m --json

The hosts on which a step went the same way share a row, whose TIME is the longest of theirs.";

/// Show a run and its jobs as they stand
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A run's id, a unique prefix of one, or `last`
    run: String,
    /// Only the jobs that ended badly, unless that is ignored
    #[arg(long)]
    failed: bool,
    /// Only this host's jobs
    #[arg(long, value_name = "H")]
    host: Option<HostName>,
    /// Give every job a row of its own
    #[arg(long)]
    no_fold: bool,
    /// Print each distinct output once with its hosts, rarest last
    #[arg(long)]
    group: bool,
    /// Print what it was told to do instead, with every setting: as text on a terminal, or else as JSON
    #[arg(long, conflicts_with_all = ["group", "failed", "host", "no_fold"])]
    workflow: bool,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let (console, client) = (&cx.console, cx.connect().await?);
    if args.workflow {
        definition::print(console, client.workflow(&args.run).await?, cx.json);
        return Ok(());
    }
    let (run, mut jobs) = client.run_with_jobs(&args.run).await?;
    let is_on_host = |job: &Job| args.host.as_ref().is_none_or(|host| is_on(job, host));
    if let Some(host) = args.host.as_ref().filter(|_| !jobs.iter().any(is_on_host)) {
        let why = if run.left_out_hosts.contains(host) { ", which was left out for being offline" } else { "" };
        return Err(Failure::new(Kind::NotFound, format_args!("run {} has no job on host {host}{why}", run.id)));
    }
    if !cx.json {
        describe(console, &run, &jobs);
    }
    jobs.retain(|job| is_on_host(job) && (!args.failed || job.has_failed()));
    if cx.json {
        return json::print_run(console, &client, &run, &jobs).await;
    }
    if args.group {
        return group::print(console, &client, &jobs).await;
    }
    let on_terminal = console.is_terminal(Stream::Stdout);
    let table = jobs::table(&jobs, !args.no_fold, on_terminal);
    table.print(console, if args.failed { "no such job has failed" } else { "it has no jobs" });
    if on_terminal {
        console.note(Tone::Dim, format_args!("for the output: leasehand logs {}", run.id));
    }
    Ok(())
}

/// Whether a job is for this host, or was executed by it.
pub fn is_on(job: &Job, host: &HostName) -> bool {
    job.host.as_ref() == Some(host) || job.attempts.iter().any(|attempt| attempt.host == *host)
}

fn describe(console: &Console, run: &Run, jobs: &[Job]) {
    let ignored = Vec::from_iter(jobs.iter().filter(|job| job.ignored).map(|job| (job.state, 1)));
    console.painted(Stream::Stdout, &summary::headline_ignoring(console, Stream::Stdout, run, &ignored));
    console.say(format_args!("name:       {}", run.name));
    console.say(format_args!("target:     {} ({})", run.target, words::count(run.hosts, "host")));
    if !run.step_targets.is_empty() {
        console.say(format_args!("steps on:   {}", run.step_targets.join("; ")));
    }
    if let Some(hosts) = summary::left_out(run) {
        console.say(format_args!("left out:   {hosts} (offline at submission)"));
    }
    let (at, ago) = (run.submitted_at, words::relative(run.submitted_at));
    console.say(format_args!("submitted:  {at} ({ago}) {}", words::submitter(run)));
    if let Some(runbook) = words::runbook_of(run) {
        console.say(format_args!("runbook:    {runbook}"));
    }
    if let Some(owner) = &run.owner {
        console.say(format_args!("owner:      {owner}"));
    }
    for approval in &run.approvals {
        console.say(format_args!("approval:   {}", words::approval(approval)));
    }
    for (relation, other) in words::origins(run) {
        console.say(format_args!("{:12}run {other}", format!("{relation}:")));
    }
    if let Some(wait) = &run.waiting_for {
        console.say(format_args!("waits for:  {}", wait.text));
    }
    let mut rolled_back = RolledBack::default();
    jobs.iter().filter(|job| job.state.is_final()).for_each(|job| rolled_back.add(job));
    for (tone, line) in rolled_back.lines(run) {
        console.painted(Stream::Stdout, &console.paint(Stream::Stdout, tone, line));
    }
    console.say("");
    if !run.stages.is_empty() {
        stage_table(run).print(console, "");
        console.say("");
    }
}

fn stage_table(run: &Run) -> Table {
    let mut table = Table::new(&["STAGE", "STATE", "NEEDS", "HOSTS", "BATCHES", "TIME", "JOBS", "DETAIL"]);
    for stage in &run.stages {
        let detail = json::given(&stage.reason).map(str::to_owned).into_iter().chain(rollback::brief(stage));
        table.row([
            Cell::plain(&stage.id),
            Cell::state(stage.state),
            Cell::plain(stage.needs.join(",")),
            Cell::plain(stage.hosts),
            Cell::plain(stage.batches),
            Cell::optional(stages::time_spent(stage)),
            Cell::plain(words::tally(&stage.counts)),
            Cell::plain(Vec::from_iter(detail).join("; ")),
        ]);
    }
    table
}
