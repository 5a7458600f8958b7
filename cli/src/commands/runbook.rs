//! `leasehand runbook`: adds, shows and removes the stored workflows that others may start.

use std::path::PathBuf;

use clap::ValueHint;
use leasehand_client::RunbookStatus;
use leasehand_client::files::load_runbook;
use serde_json::json;

use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::Failure;
use crate::{definition, json, trigger};

const EXAMPLES: &str = "\
Examples:
  leasehand runbook add restart.yaml
  leasehand runbook show restart --version 2

A runbook file, for `leasehand start restart`:
  name: restart
  callers: [group/on-call, user/ci]    # of any role, viewers too
  approve: {by: [group/sre]}           # optional
  workflow:
    hosts: \"{{ inputs.host }}\"
    inputs:
      host: {type: host, within: role=web}
      service: {choices: [nginx, app]}
    steps:
      - run: [systemctl, restart, \"{{ inputs.service }}\"]";

/// Add, list, show or remove runbooks
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Add a runbook from a file, or a new version of the one of its name
    #[command(after_help = EXAMPLES)]
    Add {
        /// The runbook's YAML file
        #[arg(value_hint = ValueHint::FilePath)]
        file: PathBuf,
    },
    /// List runbooks, with their callers and inputs
    #[command(after_help = "Examples:\n  leasehand runbook list")]
    List,
    /// Show a runbook's whole definition, and its versions
    #[command(after_help = "Examples:\n  leasehand runbook show restart")]
    Show {
        /// The runbook's name
        name: String,
        /// An earlier version [default: the newest]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        version: Option<u32>,
    },
    /// Forget a runbook and all its versions; its live runs go on
    #[command(after_help = "Examples:\n  leasehand runbook remove restart")]
    Remove {
        /// The runbook's name
        name: String,
    },
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    match args.verb {
        Verb::Add { file } => {
            let (draft, client) = (load_runbook(&file)?, cx.connect().await?);
            let status = client.put_runbook(client.freeze(draft).await?).await?;
            let RunbookStatus { runbook, version, owner, .. } = &status;
            let text = format!("runbook {} is at version {version}, and has the rights of {owner}", runbook.name);
            cx.answer(&json::runbook(&status), text);
            trigger::warn(&cx.console, &runbook.workflow.warnings());
            trigger::warn(&cx.console, &trigger::exception_warnings(&status.lapsed_exceptions));
            trigger::warn_of_expiry(cx, owner, status.expires_at);
        }
        Verb::List => cx.list(&cx.connect().await?.runbooks().await?, json::runbook, table, "no runbooks"),
        Verb::Show { name, version: None } => show(cx, cx.connect().await?.runbook(&name).await?),
        Verb::Show { name, version: Some(version) } => {
            show(cx, cx.connect().await?.runbook_version(&name, version).await?);
        }
        Verb::Remove { name } => {
            cx.connect().await?.remove_runbook(&name).await?;
            cx.answer(&json!({"name": name, "change": "remove"}), format_args!("removed runbook {name}"));
        }
    }
    Ok(())
}

fn table(runbooks: &[RunbookStatus]) -> Table {
    let mut table = Table::new(&["NAME", "VERSION", "OWNER", "CALLERS", "APPROVERS", "INPUTS", "DESCRIPTION"]);
    for RunbookStatus { runbook, version, owner, problem, .. } in runbooks {
        let inputs = Vec::from_iter(runbook.workflow.declared_inputs.iter().map(|input| input.name.as_str()));
        table.row([
            Cell::plain(&runbook.name),
            Cell::plain(version),
            if problem.is_some() { Cell::toned(Tone::Bad, format!("{owner} (problem)")) } else { Cell::plain(owner) },
            Cell::plain(runbook.callers.join(",")),
            Cell::optional(runbook.approve.as_ref().map(|approvers| approvers.by.join(","))),
            Cell::plain(inputs.join(",")),
            Cell::optional(runbook.description.lines().next()),
        ]);
    }
    table
}

fn show(cx: &Context, status: RunbookStatus) {
    let console = &cx.console;
    trigger::warn(console, &trigger::exception_warnings(&status.lapsed_exceptions));
    if cx.json {
        return json::print(console, &json::runbook(&status));
    }
    let lines = [
        ("runbook:", format!("{}, version {}", status.runbook.name, status.version)),
        ("problem:", status.problem.clone().unwrap_or_default()),
        ("owner:", trigger::owner(&status.owner, status.expires_at)),
    ];
    trigger::describe(console, &lines);
    if let Some(newest) = status.versions.last().filter(|newest| newest.number != status.version) {
        let number = newest.number;
        console.note(Tone::Warning, format_args!("`callers`, `approve` and `owner` come from version {number}"));
    }
    console.say("");
    definition::say(console, &definition::runbook(status.runbook));
    console.say("");
    let mut versions = Table::new(&["VERSION", "ADDED", "BY"]);
    for version in status.versions.iter().rev() {
        versions.row([Cell::plain(version.number), Cell::plain(version.added_at), Cell::plain(&version.author)]);
    }
    versions.print(console, "");
}
