//! Real etcd members on loopback, for tests to kill, freeze and restart.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use leasehand_controller::pki::{self, Authority};
use leasehand_controller::store::{EtcdSettings, EtcdStore, Span, Store};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);
/// Where `scripts/install-test-tools` puts etcd 3.5, under the home directory.
const RELEASE_3_5: &str = ".cache/leasehand-tests/etcd-3.5/usr/bin/etcd";

/// What to change from etcd's defaults.
#[derive(Clone, Copy, Debug, Default)]
pub struct EtcdOptions {
    /// The size in bytes at which etcd raises NOSPACE.
    pub quota: Option<u64>,
    /// Serve clients over TLS, and require their certificates.
    pub tls: bool,
}

/// A cluster of `etcd` processes from `PATH`. Dropping it kills them and deletes their data.
pub struct EtcdCluster {
    members: Vec<Member>,
    program: PathBuf,
    options: EtcdOptions,
    dir: TempDir,
}

struct Member {
    client: SocketAddr,
    peer: SocketAddr,
    process: Option<Child>,
}

/// The program of etcd 3.5. If it is not installed, this skips the test and returns `None`.
pub fn release_3_5() -> Option<PathBuf> {
    let program = std::env::home_dir().map(|home| home.join(RELEASE_3_5)).filter(|program| program.is_file());
    if program.is_none() {
        crate::skip("etcd 3.5, which `scripts/test --install` unpacks on Debian");
    }
    program
}

impl EtcdCluster {
    /// Starts `size` members with default settings, and waits until each of them serves.
    pub async fn start(size: usize) -> Self {
        Self::start_with(size, EtcdOptions::default()).await
    }

    /// Like [`start`](Self::start), with options.
    pub async fn start_with(size: usize, options: EtcdOptions) -> Self {
        Self::start_program("etcd".as_ref(), size, options).await
    }

    /// Like [`start_with`](Self::start_with), for another etcd than the one on `PATH`.
    pub async fn start_program(program: &Path, size: usize, options: EtcdOptions) -> Self {
        let dir = tempfile::Builder::new().prefix("leasehand-etcd-").tempdir().unwrap();
        // The cluster has a loopback address to itself, so nothing takes the ports of a member while it is down.
        let mut random = fastrand::Rng::with_seed(RandomState::new().hash_one(()));
        let ip = Ipv4Addr::new(127, random.u8(1..255), random.u8(..), random.u8(1..255));
        let ports: Vec<_> = (0..2 * size).map(|_| TcpListener::bind((ip, 0)).unwrap()).collect();
        let addresses: Vec<_> = ports.into_iter().map(|port| port.local_addr().unwrap()).collect();
        if options.tls {
            pki::init(&dir.path().join("ca"), &[ip.to_string()]).unwrap();
            let server = Authority::open(&dir.path().join("ca")).unwrap().own_credentials(&[]).unwrap();
            server.save(&dir.path().join("server")).unwrap();
        }
        let members =
            addresses.chunks(2).map(|pair| Member { client: pair[0], peer: pair[1], process: None }).collect();
        let mut cluster = Self { members, program: program.into(), options, dir };
        (0..size).for_each(|index| cluster.restart(index));
        for index in 0..size {
            cluster.wait_until_serving(index).await;
        }
        cluster
    }

    /// The members' client URLs.
    pub fn endpoints(&self) -> Vec<String> {
        let scheme = if self.options.tls { "https" } else { "http" };
        self.members.iter().map(|member| format!("{scheme}://{}", member.client)).collect()
    }

    /// What a controller needs to use this cluster.
    pub fn settings(&self) -> EtcdSettings {
        let file = |name| self.options.tls.then(|| self.dir.path().join("ca/admin").join(name));
        EtcdSettings { endpoints: self.endpoints(), ca: file("ca.pem"), cert: file("cert.pem"), key: file("key.pem") }
    }

