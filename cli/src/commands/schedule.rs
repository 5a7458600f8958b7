//! `leasehand schedule`: adds, shows, runs and changes workflows that run by the clock.

use std::path::PathBuf;

use clap::ValueHint;
use jiff::tz::TimeZone;
use leasehand_client::files::load_schedule;
use leasehand_client::{Change, Schedule, ScheduleStatus, Timestamp};
use leasehand_model::syntax::cadence::dialect::as_written;
use leasehand_model::syntax::format_duration;
use serde_json::json;

use super::run::start::Start;
use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::follow::View;
use crate::trigger::State;
use crate::{definition, json, trigger, words};

const EXAMPLES: &str = "\
Examples:
  leasehand schedule add inventory.yaml --plan
  leasehand schedule add inventory.yaml
  leasehand schedule run inventory

A schedule file:
  name: inventory
  cron: \"*/5 * * * *\"        # or `every: 30s`
  timezone: Europe/Berlin
  overlap: skip              # or queue, allow
  workflow:
    hosts: role=db
    steps:
      - run: [/usr/local/bin/inventory]";

/// Add, list, show, run, pause, resume or remove schedules
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Add a schedule from a file, or replace the one of its name
    #[command(after_help = EXAMPLES)]
    Add {
        /// The schedule's YAML file
        #[arg(value_hint = ValueHint::FilePath)]
        file: PathBuf,
        /// Check it and show its next ticks; add nothing
        #[arg(long)]
        plan: bool,
    },
    /// List schedules, with their last results and any problems
    #[command(after_help = "Examples:\n  leasehand schedule list")]
    List,
    /// Show a schedule whole, with its last result and its next ticks
    #[command(after_help = "Examples:\n  leasehand schedule show inventory")]
    Show(Named),
    /// Start a schedule's run now, and follow it
    #[command(
        after_help = "Examples:\n  leasehand schedule run inventory\n  leasehand schedule run inventory --detach"
    )]
    Run {
        /// The schedule's name
        name: String,
        /// Print only the run's id, and return
        #[arg(long, conflicts_with_all = ["group", "json_lines", "poll"])]
        detach: bool,
        #[command(flatten)]
        view: View,
    },
    /// Stop a schedule's ticks
    #[command(after_help = "Examples:\n  leasehand schedule pause inventory")]
    Pause(Named),
    /// Let a paused schedule tick again, from now
    #[command(after_help = "Examples:\n  leasehand schedule resume inventory")]
    Resume(Named),
    /// Forget a schedule; its live runs go on
    #[command(after_help = "Examples:\n  leasehand schedule remove inventory")]
    Remove(Named),
}

#[derive(clap::Args)]
struct Named {
    /// The schedule's name
    name: String,
}

impl Args {
    /// How it prints a run, if it follows one.
    pub fn view(&self) -> Option<&View> {
        if let Verb::Run { view, .. } = &self.verb { Some(view) } else { None }
    }
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    match args.verb {
        Verb::Add { file, plan } => {
            let (draft, client) = (load_schedule(&file)?, cx.connect().await?);
            let status = if plan {
                client.plan_schedule(draft.preview()).await?
            } else {
                client.put_schedule(client.freeze(draft).await?).await?
            };
            show(cx, &status);
            trigger::warn_of_expiry(cx, status.owner(), status.expires_at);
            cx.console.note(Tone::Dim, if plan { "a plan; nothing was added" } else { "the schedule is saved" });
        }
        Verb::List => cx.list(&cx.connect().await?.schedules().await?, json::schedule, table, "no schedules"),
        Verb::Show(Named { name }) => {
            let status = cx.connect().await?.schedule(&name).await?;
            show(cx, &status);
            if !cx.json {
                trigger::show_definition(&cx.console, definition::schedule(status.schedule));
            }
        }
        Verb::Run { name, detach, view } => {
            let mut start = Start::new(cx)?;
            let client = start.prepare(cx.connect()).await?;
            let submitted = start.submit(client.run_schedule(&name)).await?;
            return start.follow_or_detach(&client, &submitted, (!detach).then_some(&view), None).await;
        }
        Verb::Pause(Named { name }) => change(cx, &name, Change::Pause, "paused").await?,
        Verb::Resume(Named { name }) => change(cx, &name, Change::Resume, "resumed").await?,
        Verb::Remove(Named { name }) => change(cx, &name, Change::Remove, "removed").await?,
    }
    Ok(Code::Success)
}

