//! What a job for any one host costs in a large pool, against a small one. Both are parts of one fleet.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use leasehand_client::{JobState, Step};
use leasehand_model::limits::MAX_ITEMS;
use leasehand_tests::harness::Cluster;

use crate::fleet::Fleet;
use crate::measure::Target::AtMost;
use crate::measure::{Side, take_turns};
use crate::scale::{end_of, until_online};

const SMALL: usize = 100;
const LARGE: usize = 10_000;
const RUNS_AT_ONCE: usize = 10;

pub async fn run() {
    let cluster = &Cluster::builder().lease(Duration::from_secs(30)).hosts(0).start().await;
    let mut fleet = Fleet::default();
    fleet.grow(cluster, SMALL, "small").await;
    fleet.grow(cluster, LARGE - SMALL, "rest").await;
    until_online(cluster, LARGE).await;
    for (title, runs, jobs) in
        [("100,000 jobs, as the loop items of ten runs", 10, MAX_ITEMS), ("500 jobs, each a run of its own", 500, 1)]
    {
        let side = |name, target| Side::new(name, move || time(cluster, target, runs, jobs));
        let sides = vec![side("100 hosts", "group=small"), side("10,000 hosts", "all")];
        take_turns(title, 1, Duration::from_secs(1), sides).await.ratio("10,000 hosts", "100 hosts", AtMost(1.5));
    }
}

async fn time(cluster: &Cluster, target: &str, runs: usize, jobs: usize) -> Duration {
    let mut step = Step::exec(["true"]);
    step.any = true;
    step.items = (0..jobs).filter(|_| jobs > 1).map(|item| item.to_string()).collect();
    let began = Instant::now();
    let one_run = async |_| {
        let ended = end_of(cluster, cluster.submit(target, step.clone()).await).await;
        assert_eq!(ended.counts.get(JobState::Succeeded) as usize, jobs, "{ended:?}");
    };
    stream::iter(0..runs).for_each_concurrent(RUNS_AT_ONCE, one_run).await;
    began.elapsed()
}
