//! What runbook, policy and budget files come to, and what their faults are called.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use leasehand_client::files::{
    Overrides, check, load_budget, load_input_texts, load_policy, load_rule, load_runbook, load_schedule, load_workflow,
};
use leasehand_client::{Action, Budget, InputKind, Result, Runbook, Workflow};
use tempfile::TempDir;

use crate::workflow_files::assert_fault;

struct Folder(TempDir);

impl Folder {
    fn new() -> Folder {
        Folder(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    /// A runbook whose workflow is in a file of its own, with `hosts` on its first line.
    fn runbook(&self, workflow: &str) -> Result<Runbook> {
        self.write("w.yaml", &format!("hosts: all\n{workflow}"));
        load_runbook(self.write("r.yaml", "name: r\nworkflow: w.yaml")).map(|draft| draft.preview())
    }
}

#[test]
fn a_runbook_declares_its_inputs_in_order_and_gives_them_no_values() {
    let text = "Name: restart\ncallers: Group/On-Call\napprove: {by: [user/Ann, group/sre], count: 2, timeout: 4h}\n\
                owner: User/Deployer\ninputs: {region: eu}\nworkflow:\n  hosts: '{{ inputs.host }}'\n  inputs:\n    \
                service: {choices: [nginx, 2], default: NGINX}\n    host: {within: role=web}\n    region: {}\n    \
                count: {min: 1, required: false}\n  steps: [run: [echo, '{{ inputs.service }}', '{{ inputs.region }}']]";
    let runbook = load_runbook(Folder::new().write("r.yaml", text)).unwrap().preview();
    assert_eq!((runbook.owner.as_str(), &runbook.callers[..]), ("deployer", &["group/on-call".to_owned()][..]));
    let approve = runbook.approve.unwrap();
    assert_eq!(
        (&*approve.by[0], approve.count, approve.timeout),
        ("user/ann", Some(2), Some(Duration::from_secs(14_400)))
    );
    let declared = &runbook.workflow.declared_inputs;
    let kinds =
        [("service", InputKind::Any, false), ("host", InputKind::Host, true), ("count", InputKind::Number, false)];
    assert!(declared.iter().map(|input| (&*input.name, input.kind, input.required)).eq(kinds), "{declared:?}");
    assert_eq!((declared[0].default.as_deref(), &*declared[0].choices[1]), (Some(r#""nginx""#), "2"));
    assert!(runbook.workflow.inputs.iter().eq([(&"region".to_owned(), &r#""eu""#.to_owned())]));
}

#[test]
fn what_depends_on_a_callers_input_is_left_to_the_controller_or_refused() {
    let folder = Folder::new();
    let steps =
        |steps: &str| folder.runbook(&format!("inputs: {{a: x, l: [y], v: {{pattern: '[0-9]+'}}}}\nsteps:\n- {steps}"));
    let looped = |items: &str| steps(&format!("{{run: id, loop: {items}}}")).unwrap().workflow.steps.remove(0);
    assert_eq!((looped("inputs.l").items_from.as_str(), looped("inputs.l").items.len()), ("inputs.l", 0));
    assert_eq!(looped("[1, '{{ inputs.a }}']").items_from, "[1, inputs.a]");
    assert_eq!(looped("[1, 2]").items, ["1", "2"]);

    folder.write(
        "u.yaml",
        "inputs: {p: {}, n: {pattern: '[0-9]+', default: 1}}\nsteps: [run: [sh, -c, 'ls {{ inputs.p }}']]",
    );
    let used = steps("{use: u.yaml, inputs: {p: '{{ inputs.a }}', n: '{{ inputs.v }}'}}").unwrap().workflow;
    assert_eq!(used.steps[0].action, Action::Exec(["sh", "-c", "ls {{ inputs.a }}"].map(String::from).into()));
    assert!(used.warnings()[0].contains("from the runbook's caller into shell code"), "{:?}", used.warnings());

    for (step, place, words) in [
        ("script: '{{ inputs.a }}.sh'", "4:11", "a local path is fixed when the runbook is added"),
        ("script: \"{{ inputs['a'] }}.sh\"", "4:11", "a local path is fixed when the runbook is added"),
        ("{sync: {src: '{{ item }}', dest: /a}, loop: inputs.l}", "4:16", "the input `l`, which a caller gives"),
        ("use: '{{ inputs.a }}.yaml'", "4:8", "a step with `when` for each value"),
        ("save: {name: '{{ inputs.a }}', src: /a}", "4:16", "this name is fixed"),
        ("{use: u.yaml, inputs: {p: b, n: '{{ inputs.a }}'}}", "4:35", "an input with the same limits"),
        ("{run: id, timeout: '{{ inputs.v }}'}", "4:22", "duration"),
        ("{run: id, user: '{{ inputs.a }}'}", "2:10", "a caller could choose any user"),
    ] {
        assert_fault(steps(step), place, words);
    }
}

#[test]
fn a_plain_workflows_values_are_checked_as_it_is_read_and_only_within_is_declared() {
    let folder = Folder::new();
    let given = |input: &str, value: &str| {
        let path = folder.write("w.yaml", &format!("hosts: all\nsteps: [run: id]\ninputs:\n  v: {input}"));
        load_workflow(path, &Overrides::default().input("v", value)).map(|draft| draft.preview())
    };
    for (input, text, value, declared) in [
        ("{choices: [nginx, app]}", " App", r#""app""#, 0),
        ("{min: 1, max: 5}", "5", "5", 0),
        ("{type: host}", "Web-1", r#""web-1""#, 0),
        ("{type: host, within: [a, b]}", "a", r#""a""#, 1),
        ("{type: map}", "{a: &x [1.10], b: *x}", r#"{"a":["1.10"],"b":["1.10"]}"#, 0),
    ] {
        let read = given(input, text).unwrap();
        assert_eq!((read.inputs["v"].as_str(), read.declared_inputs.len()), (value, declared), "{input}");
    }
    for (input, text, place, words) in [
        ("{choices: [nginx, app]}", "db", "4:3", "`db` is not one of its choices: `nginx`, `app`"),
        ("{max: 5}", "6", "4:3", "more than its `max`"),
        ("{type: host}", "web-*", "4:3", "invalid host name"),
        ("{choices: []}", "a", "4:16", "`choices` is empty"),
        ("{choices: [a], default: b}", "a", "4:30", "not one of its choices"),
        ("{min: 2, max: 1}", "1", "4:20", "less than `min`"),
        ("{type: string, min: 2}", "1", "4:26", "for `type: number`"),
        ("{type: list, within: a}", "a", "4:27", "for `type: host`"),
        ("{within: 'a&'}", "a", "4:15", "target"),
    ] {
        assert_fault(given(input, text), place, words);
    }
}

#[test]
fn an_approve_step_takes_none_of_the_workflows_job_settings() {
    let folder = Folder::new();
    let read = |list: &str| {
        let text = format!("hosts: all\nignore_errors: true\nuser: app\nretries: 2\nlock: a\n{list}");
        load_workflow(folder.write("w.yaml", &text), &Overrides::default()).map(|draft| draft.preview())
    };
    let step = read("steps: [{approve: {by: Group/DBA}, when: batch.number == 1}, run: id]").unwrap().steps.remove(0);
    assert!(matches!(&step.action, Action::Approve(approvers) if approvers.by == ["group/dba"]), "{step:?}");
    assert!(!step.ignore_errors && step.user.is_empty() && step.retries == 0 && step.locks.is_empty(), "{step:?}");
    for (list, place, words) in [
        ("steps: [approve: true]", "6:18", "approve: {by:"),
        ("steps: [approve: {by: [user/a, sre]}]", "6:32", "not user/NAME or group/NAME"),
        ("steps: [approve: {by: user/a, count: 2}]", "6:38", "fewer users"),
        ("steps: [{approve: {by: user/a}, timeout: 1h}]", "6:33", "goes under `approve`"),
        ("steps: [{approve: {by: user/a}, ignore_errors: true}]", "6:33", "takes no `ignore_errors`"),
        ("steps: [run: id]\nalways: [approve: {by: user/a}]", "7:10", "cannot be in `always`"),
    ] {
        assert_fault(read(list), place, words);
    }
}

#[test]
fn a_schedule_or_rule_may_start_a_runbook_with_texts() {
    let folder = Folder::new();
    let write = |text: &str| folder.write("t.yaml", &format!("name: t\nowner: Ops\nrunbook: restart\n{text}"));
    let schedule = load_schedule(write("every: 1h\ninputs: {a: 1.10, b: [x, 2], c: ~}")).unwrap().preview();
    assert_eq!((&*schedule.owner, &*schedule.runbook, &schedule.workflow), ("ops", "restart", &Workflow::default()));
    assert!(schedule.inputs.values().eq(["1.10", r#"["x",2]"#]));
    assert_eq!(load_input_texts(folder.write("i.yaml", "a: 1.10\nb: [x, 2]")).unwrap(), schedule.inputs);
    let rule = load_rule(write("match: a\ninputs: {a: '{{ event.data.a }}'}")).unwrap().preview();
    assert_eq!((&*rule.inputs["a"], &rule.workflow), ("{{ event.data.a }}", &Workflow::default()));
    assert_fault(load_rule(write("match: a\ninputs: {a: '{{ host.name }}'}")), "5:13", "can use event");
    assert_fault(load_rule(write("match: a\ninputs: {a: ['{{ event.tag }}']}")), "5:13", "make it one");
    assert_fault(load_schedule(write("every: 1h\nworkflow: w.yaml")), "3:10", "one of the two");
}

#[test]
fn policies_and_budgets_are_read_as_a_controller_stores_them() {
    let folder = Folder::new();
    let policy =
        |rest: &str| load_policy(folder.write("p.yaml", &format!("name: p\napprove: {{by: group/SRE}}\n{rest}")));
    let read = policy("hosts: [a, b]\nexcept: Runbook/restart\nrecord_sessions: false").unwrap();
    assert_eq!(
        (&*read.hosts, &*read.except[0], &*read.approve.unwrap().by[0]),
        ("a,b", "runbook/restart", "group/sre")
    );
    assert!(!read.record_sessions && policy("hosts: a\nrecord_sessions: true").unwrap().record_sessions);
    let bare = |rest: &str| load_policy(folder.write("p.yaml", &format!("name: p\nhosts: a\n{rest}")));
    assert_eq!(bare("record_sessions: true").unwrap().approve, None);
    assert_fault(bare("record_sessions: false"), "1:1", "approve");
    assert_fault(policy("hosts: fact.os=linux"), "3:8", "cannot use a fact");
    assert_fault(policy("hosts: a\nexcept: [rule/a, b]"), "4:18", "is not runbook/NAME");

    let budget = |rest: &str| load_budget(folder.write("b.yaml", &format!("name: web\nhosts: role=web\n{rest}")));
    let mut expected = Budget::new("web", "role=web", "10%");
    expected.per = "zone".into();
    assert_eq!(budget("max-out: 10%\nper: Zone").unwrap(), expected);
    assert_fault(budget("max_out: many"), "3:10", "many");
    assert_fault(budget(""), "1:1", "needs `max_out`");
}

#[test]
fn a_check_tells_a_files_kind_by_its_folder_or_else_its_keys() {
    let folder = Folder::new();
    let inline = "workflow: {hosts: all, steps: [run: id]}";
    for (kind, text) in [
        ("workflow", "inputs: {a: {}}\nsteps: [{script: '{{ inputs.a }}'}, {use: '{{ inputs.a }}'}]".to_owned()),
        ("schedule", format!("every: 1h\n{inline}")),
        ("rule", format!("match: a\n{inline}")),
        ("runbook", format!("approve: {{by: user/a}}\n{inline}")),
        ("policy", "hosts: a\napprove: {by: user/a}".to_owned()),
        ("budget", "hosts: a\nmax_out: 1".to_owned()),
        ("issuer", "url: https://a\nclient_id: a\ngrants: [{claims: {sub: a}, role: viewer}]".to_owned()),
    ] {
        let checked = check(folder.write("any.yaml", &format!("name: x\n{text}"))).unwrap();
        assert_eq!((checked.kind, checked.name.as_str(), checked.warnings.len()), (kind, "x", 0));
    }
    assert_fault(check(folder.write("rules/a.yaml", &format!("name: x\n{inline}"))), "1:1", "a rule needs `match`");
    assert_fault(check(folder.write("a.yaml", "name: corp\nclient_id: a")), "1:1", "an issuer needs `url`");
    assert_fault(check(folder.write("a.yaml", "inputs: {a: {}}\nsteps: [run: '{{ inputs.b }}']")), "2:14", "undefined");

    let workflow = folder.write("w.yaml", "hosts: all\nsteps: [run: [echo, '{{ event.tag }}']]");
    assert!(check(&workflow).unwrap().warnings[0].contains("only a rule"));
    assert_eq!(check(folder.write("r.yaml", "name: r\nmatch: a\nworkflow: w.yaml")).unwrap().paths, [workflow]);
}
