//! What `user add`, `user rekey` and `user revoke` do and say.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use leasehand_client::{HostChange, JobState, RunId, RunState};
use leasehand_tests::harness::{Cluster, GATE, wait_for};
use serde_json::json;

use super::{add, audit, by, fleet, set_secret};

#[tokio::test]
async fn a_new_key_revives_nothing_that_waited_when_its_user_was_revoked() {
    let mut cluster = fleet().await;
    let eve = add(&cluster, "eve", "--role operator").await;
    let (mark, work) = (cluster.sandbox.work("mark"), cluster.sandbox.work(""));
    let start =
        async |line: String| -> RunId { by(&cluster, &eve, &line).run().await.exits(0).stdout.trim().parse().unwrap() };
    let steps = format!("[{{shell: 'echo $$ > first; {GATE}', cwd: {work}}}, {{run: [touch, {mark}]}}]");
    let file =
        cluster.sandbox.write("w.yaml", format!("hosts: h1\nsteps: {steps}\nalways: [{{run: [touch, {mark}]}}]"));
    let begun = start(format!("apply {file} --detach")).await;
    cluster.sandbox.pid_in("first").await;
    cluster.client.change_hosts("web-1", HostChange::Drain).await.unwrap();
    let mut waiting = Vec::new();
    for how in ["h1 --delay 1h".to_owned(), format!("h1 --after {begun}"), "web-1".to_owned()] {
        waiting.push(start(format!("run {how} --detach -- touch {mark}")).await);
    }
    for (kind, head) in [("rule", "match: go"), ("schedule", "every: 24h")] {
        let text = format!("name: hers\n{head}\nworkflow: {{hosts: h1, steps: [{{run: [touch, {mark}]}}]}}");
        by(&cluster, &eve, &format!("{kind} add {}", cluster.sandbox.write("t.yaml", text))).run().await.exits(0);
    }

    let revoked = cluster.cli(["user", "revoke", "eve", "--json"]).run().await.exits(0).says("paused 1 rule").json();
    assert_eq!(revoked["paused_schedules"], json!(["hers"]));
    for run in waiting {
        assert_eq!(cluster.transcript(run).await.run().state, RunState::Failed);
    }
    add(&cluster, "eve", "--role operator --replace").await;
    cluster.controllers[0].restart();
    cluster.leader().await;
    cluster.open_gate();
    cluster.transcript(begun).await;
    let (_, jobs) = cluster.client.run_with_jobs(&begun.to_string()).await.unwrap();
    assert_eq!(
        Vec::from_iter(jobs.iter().map(|job| job.state)),
        [JobState::Succeeded, JobState::Failed, JobState::Failed]
    );
    assert!(jobs[1].reason.contains("was revoked") && !fs::exists(&mark).unwrap(), "{jobs:?}");
    assert!(cluster.client.rule("hers").await.unwrap().paused && cluster.client.schedule("hers").await.unwrap().paused);
    by(&cluster, &eve, "run h1 -- true").run().await.exits(0);
}

#[tokio::test]
async fn whoever_takes_over_a_revoked_users_rule_does_not_run_its_backlog() {
    let cluster = fleet().await;
    let eve = add(&cluster, "eve", "--role operator --hosts role=web --tags go").await;
    let file = cluster
        .sandbox
        .write("r.yaml", "name: r\nmatch: go\nworkflow: {hosts: all, steps: [{run: [echo, '{{ event.data }}']}]}");
    for line in [&format!("rule add {file}"), "rule pause r", "emit go --data 1"] {
        by(&cluster, &eve, line).run().await.exits(0);
    }
    for line in
        ["user revoke eve", "emit go --data 2", &format!("rule add {file}"), "rule resume r", "emit go --data 3"]
    {
        cluster.cli(line.split(' ')).run().await.exits(0);
    }
    let rule = wait_for("a run", async || {
        cluster.client.rule("r").await.ok().filter(|rule| rule.started > 0 && rule.backlog == 0)
    })
    .await;
    assert_eq!((rule.started, cluster.transcript(rule.last_run.unwrap()).await.stdout()), (1, "3\n3\n".into()));
}

