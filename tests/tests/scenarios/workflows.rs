//! Workflow files, applied to real hosts.

use leasehand_tests::harness::{Cluster, GATE, Launch};
use serde_json::{Value, json};

/// `apply` of this text, with jobs working in the sandbox.
pub fn apply(cluster: &Cluster, text: &str) -> Launch {
    let text = format!("cwd: {}\n{}", cluster.sandbox.work(""), text.replace("GATE", GATE));
    cluster.sandbox.write("flow.yaml", text);
    cluster.cli(["apply", "flow.yaml"])
}

/// `HOST:STATE` for each job of a step.
pub fn states(run: &Value, step: &str) -> String {
    let jobs = run["jobs"].as_array().unwrap().iter().filter(|job| job["step"] == step);
    let word = |value: &Value| value.as_str().unwrap().to_owned();
    jobs.map(|job| format!("{}:{}", word(&job["host"]), word(&job["state"]))).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn inputs_items_and_outputs_reach_later_steps_as_data() {
    let cluster = Cluster::start(2).await;
    let flow = r#"
hosts: all
inputs: {text: {required: true}, count: 1, none: []}
steps:
  - id: probe
    shell: echo "port=1$LEASEHAND_HOST" >> "$LEASEHAND_OUTPUT"; echo changed=false >> "$LEASEHAND_OUTPUT"
  - id: say
    run: [echo, "{{ item }}", "{{ steps.probe.outputs.port }}", 0644]
    loop: [no, 1.10, "{{ inputs.text }}"]
    when: host.name == "h2" and inputs.count > 2
  - {id: unchanged, run: "false", when: steps.probe.changed}
  - {id: empty, run: "false", loop: inputs.none}
  - {id: feed, run: cat, stdin: "{{ steps.say.state }}\n"}
"#;
    let apply = apply(&cluster, flow).args(["--input", "text={{ 7 * 7 }} $(id) '\"", "--input", "count=10"]);
    assert_eq!(
        apply.run().await.exits(0).sorted_lines(),
        [
            "h1 feed: skipped",
            "h2 feed: succeeded",
            "h2 say[1.10]: 1.10 1h2 0644",
            "h2 say[2]: {{ 7 * 7 }} $(id) '\" 1h2 0644",
            "h2 say[no]: no 1h2 0644",
        ]
    );
    let run = cluster.cli(["show", "last", "--json"]).run().await.json();
    assert_eq!((&run["jobs"][0]["changed"], &run["jobs"][0]["outputs"]["port"]), (&json!(false), &json!("1h1")));
    assert_eq!(states(&run, "empty"), "h1:skipped h2:skipped");
}

#[tokio::test]
async fn a_failed_host_drops_out_and_clean_up_steps_know_it() {
    let cluster = Cluster::start(3).await;
    let flow = r#"
hosts: h1,h2
steps:
  - {id: tolerated, run: "false", continue_on_error: true}
  - {id: fatal, shell: test $LEASEHAND_HOST = h1}
  - {id: handed, delegate: h3, shell: echo $LEASEHAND_HOST for $FOR, env: {FOR: "{{ host.name }}"}}
on_failure:
  - {id: undo, run: [echo, "{{ steps.fatal.exit_code }}"]}
always:
  - {id: tidy, run: [echo, tidy]}
  - {id: report, hosts: h3, run: [echo, "{{ run.failed_hosts | join(',') }}"]}
"#;
    let ran = apply(&cluster, flow).run().await.exits(1).says("h2 fatal").says("h1 tolerated");
    assert_eq!(
        ran.sorted_lines(),
        ["h1 handed: h3 for h1", "h1 tidy: tidy", "h2 tidy: tidy", "h2 undo: 1", "h3 report: h2"]
    );
}

#[tokio::test]
async fn a_template_that_fails_for_one_host_fails_only_that_job() {
    let mut cluster = Cluster::start(1).await;
    cluster.add_host("h2", &[("rack", "r7")]).await;
    let ran = apply(&cluster, "hosts: all\nsteps: [run: [echo, '{{ host.labels.rack }}']]").run().await;
    assert_eq!(ran.exits(1).says("host.labels.rack").stdout, "h2: r7\n");
}

#[tokio::test]
async fn nothing_runs_unless_the_whole_file_is_valid_nor_for_a_plan() {
    let cluster = Cluster::start(3).await;
    let flow = "hosts: h1,h2\nbatch: 1\nsteps:\n  - run: [touch, ran]\n  - {run: id, lock: db, retreis: 1}\n";
    apply(&cluster, flow).run().await.exits(2).says("flow.yaml:6:25:").says("did you mean `retries`");
    let valid = apply(&cluster, &flow.replace("retreis", "retries"));
    let plan = valid.clone().args(["--plan", "--json"]).run().await.exits(0).json();
    assert_eq!((&plan["hosts"], &plan["batches"]), (&json!(["h1", "h2"]), &json!([1, 1])));
    assert_eq!((&plan["steps"][0]["guarded"], &plan["steps"][1]["guarded"]), (&json!(false), &json!(true)));
    let narrowed = valid.clone().args(["--plan", "--json", "--hosts", "h2,h3"]).run().await.exits(0).json();
    assert_eq!(narrowed["hosts"], json!(["h2"]));
    valid.clone().args(["--hosts", "h3"]).run().await.exits(2);
    valid.args(["--max-hosts", "1"]).run().await.exits(2);
    assert_eq!(cluster.cli(["runs", "--json"]).run().await.json(), json!([]));
}

#[tokio::test]
async fn one_key_makes_one_run_of_a_file_and_refuses_other_inputs() {
    let cluster = Cluster::start(1).await;
    let flow = apply(&cluster, "hosts: h1\ninputs: {n: 1}\nsteps: [shell: echo >> ran]").args(["--key", "k"]);
    flow.run().await.exits(0);
    flow.run().await.exits(0).says("started earlier");
    flow.args(["--input", "n=2"]).run().await.exits(2).says("other content");
    assert_eq!(cluster.sandbox.read("ran"), "\n");
}

#[tokio::test]
async fn a_workflow_outlives_its_client_and_a_restart_of_the_controller() {
    let mut cluster = Cluster::start(2).await;
    let flow = r#"
hosts: all
batch: 1
steps:
  - id: first
    shell: echo "was=$LEASEHAND_HOST" > "$LEASEHAND_OUTPUT"
  - shell: echo "$WHO" >> log; echo waiting; GATE
    env: {WHO: "{{ steps.first.outputs.was }}{{ item }}"}
    loop: [a, b]
always:
  - {hosts: h1, shell: echo end >> log}
"#;
    let client = apply(&cluster, flow).spawn();
    client.wait_to_print("waiting").await;
    drop(client);
    cluster.controllers[0].restart();
    cluster.open_gate();
    cluster.cli(["attach", "last"]).run().await.exits(0);
    assert_eq!(cluster.sandbox.read("log"), "h1a\nh1b\nh2a\nh2b\nend\n");
}

#[tokio::test]
async fn cancel_after_batch_lets_the_batch_finish_and_retry_takes_the_rest() {
    let cluster = Cluster::start(3).await;
    let flow = "hosts: all\nbatch: 1\nsteps:\n  - {id: hold, shell: 'GATE'}\n  - {id: work, run: id}\n\
                always: [{id: tidy, run: id}]";
    let shown = apply(&cluster, flow).on_terminal().spawn();
    shown.wait_to_print("batch 1/3, step hold").await;
    cluster.cli(["cancel", "last", "--after-batch"]).run().await.exits(0);
    cluster.open_gate();
    shown.wait().await.exits(1);
    let run = cluster.cli(["show", "last", "--json"]).run().await.json();
    assert_eq!(run["state"], "cancelled");
    assert_eq!(states(&run, "work"), "h1:succeeded h2:skipped h3:skipped");
    assert_eq!(states(&run, "tidy"), "h1:succeeded");
    let retried = cluster.cli(["retry", "last", "--json"]).run().await.exits(0).json();
    assert_eq!(states(&retried, "work"), "h2:succeeded h3:succeeded");
}

#[tokio::test]
async fn clean_up_steps_run_after_a_cancel_and_after_the_runs_time_out() {
    let cluster = Cluster::start(1).await;
    let flow = "hosts: h1\nsteps: [shell: 'echo waiting; GATE', run: [echo, never]]\n\
                on_failure: [{id: undo, run: [echo, undone]}]\nalways: [{id: tidy, run: [echo, tidied]}]\n";
    let expected = "h1 step-1: waiting\nh1 undo: undone\nh1 tidy: tidied\n";
    let running = apply(&cluster, flow).spawn();
    running.wait_to_print("waiting").await;
    cluster.cli(["cancel", "last"]).run().await.exits(0);
    assert_eq!(running.wait().await.exits(1).stdout, expected);
    let timed = apply(&cluster, &format!("{flow}run_timeout: 3s")).run().await;
    assert_eq!(timed.exits(1).says("timed out after 3s").stdout, expected);
}

#[tokio::test]
async fn a_sync_takes_one_source_for_each_item_and_none_for_an_empty_loop() {
    let cluster = Cluster::start(1).await;
    cluster.sandbox.write("a", "first");
    cluster.sandbox.write("b", "");
    let dest = cluster.sandbox.work("copy-{{ item }}");
    let step = format!("{{id: put, loop: inputs.names, sync: {{src: '{{{{ item }}}}', dest: '{dest}'}}}}");
    let flow = apply(&cluster, &format!("hosts: h1\ninputs: {{names: []}}\nsteps: [{step}]")).args(["--json"]);
    assert_eq!(states(&flow.run().await.exits(0).json(), "put"), "h1:skipped");
    let run = flow.args(["--input", "names=a,b,a"]).run().await.exits(0).json();
    assert!(run["jobs"].as_array().unwrap().iter().map(|job| &job["changed"]).eq(&[true, true, false]), "{run}");
    assert_eq!(cluster.sandbox.read("copy-a"), "first");
    assert_eq!(std::fs::read(cluster.sandbox.work("copy-b")).unwrap(), b"");
}

#[tokio::test]
async fn scripts_are_frozen_at_submission_and_may_differ_by_item() {
    let cluster = Cluster::start(1).await;
    cluster.sandbox.write("small.sh", "echo small \"$1\" '{{ item }}'\n");
    cluster.sandbox.write("large.sh", format!("#!/bin/sh\n{}echo large \"$1\"\n", "# padding\n".repeat(5000)));
    let flow = "hosts: h1\nsteps:\n  - shell: 'GATE'\n\
                \x20 - {id: s, script: ['{{ item }}.sh', '{{ host.name }}'], loop: [small, large]}";
    apply(&cluster, flow).args(["--detach"]).run().await.exits(0);
    cluster.sandbox.write("small.sh", "exit 1");
    cluster.sandbox.write("large.sh", "exit 1");
    cluster.open_gate();
    let ran = cluster.cli(["attach", "last"]).run().await.exits(0);
    assert_eq!(ran.stdout, "h1 s[small]: small h1 {{ item }}\nh1 s[large]: large h1\n");
}

#[tokio::test]
async fn a_template_that_breaks_the_engine_or_passes_a_limit_fails_only_its_own_job() {
    let cluster = Cluster::start(1).await;
    let sum = vec!["1"; 8_000].join("+");
    let flow = r#"
hosts: all
continue_on_error: true
steps:
  - {id: panic, run: [echo, "{% for k in host %}{% with v = k %}{% break %}{% endwith %}{% endfor %}"]}
  - {id: memory, run: [echo, "{% if host.name %}{{ ['abcdefghijklmnopqrstuvwxyz'] * 99999999 ~ '' }}{% endif %}"]}
  - {id: time, run: "true", when: "(host.name * 450000) | trim('x' * 900000 ~ host.name)"}
  - {id: long, run: "true", when: SUM == 8000}
"#;
    let run = apply(&cluster, &flow.replace("SUM", &sum)).args(["--json"]).run().await.exits(1).json();
    for (index, reason) in ["the template engine failed", "limit", "limit"].into_iter().enumerate() {
        let job = &run["jobs"][index];
        assert!(job["state"] == "failed" && job["reason"].as_str().unwrap().contains(reason), "{job}");
    }
    assert_eq!(states(&run, "long"), "h1:succeeded");
}
