//! No event is lost to a failover, a dead receiver or retention, unless that is recorded.

use std::collections::BTreeSet;

use http::Response;
use leasehand_client::{EventKind, NotificationState};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, wait_for};
use leasehand_tests::receiver::HttpReceiver;
use serde_json::json;

use super::{FAILURES, add, give_up_an_event, status};
use crate::archive::{make_runs, with_offline_host};

#[tokio::test]
async fn a_thousand_failures_are_each_delivered_though_the_leader_is_killed_and_the_receiver_is_down() {
    let (etcd, mut receiver) = (EtcdCluster::start(1).await, HttpReceiver::start().await);
    let mut cluster = with_offline_host(Cluster::builder().etcd(etcd.endpoints(), 2)).await;
    add(&cluster, "pager", &format!("{FAILURES}\nwebhook: {{url: '{}'}}", receiver.url("/"))).await.exits(0);
    let mut runs = make_runs(&cluster, 200).await;
    receiver.wait_for_posts("/", 1).await;
    receiver.go_down().await;
    runs.extend(make_runs(&cluster, 400).await);
    status(&cluster, "pager", |status| status.failing_since.is_some()).await;
    let leader = cluster.leader().await;
    cluster.controllers[leader].kill();
    runs.extend(make_runs(&cluster, 400).await);
    receiver.come_up().await;

    let done = status(&cluster, "pager", |status| status.delivered >= 1_000 && status.backlog == 0).await;
    let events = receiver.events("/");
    let told = BTreeSet::from_iter(events.iter().map(|event| event["data"]["run"].as_str().unwrap().parse().unwrap()));
    assert_eq!((told.len(), told, done.given_up), (1_000, BTreeSet::from_iter(runs), 0));
    assert!(events.iter().all(|event| event["failed_hosts"] == json!(["h2"])));
    assert!(receiver.posts("/").len() <= 20, "{} messages", receiver.posts("/").len());
}

#[tokio::test]
async fn an_event_that_always_gets_a_500_holds_up_no_other_and_is_kept() {
    let (cluster, receiver) = (Cluster::start(0).await, HttpReceiver::start().await);
    receiver.respond(|post| {
        let status = if post.body.contains("ping/bad") { 500 } else { 200 };
        Response::builder().status(status).body(String::new()).unwrap()
    });
    add(&cluster, "hook", &format!("match: ping/*\nwebhook: {{url: '{}'}}", receiver.url("/"))).await.exits(0);
    cluster.client.emit("ping/bad").await.unwrap();
    let good = cluster.client.emit("ping/good").await.unwrap().seq;
    let after = status(&cluster, "hook", |status| status.delivered == 1).await;
    assert_eq!((receiver.seqs("/"), after.backlog, after.given_up), ([good].into(), 1, 0));
}

#[tokio::test]
async fn a_backlog_outlasts_retention_and_what_is_given_up_is_told_to_another_notifier() {
    let mut cluster = with_offline_host(Cluster::builder().controller_args(["--retain", "1s"])).await;
    let (mut away, other) = (HttpReceiver::start().await, HttpReceiver::start().await);
    away.go_down().await;
    add(&cluster, "patient", &format!("match: kept\nwebhook: {{url: '{}'}}", away.url("/"))).await.exits(0);
    let watcher = format!("match: cluster/*/notifier_gave_up\nwebhook: {{url: '{}'}}", other.url("/"));
    add(&cluster, "watcher", &watcher).await.exits(0);
    let kept = cluster.client.emit("kept").await.unwrap().seq;
    give_up_an_event(&cluster).await;
    let loss = other.wait_for_posts("/", 1).await[0].json()["events"][0]["data"].clone();
    assert!(loss["notifier"] == "dead" && loss["reason"].as_str().unwrap().contains("refused"), "{loss}");
    assert_eq!(cluster.client.notifier("dead").await.unwrap().deliveries[0].state, NotificationState::GivenUp);

    // These push the event into the archive. Once they have expired, it would have too.
    let last = make_runs(&cluster, 500).await[499].to_string();
    wait_for("the runs to expire", async || cluster.client.run(&last).await.err()).await;
    cluster.controllers[0].restart();
    away.come_up().await;
    status(&cluster, "patient", |status| status.delivered == 1).await;
    assert_eq!(away.seqs("/"), [kept].into());
    wait_for("retention to pass every notifier", async || cluster.events("lost").await.is_empty().then_some(())).await;
}

#[tokio::test]
async fn a_restore_keeps_a_notifier_and_sends_nothing_old_again() {
    let (mut cluster, receiver) = (Cluster::start(0).await, HttpReceiver::start().await);
    add(&cluster, "hook", &format!("match: ping\nwebhook: {{url: '{}'}}", receiver.url("/"))).await.exits(0);
    let before = cluster.client.notifier("hook").await.unwrap().notifier;
    cluster.client.emit("ping").await.unwrap();
    let file = cluster.sandbox.work("backup");
    cluster.cli(["backup", &file]).run().await.exits(0);
    receiver.wait_for_posts("/", 1).await;
    cluster.controllers[0].stop().await.exits(0);
    cluster.sandbox.leasehand(["restore", &file, "--dir", &cluster.controllers[0].dir]).run().await.exits(0);
    cluster.controllers[0].restart();

    let later = cluster.client.emit("ping").await.unwrap().seq;
    assert_eq!(status(&cluster, "hook", |status| status.cursor >= later).await.notifier, before);
    assert!(receiver.events("/").len() == 2 && receiver.seqs("/").contains(&later));
    let losses = cluster.events("cluster/hook/notifier_gave_up").await;
    assert!(losses.len() == 1 && losses[0].kind == EventKind::NotifierGaveUp && losses[0].data.contains("restored"));
}
