//! `leasehand rule`: adds, shows and changes workflows that run for events.

mod trial;

use std::path::PathBuf;

use clap::ValueHint;
use leasehand_client::files::load_rule;
use leasehand_client::{Change, RuleStatus};
use leasehand_model::limits::DEFAULT_RULE_CONCURRENCY;
use serde_json::json;

use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::trigger::State;
use crate::{definition, json, trigger, words};

const EXAMPLES: &str = "\
Examples:
  leasehand rule test syslog.yaml --tag napalm/syslog/junos --data @sample.json
  leasehand rule add syslog.yaml
  leasehand rule show record-syslog

A rule file:
  name: record-syslog
  match: napalm/syslog/**      # * is one segment of the tag, ** any number
  concurrency: 8               # further events wait their turn, as they do with `rate: 10/1m`
  workflow:
    hosts: db-1
    steps:
      - run: [/usr/local/bin/record, \"{{ event.data.host }}\"]";

/// Add, list, show, pause, resume, remove or test rules
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Add a rule from a file, or replace the one of its name
    #[command(after_help = EXAMPLES)]
    Add {
        /// The rule's YAML file
        #[arg(value_hint = ValueHint::FilePath)]
        file: PathBuf,
    },
    /// List rules, with their backlogs
    #[command(after_help = "Examples:\n  leasehand rule list")]
    List,
    /// Show a rule whole, with its backlog and its latest failure
    #[command(after_help = "Examples:\n  leasehand rule show record-syslog")]
    Show(Named),
    /// Start no runs; events wait for the rule
    #[command(after_help = "Examples:\n  leasehand rule pause record-syslog")]
    Pause(Named),
    /// Let a paused rule go on from where it stopped
    #[command(after_help = "Examples:\n  leasehand rule resume record-syslog")]
    Resume(Named),
    /// Forget a rule and its backlog; its live runs go on
    #[command(after_help = "Examples:\n  leasehand rule remove record-syslog")]
    Remove(Named),
    Test(trial::Args),
}

#[derive(clap::Args)]
struct Named {
    /// The rule's name
    name: String,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    match args.verb {
        Verb::Add { file } => {
            let (draft, client) = (load_rule(&file)?, cx.connect().await?);
            let status = client.put_rule(client.freeze(draft).await?).await?;
            show(cx, &status);
            trigger::warn_of_expiry(cx, status.owner(), status.expires_at);
            cx.console.note(Tone::Dim, "the rule is saved");
        }
        Verb::List => cx.list(&cx.connect().await?.rules().await?, json::rule, table, "no rules"),
        Verb::Show(Named { name }) => {
            let status = cx.connect().await?.rule(&name).await?;
            show(cx, &status);
            if !cx.json {
                trigger::show_definition(&cx.console, definition::rule(status.rule));
            }
        }
        Verb::Pause(Named { name }) => change(cx, &name, Change::Pause, "paused").await?,
        Verb::Resume(Named { name }) => change(cx, &name, Change::Resume, "resumed").await?,
        Verb::Remove(Named { name }) => change(cx, &name, Change::Remove, "removed").await?,
        Verb::Test(args) => return trial::run(cx, args).await,
    }
    Ok(Code::Success)
}

async fn change(cx: &Context, name: &str, change: Change, done: &str) -> Result<(), Failure> {
    cx.connect().await?.change_rule(name, change).await?;
    cx.answer(&json!({"name": name, "change": change}), format_args!("{done} rule {name}"));
    Ok(())
}

fn table(rules: &[RuleStatus]) -> Table {
    let mut table = Table::new(&["NAME", "STATE", "MATCH", "BACKLOG", "LIVE", "STARTED", "FAILED", "LAST", "OWNER"]);
    for status in rules {
        table.row([
            Cell::plain(&status.rule.name),
            state(status).cell(),
            Cell::plain(&status.rule.tag),
            Cell::plain(format!("{}{}", status.backlog, if status.backlog_capped { "+" } else { "" })),
            Cell::plain(status.live_runs),
            Cell::plain(status.started),
            Cell::toned(if status.failed > 0 { Tone::Bad } else { Tone::Plain }, status.failed),
            Cell::optional(status.last_run),
            Cell::plain(status.owner()),
        ]);
    }
    table
}

fn state(status: &RuleStatus) -> State {
    State::of(status.paused, status.problem.is_some())
}

fn show(cx: &Context, status: &RuleStatus) {
    let (console, rule) = (&cx.console, &status.rule);
    trigger::warn(console, &[rule.warnings(), trigger::exception_warnings(&status.lapsed_exceptions)].concat());
    if cx.json {
        let mut view = json::rule(status);
        view["definition"] = definition::rule_json(rule.clone());
        return json::print(console, &view);
    }
    let from = if rule.from.is_empty() { "users, system, webhooks".to_owned() } else { rule.from.join(", ") };
    let at_least = if status.backlog_capped { "at least " } else { "" };
    let failures = format!("{}; the last was {}", words::count(status.failed, "reaction"), status.last_error);
    let lines = [
        ("rule:", trigger::headline(&rule.name, state(status), &status.author)),
        ("problem:", status.problem.clone().unwrap_or_default()),
        ("owner:", trigger::owner(status.owner(), status.expires_at)),
        ("match:", rule.tag.clone()),
        ("from:", from),
        ("when:", rule.when.clone()),
        ("runs:", trigger::work(&rule.runbook, &rule.workflow)),
        ("concurrency:", rule.concurrency.unwrap_or(DEFAULT_RULE_CONCURRENCY).to_string()),
        ("rate:", rule.rate.clone()),
        ("backlog:", format!("{at_least}{} after event {}", words::count(status.backlog, "event"), status.cursor)),
        ("waiting for:", status.waiting_for.clone()),
        ("started:", format!("{} ({} live)", words::count(status.started, "run"), status.live_runs)),
        ("last run:", status.last_run.map(|run| run.to_string()).unwrap_or_default()),
        ("failed:", if status.failed > 0 { failures } else { String::new() }),
    ];
    trigger::describe(console, &lines);
}
