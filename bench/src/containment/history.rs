//! Times `audit --since` and `attach` on three clusters that differ only in the length of their logs.

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use leasehand_client::{Emission, RunId, Step};
use leasehand_tests::harness::{Cluster, GATE};
use tokio::time::sleep;

use super::Scale;
use crate::measure::Target::AtMost;
use crate::measure::{Side, take_turns, time};

/// The shortest log. It is long enough for its beginning to be in the archive, as the others' are.
const EVENTS: usize = 7_000;
const LOGS: [(&str, usize); 3] = [("short log", 1), ("10 times", 10), ("100 times", 100)];
/// What `audit --since` is to print.
const RECENT: usize = 20;
/// The recent events come this long after the rest, so that a slow command's `--since` still falls between them.
const GAP: Duration = Duration::from_secs(5);
const ROUNDS: usize = 15;
const PAUSE: Duration = Duration::from_millis(20);
/// The most that a ratio may be for two costs to count as the same.
const SAME: f64 = 1.5;

struct History {
    name: &'static str,
    cluster: Cluster,
    /// It ended before the log grew.
    early: RunId,
    /// It began before the log grew, and ended afterwards.
    spanning: RunId,
}

pub async fn measure(scale: Scale) {
    let mut histories = Vec::new();
    for (name, times) in LOGS {
        histories.push(History::make(name, scale.of(EVENTS) * times).await);
    }
    println!("\nthe short log has {} events", scale.of(EVENTS));
    // Times are stored in milliseconds, so the boundary keeps a little away from the last of the old events.
    let boundary = Instant::now() + PAUSE;
    sleep(GAP).await;
    for history in &histories {
        emit(&history.cluster, "recent", RECENT).await;
    }

    let rounds = scale.of(ROUNDS);
    let attach = |history: &History, run: RunId| {
        Side::printing(history.name, history.cluster.cli(["attach", &run.to_string()]), "h1: line\n", 2)
    };
    let rows: [(_, Vec<_>); 3] = [
        ("audit --since", histories.iter().map(|history| history.audit_since(boundary)).collect()),
        ("attach, to a run from before the log grew", histories.iter().map(|it| attach(it, it.early)).collect()),
        ("attach, to a run that spans the log", histories.iter().map(|it| attach(it, it.spanning)).collect()),
    ];
    for (title, sides) in rows {
        let medians = take_turns(title, rounds, PAUSE, sides).await;
        LOGS[1..].iter().for_each(|(name, _)| medians.ratio(name, LOGS[0].0, AtMost(SAME)));
    }
}

impl History {
    async fn make(name: &'static str, events: usize) -> History {
        let cluster = Cluster::start(1).await;
        let early = cluster.execute("h1", Step::shell("echo line; echo line")).await.run().id;
        let spanning = cluster.submit("h1", cluster.shell(&format!("echo line; {GATE}; echo line"))).await;
        emit(&cluster, "filler", events).await;
        cluster.open_gate();
        cluster.transcript(spanning).await;
        History { name, cluster, early, spanning }
    }

    fn audit_since(&self, boundary: Instant) -> Side<'_> {
        Side::new(self.name, move || async move {
            let since = format!("{}ms", boundary.elapsed().as_millis());
            let (spent, printed) = time(self.cluster.cli(["audit", "--since", &since]).command());
            let counts = (printed.matches("recent").count(), printed.matches("filler").count());
            assert_eq!(counts, (RECENT, 0), "after {spent:?}, audit printed {printed:.2000}");
            spent
        })
    }
}

async fn emit(cluster: &Cluster, tag: &str, count: usize) {
    let emitting = stream::iter(0..count).map(|_| cluster.client.emit(Emission::new(tag))).buffer_unordered(256);
    emitting.try_for_each(async |_| Ok(())).await.unwrap();
}
