//! Notifier files: what they are refused for, and that a definition survives being written out.

use std::collections::BTreeSet;

use leasehand_client::files::load_notifier;
use leasehand_tests::harness::Sandbox;
use serde_json::Value;

const HOOK: &str = "webhook: {url: 'http://127.0.0.1/'}";

fn load(sandbox: &Sandbox, keys: &str) -> Result<leasehand_client::Notifier, String> {
    load_notifier(sandbox.write("n.yaml", format!("name: n\nmatch: a\n{keys}\n"))).map_err(|error| error.to_string())
}

#[test]
fn a_definition_that_is_written_out_reads_back_the_same() {
    let sandbox = Sandbox::create();
    sandbox.write("ca.pem", "\u{feff}-----BEGIN CERTIFICATE-----\r\nAAAA\r\n-----END CERTIFICATE-----\r\n");
    let common = "description: ' two\n\n  lines'\nwhen: No\nfrom: [all, system]\noutput: yes\ngive_up_after: 90m\n\
                  ca: ca.pem\ndashboard: https://ops.example.test";
    for receiver in [
        "proxy: http://127.0.0.1:3128\nwebhook:\n  url_secret: u\n  signing_secret: s\n  token_secret: t\n  \
         content_type: text/plain\n  body: |\n    {{ text }}\n    2",
        "Slack: {URL-secret: u}",
        "pagerduty: {routing_key_secret: k, severity: info, url: 'http://127.0.0.1/'}",
        "email: {server: mail, port: 465, tls: starttls, user: u, password_secret: p, from: a@b.c, to: d@e.f}",
        "email: {server: mail, port: 465, from: a@b.c, to: [d@e.f, g@h.i]}",
    ] {
        let read = load(&sandbox, &format!("{common}\n{receiver}")).unwrap();
        assert_eq!(load_notifier(sandbox.write("again.json", read.to_json().to_string())).unwrap(), read);
    }
}

#[test]
fn a_fault_is_named_with_its_place() {
    let sandbox = Sandbox::create();
    for (keys, line, words) in [
        ("", 1, "needs one of `webhook`"),
        (&format!("{HOOK}\nslack: {{url_secret: u}}"), 4, "one receiver"),
        (&format!("{HOOK}\nwhen: host.name"), 4, "this text can use event"),
        (&format!("{HOOK}\ngive_up_after: 8d"), 4, "from 1s to 7d"),
        (&format!("{HOOK}\nca: absent.pem"), 4, "cannot read"),
        ("webhook: {url: 'ftp://127.0.0.1/'}", 3, "must start with https://"),
        ("webhook: {url: 'http://a:b@127.0.0.1/'}", 3, "a user and a password"),
        ("webhook: {url: 'http://127.0.0.1/{{event.tag}}'}", 3, "never a template"),
        ("webhook: {url: 'http://127.0.0.1/', body: '{{ evnt }}'}", 3, "`evnt` is undefined"),
        ("slack: {url: 'http://127.0.0.1/'}", 3, "is a credential"),
        ("slack: {url_secret: 'http://127.0.0.1/'}", 3, "not its value"),
        ("email: {server: 'mail:25', from: a@b.c, to: d@e.f}", 3, "goes in `port`"),
        ("email: {server: mail, from: a@b.c, to: \"d@e.f\\nBcc: x\"}", 3, "not one mail address"),
        ("email: {server: mail, tls: none, user: u, password_secret: p, from: a@b.c, to: d@e.f}", 3, "without TLS"),
    ] {
        let error = load(&sandbox, keys).unwrap_err();
        assert!(error.contains(&format!("n.yaml:{line}:")) && error.contains(words), "{keys}: {error}");
        assert!(!error.contains("127.0.0.1"), "a URL may be a credential: {error}");
    }
}

#[test]
fn the_schema_has_exactly_the_keys_that_the_reader_takes() {
    let (sandbox, schema) = (Sandbox::create(), include_str!("../../../../schema/notifier.json"));
    let schema: Value = serde_json::from_str(schema).unwrap();
    let receivers = ["webhook", "slack", "pagerduty", "email"];
    let inner = receivers.map(|key| (format!("{key}: {{zzzzzzzz: 1}}"), &schema["properties"][key]));
    for (keys, part) in inner.into_iter().chain([("zzzzzzzz: 1".to_owned(), &schema)]) {
        let error = load(&sandbox, &keys).unwrap_err();
        let taken = error.lines().next().unwrap().split_once("its keys are ").unwrap().1.split(", ");
        let described = part["properties"].as_object().unwrap().keys().map(String::as_str);
        assert_eq!(BTreeSet::from_iter(described), BTreeSet::from_iter(taken));
    }
}
