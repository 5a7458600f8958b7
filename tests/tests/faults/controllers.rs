//! Controllers die, freeze and are replaced, and no job notices.

use leasehand_tests::harness::procfs::Signal;
use leasehand_tests::harness::wait_for;
use leasehand_tests::history::FaultKind;

use crate::rig::{Expect, Rig, SECOND, SIZE, TTL, USUAL_LEASE, guard, host};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Blow {
    Kill,
    Freeze,
    Term,
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_frozen_or_stopped_controller_loses_no_job() {
    let mut rig = Rig::start(USUAL_LEASE).await;
    for blow in [Blow::Kill, Blow::Freeze, Blow::Term] {
        let leader = rig.cluster.leader().await;
        strike(&mut rig, leader, blow).await;
    }
    for blow in [Blow::Kill, Blow::Freeze] {
        let follower = (rig.cluster.leader().await + 1) % SIZE;
        strike(&mut rig, follower, blow).await;
    }
    rig.finish(Expect::NoLoss).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_restart_of_everything_loses_no_job() {
    let mut rig = Rig::start(USUAL_LEASE).await;
    let witnesses = rig.witnesses().await;
    for index in 0..SIZE {
        let from = rig.now();
        rig.etcd.restart(index);
        rig.etcd.wait_until_serving(index).await;
        rig.fault(FaultKind::Outage, from);
        rig.whole().await;
    }
    for index in 0..SIZE {
        let from = rig.now();
        rig.cluster.controllers[index].stop().await.exits(0);
        rig.cluster.controllers[index].restart();
        rig.whole().await;
        rig.fault(FaultKind::Controller, from);
    }
    for index in 0..SIZE {
        rig.restart_agent(index).await;
    }
    rig.hear(witnesses).await;
    rig.finish(Expect::NoLoss).await;
}

/// The victim holds an agent's stream, and is the only address that a follower and a submitter were given.
async fn strike(rig: &mut Rig, victim: usize, blow: Blow) {
    let agent = rig.agent_at(victim).await;
    let (mut witnesses, client, bystander) =
        (rig.witnesses().await, rig.client(victim).await, rig.client((victim + 1) % SIZE).await);
    witnesses.push(rig.witness(host(agent), victim, guard("repo")).await);
    let status = client.status().await.unwrap();
    let struck = status.controllers.iter().find(|one| one.address == rig.cluster.addresses[victim]).unwrap();
    let role = if struck.leader { "the leader" } else { "a follower" };

    let from = rig.now();
    match blow {
        Blow::Kill => rig.cluster.controllers[victim].kill(),
        Blow::Freeze => rig.cluster.controllers[victim].freeze().await,
        Blow::Term => rig.cluster.controllers[victim].process().signal(Signal::TERM),
    }
    if blow == Blow::Term {
        wait_for("the leader to go", async || {
            bystander.status().await.ok()?.controllers.iter().all(|one| one.id != struck.id).then_some(())
        })
        .await;
        // Only a leader lists hosts, and only once it has committed.
        bystander.hosts("").await.unwrap();
        rig.deadline("TERM of the leader, to its successor's first answer", from, SECOND);
    }
    rig.run_everywhere(&client).await;
    match blow {
        Blow::Kill => rig.deadline(&format!("kill -9 of {role}, to a new run's end"), from, TTL + 2 * SECOND),
        Blow::Freeze => rig.speed(&format!("SIGSTOP of {role}, to a new run's end"), from),
        Blow::Term => rig.speed(&format!("TERM of {role}, to a new run's end"), from),
    }
    wait_for("status to show the others, and one of them as leader", async || {
        let controllers = bystander.status().await.ok()?.controllers;
        let leaders = controllers.iter().filter(|one| one.leader).count();
        (leaders == 1 && controllers.iter().all(|one| one.id != struck.id)).then_some(())
    })
    .await;
    for witness in &mut witnesses {
        witness.speaks().await;
    }

    match blow {
        Blow::Freeze => rig.cluster.controllers[victim].thaw(),
        Blow::Kill | Blow::Term => rig.cluster.controllers[victim].restart(),
    }
    rig.fault(FaultKind::Controller, from);
    rig.whole().await;
    rig.hear(witnesses).await;
}
