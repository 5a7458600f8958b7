//! The store is put back to an old backup while hosts are running jobs.

use leasehand_client::{JobState, RunState};
use leasehand_tests::harness::in_time;
use leasehand_tests::history::{FaultKind, Restore};

use crate::rig::{Expect, Rig, SHORT_LEASE, Task, guard, host};

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_from_an_old_backup_runs_nothing_again() {
    let mut rig = Rig::start(SHORT_LEASE).await;
    let locked = |rig: &Rig| {
        let mut step = rig.record.step(Task { beats: 4, ..Task::default() });
        guard("repo")(&mut step);
        step
    };
    // The backup has one job running and one pending. Both then end.
    let running = rig.witness(host(0), 0, guard("repo")).await;
    let unfinished = [running.run, rig.submit(host(1), locked(&rig)).await];
    let (backup, file) = (rig.now(), rig.cluster.sandbox.path("backup"));
    rig.cluster.cli(["backup", &file]).run().await.exits(0);
    rig.hear([running]).await;
    rig.cluster.wait_for_job(unfinished[1], "the second job to end", |job| job.state == JobState::Succeeded).await;
    rig.settle().await;
    // The backup knows nothing of this one, which holds the lock when the store is replaced.
    let mut unknown = rig.witness(host(2), 1, guard("repo")).await;
    rig.keep_log().await;

    let from = rig.now();
    for controller in &mut rig.cluster.controllers {
        controller.stop().await.exits(0);
    }
    let (dir, blobs) = (&rig.cluster.controllers[0].dir, rig.cluster.sandbox.path("blobs"));
    let etcd = rig.etcd.endpoints().join(",");
    let restore = rig.cluster.sandbox.leasehand(["restore", &file, "--dir", dir, "--etcd", &etcd, "--blobs", &blobs]);
    let restored = restore.args(["--json"]).run().await.exits(0).json();
    assert!(restored["ended_runs"].as_u64() >= Some(2), "{restored}");
    rig.record.notes().history.restores.push(Restore { backup, at: rig.now() });
    rig.cluster.controllers.iter_mut().for_each(|controller| controller.restart());
    rig.whole().await;
    let heir = rig.submit(host(0), locked(&rig)).await;
    rig.fault(FaultKind::Outage, from);

    assert_eq!(in_time("the lock to pass on", rig.cluster.client.wait(heir)).await.unwrap().state, RunState::Succeeded);
    rig.release(&mut unknown).await;
    let truths = rig.record.truths();
    for run in unfinished.map(|run| run.to_string()) {
        assert!(rig.cluster.client.run(&run).await.unwrap().state.is_final());
        assert_eq!(
            truths.iter().filter(|truth| truth.process.env["LEASEHAND_RUN"] == run).count(),
            1,
            "starts of {run}"
        );
    }
    rig.say(format!("the restore ended {} unfinished runs", restored["ended_runs"]));
    rig.finish(Expect::Restored).await;
}
