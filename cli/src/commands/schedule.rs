//! `leasehand schedule`: adds, shows and changes workflows that run by the clock.

use std::path::PathBuf;

use clap::ValueHint;
use jiff::tz::TimeZone;
use leasehand_client::files::load_schedule;
use leasehand_client::{Change, Schedule, ScheduleStatus, Timestamp};
use leasehand_model::syntax::cadence::dialect::as_written;
use leasehand_model::syntax::format_duration;
use serde_json::json;

use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::Failure;
use crate::{json, trigger, words};

const EXAMPLES: &str = "\
Examples:
  leasehand schedule add inventory.yaml --plan
  leasehand schedule add inventory.yaml

A schedule file:
  name: inventory
  cron: \"*/5 * * * *\"        # or `every: 30s`
  timezone: Europe/Berlin
  overlap: skip              # or queue, allow
  workflow:
    hosts: role=db
    steps:
      - run: [/usr/local/bin/inventory]";

/// Add, list, show, pause, resume or remove schedules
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
    /// List schedules
    #[command(after_help = "Examples:\n  leasehand schedule list")]
    List,
    /// Show a schedule and its next ticks
    #[command(after_help = "Examples:\n  leasehand schedule show inventory")]
    Show(Named),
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

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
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
        Verb::Show(Named { name }) => show(cx, &cx.connect().await?.schedule(&name).await?),
        Verb::Pause(Named { name }) => change(cx, &name, Change::Pause, "paused").await?,
        Verb::Resume(Named { name }) => change(cx, &name, Change::Resume, "resumed").await?,
        Verb::Remove(Named { name }) => change(cx, &name, Change::Remove, "removed").await?,
    }
    Ok(())
}

async fn change(cx: &Context, name: &str, change: Change, done: &str) -> Result<(), Failure> {
    cx.connect().await?.change_schedule(name, change).await?;
    cx.answer(&json!({"name": name, "change": change}), format_args!("{done} schedule {name}"));
    Ok(())
}

fn table(schedules: &[ScheduleStatus]) -> Table {
    let mut table = Table::new(&["NAME", "STATE", "WHEN", "NEXT", "LIVE", "SKIPPED", "MISSED", "LAST"]);
    for status in schedules {
        table.row([
            Cell::plain(&status.schedule.name),
            trigger::state_cell(status.paused),
            Cell::plain(when(&status.schedule)),
            Cell::optional(status.next.first().filter(|_| !status.paused).map(|tick| words::relative(*tick))),
            Cell::plain(status.live_runs),
            Cell::plain(status.skipped),
            Cell::plain(status.missed),
            Cell::optional(status.last_run),
        ]);
    }
    table
}

fn show(cx: &Context, status: &ScheduleStatus) {
    let (console, schedule) = (&cx.console, &status.schedule);
    trigger::warn(console, &schedule.warnings());
    if cx.json {
        return json::print(console, &json::schedule(status));
    }
    let timeout = trigger::timeout(schedule.timeout, &schedule.workflow);
    let ticks = format!("{} skipped, {} missed", status.skipped, status.missed);
    let mut lines = vec![
        ("schedule:", trigger::headline(&schedule.name, status.paused, &status.author)),
        ("when:", when(schedule)),
        ("runs:", trigger::work(&schedule.workflow)),
        ("overlap:", schedule.overlap.to_string()),
        ("timeout:", timeout.map_or_else(|| "none".into(), format_duration)),
        ("last run:", status.last_run.map(|run| format!("{run} ({} live)", status.live_runs)).unwrap_or_default()),
        ("ticks:", if status.skipped + status.missed > 0 { ticks } else { String::new() }),
    ];
    for (index, tick) in status.next.iter().enumerate() {
        let text = format!("{} ({})", local(*tick, &schedule.timezone), words::relative(*tick));
        lines.push((if index == 0 { "next:" } else { "" }, text));
    }
    trigger::describe(console, &lines);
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
