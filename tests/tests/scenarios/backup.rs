//! A backup comes back without running anything twice, and a store that cannot be trusted is refused.

use std::fs;

use leasehand_client::{EventKind, HostState, JobState, RunFilter, RunState, Schedule, Step, Workflow};
use leasehand_controller::layout;
use leasehand_controller::store::{Item, Op, Span, Store};
use leasehand_model::features;
use leasehand_proto::v1::Marker;
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, GATE, Launch, wait_until};
use prost::Message;

use crate::archive::{make_runs, wait_until_archived, with_offline_host};

#[tokio::test]
async fn a_restore_from_an_old_backup_reruns_nothing() {
    let mut cluster = Cluster::start(1).await;
    let done = cluster.execute("h1", cluster.shell("echo done | tee -a starts")).await;
    let locked = |script: &str| {
        let mut step = cluster.shell(script);
        step.locks = vec!["one".parse().unwrap()];
        step
    };
    let running = cluster.submit("h1", locked(&format!("echo running >> starts; echo $$ > pid; {GATE}"))).await;
    cluster.sandbox.pid_in("pid").await;
    let waiting = cluster.submit("h1", locked("echo waiting >> starts")).await;
    let file = back_up(&cluster).await;
    cluster.open_gate();
    let last = cluster.transcript(waiting).await;
    cluster.controllers[0].stop().await.exits(0);

    let restored = restore(&cluster, &file).args(["--json"]).run().await.exits(0).json();
    assert!(restored["generation"] == 1 && restored["ended_runs"] == 2, "{restored}");
    cluster.controllers[0].restart();
    cluster.wait_for_host("h1", HostState::Online).await;
    let next = cluster.execute("h1", cluster.shell("echo next >> starts")).await;
    assert_eq!(cluster.sandbox.read("starts"), "done\nrunning\nwaiting\nnext\n");
    assert!(next.job().attempts[0].fence > last.job().attempts[0].fence);
    assert!(next.events[0].seq > last.events.last().unwrap().seq && next.run().id > waiting);
    for run in [running, waiting] {
        let job = cluster.client.run_with_jobs(&run.to_string()).await.unwrap().1.remove(0);
        assert!(job.state == JobState::Lost && job.reason.contains("restored"), "{job:?}");
        assert_eq!(cluster.transcript(run).await.run().state, RunState::Failed);
    }
    let retold = cluster.transcript(done.run().id).await;
    assert_eq!((retold.stdout(), retold.events), (done.stdout(), done.events));
    assert_eq!(cluster.client.status().await.unwrap().store.generation, 1);
}

#[tokio::test]
async fn what_was_archived_after_a_backup_survives_its_restore_once() {
    let etcd = EtcdCluster::start(1).await;
    let store = etcd.store(&[0]).await;
    let mut cluster = with_offline_host(Cluster::builder().etcd(etcd.endpoints(), 1)).await;
    let run = cluster.submit("h1", cluster.shell(&format!("{GATE}; echo real end"))).await;
    let file = back_up(&cluster).await;
    cluster.open_gate();
    let told = cluster.transcript(run).await;
    let ids = make_runs(&cluster, 2_100).await;
    wait_until_archived(&store, ids[1_000]).await;
    wait_until("events to be archived", || fs::exists(cluster.sandbox.path("blobs/archive/events")).unwrap()).await;
    let before = cluster.events("").await;
    let restore = restore(&cluster, &file).args(on_etcd(&cluster, &etcd));
    restore.run().await.exits(2).says("a controller is registered");
    cluster.controllers[0].stop().await.exits(0);

    assert_eq!(restore.args(["--json"]).run().await.exits(0).json()["ended_runs"], 0);
    cluster.controllers[0].restart();
    let retold = cluster.transcript(run).await;
    assert_eq!((retold.stdout(), retold.events), (told.stdout(), told.events));
    let next = cluster.submit("h2", Step::exec(["true"])).await;
    assert!(next > ids[2_099]);
    let listed = cluster.client.runs(RunFilter::default(), 10_000).await.unwrap();
    assert!(listed.len() > 1_000 && listed.is_sorted_by(|one, next| one.id > next.id));
    let after = cluster.events("").await;
    let kept = after.iter().zip(&before).take_while(|(after, before)| after == before).count();
    assert!(kept >= 5_000 && after[kept].seq > before.last().unwrap().seq, "{kept} events were kept");
    assert!(after[kept..].is_sorted_by(|one, next| one.seq + 1 == next.seq));
    assert_eq!(after.iter().filter(|event| event.kind == EventKind::HostEnrolled).count(), 2);
}

