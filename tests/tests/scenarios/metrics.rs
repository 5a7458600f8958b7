//! Metrics say what is so, and probes say whether a controller can serve.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use leasehand_client::{Action, Approvers, Change, HostChange, JobState, Schedule, Step, Workflow};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, GATE, in_time, unused_address, wait_for};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const ALERTS: &str = include_str!("../../../deploy/prometheus/alerts.yml");
const MANUAL: &str = include_str!("../../../docs/monitoring.md");

/// Values by series, as in `hosts{state="online"}`.
type Samples = BTreeMap<String, f64>;

#[tokio::test]
async fn metrics_follow_hosts_the_queue_rules_losses_and_denials() {
    let address = unused_address();
    let builder = Cluster::builder().hosts(2).agent_args(["--slots", "2"]).controller_args(["--metrics", &address]);
    let mut cluster = builder.start().await;
    let mut locking = cluster.shell(GATE);
    locking.locks = vec!["db".parse().unwrap()];
    let rule = "name: held\nmatch: ping\nworkflow: {hosts: h1, steps: [{run: [id]}]}\n";
    cluster.cli(["rule", "add", &cluster.sandbox.write("held.yaml", rule)]).run().await.exits(0);
    cluster.cli(["rule", "pause", "held"]).run().await.exits(0);
    cluster.client.emit("ping").await.unwrap();
    cluster.execute("h1", Step::exec(["false"])).await;
    let doomed = cluster.submit("h2", cluster.shell(&format!("echo $$ > doomed; {GATE}"))).await;
    cluster.sandbox.pid_in("doomed").await;
    cluster.reboot(1);
    cluster.wait_for_job(doomed, "the loss", |job| job.state == JobState::Lost).await;
    cluster.submit("h1", locking.clone()).await;
    cluster.submit("h2", locking).await;
    for _ in 0..4 {
        cluster.submit("h1", cluster.shell(GATE)).await;
    }
    let mut delayed = Workflow::new("h1", Step::exec(["true"]));
    delayed.delay = Duration::from_secs(3_600);
    cluster.client.submit(delayed).await.unwrap();
    let viewer = cluster.sandbox.path("viewer");
    cluster.cli(["user", "add", "vic", "--role", "viewer", "--out", &viewer]).run().await.exits(0);
    let denied = cluster.cli(["run", "h1", "--", "true"]).env("LEASEHAND_PROFILE", &viewer).run().await;
    assert!(!denied.status.success());

    let samples = until(
        &address,
        &[
            (r#"hosts{state="online"}"#, 2),
            (r#"hosts{state="revoked"}"#, 0),
            (r#"queue_jobs{reason="slot"}"#, 3),
            (r#"queue_jobs{reason="lock"}"#, 1),
            (r#"queue_runs{reason="delay"}"#, 1),
            (r#"rule_backlog_events{state="paused"}"#, 1),
            (r#"jobs_finished_total{state="failed"}"#, 1),
            (r#"jobs_finished_total{state="lost"}"#, 1),
            (r#"denials_total{caller="user"}"#, 1),
            ("attempts_lost_total", 1),
            ("attempts_running", 2),
            ("queue_wait_seconds_count", 4),
            ("slots", 4),
            ("runs_live", 7),
            ("leader", 1),
        ],
    )
    .await;
    for series in [r#"queue_oldest_wait_seconds{reason="slot"}"#, "commit_seconds_sum", "dispatch_seconds_sum"] {
        assert!(samples[series] > 0.0 && samples[series] < 600.0, "{series}: {samples:#?}");
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let days = (samples[r#"certificate_expiry_timestamp_seconds{certificate="controller"}"#] - now) / 86_400.0;
    assert_eq!(days.round(), 30.0);

    cluster.open_gate();
    let drained = [(r#"jobs_finished_total{state="succeeded"}"#, 6), (r#"queue_jobs{reason="slot"}"#, 0)];
    let after = until(&address, &drained).await;
    assert_eq!(
        after["dispatch_seconds_count"], samples["dispatch_seconds_count"],
        "held jobs are no measure of dispatch"
    );
    assert!(after.keys().eq(samples.keys()), "the series are always the same");
}

#[tokio::test]
async fn metrics_follow_each_schedule_and_notifier_and_the_runs_that_await_approval() {
    let address = unused_address();
    let mut cluster = Cluster::builder().hosts(2).controller_args(["--metrics", &address]).start().await;
    let client = cluster.client.clone();
    let first_tick = client.put_schedule(daily("orphan", "h2")).await.unwrap().next[0];
    // There are more of these than the leader looks at in one go.
    for number in 0..60 {
        client.put_schedule(daily(&format!("s{number}"), "h1")).await.unwrap();
    }
    let succeeded = client.wait(client.run_schedule("s9").await.unwrap().run).await.unwrap();
    client.change_schedule("s8", Change::Pause).await.unwrap();
    cluster.agents[1].stop().await;
    client.change_hosts("h2", HostChange::Revoke).await.unwrap();
    client.change_hosts("h2", HostChange::Remove).await.unwrap();
    let (mut approvers, mut workflow) = (Approvers::default(), Workflow::new("h1", Step::exec(["true"])));
    approvers.by = vec!["group/sre".into()];
    workflow.steps.push(Step::default());
    workflow.steps[1].action = Action::Approve(approvers);
    client.submit(workflow).await.unwrap();
    add_notifier(&cluster, &address).await;
    client.emit("ping").await.unwrap();
    let wanted = [
        (r#"notifier_backlog_events{notifier="hook"}"#, 1),
        (r#"notifier_failing{notifier="hook"}"#, 1),
        (r#"notifier_delivered_events_total{notifier="hook"}"#, 0),
        (r#"schedule_problem{schedule="orphan"}"#, 1),
        (r#"schedule_last_result{schedule="orphan",state="none"}"#, 1),
        (r#"schedule_last_success_timestamp_seconds{schedule="orphan"}"#, 0),
        (r#"schedule_problem{schedule="s9"}"#, 0),
        (r#"schedule_last_result{schedule="s9",state="succeeded"}"#, 1),
        (r#"schedule_paused{schedule="s8"}"#, 1),
        (r#"queue_runs{reason="approval"}"#, 1),
        ("runs_awaiting_approval", 1),
    ];
    let samples = until(&address, &wanted).await;
    let millis = |series: &str| (samples[series] * 1000.0).round() as i64;
    assert_eq!(millis(r#"schedule_due_timestamp_seconds{schedule="orphan"}"#), first_tick.0);
    assert_eq!(millis(r#"schedule_last_success_timestamp_seconds{schedule="s9"}"#), succeeded.finished_at.unwrap().0);
    assert_eq!(samples.keys().filter(|series| series.starts_with("schedule_problem")).count(), 61);

    client.change_schedule("orphan", Change::Remove).await.unwrap();
    let is_gone = async || send(&address, "GET /metrics").await.filter(|page| !page.contains("orphan"));
    wait_for("a removed schedule to leave the page", is_gone).await;
}

#[tokio::test]
async fn the_alerts_and_the_manual_name_only_what_is_served_and_the_manual_names_it_all() {
    let address = unused_address();
    let cluster = Cluster::builder().hosts(1).controller_args(["--metrics", &address]).start().await;
    cluster.client.put_schedule(daily("backup", "h1")).await.unwrap();
    add_notifier(&cluster, &address).await;
    let samples = until(&address, &[(r#"schedule_problem{schedule="backup"}"#, 0), ("store_up", 1)]).await;
    let served: BTreeSet<_> = samples.keys().map(|series| series.split('{').next().unwrap()).collect();
    for name in names(ALERTS).chain(names(MANUAL)) {
        assert!(served.contains(name) || served.contains(&*format!("{name}_bucket")), "{name} is not served");
    }
    assert!(names(ALERTS).count() > 10);
    for name in served {
        let family = ["_bucket", "_sum", "_count"].iter().fold(name, |name, part| name.trim_end_matches(part));
        assert!(names(MANUAL).any(|known| known == family), "{family} is not in the manual");
    }
}

#[tokio::test]
async fn a_controller_is_healthy_without_its_store_and_ready_only_with_it() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 1).hosts(0).start().await;
    let (first, second) = (unused_address(), unused_address());
    let launch = cluster.controllers[0].launch.clone();
    cluster.controllers[0].stop().await;
    etcd.freeze(0);
    let _leader = launch.clone().env("LEASEHAND_METRICS", &first).spawn();
    answers(&first, "/readyz", "503", "waiting to join").await;
    answers(&first, "/healthz", "200", "ok").await;
    etcd.thaw(0);
    answers(&first, "/readyz", "200", "ok").await;
    until(&first, &[("leader", 1), ("terms_total", 1), ("ready", 1)]).await;

    let other = launch.without("--listen").args(["--listen", &unused_address(), "--metrics"]);
    other.clone().args([&first]).run().await.exits(2).says("--metrics: ").says("already in use");
    other.clone().args(["localhost"]).run().await.exits(2).says("--metrics needs a port");
    let _follower = other.args([&second]).spawn();
    answers(&second, "/readyz", "200", "ok").await;
    let samples = until(&second, &[("leader", 0), ("controllers", 2), ("store_up", 1)]).await;
    assert!(!samples.contains_key("runs_live"), "only the leader speaks for the cluster");

    etcd.freeze(0);
    answers(&second, "/readyz", "503", "store").await;
    until(&second, &[("ready", 0), ("store_up", 0)]).await;
    answers(&second, "/healthz", "200", "ok").await;
}

#[tokio::test]
async fn idle_connections_and_wrong_requests_do_not_keep_a_probe_waiting() {
    let address = unused_address();
    let _cluster = Cluster::builder().hosts(0).controller_args(["--metrics", &address]).start().await;
    let mut idle = Vec::new();
    for _ in 0..300 {
        idle.push(TcpStream::connect(&address).await.unwrap());
    }
    answers(&address, "/healthz?verbose", "200", "ok").await;
    let is_open = |stream: TcpStream| stream.into_std().unwrap().peek(&mut [0]).is_err();
    assert!(idle.into_iter().map(is_open).filter(|open| *open).count() < 290, "the oldest make room");
    answers(&address, "/", "404", "/metrics").await;
    assert!(send(&address, "POST /metrics").await.unwrap().starts_with("HTTP/1.1 405"));
    let long = send(&address, &format!("GET /healthz?{}", "x".repeat(100_000))).await;
    assert!(long.is_none_or(|answer| !answer.starts_with("HTTP/1.1 200")));
}

/// Its receiver is the port of the metrics, which takes no post.
async fn add_notifier(cluster: &Cluster, address: &str) {
    let text = format!("name: hook\nmatch: ping\nwebhook: {{url: 'http://{address}/metrics'}}\n");
    cluster.cli(["notifier", "add", &cluster.sandbox.write("hook.yaml", text)]).run().await.exits(0);
}

fn daily(name: &str, hosts: &str) -> Schedule {
    let mut schedule = Schedule::default();
    (schedule.name, schedule.every) = (name.into(), Some(Duration::from_secs(86_400)));
    schedule.workflow = Workflow::new(hosts, Step::exec(["true"]));
    schedule
}

async fn send(address: &str, request: &str) -> Option<String> {
    let (mut stream, mut answer) = (TcpStream::connect(address).await.ok()?, String::new());
    stream.write_all(format!("{request} HTTP/1.1\r\nHost: {address}\r\n\r\n").as_bytes()).await.ok()?;
    in_time("an answer", stream.read_to_string(&mut answer)).await.ok().map(|_| answer)
}

async fn answers(address: &str, path: &str, status: &str, text: &str) {
    let is_it = |answer: &String| answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.contains(text);
    let what = format!("{path} to say {status} {text}");
    wait_for(&what, async || send(address, &format!("GET {path}")).await.filter(is_it)).await;
}

/// Scrapes until these series have these values.
async fn until(address: &str, wanted: &[(&str, u32)]) -> Samples {
    let mut reported = Vec::new();
    wait_for("the metrics to be right", async || {
        let page = send(address, "GET /metrics").await?;
        let lines = page.lines().filter_map(|line| line.strip_prefix("leasehand_")?.rsplit_once(' '));
        let samples: Samples = lines.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect();
        let found = wanted.iter().map(|(series, value)| (*series, f64::from(*value), samples.get(*series).copied()));
        let wrong: Vec<_> = found.filter(|(_, value, found)| Some(*value) != *found).collect();
        if wrong != reported {
            println!("not yet: {wrong:?}");
            reported = wrong;
        }
        reported.is_empty().then_some(samples)
    })
    .await
}

/// The metrics that a text mentions, without their prefix.
fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter_map(|word| word.strip_prefix("leasehand_"))
}
