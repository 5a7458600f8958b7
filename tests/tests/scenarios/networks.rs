//! Slow links, bad name servers and proxies.

use std::fs;
use std::net::UdpSocket;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use leasehand_client::JobState;
use leasehand_tests::harness::{Cluster, GATE, Launch, Network, unused_address, wait_for};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::noise;

/// A controller and the host `h1` in one network, and a cable from there to another.
struct Site {
    cluster: Cluster,
    core: Network,
    far: Network,
    port: String,
}

impl Site {
    /// The calling thread must have entered `core`.
    async fn start(core: Network, far: Network) -> Site {
        core.join(&far, 1).await;
        let mut cluster = Cluster::start(1).await;
        let address = cluster.addresses[0].clone();
        let port = address.rsplit_once(':').unwrap().1.to_owned();
        let controller = &mut cluster.controllers[0];
        controller.stop().await;
        let launch = controller.launch.clone().without("--listen");
        controller.launch = launch.args(["--listen", &format!("0.0.0.0:{port}"), "--advertise", &address]);
        controller.restart();
        cluster.leader().await;
        Site { cluster, core, far, port }
    }

    /// Gives the cable a rate and three seconds of buffer in each direction, which CUBIC fills if it may.
    async fn shape(&self, rate: &str) {
        for end in [&self.core, &self.far] {
            end.ip("route replace 10.0.1.0/24 dev cable1 congctl cubic").run().await.exits(0);
            let shape = format!("qdisc add dev cable1 root tbf rate {rate} burst 3200 latency 3s");
            end.hold(self.cluster.sandbox.program("tc").args(shape.split(' '))).run().await.exits(0);
        }
    }

