//! Agents, supervisors and whole hosts die, freeze and are cloned.

use leasehand_client::{HostState, JobState};
use leasehand_tests::etcd::EtcdOptions;
use leasehand_tests::harness::procfs::{self, Signal};
use leasehand_tests::harness::{Cluster, Daemon, wait_for, wait_until};
use leasehand_tests::history::FaultKind;

use crate::rig::{CODE, Expect, GRACE, Rig, SECOND, SHORT_LEASE, SIZE, TTL, Task, USUAL_LEASE, guard, host, turn};

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_or_frozen_agent_or_supervisor_leaves_no_orphan() {
    let mut rig = Rig::start(SHORT_LEASE).await;
    let healthy = rig.witness(host(2), 0, guard("healthy")).await;
    agent_is_killed_and_back_in_time(&mut rig).await;
    agent_goes_silent(&mut rig, 0, false).await;
    agent_goes_silent(&mut rig, 1, true).await;
    supervisor_is_killed(&mut rig).await;
    supervisor_is_frozen(&mut rig).await;
    rig.hear([healthy]).await;
    rig.finish(Expect::Orphans).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_host_that_dies_with_its_controller_leaves_no_orphan() {
    let mut rig = Rig::start(SHORT_LEASE).await;
    let leader = rig.cluster.leader().await;
    let agent = rig.agent_at(leader).await;
    let healthy = rig.witness(host((agent + 1) % SIZE), leader, |_| {}).await;
    let mut orphan = rig.witness(host(agent), leader, guard("orphan")).await;
    let from = rig.now();
    rig.cluster.controllers[leader].kill();
    rig.cluster.agents[agent].power_off();
    orphan.lost().await;
    let bound = SHORT_LEASE + 2 * TTL + 2 * SECOND;
    rig.deadline("a host dies with the leader that holds its stream, to lost", from, bound);
    // NoOrphans judges only a silence that outlasts its deadline.
    rig.until(from + bound + SECOND).await;
    rig.cluster.controllers[leader].restart();
    rig.cluster.reboot(agent);
    for kind in [FaultKind::Controller, FaultKind::Silent(host(agent)), FaultKind::Wrecked(host(agent))] {
        rig.fault(kind, from);
    }
    rig.hear([healthy]).await;
    rig.finish(Expect::Orphans).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cloned_agent_is_refused_and_never_gets_a_turn() {
    let mut rig = Rig::build(turn().await, USUAL_LEASE, EtcdOptions::default(), Cluster::builder()).await;
    let (original, dir) = (rig.cluster.agent_dir("h1"), rig.cluster.agent_dir("clone"));
    rig.cluster.sandbox.program("cp").args(["-a", &original, &dir]).run().await.exits(0);
    rig.start_traffic().await;
    let witness = rig.witness("h1", 0, guard("original")).await;
    let launch = rig.cluster.agent("clone", "").without("--name").without("--token");
    let mut clone = Daemon::start(launch, dir);
    clone.process().wait_to_print("conflict").await;
    let shown = rig.cluster.cli(["hosts", "--json"]).run().await.exits(0).json();
    assert!(shown[0]["conflict"].as_str().is_some_and(|text| !text.is_empty()), "{shown}");

    // The clone's best chances: while the original is between processes, and while it has no controller.
    let from = rig.now();
    rig.cluster.agents[0].stop().await.exits(0);
    tokio::time::sleep(3 * SECOND).await;
    rig.cluster.agents[0].restart();
    rig.cluster.agents[0].process().wait_to_print("attached to").await;
    rig.fault(FaultKind::Silent(host(0)), from);
    let (from, controller) = (rig.now(), rig.controller_of(0).await);
    rig.cluster.controllers[controller].restart();
    rig.settle().await;
    rig.fault(FaultKind::Controller, from);

    rig.hear([witness]).await;
    let said = clone.stop().await.exits(0).stderr;
    assert!(!said.contains("attached to"), "the clone had a turn:\n{said}");
    assert_eq!(rig.cluster.events("host/h1/conflict").await.len(), 1);
    rig.finish(Expect::NoLoss).await;
}

async fn agent_is_killed_and_back_in_time(rig: &mut Rig) {
    let (witness, from) = (rig.witness(host(0), 1, guard("adopted")).await, rig.now());
    rig.cluster.agents[0].restart();
    rig.fault(FaultKind::Silent(host(0)), from);
    rig.until(from + SHORT_LEASE + GRACE).await;
    rig.hear([witness]).await;
}

/// The guarded job dies and its lock passes on. The other runs on, and its result comes late.
async fn agent_goes_silent(rig: &mut Rig, agent: usize, frozen: bool) {
    let mut plain = rig.witness(host(agent), 1, |_| {}).await;
    let mut holder = rig.witness(host(agent), 2, guard("repo")).await;
    let mut step = rig.record.step(Task::default());
    guard("repo")(&mut step);
    let waiter = rig.submit(host(2), step).await;
    rig.record.sample(&rig.cluster.client, waiter).await;

    let from = rig.now();
    match frozen {
        true => rig.cluster.agents[agent].freeze().await,
        false => rig.cluster.agents[agent].kill(),
    }
    tokio::join!(plain.lost(), holder.lost());
    let blow = if frozen { "SIGSTOP" } else { "kill -9" };
    rig.deadline(&format!("{blow} of an agent, to lost"), from, SHORT_LEASE + SECOND);
    rig.cluster.wait_for_job(waiter, "the lock to pass on", |job| job.state == JobState::Succeeded).await;
    assert!(rig.truth(&holder).process.ended.is_some(), "the lock's last holder lives");
    assert!(rig.truth(&plain).process.ended.is_none(), "a job that is not guarded was ended");
    rig.cluster.wait_for_host(host(agent).as_str(), HostState::Offline).await;
    // NoOrphans judges only a silence that outlasts its deadline.
    rig.until(from + SHORT_LEASE + 2 * SECOND).await;
    rig.release(&mut plain).await;

    match frozen {
        true => rig.cluster.agents[agent].thaw(),
        false => rig.cluster.agents[agent].restart(),
    }
    rig.fault(FaultKind::Silent(host(agent)), from);
    let late = wait_for("the late result", async || {
        rig.record.view(&rig.cluster.client, plain.run).await.ok()?.jobs.pop()?.attempts.pop()?.late_result
    });
    assert_eq!(late.await.exit_code, Some(CODE));
}

async fn supervisor_is_killed(rig: &mut Rig) {
    let mut witness = rig.witness(host(0), 1, guard("repo")).await;
    let (truth, from) = (rig.truth(&witness), rig.now());
    assert!(procfs::signal(truth.supervisor(), Signal::KILL));
    witness.lost().await;
    rig.speed("kill -9 of a supervisor, to lost", from);
    assert!(!procfs::is_alive(truth.pids[0]), "the job outlived its supervisor");
    rig.fault(FaultKind::Wrecked(host(0)), from);
}

/// It sleeps through more than a lease, and must not take the lease that it last heard of for the latest.
async fn supervisor_is_frozen(rig: &mut Rig) {
    let witness = rig.witness(host(1), 0, guard("repo")).await;
    let (supervisor, from) = (rig.truth(&witness).supervisor(), rig.now());
    assert!(procfs::signal(supervisor, Signal::STOP));
    wait_until("the supervisor to freeze", || procfs::state(supervisor) == Some('T')).await;
    rig.until(from + SHORT_LEASE + GRACE).await;
    assert!(procfs::signal(supervisor, Signal::CONT));
    rig.fault(FaultKind::Paused(host(1)), from);
    rig.hear([witness]).await;
}
