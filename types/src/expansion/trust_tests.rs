//! Which of a step's texts confine an event's text, and what their authors are told.

use serde_json::json;

use super::*;
use crate::{Fetch, FileSync, Rule};

const DATA: &str = "{{ event.data }}";

/// Whether a step would fail for an event with this data, and whether its author is warned.
fn verdict(step: Step, data: &str) -> (bool, bool) {
    let workflow = Workflow { templates: true, event: json!({"data": data}).to_string(), ..Workflow::new("all", step) };
    // The run must be made, so that the failure is its job's.
    workflow.rehearse(&Meter::default()).unwrap();
    (workflow.rehearse_jobs(&Meter::default()).is_err(), !workflow.warnings().is_empty())
}

/// The words are parted by spaces. `X` is the event's data, and `T` shell text that holds it.
fn command(words: &str) -> Step {
    Step::exec(words.split(' ').map(|word| word.replace('X', DATA).replace('T', &format!("echo {DATA}"))))
}

#[test]
fn the_word_that_a_shell_reads_as_code_is_found_behind_options_and_wrappers() {
    for words in [
        "sh -c T",
        "/usr/bin/bash -euc T",
        "bash --login -o pipefail -c -- T",
        "bash -c -e T",
        "busybox sh -c T",
        "sudo -u app env A=1 zsh -lc T",
        "any-wrapper dash -c T",
        "docker exec sh sh -c T",
        "fish -c T",
        "su - app -s /bin/sh -c T",
        "sudo runuser app --command=T",
        "flock -w 5 /lock -c T",
        "flock /lock sh -c T",
        "ssh -p 22 -t db T",
        "ssh db echo X",
    ] {
        assert_eq!(
            [verdict(command(words), "1; id"), verdict(command(words), "1")],
            [(true, true), (false, true)],
            "{words}"
        );
    }
    assert!(verdict(command("{{'sh'}} {{'-c'}} T"), "1; id").0);
    for words in [
        "echo X",
        "sh -c script name X",
        "sh deploy.sh -c X",
        "nginx -c X",
        "useradd -s /bin/bash -c X ann",
        "flock /lock nginx -c X",
        "systemctl restart ssh db X",
        "ssh -i X db",
    ] {
        assert_eq!(verdict(command(words), "1; id"), (false, false), "{words}");
    }
}

#[test]
fn the_words_of_ssh_are_read_together() {
    let ssh = |words: &[&str]| {
        let fill = |word: &&str| word.replace('X', DATA).replace('Q', "{{ event.data | quote }}");
        Step::exec(["ssh", "db"].iter().chain(words).map(fill))
    };
    for (words, harmless, harmful) in [
        (&["sh", "-c", "'echo X'"][..], "a", "a; id"),
        (&["echo", "\"got", "Q\""], "a b", "$(id)"),
        (&["echo", "'X'", "|", "sh"], "a", "a; id"),
        (&["cd", "/;", "X"], "", "reboot"),
        (&["logger", "'got", "X'"], "a; b", "'; id '"),
    ] {
        assert_eq!([harmless, harmful].map(|data| verdict(ssh(words), data).0), [false, true], "{words:?}");
    }
}

#[test]
fn an_event_cannot_name_the_program_behind_a_wrapper() {
    for words in ["timeout 5 X", "sudo -u app env A=1 nice -n 5 X", "flock -w 5 /lock X", "runuser -u app -- X"] {
        assert_eq!(verdict(command(words), "reboot"), (true, true), "{words}");
    }
    for words in ["timeout X true", "sudo --user X true", "env A=X true", "nice echo X", "su X", "kubectl set env X"] {
        assert_eq!(verdict(command(words), "../a"), (false, false), "{words}");
    }
}

