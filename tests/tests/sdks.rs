//! The SDKs as other programs get them. `scripts/test-sdks` builds and installs those, and then runs this suite.

use std::env;
use std::fs;

use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, GATE, Launch, Sandbox};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// A path in the directory that the script has prepared.
fn built(path: &str) -> String {
    format!("{}/{path}", env::var("LEASEHAND_TEST_SDKS").expect("run this suite through scripts/test-sdks"))
}

fn as_admin(cluster: &Cluster, program: &str) -> Launch {
    cluster.sandbox.program(built(program)).env("LEASEHAND_PROFILE", cluster.profile())
}

fn python(cluster: &Cluster) -> Launch {
    as_admin(cluster, "venv/bin/python").args(["-B", "-W", "error::UserWarning"])
}

#[tokio::test]
async fn an_outside_rust_program_runs_a_workflow_and_keeps_its_own_rustls() {
    let cluster = Cluster::start(1).await;
    for program in ["from-git", "from-packages"] {
        assert_eq!(as_admin(&cluster, program).run().await.exits(0).stdout, "hello from outside\n");
    }
}

#[tokio::test]
async fn the_wheel_brings_the_whole_command() {
    let command = Sandbox::create().program(built("venv/bin/leasehand"));
    let output = command.args(["dev", "--hosts", "1", "run", "all", "--", "echo", "hello"]).run().await;
    assert_eq!(output.exits(0).stdout, "dev-1: hello\n");
}

#[tokio::test]
async fn the_client_only_build_runs_jobs_and_says_what_it_lacks() {
    let cluster = Cluster::start(1).await;
    let client = as_admin(&cluster, "client-only");
    assert_eq!(client.clone().args(["run", "h1", "--", "echo", "hi"]).run().await.exits(0).stdout, "h1: hi\n");
    for command in ["dev", "controller", "agent", "init", "restore", "ca"] {
        client.clone().args([command, "--dir", "x"]).run().await.exits(2).says("only the client");
    }
}

/// Each class has a cluster of its own.
#[tokio::test]
async fn the_python_package_passes_its_own_tests() {
    let path = format!("{ROOT}/python/tests/test_client.py");
    let source = fs::read_to_string(&path).unwrap();
    let classes =
        Vec::from_iter(source.lines().filter_map(|line| line.strip_prefix("class ")?.strip_suffix("(Case):")));
    assert!(!classes.is_empty());
    for class in classes {
        python(&Cluster::start(2).await).args([&path, class]).run().await.exits(0);
    }
}

#[tokio::test]
async fn the_examples_of_the_python_guide_run() {
    let mut cluster = Cluster::start(0).await;
    cluster.add_host("web-1", &[("role", "web")]).await;
    let guide = fs::read_to_string(format!("{ROOT}/docs/python.md")).unwrap();
    let examples = String::from_iter(guide.split("```").filter_map(|part| part.strip_prefix("python\n")));
    let output = python(&cluster).args([cluster.sandbox.write("guide.py", examples)]).run().await.exits(0);
    for said in ["web-1 succeeded 0 ", "is failed; web-1: ", "web-1 has run for", "deploy/web/done 1.4", "Error "] {
        assert!(output.stdout.contains(said), "{said:?} is not in {}", output.stdout);
    }
}

#[tokio::test]
async fn python_follows_a_run_through_the_death_of_the_leader() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 3).start().await;
    let leader = cluster.leader().await;
    let job = format!("cd {}; seq 20000; {GATE}; seq 20001 40000", cluster.sandbox.work(""));
    let script = format!("{ROOT}/python/tests/failover.py");
    let following = python(&cluster).args([&script, &cluster.addresses[leader], &job]).spawn();
    following.wait_to_print("\n20000\n").await;
    cluster.controllers[leader].kill();
    cluster.open_gate();
    let expected = String::from_iter((1..=40_000).map(|number| format!("{number}\n")));
    assert!(following.wait().await.exits(0).stdout == expected);
}
