//! What the library's functions give, and how they refuse.

use serde_json::{Value as Json, json};

use super::*;
use crate::template::{Context, Meter, NAMES};

/// Each expression of the samples, and Ansible's value for it.
fn samples() -> Vec<(&'static str, Json)> {
    let lines = Vec::from_iter(include_str!("ansible.txt").lines().skip(1));
    lines.as_chunks().0.iter().map(|[source, value]| (*source, serde_json::from_str(&value[3..]).unwrap())).collect()
}

fn evaluate(source: &str) -> Result<Json, String> {
    let result = |state, changed| json!({"state": state, "changed": changed});
    let steps = json!({"a": result("succeeded", true), "b": result("timed_out", false), "c": result("skipped", false)});
    let context = Context::default().with("inputs", &json!({"n": "3"})).with("steps", &steps);
    context.evaluate(source).map_err(|error| error.to_string())
}

#[test]
fn each_sample_gives_what_it_gave_in_ansible() {
    let wrong = samples().into_iter().filter_map(|(source, expected)| {
        let found = evaluate(source);
        (found.as_ref() != Ok(&expected)).then(|| format!("{source}\n  {found:?}\n  {expected}\n"))
    });
    let wrong = String::from_iter(wrong);
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
fn every_function_has_a_sample_and_is_in_the_manual() {
    let tests = [include_str!("ansible.txt"), include_str!("tests.rs")].concat();
    let manual = include_str!("../../../../docs/templates.md");
    for function in [&FILTERS[..], &TESTS, &METHODS].concat().into_iter().flatten() {
        let has_word =
            |text: &str| text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == function.name);
        assert!(has_word(&tests) && has_word(manual), "{}", function.name);
    }
}

#[test]
fn what_ansible_does_otherwise_or_not_at_all() {
    for (source, expected) in [
        ("['false', 'no', '0', 'yes', 'x'] | map('ternary', 1, 0) | list", json!([0, 0, 0, 1, 1])),
        ("true | ternary('a', inputs.missing)", json!("a")),
        ("['a'.ljust(inputs.n), inputs.n | pow(2)]", json!(["a  ", 9.0])),
        (r"'ab c' | regex_replace('\b(a)(b)', '\2\1')", json!("ba c")),
        (r"'é-1' | regex_findall('[[:digit:]]|\\p{Latin}')", json!(["é", "1"])),
        ("[1, true] | quote", json!("'[1,true]'")),
        ("'w6k' | b64decode", json!("é")),
        ("'1.0a' is version('1.0.1', '>')", json!(true)),
        ("'%F' | strftime('2031-01-05T23:30:00-02:00')", json!("2031-01-06")),
        ("[steps.a is changed, steps.a is succeeded, steps.a is failed]", json!([true, true, false])),
        ("[steps.b is failed, steps.b is success, steps.c is skipped]", json!([true, false, true])),
        ("[inputs.get('n'), inputs.get('m', 4), inputs.keys()]", json!(["3", 4, ["n"]])),
    ] {
        assert_eq!(evaluate(source), Ok(expected), "{source}");
    }
    let joined = "{% set comma = joiner() %}{% for n in [1, 2, 3] %}{{ comma() }}{{ n }}{% endfor %}";
    assert_eq!(Context::default().render(joined).unwrap(), "1, 2, 3");
}

/// A change would move the minute of every cron job whose time a template spreads over the hosts.
#[test]
fn a_seed_always_gives_the_same_choice_and_seeds_spread_evenly() {
    assert_eq!(evaluate("60 | random(seed='web-1')"), Ok(json!(55)));
    assert_eq!(evaluate("range(5) | shuffle(seed='web-1')"), Ok(json!([3, 1, 0, 2, 4])));
    let chosen =
        "{% for seed in range(300) %}{{ 9 | random(3, 2, seed) }}{{ ['a', 'b'] | random(seed=seed) }}{% endfor %}";
    let chosen = Context::default().render(chosen).unwrap();
    let counts = ['3', '5', '7', 'a', 'b'].map(|choice| chosen.matches(choice).count());
    assert!(counts.iter().sum::<usize>() == 600 && counts.iter().all(|count| *count > 70), "{counts:?}");
}

