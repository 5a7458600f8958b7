//! etcd changes its leader, loses its quorum and fills up.

use leasehand_client::Ending;
use leasehand_controller::store::{EtcdStore, Op, Span, Store, StoreError};
use leasehand_tests::etcd::EtcdOptions;
use leasehand_tests::harness::{Cluster, wait_for, wait_until};
use leasehand_tests::history::FaultKind;
use serde_json::Value;

use crate::rig::{Expect, Rig, SECOND, SHORT_LEASE, SIZE, TTL, USUAL_LEASE, guard, host, turn};

const QUOTA: u64 = 8 << 20;

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_or_frozen_etcd_leader_loses_no_job() {
    let mut rig = Rig::start(USUAL_LEASE).await;
    for frozen in [false, true] {
        let (witnesses, member, client) = (rig.witnesses().await, rig.etcd.leader().await, rig.client(0).await);
        let from = rig.now();
        match frozen {
            true => rig.etcd.freeze(member),
            false => rig.etcd.kill(member),
        }
        rig.run_everywhere(&client).await;
        rig.speed(
            &format!("{} of etcd's leader, to a new run's end", if frozen { "SIGSTOP" } else { "kill -9" }),
            from,
        );
        rig.fault(FaultKind::Outage, from);
        let shown = rig.status("a healthy store", |shown| shown["store"]["healthy"] == true).await;
        assert!(shown["store"]["problems"].to_string().contains(&rig.etcd.endpoints()[member]), "{shown}");

        // A leader that wakes after a TTL may revoke healthy leases, before it learns that it leads no more.
        rig.until(from + TTL + SECOND).await;
        let from = rig.now();
        match frozen {
            true => rig.etcd.thaw(member),
            false => rig.etcd.restart(member),
        }
        rig.fault(FaultKind::Controller, from);
        rig.whole().await;
        rig.hear(witnesses).await;
    }
    rig.finish(Expect::NoLoss).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_longer_than_a_lease_ends_only_guarded_jobs() {
    let mut rig = Rig::start(SHORT_LEASE).await;
    let shown = rig.status("a healthy store", |shown| shown["store"]["healthy"] == true).await;
    let controllers = shown["controllers"].as_array().unwrap();
    let mut addresses: Vec<_> = controllers.iter().map(|one| one["address"].as_str().unwrap()).collect();
    addresses.sort_by_key(|address| rig.cluster.addresses.iter().position(|ours| ours == address));
    assert_eq!(addresses, rig.cluster.addresses);
    assert_eq!(controllers.iter().filter(|one| one["leader"] == true).count(), 1, "{shown}");

    let (witnesses, mut guarded) = (rig.witnesses().await, rig.witness(host(0), 1, guard("repo")).await);
    let (from, client) = (rig.now(), rig.client(0).await);
    (1..SIZE).for_each(|member| rig.etcd.kill(member));
    let unhealthy = |shown: &Value| shown["store"]["healthy"] == false && shown["store"]["problems"][0].is_string();
    rig.status("the loss of quorum", unhealthy).await;
    wait_until("the host to end its guarded job", || rig.truth(&guarded).process.ended.is_some()).await;
    rig.etcd.kill(0);
    let shown = rig.status("that etcd is down", unhealthy).await;
    assert_eq!(shown["controllers"].as_array().unwrap().len(), SIZE, "{shown}");
    rig.until(from + TTL + 2 * SHORT_LEASE).await;

    (0..SIZE).for_each(|member| rig.etcd.restart(member));
    rig.etcd.wait_until_serving(0).await;
    let back = rig.now();
    rig.run_everywhere(&client).await;
    rig.speed(&format!("quorum returns after {:.0?}, to a new run's end", back - from), back);
    rig.fault(FaultKind::Outage, from);
    assert_eq!(guarded.lost().await.result.map(|result| result.ending), Some(Ending::LeaseExpired));
    rig.hear(witnesses).await;
    rig.finish(Expect::GuardedLosses).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn controllers_clear_nospace_by_themselves_once_there_is_room() {
    let options = EtcdOptions { quota: Some(QUOTA), tls: false };
    let mut rig = Rig::build(turn().await, USUAL_LEASE, options, Cluster::builder()).await;
    rig.start_traffic().await;
    let (witnesses, client, store) = (rig.witnesses().await, rig.client(0).await, rig.etcd.store(&[0, 1, 2]).await);

    // What fills it is history, which compaction frees.
    let from = rig.now();
    fill(&store, || "other/key".into()).await;
    let full = rig.now();
    rig.run_everywhere(&client).await;
    rig.speed("NOSPACE from history, to a new run's end", full);
    rig.fault(FaultKind::Outage, from);
    rig.settle().await;

    // What fills it is not ours to delete, and the leader dies meanwhile.
    let (from, leader) = (rig.now(), rig.cluster.leader().await);
    let key = || format!("other/{}", fastrand::u64(..));
    fill(&store, key).await;
    let keep_full = async {
        loop {
            fill(&store, key).await;
            tokio::time::sleep(SECOND / 20).await;
        }
    };
    let outage = async {
        rig.status("the alarm", |shown| shown["store"]["problems"].to_string().contains("NOSPACE")).await;
        rig.cluster.controllers[leader].restart();
        tokio::time::sleep(2 * TTL).await;
    };
    tokio::select! {
        () = keep_full => {}
        () = outage => {}
    }
    let delete = async || store.commit(vec![], vec![Op::DeleteSpan(Span::prefix("other/"))]).await.ok();
    let _ = wait_for("etcd to take a delete", delete).await;
    let freed = rig.now();
    rig.run_everywhere(&client).await;
    rig.speed("NOSPACE from others' keys, their deletion to a new run's end", freed);
    rig.fault(FaultKind::Outage, from);
    rig.hear(witnesses).await;
    rig.finish(Expect::GuardedLosses).await;
}

async fn fill(store: &EtcdStore, key: impl Fn() -> String) {
    wait_for("etcd to be full", async || {
        let put = Op::Put { key: key(), value: fastrand::u64(..).to_le_bytes().repeat(50_000).into(), lease: None };
        (store.commit(vec![], vec![put]).await == Err(StoreError::NoSpace)).then_some(())
    })
    .await;
}
