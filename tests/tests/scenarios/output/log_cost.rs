//! Reading one run, or the latest of the audit trail, does not read the whole log.

use std::time::Instant;

use leasehand_client::Step;
use leasehand_tests::harness::{Cluster, GATE, unused_address, wait_for};

use super::{counter, emit};

const LOG: usize = 24_000;
/// One segment of the archive, and all that has not been archived yet.
const MOST_READ: u64 = 6_000 + 6_000;

#[tokio::test]
async fn attach_and_audit_since_pass_over_what_they_do_not_print() {
    let metrics = unused_address();
    let cluster = Cluster::builder().controller_args(["--metrics", &metrics]).start().await;
    let long = cluster.submit("h1", cluster.shell(&format!("echo first; {GATE}; echo last"))).await.to_string();
    emit(&cluster, LOG).await;
    let segments = format!("{}/blobs/archive/events", cluster.controllers[0].dir);
    wait_for("the log to be archived", async || (std::fs::read_dir(&segments).ok()?.count() >= 4).then_some(())).await;
    let emitted = Instant::now();
    cluster.open_gate();
    let recent = cluster.execute("h1", Step::exec(["true"])).await.run().id;

    let reads = async || counter(&metrics, "events_read_total").await;
    let before = reads().await;
    assert_eq!(cluster.cli(["attach", &long]).run().await.exits(0).stdout, "h1: first\nh1: last\n");
    let attached = reads().await;
    // The margin is for the command's own start. What it lets in of the emitted events is printed, and may be read.
    let since = format!("{}ms", emitted.elapsed().as_millis() + 2_000);
    let trail = cluster.cli(["audit", "--since", &since, "--limit", "100000", "--json"]).run().await.exits(0).json();
    let (trail, audited) = (trail.as_array().unwrap(), reads().await);
    assert_eq!(trail.last().unwrap()["data"]["run"], recent.to_string());
    eprintln!("attach read {}; audit read {} and printed {}", attached - before, audited - attached, trail.len());
    assert!((1..MOST_READ).contains(&(attached - before)), "attach read {} events", attached - before);
    assert!(audited - attached < trail.len() as u64 + MOST_READ, "audit read {} events", audited - attached);

    assert_eq!(cluster.events("filler").await.len(), LOG);
    assert!(reads().await - audited >= LOG as u64, "the counter misses reads");
}
