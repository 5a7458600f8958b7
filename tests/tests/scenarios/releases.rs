//! Whole releases on real processes: stages across failovers, rollbacks of frozen hosts, and shared budgets.

use std::collections::BTreeSet;
use std::time::Duration;

use leasehand_client::{HostState, RunId};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, GATE, wait_for, wait_until};

/// Each stage notes its start in `log`, and stays until a file of its name exists.
const RELEASE: &str = r#"
name: release
inputs: {version: {type: string, pattern: '[0-9]+(\.[0-9]+)*'}, root: {type: string}}
cwd: "{{ inputs.root }}"
stages:
  - id: build
    hosts: pool=build
    any: true
    steps:
      - run: [sh, stay, build]
      - shell: mkdir dist && head -c 3000000 /dev/urandom >dist/app
      - save: {name: app, src: "{{ inputs.root }}/dist"}
  - id: find
    hosts: db-1
    steps: [{id: ask, shell: 'sh stay find; echo primary=db-2 >>"$LEASEHAND_OUTPUT"'}]
  - id: migrate
    hosts: "{{ steps.ask.outputs.primary }}"
    within: role=db
    steps: [{run: [sh, stay, migrate]}]
  - id: workers
    hosts: role=worker
    steps:
      - run: [sh, stay, workers]
      - sync: {artifact: app, dest: "{{ inputs.root }}/{{ host.name }}/{{ inputs.version }}"}
  - id: web
    needs: [migrate]
    hosts: role=web
    batch: [1, 25%]
    offline: skip
    budget: web
    steps:
      - sync: {artifact: app, dest: "{{ inputs.root }}/{{ host.name }}/{{ inputs.version }}"}
      - {id: switch, run: [sh, stay, web]}
      - {shell: 'test -e "tried-$LEASEHAND_HOST" || ! touch "tried-$LEASEHAND_HOST"', until: 2m, retry_delay: 50ms}
      - {wait: 1s, when: batch.number == 1}
    rescue: [{run: [sh, stay, rescue]}]
    rollback: [{run: [sh, stay, rollback], when: steps.switch.changed}]
"#;

const STAY: &str = r#"echo "$1 $LEASEHAND_HOST" >>log; until [ -e "go-$1" ]; do sleep 0.05; done"#;

async fn apply(cluster: &Cluster, name: &str, text: &str, args: &[&str]) -> RunId {
    let (file, root) = (cluster.sandbox.write(name, text), format!("root={}", cluster.sandbox.work("")));
    let output = cluster.cli(["apply", &file, "--detach", "--input", &root]).args(args).run().await.exits(0);
    output.stdout.trim().parse().unwrap()
}

/// The hosts that have noted this word in `log`, in order.
fn logged(cluster: &Cluster, word: &str) -> Vec<String> {
    let log = cluster.sandbox.read("log");
    log.lines().filter_map(|line| line.strip_prefix(word)?.strip_prefix(' ')).map(str::to_owned).collect()
}

#[tokio::test]
async fn a_release_builds_once_and_migrates_once_though_the_leader_is_killed_in_every_stage() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 3).hosts(0).start().await;
    for (value, key, count) in [("build", "pool", 2), ("db", "role", 2), ("worker", "role", 2), ("web", "role", 4)] {
        for number in 1..=count {
            cluster.add_host(&format!("{value}-{number}"), &[(key, value)]).await;
        }
    }
    cluster.cli(["budget", "set", "web", "--hosts", "role=web", "--max-out", "1"]).run().await.exits(0);
    cluster.sandbox.write("stay", STAY);
    let run = apply(&cluster, "release.yaml", RELEASE, &["--input", "version=1.10"]).await;
    for stage in ["build", "find", "migrate", "workers", "web"] {
        wait_until(stage, || !logged(&cluster, stage).is_empty()).await;
        let leader = cluster.leader().await;
        cluster.controllers[leader].kill();
        // The stage ends while nobody leads.
        cluster.sandbox.write(&format!("go-{stage}"), "");
        cluster.leader().await;
        cluster.controllers[leader].restart();
    }
    cluster.cli(["attach", &run.to_string()]).run().await.exits(0);

    assert_eq!(logged(&cluster, "build").len(), 1);
    assert_eq!(logged(&cluster, "migrate"), ["db-2"]);
    assert_eq!(logged(&cluster, "web"), ["web-1", "web-2", "web-3", "web-4"]);
    let bytes = |path: &str| std::fs::read(cluster.sandbox.work(path)).unwrap();
    for host in ["worker-1", "worker-2", "web-1", "web-2", "web-3", "web-4"] {
        assert!(bytes(&format!("{host}/1.10/app")) == bytes("dist/app"), "{host} has other bytes");
    }
}

