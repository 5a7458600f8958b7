//! Schedules, from their files to their runs.

use leasehand_client::{RunState, ScheduleStatus};
use leasehand_tests::harness::{Cluster, GATE, wait_for};
use serde_json::json;

use crate::config::{Prints, run};

/// Adds the schedule `tick`, whose jobs hang until the gate opens.
async fn add(cluster: &Cluster, keys: &str) {
    let cwd = cluster.sandbox.work("");
    let workflow = format!("workflow:\n  hosts: h1\n  cwd: {cwd}\n  steps:\n    - shell: '{GATE}'\n");
    let file = cluster.sandbox.write("tick.yaml", format!("name: tick\nevery: 1s\n{keys}\n{workflow}"));
    cluster.cli(["schedule", "add", &file]).run().await.exits(0);
}

async fn until(cluster: &Cluster, what: &str, condition: impl Fn(&ScheduleStatus) -> bool) -> ScheduleStatus {
    wait_for(what, async || cluster.client.schedule("tick").await.ok().filter(&condition)).await
}

/// The states of the schedule's runs, oldest first.
async fn states(cluster: &Cluster) -> Vec<RunState> {
    let runs = cluster.cli(["runs", "--schedule", "tick", "--json"]).run().await.exits(0).json();
    runs.as_array().unwrap().iter().rev().map(|run| run["state"].as_str().unwrap().parse().unwrap()).collect()
}

#[tokio::test]
async fn a_schedule_whose_run_hangs_has_one_live_run_however_many_ticks_pass() {
    let mut cluster = Cluster::start(1).await;
    add(&cluster, "").await;
    until(&cluster, "two skipped ticks", |status| status.skipped >= 2).await;
    cluster.controllers[0].restart();
    let hung = until(&cluster, "five skipped ticks", |status| status.skipped >= 5).await;
    assert_eq!((hung.live_runs, states(&cluster).await), (1, vec![RunState::Running]));
    assert!(cluster.events("schedule/tick/skipped").await[0].data.contains(&hung.last_run.unwrap().to_string()));
    cluster.open_gate();
    until(&cluster, "a new run", |status| status.last_run != hung.last_run).await;
}

#[tokio::test]
async fn with_queue_one_run_waits_and_with_allow_they_run_side_by_side() {
    let cluster = Cluster::start(1).await;
    add(&cluster, "overlap: queue").await;
    until(&cluster, "skipped ticks", |status| status.skipped >= 2).await;
    assert_eq!(states(&cluster).await, [RunState::Running, RunState::Pending]);
    add(&cluster, "overlap: allow").await;
    let running = async || states(&cluster).await.iter().filter(|state| **state == RunState::Running).count();
    wait_for("three runs at once", async || (running().await >= 3).then_some(())).await;
    cluster.open_gate();
    wait_for("the queued run", async || (states(&cluster).await[1] == RunState::Succeeded).then_some(())).await;
}

#[tokio::test]
async fn a_run_that_hangs_is_ended_by_the_schedules_time_out() {
    let cluster = Cluster::start(1).await;
    add(&cluster, "timeout: 500ms").await;
    let run = until(&cluster, "a run", |status| status.last_run.is_some()).await.last_run.unwrap();
    cluster.cli(["attach", &run.to_string()]).run().await.exits(1).says("timed out after 500ms");
}

#[tokio::test]
async fn a_schedule_with_no_time_out_shows_that_of_its_workflow() {
    let cluster = Cluster::start(1).await;
    let workflow = "workflow: {hosts: h1, run_timeout: 7m, steps: [{shell: 'true'}]}";
    let file = cluster.sandbox.write("tick.yaml", format!("name: tick\nevery: 1h\n{workflow}\n"));
    let added = cluster.cli(["schedule", "add", &file]).run().await.exits(0).stdout;
    assert!(added.contains("timeout:   7m\n"), "{added}");
    assert_eq!(cluster.cli(["schedule", "show", "tick", "--json"]).run().await.exits(0).json()["timeout_ms"], 420_000);
}

