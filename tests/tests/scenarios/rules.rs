//! Rules start one run for each event, however long it has to wait.

use std::time::Duration;

use futures::{StreamExt, stream};
use leasehand_client::{Change, Emission, Error, RuleStatus, Run, RunFilter, RunState, Step};
use leasehand_model::limits::MAX_DEPTH;
use leasehand_tests::harness::{Cluster, GATE, wait_for};
use serde_json::{Value, json};

use crate::emit::{AWKWARD, on_host, program};

/// Appends the event's data to a file.
const RECORD: &str = r#"[{shell: "cat >> got", cwd: WORK, stdin: "{{ event.data }}\n"}]"#;

#[tokio::test]
async fn each_run_gets_its_own_events_data_as_it_was_sent() {
    let cluster = Cluster::start(1).await;
    cluster.client.emit(Emission::new("app/early")).await.unwrap();
    let steps = r#"
    - run: [sh, -c, '(printf "%s|%s|" "$1" "$TEXT"; cat) > "$0"', "{{ event.data.n }}", "{{ event.data.text }}"]
      env: {TEXT: "{{ event.data.text }}"}
      stdin: "{{ event.data | tojson }}"
      cwd: WORK"#;
    add(&cluster, "record", "app/*", "", steps).await;
    let data = |n: usize| json!({"n": n, "text": format!("{n} {AWKWARD}")});
    emit_all(&cluster, (0..20).map(|n| Emission::new("app/x").data(data(n)))).await;
    cluster.client.emit("app/x/deeper").await.unwrap();

    assert_eq!(settled(&cluster, "record", 20).await.failed, 0);
    for n in 0..20 {
        let got = cluster.sandbox.read(&n.to_string());
        let stdin = got.strip_prefix(&format!("{n} {AWKWARD}|{n} {AWKWARD}|")).unwrap_or_else(|| panic!("{got:?}"));
        assert_eq!(serde_json::from_str::<Value>(stdin).unwrap(), data(n));
    }
    assert!(!std::path::Path::new(&cluster.sandbox.work("ran")).exists());
    cluster.execute("h1", Step::exec(["true"])).await;
    let listed = cluster.cli(["runs", "--rule", "record", "--json"]).run().await.exits(0).json();
    assert!(listed.as_array().unwrap().iter().map(|run| &run["rule"]).eq([&json!("record"); 20]), "{listed}");
}

#[tokio::test]
async fn a_burst_waits_behind_concurrency_in_order() {
    let cluster = Cluster::start(1).await;
    add(&cluster, "narrow", "burst", "concurrency: 1", &RECORD.replace("cat", &format!("{GATE}; cat"))).await;
    for number in 0..12 {
        cluster.client.emit(Emission::new("burst").data(number)).await.unwrap();
    }
    wait_for_rule(&cluster, "narrow", |status| status.started > 0).await;
    let shown = cluster.cli(["rule", "show", "narrow", "--json"]).run().await.exits(0).json();
    assert!(shown["backlog"] == 11 && shown["live_runs"] == 1 && shown["backlog_capped"] == false, "{shown}");
    let shown = cluster.cli(["rule", "show", "narrow"]).run().await.exits(0).stdout;
    assert!(shown.contains("11 events") && shown.contains("live run"), "{shown}");
    cluster.open_gate();
    settled(&cluster, "narrow", 12).await;
    assert!(cluster.sandbox.read("got").lines().eq((0..12).map(|number| number.to_string())));
}

#[tokio::test]
async fn a_rate_delays_runs_and_drops_none() {
    let cluster = Cluster::start(1).await;
    add(&cluster, "slow", "burst", "rate: 2/1s", RECORD).await;
    emit_all(&cluster, (0..7).map(|_| Emission::new("burst"))).await;
    settled(&cluster, "slow", 7).await;
    for three in runs_of(&cluster, "slow").await.windows(3) {
        // The two clocks round to milliseconds apart.
        assert!(three[2].submitted_at.since(three[0].submitted_at) >= Duration::from_millis(990), "{three:?}");
    }
}

#[tokio::test]
async fn a_paused_rule_keeps_its_backlog_through_a_crash_and_a_replacement() {
    let mut cluster = Cluster::start(1).await;
    add(&cluster, "held", "item/*", "", "[{run: [\"false\"]}]").await;
    cluster.cli(["rule", "pause", "held"]).run().await.exits(0);
    // More events than a rule holds at once, of which `when` passes over all but three.
    emit_all(&cluster, (0..900).map(|number| Emission::new("item/x").data(number))).await;
    cluster.client.emit("unrelated").await.unwrap();
    cluster.controllers[0].restart();
    let listed = cluster.cli(["rule", "list", "--json"]).run().await.exits(0).json();
    assert!(listed[0]["paused"] == true && listed[0]["backlog"] == 900 && listed[0]["started"] == 0, "{listed}");

    add(&cluster, "held", "item/*", "when: event.data in [0, 1, 899]", RECORD).await;
    assert_eq!(cluster.client.rule("held").await.unwrap().backlog, 900);
    cluster.cli(["rule", "resume", "held"]).run().await.exits(0);
    settled(&cluster, "held", 3).await;
    assert_eq!(recorded(&cluster), ["0", "1", "899"]);
    cluster.cli(["rule", "remove", "held"]).run().await.exits(0);
    cluster.cli(["rule", "show", "held"]).run().await.exits(2).says("no rule");
}

