//! What Slack, PagerDuty and a mail server get. Each is stood in for on loopback.

use std::time::Duration;

use leasehand_client::{HostState, Step, Workflow};
use leasehand_tests::harness::{Cluster, wait_for};
use leasehand_tests::receiver::HttpReceiver;
use serde_json::{Value, json};

use super::{FAILURES, add, python, set_secret, status};

const HOSTILE: &str = "<!channel> & @here\r\nBcc: eve@example.com";

#[tokio::test]
async fn a_page_is_resolved_on_recovery_and_a_chat_message_mentions_nobody() {
    let mut cluster = Cluster::builder().hosts(2).lease(Duration::from_secs(3)).start().await;
    let receiver = HttpReceiver::start().await;
    set_secret(&cluster, "routing", "R0UT1NG\n").await;
    set_secret(&cluster, "chat", &receiver.url("/slack")).await;
    let pager = format!(
        "match: [run/*/finished, host/h2/offline]\nwhen: event.data.state | default('') != 'succeeded'\n\
         pagerduty: {{routing_key_secret: routing, severity: Critical, url: '{}'}}",
        receiver.url("/pager")
    );
    add(&cluster, "pager", &pager).await.exits(0);
    add(&cluster, "chat", &format!("{FAILURES}\nslack: {{url_secret: chat}}")).await.exits(0);
    let backup = |step| {
        let mut workflow = Workflow::new("h1", step);
        workflow.name = "backup".into();
        cluster.client.submit(workflow)
    };
    backup(cluster.shell("exit 7")).await.unwrap();
    let trigger = receiver.wait_for_posts("/pager", 1).await[0].json();
    let summary = trigger["payload"]["summary"].as_str().unwrap();
    assert!(summary.ends_with("(backup) failed on h1: exit code 7"), "{summary}");
    assert!(trigger["routing_key"] == "R0UT1NG" && trigger["payload"]["severity"] == "critical", "{trigger}");
    backup(Step::exec(["true"])).await.unwrap();
    receiver.wait_for_posts("/pager", 2).await;

    cluster.agents[1].kill();
    status(&cluster, "pager", |status| status.open_alerts == 1 && status.delivered == 3).await;
    cluster.controllers[0].restart();
    cluster.agents[1].restart();
    cluster.wait_for_host("h2", HostState::Online).await;
    receiver.wait_for_posts("/pager", 4).await;
    cluster.cli(["notifier", "test", "pager"]).run().await.exits(0);
    let posts = Vec::from_iter(receiver.posts("/pager").iter().map(|post| post.json()));
    let actions = Value::from_iter(posts.iter().map(|post| json!([post["event_action"], post["dedup_key"]])));
    let keys = [&json!("leasehand/pager/workflow/backup"), &json!("leasehand/pager/host/h2"), &posts[4]["dedup_key"]];
    assert_eq!(
        actions,
        Value::from_iter(keys.iter().flat_map(|key| [json!(["trigger", key]), json!(["resolve", key])]))
    );

    cluster.execute("h1", Step::exec(["false", HOSTILE])).await;
    let text = receiver.wait_for_posts("/slack", 2).await[1].json()["text"].as_str().unwrap().to_owned();
    assert!(text.contains("&lt;!channel&gt; &amp;") && !text.contains("@here") && !text.contains("\nBcc"), "{text}");
}

#[tokio::test]
async fn mail_goes_over_tls_to_a_server_with_a_private_ca_and_gains_no_header() {
    let cluster = Cluster::start(1).await;
    let server =
        python(&cluster).args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scenarios/notifiers/smtp.py")]).spawn();
    server.wait_to_print("\n").await;
    let ports: Value = serde_json::from_str(&server.stdout()).unwrap();
    set_secret(&cluster, "mail", "correct horse").await;
    set_secret(&cluster, "wrong", "battery staple").await;
    let file = |port: &str, tls: &str, secret: &str, ca: &str| {
        format!(
            "{FAILURES}\n{ca}\nemail: {{server: 127.0.0.1, port: {}, tls: {tls}, user: ops, password_secret: {secret}, \
             from: Leasehand <leasehand@example.com>, to: [{tls}@example.com]}}",
            ports[port]
        )
    };
    for (keys, why) in [
        (file("starttls", "starttls", "mail", ""), "certificate"),
        (file("starttls", "starttls", "wrong", "ca: ca.pem"), "535"),
        (file("plain", "starttls", "mail", "ca: ca.pem"), "STARTTLS"),
    ] {
        add(&cluster, "starttls", &keys).await.exits(0);
        let said = cluster.cli(["notifier", "test", "starttls"]).run().await.exits(1).stdout;
        assert!(said.contains(why), "{said}");
    }
    for tls in ["starttls", "implicit"] {
        add(&cluster, tls, &file(tls, tls, "mail", "ca: ca.pem\ndashboard: https://ops.example.test")).await.exits(0);
    }

    let run = cluster.execute("h1", Step::exec(["false", HOSTILE])).await.run().id;
    let lines = || Vec::from_iter(server.stdout().lines().skip(1).filter_map(|line| line.parse::<Value>().ok()));
    for mail in wait_for("two mails", async || Some(lines()).filter(|mails| mails.len() == 2)).await {
        let (subject, text) = (mail["headers"]["Subject"].as_str().unwrap(), mail["text"].as_str().unwrap());
        assert!(subject.starts_with(&format!("[leasehand] run {run}")) && mail["headers"]["Bcc"].is_null(), "{mail}");
        assert!(mail["to"] == json!([mail["headers"]["To"]]) && mail["encrypted"] == true, "{mail}");
        assert!(text.contains("on h1: failed: exit code 1"), "{text}");
        // The link takes the place of the command.
        let link = format!("https://ops.example.test/#/runs/{run}");
        assert!(text.contains(&link) && !text.contains("leasehand show"), "{text}");
    }
}
