//! Links are cut while the processes at both ends live.

use std::collections::BTreeSet;

use leasehand_tests::etcd::EtcdOptions;
use leasehand_tests::harness::{Cluster, wait_for};
use leasehand_tests::history::FaultKind;

use crate::rig::{Expect, Rig, SECOND, SHORT_LEASE, SIZE, TTL, Task, USUAL_LEASE, host, turn};

const JOBS: usize = 500;
const MOVES: usize = 10;

#[tokio::test(flavor = "multi_thread")]
async fn a_follower_that_is_cut_from_the_leader_hides_no_silent_host_and_loses_no_healthy_one() {
    let mut rig = Rig::build(turn().await, SHORT_LEASE, EtcdOptions::default(), Cluster::builder().proxied()).await;
    rig.start_traffic().await;
    let leader = rig.cluster.leader().await;
    let follower = (leader + 1) % SIZE;
    for agent in 0..2 {
        rig.move_agent(agent, follower).await;
    }
    let (mut witnesses, client) = (rig.witnesses().await, rig.client(follower).await);

    let (from, mut orphan) = (rig.now(), witnesses.remove(0));
    rig.cluster.proxies[leader].stall(Some(rig.cluster.controllers[follower].pid()));
    rig.cluster.proxies[follower].stall(Some(rig.cluster.controllers[leader].pid()));
    rig.cluster.agents[0].freeze().await;
    let bound = SHORT_LEASE + 2 * TTL + 2 * SECOND;
    let silent = async {
        orphan.lost().await;
        rig.deadline("a host freezes behind a follower that is cut off, to lost", from, bound);
    };
    let healthy = async {
        rig.run_on("h2", &client).await;
        rig.speed("a follower is cut off, to the end of a new run that is sent to it, for a host behind it", from);
    };
    tokio::join!(silent, healthy);
    // Long enough for a healthy host to be lost, and for NoOrphans to judge the silent one.
    rig.until(from + bound + SECOND).await;
    rig.release(&mut orphan).await;
    rig.hear(witnesses).await;

    rig.cluster.proxies.iter().for_each(|proxy| proxy.heal());
    rig.cluster.agents[0].thaw();
    rig.fault(FaultKind::Controller, from);
    rig.fault(FaultKind::Silent(host(0)), from);
    rig.finish(Expect::Orphans).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_that_is_moved_between_controllers_starts_each_job_once() {
    let mut rig = Rig::build(turn().await, USUAL_LEASE, EtcdOptions::default(), Cluster::builder().proxied()).await;
    rig.start_traffic().await;
    let (witness, from) = (rig.witness(host(0), 0, |_| {}).await, rig.now());
    let (pid, mut runs, mut holders) = (rig.cluster.agents[0].pid(), BTreeSet::new(), BTreeSet::new());
    for turn in 0..MOVES {
        let holder = rig.controller_of(0).await;
        let submit = |_| rig.submit(host(0), rig.record.step(Task { beats: 1, ..Task::default() }));
        runs.extend(futures::future::join_all((0..JOBS / MOVES).map(submit)).await);
        // A stalled link holds orders and results, and delivers them when the agent has long been elsewhere.
        rig.cluster.proxies.iter().for_each(|proxy| proxy.heal());
        match turn % 5 {
            2 => rig.cluster.proxies[holder].stall(Some(pid)),
            _ => rig.cluster.proxies[holder].reset(Some(pid)),
        }
        wait_for("the agent to move", async || (rig.controller_of(0).await != holder).then_some(())).await;
        holders.insert(holder);
    }
    rig.cluster.proxies.iter().for_each(|proxy| proxy.heal());
    rig.fault(FaultKind::Impaired(host(0)), from);

    rig.succeed(&runs).await;
    let started = rig.record.truths().into_iter().map(|truth| truth.process.env["LEASEHAND_RUN"].parse().unwrap());
    let starts = started.filter(|run| runs.contains(run)).count();
    rig.say(format!("{} jobs, {MOVES} moves among {} controllers: {starts} starts", runs.len(), holders.len()));
    assert_eq!((runs.len(), starts), (JOBS, JOBS));
    rig.hear([witness]).await;
    rig.finish(Expect::NoLoss).await;
}
