//! History leaves the store but stays readable until retention ends, and a store that fills up recovers.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use leasehand_client::{
    Content, Error, EventKind, HostState, JobState, RunFilter, RunId, RunState, Step, Stream, Workflow,
};
use leasehand_controller::layout;
use leasehand_controller::store::{EtcdStore, Span, Store};
use leasehand_proto::v1::runs_client::RunsClient;
use leasehand_proto::{Wire, v1};
use leasehand_tests::etcd::{EtcdCluster, EtcdOptions};
use leasehand_tests::harness::{Cluster, ClusterBuilder, GATE, in_time, wait_for, wait_until};
use leasehand_transport::{Credentials, Dialer, Trust};

use crate::noise;

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn archived_runs_and_events_read_as_they_did_through_any_controller() {
    let etcd = EtcdCluster::start(1).await;
    let store = etcd.store(&[0]).await;
    let cluster = with_offline_host(Cluster::builder().etcd(etcd.endpoints(), 2)).await;
    let live = cluster.submit("h1", cluster.shell(GATE)).await;
    let told = cluster.execute("h1", cluster.shell("seq 100000; echo small >&2; exit 3")).await;
    let first = told.run().id;
    let shown = cluster.client.run_with_jobs(&first.to_string()).await.unwrap();
    let mut follower = cluster.client.events(0, "", true);
    let following = tokio::spawn(async move {
        let mut seen = Vec::new();
        loop {
            let event = follower.next().await.unwrap().unwrap();
            let last = event.kind == EventKind::RunFinished && event.run_id() == Some(live);
            seen.push(event);
            if last {
                return seen;
            }
        }
    });
    let mut ids = make_runs(&cluster, 2_100).await;
    wait_until_archived(&store, first).await;
    let story = Span { start: layout::EVENTS.into(), end: layout::events_after(told.events.last().unwrap().seq).start };
    wait_until_empty(&store, story).await;
    cluster.open_gate();
    let log = in_time("the follower to reach the end", following).await.unwrap();
    assert!(log.iter().map(|event| event.seq).eq(1..=log.len() as u64));

    ids.extend([live, first]);
    ids.sort_by(|one, other| other.cmp(one));
    assert!(cluster.events("").await == log);
    for address in &cluster.addresses {
        let client = cluster.connect(std::slice::from_ref(address)).await;
        assert_eq!(client.run_with_jobs(&first.to_string()[..6]).await.unwrap(), shown);
        assert!(client.runs(RunFilter::default(), 10_000).await.unwrap().iter().map(|run| run.id).eq(ids.clone()));
    }
    let retold = cluster.transcript(first).await;
    assert_eq!((&retold.events, retold.stderr()), (&told.events, told.stderr()));
    assert!(retold.bytes(Stream::Stdout) == told.bytes(Stream::Stdout));
    let again = cluster.client.retry(&first.to_string()).await.unwrap().run;
    assert_eq!(cluster.transcript(again).await.job().exit_code(), Some(3));
}

#[tokio::test]
async fn a_run_stays_in_the_store_while_another_waits_to_follow_it() {
    let etcd = EtcdCluster::start(1).await;
    let store = etcd.store(&[0]).await;
    let mut cluster = with_offline_host(Cluster::builder().etcd(etcd.endpoints(), 1)).await;
    let first = cluster.execute("h1", Step::exec(["true"])).await.run().id;
    let mut second = Workflow::new("h1", Step::exec(["true"]));
    (second.after, second.delay) = (first.to_string(), HOUR);
    let second = cluster.client.submit(second).await.unwrap().run;
    wait_until_archived(&store, make_runs(&cluster, 1_000).await[0]).await;
    cluster.controllers[0].restart();
    cluster.execute("h1", Step::exec(["true"])).await;
    assert_eq!(cluster.client.run(&second.to_string()).await.unwrap().state, RunState::Pending);
}

