//! A silent host's jobs are settled on time, and what really became of them is kept.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use leasehand_client::{HostState, JobState, RunId, Timestamp};
use leasehand_tests::harness::{Cluster, GATE, procfs, wait_until};

const LEASE: Duration = Duration::from_secs(2);

async fn cluster_in_mid_job() -> (Cluster, RunId, u32) {
    let cluster = Cluster::builder().lease(LEASE).start().await;
    let script = format!("echo start >> starts; echo $$ > main; {GATE}; echo real; exit 7");
    let run = cluster.submit("h1", cluster.shell(&script)).await;
    let main = cluster.sandbox.pid_in("main").await;
    (cluster, run, main)
}

async fn assert_lost_in_time(cluster: &Cluster, run: RunId) {
    let silent_since = Timestamp(SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64);
    let job = cluster.wait_for_job(run, "the job to end", |job| job.state.is_final()).await;
    assert_eq!(job.state, JobState::Lost);
    assert!(job.reason.contains("heartbeat"), "{job:?}");
    let took = job.attempts[0].finished_at.unwrap().since(silent_since);
    assert!(took <= LEASE + Duration::from_secs(1), "it was lost only after {took:?}");
    cluster.cli(["attach", &run.to_string()]).run().await.exits(3).says("lost");
}

async fn assert_late_result(cluster: &Cluster, run: RunId) {
    cluster.wait_for_job(run, "the late result", |job| job.attempts[0].late_result.is_some()).await;
    let shown = cluster.cli(["show", "last", "--json"]).run().await.exits(0).json();
    let job = &shown["jobs"][0];
    assert!(shown["state"] == "failed" && job["state"] == "lost" && job["exit_code"].is_null(), "{shown}");
    assert_eq!(job["attempts"].as_array().unwrap().len(), 1);
    assert_eq!(job["attempts"][0]["late_result"]["exit_code"], 7);
    assert_eq!(cluster.cli(["logs", "last"]).run().await.exits(0).stdout, "real\n");
    assert_eq!(cluster.sandbox.read("starts"), "start\n");
}

#[tokio::test]
async fn a_frozen_agents_job_is_lost_in_time_and_its_result_comes_late() {
    let (cluster, run, _) = cluster_in_mid_job().await;
    cluster.agents[0].freeze().await;
    assert_lost_in_time(&cluster, run).await;
    cluster.agents[0].thaw();
    cluster.wait_for_host("h1", HostState::Online).await;
    cluster.open_gate();
    assert_late_result(&cluster, run).await;
}

#[tokio::test]
async fn a_killed_agents_job_is_lost_in_time_and_its_result_comes_late() {
    let (mut cluster, run, main) = cluster_in_mid_job().await;
    cluster.agents[0].kill();
    assert_lost_in_time(&cluster, run).await;
    cluster.open_gate();
    wait_until("the job to end with no agent", || !procfs::is_alive(main)).await;
    cluster.agents[0].restart();
    assert_late_result(&cluster, run).await;
}

#[tokio::test]
async fn after_a_reboot_the_job_is_lost_for_that_reason_and_not_run_again() {
    let mut cluster = Cluster::start(1).await;
    let run = cluster.submit("h1", cluster.shell("echo start >> starts; echo $$ > main; exec sleep 600")).await;
    cluster.sandbox.pid_in("main").await;
    cluster.reboot(0);
    let ended = cluster.transcript(run).await;
    assert_eq!(ended.job().state, JobState::Lost);
    assert!(ended.job().reason.contains("reboot"), "{:?}", ended.job());
    assert_eq!(cluster.execute("h1", cluster.shell("cat starts")).await.stdout(), "start\n");
}

#[tokio::test]
async fn a_job_that_is_cancelled_while_its_host_is_silent_dies_when_the_host_returns() {
    let (cluster, run, main) = cluster_in_mid_job().await;
    cluster.agents[0].freeze().await;
    cluster.client.cancel(&run.to_string()).await.unwrap();
    assert!(cluster.transcript(run).await.run().state.is_final());
    assert!(procfs::is_alive(main));
    cluster.agents[0].thaw();
    wait_until("the job to be killed", || !procfs::is_alive(main)).await;
}

#[tokio::test]
async fn an_offline_host_is_unreachable_unless_the_run_waits_for_it() {
    let mut cluster = Cluster::builder().hosts(2).lease(LEASE).start().await;
    cluster.agents[1].kill();
    cluster.wait_for_host("h2", HostState::Offline).await;
    let run = cluster.cli(["run", "all", "--json", "--", "false"]).run().await.exits(3).json();
    assert!(run["jobs"][0]["state"] == "failed" && run["jobs"][1]["state"] == "unreachable", "{run}");

    let detached = cluster.cli(["run", "h2", "--wait-online", "10m", "--detach", "--", "echo", "back"]).run().await;
    let run = detached.exits(0).stdout.trim().parse().unwrap();
    let job = cluster.wait_for_job(run, "the job to say why it waits", |job| job.waiting_for.is_some()).await;
    assert_eq!((job.state, job.waiting_for.unwrap().name.as_str()), (JobState::Pending, "h2"));
    cluster.agents[1].restart();
    assert_eq!(cluster.cli(["attach", "last"]).run().await.exits(0).stdout, "h2: back\n");
}
