//! No template can panic, overflow the stack, hang or fill the memory, and the large ones that are harmless still run.

mod generate;
mod library;
mod memory;

use leasehand_types::limits::*;
use leasehand_types::template::{Context, Meter, NAMES};
use leasehand_types::{Step, Workflow};
use serde_json::json;

/// The most that one template may cost on the meter, and hold in memory.
const MAX_COST: u64 = 3 * MAX_TEMPLATE_WORK;
const MAX_MEMORY: usize = 256 << 20;

/// Checks and expands a template on a small stack, and asserts that its cost is bounded.
fn outcome(source: &str) -> Result<String, String> {
    let work = || {
        let meter = Meter::default();
        let context = Context::new(&meter).with("inputs", &generate::inputs());
        let (result, peak) = memory::peak(|| {
            // A stored run is expanded with no check, so it must be safe without one.
            let _ = meter.check(source, &NAMES);
            context.render(source).map_err(|error| error.to_string())
        });
        let (cost, start) = (meter.take(), &source[..source.floor_char_boundary(2_000)]);
        assert!(cost <= MAX_COST && peak <= MAX_MEMORY, "{cost} units and {peak} bytes for {start}");
        assert!(result.as_ref().err().is_none_or(|message| message.len() < 1_000), "a long message for {start}");
        result
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().stack_size(512 << 10).spawn_scoped(scope, work).unwrap().join()
    })
    .unwrap()
}

fn assert_passes_limit(source: &str) {
    let result = outcome(source);
    let start = &source[..source.floor_char_boundary(300)];
    assert!(result.as_ref().is_err_and(|message| message.contains("limit")), "{start}: {:.200}", format!("{result:?}"));
}

/// Each kind of chain, with this many links, and what it comes to if the count is even.
fn chains(links: usize) -> Vec<(String, String)> {
    let tag = |before: &str, middle: &str, after: &str, text: &str| {
        (format!("{{% set x = 1 %}}{{{{ {}{middle}{} }}}}", before.repeat(links), after.repeat(links)), text.to_owned())
    };
    vec![
        tag("", "0", "+1", &links.to_string()),
        tag("", "0", "+x", &links.to_string()),
        tag("", "x", "~''", "1"),
        tag("", "x", " or x", "1"),
        tag("", "x", "|abs", "1"),
        tag("", "x", " is defined", "true"),
        tag("", "x", " if x", "1"),
        tag("", "'a'", "[0]", "a"),
        tag("", "'a'", "[:]", "a"),
        tag("x or ", "x", "", "1"),
        tag("not ", "x", "", "true"),
        tag("-", "x", "", "1"),
        tag("0 if none else ", "x", "", "1"),
        (format!("{{{{ 1 or inputs{} }}}}", ".a".repeat(links)), "1".into()),
        (format!("{{{{ 1 or range{} }}}}", "()".repeat(links)), "1".into()),
        (format!("{{% if 0 %}}{}{{% else %}}b{{% endif %}}", "{%elif 0%}".repeat(links)), "b".into()),
        (format!("{{% set {}x{} = 1 %}}{{{{ x }}}}", "(".repeat(links), ")".repeat(links)), "1".into()),
    ]
}

#[test]
fn the_longest_chains_run_on_a_small_stack() {
    for (source, text) in chains(MAX_TEMPLATE_DEPTH - 10) {
        assert_eq!(outcome(&source), Ok(text), "{source:.80}");
    }
}

#[test]
fn the_longest_chains_are_searched_for_untrusted_text_on_a_small_stack() {
    for (source, _) in chains(MAX_TEMPLATE_DEPTH - 10) {
        let source = source.replace("x = 1", "x = event.data") + "{{ event.tag }}";
        let mut workflow = Workflow::new("all", Step::exec(["sh", "-c", &source]));
        workflow.templates = true;
        let thread = std::thread::Builder::new().stack_size(512 << 10).spawn(move || workflow.warnings());
        assert!(!thread.unwrap().join().unwrap().is_empty(), "{source:.80}");
    }
}

