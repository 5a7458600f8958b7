//! A single controller on a small disk of its own keeps leading, whatever its jobs write.

use std::path::Path;
use std::time::Duration;

use leasehand_client::{Error, JobState, RunState, Step, Stream, Workflow};
use leasehand_tests::harness::{Cluster, Launch, Process, is_root, wait_for, wait_until};
use leasehand_tests::skip;

use crate::noise;
use crate::upgrades::release::old_binaries;

/// The default reserve is a quarter of it.
const DISK_BYTES: u64 = 48 << 20;
const FLOOD: &str = "head -c 80000000 /dev/zero";

/// A tmpfs, which exists only in the mount namespace of `holder`, and goes with it.
struct SmallDisk {
    holder: Process,
    path: String,
}

#[tokio::test]
async fn output_gives_way_to_the_store_until_an_admin_deletes_some() {
    let mut cluster = Cluster::builder().lease(Duration::from_secs(30)).start().await;
    let Some(disk) = SmallDisk::take_over(&mut cluster, None).await else { return };
    let flood = cluster.submit("h1", cluster.shell(&format!("{FLOOD}; echo $$ > flooded; exec sleep 600"))).await;
    let id = flood.to_string();
    let attach = cluster.cli(["attach", &id]).spawn();
    attach.wait_to_print("the controller's disk was full").await;
    cluster.sandbox.pid_in("flooded").await;
    assert!(disk.free() >= DISK_BYTES / 8, "{} bytes are free", disk.free());
    let status = cluster.cli(["status"]).run().await.exits(0).stdout;
    assert!(status.contains("leader") && status.contains("blobs:  the controller's disk is full"), "{status}");

    let input = cluster.sandbox.write("input", noise(5_000_000));
    let upload = cluster.cli(["run", "h1", "--stdin", &input, "--", "wc", "-c"]);
    assert!(
        !upload.run().await.says("an upload of 4.8MiB does not fit: the controller's disk is full").status.success()
    );
    let small = cluster.execute("h1", Step::shell("head -c 60000 /dev/zero")).await;
    assert_eq!(small.bytes(Stream::Stdout).len(), 60_000);
    cluster.cli(["cancel", &id]).run().await.exits(0);
    let ended = cluster.transcript(flood).await;
    assert_eq!((ended.job().state, ended.stdout().len() as u64 + ended.dropped), (JobState::Cancelled, 80_000_000));
    assert!(ended.stdout().len() as u64 > DISK_BYTES / 2, "{} bytes were kept", ended.stdout().len());

    cluster.cli(["output", "delete", &id]).run().await.exits(0);
    assert_eq!(cluster.client.status().await.unwrap().blobs_problem, "");
    assert_eq!(upload.run().await.exits(0).stdout, "h1: 5000000\n");
    assert_eq!(cluster.execute("h1", Step::shell("head -c 5000000 /dev/zero")).await.dropped, 0);
}

#[tokio::test]
async fn a_disk_that_the_first_release_let_output_fill_recovers_after_the_upgrade() {
    let mut cluster = Cluster::builder().lease(Duration::from_secs(30)).start().await;
    let (Some(old), new) = (old_binaries(), cluster.controllers[0].launch.clone()) else { return };
    let Some(disk) = SmallDisk::take_over(&mut cluster, Some(&old)).await else { return };
    let flood = cluster.submit("h1", Step::shell(format!("{FLOOD}; exec sleep 600"))).await;
    wait_for("the disk to fill", async || (disk.free() < 4 << 20).then_some(())).await;
    cluster.controllers[0].kill();
    disk.fill();

    disk.start(&mut cluster, new).await;
    cluster.cli(["cancel", "last"]).run().await.exits(0);
    assert_eq!(cluster.transcript(flood).await.run().state, RunState::Cancelled);
    cluster.cli(["logs", "last"]).run().await.exits(0).says("the controller's disk was full");
    assert_eq!(cluster.cli(["run", "h1", "--", "echo", "back"]).run().await.exits(0).stdout, "h1: back\n");
}