    /// A store that tries these members, in this order.
    pub async fn store(&self, members: &[usize]) -> EtcdStore {
        let endpoints = members.iter().map(|&index| self.endpoints().swap_remove(index)).collect();
        EtcdStore::connect(EtcdSettings { endpoints, ..self.settings() }).await.unwrap()
    }

    /// A member's process id, unless it has been killed.
    pub fn pid(&self, index: usize) -> Option<u32> {
        self.members[index].process.as_ref().map(Child::id)
    }

    /// Waits until exactly one member leads, and returns its index.
    pub async fn leader(&self) -> usize {
        let store = EtcdStore::connect(self.settings()).await.unwrap();
        self.wait_for("etcd to have one leader", async || {
            let members = store.health().await.ok()?.members;
            let mut leaders = (0..members.len()).filter(|&index| members[index].leader);
            leaders.next().filter(|_| leaders.next().is_none())
        })
        .await
    }

    /// Waits until a member answers a linearizable read.
    pub async fn wait_until_serving(&self, index: usize) {
        let store = self.store(&[index]).await;
        self.wait_for("an etcd member to serve", async || store.range(&Span::key("ready"), 1, None).await.ok()).await;
    }

    /// Kills a member with SIGKILL.
    pub fn kill(&mut self, index: usize) {
        if let Some(mut process) = self.members[index].process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    /// Stops a member with SIGSTOP, and waits until all of its threads have stopped.
    pub fn freeze(&self, index: usize) {
        let pid = self.signal(index, Signal::STOP);
        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
    }

    /// Lets a frozen member run again.
    pub fn thaw(&self, index: usize) {
        self.signal(index, Signal::CONT);
    }

    /// Starts a member again with its data and ports, killing it first if need be. It does not wait.
    pub fn restart(&mut self, index: usize) {
        self.kill(index);
        let (client, peer) = (&self.endpoints()[index], &format!("http://{}", self.members[index].peer));
        let peers: Vec<_> = self.members.iter().enumerate().map(|(i, m)| format!("m{i}=http://{}", m.peer)).collect();
        let mut etcd = Command::new(&self.program);
        // The user's ETCD_* variables would clash with the flags, and a proxy setting would divert the peers' traffic.
        etcd.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).current_dir(self.dir.path());
        if cfg!(target_arch = "aarch64") {
            etcd.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        etcd.args(["--name", &format!("m{index}"), "--initial-cluster", &peers.join(",")])
            .args(["--listen-client-urls", client, "--advertise-client-urls", client])
            .args(["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer])
            .args(self.options.quota.map(|bytes| format!("--quota-backend-bytes={bytes}")));
        if self.options.tls {
            etcd.args(["--cert-file=server/cert.pem", "--key-file=server/key.pem"])
                .args(["--client-cert-auth", "--trusted-ca-file=server/ca.pem"]);
        }
        let log =
            File::options().create(true).append(true).open(self.dir.path().join(format!("m{index}.log"))).unwrap();
        let process = etcd.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn();
        self.members[index].process = Some(process.expect("etcd is on PATH (Debian's package is etcd-server)"));
    }

    fn signal(&self, index: usize, signal: Signal) -> Pid {
        let pid = Pid::from_child(self.members[index].process.as_ref().expect("the member has not been killed"));
        kill_process(pid, signal).unwrap();
        pid
    }

    async fn wait_for<T>(&self, what: &str, probe: impl AsyncFn() -> Option<T>) -> T {
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            if let Some(found) = probe().await {
                return found;
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        let log = |index| fs::read_to_string(self.dir.path().join(format!("m{index}.log"))).unwrap_or_default();
        panic!("gave up waiting for {what}:\n{}", (0..self.members.len()).map(log).collect::<String>());
    }
}

impl Drop for EtcdCluster {
    fn drop(&mut self) {
        (0..self.members.len()).for_each(|index| self.kill(index));
    }
}
