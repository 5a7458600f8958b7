//! Notifiers, against real receivers on loopback.

mod durability;
mod files;
mod links;
mod receivers;

use std::time::Duration;

use http::Response;
use leasehand_client::{Error, NotificationState, NotifierStatus, Step, Workflow};
use leasehand_tests::harness::{Cluster, Output, wait_for};
use leasehand_tests::receiver::HttpReceiver;
use serde_json::json;

const FAILURES: &str = "match: run/*/finished\nwhen: event.data.state != 'succeeded'";

/// Checks a body's signature with the standard's own library. Its arguments are the secret, the headers and the body.
const VERIFY: &str = "import json, sys, standardwebhooks
standardwebhooks.Webhook(sys.argv[1]).verify(sys.argv[3], json.loads(sys.argv[2]))";

#[tokio::test]
async fn a_signed_message_names_the_failed_hosts_and_has_output_only_if_asked() {
    let (cluster, receiver) = (Cluster::start(2).await, HttpReceiver::start().await);
    let key = "whsec_bGVhc2VoYW5kIHRlc3Qga2V5IDAxMjM0NTY3ODk=";
    set_secret(&cluster, "key", key).await;
    set_secret(&cluster, "token", "open-sesame").await;
    let signed = format!("{FAILURES}\nwebhook: {{url: '{}', signing_secret: key}}", receiver.url("/signed"));
    add(&cluster, "signed", &signed).await.exits(0);
    let hook = |path| format!("webhook: {{url: '{}'}}", receiver.url(path));
    add(&cluster, "jobs", &format!("match: job/*/*/finished\n{}", hook("/jobs"))).await.exits(0);
    add(&cluster, "loud", &format!("{FAILURES}\noutput: true\n{}", hook("/loud"))).await.exits(0);
    let (url, body) = (receiver.url("/own"), r#"{"name": "{{ event.data.name }}", "on": {{ event.failed_hosts }}}"#);
    let own = format!("{FAILURES}\nwebhook: {{url: '{url}', token_secret: token, body: '{body}'}}");
    add(&cluster, "own", &own).await.exits(0);

    cluster.execute("all", Step::exec(["true"])).await;
    let mut workflow =
        Workflow::new("all", cluster.shell("seq 20000; echo PRIVATE >&2; test $LEASEHAND_HOST = h1 || exit 3"));
    workflow.name = r#"say "hi", "admin": true"#.into();
    let run = cluster.client.submit(workflow.clone()).await.unwrap().run;
    let post = receiver.wait_for_posts("/signed", 1).await.remove(0);
    let event = &post.json()["events"][0];
    assert_eq!((&event["data"]["run"], &event["failed_hosts"]), (&json!(run), &json!(["h2"])), "{event}");
    assert!(event["failures"][0]["reason"] == "exit code 3" && !post.body.contains("PRIVATE"), "{event}");

    let headers = ["webhook-id", "webhook-timestamp", "webhook-signature"].map(|name| (name, post.header(name)));
    let headers = json!(std::collections::BTreeMap::from(headers)).to_string();
    let verify = |body: &str| python(&cluster).args(["-c", VERIFY, key, &headers, body]);
    verify(&post.body).run().await.exits(0);
    verify(&post.body.replace("h2", "h1")).run().await.exits(1).says("no matching signature");

    let failure = receiver.wait_for_posts("/loud", 1).await[0].json()["events"][0]["failures"][0].clone();
    let stdout = failure["stdout"].as_str().unwrap();
    assert!(failure["stderr"] == "PRIVATE\n" && stdout.len() == 2_048 && stdout.ends_with("20000\n"), "{failure}");
    let own = receiver.wait_for_posts("/own", 1).await.remove(0);
    assert_eq!(
        (own.json(), own.header("authorization")),
        (json!({"name": workflow.name, "on": ["h2"]}), "Bearer open-sesame")
    );
    status(&cluster, "jobs", |status| status.delivered == 4).await;
    assert!(receiver.posts("/jobs").iter().all(|post| !post.body.contains("PRIVATE")));
}

#[tokio::test]
async fn a_failing_receiver_is_retried_as_it_asks_and_nobody_sees_its_credentials() {
    let (cluster, receiver) = (Cluster::start(0).await, HttpReceiver::start().await);
    let (path, elsewhere) = ("/services/hunter2hunter2", receiver.url("/elsewhere"));
    let file = "match: ping\nwebhook: {url_secret: url}";
    add(&cluster, "hook", file).await.exits(2).says("no secret \"url\"");
    set_secret(&cluster, "url", &receiver.url(path)).await;
    add(&cluster, "hook", file).await.exits(0);
    let mut answers = [(429, "retry-after", "3".to_owned()), (307, "location", elsewhere)].into_iter();
    receiver.respond(move |post| {
        let (status, name, value) = answers.next().unwrap_or((404, "server", "test".into()));
        let body = format!("cannot post to {} {}", post.path, "x".repeat(1 << 20));
        Response::builder().status(status).header(name, value).body(body).unwrap()
    });
    cluster.client.emit("ping").await.unwrap();
    let failing = status(&cluster, "hook", |status| status.failed_attempts >= 3).await;
    assert!(failing.backlog == 1 && failing.last_error.starts_with("404 Not Found: cannot post to ***"), "{failing:?}");
    let posts = receiver.posts(path);
    assert!(posts[1].at - posts[0].at >= Duration::from_secs(3) && receiver.posts("/elsewhere").is_empty());
    assert!(
        posts.iter().all(|post| post.header("webhook-id") == failing.deliveries[0].id && post.body == posts[0].body)
    );

    let (viewer, limited) = (cluster.sandbox.path("viewer"), cluster.sandbox.path("limited"));
    cluster.cli(["user", "add", "ann", "--role", "viewer", "--out", &viewer]).run().await.exits(0);
    cluster
        .cli(["user", "add", "bob", "--role", "operator", "--run-as", "app", "--out", &limited])
        .run()
        .await
        .exits(0);
    let as_user = |profile: &str, words: &[&str]| cluster.cli(["--profile", profile, "notifier"]).args(words);
    as_user(&limited, &["list"]).run().await.exits(4);
    for words in [["test", "hook"], ["remove", "hook"], ["add", "hook.yaml"]] {
        as_user(&viewer, &words).run().await.exits(4);
    }
    let shown = as_user(&viewer, &["show", "hook"]).run().await.exits(0).stdout;
    assert!(shown.contains("failing") && shown.contains("webhook.url_secret:"), "{shown}");
    let tested = cluster.cli(["notifier", "test", "hook"]).run().await.exits(1).stdout;
    let listed = as_user(&viewer, &["list", "--json"]).run().await.exits(0).stdout;
    let events = format!("{:?}", cluster.events("").await);
    for text in [shown, tested, listed, events, cluster.controllers[0].process().stderr()] {
        assert!(!text.contains("hunter2"), "{text}");
    }

    // A new value of the secret counts from the next attempt on.
    receiver.respond(|_| Response::default());
    set_secret(&cluster, "url", &receiver.url("/mended")).await;
    let mended = status(&cluster, "hook", |status| status.delivered == 1).await;
    assert!(mended.failing_since.is_none() && mended.deliveries[0].state == NotificationState::Delivered);
    assert_eq!(receiver.events("/mended").len(), 1);
    assert!(cluster.controllers[0].process().stderr().contains("a notifier has begun to fail"));
    cluster.cli(["secret", "remove", "url"]).run().await.exits(0).says("notifier hook needs it");
    assert!(cluster.client.notifiers().await.unwrap()[0].failing_since.is_some());
    assert!(cluster.client.notifier("hook").await.unwrap().last_error.contains("no secret"));
    cluster.cli(["notifier", "remove", "hook"]).run().await.exits(0);
    assert!(matches!(cluster.client.notifier("hook").await, Err(Error::NotFound(_))));
}

/// Adds a notifier whose receiver is dead, and waits until it has given up an event.
pub async fn give_up_an_event(cluster: &Cluster) {
    let url = format!("http://{}/", leasehand_tests::harness::unused_address());
    add(cluster, "dead", &format!("match: lost\ngive_up_after: 1s\nwebhook: {{url: '{url}'}}")).await.exits(0);
    cluster.client.emit("lost").await.unwrap();
    status(cluster, "dead", |status| status.given_up == 1).await;
}

/// Runs `notifier add` for a file with this name and these further keys.
async fn add(cluster: &Cluster, name: &str, keys: &str) -> Output {
    let file = cluster.sandbox.write(&format!("{name}.yaml"), format!("name: {name}\n{keys}\n"));
    cluster.cli(["notifier", "add", &file]).run().await
}

async fn set_secret(cluster: &Cluster, name: &str, value: &str) {
    cluster.client.set_secret(name, value.to_owned(), Default::default()).await.unwrap();
}

/// Waits until a notifier's status meets a condition.
async fn status(cluster: &Cluster, name: &str, condition: impl Fn(&NotifierStatus) -> bool) -> NotifierStatus {
    wait_for(&format!("notifier {name}"), async || cluster.client.notifier(name).await.ok().filter(&condition)).await
}

fn python(cluster: &Cluster) -> leasehand_tests::harness::Launch {
    cluster.sandbox.program(format!("{}/python", crate::python_dir()))
}
