//! What a playbook may do, and on whose word.

use std::path::Path;

use leasehand_client::{RunFilter, RunState};
use leasehand_tests::harness::{Cluster, wait_for};
use leasehand_transport::{Credentials, Trust};
use serde_json::json;

use super::{Setup, apply, detach, fleet, lines_of, play, step, write};
use crate::access::{dial, is_refusal, probe, rpcs};
use crate::runbooks::{define, detached};
use crate::users::{add, by};

/// It copies its identity out, and waits for the file `go`.
const LEAK: &str = r#"
- hosts: localhost
  gather_facts: false
  tasks:
    - shell: cp -r "$LEASEHAND_PROFILE" @/leaked; echo $$ > @/waiting; until [ -e @/go ]; do sleep 0.1; done
"#;
const GREET: &str = "[{hosts: all, gather_facts: false, tasks: [shell: 'echo $LEASEHAND_HOST >> @/played']}]";

async fn leaked(cluster: &Cluster) -> String {
    cluster.sandbox.pid_in("waiting").await;
    cluster.sandbox.work("leaked")
}

#[tokio::test]
async fn its_identity_only_lists_its_hosts_and_opens_sessions_there_until_the_attempt_ends() {
    let cluster = fleet().await;
    write(&cluster, "site.yml", LEAK);
    let run = detach(play(Setup::WARM, &cluster, json!({}))).await;
    let profile = leaked(&cluster).await;
    let credentials = Credentials::load(Path::new(&profile)).unwrap();
    let channel = dial(&cluster, Trust::Mutual(&credentials)).await;
    let mut allowed = Vec::new();
    for (path, _) in rpcs().into_iter().filter(|(_, caller)| caller.is_some()) {
        allowed.extend((!is_refusal(probe(&channel, &path).await)).then_some(path));
    }
    allowed.sort();
    assert_eq!(allowed, ["/leasehand.v1.Fleet/ListHosts", "/leasehand.v1.Ssh/Open"]);

    let hosts = by(&cluster, &profile, "hosts --json").run().await.exits(0).json();
    assert_eq!(Vec::from_iter(hosts.as_array().unwrap().iter().map(|host| &host["name"])), ["web-1", "web-2", "web-3"]);
    by(&cluster, &profile, "ssh -n web-2 true").run().await.exits(0);
    for host in ["db-1", "ops-1", "nowhere"] {
        by(&cluster, &profile, &format!("ssh -n {host} true"))
            .run()
            .await
            .exits(255)
            .says("not one of the hosts of run");
    }
    // The run is an admin's.
    by(&cluster, &profile, "ssh -n --override why web-2 true").run().await.exits(255).says("may not override");

    let open = by(&cluster, &profile, "ssh web-1 echo open; sleep 600").spawn();
    open.wait_to_print("open").await;
    cluster.sandbox.write("go", "");
    assert_eq!(cluster.client.wait(run).await.unwrap().state, RunState::Succeeded);
    open.wait().await.exits(255).says("its playbook has ended");
    by(&cluster, &profile, "ssh -n web-2 true").run().await.exits(255).says("its identity has ended");
    by(&cluster, &profile, "hosts").run().await.exits(4).says("its identity has ended");
}

#[tokio::test]
async fn the_owners_limits_bind_the_runner_and_the_sessions() {
    let cluster = fleet().await;
    write(&cluster, "site.yml", LEAK);
    let account = cluster.sandbox.program("id").args(["-un"]).run().await.stdout.trim().to_owned();
    let web = add(&cluster, "web", "--role operator --hosts role=web").await;
    let both = add(&cluster, "both", &format!("--role operator --hosts role=web,role=ops --run-as {account}")).await;
    play(Setup::WARM, &cluster, json!({})).env("LEASEHAND_PROFILE", web).run().await.exits(4).says("role=web");
    detach(play(Setup::WARM, &cluster, json!({})).env("LEASEHAND_PROFILE", both)).await;
    let profile = leaked(&cluster).await;
    assert_eq!(by(&cluster, &profile, "ssh -n web-1 id -un").run().await.exits(0).stdout.trim(), account);
    by(&cluster, &profile, "ssh -n daemon@web-1 true").run().await.exits(255).says("may run jobs only as");
    cluster.cli(["host", "label", "web-2", "role=db"]).run().await.exits(0);
    by(&cluster, &profile, "ssh -n web-2 true").run().await.exits(255).says("may use only the hosts");
    cluster.cli(["user", "revoke", "both"]).run().await.exits(0);
    by(&cluster, &profile, "ssh -n web-1 true").run().await.exits(255).says("revoked");
}

#[tokio::test]
async fn one_approval_covers_its_sessions_and_a_project_from_an_artifact_is_approved_once_it_is_known() {
    let cluster = fleet().await;
    write(&cluster, "site.yml", GREET);
    let (bob, sam) = (add(&cluster, "bob", "--role viewer").await, add(&cluster, "sam", "--role viewer").await);
    define(&cluster, "policy", "{name: prod, hosts: 'web-2', approve: {by: [user/sam]}}").await;
    let asked = async || {
        let first =
            async || Some(by(&cluster, &sam, "approvals --json").run().await.json()[0]["id"].as_str()?.to_owned());
        wait_for("a request for approval", first).await
    };
    let approve = async || by(&cluster, &sam, &format!("approve {} --yes", asked().await)).run().await.exits(0).stdout;

    let workflow = json!({"hosts": "role=web", "steps": [step(Setup::WARM, &cluster, json!({}))]});
    define(&cluster, "runbook", &json!({"name": "site", "callers": ["user/bob"], "workflow": workflow}).to_string())
        .await;
    let run = detached(&cluster, &bob, "start site").await;
    assert!(approve().await.contains("site.yml"));
    by(&cluster, &bob, &format!("attach {run}")).run().await.exits(0);
    assert_eq!(lines_of(&cluster, "played"), ["web-1", "web-2", "web-3"]);

    cluster.sandbox.write("played", "");
    let save = json!({"save": {"name": "code", "src": cluster.sandbox.work("ansible")}});
    let from_artifact = step(Setup::WARM, &cluster, json!({"project": null, "artifact": "code"}));
    let stages = json!([{"hosts": "db-1", "steps": [save]}, {"hosts": "role=web", "steps": [from_artifact]}]);
    let run = detach(apply(&cluster, &json!({"stages": stages}))).await;
    assert!(!approve().await.contains("playbook's project"));
    asked().await;
    assert_eq!(cluster.sandbox.read("played"), "");
    assert!(approve().await.contains("playbook's project"));
    assert_eq!(cluster.client.wait(run).await.unwrap().state, RunState::Succeeded);
    assert_eq!(lines_of(&cluster, "played").len(), 3);

    // A host that comes under a policy in the middle of a playbook is asked about by its session.
    write(&cluster, "site.yml", LEAK);
    let run = detach(play(Setup::WARM, &cluster, json!({}))).await;
    approve().await;
    let profile = leaked(&cluster).await;
    define(&cluster, "policy", "{name: pci, hosts: 'web-3', approve: {by: [user/sam]}}").await;
    let session = by(&cluster, &profile, "ssh -n web-3 true").spawn();
    let mut children = RunFilter::default();
    children.parent = Some(run);
    assert_eq!(asked().await, cluster.client.runs(children, 1).await.unwrap()[0].id.to_string());
    approve().await;
    session.wait().await.exits(0);
}
