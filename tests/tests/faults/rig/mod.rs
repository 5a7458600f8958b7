//! The cluster that each test strikes, with the record of what happens to it.

mod job;
mod notifier;
mod record;
mod traffic;
mod verdict;
mod witness;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use leasehand_client::{Client, Event, HostName, HostState, RunId, RunState, Step};
use leasehand_tests::etcd::{EtcdCluster, EtcdOptions};
use leasehand_tests::harness::{Cluster, ClusterBuilder, PATIENCE, in_time, wait_for, wait_until};
use leasehand_tests::history::{Bounds, EventReader, Fault, FaultKind, Time};
use leasehand_tests::receiver::HttpReceiver;
use serde_json::Value;
use tokio::sync::{Mutex, MutexGuard};
use tokio::task::JoinSet;

pub use self::job::{GRACE, Task, guard};
use self::record::Record;
use self::traffic::Traffic;
pub use self::verdict::Expect;
pub use self::witness::CODE;

/// How many controllers, etcd members and hosts there are.
pub const SIZE: usize = 3;
pub const SECOND: Duration = Duration::from_secs(1);
/// Of a controller's registration.
pub const TTL: Duration = Duration::from_secs(3);
/// For tests that wait for a lease to run out.
pub const SHORT_LEASE: Duration = Duration::from_secs(4);
/// The default, for tests in which none may.
pub const USUAL_LEASE: Duration = Duration::from_secs(10);
const SLACK: Duration = Duration::from_millis(500);

static TURN: Mutex<()> = Mutex::const_new(());

pub struct Rig {
    traffic: Option<Traffic>,
    readers: JoinSet<()>,
    pub record: Arc<Record>,
    pub cluster: Cluster,
    pub etcd: EtcdCluster,
    receiver: HttpReceiver,
    log: BTreeMap<u64, Event>,
    /// How many lines each witness printed.
    heard: Vec<usize>,
    _turn: Turn,
}

