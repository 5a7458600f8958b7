//! What `--plan`, a followed run, `show` and `logs` print of stages.

use leasehand_tests::harness::{Cluster, GATE};
use serde_json::json;

use super::{admin, apply, detach, each, rows, shown};

const RELEASE: &str = r#"
cwd: WORK
stages:
  - id: build
    hosts: all
    any: true
    steps: [{id: make, shell: 'echo version=1.4 >> "$LEASEHAND_OUTPUT"'}]
  - id: workers
    hosts: h1
    steps: [{id: work, shell: 'GATE'}]
  - id: web
    needs: [build]
    hosts: all
    batch: [1, 2]
    steps:
      - {id: install, shell: 'echo installed'}
      - {id: announce, hosts: h1, run: ['true']}
      - {id: soak, wait: 10ms}
      - {id: probe, shell: 'test $LEASEHAND_HOST != h2', ignore_errors: true}
"#;

fn release() -> String {
    RELEASE.replace("GATE", GATE)
}

#[tokio::test]
async fn a_plan_gives_the_stages_and_how_often_each_step_runs() {
    let cluster = Cluster::start(3).await;
    admin(&cluster, "host drain h3").run().await.exits(0);
    let plan = apply(&cluster, &release()).args(["--plan"]);
    let text = plan.run().await.exits(0).stdout;
    for expected in [
        "stage build (starts at once)\n  on one of h1, h2, h3\n",
        "stage web (needs build)\n  batch 1 of 2 (1 host): h1\n  batch 2 of 2 (2 hosts): h2, h3\n",
        "installed\n    runs 3 times\n",
        "true\n    runs 2 times: AGAIN FOR EACH of the 2 batches\n",
        "draining now: h3\n",
    ] {
        assert!(text.contains(expected), "expected {expected:?} in\n{text}");
    }
    let plan = plan.args(["--json"]).run().await.exits(0).json();
    assert_eq!((each(&plan["stages"], "id"), &plan["draining"]), (vec!["build", "workers", "web"], &json!(["h3"])));
    assert_eq!([&plan["steps"][0]["jobs"], &plan["steps"][3]["per_batch"]], [&json!(1), &json!(true)]);
}

#[tokio::test]
async fn a_terminal_draws_the_stages_and_show_folds_the_jobs() {
    let cluster = Cluster::start(3).await;
    let follower = apply(&cluster, &release()).env("NO_COLOR", "1").on_terminal().spawn();
    for drawn in ["* build      succeeded", "|-* workers  running [0/1] step work", "`-* web      succeeded"] {
        follower.wait_to_print(drawn).await;
    }
    cluster.open_gate();
    follower.wait().await.exits(0);
    let replay = admin(&cluster, "attach last").run().await.exits(0);
    let replay = replay.says("stage web started on 3 hosts, in 2 batches").says("stage workers succeeded in ");
    let replay = replay.says("h2 probe failed: exit code 1 (ignored)").says(" succeeded, 1 ignored\n");
    assert!(!replay.stderr.contains("--resume"), "{replay:?}");

    let run = shown(&cluster, "last").await;
    assert_eq!((each(&run["stages"], "state"), &run["stages"][2]["needs"]), (vec!["succeeded"; 3], &json!(["build"])));
    assert_eq!(run["stages"][2]["jobs"], json!({"succeeded": 9, "failed": 1}));
    let table = admin(&cluster, "show last").run().await.exits(0).stdout;
    assert_eq!(rows(&table, "install").iter().map(|row| &row[..2]).collect::<Vec<_>>(), [["h1,h2,h3", "web"]]);
    assert_eq!((rows(&table, "announce").len(), rows(&table, "soak")[0][0]), (2, "-"), "{table}");
    assert!(rows(&table, "make")[0].contains(&"version=1.4") && rows(&table, "(ignored)")[0][0] == "h2", "{table}");
    assert_eq!(rows(&admin(&cluster, "show last --no-fold").run().await.stdout, "install").len(), 3);
    admin(&cluster, "show last --failed").run().await.exits(0).says("no such job");
    let of_host = admin(&cluster, "show last --host h2 --json").run().await.exits(0).json();
    let of_web = of_host["jobs"].as_array().unwrap().iter().filter(|job| job["stage"] == "web");
    assert_eq!(Vec::from_iter(of_web.map(|job| &job["ignored"])), [false, true]);
    let groups = admin(&cluster, "show last --group").run().await.exits(0).stdout;
    assert!(groups.contains("exit code 1, ignored) ==") && !groups.contains("soak"), "{groups}");
    assert_eq!(admin(&cluster, "logs last --step install").run().await.exits(0).sorted_lines().len(), 3);
}

