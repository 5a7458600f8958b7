//! `leasehand notifier`: adds, shows, tests and removes what sends events to webhooks, Slack, PagerDuty and mail.

use std::path::PathBuf;

use clap::ValueHint;
use leasehand_client::files::load_notifier;
use leasehand_client::{Notification, NotificationState, Notifier, NotifierStatus};
use serde_json::{Value, json};

use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::json::given;
use crate::{json, trigger, words};

const EXAMPLES: &str = "\
Examples:
  leasehand secret set slack-url < url.txt
  leasehand notifier add failures.yaml
  leasehand notifier test failures

A notifier file:
  name: failures
  match: [run/*/finished, schedule/*/skipped, host/*/offline]
  when: event.data.state | default('') != 'succeeded'
  slack: {url_secret: slack-url}     # or webhook, pagerduty or email";

/// Add, list, show, test or remove notifiers
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Add a notifier from a file, or replace the one of its name
    #[command(after_help = EXAMPLES)]
    Add {
        /// The notifier's YAML file
        #[arg(value_hint = ValueHint::FilePath)]
        file: PathBuf,
    },
    /// List notifiers, with their backlogs
    #[command(after_help = "Examples:\n  leasehand notifier list")]
    List,
    /// Show a notifier's definition and its latest deliveries
    #[command(after_help = "Examples:\n  leasehand notifier show failures")]
    Show(Named),
    /// Send a sample message, and exit with 1 if the receiver does not take it
    #[command(after_help = "Examples:\n  leasehand notifier test failures")]
    Test(Named),
    /// Forget a notifier and its backlog
    #[command(after_help = "Examples:\n  leasehand notifier remove failures")]
    Remove(Named),
}

#[derive(clap::Args)]
struct Named {
    /// The notifier's name
    name: String,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    match args.verb {
        Verb::Add { file } => {
            let notifier = load_notifier(&file)?;
            let status = cx.connect().await?.put_notifier(notifier).await?;
            show(cx, &status);
            let name = &status.notifier.name;
            cx.console
                .note(Tone::Dim, format_args!("the notifier is saved; `leasehand notifier test {name}` tries it"));
        }
        Verb::List => cx.list(&cx.connect().await?.notifiers().await?, status_json, table, "no notifiers"),
        Verb::Show(Named { name }) => show(cx, &cx.connect().await?.notifier(&name).await?),
        Verb::Test(Named { name }) => {
            let sent = cx.connect().await?.test_notifier(&name).await?;
            let is_delivered = sent.state == NotificationState::Delivered;
            let verdict = if is_delivered { "delivered" } else { "not delivered" };
            cx.answer(&notification_json(&sent), format_args!("{verdict}: {}", sent.detail));
            return Ok(if is_delivered { Code::Success } else { Code::Failed });
        }
        Verb::Remove(Named { name }) => {
            cx.connect().await?.remove_notifier(&name).await?;
            cx.answer(&json!({"name": name, "change": "remove"}), format_args!("removed notifier {name}"));
        }
    }
    Ok(Code::Success)
}

/// The definition under the keys of its file. Reading that file gives the same notifier, but for `from_config`.
pub fn to_json(notifier: &Notifier) -> Value {
    notifier.to_json()
}

fn table(notifiers: &[NotifierStatus]) -> Table {
    let mut table = Table::new(&["NAME", "STATE", "RECEIVER", "MATCH", "BACKLOG", "DELIVERED", "GIVEN UP", "LAST"]);
    for status in notifiers {
        let Notifier { name, receiver, tags, .. } = &status.notifier;
        table.row([
            Cell::plain(name),
            Cell::toned(if status.failing_since.is_some() { Tone::Bad } else { Tone::Good }, state(status)),
            Cell::plain(receiver.kind()),
            Cell::plain(words::some_of(tags, 2, tags.len())),
            Cell::plain(format!("{}{}", status.backlog, if status.backlog_capped { "+" } else { "" })),
            Cell::plain(status.delivered),
            Cell::toned(if status.given_up > 0 { Tone::Bad } else { Tone::Plain }, status.given_up),
            Cell::optional(status.last_delivered_at.map(words::relative)),
        ]);
    }
    table
}

fn show(cx: &Context, status: &NotifierStatus) {
    let (console, notifier) = (&cx.console, &status.notifier);
    trigger::warn(console, &leasehand_model::notify::warnings(notifier));
    if cx.json {
        return json::print(console, &status_json(status));
    }
    let by = format!("by {}{}", status.author, if notifier.from_config { " with `config apply`" } else { "" });
    let mut lines = vec![("notifier:".to_owned(), format!("{} ({}, {by})", notifier.name, state(status)))];
    let definition = to_json(notifier);
    for key in [
        "description",
        "match",
        "from",
        "when",
        notifier.receiver.kind(),
        "output",
        "give_up_after",
        "dashboard",
        "proxy",
        "ca",
    ] {
        describe(key, &definition[key], &mut lines);
    }
    let at_least = if status.backlog_capped { "at least " } else { "" };
    let counted = |count: u64, noun| (count > 0).then(|| words::count(count, noun));
    let progress = [
        ("backlog:", Some(format!("{at_least}{}", words::count(status.backlog, "event")))),
        ("delivered:", Some(words::count(status.delivered, "event"))),
        ("given up:", counted(status.given_up, "event")),
        ("open alerts:", counted(status.open_alerts.into(), "alert")),
        ("failing since:", status.failing_since.map(words::relative)),
        ("next try:", status.retry_at.map(words::relative)),
        ("last error:", Some(status.last_error.clone())),
    ];
    let lines = lines.iter().map(|(label, text)| (label.as_str(), text.clone()));
    let progress = progress.map(|(label, text)| (label, text.unwrap_or_default()));
    trigger::describe(console, &Vec::from_iter(lines.chain(progress)));
    if !status.deliveries.is_empty() {
        console.say("");
        deliveries(&status.deliveries).print(console, "");
    }
}

/// Adds a part of the definition, with a line for each key and for each line of a text.
fn describe(key: &str, value: &Value, lines: &mut Vec<(String, String)>) {
    let text = match value {
        Value::Null => return,
        Value::Object(entries) => {
            return entries.iter().for_each(|(inner, value)| describe(&format!("{key}.{inner}"), value, lines));
        }
        Value::Array(items) => Vec::from_iter(items.iter().filter_map(Value::as_str)).join(", "),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let labels = [format!("{key}:")].into_iter().chain(std::iter::repeat(String::new()));
    lines.extend(labels.zip(text.lines().map(str::to_owned)));
}

fn deliveries(entries: &[Notification]) -> Table {
    let mut table = Table::new(&["WHEN", "STATE", "EVENTS", "FIRST", "LAST", "TRIES", "DETAIL"]);
    for entry in entries {
        let tone = if entry.state == NotificationState::Delivered { Tone::Good } else { Tone::Bad };
        table.row([
            Cell::plain(words::relative(entry.time)),
            Cell::toned(tone, entry.state),
            Cell::optional(Some(entry.events).filter(|count| *count > 0)),
            Cell::plain(entry.first_event),
            Cell::plain(entry.last_event),
            Cell::optional(Some(entry.attempts).filter(|count| *count > 0)),
            Cell::plain(&entry.detail),
        ]);
    }
    table
}

fn state(status: &NotifierStatus) -> &'static str {
    if status.failing_since.is_some() { "failing" } else { "active" }
}

pub fn status_json(status: &NotifierStatus) -> Value {
    let notifier = &status.notifier;
    json!({
        "name": notifier.name, "receiver": notifier.receiver.kind(), "match": notifier.tags,
        "when": given(&notifier.when), "definition": to_json(notifier), "from_config": notifier.from_config,
        "author": status.author, "state": state(status), "cursor": status.cursor, "backlog": status.backlog,
        "backlog_capped": status.backlog_capped, "oldest": status.oldest, "delivered": status.delivered,
        "given_up": status.given_up, "failed_attempts": status.failed_attempts, "failing_since": status.failing_since,
        "retry_at": status.retry_at, "last_error": given(&status.last_error),
        "last_delivered_at": status.last_delivered_at, "open_alerts": status.open_alerts,
        "deliveries": Value::from_iter(status.deliveries.iter().map(notification_json)),
        "warnings": leasehand_model::notify::warnings(notifier),
    })
}

fn notification_json(entry: &Notification) -> Value {
    json!({
        "id": given(&entry.id), "time": entry.time, "state": entry.state, "first_event": entry.first_event,
        "last_event": entry.last_event, "events": entry.events, "attempts": entry.attempts, "detail": entry.detail,
    })
}
