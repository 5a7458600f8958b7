//! Which values from events and hosts are let into shell code and paths.

use serde_json::{Value as Json, json};

use super::{Exposure, Guard, ShellText};
use crate::template::Context;

const SHELL: Guard = Guard::Shell(ShellText::Script);

fn context(value: &Json) -> Context {
    let outputs = json!({"state": "succeeded", "outputs": {"v": value}});
    Context::default()
        .with("event", &json!({"data": value, "tag": value, "seq": 7}))
        .with("host", &json!({"name": "h", "labels": {"v": value}, "facts": {"v": value}}))
        .with("steps", &json!({"a": outputs}))
        .with("inputs", &json!({"v": value, "table": {"a; b": "x; y"}}))
        .with("item", value)
}

/// `X` stands for the insertion of an event's text, and `Q` for the same with `quote`.
fn source(text: &str) -> String {
    text.replace('X', "{{ event.data }}").replace('Q', "{{ event.data | quote }}")
}

fn passes(guard: Guard, source: &str, value: &str) -> bool {
    let context = context(&json!(value));
    context.render(source).unwrap_or_else(|error| panic!("{source}: {error}"));
    let refusal = context.check_untrusted(source, guard).err().map(|error| error.to_string());
    assert!(refusal.as_ref().is_none_or(|refusal| refusal.contains("would")), "{source}: {refusal:?}");
    refusal.is_none()
}

#[test]
fn a_value_passes_only_where_the_shell_would_read_it_as_data() {
    for (text, harmless, harmful) in [
        (
            "echo X",
            &["1.4~rc1", "a/b=c", "é", ""][..],
            &["a b", "1; id", "$x", "`id`", "a\nid", "*", "~", "a>b", "#"][..],
        ),
        ("echo \"X\" done", &["a b; c", "it's"], &["$(id)", "\"", "`id`", "\\"]),
        ("echo 'X'", &["$(id) \"a\" \\"], &["'; id '"]),
        ("echo \"it's\" X", &["a"], &["a; id"]),
        ("echo \\\" X \\'", &["a"], &["a; id"]),
        ("echo Q", &["a b", "'; id; '", "$(id)\n", ""], &[]),
        ("echo \"$(cat Q)\" Q \"X\"", &["a b; c"], &["$(id)"]),
        ("echo \"$(echo X)\"", &["a"], &["a; id"]),
        ("echo \"Q\"", &["a b"], &["$(id)"]),
        ("echo 'Q'", &["a"], &["a; id"]),
        ("echo \\Q", &["a"], &["a; id"]),
        ("echo `echo Q`", &["a b"], &["`id`"]),
        ("echo ${v:-X}", &["a"], &["a}; id"]),
        ("echo $X", &[""], &["TOKEN"]),
        ("echo $((1 << X))\necho X", &["2"], &["2; id"]),
        ("echo # it's Q\necho \"X\"", &["a; b"], &["a\nid"]),
        ("cat <<E\nQ\nE\necho \"X\"", &["a; b"], &["$(id)", "E", "a\nE\nid"]),
        ("cat <<'E' >f\nX\nE\n", &["$(id)\n'"], &["a\nE\nid"]),
        ("X", &[], &["reboot"]),
        ("cd /; if true; then A=1 sudo \"X\" now; fi", &[], &["reboot"]),
        ("/opt/hooks/X 2>&1", &["deploy"], &["../../sbin/reboot"]),
        ("V=X make; echo $(date) X", &["1"], &["1 id"]),
        ("Q --version", &["python3"], &[]),
        ("eval \"echo X\"", &["a"], &["a; id"]),
        ("echo 'echo X' | /bin/sh", &["a"], &["a; id"]),
        ("ssh db \"echo X\"", &["a"], &["a; id"]),
        ("[[ 'X' -eq 1 ]]", &["1"], &["a[$(id)]"]),
        ("echo \"$(case a in a) echo X;; esac)\"", &["a"], &["a; id"]),
        ("env -u X sudo -u X xargs -n X timeout X true", &["app"], &["a b"]),
        ("(echo a) > X; exec >X 2>>X; diff <(true) X; command -v X", &["out.log"], &["a; id"]),
        ("a=(X b); [[ -d / && \"X\" == a ]]", &["a"], &["a b"]),
        ("[[ -n $(X) ]]", &[], &["reboot"]),
        ("echo [[; X", &[], &["reboot"]),
        ("2>log X", &[], &["reboot"]),
        ("sudo -p '' -u app timeout -k 1 5 X", &[], &["reboot"]),
        ("ssh X true", &["db"], &["-oProxyCommand=id"]),
        ("if [[ -d /tmp ]]; then echo \"X\"; fi; [ 1 -eq 1 ]", &["disk full"], &["$(id)"]),
        ("sudo systemctl restart ssh; echo restarted ssh \"X\"", &["disk full"], &["$(id)"]),
        ("any-wrapper ssh db \"echo X\"", &["a"], &["a; id"]),
        ("logger \"ssh is down: X\"", &["ssh login failed"], &[]),
    ] {
        for (values, expected) in [(harmless, true), (harmful, false)] {
            for value in values {
                assert_eq!(passes(SHELL, &source(text), value), expected, "{text} with {value:?}");
            }
        }
    }
    let foreign = Guard::Shell(ShellText::Foreign);
    assert!(passes(foreign, &source("echo Q"), "a b") && !passes(foreign, &source("echo Q"), "a\\"));
}

