//! A client that knows one controller of several carries on when that one fails.

use std::path::Path;

use leasehand_client::{HostState, JobState, Step, Workflow};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, GATE, Transcript, unused_address, wait_for, wait_until};
use leasehand_transport::Credentials;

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
