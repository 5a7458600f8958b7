//! What files with stages, patterns and `use` come to, and what their faults are called.

use std::fs;
use std::time::Duration;

use leasehand_client::files::{Overrides, load_rule, load_workflow};
use leasehand_client::{Action, Result, Step, Workflow};
use tempfile::TempDir;

use crate::workflow_files::assert_fault;

/// Reads the first of these files.
fn load_with(files: &[(&str, &str)], overrides: Overrides) -> Result<Workflow> {
    let dir = directory(files);
    load_workflow(dir.path().join(files[0].0), &overrides).map(|draft| draft.preview())
}

fn directory(files: &[(&str, &str)]) -> TempDir {
    let dir = TempDir::new().unwrap();
    fs::create_dir(dir.path().join("lib")).unwrap();
    files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
    dir
}

fn load(text: &str) -> Result<Workflow> {
    load_with(&[("w.yaml", text)], Overrides::default())
}

/// A file whose steps, from line 4 on, may use `lib/u.yaml`.
fn using(steps: &str, used: &str) -> Result<Workflow> {
    let text = format!("hosts: all\ninputs: {{mine: outer}}\nsteps:\n{steps}");
    load_with(&[("w.yaml", &text), ("lib/u.yaml", used)], Overrides::default())
}

fn words(step: &Step) -> &[String] {
    let Action::Exec(words) = &step.action else { panic!("{step:?}") };
    words
}

#[test]
fn a_stages_job_settings_lie_between_the_files_and_its_steps() {
    let read = load(
        "hosts: all\nany: true\nretries: 2\nuser: app\nstdin: x\nenv: {A: file, B: file}\nsecrets: {S: s}\nstages:\n\
         - {until: 1m, env: {B: stage}, steps: [run: id, {run: id, retries: 1}, wait: 5s, save: {name: a, src: b}]}\n\
         - {id: two, needs: stage-1, any: false, offline: fail, steps: [run: id], rescue: [run: id]}\n\
         - {needs: [], steps: [run: id]}\nalways: [run: id]",
    )
    .unwrap();
    let [first, second, third] = &read.stages[..] else { panic!() };
    assert_eq!((first.any, second.any, second.skip_offline, third.skip_offline), (true, false, Some(false), None));
    assert_eq!([&first.needs, &second.needs, &third.needs], [&None, &Some(vec!["stage-1".into()]), &Some(vec![])]);
    assert!(read.all_steps().all(|step| !step.any) && first.steps[0].env.values().eq(["file", "stage"]));
    let repeats = |step: &Step| (step.until, step.retries);
    assert_eq!([0, 1].map(|index| repeats(&first.steps[index])), [(Some(Duration::from_secs(60)), 0), (None, 1)]);
    assert_eq!(repeats(&second.rescue[0]), (None, 2));
    let (wait, save) = (&first.steps[2], &first.steps[3]);
    assert!(wait.until.is_none() && wait.env.is_empty() && wait.user.is_empty() && wait.secrets.is_empty());
    assert!(save.user == "app" && save.stdin.is_none() && save.secrets.is_empty());
}

#[test]
fn a_default_any_does_not_reach_a_rescue() {
    let read = load("hosts: all\nany: true\nsteps: [run: id]\nrescue: [run: id]").unwrap();
    assert!(read.steps[0].any && !read.rescue[0].any);
}

