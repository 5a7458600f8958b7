//! `leasehand audit`: who did what, where and when, and what was denied.

use std::collections::VecDeque;
use std::time::Duration;

use leasehand_client::{Event, EventKind, Timestamp};
use leasehand_model::syntax::{format_size, parse_duration};
use serde::Serialize;
use serde_json::Value;

use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::Failure;
use crate::{json, words};

const EXAMPLES: &str = "\
Examples:
  leasehand audit --user ann --since 24h
  leasehand audit --denied --json";

/// List who did what, where and when, denials included; for admins
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only what this user did, or their rules and schedules
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only what happened within this time
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Only denials
    #[arg(long)]
    denied: bool,
    /// Begin after the event with this number
    #[arg(long, value_name = "SEQ", default_value_t = 0)]
    after: u64,
    /// The latest so many
    #[arg(long, value_name = "N", default_value_t = 1_000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    limit: u32,
}

#[derive(Serialize)]
struct Entry {
    seq: u64,
    time: Timestamp,
    source: String,
    /// The user behind it, who for a rule or a schedule is its author.
    user: Option<String>,
    action: String,
    /// The hosts or the thing acted on, or for a denial the caller's address.
    r#where: String,
    detail: String,
    denied: bool,
    data: Value,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let (mut events, mut entries, mut earlier) = (cx.connect().await?.audit(args.after, false), VecDeque::new(), 0);
    if let Some(since) = args.since {
        events = events.since(Timestamp(words::now().0.saturating_sub_unsigned(json::millis(since))));
    }
    let is_user =
        |user: &Option<String>, wanted: &str| user.as_ref().is_some_and(|user| user.eq_ignore_ascii_case(wanted));
    while let Some(entry) = events.next().await.transpose()?.map(entry) {
        if (entry.denied || !args.denied) && args.user.as_ref().is_none_or(|wanted| is_user(&entry.user, wanted.trim()))
        {
            entries.push_back(entry);
        }
        if entries.len() > args.limit as usize {
            entries.pop_front();
            earlier += 1;
        }
    }
    if earlier > 0 {
        cx.console.note(Tone::Warning, format_args!("[{earlier} earlier ones are left out; raise --limit]"));
    }
    if cx.json {
        json::print(&cx.console, &entries);
        return Ok(());
    }
    let mut table = Table::new(&["TIME", "WHO", "ACTION", "WHERE", "DETAIL"]);
    for Entry { time, source, user, action, r#where, detail, denied, .. } in entries {
        let who = match user {
            Some(user) if source.starts_with("user/") => user,
            Some(author) => format!("{source} ({author})"),
            None => source,
        };
        let action = Cell::toned(if denied { Tone::Warning } else { Tone::Plain }, action);
        table.row([Cell::plain(time), Cell::plain(who), action, Cell::plain(r#where), Cell::plain(detail)]);
    }
    table.print(&cx.console, "nothing on record");
    Ok(())
}

fn entry(event: Event) -> Entry {
    let data: Value = serde_json::from_str(&event.data).unwrap_or_default();
    let text = |key: &str| data[key].as_str().unwrap_or_default().to_owned();
    let denied = event.kind == EventKind::AuditDenied;
    let subject = event.tag.split('/').nth(1).unwrap_or_default().to_owned();
    let (r#where, detail) = match (&event.run, event.kind) {
        (Some(run), _) => (
            [std::slice::from_ref(&run.target), &run.step_targets].concat().join("; "),
            format!("run {}: {}", run.id, run.name),
        ),
        (_, EventKind::AuditDenied) => {
            (format!("from {}", text("from")), format!("{}: {}", text("call"), text("reason")))
        }
        (_, EventKind::Emitted) => (event.tag.clone(), String::new()),
        (_, EventKind::AuditBackup) => Default::default(),
        (_, EventKind::AuditOutputDeleted) => {
            (format!("run {}", text("run")), format_size(data["bytes"].as_u64().unwrap_or_default()))
        }
        _ => (subject, event.data.clone()),
    };
    let author = event.run.as_ref().map(|run| run.user.as_str());
    let user = event.source.strip_prefix("user/").or(author).map(str::to_owned);
    let action = event.kind.as_str().trim_start_matches("audit/").to_owned();
    Entry { seq: event.seq, time: event.time, source: event.source, user, action, r#where, detail, denied, data }
}
