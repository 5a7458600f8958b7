//! An agent can be upgraded by its own job, and builds that cannot work together say so.
//!
//! The modules hold this build to what earlier releases stored and promised, and run it beside their binaries.

mod fixtures;
mod format_two;
mod frozen;
mod protos;
pub mod release;
mod requests;
mod rolling;
mod specimen;
mod wedged;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use futures::{StreamExt, stream};
use leasehand_client::{JobState, Step};
use leasehand_controller::layout;
use leasehand_controller::store::{Op, Store};
use leasehand_model::ControllerId;
use leasehand_proto::v1::agents_client::AgentsClient;
use leasehand_proto::{PROTOCOL, v1};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::{Cluster, GATE, in_time, wait_for, wait_until};
use leasehand_transport::Trust;
use prost::Message;
use tonic::Code;

use crate::access::{dial, new_host};

/// The top of the repository.
const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The directories in `tests/fixtures`, one for each public release.
fn recorded_releases() -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("{ROOT}/tests/fixtures")).unwrap().map(|entry| entry.unwrap().path());
    let releases = Vec::from_iter(entries.filter(|path| path.is_dir()));
    assert!(!releases.is_empty(), "tests/fixtures has no release");
    releases
}

/// The directory in which `scripts/refresh` wants a new release's promises, if it is what runs these tests.
fn recording_in() -> Option<String> {
    let dir = std::env::var("LEASEHAND_RECORD_IN").ok()?;
    fs::create_dir_all(&dir).unwrap();
    Some(dir)
}

#[tokio::test]
async fn a_job_replaces_and_restarts_its_own_agent_and_still_reports() {
    const SERVICE_MANAGER: &str = r#"cp "$1" agent; shift; while :; do ./agent "$@" & echo $! > pid; wait $!; done"#;
    let mut cluster = Cluster::builder().hosts(0).lease(Duration::from_secs(30)).start().await;
    let agent = cluster.agent("h1", &cluster.token(&[]).await).through(["sh", "-c", SERVICE_MANAGER, "sh"]);
    cluster.start_agent("h1", agent).await;
    let old = cluster.sandbox.pid_in("pid").await;
    // The new release is a script, so a supervisor that was started from it would show in `starts`.
    cluster.sandbox.write("release", "#!/bin/sh\necho start >> starts\nexec ./agent.real \"$@\"\n");
    let upgrade = format!(
        "echo before; cp agent agent.real; chmod +x release; mv release agent; echo $$ > replaced; {GATE}
         kill {old}; until [ -e starts ]; do sleep 0.05; done; echo after; exit 7"
    );
    let run = cluster.submit("h1", cluster.shell(&upgrade)).await;
    cluster.sandbox.pid_in("replaced").await;

    assert!(fs::read_link(format!("/proc/{old}/exe")).unwrap().to_str().unwrap().ends_with("(deleted)"));
    assert_eq!(cluster.execute("h1", Step::shell("echo meanwhile")).await.stdout(), "meanwhile\n");
    assert_eq!(cluster.sandbox.read("starts"), "");

    cluster.open_gate();
    let ended = cluster.transcript(run).await;
    assert_eq!((ended.job().state, ended.job().exit_code()), (JobState::Failed, Some(7)));
    assert_eq!((ended.stdout().as_str(), ended.job().attempts.len()), ("before\nafter\n", 1));
    let new = cluster.sandbox.pid_in("pid").await;
    assert!(fs::read_link(format!("/proc/{new}/exe")).unwrap().ends_with("agent.real"));
    assert_eq!(cluster.execute("h1", Step::shell("echo later")).await.stdout(), "later\n");
    assert_eq!(cluster.sandbox.read("starts"), "start\n");
}

#[tokio::test]
async fn an_agent_gets_the_newest_common_protocol_or_is_told_what_to_upgrade() {
    let cluster = Cluster::start(0).await;
    let host = new_host(&cluster, "other").await;
    let mut agents = AgentsClient::new(dial(&cluster, Trust::Mutual(&host)).await);
    let attach = |oldest_protocol, protocol| {
        let instance = Some(v1::Instance { boot: "boot".into(), directory: "directory".into() });
        let hello = Some(v1::Hello { instance, number: 1, slots: 1, ..Default::default() });
        let attach = v1::Attach { protocol, oldest_protocol, version: "9.8.7".into(), hello, ..Default::default() };
        stream::iter([v1::AgentMessage { body: Some(v1::agent_message::Body::Attach(attach)) }])
            .chain(stream::pending())
    };
    for (oldest, newest, remedy) in
        [(PROTOCOL + 1, PROTOCOL + 2, "upgrade the controller"), (0, 0, "upgrade the agent")]
    {
        let refusal = agents.link(attach(oldest, newest)).await.unwrap_err();
        assert_eq!(refusal.code(), Code::PermissionDenied);
        assert!(refusal.message().contains("(release 9.8.7)") && refusal.message().contains(remedy), "{refusal:?}");
    }
    wait_for("the mismatch in the audit trail", async || {
        cluster.cli(["audit", "--denied"]).run().await.stdout.contains("upgrade the agent").then_some(())
    })
    .await;

    let mut link = agents.link(attach(PROTOCOL, PROTOCOL + 1)).await.unwrap().into_inner();
    let answer = in_time("the attach", link.message()).await.unwrap().unwrap().body;
    assert!(matches!(&answer, Some(v1::gateway_message::Body::Attached(it)) if it.protocol == PROTOCOL), "{answer:?}");
}

#[tokio::test]
async fn a_controller_joins_only_those_with_which_it_shares_a_protocol() {
    let etcd = EtcdCluster::start(1).await;
    let store = etcd.store(&[0]).await;
    let mut cluster = Cluster::builder().hosts(0).etcd(etcd.endpoints(), 1).start().await;
    cluster.controllers[0].stop().await.exits(0);
    let address = leasehand_tests::harness::unused_address();
    let register = async |oldest_protocol| {
        let (address, version, protocol) = (address.clone(), "9.8.7".into(), PROTOCOL + 1);
        let other =
            v1::Registration { id: 7, address, version, protocol, oldest_protocol, ttl_ms: 3000, ..Default::default() };
        let put =
            Op::Put { key: layout::registration(ControllerId(7)), value: other.encode_to_vec().into(), lease: None };
        let _ = store.commit(Vec::new(), vec![put]).await.unwrap();
    };

    register(PROTOCOL + 1).await;
    let refused = cluster.controllers[0].launch.run().await;
    assert!(!refused.status.success());
    refused.says(&format!(
        "the one at {address} speaks protocol {} (release 9.8.7); upgrade this controller",
        PROTOCOL + 1
    ));

    register(PROTOCOL).await;
    cluster.controllers[0].restart();
    wait_until("it to register", || cluster.controllers[0].process().stderr().contains("registered")).await;
    assert_eq!(cluster.leader().await, 0);
}