#[tokio::test]
async fn a_new_leader_recognises_the_repeat_of_a_request_whose_run_is_archived() {
    let etcd = EtcdCluster::start(1).await;
    let store = etcd.store(&[0]).await;
    let mut cluster = with_offline_host(Cluster::builder().etcd(etcd.endpoints(), 1)).await;
    let submit = async |cluster: &Cluster, request_id: &str| -> RunId {
        let workflow = Workflow::new("h2", Step::exec(["true"])).to_wire();
        let request = v1::SubmitRequest { workflow, request_id: request_id.into(), ..Default::default() };
        let admin = Credentials::load(Path::new(&cluster.profile())).unwrap();
        let channel = Dialer::new(Trust::Mutual(&admin)).unwrap().connect(&cluster.addresses[0]).await.unwrap();
        RunsClient::new(channel).submit(request).await.unwrap().into_inner().run.parse().unwrap()
    };
    let repeat = async |cluster: &Cluster, request_id: &str, (sent, run): (Instant, RunId)| {
        let answer = submit(cluster, request_id).await;
        // An id is forgotten two minutes after its run is archived, and on an overloaded machine this test takes longer.
        assert!(answer == run || sent.elapsed() > Duration::from_secs(120), "{request_id} made {run} and {answer}");
    };
    // The store keeps the ids of the first two batches whole, and only prints of the third's.
    let early = (Instant::now(), submit(&cluster, "early").await);
    make_runs(&cluster, 2_500).await;
    let late = (Instant::now(), submit(&cluster, "late").await);
    make_runs(&cluster, 500).await;
    wait_until_archived(&store, late.1).await;
    repeat(&cluster, "late", late).await;
    cluster.controllers[0].stop().await.exits(0);
    cluster.controllers[0].restart();
    let newest = make_runs(&cluster, 1).await[0];
    repeat(&cluster, "early", early).await;
    repeat(&cluster, "late", late).await;
    assert!(submit(&cluster, "fresh").await > newest);
}

#[tokio::test]
async fn retention_deletes_what_is_old_and_spares_what_is_in_use() {
    let etcd = EtcdCluster::start(1).await;
    let store = etcd.store(&[0]).await;
    let cluster = with_offline_host(Cluster::builder().etcd(etcd.endpoints(), 1).controller_args(["--retain", "6s"]));
    let cluster = cluster.await;
    let blobs = |name: &str| Path::new(&cluster.sandbox.path("blobs")).join(name);
    let reading = async |script: &str, size| {
        let mut step = cluster.shell(script);
        step.stdin = Some(cluster.client.content(noise(size)).await.unwrap());
        let Some(Content::Uploaded(upload)) = &step.stdin else { panic!("so much is uploaded") };
        (blobs(&format!("uploads/{}", upload.sha256)), cluster.submit("h1", step).await)
    };
    let (spent_upload, old) = reading("cat", 3_000_000).await;
    let (kept_upload, live) = reading(&format!("cat; {GATE}"), 3_000_001).await;
    cluster.transcript(old).await;
    let output = |run| blobs(&format!("output/{run}"));
    wait_until("output to be stored", || output(old).exists() && output(live).exists()).await;
    let forgotten = RunId::new(1 << 30, 1);
    fs::create_dir(output(forgotten)).unwrap();
    fs::write(output(forgotten).join("piece"), "of a run that a restore forgot").unwrap();
    let backdate = ["-exec", "touch", "-d", "2 hours ago", "{}", "+"];
    cluster.sandbox.program("find").args([&spent_upload, &kept_upload]).args(backdate).run().await.exits(0);
    // Enough to push the first events out of the controller's memory too.
    let last = *make_runs(&cluster, 1_400).await.last().unwrap();

    wait_until_expired(&cluster, last).await;
    assert!(matches!(cluster.client.run_with_jobs(&old.to_string()).await, Err(Error::NotFound(_))));
    wait_until("old blobs to go", || ![&spent_upload, &output(old), &output(forgotten)].iter().any(|p| p.exists()))
        .await;
    assert!(kept_upload.join("done").exists() && output(live).exists());
    let (first, expired) = wait_for("old events to go", async || {
        let mut reader = cluster.client.events(0, "", false);
        Some((reader.next().await?.unwrap().seq, reader.expired())).filter(|(first, _)| *first > 1)
    })
    .await;
    assert_eq!(expired, first - 1);

    cluster.open_gate();
    wait_until_archived(&store, live).await;
    let revision = async || store.range(&Span::key(layout::HEAD), 1, None).await.unwrap().revision;
    wait_for("events to settle", async || {
        (!store.range(&Span::prefix(layout::EVENTS), 1_000, None).await.unwrap().more).then_some(())
    })
    .await;
    let idle = revision().await;
    wait_until_expired(&cluster, live).await;
    assert_eq!(revision().await, idle, "an idle cluster wrote to the store");
}

