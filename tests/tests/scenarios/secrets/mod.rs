//! Secrets reach the jobs that may have them, and nothing else.

mod limits;
mod search;

use std::fs;

use leasehand_client::{Error, HostState, JobState, SecretSpec, Step, Workflow};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, Output, PATIENCE};
use serde_json::json;

/// Runs `secret set` with these words, and this on its standard input.
async fn set(cluster: &Cluster, words: &str, value: impl AsRef<[u8]>) -> Output {
    let mut command = cluster.cli(["secret", "set"]).args(words.split(' ')).spawn();
    command.send(value.as_ref());
    command.close_stdin();
    command.wait().await
}

/// Shell text that has a secret as `$S`.
fn using(cluster: &Cluster, name: &str, text: &str) -> Step {
    let mut step = cluster.shell(text);
    step.secrets.insert("S".into(), name.into());
    step
}

/// The bytes that a job gets.
async fn received(cluster: &Cluster, name: &str) -> Vec<u8> {
    let transcript = cluster.execute("h1", using(cluster, name, r#"printf %s "$S" > received"#)).await;
    assert_eq!(transcript.job().state, JobState::Succeeded, "{transcript:?}");
    fs::read(cluster.sandbox.work("received")).unwrap()
}

#[tokio::test]
async fn a_value_arrives_as_it_was_meant_and_a_bad_one_changes_nothing() {
    let cluster = Cluster::start(1).await;
    let largest = "x".repeat(64 << 10);
    let (echoed, too_large) = (format!("{largest}\n"), format!("{largest}x\n"));
    let cases: [(&[u8], &[u8]); 5] = [
        (b"\xef\xbb\xbf p\xe9 $(x) {{ y }} \r\n", b" p\xe9 $(x) {{ y }} "),
        (b"-----BEGIN\nabcd\n-----END\n", b"-----BEGIN\nabcd\n-----END\n"),
        (echoed.as_bytes(), largest.as_bytes()),
        (b"1234", b"1234"),
        (b"hunter2\n", b"hunter2"),
    ];
    for (given, meant) in cases {
        set(&cluster, "db", given).await.exits(0);
        assert_eq!(received(&cluster, "db").await, meant);
    }
    for (value, cause) in
        [("", "empty"), ("\n", "empty"), (" abc \n", "shorter"), ("ab\0cd", "NUL"), (too_large.as_str(), "64")]
    {
        set(&cluster, "db", value).await.exits(2).says(cause);
    }
    assert_eq!(received(&cluster, "db").await, b"hunter2");

    let run = |flags: &str| cluster.cli(["run", "h1", "--shell", "echo $S"]).args(flags.split(' '));
    assert_eq!(run("--secret S=db").run().await.exits(0).stdout, "h1: ***\n");
    run("--secret S=db --env S=x").run().await.exits(2).says("both");
    run("--secret LEASEHAND_RUN=db").run().await.exits(2).says("Leasehand's own");
    cluster.client.set_secret("large", &largest, SecretSpec::default()).await.unwrap();
    let mut step = Step::exec(["true"]);
    step.secrets = (0..5).map(|number| (format!("S{number}"), "large".into())).collect();
    let refused = cluster.client.submit(Workflow::new("h1", step)).await;
    assert!(matches!(&refused, Err(Error::Invalid(why)) if why.contains("together")), "{refused:?}");

    cluster.cli(["secret", "remove", "db"]).run().await.exits(0);
    cluster.cli(["secret", "remove", "db"]).run().await.exits(2).says("no secret");
    run("--secret S=db").run().await.exits(2).says("no secret \"db\"");
    let events = cluster.events("secret/db/*").await;
    assert_eq!(
        Vec::from_iter(events.iter().map(|event| &event.tag[10..])),
        ["set", "set", "set", "set", "set", "removed"]
    );
}

#[tokio::test]
async fn a_terminal_does_not_show_the_value_and_gets_its_echo_back() {
    let cluster = Cluster::start(1).await;
    let long = "y".repeat(5_000);
    let typed = format!("wrong\x15hunter\u{e9}\x7f2{long}\r");
    for (keys, code) in [(typed.as_str(), 0), ("hunter3\rsecond hunter\r", 2), ("hunter4\x03", 2)] {
        let then_modes = ["sh", "-c", r#""$@"; code=$?; stty -a; exit $code"#, "sh"];
        let mut command = cluster.cli(["secret", "set", "db"]).through(then_modes).on_terminal().spawn();
        command.wait_to_print("Value of db: ").await;
        command.send(keys.as_bytes());
        let screen = command.wait().await.exits(code).stdout;
        assert!(!screen.contains("hunter") && screen.split_whitespace().any(|mode| mode == "echo"), "{screen}");
    }
    assert_eq!(received(&cluster, "db").await, format!("hunter2{long}").as_bytes());
}

#[tokio::test]
async fn a_workflow_has_secrets_for_all_steps_or_one_and_none_leaves_through_outputs_or_errors() {
    let cluster = Cluster::start(1).await;
    set(&cluster, "db", "pass=word\n").await.exits(0);
    set(&cluster, "key", "first line\nsecond line\n").await.exits(0);
    let (source, copy) = (cluster.sandbox.write("file", "pass=word"), cluster.sandbox.work("copy"));
    let steps = r#"
  - id: both
    secrets: {KEY: key}
    shell: |
      printf 'url=db:%s@h\n%s\n' "$DB" "$DB" > "$LEASEHAND_OUTPUT"
      printf %s "$KEY" | sed 's/^/> /' >&2
      printf '%s and pass=' "$DB"
  - {env: {DB: plain, URL: "{{ steps.both.outputs.url }}"}, shell: 'echo $DB $URL "$KEY".'}
  - {secrets: {DB: db}, run: [/absent/pass=word]}
"#;
    let text = format!("hosts: h1\nsecrets: {{DB: db}}\nsteps:\n  - sync: {{src: {source}, dest: {copy}}}{steps}");
    let run = cluster.cli(["apply", &cluster.sandbox.write("w.yaml", text), "--json"]).run().await.exits(1).json();
    let jobs = &run["jobs"];
    assert_eq!(cluster.sandbox.read("copy"), "pass=word");
    assert_eq!((&jobs[1]["stdout"], &jobs[1]["stderr"]), (&json!("*** and pass="), &json!("> ***\n> ***\n")));
    assert_eq!(jobs[2]["stdout"], "plain db:***@h .\n");
    assert_eq!(jobs[3]["reason"], "the program \"/absent/***\" was not found");
    let (_, jobs) = cluster.client.run_with_jobs("last").await.unwrap();
    let outputs = &jobs[1].attempts[0].result.as_ref().unwrap().outputs;
    assert_eq!(json!(outputs), json!({"url": "db:***@h"}));

    for (step, cause) in [
        ("{run: [id], secrets: [db]}", "pairs"),
        ("{run: [id], secrets: {DB: '{{ host.name }}'}}", "never a template"),
        ("{run: [id], secrets: {DB: db}, env: {DB: x}}", "both"),
        ("{sync: {src: file, dest: /absent}, secrets: {DB: db}}", "takes no secrets"),
    ] {
        let file = cluster.sandbox.write("bad.yaml", format!("hosts: h1\nsteps:\n  - {step}\n"));
        cluster.cli(["apply", &file]).run().await.exits(2).says("bad.yaml:3").says(cause);
    }
}

#[tokio::test]
async fn a_restore_brings_a_secret_back_with_its_limits() {
    let mut cluster = Cluster::start(1).await;
    set(&cluster, "db --hosts h1", "hunter2").await.exits(0);
    let (backup, before) = (cluster.sandbox.path("backup"), cluster.client.secrets().await.unwrap());
    cluster.cli(["backup", &backup]).run().await.exits(0);
    cluster.controllers[0].stop().await;
    fs::remove_file(format!("{}/store.redb", cluster.controllers[0].dir)).unwrap();
    cluster.sandbox.leasehand(["restore", &backup, "--dir", &cluster.controllers[0].dir]).run().await.exits(0);
    cluster.controllers[0].restart();
    cluster.wait_for_host("h1", HostState::Online).await;
    assert_eq!(cluster.client.secrets().await.unwrap(), before);
    assert_eq!(received(&cluster, "db").await, b"hunter2");
}

#[tokio::test]
async fn under_another_cluster_key_a_job_fails_until_its_secret_is_set_again() {
    let mut cluster = Cluster::start(1).await;
    set(&cluster, "db --hosts h1", "hunter2").await.exits(0);
    cluster.controllers[0].stop().await;
    fs::write(format!("{}/cluster.key", cluster.controllers[0].dir), "ab".repeat(32)).unwrap();
    cluster.controllers[0].restart();
    cluster.leader().await;

    assert!(cluster.cli(["secret", "list"]).run().await.exits(0).stdout.contains("unreadable"));
    let mut workflow = Workflow::new("h1", using(&cluster, "db", "echo ran > mark"));
    workflow.wait_online = PATIENCE;
    let failed = cluster.transcript(cluster.client.submit(workflow).await.unwrap().run).await;
    assert!(failed.job().state == JobState::Failed && failed.job().reason.contains("cannot decrypt secret db"));
    assert_eq!(cluster.sandbox.read("mark"), "");
    set(&cluster, "db", "hunter3").await.exits(0);
    assert_eq!(received(&cluster, "db").await, b"hunter3");
    assert!(!cluster.client.secrets().await.unwrap()[0].unreadable);
}

#[tokio::test]
async fn a_follower_passes_secrets_both_ways_and_has_them_once_it_leads() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).hosts(0).start().await;
    let leader = cluster.leader().await;
    let follower = cluster.addresses[1 - leader].clone();
    let agent =
        cluster.agent("h1", &cluster.token(&[]).await).without("--controller").args(["--controller", &follower]);
    cluster.start_agent("h1", agent).await;
    let through_follower = cluster.connect(&[follower]).await;
    assert_eq!(through_follower.set_secret("db", "hunter2\n", SecretSpec::default()).await.unwrap().set_by, "admin");
    assert_eq!(received(&cluster, "db").await, b"hunter2\n");
    cluster.controllers[leader].stop().await;
    cluster.leader().await;
    assert_eq!(received(&cluster, "db").await, b"hunter2\n");
}
