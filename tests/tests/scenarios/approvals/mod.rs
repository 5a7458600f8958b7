//! Gated work waits for a second person, and then only what they approved runs.

mod policies;
mod review;

use leasehand_client::{ApprovalState, RunId, RunState};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, wait_for};
use serde_json::json;

use crate::runbooks::{define, detached};
use crate::users::{add, by};

/// Adds a viewer of the group `sre`, who sees only what they are asked about.
async fn approver(cluster: &Cluster, name: &str) -> String {
    add(cluster, name, "--role viewer --groups sre --own-runs").await
}

/// Waits until a run waits for this approver.
async fn awaiting(cluster: &Cluster, profile: &str) -> RunId {
    let first = async || by(cluster, profile, "approvals --json").run().await.json()[0]["id"].as_str()?.parse().ok();
    wait_for("a request for approval", first).await
}

/// Waits for the same, approves the run, and gives what was shown.
async fn approve_next(cluster: &Cluster, profile: &str) -> String {
    let run = awaiting(cluster, profile).await;
    by(cluster, profile, &format!("approve {run} --yes")).run().await.exits(0).stdout
}

#[tokio::test]
async fn a_runbook_is_edited_and_hosts_are_relabelled_after_the_approval_and_only_the_approved_work_runs() {
    let mut cluster = Cluster::start(0).await;
    for (name, role) in [("web-1", "web"), ("web-2", "web"), ("db-1", "db")] {
        cluster.add_host(name, &[("role", role)]).await;
    }
    let (bob, sam) = (add(&cluster, "bob", "--role viewer").await, approver(&cluster, "sam").await);
    let pat = add(&cluster, "pat", "--role viewer").await;
    let version = |word: &str| {
        cluster.sandbox.write("deploy.sh", format!("echo {word} $LEASEHAND_HOST >> {}", cluster.sandbox.work("log")));
        "{name: deploy, callers: [user/bob], approve: {by: [group/sre]},
          workflow: {hosts: role=web, run_lock: deploy, steps: [{script: deploy.sh}]}}"
    };
    define(&cluster, "runbook", version("approved")).await;
    define(&cluster, "policy", "{name: pci, hosts: zone=pci, approve: {by: [user/pat]}}").await.says("covers no host");
    let run = detached(&cluster, &bob, "start deploy").await;
    // The run holds no lock while it waits, so this one takes it, and keeps the run from starting once it is approved.
    let holder = detached(&cluster, &cluster.profile(), "run db-1 --run-lock deploy -- sleep 600").await;
    cluster.wait_for_job(holder, "the holder to start", |job| !job.attempts.is_empty()).await;
    let shown = approve_next(&cluster, &sam).await;
    assert!(shown.contains("echo approved") && shown.contains("web-1, web-2"), "{shown}");

    define(&cluster, "runbook", version("edited")).await;
    for (host, label) in [("db-1", "role=web"), ("web-2", "zone=pci")] {
        cluster.cli(["host", "label", host, label]).run().await.exits(0);
    }
    cluster.client.cancel(&holder.to_string()).await.unwrap();
    // A host that has come under a policy is asked about again.
    assert_eq!(awaiting(&cluster, &pat).await, run);
    assert!(!cluster.sandbox.read("log").contains("web-2"));
    assert!(approve_next(&cluster, &pat).await.contains("\nhosts:      web-2\n"));
    by(&cluster, &bob, "attach last").run().await.exits(0).says("approved by sam").says("approved by pat");
    let mut log = Vec::from_iter(cluster.sandbox.read("log").lines().map(str::to_owned));
    log.sort();
    assert_eq!(log, ["approved web-1", "approved web-2"]);

    let next = detached(&cluster, &bob, "start deploy").await;
    let shown = by(&cluster, &sam, &format!("approve {next} --show --json")).run().await.exits(0).json();
    let changes = &shown["review"]["changes"];
    assert_eq!((&changes["since"], &changes["hosts"]), (&json!(run), &json!(["+ db-1"])));
    assert!(changes["definition"].to_string().contains("echo edited"), "{changes}");
}

