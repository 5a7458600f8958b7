//! A lock has no more holders than its limit, whatever becomes of their hosts.

use std::time::Duration;

use leasehand_client::{HostState, JobState, RunState, WaitKind};
use leasehand_tests::harness::{Cluster, GATE, procfs};

use crate::queue::{assert_waits_for, detach};

const LEASE: Duration = Duration::from_secs(3);
/// Fails if the process in the file `holder` is alive. A zombie is dead.
const HOLDER_IS_DEAD: &str = "! grep -qs '^State:.[^Z]' /proc/$(cat holder)/status";

#[tokio::test]
async fn a_frozen_holder_is_named_and_is_dead_before_its_waiter_starts() {
    let cluster = Cluster::builder().hosts(2).lease(LEASE).start().await;
    let hang = "trap '' TERM; printf 'password:'; echo $$ > holder; while :; do sleep 0.1; done";
    let holder = detach(&cluster, "h1", "--lock repo --grace 1s", hang).await;
    let process = cluster.sandbox.pid_in("holder").await;
    let waiter = cluster
        .cli(["run", "h2", "--lock", "repo", "--cwd", &cluster.sandbox.work(""), "--shell", HOLDER_IS_DEAD])
        .spawn();
    waiter.wait_to_print(&format!("lock `repo`, held by run {holder} on h1")).await;
    let why = cluster.cli(["why", "last"]).run().await.exits(0).stdout;
    assert!(why.contains("\"password:\"") && why.contains(&format!("leasehand cancel {holder}")), "{why}");
    let locks = cluster.cli(["locks", "--json"]).run().await.exits(0).json();
    assert!(locks[0]["name"] == "repo" && locks[0]["holders"][0]["run"] == holder.to_string(), "{locks}");
    assert_eq!(locks[0]["waiters"][0]["host"], "h2");
    assert!(procfs::is_alive(process));

    cluster.agents[0].freeze().await;
    waiter.wait().await.exits(0);
    assert_eq!(cluster.transcript(holder).await.job().state, JobState::Lost);
    assert_eq!(cluster.cli(["locks", "--json"]).run().await.stdout.trim(), "[]");
}

#[tokio::test]
async fn a_lost_job_is_retried_elsewhere_once_it_is_dead_with_a_higher_fence() {
    let cluster = Cluster::builder().hosts(2).lease(LEASE).start().await;
    let first = "trap '' TERM; echo $$ > holder; while :; do sleep 0.1; done";
    let script =
        format!("echo $LEASEHAND_FENCE >> fences; if [ $LEASEHAND_ATTEMPT = 1 ]; then {first}; fi; {HOLDER_IS_DEAD}");
    let run = detach(&cluster, "all", "--any --retries 1 --retry-lost --retry-delay 0 --grace 1s", &script).await;
    cluster.sandbox.pid_in("holder").await;
    cluster.agents[0].freeze().await;
    assert_eq!(cluster.transcript(run).await.run().state, RunState::Succeeded);
    let job = cluster.wait_for_job(run, "the job", |_| true).await;
    let tries: Vec<_> = job.attempts.iter().map(|attempt| (attempt.host.as_str(), attempt.state)).collect();
    assert_eq!(tries, [("h1", JobState::Lost), ("h2", JobState::Succeeded)]);
    assert!(job.attempts[0].fence < job.attempts[1].fence);
    assert_eq!(cluster.sandbox.read("fences"), format!("{}\n{}\n", job.attempts[0].fence, job.attempts[1].fence));
}

#[tokio::test]
async fn lost_after_keeps_a_guarded_job_alive_through_a_longer_silence() {
    let cluster = Cluster::builder().lease(LEASE).start().await;
    let run = detach(&cluster, "h1", "--lock l --lost-after 5m --grace 0", &format!("echo $$ > main; {GATE}")).await;
    cluster.sandbox.pid_in("main").await;
    cluster.agents[0].freeze().await;
    cluster.wait_for_host("h1", HostState::Offline).await;
    cluster.open_gate();
    cluster.agents[0].thaw();
    assert_eq!(cluster.transcript(run).await.job().state, JobState::Succeeded);
}

#[tokio::test]
async fn a_semaphore_admits_its_limit_and_holds_up_no_unrelated_job() {
    let cluster = Cluster::start(3).await;
    let run = detach(&cluster, "all", "--lock mirror:2", GATE).await;
    cluster.cli(["run", "h3", "--lock", "other", "--", "true"]).run().await.exits(0);
    let states: Vec<_> =
        cluster.client.run_with_jobs(&run.to_string()).await.unwrap().1.iter().map(|job| job.state).collect();
    assert_eq!(states, [JobState::Running, JobState::Running, JobState::Pending]);
    cluster.open_gate();
    assert_eq!(cluster.transcript(run).await.run().state, RunState::Succeeded);
}

#[tokio::test]
async fn runs_with_one_run_lock_go_in_turn_and_share_no_name_with_job_locks() {
    let cluster = Cluster::start(1).await;
    detach(&cluster, "h1", "--run-lock release", &format!("{GATE}; echo first >> order")).await;
    let second = detach(&cluster, "h1", "--run-lock release", "echo second >> order").await;
    assert_waits_for(&cluster, second, WaitKind::RunLock).await;
    cluster.cli(["run", "h1", "--lock", "release", "--", "true"]).run().await.exits(0);
    cluster.open_gate();
    cluster.transcript(second).await;
    assert_eq!(cluster.sandbox.read("order"), "first\nsecond\n");
}
