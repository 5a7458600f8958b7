//! Every kind of event that the protocol declares really happens.

use std::collections::BTreeSet;
use std::time::Duration;

use leasehand_client::{Budget, HostChange, HostState, JobState, Schedule, Stage, Step, TokenSpec, Workflow};
use leasehand_proto::{DESCRIPTORS, Wire};
use leasehand_tests::harness::{Cluster, Daemon, GATE, PATIENCE, wait_for};
use prost::Message;
use prost_types::FileDescriptorSet;

use crate::logins::provider::{Signer, URL};
use crate::rules::{add, settled};
use crate::runbooks::{define, detached};
use crate::users::{self, by};

#[tokio::test]
async fn every_kind_of_event_in_the_protocol_is_emitted() {
    let mut cluster = Cluster::builder().lease(Duration::from_secs(3)).start().await;
    use_runs_rules_and_tokens(&cluster).await;
    pause_and_fail_a_release(&cluster).await;
    add_and_end_users(&cluster).await;
    gate_runs(&cluster).await;
    sign_in_and_out(&cluster).await;
    crate::notifiers::give_up_an_event(&cluster).await;
    disturb_a_schedule(&cluster).await;
    mistreat_a_host(&mut cluster).await;

    let seen: BTreeSet<i32> = cluster.events("").await.into_iter().map(|event| event.kind.to_wire()).collect();
    let enums = FileDescriptorSet::decode(DESCRIPTORS).unwrap().file.into_iter().flat_map(|file| file.enum_type);
    let declared = enums.into_iter().find(|choice| choice.name() == "EventKind").unwrap().value;
    let unseen: Vec<_> =
        declared.iter().filter(|kind| !seen.contains(&kind.number())).map(|kind| kind.name()).collect();
    assert!(unseen.is_empty(), "each kind needs a step in this test that brings it about: {unseen:?}");
}

