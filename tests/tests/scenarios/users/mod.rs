//! Roles and limits bind every verb, revocation reaches every controller, and all of it is on record.

mod keys;
mod leaks;
mod trail;

use std::path::Path;

use leasehand_client::{Client, Error, HostChange, JobState, RunId, Step, Stream};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, GATE, Launch, Output, in_time, is_root, skip, wait_for};
use serde_json::{Value, json};

/// Adds a user with these flags, and returns their profile.
pub async fn add(cluster: &Cluster, name: &str, flags: &str) -> String {
    let profile = cluster.sandbox.path(&format!("user-{name}"));
    cluster.cli(["user", "add", name, "--out", &profile]).args(flags.split(' ')).run().await.exits(0);
    profile
}

pub fn by(cluster: &Cluster, profile: &str, line: &str) -> Launch {
    cluster.sandbox.leasehand(line.split(' ')).env("LEASEHAND_PROFILE", profile)
}

async fn connect(profile: &str) -> Client {
    Client::builder().profile(profile).connect().await.unwrap()
}

/// `h1` is a database, and `web-1` is not.
async fn fleet() -> Cluster {
    let mut cluster = Cluster::start(1).await;
    cluster.add_host("web-1", &[("role", "web")]).await;
    cluster
}

async fn set_secret(cluster: &Cluster, args: &[&str]) -> Output {
    let mut setting = cluster.cli(["secret", "set"]).args(args).spawn();
    setting.send(b"a-long-value");
    setting.close_stdin();
    setting.wait().await
}

async fn audit(cluster: &Cluster, flags: &[&str]) -> Vec<Value> {
    cluster.cli(["audit", "--json"]).args(flags).run().await.exits(0).json().as_array().unwrap().clone()
}

