//! What the CLI advises, and what its shorthands mean, never leads to the wrong run.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;

use leasehand_client::{RunState, Step};
use leasehand_tests::harness::procfs::Signal;
use leasehand_tests::harness::{Cluster, Daemon, GATE, Sandbox, unused_address, wait_for};

#[tokio::test]
async fn why_never_offers_to_cancel_the_run_itself_or_one_that_it_must_follow() {
    let cluster = Cluster::start(2).await;
    let work = cluster.sandbox.work("");
    let start = async |flags: &str| {
        let run = cluster.cli(["run", "--detach", "--cwd", &work, "--shell", GATE]).args(flags.split(' '));
        run.run().await.exits(0).stdout.trim().to_owned()
    };
    let why = async |run: &str, cause: &str| {
        wait_for(cause, async || Some(cluster.cli(["why", run]).run().await.stdout).filter(|text| text.contains(cause)))
            .await
    };
    let holder = start("all --lock repo").await;
    let delayed = start("h1 --delay 1h").await;
    let follower = start(&format!("h1 --after {delayed}")).await;
    for (run, cause) in [(&holder, "held by"), (&delayed, "its delay"), (&follower, "its delay")] {
        let said = why(run, cause).await;
        assert!(!said.contains("leasehand cancel"), "{said}");
    }
    let blocked = start("h1 --lock repo").await;
    let said = why(&start(&format!("h1 --after {blocked}")).await, "held by").await;
    assert!(said.contains(&format!("cancel {holder}")) && !said.contains(&format!("cancel {blocked}")), "{said}");
}

#[tokio::test]
async fn last_passes_over_sessions_for_a_retry_and_for_after() {
    let cluster = Cluster::start(1).await;
    cluster.cli(["run", "h1", "--shell", "echo again; exit 1"]).run().await.exits(1);
    cluster.cli(["ssh", "h1", "true"]).run().await.exits(0);
    assert_eq!(cluster.cli(["show", "last", "--json"]).run().await.exits(0).json()["jobs"][0]["step"], "ssh");
    assert_eq!(cluster.cli(["retry", "last"]).run().await.exits(1).stdout, "h1: again\n");
    cluster.cli(["ssh", "h1", "true"]).run().await.exits(0);
    cluster.cli(["run", "h1", "--after", "last", "--", "true"]).run().await.exits(1);
}

#[tokio::test]
async fn a_command_that_is_terminated_or_loses_its_reader_says_that_its_run_goes_on() {
    let cluster = Cluster::start(1).await;
    let run = cluster.cli(["run", "h1", "--shell", "while echo more; do sleep 0.05; done"]);
    let terminated = run.spawn();
    terminated.wait_to_print("more").await;
    terminated.signal(Signal::TERM);
    assert_eq!(terminated.wait().await.says("leasehand cancel").status.signal(), Some(Signal::TERM.as_raw()));

    let mut piped = run.spawn_piped();
    piped.take_stdout().read_exact(&mut [0]).unwrap();
    piped.wait().await.exits(5).says("may be going on");
    let runs = cluster.cli(["runs", "--json"]).run().await.json();
    assert_eq!([&runs[0]["state"], &runs[1]["state"]], [RunState::Running.as_str(); 2]);
}

#[tokio::test]
async fn the_prefix_of_one_clusters_run_names_none_in_another() {
    let (staging, production) = (Cluster::start(1).await, Cluster::start(1).await);
    let run = staging.execute("h1", Step::exec(["true"])).await.run().id.to_string();
    production.execute("h1", Step::exec(["true"])).await;
    for prefix in [&run[..6], &run[..8]] {
        staging.cli(["show", prefix]).run().await.exits(0);
        production.cli(["show", prefix]).run().await.exits(2);
    }
}

#[tokio::test]
async fn the_admins_profile_learns_the_port_that_its_controller_uses() {
    let (sandbox, address) = (Sandbox::create(), unused_address());
    let dir = sandbox.path("controller");
    sandbox.leasehand(["init", "--dir", &dir]).run().await.exits(0);
    let controller = Daemon::start(sandbox.leasehand(["controller", "--dir", &dir, "--listen", &address]), dir.clone());
    controller.process().wait_to_print("listening").await;
    let profile = format!("{dir}/admin");
    assert_eq!(leasehand_transport::Credentials::load(profile.as_ref()).unwrap().controllers, [address]);
    sandbox.leasehand(["status", "--profile", &profile]).run().await.exits(0);

    sandbox.leasehand(["init", "--dir", "other", "--controller", "ctl.test:7500"]).run().await.exits(0);
    let other = leasehand_transport::Credentials::load(sandbox.work("other/admin").as_ref()).unwrap();
    assert_eq!(other.controllers, ["ctl.test:7500"]);
}
