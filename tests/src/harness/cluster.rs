//! Controllers and agents that together make a cluster.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use leasehand_client::{Client, HostState, TokenSpec};
use leasehand_transport::Credentials;

use super::{Daemon, Launch, Sandbox, binaries, unused_address, wait_for};
use crate::link::Link;
use crate::proxy::Proxy;

/// Describes a cluster: by default one controller on the embedded store, and one host.
#[must_use]
pub struct ClusterBuilder {
    controllers: usize,
    hosts: usize,
    etcd: Vec<String>,
    proxied: bool,
    binaries: PathBuf,
    controller_args: Vec<String>,
    controller_env: Vec<(String, String)>,
    agent_args: Vec<String>,
}

/// A running cluster. Dropping it ends every process and deletes every file.
pub struct Cluster {
    /// The controllers, in the order of [`addresses`](Self::addresses).
    pub controllers: Vec<Daemon>,
    /// Where each controller is reached.
    pub addresses: Vec<String>,
    /// What stands before each controller, if the cluster is [`proxied`](ClusterBuilder::proxied).
    pub proxies: Vec<Proxy>,
    /// The agents, in the order in which they were added. The builder's are named `h1`, `h2` and so on.
    pub agents: Vec<Daemon>,
    /// The admin, through the SDK.
    pub client: Client,
    /// The files of all of them.
    pub sandbox: Sandbox,
    agent_args: Vec<String>,
}

impl ClusterBuilder {
    /// How many hosts to enrol.
    pub fn hosts(self, hosts: usize) -> Self {
        Self { hosts, ..self }
    }

    /// Runs `controllers` controllers on these etcd endpoints. They share a directory of blobs unless given `--blobs`.
    pub fn etcd(self, endpoints: Vec<String>, controllers: usize) -> Self {
        Self { etcd: endpoints, controllers, ..self }
    }

    /// The hosts' lease.
    pub fn lease(self, lease: Duration) -> Self {
        self.controller_args(["--lease", &format!("{}ms", lease.as_millis())])
    }

    /// Further flags for every controller.
    pub fn controller_args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.controller_args.extend(args.into_iter().map(Into::into));
        self
    }

    /// A variable for every controller.
    pub fn controller_env(mut self, name: &str, value: &str) -> Self {
        self.controller_env.push((name.into(), value.into()));
        self
    }

    /// Puts each controller behind a proxy, whose address it advertises.
    pub fn proxied(self) -> Self {
        Self { proxied: true, ..self }
    }

    /// Makes the cluster with the programs in this directory. What a test starts later is this build's, as usual.
    pub fn binaries(self, dir: &Path) -> Self {
        Self { binaries: dir.into(), ..self }
    }

    /// Further flags for every agent.
    pub fn agent_args(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.agent_args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Starts everything, and waits until there is a leader and every host is online.
    pub async fn start(mut self) -> Cluster {
        let sandbox = Sandbox::create();
        let listeners: Vec<_> = (0..self.controllers).map(|_| unused_address()).collect();
        let (mut addresses, mut proxies) = (listeners.clone(), Vec::new());
        for address in addresses.iter_mut().filter(|_| self.proxied) {
            *address = proxies.push_mut(Proxy::start(address).await).address().into();
        }
        initialise(&sandbox, &addresses, &self.binaries).await;
        if !self.etcd.is_empty() {
            if !self.controller_args.iter().any(|arg| arg == "--blobs") {
                self.controller_args.extend(["--blobs".into(), sandbox.path("blobs")]);
            }
            self.controller_args.extend(["--etcd".into(), self.etcd.join(",")]);
        }
        let mut controllers = Vec::new();
        for (index, address) in listeners.iter().enumerate() {
            let name = format!("controller-{index}");
            let dir = sandbox.path(&name);
            sandbox.program("cp").args(["-a", &sandbox.path("init"), &dir]).run().await.exits(0);
            let launch =
                sandbox.leasehand(["controller", "--dir", &dir, "--listen", address]).installed_in(&self.binaries);
            let launch = launch.args(proxies.get(index).into_iter().flat_map(|proxy| ["--advertise", proxy.address()]));
            let launch = self.controller_env.iter().fold(launch, |launch, (name, value)| launch.env(name, value));
            controllers.push(Daemon::start(launch.args(&self.controller_args).named(&name), dir));
        }
        let client = wait_for("a controller to listen", async || {
            assert!(controllers.iter().all(Daemon::is_running), "a controller ended at its start");
            Client::builder().profile(sandbox.path("init/admin")).controllers(&addresses).connect().await.ok()
        })
        .await;
        let mut cluster = Cluster {
            controllers,
            addresses,
            proxies,
            agents: Vec::new(),
            client,
            sandbox,
            agent_args: self.agent_args,
        };
        wait_for("every controller to register", async || {
            (cluster.client.status().await.ok()?.controllers.len() == self.controllers).then_some(())
        })
        .await;
        cluster.leader().await;
        let names: Vec<_> = (1..=self.hosts).map(|number| format!("h{number}")).collect();
        for name in &names {
            let launch = cluster.agent(name, &cluster.token(&[]).await).installed_in(&self.binaries);
            cluster.agents.push(Daemon::start(launch, cluster.agent_dir(name)));
        }
        for name in &names {
            cluster.wait_for_host(name, HostState::Online).await;
        }
        cluster
    }
}

