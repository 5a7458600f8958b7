//! The options of `apply`, and used files, on real hosts.

use std::fs;

use leasehand_client::HostState;
use leasehand_tests::harness::{Cluster, GATE};
use serde_json::json;

use crate::workflows::{apply, states};

#[tokio::test]
async fn a_used_file_brings_its_own_files_and_its_inputs_stay_data() {
    let cluster = Cluster::start(1).await;
    fs::create_dir(cluster.sandbox.work("lib")).unwrap();
    cluster.sandbox.write("lib/conf.j2", "{{ inputs.text }}|{{ inputs.port + 1 }}|{{ inputs.keys() | join(',') }}");
    cluster.sandbox.write("lib/say.sh", "echo \"$1\"");
    cluster
        .sandbox
        .write("lib/say.yaml", "inputs: {text: {}}\nsteps: [{id: it, script: [say.sh, '{{ inputs.text }}']}]");
    let used = r#"
inputs: {text: {type: string}, port: {type: number, default: 80}, dest: {}}
steps:
  - {id: conf, sync: {src: conf.j2, dest: "{{ inputs.dest }}", template: true}}
  - {id: say, use: say.yaml, inputs: {text: "<{{ inputs.text }}>"}, when: steps.conf.changed}
"#;
    cluster.sandbox.write("lib/conf.yaml", used);
    let flow = r#"
hosts: all
inputs: {text: {}, dir: {}}
steps:
  - {id: probe, shell: 'printf "port=8080\ntext={{ 6 * 6 }}\n" >>"$LEASEHAND_OUTPUT"'}
  - {id: a, use: lib/conf.yaml, inputs: {text: "{{ inputs.text }}", dest: "{{ inputs.dir }}/a"}}
  - id: b
    use: lib/conf.yaml
    inputs:
      text: "{{ steps.probe.outputs.text }} {{ steps.probe.changed }}"
      port: "{{ steps.probe.outputs.port }}"
      dest: "{{ inputs.dir }}/b"
  - {id: own, run: [echo, "{{ inputs | join(',') }} {{ steps.b_say_it.state }}"]}
"#;
    let dir = format!("dir={}", cluster.sandbox.path("work"));
    let ran = apply(&cluster, flow).args(["-i", "text={{ 7 * 7 }}'\"", "-i", &dir]).run().await.exits(0);
    let said = ["h1 a_say_it: <{{ 7 * 7 }}'\">", "h1 b_say_it: <{{ 6 * 6 }} true>", "h1 own: dir,text succeeded"];
    assert_eq!(Vec::from_iter(ran.sorted_lines().into_iter().filter(|line| !line.contains("_conf"))), said);
    assert_eq!(cluster.sandbox.read("a"), "{{ 7 * 7 }}'\"|81|dest,port,text");
    assert_eq!(cluster.sandbox.read("b"), "{{ 6 * 6 }} true|8081|dest,port,text");
}

#[tokio::test]
async fn a_hosts_text_cannot_become_code_by_passing_through_a_use() {
    let cluster = Cluster::start(1).await;
    cluster.sandbox.write("used.yaml", "inputs: {a: {}}\nsteps: [run: [sh, -c, 'echo {{ inputs.a }}']]");
    let flow = r#"
hosts: all
inputs: {said: {}}
steps:
  - {id: p, shell: 'echo "a=$A" >>"$LEASEHAND_OUTPUT"', env: {A: "{{ inputs.said }}"}}
  - {use: used.yaml, inputs: {a: "own words {{ steps.p.outputs['a'] }}"}}
"#;
    let said = |text: &str| apply(&cluster, flow).args(["-i", &format!("said={text}")]);
    assert_eq!(said("1.0").run().await.exits(0).stdout, "h1 step-2: own words 1.0\n");
    said("1; echo more").run().await.exits(1).says("would become shell code");
}

#[tokio::test]
async fn a_workflow_comes_from_standard_input_and_its_inputs_from_a_file() {
    let cluster = Cluster::start(1).await;
    cluster.sandbox.write("say.sh", "echo \"$@\"");
    cluster.sandbox.write("values.yaml", "a: 1.10\nb: file\n");
    let piped = async |text: &str| {
        let apply = cluster.cli(["apply", "-", "--inputs", "values.yaml", "-i", "b=flag"]).env("FLOW", text);
        apply.through(["/bin/sh", "-c", r#"printf %s "$FLOW" | "$@""#, "sh"]).run().await
    };
    let flow = "hosts: h1\ninputs: {a: {}, b: {}}\nsteps: [script: [say.sh, '{{ inputs.a }}', '{{ inputs.b }}']]";
    assert_eq!(piped(flow).await.exits(0).stdout, "h1: 1.10 flag\n");
    piped(&flow.replace("say.sh", "gone.sh")).await.exits(2).says("<stdin>:3:18: ");
}

#[tokio::test]
async fn a_workflow_can_wait_for_another_run_and_leave_out_offline_hosts() {
    let mut cluster = Cluster::start(2).await;
    cluster.agents[1].stop().await;
    cluster.wait_for_host("h2", HostState::Offline).await;
    let first = cluster.cli(["run", "h1", "--detach", "--cwd", &cluster.sandbox.work(""), "--shell", GATE]);
    let first = first.run().await.exits(0).stdout;
    let options = ["--after", first.trim(), "--delay", "10ms", "--offline", "skip", "--detach"];
    let second = apply(&cluster, "hosts: all\nsteps: [{id: a, run: id}]").args(options).run().await.exits(0).stdout;
    let shown = cluster.cli(["show", second.trim(), "--workflow"]).run().await.exits(0).json();
    assert_eq!((&shown["delay_ms"], &shown["offline"]), (&json!(10), &json!("skip")));
    assert_eq!(cluster.cli(["show", second.trim(), "--json"]).run().await.json()["state"], "pending");
    cluster.sandbox.write("gate", "");
    let run = cluster.cli(["attach", second.trim(), "--json"]).run().await.exits(0).json();
    assert_eq!((states(&run, "a").as_str(), &run["left_out"]), ("h1:succeeded", &json!(["h2"])));
    apply(&cluster, "hosts: h1\nsteps: [run: id]").args(["--budget", "nosuch"]).run().await.exits(2).says("nosuch");
}

#[tokio::test]
async fn narrowing_never_lets_a_stage_reach_other_hosts() {
    let cluster = Cluster::start(2).await;
    let flow = "stages: [{hosts: all, steps: [{id: a, run: id}]}, {hosts: h1, steps: [{id: b, run: id}]}]";
    let run = apply(&cluster, flow).args(["--hosts", "h1", "--json"]).run().await.exits(0).json();
    assert_eq!([states(&run, "a"), states(&run, "b")], ["h1:succeeded"; 2]);
    apply(&cluster, flow).args(["--hosts", "h2"]).run().await.exits(2).says("stage-2");
}
