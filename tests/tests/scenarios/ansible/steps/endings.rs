//! A playbook's remote tasks end with it, and it outlasts a failover.

use std::time::Duration;

use leasehand_client::{JobState, RunState};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, procfs, wait_until};
use serde_json::json;

use super::{Setup, detach, fleet, lines_of, play, with_hosts, write};

const SLEEPER: &str = r#"
- hosts: web-1
  gather_facts: false
  tasks:
    - {shell: "echo $$ > @/async.pid; sleep 600; true", async: 900, poll: 0}
    - shell: echo {{ playbook_dir }} >> @/project; echo $$ > @/task.pid; exec sleep 600
"#;

in_both_releases!(a_cancel_ends_the_playbook_and_its_tasks_async_ones_too);

async fn a_cancel_ends_the_playbook_and_its_tasks_async_ones_too(setup: Setup) {
    let cluster = fleet().await;
    write(&cluster, "site.yml", SLEEPER);
    let mut step = super::step(setup, &cluster, json!({}));
    step["grace"] = "1m".into();
    let run = detach(super::apply(&cluster, &json!({"hosts": "role=web", "steps": [step]}))).await;
    let tasks = [cluster.sandbox.pid_in("async.pid").await, cluster.sandbox.pid_in("task.pid").await];
    cluster.client.cancel(&run.to_string()).await.unwrap();
    assert_eq!(cluster.client.wait(run).await.unwrap().state, RunState::Cancelled);
    wait_until("the tasks to end", || !tasks.into_iter().any(procfs::is_alive)).await;
    assert!(!std::fs::exists(cluster.sandbox.read("project").trim()).unwrap());
}

#[tokio::test]
async fn the_job_of_a_runner_that_falls_silent_is_lost_and_its_sessions_are_ended() {
    let mut cluster = with_hosts(Cluster::builder().hosts(0).lease(Duration::from_secs(4)).start().await).await;
    write(&cluster, "site.yml", SLEEPER);
    let run = detach(play(Setup::WARM, &cluster, json!({}))).await;
    cluster.add_host("ops-2", &[("role", "ops")]).await;
    let task = cluster.sandbox.pid_in("task.pid").await;
    // Ansible goes on there, and keeps its sessions open.
    cluster.agents[4].freeze().await;
    let job = cluster.wait_for_job(run, "its end", |job| job.state.is_final()).await;
    wait_until("the task to end", || !procfs::is_alive(task)).await;
    assert_eq!((job.state, job.attempts.len(), lines_of(&cluster, "project").len()), (JobState::Lost, 1, 1));
}

#[tokio::test]
async fn a_playbook_goes_on_when_the_leader_is_killed_between_two_tasks() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = with_hosts(Cluster::builder().hosts(0).etcd(etcd.endpoints(), 3).start().await).await;
    let site = r#"
- hosts: all
  gather_facts: false
  tasks:
    - shell: echo before >> @/{{ inventory_hostname }}
    - {shell: "echo $$ > @/waiting; until [ -e @/go ]; do sleep 0.1; done", delegate_to: localhost, run_once: true}
    - shell: echo after >> @/{{ inventory_hostname }}
"#;
    write(&cluster, "site.yml", site);
    let run = detach(play(Setup::WARM, &cluster, json!({}))).await;
    cluster.sandbox.pid_in("waiting").await;
    let leader = cluster.leader().await;
    cluster.controllers[leader].kill();
    cluster.execute("all", leasehand_client::Step::exec(["true"])).await;
    cluster.sandbox.write("go", "");
    let transcript = cluster.transcript(run).await;
    assert_eq!(transcript.run().state, RunState::Succeeded, "{}", transcript.stdout());
    assert_eq!(["web-1", "web-2", "web-3"].map(|host| cluster.sandbox.read(host)), ["before\nafter\n"; 3]);
}
