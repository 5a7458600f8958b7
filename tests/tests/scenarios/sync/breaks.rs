//! What becomes of a transfer that is interrupted halfway.

use std::fs;
use std::os::unix::fs::symlink;

use leasehand_client::{JobState, RunId};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::procfs::{self, Signal};
use leasehand_tests::harness::{Cluster, wait_for, wait_until};

use super::storage::first_part;
use super::{put, snapshot, source, step};
use crate::noise;

pub const BLOB: usize = 8 << 20;

/// A stored blob that has been swapped for a pipe, so that a controller that reads it waits until it is killed.
pub struct Dam(String);

impl Dam {
    pub async fn new(cluster: &Cluster, content: &[u8]) -> Dam {
        let part = first_part(cluster, content);
        fs::rename(&part, cluster.sandbox.path("dammed")).unwrap();
        cluster.sandbox.program("mkfifo").args([&part]).run().await.exits(0);
        Dam(part)
    }

    /// Waits until a job has written this much to a file in the working directory, and returns its process.
    pub async fn reached(&self, cluster: &Cluster, bytes: usize) -> u32 {
        let is_draft = |fd: fs::DirEntry| {
            fs::read_link(fd.path()).is_ok_and(|path| path.starts_with(cluster.sandbox.work("")))
                && fs::metadata(fd.path()).is_ok_and(|file| file.len() == bytes as u64)
        };
        let writes = |pid: &u32| fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().any(is_draft);
        wait_for("the transfer to reach the dam", async || cluster.agents[0].descendants().into_iter().find(writes))
            .await
    }

    /// Puts the blob back, for whoever opens it next.
    pub fn remove(self, cluster: &Cluster) {
        fs::rename(cluster.sandbox.path("dammed"), self.0).unwrap();
    }
}

struct Halfway {
    run: RunId,
    job: u32,
    dam: Dam,
    content: Vec<u8>,
}

/// Starts to replace `dest/dir/file`, and returns once its first blob has arrived.
async fn halfway(cluster: &Cluster) -> Halfway {
    let content = noise(BLOB + 1000);
    put(cluster, "src/dir/file", &content);
    put(cluster, "src/dir/later", "later");
    put(cluster, "dest/dir/file", "old");
    let source = source(cluster, "src").await;
    let dam = Dam::new(cluster, &content[BLOB..]).await;
    let run = cluster.submit("h1", step(cluster, source, "dest")).await;
    let job = dam.reached(cluster, BLOB).await;
    assert_untouched(cluster);
    Halfway { run, job, dam, content }
}

fn assert_untouched(cluster: &Cluster) {
    let left: Vec<_> = snapshot(cluster.sandbox.work("dest/dir")).into_values().map(|(_, content)| content).collect();
    assert_eq!(left, [b"old"]);
}

async fn assert_resumes(mut cluster: Cluster, disturb: impl AsyncFnOnce(&mut Cluster)) {
    let Halfway { run, dam, content, .. } = halfway(&cluster).await;
    // A transfer that began again would now fail.
    fs::remove_file(first_part(&cluster, &content[..BLOB])).unwrap();
    cluster.agents[0].freeze().await;
    disturb(&mut cluster).await;
    dam.remove(&cluster);
    cluster.agents[0].thaw();
    let ended = cluster.transcript(run).await;
    assert_eq!((ended.job().state, ended.job().attempts.len(), ended.stderr()), (JobState::Succeeded, 1, "".into()));
    assert!(snapshot(cluster.sandbox.work("dest")) == snapshot(cluster.sandbox.work("src")));
}

#[tokio::test]
async fn a_transfer_resumes_at_its_offset_after_a_reconnect() {
    assert_resumes(Cluster::start(1).await, async |cluster| cluster.controllers[0].restart()).await;
}

#[tokio::test]
async fn a_transfer_resumes_at_another_controller() {
    let etcd = EtcdCluster::start(1).await;
    assert_resumes(Cluster::builder().etcd(etcd.endpoints(), 2).start().await, async |cluster| {
        let log = cluster.agents[0].process().stderr();
        let latest = log.lines().rfind(|line| line.contains("attached to")).unwrap();
        let serving = cluster.addresses.iter().position(|address| latest.contains(address)).unwrap();
        cluster.controllers[serving].kill();
    })
    .await;
}

#[tokio::test]
async fn a_cancelled_transfer_leaves_the_old_file_and_disturbs_no_other() {
    let cluster = Cluster::start(1).await;
    let run = halfway(&cluster).await.run;
    put(&cluster, "small", "small");
    let other = async |dest| cluster.execute("h1", step(&cluster, source(&cluster, "small").await, dest)).await;
    assert_eq!(other("during").await.job().state, JobState::Succeeded);
    let before = super::scale::connections(cluster.agents[0].pid());
    cluster.client.cancel(&run.to_string()).await.unwrap();
    let ended = cluster.transcript(run).await;
    assert_eq!((ended.job().state, ended.job().changed()), (JobState::Cancelled, false));
    assert_untouched(&cluster);
    assert_eq!(other("after").await.job().state, JobState::Succeeded);
    assert_eq!(super::scale::connections(cluster.agents[0].pid()), before);
    wait_until("the supervisors to be reaped", || cluster.agents[0].descendants().is_empty()).await;
}

#[tokio::test]
async fn a_killed_transfer_leaves_no_litter() {
    let cluster = Cluster::start(1).await;
    let Halfway { run, job, .. } = halfway(&cluster).await;
    procfs::signal(job, Signal::KILL);
    assert_eq!(cluster.transcript(run).await.job().state, JobState::Failed);
    assert_untouched(&cluster);
}

#[tokio::test]
async fn a_transfer_fails_clearly_when_its_agent_restarts() {
    let mut cluster = Cluster::start(1).await;
    let run = halfway(&cluster).await.run;
    cluster.agents[0].restart();
    let ended = cluster.transcript(run).await;
    assert_eq!(ended.job().state, JobState::Failed);
    assert!(ended.stderr().contains("the agent stopped or restarted"), "{}", ended.stderr());
    assert_untouched(&cluster);
}

#[tokio::test]
async fn a_link_that_is_swapped_in_halfway_is_not_written_through() {
    let mut cluster = Cluster::start(1).await;
    let Halfway { run, dam, .. } = halfway(&cluster).await;
    put(&cluster, "outside/file", "outside");
    let outside = snapshot(cluster.sandbox.work("outside"));
    fs::rename(cluster.sandbox.work("dest/dir"), cluster.sandbox.work("dest/moved")).unwrap();
    symlink(cluster.sandbox.work("outside"), cluster.sandbox.work("dest/dir")).unwrap();
    cluster.controllers[0].kill();
    dam.remove(&cluster);
    cluster.controllers[0].restart();
    assert_eq!(cluster.transcript(run).await.job().state, JobState::Failed);
    assert_eq!(cluster.sandbox.read("dest/moved/later"), "later");
    assert_eq!(snapshot(cluster.sandbox.work("outside")), outside);
}