#[tokio::test]
async fn a_late_result_lasts_as_long_as_its_run() {
    let etcd = EtcdCluster::start(1).await;
    let store = etcd.store(&[0]).await;
    let builder = Cluster::builder().etcd(etcd.endpoints(), 1).lease(Duration::from_secs(2));
    let cluster = builder.controller_args(["--retain", "6s"]).start().await;
    let run = cluster.submit("h1", cluster.shell(&format!("echo $$ > pid; {GATE}"))).await;
    cluster.sandbox.pid_in("pid").await;
    cluster.agents[0].freeze().await;
    wait_until_archived(&store, run).await;
    cluster.open_gate();
    cluster.agents[0].thaw();
    cluster.wait_for_job(run, "the late result", |job| job.attempts[0].late_result.is_some()).await;
    wait_until_empty(&store, Span::prefix(layout::LATE)).await;
    assert!(matches!(cluster.client.run_with_jobs(&run.to_string()).await, Err(Error::NotFound(_))));
}

#[tokio::test]
async fn a_blob_store_that_cannot_be_written_only_postpones_archiving() {
    let etcd = EtcdCluster::start(1).await;
    let store = etcd.store(&[0]).await;
    let cluster = with_offline_host(Cluster::builder().etcd(etcd.endpoints(), 1)).await;
    let obstacle = cluster.sandbox.path("blobs/archive");
    fs::write(&obstacle, "a file where a directory must be").unwrap();
    let first = make_runs(&cluster, 1_000).await[0];
    cluster.controllers[0].process().wait_to_print("archiving is postponed").await;
    assert_eq!(cluster.execute("h1", Step::exec(["true"])).await.run().state, RunState::Succeeded);
    fs::remove_file(obstacle).unwrap();
    wait_until_archived(&store, first).await;
    assert_eq!(cluster.client.run(&first.to_string()).await.unwrap().counts.get(JobState::Unreachable), 1);
}

#[tokio::test]
async fn the_embedded_store_refuses_runs_above_its_high_water_mark_until_there_is_room() {
    assert_refuses_and_recovers(Cluster::builder()).await;
}

#[tokio::test]
async fn etcd_refuses_runs_above_its_high_water_mark_until_there_is_room() {
    let etcd = EtcdCluster::start(1).await;
    assert_refuses_and_recovers(Cluster::builder().etcd(etcd.endpoints(), 1)).await;
}

async fn assert_refuses_and_recovers(builder: ClusterBuilder) {
    let cluster = builder.controller_args(["--high-water", "4MiB"]).start().await;
    let mut delayed = heavy("h1");
    delayed.delay = HOUR;
    let mut accepted = Vec::new();
    for _ in 0..12 {
        accepted.extend(cluster.client.submit(delayed.clone()).await.ok().map(|submitted| submitted.run));
    }
    let small = || cluster.client.submit(Workflow::new("h1", Step::exec(["true"])));
    let refusal = wait_for("a refusal", async || small().await.err()).await;
    assert!(matches!(&refusal, Error::Full(reason) if reason.contains("--high-water")), "{refusal:?}");
    for run in &accepted {
        cluster.client.cancel(&run.to_string()).await.unwrap();
    }
    let run = wait_for("room", async || small().await.ok()).await.run;
    assert_eq!(cluster.transcript(run).await.run().state, RunState::Succeeded);
    assert_eq!(cluster.client.run(&accepted[0].to_string()).await.unwrap().state, RunState::Cancelled);
}

