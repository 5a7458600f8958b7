//! `leasehand budget`: sets, lists and removes disruption budgets, and releases hosts from them.

use leasehand_client::{Budget, BudgetStatus, HostName, OutCause, OutHost};
use leasehand_model::syntax::Amount;
use serde_json::json;

use super::run::spec::{checked, given};
use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::Failure;
use crate::{json, target, words};

const EXAMPLES: &str = "\
Examples:
  leasehand budget set web --hosts role=web --max-out 10%
  leasehand budget set db --hosts role=db --max-out 1 --per zone
  leasehand run role=db --budget db -- systemctl restart postgresql

A host is out while it is offline, while a run with the budget works on it, and after such a run failed there.";

/// Limit how many hosts may be out of service at once; for admins
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Add a budget, or replace the one of its name
    #[command(after_help = EXAMPLES)]
    Set(Set),
    /// List budgets, with the hosts that are out and why
    #[command(after_help = "Examples:\n  leasehand budget list")]
    List,
    /// Forget a budget; the runs that wait for it go on without a limit
    #[command(after_help = "Examples:\n  leasehand budget remove web")]
    Remove {
        /// The budget
        name: String,
    },
    /// Stop counting a host against a budget for having failed
    #[command(after_help = "Examples:\n  leasehand budget release db db-2")]
    Release {
        /// The budget
        name: String,
        /// The host, which you have repaired
        host: HostName,
    },
}

#[derive(clap::Args)]
struct Set {
    /// Letters, digits and -_.
    name: String,
    /// The hosts that it covers, by name and label
    #[arg(long, value_name = "TARGET")]
    hosts: String,
    /// How many of them may be out: a count, or a share such as 10%, which is at least one host
    #[arg(long, value_name = "N", value_parser = checked::<Amount>)]
    max_out: String,
    /// Apply the limit to the hosts of each value of this label separately
    #[arg(long, value_name = "LABEL")]
    per: Option<String>,
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    match args.verb {
        Verb::Set(given) => set(cx, given).await?,
        Verb::List => cx.list(&cx.connect().await?.budgets().await?, json::budget, table, "no budgets"),
        Verb::Remove { name } => {
            cx.connect().await?.remove_budget(&name).await?;
            cx.answer(&json!({"name": name.trim()}), format_args!("removed budget {}", name.trim()));
        }
        Verb::Release { name, host } => {
            cx.connect().await?.release_host(&name, &host).await?;
            let name = name.trim();
            cx.answer(&json!({"name": name, "host": host}), format_args!("released {host} from budget {name}"));
        }
    }
    Ok(())
}

async fn set(cx: &Context, args: Set) -> Result<(), Failure> {
    let mut budget = Budget::new(args.name.trim(), target::expand(&args.hosts)?, args.max_out);
    budget.per = given("--per", &args.per)?;
    let status = cx.connect().await?.set_budget(budget).await?;
    let Budget { name, max_out, per, .. } = &status.budget;
    let (hosts, out) = (words::count(status.hosts, "host"), status.out_count);
    let each = if per.is_empty() { String::new() } else { format!(" in each {per}") };
    let text = format_args!("set budget {name}: of {hosts}, at most {max_out}{each} may be out; {out} out now");
    cx.answer(&json::budget(&status), text);
    Ok(())
}

/// A budget has a row for each host that is out, or one if there is none.
fn table(budgets: &[BudgetStatus]) -> Table {
    let mut table = Table::new(&["NAME", "HOSTS", "MAX-OUT", "PER", "OUT", "WAITING", "HOST", "WHY"]);
    for status in budgets {
        let Budget { name, hosts, max_out, per, .. } = &status.budget;
        let mut row = |host: &str, why: Cell| {
            let (out, waiting) = (format!("{}/{}", status.out_count, status.hosts), status.waiting.to_string());
            table.row([name, hosts, max_out, per, &out, &waiting, host].map(Cell::plain).into_iter().chain([why]));
        };
        status.out.iter().for_each(|out| row(out.host.as_str(), why(out, per)));
        match (status.out_count as usize).saturating_sub(status.out.len()) {
            0 if status.out.is_empty() => row("", Cell::plain("")),
            0 => {}
            more => row("", Cell::plain(format_args!("and {more} more"))),
        }
    }
    table
}

fn why(out: &OutHost, per: &str) -> Cell {
    let run = out.run.map(|run| format!(" in run {run}")).unwrap_or_default();
    let group = if out.group.is_empty() { String::new() } else { format!(" ({per}={})", out.group) };
    let tone = if out.cause == OutCause::Working { Tone::Name } else { Tone::Bad };
    Cell::toned(tone, format_args!("{}{run}{group}", out.cause))
}
