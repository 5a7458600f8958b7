//! A cluster on S3, with TLS to etcd, whose blob store goes away.

use leasehand_client::Stream;
use leasehand_tests::etcd::EtcdOptions;
use leasehand_tests::harness::{Cluster, in_time, unused_address};
use leasehand_tests::history::FaultKind;
use leasehand_tests::proxy::Proxy;
use leasehand_tests::s3::S3Server;

use crate::rig::{Expect, Rig, SIZE, Task, USUAL_LEASE, host, turn};

#[tokio::test(flavor = "multi_thread")]
async fn jobs_and_live_output_go_on_while_the_blob_store_is_unreachable() {
    let turn = turn().await;
    let Some(s3) = S3Server::start().await else { return };
    let proxy = Proxy::start(s3.settings().endpoint.unwrap().trim_start_matches("http://")).await;
    let builder = Cluster::builder().controller_args(["--blobs", &s3.location("cluster")]);
    let builder = s3.environment().iter().fold(builder, |builder, (name, value)| builder.controller_env(name, value));
    let builder = builder.controller_env("AWS_ENDPOINT_URL_S3", &format!("http://{}", proxy.address()));
    let mut rig = Rig::build(turn, USUAL_LEASE, EtcdOptions { quota: None, tls: true }, builder).await;
    rig.start_traffic().await;

    let stranger = rig.cluster.controllers[0].launch.clone().without("--listen").without("--blobs");
    let stranger = stranger.args(["--listen", &unused_address(), "--blobs", &s3.location("elsewhere")]);
    stranger.run().await.exits(2).says("marker");
    rig.whole().await;

    for stalled in [false, true] {
        // Neither is followed through the controller that holds its host, so their output is relayed.
        let mut witnesses = Vec::new();
        for agent in 0..2 {
            witnesses.push(rig.witness(host(agent), (rig.controller_of(agent).await + 1) % SIZE, |_| {}).await);
        }
        let (from, client) = (rig.now(), rig.client(0).await);
        match stalled {
            true => proxy.stall(None),
            false => proxy.reset(None),
        }
        rig.status("the blob store's problem", |shown| shown["blobs"]["healthy"] == false).await;
        let began = rig.now();
        rig.run_everywhere(&client).await;
        rig.speed(&format!("a new run while S3 {}", if stalled { "hangs" } else { "refuses" }), began);

        let chatty = rig.submit(host(2), rig.record.step(Task { beats: 10, lines: 500, ..Task::default() })).await;
        let live = in_time("a chatty run to end", rig.cluster.transcript(chatty)).await;
        assert_eq!((live.stdout().lines().count(), live.dropped), (5000, 0));
        if stalled {
            let (leader, from) = (rig.cluster.leader().await, rig.now());
            rig.cluster.controllers[leader].stop().await.exits(0);
            rig.run_everywhere(&client).await;
            rig.speed("TERM of the leader while S3 hangs, to a new run's end", from);
            rig.cluster.controllers[leader].restart();
            rig.fault(FaultKind::Controller, from);
        }
        for witness in &mut witnesses {
            witness.speaks().await;
        }
        proxy.heal();
        // A result waits a little for its output to be stored.
        (0..SIZE).for_each(|agent| rig.fault(FaultKind::Impaired(host(agent)), from));
        rig.whole().await;
        rig.hear(witnesses).await;
        assert!(rig.cluster.transcript(chatty).await.bytes(Stream::Stdout) == live.bytes(Stream::Stdout));
    }
    rig.finish(Expect::NoLoss).await;
}
