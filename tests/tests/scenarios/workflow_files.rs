//! What workflow, schedule and rule files come to, and what their faults are called.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use leasehand_client::files::{
    Overrides, load_budget, load_issuer, load_notifier, load_policy, load_rule, load_runbook, load_schedule,
    load_workflow,
};
use leasehand_client::{Action, Lock, Overlap, Result, Workflow};
use serde_json::Value as Json;
use tempfile::TempDir;

fn directory(files: &[(&str, &[u8])]) -> TempDir {
    let dir = TempDir::new().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(dir.path().join(name), bytes).unwrap());
    dir
}

fn load(bytes: impl AsRef<[u8]>, overrides: Overrides) -> Result<Workflow> {
    let dir = directory(&[("w.yaml", bytes.as_ref()), ("dos.sh", b"#!/bin/sh\r\n"), ("t.j2", b"\n{{ hots }}\n")]);
    load_workflow(dir.path().join("w.yaml"), &overrides).map(|draft| draft.preview())
}

fn workflow(text: impl AsRef<[u8]>) -> Workflow {
    load(text, Overrides::default()).unwrap()
}

#[track_caller]
pub fn assert_fault<T: std::fmt::Debug>(result: Result<T>, place: &str, words: &str) {
    let message = result.unwrap_err().to_string();
    let first = message.lines().next().unwrap();
    assert!(first.contains(&format!(".yaml:{place}: ")) && first.contains(words), "{place} {words:?}: {message}");
}

