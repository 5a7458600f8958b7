//! Output that a helper process passes on after the job's main process has ended.

use leasehand_tests::harness::{Cluster, procfs};

/// The helper begins only once the main process is gone, so the test does not depend on which of them is faster.
const THROUGH_A_HELPER: &str = r#"
after_main() { while [ -e /proc/$$/fd/0 ]; do sleep 0.01; done; exec cat; }
exec 2> >(after_main >&2) > >(after_main)
seq 10000; echo FATAL >&2; exit 3"#;

#[tokio::test]
async fn last_lines_come_through_a_helper_in_run_and_in_ssh() {
    let cluster = Cluster::start(1).await;
    let script = cluster.sandbox.write("script", THROUGH_A_HELPER);
    let lines: String = (1..=10_000).map(|n| format!("{n}\n")).collect();
    let ran = cluster.cli(["run", "h1", "--json", "--", "bash", &script]).run().await.exits(1).json();
    assert!(ran["jobs"][0]["stdout"] == lines && ran["jobs"][0]["stderr"] == "FATAL\n", "{ran:.300}");
    let ssh = cluster.cli(["ssh", "h1", &format!("exec bash {script}")]).run().await.exits(3);
    assert!(ssh.stdout == lines && ssh.stderr == "FATAL\n", "{} bytes, and {:?}", ssh.stdout.len(), ssh.stderr);
}

#[tokio::test]
async fn a_daemon_that_never_stops_writing_does_not_keep_its_job_open() {
    let cluster = Cluster::start(1).await;
    for daemon in ["while echo tick; do sleep 0.05; done", "exec yes"] {
        // It is stopped as soon as its job has returned, and nothing but that ends it.
        let script = format!("echo started; ({daemon}) & echo $! > {}", cluster.sandbox.work("daemon"));
        for command in [&["run", "h1", "--shell", &script][..], &["ssh", "h1", &script]] {
            let ran = cluster.cli(command).run().await.exits(0);
            let pid = cluster.sandbox.pid_in("daemon").await;
            assert!(procfs::signal(pid, procfs::Signal::KILL), "the daemon did not outlive its job");
            assert!(ran.stdout.contains("started\n") && ran.stdout.len() < 16 << 20, "{} bytes", ran.stdout.len());
        }
    }
}
