//! The `playbook` step: Ansible on a runner, with results by host.

mod endings;
mod identity;

use std::fs;

use leasehand_client::{RunFilter, RunId};
use leasehand_tests::harness::{Cluster, Launch, Output};
use serde_json::{Value, json};

use super::Setup;
use crate::runbooks::define;

in_both_releases!(
    a_playbook_gets_its_variables_as_data_and_reports_by_host,
    a_retry_takes_only_the_hosts_that_failed_and_keeps_the_groups_whole,
    a_project_keeps_its_inventory_settings_and_vault,
    what_cannot_run_fails_the_job_with_the_cause,
    a_failure_that_stops_every_host_leaves_none_as_finished,
    a_result_shows_what_was_asked_for_and_no_part_of_a_secret,
);

/// `web-1` to `web-3` with the label role=web, `db-1`, and the runner `ops-1`.
async fn fleet() -> Cluster {
    with_hosts(Cluster::start(0).await).await
}

async fn with_hosts(mut cluster: Cluster) -> Cluster {
    for (name, role) in [("web-1", "web"), ("web-2", "web"), ("web-3", "web"), ("db-1", "db"), ("ops-1", "ops")] {
        cluster.add_host(name, &[("role", role)]).await;
    }
    cluster
}

/// Writes a file of the project `ansible/`. `@` stands for the sandbox's working directory.
fn write(cluster: &Cluster, name: &str, text: &str) {
    let name = format!("ansible/{name}");
    fs::create_dir_all(std::path::Path::new(&cluster.sandbox.work(&name)).parent().unwrap()).unwrap();
    cluster.sandbox.write(&name, text.replace("@/", &cluster.sandbox.work("")));
}

/// A playbook step with these further keys.
fn step(setup: Setup, cluster: &Cluster, keys: Value) -> Value {
    let mut playbook = json!({"project": "ansible", "file": "site.yml", "runner": "role=ops"});
    playbook.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    playbook.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    json!({"id": "play", "playbook": playbook, "env": Value::from_iter(setup.variables(cluster))})
}

fn apply(cluster: &Cluster, workflow: &Value) -> Launch {
    cluster.cli(["apply", &cluster.sandbox.write("workflow.json", workflow.to_string())])
}

/// Applies a workflow of one playbook step for the web hosts.
fn play(setup: Setup, cluster: &Cluster, keys: Value) -> Launch {
    apply(cluster, &json!({"hosts": "role=web", "steps": [step(setup, cluster, keys)]}))
}

async fn detach(launch: Launch) -> RunId {
    launch.args(["--detach"]).run().await.exits(0).stdout.trim().parse().unwrap()
}

async fn last_job(cluster: &Cluster) -> Value {
    cluster.cli(["show", "last", "--json"]).run().await.json()["jobs"][0].take()
}

async fn set_secret(cluster: &Cluster, name: &str, value: &str) {
    let mut set = cluster.cli(["secret", "set", name]).spawn();
    set.send(value.as_bytes());
    set.close_stdin();
    set.wait().await.exits(0);
}

fn lines_of(cluster: &Cluster, name: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(cluster.sandbox.read(name).lines().map(str::to_owned));
    lines.sort();
    lines
}

fn assert_prints(output: &Output, texts: &[&str]) {
    texts.iter().for_each(|text| assert!(output.stdout.contains(text), "{text}\n{}\n{}", output.stdout, output.stderr));
}

/// Starts a playbook for the dashboard's test, in which `web-2` fails once the file `go` exists.
pub async fn start_for_dashboard() -> Cluster {
    let cluster = fleet().await;
    let site = r#"
- hosts: all
  gather_facts: false
  tasks:
    - {name: <b>greet</b>, ping: {}}
    - {name: wait, shell: "until [ -e @/go ]; do sleep 0.1; done"}
    - {name: check, fail: {msg: <i>unwell</i>}, when: inventory_hostname == 'web-2'}
"#;
    write(&cluster, "site.yml", site);
    detach(play(Setup::WARM, &cluster, json!({}))).await;
    cluster
}

