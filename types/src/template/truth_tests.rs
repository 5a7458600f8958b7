//! One rule of truth holds in every condition, and inserted values stay as they are.

use serde_json::json;

use super::*;

/// Conditions that hold exactly if `X` does.
const CONDITIONS: [&str; 28] = [
    "X",
    "X | bool",
    "not not X",
    "X and true",
    "true and X",
    "X or false",
    "false or X",
    "not (not X or false)",
    "(X and 1) or (X and 2)",
    "(X and true) | bool",
    "(X and true) | default(true)",
    "(X and true) if true else 1",
    "true if X else false",
    "X | ternary(true, false)",
    "(X and true) is truthy",
    "[X] | select | list",
    "not [X] | reject | list",
    "[{'a': X}] | selectattr('a') | list",
    "[X] | map('bool') | first",
    "[X] is any",
    "[X, 1] is all",
    "(X and true) is true",
    "(X and true) is not false",
    "(X and true) == true",
    "false != (X and true)",
    "(X and true) | default(false, true)",
    "(X and true) | lower | trim | bool",
    "[X and true, true] is all",
];

/// Templates that write `y` exactly if `X` holds.
const BRANCHES: [&str; 17] = [
    "{% if X %}y{% endif %}",
    "{% if false %}{% elif X and X %}y{% endif %}",
    "{% for i in [1] if X and i %}y{% endfor %}",
    "{{ '' if not X else 'y' }}",
    "{% set go = X and true %}{% if go %}y{% endif %}",
    "{% set a = X and true %}{% set b = a or false %}{{ 'y' if b else '' }}",
    "{% with go = X and true %}{% if go %}y{% endif %}{% endwith %}",
    "{% set n = namespace(text='y') %}{% set n.go = X and true %}{% if n.go %}{{ n.text }}{% endif %}",
    "{% set go = X and 'y' %}{% if go %}{{ go }}{% endif %}",
    "{% set a = X and 'y' %}{% set b = a %}{% if b %}{{ b }}{% endif %}",
    "{% set go = X and true %}{% if go == true %}y{% endif %}",
    "{% macro m(go) %}{% if go %}y{% endif %}{% endmacro %}{{ m(X and true) }}",
    "{% macro m(a, go) %}{% if go %}{{ go }}{% endif %}{% endmacro %}{{ m(1, go=X and 'y') }}",
    "{% macro m(go=X and true) %}{% if go %}y{% endif %}{% endmacro %}{{ m() }}",
    "{% set o = {'go': X and true} %}{% if o.go %}y{% endif %}",
    "{% set o = dict(go=X and true) %}{% if o.go %}y{% endif %}",
    "{% set n = namespace(go=X and true) %}{% if n.go %}y{% endif %}",
];

#[test]
fn text_that_spells_false_is_false_in_every_condition() {
    let falsehoods = json!(["false", "False", " NO\n", "off", "0", "", false, 0, null, []]);
    let truths = json!(["true", "yes", "1", "0.0", "none", "false alarm", true, 2, ["false"]]);
    for (values, holds) in [(falsehoods, false), (truths, true)] {
        for value in values.as_array().unwrap() {
            let context = || Context::default().with("inputs", &json!({"v": value}));
            // A literal is folded while compiling, and so takes another path.
            for x in ["inputs.v".to_owned(), value.to_string().replace("null", "none")] {
                for condition in CONDITIONS {
                    let source = condition.replace('X', &x);
                    assert_eq!(context().holds(&source).unwrap(), holds, "{source} with {value}");
                }
                for source in BRANCHES.map(|branch| branch.replace('X', &x)) {
                    assert_eq!(context().render(&source).unwrap() == "y", holds, "{source} with {value}");
                }
            }
        }
    }
}

#[test]
fn the_tests_true_and_false_agree_with_comparisons() {
    for value in [json!("true"), json!(" False"), json!("no"), json!(true), json!(false), json!(null)] {
        let context = Context::default().with("inputs", &json!({"v": value}));
        for word in ["true", "false"] {
            let [test, comparison] =
                ["is", "=="].map(|operator| context.holds(&format!("inputs.v {operator} {word}")).unwrap());
            assert_eq!(test, comparison, "{value} is {word}");
        }
    }
}

#[test]
fn where_its_value_is_used_or_passes_over_only_empty_text() {
    let context = Context::default().with("inputs", &json!({"no": "no", "zero": "0", "empty": ""}));
    for (source, text) in [
        ("{{ inputs.no or 'yes' }} {{ 'no' or 'yes' }} {{ inputs.empty or inputs.zero or 80 }}", "no no 0"),
        ("{{ inputs.no and 'x' }} {{ inputs.zero | default(80, true) }}", "x 0"),
        ("{% set port = inputs.zero or 80 %}{% if port %}-{% endif %}{{ port }}", "-0"),
        ("{% macro m(a) %}{{ a }}{% endmacro %}{{ m(inputs.zero or 80) }}", "0"),
        ("{% set o = {'a': inputs.zero or 80} %}{{ o }}{{ (inputs.no or 'yes') | upper }}", r#"{"a":"0"}NO"#),
        ("{% set a = inputs.zero or 80 %}{% set b = a %}{{ b }}", "0"),
        ("{% set n = namespace() %}{% set n.a = inputs.zero or 80 %}{{ n }}", r#"{"a":"0"}"#),
        ("{% if (inputs.no or 'yes') == 'no' %}same{% endif %}", "same"),
    ] {
        assert_eq!(context.render(source).unwrap(), text, "{source}");
    }
    assert_eq!(context.evaluate("[inputs.zero or 1]").unwrap(), json!(["0"]));
    assert_eq!(context.evaluate("inputs.zero or 1").unwrap(), json!("0"));
}

#[test]
fn nested_arguments_that_serve_both_ways_compile_in_linear_time() {
    let calls = format!("{}'0'{}", "m(".repeat(40), " or 'x')".repeat(40));
    let source = format!("{{% macro m(a) %}}{{{{ a if a else a }}}}{{% endmacro %}}{{{{ {calls} }}}}");
    assert_eq!(Context::default().render(&source).unwrap(), "0");
}

#[test]
fn an_undefined_condition_is_still_an_error() {
    let context = Context::default().with("inputs", &json!({}));
    for source in ["inputs.v", "not inputs.v", "inputs.v or true", "true and inputs.v", "inputs.v | bool"] {
        assert!(context.holds(source).unwrap_err().to_string().contains("undefined"), "{source}");
    }
    assert!(context.render("{% if inputs.v %}{% endif %}").is_err());
    assert!(!context.holds("[{}] | selectattr('up') | list").unwrap());
}