#[test]
fn a_bad_call_names_its_cause() {
    for (source, cause) in [
        ("inputs.missing | quote", "undefined"),
        ("[inputs.missing] | to_json", "undefined"),
        ("inputs.missing.split()", "undefined"),
        ("inputs.missing | ternary(1, 2)", "undefined"),
        ("inputs.get(inputs.missing)", "undefined"),
        ("inputs.missing | mandatory('set the port')", "set the port"),
        ("'a' | regex_replace", "`pattern` is missing"),
        ("'a' | regex_replace('a', 'b', ignore_case=true)", "no argument `ignore_case`"),
        ("'a' | basename(1)", "too many arguments"),
        ("'a' | center(3, width=4)", "`width` twice"),
        ("'a' | regex_search('(a')", "unclosed group"),
        ("'a' | regex_search('a(?=b)')", "look-around"),
        (r"'a' | regex_replace('a', '\\1')", "the pattern's groups"),
        ("'aa' | regex_replace('a', mandatory_count=1)", "matches 2 times"),
        ("[1] | basename", "expected text, but found a list"),
        ("'ab' | union(['a'])", "expected a list"),
        ("'{' | from_json", "not JSON"),
        ("'a: [' | from_yaml", "not YAML"),
        ("'&a [*a]' | from_yaml", "inside its own value"),
        ("'%' | b64decode", "expected base64"),
        ("'/w==' | b64decode", "not UTF-8"),
        ("'' is version('1')", "expected a version"),
        ("'1' is version('1', '=>')", "operators"),
        ("60 | random", "seed=host.name"),
        ("'%F' | strftime", "no clock"),
        ("'1 MX' | human_to_bytes", "a unit"),
        ("'a'.split('')", "separator is empty"),
        ("inputs.n is failed", "a step's result"),
        ("(3).split()", "no method named split"),
    ] {
        let error = evaluate(source).expect_err(source);
        assert!(error.contains(cause), "{source}: {error}");
    }
}

#[test]
fn an_unknown_method_is_found_without_expanding_but_a_stored_template_keeps_working() {
    let meter = Meter::default();
    for (source, cause) in [
        ("{% if false %}{{ host.name.startwith('a') }}{% endif %}", "no method `startwith`"),
        ("{% if false %}{% do [].append(1) %}{% endif %}", "`namespace`"),
        ("{% if false %}{{ [] | map('uper') }}{% endif %}", "no filter `uper`"),
        ("{% if false %}{{ [] | selectattr('a', 'mach') }}{% endif %}", "no test `mach`"),
    ] {
        assert!(meter.check_methods(source, false).unwrap_err().to_string().contains(cause), "{source}");
        assert!(meter.check(source, &NAMES).is_ok());
        assert_eq!(Context::default().render(source).unwrap(), "");
    }
    let kept = "{% macro m() %}a{% endmacro %}{% set n = namespace(f=m) %}{% set n.g = m %}\
        {{ n.f() }}{{ n.g() }}{{ {'h': m}.h() }}{{ {'keys': m}.keys() }}\
        {% for i in [1] %}{{ loop.cycle('b') }}{% endfor %}";
    assert!(meter.check_methods(kept, false).is_ok());
    assert_eq!(Context::default().render(kept).unwrap(), "aaaab");
    assert_eq!(meter.check("{{ inputs.items() }} {{ host.name.upper() }}", &NAMES).unwrap(), ["host.name", "inputs"]);
}

#[test]
fn only_what_the_first_release_lacks_needs_the_feature() {
    let meter = Meter::default();
    for (source, _) in samples() {
        assert!(meter.uses_library(source, true), "{source}");
    }
    assert!(meter.uses_library("{{ joiner()() }}", false));
    assert!(!meter.uses_library("{{ [7 % 2] | map('bool') | select('true') | join | safe }}{{ 'a' | split }}", false));
}
