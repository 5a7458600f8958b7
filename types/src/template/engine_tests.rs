//! Pins the behaviour of minijinja that the compiler cannot check.
//!
//! A new instruction, token or kind of node fails an exhaustive match. A change in what an existing one does or costs
//! would compile, so each such assumption has a test here. If one fails after an upgrade, review the code that its
//! comment names before changing what it expects.

use std::collections::BTreeSet;

use minijinja::machinery::{self, CodeGenerator};
use minijinja::{AutoEscape, Environment, ErrorKind, Value};
use serde_json::{Value as Json, json};

use super::*;

/// Templates that between them use every statement and operator, each with its output, its fuel and its meter charge.
const SAMPLES: &[(&str, &str, u64, u64)] = &[
    ("a {{ inputs.n + 1 - 2 * inputs.n }} {{ -inputs.n / 2 }}", "a -2 -1.5", 21, 382),
    ("{{ inputs.n // 2 }} {{ inputs.n % 2 }} {{ inputs.n ** 2 }} {{ 2 * 3 + 1 }}", "1 1 9 7", 21, 480),
    (
        "{{ inputs.n == 3 }} {{ inputs.n != 3 }} {{ inputs.n < 3 }} {{ inputs.n <= 3 }}",
        "true false false true",
        24,
        483,
    ),
    (
        "{{ inputs.n > 3 }} {{ inputs.n >= 3 }} {{ 1 in inputs.list }} {{ 1 not in inputs.list }}",
        "false true true false",
        27,
        499,
    ),
    ("{{ 1 < inputs.n <= 3 == inputs.n != 4 > 2 >= 1 not in [5] }} {{ 9 < inputs.n < 5 }}", "true false", 57, 553),
    ("{{ 1 in inputs.list != 2 }} {{ 7 not in inputs.list != 2 }}", "true true", 30, 363),
    (
        "{{ inputs.n and inputs.list or 0 }} {{ not inputs.n }} {{ 1 if inputs.n is odd else 2 }}",
        "[1,2,3] false 1",
        22,
        475,
    ),
    (
        "{{ inputs.list[1:] }} {{ inputs.text[::100] }} {{ inputs.text[-1] }} {{ inputs.list ~ '' }}",
        "[2, 3] aaaaaa b [1, 2, 3]",
        32,
        605,
    ),
    (
        "{{ [inputs.n, (inputs.n,), {inputs.n: 1}] }} {{ dict(a=inputs.n, **{'b': 1}) }}",
        "[3,[3],{\"3\":1}] {\"a\":3,\"b\":1}",
        42,
        644,
    ),
    ("{{ range(*inputs.list) | list }} {{ [dict][0](a=1) }}", "[1] {\"a\":1}", 27, 429),
    ("{% for i in inputs.list if i > 1 %}{{ loop.changed(i) }}{% else %}-{% endfor %}", "truetrue", 56, 491),
    (
        "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i > 2 %}{% break %}{% endif %}{{ i }}{% endfor %}",
        "02",
        52,
        592,
    ),
    (
        "{% for i in [[1, [2]], 3] recursive %}\
         {% if i is sequence %}{{ loop(i) }}{% else %}{{ i }}{% endif %}{% endfor %}",
        "123",
        57,
        668,
    ),
    (
        "{% macro m(a=inputs.n + 1) %}{{ a }}{{ caller() }}{% endmacro %}{% call m() %}{{ [1] * 2 }}{% endcall %}",
        "4[1, 1]",
        31,
        622,
    ),
    (
        "{% set n = namespace() %}{% set n.a = [inputs.n] %}{% with (a, b) = (n.a, 2) %}{{ a }}{{ b }}{% endwith %}",
        "[3]2",
        29,
        672,
    ),
    ("{% set a | upper %}a{% endset %}{% filter trim %} {{ a }} {% endfilter %}{% do range(1) %}", "A", 17, 457),
    ("{% autoescape true %}{{ '<' | escape }}{% endautoescape %}", "&lt;", 6, 236),
    ("{{ inputs.list | map('string') | select('gt', 1) | sort(reverse=true) | join('-') }}", "3-2", 39, 501),
    (
        "{{ inputs.text | upper | length }} {{ inputs.list | tojson }} {{ inputs.text is startingwith('ab') }}",
        "600 [1, 2, 3] true",
        73,
        517,
    ),
];

fn inputs() -> Json {
    json!({"n": 3, "list": [1, 2, 3], "text": "ab".repeat(300)})
}

/// Renders a template as the product does. Returns its output, its fuel and its meter charge.
fn instrumented(source: &str) -> (String, u64, u64) {
    let meter = Meter::default();
    let context = Context::new(&meter).with("inputs", &inputs());
    meter.take();
    let output = context.render(source).unwrap_or_else(|error| panic!("{source}: {error}"));
    (output, context.spent_fuel(), meter.take())
}

/// Renders a template from the instructions that the engine alone compiles. Returns its output and its fuel.
fn uninstrumented(source: &str) -> (String, u64) {
    let mut generator = CodeGenerator::new("template", source);
    generator.compile_stmt(&machinery::parse(source, "template", TEXT_ENV.syntax().clone()).unwrap());
    let (code, blocks) = generator.finish();
    let root = Context::default().with("inputs", &inputs()).root();
    let mut output = String::new();
    let mut sink = machinery::make_string_output(&mut output);
    let (_, state) = machinery::eval(&TEXT_ENV, &code, root, &blocks, &mut sink, AutoEscape::None).unwrap();
    let (fuel, _) = state.fuel_levels().unwrap();
    usage::take();
    (output, fuel)
}