#[test]
fn standard_input_is_code_only_for_a_shell_that_reads_it() {
    let fed = |step| Step { stdin: Some(Content::Inline(format!("echo {DATA}").into())), ..step };
    for step in ["sh", "sudo bash -e", "bash -s one", "ssh db", "ssh db sudo sh -s"]
        .map(command)
        .into_iter()
        .chain(["su - ann", "runuser -u ann -- sh", "sudo -i", "any-wrapper sh", "sh /dev/stdin"].map(command))
        .chain(["bash", "cd /tmp && sh", "exec sh", "sh >/dev/stdout 2>&1", ". /dev/stdin"].map(Step::shell))
        .chain(["su ann -c 'cd; sh'", "if true; then (sh); fi", "ssh a ssh b ssh c ssh d ssh e sh"].map(Step::shell))
        .chain([Step::exec(["sh", "-c", "cd /tmp; sh"])])
    {
        assert_eq!(verdict(fed(step.clone()), "1; id"), (true, true), "{:?}", step.action);
    }
    for step in ["cat", "sh -c cat", "sh deploy.sh", "grep bash", "ssh db cat"]
        .map(command)
        .into_iter()
        .chain(["cat >f", "exec >log; cat >sh", "su ann -c cat", "sudo tee f; sh f", ". ./env; cat"].map(Step::shell))
    {
        assert_eq!(verdict(fed(step.clone()), "1; id"), (false, false), "{:?}", step.action);
    }
}

#[test]
fn every_path_of_a_step_is_confined() {
    let path = || format!("/srv/{DATA}");
    let acting = |action| Step { action, ..Default::default() };
    for step in [
        acting(Action::Sync(FileSync { dest: path(), ..Default::default() })),
        acting(Action::Fetch(Fetch { src: path(), ..Default::default() })),
        Step { cwd: path(), ..command("ls") },
        command("/srv/X"),
    ] {
        assert_eq!([verdict(step.clone(), "../etc"), verdict(step, "app")], [(true, true), (false, true)]);
    }
    let pruned = acting(Action::Sync(FileSync { dest: DATA.into(), delete: true, ..Default::default() }));
    assert_eq!(verdict(pruned, "/etc"), (true, true));
    for sync in
        [FileSync { owner: DATA.into(), ..Default::default() }, FileSync { group: DATA.into(), ..Default::default() }]
    {
        assert_eq!(verdict(acting(Action::Sync(sync)), "root"), (false, true));
    }
    assert_eq!(verdict(Step { user: DATA.into(), ..command("id") }, "root"), (false, true));
}

#[test]
fn an_item_is_untrusted_if_the_loop_is_over_an_event() {
    for (items_from, warnings) in
        [("event.data.disks", 1), ("(event['data'])", 1), ("inputs.event_names", 0), ("inputs.event", 0)]
    {
        let step = Step { items_from: items_from.into(), ..Step::exec(["sh", "-c", "df {{ item }}"]) };
        assert_eq!(
            Workflow { templates: true, ..Workflow::new("all", step) }.warnings().len(),
            warnings,
            "{items_from}"
        );
    }
}

#[test]
fn the_library_is_required_wherever_a_template_uses_it() {
    let plain = Workflow { templates: true, ..Workflow::new("all", command("echo X")) };
    assert!(plain.template_features().is_empty());
    let edits: [fn(&mut Workflow); 4] = [
        |workflow| workflow.hosts = "{{ 'A'.lower() }}".into(),
        |workflow| workflow.steps[0].when = "host.name is match('a')".into(),
        |workflow| workflow.steps[0].items_from = "[[1]] | flatten".into(),
        |workflow| workflow.always.push(Step::exec(["{{ 'a' | quote }}"])),
    ];
    for edit in edits {
        let mut workflow = plain.clone();
        edit(&mut workflow);
        assert_eq!(workflow.template_features(), [TEMPLATE_LIBRARY]);
        assert!(Workflow { templates: false, ..workflow }.template_features().is_empty());
    }
    let rule = |when: &str| Rule { when: when.into(), workflow: plain.clone(), ..Default::default() };
    assert_eq!([rule("").template_features().len(), rule("event.tag.endswith('a')").template_features().len()], [0, 1]);
}
