//! The filters of `runs` and `cancel`.

use leasehand_client::{RunFilter, Step, Workflow};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::Cluster;

use super::{admin, detach, each};
use crate::archive::{make_runs, wait_until_archived, with_offline_host};
use crate::users::{add, by};

#[tokio::test]
async fn filters_find_live_finished_and_archived_runs_within_the_callers_rights() {
    let etcd = EtcdCluster::start(1).await;
    let store = etcd.store(&[0]).await;
    let cluster = with_offline_host(Cluster::builder().etcd(etcd.endpoints(), 1)).await;
    let root = cluster.execute("h2", Step::exec(["true"])).await.run().id.to_string();
    let submit = async |line: &str| detach(admin(&cluster, line).env("LEASEHAND_RUN", &root)).await;
    let archived = submit("run h1 --name deploy-1 --shell true").await;
    cluster.cli(["attach", &archived]).run().await.exits(0);
    let mut delegating = Workflow::new("h2", Step::exec(["true"]));
    delegating.steps[0].delegate = "h1".into();
    let delegated = cluster.transcript(cluster.client.submit(delegating).await.unwrap().run).await.run().id.to_string();
    make_runs(&cluster, 1_100).await;
    wait_until_archived(&store, delegated.parse().unwrap()).await;
    let finished = submit("run h1 --name deploy-2 --shell true").await;
    let since = cluster.transcript(finished.parse().unwrap()).await.run().submitted_at;
    let live = submit("run all --name deploy-3 --delay 1h --shell true").await;

    let (viewer, limited) =
        (add(&cluster, "vic", "--role viewer").await, add(&cluster, "ann", "--role viewer --hosts h1").await);
    let deploys = [&*live, &finished, &archived];
    for (profile, filter, expected) in [
        (&viewer, "--host h1", &[&*live, &finished, &delegated, &archived][..]),
        (&viewer, "--host h1 --limit 2", &deploys[..2]),
        (&viewer, "--host h9", &[]),
        (&viewer, "--name deploy-?", &deploys),
        (&viewer, "--name deploy", &[]),
        (&viewer, "--name *-1 --since 1h", &deploys[2..]),
        (&viewer, &format!("--parent {root}"), &deploys),
        (&limited, "--host h1", &deploys[1..]),
        (&limited, "--host h2 --name deploy*", &[]),
    ] {
        let found = by(&cluster, profile, &format!("runs --json {filter}")).run().await.exits(0);
        assert_eq!((&each(&found.json(), "id")[..], &*found.stderr), (expected, ""), "{filter}");
    }
    let mut recent = RunFilter::default();
    (recent.since, recent.name) = (Some(since), "deploy*".into());
    let found = cluster.client.runs(recent, 0).await.unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(|run| run.id.to_string())), deploys[..2]);
    cluster.cli(["runs", "--name", &"*".repeat(257)]).run().await.exits(2).says("256 bytes");
}

#[tokio::test]
async fn a_cancel_by_filter_spares_the_runs_that_do_not_match() {
    let cluster = Cluster::start(2).await;
    let mut runs = Vec::new();
    for line in ["h1 --name nightly", "h2 --name nightly", "h2 --name other"] {
        runs.push(detach(admin(&cluster, &format!("run {line} --delay 1h --shell true"))).await);
    }
    assert_eq!(admin(&cluster, "cancel --host h2 --name night* --json").run().await.exits(0).json()["cancelled"], 1);
    cluster.cli(["attach", &runs[1]]).run().await.exits(1);
    let waiting = admin(&cluster, "runs --state pending --json").run().await.exits(0).json();
    assert_eq!(each(&waiting, "id"), [&runs[2], &runs[0]]);
}