/// Fuel decides which stored templates still run, and the meter decides how the leader divides its rounds.
#[test]
fn every_construct_keeps_its_output_and_its_cost() {
    for &(source, output, fuel, charge) in SAMPLES {
        assert_eq!(instrumented(source), (output.to_owned(), fuel, charge), "{source}");
    }
}

/// The added instructions assume the order of operands on the stack, and which fields are jump targets.
#[test]
fn added_instructions_change_no_output() {
    // The engine can assign only to its own type of namespace, which ours replaces.
    for &(source, ..) in SAMPLES.iter().filter(|(source, ..)| !source.contains("namespace")) {
        assert_eq!(instrumented(source).0, uninstrumented(source).0, "{source}");
    }
}

/// The refunds in `probe` assume which instructions take fuel and which are free.
#[test]
fn probes_refund_exactly_the_fuel_that_they_take() {
    let long_name = "x".repeat(weight::BYTES_PER_VALUE);
    for body in [
        "{% set x = inputs.list[i] %}",
        "{% set x = inputs.text[i:3] %}",
        "{% set x = i ~ i %}",
        "{% set x = loop.changed(i) %}",
        "{% with %}{% endwith %}",
        "{% macro m() %}{% endmacro %}",
        &format!("{{% set {long_name} = 1 %}}"),
    ] {
        let source = format!("{{% for i in inputs.list %}}{body}{{% endfor %}}");
        assert_eq!(instrumented(&source).1, uninstrumented(&source).1, "{body}");
    }
}

/// Every link of a chain but the last is compiled differently from a comparison that stands alone.
#[test]
fn each_operator_means_the_same_in_a_chain_as_alone() {
    let values = [json!(3), json!("3"), json!("10"), json!("a"), json!(["3"]), json!(null)];
    for operator in ["==", "!=", "<", "<=", ">", ">=", "in", "not in"] {
        for (left, right) in values.iter().flat_map(|left| values.iter().map(move |right| (left, right))) {
            let context = Context::default().with("inputs", &json!({"a": left, "b": right}));
            let alone = context.holds(&format!("inputs.a {operator} inputs.b")).ok();
            for chain in [
                format!("inputs.a {operator} inputs.b == inputs.b"),
                format!("inputs.a == inputs.a {operator} (inputs.b if 0 < inputs | length < 9) == inputs.b"),
            ] {
                assert_eq!(context.holds(&chain).ok(), alone, "{chain} with {left} and {right}");
            }
        }
    }
}

/// `rewrite` hides an operand from constant folding by wrapping it in a filter, even one deep inside a literal.
#[test]
fn the_engine_folds_no_constant_through_a_filter() {
    let folds = |source| machinery::parse_expr(source).unwrap().as_const().is_some();
    assert!(folds("1 + 1") && folds("[1]"));
    for source in ["1 | abs", "(1 | abs) + 1", "1 < (2 | abs) < 3", "[1 | abs]", "{1: 1 | abs}", "[[1]]", "[1][0]"] {
        assert!(!folds(source), "{source}");
    }
}

/// `nesting` reserves stack for no more levels than the parser accepts.
#[test]
fn the_parser_refuses_more_brackets_than_the_stack_is_sized_for() {
    let levels = nesting::MAX_BRACKETS + 1;
    let brackets = format!("{{{{ {}1{} }}}}", "(".repeat(levels), ")".repeat(levels));
    let blocks = "{% if 1 %}".repeat(levels) + &"{% endif %}".repeat(levels);
    for source in [brackets, blocks] {
        let result =
            stacker::grow(32 << 20, || machinery::parse(&source, "template", TEXT_ENV.syntax().clone()).map(drop));
        assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::SyntaxError), "{source:.40}");
    }
}

/// `price` refuses to print a value that the fuel could not pay for, and `tojson` is charged through `pprint`.
#[test]
fn the_engine_charges_for_printing_at_the_assumed_rate() {
    let mut state = TEXT_ENV.empty_state();
    let printed = state.apply_filter("pprint", &[Value::from("a".repeat(40_000))]).unwrap();
    let expected = printed.as_str().unwrap().len() as u64 / price::PRINTED_BYTES_PER_FUEL;
    let (fuel, _) = state.fuel_levels().unwrap();
    // A sixteenth of the charge is made by the instruction that calls the filter, which this call bypasses.
    assert!(fuel.abs_diff(expected * 15 / 16) <= 2, "{fuel} instead of {expected}");
}

/// A built-in that an upgrade adds would run with no charge for its arguments, until `price` lists it.
#[test]
fn every_built_in_is_priced_or_takes_constant_time() {
    // The engine lists its filters and tests only in its `Debug` text. If that changes form, this test fails.
    let listing = format!("{:?}", Environment::new());
    let unpriced = |field: &str, alias: fn(&str) -> &str| {
        let (_, rest) = listing.split_once(&format!("{field}: [")).unwrap();
        let (names, _) = rest.split_once(']').unwrap();
        BTreeSet::from_iter(names.split(", ").map(|name| name.trim_matches('"')).filter(|name| alias(name) == *name))
    };
    assert_eq!(unpriced("filters", price::filter_alias), BTreeSet::from(["abs", "bool", "d", "default"]));

    let constant_time = "boolean defined divisibleby escaped even false float int integer mapping none number odd \
        safe sequence string true undefined";
    // `compare` replaces these with tests that charge for themselves.
    let comparisons = "eq equalto == ne != lt lessthan < le <= gt greaterthan > ge >= in";
    let expected = BTreeSet::from_iter(constant_time.split(' ').chain(comparisons.split(' ')));
    assert_eq!(unpriced("tests", price::test_alias), expected);

    let globals = BTreeSet::from_iter(TEXT_ENV.globals().map(|(name, _)| name));
    assert_eq!(globals, BTreeSet::from(["dict", "joiner", "namespace", "range"]));
}
