//! What the commands print, and how they exit.

use leasehand_client::{JobState, RunFilter, RunState};
use leasehand_tests::harness::procfs::{self, Signal};
use leasehand_tests::harness::{Cluster, GATE};
use serde_json::{Value, json};

#[track_caller]
fn assert_has(value: &Value, expected: Value) {
    for (key, expected) in expected.as_object().unwrap() {
        assert_eq!(value.get(key), Some(expected), "{key} of {value}");
    }
}

#[tokio::test]
async fn run_prints_its_id_first_and_each_line_behind_its_host() {
    let cluster = Cluster::start(2).await;
    let ran = cluster.cli(["run", "all", "--shell", "echo one; echo oops >&2; printf two"]).run().await.exits(0);
    assert_eq!(ran.sorted_lines(), ["h1: one", "h1: two", "h2: one", "h2: two"]);
    let id = cluster.client.run("last").await.unwrap().id.to_string();
    assert!(ran.stderr.lines().next().unwrap().contains(&id), "{ran:?}");
    ran.says("h1: oops\n").says("h2: oops\n").says("2 succeeded");
    assert_eq!(cluster.cli(["logs", &id[..6], "--host", "H2"]).run().await.exits(0).stdout, "one\ntwo");
}

#[tokio::test]
async fn a_job_that_does_not_succeed_makes_run_and_attach_exit_1_and_show_exit_0() {
    let cluster = Cluster::start(2).await;
    let cases: [(&[&str], &str); 3] = [
        (&["--shell", "[ $LEASEHAND_HOST = h1 ] || exit 42"], "42"),
        (&["--shell", "kill -9 $$"], "KILL"),
        (&["--timeout", "200ms", "--", "sleep", "600"], "timed"),
    ];
    for (args, why) in cases {
        cluster.cli(["run", "all"]).args(args).run().await.exits(1).says(why);
        cluster.cli(["attach", "last"]).run().await.exits(1).says(why);
        cluster.cli(["attach", "last", "--json"]).run().await.exits(1);
        cluster.cli(["show", "last"]).run().await.exits(0);
    }
    cluster.cli(["run", "all"]).run().await.exits(2);
}

#[tokio::test]
async fn an_interrupt_cancels_in_run_and_only_detaches_in_attach() {
    let cluster = Cluster::start(1).await;
    let run = cluster.cli(["run", "h1", "--shell", "echo ready; exec sleep 600"]).spawn();
    run.wait_to_print("h1: ready").await;
    let attach = cluster.cli(["attach", "last"]).spawn();
    attach.wait_to_print("h1: ready").await;
    attach.signal(Signal::INT);
    attach.wait().await;
    assert_eq!(cluster.events("run/*/stopping").await, []);
    run.signal(Signal::INT);
    run.wait().await.exits(1).says("cancelled");
    assert_eq!(cluster.client.run("last").await.unwrap().state, RunState::Cancelled);
}

#[tokio::test]
async fn a_client_that_dies_cancels_nothing() {
    let cluster = Cluster::start(1).await;
    let script = format!("echo ready; {GATE}; echo done");
    let run = cluster.cli(["run", "h1", "--cwd", &cluster.sandbox.work(""), "--shell", &script]).spawn();
    run.wait_to_print("h1: ready").await;
    drop(run);
    cluster.open_gate();
    assert_eq!(cluster.cli(["attach", "last"]).run().await.exits(0).stdout, "h1: ready\nh1: done\n");
}

#[tokio::test]
async fn run_exits_5_when_contact_is_lost_after_submitting() {
    let mut cluster = Cluster::start(1).await;
    let script = "echo $$ > main; echo ready; exec sleep 600";
    let run = cluster.cli(["run", "h1", "--cwd", &cluster.sandbox.work(""), "--shell", script]);
    let run = run.env("LEASEHAND_PATIENCE", "2s").spawn();
    run.wait_to_print("h1: ready").await;
    cluster.controllers[0].kill();
    run.wait().await.exits(5).says("leasehand attach");
    assert!(procfs::is_alive(cluster.sandbox.pid_in("main").await));
}

#[tokio::test]
async fn a_run_has_one_json_shape_in_run_attach_and_show() {
    let cluster = Cluster::start(2).await;
    let script = r"if [ $LEASEHAND_HOST = h1 ]; then echo out; echo err >&2; else printf '\377\0'; exit 3; fi";
    let run = cluster.cli(["run", "all", "--json", "--shell", script]).run().await.exits(1).json();
    assert_eq!(run["state"], "failed");
    let [good, bad] = &run["jobs"].as_array().unwrap()[..] else { panic!("{run}") };
    assert_has(good, json!({"host": "h1", "step": "run", "state": "succeeded", "reason": null, "exit_code": 0}));
    assert_has(good, json!({"stdout": "out\n", "stderr": "err\n", "waiting_for": null}));
    assert_has(&good["attempts"][0], json!({"number": 1, "state": "succeeded", "late_result": null}));
    assert_has(bad, json!({"host": "h2", "state": "failed", "exit_code": 3, "stdout_base64": "/wA=", "stderr": ""}));
    let id = run["id"].as_str().unwrap();
    assert_eq!(cluster.cli(["attach", id, "--json"]).run().await.exits(1).json(), run);
    assert_eq!(cluster.cli(["show", id, "--json"]).run().await.exits(0).json(), run);
}