#[test]
fn a_fault_in_a_stage_has_its_place_and_remedy() {
    for (keys, place, words) in [
        ("needs: [a, last]\n  steps: [run: id]", "5:14", "is a later stage"),
        ("needs: lsat\n  steps: [run: id]", "5:10", "did you mean `last`?"),
        ("needs: stage-2\n  steps: [run: id]", "5:10", "cannot need itself"),
        ("needs:\n  steps: [run: id]", "5:3", "`needs: []`"),
        ("id: a\n  steps: [run: id]", "5:7", "on line 3 already has the id"),
        ("steps: [{id: ask, run: id}]", "5:16", "already has the id"),
        ("steps: []", "5:10", "a stage needs at least one step"),
        ("needs: []\n  steps: [run: '{{ steps.ask.state }}']", "6:16", "does not need"),
        ("needs: []\n  steps: [run: \"{{ steps['a-b'].state }}\"]", "6:16", "does not need"),
        ("needs: []\n  when: steps.ask.changed\n  steps: [run: id]", "6:9", "does not need"),
        ("needs: []\n  steps: [sync: {artifact: app, dest: /a}]", "6:28", "does not need"),
        ("steps: [sync: {artifact: ap, dest: /a}]", "5:28", "saves the artifact ap"),
        ("steps: [sync: {artifact: app, src: ., dest: /a}]", "5:38", "one of the two"),
        ("steps: [save: {name: app, src: a}]", "5:24", "two steps save"),
        ("steps: [run: id]\n  rollback: [save: {name: b, src: a}]", "6:27", "belongs in `steps`"),
        ("steps: [run: id]\n  rescue: [wait: 1s]", "6:12", "the one host that failed"),
        ("hosts: '{{ steps.ask.outputs.a }}'\n  steps: [run: id]", "5:10", "`within`"),
        ("within: '{{ steps.ask.outputs.a }}'\n  steps: [run: id]", "5:11", "has no value here"),
        ("any: true\n  batch: 2\n  steps: [run: id]", "6:10", "nothing to batch"),
        ("any: true\n  steps: [{run: id, when: host.name}]", "6:27", "before a host is chosen"),
        ("offline: ignore\n  steps: [run: id]", "5:12", "`skip` or `fail`"),
        ("steps: [approve: {by: [dba]}]", "5:26", "user/NAME or group/NAME"),
        ("steps: [wait: 5]", "5:17", "`5s`"),
        ("steps: [wait: {event: a/b}]", "5:17", "needs `timeout`"),
        ("steps: [{wait: 1s, user: a}]", "5:22", "takes no `user`"),
        ("steps: [{wait: 1s, when: host.name}]", "5:28", "has no value here"),
        ("steps: [wait: {event: a, timeout: 1s, from: user}]", "5:47", "not a source"),
        ("steps: [{run: id, until: 1m, retries: 2}]", "5:28", "give one"),
        ("steps: [{run: id, needs: a}]", "5:21", "belongs in a stage"),
    ] {
        let first = "{id: a, steps: [{id: ask, run: id}, {id: a-b, save: {name: app, src: a}}]}";
        let text =
            format!("hosts: all\nstages:\n- {first}\n- description: x\n  {keys}\n- {{id: last, steps: [run: id]}}");
        assert_fault(load(&text), place, words);
    }
    assert_fault(load("stages: [steps: [run: id]]"), "1:10", "needs `hosts`");
    assert_fault(load("hosts: a\nsteps: [run: id]\nstages: [steps: [run: id]]"), "2:8", "belongs in one of them");
    assert_fault(load(&format!("stages:\n{}", "- steps: [wait: 1s]\n".repeat(201))), "202:3", "200 stages");
}

#[test]
fn narrowing_limits_every_stage_and_is_the_target_only_of_those_with_none() {
    let text = "stages: [{hosts: a, steps: [run: id]}, steps: [run: id], steps: [wait: 1s]]";
    let read = load_with(&[("w.yaml", text)], Overrides::default().hosts("env=test")).unwrap();
    assert_eq!((read.limit.as_str(), read.hosts.as_str()), ("env=test", ""));
    assert!(read.stages.iter().map(|stage| &stage.hosts).eq(["a", "env=test", ""]));
}

#[test]
fn a_pattern_must_match_the_whole_of_each_value() {
    let given = |input: &str, value: &str| {
        let text = format!("hosts: all\nsteps: [run: id]\ninputs:\n  v: {input}");
        load_with(&[("w.yaml", &text)], Overrides::default().input("v", value))
    };
    for (input, good, bad) in [
        (r"{pattern: '[0-9]+(\.[0-9]+)*'}", "1.10", &["1.10; id", "v1", "1\n"][..]),
        ("{pattern: a|ab}", "ab", &["abc", "cab"]),
        ("{type: list, pattern: '[a-z]+|7'}", "a,7", &["a,B", "[[a]]"]),
        ("{required: false, pattern: a}", "", &["b"]),
        ("{pattern: '(a+)+b'}", "aab", &["a".repeat(10_000).as_str()]),
    ] {
        given(input, good).unwrap();
        bad.iter().for_each(|bad| assert_fault(given(input, bad), "4:3", "match the pattern"));
    }
    assert_fault(given("{default: b, pattern: a}", "a"), "4:16", "does not match");
    assert_fault(given("{pattern: 'a)|(.*'}", "b"), "4:16", "regular expression");
    assert_fault(given("{pattern: '(a{999}){999}'}", "b"), "4:16", "limit");
    assert_fault(given("{type: map, pattern: a}", "{}"), "4:27", "a map cannot");
}

