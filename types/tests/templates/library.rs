//! The filters, tests and methods that are not the engine's own stay within the same bounds.

use leasehand_types::template::Context;
use serde_json::json;

use crate::{assert_passes_limit, outcome};

const START: &str = "{% set big = 'a' * 900000 %}{% set names = inputs.names %}";

#[test]
fn no_call_makes_a_value_past_the_limits() {
    let laughs = String::from_iter((1..40).map(|level| format!("- &a{level} [*a{0}, *a{0}]\\n", level - 1)));
    let tower = String::from_iter((1..400).map(|level| format!("- &a{level} [*a{}]\\n", level - 1)));
    for expression in [
        "'a' | center(9223372036854775807)",
        "'a'.ljust(99999999999)",
        "'1'.zfill(99999999999)",
        "'\\t\\t'.expandtabs(9223372036854775807)",
        "big.replace('a', big)",
        "big.replace('', big)",
        "big.join(names)",
        "big.split('a')",
        "('\\n' * 900000).splitlines()",
        "'{:99999999999}'.format(1)",
        "'{:}>99999999999}'.format(1)",
        "'{0[0]:.99999999999f}'.format([1.5])",
        "('{0}' * 1000).format(big)",
        "'%99999999999d' % 1",
        "'a' | comment(prefix_count=99999999999)",
        "('\\n' * 9000) | comment(decoration=big)",
        "big | wordwrap(1, wrapstring=big)",
        "big | regex_replace('a', big)",
        "big | regex_replace('.+', '\\\\g<0>' * 1000)",
        "names | product(names)",
        "[1, 2] | product(*([[1, 2]] * 100))",
        "names | zip_longest(*([[]] * 2000))",
        "names | zip_longest([], fillvalue=big)",
        "inputs.map | dict2items(key_name=big)",
        "[{'a': names, 'b': big}] | subelements('a')",
        "names | to_json(separators=(big, big))",
        "inputs.deep | to_nice_json(indent=99999)",
        "([inputs.deep] * 400) | to_nice_json(indent=16)",
        "('[' ~ '{\"\":0},' * 400000 ~ '0]') | from_json",
        "('[' * 200 ~ ']' * 200) | from_yaml",
        &format!("'- &a0 [x]\\n{laughs}' | from_yaml"),
        &format!("'- &a0 [x]\\n{tower}' | from_yaml"),
        "('%255Y' * 100000) | strftime(0)",
        "names | map('center', 900000) | list",
        &format!("\"'\"{}", " | quote".repeat(30)),
    ] {
        assert_passes_limit(&format!("{START}{{{{ {expression} }}}}"));
    }
}

#[test]
fn no_call_takes_time_past_the_limits() {
    for expression in [
        // Each of these matches makes the search read to the end of the text.
        "big | regex_findall('.*b|a')",
        "big is search('a{1000}b')",
        "'a' is search('(a{1000}){1000}')",
        "'a' is search('a' * 9000)",
        "'a' is search('(a)' * 100)",
        "'é' is search('(?i)' ~ '[\\\\w\\\\W]' * 100)",
        "names | map('regex_replace', '', '\\\\g<0>' * 100000) | list",
        "([{'a': names}] + [{'a': [1]}] * 5000) | combine(list_merge='append')",
        "([{'a': inputs.map}] + [{'a': {}}] * 5000) | combine(recursive=true)",
        "(['a'] * 5000) | map('extract', {'a': {big: 1}}, big) | list",
        "names | select('version', big) | list",
        "names | map('list') | select('subset', names) | list",
    ] {
        assert_passes_limit(&format!("{START}{{{{ {expression} }}}}"));
    }
}

#[test]
fn text_that_is_hard_for_other_matchers_is_read_once() {
    for (expression, text) in [
        ("('a' * 5000) is match('(a+)+b')", "false"),
        ("big.strip('b' * 900000 ~ 'a') | length", "0"),
        ("([{'a': {}}] * 20000) | combine(recursive='y'.rjust(900000)) | length", "1"),
        ("([{}] * 20000) | subelements('x', skip_missing='y'.rjust(900000)) | length", "0"),
        ("big.find('a' * 400000 ~ 'b')", "-1"),
        ("('<' * 900000) | striptags | length", "900000"),
        ("('&' * 900000) | striptags | length", "900000"),
        ("(' ' * 400000 ~ 'a') | wordwrap(1) | length", "1"),
    ] {
        assert_eq!(outcome(&format!("{START}{{{{ {expression} }}}}")), Ok(text.into()), "{expression}");
    }
}

#[test]
fn large_inputs_can_be_searched_and_converted() {
    let names = Vec::from_iter((0..10_000).map(|number| format!("web-{number}.example.com")));
    let map = serde_json::Value::from_iter(names.iter().take(5_000).map(|name| (name.clone(), 1)));
    let inputs = json!({"names": names, "map": map, "text": "word and\n".repeat(10_000)});
    for (expression, value) in [
        ("inputs.names | select('match', 'web-[0-9]+5\\\\.') | list | length", 999),
        ("inputs.names | map('regex_replace', '\\\\..*', '') | list | length", 10_000),
        ("inputs.text | regex_replace('\\\\s+', '') | length", 70_000),
        ("inputs.names | difference(inputs.map) | length", 5_000),
        ("inputs.map | dict2items | items2dict | to_nice_yaml | from_yaml | to_json | from_json | length", 5_000),
        ("inputs.text.splitlines() | map('quote') | list | length", 10_000),
    ] {
        let found = Context::default().with("inputs", &inputs).evaluate(expression).map_err(|error| error.to_string());
        assert_eq!(found, Ok(json!(value)), "{expression}");
    }
    let looked_up = "{% for name in inputs.names %}{{ inputs.map.get(name, '') }}{% endfor %}";
    assert_eq!(Context::default().with("inputs", &inputs).render(looked_up).unwrap().len(), 5_000);
}