async fn a_playbook_gets_its_variables_as_data_and_reports_by_host(setup: Setup) {
    let cluster = fleet().await;
    let site = r#"
- name: web servers
  hosts: role_web
  gather_facts: false
  tasks:
    - name: record
      copy: {dest: "@/{{ inventory_hostname }}.json", content: "{{ [text, nested, flag, count, groups.all | sort] | to_json }}"}
    - {name: hidden, shell: "echo {{ item }}-password; exit 1", no_log: true, ignore_errors: true, loop: [top]}
    - {name: slow, command: sleep 3, async: 30, poll: 1, when: inventory_hostname == 'web-1'}
    - {name: untagged, fail: {}, tags: [never]}
"#;
    write(&cluster, "site.yml", site);
    let vars = json!({
        "text": "v{{ inputs.text }}", "nested": {"list": ["{{ inputs.text }}", "007"]}, "flag": "{{ inputs.flag }}", "count": 3,
    });
    let inputs = json!({"text": {"type": "string"}, "flag": false});
    let workflow =
        json!({"hosts": "role=web", "inputs": inputs, "steps": [step(setup, &cluster, json!({"vars": vars}))]});
    let hostile = "{{ lookup('pipe', 'id') }} \"é";
    let output = apply(&cluster, &workflow).args(["--input", &format!("text={hostile}")]).run().await.exits(0);
    assert_prints(
        &output,
        &["play web servers", "web-2 | changed | record", "web-1 | running | slow: polled", "web-3 | ignored | hidden"],
    );
    let seen: Value = serde_json::from_str(&cluster.sandbox.read("web-3.json")).unwrap();
    assert_eq!(seen, json!([format!("v{hostile}"), {"list": [hostile, "007"]}, false, 3, ["web-1", "web-2", "web-3"]]));

    let job = last_job(&cluster).await;
    assert_eq!((&job["host"], &job["changed"]), (&json!("ops-1"), &json!(true)));
    assert_eq!(job["recap"]["web-2"], json!({"ok": 2, "changed": 2, "failed": 0, "unreachable": 0, "skipped": 1}));
    let results = cluster.cli(["logs", "last"]).run().await.exits(0);
    assert!(!results.stdout.contains("top") && !output.stderr.contains("top-password"), "{results:?}");
    let slow = json!({"event": "task", "number": 3, "name": "slow", "host": "web-1", "state": "changed"});
    assert!(results.json_lines().contains(&slow), "{results:?}");

    let runs = cluster.client.runs(RunFilter::default(), 100).await.unwrap();
    let mut children = RunFilter::default();
    children.parent = Some(runs[0].id);
    let sessions = cluster.client.runs(children, 100).await.unwrap();
    assert!(runs.len() == 1 && sessions.len() >= 3 && sessions.iter().all(|run| run.state.is_final()), "{runs:?}");
}