/// The admin's profile is pointed at this cluster, so that no command ever dials the default address.
async fn initialise(sandbox: &Sandbox, addresses: &[String], binaries: &Path) {
    let init = sandbox.leasehand(["init", "--dir", &sandbox.path("init")]).installed_in(binaries);
    init.named("init").run().await.exits(0);
    let profile = sandbox.path("init/admin");
    let mut admin = Credentials::load(profile.as_ref()).unwrap();
    admin.controllers = addresses.into();
    admin.save(profile.as_ref()).unwrap();
}

impl Cluster {
    /// One controller on the embedded store, and `hosts` hosts.
    pub async fn start(hosts: usize) -> Cluster {
        Cluster::builder().hosts(hosts).start().await
    }

    /// Starts to describe a cluster.
    pub fn builder() -> ClusterBuilder {
        ClusterBuilder {
            controllers: 1,
            hosts: 1,
            etcd: vec![],
            proxied: false,
            binaries: binaries(),
            controller_args: vec![],
            controller_env: vec![],
            agent_args: vec![],
        }
    }

    /// The admin's profile.
    pub fn profile(&self) -> String {
        self.sandbox.path("init/admin")
    }

    /// A `leasehand` command, as the admin.
    pub fn cli(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Launch {
        self.sandbox.leasehand(args).env("LEASEHAND_PROFILE", self.profile())
    }

    /// A further client of the admin's, which starts at these addresses.
    pub async fn connect(&self, addresses: &[String]) -> Client {
        Client::builder().profile(self.profile()).controllers(addresses).connect().await.unwrap()
    }

    /// A join token for one host with these labels.
    pub async fn token(&self, labels: &[(&str, &str)]) -> String {
        let mut spec = TokenSpec::default();
        spec.labels = labels.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        self.client.create_token(spec).await.unwrap().1
    }

    /// An agent that is not started yet. It knows every controller, and has a boot id of its own.
    pub fn agent(&self, name: &str, token: &str) -> Launch {
        let (dir, controllers) = (self.agent_dir(name), self.addresses.join(","));
        if !Path::new(&boot_id_file(&dir)).exists() {
            new_boot_id(&dir);
        }
        let launch =
            self.sandbox.agent(["--dir", &dir, "--controller", &controllers, "--name", name, "--token", token]);
        launch.args(&self.agent_args).env("LEASEHAND_BOOT_ID_FILE", boot_id_file(&dir)).named(name)
    }

    /// The `--dir` of the agent of that name.
    pub fn agent_dir(&self, name: &str) -> String {
        self.sandbox.path(&format!("agent-{name}"))
    }

    /// Enrols one more host with these labels, and waits until it is online.
    pub async fn add_host(&mut self, name: &str, labels: &[(&str, &str)]) {
        let launch = self.agent(name, &self.token(labels).await);
        self.start_agent(name, launch).await;
    }

    /// Enrols one more host, which reaches the first controller over a link with this round trip.
    pub async fn add_far_host(&mut self, name: &str, round_trip: Duration) -> Link {
        let link = Link::start(&self.addresses[0], round_trip);
        let launch = self.agent(name, &self.token(&[]).await).without("--controller");
        self.start_agent(name, launch.args(["--controller", link.address()])).await;
        link
    }

    /// Starts an [`agent`](Self::agent), and waits until it is online.
    pub async fn start_agent(&mut self, name: &str, launch: Launch) {
        self.agents.push(Daemon::start(launch, self.agent_dir(name)));
        self.wait_for_host(name, HostState::Online).await;
    }

    /// Kills an agent with all of its jobs, and starts it with a new boot id. It does not wait.
    pub fn reboot(&mut self, agent: usize) {
        let agent = &mut self.agents[agent];
        agent.power_off();
        new_boot_id(&agent.dir);
        agent.restart();
    }

    /// Waits until a host is in this state.
    pub async fn wait_for_host(&self, name: &str, state: HostState) {
        wait_for(&format!("{name} to be {state}"), async || {
            self.client.hosts(name).await.ok()?.pop().filter(|host| host.state == state)
        })
        .await;
    }

    /// Waits until a running controller leads, and returns its index.
    pub async fn leader(&self) -> usize {
        wait_for("a leader", async || {
            let leader =
                self.client.status().await.ok()?.controllers.into_iter().find(|controller| controller.leader)?;
            let index = self.addresses.iter().position(|address| *address == leader.address)?;
            self.controllers[index].is_running().then_some(index)
        })
        .await
    }
}

fn boot_id_file(agent_dir: &str) -> String {
    format!("{agent_dir}.boot_id")
}

fn new_boot_id(agent_dir: &str) {
    fs::write(boot_id_file(agent_dir), fs::read("/proc/sys/kernel/random/uuid").unwrap()).unwrap();
}
