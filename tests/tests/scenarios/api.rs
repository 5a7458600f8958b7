//! The API from other languages: the Python example, and the manual's calls through grpcurl.

use leasehand_client::RunState;
use leasehand_tests::harness::procfs::{self, Signal};
use leasehand_tests::harness::{Cluster, GATE, Launch, skip};

use crate::python_dir;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Runs the block of shell in docs/api.md that holds `text`.
fn from_the_manual(cluster: &Cluster, text: &str) -> Launch {
    let manual = std::fs::read_to_string(format!("{ROOT}/docs/api.md")).unwrap();
    let block = manual.split("```").filter_map(|part| part.strip_prefix("sh\n")).find(|block| block.contains(text));
    let script = block.unwrap().replace("127.0.0.1:7410", &cluster.addresses[0]);
    let path = format!("{}:{}", python_dir(), std::env::var("PATH").unwrap());
    cluster.sandbox.program("bash").args(["-ec", &script]).env("PATH", path).env("LEASEHAND_PROFILE", cluster.profile())
}

#[tokio::test]
async fn the_python_example_submits_follows_across_a_restart_and_cancels() {
    let mut cluster = Cluster::start(1).await;
    for name in ["proto", "examples"] {
        std::os::unix::fs::symlink(format!("{ROOT}/{name}"), cluster.sandbox.work(name)).unwrap();
    }
    let first = from_the_manual(&cluster, "grpc_tools.protoc").run().await;
    assert!(first.exits(0).says("h1: JOB_STATE_SUCCEEDED").stdout.starts_with("Linux "));

    let python = cluster.sandbox.program(format!("{}/python3", python_dir())).env("PYTHONPATH", "stubs");
    let example = python.args(["examples/python/run.py", "--profile", &cluster.profile()]);
    let dir = cluster.sandbox.work("");
    let shell = |text: &str| example.clone().args(["h1", "--", "sh", "-c", &format!("cd {dir}; {text}")]);
    example.clone().args(["h2", "--", "true"]).run().await.exits(1).says("h2");

    let following = shell(&format!("echo before; {GATE}; echo after; echo oops >&2; exit 3")).spawn();
    following.wait_to_print("before\n").await;
    cluster.controllers[0].restart();
    cluster.open_gate();
    assert_eq!(following.wait().await.exits(1).says("oops\nh1: JOB_STATE_FAILED").stdout, "before\nafter\n");

    let cancelled = shell("echo $$ > pid; echo started; exec sleep 600").spawn();
    cancelled.wait_to_print("started\n").await;
    cancelled.signal(Signal::INT);
    cancelled.wait().await.exits(1).says("RUN_STATE_CANCELLED");
    assert_eq!(cluster.client.run("last").await.unwrap().state, RunState::Cancelled);
    assert!(!procfs::is_alive(cluster.sandbox.pid_in("pid").await));
}

#[tokio::test]
async fn grpcurl_lists_submits_and_follows_through_reflection() {
    if std::process::Command::new("grpcurl").arg("-version").output().is_err() {
        return skip("grpcurl");
    }
    let cluster = Cluster::start(1).await;
    let printed = from_the_manual(&cluster, "grpcurl").run().await.exits(0).stdout;
    let run = cluster.client.run("last").await.unwrap();
    assert_eq!(run.state, RunState::Succeeded);
    // The last is "hello\n" in base64.
    for expected in ["leasehand.v1.Runs\n", "message SubmitRequest {", &format!(r#""run": "{}""#, run.id), "aGVsbG8K"] {
        assert!(printed.contains(expected), "expected {expected:?} in {printed}");
    }
}
