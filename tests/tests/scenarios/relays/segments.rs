//! Hosts behind relays, in network namespaces that have no route to the controller.

use leasehand_tests::harness::{Cluster, Network, wait_for};

use super::{behind, kill_the_relay_in_use, lose_nothing, use_leaf, via};

/// The controller and the relay `gate` are in `core`, the relays `a` and `b` in `middle`, and `leaf` in `far`, which
/// has a cable to each of the two.
async fn start(core: &Network, middle: &Network, far: &Network) -> Cluster {
    core.join(middle, 1).await;
    middle.join(far, 2).await;
    middle.join(far, 3).await;
    far.ip("route get 10.0.1.1").run().await.exits(2).says("unreachable");
    let mut cluster = Cluster::start(0).await;
    let gate = behind(&cluster, "gate", &cluster.addresses[0]).await.args(["--relay", "10.0.1.1"]);
    cluster.start_agent("gate", gate).await;
    for (name, address) in [("a", "10.0.2.1"), ("b", "10.0.3.1")] {
        let relay = behind(&cluster, name, "10.0.1.1").await.args(["--relay", address]);
        cluster.start_agent(name, middle.hold(relay)).await;
    }
    cluster.start_agent("leaf", far.hold(behind(&cluster, "leaf", "10.0.2.1,10.0.3.1").await)).await;
    cluster
}

async fn networks() -> Option<[Network; 3]> {
    Some([Network::create().await?, Network::create().await?, Network::create().await?])
}

#[tokio::test]
async fn a_host_with_no_route_to_a_controller_works_and_outlives_one_of_its_relays() {
    let Some([core, middle, far]) = networks().await else { return };
    let _inside = core.enter();
    let mut cluster = start(&core, &middle, &far).await;
    assert_eq!(via(&cluster, "leaf").await[1..], ["gate"]);
    assert_eq!(cluster.execute("leaf", cluster.shell("readlink /proc/self/ns/net")).await.stdout().trim(), far.id());
    use_leaf(&cluster).await;
    lose_nothing(&mut cluster, async |cluster| kill_the_relay_in_use(cluster, [1, 2]).await).await;
}

#[tokio::test]
async fn cutting_the_cable_to_one_of_two_relays_in_mid_job_loses_nothing() {
    let Some([core, middle, far]) = networks().await else { return };
    let _inside = core.enter();
    let mut cluster = start(&core, &middle, &far).await;
    let (cable, spare) = if via(&cluster, "leaf").await[0] == "a" { (2, "b") } else { (3, "a") };
    lose_nothing(&mut cluster, async |cluster| {
        middle.ip(&format!("link set cable{cable} down")).run().await.exits(0);
        wait_for("the other relay to take over", async || (via(cluster, "leaf").await[0] == spare).then_some(())).await;
    })
    .await;
}
