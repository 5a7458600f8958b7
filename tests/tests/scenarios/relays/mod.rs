//! Hosts behind relays, on loopback.

mod limits;
mod segments;

use std::fs;
use std::path::Path;

use leasehand_client::{HostChange, JobState};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, GATE, Launch, unused_address, wait_for, wait_until};
use leasehand_transport::Credentials;
use serde_json::json;

use crate::noise;

/// An agent that knows only these addresses.
async fn behind(cluster: &Cluster, name: &str, upstream: &str) -> Launch {
    cluster.agent(name, &cluster.token(&[]).await).without("--controller").args(["--controller", upstream])
}

/// Returns where it listens.
async fn add_relay(cluster: &mut Cluster, name: &str, upstream: &str) -> String {
    let address = unused_address();
    cluster.start_agent(name, behind(cluster, name, upstream).await.args(["--relay", &address])).await;
    address
}

async fn via(cluster: &Cluster, name: &str) -> Vec<String> {
    cluster.client.hosts(name).await.unwrap()[0].via.iter().map(ToString::to_string).collect()
}

fn remembered(cluster: &Cluster, name: &str) -> Vec<String> {
    Credentials::load(Path::new(&cluster.agent_dir(name))).unwrap().controllers
}

/// Has `leaf` run a job, take and give a file, and echo through `leasehand ssh`.
async fn use_leaf(cluster: &Cluster) {
    assert_eq!(cluster.execute("leaf", cluster.shell("seq 100000")).await.stdout().lines().count(), 100_000);
    let data = noise(3 << 20);
    let (source, copy) = (cluster.sandbox.write("source", &data), cluster.sandbox.work("copy"));
    cluster.cli(["sync", &source, &format!("leaf:{copy}")]).run().await.exits(0);
    cluster.cli(["fetch", &format!("leaf:{copy}"), "back"]).run().await.exits(0);
    assert!(fs::read(cluster.sandbox.work("back/leaf/copy")).unwrap() == data);
    let mut ssh = cluster.cli(["ssh", "leaf", "cat; exit 7"]).spawn();
    ssh.send(&data);
    ssh.close_stdin();
    assert!(ssh.wait().await.exits(7).bytes == data);
}

/// Breaks the path of `leaf` while a job that holds a lock is printing, and checks that it ran once and whole.
async fn lose_nothing(cluster: &mut Cluster, fault: impl AsyncFnOnce(&mut Cluster)) {
    let script = "echo $$ >> starts; i=0; until [ -e gate ]; do echo $((i+=1)); sleep 0.01; done; echo $i > last";
    let work = cluster.sandbox.work("");
    let run = cluster.cli(["run", "leaf", "--lock", "db", "--cwd", &work, "--json", "--", "sh", "-c", script]).spawn();
    cluster.sandbox.pid_in("starts").await;
    fault(cluster).await;
    cluster.open_gate();
    let shown = run.wait().await.exits(0).json();
    let printed: String = (1..=cluster.sandbox.number_in("last").await).map(|line| format!("{line}\n")).collect();
    assert_eq!(shown["jobs"][0]["stdout"], printed);
    assert_eq!(cluster.sandbox.read("starts").lines().count(), 1);
    let offline = cluster.events("host/*/offline").await;
    assert!(!offline.iter().any(|event| event.tag.contains("leaf")), "{offline:?}");
}

/// Kills whichever of the agents `a` and `b`, at these places, carries `leaf`, and waits for the other to.
async fn kill_the_relay_in_use(cluster: &mut Cluster, [a, b]: [usize; 2]) {
    let (used, spare) = if via(cluster, "leaf").await[0] == "a" { (a, "b") } else { (b, "a") };
    cluster.agents[used].kill();
    wait_for("the other relay to take over", async || (via(cluster, "leaf").await[0] == spare).then_some(())).await;
}

