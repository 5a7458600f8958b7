//! Measurements, each a ratio within one run. `scripts/bench` runs them against release binaries.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use leasehand_client::{JobState, RunFilter, RunState};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, wait_for};

use crate::queue::detach;

const WAITING: usize = 100_000;
const SAMPLES: usize = 200;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn a_long_queue_on_the_embedded_store() {
    let start = async || Cluster::builder().hosts(2).start().await;
    measure_long_queue("embedded", start().await, start().await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "a benchmark"]
async fn a_long_queue_on_etcd() {
    let (one, other) = (EtcdCluster::start(1).await, EtcdCluster::start(1).await);
    let start = async |etcd: &EtcdCluster| Cluster::builder().hosts(2).etcd(etcd.endpoints(), 1).start().await;
    measure_long_queue("etcd", start(&one).await, start(&other).await).await;
}

/// Two like clusters take turns, so that whatever else the machine does falls on both.
async fn measure_long_queue(store: &str, empty: Cluster, full: Cluster) {
    let holder = detach(&full, "h1", "--lock repo", "exec sleep 3600").await;
    let submit = |_| {
        let mut step = full.shell("true");
        step.locks.push("repo".parse().unwrap());
        full.submit("h1", step)
    };
    stream::iter(0..WAITING).map(submit).buffer_unordered(256).count().await;
    assert_eq!(full.client.locks().await.unwrap()[0].waiter_count as usize, WAITING);

    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..SAMPLES {
        for (cluster, times) in [&empty, &full].into_iter().zip(&mut times) {
            times.push(time_one_command(cluster));
        }
    }
    let [on_empty, on_full] = times.map(median);
    let ratio = on_full.as_secs_f64() / on_empty.as_secs_f64();
    println!(
        "{store}: a command takes {on_empty:.1?} on an empty queue and {on_full:.1?} beside {WAITING} waiting runs: {ratio:.2} times"
    );

    let mut pending = RunFilter::default();
    pending.states.push(RunState::Pending);
    let began = Instant::now();
    assert_eq!(full.client.cancel_matching(pending, false).await.unwrap().count as usize, WAITING);
    wait_for("the queue to empty", async || (full.client.locks().await.ok()?[0].waiter_count == 0).then_some(())).await;
    println!("{store}: cancelling them took {:.1?}", began.elapsed());
    assert_eq!(full.wait_for_job(holder, "the holder", |_| true).await.state, JobState::Running);
    assert_eq!(full.events("host/*/offline").await, []);
}

fn time_one_command(cluster: &Cluster) -> Duration {
    let mut command = cluster.cli(["run", "h1", "--", "/bin/true"]).command();
    let began = Instant::now();
    assert!(command.output().unwrap().status.success());
    began.elapsed()
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}
