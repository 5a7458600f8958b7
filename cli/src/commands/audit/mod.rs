//! `leasehand audit`: who did what, where and when, and what was denied.

mod entry;

use std::collections::VecDeque;
use std::time::Duration;

use leasehand_client::{Client, Event, EventReader, Timestamp};
use leasehand_model::syntax::parse_duration;

pub use self::entry::Entry;
use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::Failure;
use crate::{json, words};

const EXAMPLES: &str = "\
Examples:
  leasehand audit --user ann --since 24h
  leasehand audit --denied --json
  leasehand audit --follow --after 1200 --json";

/// The trail can be a year long, and the latest entries are usually near its end. So these spans are tried before all of it.
const RECENT: [Duration; 2] = [Duration::from_secs(86_400), Duration::from_secs(30 * 86_400)];

/// List who did what, where and when, denials included; for admins
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only what this user did, or their rules and schedules, or what was done with their rights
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
    /// Print every entry on a line of its own, and wait for new ones at the end
    #[arg(long, short, conflicts_with = "limit")]
    follow: bool,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let client = cx.connect().await?;
    if args.follow {
        return follow(cx, &client, &args).await;
    }
    let (entries, has_earlier) = latest(&client, &args).await?;
    if has_earlier {
        cx.console.note(Tone::Warning, "[earlier ones are left out; raise --limit]");
    }
    if cx.json {
        json::print(&cx.console, &entries);
        return Ok(());
    }
    let mut table = Table::new(&["TIME", "WHO", "ACTION", "WHERE", "DETAIL"]);
    for entry in entries {
        let who = Cell::plain(entry.who());
        let action = Cell::toned(if entry.denied { Tone::Warning } else { Tone::Plain }, entry.action);
        table.row([Cell::plain(entry.time), who, action, Cell::plain(entry.r#where), Cell::plain(entry.detail)]);
    }
    table.print(&cx.console, "nothing on record");
    Ok(())
}

/// The latest entries, and whether there are more before them, for the dashboard.
pub async fn search(
    client: &Client,
    user: Option<String>,
    denied: bool,
    since: Option<Duration>,
    limit: u32,
) -> Result<(VecDeque<Entry>, bool), Failure> {
    latest(client, &Args { user, since, denied, after: 0, limit, follow: false }).await
}

/// The last `--limit` entries, and whether there are more before them.
async fn latest(client: &Client, args: &Args) -> Result<(VecDeque<Entry>, bool), Failure> {
    let shorter = RECENT.into_iter().filter(|span| args.since.is_none_or(|since| *span < since));
    let mut entries = VecDeque::new();
    for span in shorter.map(Some).chain([args.since]) {
        let (mut events, mut has_earlier) = (args.read(client, span), false);
        entries.clear();
        while let Some(event) = events.next().await.transpose()? {
            entries.extend(args.entry(event));
            if entries.len() > args.limit as usize {
                entries.pop_front();
                has_earlier = true;
            }
        }
        if has_earlier {
            return Ok((entries, true));
        }
    }
    Ok((entries, false))
}

async fn follow(cx: &Context, client: &Client, args: &Args) -> Result<(), Failure> {
    let (console, mut events) = (&cx.console, args.read(client, args.since));
    loop {
        let next = console.flush_while_waiting(async || events.next().await).await?;
        let Some(event) = next.transpose()? else { return Ok(()) };
        match args.entry(event) {
            Some(entry) if cx.json => json::print(console, &entry),
            Some(entry) => {
                let Entry { time, action, r#where, detail, .. } = &entry;
                console.say(format_args!("{time}  {}  {action}  {where}  {detail}", entry.who()));
            }
            None => {}
        }
        console.make_room().await?;
    }
}

impl Args {
    fn read(&self, client: &Client, span: Option<Duration>) -> EventReader {
        let events = client.audit(self.after, self.follow);
        match span {
            Some(span) => events.since(Timestamp(words::now().0.saturating_sub_unsigned(json::millis(span)))),
            None => events,
        }
    }

    /// None if the filters leave it out.
    fn entry(&self, event: Event) -> Option<Entry> {
        let entry = Entry::from(event);
        let is_theirs = |wanted: &String| {
            entry.user.iter().chain(&entry.owner).any(|user| user.eq_ignore_ascii_case(wanted.trim()))
        };
        ((entry.denied || !self.denied) && self.user.as_ref().is_none_or(is_theirs)).then_some(entry)
    }
}
