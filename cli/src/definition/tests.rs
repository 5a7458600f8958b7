//! Checks both forms of the display against whole workflows.

use std::time::Duration;

use leasehand_client::files::{Overrides, read_workflow};
use leasehand_client::{Action, Content, Fetch, FileSync, Lock, Script, Source, Step, Upload, Workflow};
use leasehand_model::Login;
use serde_json::{Value, json};

use super::{describe, text};
use crate::console::scrub;

fn as_json(workflow: Workflow) -> Value {
    describe::workflow(workflow).into_json()
}

fn as_text(workflow: Workflow) -> Vec<String> {
    text::lines(&describe::workflow(workflow))
}

fn step_of(action: Action) -> Step {
    let mut step = Step::default();
    step.action = action;
    step
}

/// A batched workflow with a sync, a looped script and a clean-up step.
fn release() -> Workflow {
    let mut source = Source::default();
    source.tree = Upload::new("ab12".into(), 90);
    source.templates.insert("app.conf".into(), "port={{ inputs.port }}\n".into());
    let mut sync = FileSync::default();
    sync.sources = vec![source];
    sync.dest = "/etc/app".into();
    sync.owner = "app".into();
    sync.mode = Some(0o640);

    let mut script = Script::default();
    script.per_item =
        vec![Content::Inline("set -e\nmigrate\n".into()), Content::Uploaded(Upload::new("cd34".into(), 20_000))];
    let mut looped = step_of(Action::Script(script));
    looped.id = "migrate".into();
    looped.items = vec![r#""eu""#.into(), "2".into()];
    looped.secrets.insert("PASSWORD".into(), "db".into());
    looped.locks = vec![Lock::new("db", 1), Lock::new("repo", 3)];
    looped.max_output = Some(4 << 20);
    looped.retries = 2;
    looped.retry_delay = Some(Duration::ZERO);

    let mut workflow = Workflow::new("role=web", step_of(Action::Sync(sync)));
    workflow.steps.push(looped);
    workflow.always.push(Step::exec(["logger", "all done"]));
    workflow.batch = "1,25%".into();
    workflow.run_lock = "release".into();
    workflow.timeout = Some(Duration::from_secs(5400));
    workflow.inputs.insert("port".into(), "80".into());
    workflow
}

#[test]
fn the_text_reads_like_a_workflow_file() {
    let expected = r#"hosts: role=web
batch: 1,25%
run_lock: release
run_timeout: 1h30m
inputs:
  port: 80
steps:
  - sync:
      dest: /etc/app
      delete: false
      manifests: [ab12]
      owner: app
      mode: 0640
      templates:
        - app.conf: |
            port={{ inputs.port }}
  - id: migrate
    script:
      per_item:
        - |
          set -e
          migrate
        - sha256: cd34
          size: 20000B
    loop: ["eu", 2]
    secrets:
      PASSWORD: db
    lock: [db, repo:3]
    max_output: 4MiB
    retries: 2
    retry_delay: 0s
always:
  - run: [logger, "all done"]"#;
    assert_eq!(as_text(release()).join("\n"), expected);
}

#[test]
fn the_json_has_every_setting_that_is_given() {
    let sync = json!({
        "dest": "/etc/app", "delete": false, "manifests": ["ab12"], "owner": "app", "mode": "0640",
        "templates": [{"app.conf": "port={{ inputs.port }}\n"}],
    });
    let looped = json!({
        "id": "migrate",
        "script": {"content": "", "args": [], "per_item": ["set -e\nmigrate\n", {"sha256": "cd34", "size": 20_000}]},
        "loop": ["eu", 2], "secrets": {"PASSWORD": "db"}, "lock": ["db", "repo:3"], "max_output": 4 << 20,
        "retries": 2, "retry_delay_ms": 0,
    });
    let expected = json!({
        "hosts": "role=web", "batch": "1,25%", "run_lock": "release", "run_timeout_ms": 5_400_000,
        "inputs": {"port": 80}, "steps": [{"sync": sync}, looped], "always": [{"run": ["logger", "all done"]}],
    });
    assert_eq!(as_json(release()), expected);
}

#[test]
fn stages_are_shown_as_their_file_has_them() {
    let stages = r#"stages:
  - id: build
    hosts: pool=build
    any: true
    steps:
      - save:
          name: app
          src: dist
  - id: web
    needs: []
    hosts: role=web
    batch: 1,25%
    offline: skip
    budget: web
    steps:
      - run: [check]
        until: 2m
        ignore_errors: true
      - wait: 5m
      - wait:
          event: lb/ready
          from: [users]
          timeout: 1h
    rescue:
      - run: [logs]
    rollback:
      - run: [undo]"#;
    let workflow = read_workflow(stages.as_bytes(), &Overrides::default().hosts("env=test")).unwrap().preview();
    assert_eq!(as_text(workflow.clone()).join("\n"), format!("limit: env=test\ntemplates: true\n{stages}"));
    let web = &as_json(workflow)["stages"][1];
    assert_eq!((&web["needs"], &web["steps"][1]), (&json!([]), &json!({"wait_ms": 300_000})));
}

#[test]
fn an_action_without_settings_has_only_the_keys_that_json_promises() {
    let login = Login { controller: "10.0.0.1:7000".into(), ticket: 7, ..Login::default() };
    for (action, expected) in [
        (Action::Shell("id".into()), json!({"shell": "id"})),
        (Action::Script(Script::default()), json!({"script": {"content": "", "args": []}})),
        (Action::Sync(FileSync::default()), json!({"sync": {"dest": "", "delete": false, "manifests": []}})),
        (Action::Fetch(Fetch::default()), json!({"fetch": {"src": ""}})),
        (Action::Reboot(Vec::new()), json!({"reboot": true})),
        (Action::Reboot(vec!["kexec".into()]), json!({"reboot": ["kexec"]})),
        (Action::Ssh(login), json!({"ssh": {"command": ""}})),
    ] {
        assert_eq!(as_json(Workflow::new("all", step_of(action))), json!({"hosts": "all", "steps": [expected]}));
    }
}

#[test]
fn a_variable_that_is_set_to_nothing_is_shown() {
    let mut step = Step::shell("id");
    step.env.insert("PATH".into(), String::new());
    let workflow = Workflow::new("all", step);
    assert_eq!(as_json(workflow.clone())["steps"][0]["env"], json!({"PATH": ""}));
    assert_eq!(as_text(workflow).last().unwrap(), r#"      PATH: """#);
}

#[test]
fn no_text_acts_on_the_terminal() {
    for hostile in ["\x1b[2J", "a\rb", "a\n\x1b]0;title\x07", "a\n\tb", "\u{9b}2J\u{202e}"] {
        let mut step = Step::exec([hostile]);
        step.env.insert(hostile.into(), hostile.into());
        step.stdin = Some(Content::Inline(hostile.into()));
        step.items = vec![json!(hostile).to_string(), hostile.into()];
        for line in as_text(Workflow::new(hostile, step)) {
            assert!(!line.contains(scrub::is_unsafe), "{line:?}");
        }
    }
}

#[test]
fn no_text_passes_for_a_key_or_for_an_escape() {
    let mut step = Step::shell("id\nuser: nobody");
    step.cwd = "\x1b\\x1b".into();
    step.env.insert("A: b\nC".into(), "|".into());
    let expected = [
        "  - shell: |-",
        "      id",
        "      user: nobody",
        r#"    cwd: "\x1b\\x1b""#,
        "    env:",
        r#"      "A: b\nC": "|""#,
    ];
    assert_eq!(as_text(Workflow::new("all", step))[2..], expected);
}

#[test]
fn a_long_list_has_a_line_for_each_item() {
    let long = "x".repeat(100);
    let lines = as_text(Workflow::new("all", Step::exec(["echo", &long])));
    assert_eq!(lines[2..], ["  - run:", "      - echo", &format!("      - {long}")]);
}
