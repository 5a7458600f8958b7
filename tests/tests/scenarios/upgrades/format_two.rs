//! What the fixtures hold from the store's format 2 on: one use of each feature that has records or blobs of its own.

use leasehand_client::{Step, Workflow};
use leasehand_tests::harness::{Cluster, wait_for};
use serde_json::{Value, json};

use super::fixtures::Site;
use crate::logins::provider::{Signer, URL};

const FILES: [(&str, &str); 5] = [
    ("greet.yaml", "name: greet\ncallers: [group/sre]\nworkflow: {hosts: web-1, steps: [{run: [echo, hello]}]}"),
    ("recorded.yaml", "name: recorded\nhosts: role=web\nrecord_sessions: true"),
    ("hook.yaml", "name: hook\nmatch: [never/*]\nwebhook: {url: 'http://127.0.0.1:1/'}"),
    ("asking.yaml", "hosts: web-1\nsteps: [{approve: {by: [group/sre], timeout: 3650d}}, {run: ['true']}]"),
    (
        "staged.yaml",
        "stages:
  - {id: build, hosts: web-1, steps: [{save: {name: app, src: INPUT}}]}
  - {id: undone, hosts: web-1, steps: [{run: ['false']}], rollback: [{run: [echo, undone]}]}",
    ),
];
const GRANTS: &str = "grants: [{claims: {groups: sre}, role: operator, groups: [sre]}]";
/// So many steps, each with the three long names, make a run that is stored with its hosts compressed.
const WIDE_STEPS: usize = 1_700;

/// Returns the ids of the runs. All but `asking` have ended. The sandbox must have a file `input`.
pub async fn make(cluster: &mut Cluster) -> Value {
    for letter in ["x", "y", "z"] {
        cluster.add_host(&letter.repeat(200), &[("role", "long")]).await;
    }
    let (sandbox, signer) = (&cluster.sandbox, Signer::new(URL, "first"));
    FILES.iter().for_each(|(name, text)| _ = sandbox.write(name, text.replace("INPUT", &sandbox.work("input"))));
    sandbox.write("jwks.json", signer.jwks().to_string());
    sandbox.write("corp.yaml", format!("name: corp\nclient_id: leasehand\nurl: {URL}\njwks: jwks.json\n{GRANTS}"));
    sandbox.write("token", signer.token_of("bob", "sre"));
    let run = async |line: &str, code| cluster.cli(line.split(' ')).run().await.exits(code);
    for line in [
        "runbook add greet.yaml",
        "policy add recorded.yaml",
        "notifier add hook.yaml",
        "issuer add corp.yaml",
        "budget set web --hosts role=web --max-out 1",
        "user add caller --role viewer --groups sre --own-runs --no-profile",
        "ssh web-1 echo recorded",
    ] {
        run(line, 0).await;
    }
    let session = run("runs --json", 0).await.json()[0]["id"].take();
    let link = run("issuer show corp --json", 0).await.json()["link"].take();
    let login = sandbox.leasehand(["login", link.as_str().unwrap(), "--token-file", "token", "--out", "bob"]);
    login.run().await.exits(0);

    let mut step = Step::exec(["true"]);
    (step.hosts, step.any) = ("role=long".into(), true);
    let mut workflow = Workflow::new("web-1", step.clone());
    (workflow.steps, workflow.delay) = (vec![step; WIDE_STEPS], std::time::Duration::from_secs(3_600));
    let wide = cluster.client.submit(workflow).await.unwrap().run;
    run(&format!("cancel {wide}"), 0).await;
    let asking = run("apply asking.yaml --detach --json", 0).await.json()["id"].take();
    wait_for("the request for approval", async || {
        run(&format!("show {} --json", asking.as_str()?), 0).await.json()["approvals"].get(0).map(drop)
    })
    .await;
    json!({
        "session": session,
        "wide": wide.to_string(),
        "asking": asking,
        "started": run("start greet --json", 0).await.json()["id"],
        "staged": run("apply staged.yaml --json", 1).await.json()["id"],
        "over_budget": run("run web-1 --budget web --json -- false", 1).await.json()["id"],
    })
}

/// A host that is offline counts as that, so this needs its agent.
pub async fn assert_host_is_out_of_budget(site: &Site) {
    assert_eq!(site.json(&["budget", "list"]).await[0]["out"][0]["run"], site.run("over_budget"));
}

pub async fn assert_is_there(site: &Site) {
    let listed = async |kind| site.json(&[kind, "list"]).await[0].take();
    let shown = async |run| site.json(&["show", site.run(run)]).await;
    assert_eq!(listed("runbook").await["callers"], json!(["group/sre"]));
    assert_eq!(listed("policy").await["record_sessions"], true);
    assert_eq!(listed("notifier").await["match"], json!(["never/*"]));
    assert_eq!(listed("issuer").await["url"], URL);
    assert_eq!(listed("budget").await["hosts"], "role=web");
    let users = site.json(&["user", "list"]).await;
    let has_user = |key: &str, value: Value| users.as_array().unwrap().iter().any(|user| user[key] == value);
    // A user who signs in is forgotten in time.
    assert!(has_user("own_runs", json!(true)) && (site.is_years_later || has_user("subject", json!("bob"))), "{users}");

    assert_eq!(shown("started").await["runbook"], "greet");
    assert_eq!(shown("asking").await["approvals"][0]["by"], json!(["group/sre"]));
    assert_eq!(shown("staged").await["stages"][1]["rollback"]["rolled_back"], 1);
    site.ok(&["artifacts", site.run("staged"), "app", "saved"]).await;
    assert!(site.sandbox.read("saved") == "line\n".repeat(super::specimen::LINES));
    assert_eq!(site.ok(&["replay", site.run("session")]).await.stdout.trim(), "recorded");
    assert_eq!(site.json(&["runs", "--host", &"y".repeat(200)]).await[0]["id"], site.run("wide"));
    let trail = site.ok(&["audit", "--limit", "5000", "--json"]).await.stdout;
    assert!(trail.contains("packed-hosts") && trail.contains(&"z".repeat(200)));
}
