//! `leasehand hosts`: lists the hosts that a target matches.

use leasehand_client::{Client, Host};

use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::Failure;
use crate::{json, target, words};

const EXAMPLES: &str = "\
Examples:
  leasehand hosts
  leasehand hosts 'role=web&fact.os=debian' --names
  leasehand hosts db-1 --json
  leasehand hosts --behind --names

A column of warnings appears when a host has a skewed clock, a full disk, a broken facts file or an agent that is older
than the controller. --json has every fact.";

/// List hosts
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Which hosts [default: all]
    target: Option<String>,
    /// Print only the names, one a line
    #[arg(long)]
    names: bool,
    /// Only those whose agent is of an older release than the controller
    #[arg(long)]
    behind: bool,
}

impl Args {
    /// It connects only once the target is known to be sound.
    pub async fn hosts(&self, client: impl Future<Output = Result<Client, Failure>>) -> Result<Vec<Host>, Failure> {
        let target = self.target.as_deref().map(target::expand).transpose()?.unwrap_or_default();
        let mut hosts = client.await?.hosts(&target).await?;
        hosts.retain(|host| !self.behind || words::is_behind(host));
        Ok(hosts)
    }
}

pub async fn run(cx: &Context, args: Args) -> Result<(), Failure> {
    let (console, hosts) = (&cx.console, args.hosts(cx.connect()).await?);
    match (cx.json, args.names) {
        (true, true) => json::print_list(console, &hosts, |host| host.name.as_str().into()),
        (true, false) => json::print_list(console, &hosts, json::host),
        (false, true) => hosts.iter().for_each(|host| console.say(&host.name)),
        (false, false) if args.behind && hosts.is_empty() => console.note(Tone::Dim, "no agent is behind"),
        (false, false) => {
            let relayed = hosts.iter().any(|host| !host.via.is_empty());
            let headings = ["NAME", "STATE", "SINCE", "JOBS", "OS"].into_iter().chain(relayed.then_some("VIA"));
            let warned = hosts.iter().any(|host| !words::host_warnings(host).is_empty());
            let mut table =
                Table::new(&headings.chain(["LABELS"]).chain(warned.then_some("WARNINGS")).collect::<Vec<_>>());
            for host in &hosts {
                let via: Vec<_> = host.via.iter().map(|relay| relay.as_str()).collect();
                let cells = [
                    Cell::plain(&host.name),
                    Cell::state(host.state),
                    Cell::plain(words::age(host.since)),
                    Cell::plain(format_args!("{}/{}", host.running, host.slots)),
                    Cell::optional(host.facts.get("os")),
                ];
                let via = relayed.then(|| Cell::plain(via.join(",")));
                let labels = Cell::plain(words::labels(&host.labels));
                let warnings = warned.then(|| Cell::toned(Tone::Warning, words::host_warnings(host).join("; ")));
                table.row(cells.into_iter().chain(via).chain([labels]).chain(warnings));
            }
            table.print(console, "no hosts that you may see; an admin's `leasehand token create` makes a token for an agent to join with");
            for host in hosts.iter().filter(|host| !host.conflict.is_empty()) {
                console.note(Tone::Warning, format_args!("conflict on {}: {}", host.name, host.conflict));
            }
        }
    }
    Ok(())
}
