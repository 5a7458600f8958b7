//! Runbooks run with their owners' rights, for callers who need only the grant.

mod caller;
mod terminal;

use leasehand_client::{Client, HostState, Invocation, RunId, Submission};
use leasehand_tests::harness::{Cluster, GATE, Output, procfs::Signal};
use serde_json::json;

use crate::users::{add, by};

/// Adds a definition of some kind as the admin. In its text, `WORK` stands for the working directory.
pub async fn define(cluster: &Cluster, kind: &str, text: &str) -> Output {
    let file = cluster.sandbox.write("definition.yaml", text.replace("WORK", &cluster.sandbox.work("")));
    cluster.cli([kind, "add", &file]).run().await.exits(0)
}

/// Runs a command with `--detach`, and gives its run.
pub async fn detached(cluster: &Cluster, profile: &str, line: &str) -> RunId {
    let (verb, rest) = line.split_once(' ').unwrap();
    by(cluster, profile, &format!("{verb} --detach {rest}")).run().await.exits(0).stdout.trim().parse().unwrap()
}

fn greeting(word: &str) -> String {
    let workflow = format!(
        "{{hosts: all, inputs: {{who: {{default: you}}}}, steps: [{{run: [echo, {word}, '{{{{ inputs.who }}}}']}}]}}"
    );
    format!("name: greet\ncallers: [group/on-call]\nowner: deployer\nworkflow: {workflow}")
}

#[tokio::test]
async fn a_runbook_has_versions_and_runs_for_its_caller_with_its_owners_rights() {
    let mut cluster = Cluster::start(1).await;
    cluster.add_host("web-1", &[("role", "web")]).await;
    let line = "user add deployer --role operator --hosts role=web --ttl 1h --no-profile --json";
    assert_eq!(cluster.cli(line.split(' ')).run().await.exits(0).json()["profile"], json!(null));
    let bob = add(&cluster, "bob", "--role viewer --groups On-Call,qa").await;
    assert!(cluster.cli(["user", "list"]).run().await.exits(0).stdout.contains("on-call,qa"));
    for (word, version) in [("hello", 1), ("hello", 1), ("goodbye", 2)] {
        let added = define(&cluster, "runbook", &greeting(word)).await.says("deployer, who expires");
        assert!(added.stdout.contains(&format!("version {version}")), "{added:?}");
    }
    let shown = by(&cluster, &bob, "runbook show greet --version 1").run().await.exits(0).stdout;
    assert!(shown.contains("hello") && shown.contains("group/on-call") && shown.contains("\n2 "), "{shown}");

    // `all` is the owner's fleet.
    assert_eq!(by(&cluster, &bob, "start greet").run().await.exits(0).stdout, "web-1: goodbye you\n");
    by(&cluster, &bob, "start greet --version 1").run().await.exits(4).says("only the newest");
    assert_eq!(cluster.cli(["start", "greet", "--version", "1"]).run().await.exits(0).stdout, "web-1: hello you\n");
    let inputs = cluster.sandbox.write("inputs.yaml", "who: file");
    let plan = by(&cluster, &bob, &format!("start greet --inputs {inputs} --plan")).run().await.exits(0).stdout;
    assert!(plan.contains("echo goodbye file") && plan.contains("web-1"), "{plan}");
    let line = format!("start greet --inputs {inputs} --input who=flag --key k --json");
    let run = by(&cluster, &bob, &line).run().await.exits(0).json();
    let fields = json!([run["user"], run["owner"], run["runbook"], run["runbook_version"], run["jobs"][0]["stdout"]]);
    assert_eq!(fields, json!(["bob", "deployer", "greet", 2, "goodbye flag\n"]));
    by(&cluster, &bob, "start greet --key k").run().await.exits(2).says("key");

    let mut again = Invocation::new("greet");
    again.inputs.insert("who".into(), "flag".into());
    let client = Client::builder().profile(&bob).connect().await.unwrap();
    let repeated = client.start(Submission::of_runbook(again).key("k")).await.unwrap();
    assert!(repeated.existing && run["id"] == repeated.run.to_string());

    let trail = cluster.cli(["audit", "--user", "deployer"]).run().await.exits(0).stdout;
    for expected in ["runbook greet", "replace: version 2", "(for bob, with the rights of deployer)"] {
        assert!(trail.contains(expected), "expected {expected:?} in {trail}");
    }
    cluster.cli(["user", "revoke", "deployer"]).run().await.exits(0);
    by(&cluster, &bob, "start greet").run().await.exits(4).says("owner's rights");
    cluster.cli(["runbook", "remove", "greet"]).run().await.exits(0);
    by(&cluster, &bob, "start greet").run().await.exits(2).says("greet");
}