#[tokio::test]
async fn a_backup_of_the_embedded_store_grows_into_a_cluster_on_etcd() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::start(1).await;
    let told = cluster.execute("h1", cluster.shell("seq 100000")).await;
    let mut nightly = Schedule::default();
    (nightly.name, nightly.cron) = ("nightly".into(), "0 3 * * *".into());
    nightly.workflow = Workflow::new("h1", Step::exec(["true"]));
    cluster.client.put_schedule(nightly).await.unwrap();
    let file = back_up(&cluster).await;
    cluster.controllers[0].stop().await.exits(0);

    let restore = restore(&cluster, &file).args(on_etcd(&cluster, &etcd));
    restore.run().await.exits(0).says("were not copied");
    let (own_blobs, shared_blobs) = (format!("{}/blobs/.", cluster.controllers[0].dir), cluster.sandbox.path("blobs"));
    cluster.sandbox.program("cp").args(["-a", &own_blobs, &shared_blobs]).run().await.exits(0);
    assert_eq!(restore.run().await.exits(0).stderr, "");
    let embedded = cluster.controllers[0].launch.clone();
    embedded.clone().args(["--blobs", &shared_blobs]).run().await.exits(2).says("the store is behind");
    cluster.controllers[0].launch = embedded.args(on_etcd(&cluster, &etcd));
    cluster.controllers[0].restart();
    cluster.wait_for_host("h1", HostState::Online).await;
    assert_eq!(cluster.client.status().await.unwrap().store.kind, "etcd");
    assert!(cluster.transcript(told.run().id).await.stdout() == told.stdout());
    assert_eq!(cluster.execute("h1", cluster.shell("echo again")).await.stdout(), "again\n");
    cluster.client.schedule("nightly").await.unwrap();
}

#[tokio::test]
async fn a_backup_that_is_unsound_or_not_ours_changes_nothing() {
    let (mut cluster, other) = tokio::join!(Cluster::start(1), Cluster::start(0));
    let sound = back_up(&cluster).await;
    let run = cluster.execute("h1", Step::exec(["true"])).await.run().id;
    restore(&cluster, &sound).run().await.exits(2).says("in use");
    cluster.controllers[0].stop().await.exits(0);
    let bytes = fs::read(sound).unwrap();
    let mut flipped = bytes.clone();
    flipped[bytes.len() - 40] ^= 1;
    for (file, why) in [
        (cluster.sandbox.write("cut", &bytes[..bytes.len() / 2]), "cut short"),
        (cluster.sandbox.write("flipped", flipped), "checksum"),
        (cluster.sandbox.write("empty", ""), "not a file that"),
        (cluster.sandbox.work("absent"), "no such file"),
        (back_up(&other).await, "belongs to cluster"),
    ] {
        restore(&cluster, &file).run().await.exits(2).says(&file).says(why);
    }
    cluster.controllers[0].restart();
    assert_eq!(cluster.client.run(&run.to_string()).await.unwrap().state, RunState::Succeeded);
    assert_eq!(cluster.client.status().await.unwrap().store.generation, 0);
}

#[tokio::test]
async fn a_restore_that_was_cut_short_keeps_controllers_out_until_it_is_repeated() {
    let mut cluster = Cluster::start(1).await;
    let run = cluster.execute("h1", Step::exec(["true"])).await.run().id;
    let file = back_up(&cluster).await;
    cluster.controllers[0].stop().await.exits(0);
    let archive = format!("{}/blobs/archive", cluster.controllers[0].dir);
    fs::create_dir_all(&archive).unwrap();
    // It lists as empty, and cannot be written to.
    std::os::unix::fs::symlink("absent", format!("{archive}/events")).unwrap();
    restore(&cluster, &file).run().await.exits(2).says("cut short");
    cluster.controllers[0].launch.run().await.exits(2).says("did not finish");
    fs::remove_dir_all(archive).unwrap();
    restore(&cluster, &file).run().await.exits(0);
    cluster.controllers[0].restart();
    assert_eq!(cluster.transcript(run).await.run().state, RunState::Succeeded);
}

