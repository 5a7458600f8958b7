//! A notifier that knows the dashboard's address links to the page for each event.

use leasehand_client::Step;
use leasehand_tests::harness::Cluster;
use leasehand_tests::receiver::HttpReceiver;

use super::{FAILURES, add, set_secret};
use crate::runbooks::{define, detached};

const DASHBOARD: &str = "https://ops.example.test";

#[tokio::test]
async fn messages_link_to_the_run_or_the_approval_if_their_notifier_has_a_dashboard() {
    let (cluster, receiver) = (Cluster::start(1).await, HttpReceiver::start().await);
    let hook = |path| format!("webhook: {{url: '{}'}}", receiver.url(path));
    set_secret(&cluster, "slack", &receiver.url("/slack")).await;
    set_secret(&cluster, "key", "routing-key").await;
    let pager = format!("pagerduty: {{routing_key_secret: key, url: '{}'}}", receiver.url("/pager"));
    for (name, keys) in [
        ("runs", format!("{FAILURES}\n{}", hook("/runs"))),
        ("pager", format!("{FAILURES}\n{pager}")),
        ("slack", "match: run/*/approval_requested\nslack: {url_secret: slack}".to_owned()),
    ] {
        add(&cluster, name, &format!("{keys}\ndashboard: {DASHBOARD}/")).await.exits(0);
    }
    add(&cluster, "plain", &format!("{FAILURES}\n{}", hook("/plain"))).await.exits(0);
    let with_page = format!("{FAILURES}\n{}\ndashboard: '{DASHBOARD}/#/runs'", hook("/bad"));
    add(&cluster, "bad", &with_page).await.exits(2).says("the address of its first page");

    let page = format!("{DASHBOARD}/#/runs/{}", cluster.execute("h1", Step::exec(["false"])).await.run().id);
    let message = receiver.wait_for_posts("/runs", 1).await[0].json();
    assert_eq!(message["events"][0]["url"], page);
    assert_eq!(receiver.wait_for_posts("/pager", 1).await[0].json()["client_url"], page);
    assert!(!receiver.wait_for_posts("/plain", 1).await[0].body.contains("/#/"));

    define(&cluster, "policy", "{name: prod, hosts: h1, approve: {by: [group/sre]}}").await;
    let run = detached(&cluster, &cluster.profile(), "run h1 -- true").await;
    let message = receiver.wait_for_posts("/slack", 1).await.remove(0).body;
    assert!(message.contains(&format!("{DASHBOARD}/#/approvals/{run}")), "{message}");
}
