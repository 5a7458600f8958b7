//! `leasehand rule test`: shows what an event would start, and runs nothing.

use std::path::Path;

use leasehand_client::files::load_rule;
use leasehand_client::{Client, Event, Reaction};

use crate::commands::emit::read_data;
use crate::console::{Console, Tone};
use crate::context::Context;
use crate::exit::{Code, Failure, Kind};
use crate::{json, trigger, words};

const EXAMPLES: &str = "\
Examples:
  leasehand rule test syslog.yaml --tag napalm/syslog/junos --data @sample.json
  leasehand rule test record-syslog --event 1200
  leasehand rule test disk/full --source host/db-1

It exits 1 if a rule wants the event and could not make its run.";

/// Show what an event would start; run nothing
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A rule's file, or the name of a stored one [default: every stored rule]
    #[arg(value_name = "FILE|NAME")]
    rule: Option<String>,
    /// The event's tag; the same as --tag
    #[arg(value_name = "TAG", conflicts_with_all = ["tag", "event"])]
    bare_tag: Option<String>,
    /// The event's tag
    #[arg(long)]
    tag: Option<String>,
    /// The event's data: JSON text, a file of it, or - for standard input [default: {}]
    #[arg(long, value_name = "JSON|@FILE|-", allow_hyphen_values = true)]
    data: Option<String>,
    /// The event's source, such as webhook or host/db-1 [default: you]
    #[arg(long)]
    source: Option<String>,
    /// Take the event with this number from the log
    #[arg(long, value_name = "SEQ", conflicts_with_all = ["tag", "data", "source"])]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    event: Option<u64>,
}

pub async fn run(cx: &Context, args: Args) -> Result<Code, Failure> {
    let (rule, tag) = match (args.rule, args.tag.or(args.bare_tag), args.event) {
        (Some(tag), None, None) if !is_file(&tag) => (None, tag),
        (_, None, None) => return Err(Failure::new(Kind::Usage, "describe an event with --tag TAG, or --event SEQ")),
        (rule, tag, _) => (rule, tag.unwrap_or_default()),
    };
    let data = read_data(args.data).await?;
    let (rule, client) = match rule {
        Some(file) if is_file(&file) || file.contains('/') => (Some(load_rule(&file)?.preview()), cx.connect().await?),
        Some(name) => {
            let client = cx.connect().await?;
            (Some(client.rule(&name).await?.rule), client)
        }
        None => (None, cx.connect().await?),
    };
    rule.iter().for_each(|rule| trigger::warn(&cx.console, &rule.warnings()));
    let event = match args.event {
        Some(seq) => logged(&client, seq).await?,
        None => {
            let mut event = Event::default();
            event.tag = tag;
            event.data = data;
            event.source = args.source.unwrap_or_default();
            event.time = words::now();
            event
        }
    };
    let reactions = client.test_rules(rule, event).await?;
    if cx.json {
        json::print_list(&cx.console, &reactions, json::reaction);
    } else {
        reactions.iter().for_each(|reaction| show(&cx.console, reaction));
        cx.console.note(Tone::Dim, if reactions.is_empty() { "there are no rules" } else { "a test; nothing ran" });
    }
    Ok(if reactions.iter().any(|reaction| reaction.failed) { Code::Failed } else { Code::Success })
}

fn is_file(text: &str) -> bool {
    let path = Path::new(text);
    path.is_file()
        || path.extension().is_some_and(|kind| ["yaml", "yml"].iter().any(|it| kind.eq_ignore_ascii_case(it)))
}

async fn logged(client: &Client, seq: u64) -> Result<Event, Failure> {
    let found = client.events(seq - 1, "", false).next().await.transpose()?.filter(|event| event.seq == seq);
    found.ok_or_else(|| Failure::new(Kind::NotFound, format_args!("there is no event {seq}, or it is past retention")))
}

fn show(console: &Console, Reaction { rule, plan, reason, failed, .. }: &Reaction) {
    let Some(plan) = plan else {
        let verdict = if *failed { "would fail" } else { "would start nothing" };
        return console.say(format_args!("{rule} {verdict}: {reason}"));
    };
    console.say(format_args!("{rule} would start a run on {}", words::list(&plan.hosts)));
    for step in &plan.steps {
        let stage = if step.stage.is_empty() { String::new() } else { format!(" of stage {}", step.stage) };
        console.say(format_args!("  step {}{stage}: {}", step.id, step.command));
    }
}
