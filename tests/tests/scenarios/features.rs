//! Work that requires a feature, between builds that know it and builds that do not.

use leasehand_client::{Error, JobState, RunState, Step, Workflow};
use leasehand_controller::{Controller, EtcdSettings, Settings};
use leasehand_model::features::Feature;
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, unused_address, wait_for};

const NEXT: &[Feature] = &[Feature { name: "next", format: 99 }];

fn requiring(on_hosts: bool) -> Workflow {
    let mut workflow = Workflow::new("h1", Step::exec(["true"]));
    if on_hosts { &mut workflow.steps[0].requires } else { &mut workflow.requires }.push("next".into());
    workflow
}

/// The next release is played by a controller in this process, which says that it knows one more feature.
#[tokio::test(flavor = "multi_thread")]
async fn a_feature_waits_for_every_controller_and_its_first_use_shuts_older_ones_out() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 1).start().await;
    let mut settings = Settings::new(cluster.sandbox.path("init"));
    settings.etcd = Some(EtcdSettings { endpoints: etcd.endpoints(), ca: None, cert: None, key: None });
    (settings.blobs, settings.listen, settings.features) =
        (Some(cluster.sandbox.path("blobs")), unused_address(), NEXT);
    let newer = Controller::start(settings).await.unwrap();
    let address = newer.address().to_owned();
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let newer = tokio::spawn(newer.run(async { _ = stopped.await }));
    let registered = async |count| {
        let status = async || cluster.client.status().await.ok().filter(|status| status.controllers.len() == count);
        wait_for("the controllers to register", status).await
    };
    registered(2).await;
    cluster.client = cluster.connect(&[address]).await;
    let assert_refused = async |cluster: &Cluster| {
        let refused = cluster.client.submit(requiring(false)).await;
        assert!(matches!(&refused, Err(Error::Conflict(why)) if why.ends_with("upgrade it")), "{refused:?}");
    };
    assert_refused(&cluster).await;

    // A plan leaves the way back open, and the newer leader too refuses while the older one is registered.
    cluster.controllers[0].stop().await.exits(0);
    cluster.client.plan(requiring(false)).await.unwrap();
    cluster.controllers[0].restart();
    wait_for("the older controller to be back", async || cluster.client.plan(requiring(false)).await.err()).await;
    assert_refused(&cluster).await;
    cluster.controllers[0].stop().await.exits(0);

    wait_for("the leader to see it go", async || cluster.client.plan(requiring(false)).await.ok()).await;
    let run = cluster.client.submit(requiring(false)).await.unwrap().run;
    assert_eq!(cluster.transcript(run).await.run().state, RunState::Succeeded);
    let on_older_agent = cluster.transcript(cluster.client.submit(requiring(true)).await.unwrap().run).await;
    let job = on_older_agent.job();
    assert!(job.state == JobState::Failed && job.attempts.is_empty() && job.reason.contains("agent of h1"), "{job:?}");
    assert_eq!(cluster.events("cluster/features/enabled").await.len(), 1);
    let refused = cluster.controllers[0].launch.run().await;
    assert!(refused.stderr.contains("has format 99, which is newer"), "{}", refused.stderr);

    drop(stop);
    newer.await.unwrap().unwrap();
}