#[tokio::test]
async fn a_mistyped_negation_is_refused_unless_no_host_has_its_key_yet() {
    let cluster = fleet().await;
    let user = |name: &str, hosts: &str| {
        cluster.cli(["user", "add", name, "--role", "viewer", "--replace", "--hosts", hosts, "--out", name])
    };
    for typo in ["!role=wbe", "all&!web-2", "!(wbe-*|h1)", "!(role=web&h1)"] {
        user("ann", typo).run().await.exits(2);
        set_secret(&cluster, &["pw", "--hosts", typo]).await.exits(2);
    }
    user("ann", "!role=wbe").run().await.says("role=web");
    assert_eq!(cluster.client.users().await.unwrap().len(), 1);
    user("ann", "!env=prod").run().await.exits(0).says("check their --hosts");
    set_secret(&cluster, &["pw", "--hosts", "!env=prod"]).await.exits(0).says("check its --hosts");

    user("ci", "!web-1").run().await.exits(0);
    cluster.client.change_hosts("web-1", HostChange::Remove).await.unwrap();
    user("ci", "!web-1").run().await.exits(0);
}

#[tokio::test]
async fn adding_a_user_shows_their_rights_and_warns_of_wider_ones() {
    let cluster = fleet().await;
    let put = async |flags: &str| {
        cluster.cli(["user", "add", "ann", "--replace", "--out", "ann"]).args(flags.split(' ')).run().await.exits(0)
    };
    let first = put("--role operator --hosts role=web --run-as deploy").await;
    assert!(first.stdout.contains("hosts:    role=web") && first.stderr.is_empty(), "{}", first.stderr);
    put("--role operator --hosts all --run-as deploy").await.says("widens the rights of ann: the hosts h1");
    put("--role operator --tags ci/*").await.says("any account, not only deploy").says("as root on every host");
    assert_eq!(put("--role viewer --hosts h1").await.stderr, "");
}

#[tokio::test]
async fn rekeying_ends_the_old_key_and_keeps_the_rights_and_the_waiting_work() {
    let cluster = fleet().await;
    let old = add(&cluster, "ann", "--role operator --hosts role=web --ttl 1h").await;
    let before = cluster.client.users().await.unwrap();
    cluster.client.change_hosts("web-1", HostChange::Drain).await.unwrap();
    let run = by(&cluster, &old, "run web-1 --detach -- true").run().await.exits(0).stdout.trim().parse().unwrap();

    let new = cluster.sandbox.path("new");
    assert!(cluster.cli(["user", "rekey", "Ann", "--out", &new]).run().await.exits(0).stdout.contains("role=web"));
    assert_eq!(cluster.client.users().await.unwrap(), before);
    wait_for("the old key to end", async || (!by(&cluster, &old, "hosts").run().await.status.success()).then_some(()))
        .await;
    assert_eq!(by(&cluster, &new, "hosts --names").run().await.exits(0).stdout, "web-1\n");
    cluster.client.change_hosts("web-1", HostChange::Resume).await.unwrap();
    assert_eq!(cluster.transcript(run).await.run().state, RunState::Succeeded);
    assert!(audit(&cluster, &[]).await.iter().any(|entry| entry["action"] == "user/rekeyed"));

    by(&cluster, &new, "user rekey ann --out other").run().await.exits(4);
    cluster.client.revoke_user("ann").await.unwrap();
    cluster.cli(["user", "rekey", "ann", "--out", &new]).run().await.exits(2).says("is revoked");
}

#[tokio::test]
async fn a_key_or_token_that_others_can_read_is_warned_of() {
    let mut cluster = Cluster::start(1).await;
    let open = |path: String| fs::set_permissions(path, Permissions::from_mode(0o644)).unwrap();
    assert_eq!(cluster.cli(["hosts"]).run().await.exits(0).stderr, "");
    open(format!("{}/key.pem", cluster.profile()));
    cluster.cli(["hosts"]).run().await.exits(0).says("other users can read");

    let config = cluster.sandbox.write("agent.toml", "token = \"lh1_dummy\"\n");
    open(config.clone());
    let agent = &mut cluster.agents[0];
    agent.launch = agent.launch.clone().without("--token").args(["--config", &config]);
    agent.restart();
    agent.process().wait_to_print("agent.toml (mode 0644)").await;

    let controller = &mut cluster.controllers[0];
    open(format!("{}/ca.key", controller.dir));
    controller.restart();
    controller.process().wait_to_print("ca.key (mode 0644)").await;
}