#[tokio::test]
async fn retention_spares_the_events_that_a_rule_waits_for_and_no_others() {
    let mut cluster = Cluster::builder().controller_args(["--retain", "2s"]).start().await;
    add(&cluster, "held", "wanted", "", RECORD).await;
    add(&cluster, "idle", "never", "", RECORD).await;
    cluster.client.change_rule("held", Change::Pause).await.unwrap();
    emit_all(&cluster, (0..3).map(|number| Emission::new("wanted").data(number))).await;
    // These push them out of the store.
    emit_all(&cluster, (0..1_100).map(|_| Emission::new("noise"))).await;
    let later = cluster.execute("h1", Step::exec(["true"])).await.run().id.to_string();
    wait_for("a later run to pass retention", async || {
        matches!(cluster.client.run_with_jobs(&later).await, Err(Error::NotFound(_))).then_some(())
    })
    .await;

    cluster.controllers[0].restart();
    assert_eq!(cluster.client.rule("held").await.unwrap().backlog, 3);
    cluster.client.change_rule("held", Change::Resume).await.unwrap();
    settled(&cluster, "held", 3).await;
    assert_eq!(recorded(&cluster), ["0", "1", "2"]);
    wait_for("the events to go", async || cluster.events("wanted").await.is_empty().then_some(())).await;
}

#[tokio::test]
async fn from_and_when_choose_the_events() {
    let mut cluster = Cluster::start(1).await;
    cluster.add_host("db", &[("role", "db")]).await;
    let steps = RECORD.replace("{{ event.data }}", "NAME {{ event.source }}");
    for (name, more) in [
        ("default", ""),
        ("hosts", "from: role=db"),
        ("both", "from: [user/admin, h1]"),
        ("system", "from: system"),
        ("picky", "from: [users, all]\nwhen: event.data == 2"),
    ] {
        add(&cluster, name, "ping", more, &steps.replace("NAME", name)).await;
    }
    cluster.client.emit(Emission::new("ping").data(1)).await.unwrap();
    on_host(&cluster, "h1").args(["ping", "--data", "2"]).run().await.exits(0);
    on_host(&cluster, "db").args(["ping", "--data", "3"]).run().await.exits(0);
    for (name, runs) in [("default", 1), ("hosts", 1), ("both", 2), ("system", 0), ("picky", 1)] {
        settled(&cluster, name, runs).await;
    }
    let expected = ["both host/h1", "both user/admin", "default user/admin", "hosts host/db", "picky host/h1"];
    assert_eq!(recorded(&cluster), expected);
}

#[tokio::test]
async fn a_missing_field_fails_that_one_reaction_visibly() {
    let cluster = Cluster::start(1).await;
    let steps = r#"[{shell: "echo first >> got", cwd: WORK}, {run: [echo, "{{ event.data.device }}"]}]"#;
    add(&cluster, "needy", "log", "", steps).await;
    let bad = cluster.client.emit(Emission::new("log").data(json!({"devise": "r1"}))).await.unwrap().seq;
    cluster.client.emit(Emission::new("log").data(json!({"device": "r2"}))).await.unwrap();
    assert_eq!(settled(&cluster, "needy", 1).await.failed, 1);
    assert_eq!(recorded(&cluster), ["first"]);
    let report: Value = serde_json::from_str(&cluster.events("rule/needy/failed").await[0].data).unwrap();
    assert!(report["event"] == bad && report["reason"].as_str().unwrap().contains("event.data.device"), "{report}");
    let shown = cluster.cli(["rule", "show", "needy"]).run().await.exits(0).stdout;
    assert!(shown.contains(&format!("event {bad}: ")) && shown.contains("event.data.device"), "{shown}");
}

