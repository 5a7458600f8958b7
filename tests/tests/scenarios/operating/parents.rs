//! Runs that jobs submit.

use leasehand_client::RunState;
use leasehand_tests::harness::{Cluster, GATE, binaries, in_time, wait_until};
use serde_json::{Value, json};

use super::{admin, detach, each, rows, shown};
use crate::users::{add, by};

#[tokio::test]
async fn a_cancel_ends_the_sessions_of_a_job_and_only_the_runs_that_asked_for_it() {
    let cluster = Cluster::start(1).await;
    let (leasehand, work) = (binaries().join("leasehand"), cluster.sandbox.work(""));
    let command = format!("{} --profile {}", leasehand.display(), cluster.profile());
    let child = format!("{command} run h1 --detach --cwd {work} --shell '{GATE}'");
    let script = format!("{child} > free; {child} --with-parent > bound; touch ready; {GATE}");
    let parent = cluster.submit("h1", cluster.shell(&script)).await.to_string();
    wait_until("the children", || std::fs::exists(cluster.sandbox.work("ready")).unwrap()).await;
    let [free, bound] = ["free", "bound"].map(|name| cluster.sandbox.read(name).trim().to_owned());
    // Its client is not a process of the job, so nothing but the controller can end it.
    let session = cluster.cli(["ssh", "h1", "echo open; sleep 600"]).env("LEASEHAND_RUN", &bound).spawn();
    session.wait_to_print("open").await;
    let children = admin(&cluster, &format!("runs --json --parent {}", &parent[..8])).run().await.exits(0).json();
    assert_eq!((each(&children, "id"), each(&children, "parent")), (vec![&*bound, &free], vec![&*parent; 2]));

    let cancelled = cluster.cli(["cancel", &parent, "--json"]).run().await.exits(0).json();
    assert_eq!(cancelled, json!({"id": parent, "cancelled": 1, "children": 2}));
    session.wait().await.exits(255);
    let end = async |run: &str| in_time("a run's end", cluster.client.wait(run.parse().unwrap())).await.unwrap().state;
    assert_eq!((end(&parent).await, end(&bound).await), (RunState::Cancelled, RunState::Cancelled));
    cluster.open_gate();
    assert_eq!(end(&free).await, RunState::Succeeded);
}

#[tokio::test]
async fn a_parent_is_only_a_claim() {
    let cluster = Cluster::start(2).await;
    let ann = add(&cluster, "ann", "--role operator --hosts h1").await;
    let closed = detach(admin(&cluster, "run h2 --shell true")).await;
    let open = detach(admin(&cluster, "run h1 --shell false")).await;
    let unknown = format!("{}{}", &open[..11], if open.ends_with('0') { '1' } else { '0' });
    for (claim, parent) in
        [(&*closed, Value::Null), (&unknown, Value::Null), ("last", Value::Null), (&open, json!(open))]
    {
        let run = by(&cluster, &ann, "run h1 --with-parent --json -- true").env("LEASEHAND_RUN", claim);
        assert_eq!(run.run().await.exits(0).json()["parent"], parent, "{claim}");
        by(&cluster, &ann, "ssh -n h1 true").env("LEASEHAND_RUN", claim).run().await.exits(0);
        assert_eq!(by(&cluster, &ann, "show last --json").run().await.exits(0).json()["parent"], parent, "{claim}");
    }
    assert_eq!(admin(&cluster, "audit --denied --json").run().await.exits(0).json(), json!([]));

    let keyed = admin(&cluster, "run h1 --key once --shell true");
    let first = detach(keyed.clone().env("LEASEHAND_RUN", &open)).await;
    assert_eq!(detach(keyed.args(["--with-parent"]).env("LEASEHAND_RUN", &closed)).await, first);
    cluster.cli(["attach", &open]).run().await.exits(1);
    let retried = detach(cluster.cli(["retry", &open]).env("LEASEHAND_RUN", &closed)).await;
    assert_eq!(shown(&cluster, &retried).await["parent"], closed);
}

#[tokio::test]
async fn a_terminal_folds_children_under_their_parent_and_a_pipe_gets_every_run() {
    let cluster = Cluster::start(1).await;
    let parent = detach(admin(&cluster, "run h1 --name parent --shell true")).await;
    for _ in 0..5 {
        admin(&cluster, "run h1 --name child -- true").env("LEASEHAND_RUN", &parent).run().await.exits(0);
    }
    let screen = admin(&cluster, "runs").env("NO_COLOR", "1").on_terminal().run().await.exits(0).stdout;
    let lines = Vec::from_iter(screen.lines());
    assert!(lines[1].starts_with(&parent) && lines[2..].iter().all(|line| line.starts_with("`-")), "{screen}");
    assert!(
        lines.len() == 6 && lines[5].contains("2 more") && lines[5].contains(&format!("--parent {parent}")),
        "{screen}"
    );
    assert_eq!(rows(&admin(&cluster, "runs").run().await.exits(0).stdout, "child").len(), 5);
}
