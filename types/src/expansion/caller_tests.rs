//! Where the text of a runbook's caller is confined, and what the runbook's author is told.

use std::collections::BTreeMap;

use serde_json::json;

use super::*;
use crate::{Fetch, FileSync, Input, InputKind, Lock, Save, Script, Stage, WaitFor};

const VALUE: &str = "{{ inputs.v }}";

fn input() -> Input {
    Input { name: "v".into(), required: true, ..Default::default() }
}

/// Beside `v`, it has an input whose value is always the author's own.
fn runbook(input: Input, workflow: Workflow) -> Workflow {
    let own = Input { name: "own".into(), default: Some(json!("role=web").to_string()), ..Default::default() };
    Workflow { templates: true, declared_inputs: vec![input, own], ..workflow }
}

fn start(mut workflow: Workflow, value: &str) -> Result<Workflow, String> {
    let meter = Meter::default();
    workflow.bind_inputs(&BTreeMap::from([("v".to_owned(), value.to_owned())]), &meter).unwrap();
    workflow.freeze(&meter).map(|()| workflow).map_err(|refusal| refusal.message)
}

/// Asserts that the first value starts the runbook, and that each of the others refuses the start with this harm.
#[track_caller]
fn confines(workflow: Workflow, harmless: &str, harmful: &[&str], harm: &str) {
    start(workflow.clone(), harmless).unwrap();
    for value in harmful {
        let message =
            start(workflow.clone(), value).err().unwrap_or_else(|| panic!("{value:?} passed in {workflow:?}"));
        assert!(message.contains(harm), "{value:?}: {message}");
    }
}

fn with_step(step: Step) -> Workflow {
    runbook(input(), Workflow::new("all", step))
}

/// The words are parted by spaces, and `_` is a space within one. `X` is the input, and `Q` the same with `quote`.
fn command(words: &str) -> Step {
    let word = |word: &str| word.replace('_', " ").replace('X', VALUE).replace('Q', "{{ inputs.v | quote }}");
    Step::exec(words.split(' ').map(word))
}

fn acting(action: Action) -> Step {
    Step { action, ..Default::default() }
}

fn staged(stage: Stage) -> Workflow {
    Workflow { stages: vec![Stage { steps: vec![command("id")], ..stage }], ..Default::default() }
}

