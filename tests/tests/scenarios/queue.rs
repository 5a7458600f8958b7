//! Waiting jobs start in a fair order, and always say what they wait for.

use std::time::Duration;

use futures::future::join_all;
use leasehand_client::{HostState, JobState, RunId, RunState, WaitKind, Workflow};
use leasehand_tests::harness::{Cluster, GATE, procfs, wait_until};

/// Submits `run TARGET OPTIONS --shell TEXT` from the sandbox's working directory, and does not wait.
pub async fn detach(cluster: &Cluster, target: &str, options: &str, text: &str) -> RunId {
    let cwd = cluster.sandbox.work("");
    let command =
        cluster.cli(["run", target, "--detach", "--cwd", &cwd, "--shell", text]).args(options.split_whitespace());
    command.run().await.exits(0).stdout.trim().parse().unwrap()
}

pub async fn assert_waits_for(cluster: &Cluster, run: RunId, kind: WaitKind) {
    let waits = |job: &leasehand_client::Job| job.waiting_for.as_ref().is_some_and(|wait| wait.kind == kind);
    cluster.wait_for_job(run, &format!("a wait for {kind}"), waits).await;
}

async fn with_slots(hosts: usize, slots: &str) -> Cluster {
    Cluster::builder().hosts(hosts).agent_args(["--slots", slots]).start().await
}

#[tokio::test]
async fn higher_priorities_go_first_and_equal_ones_in_order_even_across_a_restart() {
    let mut cluster = with_slots(1, "1").await;
    detach(&cluster, "h1", "", GATE).await;
    let mut runs = Vec::new();
    for (name, priority) in [("a", 0), ("low", -1), ("b", 0), ("high", 5), ("c", 0)] {
        runs.push(detach(&cluster, "h1", &format!("--priority={priority}"), &format!("echo {name} >> order")).await);
    }
    assert_waits_for(&cluster, runs[4], WaitKind::Slot).await;
    cluster.controllers[0].restart();
    cluster.open_gate();
    cluster.transcript(runs[1]).await;
    assert_eq!(cluster.sandbox.read("order"), "high\na\nb\nc\nlow\n");
}

#[tokio::test]
async fn any_takes_the_least_loaded_host_and_waits_when_all_are_full() {
    let cluster = with_slots(2, "2").await;
    let mut hosts = Vec::new();
    detach(&cluster, "h1", "", GATE).await;
    for _ in 0..3 {
        let run = detach(&cluster, "all", "--any", GATE).await;
        hosts.push(
            cluster.wait_for_job(run, "a start", |job| job.state == JobState::Running).await.host.unwrap().to_string(),
        );
    }
    assert_eq!(hosts, ["h2", "h1", "h2"]);
    let last = detach(&cluster, "all", "--any", "echo ran >> ran").await;
    assert_waits_for(&cluster, last, WaitKind::Slot).await;
    cluster.open_gate();
    assert_eq!(cluster.transcript(last).await.run().state, RunState::Succeeded);
    assert_eq!(cluster.sandbox.read("ran"), "ran\n");
}

#[tokio::test]
async fn delay_expire_and_after_hold_a_run_back_and_say_so() {
    let cluster = Cluster::start(1).await;
    assert_waits_for(&cluster, detach(&cluster, "h1", "--delay 1h", "true").await, WaitKind::Delay).await;
    let delayed = cluster.transcript(detach(&cluster, "h1", "--delay 500ms", "true").await).await;
    assert!(delayed.run().started_at.unwrap().since(delayed.run().submitted_at) >= Duration::from_millis(499));

    let first = detach(&cluster, "h1", "--lock l", &format!("{GATE}; echo first >> order")).await;
    let second = detach(&cluster, "h1", "--after last", "echo second >> order; false").await;
    let third = detach(&cluster, "h1", &format!("--after {second}"), "echo third >> order").await;
    let why = cluster.cli(["why", &third.to_string()]).run().await.exits(0).stdout;
    assert!(why.contains(&second.to_string()) && why.contains(&first.to_string()), "{why}");
    assert!(!why.contains("leasehand cancel"), "cancelling either would keep the third from ever starting: {why}");

    let expired = cluster
        .cli(["run", "h1", "--lock", "l", "--expire", "200ms", "--json", "--", "true"])
        .run()
        .await
        .exits(1)
        .json();
    assert_eq!(expired["jobs"][0]["state"], "timed_out");
    assert!(expired["jobs"][0]["reason"].as_str().unwrap().contains("lock `l`"), "{expired}");

    cluster.open_gate();
    assert_eq!(cluster.transcript(third).await.run().state, RunState::Cancelled);
    assert_eq!(cluster.sandbox.read("order"), "first\nsecond\n");
}

