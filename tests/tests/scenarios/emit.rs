//! Events that users and hosts add to the log.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use futures::{StreamExt, stream};
use leasehand_client::{Emission, Error, EventKind, HostChange, HostState, Step, Submission, Workflow};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, Launch, is_root, skip};
use serde_json::{Value, json};

/// Text that must arrive as it is.
pub const AWKWARD: &str = "\"q\" 'q' \\n\nline\r\n{{ 7 * 7 }} {% if %} {#x} $(touch ran) `touch ran` ${HOME}; é\t";

const NOBODY: &str = "65534";

#[tokio::test]
async fn an_emitted_event_is_stored_as_sent_and_survives_a_crash() {
    let mut cluster = Cluster::start(0).await;
    let data = json!({"text": AWKWARD, "list": [1, null, true]});
    let file = cluster.sandbox.write("data.json", format!("\u{feff}{data:#}\n").replace('\n', "\r\n"));
    let first = cluster.cli(["emit", "app/inline", "--data", &data.to_string()]).run().await.exits(0);
    cluster.cli(["emit", "app/file", "--data", &format!("@{file}")]).run().await.exits(0);
    let mut piped = cluster.cli(["emit", "app/piped", "--data", "-"]).spawn();
    piped.send(data.to_string().as_bytes());
    piped.close_stdin();
    piped.wait().await.exits(0);
    cluster.cli(["emit", "app/bare"]).run().await.exits(0);
    cluster.controllers[0].restart();

    let events = cluster.cli(["events", "--tag", "app/*"]).run().await.exits(0).json_lines();
    let found: Vec<_> = events.iter().map(|event| (event["tag"].as_str().unwrap(), &event["data"])).collect();
    assert_eq!(found, [("app/inline", &data), ("app/file", &data), ("app/piped", &data), ("app/bare", &json!({}))]);
    assert_eq!((&events[0]["seq"], &events[0]["source"]), (&first.json(), &json!("user/admin")));
}

#[tokio::test]
async fn a_bad_event_is_refused_with_its_cause_and_stores_nothing() {
    let cluster = Cluster::start(1).await;
    let large = format!("@{}", cluster.sandbox.write("large.json", json!("x".repeat(512 << 10)).to_string()));
    let deep = "[".repeat(200) + &"]".repeat(200);
    for (args, cause) in [
        (vec!["run/x/finished"], "reserved"),
        (vec![" Host/h1/offline"], "reserved"),
        (vec!["a//b"], "segments"),
        (vec!["a/*"], "segments"),
        (vec!["a", "--data", "{\"a\": "], "not JSON"),
        (vec!["a", "--data", "1], [2"], "not JSON"),
        (vec!["a", "--data", &deep], "not JSON"),
        (vec!["a", "--data", ""], "is empty"),
        (vec!["a", "--data", "@absent.json"], "absent.json"),
        (vec!["a", "--data", &large], "512"),
        (vec!["a", "--key", &"k".repeat(300)], "256 bytes"),
    ] {
        cluster.cli(["emit"]).args(&args).run().await.exits(2).says(cause);
        on_host(&cluster, "h1").args(&args).run().await.exits(2).says(cause);
    }
    assert!(cluster.events("").await.iter().all(|event| event.kind != EventKind::Emitted));
}

#[tokio::test]
async fn a_key_makes_one_event_for_its_source_and_is_no_runs_key() {
    let mut cluster = Cluster::start(2).await;
    let keyed = |data| Emission::new("once").data(data).key("k");
    cluster.client.submit(Submission::new(Workflow::new("h1", Step::exec(["true"]))).key("k")).await.unwrap();
    let first = cluster.client.emit(keyed(1)).await.unwrap();
    for host in ["h1", "h2", "h1"] {
        on_host(&cluster, host).args(["once", "--key", "k"]).run().await.exits(0);
    }
    cluster.controllers[0].restart();
    let again = cluster.client.emit(keyed(1)).await.unwrap();
    assert_eq!((first.existing, again.existing, again.seq), (false, true, first.seq));
    let other = cluster.client.emit(keyed(2)).await.unwrap_err();
    assert!(matches!(&other, Error::Conflict(why) if why.contains(&format!("event {}", first.seq))), "{other}");
    let sources: Vec<_> = cluster.events("once").await.into_iter().map(|event| event.source).collect();
    assert_eq!(sources, ["user/admin", "host/h1", "host/h2"]);
}

#[tokio::test]
async fn the_largest_events_are_read_back_whole_from_memory_and_from_the_store() {
    let etcd = EtcdCluster::start(1).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 1).hosts(0).start().await;
    let data = |number: usize| format!("\"{number:02}{}\"", "x".repeat((512 << 10) - 4));
    // Together they are more than a controller keeps in memory, and than any one message may hold.
    for number in 0..70 {
        cluster.client.emit(Emission::new("large").data(data(number))).await.unwrap();
    }
    assert!(cluster.events("large").await.into_iter().map(|event| event.data).eq((0..70).map(data)));
}

