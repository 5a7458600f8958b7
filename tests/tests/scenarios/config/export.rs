//! What `config export` writes applies as no change.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::time::Duration;

use leasehand_client::{Action, Content, FileSync, Rule, Schedule, SourceOptions, Stage, Step, Workflow};
use leasehand_tests::harness::Cluster;

use super::{Prints, assert_no_changes, check_out, run, write};

/// Every kind of step, and every way of naming a local file.
const RELEASE: &str = r#"
name: "release {{ inputs.version }}"
hosts: h1
run_lock: release
run_timeout: 90m
not_during: ["Mon-Fri 04:00-07:00 Europe/Berlin"]
inputs:
  version: {type: string, default: "1.10", pattern: '[0-9.]+', description: "what to ship: a tag"}
  port: {default: 80, min: 1, max: 65535, type: number}
  mode: {choices: [fast, "no", 3], default: fast}
  where: {type: host, within: all, required: false}
  zones: [eu, "007", 2, {a: null}]
  note: {required: false}
env: {MODE: "{{ inputs.mode }}", EMPTY: ""}
stages:
  - id: build
    any: true
    steps:
      - {script: [big.sh, "--port={{ inputs.port }}"], stdin: {file: binary}, lock: ["repo:3"], max_output: 1500B}
      - save: {name: app, src: dist, exclude: ["*.o"]}
      - {use: common.yaml, id: base, inputs: {greeting: "{{ '{{' }} hello", from: "{{ inputs.version }}"}}
  - needs: [build]
    batch: 1,50%
    offline: skip
    steps:
      - approve: {by: [group/sre], timeout: 2h}
      - sync: {artifact: app, dest: /srv/app}
      - sync: {src: site, dest: /srv/site, delete: true, exclude: [cache/], owner: www, mode: "0640"}
      - {sync: {src: "conf/{{ item.name }}", dest: /etc/, template: true}, loop: [{name: a.conf}, {name: "b c.conf"}]}
      - {script: "{{ item }}.sh", loop: [big, small], retries: 2, retry_delay: 0s}
      - {run: [echo, "{{ item }}"], loop: ["{{ '{{' }} x", 1.5, true], until: 2m}
      - {run: [echo], loop: []}
      - wait: 5m
      - wait: {event: lb/ready, from: [users], timeout: 1h}
      - reboot: {command: [kexec, -e], timeout: 20m}
    rescue: [{shell: "set -e\n  journalctl\n\n", stdin: ""}]
    rollback: [{reboot: true}]
always: [{run: [logger, done], ignore_errors: true}]
"#;

/// Texts that YAML or the template language could take for something else.
const AWKWARD: [&str; 24] = [
    "",
    " ",
    "no",
    "~",
    "null",
    "0644",
    "1e3",
    "1.10",
    "- a",
    "a: b",
    "a #b",
    "*x",
    "!x",
    "[a, b]",
    "<<",
    "'\"\\",
    "\ta\n",
    " a\n b",
    "a\r\nb\n\n",
    "\u{1b}[2J\u{85}\u{2028}\u{feff}",
    "{{ .Names }}",
    "{% raw %}{# {{{",
    "---\n...",
    "é😀",
];

fn schedule(name: &str, workflow: Workflow) -> Schedule {
    let mut schedule = Schedule::default();
    (schedule.name, schedule.every, schedule.workflow) = (name.into(), Some(Duration::from_secs(86_400)), workflow);
    schedule
}

fn write_release(cluster: &Cluster) {
    let sandbox = &cluster.sandbox;
    let common =
        "inputs: {greeting: {}, from: {}}\nsteps: [{run: [echo, '{{ inputs.greeting }} {{ inputs.from }}']}]\n";
    write(sandbox, "release.yaml", RELEASE);
    write(sandbox, "common.yaml", common);
    write(sandbox, "big.sh", "# padding\n".repeat(3_000));
    write(sandbox, "small.sh", "echo {{ no template }}\r\n");
    write(sandbox, "binary", [0xff, 0, 0xfe]);
    write(sandbox, "conf/a.conf", "port={{ inputs.port }}\n");
    write(sandbox, "conf/b c.conf", "");
    write(sandbox, "site/assets/large", Vec::from_iter((0..300_000).map(|number: u32| number as u8)));
    write(sandbox, "site/run", "#!/bin/sh\n");
    write(sandbox, "site/cache/left-out", "");
    fs::create_dir(sandbox.work("site/empty")).unwrap();
    fs::set_permissions(sandbox.work("site/run"), Permissions::from_mode(0o750)).unwrap();
    symlink("../../elsewhere", sandbox.work("site/link")).unwrap();
    write(sandbox, "runbook.yaml", "name: release\napprove: {by: [group/sre], count: 2}\nworkflow: release.yaml\n");
    let values = "inputs: {version: '2.0', port: 8080, note: null}\nworkflow: release.yaml\n";
    write(sandbox, "schedule.yaml", format!("name: .release\ncron: 0 3 */2 * Mon\ntimeout: none\n{values}"));
    let rule = "name: disks\nmatch: disk/**\nfrom: [all, users]\nwhen: event.data.used > 90\nrate: 10/1m\nworkflow:\n  \
                hosts: '{{ event.data.host }}'\n  wait_online: 0s\n  steps: [{run: [df, '{{ item }}'], loop: event.data.disks}]";
    write(sandbox, "rule.yaml", rule);
}