#[test]
fn longer_chains_are_refused() {
    for links in [MAX_TEMPLATE_OPERATORS - 10, MAX_TEMPLATE_OPERATORS + 10] {
        // Brackets around one name add nothing to the tree, so only the count of operators limits them.
        for (source, _) in
            chains(links).iter().filter(|chain| links > MAX_TEMPLATE_OPERATORS || !chain.0.contains("(("))
        {
            assert_passes_limit(source);
        }
    }
    assert_passes_limit(&format!("{{{{ [{}] }}}}", "1,".repeat(MAX_TEMPLATE_TOKENS / 2)));
}

#[test]
fn chains_are_counted_across_brackets_and_in_broken_text() {
    let nested = |links: usize| "(".repeat(60) + "x" + &("+x".repeat(links) + ")").repeat(60);
    assert_eq!(outcome(&format!("{{% set x = 1 %}}{{{{ {} }}}}", nested(250))), Ok("15001".into()));
    assert_passes_limit(&format!("{{{{ {} }}}}", nested(1_000)));
    assert_passes_limit(&format!("{{{{ {} }}}}", nested(2_000)));
    for (source, _) in chains(MAX_TEMPLATE_OPERATORS - 10) {
        assert!(outcome(&format!("{} ' ", &source[..source.len() - 2])).is_err());
    }
    for (open, close) in [("[", "]"), ("f(", ")"), ("x|d(", ")"), ("{1:", "}"), ("x[", "]")] {
        for depth in [70, 148, 5_000] {
            let result = outcome(&format!("{{{{ 1 or {}1{} }}}}", open.repeat(depth), close.repeat(depth)));
            assert!(result.is_ok() || (depth > 70 && result.is_err_and(|message| message.contains("recursion"))));
        }
    }
    for block in ["if 1", "with", "macro m()", "filter trim", "for i in []", "set x"] {
        let end = block.split(' ').next().unwrap();
        let source = format!("{{% {block} %}}").repeat(140) + &format!("{{% end{end} %}}").repeat(140);
        assert!(outcome(&source).is_ok() || block == "with", "{block}");
    }
}

#[test]
fn a_panic_in_the_engine_fails_only_that_template() {
    let message = outcome("{% for k in [1] %}{% with v = k %}{% break %}{% endwith %}{% endfor %}").unwrap_err();
    assert!(message.contains("engine failed") && message.contains("cannot leave a `with`"), "{message}");
    let context = Context::default();
    assert!(context.render("{% for k in [1] %}{{ loop.cycle() }}{% endfor %}").is_err());
    assert_eq!(context.render("{{ 1 + 1 }}").unwrap(), "2");
}

#[test]
fn constants_are_not_computed_beyond_the_limits() {
    for expression in [
        "[1] * 99999999",
        "['abcdefghijklmnopqrstuvwxyz'] * 99999999 ~ ''",
        "2 in [1] * 99999999",
        "[1] * 99999999 == [1] * 99999999",
        "(1,) * 99999999.0",
    ] {
        assert_passes_limit(&format!("{{{{ {expression} }}}}"));
    }
    assert_passes_limit(&"{{'a'*1024}}".repeat(20_000));
}