#[tokio::test]
async fn each_role_does_its_own_work_and_no_more_and_denials_are_on_record() {
    let cluster = Cluster::start(1).await;
    let (viewer, operator) =
        (add(&cluster, "vic", "--role viewer").await, add(&cluster, "Olga", "--role operator").await);
    by(&cluster, &operator, "run h1 -- echo hello").run().await.exits(0);
    let run = by(&cluster, &viewer, "runs --json").run().await.exits(0).json()[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(by(&cluster, &viewer, &format!("logs {run}")).run().await.exits(0).stdout, "hello\n");
    let for_operators = ["run h1 -- true", "emit a/b", &format!("cancel {run}"), &format!("retry {run}")];
    for line in for_operators {
        by(&cluster, &viewer, line).run().await.exits(4).says("viewer");
    }
    let backup = format!("backup {}", cluster.sandbox.work("backup"));
    let for_admins = ["token create", "host label h1 a=b", "user list", "user revoke vic", "audit", &backup];
    for line in for_admins {
        by(&cluster, &operator, line).run().await.exits(4);
    }
    assert!(!by(&cluster, &operator, "events").run().await.exits(0).stdout.contains("audit/"));

    assert_eq!(audit(&cluster, &["--denied", "--user", "vic"]).await.len(), for_operators.len());
    let olga = audit(&cluster, &["--user", "olga"]).await;
    assert_eq!((&olga[0]["action"], &olga[0]["where"]), (&json!("run/submitted"), &json!("h1")));
    assert_eq!(olga.len(), 1 + for_admins.len());
    assert!(olga[1]["detail"].as_str().unwrap().starts_with("Tokens/CreateToken") && olga[1]["denied"] == true);
    cluster.cli(backup.split(' ')).run().await.exits(0);
    let table = cluster.cli(["audit", "--user", "admin"]).run().await.exits(0).stdout;
    assert!(table.contains("user/added") && table.contains("backup"), "{table}");
}

#[tokio::test]
async fn a_limit_on_hosts_binds_every_verb() {
    let cluster = fleet().await;
    let ann = add(&cluster, "ann", "--role operator --hosts role=web").await;
    assert_eq!(by(&cluster, &ann, "hosts --names").run().await.exits(0).stdout, "web-1\n");
    assert_eq!(by(&cluster, &ann, "run all -- echo hi").run().await.exits(0).stdout, "web-1: hi\n");

    let (mark, file) = (cluster.sandbox.work("mark"), cluster.sandbox.write("file", "x"));
    let step = |key| format!("hosts: web-1\nsteps:\n  - {{{key}: h1, run: [touch, {mark}]}}\n");
    let (delegate, own) =
        (cluster.sandbox.write("d.yaml", step("delegate")), cluster.sandbox.write("o.yaml", step("hosts")));
    let theirs = cluster.execute("all", Step::shell("echo private; exit 1")).await;
    let (run, attempt) = (theirs.run().id, theirs.job().attempts[0].id);
    let lines = [
        format!("run h1 -- touch {mark}"),
        format!("run web-1,h1 -- touch {mark}"),
        format!("run h* --any -- touch {mark}"),
        format!("sync {file} h1:{mark}"),
        format!("fetch h1:{file} {}", cluster.sandbox.work("fetched")),
        format!("apply {delegate}"),
        format!("apply {own}"),
        "hosts h1".into(),
        "emit deploy/now".into(),
    ];
    let of_run = ["show", "logs", "attach", "why", "cancel", "retry"].map(|verb| format!("{verb} {run}"));
    for line in lines.iter().chain(&of_run) {
        assert!(!by(&cluster, &ann, line).run().await.exits(4).says("user ann").stdout.contains("private"));
    }
    by(&cluster, &ann, &format!("ssh h1 touch {mark}")).run().await.exits(255).says("role=web");
    assert!(!Path::new(&mark).exists());
    let read = connect(&ann).await.output(attempt, Stream::Stdout, 0, false).next().await;
    assert!(matches!(read, Some(Err(Error::Denied(_)))), "{read:?}");

    for listing in ["runs --json", "events"] {
        let shown = by(&cluster, &ann, listing).run().await.exits(0).stdout;
        assert!(
            shown.contains("echo hi") && !shown.contains(&run.to_string()) && !shown.contains("host/h1"),
            "{shown}"
        );
    }
    let mut holder = cluster.shell(&format!("echo private; {GATE}"));
    holder.locks.push("repo".parse().unwrap());
    let holder = cluster.submit("h1", holder).await;
    by(&cluster, &ann, "run web-1 --lock repo --detach -- true").run().await.exits(0);
    wait_for("the holder's words", async || {
        let waiter = by(&cluster, &ann, "show last --json").run().await.json()["id"].as_str()?.to_owned();
        cluster.cli(["why", &waiter]).run().await.stdout.contains("private").then_some(())
    })
    .await;
    let why = by(&cluster, &ann, "why last --json").run().await.exits(0).stdout;
    assert!(why.contains(&holder.to_string()) && !why.contains("private"), "{why}");
    by(&cluster, &ann, "cancel --state running,pending").run().await.exits(0);
    cluster.open_gate();
    assert_eq!(cluster.transcript(holder).await.job().state, JobState::Succeeded);
}

#[tokio::test]
async fn a_limit_on_accounts_binds_every_verb_and_every_template() {
    if !is_root() {
        return skip("root, to run jobs as other users");
    }
    let cluster = Cluster::start(1).await;
    let ann = add(&cluster, "ann", "--role operator --run-as nobody,daemon --tags ci/**").await;
    assert_eq!(by(&cluster, &ann, "run h1 -- id -un").run().await.exits(0).stdout, "h1: nobody\n");
    assert_eq!(by(&cluster, &ann, "run h1 --user daemon -- id -un").run().await.exits(0).stdout, "h1: daemon\n");
    for account in ["root", "0"] {
        by(&cluster, &ann, &format!("run h1 --user {account} -- true")).run().await.exits(4).says("only as nobody");
    }
    by(&cluster, &ann, "ssh root@h1 true").run().await.exits(255).says("only as nobody");
    let fetch = format!("fetch h1:{}/key.pem {}", cluster.agent_dir("h1"), cluster.sandbox.work("fetched"));
    by(&cluster, &ann, &fetch).run().await.exits(1);
    let text = "hosts: h1\nsteps:\n  - {run: [id, -un], user: '{{ item }}', loop: [daemon, root]}\n";
    let ran = by(&cluster, &ann, &format!("apply {}", cluster.sandbox.write("w.yaml", text))).run().await;
    assert!(ran.exits(1).says("only as nobody").stdout.trim_end().ends_with("daemon"));
    let roots = cluster.execute("h1", Step::exec(["true"])).await.run().id;
    by(&cluster, &ann, &format!("logs {roots}")).run().await.exits(4);
    by(&cluster, &ann, "emit ci/built").run().await.exits(0);
    by(&cluster, &ann, "emit deploy/now").run().await.exits(4).says("ci/**");
}

#[tokio::test]
async fn rules_schedules_and_waiting_jobs_go_by_their_authors_current_rights() {
    let cluster = fleet().await;
    let ann = add(&cluster, "ann", "--role operator --hosts role=web --tags app/*").await;
    let workflow = |hosts: &str| format!("workflow: {{hosts: '{hosts}', steps: [{{run: ['true']}}]}}");
    let file = |name: &str, head: &str, hosts: &str| {
        cluster.sandbox.write("f.yaml", format!("name: {name}\n{head}\n{}", workflow(hosts)))
    };
    for (kind, head) in [("rule", "match: never"), ("schedule", "every: 24h")] {
        by(&cluster, &ann, &format!("{kind} add {}", file("wide", head, "h1"))).run().await.exits(4);
        cluster.cli([kind, "add", &file("admins", head, "web-1")]).run().await.exits(0);
        for line in [format!("add {}", file("admins", head, "web-1")), "remove admins".into(), "show admins".into()] {
            by(&cluster, &ann, &format!("{kind} {line}")).run().await.exits(4).says("another user's");
        }
        assert_eq!(by(&cluster, &ann, &format!("{kind} list --json")).run().await.exits(0).json(), json!([]));
    }
    assert_eq!(audit(&cluster, &["--denied"]).await.len(), 8);
    by(&cluster, &ann, &format!("rule add {}", file("anns", "match: '*/go'", "{{ event.data.host }}")))
        .run()
        .await
        .exits(0);
    let emit = async |tag: &str, host: &str| {
        cluster.cli(["emit", tag, "--data", &json!({"host": host}).to_string()]).run().await.exits(0);
    };
    let tally = async |started, failed| {
        let reached = async || {
            cluster.client.rule("anns").await.ok().filter(|rule| (rule.started, rule.failed) == (started, failed))
        };
        wait_for("the rule to react", reached).await.last_error
    };
    emit("private/go", "web-1").await;
    emit("app/go", "web-1").await;
    emit("app/go", "h1").await;
    assert!(tally(1, 1).await.contains("role=web"));
    assert_eq!(by(&cluster, &ann, "events --tag rule/*/failed").run().await.exits(0).json()["tag"], "rule/anns/failed");

    let waiting = async || -> RunId {
        cluster.client.change_hosts("web-1", HostChange::Drain).await.unwrap();
        by(&cluster, &ann, "run web-1 --detach -- true").run().await.exits(0).stdout.trim().parse().unwrap()
    };
    let reason = async |run| {
        cluster.client.change_hosts("web-1", HostChange::Resume).await.unwrap();
        let job = cluster.transcript(run).await.job().clone();
        assert!(job.state == JobState::Failed && job.attempts.is_empty(), "{job:?}");
        job.reason
    };
    let run = waiting().await;
    cluster.cli(["host", "label", "web-1", "role=db"]).run().await.exits(0);
    assert!(reason(run).await.contains("role=web"));
    by(&cluster, &ann, &format!("cancel {run}")).run().await.exits(0);
    cluster.cli(["host", "label", "web-1", "role=web"]).run().await.exits(0);

    let run = waiting().await;
    by(&cluster, &ann, &format!("schedule add {}", file("anns", "every: 1s\noverlap: allow", "web-1")))
        .run()
        .await
        .exits(0);
    cluster.cli(["user", "revoke", "ann"]).run().await.exits(0);
    assert!(reason(run).await.contains("ann is revoked"));
    for kind in ["rule", "schedule"] {
        cluster.cli([kind, "resume", "anns"]).run().await.exits(0);
    }
    emit("app/go", "web-1").await;
    assert!(tally(1, 2).await.contains("ann is revoked"));
    let skipped = wait_for("a skipped tick", async || cluster.events("schedule/anns/skipped").await.pop()).await;
    assert!(skipped.data.contains("ann is revoked"), "{skipped:?}");
}

#[tokio::test]
async fn a_revoked_users_streams_close_on_every_controller() {
    let etcd = EtcdCluster::start(1).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 3).start().await;
    let ann = add(&cluster, "ann", "--role operator").await;
    let mut streams = Vec::new();
    for address in &cluster.addresses {
        let client = Client::builder().profile(&ann).controllers([address]).connect().await.unwrap();
        streams.push_mut(client.events(0, "", true)).next().await.unwrap().unwrap();
    }
    let session = by(&cluster, &ann, "ssh -n h1 echo up; sleep 600").spawn();
    session.wait_to_print("up").await;
    cluster.cli(["user", "revoke", "ann"]).run().await.exits(0);
    for mut stream in streams {
        let end = async {
            loop {
                if let Err(error) = stream.next().await.unwrap() {
                    break error;
                }
            }
        };
        let error = in_time("the stream to close", end).await;
        assert!(matches!(&error, Error::Denied(why) if why.contains("revoked")), "{error}");
    }
    session.wait().await.exits(255);
    assert!(audit(&cluster, &["--denied", "--user", "ann"]).await.len() >= 3);

    cluster
        .cli(["user", "add", "ann", "--role", "viewer", "--out", &cluster.sandbox.work("new")])
        .run()
        .await
        .exits(2)
        .says("--replace");
    add(&cluster, "ann", "--role viewer --replace").await;
    by(&cluster, &ann, "hosts").run().await.exits(0);
}

