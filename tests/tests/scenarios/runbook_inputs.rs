//! What a runbook's caller types stays data, and widens nothing.

mod files;

use std::path::Path;

use leasehand_client::files::{
    Overrides, check, load_budget, load_notifier, load_policy, load_runbook, load_schedule, load_workflow,
};
use leasehand_client::{Client, Invocation, JobState, Result, RunFilter, RunId};
use leasehand_tests::harness::Cluster;

use crate::users;

const INSPECT: &str = r#"
name: inspect
callers: [user/ann]
owner: deployer
workflow:
  hosts: "{{ inputs.host }}"
  cwd: WORK
  inputs:
    host: {type: host, within: [role=web, '*-2']}
    peer: web-1
    service: {choices: [app, "-v; true"], default: app}
    file: page
    word: hello
    note: none
    late: none
  steps:
    - {id: peer, hosts: "role=web&{{ inputs.peer }}", run: "true"}
    - {id: used, use: read.yaml, inputs: {name: "{{ inputs.file }}"}}
    - {id: code, run: [sh, -c, "echo {{ inputs.word }}; echo {{ inputs.service }}"]}
    - {id: data, shell: 'printf "%s\n" "$NOTE"', env: {NOTE: "{{ inputs.note }}"}}
    - {id: late, run: [echo, "{% if host.labels.role == 'web' %}{{ inputs.late }}{% endif %}"]}
"#;

async fn add_runbook(cluster: &Cluster, path: impl AsRef<Path>) {
    let runbook = cluster.client.freeze(load_runbook(path).unwrap()).await.unwrap();
    cluster.client.put_runbook(runbook).await.unwrap();
}

async fn start(caller: &Client, inputs: &[(&str, &str)]) -> Result<RunId> {
    let mut invocation = Invocation::new("inspect");
    let inputs = [("host", "web-1")].iter().chain(inputs);
    invocation.inputs = inputs.map(|(name, text)| (name.to_string(), text.to_string())).collect();
    caller.start(invocation).await.map(|submitted| submitted.run)
}