#[tokio::test]
async fn a_paused_schedule_starts_nothing_and_resumes_from_now() {
    let cluster = Cluster::start(1).await;
    cluster.open_gate();
    add(&cluster, "").await;
    cluster.cli(["schedule", "pause", "tick"]).run().await.exits(0);
    let paused = cluster.client.schedule("tick").await.unwrap();
    // Another schedule's ticks show that time has passed.
    cluster.sandbox.write("clock.yaml", cluster.sandbox.read("tick.yaml").replace("name: tick", "name: clock"));
    cluster.cli(["schedule", "add", "clock.yaml"]).run().await.exits(0);
    wait_for("three ticks", async || {
        let ended = cluster.events("run/*/submitted").await;
        (ended.iter().filter(|event| event.source == "schedule/clock").count() >= 3).then_some(())
    })
    .await;
    let still = cluster.client.schedule("tick").await.unwrap();
    assert_eq!((still.paused, still.last_run, still.skipped), (true, paused.last_run, paused.skipped));
    cluster.cli(["schedule", "resume", "tick"]).run().await.exits(0);
    let resumed = until(&cluster, "a new run", |status| status.last_run != paused.last_run).await;
    assert_eq!(resumed.missed, paused.missed);
    cluster.cli(["schedule", "remove", "tick"]).run().await.exits(0);
    cluster.cli(["schedule", "show", "tick"]).run().await.exits(2).says("no schedule");
}

#[tokio::test]
async fn ticks_in_an_outage_are_recorded_and_not_run() {
    let mut cluster = Cluster::start(1).await;
    cluster.open_gate();
    add(&cluster, "overlap: allow").await;
    cluster.controllers[0].kill();
    cluster.sandbox.program("sleep").args(["4"]).run().await.exits(0);
    cluster.controllers[0].restart();
    until(&cluster, "missed ticks", |status| status.missed >= 3).await;
    let missed = cluster.events("schedule/tick/missed").await;
    let outage = missed.last().unwrap();
    let submitted = cluster.events("run/*/submitted").await;
    assert!(submitted.iter().filter(|run| run.time == outage.time).count() <= 1, "{submitted:?}");
}

