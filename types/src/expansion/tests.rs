//! What is expanded at submission, and what that costs.

use serde_json::json;

use super::*;
use crate::{FileSync, Rule};

/// What submission says of a second step, given the input `v`.
fn refusal(step: Step, value: Json) -> String {
    let mut workflow = Workflow::new("all", Step::default());
    workflow.steps.push(step);
    workflow.inputs.insert("v".into(), value.to_string());
    workflow.freeze(&Meter::default()).err().map(|refusal| refusal.message).unwrap_or_default()
}

fn sync(sync: FileSync) -> Step {
    Step { action: Action::Sync(sync), ..Default::default() }
}

#[test]
fn an_inserted_value_cannot_turn_delete_on_the_directory_above() {
    for dest in ["/srv/{{ inputs.v }}", "/srv/{{ host.name }}/{{ inputs.v }}"] {
        let step = sync(FileSync { dest: dest.into(), delete: true, ..Default::default() });
        for value in ["", " ", ".", "/", "..", "a/../.."] {
            assert!(refusal(step.clone(), json!(value)).contains("prune"), "{dest} {value:?}");
        }
        assert_eq!(refusal(step, json!("app/v1..2")), "");
    }
}

#[test]
fn a_setting_that_comes_to_nothing_is_not_taken_for_its_default() {
    let text = || "{{ inputs.v }}".to_owned();
    for (key, step) in [
        ("owner", sync(FileSync { owner: text(), ..Default::default() })),
        ("group", sync(FileSync { group: text(), ..Default::default() })),
        ("cwd", Step { cwd: text(), ..Default::default() }),
        ("user", Step { user: text(), ..Default::default() }),
    ] {
        assert_eq!(refusal(step, json!("")), format!("step 2: {key}: the template gives no text"));
    }
}

#[test]
fn a_missing_key_is_found_at_submission_unless_a_condition_guards_it() {
    let step =
        |when: &str| Step { cwd: "{{ host.name }}/{{ inputs.v.b }}".into(), when: when.into(), ..Default::default() };
    for (when, refused) in [("", true), ("inputs.v.a", true), ("inputs.v.b", true), ("inputs.v.b is defined", false)] {
        assert_eq!(refusal(step(when), json!({"a": 1})).contains("undefined"), refused, "{when}");
    }
}

#[test]
fn loops_are_refused_as_soon_as_they_outgrow_a_run() {
    let refused = |count| {
        let steps = vec![Step { items_from: "inputs.p".into(), ..Step::exec(["id"]) }; count];
        let inputs = [("p".into(), json!(vec!["x".repeat(200); 1_000]).to_string())].into();
        let meter = Meter::default();
        let refusal = Workflow { steps, inputs, ..Default::default() }.freeze(&meter).unwrap_err();
        assert!(refusal.message.contains("too large"), "{refusal}");
        meter.take()
    };
    assert_eq!(refused(10), refused(2_000));
}

#[test]
fn a_long_unknown_name_is_refused_in_few_words() {
    let mut workflow = Workflow::new("all", Step::exec([format!("{{{{ inputs.{} }}}}", "a".repeat(400_000))]));
    workflow.inputs.insert("b".repeat(400_000), "1".into());
    let message = workflow.check_templates(false, &Meter::default()).unwrap_err().message;
    assert!(message.contains("undefined") && message.len() < 300, "{message}");
}

#[test]
fn a_rule_compiles_its_condition_once() {
    let rule = Rule { when: vec!["event.data == 1"; 100].join(" or "), ..Default::default() };
    let meter = Meter::default();
    let [first, second] = [(); 2].map(|()| rule.wants(r#"{"data": 1}"#, &meter).map(|_| meter.take()).unwrap());
    assert!(second < first / 10, "{first} and then {second}");
}

#[test]
fn a_stored_rule_that_passes_a_limit_fails_its_events_and_does_not_wait() {
    let rule = Rule { name: "r".into(), tag: "t".into(), when: vec!["1"; 70_000].join("+"), ..Default::default() };
    assert!(rule.check().unwrap_err().message.contains("limit"));
    assert!(rule.trigger().is_ok());
    assert!(rule.wants("{}", &Meter::default()).unwrap_err().message.contains("limit"));
}
