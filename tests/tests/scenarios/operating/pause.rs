//! `pause` and `resume`.

use leasehand_tests::harness::{Cluster, GATE, wait_until};
use serde_json::json;

use super::{admin, detach, each, shown};
use crate::users::{add, by};

#[tokio::test]
async fn a_paused_run_starts_no_batch_until_somebody_who_could_cancel_it_resumes_it() {
    let cluster = Cluster::start(2).await;
    let script = format!("echo $LEASEHAND_HOST >> started; {GATE}");
    let run =
        detach(admin(&cluster, "run all --batch 1 --cwd").args([&cluster.sandbox.work(""), "--shell", &script])).await;
    let follower = cluster.cli(["attach", &run]).spawn();
    wait_until("the first batch", || cluster.sandbox.read("started") == "h1\n").await;
    let (viewer, limited) =
        (add(&cluster, "vic", "--role viewer").await, add(&cluster, "ann", "--role operator --hosts h1").await);
    for (profile, verb) in [(&viewer, "pause"), (&viewer, "resume"), (&limited, "pause"), (&limited, "resume")] {
        by(&cluster, profile, &format!("{verb} {run}")).run().await.exits(4);
    }

    for _ in 0..2 {
        let answer = admin(&cluster, "pause last --json").run().await.exits(0).json();
        assert_eq!(answer, json!({"id": run, "paused": true}));
    }
    cluster.open_gate();
    follower.wait_to_print(&format!("to clear it: leasehand resume {run}")).await;
    let why = by(&cluster, &viewer, &format!("why {run} --json")).run().await.exits(0).json();
    assert_eq!((&why["paused"], &why["waits"][0]["chain"][0]["kind"]), (&json!(true), &json!("pause")));
    assert!(admin(&cluster, "runs").run().await.exits(0).stdout.contains("paused"));
    assert_eq!(cluster.sandbox.read("started"), "h1\n");

    let operator = add(&cluster, "olga", "--role operator").await;
    by(&cluster, &operator, &format!("resume {run}")).run().await.exits(0);
    follower.wait().await.exits(0).says("paused by admin").says("resumed by olga");
    assert_eq!(shown(&cluster, &run).await["paused"], false);
    admin(&cluster, "pause last").run().await.exits(2).says("has ended");
    admin(&cluster, "resume zzzzzzzz").run().await.exits(2).says("no run");
    let trail = admin(&cluster, "audit --json").run().await.exits(0).json();
    let mut entries = Vec::from_iter(each(&trail, "action").into_iter().zip(each(&trail, "user")));
    entries.retain(|(action, _)| action.starts_with("run/"));
    assert_eq!(entries, [("run/submitted", "admin"), ("run/paused", "admin"), ("run/resumed", "olga")]);
}
