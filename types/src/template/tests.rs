//! What templates come to, and what they may cost.

use serde_json::{Value as Json, json};

use super::*;

fn event(data: Json) -> Context {
    Context::default().with("event", &json!({ "data": data }))
}

#[test]
fn inserted_text_is_not_expanded_again() {
    let text = "{{ event }} {% if %} \"'$(id)\n";
    assert_eq!(event(json!(text)).render("{{ event.data }}\n").unwrap(), format!("{text}\n"));
}

#[test]
fn values_that_are_not_text_are_written_as_json() {
    assert_eq!(
        event(json!([true, null, "a"])).render("{{ event.data[0] }} {{ event.data }}").unwrap(),
        r#"true [true,null,"a"]"#
    );
}

#[test]
fn a_missing_field_is_named() {
    for source in [
        "a {{ event.data.hots }} b",
        "{{ event.data.hots | tojson }}",
        "{{ [event.data.hots] }}",
        "{{ {'a': [event.data.hots]} | tojson }}",
        "{{ [event.data.hots] | join }}",
        "{{ [event.data.hots] | sum }}",
        "{{ event.data.hots | float }}",
        "{{ event.data.hots | string }}",
        "{{ event.data.hots | int }}",
        "{{ event.data.hots | upper }}",
        "{{ event.data.hots | length }}",
        "{{ event.data.hots ~ 'x' }}",
    ] {
        let error = event(json!({})).render(source).expect_err(source).to_string();
        assert!(error.contains("undefined") && error.contains("event.data.hots"), "{source}: {error}");
    }
    assert!(event(json!({})).holds("event.data.hots").is_err());
    let names = event(json!([{"name": "a"}, {"name": "b"}]));
    assert_eq!(names.render("{{ event.data | map(attribute='name') | join(',') }}").unwrap(), "a,b");
    assert_eq!(names.render("{{ event.data | join('+', attribute='name') }}").unwrap(), "a+b");
    assert!(names.render("{{ event.data | map(attribute='nmae') | join }}").is_err());
    assert_eq!(event(json!({})).render("{{ event.data.hots | default('x') }}").unwrap(), "x");
}

#[test]
fn an_event_cannot_widen_a_target() {
    assert_eq!(event(json!("db-1")).render_target("{{ event.data }}").unwrap(), "db-1");
    for wide in ["all", "ALL", "*", "a,b", "!a", "role=db", ""] {
        assert!(event(json!(wide)).render_target("{{ event.data }}").is_err(), "{wide}");
        assert!(event(json!(["db-1", wide])).render_target("{{ event.data }}").is_err(), "{wide}");
    }
    assert!(event(json!(["a", "ll"])).render_target("{{ event.data[0] }}{{ event.data[1] }}").is_err());
}

#[test]
fn a_list_in_a_target_is_one_term() {
    assert_eq!(event(json!(["a", "b"])).render_target("role=db&{{ event.data }}").unwrap(), "role=db&(a,b)");
    assert_eq!(event(json!(["a", "b"])).render_target("{{ event.data[1:] | join(', ') }}").unwrap(), "b");
    assert!(event(json!([])).render_target("{{ event.data }}").unwrap_err().to_string().contains("empty"));
    let own = Context::default().with("inputs", &json!(["web-*", "role=db"]));
    assert_eq!(own.render_target("{{ inputs }}").unwrap(), "(web-*,role=db)");
}

#[test]
fn the_line_break_after_a_block_is_removed_and_the_spaces_before_it_stay() {
    for (source, text) in [
        ("{% if 1 %}\r\na\n  {% endif %}\nb{# c #}\n{{ 1 }}\n", "a\n  b1\n"),
        ("{% if 1 %}a{% endif +%}\nb \n{%- if 1 -%} \n c{% endif %}\n", "a\nbc"),
    ] {
        assert_eq!(Context::default().render_file(source).unwrap(), text);
    }
}

#[test]
fn cost_and_size_are_limited() {
    let loops = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    assert!(Context::default().render(loops).unwrap_err().to_string().contains("limit"));
    assert!(
        Context::default()
            .render("{% for a in range(99) %}{{ 'x' * 10000 }}{% endfor %}")
            .unwrap_err()
            .to_string()
            .contains("limit")
    );
}

#[test]
fn only_our_names_are_noticed_in_shell_text() {
    assert_eq!(stray_name("docker ps --format '{{.Names}} {{ .host }} {{json .run}}'"), None);
    assert_eq!(stray_name("echo {{ inputs.version }}"), Some("inputs"));
    assert_eq!(stray_name("echo {{item|upper}}"), Some("item"));
}

