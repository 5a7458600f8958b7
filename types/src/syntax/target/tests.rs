//! Targets, from their text to the hosts that they choose.

use proptest::prelude::*;

use super::*;
use crate::syntax::{assert_refused, seeded};

type Pairs = BTreeMap<String, String>;
type Host = (HostName, Pairs, Pairs);

fn fleet() -> Vec<Host> {
    let pairs = |pairs: [(&str, &str); 2]| Pairs::from(pairs.map(|(key, value)| (key.into(), value.into())));
    let hosts = [
        ("web-1", "web", "prod", "Debian", "10.0.0.1 fe80::1"),
        ("web-2", "web", "test", "Ubuntu", "10.0.0.2"),
        ("web-3", "web", "prod", "Debian", "10.0.0.3"),
        ("db-1", "db", "prod", "Rocky Linux", "10.0.1.1"),
    ];
    let host = |(name, role, env, os, addresses): (&str, _, _, _, _)| {
        (name.parse().unwrap(), pairs([("role", role), ("env", env)]), pairs([("os", os), ("addresses", addresses)]))
    };
    hosts.map(host).into()
}

fn candidates(fleet: &[Host]) -> impl Iterator<Item = Candidate<'_>> + Clone {
    fleet.iter().map(|(name, labels, facts)| Candidate { name, labels, facts })
}

fn select(text: &str) -> Result<String, SyntaxError> {
    let names = text.parse::<Target>()?.select(candidates(&fleet()))?;
    Ok(names.iter().map(HostName::as_str).collect::<Vec<_>>().join(" "))
}

#[test]
fn a_target_chooses_hosts_in_the_order_of_the_fleet() {
    for (text, expected) in [
        (" ALL ", "web-1 web-2 web-3 db-1"),
        ("DB-1, Web-2,db-1", "web-2 db-1"),
        ("web-*&env=prod&!web-3", "web-1"),
        ("db-1|role=web&env=test", "web-2 db-1"),
        ("(db-1|role=web)&env=test", "web-2"),
        ("Role = d?,role=cache", "db-1"),
        ("role=web&env=test,role=db&env=prod", "web-2 db-1"),
        ("role=db|env=test", "web-2 db-1"),
        ("web-1|!role=web", "web-1 db-1"),
        ("fact.os=debian", "web-1 web-3"),
        ("fact.os=rocky linux", "db-1"),
        ("fact.addresses=FE80::*", "web-1"),
        ("fact.addresses=10.0.0.1", "web-1"),
    ] {
        assert_eq!(select(text).as_deref(), Ok(expected), "{text}");
    }
}

#[test]
fn a_comma_that_would_widen_the_target_is_refused_with_the_right_spelling() {
    for (text, spelling) in [
        ("role=web,!web-3", "`role=web&!web-3`"),
        ("!web-3, role=web", "`role=web&!web-3`"),
        ("web-*,db-1,!web-3", "`(web-*,db-1)&!web-3`"),
        ("!web-1,!web-2", "`!web-1&!web-2`"),
        ("role=web,!web-1&!web-2", "`role=web&!web-1&!web-2`"),
        ("role=web,env=prod", "`role=web&env=prod`"),
        ("role=web,db-1,env=prod&!web-3", "`role=web&env=prod&!web-3`"),
        ("all&(role=web,fact.os=debian)", "`role=web&fact.os=debian`"),
    ] {
        assert_refused(select(text), spelling);
    }
}

#[test]
fn a_term_that_does_not_fit_the_fleet_is_refused_with_the_right_spelling() {
    for (text, cause) in [
        ("web-1,wbe-2", "no host is named `wbe-2` (did you mean `web-2`?)"),
        ("x1,x2,x3", "`x1`, nor `x2`, `x3`"),
        ("role=web,db", "did you mean `role=db`"),
        ("all&!web3", "did you mean `web-3`"),
        ("!role=wbe", "(did you mean `role=web`?), so `!role=wbe` would exclude nothing"),
        ("!(db-1|rol=web)", "did you mean `role=web`"),
        ("!wbe-*", "did you mean `web-*`"),
        ("!fact.os=debain", "did you mean `fact.os=Debian`"),
        ("env=PROD", "did you mean `env=prod`"),
        ("os=debian", "did you mean `fact.os=debian`"),
        ("role=cache", "the values of role are `db`, `web`"),
        ("role=db&env=test", "no host matches all of it"),
        ("!all", "no host matches"),
    ] {
        assert_refused(select(text), cause);
    }
    assert_refused("all".parse::<Target>().unwrap().select(candidates(&[])), "none is enrolled");
}

#[test]
fn malformed_text_is_refused_with_its_place() {
    for (text, cause) in [
        (" ", "it is empty"),
        ("web-1,", "at the end"),
        ("a&&b", "at character 3"),
        ("(a|b", "expected `)`"),
        ("a)", "at character 2"),
        ("a!b", "at character 2"),
        ("role=", "value is empty"),
        ("role==db", "may not hold `=`"),
        ("role!=db", "write `!role=db`"),
        ("web-1 web-2", "`web-1|web-2`"),
        ("role=web env=prod", "`role=web&env=prod`"),
        ("web-[12]", "`[` at character 5"),
        ("@hosts.txt", "only the command line"),
    ] {
        assert_refused(text.parse::<Target>(), cause);
    }
}