#[tokio::test]
async fn a_caller_tries_globs_commas_dots_dashes_and_code_and_nothing_else_runs() {
    let mut cluster = Cluster::start(0).await;
    for (name, role) in [("web-1", "web"), ("web-2", "web"), ("db-1", "db"), ("db-2", "db")] {
        cluster.add_host(name, &[("role", role)]).await;
    }
    let sandbox = cluster.sandbox.clone();
    users::add(&cluster, "deployer", "--role operator --hosts role=web,db-1").await;
    let profile = users::add(&cluster, "ann", "--role viewer").await;
    let caller = Client::builder().profile(profile).connect().await.unwrap();
    sandbox.write("page", "the page\n");
    sandbox.write("read.yaml", "inputs: {name: {}}\nsteps: [run: [cat, '{{ inputs.name }}']]");
    add_runbook(&cluster, sandbox.write("inspect.yaml", INSPECT.replace("WORK", &sandbox.work("")))).await;

    let marker = sandbox.work("ran");
    let (code, substitution) = (format!("a; touch {marker}"), format!("$(touch {marker})"));
    for (name, value, cause) in [
        ("host", "web-*", "invalid host name"),
        ("host", "web-1,db-1", "invalid host name"),
        ("host", "all", "reserved"),
        ("peer", "web-*", "more than a plain name"),
        ("peer", "web-1,db-1", "more than a plain name"),
        ("peer", "all", "more than a plain name"),
        ("peer", "{{ 'all' }}", "more than a plain name"),
        ("service", "sshd", "not one of its choices: `app`"),
        ("file", "../page", "leave a path's directory"),
        ("file", "--version", "be an option"),
        ("word", "-n", "be an option"),
        ("word", "*", "become shell code"),
        ("word", code.as_str(), "become shell code"),
        ("word", substitution.as_str(), "become shell code"),
        ("note", "a\nb", "control character"),
        ("user", "root", "has no input `user`"),
    ] {
        let message = start(&caller, &[(name, value)]).await.unwrap_err().to_string();
        assert!(message.contains(cause), "{name}={value}: {message}");
    }
    // A host outside `within`, one outside the owner's rights and one that does not exist cannot be told apart.
    let mut answers = Vec::new();
    for host in ["db-1", "db-2", "db-3"] {
        answers.push(start(&caller, &[("host", host)]).await.unwrap_err().to_string().replace(host, "HOST"));
    }
    assert!(
        answers[0].contains("is not one of the hosts") && answers.iter().all(|it| *it == answers[0]),
        "{answers:?}"
    );
    assert_eq!(cluster.client.runs(RunFilter::default(), 10).await.unwrap(), []);

    let note = format!("{{{{ 6 * 7 }}}} {substitution} -x ../*");
    let run = start(&caller, &[("host", "WEB-2"), ("note", &note), ("service", "-v; true")]).await.unwrap();
    let transcript = cluster.transcript(run).await;
    assert_eq!(transcript.stdout(), format!("the page\nhello\n-v\n{note}\nnone\n"), "{:?}", transcript.run());

    // Only a job can tell what this text comes to. A retry has the same inputs, and trusts them no more.
    let run = start(&caller, &[("late", "--version")]).await.unwrap();
    let assert_refused = async |run: RunId| {
        cluster.client.wait(run).await.unwrap();
        let (_, jobs) = cluster.client.run_with_jobs(&run.to_string()).await.unwrap();
        assert!(
            jobs.iter().any(|job| job.state == JobState::Failed && job.reason.contains("be an option")),
            "{jobs:?}"
        );
    };
    assert_refused(run).await;
    let retry = caller.retry(&run.to_string()).await.unwrap().run;
    assert_refused(retry).await;
    cluster.cli(["host", "label", "web-1", "role=db"]).run().await.exits(0);
    assert!(
        caller.retry(&retry.to_string()).await.is_err_and(|error| error.to_string().contains("not one of the hosts"))
    );
    assert!(!Path::new(&marker).exists());

    // In a plain workflow the controller checks `within`, and trusts the rest.
    sandbox.write("text", "{{ 6 * 7 }}");
    let text = "hosts: '{{ inputs.host }}'\ninputs: {host: {within: role=web}, flag: -u}\n\
                steps: [{run: [cat, '{{ inputs.flag }}'], stdin: {file: text}}]";
    let apply = async |host: &str| {
        let draft =
            load_workflow(sandbox.write("plain.yaml", text), &Overrides::default().input("host", host)).unwrap();
        cluster.client.submit(cluster.client.freeze(draft).await.unwrap()).await
    };
    assert!(apply("db-1").await.is_err_and(|error| error.to_string().contains("within `role=web`")));
    assert_eq!(cluster.transcript(apply("web-2").await.unwrap().run).await.stdout(), "{{ 6 * 7 }}");
}

#[tokio::test]
async fn the_example_folder_has_no_warning_and_a_cluster_accepts_it() {
    let mut cluster = Cluster::start(0).await;
    cluster.add_host("web-1", &[("role", "web")]).await;
    cluster.add_host("db-1", &[("role", "db")]).await;
    let path = |name: &str| {
        let path = format!("{}/../examples/config/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
        assert_eq!(check(&path).unwrap().warnings, [""; 0], "{name}");
        path
    };
    let client = &cluster.client;
    client.set_budget(load_budget(path("budgets/web")).unwrap()).await.unwrap();
    for name in ["runbooks/backup", "runbooks/restart", "runbooks/upgrade"] {
        add_runbook(&cluster, path(name)).await;
    }
    client.put_policy(load_policy(path("policies/databases")).unwrap()).await.unwrap();
    // These two are checked and not stored: the notifier would call out, and the schedule could start a backup.
    client.check_notifier(load_notifier(path("notifiers/failures")).unwrap()).await.unwrap();
    let schedule = load_schedule(path("schedules/nightly-backup")).unwrap().preview();
    let mut backup = Invocation::new(schedule.runbook);
    backup.inputs = schedule.inputs;
    assert_eq!(client.plan_runbook(backup).await.unwrap().approvals, []);
}