#[tokio::test]
async fn only_the_last_try_of_an_until_is_printed() {
    let cluster = Cluster::start(1).await;
    let file = "hosts: h1\nsteps: [{id: health, until: 1m, retry_delay: 10ms, \
                shell: 'echo try $LEASEHAND_ATTEMPT; test $LEASEHAND_ATTEMPT = 6'}]";
    let passed = apply(&cluster, file).run().await.exits(0);
    assert_eq!((&*passed.stdout, passed.stderr.contains("attempt")), ("h1 health: try 6\n", false), "{passed:?}");

    let file = "hosts: h1\nsteps: [{id: health, until: 1h, retry_delay: 10m, shell: 'echo refused; exit 7'}]";
    let follower = apply(&cluster, file).spawn();
    follower.wait_to_print("step health is repeated").await;
    assert_eq!(follower.stdout(), "");
    admin(&cluster, "cancel last").run().await.exits(0);
    assert_eq!(follower.wait().await.exits(1).stdout, "h1 health: refused\n");
}

#[tokio::test]
async fn a_wait_says_what_it_waits_for_and_logs_follow_into_the_rollback() {
    let cluster = Cluster::start(1).await;
    let file = "
stages:
  - id: deploy
    hosts: h1
    steps: [{id: switch, run: [echo, new]}, {id: verdict, wait: {event: canary/ok, timeout: 1h}}, {id: check, run: ['false']}]
    rollback: [{id: back, run: [echo, old]}]";
    let run = detach(apply(&cluster, file)).await;
    let (follower, logs) = (cluster.cli(["attach", &run]).spawn(), cluster.cli(["logs", &run, "--follow"]).spawn());
    follower.wait_to_print("canary/ok").await;
    logs.wait_to_print("new").await;
    let why = admin(&cluster, "why last --json").run().await.exits(0).json();
    assert!(why["waits"].as_array().unwrap().iter().any(|wait| wait["chain"][0]["kind"] == "event"), "{why}");
    admin(&cluster, "emit canary/ok").run().await.exits(0);
    follower.wait().await.exits(1).says("stage deploy failed");
    assert_eq!(logs.wait().await.exits(0).stdout, "h1 switch: new\nh1 back: old\n");
    assert_eq!(
        each(&admin(&cluster, "show last --failed --json").run().await.exits(0).json()["jobs"], "step"),
        ["check"]
    );
}

#[tokio::test]
async fn a_stage_that_fails_with_no_failed_job_fails_the_command_and_says_why() {
    let cluster = Cluster::start(2).await;
    let file = r#"
stages:
  - {id: find, hosts: h1, steps: [{id: ask, shell: 'echo primary=h2 >> "$LEASEHAND_OUTPUT"'}]}
  - {id: migrate, hosts: "{{ steps.ask.outputs.primary }}", within: h1, steps: [{run: ['true']}]}"#;
    let plan = apply(&cluster, file).args(["--plan"]).run().await.exits(0).stdout;
    assert!(plan.contains("chooses among h1"), "{plan}");
    let failed =
        apply(&cluster, file).args(["--json"]).run().await.exits(1).says("stage migrate failed").says("h2").json();
    assert_eq!(
        (each(&failed["stages"], "state"), &failed["counts"]["failed"]),
        (vec!["succeeded", "failed"], &json!(null))
    );
}

#[tokio::test]
async fn a_staged_schedule_is_listed_with_the_targets_of_its_stages() {
    let cluster = Cluster::start(2).await;
    let file = "{name: nightly, every: 1h, workflow: {stages: [{hosts: h1, steps: [{run: ['true']}]}, \
                {hosts: h2, steps: [{run: ['true']}]}]}}";
    cluster.cli(["schedule", "add", &cluster.sandbox.write("schedule.yaml", file)]).run().await.exits(0);
    assert_eq!(each(&admin(&cluster, "schedule list --json").run().await.exits(0).json(), "target"), ["h1,h2"]);
}
