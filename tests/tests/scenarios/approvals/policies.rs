//! A policy binds everything that runs on its hosts, but for its exceptions and an admin's override.

use std::path::Path;

use leasehand_client::{ApprovalState, RunState};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::Cluster;
use serde_json::json;

use super::{approve_next, approver, awaiting};
use crate::runbooks::define;
use crate::users::{add, by};

const POLICY: &str = "{name: prod, hosts: h1, approve: {by: [group/sre]}, except: [runbook/safe]}";
const WAITING: &str = "waiting for approval of policy `prod` by group/sre";

#[tokio::test]
async fn a_policy_binds_every_verb_and_only_an_admins_override_lifts_it() {
    let cluster = Cluster::start(2).await;
    let (ann, sam) = (add(&cluster, "ann", "--role operator").await, approver(&cluster, "sam").await);
    let (mark, out) = (cluster.sandbox.work("mark"), cluster.sandbox.work("out"));
    let touch = format!("[{{run: [touch, {mark}]}}]");
    let file = |name: &str, text: String| cluster.sandbox.write(name, text);
    let delegating = file("d.yaml", format!("{{hosts: h2, steps: [{{delegate: h1, run: [touch, {mark}]}}]}}"));
    let ended = async |text: String| {
        let ran = cluster.cli(["apply", "--json", &file("e.yaml", text)]).run().await.json();
        ran["id"].as_str().unwrap().to_owned()
    };
    let failed = ended(format!("{{hosts: h1, steps: [{{shell: 'test -e {out} && touch {mark}'}}]}}")).await;
    let done = ended(format!("{{hosts: h1, steps: [{{run: ['true']}}], rollback: {touch}}}")).await;
    define(&cluster, "runbook", &format!("{{name: r, callers: [user/ann], workflow: {{hosts: h1, steps: {touch}}}}}"))
        .await;
    assert!(define(&cluster, "policy", POLICY).await.stdout.contains("covers 1 host"));
    by(&cluster, &ann, "run h2 -- true").run().await.exits(0);
    let plan = by(&cluster, &ann, "run all --plan -- true").run().await.exits(0).stdout;
    assert!(plan.contains("needs approval of policy `prod` by group/sre, for 1 host"), "{plan}");

    let verbs = [
        ("fetch", format!("h1:{delegating} {out}")),
        ("run", format!("h1 -- touch {mark}")),
        ("apply", delegating.clone()),
        ("sync", format!("{delegating} h1:{mark}")),
        ("ssh", format!("-n h1 touch {mark}")),
        ("start", "r".into()),
        ("retry", failed),
        ("rollback", done),
    ];
    for (verb, rest) in &verbs {
        let (rejected, denied) = if *verb == "ssh" { (255, 255) } else { (1, 4) };
        let effect = if *verb == "fetch" { format!("{out}/h1/d.yaml") } else { mark.clone() };
        let has_run = || std::fs::remove_file(&effect).is_ok();
        let waiting = by(&cluster, &ann, &format!("{verb} {rest}")).spawn();
        waiting.wait_to_print(WAITING).await;
        by(&cluster, &sam, &format!("reject {}", awaiting(&cluster, &sam).await)).run().await.exits(0);
        waiting.wait().await.exits(rejected).says("rejected by sam");
        by(&cluster, &ann, &format!("{verb} --override why {rest}")).run().await.exits(denied).says("no admin");
        assert!(!has_run(), "{verb} got past the policy");
        by(&cluster, &cluster.profile(), &format!("{verb} --override incident-7 {rest}")).run().await.exits(0);
        assert!(has_run(), "{verb} did nothing");
    }
    let trail = cluster.cli(["audit", "--json"]).run().await.exits(0).json();
    let overrides = trail.as_array().unwrap().iter().filter(|entry| entry["action"] == "run/policy_overridden");
    assert_eq!(Vec::from_iter(overrides.map(|entry| &entry["detail"])), [&json!("incident-7"); 8]);

    define(&cluster, "rule", &format!("{{name: r, match: go, workflow: {{hosts: h1, steps: {touch}}}}}")).await;
    by(&cluster, &ann, "emit go").run().await.exits(0);
    let run = awaiting(&cluster, &sam).await;
    assert!(!Path::new(&mark).exists());
    cluster.cli(["policy", "remove", "prod"]).run().await.exits(0);
    assert_eq!(cluster.transcript(run).await.run().state, RunState::Succeeded);
}

