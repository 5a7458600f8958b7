//! Who may manage a secret, and which users and hosts may have it.

use leasehand_client::{JobState, Workflow};
use leasehand_tests::harness::{Cluster, GATE, Launch};
use serde_json::json;

use super::{set, using};

/// Adds an operator, and returns their `leasehand` with no arguments yet.
async fn operator(cluster: &Cluster, name: &str, limits: &[&str]) -> Launch {
    let profile = cluster.sandbox.path(&format!("user-{name}"));
    cluster.cli(["user", "add", name, "--role", "operator", "--out", &profile]).args(limits).run().await.exits(0);
    cluster.cli(["--profile", &profile])
}

fn by(user: &Launch, line: &str) -> Launch {
    user.clone().args(line.split(' '))
}

#[tokio::test]
async fn only_admins_manage_secrets_and_a_user_with_limits_gets_only_those_that_name_them() {
    let cluster = Cluster::start(1).await;
    let (free, ann) = (operator(&cluster, "olga", &[]).await, operator(&cluster, "ann", &["--hosts", "h1"]).await);
    set(&cluster, "common", "hunter2").await.exits(0);
    set(&cluster, "anns --users Ann,bob", "hunter3").await.exits(0).says("bob is unknown");
    by(&free, "run h1 --secret S=common -- true").run().await.exits(0);
    by(&ann, "run h1 --secret S=anns -- true").run().await.exits(0);
    by(&ann, "run h1 --secret S=common -- true").run().await.exits(4).says("has limits");
    by(&free, "run h1 --secret S=anns -- true").run().await.exits(4).says("user olga may not use secret anns");
    cluster.cli("run h1 --secret S=anns -- true".split(' ')).run().await.exits(4);

    let failed = by(&ann, "run h1 --secret S=anns --json -- false").run().await.exits(1).json();
    by(&free, &format!("retry {}", failed["id"].as_str().unwrap())).run().await.exits(4).says("secret anns");
    let workflow = "workflow: {hosts: h1, steps: [{run: [id], secrets: {S: anns}}]}";
    let schedule = cluster.sandbox.write("s.yaml", format!("name: s\nevery: 1h\n{workflow}\n"));
    by(&free, &format!("schedule add {schedule}")).run().await.exits(4).says("secret anns");

    let mut setting = by(&free, "secret set common").spawn();
    setting.send(b"another");
    setting.close_stdin();
    setting.wait().await.exits(4);
    for line in ["secret list", "secret remove common"] {
        by(&free, line).run().await.exits(4);
    }
    assert!(!by(&free, "events").run().await.exits(0).stdout.contains("secret/"));
    let audit = cluster.cli(["audit"]).run().await.exits(0).stdout;
    assert!(audit.contains("secret/set") && audit.contains("may not use secret anns"), "{audit}");
}

#[tokio::test]
async fn a_limit_on_hosts_binds_the_host_that_executes_and_outlasts_a_new_value() {
    let mut cluster = Cluster::start(1).await;
    cluster.add_host("db-1", &[("role", "db")]).await;
    set(&cluster, "db --hosts role=db --users admin", "hunter2").await.exits(0);
    let again = set(&cluster, "db --json", "hunter3").await.exits(0).json();
    assert_eq!((&again["hosts"], &again["users"]), (&json!("role=db"), &json!(["admin"])));
    assert_eq!(cluster.cli(["secret", "list", "--json"]).run().await.exits(0).json(), json!([again]));

    let run = |target: &str| cluster.cli(format!("run {target} --secret S=db -- true").split(' '));
    run("db-1").run().await.exits(0);
    for target in ["h1", "all", "all --any", "all --plan"] {
        run(target).run().await.exits(4).says("`role=db`, and not to h1");
    }
    for (hosts, place, code) in [("h1", "delegate: db-1", 0), ("db-1", "delegate: h1", 4), ("db-1", "hosts: h1", 4)] {
        let file = format!("hosts: {hosts}\nsteps:\n  - {{run: [id], secrets: {{S: db}}, {place}}}\n");
        cluster.cli(["apply", &cluster.sandbox.write("w.yaml", file)]).run().await.exits(code);
    }
    assert_eq!(set(&cluster, "db --hosts all --json", "hunter3").await.exits(0).json()["users"], json!(["admin"]));
    run("all").run().await.exits(0);
}

#[tokio::test]
async fn each_attempt_gets_a_secret_as_it_stands_when_the_attempt_starts() {
    let mut cluster = Cluster::start(0).await;
    cluster.add_host("db-1", &[("role", "db")]).await;
    let mut runs = Vec::new();
    for words in ["changed", "removed", "taken", "moved --hosts role=db"] {
        set(&cluster, words, "hunter2").await.exits(0);
        let name = words.split(' ').next().unwrap();
        let mut workflow = Workflow::new("db-1", cluster.shell(GATE));
        workflow.steps.push(using(&cluster, name, r#"echo "$S" >> received"#));
        runs.push(cluster.client.submit(workflow).await.unwrap().run);
    }
    set(&cluster, "changed", "hunter3").await.exits(0);
    cluster.client.remove_secret("removed").await.unwrap();
    set(&cluster, "taken --users ann", "hunter2").await.exits(0);
    cluster.cli(["host", "label", "db-1", "role=web"]).run().await.exits(0);
    cluster.open_gate();

    assert_eq!(cluster.transcript(runs[0]).await.job().state, JobState::Succeeded);
    for (run, cause) in runs[1..].iter().zip(["no secret", "may not use", "not to db-1"]) {
        let job = cluster.transcript(*run).await.job().clone();
        assert!(job.state == JobState::Failed && job.attempts.is_empty() && job.reason.contains(cause), "{job:?}");
    }
    assert_eq!(cluster.sandbox.read("received"), "hunter3\n");
}