#[test]
fn text_stays_untrusted_through_variables_macros_and_filters() {
    for text in [
        "{{ event.tag }}",
        "{{ event['data'] | lower | trim }}",
        "{{ host.facts.v }}",
        "{{ host['fac' ~ 'ts'].v }}",
        "{{ steps.a.outputs.v }}",
        "{{ steps['a'].outputs.get('v') }}",
        "{{ 'x' ~ event.data[:] }}",
        "{{ inputs.none | default(event.data) }}",
        "{{ '' or event.data }}",
        "{{ 1 and event.data }}",
        "{{ event.data if true }}",
        "{{ true | ternary(event.data, '') }}",
        "{{ '%s' % event.data }}{{ '{}'.format('a') }}",
        "{{ event.data | b64encode | b64decode }}",
        "{{ event.data | quote | replace(\"'\", '') }}",
        "{{ (event.data | quote)[1:-1] }}",
        "{{ event.data | escape }}",
        "{{ [event.data] | join }}",
        "{{ dict(a=event).a.data }}",
        "{% set event = event.data %}{{ event }}",
        "{% with (a, b) = (1, event.data) %}{{ b }}{% endwith %}",
        "{% for key, value in host.facts.items() %}{{ value }}{% endfor %}",
        "{% for event in [event.data] %}{{ event }}{% endfor %}",
        "{% set a %}X{% endset %}{{ a }}",
        "{% filter upper %}X{% endfilter %}",
        "{% macro m() %}X{% endmacro %}{{ m() }}",
        "{% macro m(a) %}{{ a }}{% endmacro %}{{ m(event.data) }}",
        "{% macro m() %}{{ caller() }}{% endmacro %}{% call m() %}X{% endcall %}",
        "{% set n = namespace() %}{% set m = n %}{% set m.a = event.data %}{{ n.a }}",
        "{% set n = namespace(a='') %}{% for i in [1, 2] %}{{ n.a }}{% set n.a = event.data %}{% endfor %}",
        "{% for a in [1] recursive %}{{ loop([event.data]) if a == 1 else a }}{% endfor %}",
        "{% for a in [1] %}{{ loop.cycle(event.data) }}{% endfor %}",
    ] {
        let source = format!("echo {}", source(text));
        assert!(passes(SHELL, &source, "a") && !passes(SHELL, &source, "a; b"), "{source}");
        assert!(!Context::default().untrusted_warnings(&source, SHELL).is_empty(), "{source}");
    }
    let from_event = context(&json!("a; b")).with_exposure(Exposure { item_is_from_event: true, ..Default::default() });
    assert!(from_event.check_untrusted("echo {{ item }}", SHELL).is_err());
    assert!(context(&json!(["a"])).check_untrusted(&source("echo X"), SHELL).is_err());
}

