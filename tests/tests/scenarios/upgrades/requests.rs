//! This build's commands against the latest public release's controller, which drops the fields that it does not know.

use leasehand_tests::harness::Cluster;

use super::release::old_binaries;

#[tokio::test]
async fn a_request_that_the_release_would_get_wrong_is_refused_and_has_no_effect() {
    let Some(old) = old_binaries() else { return };
    let cluster = Cluster::builder().binaries(&old).start().await;
    let failed = cluster.cli(["run", "h1", "--json", "--", "false"]).run().await.exits(1).json();
    let failed = failed["id"].as_str().unwrap();
    let in_job = |line: &str| cluster.cli(line.split(' ')).env("LEASEHAND_RUN", failed);
    in_job("run h1 --delay 1h --detach -- true").run().await.exits(0);
    for line in [
        "runs --host h2",
        "runs --name other",
        "runs --since 1ms",
        "cancel --state pending --name other",
        &format!("cancel --state pending --parent {failed}"),
        &format!("retry {failed} --resume"),
        &format!("retry {failed} --with-parent"),
        &format!("rollback {failed}"),
        "run h1 --with-parent -- true",
        "run h1 --offline skip -- true",
        "run h1 --budget web -- true",
        "pause last",
        "budget list",
    ] {
        let refused = in_job(line).run().await.says("upgrade it");
        assert!(!refused.status.success() && refused.stdout.is_empty(), "{refused:?}");
    }
    let runs = in_job("runs --json").run().await.exits(0).json();
    assert_eq!(Vec::from_iter(runs.as_array().unwrap().iter().map(|run| &run["state"])), ["pending", "failed"]);
}
