//! Text from events and hosts stays data.

use std::path::Path;

use leasehand_client::files::{Overrides, load_rule, load_schedule, load_workflow};
use leasehand_client::{Emission, Job, JobState};
use leasehand_tests::harness::{Cluster, Output, wait_for};
use serde_json::{Value, json};

async fn add_rule(cluster: &Cluster, hosts: &str, step: Value) -> Output {
    let rule = json!({"name": "r", "match": "t", "workflow": {"hosts": hosts, "steps": [step]}});
    cluster.cli(["rule", "add", &cluster.sandbox.write("r.yaml", rule.to_string())]).run().await.exits(0)
}

/// Emits an event, and returns the one job that the rule runs for it, with its output.
async fn react(cluster: &Cluster, data: Value) -> (Job, String) {
    let earlier = cluster.client.rule("r").await.unwrap().last_run;
    cluster.client.emit(Emission::new("t").data(data)).await.unwrap();
    let latest = async || cluster.client.rule("r").await.ok()?.last_run.filter(|run| Some(*run) != earlier);
    let transcript = cluster.transcript(wait_for("the rule's run", latest).await).await;
    (transcript.job().clone(), transcript.stdout())
}

#[tokio::test]
async fn an_events_text_is_shell_code_only_if_the_author_says_so() {
    let cluster = Cluster::start(1).await;
    let marker = cluster.sandbox.work("ran");
    let text = format!("1; touch {marker}");
    let step = |filter: &str| json!({"run": ["sh", "-c", format!("echo deploying {{{{ event.data{filter} }}}}")]});

    add_rule(&cluster, "h1", step(""))
        .await
        .says("warning: step 1: `{{ event.data }}` puts text from an event into shell code");
    assert_eq!(react(&cluster, json!("1.4")).await.1, "deploying 1.4\n");
    let (job, _) = react(&cluster, json!(text)).await;
    assert!(job.state == JobState::Failed && job.reason.contains("would become shell code"), "{job:?}");
    let trial = cluster.cli(["rule", "test", "r", "--tag", "t", "--data", &json!(text).to_string()]).run().await;
    assert!(trial.exits(1).stdout.contains("would become shell code"));

    assert!(!add_rule(&cluster, "h1", step(" | quote")).await.stderr.contains("warning"));
    assert_eq!(react(&cluster, json!(text)).await.1, format!("deploying {text}\n"));
    assert!(!Path::new(&marker).exists());

    assert!(!add_rule(&cluster, "h1", step(" | safe")).await.stderr.contains("warning"));
    assert_eq!(react(&cluster, json!(text)).await.1, "deploying 1\n");
    assert!(Path::new(&marker).exists());
}

#[tokio::test]
async fn an_item_of_an_event_cannot_leave_a_dest() {
    let cluster = Cluster::start(1).await;
    cluster.sandbox.write("page", "text");
    std::fs::create_dir(cluster.sandbox.work("site")).unwrap();
    let dest = cluster.sandbox.work("site/{{ item }}");
    add_rule(&cluster, "h1", json!({"loop": "event.data", "sync": {"src": "page", "dest": dest}}))
        .await
        .says("into a path");
    assert_eq!(react(&cluster, json!(["index.html"])).await.0.state, JobState::Succeeded);
    assert_eq!(cluster.sandbox.read("site/index.html"), "text");
    let (job, _) = react(&cluster, json!(["../outside"])).await;
    assert!(job.state == JobState::Failed && job.reason.contains("would leave"), "{job:?}");
    assert!(!Path::new(&cluster.sandbox.work("outside")).exists());
}

#[tokio::test]
async fn a_hosts_output_fails_only_the_job_in_which_it_would_be_code() {
    let cluster = Cluster::start(2).await;
    let ask = r#"[ "$LEASEHAND_HOST" = h1 ] && v=1.4 || v='$(touch ran)'; echo "v=$v" >"$LEASEHAND_OUTPUT""#;
    let steps = json!([{"id": "ask", "shell": ask}, {"id": "use", "run": ["bash", "-ec", "echo \"{{ steps.ask.outputs.v }}\""]}]);
    let workflow = json!({"hosts": "all", "cwd": cluster.sandbox.work(""), "steps": steps});
    let file = cluster.sandbox.write("w.yaml", workflow.to_string());
    let run =
        cluster.cli(["apply", &file, "--json"]).run().await.exits(1).says("text from a host into shell code").json();
    let used = run["jobs"].as_array().unwrap().iter().filter(|job| job["step"] == "use");
    assert_eq!(Vec::from_iter(used.map(|job| job["state"].as_str().unwrap())), ["succeeded", "failed"]);
    assert!(!Path::new(&cluster.sandbox.work("ran")).exists());
}

#[tokio::test]
async fn a_rule_targets_a_list_of_plain_names_and_nothing_wider() {
    let cluster = Cluster::start(3).await;
    let trial =
        async |data: &str| cluster.cli(["rule", "test", "r", "--tag", "t", "--data", data, "--json"]).run().await;
    for (target, hosts) in [
        ("{{ event.data }}", json!(["h1", "h2"])),
        ("{{ event.data | join(',') }}", json!(["h1", "h2"])),
        ("!h2&{{ event.data }}", json!(["h1"])),
    ] {
        add_rule(&cluster, target, json!({"run": "true"})).await;
        assert_eq!(trial(r#"["h1", "h2"]"#).await.exits(0).json()[0]["plan"]["hosts"], hosts, "{target}");
        for wide in [r#"["h1", "h*"]"#, r#"["h1", "all"]"#, r#"["h1,h3"]"#, r#"[["h1"]]"#, "[]"] {
            trial(wide).await.exits(1);
        }
    }
}

#[test]
fn no_shipped_example_gets_a_warning() {
    let path = |name: &str| format!("{}/../examples/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
    let workflow = |name| load_workflow(path(name), &Overrides::default()).unwrap().preview().warnings();
    let schedule = load_schedule(path("nightly-job/schedule")).unwrap().preview().warnings();
    let rule = load_rule(path("syslog-reactor/rule")).unwrap().preview().warnings();
    assert_eq!([workflow("config-push/push"), workflow("rolling-patch/patch"), schedule, rule].concat(), [""; 0]);
}
