//! `leasehand ssh -L`, `-W` and `-N`, to servers on loopback.

use std::io::Read;
use std::time::Duration;

use futures::future::join_all;
use leasehand_client::{JobState, Run, RunState, Ssh, SshUpdate};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::procfs::Signal;
use leasehand_tests::harness::{Cluster, Launch, Process, in_time, is_root, skip, unused_address, wait_for};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener};

use crate::noise;
use crate::runbooks::define;
use crate::users::{add, by};

/// A destination, which the test itself serves.
struct Server {
    listener: TcpListener,
    address: String,
}

impl Server {
    async fn start() -> Server {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        Server { address: listener.local_addr().unwrap().to_string(), listener }
    }

    async fn accept(&self) -> TcpStream {
        in_time("a forwarded connection", self.listener.accept()).await.unwrap().0
    }

    /// Both ends of a connection through the local port.
    async fn pair(&self, local: &str) -> (TcpStream, TcpStream) {
        (TcpStream::connect(local).await.unwrap(), self.accept().await)
    }
}

/// Starts ssh with a `-L` from a free port, and gives that port's address.
async fn forward(ssh: Launch, destination: &str, rest: &[&str]) -> (Process, String) {
    let ssh = ssh.args(["-L", &format!("0:{destination}")]).args(rest).spawn();
    ssh.wait_to_print(&format!(" to {destination}\n")).await;
    let local = ssh.stderr().split(' ').find(|word| word.starts_with("127.0.0.1:")).unwrap().to_owned();
    (ssh, local)
}

async fn send(mut writer: impl AsyncWrite + Unpin, data: &[u8]) {
    in_time("a write", writer.write_all(data)).await.unwrap();
    writer.shutdown().await.unwrap();
}

async fn receive(mut reader: impl AsyncRead + Unpin, expected: &[u8]) {
    let mut bytes = Vec::new();
    in_time("the end of a stream", reader.read_to_end(&mut bytes)).await.unwrap();
    assert!(bytes == expected, "{} bytes came for {}", bytes.len(), expected.len());
}

/// The first end sends its all, and the second answers only once it has seen the end of that.
async fn exchange(first: impl AsyncRead + AsyncWrite, second: impl AsyncRead + AsyncWrite, length: usize) {
    let (question, answer) = (noise(length), noise(length + 1));
    let (first, second) = (tokio::io::split(first), tokio::io::split(second));
    tokio::join!(send(first.1, &question), receive(second.0, &question));
    tokio::join!(send(second.1, &answer), receive(first.0, &answer));
}

async fn last_run(cluster: &Cluster) -> Run {
    let last = async || cluster.client.runs(Default::default(), 1).await.ok()?.pop();
    wait_for("the run to end", async || last().await.filter(|run| run.state.is_final())).await
}

/// A client that is stopped waits only briefly for the host to end the run, which is otherwise cancelled.
fn assert_closed(run: &Run) {
    assert!(matches!(run.state, RunState::Succeeded | RunState::Cancelled), "{run:?}");
}

#[tokio::test]
async fn a_port_carries_bytes_whole_whichever_side_ends_first_and_its_run_is_audited() {
    let (cluster, server) = (Cluster::start(1).await, Server::start().await);
    let ann = add(&cluster, "ann", "--role operator --hosts h1").await;
    let (ssh, local) = forward(by(&cluster, &ann, "ssh"), &server.address, &["-N", "h1"]).await;
    let (near, far) = server.pair(&local).await;
    exchange(near, far, 6 << 20).await;
    let (near, far) = server.pair(&local).await;
    exchange(far, near, 5 << 20).await;
    ssh.signal(Signal::INT);
    ssh.wait().await.exits(0);

    let (run, name) = (last_run(&cluster).await, format!("ssh tunnel to {}", server.address));
    assert_closed(&run);
    assert_eq!((&*run.user, &*run.name), ("ann", &*name));
    let listed = cluster.cli(["runs", "--json"]).run().await.exits(0).stdout;
    assert!(listed.contains(&name), "{listed}");
    let trail = cluster.cli(["audit", "--user", "ann", "--json"]).run().await.exits(0).stdout;
    assert!(trail.contains(&run.id.to_string()) && trail.contains(&name), "{trail}");
}

#[tokio::test]
async fn a_tunnel_works_through_any_controller() {
    let (etcd, server) = (EtcdCluster::start(1).await, Server::start().await);
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 2).start().await;
    for address in &cluster.addresses {
        let (_ssh, local) =
            forward(cluster.cli(["ssh", "--controller", address]), &server.address, &["-N", "h1"]).await;
        let (near, far) = server.pair(&local).await;
        exchange(near, far, 3 << 20).await;
    }
}

