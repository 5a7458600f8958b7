//! `budget`, `run --budget` and `--offline skip`.

use leasehand_tests::harness::Cluster;
use serde_json::json;

use super::{admin, each, rows, shown};
use crate::archive::with_offline_host;
use crate::users::{add, by};

#[tokio::test]
async fn a_host_that_failed_holds_up_other_runs_until_an_admin_releases_it() {
    let cluster = Cluster::start(2).await;
    let set = admin(&cluster, "budget set web --hosts all --max-out 1 --json").run().await.exits(0).json();
    assert_eq!((&set["max_out"], &set["host_count"], &set["out"]), (&json!("1"), &json!(2), &json!([])));
    let operator = add(&cluster, "olga", "--role operator").await;
    let failed = by(&cluster, &operator, "run h1 --budget web --json -- false").run().await.exits(1).json();
    let listed = admin(&cluster, "budget list --json").run().await.exits(0).json();
    assert_eq!(listed[0]["out"], json!([{"host": "h1", "cause": "failed", "run": failed["id"], "group": null}]));
    assert!(rows(&admin(&cluster, "budget list").run().await.stdout, "h1")[0].contains(&"failed"));

    let waiting = by(&cluster, &operator, "run h2 --budget web -- echo went").spawn();
    waiting.wait_to_print("budget").await;
    let why = by(&cluster, &operator, "why last").run().await.exits(0).stdout;
    assert!(why.contains("web") && why.contains("h1"), "{why}");
    by(&cluster, &operator, "budget list").run().await.exits(0);
    for line in ["release web h1", "remove web", "set web --hosts all --max-out 2"] {
        by(&cluster, &operator, &format!("budget {line}")).run().await.exits(4).says("needs admin");
    }
    assert_eq!(waiting.stdout(), "");
    admin(&cluster, "budget release web h1").run().await.exits(0);
    assert_eq!(waiting.wait().await.exits(0).stdout, "h2: went\n");

    admin(&cluster, "budget remove web").run().await.exits(0);
    admin(&cluster, "budget list").run().await.exits(0).says("no budgets");
    let trail = admin(&cluster, "audit --json --user admin").run().await.exits(0).json();
    assert_eq!(each(&trail, "where").into_iter().filter(|place| *place == "budget web").count(), 3, "{trail}");
}

#[tokio::test]
async fn a_mistake_in_a_budget_or_in_its_use_is_named_and_nothing_runs() {
    let cluster = Cluster::start(1).await;
    for (line, cause) in [
        ("budget set a/b --hosts all --max-out 1", "name"),
        ("budget set web --hosts all --max-out few", "--max-out"),
        ("budget set web --hosts fact.os=debian --max-out 1", "fact"),
        ("budget remove none", "none"),
        ("budget release none h1", "none"),
        ("run h1 --budget none -- true", "none"),
        ("run h1 --budget= -- true", "--budget is empty"),
        ("run h1 --offline ignore -- true", "skip"),
    ] {
        admin(&cluster, line).run().await.exits(2).says(cause);
    }
    admin(&cluster, "runs").run().await.exits(0).says("no runs");
}

#[tokio::test]
async fn every_command_that_skips_an_offline_host_names_it() {
    let cluster = with_offline_host(Cluster::builder()).await;
    admin(&cluster, "run all -- true").run().await.exits(3);
    let named = "left out, being offline: h2";
    let run = admin(&cluster, "run all --offline skip --json -- true").run().await.exits(0).says(named).json();
    assert_eq!((&run["left_out"], each(&run["jobs"], "host")), (&json!(["h2"]), vec!["h1"]));
    let detached =
        admin(&cluster, "run all --offline skip --detach --json -- true").run().await.exits(0).says(named).json();
    assert_eq!(detached["left_out"], shown(&cluster, "last").await["left_out"]);
    admin(&cluster, "show last --host h2").run().await.exits(2).says("left out");
    assert!(admin(&cluster, "run all --offline skip --plan -- true").run().await.exits(0).stdout.contains(named));
    let (src, dest) = (cluster.sandbox.write("src", "text"), cluster.sandbox.work("dest"));
    admin(&cluster, &format!("sync {src} all:{dest} --offline skip")).run().await.exits(0).says(named);
    admin(&cluster, &format!("fetch all:{dest} out --offline skip")).run().await.exits(0).says(named);
}