async fn use_runs_rules_and_tokens(cluster: &Cluster) {
    let mut failing = Step::exec(["false"]);
    (failing.retries, failing.retry_delay) = (1, Some(Duration::from_millis(1)));
    cluster.execute("h1", failing).await;
    cluster.client.delete_output("last").await.unwrap();
    let mut large = Workflow::new("h1", Step::default());
    large.steps = vec![Step::exec(["true", &"x".repeat(100_000)]); 6];
    cluster.client.submit(large).await.unwrap();
    cluster.client.set_secret("db", "hunter2", Default::default()).await.unwrap();
    cluster.client.remove_secret("db").await.unwrap();
    add(cluster, "needy", "ping", "", r#"[{run: [echo, "{{ event.data.absent }}"]}]"#).await;
    cluster.client.emit("ping").await.unwrap();
    settled(cluster, "needy", 0).await;
    let (token, _) = cluster.client.create_token(TokenSpec::default()).await.unwrap();
    cluster.client.revoke_token(&token.id).await.unwrap();
}

async fn pause_and_fail_a_release(cluster: &Cluster) {
    cluster.client.set_budget(Budget::new("fleet", "all", "1")).await.unwrap();
    let (mut release, mut stage) = (Workflow::default(), Stage::default());
    stage.hosts = "h1".into();
    stage.steps = vec![cluster.shell("until [ -e resumed ]; do sleep 0.05; done; false")];
    stage.rollback = vec![Step::exec(["true"])];
    release.stages = vec![stage];
    let run = cluster.client.submit(release).await.unwrap().run;
    cluster.client.pause("last").await.unwrap();
    cluster.client.resume("last").await.unwrap();
    cluster.sandbox.write("resumed", "");
    cluster.transcript(run).await;
}

async fn add_and_end_users(cluster: &Cluster) {
    let (brief, viewer) = (cluster.sandbox.path("brief"), cluster.sandbox.path("viewer"));
    cluster.cli(["user", "add", "brief", "--role", "viewer", "--ttl", "1s", "--out", &brief]).run().await.exits(0);
    cluster.cli(["user", "add", "viewer", "--role", "viewer", "--out", &viewer]).run().await.exits(0);
    cluster.cli(["--profile", &viewer, "user", "list"]).run().await.exits(4);
    cluster.client.rekey_user("viewer", &viewer).await.unwrap();
    cluster.client.revoke_user("viewer").await.unwrap();
    cluster.cli(["backup", &cluster.sandbox.path("backup")]).run().await.exits(0);
    wait_for_event(cluster, "user/brief/expired").await;
}

async fn sign_in_and_out(cluster: &Cluster) {
    let (signer, profile) = (Signer::new(URL, "first"), cluster.sandbox.path("ann"));
    let keys = cluster.sandbox.write("jwks.json", signer.jwks().to_string());
    let grants = "[{claims: {groups: dev}, role: viewer}]";
    let issuer = format!("{{name: corp, url: '{URL}', client_id: leasehand, jwks: '{keys}', grants: {grants}}}");
    define(cluster, "issuer", &issuer).await;
    let link = cluster.client.issuer("corp").await.unwrap().link;
    let token = cluster.sandbox.write("ann.jwt", signer.token_of("ann", "dev"));
    cluster.sandbox.leasehand(["login", &link, "--token-file", &token, "--out", &profile]).run().await.exits(0);
    by(cluster, &profile, "logout").run().await.exits(0);
    cluster.client.revoke_user("ann@corp").await.unwrap();
    cluster.client.reinstate_user("ann@corp").await.unwrap();
}

async fn gate_runs(cluster: &Cluster) {
    let sam = users::add(cluster, "sam", "--role viewer").await;
    define(cluster, "policy", "{name: p, hosts: h1, approve: {by: [user/sam]}}").await;
    for verb in ["approve --yes", "reject"] {
        let run = detached(cluster, &cluster.profile(), "run h1 -- true").await;
        by(cluster, &sam, &format!("{verb} {run}")).run().await.exits(0);
    }
    let workflow = "{hosts: h1, steps: [{run: ['true']}]}";
    define(
        cluster,
        "runbook",
        &format!("{{name: r, approve: {{by: [user/sam], timeout: 1ms}}, workflow: {workflow}}}"),
    )
    .await;
    cluster.cli(["start", "r", "--override", "a drill"]).run().await.exits(1).says("expired");
    cluster.client.remove_policy("p").await.unwrap();
}

async fn disturb_a_schedule(cluster: &Cluster) {
    let mut schedule = Schedule::default();
    (schedule.name, schedule.every) = ("often".into(), Some(Duration::from_secs(1)));
    schedule.workflow = Workflow::new("h1", cluster.shell(GATE));
    cluster.client.put_schedule(schedule).await.unwrap();
    wait_for_event(cluster, "schedule/often/skipped").await;
    cluster.controllers[0].freeze().await;
    // The outage is the fault, and it must span two ticks.
    tokio::time::sleep(Duration::from_millis(2_100)).await;
    cluster.controllers[0].thaw();
    wait_for_event(cluster, "schedule/often/missed").await;
    cluster.cli(["schedule", "remove", "often"]).run().await.exits(0);
    cluster.cli(["cancel", "--schedule", "often"]).run().await.exits(0);
}

async fn mistreat_a_host(cluster: &mut Cluster) {
    let mut workflow = Workflow::new("h1", cluster.shell(&format!("echo $$ > main; {GATE}")));
    workflow.wait_online = PATIENCE;
    let run = cluster.client.submit(workflow).await.unwrap().run;
    cluster.sandbox.pid_in("main").await;
    cluster.agents[0].freeze().await;
    cluster.wait_for_job(run, "the job to be lost", |job| job.state == JobState::Lost).await;
    cluster.open_gate();
    cluster.agents[0].thaw();
    wait_for_event(cluster, "job/*/h1/late_result").await;
    cluster.wait_for_host("h1", HostState::Online).await;

    let dir = cluster.agent_dir("clone");
    std::fs::create_dir(&dir).unwrap();
    let identity = "cp -a \"$0\"/*.pem \"$0\"/*.toml \"$1\"";
    cluster.sandbox.program("sh").args(["-c", identity, &cluster.agent_dir("h1"), &dir]).run().await.exits(0);
    let clone = Daemon::start(cluster.agent("clone", "").without("--name").without("--token"), dir);
    wait_for_event(cluster, "host/h1/conflict").await;
    drop(clone);
    for change in [HostChange::Drain, HostChange::Remove] {
        cluster.client.change_hosts("h1", change).await.unwrap();
    }
}

async fn wait_for_event(cluster: &Cluster, tag: &str) {
    wait_for(tag, async || cluster.events(tag).await.pop()).await;
}