#[test]
fn one_call_cannot_take_the_product_of_its_arguments() {
    let many = |argument: &str| vec![argument; 1_900].join(",");
    let start = "{% set big = 'a' * 900000 %}{% set small = ['b'] * 30000 %}";
    for expression in [
        "big | trim('b' * 900000 ~ 'a')",
        "[big] | map('trim', 'b' * 900000 ~ 'a')",
        "[[big]] | map('map', 'trim', 'b' * 900000 ~ 'a')",
        "([big] + small) | min",
        "([big] + small) | sort",
        "small | groupby('x', default=big)",
        "small | sort(attribute='0,' * 100000)",
        "[[big], [big]] | sort(attribute='0,' * 10000)",
        "small | map(attribute='0.' * 100000 ~ '0')",
        "([big] + small) | sum(start='')",
        "([(1,)] * 30000) | sum(start=())",
        "small | map('batch', 1024)",
        "small | select('startingwith', small)",
        "('%(a)s' * 10000) | format({'a': big})",
        &format!("('%s' * 1900) | format({})", many("big")),
        &format!("inputs.map | chain({})", many("inputs.map")),
        "([inputs.deep] * 200) | pprint",
    ] {
        assert_passes_limit(&format!("{start}{{{{ {expression} }}}}"));
    }
}

#[test]
fn a_loop_pays_for_the_values_that_it_goes_through() {
    let start = "{% set big = 'a' * 900000 %}{% set list = [big, big, ''] %}{% set n = namespace(inputs.map) %}";
    // This `trim` is charged for its worst case and ends at once, so that the loops need not burn the whole limit.
    let start = format!("{start}{{% set x = ('a' * 49000) | trim('b' * 49000) %}}");
    let looped = |body: &str| outcome(&format!("{start}{{% for i in range(5000) %}}{body}{{% endfor %}}"));
    assert_eq!(looped("{% set x = list[0] %}"), Ok(String::new()));
    assert!(looped(&"{% with %}{% endwith %}".repeat(10_000)).unwrap_err().contains("limit"));
    let name = "x".repeat(400_000);
    for body in [
        "{% set x = big[-1] %}",
        "{% set x = big[:1] %}",
        "{% set x = big is lower %}",
        "{% set x = list in 'a' %}",
        "{% set x = inputs.map[list] %}",
        "{% set x = list | min | length %}",
        "{% set x = n | first %}",
        "{% set x = loop.changed(list) %}",
        "{% for x in big %}{% break %}{% endfor %}",
        &format!("{{% set {name} = 1 %}}"),
    ] {
        assert!(
            looped(body).is_err_and(|message| message.contains(&format!("{MAX_TEMPLATE_WORK} values"))),
            "{body:.60}"
        );
    }
}

#[test]
fn values_cannot_hide_their_size_or_depth() {
    let repeated = |first: &str, next: &str, times: usize| {
        format!("{{% set a = {first} %}}{}{{{{ a | length }}}}", format!("{{% set a = {next} %}}").repeat(times))
    };
    assert_eq!(outcome(&repeated("{}", "a | chain(a)", 100)), Ok("0".into()));
    assert_eq!(outcome(&repeated("[]", "a | chain(a)", 100)), Ok("0".into()));
    assert_eq!(outcome(&repeated("[[]]", "a | map('zip', a[0], a[0])", 100)), Ok("1".into()));
    assert_eq!(outcome(&repeated("[1]", "a[:]", 20_000)), Ok("1".into()));
    assert_passes_limit(&repeated("1", "[dict][0](x=a, y=a)", 100));
    assert_passes_limit(&repeated("1", "{'f': dict}.f(x=a)", 1_000));
    let fields = String::from_iter((0..2_000).map(|number| format!("{{% set n.a{number} = list %}}")));
    let crowded =
        format!("{{% set n = namespace() %}}{{% set list = 'a' * 4000 %}}{fields}{}", fields.replace("n.a", "n.b"));
    assert_passes_limit(&format!("{crowded}{{{{ n ~ n }}}}"));
    for held in ["loop", "[loop]", "a=loop", "**{'a': loop}"] {
        let cycle = outcome(&format!("{{% for i in [1] %}}{{{{ loop.changed({held}) }}}}{{% endfor %}}"));
        assert!(cycle.unwrap_err().contains("cannot be given a loop"), "{held}");
    }
}

