//! A limited user learns nothing of what is closed to them, and gets nothing out of it.

use leasehand_client::{Error, Step, Workflow};
use leasehand_tests::harness::{GATE, wait_for};

use super::{add, by, connect, fleet, set_secret};
use crate::noise;

const WEB: &str = "--role operator --hosts role=web";

#[tokio::test]
async fn a_run_with_a_secret_that_is_closed_to_a_user_is_closed_too() {
    let cluster = fleet().await;
    let ann = add(&cluster, "ann", WEB).await;
    set_secret(&cluster, &["pw"]).await.exits(0);
    let mut step = cluster.shell(GATE);
    step.secrets.insert("PW".into(), "pw".into());
    let run = cluster.submit("web-1", step).await;
    for verb in ["show", "logs", "cancel", "retry"] {
        by(&cluster, &ann, &format!("{verb} {run}")).run().await.exits(4).says("secrets");
    }
    assert_eq!(by(&cluster, &ann, "cancel --state running,pending --json").run().await.exits(0).json()["cancelled"], 0);
    for listing in ["runs", "events"] {
        assert!(!by(&cluster, &ann, listing).run().await.exits(0).stdout.contains(&run.to_string()));
    }
    let refusal = async |name: &str| {
        by(&cluster, &ann, &format!("run web-1 --secret A={name} -- true"))
            .run()
            .await
            .exits(4)
            .stderr
            .replace(name, "")
    };
    assert_eq!(refusal("pw").await, refusal("absent").await);

    set_secret(&cluster, &["pw", "--users", "ann,admin"]).await.exits(0);
    by(&cluster, &ann, &format!("cancel {run}")).run().await.exits(0);
}

#[tokio::test]
async fn the_event_behind_a_run_goes_only_to_those_who_could_read_it_in_the_log() {
    let cluster = fleet().await;
    let (ann, tom) = (add(&cluster, "ann", WEB).await, add(&cluster, "tom", &format!("{WEB} --tags hr/*")).await);
    let rule = "name: r\nmatch: hr/pay\nworkflow: {hosts: web-1, steps: [{run: ['false']}]}";
    cluster.cli(["rule", "add", &cluster.sandbox.write("r.yaml", rule)]).run().await.exits(0);
    cluster.cli(["emit", "hr/pay", "--data", r#""private""#]).run().await.exits(0);
    let run = wait_for("the rule's run", async || cluster.client.rule("r").await.ok()?.last_run).await;
    cluster.transcript(run).await;
    let show = format!("show {run} --workflow");
    assert!(!by(&cluster, &ann, &show).run().await.exits(0).stdout.contains("private"));
    by(&cluster, &ann, &format!("retry {run}")).run().await.exits(4).says("may not read the event");
    assert!(by(&cluster, &tom, &show).run().await.exits(0).stdout.contains("private"));
    by(&cluster, &tom, &format!("retry {run}")).run().await.exits(1);
}

#[tokio::test]
async fn a_digest_is_not_enough_to_use_an_upload() {
    let cluster = fleet().await;
    let ann = add(&cluster, "ann", WEB).await;
    let (data, client) = (noise(100_000), connect(&ann).await);
    let mut step = Step::exec(["cat"]);
    step.stdin = Some(cluster.client.content(data.clone()).await.unwrap());
    let workflow = Workflow::new("web-1", step);
    let refusal = client.submit(workflow.clone()).await.unwrap_err();
    assert!(matches!(&refusal, Error::Invalid(why) if why.contains("is not stored")), "{refusal}");
    client.content(data.clone()).await.unwrap();
    client.submit(workflow).await.unwrap();

    // The files of a tree are uploads of their own, which the user's own sync must send although the cluster has them.
    let (source, dest) = (cluster.sandbox.write("source", noise(200_000)), cluster.sandbox.work("copy"));
    cluster.cli(["sync", &source, &format!("h1:{dest}")]).run().await.exits(0);
    let mut copy = cluster.client.workflow("last").await.unwrap();
    copy.hosts = "web-1".into();
    assert!(matches!(client.submit(copy).await, Err(Error::Invalid(_))));
    by(&cluster, &ann, &format!("sync {source} web-1:{dest}")).run().await.exits(0);
}

#[tokio::test]
async fn errors_and_after_tell_nothing_of_closed_runs_and_hosts() {
    let cluster = fleet().await;
    let ann = add(&cluster, "ann", WEB).await;
    cluster.cli(["host", "label", "h1", "zone=red"]).run().await.exits(0);
    for (closed, absent) in [("h1", "h9"), ("zone=red", "zone=tan")] {
        let answer = async |target: &str| {
            by(&cluster, &ann, &format!("hosts {target}")).run().await.exits(4).stderr.replace(target, "")
        };
        assert_eq!(answer(closed).await, answer(absent).await);
    }

    let tom = add(&cluster, "tom", &format!("{WEB} --tags t")).await;
    for profile in [&ann, &tom] {
        let trial = async |from: &str| {
            let rule = format!("name: r\nmatch: t\nfrom: [{from}]\nworkflow: {{hosts: all, steps: [{{run: id}}]}}");
            let line = format!("rule test {} --tag t --source host/h1", cluster.sandbox.write("r.yaml", rule));
            by(&cluster, profile, &line).run().await.stdout
        };
        assert_eq!(trial("zone=red").await, trial("zone=tan").await);
    }

    let closed = cluster.execute("h1", Step::exec(["true"])).await.run().id.to_string();
    for plan in ["", "--plan "] {
        by(&cluster, &ann, &format!("run web-1 --after {closed} {plan}-- true")).run().await.exits(4);
    }
    by(&cluster, &ann, "run web-1 --after 0123456789ab -- true").run().await.exits(4);
    for line in [format!("show {}", &closed[..3]), format!("run web-1 --after {} -- true", &closed[..8])] {
        assert!(!by(&cluster, &ann, &line).run().await.stderr.contains(&closed));
    }

    let mut holder = Workflow::new("h1", Step::exec(["true"]));
    holder.run_lock = "release".into();
    cluster.cli(["host", "drain", "h1"]).run().await.exits(0);
    cluster.client.submit(holder).await.unwrap();
    let waiter = by(&cluster, &ann, "run web-1 --run-lock release --detach -- true").run().await.exits(0).stdout;
    wait_for("the whole chain", async || {
        cluster.cli(["why", waiter.trim()]).run().await.stdout.contains("draining").then_some(())
    })
    .await;
    let why = by(&cluster, &ann, "why last").run().await.exits(0).stdout;
    assert!(
        why.contains("run lock") && !why.contains("h1,") && !why.contains("draining") && !why.contains("cancel"),
        "{why}"
    );
}
