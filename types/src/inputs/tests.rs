//! What a runbook may declare, and what its callers may give.

use serde_json::json;

use super::*;
use crate::Step;

fn input(kind: InputKind) -> Input {
    Input { name: "v".into(), kind, required: true, ..Default::default() }
}

fn with_choices(kind: InputKind, choices: &[Json]) -> Input {
    Input { choices: choices.iter().map(Json::to_string).collect(), ..input(kind) }
}

fn with_pattern(pattern: &str) -> Input {
    Input { pattern: pattern.into(), ..input(InputKind::String) }
}

fn range(min: &str, max: &str) -> Input {
    Input { min: Some(min.into()), max: Some(max.into()), ..input(InputKind::Number) }
}

fn optional(default: Option<Json>, input: Input) -> Input {
    Input { required: false, default: default.map(|value| value.to_string()), ..input }
}

fn runbook(declared_inputs: Vec<Input>) -> Workflow {
    Workflow { templates: true, declared_inputs, ..Workflow::new("all", Step::exec(["true"])) }
}

/// The value that the input `v` gets, and whether that is untrusted.
fn bound(input: Input, given: &[(&str, &str)]) -> Result<(Json, bool), String> {
    let mut workflow = runbook(vec![input]);
    workflow.check_declared_inputs(&Meter::default()).unwrap();
    let given = given.iter().map(|(name, text)| (name.to_string(), text.to_string())).collect();
    workflow.bind_inputs(&given, &Meter::default()).map_err(|refusal| refusal.message)?;
    Ok((serde_json::from_str(&workflow.inputs["v"]).unwrap(), workflow.declared_inputs[0].is_untrusted))
}

