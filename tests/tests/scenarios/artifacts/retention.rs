//! An artifact lasts as long as a run that has it, and no longer.

use std::fs;

use leasehand_client::{Error, RunState, Workflow};
use leasehand_tests::harness::{Cluster, wait_until};
use leasehand_transport::fingerprint;

use super::{carry_out, deploy, save, submit, succeeds};
use crate::sync::storage::{stored, uploads};
use crate::sync::{put, source};

/// Makes every upload old, and waits for a whole sweep of retention.
async fn age_and_sweep(cluster: &Cluster) {
    // A sweep that takes the second of these began after the first was taken, and so saw everything old.
    for unused in ["first", "second"] {
        put(cluster, "unused", unused);
        source(cluster, "unused").await;
        let age = [&uploads(cluster), "-type", "f", "-exec", "touch", "-c", "-d", "2 hours ago", "{}", "+"];
        cluster.sandbox.program("find").args(age).run().await;
        wait_until("the unused upload to go", || !stored(cluster).contains(&fingerprint(unused.as_bytes()))).await;
    }
}

async fn download(cluster: &Cluster, run: &str) -> Result<String, Error> {
    cluster.client.download_artifact(run, "app", cluster.sandbox.work("copy")).await?;
    Ok(cluster.sandbox.read("copy"))
}

fn blobs(cluster: &Cluster, name: &str) -> String {
    cluster.sandbox.path(&format!("controller-0/blobs/{name}"))
}

#[tokio::test]
async fn an_artifact_stays_while_its_finished_run_cannot_be_archived() {
    let cluster = Cluster::builder().controller_args(["--retain", "2s"]).start().await;
    fs::create_dir_all(blobs(&cluster, "archive")).unwrap();
    fs::write(blobs(&cluster, "archive/records"), "a file where a directory should be").unwrap();
    put(&cluster, "src", "content");
    let run = carry_out(&cluster, [save(&cluster, "src")]).await.run().id.to_string();
    age_and_sweep(&cluster).await;
    assert_eq!(download(&cluster, &run).await.unwrap(), "content");

    fs::remove_file(blobs(&cluster, "archive/records")).unwrap();
    wait_until("the artifact to go", || stored(&cluster).is_empty()).await;
    assert!(download(&cluster, &run).await.unwrap_err().to_string().contains("past retention"));
}

#[tokio::test]
async fn a_resumed_run_keeps_an_artifact_in_the_archive_after_the_run_that_saved_it_has_gone() {
    let cluster = Cluster::builder().controller_args(["--retain", "60s"]).start().await;
    put(&cluster, "src", "content");
    let first =
        submit(&cluster, [save(&cluster, "src"), cluster.shell("test -e ready"), deploy(&cluster, "", "dest")]).await;
    assert_eq!(cluster.transcript(first).await.run().state, RunState::Failed);
    let segments = || Vec::from_iter(fs::read_dir(blobs(&cluster, "archive/records")).into_iter().flatten().flatten());
    let count = |name| fs::read_dir(blobs(&cluster, name)).into_iter().flatten().count();
    wait_until("the first run to be archived", || count("archive/runs") == 1).await;
    let firsts = segments().remove(0).path();

    put(&cluster, "src", "changed");
    put(&cluster, "ready", "");
    let resumed = cluster.cli(["retry", &first.to_string(), "--resume", "--json"]).run().await.exits(0).json();
    let resumed = resumed["id"].as_str().unwrap();
    assert_eq!(cluster.sandbox.read("dest"), "content");
    assert_eq!(cluster.client.artifacts(resumed).await.unwrap()[0].attempt.run, first);
    wait_until("the second run to be archived", || count("archive/runs") == 2).await;
    // This is what its expiry does, and a test cannot wait for one run to expire but not the next.
    fs::remove_dir_all(firsts).unwrap();
    age_and_sweep(&cluster).await;
    assert_eq!(download(&cluster, resumed).await.unwrap(), "content");
}

#[tokio::test]
async fn a_lost_artifact_stops_only_what_needs_it() {
    let cluster = Cluster::start(1).await;
    put(&cluster, "src", "content");
    let mut workflow = Workflow::new("h1", save(&cluster, "src"));
    workflow.steps.extend([cluster.shell("test ! -e broken"), deploy(&cluster, "", "dest")]);
    put(&cluster, "broken", "");
    let failed = cluster.client.submit(workflow.clone()).await.unwrap().run;
    cluster.transcript(failed).await;
    fs::remove_file(cluster.sandbox.work("broken")).unwrap();
    let mut with_rollback = async |step| {
        workflow.rollback = vec![step];
        let run = cluster.client.submit(workflow.clone()).await.unwrap().run;
        succeeds(&cluster, run).await;
        run.to_string()
    };
    let (needs_it, does_not) =
        (with_rollback(deploy(&cluster, "", "old")).await, with_rollback(cluster.shell("true")).await);

    fs::remove_dir_all(format!("{}/{}", uploads(&cluster), fingerprint(b"content"))).unwrap();
    let loss = format!("artifact app of run {failed} is no longer in the blob store");
    cluster.cli(["retry", &failed.to_string(), "--resume"]).run().await.exits(2).says(&loss);
    cluster.cli(["artifacts", &failed.to_string(), "app", "copy"]).run().await.exits(2).says(&loss);
    cluster.cli(["rollback", &needs_it]).run().await.exits(2).says("is no longer in the blob store");
    cluster.cli(["rollback", &does_not]).run().await.exits(0);
    cluster.cli(["retry", &failed.to_string()]).run().await.exits(0);
}
