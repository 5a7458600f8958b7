//! Restarting an agent or the controller loses nothing.

use std::time::Duration;

use leasehand_client::{JobState, RunFilter, RunState, Step, Stream, Submission, Workflow};
use leasehand_tests::harness::{Cluster, GATE};

/// Prints numbered lines all through `disturb`, and checks that `run` shows each once, and the true exit code.
pub async fn assert_job_carries_on(mut cluster: Cluster, disturb: impl AsyncFnOnce(&mut Cluster)) {
    let script = "echo start >> starts; n=0
        until [ -e gate ]; do seq $((n + 1)) $((n + 100)); n=$((n + 100)); echo $n > count; sleep 0.02; done; exit 7";
    let run = cluster.cli(["run", "h1", "--cwd", &cluster.sandbox.work(""), "--shell", script]).spawn();
    run.wait_to_print("h1: 300\n").await;
    disturb(&mut cluster).await;
    let later = cluster.sandbox.number_in("count").await + 300;
    run.wait_to_print(&format!("h1: {later}\n")).await;
    cluster.open_gate();
    let ran = run.wait().await.exits(1);
    let count = cluster.sandbox.number_in("count").await;
    assert!(ran.stdout.lines().eq((1..=count).map(|n| format!("h1: {n}"))), "of {count} lines, {ran:?}");
    let logs = cluster.cli(["logs", "last"]).run().await.exits(0);
    assert!(logs.stdout.lines().eq((1..=count).map(|n| n.to_string())), "of {count} lines, {logs:?}");
    let (_, jobs) = cluster.client.run_with_jobs("last").await.unwrap();
    assert_eq!((jobs[0].state, jobs[0].exit_code(), jobs[0].attempts.len()), (JobState::Failed, Some(7), 1));
    assert_eq!(cluster.sandbox.read("starts"), "start\n");
}

#[tokio::test]
async fn a_job_carries_on_when_its_agent_is_killed_and_restarted() {
    assert_job_carries_on(Cluster::start(1).await, async |cluster| cluster.agents[0].restart()).await;
}

#[tokio::test]
async fn a_job_carries_on_when_its_agent_is_stopped_and_restarted_without_its_token() {
    assert_job_carries_on(Cluster::start(1).await, async |cluster| {
        let agent = &mut cluster.agents[0];
        agent.stop().await.exits(0);
        agent.launch = agent.launch.clone().without("--token");
        agent.restart();
    })
    .await;
}

#[tokio::test]
async fn a_job_carries_on_when_the_controller_is_killed_and_restarted() {
    assert_job_carries_on(Cluster::start(1).await, async |cluster| cluster.controllers[0].restart()).await;
}

#[tokio::test]
async fn a_job_carries_on_when_the_controller_is_stopped_and_restarted() {
    assert_job_carries_on(Cluster::start(1).await, async |cluster| {
        cluster.controllers[0].stop().await.exits(0);
        cluster.controllers[0].restart();
    })
    .await;
}

#[tokio::test]
async fn a_job_that_ends_during_an_outage_longer_than_the_lease_keeps_its_result() {
    let lease = Duration::from_secs(2);
    let mut cluster = Cluster::builder().lease(lease).start().await;
    let run = cluster.submit("h1", cluster.shell(&format!("echo $$ > main; {GATE}; echo meanwhile"))).await;
    cluster.sandbox.pid_in("main").await;
    cluster.controllers[0].kill();
    cluster.open_gate();
    tokio::time::sleep(2 * lease).await;
    cluster.controllers[0].restart();
    let ended = cluster.transcript(run).await;
    assert_eq!((ended.job().state, ended.stdout().as_str()), (JobState::Succeeded, "meanwhile\n"));
}

#[tokio::test]
async fn a_host_is_not_silent_while_the_threads_that_would_hear_it_are_behind() {
    let lease = Duration::from_secs(3);
    let cluster = Cluster::builder().lease(lease).start().await;
    let run = cluster.submit("h1", cluster.shell(&format!("echo $$ > main; {GATE}"))).await;
    cluster.sandbox.pid_in("main").await;
    cluster.controllers[0].hold_threads("hosts", 2 * lease).await;
    cluster.open_gate();
    assert_eq!(cluster.transcript(run).await.job().state, JobState::Succeeded);
}

#[tokio::test]
async fn history_and_output_survive_the_killing_of_the_controller_and_the_loss_of_the_host() {
    let mut cluster = Cluster::start(1).await;
    let small = cluster.execute("h1", Step::shell("echo small; echo error >&2; exit 3")).await;
    let large = cluster.execute("h1", Step::shell("seq 500000")).await;
    let events = cluster.events("").await;
    cluster.agents[0].power_off();
    cluster.controllers[0].restart();
    for before in [small, large] {
        let after = cluster.transcript(before.run().id).await;
        assert_eq!(after.events, before.events);
        assert!([Stream::Stdout, Stream::Stderr].iter().all(|stream| after.bytes(*stream) == before.bytes(*stream)));
    }
    assert_eq!(cluster.events("").await[..events.len()], events);
}

#[tokio::test]
async fn every_submission_runs_once_however_often_the_controller_is_killed() {
    let mut cluster = Cluster::start(1).await;
    let (client, step) = (cluster.client.clone(), cluster.shell("echo $LEASEHAND_RUN >> starts"));
    let (acknowledged, mut runs) = tokio::sync::mpsc::channel(200);
    for _ in 0..4 {
        let (client, step, acknowledged) = (client.clone(), step.clone(), acknowledged.clone());
        tokio::spawn(async move {
            for _ in 0..25 {
                acknowledged.send(client.submit(Workflow::new("h1", step.clone())).await).await.unwrap();
            }
        });
    }
    let mut ids = Vec::new();
    while ids.len() < 100 {
        ids.push(runs.recv().await.unwrap().unwrap().run);
        if ids.len() % 20 == 10 {
            cluster.controllers[0].restart();
        }
    }
    for id in &ids {
        assert_eq!(cluster.transcript(*id).await.run().state, RunState::Succeeded);
    }
    assert_eq!(client.runs(RunFilter::default(), 1000).await.unwrap().len(), ids.len());
    let mut started: Vec<leasehand_client::RunId> =
        cluster.sandbox.read("starts").lines().map(|line| line.parse().unwrap()).collect();
    started.sort();
    ids.sort();
    assert_eq!(started, ids);
    let events = cluster.events("").await;
    assert!(events.windows(2).all(|pair| pair[1].seq == pair[0].seq + 1), "the log has a gap");
}

#[tokio::test]
async fn a_key_makes_one_run_even_across_a_crash() {
    let mut cluster = Cluster::start(1).await;
    let submission = Submission::new(Workflow::new("h1", cluster.shell("echo start >> starts"))).key("once");
    let racing = (0..8).map(|_| cluster.client.submit(submission.clone()));
    let answers = futures::future::try_join_all(racing).await.unwrap();
    assert_eq!(answers.iter().filter(|answer| !answer.existing).count(), 1);
    assert!(answers.iter().all(|answer| answer.run == answers[0].run));
    cluster.transcript(answers[0].run).await;
    cluster.controllers[0].restart();
    let again = cluster.client.submit(submission).await.unwrap();
    assert_eq!((again.run, again.existing), (answers[0].run, true));
    cluster.cli(["run", "h1", "--key", "once", "--", "true"]).run().await.exits(2).says(&again.run.to_string());
    assert_eq!(cluster.sandbox.read("starts"), "start\n");
}
