//! What an approver is shown.

use leasehand_client::RunState;
use leasehand_tests::harness::Cluster;

use super::approver;
use crate::runbooks::define;
use crate::users::by;

const RELEASE: &str = r#"
name: release
approve: {by: [group/sre]}
workflow:
  hosts: all
  inputs: {note: {type: string}}
  steps:
    - {id: say, run: [echo, "{{ inputs.note }}"], env: {MODE: "a\u202eb\nhosts: none"}, stdin: piped-text}
    - {id: install, script: install.sh}
    - {id: copy, sync: {src: site, dest: WORK/deployed}}
    - {id: long, shell: "true LONG the-very-end\r\e[2Khidden"}
"#;
/// That of `one\n`.
const DIGEST: &str = "2c8b08da5ce60398e1f19af0e5dccc744df274b826abe585eaba68c525434806";

#[tokio::test]
async fn an_approver_sees_all_of_the_work_as_inert_text_and_what_differs_from_the_last_time() {
    let cluster = Cluster::start(2).await;
    let sam = approver(&cluster, "sam").await;
    std::fs::create_dir(cluster.sandbox.work("site")).unwrap();
    let start = async |content: &str, note: &str, hosts: &str| {
        // The script is too large to be in the workflow, and is not UTF-8.
        let padding = "# padding\n".repeat(2_000);
        cluster.sandbox.write("install.sh", [padding.as_bytes(), b"# \xff\x1b[1A\n: ", content.as_bytes()].concat());
        cluster.sandbox.write("site/app.conf", content);
        cluster.sandbox.write("site/x\nhosts: none", "");
        define(&cluster, "runbook", &RELEASE.replace("LONG", &"x".repeat(5_000))).await;
        let line = ["start", "release", "--detach", "--hosts", hosts, "--input", &format!("note={note}")];
        cluster.cli(line).run().await.exits(0).stdout.trim().to_owned()
    };
    let first = start("one\n", "two words", "h1").await;
    let refused = by(&cluster, &sam, &format!("approve {first}")).run().await.exits(2).says("no terminal").stdout;
    let expected = [
        "by admin",
        "release, version 1",
        "runbook `release` by group/sre",
        "usually root",
        r#"note: "two words""#,
        r#"MODE: "a\u{202e}b\nhosts: none""#,
        "piped-text",
        r"| # \xff\x1b[1A",
        "| : one",
        &format!("4 {DIGEST} app.conf"),
        &format!(r"{} the-very-end\r\x1b[2Khidden", "x".repeat(5_000)),
        "no earlier approved run",
    ];
    for text in expected {
        assert!(refused.contains(text), "expected {text:?} in {}", refused.replace("    | # padding\n", ""));
    }
    assert!(!refused.contains(['\x1b', '\r', '\u{202e}']));
    assert_eq!(Vec::from_iter(refused.lines().filter(|line| line.trim().starts_with("hosts: none"))), [""; 0]);
    by(&cluster, &sam, &format!("approve {first} --show --max-size 1KiB")).run().await.exits(0).says("too large");
    by(&cluster, &sam, &format!("approve {first} --yes --file absent")).run().await.exits(2).says("no file absent");
    for (answer, code) in [("n\n", 2), ("y\n", 0)] {
        assert_eq!(cluster.client.run(&first).await.unwrap().state, RunState::Pending);
        let mut asking = by(&cluster, &sam, &format!("approve {first}")).on_terminal().spawn();
        asking.wait_to_print("of admin, on 1 host? [y/N]").await;
        asking.send(answer.as_bytes());
        asking.wait().await.exits(code);
    }
    cluster.cli(["attach", &first]).run().await.exits(0);

    let second = start("two\n", "plain", "h2").await;
    let shown = by(&cluster, &sam, &format!("approve {second} --show --file app.conf")).run().await.exits(0).stdout;
    assert!(shown.contains("step say: echo plain"));
    let changes = shown.split_once(&format!("compared with run {first}")).unwrap().1;
    for text in [r#"+ note: "plain""#, "- h1\n  + h2", "-   | : one", "+   | : two", "-   | one", "+   | two", DIGEST] {
        assert!(changes.contains(text), "expected {text:?} in {changes}");
    }
    assert!(changes.matches("padding").count() < 5, "{changes}");
}

#[tokio::test]
async fn a_review_has_the_mode_that_a_sync_gives_and_the_hosts_that_a_step_names() {
    let cluster = Cluster::start(2).await;
    let sam = approver(&cluster, "sam").await;
    cluster.sandbox.write("tool", "one\n");
    let steps = "[{sync: {src: tool, dest: WORK/copy, mode: '4755'}}, {run: ['true'], hosts: h2}]";
    let workflow = format!("{{hosts: h1, steps: {steps}}}");
    define(&cluster, "runbook", &format!("{{name: r, workflow: {workflow}}}")).await;
    define(&cluster, "policy", "{name: prod, hosts: h1, approve: {by: [group/sre]}}").await;
    cluster.cli(["start", "r", "--plan"]).run().await.exits(0).says("for 1 host, and 1 more that steps name");
    let run = cluster.cli(["start", "r", "--detach"]).run().await.exits(0).stdout;
    let shown = by(&cluster, &sam, &format!("approve {} --show", run.trim())).run().await.exits(0).stdout;
    assert!(shown.contains(&format!("4755 {:>10} {DIGEST}", 4)) && shown.contains("also on:    h2\n"), "{shown}");
}
