//! How a job's processes end, and which are left.

use std::time::Duration;

use leasehand_model::Ending;
use rustix::process::Signal;

use crate::rig::{Rig, eventually, exists, runs, signal, stdout};

/// Writes the pids of the supervisor, the main process, and four descendants that are each awkward in their own way.
const TREE: &str = r#"
    echo $PPID >>pids; echo $$ >>pids
    (sh -c "echo \$\$ >>pids; $HOLD"; true) &
    setsid sh -c "echo \$\$ >>pids; $HOLD" &
    (setsid sh -c "trap '' TERM; echo \$\$ >>pids; $HOLD" &)
    env -i RIG="$RIG" PATH="$PATH" sh -c "trap '' TERM; echo \$\$ >>pids; $HOLD" &
    hold"#;

#[tokio::test]
async fn a_cancel_is_reported_only_when_the_whole_tree_is_reaped() {
    let rig = Rig::attached(&[]).await;
    let attempt = rig.start(rig.job(TREE)).await;
    let pids = rig.pids(6).await;
    rig.kill(attempt).await;
    let outcome = rig.outcome(attempt).await;
    assert_eq!((outcome.ending, outcome.signal), (Ending::Cancelled, Some(15)));
    assert!(!pids[1..].iter().any(|pid| exists(*pid)));
    eventually("the supervisor to be reaped", || !exists(pids[0])).await;
}

#[tokio::test]
async fn a_stopped_job_under_a_stopped_supervisor_still_gets_to_clean_up() {
    let rig = Rig::attached(&[]).await;
    let mut start = rig.job("trap 'echo cleaned; exit 7' TERM; echo $PPID >>pids; echo $$ >>pids; hold");
    start.grace = Duration::from_secs(3600);
    let attempt = rig.start(start).await;
    rig.pids(2).await.into_iter().for_each(|pid| signal(pid, Signal::STOP));
    rig.kill(attempt).await;
    let outcome = rig.outcome(attempt).await;
    assert_eq!((outcome.ending, outcome.exit_code, stdout(&outcome)), (Ending::Cancelled, Some(7), "cleaned\n"));
}

#[tokio::test]
async fn a_cancel_ends_a_job_that_keeps_forking_away() {
    let rig = Rig::attached(&[]).await;
    let script = "trap '' TERM; for i in $(seq 300); do setsid sleep 30 & echo $! >>pids; sleep 0.002; done; hold";
    let attempt = rig.start(rig.job(script)).await;
    let pids = || std::fs::read_to_string(rig.path("pids")).unwrap_or_default();
    eventually("some forks", || pids().lines().count() >= 10).await;
    rig.kill(attempt).await;
    assert_eq!(rig.outcome(attempt).await.signal, Some(9));
    assert!(!pids().lines().any(|pid| exists(pid.parse().unwrap())));
}

#[tokio::test]
async fn a_daemon_outlives_its_job_and_can_keep_writing() {
    let rig = Rig::attached(&[]).await;
    let attempt = rig.start(rig.job("echo $PPID >>pids; (hold; seq 100000 && touch survived) & echo started")).await;
    assert_eq!(stdout(&rig.outcome(attempt).await), "started\n");
    rig.settle(attempt).await;
    eventually("the entry to go", || !rig.entry(attempt).exists()).await;
    rig.release();
    eventually("the daemon to finish", || rig.path("survived").exists()).await;
    let supervisor = rig.pids(1).await[0];
    eventually("the supervisor to be reaped", || !exists(supervisor)).await;
}

#[tokio::test]
async fn a_job_that_signals_its_own_group_spares_its_supervisor() {
    let rig = Rig::attached(&[]).await;
    let outcome = rig.run(rig.job("kill -9 0")).await;
    assert_eq!((outcome.ending, outcome.signal), (Ending::Exited, Some(9)));
}

#[tokio::test]
async fn a_frozen_agent_cannot_keep_a_guarded_job_alive_and_other_jobs_run_on() {
    let mut rig = Rig::new().await;
    rig.gateway.state().lease = Duration::from_secs(3);
    rig.restart_agent().await;
    let plain = rig.start(rig.job("hold")).await;
    let mut start = rig.job(TREE);
    start.guarded = true;
    let guarded = rig.start(start).await;
    let pids = rig.pids(6).await;
    signal(rig.agent_pid(), Signal::STOP);
    eventually("the guarded job to die", || !pids[1..].iter().any(|pid| runs(*pid))).await;
    signal(rig.agent_pid(), Signal::CONT);
    assert_eq!(rig.outcome(guarded).await.ending, Ending::LeaseExpired);
    rig.release();
    assert_eq!(rig.outcome(plain).await.exit_code, Some(0));
    eventually("its supervisor to be reaped", || !exists(pids[0])).await;
}

#[tokio::test]
async fn a_guarded_job_lives_as_long_as_the_lease_is_extended() {
    let mut rig = Rig::new().await;
    rig.gateway.state().lease = Duration::from_secs(3);
    rig.restart_agent().await;
    let mut start = rig.job("sleep 4");
    start.guarded = true;
    assert_eq!(rig.run(start).await.exit_code, Some(0));
}

#[tokio::test]
async fn the_tree_of_a_killed_supervisor_is_dead_before_it_is_reported() {
    let rig = Rig::attached(&[]).await;
    let attempt = rig.start(rig.job(&format!("echo before\n{TREE}"))).await;
    let pids = rig.pids(6).await;
    rig.read(attempt, 0, false).await;
    signal(pids[0], Signal::KILL);
    let outcome = rig.outcome(attempt).await;
    assert_eq!((outcome.ending, outcome.ran, stdout(&outcome)), (Ending::Unknown, true, "before\n"));
    assert!(!pids.iter().any(|pid| runs(*pid)));
}

#[tokio::test]
async fn a_tree_that_lost_both_agent_and_supervisor_is_ended_by_the_next_agent() {
    let mut rig = Rig::attached(&[]).await;
    let attempt = rig.start(rig.job(TREE)).await;
    let pids = rig.pids(6).await;
    rig.stop_agent(Signal::KILL);
    signal(pids[0], Signal::KILL);
    rig.restart_agent().await;
    assert_eq!(rig.outcome(attempt).await.ending, Ending::Unknown);
    assert!(!pids.iter().any(|pid| runs(*pid)));
}
