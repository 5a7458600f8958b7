//! Reads a file as a workflow, a schedule and a rule.

#![no_main]

mod hook;

use leasehand_client::files::{Overrides, load_rule, load_schedule, load_workflow};

/// A file for `use` to name.
const USED: &str = r#"
inputs: {text: {}, list: {default: [a], pattern: "[a-z0-9]+"}, number: {type: number, default: 1}}
steps:
  - {id: one, run: [echo, "{{ inputs.text }}{{ item }}"], loop: inputs.list}
  - {run: [echo, "{% for host in inputs.list %}{{ inputs.number }}{% endfor %}"], when: steps.one.changed}
"#;

libfuzzer_sys::fuzz_target!(init: hook::allow_caught_panics(), |data: &[u8]| {
    if may_name_an_outside_file(data) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("w.yaml");
    std::fs::write(&path, data).unwrap();
    std::fs::write(folder.path().join("local"), "web-1\n").unwrap();
    std::fs::write(folder.path().join("used"), USED).unwrap();
    let faults = [load_workflow(&path, &Overrides::default()).err(), load_schedule(&path).err(), load_rule(&path).err()];
    for fault in faults.into_iter().flatten().map(|fault| fault.to_string()) {
        assert!(fault.contains(folder.path().to_str().unwrap()), "this fault names no file: {fault}");
    }
});

/// Reading a workflow reads the local files that it names, and those must all be in the temporary folder.
fn may_name_an_outside_file(data: &[u8]) -> bool {
    // Without its zero bytes, UTF-16 reads as ASCII.
    let text = String::from_utf8_lossy(data).replace('\0', "");
    let has = |parts: &[&str]| parts.iter().any(|part| text.contains(part));
    let names_a_file = has(&["script", "sync", "@", "\\"]);
    // Keys may be in any letter case. A `use` that plainly names the file beside it needs no care.
    let others = text.replace("{use: used,", "").to_lowercase().replace("user", "");
    let names_a_file = names_a_file || others.contains("use");
    // The path of a schedule's or rule's workflow is never a template.
    (has(&["/", "..", "\\"]) && (names_a_file || has(&["workflow"]))) || (names_a_file && has(&["{{", "{%"]))
}