#[tokio::test]
async fn a_user_with_a_ttl_ends_with_it_but_their_run_goes_on() {
    let cluster = Cluster::start(1).await;
    let mut spec = leasehand_client::UserSpec::default();
    (spec.role, spec.ttl) = (leasehand_client::Role::Operator, Some(std::time::Duration::from_secs(8)));
    let profile = cluster.sandbox.path("ci");
    cluster.client.change_hosts("h1", HostChange::Drain).await.unwrap();
    cluster.client.add_user("ci", spec, &profile).await.unwrap();
    let ci = connect(&profile).await;
    let run = ci.submit(leasehand_client::Workflow::new("h1", Step::exec(["true"]))).await.unwrap().run;
    let mut follower = ci.follow(run);
    let error = in_time("the stream to close", async {
        loop {
            if let Err(error) = follower.next().await.unwrap() {
                break error;
            }
        }
    });
    assert!(matches!(error.await, Error::Denied(why) if why.contains("expired")));
    by(&cluster, &profile, "hosts").run().await.exits(4).says("expired");
    cluster.client.change_hosts("h1", HostChange::Resume).await.unwrap();
    assert_eq!(cluster.transcript(run).await.job().state, JobState::Succeeded);
}

#[tokio::test]
async fn the_last_admin_stays_and_a_controllers_directory_replaces_a_lost_one() {
    let cluster = Cluster::start(0).await;
    cluster.cli(["user", "revoke", "admin"]).run().await.exits(2).says("last admin");
    cluster
        .cli(["user", "add", "bob", "--role", "viewer", "--out", &cluster.profile()])
        .run()
        .await
        .exits(2)
        .says("holds the profile of admin");
    let (profile, dir, address) = (cluster.sandbox.path("new"), &cluster.controllers[0].dir, &cluster.addresses[0]);
    let line =
        format!("user add admin --role admin --replace --out {profile} --controller-dir {dir} --controller {address}");
    cluster.sandbox.leasehand(line.split(' ')).run().await.exits(0);
    assert!(by(&cluster, &profile, "audit").run().await.exits(0).stdout.contains("controller"));
    cluster.cli(["hosts"]).run().await.exits(4).says("another key");
}