#[tokio::test]
async fn a_window_holds_a_run_until_it_opens() {
    let cluster = Cluster::start(1).await;
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 3600;
    // For most of the day this crosses midnight.
    let around_now = format!("{:02}:00-{:02}:00 UTC", (now + 14) % 24, (now + 10) % 24);
    let held = cluster.cli(["run", "h1", "--not-during", &around_now, "--", "true"]).spawn();
    held.wait_to_print("its window").await;
    cluster.cli(["run", "h1", "--only-during", &around_now, "--", "true"]).run().await.exits(0);
    let shown = cluster.cli(["runs", "--state", "pending", "--json"]).run().await.json();
    assert!(shown[0]["waiting_for"]["kind"] == "window" && shown[0]["waiting_for"]["until"].is_string(), "{shown}");
}

#[tokio::test]
async fn bad_durations_windows_zones_and_locks_are_refused_with_an_example() {
    let cluster = Cluster::start(1).await;
    for (flag, value, example) in [
        ("--delay", "soon", "1h30m"),
        ("--not-during", "4-7", "04:00-07:00"),
        ("--only-during", "04:00-07:00 Europe/Berln", "Europe/Berlin"),
        ("--lock", "repo:0", "repo:3"),
    ] {
        cluster.cli(["run", "h1", flag, value, "--", "true"]).run().await.exits(2).says(example);
    }
    assert_eq!(cluster.cli(["runs", "--json"]).run().await.stdout.trim(), "[]");
}

#[tokio::test]
async fn a_draining_host_takes_no_job_until_it_is_resumed_and_a_removed_one_ends_its_queue() {
    let cluster = Cluster::start(2).await;
    cluster.cli(["host", "label", "h1", "role=db"]).run().await.exits(0);
    cluster.cli(["host", "drain", "all"]).run().await.exits(0);
    cluster.wait_for_host("h1", HostState::Draining).await;
    let (resumed, removed) = (detach(&cluster, "role=db", "", "true").await, detach(&cluster, "h2", "", "true").await);
    let why = cluster.cli(["why", &resumed.to_string()]).run().await.exits(0).stdout;
    assert!(why.contains("leasehand host resume h1"), "{why}");
    cluster.cli(["host", "resume", "h1"]).run().await.exits(0);
    cluster.cli(["host", "remove", "h2"]).run().await.exits(0);
    assert_eq!(cluster.transcript(resumed).await.job().state, JobState::Succeeded);
    assert_eq!(cluster.transcript(removed).await.job().state, JobState::Unreachable);
    assert_eq!(cluster.cli(["hosts", "--names"]).run().await.stdout, "h1\n");
}

#[tokio::test]
async fn cancel_by_filter_ends_only_what_matches_and_starts_none_of_it() {
    let cluster = with_slots(1, "1").await;
    let running = detach(&cluster, "h1", "", GATE).await;
    let waiting = join_all((0..200).map(|_| cluster.submit("h1", cluster.shell("echo ran >> ran")))).await;
    cluster.cli(["cancel", "--state", "pending"]).run().await.exits(0);
    cluster.open_gate();
    assert_eq!(cluster.transcript(running).await.run().state, RunState::Succeeded);
    for run in waiting {
        assert_eq!(cluster.client.wait(run).await.unwrap().state, RunState::Cancelled);
    }
    assert_eq!(cluster.sandbox.read("ran"), "");
}

