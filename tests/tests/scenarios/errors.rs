//! Each common mistake gets an error that names its cause.

use std::net::TcpListener;

use leasehand_client::{Error, RunFilter, Step, Workflow};
use leasehand_tests::harness::{Cluster, Sandbox, unused_address};

#[tokio::test]
async fn a_job_that_cannot_start_says_why() {
    let cluster = Cluster::start(1).await;
    let plain_file = cluster.sandbox.write("plain", "");
    let cases: [(&[&str], [&str; 2]); 4] = [
        (&["--", "no-such-program"], ["no-such-program", "not found"]),
        (&["--", &plain_file], [&plain_file, "permission denied"]),
        (&["--cwd", "/no/such/place", "--", "true"], ["/no/such/place", "directory"]),
        (&["--user", "no-such-name", "--", "true"], ["no-such-name", "user"]),
    ];
    for (args, [what, why]) in cases {
        cluster.cli(["run", "h1"]).args(args).run().await.exits(1).says(what).says(why);
        let job = cluster.cli(["show", "last", "--json"]).run().await.exits(0).json()["jobs"][0].take();
        assert!(job["state"] == "failed" && job["reason"].as_str().unwrap().contains(what), "{job}");
    }
}

#[tokio::test]
async fn an_agent_with_a_useless_token_stops_and_says_why() {
    let mut cluster = Cluster::start(0).await;
    let token = cluster.cli(["token", "create"]).run().await.exits(0).stdout;
    let token = token.trim();
    cluster.start_agent("first", cluster.agent("first", token)).await;
    for (name, token, why) in [("spent", token, "used"), ("cut", &token[..40], "cut short")] {
        assert!(!cluster.agent(name, token).run().await.says("token").says(why).status.success());
    }
    assert!(!cluster.agent("bare", "").without("--token").run().await.says("--token").status.success());
}

#[tokio::test]
async fn another_clusters_profile_or_token_is_told_that_the_ca_is_wrong() {
    let (ours, theirs) = tokio::join!(Cluster::start(0), Cluster::start(0));
    theirs.cli(["hosts", "--controller", &ours.addresses[0]]).run().await.exits(4).says("wrong CA");
    ours.agent("stray", &theirs.token(&[]).await).spawn().wait_to_print("wrong CA").await;
    assert_eq!(ours.client.hosts("").await.unwrap(), []);
}

#[tokio::test]
async fn a_controller_says_why_it_cannot_start() {
    let sandbox = Sandbox::create();
    let (dir, address) = (sandbox.path("controller"), unused_address());
    let controller = sandbox.leasehand(["controller", "--dir", &dir, "--listen", &address]);
    assert!(!controller.run().await.says(&dir).says("leasehand init").status.success());
    let init = sandbox.leasehand(["init", "--dir", &dir]);
    init.run().await.exits(0);
    assert!(!init.run().await.says("never overwrites").status.success());
    let _busy = TcpListener::bind(&address).unwrap();
    assert!(!controller.run().await.says(&address).says("in use").status.success());
}

#[tokio::test]
async fn a_second_daemon_on_one_directory_is_refused() {
    let cluster = Cluster::start(1).await;
    let controller = cluster.controllers[0].launch.clone().without("--listen").args(["--listen", &unused_address()]);
    assert!(!controller.run().await.says(&cluster.controllers[0].dir).says("another").status.success());
    assert!(!cluster.agents[0].launch.run().await.says(&cluster.agents[0].dir).says("another").status.success());
    cluster.cli(["run", "h1", "--", "true"]).run().await.exits(0);
}

#[tokio::test]
async fn an_oversized_request_names_the_limit_and_runs_nothing() {
    let cluster = Cluster::start(1).await;
    let argument = "x".repeat(100_000);
    cluster.cli(["run", "h1", "--", "echo"]).args([&argument; 10]).run().await.exits(2).says("too large").says("900");
    for (size, limit) in [(200_000, "131071"), (20_000_000, "900")] {
        let refusal = cluster.client.submit(Workflow::new("h1", Step::shell("x".repeat(size)))).await.unwrap_err();
        assert!(matches!(&refusal, Error::Invalid(message) if message.contains(limit)), "{refusal:?}");
    }
    assert_eq!(cluster.client.runs(RunFilter::default(), 0).await.unwrap(), []);
}

#[tokio::test]
async fn a_command_with_no_profile_or_no_controller_says_what_to_do() {
    let mut cluster = Cluster::start(0).await;
    assert!(!cluster.sandbox.leasehand(["hosts"]).run().await.says("--profile").says("leasehand dev").status.success());
    let parent = cluster.sandbox.leasehand(["hosts", "--profile", &cluster.sandbox.path("init")]);
    assert!(!parent.run().await.says(&cluster.profile()).status.success());
    cluster.cli(["show", "zzzzzzzz"]).run().await.exits(2).says("zzzzzzzz");
    cluster.cli(["run", "all", "--timeout", "soon", "--", "true"]).run().await.exits(2).says("soon");
    cluster.controllers[0].kill();
    cluster.cli(["run", "all", "--", "true"]).run().await.exits(4).says(&cluster.addresses[0]).says("no controller");
}
