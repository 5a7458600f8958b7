//! A client that knows one controller of several carries on when that one fails.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use leasehand_client::{Controller, HostState, JobState, Step, Workflow};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, GATE, Transcript, procfs, unused_address, wait_for, wait_until};
use leasehand_transport::Credentials;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::restarts::assert_job_carries_on;

#[tokio::test]
async fn a_job_carries_on_when_the_leader_is_killed() {
    let etcd = EtcdCluster::start(1).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 3).start().await;
    assert_job_carries_on(cluster, async |cluster| {
        let leader = cluster.leader().await;
        cluster.controllers[leader].kill();
    })
    .await;
}

/// Silent connections stand for the hosts of the dead leader, which all dial at once.
#[tokio::test]
async fn a_follower_links_to_a_new_leader_that_is_too_busy_to_take_a_connection() {
    const HANDSHAKES_AT_ONCE: usize = 1_024;
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 3).hosts(0).start().await;
    let leader = cluster.leader().await;
    let others = Vec::from_iter((0..3).filter(|index| *index != leader));
    let client = cluster.connect(&cluster.addresses[others[0]..=others[0]]).await;
    let registered = async || Some(client.status().await.ok()?.controllers);
    let mut before = wait_for("all to register", async || registered().await.filter(|all| all.len() == 3)).await;
    before.retain(|controller| !controller.leader);
    for index in &others {
        cluster.connect(&cluster.addresses[*index..=*index]).await.hosts("").await.unwrap();
    }

    let crowd = |index: &usize| {
        let address = cluster.addresses[*index].clone();
        // Each is dropped after 5 s, and then dials again.
        (0..HANDSHAKES_AT_ONCE * 2).map(move |_| {
            let address = address.clone();
            async move {
                while let Ok(mut silent) = TcpStream::connect(&address).await {
                    _ = silent.read_to_end(&mut Vec::new()).await;
                }
            }
        })
    };
    let _crowd = JoinSet::from_iter(others.iter().flat_map(crowd));
    let is_busy = |index: &usize| procfs::descriptors(cluster.controllers[*index].pid()) > Some(HANDSHAKES_AT_ONCE);
    wait_until("the handshakes to fill", || others.iter().all(is_busy)).await;
    cluster.controllers[leader].kill();
    let has_new_leader = |all: &Vec<Controller>| all.len() == 2 && all.iter().any(|controller| controller.leader);
    wait_for("a new leader", async || registered().await.filter(has_new_leader)).await;
    // It evicts a follower that it has not heard for a TTL of 3 s.
    tokio::time::sleep(Duration::from_secs(5)).await;
    let ids = |all: Vec<Controller>| BTreeSet::from_iter(all.into_iter().map(|controller| controller.id));
    assert_eq!(ids(registered().await.unwrap()), ids(before));
}

#[tokio::test]
async fn a_stream_moves_from_a_frozen_controller_to_one_that_the_client_learned_of() {
    let etcd = EtcdCluster::start(1).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 2).start().await;
    let client = cluster.connect(&cluster.addresses[..1]).await;
    let step = cluster.shell(&format!("echo before; {GATE}; echo after"));
    let mut follower = client.follow(client.submit(Workflow::new("h1", step)).await.unwrap().run);
    let mut seen = Transcript::default();
    seen.read_until(&mut follower, "before\n").await;
    cluster.controllers[0].freeze().await;
    cluster.open_gate();
    seen.read_to_end(&mut follower).await;
    assert_eq!((seen.job().state, seen.stdout().as_str()), (JobState::Succeeded, "before\nafter\n"));
    client.submit(Workflow::new("h1", Step::exec(["true"]))).await.unwrap();
}

#[tokio::test]
async fn a_profile_remembers_the_controllers_that_it_learned_of() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).hosts(0).start().await;
    let profile = cluster.profile();
    let mut admin = Credentials::load(Path::new(&profile)).unwrap();
    admin.controllers.truncate(1);
    admin.save(Path::new(&profile)).unwrap();

    cluster.cli(["status"]).run().await.exits(0);
    cluster.controllers[0].stop().await.exits(0);
    cluster.cli(["hosts"]).run().await.exits(0);
}

#[tokio::test]
async fn a_leader_that_nobody_reaches_makes_way() {
    let make_way = async |controllers| {
        let etcd = EtcdCluster::start(1).await;
        let cluster = Cluster::builder().etcd(etcd.endpoints(), controllers).proxied().start().await;
        let leader = cluster.leader().await;
        cluster.proxies[leader].reset(None);
        cluster.controllers[(leader + 1) % controllers].process().wait_to_print("no link to the leader").await;
        let deposed = cluster.controllers[leader].process();
        deposed.wait_to_print("stepping down: no other controller").await;
        assert!(deposed.stderr().contains("evicting the controller"));
        wait_for("another leader", async || (cluster.leader().await != leader).then_some(())).await;
        cluster.wait_for_host("h1", HostState::Online).await;
    };
    tokio::join!(make_way(2), make_way(3));
}

#[tokio::test]
async fn a_leader_stays_when_its_only_follower_is_cut_off() {
    let etcd = EtcdCluster::start(1).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 2).proxied().hosts(0).start().await;
    let leader = cluster.leader().await;
    let follower = cluster.controllers[1 - leader].process();
    cluster.proxies[leader].reset(Some(follower.pid()));
    wait_until("three evictions", || follower.stderr().matches("registering again").count() >= 3).await;
    let log = cluster.controllers[leader].process().stderr();
    assert!(log.contains("evicting the controller") && !log.contains("no other controller"), "{log}");
}

#[tokio::test]
async fn an_address_that_answered_is_saved_though_it_named_no_other() {
    let cluster = Cluster::start(0).await;
    let profile = cluster.profile();
    let mut admin = Credentials::load(Path::new(&profile)).unwrap();
    admin.controllers = vec![unused_address()];
    admin.save(Path::new(&profile)).unwrap();
    cluster.cli(["status", "--controller", &cluster.addresses[0]]).run().await.exits(0);
    assert_eq!(Credentials::load(Path::new(&profile)).unwrap().controllers[0], cluster.addresses[0]);
}

#[tokio::test]
async fn one_address_on_the_command_line_is_enough_to_fail_over() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).hosts(0).start().await;
    let (profile, first, stranger) = (cluster.profile(), cluster.addresses[0].clone(), unused_address());
    let mut admin = Credentials::load(Path::new(&profile)).unwrap();
    admin.controllers = vec![unused_address()];
    admin.save(Path::new(&profile)).unwrap();
    cluster.cli(["status", "--controller", &format!("{first},{stranger}")]).run().await.exits(0);
    cluster.controllers[0].stop().await.exits(0);
    cluster.cli(["hosts", "--controller", &first]).run().await.exits(0);
    cluster.cli(["hosts"]).env("LEASEHAND_CONTROLLER", &first).run().await.exits(0);
    // It may be another cluster's, and the command must not land on this one instead.
    cluster.cli(["hosts", "--controller", &stranger]).run().await.exits(4);
}
