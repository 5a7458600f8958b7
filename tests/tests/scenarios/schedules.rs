//! Schedules, from their files to their runs.

use leasehand_client::{RunState, ScheduleStatus};
use leasehand_tests::harness::{Cluster, GATE, wait_for};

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
