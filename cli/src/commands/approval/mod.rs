//! `leasehand approvals`, `approve` and `reject`: the runs that wait for this user's word.

mod changes;
mod dossier;
mod work;

use std::path::PathBuf;

use leasehand_client::{ApprovalState, Run};
use leasehand_model::syntax::parse_size;

pub use self::dossier::Dossier;
pub use self::work::Depth;
use crate::console::{Cell, Table};
use crate::context::Context;
use crate::exit::{Failure, Kind};
use crate::{json, words};

const APPROVE_EXAMPLES: &str = "\
Examples:
  leasehand approve 7k2m
  leasehand approve 7k2m --show --file conf/app.toml
  leasehand approve 7k2m --yes

It shows who asks, the inputs, hosts, commands and files, and what differs from the runbook's last approved run.
Nobody can approve a run that they started, retried or scheduled.";

/// List the runs that wait for your approval
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  leasehand approvals\n  leasehand approvals --json")]
pub struct List;

/// Show what a run would do, and approve it
#[derive(clap::Args)]
#[command(after_help = APPROVE_EXAMPLES)]
pub struct Approve {
    /// A run's id, or a unique prefix of one
    run: String,
    /// Approve it without the question
    #[arg(long, short)]
    yes: bool,
    /// Only show it, and decide nothing
    #[arg(long, conflicts_with = "yes")]
    show: bool,
    /// Also show the content of this file of a sync, by its path in the listing; repeat for more
    #[arg(long, value_name = "PATH")]
    file: Vec<PathBuf>,
    /// Show scripts, standard inputs and files of up to this size, which may be 64MiB
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = parse_size)]
    max_size: u64,
}

/// Reject a run that waits for your approval, which cancels it
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  leasehand reject 7k2m --reason 'not during the sale'")]
pub struct Reject {
    /// A run's id, or a unique prefix of one
    run: String,
    /// Why, for whoever started it and for the audit trail
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

pub async fn list(cx: &Context) -> Result<(), Failure> {
    cx.list(&cx.connect().await?.approvals().await?, json::run, table, "nothing waits for your approval");
    Ok(())
}

pub async fn approve(cx: &Context, args: Approve) -> Result<(), Failure> {
    let (console, client) = (&cx.console, cx.connect().await?);
    let review = client.review(&args.run).await?;
    let dossier = Dossier::read(&client, &review, Depth { files: &args.file, max_size: args.max_size }).await?;
    if !cx.json {
        dossier.print(console).await?;
    } else if args.show {
        json::print(console, &dossier.json(&review.run));
    }
    if args.show {
        return Ok(());
    } else if !args.yes {
        confirm(cx, &review.run, review.hosts.len()).await?;
    }
    let run = client.approve(&review).await?;
    let pending = run.approvals.iter().filter(|approval| approval.state == ApprovalState::Pending);
    let rest = String::from_iter(pending.map(|approval| format!("; it still needs {}", words::approval(approval))));
    if cx.json {
        json::print(console, &dossier.json(&run));
    } else {
        console.say(format_args!("approved run {}{rest}", run.id));
    }
    Ok(())
}

/// The question names the run again, since long work may have scrolled its head away.
async fn confirm(cx: &Context, run: &Run, hosts: usize) -> Result<(), Failure> {
    let Run { id, user, .. } = run;
    if cx.json || !cx.console.can_ask() {
        let why = if cx.json { "--json asks no question" } else { "there is no terminal to ask on" };
        let advice = "give --yes to approve it, or --show only to read it";
        return Err(Failure::new(Kind::Usage, format_args!("run {id} is not approved, because {why}; {advice}")));
    }
    if cx.console.agrees(&format!("approve run {id} of {user}, on {}?", words::count(hosts, "host"))).await? {
        return Ok(());
    }
    Err(Failure::new(Kind::Interrupted, format_args!("run {id} still waits; `leasehand reject {id}` cancels it")))
}

pub async fn reject(cx: &Context, args: Reject) -> Result<(), Failure> {
    let run = cx.connect().await?.reject(&args.run, args.reason.as_deref().unwrap_or_default()).await?;
    cx.answer(&json::run(&run), format_args!("rejected run {}", run.id));
    Ok(())
}

fn table(runs: &[Run]) -> Table {
    let mut table = Table::new(&["ID", "AGE", "USER", "FOR", "HOSTS", "EXPIRES", "TARGET", "NAME"]);
    for run in runs {
        let requests = || run.approvals.iter();
        let subjects = Vec::from_iter(requests().map(|approval| format!("{}/{}", approval.kind, approval.name)));
        table.row([
            Cell::plain(run.id),
            Cell::optional(requests().map(|approval| approval.requested_at).min().map(words::age)),
            Cell::plain(&run.user),
            Cell::plain(subjects.join(",")),
            Cell::optional(requests().map(|approval| approval.hosts).max()),
            Cell::optional(requests().map(|approval| approval.expires_at).min().map(words::relative)),
            Cell::plain(&run.target),
            Cell::plain(&run.name),
        ]);
    }
    table
}
