//! One user's input could leave the first public release without a leader for good. An upgrade mends such a cluster.

use std::path::Path;

use leasehand_client::{JobState, RunFilter, RunState, Step};
use leasehand_tests::harness::{Cluster, GATE, binaries, wait_for, wait_until};
use serde_json::{Value, json};

use super::release::{install_on_controller, old_binaries};

/// What the old controller's log says when a template panics the engine.
const PANIC: &str = "panicked";
/// What it says when it gives up the lead over a transition that the store refuses.
const STEP_DOWN: &str = "too large";

#[tokio::test]
async fn a_run_whose_template_panics_the_old_release_ends_after_the_upgrade() {
    let Some(old) = old_binaries() else { return };
    // A template that needs no host would be tried at submission, and panic before the run was stored.
    let steps = json!([{"run": "true"}, {"run": ["echo", break_inside_with("[host.name, 'role']")]}]);
    let workflow = json!({"name": "poison", "hosts": "h1", "steps": steps});
    let cluster = wedge_and_upgrade(&old, &[&["apply", "file.yaml", "--detach"]], &workflow, PANIC).await;
    assert_poison_ends(&cluster).await;
}

#[tokio::test]
async fn a_rule_whose_template_panics_the_old_release_can_be_removed_after_the_upgrade() {
    let Some(old) = old_binaries() else { return };
    let workflow = json!({"hosts": "h1", "steps": [{"run": ["echo", break_inside_with("event.data")]}]});
    let rule = json!({"name": "poison", "match": "tag", "workflow": workflow});
    let commands = [&["rule", "add", "file.yaml"][..], &["emit", "tag", "--data", r#"["role"]"#]];
    let cluster = wedge_and_upgrade(&old, &commands, &rule, PANIC).await;
    wait_for("the rule to deal with its event", async || {
        let rule = cluster.client.rule("poison").await.unwrap();
        (rule.started + rule.failed == 1 && rule.live_runs == 0).then_some(())
    })
    .await;
    cluster.cli(["rule", "remove", "poison"]).run().await.exits(0);
    assert_eq!(cluster.client.rules().await.unwrap(), []);
}

#[tokio::test]
async fn a_run_whose_loop_item_the_old_release_cannot_commit_ends_after_the_upgrade() {
    let Some(old) = old_binaries() else { return };
    let workflow = json!({"name": "poison", "hosts": "h1", "steps": [{"run": "true", "loop": ["x".repeat(800_000)]}]});
    let cluster = wedge_and_upgrade(&old, &[&["apply", "file.yaml", "--detach"]], &workflow, STEP_DOWN).await;
    assert_poison_ends(&cluster).await;
}

fn break_inside_with(list: &str) -> String {
    "{% for k in LIST %}{% with v = k %}{% if v == 'role' %}{% break %}{% endif %}{% endwith %}{% endfor %}"
        .replace("LIST", list)
}

/// Runs `commands` with the old release, beside a file `file.yaml` and another run's job. The last one must make the
/// controller log `symptom`, and again after a restart. Then upgrades it, and checks that the cluster works.
async fn wedge_and_upgrade(old: &Path, commands: &[&[&str]], file: &Value, symptom: &str) -> Cluster {
    let mut cluster = Cluster::builder().binaries(old).start().await;
    let bystander = cluster.submit("h1", cluster.shell(&format!("echo $$ > pid; {GATE}; echo survived"))).await;
    cluster.sandbox.pid_in("pid").await;
    cluster.sandbox.write("file.yaml", file.to_string());
    let (fatal, harmless) = commands.split_last().unwrap();
    for command in harmless {
        cluster.cli(*command).installed_in(old).run().await.exits(0);
    }
    // This command may never be answered.
    let client = cluster.cli(*fatal).installed_in(old).spawn();
    let controller = &mut cluster.controllers[0];
    wait_until("the old release to fail", || controller.process().stderr().contains(symptom)).await;
    drop(client);
    controller.restart();
    wait_until("it to fail again after a restart", || controller.process().stderr().contains(symptom)).await;
    controller.kill();

    install_on_controller(&mut cluster, 0, &binaries()).await;
    cluster.open_gate();
    let ended = cluster.transcript(bystander).await;
    assert_eq!((ended.job().state, ended.stdout().as_str()), (JobState::Succeeded, "survived\n"));
    assert_eq!(cluster.execute("h1", Step::shell("echo healed")).await.stdout(), "healed\n");
    cluster.cli(["backup", "backup"]).run().await.exits(0);
    cluster
}

/// Whether this build runs the job or refuses it, the run must end, and the old CLI must be able to show it.
async fn assert_poison_ends(cluster: &Cluster) {
    let run = wait_for("the run that wedged the cluster to end", async || {
        let runs = cluster.client.runs(RunFilter::default(), 10).await.unwrap();
        runs.into_iter().find(|run| run.name == "poison" && run.state.is_final())
    })
    .await;
    assert!(matches!(run.state, RunState::Succeeded | RunState::Failed), "{run:?}");
    let show = cluster.cli(["show", &run.id.to_string(), "--json"]).installed_in(&old_binaries().unwrap());
    assert_eq!(show.run().await.exits(0).json()["state"], run.state.as_str());
}
