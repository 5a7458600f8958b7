//! Finds the binaries of the latest public release, and moves a daemon between them and this build's.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use leasehand_tests::harness::{Cluster, Daemon, wait_for};
use leasehand_tests::skip;

use super::ROOT;

/// The exit code of `scripts/old-release` when git cannot provide the release's commit.
const NO_HISTORY: i32 = 3;

/// The directory of the release's binaries, or `None` if the test is skipped. The first call on a machine builds them.
pub fn old_binaries() -> Option<PathBuf> {
    let output = Command::new(format!("{ROOT}/scripts/old-release")).stderr(Stdio::inherit()).output().unwrap();
    if output.status.code() == Some(NO_HISTORY) {
        skip("the git history of the latest release");
        return None;
    }
    assert!(output.status.success(), "scripts/old-release ended with {}", output.status);
    Some(String::from_utf8(output.stdout).unwrap().trim_end().into())
}

/// Does what installing a package does: stops a daemon if it runs, and starts it from `binaries`.
pub async fn install(daemon: &mut Daemon, binaries: &Path) {
    if daemon.is_running() {
        daemon.stop().await.exits(0);
    }
    daemon.launch = daemon.launch.clone().installed_in(binaries);
    daemon.restart();
    assert!(runs_from(daemon, binaries));
}

/// Installs on one controller, and waits until it has registered and there is a leader.
pub async fn install_on_controller(cluster: &mut Cluster, index: usize, binaries: &Path) {
    install(&mut cluster.controllers[index], binaries).await;
    cluster.controllers[index].process().wait_to_print("registered").await;
    wait_for("every controller to be listed", async || {
        (cluster.client.status().await.ok()?.controllers.len() == cluster.controllers.len()).then_some(())
    })
    .await;
    cluster.leader().await;
}

/// Both releases may have one version number, so this asks the kernel which file a daemon runs.
pub fn runs_from(daemon: &Daemon, binaries: &Path) -> bool {
    let program = std::fs::read_link(format!("/proc/{}/exe", daemon.pid())).unwrap();
    program.parent() == Some(&binaries.canonicalize().unwrap())
}