#[test]
fn text_that_is_a_number_compares_as_one_and_is_inserted_as_it_was() {
    let context =
        event(json!({"used": "3", "max": "10", "zero": "0", "v": "1.10", "id": "007", "ok": "true", "no": null}));
    for (source, holds) in [
        ("D.used > 90", false),
        ("D.used <= 4", true),
        ("D.used < D.max", true),
        ("D.zero == 0", true),
        ("0 != D.zero", false),
        ("D.id == 7", true),
        ("D.v == '1.1'", false),
        ("D.ok == true", true),
        ("D.no == 0", false),
        ("D.used in [2, 3]", true),
        ("D.used not in [2, 3]", false),
        ("'used' in event.data and 'ru' in D.ok", true),
        ("1 <= D.used < 5", true),
        ("5 <= D.used < 9", false),
        ("1 < D.max < 5", false),
        ("[D.used, D.max] | select('gt', 5) | list == ['10']", true),
    ] {
        assert_eq!(context.holds(&source.replace('D', "event.data")).unwrap(), holds, "{source}");
    }
    for source in ["event.data.no > 5", "event.data.ok <= 4", "1 < event.data.no < 5"] {
        assert!(context.holds(source).unwrap_err().to_string().contains("`| int`"), "{source}");
    }
    assert!(context.holds("event.data.gone == 1").is_err());
    assert_eq!(context.render("{{ event.data.v }} {{ event.data.id }}").unwrap(), "1.10 007");
}

#[test]
fn loops_branches_and_macros_work_around_the_added_checks() {
    let source = "{% macro twice(x) %}{{ x * 2 }}{% endmacro %}{% set n = namespace(all=[]) %}\
        {% for i in range(9) if i != 1 %}{% if i > 3 or i < 0 %}{% break %}{% elif i == 2 %}-{% else %}{{ twice(i) }}\
        {% endif %}{% set n.all = n.all + [i] %}{% endfor %} {{ n.all }} \
        {% for x in [[1], 2] recursive %}{{ loop(x) | trim if x is sequence else x + 1 }}{% endfor %}";
    assert_eq!(Context::default().render(source).unwrap(), "0-6 [0,2,3] 23");
}

#[test]
fn a_value_cannot_outgrow_the_operations_that_built_it() {
    let grow = |times: u32, value: &str| {
        format!(
            "{{% set n = namespace(a=[1]) %}}{{% for i in range({times}) %}}{{% set n.a = {value} %}}{{% endfor %}}"
        )
    };
    for (source, words) in [
        (grow(22, "[n.a, n.a]"), "limit"),
        (grow(22, "dict(a=n.a, b=n.a)"), "limit"),
        (grow(22, "n.a | zip(n.a)"), "limit"),
        (grow(9999, "[n.a]"), "deeper"),
        (grow(1, "n"), "namespace cannot"),
        ("{{ (['x' * 100000] * 9999) ~ '' }}".to_owned(), "limit"),
        ("{{ [1] | tojson(30000000) }}".to_owned(), "limit"),
        ("{{ [1] | tojson(indent=30000000) }}".to_owned(), "limit"),
    ] {
        let error = Context::default().render(&source).expect_err(&source).to_string();
        assert!(error.contains(words), "{source}: {error}");
    }
    let large = event(Json::from_iter((0..10_000).map(|n| json!({"name": format!("host-{n}"), "up": true}))));
    let names = large.evaluate("event.data | selectattr('up') | map(attribute='name') | list").unwrap();
    assert_eq!(names[9_999], "host-9999");
    assert_eq!(large.render("{{ [1] | tojson(indent=2) }}").unwrap(), "[\n  1\n]");
}

#[test]
fn the_templates_of_one_job_share_a_limit() {
    let context = Context::default();
    let error = (0..99).find_map(|_| context.render("{{ ('x' * 900000) | length }}").err());
    assert!(error.unwrap().to_string().contains("together"));
}

#[test]
fn an_unknown_filter_or_test_is_found_without_expanding() {
    assert!(check("{{ host.name | uper }}", &NAMES).unwrap_err().to_string().contains("no filter `uper`"));
    assert!(
        Meter::default()
            .check_condition("host is defnied", &NAMES)
            .unwrap_err()
            .to_string()
            .contains("no test `defnied`")
    );
}

#[test]
fn a_file_loses_its_comments_and_keeps_shell_text() {
    assert_eq!(Context::default().render_file("a{# note #}b").unwrap(), "ab");
    assert_eq!(Context::default().render_file("${#list}").unwrap(), "${#list}");
}