#[test]
fn scalars_keep_their_text_and_plain_numbers_and_booleans_their_type() {
    let read = workflow(
        "hosts: all\ninputs: {a: no, b: 1.10, c: 3, d: true, e: '3'}\nsteps:\n\
         - run: [x, no, 0644, 1.10, ~, 1e3, null]\n  env: {A: on, B: 010}\n  loop: [0644, 7, '{{ inputs.b }}']",
    );
    assert_eq!(
        read.steps[0].action,
        Action::Exec(["x", "no", "0644", "1.10", "~", "1e3", "null"].map(Into::into).into())
    );
    assert!(read.steps[0].env.values().eq(["on", "010"]));
    assert!(read.inputs.values().eq([r#""no""#, r#""1.10""#, "3", "true", r#""3""#]));
    assert_eq!(read.steps[0].items, [r#""0644""#, "7", r#""1.10""#]);
}

#[test]
fn keys_at_the_top_are_defaults_for_every_step() {
    let read = workflow(
        "hosts: all\ntimeout: 5m\nlock: [a, 'b:2']\nenv: {A: 1, B: 1}\nsteps:\n- run: id\n\
         always:\n- {run: id, timeout: none, lock: [], env: {B: 2}}",
    );
    let (first, last) = (&read.steps[0], &read.always[0]);
    assert_eq!((first.timeout, last.timeout, read.timeout), (Some(Duration::from_secs(300)), None, None));
    assert_eq!((&first.locks, last.locks.len()), (&vec![Lock::new("a", 1), Lock::new("b", 2)], 0));
    assert!(last.env.values().eq(["1", "2"]));
}

#[test]
fn a_file_means_the_same_however_it_is_saved() {
    let text = "hosts: all\nmax_failures: 1\nsteps:\n  - shell: |\n      echo é\n      id\n    retries: 2\n";
    let utf16 = |order: fn(u16) -> [u8; 2], text: &str| text.encode_utf16().flat_map(order).collect::<Vec<_>>();
    let forms = [
        format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
        utf16(u16::to_le_bytes, &format!("\u{feff}{text}")),
        utf16(u16::to_be_bytes, text),
        format!("---\n{text}---\n").into_bytes(),
        text.replace("hosts: all", "Hosts:\tall  ").replace("max_failures", "MAX-FAILURES").into_bytes(),
        "{\n\t\"hosts\": \"all\", \"max_failures\":1,\n\t\"steps\": [{\"shell\": \"echo \\u00e9\\nid\\n\", \"retries\": 2}]\n}".into(),
        format!("x-base: &base {{retries: 2, shell: other}}\n{}", text.replace("retries: 2", "<<: *base")).into_bytes(),
    ];
    for form in forms {
        assert_eq!(workflow(&form), workflow(text), "{}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn a_fault_in_a_step_has_its_place_and_remedy() {
    for (step, place, words) in [
        ("run: id\n  tiemout: 5s", "5:3", "did you mean `timeout`?"),
        ("run: id\n  with_items: [a]", "5:3", "did you mean `loop`?"),
        ("run: id\n  batch: 1", "5:3", "at the top of a workflow"),
        ("run: id\n  timeout: 5", "5:12", "`5s`"),
        ("run: id\n  user:", "5:3", "no value"),
        ("run: id\n  run: id", "5:3", "first on line 4"),
        ("run: id\n  RUN: id", "5:3", "first on line 4"),
        ("run: id\n  shell: id", "5:10", "both"),
        ("run: id\n\tuser: x", "5:1", "tab"),
        ("run: id\n  id: first", "5:7", "already has the id"),
        ("run: id\n  hosts: !web-3", "5:10", "quotes"),
        ("run: id\n  hosts: role=web,env=prod", "5:10", "role=web&env=prod"),
        ("run: id\n  when: steps.frist.changed", "5:9", "did you mean `first`?"),
        ("run: id\n  lock: a:0", "5:9", "a:3"),
        ("run: id\n---\nhosts: all", "6:1", "second document"),
        ("run:\u{a0}id\n  user: x", "4:7", "no-break space"),
        ("run: ls -l", "4:8", "use `shell`"),
        ("run: [echo, {{ item }}]", "4:15", "needs quotes"),
        ("run: [echo, '{{ item }}']", "4:15", "has no value here"),
        ("run: [echo, '{{ host.nmae }}']", "4:15", "did you mean `name`?"),
        ("shell: echo {{ host.name }}", "4:10", "`env`"),
        ("script: gone.sh", "4:11", "relative to this file"),
        ("run: [echo, '{{ host.name | uper }}']", "4:15", "no filter `uper`"),
        ("run: id\n  when: host.name == 'a'\n  any: true", "5:9", "before a host is chosen"),
        ("run: id\n  when: steps.step-1.changed", "5:9", "`-` subtracts"),
        ("sync: {src: t.j2, dest: /x, exclude: ['[ab]']}", "4:41", "[ab]"),
        ("sync: {src: ., dest: /x, template: true}", "4:15", "t.j2: `hots` is undefined"),
        ("script: '{{ host.name }}.sh'", "4:11", "frozen at submission"),
        ("sync: {src: t.j2, dest: /x, mode: 0999}", "4:37", "\"0644\""),
        ("sync: {src: t.j2, dest: /x, template: true}", "4:15", "`hots` is undefined"),
        ("reboot: false", "4:11", "`reboot: true`"),
    ] {
        let text = format!("hosts: all\nsteps:\n- {{id: first, run: id}}\n- {step}\n");
        assert_fault(load(text, Overrides::default()), place, words);
    }
}

#[test]
fn a_script_may_be_in_a_windows_form() {
    assert!(matches!(workflow("hosts: all\nsteps: [script: dos.sh]").steps[0].action, Action::Script(_)));
}

#[test]
fn a_required_input_cannot_be_empty() {
    let text = "hosts: all\nsteps: [run: id]\ninputs:\n  app: {required: true}\n  note: x";
    assert_fault(load(text, Overrides::default().input("app", " ")), "4:3", "its value is empty");
    assert_eq!(load(text, Overrides::default().input("app", "a").input("note", "")).unwrap().inputs["note"], r#""""#);
}

#[test]
fn size_nesting_aliases_and_loops_have_limits() {
    let level = |n: usize| format!("x-{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(10));
    for (text, words) in [
        (format!("x-0: &a0 x\n{}", (1..12).map(level).collect::<String>()), "aliases expanded"),
        (format!("x-0: &a0 {}\n{}", "x".repeat(100_000), (1..4).map(level).collect::<String>()), "aliases expanded"),
        (format!("x-a: {}{}", "[".repeat(40), "]".repeat(40)), "nested deeper"),
        ("x-a: &a [*a]".to_owned(), "inside the value"),
        ("# padding\n".repeat(300_000), "larger than the limit"),
        (format!("hosts: all\nsteps: [{{run: id, loop: [{}]}}]", "1,".repeat(10_001)), "the limit is 10000"),
    ] {
        let message = load(text, Overrides::default()).unwrap_err().to_string();
        assert!(message.contains(words) && message.len() < 1000, "{message:.1000}");
    }
}

#[test]
fn inputs_are_read_as_their_type_and_must_be_declared_and_given() {
    let text = "hosts: all\nsteps: [run: id]\ninputs:\n  version: {required: true}\n  safe: true\n  names: [a]\n";
    let given = || Overrides::default().input("version", "1.10");
    let read = load(text, given().input("safe", "no").input("names", "x, 2")).unwrap();
    assert!(read.inputs.values().eq([r#"["x",2]"#, "false", r#""1.10""#]));
    assert_fault(load(text, Overrides::default()), "4:3", "--input version=VALUE");
    assert_fault(load(text, given().input("sfae", "no")), "4:3", "did you mean `safe`?");
    assert_fault(load(text, given().input("safe", "maybe")), "5:3", "`true` or `false`");
}

#[test]
fn a_target_can_be_narrowed_or_supplied_but_not_widened() {
    let hosts = |own: &str, narrow| load(format!("{own}steps: [run: id]"), Overrides::default().hosts(narrow));
    assert_eq!(hosts("hosts: [a, b]\n", "b|c").unwrap().hosts, "(a,b)&(b|c)");
    assert_eq!(hosts("", "b|c").unwrap().hosts, "b|c");
    assert!(hosts("hosts: a\n", "a)|(all").is_err());
}

#[test]
fn a_list_of_hosts_is_found_beside_the_file_whatever_its_name() {
    let dir = directory(&[("w.yaml", b"hosts: '@hosts (2).txt'\nsteps: [run: id]"), ("hosts (2).txt", b"a\r\nb\r\n")]);
    assert_eq!(load_workflow(dir.path().join("w.yaml"), &Overrides::default()).unwrap().preview().hosts, "(a,b)");
}

#[test]
fn schedules_and_rules_are_read_with_their_workflows() {
    let dir = directory(&[("w.yaml", b"hosts: all\nwait_online: 0\ninputs: {a: {}}\nsteps: [run: id]")]);
    let write = |text: &str| {
        fs::write(dir.path().join("t.yaml"), format!("name: t\ninputs: {{a: b}}\nworkflow: w.yaml\n{text}")).unwrap();
        dir.path().join("t.yaml")
    };
    let schedule = load_schedule(write("every: 30s\noverlap: Queue\ntimeout: none")).unwrap().preview();
    assert_eq!((schedule.overlap, schedule.timeout), (Overlap::Queue, Some(Duration::ZERO)));
    assert_eq!(schedule.workflow.inputs["a"], r#""b""#);
    let rule = load_rule(write("match: a/**\nfrom: [users, role=x]\nrate: 10/1m\nconcurrency: 8")).unwrap().preview();
    assert_eq!((rule.from.len(), rule.concurrency, rule.wait_online), (2, Some(8), Some(Duration::ZERO)));

    assert_fault(load_schedule(write("cron: */5 * * * *")), "4:7", "needs quotes");
    assert_fault(load_schedule(write("cron: 61 * * * *")), "4:7", "cron");
    assert_fault(load_schedule(write("every: 1m\ntimezone: Europe/Berlim")), "5:11", "Europe/Berlin");
    assert_fault(load_schedule(write("overlap: skip")), "1:1", "every: 30s");
    assert_fault(load_rule(write("match: a\nrate: 10")), "5:7", "10/1m");
    assert_fault(load_rule(write("match: a\nwhen: host.name")), "5:7", "event");
}

#[test]
fn the_schemas_have_exactly_the_keys_that_the_reader_takes() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("w.yaml");
    for (kind, pointer, text) in [
        ("workflow", "", "?: 1"),
        ("workflow", "/definitions/step", "steps: [{?: 1}]"),
        ("workflow", "/definitions/sync", "steps: [sync: {?: 1}]"),
        ("workflow", "/definitions/stage", "stages: [{?: 1}]"),
        ("workflow", "/definitions/save", "steps: [save: {?: 1}]"),
        ("workflow", "/definitions/playbook", "steps: [playbook: {?: 1}]"),
        ("workflow", "/definitions/wait", "steps: [wait: {?: 1}]"),
        ("workflow", "/definitions/reboot", "steps: [reboot: {?: 1}]"),
        ("workflow", "/definitions/input", "inputs: {a: {?: 1}}"),
        ("workflow", "/definitions/approve", "steps: [approve: {?: 1}]"),
        ("workflow", "/definitions/stdin", "steps: [{run: id, stdin: {?: 1}}]"),
        ("runbook", "", "?: 1"),
        ("policy", "", "?: 1"),
        ("budget", "", "?: 1"),
        ("notifier", "", "?: 1"),
        ("issuer", "", "?: 1"),
        ("issuer", "/definitions/grant", "{name: a, url: 'https://a', client_id: a, grants: [{?: 1}]}"),
        ("schedule", "", "?: 1"),
        ("rule", "", "?: 1"),
    ] {
        // A key that is like no other is answered with the list of them all.
        fs::write(&path, text.replace('?', "zzzzzzzz")).unwrap();
        let message = match kind {
            "workflow" => load_workflow(&path, &Overrides::default()).unwrap_err().to_string(),
            "schedule" => load_schedule(&path).unwrap_err().to_string(),
            "runbook" => load_runbook(&path).unwrap_err().to_string(),
            "policy" => load_policy(&path).unwrap_err().to_string(),
            "budget" => load_budget(&path).unwrap_err().to_string(),
            "notifier" => load_notifier(&path).unwrap_err().to_string(),
            "issuer" => load_issuer(&path).unwrap_err().to_string(),
            _ => load_rule(&path).unwrap_err().to_string(),
        };
        let taken = message.lines().next().unwrap().split_once("its keys are ").unwrap().1.split(", ");
        let schema = fs::read(format!("{}/../schema/{kind}.json", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let schema: Json = serde_json::from_slice(&schema).unwrap();
        let described = schema.pointer(pointer).unwrap()["properties"].as_object().unwrap().keys().map(String::as_str);
        assert_eq!(BTreeSet::from_iter(described), BTreeSet::from_iter(taken), "{kind}{pointer}");
    }
}

#[test]
fn a_file_is_refused_at_the_step_where_it_outgrows_a_run() {
    let inputs = format!("hosts: all\ninputs: {{p: [{}]}}\n", vec!["x".repeat(400); 1_000].join(","));
    let repeated =
        |top: &str, step: &str| load(format!("{inputs}{top}steps:\n{}", step.repeat(2_000)), Overrides::default());
    assert_fault(repeated("", "- {run: id, loop: inputs.p}\n"), "6:3", "too large");
    assert_fault(repeated(&format!("stdin: {}\n", "x".repeat(400_000)), "- {run: id}\n"), "7:3", "too large");
    let item = "'{{ inputs.p | join }}',";
    assert_fault(repeated("", &format!("- {{run: id, loop: [{}]}}\n", item.repeat(5))), "4:68", "too large");
}

#[test]
fn a_template_that_passes_a_limit_is_a_fault_at_its_place() {
    let when = |links: usize| {
        load(format!("hosts: all\nsteps:\n- run: id\n  when: {}", vec!["1"; links].join("+")), Overrides::default())
    };
    assert!(when(8_000).is_ok());
    assert_fault(when(20_000), "4:9", "nested deeper than the limit");
    assert_fault(when(200_000), "4:9", "chains more than the limit");
}