#[test]
fn the_checks_take_none_of_a_templates_operations() {
    // Each turn takes eleven operations, and the rest of the template fewer than a hundred and ten.
    let turns = |count: u64| {
        outcome(&format!("{{% set a = 'b' %}}{{% for i in range({count}) %}}{{% set x = a[0] ~ a[0] %}}{{% endfor %}}"))
    };
    assert_eq!(turns(17_000), Ok(String::new()));
    assert!(turns(18_300).unwrap_err().contains(&format!("{MAX_TEMPLATE_FUEL} operations")));
}

#[test]
fn the_checks_leave_values_as_they_were() {
    for (expression, text) in [
        ("[1, 2, 3][1:]", "[2, 3]"),
        ("[1, 2, 3][::-1][0]", "3"),
        ("[1, 2, 3][1:][-1]", "3"),
        ("(1, 2)[1:] + (3,)", "[2,3]"),
        ("[1] | chain([2])", "[1,2]"),
        ("{'a': 1} | chain({'a': 2, 'b': 3})", r#"{"a":2,"b":3}"#),
        ("{'a': 1} | chain({'b': 3}) | last", "b"),
        ("[[1, 2]] | map('reverse') | map('first') | list", "[2]"),
        ("[3, 9] | select('<', 5) | list", "[3]"),
        ("['b', 'A'] | sort(reverse=true) | join(d='-')", "b-A"),
        ("[[1], [2]] | sum(start=[])", "[1,2]"),
        ("'%(a)s-%(a)s' | format({'a': 1})", "1-1"),
        ("inputs.none | default(-1)", "-1"),
        ("namespace(b=1, a=2)", r#"{"a":2,"b":1}"#),
        ("'3' == 3", "false"),
        ("'-3' in [-3]", "true"),
    ] {
        assert_eq!(outcome(&format!("{{{{ {expression} }}}}")), Ok(text.into()), "{expression}");
    }
}

#[test]
fn large_inputs_can_be_sorted_grouped_and_joined() {
    let hosts = (0..5_000).map(|number| json!({"name": format!("host-{number}"), "rack": number % 50, "tags": [1, 2]}));
    let context = || Context::default().with("inputs", &hosts.clone().collect());
    for (expression, value) in [
        ("inputs | sort(attribute='rack,name') | length", 5_000),
        ("inputs | groupby('rack') | length", 50),
        ("inputs | map(attribute='name') | map('upper') | unique | join(',') | split(',') | length", 5_000),
        ("inputs | sum(attribute='tags', start=[]) | length", 10_000),
        ("inputs | batch(100) | length", 50),
        ("('ab' * 30000) | unique | length", 2),
        ("([[]] * 1000) | map('zip', inputs) | length", 1_000),
    ] {
        assert_eq!(context().evaluate(expression).map_err(|error| error.to_string()), Ok(json!(value)), "{expression}");
    }
}

#[test]
fn generated_templates_stay_within_every_bound() {
    let seeds = 300;
    let (mut expanded, mut limited) = (0, 0);
    for seed in 0..seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        match outcome(&generate::template(&mut |bound| random.usize(..bound))) {
            Ok(text) => expanded += u64::from(text.len() <= MAX_RUN_BYTES),
            Err(message) => limited += u64::from(message.contains("limit")),
        }
    }
    assert!(expanded > seeds / 50 && limited > seeds / 50, "{expanded} were expanded, and {limited} met a limit");
}

#[test]
fn large_literals_compare_as_small_ones_do_and_a_list_can_be_cut_into_pairs() {
    let long = "x".repeat(500);
    assert_eq!(outcome(&format!("{{{{ 3 in ['3'] }}}} {{{{ 3 in ['3', '{long}'] }}}}")), Ok("false false".into()));
    let context = Context::new(&Meter::default()).with("inputs", &json!({"list": vec![0; MAX_ITEMS]}));
    let pairs = context.render("{% for i in range(0, 10000, 2) %}{{ inputs.list[i:i+2] | length }}{% endfor %}");
    assert_eq!(pairs.unwrap(), "2".repeat(MAX_ITEMS / 2));
}