#[tokio::test]
async fn the_record_has_every_host_and_command_whatever_a_run_calls_itself() {
    let cluster = fleet().await;
    let command = format!("true {}end", "x".repeat(300));
    let text = format!("name: health check\nhosts: web-1\nsteps: [{{hosts: h1, shell: {command}, env: {{A: b}}}}]\n");
    cluster.cli(["apply", &cluster.sandbox.write("w.yaml", text)]).run().await.exits(0);
    assert_eq!(audit(&cluster, &[]).await.last().unwrap()["where"], "web-1; h1");
    let step = &cluster.cli(["show", "last", "--workflow"]).run().await.exits(0).json()["steps"][0];
    assert_eq!((&step["shell"], &step["hosts"], &step["env"]), (&json!(command), &json!("h1"), &json!({"A": "b"})));
}

#[tokio::test]
async fn a_rule_may_send_a_limited_secret_to_the_host_that_its_event_names_and_learns_no_reason() {
    let cluster = fleet().await;
    let ann = add(&cluster, "ann", "--role operator --hosts all").await;
    set_secret(&cluster, &["pw", "--hosts", "role=web", "--users", "ann"]).await.exits(0);
    let step = "{run: [echo, '{{ event.data | tojson }}'], secrets: {PW: pw}}";
    let head = "name: r\nmatch: job/*/*/finished\nwhen: event.data.state == 'failed'";
    let rule = format!("{head}\nworkflow: {{hosts: '{{{{ event.data.host }}}}', steps: [{step}]}}");
    by(&cluster, &ann, &format!("rule add {}", cluster.sandbox.write("r.yaml", rule))).run().await.exits(0);
    cluster.cli(["run", "web-1", "--cwd", "/private", "--", "true"]).run().await.exits(1).says("/private");
    let run = wait_for("the rule's run", async || cluster.client.rule("r").await.ok()?.last_run).await;
    let heard = cluster.transcript(run).await.stdout();
    assert!(heard.contains("failed") && !heard.contains("private"), "{heard}");
}
