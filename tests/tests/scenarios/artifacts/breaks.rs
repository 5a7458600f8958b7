//! What becomes of a save that is interrupted in mid-upload.

use std::fs;
use std::path::Path;
use std::time::Duration;

use leasehand_client::{JobState, RunId, Step};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, wait_for, wait_until};
use leasehand_transport::fingerprint;
use rustix::fs::{Mode, OFlags};

use super::{carry_out, deploy, save, submit, succeeds};
use crate::noise;
use crate::sync::breaks::BLOB;
use crate::sync::put;
use crate::sync::storage::uploads;

/// A save of `src` whose controller has stored the first blob, and waits at a pipe as it looks the second one up.
struct Halfway {
    run: RunId,
    pipe: String,
    content: Vec<u8>,
}

impl Halfway {
    async fn reach(cluster: &Cluster, save: Step) -> Halfway {
        let content = noise(2 * BLOB + 1000);
        put(cluster, "src", &content);
        let done = |blob: usize| format!("{}/{}/done", uploads(cluster), fingerprint(&content[blob * BLOB..][..BLOB]));
        let (first, pipe) = (done(0), done(1));
        fs::create_dir_all(Path::new(&pipe).parent().unwrap()).unwrap();
        cluster.sandbox.program("mkfifo").args([&pipe]).run().await.exits(0);
        let run = submit(cluster, [save, deploy(cluster, "", "dest")]).await;
        wait_until("the first blob to be stored", || Path::new(&first).exists()).await;
        Halfway { run, pipe, content }
    }

    /// The save succeeds in its first attempt. Returns what it warned of.
    async fn assert_arrives(&self, cluster: &Cluster) -> String {
        let ended = succeeds(cluster, self.run).await;
        assert!(fs::read(cluster.sandbox.work("dest")).unwrap() == self.content);
        assert_eq!(cluster.client.run_with_jobs(&self.run.to_string()).await.unwrap().1[0].attempts.len(), 1);
        ended.stderr()
    }

    async fn assert_ends(&self, cluster: &Cluster, state: JobState) -> String {
        let ended = cluster.transcript(self.run).await;
        cluster.wait_for_job(self.run, &format!("the save to be {state}"), |job| job.state == state).await;
        assert_eq!(cluster.client.artifacts(&self.run.to_string()).await.unwrap(), []);
        ended.stderr()
    }
}

/// Three controllers, and `h1` attached to one that does not lead. Also returns that one, and the leader.
async fn behind_a_follower(etcd: &EtcdCluster) -> (Cluster, usize, usize) {
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 3).hosts(0).start().await;
    let leader = cluster.leader().await;
    let follower = (leader + 1) % 3;
    let agent = cluster.agent("h1", &cluster.token(&[]).await).without("--controller");
    cluster.start_agent("h1", agent.args(["--controller", &cluster.addresses[follower]])).await;
    wait_for("h1 to attach to the follower", async || {
        let log = cluster.agents[0].process().stderr();
        if log.lines().rfind(|line| line.contains("attached to"))?.contains(&cluster.addresses[follower]) {
            return Some(());
        }
        cluster.agents[0].restart();
        None
    })
    .await;
    (cluster, follower, leader)
}

#[tokio::test]
async fn a_save_is_sent_again_after_its_controller_restarts() {
    let mut cluster = Cluster::start(1).await;
    let halfway = Halfway::reach(&cluster, save(&cluster, "src")).await;
    cluster.controllers[0].kill();
    fs::remove_file(&halfway.pipe).unwrap();
    cluster.controllers[0].restart();
    assert!(halfway.assert_arrives(&cluster).await.contains("the upload starts again"));
}

#[tokio::test]
async fn a_save_goes_through_a_follower_and_moves_on_when_that_dies() {
    let etcd = EtcdCluster::start(1).await;
    let (mut cluster, follower, _) = behind_a_follower(&etcd).await;
    put(&cluster, "small", "small");
    carry_out(&cluster, [save(&cluster, "small"), deploy(&cluster, "", "dest")]).await;
    assert_eq!(cluster.sandbox.read("dest"), "small");

    let halfway = Halfway::reach(&cluster, save(&cluster, "src")).await;
    cluster.agents[0].freeze().await;
    cluster.controllers[follower].kill();
    fs::remove_file(&halfway.pipe).unwrap();
    cluster.agents[0].thaw();
    assert!(halfway.assert_arrives(&cluster).await.contains("the upload starts again"));
}

#[tokio::test]
async fn a_save_whose_leader_dies_is_recorded_by_the_next() {
    let etcd = EtcdCluster::start(1).await;
    let (mut cluster, _, leader) = behind_a_follower(&etcd).await;
    let halfway = Halfway::reach(&cluster, save(&cluster, "src")).await;
    let open = async || {
        rustix::fs::open(&halfway.pipe, OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok()
    };
    let writer = wait_for("the controller to wait at the pipe", open).await;
    cluster.controllers[leader].kill();
    fs::remove_file(&halfway.pipe).unwrap();
    drop(writer);
    halfway.assert_arrives(&cluster).await;
}

#[tokio::test]
async fn a_save_obeys_a_cancel_and_disturbs_no_other() {
    let cluster = Cluster::start(1).await;
    let halfway = Halfway::reach(&cluster, save(&cluster, "src")).await;
    put(&cluster, "small", "small");
    carry_out(&cluster, [save(&cluster, "small")]).await;
    cluster.client.cancel(&halfway.run.to_string()).await.unwrap();
    halfway.assert_ends(&cluster, JobState::Cancelled).await;
    carry_out(&cluster, [save(&cluster, "small")]).await;
}

#[tokio::test]
async fn a_save_that_the_blob_store_never_takes_obeys_its_time_out() {
    let cluster = Cluster::start(1).await;
    fs::write(uploads(&cluster), "a file where a directory should be").unwrap();
    put(&cluster, "src", "content");
    let mut step = save(&cluster, "src");
    step.timeout = Some(Duration::from_secs(2));
    assert_eq!(cluster.execute("h1", step).await.job().state, JobState::TimedOut);
}

#[tokio::test]
async fn a_save_fails_clearly_when_its_agent_restarts() {
    let mut cluster = Cluster::start(1).await;
    let halfway = Halfway::reach(&cluster, save(&cluster, "src")).await;
    cluster.agents[0].restart();
    assert!(halfway.assert_ends(&cluster, JobState::Failed).await.contains("the agent stopped or restarted"));
}