#[tokio::test]
async fn a_host_two_relays_away_works_shows_its_path_and_remembers_only_its_relay() {
    let mut cluster = Cluster::start(0).await;
    let controller = cluster.addresses[0].clone();
    let outer = add_relay(&mut cluster, "outer", &controller).await;
    assert!(!cluster.cli(["hosts"]).run().await.exits(0).stdout.contains("VIA"));
    let inner = add_relay(&mut cluster, "inner", &outer).await;
    cluster.start_agent("leaf", behind(&cluster, "leaf", &inner).await).await;
    use_leaf(&cluster).await;

    let hosts = cluster.cli(["hosts", "--json"]).run().await.exits(0).json();
    let paths: Vec<_> = hosts.as_array().unwrap().iter().map(|host| json!([host["name"], host["via"]])).collect();
    assert_eq!(json!(paths), json!([["inner", ["outer"]], ["leaf", ["inner", "outer"]], ["outer", []]]));
    let table = cluster.cli(["hosts", "leaf"]).run().await.exits(0).stdout;
    assert!(table.contains(" VIA ") && table.contains(" inner,outer "), "{table}");

    assert_eq!(remembered(&cluster, "leaf"), [inner]);
    let leaf = &mut cluster.agents[2];
    leaf.launch = leaf.launch.clone().without("--controller");
    leaf.restart();
    leaf.process().wait_to_print("attached to").await;
    assert_eq!(via(&cluster, "leaf").await, ["inner", "outer"]);
}

#[tokio::test]
async fn killing_one_of_two_relays_in_mid_job_loses_nothing() {
    let mut cluster = Cluster::start(0).await;
    let controller = cluster.addresses[0].clone();
    let both = [add_relay(&mut cluster, "a", &controller).await, add_relay(&mut cluster, "b", &controller).await];
    cluster.start_agent("leaf", behind(&cluster, "leaf", &both.join(",")).await).await;
    lose_nothing(&mut cluster, async |cluster| kill_the_relay_in_use(cluster, [0, 1]).await).await;
}

#[tokio::test]
async fn a_relay_takes_its_hosts_along_when_it_leaves_a_frozen_controller() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).hosts(0).start().await;
    let leader = cluster.leader().await;
    let follower = cluster.addresses[1 - leader].clone();
    let relay = add_relay(&mut cluster, "relay", &follower).await;
    cluster.start_agent("leaf", behind(&cluster, "leaf", &relay).await).await;
    cluster.client = cluster.connect(&cluster.addresses[leader..=leader]).await;
    let run = cluster.submit("leaf", cluster.shell(&format!("echo $$ > job; {GATE}; echo done"))).await;
    cluster.sandbox.pid_in("job").await;
    cluster.controllers[1 - leader].freeze().await;
    cluster.open_gate();
    let ended = cluster.transcript(run).await;
    assert_eq!((ended.job().state, ended.stdout().as_str()), (JobState::Succeeded, "done\n"));
    assert_eq!(remembered(&cluster, "leaf"), [relay]);
}

#[tokio::test]
async fn a_revoked_relay_stops_forwarding() {
    let mut cluster = Cluster::start(0).await;
    let controller = cluster.addresses[0].clone();
    let relay = add_relay(&mut cluster, "relay", &controller).await;
    cluster.start_agent("leaf", behind(&cluster, "leaf", &relay).await).await;
    cluster.client.change_hosts("relay", HostChange::Revoke).await.unwrap();
    cluster.agents[1].process().wait_to_print("a relay cannot reach a controller").await;
}

#[tokio::test]
async fn an_agent_remembers_a_controller_that_is_down_and_returns_to_it() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).hosts(0).start().await;
    let [first, second] = [0, 1].map(|index| cluster.addresses[index].clone());
    cluster.start_agent("h1", behind(&cluster, "h1", &second).await).await;
    wait_until("both addresses", || remembered(&cluster, "h1").len() == 2).await;
    cluster.controllers[0].stop().await;
    wait_for("one controller", async || (cluster.client.status().await.ok()?.controllers.len() == 1).then_some(()))
        .await;
    cluster.agents[0].restart();
    cluster.agents[0].process().wait_to_print(&format!("attached to {second}")).await;
    cluster.controllers[1].stop().await;
    cluster.controllers[0].restart();
    cluster.agents[0].process().wait_to_print(&format!("attached to {first}")).await;
}
