//! Lives a short life of a cluster, and saves what it leaves in each stored format. `fixtures` reads it back.

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use futures::{StreamExt, TryStreamExt, stream};
use leasehand_client::{Emission, HostState};
use leasehand_tests::harness::{Cluster, FakeClock, GATE, wait_until};
use serde_json::json;

/// Enough for the first of them to be archived.
pub const TICKS: usize = 1_050;
/// Of `line`, which makes output and input too long to be kept in a record.
pub const LINES: usize = 30_000;
/// The value of the secret `password`.
pub const SECRET: &str = "throwaway-value";
/// By then, what happened before is old enough for the archive.
const LATER: i64 = 7_200;

const RULE: &str =
    "name: greet\nmatch: greet/*\nworkflow: {hosts: web-1, steps: [{run: [echo, '{{ event.data.name }}']}]}";
const SCHEDULE: &str =
    "name: leap\ncron: '0 3 29 2 *'\ntimezone: Europe/Berlin\nworkflow: {hosts: web-1, steps: [{run: ['true']}]}";

pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64
}

/// Writes the fixtures into `out`. It needs libfaketime.
pub async fn make(out: &str) {
    let mut cluster = Cluster::start(0).await;
    let sandbox = cluster.sandbox.clone();
    cluster.add_host("web-1", &[("role", "web")]).await;
    let profile = sandbox.path("profile");
    sandbox.write("rule.yaml", RULE);
    sandbox.write("schedule.yaml", SCHEDULE);
    sandbox.write("input", "line\n".repeat(LINES));
    for args in [
        &["user", "add", "ann", "--role", "viewer", "--hosts", "role=web", "--out", &profile][..],
        &["token", "create", "--label", "role=db", "--ttl", "3650d"],
        &["rule", "add", "rule.yaml"],
        &["schedule", "add", "schedule.yaml"],
        &["schedule", "pause", "leap"],
    ] {
        cluster.cli(args).run().await.exits(0);
    }
    let mut setting = cluster.cli(["secret", "set", "password"]).spawn();
    setting.send(SECRET.as_bytes());
    setting.close_stdin();
    setting.wait().await.exits(0);
    let failing = format!("yes line | head -n {LINES}; echo trouble >&2; exit 3");
    let archived = cluster.cli(["run", "web-1", "--json", "--shell", &failing]).run().await.exits(1).json();
    let mut runs = super::format_two::make(&mut cluster).await;
    let tick = |number: usize| cluster.client.emit(Emission::new("tick").data(json!({"number": number})));
    stream::iter(0..TICKS).map(tick).buffered(64).try_collect::<Vec<_>>().await.unwrap();

    let clock = FakeClock::new(&sandbox, "clock", LATER).unwrap();
    let controller = &mut cluster.controllers[0];
    controller.stop().await.exits(0);
    controller.launch = clock.apply(controller.launch.clone());
    controller.restart();
    let dir = controller.dir.clone();
    let is_archived = |kind| fs::exists(format!("{dir}/blobs/archive/{kind}")).unwrap();
    wait_until("the archive", || is_archived("runs") && is_archived("events")).await;
    cluster.wait_for_host("web-1", HostState::Online).await;
    let stored = cluster
        .cli(["run", "web-1", "--json", "--stdin", "input", "--shell", "wc -l; exit 1"])
        .run()
        .await
        .exits(1)
        .json();

    // This job ends while its agent is down, so its result and output are only in the agent's journal.
    let text = format!("echo $PPID > supervisor; {GATE}; yes line | head -n {LINES}; exit 5");
    let unreported = cluster.submit("web-1", cluster.shell(&text)).await;
    let supervisor = sandbox.pid_in("supervisor").await;
    cluster.cli(["backup", &sandbox.path("backup")]).run().await.exits(0);
    cluster.agents[0].stop().await.exits(0);
    cluster.controllers[0].stop().await.exits(0);
    cluster.open_gate();
    wait_until("the job's supervisor to end", || !sandbox.processes().contains(&supervisor)).await;

    fs::create_dir_all(out).unwrap();
    for (name, from, members) in [
        ("store", &dir, &["store.redb"][..]),
        ("blobs", &dir, &["blobs"]),
        ("controller", &dir, &["--exclude=store.redb", "--exclude=blobs", "."]),
        ("agent", &cluster.agent_dir("web-1"), &["."]),
        ("profile", &profile, &["."]),
        ("backup", &sandbox.path(""), &["backup"]),
    ] {
        let tar = sandbox.program("tar").args(["--owner=0", "--group=0", "--numeric-owner", "--sort=name", "-C", from]);
        tar.args(["-czf", &format!("{out}/{name}.tar.gz")]).args(members).run().await.exits(0);
    }
    (runs["archived"], runs["stored"]) = (archived["id"].clone(), stored["id"].clone());
    runs["unreported"] = unreported.to_string().into();
    let facts = json!({
        "time": now() + LATER,
        "address": cluster.addresses[0],
        "runs": runs,
    });
    fs::write(format!("{out}/facts.json"), format!("{facts:#}\n")).unwrap();
}