#[tokio::test]
async fn nobody_approves_their_own_run_and_a_step_asks_again_for_a_retry() {
    let cluster = Cluster::start(1).await;
    let ann = add(&cluster, "ann", "--role operator --groups sre").await;
    let (sam, tom) = (approver(&cluster, "sam").await, approver(&cluster, "tom").await);
    let steps = "[{run: [echo, before]}, {id: gate, approve: {by: [group/sre], count: 2}}, {run: [echo, after]}]";
    let file = cluster.sandbox.write("w.yaml", format!("{{hosts: h1, steps: {steps}}}"));
    let following = by(&cluster, &ann, &format!("apply {file}")).spawn();
    following.wait_to_print("waiting for approval of step `gate` by 2 of group/sre").await;
    let run = awaiting(&cluster, &sam).await;
    for verb in ["approve --yes", "reject"] {
        by(&cluster, &ann, &format!("{verb} {run}")).run().await.exits(4).says("somebody else must approve");
        by(&cluster, &cluster.profile(), &format!("{verb} {run}")).run().await.exits(4).says("may not approve");
    }
    by(&cluster, &ann, "approvals").run().await.exits(0).says("nothing waits");
    for (line, expected) in [("why last", "sam, tom can give it"), ("runs", "needs approval"), ("show last", "`gate`")]
    {
        let shown = by(&cluster, &ann, line).run().await.exits(0).stdout;
        assert!(shown.contains(expected), "expected {expected:?} in {shown}");
    }
    assert!(approve_next(&cluster, &sam).await.contains("it still needs"));
    by(&cluster, &sam, &format!("approve {run} --yes")).run().await.exits(2).says("already");
    by(&cluster, &tom, &format!("reject {run} --reason")).args(["not today"]).run().await.exits(0);
    assert!(
        !following
            .wait()
            .await
            .exits(1)
            .says("(so far sam)")
            .says("rejected by tom: not today")
            .stdout
            .contains("after")
    );

    let retrying = by(&cluster, &ann, "retry last --resume").spawn();
    for profile in [&sam, &tom] {
        approve_next(&cluster, profile).await;
    }
    assert!(retrying.wait().await.exits(0).says("approved by sam and tom").stdout.contains("after"));
    let trail = cluster.cli(["audit", "--user", "tom"]).run().await.exits(0).stdout;
    assert!(trail.contains("run/rejected") && trail.contains("not today") && trail.contains("run/approved"), "{trail}");
}

#[tokio::test]
async fn a_request_and_the_approvals_that_it_has_so_far_outlast_the_leader() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).start().await;
    let (sam, tom) = (approver(&cluster, "sam").await, approver(&cluster, "tom").await);
    let workflow = "{hosts: h1, steps: [{shell: 'echo once >> WORK/log'}]}";
    define(&cluster, "runbook", &format!("{{name: r, approve: {{by: [group/sre], count: 2}}, workflow: {workflow}}}"))
        .await;
    let following = cluster.cli(["start", "r"]).spawn();
    approve_next(&cluster, &sam).await;
    let before = cluster.client.run("last").await.unwrap().approvals;

    let leader = cluster.leader().await;
    cluster.controllers[leader].kill();
    cluster.leader().await;
    let run = cluster.client.run("last").await.unwrap();
    assert_eq!((run.state, run.approvals[0].state), (RunState::Pending, ApprovalState::Pending));
    assert_eq!((run.approvals, cluster.sandbox.read("log")), (before, String::new()));
    cluster.wait_for_host("h1", leasehand_client::HostState::Online).await;
    approve_next(&cluster, &tom).await;
    following.wait().await.exits(0).says("approved by sam and tom");
    assert_eq!(cluster.sandbox.read("log"), "once\n");
}