#[tokio::test]
async fn a_plan_shows_the_next_ticks_and_a_bad_file_its_fault_and_neither_adds_anything() {
    let cluster = Cluster::start(1).await;
    let text = "name: tick\ncron: 0 3 * * *\ntimezone: Asia/Tokyo\nworkflow: {hosts: h1, steps: [run: id]}\n";
    cluster.sandbox.write("good.yaml", text);
    let plan = cluster.cli(["schedule", "add", "good.yaml", "--plan"]).run().await.exits(0);
    assert_eq!(plan.stdout.matches("03:00:00 JST").count(), 5, "{plan:?}");
    cluster.sandbox.write("bad.yaml", text.replace("Tokyo", "Tokio"));
    cluster.cli(["schedule", "add", "bad.yaml"]).run().await.exits(2).says("bad.yaml:3:11:").says("Asia/Tokyo");
    assert!(cluster.client.schedules().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_schedule_whose_target_no_longer_matches_says_so_and_keeps_its_last_success() {
    let cluster = Cluster::start(1).await;
    let workflow = format!("{{hosts: role=db, steps: [run: [cat, '{}']]}}", cluster.sandbox.work("dump"));
    cluster.sandbox.write("tick.yaml", format!("name: tick\nevery: 1d\nworkflow: {workflow}\n"));
    run(&cluster, "host label h1 role=db").await.exits(0);
    run(&cluster, "schedule add tick.yaml").await.exits(0).prints("(active, by admin)").prints("success:   never");
    cluster.sandbox.write("dump", "backed up\n");
    run(&cluster, "schedule run tick").await.exits(0).prints("backed up");
    let success = run(&cluster, "schedule show tick --json").await.json()["last_success_at"].clone();
    std::fs::remove_file(cluster.sandbox.work("dump")).unwrap();
    let detached = run(&cluster, "schedule run tick --detach --json").await.exits(0).json();
    let failed = cluster.client.wait(detached["id"].as_str().unwrap().parse().unwrap()).await.unwrap();
    assert_eq!((failed.state, failed.name.as_str()), (RunState::Failed, "tick"));

    run(&cluster, "host label h1 role-").await.exits(0);
    let listed = &run(&cluster, "schedule list --json").await.json()[0];
    assert!(success.is_string() && listed["problem"].as_str().unwrap().contains("role=db"), "{listed}");
    assert_eq!([&listed["last_state"], &listed["last_success_at"]], [&json!("failed"), &success]);
    for verb in ["list", "show tick"] {
        let text = run(&cluster, &format!("schedule {verb}")).await.exits(0).prints("problem").prints("failed").stdout;
        assert!(text.contains(listed["problem"].as_str().unwrap()) && !text.contains("active"), "{text}");
    }
    run(&cluster, "schedule run tick").await.exits(2).says("role=db");
}

#[tokio::test]
async fn a_schedule_whose_author_has_expired_says_so_until_it_is_given_an_owner() {
    let cluster = Cluster::start(1).await;
    let workflow = "workflow: {hosts: h1, steps: [run: id]}\n";
    cluster.sandbox.write("tick.yaml", format!("name: tick\nevery: 1d\n{workflow}"));
    cluster.sandbox.write("rule.yaml", format!("name: react\nmatch: ping\n{workflow}"));
    run(&cluster, "user add ann --role operator --ttl 1h --out ann").await.exits(0);
    for line in ["schedule add tick.yaml --profile ann", "rule add rule.yaml --profile ann"] {
        run(&cluster, line).await.exits(0).says("warning: it has the rights of ann, who expires in");
    }
    run(&cluster, "schedule list").await.prints("before its next tick");
    run(&cluster, "user add ann --role operator --ttl 1s --replace --out later").await.exits(0);
    until(&cluster, "the expiry", |it| it.problem.as_ref().is_some_and(|why| why.contains("expired"))).await;
    run(&cluster, "schedule show tick").await.prints("(problem, by ann)").prints("ann (expired");
    run(&cluster, "rule show react").await.prints("(problem, by ann)");

    run(&cluster, "user add backups --role operator --out backups").await.exits(0);
    cluster.sandbox.write("tick.yaml", format!("name: tick\nevery: 1d\nowner: backups\n{workflow}"));
    let added = run(&cluster, "schedule add tick.yaml --json").await.exits(0);
    assert!(!added.stderr.contains("warning") && added.json()["problem"].is_null(), "{added:?}");
    assert_eq!([&added.json()["owner"], &added.json()["author"]], ["backups", "admin"]);
    run(&cluster, "schedule run tick").await.exits(0);
}

#[tokio::test]
async fn a_changed_schedule_or_rule_never_looks_the_same() {
    let cluster = Cluster::start(1).await;
    for (kind, trigger) in [("schedule", "cron: '@yearly'"), ("rule", "match: ping")] {
        let mut seen = std::collections::BTreeSet::new();
        for step in [r#"shell: "a\nb""#, r#"shell: "a\nb\n""#, r#"shell: "a\nb", stdin: """#] {
            let text = format!("name: it\n{trigger}\nworkflow: {{hosts: h1, steps: [{{{step}}}]}}\n");
            cluster.sandbox.write("it.yaml", text);
            run(&cluster, &format!("{kind} add it.yaml")).await.exits(0);
            let text = run(&cluster, &format!("{kind} show it")).await.exits(0).stdout;
            let json = run(&cluster, &format!("{kind} show it --json")).await.json();
            assert!(seen.insert(text.split_once("definition:").unwrap().1.to_owned()), "{text}");
            assert!(seen.insert(json["definition"].to_string()), "{json}");
        }
    }
}
