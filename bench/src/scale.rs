//! A large fleet on four controllers and three etcd members.

use std::time::{Duration, Instant, UNIX_EPOCH};

use leasehand_client::{Bytes, EventKind, JobState, Run, RunId, RunState, Step, Update};
use leasehand_controller::store::{EtcdStore, Op, Outcome, Revision, Span, Store};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, procfs};
use tokio::time::sleep;

use crate::fleet::{Cue, HOLD};
use crate::generator::Group;
use crate::measure::Target::{self, AtLeast, AtMost};
use crate::measure::{judge, mebibytes};

/// What NoOrphans adds to the lease.
const LOST_AFTER_LEASE: f64 = 1.0;
const PATIENCE: Duration = Duration::from_secs(180);

#[derive(clap::Args)]
pub struct Args {
    /// Only these rows
    rows: Vec<Row>,
    /// How many simulated agents
    #[arg(long, default_value_t = 50_000)]
    hosts: usize,
    /// Their lease, in seconds
    #[arg(long, default_value_t = 30)]
    lease: u64,
    /// For how many seconds they stay idle
    #[arg(long, default_value_t = 300)]
    idle: u64,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Row {
    Idle,
    Run,
    Silence,
    Failover,
    Sustained,
}

struct Field {
    cluster: Cluster,
    /// A fifth of the hosts, in the group `small`, and the rest.
    groups: [Group; 2],
    store: EtcdStore,
    etcd: EtcdCluster,
    hosts: usize,
}

pub async fn run(Args { rows, hosts, lease, idle }: Args) {
    let etcd = EtcdCluster::start(3).await;
    let builder = Cluster::builder().etcd(etcd.endpoints(), 4).lease(Duration::from_secs(lease));
    let cluster = builder.hosts(0).start().await;
    let (fifth, empty, began) = (hosts / 5, memory(&cluster), Instant::now());
    let few = Group::start(&cluster, 0..fifth, "small").await;
    let rest = Group::start(&cluster, fifth..hosts, "rest").await;
    until_online(&cluster, hosts).await;
    println!("\n{hosts} hosts enrolled and attached in {:.1?}", began.elapsed());

    let store = etcd.store(&[0, 1, 2]).await;
    // The enrolments' events move to the archive first.
    settle(&store, Duration::from_secs(12)).await;
    let mut field = Field { cluster, groups: [few, rest], store, etcd, hosts };
    let wants = |row| rows.is_empty() || rows.contains(&row);
    if wants(Row::Idle) {
        field.idle(idle, empty).await;
    }
    if wants(Row::Run) {
        field.wide_run().await;
    }
    if wants(Row::Silence) {
        field.silence(lease).await;
    }
    if wants(Row::Failover) {
        field.failover().await;
    }
    if wants(Row::Sustained) {
        field.sustained().await;
    }
}

impl Field {
    /// `empty` is the controllers' memory before any host came.
    async fn idle(&self, idle: u64, empty: u64) {
        let Field { cluster, store, hosts, .. } = self;
        let (hosts, settled) = (*hosts, revision(store).await);
        sleep(Duration::from_secs(idle)).await;
        println!("\nidle for {idle} s");
        judge("writes to the store", (revision(store).await - settled) as f64, AtMost(0.0));
        judge("hosts that went offline", cluster.events("host/*/offline").await.len() as f64, AtMost(0.0));
        let each = (memory(cluster) - empty) as f64 / 1024.0 / hosts as f64;
        judge("KiB for each host, over all controllers", each, AtMost(45.0));
    }

    async fn wide_run(&self) {
        let (cluster, store, hosts, fifth) = (&self.cluster, &self.store, self.hosts, self.hosts / 5);
        println!("\na run on {hosts} hosts against one on {fifth}");
        let small = cost(cluster, store, "group=small", fifth, 5).await;
        let large = cost(cluster, store, "all", hosts, 3).await;
        println!("  {:.2} s and {:.1} MiB, against {:.2} s and {:.1} MiB", large.0, large.1, small.0, small.1);
        judge("time", large.0 / small.0, AtMost(6.0));
        judge("memory", large.1 / small.1, Target::None);
    }