#[test]
fn the_authors_own_text_and_what_they_vouch_for_gets_no_warning() {
    for text in [
        "{{ inputs.v }} {{ item }} {{ host.labels.v }} {{ host.name }} {{ event.seq }} {{ steps.a.state }}",
        "{{ event.data | safe }}",
        "{{ 'a; b' if event.data else '' }}{% if event.data %}; c{% endif %}",
        "{{ inputs.table[event.data] }} {{ inputs.table.get(event.data, 'z') }}",
        "{{ event.data | length }} {{ event.data | int(0) }} {{ event.data == 1 }}",
        "{{ 'a b ' ~ (event.data | quote) }}",
        "{{ [event.data, 'c'] | map('quote') | join(' ') }}",
        "{{ '-m %s' | format(event.data | quote) }}",
        "{% set word = event.data | quote %}{{ word }}",
        "{% macro m(a) %}-m {{ a | quote }}{% endmacro %}{{ m(event.data) }}",
        "{% filter quote %}X{% endfilter %}",
        "{% for host in [inputs.v] %}{{ host }}{% endfor %}",
    ] {
        let source = format!("echo {}", source(text));
        assert!(passes(SHELL, &source, "a; b"), "{source}");
        assert_eq!(Context::default().untrusted_warnings(&source, SHELL), [""; 0], "{source}");
    }
    for source in
        ["{{ 'cd /; echo ' ~ event.data }}", "ls {{ event.none | default('-l -a') }} {{ event.data or '* *' }}"]
    {
        assert!(passes(SHELL, source, "a") && passes(SHELL, source, ""), "{source}");
    }
}

/// Ways to put the value `V` between the author's texts `L` and `R`.
const JOINS: [&str; 16] = [
    "{{ L ~ V ~ R }}",
    "{{ L + V + R }}",
    "{{ '%s%s%s' | format(L, V, R) }}",
    "{{ '%s%s%s' % (L, V, R) }}",
    "{{ '{}{}{}'.format(L, V, R) }}",
    "{{ [L, V, R] | join }}",
    "{{ ''.join([L] + [V, R]) }}",
    "{{ (L ~ '@' ~ R) | replace('@', V) | trim }}",
    "{% set a = L ~ V %}{% set b = a ~ R %}{{ b }}",
    "{% set n = namespace(a='') %}{% for b in [L, V, R] %}{% set n.a = n.a ~ b %}{% endfor %}{{ n.a }}",
    "{% set a = L %}{% set a = a ~ V %}{{ {'k': a ~ R}.k | default('') }}",
    "{% set a %}{{ L }}{{ V }}{% endset %}{{ a }}{{ R }}",
    "{% filter default %}{{ L }}{{ V }}{{ R }}{% endfilter %}",
    "{% macro m(a, b) %}{{ a }}{{ b }}{{ R }}{% endmacro %}{{ m(L, V) | trim }}",
    "{% macro m() %}{{ L }}{{ caller() }}{{ R }}{% endmacro %}{% call m() %}{{ V }}{% endcall %}",
    "{% set a = L ~ V ~ R %}{% if a.startswith(L) and a | length > 1 %}{{ a if true }}{% endif %}",
];

#[test]
fn a_value_is_judged_in_its_place_however_the_text_is_put_together() {
    let (raw, quoted) = ("event.data", "(event.data | quote)");
    for (guard, [left, inserted, right], harmless, harmful) in [
        (SHELL, ["'cd /; echo '", raw, "' done'"], &["1.2"][..], &["a; id"][..]),
        (SHELL, ["'cd /; '", raw, "' now'"], &[], &["reboot"]),
        (SHELL, ["'echo \"got '", raw, "'\"'"], &["a b"], &["$(id)"]),
        (SHELL, ["'echo '", quoted, "' done'"], &["a", "$(id)", "'; id '"], &[]),
        (SHELL, ["'echo \"got '", quoted, "'\"'"], &["a"], &["$(id)"]),
        (SHELL, ["'echo # '", quoted, "''"], &["a"], &["a\nid"]),
        (Guard::Path, ["'/srv/'", raw, "'.conf'"], &["app1", "", "/a"], &["../a"]),
        (Guard::Path, ["''", raw, "'/conf'"], &["a"], &["", "/etc", "~ann"]),
        (Guard::Program, ["'/opt/'", raw, "''"], &["hook"], &["../sbin/reboot"]),
    ] {
        for join in JOINS {
            let source = join.replace('L', left).replace('R', right).replace('V', inserted);
            for (values, expected) in [(harmless, true), (harmful, false)] {
                for value in values {
                    assert_eq!(passes(guard, &source, value), expected, "{source} with {value:?}");
                }
            }
        }
    }
    // An event's text does not become the author's by being equal to it.
    assert!(!passes(SHELL, "{% set a = 'x; y' %}{% set a = event.data %}echo {{ a }}", "x; y"));
}

#[test]
fn a_long_chain_is_traced_within_the_stack_and_the_limits() {
    for link in [" ~ 'a'", " + 'a'", " | lower"] {
        let chain = |links: usize| format!("echo {{{{ event.data{} }}}}", link.repeat(links));
        assert!(passes(SHELL, &chain(200), "a") && !passes(SHELL, &chain(200), "a; id"), "{link}");
        assert!(context(&json!("a; id")).check_untrusted(&chain(16_000), SHELL).is_err(), "{link}");
    }
}