/// The right to run, which one test has at a time.
pub struct Turn(#[expect(dead_code, reason = "it is held, not read")] MutexGuard<'static, ()>);

pub async fn turn() -> Turn {
    let turn = Turn(TURN.lock().await);
    _ = writeln!(std::io::stderr(), "\n{}", std::thread::current().name().unwrap_or_default());
    turn
}

/// The name of the agent with this index.
pub fn host(index: usize) -> HostName {
    format!("h{}", index + 1).parse().unwrap()
}

impl Rig {
    /// A plain cluster, with traffic.
    pub async fn start(lease: Duration) -> Rig {
        let mut rig = Rig::build(turn().await, lease, EtcdOptions::default(), Cluster::builder()).await;
        rig.start_traffic().await;
        rig
    }

    /// An idle cluster. Each agent is given the address of one controller, and has to learn the others.
    pub async fn build(turn: Turn, lease: Duration, options: EtcdOptions, builder: ClusterBuilder) -> Rig {
        let origin = SystemTime::UNIX_EPOCH.elapsed().unwrap();
        let etcd = EtcdCluster::start_with(SIZE, options).await;
        let tls = etcd.settings();
        let files = [("--etcd-ca", tls.ca), ("--etcd-cert", tls.cert), ("--etcd-key", tls.key)];
        let flags = files.into_iter().filter_map(|(flag, file)| Some([flag.into(), file?.display().to_string()]));
        let builder = builder.etcd(etcd.endpoints(), SIZE).lease(lease).controller_args(flags.flatten());
        let mut cluster = builder.hosts(0).start().await;
        job::install(&cluster.sandbox).await;
        for index in 0..SIZE {
            let launch = cluster.agent(host(index).as_str(), &cluster.token(&[]).await).without("--controller");
            let launch = launch.args(["--controller", &cluster.addresses[index], "--slots", "32"]);
            cluster.start_agent(host(index).as_str(), launch).await;
        }
        let record = Arc::new(Record::new(cluster.sandbox.clone(), origin));
        record.notes().history.bounds = Bounds { lease, ttl: TTL, reconnect: lease / 5 + SECOND, slack: SLACK };
        let (readers, log, heard) = Default::default();
        let receiver = HttpReceiver::start().await;
        Rig { traffic: None, readers, record, cluster, etcd, receiver, log, heard, _turn: turn }
    }

    pub async fn start_traffic(&mut self) {
        let mut clients = Vec::new();
        for index in 0..SIZE {
            let (record, reader) = (self.record.clone(), self.client(index).await);
            record.notes().history.event_readers.push(EventReader::default());
            self.readers.spawn(async move { record.follow_log(&reader, index).await });
            clients.push(self.client(index).await);
        }
        clients[0].set_budget(leasehand_client::Budget::new(traffic::BUDGET, "all", "2")).await.unwrap();
        notifier::add(&clients[0], &self.receiver).await;
        let profile = self.cluster.sandbox.path(traffic::APPROVER);
        clients[0].add_user(traffic::APPROVER, Default::default(), &profile).await.unwrap();
        let approver = Client::builder().profile(profile).patience(PATIENCE).controllers(&self.cluster.addresses);
        self.traffic = Some(Traffic::start(self.record.clone(), clients, approver.connect().await.unwrap()).await);
        self.settle().await;
    }

    /// A client that is given one controller's address, and outwaits any fault.
    pub async fn client(&self, controller: usize) -> Client {
        let builder = Client::builder().profile(self.cluster.profile()).patience(PATIENCE);
        builder.controllers([&self.cluster.addresses[controller]]).connect().await.unwrap()
    }

    pub fn now(&self) -> Time {
        self.record.now()
    }

    /// Lets a fault last until this time.
    pub async fn until(&self, time: Time) {
        tokio::time::sleep(time.saturating_sub(self.now())).await;
    }

    /// Notes a fault that began at `from`, and has just been undone.
    pub fn fault(&self, kind: FaultKind, from: Time) {
        self.record.notes().history.faults.push(Fault { kind, from, until: self.now() });
    }

    /// Waits until the cluster is whole, and a round of traffic has passed through it.
    pub async fn settle(&mut self) {
        self.whole().await;
        self.traffic.as_mut().expect("there is traffic").round().await;
        self.whole().await;
    }

    /// Waits until every controller sees the same healthy cluster, with every host attached to one of them.
    pub async fn whole(&self) {
        wait_for("the cluster to be whole", async || {
            let mut views = Vec::new();
            for address in &self.cluster.addresses {
                let client = Client::builder().profile(self.cluster.profile()).controllers([address]).connect().await;
                let status = client.ok()?.status().await.ok()?;
                (status.store.healthy && status.store.problems.is_empty()).then(|| views.push(status.controllers))?;
            }
            views.dedup();
            let [controllers] = &views[..] else { return None };
            (controllers.len() == SIZE && controllers.iter().any(|one| one.leader)).then_some(())?;
            let hosts = self.cluster.client.hosts("").await.ok()?;
            let held = |id: &str| controllers.iter().any(|controller| controller.id == id);
            hosts.iter().all(|host| host.state == HostState::Online && held(&host.controller)).then_some(())
        })
        .await;
    }

    /// The index of the controller that holds an agent's stream.
    pub async fn controller_of(&self, agent: usize) -> usize {
        let client = &self.cluster.client;
        wait_for("a host to be attached", async || {
            let id = client.hosts(host(agent).as_str()).await.ok()?.pop()?.controller;
            let holder = client.status().await.ok()?.controllers.into_iter().find(|one| one.id == id)?;
            self.cluster.addresses.iter().position(|address| *address == holder.address)
        })
        .await
    }

    /// Returns an agent that is attached to this controller, moving one there if there is none.
    pub async fn agent_at(&mut self, controller: usize) -> usize {
        for agent in 0..SIZE {
            if self.controller_of(agent).await == controller {
                return agent;
            }
        }
        self.move_agent(0, controller).await;
        0
    }

    /// Restarts an agent until it picks this controller.
    pub async fn move_agent(&mut self, agent: usize, controller: usize) {
        in_time("an agent to pick a controller", async {
            while self.controller_of(agent).await != controller {
                self.restart_agent(agent).await;
            }
        })
        .await;
    }

    /// Stops an agent with TERM, starts it again and waits until it has attached.
    pub async fn restart_agent(&mut self, agent: usize) {
        let (from, daemon) = (self.now(), &mut self.cluster.agents[agent]);
        daemon.stop().await.exits(0);
        daemon.restart();
        daemon.process().wait_to_print("attached to").await;
        self.fault(FaultKind::Impaired(host(agent)), from);
    }

    /// Waits until `leasehand status` shows something. It must answer each time.
    pub async fn status(&self, what: &str, shows: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("status to show {what}"), async || {
            Some(self.cluster.cli(["status", "--json"]).run().await.exits(0).json()).filter(&shows)
        })
        .await
    }

    pub async fn submit(&self, target: impl ToString, step: Step) -> RunId {
        let run = self.record.submit(&self.cluster.client, self.record.workflow(&target.to_string(), step), "").await;
        run.unwrap_or_else(|| panic!("a submission failed: {:?}", self.record.notes().errors))
    }

    /// Waits until the log shows the end of each run, and asserts that each succeeded.
    pub async fn succeed(&self, runs: &BTreeSet<RunId>) {
        let (mut left, mut read) = (runs.clone(), 0);
        wait_until("the runs to end", || {
            let events = &self.record.notes().history.event_readers[0].events;
            for run in events[read..].iter().filter_map(|event| event.run.as_ref()).filter(|run| run.state.is_final()) {
                assert!(!left.remove(&run.id) || run.state == RunState::Succeeded, "{run:?}");
            }
            read = events.len();
            left.is_empty()
        })
        .await;
    }

    pub async fn run_everywhere(&self, client: &Client) {
        self.run_on("all", client).await;
    }

    /// Runs a new job on these hosts, and asserts that each succeeds.
    pub async fn run_on(&self, target: &str, client: &Client) {
        let workflow = self.record.workflow(target, self.record.step(Task::default()));
        let run = self.record.submit(client, workflow, "").await.expect("the run is accepted");
        let ended = in_time("a new run to end", client.wait(run)).await.unwrap();
        assert_eq!(ended.state, RunState::Succeeded, "{ended:?}");
    }
}
