//! A long job shows that it is alive, in the CLI and through the SDK's callbacks.

use std::sync::Mutex;
use std::time::Duration;

use leasehand_client::{Callbacks, RunId, RunState, Step};
use leasehand_tests::harness::{Cluster, GATE, in_time};
use serde_json::Value;

const SECOND: Duration = Duration::from_secs(1);

/// The callbacks that a run fires, as words.
async fn calls(cluster: &Cluster, run: RunId) -> Vec<String> {
    let calls = Mutex::new(Vec::new());
    let note = |text: String| calls.lock().unwrap().push(text);
    let callbacks = Callbacks::default()
        .on_started(|_| note("started".into()))
        .on_output(|_, chunk| note(format!("output {:?}", chunk.data)))
        .on_retrying(|job| note(format!("retrying {}", job.attempts[0].state)))
        .on_finished(|job| note(format!("finished {}", job.state)));
    in_time("the run to end", cluster.client.watch(run, callbacks)).await.unwrap();
    calls.into_inner().unwrap()
}

/// Ticks go on until the result is committed, which a busy machine can put off, so the job's own record sets their count.
fn assert_ticks(left: &[Duration], lasted: Duration) {
    assert!((4..=lasted.as_secs() as usize + 1).contains(&left.len()), "{left:?} in {lasted:?}");
    assert!(left[0] <= 5 * SECOND && left[..4].is_sorted_by(|earlier, later| earlier > later), "{left:?}");
}

async fn lasted(cluster: &Cluster) -> Duration {
    let (_, jobs) = cluster.client.run_with_jobs("last").await.unwrap();
    jobs[0].attempts[0].finished_at.unwrap().since(jobs[0].attempts[0].started_at)
}

fn ticks(lines: &[Value]) -> Vec<&Value> {
    lines.iter().filter(|line| line["tag"].as_str().unwrap().ends_with("/progress")).map(|line| &line["data"]).collect()
}

#[tokio::test]
async fn poll_gives_a_start_a_tick_each_second_with_the_time_left_and_a_finish() {
    let cluster = Cluster::start(1).await;
    let args = ["run", "h1", "--timeout", "6s", "--poll", "1s", "--json-lines", "--", "sleep", "5"];
    let lines = cluster.cli(args).run().await.exits(0).json_lines();
    let tags = lines.iter().map(|line| line["tag"].as_str().unwrap()).filter(|tag| tag.starts_with("job/"));
    let mut verbs: Vec<_> = tags.map(|tag| tag.rsplit('/').next().unwrap()).collect();
    verbs.dedup();
    assert_eq!(verbs, ["started", "progress", "finished"]);
    let left: Vec<_> =
        ticks(&lines).iter().map(|tick| Duration::from_millis(tick["left_ms"].as_u64().unwrap())).collect();
    assert_ticks(&left, lasted(&cluster).await);
}

#[tokio::test]
async fn the_sdk_calls_back_for_the_start_each_tick_the_finish_and_every_event() {
    let cluster = Cluster::start(1).await;
    let mut step = Step::exec(["sleep", "5"]);
    step.timeout = Some(6 * SECOND);
    let run = cluster.submit("h1", step).await;
    let (mut started, mut left, mut finished, mut events) = (0, Vec::new(), 0, Vec::new());
    let callbacks = Callbacks::default()
        .on_started(|_| started += 1)
        .on_progress(SECOND, |tick| left.push(tick.left.unwrap()))
        .on_finished(|_| finished += 1)
        .on_event(|event| events.push(event.clone()));
    let ended = in_time("the run to end", cluster.client.watch(run, callbacks)).await.unwrap();
    assert_eq!((ended.state, started, finished), (RunState::Succeeded, 1, 1));
    assert_ticks(&left, lasted(&cluster).await);
    assert_eq!(events, cluster.transcript(run).await.events);
}

#[tokio::test]
async fn failure_retry_and_time_out_fire_their_callbacks() {
    let cluster = Cluster::start(1).await;
    let (mut failing, mut hanging) = (cluster.shell("printf $LEASEHAND_ATTEMPT; exit 3"), cluster.shell(GATE));
    (failing.retries, failing.retry_delay, hanging.timeout) = (1, Some(Duration::ZERO), Some(SECOND / 4));
    assert_eq!(
        calls(&cluster, cluster.submit("h1", failing).await).await,
        ["started", "output b\"1\"", "retrying failed", "started", "output b\"2\"", "finished failed"]
    );
    assert_eq!(calls(&cluster, cluster.submit("h1", hanging).await).await, ["started", "finished timed_out"]);
}

#[tokio::test]
async fn attach_counts_from_the_jobs_start_and_history_has_no_ticks() {
    let cluster = Cluster::start(1).await;
    let mut step = cluster.shell(&format!("sleep 2; echo 1 > slept; {GATE}"));
    step.timeout = Some(600 * SECOND);
    cluster.submit("h1", step).await;
    cluster.sandbox.number_in("slept").await;
    let attach = |form| cluster.cli(["attach", "last", "--poll", "100ms", form]).spawn();
    let (lines, words) = (attach("--json-lines"), attach("--group"));
    lines.wait_to_print("/progress").await;
    words.wait_to_print("h1 running for").await;
    cluster.open_gate();
    words.wait().await.exits(0).says("m left");
    let lines = lines.wait().await.exits(0).json_lines();
    assert!(ticks(&lines)[0]["spent_ms"].as_u64().unwrap() >= 2000, "{lines:?}");
    let replay = cluster.cli(["attach", "last", "--poll", "2s", "--json-lines"]).run().await.exits(0);
    assert!(ticks(&replay.json_lines()).is_empty(), "{replay:?}");
}