#[tokio::test]
async fn connections_run_side_by_side_past_one_that_is_not_read() {
    let (cluster, server) = (Cluster::start(1).await, Server::start().await);
    let (_ssh, local) = forward(cluster.cli(["ssh"]), &server.address, &["-N", "h1"]).await;
    let ((stalled_near, stalled_far), backlog) = (server.pair(&local).await, noise(24 << 20));
    let mut pairs = Vec::new();
    for _ in 0..12 {
        pairs.push(server.pair(&local).await);
    }
    let others = async {
        join_all(pairs.into_iter().zip(1 << 20..).map(|((near, far), length)| exchange(near, far, length))).await;
        receive(stalled_near, &backlog).await;
    };
    tokio::join!(send(stalled_far, &backlog), others);
}

#[tokio::test]
async fn a_connection_that_is_dropped_at_one_end_fails_at_the_other_and_the_tunnel_goes_on() {
    let (cluster, server) = (Cluster::start(1).await, Server::start().await);
    let (_ssh, local) = forward(cluster.cli(["ssh"]), &server.address, &["-N", "h1"]).await;
    let (first, second, piece) = (server.pair(&local).await, server.pair(&local).await, noise(64 << 10));
    for (dropped, mut writer) in [first, (second.1, second.0)] {
        drop(dropped);
        in_time("writes to fail", async { while writer.write_all(&piece).await.is_ok() {} }).await;
    }
    let (near, far) = server.pair(&local).await;
    exchange(near, far, 10).await;
}