#[test]
fn a_range_stands_for_each_of_its_names() {
    for (text, expected) in [
        ("WEB-[1:2]", "web-1 web-2"),
        ("web-[1, 3],db-[1]", "web-1 web-3 db-1"),
        ("all&!web-[2-3]", "web-1 db-1"),
        ("(web-[1-2,2]|db-1)&env=prod", "web-1 db-1"),
        ("we[b]-[1:3:2]", "web-1 web-3"),
    ] {
        assert_eq!(select(text).as_deref(), Ok(expected), "{text}");
    }
    assert_refused(select("all&!web-[2-4]"), "no host is named `web-4`");
    assert_refused(select("web-[01:03]"), "`web-01` (did you mean `web-1`?), which is in `web-[01:03]`");
    assert_refused(select("web-[1-3"), "`[` at character 5 has no `]`");
    assert_refused(select("web-[1-3] db-1"), "a name is letters");
}

#[test]
fn brackets_in_a_value_or_a_files_name_are_plain_text() {
    let (name, none) = ("a".parse().unwrap(), Pairs::new());
    for (text, value) in
        [("rack=[1-3]", "[1-3]"), ("rack=[1,rack=2]", "2]"), ("rack=[1,b", "[1"), ("rack=r[1:2]", "r[1:2]")]
    {
        let labels = Pairs::from([("rack".into(), value.into())]);
        assert!(text.parse::<Target>().unwrap().matches(&Candidate { name: &name, labels: &labels, facts: &none }));
    }
    let read = |path: &str| Ok(if path == "hosts[1]" { b"a".to_vec() } else { Vec::new() });
    assert_eq!(expand_lists("web-[1,2],@hosts[1]", read).unwrap(), "web-[1,2],(a)");
}

#[test]
fn length_depth_and_terms_are_limited() {
    let nested = |depth| format!("{}a{}", "(".repeat(depth), ")".repeat(depth)).parse::<Target>();
    assert!(nested(MAX_TARGET_DEPTH).is_ok());
    assert_refused(nested(MAX_TARGET_DEPTH + 1), "32 deep");
    assert_refused("!".repeat(MAX_TARGET_TEXT).parse::<Target>(), "32 deep");
    assert_refused("a".repeat(MAX_TARGET_TEXT + 1).parse::<Target>(), "longer than 1048576");
    assert_refused(["a*"; MAX_TARGET_TERMS + 1].join("|").parse::<Target>(), "more than 256 terms");
}

#[test]
fn fifty_thousand_names_or_exceptions_are_one_term() {
    let names: Vec<String> = (0..50_000).map(|n| format!("host-{n}")).collect();
    let fleet: Vec<Host> = names.iter().map(|name| (name.parse().unwrap(), Pairs::new(), Pairs::new())).collect();
    for (text, chosen) in [(names.join(","), 50_000), (format!("!{}", names[1..].join("&!")), 1)] {
        let target: Target = text.parse().unwrap();
        assert_eq!(target.expr.terms().len(), 1);
        assert_eq!(target.select(candidates(&fleet)).unwrap().len(), chosen);
    }
}

#[test]
fn a_target_tells_whether_it_is_plain_names_and_whether_it_reads_facts() {
    let target = |text: &str| text.parse::<Target>().unwrap();
    assert_eq!(target("b,(A|b)").plain_names(), Some(vec!["a".parse().unwrap(), "b".parse().unwrap()]));
    for text in ["all", "a,b*", "a&b", "!a"] {
        assert_eq!(target(text).plain_names(), None, "{text}");
    }
    assert!(target("a|!(b&Fact.os=x)").uses_facts());
    assert!(!target("facts=x|fact.example").uses_facts());
}

/// Text, how tightly its outermost operator binds, and a bit for each host of the fleet that it should match.
fn any_expression() -> impl Strategy<Value = (String, u8, u8)> {
    let terms = vec![
        ("all", 0b1111),
        ("web-1", 0b0001),
        ("WEB-2", 0b0010),
        ("db-1", 0b1000),
        ("web-?", 0b0111),
        ("env=prod", 0b1101),
        ("fact.os=debian", 0b0101),
    ];
    let term = prop::sample::select(terms).prop_map(|(text, hosts)| (text.to_owned(), 2u8, hosts));
    term.prop_recursive(5, 32, 2, |inner| {
        (0..3u8, inner.clone(), inner).prop_map(|(operator, left, right)| {
            let text =
                |side: &(String, u8, u8)| if side.1 < operator { format!("({})", side.0) } else { side.0.clone() };
            match operator {
                0 => (format!("{} | {}", text(&left), text(&right)), 0, left.2 | right.2),
                1 => (format!("{}&{}", text(&left), text(&right)), 1, left.2 & right.2),
                _ => (format!("!{}", text(&left)), 2, !left.2 & 0b1111),
            }
        })
    })
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_target_reads_back_and_agrees_with_set_algebra((text, _, hosts) in any_expression()) {
        let target: Target = text.parse().unwrap();
        prop_assert_eq!(&target.to_string().parse::<Target>().unwrap(), &target);
        let fleet = fleet();
        let expected: Vec<_> = (0..4).filter(|bit| hosts >> bit & 1 == 1).map(|bit| fleet[bit].0.clone()).collect();
        prop_assert_eq!(target.select(candidates(&fleet)).ok(), Some(expected).filter(|hosts| !hosts.is_empty()));
    }
}