async fn a_retry_takes_only_the_hosts_that_failed_and_keeps_the_groups_whole(setup: Setup) {
    let cluster = fleet().await;
    let site = r#"
- hosts: all
  gather_facts: false
  tasks:
    - shell: echo {{ inventory_hostname }} of {{ groups.role_web | length }} >> @/played
    - shell: test {{ inventory_hostname }} != web-2 -o -e @/mended
"#;
    write(&cluster, "site.yml", site);
    let note = |file| json!({"shell": format!("echo $LEASEHAND_HOST >> {}", cluster.sandbox.work(file))});
    let steps = [step(setup, &cluster, json!({})), note("after")];
    let output =
        apply(&cluster, &json!({"hosts": "role=web", "steps": steps, "rescue": [note("rescued")]})).run().await;
    assert_prints(&output.exits(1), &["web-2 | failed | shell: {", "web-2 | recap | ok=1 changed=1 failed=1"]);
    assert_eq!(
        (lines_of(&cluster, "after"), lines_of(&cluster, "rescued")),
        (vec!["web-1".into(), "web-3".into()], vec!["web-2".into()])
    );

    cluster.sandbox.write("played", "");
    cluster.sandbox.write("mended", "");
    // The run has its own copy of the project.
    write(&cluster, "site.yml", "broken: [");
    cluster.cli(["retry", "last"]).run().await.exits(0);
    assert_eq!(lines_of(&cluster, "played"), ["web-2 of 3"]);
    assert_eq!(lines_of(&cluster, "after"), ["web-1", "web-2", "web-3"]);

    // The hosts that `serial` never came to have not finished either.
    fs::remove_file(cluster.sandbox.work("mended")).unwrap();
    write(&cluster, "site.yml", &site.replace("gather_facts", "serial: 1\n  order: sorted\n  gather_facts"));
    play(setup, &cluster, json!({})).run().await.exits(1);
    assert_eq!(last_job(&cluster).await["outputs"]["failed_hosts"], "web-2,web-3");
}

async fn a_failure_that_stops_every_host_leaves_none_as_finished(setup: Setup) {
    let cluster = fleet().await;
    for (task, failed) in [
        ("{fail: {}, when: inventory_hostname == 'web-2', any_errors_fatal: true}", Value::Null),
        ("{block: [{fail: {}, run_once: true}], always: [debug: {}]}", Value::Null),
        (
            "{fail: {}, run_once: true, ignore_errors: true}, {fail: {}, when: inventory_hostname == 'web-2'}",
            json!("web-2"),
        ),
    ] {
        let plays = [("all", task), ("localhost", "debug: {}")].map(|(hosts, tasks)| {
            format!("- {{hosts: {hosts}, gather_facts: false, tasks: [{tasks}, debug: {{}}]}}\n")
        });
        // Only the last has another play, since one that is never begun would give the others away.
        write(&cluster, "site.yml", &plays[..1 + usize::from(!failed.is_null())].concat());
        let output = play(setup, &cluster, json!({})).run().await.exits(1);
        assert_eq!(last_job(&cluster).await["outputs"]["failed_hosts"], failed, "{output:?}");
        assert!(!output.stdout.contains("no host matches"), "{output:?}");
    }
}