#[tokio::test]
async fn a_cancel_that_races_a_start_tells_the_truth_about_whether_the_job_ran() {
    let cluster = Cluster::start(1).await;
    let mut ran = 0;
    for round in 0..60 {
        let mut workflow = Workflow::new("h1", cluster.shell(&format!(": > ran-{round}")));
        workflow.delay = Duration::from_millis(if round < 59 { round / 2 } else { 60_000 });
        let run = cluster.client.submit(workflow).await.unwrap().run;
        if round == 0 {
            cluster.client.wait(run).await.unwrap();
        }
        cluster.client.cancel(&run.to_string()).await.unwrap();
        let job = cluster.wait_for_job(run, "the end", |job| job.state.is_final()).await;
        let said_ran = job.attempts.iter().any(|attempt| attempt.result.as_ref().unwrap().ran);
        let left_mark = std::path::Path::new(&cluster.sandbox.work(&format!("ran-{round}"))).exists();
        assert!(said_ran || !left_mark, "it ran, and is said not to have: {job:?}");
        assert!(left_mark || job.state == JobState::Cancelled, "it did not finish, and is said to have: {job:?}");
        assert!(!(said_ran && job.reason.contains("before it started")), "{job:?}");
        ran += usize::from(said_ran);
    }
    assert!((1..60).contains(&ran), "{ran} of 60 ran");
}

#[tokio::test]
async fn jobs_that_keep_requeueing_themselves_leave_no_zombie_and_grow_nothing() {
    let cluster = with_slots(1, "3").await;
    let agent = cluster.agents[0].pid();
    let script = r#"[ "$LEASEHAND_ATTEMPT" = 100 ] && exit; echo retry_after=0s > "$LEASEHAND_OUTPUT"; exit 75"#;
    let round = async |jobs| {
        for run in join_all((0..jobs).map(|_| cluster.submit("h1", cluster.shell(script)))).await {
            // Each wait is for some progress, so that a slow machine only takes longer.
            for attempts in (10..=100).step_by(10) {
                cluster.wait_for_job(run, "more attempts", |job| job.attempts.len() >= attempts).await;
            }
            assert_eq!(cluster.client.wait(run).await.unwrap().state, RunState::Succeeded);
        }
        wait_until("every process and zombie to be gone", || {
            cluster.agents[0].descendants().iter().all(|pid| *pid == agent)
        })
        .await;
        procfs::memory(agent).unwrap()
    };
    let memory = round(5).await;
    let descriptors = procfs::descriptors(agent).unwrap();
    let grown = round(15).await.saturating_sub(memory);
    assert!(grown < 1 << 20, "1,500 attempts grew the agent by {grown} bytes");
    wait_until("the descriptors to be as before", || procfs::descriptors(agent).unwrap() <= descriptors).await;
}

#[tokio::test]
async fn retries_back_off_and_retry_takes_only_the_hosts_that_failed() {
    let cluster = Cluster::start(2).await;
    let script = "echo $LEASEHAND_HOST >> tries; [ $LEASEHAND_HOST = h1 ] || [ -e gate ]";
    let run = detach(&cluster, "all", "--retries 2 --retry-delay 100ms", script).await;
    cluster.transcript(run).await;
    let attempts = cluster.client.run_with_jobs("last").await.unwrap().1.remove(1).attempts;
    let pauses: Vec<_> =
        attempts.windows(2).map(|pair| pair[1].started_at.since(pair[0].finished_at.unwrap()).as_millis()).collect();
    assert!(pauses.len() == 2 && pauses[0] >= 99 && pauses[1] >= 199, "{pauses:?}");
    cluster.open_gate();
    let retried = cluster.cli(["retry", "last", "--json"]).run().await.exits(0).json();
    assert!(retried["jobs"].as_array().unwrap().len() == 1 && retried["jobs"][0]["host"] == "h2", "{retried}");
    assert_eq!(cluster.sandbox.read("tries").matches("h1").count(), 1);
    cluster.cli(["retry", "last"]).run().await.exits(2).says("no host that failed");
}
