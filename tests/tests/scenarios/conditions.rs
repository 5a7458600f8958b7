//! Conditions and templates, as people write them for Ansible.

use leasehand_tests::harness::{Cluster, wait_until};
use serde_json::{Value, json};

fn write(cluster: &Cluster, name: &str, definition: &Value) -> String {
    cluster.sandbox.write(name, format!("{definition:#}"))
}

#[tokio::test]
async fn the_text_false_from_an_input_or_an_output_skips_every_guarded_step() {
    let cluster = Cluster::start(1).await;
    let forms = ["X", "X | bool", "X and true", "true and X", "X or false", "not X"];
    let conditions = ["inputs.wipe", "steps.ask.outputs.wipe"].map(|value| forms.map(|form| form.replace('X', value)));
    let mut steps = vec![json!({"id": "ask", "shell": "echo wipe=false >$LEASEHAND_OUTPUT"})];
    steps.extend(conditions.concat().into_iter().map(|when| json!({"run": "true", "when": when})));
    steps.push(json!({"run": ["echo", "{% if inputs.wipe %}--delete{% endif %}{{ inputs.wipe or 'yes' }}"]}));
    let file =
        write(&cluster, "w.yaml", &json!({"hosts": "h1", "inputs": {"wipe": {"type": "string"}}, "steps": steps}));

    let run = cluster.cli(["apply", &file, "--input", "wipe=false", "--json"]).run().await.exits(0).json();
    let jobs = run["jobs"].as_array().unwrap();
    let ran = conditions.concat().into_iter().zip(&jobs[1..]).filter(|(_, job)| job["state"] == "succeeded");
    assert_eq!(Vec::from_iter(ran.map(|(when, _)| when)), ["not inputs.wipe", "not steps.ask.outputs.wipe"]);
    assert_eq!(jobs.last().unwrap()["stdout"], "false\n");
}

#[tokio::test]
async fn a_template_in_ansibles_style_is_expanded_with_its_blocks_trimmed() {
    let cluster = Cluster::start(1).await;
    let template = "{{ 'Managed' | comment }}\n\
        {% for name, port in {'web': 80, 'db': 5432}.items() %}\n\
        {{ name.upper() }}={{ host.name | regex_replace('[0-9]+', '') }}:{{ port }}\n\
        {% endfor %}\n\
        \x20 {% if '1.10' is version('1.9', '>') %}\n\
        {{ {'a': ['b c' | quote]} | to_nice_yaml }}\
        {%- endif %}\n";
    let source = cluster.sandbox.write("app.j2", template);
    let dest = format!("h1:{}", cluster.sandbox.work("app.conf"));
    cluster.cli(["sync", &source, &dest, "--template"]).run().await.exits(0);
    assert_eq!(cluster.sandbox.read("app.conf"), "#\n# Managed\n#\nDB=h:5432\nWEB=h:80\n  a:\n- '''b c'''\n");
    assert!(cluster.events("cluster/features/enabled").await[0].data.contains("template-library"));
}

#[tokio::test]
async fn an_unknown_method_is_refused_before_anything_runs() {
    let cluster = Cluster::start(1).await;
    let file = cluster.sandbox.write("w.yaml", "hosts: h1\nsteps:\n  - run: id\n    when: host.name.startwith('h')\n");
    cluster.cli(["apply", &file]).run().await.exits(2).says("w.yaml:4:11: there is no method `startwith`");
    let template = cluster.sandbox.write("t.j2", "{{ host.name.spilt('.') }}");
    let dest = format!("h1:{}", cluster.sandbox.work("t"));
    cluster.cli(["sync", &template, &dest, "--template"]).run().await.exits(2).says("no method `spilt`");
    assert_eq!(cluster.cli(["runs", "--json"]).run().await.exits(0).json(), json!([]));
}

#[tokio::test]
async fn a_cron_line_ticks_on_crontabs_days_and_a_numeric_quartz_weekday_is_refused() {
    let cluster = Cluster::start(1).await;
    let workflow = json!({"hosts": "h1", "steps": [{"run": "true"}]});
    let file = |cron: &str| write(&cluster, "s.yaml", &json!({"name": "s", "cron": cron, "workflow": workflow}));
    cluster.cli(["schedule", "add", &file("0 0 9 ? * 2-6")]).run().await.exits(2).says("`0 0 9 ? * Mon-Fri`");

    let added = cluster.cli(["schedule", "add", &file("0 3 */2 * Mon"), "--json"]).run().await.exits(0).json();
    assert!(added["cron"] == "0 3 */2 * Mon" && added["warnings"] == json!([]), "{added}");
    // A program that sends the line itself gets the same.
    let mut schedule = cluster.client.schedule("s").await.unwrap().schedule;
    schedule.cron = "0 3 */2 * Mon".into();
    let status = cluster.client.put_schedule(schedule.clone()).await.unwrap();
    assert_eq!(json!(status.next), added["next"]);
    let shown = cluster.cli(["schedule", "show", "s"]).run().await.exits(0).stdout;
    let days = Vec::from_iter(shown.split("Mon 20").skip(1).map(|date| date[6..8].parse::<u8>().unwrap() % 2));
    assert_eq!(days, [1; 5], "{shown}");
    schedule.cron = "0 0 9 ? * 6#3".into();
    assert!(cluster.client.put_schedule(schedule).await.unwrap_err().to_string().contains("Fri#3"));
}

#[tokio::test]
async fn a_rule_on_enrolment_is_warned_until_it_accepts_hosts_and_then_fires() {
    let mut cluster = Cluster::start(1).await;
    let workflow =
        json!({"hosts": "{{ event.data.host }}", "steps": [{"run": ["touch", cluster.sandbox.work("greeted")]}]});
    let mut rule = json!({"name": "greet", "match": "host/*/enrolled", "workflow": workflow});
    cluster.cli(["rule", "add", &write(&cluster, "r.yaml", &rule)]).run().await.exits(0).says("write `from: all`");
    let shown = cluster.cli(["rule", "show", "greet", "--json"]).run().await.exits(0).json();
    assert!(shown["warnings"][0].as_str().unwrap().contains("can match nothing"), "{shown}");

    rule["from"] = json!("all");
    let added = cluster.cli(["rule", "add", &write(&cluster, "r.yaml", &rule)]).run().await.exits(0);
    assert!(!added.stderr.contains("warning"), "{added:?}");
    cluster.add_host("h2", &[]).await;
    let greeted = cluster.sandbox.work("greeted");
    wait_until("the new host's job", || std::path::Path::new(&greeted).exists()).await;
}