#[tokio::test]
async fn a_disk_that_another_program_fills_costs_output_once_and_then_new_runs() {
    let mut cluster = Cluster::builder().lease(Duration::from_secs(30)).start().await;
    let Some(disk) = SmallDisk::take_over(&mut cluster, None).await else { return };
    let run = cluster.execute("h1", Step::shell("head -c 25000000 /dev/zero")).await.run().id;
    disk.fill();
    cluster.controllers[0].process().wait_to_print("dropped the newest").await;
    let kept = cluster.transcript(run).await.stdout().len();
    assert!((15_000_000..20_000_000).contains(&kept), "{kept} bytes were kept");

    // The leader may have seen the disk full before the eviction, and must have seen it recover.
    wait_until_runs_are_taken(&cluster).await;
    let refusals = || cluster.controllers[0].process().stderr().matches("takes no new runs").count();
    let before = refusals();
    disk.fill();
    wait_until("the leader to notice", || refusals() > before).await;
    let refusal = cluster.client.submit(Workflow::new("h1", Step::exec(["true"]))).await;
    assert!(matches!(&refusal, Err(Error::Full(why)) if why.contains("the controller's disk is full")), "{refusal:?}");
    let problems = cluster.client.status().await.unwrap().store.problems;
    assert!(problems.iter().any(|problem| problem.contains("disk is full")), "{problems:?}");
    assert_eq!(cluster.transcript(run).await.stdout().len(), kept);

    cluster.cli(["output", "delete", &run.to_string()]).run().await.exits(0);
    wait_until_runs_are_taken(&cluster).await;
}

async fn wait_until_runs_are_taken(cluster: &Cluster) {
    wait_for("runs to be taken again", async || {
        cluster.cli(["run", "h1", "--", "true"]).run().await.status.success().then_some(())
    })
    .await;
}

impl SmallDisk {
    /// Moves the controller's directory onto a new disk, and starts it there, from these binaries if given.
    async fn take_over(cluster: &mut Cluster, binaries: Option<&Path>) -> Option<SmallDisk> {
        let (path, dir) = (cluster.sandbox.path("disk"), cluster.controllers[0].dir.clone());
        let mount = format!(r#"mkdir -p "$0" && mount -t tmpfs -o size={DISK_BYTES},mode=700 tmpfs "$0" && exec "$@""#);
        let mounted = ["unshare", if is_root() { "-m" } else { "-rm" }, "sh", "-c", &mount, &path];
        if !cluster.sandbox.program("true").through(mounted).run().await.status.success() {
            skip("root, or user namespaces, to mount a tmpfs");
            return None;
        }
        cluster.controllers[0].stop().await;
        let copy = r#"cp -a "$0/." "$1" && echo copied && exec sleep 3600"#;
        let holder = cluster.sandbox.program("sh").args(["-c", copy, &dir, &path]).through(mounted).spawn();
        holder.wait_to_print("copied").await;
        let (disk, launch) = (SmallDisk { holder, path }, cluster.controllers[0].launch.clone());
        disk.start(cluster, binaries.into_iter().fold(launch, Launch::installed_in)).await;
        Some(disk)
    }

    async fn start(&self, cluster: &mut Cluster, controller: Launch) {
        let target = self.holder.pid().to_string();
        let user: &[&str] = if is_root() { &[] } else { &["--user", "--preserve-credentials"] };
        let enter = [&["nsenter", "--target", &target, "--mount"], user].concat();
        cluster.controllers[0].launch = controller.without("--dir").args(["--dir", &self.path]).through(enter);
        cluster.controllers[0].restart();
        cluster.leader().await;
    }

    fn free(&self) -> u64 {
        let found = rustix::fs::statvfs(self.outside_path()).unwrap();
        found.f_bavail * found.f_frsize
    }

    /// Takes all that is free, as another program might.
    fn fill(&self) {
        let filler = std::fs::File::options().create(true).append(true).open(self.outside_path() + "/filler");
        let error = std::io::copy(&mut std::io::repeat(0), &mut filler.unwrap()).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    }

    fn outside_path(&self) -> String {
        format!("/proc/{}/root{}", self.holder.pid(), self.path)
    }
}