#[test]
fn a_file_of_inputs_gives_values_that_single_ones_replace() {
    let dir = directory(&[("w.yaml", "hosts: all\nsteps: [run: id]\ninputs: {a: {}, b: [x], c: {pattern: '[0-9]'}}")]);
    let given = |text: &str, overrides: Overrides| {
        fs::write(dir.path().join("i.yaml"), text).unwrap();
        load_workflow(dir.path().join("w.yaml"), &overrides.inputs_file(dir.path().join("i.yaml")))
    };
    let read = given(r#"{"a": 1.10, "b": ["y", 2], "c": "bad"}"#, Overrides::default().input("c", "3")).unwrap();
    assert!(read.preview().inputs.values().eq([r#""1.10""#, r#"["y",2]"#, "3"]));
    assert_fault(given("a: 1\nc: 12", Overrides::default()), "2:4", "does not match");
    assert_fault(given("a: 1\nd: 2", Overrides::default()), "2:1", "has no input `d`");
    assert_fault(given("a:\nc: 2", Overrides::default()), "3:10", "`a` is required");
    assert_fault(given("[a]", Overrides::default()), "1:1", "`key: value`");
}

#[test]
fn a_used_file_has_its_own_inputs_and_ids_and_takes_the_callers_condition_and_settings() {
    let used = "user: inner\ninputs: {mine: inner, at: {}}\nsteps:\n\
                - {id: one, run: [echo, '{{ inputs.mine }}', '{{ inputs.at }}']}\n\
                - {run: [echo, '{{ steps.one.state }}'], when: steps.one.changed or true, retries: 1}";
    let steps = "- {id: a, use: lib/u.yaml, inputs: {at: '{{ host.name }}'}, when: inputs.mine, retries: 3, user: x}\n\
                 - {id: b-2, use: lib/u.yaml, inputs: {mine: '{{ inputs.mine }}!', at: '{{ inputs.mine }}{{ steps.a_one.outputs.b }}'}}";
    let read = using(steps, used).unwrap();
    assert!(read.steps.iter().map(|step| &step.id).eq(["a_one", "", "b-2_one", ""]));
    assert_eq!(words(&read.steps[0])[1..], ["{{ inputs._use1_mine }}", "{{ host.name }}"]);
    assert_eq!(words(&read.steps[2])[2], r#"{{ ("outer" ~ steps.a_one.outputs.b) }}"#);
    assert_eq!(words(&read.steps[3])[1], r#"{{ steps["b-2_one"].state }}"#);
    assert!(read.inputs.values().eq([r#""inner""#, r#""outer!""#, r#""outer""#]));
    assert_eq!(read.steps[1].when, "inputs.mine and (steps.a_one.changed or true)");
    assert!(read.steps.iter().map(|step| (step.retries, step.user.as_str())).eq([3, 1, 0, 1].map(|n| (n, "inner"))));
}

#[test]
fn a_fault_in_a_use_names_the_file_that_must_change() {
    let plain = "- use: lib/u.yaml";
    let late = "- {use: lib/u.yaml, inputs: {a: '{{ host.name }}'}}";
    for (steps, used, place, words) in [
        (plain, "steps: [run: '{{ inputs.mine }}']", "u.yaml:1:14", "only the inputs that it declares"),
        (plain, "steps: [script: gone.sh]", "u.yaml:1:17", "lib/gone.sh"),
        (plain, "steps: [run: id]\nalways: [run: id]", "u.yaml:2:1", "`always` would be lost"),
        (plain, "stages: [steps: [run: id]]", "u.yaml:1:1", "`stages` would be lost"),
        (plain, "steps: [use: ../w.yaml]", "u.yaml:1:14", "u.yaml -> "),
        (plain, "inputs: {a: {}}\nsteps: [run: id]", "w.yaml:4:8", "beside `use`"),
        ("- use: lib/u.yaml\n- use: lib/u.yaml", "steps: [{id: a, run: id}]", "u.yaml:1:14", "an `id` on the `use`"),
        ("- use: lib/none.yaml", "", "w.yaml:4:8", "cannot read"),
        ("- use: lib", "", "w.yaml:4:8", "not a file"),
        ("- {use: lib/u.yaml, loop: [a]}", "", "w.yaml:4:21", "does not go with `use`"),
        ("- {run: id, inputs: {a: b}}", "", "w.yaml:4:21", "only with `use`"),
        ("- {use: lib/u.yaml, inputs: {b: 1}}", "inputs: {a: 1}\nsteps: [run: id]", "w.yaml:4:30", "no input `b`"),
        ("- {use: lib/u.yaml, inputs: {a: x}}", "inputs: {a: true}\nsteps: [run: id]", "w.yaml:4:33", "`true` or"),
        ("- {use: lib/u.yaml, inputs: {a: '{{ inputs.mine }}'}}", "inputs: {a: {pattern: b}}", "w.yaml:4:33", "match"),
        ("- {use: lib/u.yaml, inputs: {a: '{{ item }}'}}", "", "w.yaml:4:33", "has no value here"),
        ("- {use: lib/u.yaml, inputs: {a: 'x{{ host.name }}'}}", "inputs: {a: [b]}", "w.yaml:4:33", "type list"),
        (late, "inputs: {a: {pattern: b}}\nsteps: [run: id]", "w.yaml:4:33", "known only later"),
        (late, "inputs: {a: b}\nsteps: [script: '{{ inputs.a }}']", "u.yaml:2:17", "frozen at submission"),
        (late, "inputs: {a: b}\nsteps: [{run: id, lock: '{{ inputs.a }}'}]", "u.yaml:2:25", "has no value here"),
        (
            late,
            "inputs: {a: b}\nsteps: [run: [echo, '{% for host in [1] %}{{ inputs.a }}{% endfor %}']]",
            "u.yaml:2:21",
            "rename it",
        ),
    ] {
        let message = using(steps, used).unwrap_err().to_string();
        let first = message.lines().next().unwrap();
        assert!(first.contains(&format!("{place}: ")) && first.contains(words), "{place} {words:?}: {message}");
        assert_eq!(message.contains("used at "), place.starts_with('u'), "{message}");
    }
}

#[test]
fn the_depth_and_the_work_of_uses_have_limits() {
    let nested = |depth: usize, step: &str, copies: usize, last: &str| {
        let file = |level: usize| {
            let steps = step.replace("NEXT", &format!("{}.yaml", level + 1)).repeat(copies);
            let steps = if level == depth { last } else { &steps };
            (format!("{level}.yaml"), format!("hosts: all\ninputs: {{a: x}}\nsteps:\n{steps}"))
        };
        let files = Vec::from_iter((0..=depth).map(file));
        let files = Vec::from_iter(files.iter().map(|(name, text)| (name.as_str(), text.as_str())));
        load_with(&files, Overrides::default()).map_err(|error| error.to_string())
    };
    assert_eq!(nested(8, "- use: NEXT\n", 1, "- run: id").unwrap().steps.len(), 1);
    let growing = |first: &str| format!("- {{use: NEXT, inputs: {{a: '{first}{}'}}}}\n", "{{ inputs.a }}".repeat(30));
    for (read, words) in [
        (nested(9, "- use: NEXT\n", 1, "- run: id"), "limit of 8"),
        (nested(8, "- use: NEXT\n", 20, "- run: id"), "2000 steps"),
        (nested(2, "- use: NEXT\n", 20, &format!("- run: id\n#{}", "x".repeat(1 << 20))), "limit of 8 MiB"),
        (nested(8, &growing(""), 1, "- run: id"), "limit"),
        (nested(8, &growing("{{ host.name }}"), 1, "- run: id"), "limit"),
    ] {
        let message = read.unwrap_err();
        assert!(message.contains(words), "{message:.1000}");
    }
}

#[test]
fn text_from_an_event_is_still_traced_inside_a_used_file() {
    let rule = "name: r\nmatch: a\nworkflow: {hosts: all, steps: [{use: u.yaml, inputs: {a: 'v{{ event.data.a }}'}}]}";
    let dir =
        directory(&[("r.yaml", rule), ("u.yaml", "inputs: {a: {}}\nsteps: [run: [sh, -c, 'echo {{ inputs.a }}']]")]);
    let warnings = load_rule(dir.path().join("r.yaml")).unwrap().preview().warnings();
    assert!(matches!(&warnings[..], [only] if only.contains("from an event")), "{warnings:?}");
}