async fn add_through_the_sdk(cluster: &Cluster) {
    let client = &cluster.client;
    for (index, text) in AWKWARD.into_iter().enumerate() {
        let mut step = Step::exec(["printf", "[%s]", text]);
        step.env.insert(if text.is_empty() { "A" } else { text }.into(), text.into());
        step.stdin = Some(Content::Inline(text.into()));
        client.put_schedule(schedule(&format!("text-{index}"), Workflow::new("h1", step))).await.unwrap();
    }
    let (mut options, mut sync, mut stage) = (SourceOptions::default(), FileSync::default(), Stage::default());
    options.excludes = vec!["cache/".into()];
    sync.sources = vec![client.source(cluster.sandbox.work("site"), &options).await.unwrap()];
    sync.dest = "/srv/{{ event.data.site }}".into();
    stage.steps = vec![Step::default(), Step::exec(["cat"])];
    stage.steps[0].action = Action::Sync(sync);
    stage.steps[1].stdin = Some(client.content("{{ large }}".repeat(2_000)).await.unwrap());
    stage.steps[1].items = vec![r#"{ "a": "{{ b }}" }"#.into()];
    let mut rule = Rule::default();
    (rule.name, rule.tag, rule.workflow.hosts) = ("sdk".into(), "never".into(), "h1".into());
    (rule.workflow.stages, rule.workflow.wait_online) = (vec![stage], Duration::from_secs(60));
    client.put_rule(rule).await.unwrap();
}

#[tokio::test]
async fn what_export_writes_applies_as_no_change_and_makes_the_same_in_another_cluster() {
    let cluster = Cluster::start(1).await;
    check_out(&cluster.sandbox, "fleet");
    write_release(&cluster);
    for line in ["config apply fleet", "runbook add runbook.yaml", "schedule add schedule.yaml", "rule add rule.yaml"] {
        run(&cluster, line).await.exits(0);
    }
    add_through_the_sdk(&cluster).await;
    run(&cluster, "config export out").await.exits(0).prints("wrote 34 definitions");
    run(&cluster, "validate out").await.exits(0).prints("checked 34 files");
    run(&cluster, "config apply out --prune").await.exits(0).prints("no changes; 34 unchanged");
    let readable = cluster.sandbox.read("out/runbooks/release.yaml");
    assert!(readable.starts_with("name: release\n") && readable.contains("- run: [logger, done]\n"), "{readable}");
    assert!(cluster.sandbox.read("out/rules/sdk.yaml").contains("/srv/{{ event.data.site }}"));

    let (other, dir) = (Cluster::start(1).await, cluster.sandbox.work("out"));
    run(&other, &format!("config apply {dir}")).await.exits(0).prints("34 added");
    assert_no_changes(&other, &dir).await;
    let [here, there] = [&cluster, &other].map(async |it| it.client.runbook("release").await.unwrap().runbook.workflow);
    assert_eq!(here.await, there.await);
    run(&other, "policy remove prod").await.exits(0);
    run(&other, "schedule run text-21").await.exits(0).prints("[{% raw %}{# {{{]");
}

#[tokio::test]
async fn export_names_what_no_file_can_say_and_replaces_files_only_when_told_to() {
    let cluster = Cluster::start(1).await;
    let sandbox = &cluster.sandbox;
    let plain = Workflow::new("h1", Step::exec(["id"]));
    let (mut delayed, mut spaced) = (plain.clone(), plain.clone());
    delayed.delay = Duration::from_secs(5);
    spaced.steps[0].cwd = "/srv/trailing ".into();
    for (name, workflow) in [("plain", plain), ("delayed", delayed), ("spaced", spaced)] {
        cluster.client.put_schedule(schedule(name, workflow)).await.unwrap();
    }
    fs::set_permissions(sandbox.write("su", "x"), Permissions::from_mode(0o4755)).unwrap();
    sandbox.write("su.yaml", "name: su\nevery: 1d\nworkflow: {hosts: h1, steps: [sync: {src: su, dest: su2}]}\n");
    run(&cluster, "schedule add su.yaml").await.exits(0);
    write(sandbox, "out/README.md", "ours");
    let partial = run(&cluster, "config export out").await.exits(1).says("schedule delayed: it has `delay`");
    partial.says("cwd: \"/srv/trailing \"").says("set-id").prints("wrote 1 definition to out, and left out 3");
    assert_eq!(fs::read_dir(sandbox.work("out/schedules")).unwrap().count(), 1);

    write(sandbox, "out/rules/mine.yaml", "");
    run(&cluster, "config export out").await.exits(2).says("exists already");
    run(&cluster, "config export out --prune").await.exits(2).says("nothing was changed");
    assert!(Path::new(&sandbox.work("out/rules/mine.yaml")).exists());
    for name in ["delayed", "spaced", "su"] {
        run(&cluster, &format!("schedule remove {name}")).await.exits(0);
    }
    run(&cluster, "config export out --prune").await.exits(0);
    assert_no_changes(&cluster, "out").await;
    assert_eq!(
        (sandbox.read("out/README.md").as_str(), fs::read_dir(sandbox.work("out")).unwrap().count()),
        ("ours", 8)
    );

    fs::create_dir(sandbox.work("linked")).unwrap();
    symlink("../out/rules", sandbox.work("linked/schedules")).unwrap();
    run(&cluster, "config export linked --prune").await.exits(2).says("is a link");
}

#[tokio::test]
async fn an_export_names_what_git_would_not_keep() {
    let cluster = Cluster::start(1).await;
    check_out(&cluster.sandbox, "fleet");
    fs::create_dir(cluster.sandbox.work("fleet/rules/site/uploads")).unwrap();
    write(&cluster.sandbox, "fleet/rules/site/.gitignore", "*.log\n");
    fs::set_permissions(cluster.sandbox.work("fleet/rules/app.yaml"), Permissions::from_mode(0o600)).unwrap();
    run(&cluster, "config apply fleet").await.exits(0);
    let exported = run(&cluster, "config export copy").await.exits(0);
    exported.says("app.yaml (mode 0600)").says("uploads (empty)").says(".gitignore governs");
}
