//! One user's input, or a fault in the leader, harms nobody else's work.

use leasehand_client::{Error, JobState, RunId, RunState, Step, Workflow};
use leasehand_controller::layout;
use leasehand_controller::store::{EmbeddedStore, Store};
use leasehand_model::records::{Key, Record, RunRecord, Write};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, GATE, wait_for};

/// Stops the only controller, changes a run's record in its store, and starts it again with these further flags.
async fn tamper(cluster: &mut Cluster, run: RunId, flags: &[&str], change: impl FnOnce(&mut RunRecord)) {
    let controller = &mut cluster.controllers[0];
    controller.stop().await.exits(0);
    let store: Box<dyn Store> =
        Box::new(EmbeddedStore::open(format!("{}/store.redb", controller.dir).as_ref()).unwrap());
    let item = store.get(&layout::key(&Key::Run(run))).await.unwrap().unwrap();
    let Record::Run(mut record) = layout::record(&item).unwrap() else { panic!("the key holds no run") };
    change(&mut record);
    _ = store.commit(Vec::new(), vec![layout::op(Write::Put(Record::Run(record)))]).await.unwrap();
    drop(store);
    controller.launch = controller.launch.clone().args(flags);
    controller.restart();
}

/// A run whose second step is delegated, and whose first waits for the gate.
async fn delegating_run(cluster: &Cluster) -> RunId {
    let mut workflow = Workflow::new("h1", cluster.shell(GATE));
    workflow.steps.push(Step::exec(["true"]));
    workflow.steps[1].hosts = "h1".into();
    workflow.always.push(cluster.shell("touch cleaned"));
    let run = cluster.client.submit(workflow).await.unwrap().run;
    cluster.wait_for_job(run, "its start", |job| job.state == JobState::Running).await;
    run
}

#[tokio::test]
async fn a_run_whose_job_the_store_would_refuse_is_quarantined_and_the_leader_goes_on() {
    let mut cluster = Cluster::start(1).await;
    let (poisoned, bystander) = (delegating_run(&cluster).await, cluster.submit("h1", cluster.shell(GATE)).await);
    // No admitted step has such an id, which each of its jobs would write twice.
    tamper(&mut cluster, poisoned, &[], |record| record.workflow.steps[1].id = "x".repeat(800_000)).await;
    cluster.open_gate();

    let ended = cluster.transcript(poisoned).await;
    assert_eq!(ended.run().state, RunState::Failed);
    assert!(ended.run().reason.starts_with("quarantined after a fault"), "{}", ended.run().reason);
    assert!(std::path::Path::new(&cluster.sandbox.work("cleaned")).exists());
    assert_eq!(cluster.transcript(bystander).await.run().state, RunState::Succeeded);
    let log = cluster.controllers[0].stop().await.stderr;
    assert!(log.contains(&format!("working for run {poisoned}")) && !log.contains("stepping down"), "{log}");
}

#[tokio::test]
async fn safe_mode_serves_reads_cancels_removals_and_backups_and_takes_no_work() {
    let mut cluster = Cluster::start(1).await;
    let (held, cancelled) = (delegating_run(&cluster).await, cluster.submit("h1", Step::exec(["sleep", "600"])).await);
    let rule = cluster.sandbox.write("rule.yaml", "{name: r, match: t, workflow: {hosts: h1, steps: [{run: id}]}}");
    cluster.cli(["rule", "add", &rule]).run().await.exits(0);
    let normal = cluster.controllers[0].launch.clone();
    tamper(&mut cluster, held, &["--safe-mode"], |_| {}).await;
    cluster.open_gate();
    cluster.wait_for_job(held, "its first step to be settled", |job| job.state == JobState::Succeeded).await;

    assert!(cluster.cli(["status"]).run().await.stdout.contains("safe mode"));
    assert!(cluster.cli(["why", &held.to_string()]).run().await.stdout.contains("safe mode"));
    let refused = cluster.client.submit(Workflow::new("h1", Step::exec(["true"]))).await;
    assert!(matches!(&refused, Err(Error::Full(why)) if why.contains("--safe-mode")), "{refused:?}");
    cluster.client.cancel(&cancelled.to_string()).await.unwrap();
    assert_eq!(cluster.transcript(cancelled).await.run().state, RunState::Cancelled);
    cluster.cli(["rule", "remove", "r"]).run().await.exits(0);
    cluster.cli(["backup", &cluster.sandbox.work("backup")]).run().await.exits(0);
    assert_eq!(cluster.client.run_with_jobs(&held.to_string()).await.unwrap().1[1].state, JobState::Pending);

    cluster.controllers[0].stop().await.exits(0);
    cluster.controllers[0].launch = normal;
    cluster.controllers[0].restart();
    assert_eq!(cluster.transcript(held).await.run().state, RunState::Succeeded);
}

#[tokio::test]
async fn a_loop_item_of_800_kb_runs_on_etcd_and_is_shown_whole() {
    let etcd = EtcdCluster::start(1).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 1).hosts(2).start().await;
    let mut step = Step::exec(["true"]);
    step.items = vec![format!("\"{}\"", "x".repeat(800_000))];
    let ended = cluster.execute("all", step.clone()).await;
    assert_eq!(ended.run().state, RunState::Succeeded);
    let (_, jobs) = cluster.client.run_with_jobs(&ended.run().id.to_string()).await.unwrap();
    assert!(jobs.len() == 2 && jobs.iter().all(|job| job.item == step.items[0]));
}

#[tokio::test]
async fn a_failover_kills_no_job_whose_secret_has_been_removed() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).hosts(0).start().await;
    // The agent stays with the follower, so the new leader cannot know what it runs.
    let leader = cluster.leader().await;
    let agent = cluster.agent("h1", &cluster.token(&[]).await).without("--controller");
    let agent = agent.args(["--controller", &cluster.addresses[1 - leader]]);
    cluster.start_agent("h1", agent).await;
    cluster.client.set_secret("key", "a-dummy-value", Default::default()).await.unwrap();
    let mut step = cluster.shell(&format!("touch started; {GATE}"));
    step.secrets.insert("VALUE".into(), "key".into());
    let run = cluster.submit("h1", step).await;
    wait_for("the job to start", async || std::fs::metadata(cluster.sandbox.work("started")).ok()).await;

    cluster.cli(["secret", "remove", "key"]).run().await.exits(0);
    cluster.controllers[leader].stop().await.exits(0);
    // Orders reach an agent in order, so by the end of this run the first job's has been repeated.
    assert_eq!(cluster.execute("h1", Step::exec(["true"])).await.run().state, RunState::Succeeded);
    cluster.open_gate();
    assert_eq!(cluster.transcript(run).await.run().state, RunState::Succeeded);
}
