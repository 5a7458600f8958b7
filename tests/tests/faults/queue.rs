//! Locks and schedules keep their promises across a failover.

use std::collections::BTreeSet;

use futures::future::join_all;
use leasehand_client::{Change, EventKind, Overlap, Schedule};
use leasehand_tests::harness::wait_until;
use leasehand_tests::history::FaultKind;

use crate::rig::{Expect, Rig, SECOND, SIZE, Task, USUAL_LEASE, guard};

const JOBS: usize = 50;

#[tokio::test(flavor = "multi_thread")]
async fn jobs_on_one_lock_never_overlap_and_each_tick_fires_once_while_the_leader_is_killed() {
    let mut rig = Rig::start(USUAL_LEASE).await;
    let mut schedule = Schedule::default();
    (schedule.name, schedule.every, schedule.overlap) = ("tick".into(), Some(SECOND), Overlap::Allow);
    schedule.workflow = rig.record.workflow("h1", rig.record.step(Task::default()));
    rig.record.notes().history.schedules.push(schedule.clone());
    let first_tick = rig.cluster.client.put_schedule(schedule).await.unwrap().next[0];

    let (leader, clients) = (rig.cluster.leader().await, join_all((0..SIZE).map(|index| rig.client(index))).await);
    let submit = |index: usize| {
        let mut step = rig.record.step(Task { beats: 2, ..Task::default() });
        guard("repo")(&mut step);
        step.any = true;
        rig.record.submit(&clients[index % SIZE], rig.record.workflow("all", step), "")
    };
    let runs: BTreeSet<_> = join_all((0..JOBS).map(submit)).await.into_iter().flatten().collect();
    let holders = |rig: &Rig| {
        let processes = rig.record.truths().into_iter().map(|truth| truth.process);
        Vec::from_iter(processes.filter(|process| runs.contains(&process.env["LEASEHAND_RUN"].parse().unwrap())))
    };
    wait_until("a third of the jobs to start", || holders(&rig).len() >= JOBS / 3).await;
    let from = rig.now();
    rig.cluster.controllers[leader].kill();
    assert!(holders(&rig).len() < JOBS, "the jobs had all started before the leader was killed");
    rig.succeed(&runs).await;
    rig.cluster.controllers[leader].restart();
    rig.fault(FaultKind::Controller, from);
    let mut holders = holders(&rig);
    holders.sort_by_key(|process| process.started);
    let overlaps = holders.windows(2).filter(|pair| pair[0].ended.is_none_or(|end| end > pair[1].started)).count();
    rig.say(format!("{} jobs on one lock: {} starts, {overlaps} overlaps", runs.len(), holders.len()));
    assert_eq!((runs.len(), holders.len(), overlaps), (JOBS, JOBS, 0));

    rig.cluster.client.change_schedule("tick", Change::Pause).await.unwrap();
    let (status, events) = (rig.cluster.client.schedule("tick").await.unwrap(), rig.cluster.events("run/**").await);
    let submitted = events.iter().filter(|event| event.kind == EventKind::RunSubmitted);
    let fired = submitted.filter_map(|event| event.run.as_ref()).filter(|run| run.schedule == "tick");
    let (times, ticks): (Vec<_>, BTreeSet<_>) =
        fired.map(|run| (rig.record.time_of(run.submitted_at), run.submitted_at.since(first_tick).as_secs())).unzip();
    let due = ticks.last().unwrap() + 1;
    rig.say(format!("{due} ticks of a schedule: {} runs, {} recorded as missed", times.len(), status.missed));
    assert!(times[0] < from && from < times[times.len() - 1], "the ticks do not span the failover");
    assert_eq!(times.len(), ticks.len(), "a tick fired twice");
    assert_eq!((ticks.len() as u64 + status.missed, status.skipped), (due, 0), "a tick is not accounted for");
    rig.finish(Expect::NoLoss).await;
}