#[test]
fn only_on_its_own_host_may_a_hosts_text_start_a_path() {
    for guard in [Guard::Path, Guard::Program] {
        for is_delegated in [false, true] {
            let context = context(&json!("/tmp/a")).with_exposure(Exposure { is_delegated, ..Default::default() });
            let source = "{{ steps.a.outputs.v }}";
            assert_eq!(context.check_untrusted(source, guard).is_err(), is_delegated);
            assert_eq!(context.untrusted_warnings(source, guard)[0].contains("can name any file"), !is_delegated);
        }
    }
}

#[test]
fn a_value_cannot_leave_the_directory_of_a_path() {
    for (text, harmless, harmful) in [
        ("/srv/X/conf", &["a", "a/b", "v1..2", "a b", "/a", ""][..], &["..", "../etc", "a/../.."][..]),
        ("/srv/Q", &["a"], &["../etc"]),
        ("/srv/.X", &["a"], &["./etc"]),
        ("/srv/XX/a", &["a"], &["."]),
        ("/srv/../opt/X", &["a"], &[".."]),
        ("X", &["a/b"], &["/etc/passwd", "../a", "~", "~ann/a"]),
        ("X/X", &["a"], &["", "~ann"]),
        ("{{ event.data | regex_replace('[^a-z]', '') }}/etc", &["a"], &["."]),
        ("{{ event.data ~ '/etc' }}", &["a"], &[""]),
        ("~/X", &["a", "~ann"], &[".."]),
        ("{{ ['/srv', event.data] | path_join }}", &["a"], &["/etc", ".."]),
        ("{% set a = event.data or '/srv' %}{{ a }}", &["a", ""], &["/srv"]),
        ("{{ steps.a.outputs.v }}/conf", &["/tmp/tmp.1"], &["/tmp/../etc"]),
        ("/srv/{{ event.data | basename }}", &["../a"], &["a/.."]),
        ("{{ event.data | safe }}", &["/etc/passwd", "../a"], &[]),
    ] {
        for (values, expected) in [(harmless, true), (harmful, false)] {
            for value in values {
                assert_eq!(passes(Guard::Path, &source(text), value), expected, "{text} with {value:?}");
            }
        }
    }
    assert!(!passes(Guard::Program, &source("X"), "reboot") && passes(Guard::Program, &source("/opt/X"), "hook"));
    assert!(
        !passes(Guard::Destination, &source("X"), "-oProxyCommand=id")
            && passes(Guard::Destination, &source("X"), "db")
    );
}

/// Whatever is let through, a real shell must give back as it was, and run nothing else.
#[test]
fn a_shell_reads_every_value_that_passes_as_data() {
    let pieces =
        ["a", " ", "'", "\"", "\\", "$", "(", ")", "`", ";", "\n", "E", "#", "*", "~", "{", "}", "|", "=", "!"];
    let places = [
        "printf %s X",
        "printf %s \"X\"",
        "printf %s 'X'",
        "printf %s Q",
        "v=X; printf %s \"$v\"",
        "v=\"$(printf %s. Q)\"; printf %s \"${v%.}\"",
        "v=\"$(printf %s. \"X\")\"; printf %s \"${v%.}\"",
        "# it's\n: \\' \"'\" ${PWD} $((1)); printf %s \"X\" # X",
        "head -c -1 <<E\nX\nE",
        "head -c -1 <<'E'\nX\nE",
    ];
    let mut random = fastrand::Rng::with_seed(7410);
    for place in places.map(source) {
        let values =
            (0..150).map(|_| String::from_iter((0..random.usize(1..4)).map(|_| pieces[random.usize(..pieces.len())])));
        let values = Vec::from_iter(values.filter(|value| passes(SHELL, &place, value)));
        let script = values.iter().map(|value| context(&json!(value)).render(&place).unwrap() + "\nprintf '\\0'\n");
        let output = std::process::Command::new("/bin/sh").args(["-c", &String::from_iter(script)]).output().unwrap();
        assert!(!values.is_empty() && output.stderr.is_empty(), "{place}: {output:?}");
        assert_eq!(Vec::from_iter(str::from_utf8(&output.stdout).unwrap().split_terminator('\0')), values, "{place}");
    }
}