#[tokio::test]
async fn an_exception_holds_only_for_the_newest_version_and_while_an_admin_added_it() {
    let cluster = Cluster::start(1).await;
    let ann = add(&cluster, "ann", "--role operator").await;
    let version = |word| {
        format!("{{name: safe, callers: [user/ann], workflow: {{hosts: h1, steps: [{{run: [echo, {word}]}}]}}}}")
    };
    define(&cluster, "policy", POLICY).await;
    for word in ["one", "two"] {
        define(&cluster, "runbook", &version(word)).await;
    }
    assert_eq!(
        by(&cluster, &ann, "policy show prod --json").run().await.exits(0).json()["except"],
        json!(["runbook/safe"])
    );
    by(&cluster, &ann, "start safe").run().await.exits(0);
    cluster.cli(["start", "safe", "--version", "1"]).spawn().wait_to_print(WAITING).await;
    by(&cluster, &ann, &format!("runbook add {}", cluster.sandbox.write("r.yaml", version("two"))))
        .run()
        .await
        .exits(0);
    by(&cluster, &ann, "start safe").spawn().wait_to_print(WAITING).await;
}

#[tokio::test]
async fn a_session_outlasts_its_wait_and_ctrl_c_ends_that() {
    let cluster = Cluster::start(1).await;
    let sam = approver(&cluster, "sam").await;
    define(&cluster, "policy", POLICY).await;
    let mut session = cluster.cli(["ssh", "-o", "ConnectTimeout=1", "h1", "tr a-z A-Z"]).spawn();
    session.send(b"typed ahead\n");
    session.close_stdin();
    session.wait_to_print(WAITING).await;
    // The wait must be longer than the time that a session has to reach its host.
    tokio::time::sleep(std::time::Duration::from_millis(1_200)).await;
    assert!(approve_next(&cluster, &sam).await.contains("tr a-z A-Z"));
    assert_eq!(session.wait().await.exits(0).says("approved by sam").stdout, "TYPED AHEAD\n");

    let mut shell = cluster.cli(["ssh", "h1"]).on_terminal().spawn();
    shell.wait_to_print("says who can").await;
    let run = awaiting(&cluster, &sam).await;
    shell.send(b"\x03");
    shell.wait().await.exits(255);
    let ended = cluster.transcript(run).await;
    assert_eq!((ended.run().state, ended.run().approvals[0].state), (RunState::Cancelled, ApprovalState::Withdrawn));

    let killed = cluster.cli(["ssh", "h1", "true"]).spawn();
    killed.wait_to_print(WAITING).await;
    let run = awaiting(&cluster, &sam).await;
    drop(killed);
    assert_eq!(cluster.transcript(run).await.run().state, RunState::Cancelled);
}

#[tokio::test]
async fn a_waiting_session_ends_with_its_own_controller_and_not_with_another() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 3).start().await;
    define(&cluster, "policy", POLICY).await;
    let (leader, mut sessions) = (cluster.leader().await, Vec::new());
    for address in &cluster.addresses {
        let session = cluster.cli(["ssh", "--controller", address, "h1", "true"]).spawn();
        session.wait_to_print(WAITING).await;
        let runs = cluster.cli(["runs", "--json"]).run().await.exits(0).json();
        sessions.push((session, runs[0]["id"].as_str().unwrap().parse().unwrap()));
    }
    let (follower, survivor) = ((leader + 1) % 3, (leader + 2) % 3);
    for dead in [follower, leader] {
        cluster.controllers[dead].kill();
        let ended = cluster.transcript(sessions[dead].1).await;
        assert_eq!(ended.run().reason, "the controller that held its session has gone");
        assert_eq!(
            (ended.run().state, ended.run().approvals[0].state),
            (RunState::Cancelled, ApprovalState::Withdrawn)
        );
    }
    let left = cluster.client.run(&sessions[survivor].1.to_string()).await.unwrap();
    assert_eq!(left.approvals[0].state, ApprovalState::Pending);
}

#[tokio::test]
async fn a_waiting_session_whose_client_goes_with_the_leader_is_cancelled_by_the_next() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).start().await;
    define(&cluster, "policy", POLICY).await;
    let leader = cluster.leader().await;
    let session = cluster.cli(["ssh", "--controller", &cluster.addresses[1 - leader], "h1", "true"]).spawn();
    session.wait_to_print(WAITING).await;
    let run = cluster.client.runs(Default::default(), 1).await.unwrap()[0].id;
    cluster.controllers[leader].kill();
    drop(session);
    assert_eq!(cluster.transcript(run).await.run().state, RunState::Cancelled);
}