#[tokio::test]
async fn a_cluster_whose_etcd_runs_out_of_space_frees_it_and_loses_nothing() {
    const QUOTA: u64 = 8 << 20;
    let etcd = EtcdCluster::start_with(1, EtcdOptions { quota: Some(QUOTA), tls: false }).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 2).start().await;
    let live = cluster.submit("h1", cluster.shell(&format!("echo once >> starts; {GATE}"))).await;
    let mut accepted = Vec::new();
    // These are far too few to fill a batch, so only a rescue makes room for them.
    for _ in 0..2 * QUOTA / 500_000 {
        let run = wait_for("a run to be accepted", async || cluster.client.submit(heavy("h1")).await.ok()).await.run;
        accepted.push(in_time("a run to end", cluster.client.wait(run)).await.unwrap());
    }
    cluster.open_gate();
    assert_eq!(cluster.transcript(live).await.run().state, RunState::Succeeded);
    assert_eq!(cluster.sandbox.read("starts"), "once\n");
    for run in accepted {
        assert_eq!(run.state, RunState::Succeeded);
        assert_eq!(cluster.client.run_with_jobs(&run.id.to_string()).await.unwrap().0, run);
    }
}

#[tokio::test]
#[ignore = "takes minutes"]
async fn a_hundred_thousand_finished_runs_leave_etcd_no_larger_than_ten_thousand_do() {
    let etcd = EtcdCluster::start(1).await;
    let store = etcd.store(&[0]).await;
    let cluster = with_offline_host(Cluster::builder().etcd(etcd.endpoints(), 1)).await;
    let oldest = cluster.execute("h1", cluster.shell("seq 10000")).await;
    let (began, mut sizes) = (Instant::now(), Vec::new());
    for made in (10_000..=100_000).step_by(10_000) {
        wait_until_archived(&store, make_runs(&cluster, 10_000).await[8_000]).await;
        let health = store.health().await.unwrap();
        println!("{made} runs, {:.0?}: etcd's file has {} bytes, {} in use", began.elapsed(), health.size, health.used);
        sizes.push(health.size as f64);
    }
    let growth = sizes[9] / sizes[0];
    println!("100,000 runs take {growth:.2} times the room of 10,000");
    let id = oldest.run().id.to_string();
    assert_eq!(cluster.cli(["show", &id, "--json"]).run().await.exits(0).json()["jobs"][0]["state"], "succeeded");
    assert_eq!(cluster.transcript(oldest.run().id).await.stdout(), oldest.stdout());
    assert!(growth <= 1.2);
}

/// Starts a cluster with `h1` online, and `h2` offline.
pub async fn with_offline_host(builder: ClusterBuilder) -> Cluster {
    let mut cluster = builder.hosts(2).lease(Duration::from_secs(3)).start().await;
    cluster.agents[1].kill();
    cluster.wait_for_host("h2", HostState::Offline).await;
    cluster
}

/// Makes runs that end at once because their host is offline, and returns them in order.
pub async fn make_runs(cluster: &Cluster, count: usize) -> Vec<RunId> {
    let submissions = stream::iter(0..count).map(|_| cluster.submit("h2", Step::exec(["true"])));
    let mut ids: Vec<_> = submissions.buffer_unordered(32).collect().await;
    ids.sort();
    ids
}

/// A run whose record takes half a megabyte.
fn heavy(target: &str) -> Workflow {
    let mut step = Step::exec(["true"]);
    step.env = (0..5).map(|n| (format!("BALLAST_{n}"), "x".repeat(100_000))).collect();
    Workflow::new(target, step)
}

pub async fn wait_until_archived(store: &EtcdStore, run: RunId) {
    wait_until_empty(store, layout::runs(run, run)).await;
}

async fn wait_until_empty(store: &EtcdStore, span: Span) {
    let what = format!("{} to leave the store", span.start);
    wait_for(&what, async || store.range(&span, 1, None).await.unwrap().items.is_empty().then_some(())).await;
}

async fn wait_until_expired(cluster: &Cluster, run: RunId) {
    wait_for("a run to pass retention", async || {
        matches!(cluster.client.run_with_jobs(&run.to_string()).await, Err(Error::NotFound(_))).then_some(())
    })
    .await;
}
