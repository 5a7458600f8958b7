//! The benchmarks. `scripts/bench` builds them, and runs them in a namespace that has only loopback.

mod bulk;
mod chart;
mod containment;
mod dashboards;
mod distance;
mod files;
mod fleet;
mod generator;
mod measure;
mod peers;
mod pool;
mod python;
mod race;
mod runbooks;
mod scale;
mod soak;
mod stages;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[derive(Parser)]
#[command(name = "scripts/bench")]
enum Benchmark {
    /// The same work through Leasehand and its peers, in turns
    Peers(race::Args),
    /// Work over a long link against ssh, and the bytes that a sync sends
    Distance(distance::Args),
    /// A large fleet of simulated agents on four controllers and etcd
    Scale(scale::Args),
    /// Jobs for any one host, in a large pool against a small one
    Pool,
    #[command(hide = true)]
    Generator(generator::Args),
    /// Many jobs on simulated agents, while memory, descriptors and the store are watched
    Soak(soak::Args),
    /// Deadlines and commands beside the heaviest work that the limits admit, and how costs grow
    Containment(containment::Args),
    /// Stages against plain steps, and an artifact against a sync
    Stages(stages::Args),
    /// The start of a runbook against `apply`, and a command beside notifiers and waiting approvals
    Runbooks(runbooks::Args),
    /// A command on a large fleet beside open shared dashboards, against one with none
    Dashboards(dashboards::Args),
}

/// Children die with the thread that started them, so everything is started from the main one.
#[tokio::main]
async fn main() {
    let benchmark = Benchmark::parse();
    let interfaces = std::fs::read_to_string("/proc/net/route").expect("this is Linux");
    assert!(interfaces.lines().count() == 1, "the peers must have no route to anywhere; run scripts/bench");
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    println!(
        "load average at the start: {}",
        std::fs::read_to_string("/proc/loadavg").unwrap().split(' ').next().unwrap()
    );
    match benchmark {
        Benchmark::Peers(args) => race::run(args).await,
        Benchmark::Distance(args) => distance::run(args).await,
        Benchmark::Scale(args) => scale::run(args).await,
        Benchmark::Pool => pool::run().await,
        Benchmark::Generator(args) => generator::run(args).await,
        Benchmark::Soak(args) => soak::run(args).await,
        Benchmark::Containment(args) => containment::run(args).await,
        Benchmark::Stages(args) => stages::run(args).await,
        Benchmark::Runbooks(args) => runbooks::run(args).await,
        Benchmark::Dashboards(args) => dashboards::run(args).await,
    }
}