    async fn silence(&mut self, lease: u64) {
        let (cluster, few, hosts, fifth) = (&self.cluster, &mut self.groups[0], self.hosts, self.hosts / 5);
        println!("\n{fifth} hosts fall silent at once, each in mid-job");
        let run = hold(cluster, "group=small", fifth).await;
        few.cue(Cue::Freeze);
        let silenced = UNIX_EPOCH.elapsed().unwrap();
        assert_eq!(end_of(cluster, run).await.counts.get(JobState::Lost) as usize, fifth);
        let seen = UNIX_EPOCH.elapsed().unwrap() - silenced;
        let deadline = AtMost(lease as f64 + LOST_AFTER_LEASE);
        judge("seconds until a client has seen the last one lost", seen.as_secs_f64(), deadline);
        few.cue(Cue::Release);
        until_online(cluster, hosts).await;
    }

    async fn failover(&mut self) {
        let (cluster, hosts) = (&mut self.cluster, self.hosts);
        println!("\nthe leader is killed with a job on every host");
        let (run, leader) = (hold(cluster, "all", hosts).await, cluster.leader().await);
        let offline = cluster.events("host/*/offline").await.len();
        let status = cluster.client.status().await.unwrap();
        let gone = status.controllers.into_iter().find(|controller| controller.leader).unwrap().id;
        let listed = cluster.client.hosts("").await.unwrap();
        let sample = Vec::from_iter(
            listed.iter().filter(|host| host.controller == gone).take(100).map(|host| host.name.as_str()),
        );
        cluster.controllers[leader].kill();
        let began = Instant::now();
        // A listing of the whole fleet is much work for the leader, so a sample is watched first.
        for (target, count) in [(&*sample.join(","), sample.len()), ("", hosts)] {
            until("every host to attach elsewhere", async || {
                let listed = cluster.client.hosts(target).await.unwrap_or_default();
                listed.iter().filter(|host| !host.controller.is_empty() && host.controller != gone).count() == count
            })
            .await;
        }
        judge("seconds until all have attached again", began.elapsed().as_secs_f64(), Target::None);
        self.groups.iter_mut().for_each(|group| group.cue(Cue::Release));
        let succeeded = end_of(cluster, run).await.counts.get(JobState::Succeeded) as usize;
        judge("jobs that did not succeed", (hosts - succeeded) as f64, AtMost(0.0));
        judge("hosts that went offline", (cluster.events("host/*/offline").await.len() - offline) as f64, AtMost(0.0));
    }