#[tokio::test]
async fn listings_print_json_arrays() {
    let mut cluster = Cluster::start(0).await;
    assert_eq!(cluster.cli(["hosts", "--json"]).run().await.exits(0).json(), json!([]));
    cluster.add_host("web-1", &[("role", "web")]).await;
    let status = cluster.cli(["status", "--json"]).run().await.exits(0).json();
    assert_has(&status["controllers"][0], json!({"address": cluster.addresses[0], "leader": true}));
    let host = cluster.cli(["hosts", "--json"]).run().await.exits(0).json()[0].take();
    let controller = &status["controllers"][0]["id"];
    assert_has(&host, json!({"name": "web-1", "state": "online", "labels": {"role": "web"}, "controller": controller}));
    for fact in ["os", "kernel", "arch", "addresses", "cpus", "memory", "boot_id", "agent_version"] {
        assert!(host["facts"][fact].is_string(), "no {fact} in {host}");
    }

    for (program, code) in [("true", 0), ("false", 1), ("true", 0)] {
        cluster.cli(["run", "all", "--", program]).run().await.exits(code);
    }
    let states = async |args: &[&str]| {
        let runs = cluster.cli(["runs", "--json"]).args(args).run().await.exits(0).json();
        runs.as_array().unwrap().iter().map(|run| run["state"].clone()).collect::<Value>()
    };
    assert_eq!(states(&["--limit", "2"]).await, json!(["succeeded", "failed"]));
    assert_eq!(states(&["--state", "failed"]).await, json!(["failed"]));
}

#[tokio::test]
async fn events_tell_a_runs_story_and_can_be_followed_from_any_point() {
    let cluster = Cluster::start(1).await;
    let id = cluster.execute("h1", cluster.shell("true")).await.run().id;
    let events = cluster.cli(["events", "--json"]).run().await.exits(0).json_lines();
    let tags: Vec<_> =
        events.iter().map(|event| event["tag"].as_str().unwrap().replace(&id.to_string(), "ID")).collect();
    let story = ["run/ID/submitted", "run/ID/started", "job/ID/h1/started", "job/ID/h1/finished", "run/ID/finished"];
    assert_eq!(tags[1..3], ["host/h1/enrolled", "host/h1/online"]);
    assert_eq!(tags[3..], story);
    assert!(events[3]["source"] == "user/admin" && events[3]["time"].is_string(), "{}", events[3]);
    assert_has(&events[6]["data"], json!({"host": "h1", "exit_code": 0}));

    let after = events[7]["seq"].to_string();
    let following = cluster.cli(["events", "--json", "--follow", "--after", &after, "--tag", "run/*/finished"]).spawn();
    let next = cluster.execute("h1", cluster.shell("true")).await.run().id;
    following.wait_to_print(&format!("run/{next}/finished")).await;
    assert_eq!(following.stdout().lines().count(), 1);
}

#[tokio::test]
async fn plan_and_max_hosts_run_nothing() {
    let cluster = Cluster::start(2).await;
    let plan = cluster.cli(["run", "all", "--plan", "--json", "--", "true"]).run().await.exits(0).json();
    assert_eq!(plan["hosts"], json!(["h1", "h2"]));
    cluster.cli(["run", "all", "--max-hosts", "1", "--", "true"]).run().await.exits(2).says("2 hosts");
    assert_eq!(cluster.client.runs(RunFilter::default(), 0).await.unwrap(), []);
}

#[tokio::test]
async fn group_prints_each_distinct_output_once_and_the_rarest_last() {
    let cluster = Cluster::start(3).await;
    let script = "[ $LEASEHAND_HOST = h1 ] && echo odd-one || echo usual";
    let printed = cluster.cli(["run", "all", "--group", "--shell", script]).run().await.exits(0).stdout;
    assert_eq!((printed.matches("usual").count(), printed.matches("odd-one").count()), (1, 1), "{printed}");
    let places = ["h2", "usual", "h1", "odd-one"].map(|text| printed.find(text).unwrap());
    assert!(places.is_sorted(), "{printed}");
}

#[tokio::test]
async fn a_host_runs_no_more_jobs_than_it_has_slots() {
    let cluster = Cluster::builder().agent_args(["--slots", "1"]).start().await;
    cluster.submit("h1", cluster.shell(&format!("echo $$ > main; {GATE}; echo first >> order"))).await;
    cluster.sandbox.pid_in("main").await;
    let second = cluster.submit("h1", cluster.shell("echo second >> order")).await;
    let waiting = cluster.cli(["show", "last", "--json"]).run().await.exits(0).json()["jobs"][0].take();
    assert!(waiting["state"] == "pending" && waiting["waiting_for"]["kind"] == "slot", "{waiting}");
    cluster.open_gate();
    assert_eq!(cluster.transcript(second).await.job().state, JobState::Succeeded);
    assert_eq!(cluster.sandbox.read("order"), "first\nsecond\n");
}