#[tokio::test]
async fn a_host_emits_under_its_own_name_through_a_controller_that_does_not_lead() {
    let etcd = EtcdCluster::start(1).await;
    let mut cluster = Cluster::builder().etcd(etcd.endpoints(), 2).hosts(0).start().await;
    let follower = cluster.addresses[1 - cluster.leader().await].clone();
    // The path of its socket is longer than a socket's address may be.
    let name = format!("edge-{}", "x".repeat(55));
    let dir = format!("{}/{}", cluster.agent_dir(&name), "y".repeat(50));
    let launch = cluster.agent(&name, &cluster.token(&[]).await).without("--controller").without("--dir");
    cluster.start_agent(&name, launch.args(["--controller", &follower, "--dir", &dir])).await;

    let data = json!({"text": AWKWARD}).to_string();
    let flagged = cluster.sandbox.agent(["emit", "local/flag", "--dir", &dir, "--data", &data]).run().await.exits(0);
    cluster.sandbox.agent(["--dir", &dir, "emit", "local/early"]).run().await.exits(0);
    let as_json = cluster.sandbox.leasehand(["--json", "agent", "emit", "local/variable"]).env("LEASEHAND_DIR", &dir);
    assert_eq!(as_json.run().await.exits(0).json()["existing"], false);
    let in_job = cluster.execute(&name, cluster.shell(&format!("{} emit local/job", program("leasehand-agent")))).await;
    assert_eq!(in_job.job().exit_code(), Some(0), "{}", in_job.stderr());

    let events = cluster.events("local/*").await;
    assert_eq!((events.len(), json!(events[0].seq), &events[0].data), (4, flagged.json(), &data));
    assert!(events.iter().all(|event| event.source == format!("host/{name}")), "{events:?}");
}

#[tokio::test]
async fn more_callers_than_the_socket_serves_at_once_all_get_through() {
    let cluster = Cluster::start(1).await;
    let start = |number: u64| on_host(&cluster, "h1").args(["crowd", "--data", &number.to_string()]).spawn();
    let callers: Vec<_> = (0..80).map(start).collect();
    let printed: Vec<Value> = stream::iter(callers).then(async |one| one.wait().await.exits(0).json()).collect().await;
    let mut stored: Vec<_> =
        cluster.events("crowd").await.iter().map(|event| (event.data.parse::<u64>().unwrap(), event.seq)).collect();
    stored.sort_unstable();
    assert!(stored.into_iter().eq((0..).zip(printed.iter().map(|seq| seq.as_u64().unwrap()))));
}

#[tokio::test]
async fn a_host_that_cannot_emit_says_why() {
    let mut cluster = Cluster::start(2).await;
    let briefly = |cluster: &Cluster, host| on_host(cluster, host).args(["a", "--patience", "500ms"]);
    cluster.sandbox.agent(["emit", "a"]).run().await.exits(2).says("--dir");
    briefly(&cluster, "absent").run().await.exits(4).says("no agent is running");
    cluster.client.change_hosts("h2", HostChange::Revoke).await.unwrap();
    cluster.agents[1].process().wait_to_print("refuses this agent").await;
    briefly(&cluster, "h2").run().await.exits(4).says("no link");
    cluster.agents[1].kill();
    briefly(&cluster, "h2").run().await.exits(4).says("no agent is running");

    cluster.controllers[0].kill();
    cluster.agents[0].process().wait_to_print("lost the link").await;
    briefly(&cluster, "h1").run().await.exits(4).says("no link");
    let patient = on_host(&cluster, "h1").args(["a", "--patience", "45s"]).spawn();
    cluster.controllers[0].restart();
    patient.wait().await.exits(0);
    assert_eq!(cluster.events("a").await.len(), 1);
}

#[tokio::test]
async fn another_user_may_emit_only_through_the_group_that_the_operator_names() {
    if !is_root() {
        return skip("root");
    }
    let mut cluster = Cluster::start(1).await;
    let copy = cluster.sandbox.work("leasehand-agent");
    fs::copy(program("leasehand-agent"), &copy).unwrap();
    let dir = cluster.agent_dir("h1");
    let as_nobody = |cluster: &Cluster, groups: &str| {
        let setpriv = ["setpriv", "--reuid", NOBODY, "--regid", NOBODY, "--groups", groups];
        cluster.sandbox.program(&copy).args(["emit", "a", "--dir", &dir]).through(setpriv)
    };
    as_nobody(&cluster, "4242").run().await.exits(4).says("--emit-group");

    cluster.agents[0].stop().await.exits(0);
    cluster.agents[0].launch.clone().args(["--emit-group", "no-such-group"]).run().await.exits(1).says("no group");
    cluster.agents[0].launch = cluster.agents[0].launch.clone().args(["--emit-group", "4242"]);
    cluster.agents[0].restart();
    cluster.agents[0].process().wait_to_print("attached to").await;
    cluster.wait_for_host("h1", HostState::Online).await;
    as_nobody(&cluster, "4243").run().await.exits(4).says("--emit-group");
    as_nobody(&cluster, "4242").run().await.exits(0);
    assert_eq!(cluster.events("a").await.len(), 1);
    for entry in Path::new(&dir).read_dir().unwrap().flatten().filter(|entry| entry.file_name() != "emit.sock") {
        assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o077, 0, "{entry:?} is open to others");
    }
}

/// `leasehand-agent emit` for that host's agent.
pub fn on_host(cluster: &Cluster, host: &str) -> Launch {
    cluster.sandbox.agent(["emit", "--dir", &cluster.agent_dir(host)])
}

/// The path of one of our programs, for a job to run.
pub fn program(name: &str) -> String {
    let command = leasehand_tests::harness::Sandbox::create().agent([""; 0]).command();
    Path::new(command.get_program()).with_file_name(name).display().to_string()
}
