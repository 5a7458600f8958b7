//! `leasehand status`: the controllers, the leader and the store's health.

use leasehand_client::Stream;
use leasehand_model::syntax::format_size;

use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::Failure;
use crate::{json, words};

const EXAMPLES: &str = "\
Examples:
  leasehand status
  leasehand status --controller ctl-2 --json";

/// Show the controllers, the leader and the store's health
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {}

pub async fn run(cx: &Context) -> Result<(), Failure> {
    let (console, status) = (&cx.console, cx.connect().await?.status().await?);
    if cx.json {
        json::print(console, &json::status(&status));
        return Ok(());
    }
    let mut table = Table::new(&["CONTROLLER", "ADDRESS", "ROLE", "VERSION", "SINCE"]);
    for controller in &status.controllers {
        table.row([
            Cell::plain(&controller.id),
            Cell::plain(&controller.address),
            if controller.leader { Cell::toned(Tone::Good, "leader") } else { Cell::plain("follower") },
            Cell::plain(&controller.version),
            Cell::plain(words::age(controller.since)),
        ]);
    }
    table.print(console, "no controller is registered");

    let store = &status.store;
    let (used, size) = (format_size(store.used_bytes), format_size(store.size_bytes));
    let health = if store.healthy { "healthy" } else { "unhealthy" };
    console.say("");
    console.say(format_args!(
        "store:  {}, {health}, {used} of {size} in use, generation {}",
        store.kind, store.generation
    ));
    console.say(format_args!("hosts:  {} of {} online", status.hosts_online, status.hosts));
    let problem = |what, text| {
        console.painted(Stream::Stdout, &console.paint(Stream::Stdout, Tone::Bad, format_args!("{what}  {text}")));
    };
    store.problems.iter().for_each(|text| problem("store:", text.as_str()));
    if !status.blobs_problem.is_empty() {
        problem("blobs:", &status.blobs_problem);
    }
    if !status.controllers.iter().any(|controller| controller.leader) {
        problem("leader:", "none, so no job starts or ends");
    }
    Ok(())
}