#[test]
fn a_text_is_read_as_its_type_and_is_trusted_only_if_the_author_wrote_it() {
    use InputKind::*;
    for (input, text, value, is_untrusted) in [
        (input(Any), "1.10", json!("1.10"), true),
        (input(Any), "3", json!(3), true),
        (input(String), "{{ 1 + 1 }}", json!("{{ 1 + 1 }}"), true),
        (input(Host), " Web-1 ", json!("web-1"), true),
        (input(List), "a, 2,", json!(["a", 2]), true),
        (input(List), r#"[a, "b,c", 1.10, [no]]"#, json!(["a", "b,c", "1.10", ["no"]]), true),
        (input(Map), r#"{"a": {1: true}, "b": "\u00e9"}"#, json!({"a": {"1": true}, "b": "é"}), true),
        (range("1", "5"), "5", json!(5), true),
        (with_pattern("(?s).*"), "a\n\tb", json!("a\n\tb"), true),
        (optional(None, range("1", "5")), "", json!(""), true),
        (optional(Some(json!("a b")), input(String)), "a", json!("a"), true),
        (optional(Some(json!("a b")), input(String)), "a b", json!("a b"), false),
        (input(Boolean), "Yes", json!(true), false),
        (with_choices(Any, &[json!("nginx"), json!("3")]), "3", json!("3"), false),
        (with_choices(String, &[json!("nginx")]), "NGINX ", json!("nginx"), false),
        (with_choices(List, &[json!("-a"), json!(2)]), "2,-a", json!([2, "-a"]), false),
    ] {
        assert_eq!(bound(input, &[("v", text)]), Ok((value, is_untrusted)), "{text}");
    }
    assert_eq!(bound(optional(Some(json!("/srv")), input(Any)), &[]), Ok((json!("/srv"), false)));
}

#[test]
fn a_bad_value_is_refused_with_the_inputs_name_and_the_cause() {
    use InputKind::*;
    let (long, deep) = ("a".repeat(MAX_VALUE_BYTES + 1), "[".repeat(40) + &"]".repeat(40));
    let many = "a,".repeat(32_000);
    for (input, text, cause) in [
        (Input { kind: List, ..with_pattern("[a-z]{1,200}") }, many.as_str(), "too long to match its 32000 items"),
        (input(Any), " ", "it is required, and its value is empty"),
        (input(List), ",", "its list is empty"),
        (input(Number), "3x", "`3x` is not a number"),
        (input(Boolean), "maybe", "`true` or `false`"),
        (input(Map), "[a]", "is not a map"),
        (input(Map), "{a: 1, a: 2}", "is not a map"),
        (input(List), "[&a [b], *a]", "is not a list"),
        (input(List), deep.as_str(), "is not a list"),
        (input(Any), long.as_str(), "larger than the limit of 64"),
        (input(Host), "ALL", "reserved"),
        (input(Host), "web-*", "invalid host name"),
        (input(Host), "web-1,db-1", "invalid host name"),
        (with_choices(Any, &[json!("nginx"), json!(2)]), "sshd", "`sshd` is not one of its choices: `nginx`, `2`"),
        (with_choices(List, &[json!("a")]), "a,b", "`b` is not one of its choices"),
        (with_choices(String, &[json!("ab"), json!("AB")]), "Ab", "not one of its choices"),
        (with_pattern(r"\d|\d\d"), "123", r"`123` does not match the pattern `\d|\d\d`"),
        (with_pattern("a"), "a\n", "does not match"),
        (range("1", "5"), "0.5", "less than its `min`, which is 1"),
        (range("1", "9007199254740992"), "9007199254740993", "more than its `max`"),
        (input(Any), "a\nb", "U+000A; only a `pattern`"),
        (with_pattern("(?s).*"), "a\0", "U+0000"),
        (input(Any), "\u{1b}[2J", r"`\u{1b}[2J` holds the control character"),
        (input(Any), "a\u{202e}b", "U+202E"),
        (input(Map), r#"{"a": [{"\u0000": 1}]}"#, "U+0000"),
    ] {
        let message = bound(input, &[("v", text)]).unwrap_err();
        assert!(message.starts_with("input `v`: ") && message.contains(cause), "{cause}: {message}");
    }
}

#[test]
fn inputs_that_are_unknown_missing_or_too_large_together_are_refused() {
    let service = || with_choices(InputKind::Any, &[json!("nginx")]);
    assert_eq!(bound(service(), &[("w", "a")]).unwrap_err(), "the runbook has no input `w`; it has `v`");
    assert!(
        bound(service(), &[]).unwrap_err().ends_with("is required; give it with --input v=VALUE, as one of `nginx`")
    );
    assert!(bound(service(), &[("v", &"a".repeat(MAX_GIVEN_BYTES))]).unwrap_err().contains("together"));
}

#[test]
fn a_declaration_that_contradicts_itself_is_refused() {
    use InputKind::*;
    for (inputs, cause) in [
        (vec![Input { name: "a b".into(), ..input(Any) }], "cannot name an input"),
        (vec![input(Any), input(Any)], "declared twice"),
        (vec![input(Any); Input::MAX_COUNT + 1], "1000 inputs"),
        (vec![Input { default: Some("1".into()), ..input(Any) }], "never use its default"),
        (vec![optional(Some(json!(9)), range("1", "5"))], "more than its `max`"),
        (vec![optional(Some(json!("9")), input(Number))], "is not a number"),
        (vec![range("5", "1")], "less than `min`"),
        (vec![with_pattern("a)|(b")], "regular expression"),
        (vec![with_choices(Number, &[json!("a")])], "is not a number"),
        (vec![with_choices(Host, &[json!("all")])], "reserved"),
        (vec![with_choices(Any, &vec![json!(1); MAX_CHOICES + 1])], "1000 choices"),
        (vec![Input { within: "{{ inputs.v }}".into(), ..input(Host) }], "cannot be a template"),
        (vec![Input { within: "all".into(), ..input(String) }], "for `type: host`"),
    ] {
        let message = runbook(inputs).check_declared_inputs(&Meter::default()).unwrap_err().message;
        assert!(message.contains(cause), "{cause}: {message}");
    }
}