const BAD_ROLLOUT: &str = r#"
inputs: {root: {type: string}}
cwd: "{{ inputs.root }}"
hosts: all
batch: 2
steps:
  - id: switch
    shell: |
      echo "switch $LEASEHAND_HOST" >>log
      if [ "$LEASEHAND_HOST" = h6 ]; then GATE; echo "switched h6" >>log; fi
      echo "previous=old-$LEASEHAND_HOST" >>"$LEASEHAND_OUTPUT"
  - shell: test "$LEASEHAND_HOST" != h5
rollback:
  - shell: echo "undo $PREVIOUS" >>log
    env: {PREVIOUS: "{{ steps.switch.outputs.previous }}"}
    when: steps.switch.changed
"#;

#[tokio::test]
async fn a_bad_third_batch_is_rolled_back_last_batch_first_and_a_frozen_host_only_once_its_step_has_ended() {
    let cluster = Cluster::builder().hosts(8).lease(Duration::from_secs(3)).start().await;
    let run = apply(&cluster, "rollout.yaml", &BAD_ROLLOUT.replace("GATE", GATE), &[]).await.to_string();
    wait_until("the third batch", || logged(&cluster, "switch").len() == 6).await;
    cluster.agents[5].freeze().await;
    wait_until("the first host's rollback", || logged(&cluster, "undo") == ["old-h5"]).await;

    // The host is back and has a free slot, but its step is still running.
    cluster.agents[5].thaw();
    cluster.wait_for_host("h6", HostState::Online).await;
    cluster.cli(["run", "h6", "--", "true"]).run().await.exits(0);
    let why = cluster.cli(["why", &run]).run().await.exits(0).stdout;
    assert!(why.contains("lost"), "{why}");
    assert_eq!(logged(&cluster, "undo"), ["old-h5"]);

    cluster.open_gate();
    assert!(!cluster.cli(["attach", &run]).run().await.status.success());
    let undone = logged(&cluster, "undo");
    let batches = Vec::from_iter(undone.chunks(2).map(|batch| BTreeSet::from_iter(batch.iter().map(String::as_str))));
    assert_eq!(batches, [["old-h5", "old-h6"], ["old-h3", "old-h4"], ["old-h1", "old-h2"]].map(BTreeSet::from));
    let log = cluster.sandbox.read("log");
    assert!(log.find("switched h6").unwrap() < log.find("undo old-h6").unwrap(), "{log}");
}

const RESTART: &str = r#"
inputs: {root: {type: string}}
cwd: "{{ inputs.root }}"
budget: fleet
steps:
  - shell: echo "down $LEASEHAND_HOST" >>log; GATE
  - shell: sleep 0.1; echo "up $LEASEHAND_HOST" >>log
"#;

#[tokio::test]
async fn two_rollouts_and_a_dead_host_share_a_budget_of_two() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).hosts(7).start().await;
    cluster.cli(["budget", "set", "fleet", "--hosts", "all", "--max-out", "2"]).run().await.exits(0);
    cluster.agents[6].kill();
    cluster.wait_for_host("h7", HostState::Offline).await;
    let text = RESTART.replace("GATE", GATE);
    let first = apply(&cluster, "restart.yaml", &text, &["--hosts", "h1,h2,h3"]).await.to_string();
    let second = apply(&cluster, "restart.yaml", &text, &["--hosts", "h4,h5,h6"]).await.to_string();
    wait_until("the first host", || logged(&cluster, "down") == ["h1"]).await;

    let leader = cluster.leader().await;
    cluster.controllers[leader].kill();
    // A new leader answers questions before it has looked at each run, and says that such a run waits for its turn.
    let why = wait_for("the new leader to look at the run", async || {
        Some(cluster.cli(["why", &second]).run().await.stdout).filter(|why| why.contains("room in budget"))
    });
    let why = why.await;
    assert!(why.contains(&format!("h1 (run {first} works on it)")) && why.contains("h7 (offline)"), "{why}");

    cluster.open_gate();
    for run in [&first, &second] {
        cluster.cli(["attach", run]).run().await.exits(0);
    }
    let log = cluster.sandbox.read("log");
    let words = Vec::from_iter(log.lines().filter_map(|line| line.split(' ').next()));
    assert_eq!(words, ["down", "up"].repeat(6), "with the dead host, more than two were out:\n{log}");
}