#[tokio::test]
async fn a_caller_who_sees_only_their_own_runs_follows_cancels_and_repeats_them_and_is_denied_nothing() {
    let cluster = Cluster::start(2).await;
    let bob = add(&cluster, "bob", "--role viewer --own-runs").await;
    let stages = format!(
        "[{{id: one, hosts: all, steps: [{{run: [echo, first]}}], rollback: [{{run: [echo, undone]}}]}},
          {{id: two, hosts: all, steps: [{{cwd: 'WORK', lock: l, shell: 'echo waiting; {GATE}; test -e fixed'}}]}}]"
    );
    define(&cluster, "runbook", &format!("name: r\ncallers: [user/bob]\nworkflow:\n  stages: {stages}")).await;

    let following = by(&cluster, &bob, "start r").spawn();
    following.wait_to_print("waits for lock").await;
    following.signal(Signal::INT);
    following.wait().await.exits(1).says("cancelled");
    cluster.open_gate();
    let failed = by(&cluster, &bob, "start r --hosts h2 --offline skip --group").run().await;
    assert!(!failed.exits(1).says("leasehand rollback").stdout.contains("h1"));
    by(&cluster, &bob, "start r --max-hosts 1").run().await.exits(2).says("2 hosts");
    cluster.sandbox.write("fixed", "");
    assert!(!by(&cluster, &bob, "retry last --resume").run().await.exits(0).stdout.contains("first"));
    let run = detached(&cluster, &bob, "start r --offline skip --after last --delay 1ms").await;
    by(&cluster, &bob, &format!("attach {run} --json-lines")).run().await.exits(0);
    assert!(by(&cluster, &bob, "rollback last").run().await.exits(0).stdout.contains("undone"));
    for line in ["show last", "logs last", "why last", "runs", "runbook list", "approvals"] {
        by(&cluster, &bob, line).run().await.exits(0);
    }
    assert_eq!(cluster.cli(["audit", "--denied", "--json"]).run().await.exits(0).json(), json!([]));
}

#[tokio::test]
async fn a_backup_keeps_runbooks_with_their_versions_and_policies_and_groups() {
    let mut cluster = Cluster::start(1).await;
    let bob = add(&cluster, "bob", "--role viewer --groups on-call --own-runs").await;
    add(&cluster, "deployer", "--role operator").await;
    for word in ["hello", "goodbye"] {
        define(&cluster, "runbook", &greeting(word)).await;
    }
    define(&cluster, "policy", "{name: all, hosts: all, approve: {by: [group/on-call]}, except: [runbook/greet]}")
        .await;
    let stored = async |client: &Client| {
        let runbooks = (client.runbook_version("greet", 1).await.unwrap(), client.runbooks().await.unwrap());
        (runbooks, client.policies().await.unwrap(), client.users().await.unwrap())
    };
    let (before, file) = (stored(&cluster.client).await, cluster.sandbox.work("backup"));
    cluster.cli(["backup", &file]).run().await.exits(0);
    cluster.client.remove_runbook("greet").await.unwrap();
    cluster.client.remove_policy("all").await.unwrap();
    cluster.controllers[0].stop().await.exits(0);

    cluster.sandbox.leasehand(["restore", &file, "--dir", &cluster.controllers[0].dir]).run().await.exits(0);
    cluster.controllers[0].restart();
    cluster.wait_for_host("h1", HostState::Online).await;
    assert_eq!(stored(&cluster.client).await, before);
    assert_eq!(by(&cluster, &bob, "start greet").run().await.exits(0).stdout, "h1: goodbye you\n");
    let gated = detached(&cluster, &cluster.profile(), "run h1 -- true").await;
    by(&cluster, &bob, &format!("approve {gated} --yes")).run().await.exits(0);
    cluster.cli(["attach", "last"]).run().await.exits(0);
}