#[tokio::test]
async fn a_rule_that_triggers_itself_stops_at_the_depth_limit() {
    let cluster = Cluster::start(1).await;
    let by_user = format!("[{{run: [{}, --profile, {}, emit, by-user]}}]", program("leasehand"), cluster.profile());
    add(&cluster, "by-user", "by-user", "", &by_user).await;
    let by_host = format!("[{{run: [{}, emit, by-host]}}]", program("leasehand-agent"));
    add(&cluster, "by-host", "by-host", "from: [users, h1]", &by_host).await;
    add(&cluster, "by-run", "run/*/finished", "when: event.data.rule in [none, 'by-run']", "[{run: [echo]}]").await;
    emit_all(&cluster, ["by-user", "by-host"].map(Emission::new)).await;
    cluster.execute("h1", Step::exec(["true"])).await;
    for name in ["by-user", "by-host", "by-run"] {
        wait_for_rule(&cluster, name, |status| status.failed > 0).await;
        let status = settled(&cluster, name, MAX_DEPTH.into()).await;
        assert!(status.failed == 1 && status.last_error.contains("depth limit"), "{status:?}");
        let runs = runs_of(&cluster, name).await;
        assert!(runs.iter().map(|run| (run.depth, run.state)).eq((1..=MAX_DEPTH).map(|at| (at, RunState::Succeeded))));
    }
}

#[tokio::test]
async fn a_test_shows_what_an_event_would_start_and_runs_nothing() {
    let cluster = Cluster::start(1).await;
    let seq = cluster.client.emit(Emission::new("log/r7").data(json!({"device": "r7"}))).await.unwrap().seq.to_string();
    let file = write(&cluster, "greet", "log/*", "", r#"[{run: [echo, "{{ event.data.device }}"]}]"#);
    let test = async |args: &[&str], code| cluster.cli(["rule", "test"]).args(args).run().await.exits(code);
    let shown = test(&[&file, "--tag", "log/a", "--data", r#"{"device": "r1"}"#], 0).await.stdout;
    assert!(shown.contains("greet would start a run on h1") && shown.contains("echo r1"), "{shown}");
    assert!(cluster.client.rules().await.unwrap().is_empty());

    cluster.cli(["rule", "add", &file]).run().await.exits(0);
    add(&cluster, "other", "else", "", RECORD).await;
    let all = test(&["log/a", "--data", r#"{"device": "r2"}"#, "--json"], 0).await.json();
    assert!(all[0]["plan"]["steps"][0]["command"] == "echo r2" && all[1]["plan"].is_null(), "{all}");
    assert!(test(&["greet", "--event", &seq], 0).await.stdout.contains("echo r7"));
    assert!(test(&["greet", "log/a"], 1).await.stdout.contains("event.data.device"));
    assert!(test(&["greet", "log/a/b"], 0).await.stdout.contains("does not match"));
    assert!(test(&["greet", "log/a", "--source", "host/h1"], 0).await.stdout.contains("does not accept"));
    test(&[&file], 2).await.says("--tag");
    test(&["absent", "log/a"], 2).await.says("no rule");
    test(&["greet", "--event", "9999"], 2).await.says("no event");
    test(&["greet", "log/a", "--data", "{"], 2).await.says("not JSON");
    assert!(cluster.events("run/**").await.is_empty() && cluster.events("log/a").await.is_empty());
}

/// Writes a rule that runs `steps` on h1. In them, WORK stands for the sandbox's working directory.
fn write(cluster: &Cluster, name: &str, tag: &str, more: &str, steps: &str) -> String {
    let steps = steps.replace("WORK", &cluster.sandbox.work(""));
    let text = format!("name: {name}\nmatch: {tag}\n{more}\nworkflow:\n  hosts: h1\n  steps: {steps}\n");
    cluster.sandbox.write(&format!("{name}.yaml"), text)
}

/// Writes a rule, and adds it.
pub async fn add(cluster: &Cluster, name: &str, tag: &str, more: &str, steps: &str) {
    cluster.cli(["rule", "add", &write(cluster, name, tag, more, steps)]).run().await.exits(0);
}

/// Waits until a rule has nothing left to do, by when it must have started so many runs.
pub async fn settled(cluster: &Cluster, name: &str, runs: u64) -> RuleStatus {
    let status = wait_for_rule(cluster, name, |it| it.backlog == 0 && !it.backlog_capped && it.live_runs == 0).await;
    assert_eq!(status.started, runs, "{status:?}");
    status
}

async fn wait_for_rule(cluster: &Cluster, name: &str, condition: impl Fn(&RuleStatus) -> bool) -> RuleStatus {
    wait_for(&format!("rule {name}"), async || Some(cluster.client.rule(name).await.unwrap()).filter(&condition)).await
}

async fn emit_all(cluster: &Cluster, emissions: impl IntoIterator<Item = Emission>) {
    let emit = async |emission| _ = cluster.client.emit(emission).await.unwrap();
    stream::iter(emissions).for_each_concurrent(64, emit).await;
}

/// Oldest first.
async fn runs_of(cluster: &Cluster, rule: &str) -> Vec<Run> {
    let mut filter = RunFilter::default();
    filter.rule = rule.into();
    cluster.client.runs(filter, 1_000).await.unwrap().into_iter().rev().collect()
}

fn recorded(cluster: &Cluster) -> Vec<String> {
    let mut lines: Vec<_> = cluster.sandbox.read("got").lines().map(str::to_owned).collect();
    lines.sort();
    lines
}