    /// What waits to go over the cable, in both directions.
    async fn queued_bytes(&self) -> u64 {
        let mut bytes = 0;
        for end in [&self.core, &self.far] {
            let show = self.cluster.sandbox.program("tc").args(["-s", "-j", "qdisc", "show", "dev", "cable1"]);
            bytes += end.hold(show).run().await.exits(0).json()[0]["backlog"].as_u64().unwrap();
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
        bytes
    }

    async fn far_agent(&self, name: &str, controller: &str) -> Launch {
        let launch = self.cluster.agent(name, &self.cluster.token(&[]).await).without("--controller");
        self.far.hold(launch.args(["--controller", &format!("{controller}:{}", self.port)]))
    }

    fn far_cli(&self, controller: &str, args: &[&str]) -> Launch {
        self.far.hold(self.cluster.cli(["--controller", &format!("{controller}:{}", self.port)]).args(args))
    }

    /// Gives a program its own copies of these files of `/etc`.
    fn with_etc(&self, launch: Launch, files: &[(&str, &str)]) -> Launch {
        let mount = |(name, text): &(&str, &str)| {
            format!("mount --bind {} /etc/{name}", self.cluster.sandbox.write(name, text))
        };
        let script = format!("{} && exec \"$@\"", files.iter().map(mount).collect::<Vec<_>>().join(" && "));
        launch.through(["unshare", "--mount", "sh", "-c", &script, "sh"])
    }

    /// Enrols a host, and has the CLI read output from it that needs the second connection, all by the name `ctl.test`.
    async fn use_by_name(&mut self, files: &[(&str, &str)]) {
        let agent = self.with_etc(self.far_agent("leaf", "ctl.test").await, files);
        self.cluster.start_agent("leaf", agent).await;
        let run = self.with_etc(self.far_cli("ctl.test", &["run", "leaf", "--", "seq", "100000"]), files);
        assert_eq!(run.run().await.exits(0).stdout.lines().count(), 100_000);
    }

    /// Moves data over the cable beside a guarded job on `leaf`, which its host kills if it loses its lease.
    async fn beside_a_guarded_job(&self, transfer: Launch) {
        let cluster = &self.cluster;
        let mut guarded = cluster.shell(&format!("echo $$ > guarded; {GATE}"));
        guarded.locks.push("db".parse().unwrap());
        let run = cluster.submit("leaf", guarded).await;
        cluster.sandbox.pid_in("guarded").await;
        let (transfer, mut longest) = (transfer.spawn(), 0);
        wait_for("the transfer to end", async || {
            longest = longest.max(self.queued_bytes().await);
            transfer.has_exited().then_some(())
        })
        .await;
        transfer.wait().await.exits(0);
        assert!(
            (1..64_000).contains(&longest),
            "the link's queue reached {longest} bytes, and it sends 64,000 a second"
        );
        cluster.open_gate();
        assert_eq!(cluster.transcript(run).await.job().state, JobState::Succeeded);
        let log = cluster.agents.last().unwrap().process().stderr();
        assert!(!log.contains("a heartbeat was not answered"), "{log}");
    }
}

async fn networks() -> Option<(Network, Network)> {
    Some((Network::create().await?, Network::create().await?))
}

#[tokio::test]
async fn a_silent_name_server_only_slows_the_first_dial() {
    let Some((core, far)) = networks().await else { return };
    let _silent = {
        let _inside = far.enter();
        UdpSocket::bind("127.0.0.53:53").unwrap()
    };
    let _inside = core.enter();
    let resolver = "nameserver 127.0.0.53\noptions timeout:5 attempts:1\n";
    let files = [
        ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: dns files\n"),
        ("resolv.conf", resolver),
        ("hosts", "10.0.1.1 ctl.test\n"),
    ];
    Site::start(core, far).await.use_by_name(&files).await;
}

#[tokio::test]
async fn an_address_that_drops_packets_does_not_hide_the_next() {
    let Some((core, far)) = networks().await else { return };
    let _inside = core.enter();
    let mut site = Site::start(core, far).await;
    site.far.ip("neighbour add 10.0.1.3 lladdr 02:00:00:00:00:01 dev cable1").run().await.exits(0);
    site.use_by_name(&[("host.conf", "multi on\n"), ("hosts", "10.0.1.3 ctl.test\n10.0.1.1 ctl.test\n")]).await;
}

#[tokio::test]
async fn a_client_behind_a_slow_link_syncs() {
    let Some((core, far)) = networks().await else { return };
    let _inside = core.enter();
    let site = Site::start(core, far).await;
    site.shape("1mbit").await;
    let (data, sandbox) = (noise(2 << 20), &site.cluster.sandbox);
    let (source, dest) = (sandbox.write("source", &data), format!("h1:{}", sandbox.work("copy")));
    site.far_cli("10.0.1.1", &["sync", &source, &dest]).run().await.exits(0);
    assert!(fs::read(sandbox.work("copy")).unwrap() == data);
}

#[tokio::test]
async fn a_client_behind_a_slow_link_fetches() {
    let Some((core, far)) = networks().await else { return };
    let _inside = core.enter();
    let site = Site::start(core, far).await;
    site.shape("256kbit").await;
    let (data, sandbox) = (noise(600 << 10), &site.cluster.sandbox);
    site.far_cli("10.0.1.1", &["fetch", &format!("h1:{}", sandbox.write("source", &data)), "back"])
        .run()
        .await
        .exits(0);
    assert!(fs::read(sandbox.work("back/h1/source")).unwrap() == data);
}

#[tokio::test]
async fn output_over_a_slow_link_delays_no_heartbeat() {
    let Some((core, far)) = networks().await else { return };
    let _inside = core.enter();
    let mut site = Site::start(core, far).await;
    let agent = site.far_agent("leaf", "10.0.1.1").await;
    site.cluster.start_agent("leaf", agent).await;
    site.shape("512kbit").await;
    let (data, cluster) = (noise(900 << 10), &site.cluster);
    let source = format!("leaf:{}", cluster.sandbox.write("source", &data));
    site.beside_a_guarded_job(cluster.cli(["fetch", &source, "back"])).await;
    assert!(fs::read(cluster.sandbox.work("back/leaf/source")).unwrap() == data);
}

#[tokio::test]
async fn a_download_through_a_relay_over_a_slow_link_delays_no_heartbeat() {
    let Some((core, far)) = networks().await else { return };
    let _inside = core.enter();
    let mut site = Site::start(core, far).await;
    let relay = site.cluster.agent("gate", &site.cluster.token(&[]).await).args(["--relay", "10.0.1.1:7500"]);
    site.cluster.start_agent("gate", relay).await;
    site.port = "7500".into();
    let agent = site.far_agent("leaf", "10.0.1.1").await;
    site.cluster.start_agent("leaf", agent).await;
    site.shape("512kbit").await;
    let sandbox = &site.cluster.sandbox;
    let (source, dest) = (sandbox.write("source", noise(1 << 20)), format!("leaf:{}", sandbox.work("copy")));
    site.beside_a_guarded_job(site.cluster.cli(["sync", &source, &dest])).await;
}

/// Connects whoever gives the password `p@ss` to one server, whatever they ask for. It keeps their requests.
async fn serve_proxy(listener: TcpListener, server: String, requests: Arc<Mutex<Vec<String>>>) {
    let mut tunnels = JoinSet::new();
    while let Ok((mut near, _)) = listener.accept().await {
        let (server, requests) = (server.clone(), requests.clone());
        tunnels.spawn(async move {
            let mut head = Vec::new();
            while !head.ends_with(b"\r\n\r\n") {
                head.push(near.read_u8().await?);
            }
            let head = String::from_utf8(head).unwrap();
            requests.lock().unwrap().push(head.lines().next().unwrap().to_owned());
            if !head.contains("Proxy-Authorization: Basic YW5uOnBAc3M=\r\n") {
                return near.write_all(b"HTTP/1.1 407 Who\r\n\r\n").await;
            }
            near.write_all(b"HTTP/1.0 200 Connection established\r\nVia: test\r\n\r\n").await?;
            copy_bidirectional(&mut near, &mut TcpStream::connect(server).await?).await.map(drop)
        });
    }
}

#[tokio::test]
async fn agents_and_clients_dial_through_a_proxy_that_resolves_the_name() {
    let Some(network) = Network::create().await else { return };
    let _inside = network.enter();
    let mut cluster = Cluster::start(0).await;
    let (address, requests, mut proxy) = (unused_address(), Arc::<Mutex<Vec<String>>>::default(), JoinSet::new());
    proxy.spawn(serve_proxy(
        TcpListener::bind(&address).await.unwrap(),
        cluster.addresses[0].clone(),
        requests.clone(),
    ));
    let (url, count) = (format!("http://ann:p%40ss@{address}"), || requests.lock().unwrap().len());

    let agent = cluster.agent("leaf", &cluster.token(&[]).await).without("--controller");
    cluster.start_agent("leaf", agent.args(["--controller", "ctl.test"]).env("LEASEHAND_PROXY", &url)).await;
    assert_eq!(requests.lock().unwrap()[0], "CONNECT ctl.test:7410 HTTP/1.1");
    let before = count();
    let printed = cluster.execute("leaf", cluster.shell("env; seq 100000")).await.stdout();
    assert!(printed.ends_with("100000\n") && !printed.contains("p%40ss"));
    wait_for("the second connection", async || (count() > before).then_some(())).await;

    let before = count();
    cluster.cli(["--proxy", &url, "hosts"]).run().await.exits(0);
    cluster.cli(["ssh", "--proxy", &url, "leaf", "true"]).run().await.exits(0);
    let by_variable = cluster.cli(["hosts"]).env("https_proxy", &url);
    by_variable.clone().env("LEASEHAND_PROXY", "env").run().await.exits(0);
    assert_eq!(count(), before + 3);
    by_variable.run().await.exits(0);
    by_variable.env("LEASEHAND_PROXY", "env").env("NO_PROXY", "127.0.0.0/8").run().await.exits(0);
    assert_eq!(count(), before + 3);

    cluster.cli(["--proxy", &address, "hosts"]).run().await.exits(4).says("wants a user and password");
    let refused = cluster.cli(["--proxy", "socks5://ann:hush@gate", "hosts"]).run().await.exits(2).says("HTTP proxy");
    assert!(!refused.stderr.contains("hush"));
    cluster.agent("other", "").args(["--proxy", "http://a b"]).run().await.exits(1).says("--proxy");
}