#[test]
fn a_target_takes_only_plain_names() {
    let late = format!("{{{{ steps.a.outputs.b }}}},{VALUE}");
    for workflow in [
        Workflow::new(format!("{{{{ inputs.own }}}}&{VALUE}"), command("id")),
        Workflow::new("{{ 'role=web&' ~ inputs['v'] }}", command("id")),
        Workflow::new("all", Step { hosts: VALUE.into(), ..command("id") }),
        Workflow::new("all", Step { delegate: VALUE.into(), ..command("id") }),
        staged(Stage { hosts: VALUE.into(), ..Default::default() }),
        staged(Stage { hosts: "a".into(), within: VALUE.into(), ..Default::default() }),
        staged(Stage { hosts: late, within: "all".into(), ..Default::default() }),
    ] {
        let harmful = ["web-*", "a,b", "a b", "ALL", "!a", "role=db", "a)|(b", "web-[1:9]", "{{ 1 }}", r#"["a"]"#];
        confines(runbook(input(), workflow), "web-1", &harmful, "more than a plain name");
    }
    confines(runbook(input(), Workflow::new(format!("a{VALUE}"), command("id"))), "b", &["ll"], "plain name");
    for target in [VALUE, "{{ inputs.v | join(',') }}", "{{ inputs.v | map('lower') }}"] {
        let list = runbook(Input { kind: InputKind::List, ..input() }, Workflow::new(target, command("id")));
        confines(list, "a,b", &["a,*", "a,all", r#"["a,b"]"#], "plain name");
    }
}

#[test]
fn a_value_cannot_be_an_option_unless_options_have_ended() {
    let script =
        |args: &[&str]| Script { args: args.iter().map(|arg| arg.to_string()).collect(), ..Default::default() };
    let commands = [
        "systemctl restart X",
        "kill {{inputs.v|int}}",
        "kill {{inputs.v~''}}",
        "sudo -- rm X",
        "kubectl exec pod -- rm X",
        "sh -c -- script name X",
        "sh -c rm_X",
        "sh -c rm_Q",
        "sh -c rm_\"X\"",
        "sh -c rm_--_a;_rm_Q",
        "sh -c echo_`rm_X`",
        "ssh db rm X",
        "ssh X id",
    ];
    let others = [Action::Script(script(&["a", VALUE])), Action::Reboot(vec!["shutdown".into(), VALUE.into()])];
    for step in commands.map(command).into_iter().chain(others.map(acting)) {
        confines(with_step(step), "1", &["-1"], "be an option");
    }
    let ended = ["rm -- X", "sudo rm -- a X", "kubectl exec pod -- rm -- X", "sh -c rm_--_Q", "ssh db rm -- X"];
    let others = ["grep --regexp=X", "rm {{inputs.v|safe}}"];
    for step in ended.into_iter().chain(others).map(command).chain([acting(Action::Script(script(&["--", VALUE])))]) {
        start(with_step(step), "-rf").unwrap();
    }
}

#[test]
fn a_value_cannot_leave_a_directory() {
    let places: [fn(String) -> Step; 4] = [
        |dest| acting(Action::Sync(FileSync { dest, ..Default::default() })),
        |src| acting(Action::Fetch(Fetch { src, ..Default::default() })),
        |src| acting(Action::Save(Save { src, ..Default::default() })),
        |cwd| Step { cwd, ..command("id") },
    ];
    for place in places {
        confines(with_step(place(VALUE.into())), "app", &["/etc", "~", "~root/a", "..", "a/../.."], "leave");
        confines(with_step(place(format!("/srv/{{{{ host.name }}}}/{VALUE}"))), "a..b", &["../etc"], "leave");
    }
    for words in ["/opt/X", "cat /var/log/X", "cat -- X", "tar --file=X", "sh -c cat_/var/log/Q", "sh /opt/X"] {
        confines(with_step(command(words)), "a..b", &["..", "../etc/shadow"], "leave");
    }
}

#[test]
fn a_value_is_never_code_and_never_names_a_program() {
    let fed = Step { stdin: Some(Content::Inline(format!("echo {VALUE}").into())), ..command("sudo sh") };
    // However loose its pattern is.
    let loose = Input { pattern: ".*".into(), ..input() };
    for step in [command("sh -c echo_X"), command("su app -c echo_X"), command("ssh db echo X"), fed] {
        let workflow = runbook(loose.clone(), Workflow::new("all", step));
        assert!(workflow.warnings()[0].contains("from the runbook's caller into shell code"), "{workflow:?}");
        confines(workflow, "1.4", &["1; id", "$(id)", "*"], "become shell code");
    }
    start(with_step(command("sh -c echo_Q")), "1; $(id)").unwrap();
    for (words, harm) in [
        ("X", "name the program"),
        ("timeout 5 X", "name the program"),
        ("bash X", "name a shell's script"),
        ("sh -c Q", "become shell code"),
        ("sh -c sh_-c_Q", "become shell code"),
        ("sh -c ssh_-o_Q_db", "become shell code"),
        ("sh -c id_>Q", "become shell code"),
        ("ssh -o ProxyCommand=X db", "set an option of ssh"),
        ("ssh X id", "more than a plain name"),
    ] {
        assert!(start(with_step(command(words)), "/sbin/reboot").unwrap_err().contains(harm), "{words}");
    }
    start(with_step(command("ssh -p X db id")), "2222").unwrap();
}

fn bash(script: &str) -> Workflow {
    with_step(Step::exec(["bash", "-c", &script.replace('X', VALUE).replace('Q', "{{ inputs.v | quote }}")]))
}

#[test]
fn quotes_do_not_protect_a_value_where_code_reads_its_words_again() {
    let anywhere = [
        "[[ Q -gt 1 ]]",
        "eval echo Q",
        "eval echo 'X'",
        "sh -c \"echo \"Q",
        "ssh db echo Q",
        "let n=Q",
        "echo Q | sh",
        "echo Q | sudo -i",
        "echo Q | xargs rm",
        "n=Q; echo $((n + 1))",
        "n=Q; $SHELL -c \"$n\"",
        "local -i n=Q",
    ];
    let in_place =
        ["read Q", "unset 'X'", "printf -v Q a", "[ -v Q ]", "echo `eval echo Q`", "n=Q; ! a[n]=1", "a=([Q]=1)"];
    for script in anywhere.into_iter().chain(in_place) {
        confines(bash(script), "1.4", &["a[$(id)]", "a b"], "may read its words again");
    }
    for script in anywhere {
        assert!(bash(script).warnings()[0].contains("even with `| quote`"), "{script}");
    }
    for script in ["[ Q -gt 1 ]", "[[ -n a && $a == Q ]]", "export A=Q", "read a; grep -v Q", "echo eval Q"] {
        assert_eq!(bash(script).warnings(), [""; 0], "{script}");
        start(bash(script), "a[$(id)]").unwrap();
    }
    let of_event = Context::default().with("event", &json!({"data": "a b"}));
    for script in ["eval echo {{ event.data | quote }}", "read '{{ event.data }}'"] {
        let mut step = Step::exec(["sh", "-c", script]);
        step.map_texts(|slot, text| slot.fill(&of_event, text)).unwrap();
    }
}

#[test]
fn a_value_in_a_path_must_name_something() {
    let with_default = || Input { required: false, default: Some(json!("v1").to_string()), ..input() };
    let commands = ["rm -r /srv/X", "rm -- /srv/X/old", "sh -c rm_/srv/Q/*", "sh -c rm_\"/srv/X\"", "ssh db rm /srv/Q"];
    for step in commands.map(command).into_iter().chain([Step { cwd: format!("/srv/{VALUE}"), ..command("id") }]) {
        let workflow = runbook(with_default(), Workflow::new("all", step));
        confines(workflow, "./.a", &[".", "/", ".//.", ""], "name a directory itself");
    }
    confines(with_step(Step { cwd: VALUE.into(), ..command("id") }), "a", &["."], "name a directory itself");
    start(with_step(command("df X")), "/").unwrap();
    start(runbook(with_default(), Workflow::new("all", command("cat /srv/Xapp.log /srv/appX"))), "").unwrap();
}

#[test]
fn a_host_that_is_left_out_is_said_to_be_empty() {
    for workflow in [Workflow::new(VALUE, command("id")), Workflow::new("all", command("ssh X.lan id"))] {
        let optional = Input { kind: InputKind::Host, required: false, ..input() };
        confines(runbook(optional, workflow), "a", &[""], "leave a host's name empty");
    }
}

#[test]
fn a_long_loop_is_left_to_its_jobs_and_hides_no_later_step() {
    let looped = Step { items_from: "inputs.v".into(), ..command("rm {{item}}") };
    let mut workflow = runbook(Input { kind: InputKind::List, ..input() }, Workflow::new("all", looped));
    let value = "a,".repeat(9_999) + "-rf";
    let (started, meter) = (start(workflow.clone(), &value).unwrap(), Meter::default());
    let context = started.early_context(&meter);
    meter.take();
    started.rehearse_caller(&context).unwrap();
    assert!((10_000..20_000).contains(&meter.take()));

    let step = &started.steps[0];
    let context = step.context(started.caller_text(), &meter).with_json("item", &step.items[9_999]);
    let refusal = step.texts_only().map_texts(|slot, text| slot.fill(&context, text)).unwrap_err();
    assert!(refusal.message.contains("be an option"), "{refusal}");

    workflow.steps.push(command("rm {{inputs.v[-1]}}"));
    assert!(start(workflow, &value).unwrap_err().starts_with("step 2"));
}

#[test]
fn a_value_cannot_widen_a_wait_and_is_never_expanded() {
    let wait = || acting(Action::Wait(WaitFor { event: format!("deploy/{VALUE}"), ..Default::default() }));
    confines(with_step(wait()), "a", &["*", "**"], "may not widen");
    confines(with_step(Step { when: "steps.a.changed".into(), ..wait() }), "a", &["*"], "may not widen");

    let step = Step { items_from: "[inputs.v]".into(), ..command("echo X {{item}}") };
    let mut started = start(with_step(step), "{{ 6 * 7 }}").unwrap();
    let context = started.early_context(&Meter::default()).with_json("item", &started.steps[0].items[0]);
    started.steps[0].map_texts(|slot, text| slot.fill(&context, text)).unwrap();
    assert_eq!(started.steps[0].action.words()[1..], ["{{ 6 * 7 }}"; 2]);
}

#[test]
fn an_item_is_the_callers_if_the_loop_holds_their_text() {
    let looped = |items_from: &str| {
        let step = Step { items_from: items_from.into(), ..command("rm {{item}}") };
        runbook(Input { kind: InputKind::List, ..input() }, Workflow::new("all", step))
    };
    for items_from in ["inputs.v", "{{ ['a'] + inputs.v | sort }}", "inputs.get('v')"] {
        confines(looped(items_from), "a,b", &["a,-rf"], "be an option");
    }
    for items_from in ["inputs.v | map('safe') | list", "['-f'] if inputs.v else []", "['-' ~ inputs.own]"] {
        start(looped(items_from), "-rf").unwrap();
    }
}

#[test]
fn the_start_is_refused_for_any_step_that_may_run() {
    let guarded = |when: &str| Step { when: when.into(), ..command("rm X") };
    confines(with_step(guarded("host.labels.role == 'web'")), "a", &["-rf"], "step 1: the text \"-rf\"");
    let rollback = Workflow { rollback: vec![command("rm X")], ..Workflow::new("all", command("id")) };
    confines(runbook(input(), rollback), "a", &["-rf"], "step 2");
    start(with_step(guarded("inputs.own == 'other' and host.name")), "-rf").unwrap();
}

#[test]
fn what_only_a_job_can_tell_fails_that_job() {
    let step = Step::exec(["rm", "{% if host.name == 'a' %}{{ inputs.v }}{% endif %}"]);
    let (started, meter) = (start(with_step(step), "-rf").unwrap(), Meter::default());
    let on = |host: &str| {
        let context = started.steps[0].context(started.caller_text(), &meter).with_inputs(&started.inputs);
        let context = context.with("host", &json!({"name": host}));
        started.steps[0].clone().map_texts(|slot, text| slot.fill(&context, text)).is_ok()
    };
    assert_eq!([on("a"), on("b")], [false, true]);
}

#[test]
fn an_output_is_a_callers_text_if_its_step_was_given_one_with_the_same_hazard() {
    let passes = |given: &str, typed: &str, words: &str, written: &str| {
        let output = |filter| format!("{{{{_steps.a.outputs.b{filter}_}}}}");
        let filters = [('O', ""), ('W', "|quote"), ('T', "|trim"), ('N', "|int")];
        let words =
            filters.iter().fold(words.to_owned(), |words, (mark, filter)| words.replace(*mark, &output(filter)));
        let writer = Step { id: "a".into(), env: [("V".into(), given.into())].into(), ..command("id") };
        let workflow = Workflow { steps: vec![writer, command(&words)], ..Workflow::new("all", command("id")) };
        let (started, meter) = (start(runbook(input(), workflow), typed).unwrap(), Meter::default());
        let context = started.job_context(&started.steps[1], &meter);
        let context = context.with("steps", &json!({"a": {"outputs": {"b": written}}}));
        started.steps[1].clone().map_texts(|slot, text| slot.fill(&context, text)).is_ok()
    };
    for (words, value) in [
        ("rm O", "-rf"),
        ("kill N", "-1"),
        ("rm T", " -rf"),
        ("cat /var/log/O", "../../etc/shadow"),
        ("rm -r /srv/releases/O", "/"),
        ("O", "/sbin/reboot"),
        ("sh -c rm_W", "-rf"),
        ("sh -c id_>W", "/etc/passwd"),
        ("sh -c eval_echo_W", "a;id"),
        ("bash -c [[_W_-gt_1_]]", "a[$(id)]"),
    ] {
        assert!(!passes(VALUE, value, words, value), "{words}");
        assert!(passes("{{ inputs.own }}", value, words, value), "{words}");
        assert!(passes(VALUE, "app-1.2", words, value), "{words}");
    }
    assert!(passes(VALUE, "the disk is full", "O/run", "/tmp/x") && passes(VALUE, "-rf", "rm -- O", "-rf"));
}

#[test]
fn the_authors_own_values_and_those_of_a_plain_workflow_are_trusted() {
    let (text, workflow) = ("-a; ../*", Workflow::new(VALUE, command("sh -c X X")));
    let value = json!(text).to_string();
    let chosen = runbook(Input { choices: vec![value.clone()], ..input() }, workflow.clone());
    assert_eq!(chosen.warnings(), [""; 0]);
    start(chosen, text).unwrap();
    start(runbook(Input { required: false, default: Some(value.clone()), ..input() }, workflow.clone()), text).unwrap();

    let mut plain = Workflow { inputs: [("v".to_owned(), value)].into(), templates: true, ..workflow };
    assert_eq!(plain.warnings(), [""; 0]);
    plain.freeze(&Meter::default()).and_then(|()| plain.rehearse_jobs(&Meter::default())).unwrap();
}

#[test]
fn a_setting_that_no_guard_can_judge_needs_an_input_with_limits() {
    let id = || command("id");
    let synced = |sync| Workflow::new("all", acting(Action::Sync(sync)));
    let settings = |text: &str| {
        let text = || text.to_owned();
        [
            Workflow::new("all", Step { user: text(), ..id() }),
            synced(FileSync { owner: text(), ..Default::default() }),
            synced(FileSync { group: text(), ..Default::default() }),
            Workflow::new("all", Step::exec(["sudo", "-u", &text(), "id"])),
            Workflow::new("all", Step { locks: vec![Lock::new(text(), 1)], ..id() }),
            Workflow { run_lock: text(), ..Workflow::new("all", id()) },
            Workflow { budget: text(), ..Workflow::new("all", id()) },
            staged(Stage { budget: text(), ..Default::default() }),
            Workflow { batch: text(), ..Workflow::new("all", id()) },
            staged(Stage { max_failures: text(), ..Default::default() }),
        ]
    };
    let accepted = |input: Input, text: &str| {
        let check = |workflow| runbook(input.clone(), workflow).check_declared_inputs(&Meter::default());
        settings(text).map(check).iter().filter(|checked| checked.is_ok()).count()
    };
    assert_eq!([accepted(input(), VALUE), accepted(input(), "{{ inputs.v | int }}")], [0, 0]);
    assert_eq!(accepted(Input { kind: InputKind::Number, max: Some("5".into()), ..input() }, VALUE), 2);
    assert_eq!(accepted(Input { choices: vec!["1".into()], ..input() }, VALUE), 10);
    assert_eq!(accepted(Input { pattern: "[a-z]+".into(), ..input() }, VALUE), 10);
    assert_eq!([accepted(input(), "{{ inputs.v | safe }}"), accepted(input(), "{{ 1 if inputs.v else 2 }}")], [10, 10]);

    let looped = with_step(Step { items_from: "[inputs.v]".into(), user: "{{ item }}".into(), ..id() });
    let refusal = looped.check_declared_inputs(&Meter::default()).unwrap_err().message;
    assert!(refusal.starts_with("input `v`: a caller could choose any user through `{{ item }}`"), "{refusal}");
}

#[test]
fn an_author_is_warned_of_a_target_that_nothing_bounds() {
    let warnings = |input| runbook(input, Workflow::new(VALUE, command("systemctl restart X"))).warnings();
    assert!(matches!(&warnings(input())[..], [only] if only.contains("`type: host` and `within`")));
    assert_eq!(warnings(Input { kind: InputKind::Host, within: "role=web".into(), ..input() }), [""; 0]);
}
