//! The audit trail stands alone, and outlives the runs.

use leasehand_client::{EventKind, HostChange, JobState, Step, Workflow};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, wait_for};
use serde_json::{Value, json};

use super::{add, audit, by, fleet, set_secret};

async fn entries(cluster: &Cluster, action: &str) -> Vec<Value> {
    audit(cluster, &[]).await.into_iter().filter(|entry| entry["action"] == action).collect()
}

#[tokio::test]
async fn an_entry_has_the_commands_accounts_secrets_digests_and_hosts() {
    let cluster = fleet().await;
    set_secret(&cluster, &["pw"]).await.exits(0);
    let input = cluster.sandbox.write("input", "a password");
    let line = format!("run all --name uptime --user nobody --secret A=pw --stdin {input} --detach -- echo real");
    cluster.cli(line.split(' ')).run().await.exits(0);
    let entry = entries(&cluster, "run/submitted").await.remove(0);
    assert_eq!(entry["definition"]["steps"][0]["run"], json!(["echo", "real"]));
    let listed = ["hosts", "accounts", "secrets"].map(|key| entry[key].clone());
    assert_eq!(listed, [json!(["h1", "web-1"]), json!(["nobody"]), json!(["pw"])]);
    let digest = cluster.sandbox.program("sha256sum").args([&input]).run().await.stdout;
    assert!(entry["digests"] == json!([digest[..64]]) && !entry.to_string().contains("a password"), "{entry}");
    assert!(cluster.cli(["audit"]).run().await.exits(0).stdout.contains("uptime [echo real]"));
    assert!(cluster.events("").await.iter().all(|event| event.audit.is_none()));

    for (kind, head) in [("rule", "match: go"), ("schedule", "every: 24h")] {
        for word in ["first", "second"] {
            let text = format!("name: t\n{head}\nworkflow: {{hosts: h1, steps: [{{shell: echo {word}}}]}}");
            cluster.cli([kind, "add", &cluster.sandbox.write("t.yaml", text)]).run().await.exits(0);
        }
        let changes = entries(&cluster, &format!("{kind}/changed")).await;
        let commands = changes.iter().map(|entry| &entry["definition"]["workflow"]["steps"][0]["shell"]);
        assert_eq!(Vec::from_iter(commands), ["echo first", "echo second"]);
    }
}

#[tokio::test]
async fn a_limited_users_rule_shows_their_account_and_a_run_has_only_so_many_denials() {
    let cluster = Cluster::start(1).await;
    let ann = add(&cluster, "ann", "--role operator --run-as nobody").await;
    let rule = cluster.sandbox.write("r.yaml", "name: r\nmatch: go\nworkflow: {hosts: h1, steps: [{run: id}]}");
    by(&cluster, &ann, &format!("rule add {rule}")).run().await.exits(0);
    assert_eq!(entries(&cluster, "rule/changed").await[0]["accounts"], json!(["nobody"]));
    let step = json!({"run": "id", "user": "{{ item }}", "loop": vec!["root"; 30], "continue_on_error": true});
    let file = cluster.sandbox.write("w.yaml", json!({"hosts": "h1", "steps": [step]}).to_string());
    by(&cluster, &ann, &format!("apply {file}")).run().await.says("30 failed");
    assert_eq!(entries(&cluster, "denied").await.len(), 10);
}

#[tokio::test]
async fn padding_hides_no_command() {
    let cluster = Cluster::start(1).await;
    let mut workflow = Workflow::new("h1", Step::exec(["true"]));
    workflow.steps = vec![Step::exec(["true", &"x".repeat(100_000)]); 9];
    workflow.steps.push(Step::exec(["echo", "hidden"]));
    let run = cluster.client.submit(workflow).await.unwrap().run;
    let transcript = cluster.transcript(run).await;
    assert_eq!((transcript.events[0].kind, transcript.stdout().as_str()), (EventKind::RunSubmitted, "hidden\n"));
    let entry = entries(&cluster, "definition").await.remove(0);
    assert_eq!(entry["where"], format!("run/{run}/submitted"));
    assert_eq!(entry["definition"]["steps"][9]["run"], json!(["echo", "hidden"]));
}

#[tokio::test]
async fn an_entry_has_its_callers_address_through_any_controller() {
    let etcd = EtcdCluster::start(1).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 2).start().await;
    let follower = &cluster.addresses[1 - cluster.leader().await];
    let client = cluster.connect(std::slice::from_ref(follower)).await;
    let run = client.submit(Workflow::new("h1", Step::exec(["true"]))).await.unwrap().run;
    cluster.transcript(run).await;
    client.delete_output(&run.to_string()).await.unwrap();
    cluster.cli(["ssh", "--controller", follower, "h1", "true"]).run().await.exits(0);
    let trail = audit(&cluster, &[]).await;
    assert!(trail.len() >= 5 && trail.iter().all(|entry| entry["address"] == "127.0.0.1"), "{trail:?}");
}

#[tokio::test]
async fn a_job_that_is_refused_at_its_start_is_on_record_and_a_follower_sees_it() {
    let cluster = fleet().await;
    let ann = add(&cluster, "ann", "--role operator --hosts role=web").await;
    let following = cluster.cli(["audit", "--follow", "--denied", "--json"]).spawn();
    cluster.client.change_hosts("web-1", HostChange::Drain).await.unwrap();
    let run = by(&cluster, &ann, "run web-1 --detach -- true").run().await.exits(0).stdout.trim().parse().unwrap();
    cluster.cli(["host", "label", "web-1", "role=db"]).run().await.exits(0);
    cluster.client.change_hosts("web-1", HostChange::Resume).await.unwrap();
    assert_eq!(cluster.transcript(run).await.job().state, JobState::Failed);
    following.wait_to_print("}\n").await;
    let entry: Value = serde_json::from_str(&following.stdout()).unwrap();
    assert_eq!([&entry["user"], &entry["where"], &entry["data"]["run"]], [&json!("ann"), &json!("web-1"), &json!(run)]);
}

#[tokio::test]
async fn the_trail_outlives_the_log_until_its_own_retention() {
    let mut cluster = Cluster::builder().controller_args(["--retain", "2s"]).start().await;
    cluster.execute("h1", Step::shell("echo remembered")).await;
    // The newest events always stay in the store, and in the controller's memory.
    let mut step = Step::exec(["true"]);
    step.items = vec!["0".into(); 4_500];
    step.when = "false".into();
    let mut workflow = Workflow::new("h1", step);
    workflow.templates = true;
    cluster.transcript(cluster.client.submit(workflow).await.unwrap().run).await;
    let has_expired = async || cluster.events("run/*/submitted").await.is_empty().then_some(());
    wait_for("the log to expire", has_expired).await;

    let submitted = entries(&cluster, "run/submitted").await;
    assert_eq!((submitted.len(), &submitted[0]["definition"]["steps"][0]["shell"]), (2, &json!("echo remembered")));
    let later = audit(&cluster, &["--after", &submitted[0]["seq"].to_string()]).await;
    assert_eq!(later, submitted[1..]);

    let controller = &mut cluster.controllers[0];
    controller.launch = controller.launch.clone().args(["--audit-retain", "2s"]);
    controller.restart();
    cluster.leader().await;
    wait_for("the trail to expire", async || audit(&cluster, &[]).await.is_empty().then_some(())).await;
}