#[tokio::test]
async fn a_store_that_was_rolled_back_refuses_to_lead_until_it_is_restored() {
    let etcd = EtcdCluster::start(1).await;
    let store = etcd.store(&[0]).await;
    let mut cluster = with_offline_host(Cluster::builder().etcd(etcd.endpoints(), 1)).await;
    let mut waiting = Workflow::new("h1", cluster.shell("echo once >> starts"));
    waiting.after = cluster.submit("h1", cluster.shell(GATE)).await.to_string();
    let waiting = cluster.client.submit(waiting).await.unwrap().run;
    let mut copy = contents(&store).await;
    copy.retain(|item| !item.key.starts_with(layout::MEMBERS));
    cluster.open_gate();
    cluster.transcript(waiting).await;
    wait_until_archived(&store, make_runs(&cluster, 1_000).await[0]).await;
    cluster.controllers[0].stop().await.exits(0);

    let _ = store.commit(vec![], vec![Op::DeleteSpan(Span::prefix("/"))]).await.unwrap();
    cluster.controllers[0].launch.run().await.exits(2).says("the store is empty");
    let puts = copy.into_iter().map(|Item { key, value, .. }| Op::Put { key, value, lease: None });
    let _ = store.commit(vec![], puts.collect()).await.unwrap();
    cluster.controllers[0].restart();
    let refused = cluster.cli(["run", "h1", "--", "true"]).env("LEASEHAND_PATIENCE", "3s");
    cluster.controllers[0].process().wait_to_print("registered").await;
    assert!(!refused.run().await.says("rolled back").says("leasehand restore").status.success());

    let file = back_up(&cluster).await;
    cluster.controllers[0].stop().await.exits(0);
    restore(&cluster, &file).args(on_etcd(&cluster, &etcd)).run().await.exits(0);
    cluster.controllers[0].restart();
    cluster.wait_for_host("h1", HostState::Online).await;
    assert_eq!(cluster.execute("h1", Step::exec(["true"])).await.run().state, RunState::Succeeded);
    assert_eq!(cluster.client.run(&waiting.to_string()).await.unwrap().state, RunState::Succeeded);
    assert_eq!(cluster.sandbox.read("starts"), "once\n");
}

#[tokio::test]
async fn a_store_of_a_newer_format_is_refused_untouched() {
    let etcd = EtcdCluster::start(1).await;
    let store = etcd.store(&[0]).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 1).hosts(0).start().await;
    let file = back_up(&cluster).await;
    cluster.controllers[0].stop().await.exits(0);
    let value = Marker { format: features::format(features::KNOWN) + 1, ..Default::default() }.encode_to_vec().into();
    let _ = store.commit(vec![], vec![Op::Put { key: layout::MARKER.into(), value, lease: None }]).await.unwrap();
    let before = contents(&store).await;
    cluster.controllers[0].launch.run().await.exits(2).says("newer").says("upgrade");
    restore(&cluster, &file).args(on_etcd(&cluster, &etcd)).run().await.exits(2).says("newer");
    assert_eq!(contents(&store).await, before);
}

#[tokio::test]
async fn a_restore_that_forgets_etcd_is_refused_and_one_that_insists_shows_in_status() {
    let etcd = EtcdCluster::start(1).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 1).hosts(0).start().await;
    let restore = restore(&cluster, &back_up(&cluster).await).args(["--blobs", &cluster.sandbox.path("blobs")]);
    restore.run().await.exits(2).says("give --etcd");
    assert!(!fs::exists(format!("{}/store.redb", cluster.controllers[0].dir)).unwrap());
    assert_eq!(cluster.client.status().await.unwrap().blobs_problem, "");
    assert!(restore.args(["--leave-etcd"]).run().await.exits(0).stdout.contains("into the embedded store"));
    assert!(cluster.client.status().await.unwrap().blobs_problem.contains("generation 1, ahead"));
}

pub async fn back_up(cluster: &Cluster) -> String {
    let file = cluster.sandbox.work("backup");
    cluster.cli(["backup", &file]).run().await.exits(0);
    file
}

pub fn restore(cluster: &Cluster, file: &str) -> Launch {
    cluster.sandbox.leasehand(["restore", file, "--dir", &cluster.controllers[0].dir])
}

fn on_etcd(cluster: &Cluster, etcd: &EtcdCluster) -> [String; 4] {
    ["--etcd".into(), etcd.endpoints().join(","), "--blobs".into(), cluster.sandbox.path("blobs")]
}

async fn contents(store: &(dyn Store + 'static)) -> Vec<Item> {
    store.list(Span::prefix("/")).await.unwrap().0
}