async fn a_result_shows_what_was_asked_for_and_no_part_of_a_secret(setup: Setup) {
    let cluster = fleet().await;
    set_secret(&cluster, "word", r#"sesame "it's" \ opens"#).await;
    let site = r#"
- hosts: web-1
  gather_facts: false
  vars: {word: "{{ lookup('env', 'WORD') }}", said: {stdout_lines: [first]}}
  tasks:
    - {debug: {msg: item}, loop: [{key: "{{ word }}"}]}
    - debug: {msg: "{{ 'x' * 31980 }}{{ word }}"}
    - debug: {var: said.stdout_lines}
"#;
    write(&cluster, "site.yml", site);
    let mut step = step(setup, &cluster, json!({}));
    step["secrets"] = json!({"WORD": "word"});
    let output = apply(&cluster, &json!({"hosts": "role=web", "steps": [step]})).run().await.exits(0);
    assert_prints(&output, &[r#"item {"key": "***"}"#, "xx [cut short]", r#""first""#]);
    assert!(!output.stdout.contains("sesame"), "{output:?}");
}

async fn a_project_keeps_its_inventory_settings_and_vault(setup: Setup) {
    let cluster = fleet().await;
    let password = r#"sesame "open" \ now"#;
    let vault = cluster.sandbox.program("ansible-vault").args([
        "encrypt",
        "--vault-password-file",
        "password",
        "ansible/group_vars/app.yml",
    ]);
    cluster.sandbox.write("password", password);
    write(&cluster, "group_vars/app.yml", "word: vaulted");
    setup.confine(&cluster, vault).run().await.exits(0);
    set_secret(&cluster, "vault", password).await;
    write(&cluster, "ansible.cfg", "[defaults]\nroles_path = parts\nvault_password_file = ~/.on-a-laptop\n");
    write(&cluster, "hosts.ini", "[app]\nweb-1 ansible_host=127.0.0.5\nweb-2 ansible_host=127.0.0.6\ndb-1\n");
    write(
        &cluster,
        "parts/note/tasks/main.yml",
        "- {copy: {dest: '@/{{ inventory_hostname }}', content: '{{ word }}\n'}, tags: [note]}\n- fail: {}",
    );
    let site = r#"
- {hosts: app, gather_facts: false, roles: [note]}
- hosts: localhost
  gather_facts: false
  tasks: [{debug: {msg: "{{ lookup('file', lookup('env', 'ANSIBLE_VAULT_PASSWORD_FILE')) }}!"}, tags: [note]}]
"#;
    write(&cluster, "site.yml", site);
    let mut keys = json!({"inventory": "hosts.ini", "vault_password_secret": "vault", "tags": "note", "check": true, "diff": true});
    let checked = play(setup, &cluster, keys.clone()).run().await.exits(0);
    assert_prints(&checked, &["+vaulted", "web-1 | changed", r#""***!""#]);
    assert_eq!(cluster.sandbox.read("web-1"), "");

    keys["check"] = false.into();
    let workflow = json!({"hosts": "role=web", "batch": "1", "steps": [step(setup, &cluster, keys)]});
    define(&cluster, "runbook", &json!({"name": "site", "workflow": workflow}).to_string()).await;
    let output = cluster.cli(["start", "site", "--hosts", "web-1,web-2"]).run().await.exits(0);
    assert_eq!(output.stdout.matches("| changed |").count(), 2, "{output:?}");
    assert_eq!(
        ["web-1", "web-2", "web-3", "db-1"].map(|host| cluster.sandbox.read(host).contains("vaulted")),
        [true, true, false, false]
    );

    cluster.cli(["config", "export", "exported"]).run().await.exits(0);
    cluster.cli(["config", "diff", "exported"]).run().await.exits(0);
}

async fn what_cannot_run_fails_the_job_with_the_cause(setup: Setup) {
    let cluster = fleet().await;
    write(&cluster, "site.yml", "- hosts: all\n  tasks: [\n");
    play(setup, &cluster, json!({})).run().await.exits(1).says("site.yml");
    write(&cluster, "site.yml", "[{hosts: all, gather_facts: false, tasks: [ping: {}]}]");
    let no_python =
        play(setup, &cluster, json!({"vars": {"ansible_python_interpreter": "/opt/no/python3"}})).run().await;
    assert_prints(&no_python.exits(1), &["web-1 | failed | ping", "/opt/no/python3: not found"]);

    let mut bare = step(setup, &cluster, json!({}));
    bare["env"]["PATH"] = cluster.sandbox.work("").into();
    let workflow = json!({"hosts": "role=web", "steps": [bare]});
    apply(&cluster, &workflow).run().await.exits(1).says("\"ansible-playbook\" was not found in PATH");
    cluster.sandbox.write("ansible-playbook", "");
    apply(&cluster, &workflow).run().await.exits(1).says("\"leasehand\" was not found in PATH");

    for (keys, cause) in [
        (json!({"file": "other.yml"}), "the project has no"),
        (json!({"file": "../workflow.json"}), "not a path inside the project"),
        (json!({"runner": null}), "runner"),
        (json!({"runner": "role=none"}), "role=none"),
        (json!({"project": null, "artifact": "code"}), "no step before this one saves"),
        (json!({"vars": {"a": {"__ansible_vault": "x"}}}), "would act on"),
    ] {
        play(setup, &cluster, keys).run().await.exits(2).says(cause);
    }
}