#[tokio::test]
async fn standard_streams_reach_a_destination_whichever_side_ends_first() {
    let (cluster, server) = (Cluster::start(1).await, Server::start().await);
    let (question, answer) = (noise(7 << 20), noise(6 << 20));
    let feed = format!(r#"exec "$@" < {}"#, cluster.sandbox.write("question", &question));
    let ssh = cluster.cli(["ssh", "-W", &server.address, "h1"]);
    let asking = ssh.clone().through(["sh", "-c", &feed, "sh"]).spawn();
    let mut far = server.accept().await;
    receive(&mut far, &question).await;
    send(far, &answer).await;
    let output = asking.wait().await.exits(0);
    assert!(output.bytes == answer && output.stderr.is_empty(), "{} bytes; {}", output.bytes.len(), output.stderr);
    let run = last_run(&cluster).await;
    assert_eq!(run.state, RunState::Succeeded);
    let shown = cluster.cli(["show", &run.id.to_string(), "--json"]).run().await.exits(0).json();
    assert_eq!(shown["jobs"][0]["outputs"]["connections"], "1", "{shown}");

    let mut ssh = ssh.spawn_piped();
    let mut far = server.accept().await;
    send(&mut far, b"hello").await;
    let upload = tokio::task::spawn_blocking(move || {
        let mut greeting = String::new();
        ssh.take_stdout().read_to_string(&mut greeting).unwrap();
        ssh.send(&question);
        ssh.close_stdin();
        (ssh, greeting)
    });
    receive(far, &noise(7 << 20)).await;
    let (ssh, greeting) = upload.await.unwrap();
    assert_eq!((&*greeting, ssh.wait().await.status.code()), ("hello", Some(0)));
}

#[tokio::test]
async fn a_destination_that_refuses_is_named_and_may_come_up_later() {
    let (cluster, address) = (Cluster::start(1).await, unused_address());
    let cause = format!("the host cannot connect to {address}: Connection refused");
    cluster.cli(["ssh", "-W", &address, "h1"]).run().await.exits(255).says(&cause);

    let (ssh, local) = forward(cluster.cli(["ssh"]), &address, &["-N", "h1"]).await;
    receive(TcpStream::connect(&local).await.unwrap(), b"").await;
    ssh.wait_to_print(&cause).await;
    let server = Server { listener: TcpListener::bind(&address).await.unwrap(), address };
    let (near, far) = server.pair(&local).await;
    exchange(near, far, 10).await;
}

#[tokio::test]
async fn a_tunnel_and_its_connections_end_with_a_cancel_its_client_its_agent_or_its_controller() {
    let (mut cluster, server) = (Cluster::start(1).await, Server::start().await);
    for name in ["cancel", "client", "agent", "controller"] {
        let (ssh, local) = forward(cluster.cli(["ssh"]), &server.address, &["-N", "h1"]).await;
        let (near, far) = server.pair(&local).await;
        match name {
            "cancel" => drop(cluster.client.cancel("last").await.unwrap()),
            "client" => ssh.signal(Signal::KILL),
            "agent" => cluster.agents[0].kill(),
            _ => cluster.controllers[0].restart(),
        }
        tokio::join!(receive(near, b""), receive(far, b""));
        if name == "agent" {
            cluster.agents[0].restart();
        }
        let output = ssh.wait().await;
        assert_eq!(output.status.code(), (name != "client").then_some(255), "{name}: {output:?}");
        assert!(name != "cancel" || output.stderr.contains("h1: cancelled"), "{output:?}");
        assert_eq!((name, last_run(&cluster).await.state), (name, RunState::Cancelled));
    }
}

#[tokio::test]
async fn a_forward_beside_a_command_lasts_as_long_as_that_and_a_bare_session_until_it_is_stopped() {
    let (cluster, server) = (Cluster::start(1).await, Server::start().await);
    let (mut ssh, local) = forward(cluster.cli(["ssh"]), &server.address, &["h1", "cat; exit 7"]).await;
    let (near, far) = server.pair(&local).await;
    exchange(near, far, 100_000).await;
    let (near, far) = server.pair(&local).await;
    ssh.send(b"typed");
    ssh.close_stdin();
    assert_eq!(ssh.wait().await.exits(7).stdout, "typed");
    tokio::join!(receive(near, b""), receive(far, b""));

    let ssh = cluster.cli(["ssh", "-N", "h1"]).spawn();
    let run =
        wait_for("a run", async || cluster.client.run("last").await.ok().filter(|run| run.name == "ssh -N")).await;
    cluster.wait_for_job(run.id, "the job to start", |job| job.state == JobState::Running).await;
    ssh.signal(Signal::TERM);
    ssh.wait().await.exits(0);
    assert_closed(&last_run(&cluster).await);
}

#[tokio::test]
async fn what_a_caller_may_not_do_or_ssh_cannot_do_is_refused_and_makes_no_run() {
    let (cluster, server) = (Cluster::start(2).await, Server::start().await);
    let (to, local) = (&server.address, unused_address());
    for (name, flags, cause) in [
        ("elsewhere", "--role operator --hosts h2", "h1"),
        ("viewer", "--role viewer", "viewer"),
        ("app", "--role operator --run-as app", "root"),
    ] {
        let profile = add(&cluster, name, flags).await;
        for words in [format!("-W {to}"), format!("-N -L {local}:{to}"), "-N".into()] {
            by(&cluster, &profile, &format!("ssh {words} root@h1")).run().await.exits(255).says(cause);
        }
    }
    for (words, cause) in [
        (format!("-R {local}:{to}"), "-R: leasehand ssh cannot do remote or dynamic port forwarding"),
        (format!("-D {local}"), "-D: leasehand ssh cannot do remote or dynamic port forwarding"),
        (format!("-L {to}:{to}"), "-L: cannot listen on port"),
    ] {
        by(&cluster, &cluster.profile(), &format!("ssh -N {words} h1")).run().await.exits(255).says(cause);
    }
    assert_eq!(cluster.client.runs(Default::default(), 10).await.unwrap(), []);
}

#[tokio::test]
async fn a_socket_is_reached_as_the_sessions_user() {
    if !is_root() {
        return skip("root");
    }
    let cluster = Cluster::start(1).await;
    let path = cluster.sandbox.work("socket");
    let listener = UnixListener::bind(&path).unwrap();
    cluster.sandbox.program("chmod").args(["600", &path]).run().await.exits(0);
    cluster.cli(["ssh", "-W", &path, "54321@h1"]).run().await.exits(255).says("Permission denied");
    let (_ssh, local) = forward(cluster.cli(["ssh"]), &path, &["-N", "h1"]).await;
    let near = TcpStream::connect(local).await.unwrap();
    exchange(near, in_time("a connection", listener.accept()).await.unwrap().0, 1 << 20).await;
}

#[tokio::test]
async fn under_a_policy_a_tunnel_waits_for_its_approval_and_its_bytes_are_not_recorded() {
    let (cluster, server) = (Cluster::start(1).await, Server::start().await);
    let sam = add(&cluster, "sam", "--role viewer").await;
    define(&cluster, "policy", "{name: prod, hosts: h1, approve: {by: [user/sam]}, record_sessions: true}").await;
    let (ssh, local) = forward(cluster.cli(["ssh"]), &server.address, &["-N", "h1"]).await;
    let near = TcpStream::connect(local).await.unwrap();
    ssh.wait_to_print("user/sam").await;
    let run = cluster.client.run("last").await.unwrap().id;
    let shown = by(&cluster, &sam, &format!("approve {run} --yes")).run().await.exits(0).stdout;
    assert!(shown.contains(&server.address), "{shown}");
    exchange(near, server.accept().await, 10).await;
    assert!(!cluster.client.run("last").await.unwrap().recorded);
}

#[tokio::test]
async fn the_sdks_tunnel_leads_only_to_the_destinations_of_its_run() {
    let (cluster, server, other) = (Cluster::start(1).await, Server::start().await, Server::start().await);
    let ssh = Ssh::new("h1").wait(Duration::from_secs(60));
    let (tunnel, mut session) = cluster.client.tunnel(ssh, [&server.address]).await.unwrap();
    let refusal = tunnel.forward(&other.address, tokio::io::empty()).await.unwrap_err();
    assert!(refusal.to_string().contains("does not lead to"), "{refusal}");
    let (near, local) = tokio::io::duplex(4_096);
    let serve = async { exchange(near, server.accept().await, 1 << 20).await };
    tokio::join!(tunnel.forward(&server.address, local), serve).0.unwrap();
    session.close();
    let last = in_time("the session's end", session.next()).await.unwrap().unwrap();
    assert!(matches!(&last, SshUpdate::Finished(job) if job.state == JobState::Succeeded), "{last:?}");
}
