//! Wall clocks that are wrong, or that step, change no lease and no time-out.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use leasehand_client::{HostState, JobState};
use leasehand_tests::harness::{Cluster, FakeClock, GATE, skip};

const LEASE: Duration = Duration::from_secs(2);
const TEN_MINUTES: i64 = 600;

/// A cluster whose controller is ten minutes slow, and whose host is ten minutes fast.
async fn skewed() -> Option<(Cluster, [FakeClock; 2])> {
    let mut cluster = Cluster::builder().hosts(0).lease(LEASE).start().await;
    let Some(slow) = FakeClock::new(&cluster.sandbox, "controller.clock", -TEN_MINUTES) else {
        skip("libfaketime (Debian's package is faketime)");
        return None;
    };
    let fast = FakeClock::new(&cluster.sandbox, "host.clock", TEN_MINUTES)?;
    let controller = &mut cluster.controllers[0];
    controller.launch = slow.apply(controller.launch.clone());
    controller.restart();
    let agent = fast.apply(cluster.agent("h1", &cluster.token(&[]).await));
    cluster.start_agent("h1", agent).await;

    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64;
    let behind = now - cluster.client.hosts("h1").await.unwrap()[0].since.0 / 1000;
    assert!((TEN_MINUTES - 1..TEN_MINUTES + 60).contains(&behind), "the controller's clock is {behind} s behind");
    Some((cluster, [slow, fast]))
}

#[tokio::test]
async fn clocks_that_step_lose_no_host_and_time_out_no_job() {
    let Some((cluster, [controller, host])) = skewed().await else { return };
    // A guarded job is the one that its host would end if it thought that the lease had run out.
    let mut step = cluster.shell(&format!("echo $$ > main; {GATE}"));
    (step.timeout, step.locks) = (Some(Duration::from_secs(120)), vec!["guard".parse().unwrap()]);
    let run = cluster.submit("h1", step).await;
    cluster.sandbox.pid_in("main").await;
    for offset in [3 * TEN_MINUTES, -3 * TEN_MINUTES] {
        controller.set(offset);
        host.set(-offset);
        tokio::time::sleep(LEASE + Duration::from_secs(1)).await;
    }
    cluster.open_gate();
    assert_eq!(cluster.transcript(run).await.job().state, JobState::Succeeded);
    assert_eq!(cluster.events("host/h1/offline").await, []);
}

#[tokio::test]
async fn clocks_that_step_back_put_off_no_time_out_and_no_loss() {
    let Some((cluster, clocks)) = skewed().await else { return };
    let timeout = Duration::from_secs(2);
    let mut step = cluster.shell("echo $$ > first; exec sleep 600");
    step.timeout = Some(timeout);
    let began = Instant::now();
    let run = cluster.submit("h1", step).await;
    cluster.sandbox.pid_in("first").await;
    clocks.iter().for_each(|clock| clock.set(-2 * TEN_MINUTES));
    assert_eq!(cluster.transcript(run).await.job().state, JobState::TimedOut);
    assert!(began.elapsed() >= timeout);

    let run = cluster.submit("h1", cluster.shell("echo $$ > second; exec sleep 600")).await;
    cluster.sandbox.pid_in("second").await;
    cluster.agents[0].freeze().await;
    clocks.iter().for_each(|clock| clock.set(-4 * TEN_MINUTES));
    assert_eq!(cluster.transcript(run).await.job().state, JobState::Lost);
    cluster.wait_for_host("h1", HostState::Offline).await;
}