    async fn sustained(self) {
        let Field { mut cluster, groups, store, etcd, hosts } = self;
        settle(&store, Duration::from_secs(3)).await;
        println!("\nsustained, on the controllers that remain");
        let (began, mut jobs) = (Instant::now(), 0);
        while began.elapsed() < Duration::from_secs(20) {
            let runs = [(); 2].map(|()| execute(&cluster, "all", hosts));
            jobs += hosts * futures::future::join_all(runs).await.len();
        }
        let rate = jobs as f64 / began.elapsed().as_secs_f64();
        // etcd is measured with the machine to itself.
        cluster
            .controllers
            .iter_mut()
            .filter(|controller| controller.is_running())
            .for_each(|controller| controller.kill());
        drop(groups);
        let puts = put_rate(&etcd).await;
        println!("  {rate:.0} jobs a second, and etcd alone takes {puts:.0} puts a second");
        judge("jobs / puts", rate / puts, AtLeast(0.1));
    }
}

/// The controllers' resident memory together.
pub fn memory(cluster: &Cluster) -> u64 {
    cluster.controllers.iter().filter_map(|controller| procfs::memory(controller.pid())).sum()
}

pub async fn until_online(cluster: &Cluster, hosts: usize) {
    until("every host to be online", async || {
        cluster.client.status().await.is_ok_and(|status| status.hosts_online as usize == hosts)
    })
    .await;
}

/// Runs a job on every host of a target, and checks that each succeeded.
pub async fn execute(cluster: &Cluster, target: &str, hosts: usize) {
    let ended = end_of(cluster, cluster.submit(target, Step::exec(["true"])).await).await;
    assert_eq!(
        (ended.state, ended.counts.get(JobState::Succeeded) as usize),
        (RunState::Succeeded, hosts),
        "{ended:?}"
    );
}

/// The mean seconds of some runs, and the MiB by which the controllers' peaks rose in the first.
///
/// Each begins once the one before has been archived. A short run's time depends on whether it meets a wave of
/// heartbeats, so it needs more rounds.
async fn cost(cluster: &Cluster, store: &dyn Store, target: &str, hosts: usize, rounds: usize) -> (f64, f64) {
    let (mut seconds, mut rise, before) = (Vec::new(), None, memory(cluster));
    for controller in &cluster.controllers {
        // This sets the peak back to the present size.
        std::fs::write(format!("/proc/{}/clear_refs", controller.pid()), "5").unwrap();
    }
    for _ in 0..rounds {
        let began = Instant::now();
        execute(cluster, target, hosts).await;
        seconds.push(began.elapsed().as_secs_f64());
        let peak: u64 = cluster.controllers.iter().filter_map(|controller| procfs::peak_memory(controller.pid())).sum();
        rise.get_or_insert(peak.saturating_sub(before));
        settle(store, Duration::from_secs(3)).await;
    }
    (seconds.iter().sum::<f64>() / rounds as f64, mebibytes(rise.unwrap()))
}

/// Waits until nothing has been written for `quiet`, and returns the store's revision.
async fn settle(store: &dyn Store, quiet: Duration) -> Revision {
    let mut settled = 0;
    while settled != revision(store).await {
        settled = revision(store).await;
        sleep(quiet).await;
    }
    settled
}

async fn revision(store: &dyn Store) -> Revision {
    store.range(&Span::key("any"), 1, None).await.unwrap().revision
}

/// Starts a job that stays running on every host of a target.
async fn hold(cluster: &Cluster, target: &str, hosts: usize) -> RunId {
    let run = cluster.submit(target, Step::exec([HOLD])).await;
    let running = async || cluster.client.run(&run.to_string()).await.unwrap().counts.get(JobState::Running) as usize;
    until("every job to start", async || running().await == hosts).await;
    sleep(Duration::from_secs(2)).await;
    run
}

/// Follows a run as the CLI does, output included.
pub async fn end_of(cluster: &Cluster, run: RunId) -> Run {
    let mut follower = cluster.client.follow(run);
    loop {
        let update = tokio::time::timeout(PATIENCE, follower.next()).await.expect("the run goes on").unwrap().unwrap();
        if let Update::Event(event) = update
            && event.kind == EventKind::RunFinished
        {
            return event.run.unwrap();
        }
    }
}

/// Transactions of 128 puts of 200 bytes, one at a time, straight to etcd's leader.
async fn put_rate(etcd: &EtcdCluster) -> f64 {
    let store = etcd.store(&[etcd.leader().await]).await;
    sleep(Duration::from_secs(3)).await;
    let (began, value, mut puts) = (Instant::now(), Bytes::from(vec![7; 200]), 0);
    while began.elapsed() < Duration::from_secs(5) {
        let put = |number| Op::Put { key: format!("/bench/{number:09}"), value: value.clone(), lease: None };
        assert_ne!(store.commit(Vec::new(), (puts..puts + 128).map(put).collect()).await.unwrap(), Outcome::Refused);
        puts += 128;
    }
    f64::from(puts) / began.elapsed().as_secs_f64()
}

async fn until(what: &str, holds: impl AsyncFn() -> bool) {
    let began = Instant::now();
    while !holds().await {
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep(Duration::from_millis(500)).await;
    }
}
