//! A client that knows one controller of several carries on when that one fails.

use std::path::Path;

use leasehand_client::{JobState, Step, Workflow};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, GATE, Transcript};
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
    let stored = || Credentials::load(Path::new(&profile)).unwrap();
    let mut admin = stored();
    admin.controllers.truncate(1);
    admin.save(Path::new(&profile)).unwrap();
    cluster.cli(["status", "--controller", &cluster.addresses[1]]).run().await.exits(0);
    assert_eq!(stored().controllers, cluster.addresses[..1], "an address on the command line changed the profile");
    cluster.cli(["status"]).run().await.exits(0);
    cluster.controllers[0].stop().await.exits(0);
    cluster.cli(["hosts"]).run().await.exits(0);
}
