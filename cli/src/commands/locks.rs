//! `leasehand locks`: who holds each lock, and who waits for it.

use leasehand_client::LockStatus;

use crate::console::{Cell, Table, Tone};
use crate::context::Context;
use crate::exit::Failure;
use crate::{json, words};

const SHOWN_WAITERS: usize = 10;

const EXAMPLES: &str = "\
Examples:
  leasehand locks
  leasehand locks --json";

/// List the locks that are held or wanted, with their holders and waiters
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {}

pub async fn run(cx: &Context) -> Result<(), Failure> {
    cx.list(&cx.connect().await?.locks().await?, json::lock, table, "no lock is held or wanted");
    Ok(())
}

fn table(locks: &[LockStatus]) -> Table {
    let mut table = Table::new(&["LOCK", "KIND", "HELD", "ROLE", "RUN", "HOST", "FOR"]);
    locks.iter().for_each(|lock| add_rows(&mut table, lock));
    table
}

fn add_rows(table: &mut Table, lock: &LockStatus) {
    let waiters = &lock.waiters[..lock.waiters.len().min(SHOWN_WAITERS)];
    let holding = (Tone::Good, "holds", lock.holders.as_slice(), lock.holder_count);
    for (tone, role, claimants, count) in [holding, (Tone::Warning, "waits", waiters, lock.waiter_count)] {
        let mut row = |rest: [Cell; 3]| {
            let kind = if lock.run_lock { "run" } else { "job" };
            let held = format!("{}/{}", lock.holder_count, lock.limit);
            let lead = [Cell::plain(&lock.name), Cell::plain(kind), Cell::plain(held), Cell::toned(tone, role)];
            table.row(lead.into_iter().chain(rest));
        };
        for claimant in claimants {
            row([
                Cell::plain(claimant.run),
                Cell::optional(claimant.host.as_ref()),
                Cell::plain(words::age(claimant.since)),
            ]);
        }
        if let more @ 1.. = (count as usize).saturating_sub(claimants.len()) {
            row([format!("{more} more").as_str(), "", ""].map(Cell::plain));
        }
    }
}