async fn change(cx: &Context, name: &str, change: Change, done: &str) -> Result<(), Failure> {
    cx.connect().await?.change_schedule(name, change).await?;
    cx.answer(&json!({"name": name, "change": change}), format_args!("{done} schedule {name}"));
    Ok(())
}

fn table(schedules: &[ScheduleStatus]) -> Table {
    let mut table = Table::new(&[
        "NAME", "STATE", "WHEN", "NEXT", "LIVE", "SKIPPED", "MISSED", "LAST", "RESULT", "SUCCESS", "OWNER", "PROBLEM",
    ]);
    for status in schedules {
        table.row([
            Cell::plain(&status.schedule.name),
            state(status).cell(),
            Cell::plain(when(&status.schedule)),
            Cell::optional(status.next.first().filter(|_| !status.paused).map(|tick| words::relative(*tick))),
            Cell::plain(status.live_runs),
            Cell::plain(status.skipped),
            Cell::plain(status.missed),
            Cell::optional(status.last_run),
            status.last_state.map_or(Cell::plain(""), Cell::state),
            Cell::plain(last_success(status)),
            Cell::plain(status.owner()),
            Cell::toned(Tone::Bad, status.problem.as_deref().unwrap_or_default()),
        ]);
    }
    table
}

fn show(cx: &Context, status: &ScheduleStatus) {
    let (console, schedule) = (&cx.console, &status.schedule);
    trigger::warn(console, &[schedule.warnings(), trigger::exception_warnings(&status.lapsed_exceptions)].concat());
    if cx.json {
        let mut view = json::schedule(status);
        view["definition"] = definition::schedule_json(schedule.clone());
        return json::print(console, &view);
    }
    let timeout = match trigger::timeout(schedule.timeout, &schedule.workflow) {
        Some(limit) if schedule.timeout.is_none() && !schedule.runbook.is_empty() => {
            format!("the runbook's, or else {}", format_duration(limit))
        }
        limit => limit.map_or_else(|| "none".into(), format_duration),
    };
    let ticks = format!("{} skipped, {} missed", status.skipped, status.missed);
    let mut lines = vec![
        ("schedule:", trigger::headline(&schedule.name, state(status), &status.author)),
        ("problem:", status.problem.clone().unwrap_or_default()),
        ("owner:", trigger::owner(status.owner(), status.expires_at)),
        ("when:", when(schedule)),
        ("runs:", trigger::work(&schedule.runbook, &schedule.workflow)),
        ("overlap:", schedule.overlap.to_string()),
        ("timeout:", timeout),
        ("last run:", status.last_run.map(|run| format!("{run} ({} live)", status.live_runs)).unwrap_or_default()),
        ("result:", status.last_state.map(|state| state.to_string()).unwrap_or_default()),
        ("success:", last_success(status)),
        ("ticks:", if status.skipped + status.missed > 0 { ticks } else { String::new() }),
    ];
    for (index, tick) in status.next.iter().enumerate() {
        let text = format!("{} ({})", local(*tick, &schedule.timezone), words::relative(*tick));
        lines.push((if index == 0 { "next:" } else { "" }, text));
    }
    trigger::describe(console, &lines);
}

fn state(status: &ScheduleStatus) -> State {
    State::of(status.paused, status.problem.is_some())
}

fn last_success(status: &ScheduleStatus) -> String {
    // The first release kept no results, so nothing is known of a schedule whose last run it made.
    let has_no_success = status.last_state.is_some() || status.last_run.is_none();
    status.last_success_at.map_or_else(|| if has_no_success { "never" } else { "" }.to_owned(), words::relative)
}

fn when(schedule: &Schedule) -> String {
    match (schedule.every, schedule.timezone.as_str()) {
        (Some(period), _) => format!("every {}", format_duration(period)),
        (None, "") => format!("{} UTC", as_written(&schedule.cron)),
        (None, zone) => format!("{} {zone}", as_written(&schedule.cron)),
    }
}

/// A tick as the schedule's own clock shows it, which is how its author can check it.
fn local(tick: Timestamp, zone: &str) -> String {
    let Ok(time) = jiff::Timestamp::from_millisecond(tick.0) else { return tick.to_string() };
    time.to_zoned_datetime(TimeZone::get(zone).unwrap_or(TimeZone::UTC)).strftime("%a %Y-%m-%d %H:%M:%S %Z").to_string()
}
