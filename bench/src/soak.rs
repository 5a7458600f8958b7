//! Many jobs, in wide runs and in runs of their own, while the controllers and the store are watched for growth.

use std::time::Instant;

use futures::{StreamExt, stream};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, procfs};

use crate::fleet::Fleet;
use crate::measure::Target::AtMost;
use crate::measure::{judge, mebibytes};
use crate::scale::{execute, memory, until_online};

const HOSTS: usize = 100;
const STAGES: usize = 10;
/// The most that the second half's peak may be of the first half's, for a figure to count as flat.
const FLAT: f64 = 1.25;

#[derive(clap::Args)]
pub struct Args {
    /// How many jobs
    #[arg(long, default_value_t = 500_000)]
    jobs: usize,
}

pub async fn run(Args { jobs }: Args) {
    let etcd = EtcdCluster::start(3).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 3).hosts(0).start().await;
    let mut fleet = Fleet::default();
    fleet.grow(&cluster, HOSTS, "soak").await;
    until_online(&cluster, HOSTS).await;

    println!("\n{:>8} {:>8} {:>12} {:>12} {:>12}", "jobs", "a second", "memory, MiB", "descriptors", "store, MiB");
    let (rounds, mut samples) = ((jobs / STAGES / HOSTS).max(1), Vec::new());
    for stage in 1..=STAGES {
        let began = Instant::now();
        let round = async |round: usize| match round % 10 {
            0 => {
                stream::iter(0..HOSTS)
                    .for_each_concurrent(8, async |host| execute(&cluster, &format!("sim-{host}"), 1).await)
                    .await
            }
            _ => execute(&cluster, "all", HOSTS).await,
        };
        stream::iter(0..rounds).for_each_concurrent(8, round).await;
        let rate = (rounds * HOSTS) as f64 / began.elapsed().as_secs_f64();
        let descriptors: usize = cluster.controllers.iter().filter_map(|it| procfs::descriptors(it.pid())).sum();
        let store = cluster.client.status().await.unwrap().store.size_bytes;
        let sample @ [memory, _, store] = [mebibytes(memory(&cluster)), descriptors as f64, mebibytes(store)];
        println!("{:>8} {rate:>8.0} {memory:>12.1} {descriptors:>12} {store:>12.1}", stage * rounds * HOSTS);
        samples.push(sample);
    }
    println!("\nthe second half's peak over the first half's");
    for (index, name) in ["memory", "descriptors", "store"].into_iter().enumerate() {
        let peak = |half: &[[f64; 3]]| half.iter().map(|sample| sample[index]).fold(0.0, f64::max);
        judge(name, peak(&samples[STAGES / 2..]) / peak(&samples[..STAGES / 2]), AtMost(FLAT));
    }
}
