//! Long loops, many files and large ones.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::time::Duration;

use futures::{StreamExt, stream};
use leasehand_client::{EventKind, HostState, JobState, RunState, Workflow};
use leasehand_tests::harness::{Cluster, procfs, wait_until};

use super::breaks::{BLOB, Dam};
use super::storage::{bytes_uploaded, stored};
use super::{changes, put, snapshot, source, step};
use crate::noise;

/// The inodes of a process's TCP sockets.
pub fn connections(pid: u32) -> BTreeSet<String> {
    let table = fs::read_to_string(format!("/proc/{pid}/net/tcp")).unwrap();
    let tcp: BTreeSet<_> = table.lines().filter_map(|line| line.split_whitespace().nth(9)).collect();
    let open = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().flat_map(|fd| fs::read_link(fd.path()));
    let inodes = open.filter_map(|link| Some(link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.to_owned()));
    inodes.filter(|inode| tcp.contains(inode.as_str())).collect()
}

#[tokio::test]
async fn an_empty_file_syncs_in_loops_with_no_failure_warning_new_connection_or_leak() {
    let cluster = Cluster::builder().lease(Duration::from_secs(60)).start().await;
    let agent = &cluster.agents[0];
    put(&cluster, "empty", "");
    let looped = async |items: usize, round: usize| {
        let dir = format!("dest/{items}-{round}");
        let mut step = step(&cluster, source(&cluster, "empty").await, &format!("{dir}/{{{{ item }}}}"));
        step.items = (0..items).map(|item| item.to_string()).collect();
        let mut workflow = Workflow::new("h1", step);
        workflow.templates = true;
        let ended = cluster.transcript(cluster.client.submit(workflow).await.unwrap().run).await;
        assert_eq!((ended.run().state, ended.stderr()), (RunState::Succeeded, String::new()));
        let finished = ended.events.iter().filter(|event| event.kind == EventKind::JobFinished);
        let jobs: Vec<_> = finished.flat_map(|event| &event.job).collect();
        assert!(jobs.iter().all(|job| job.state == JobState::Succeeded && job.changed() && job.reason.is_empty()));
        let files = snapshot(cluster.sandbox.work(&dir));
        assert_eq!([jobs.len(), files.len(), ended.stdout().lines().count()], [items; 3]);
        assert!(files.values().all(|(_, content)| content.is_empty()));
    };
    let journal = || fs::read_dir(format!("{}/journal", agent.dir)).unwrap().count();
    let unused = journal();
    let rest = async || wait_until("the agent to rest", || agent.descendants().is_empty() && journal() == unused).await;
    looped(1, 0).await;
    rest().await;
    let (sockets, descriptors) = (connections(agent.pid()), procfs::descriptors(agent.pid()));
    assert_eq!(sockets.len(), 2, "one connection is for control, and one for content");

    let short = (0..100).flat_map(|round| [(3, round), (9, round)]);
    let rounds = stream::iter([(1000, 0)].into_iter().chain(short));
    rounds.for_each_concurrent(3, |(items, round)| looped(items, round)).await;

    rest().await;
    assert_eq!(connections(agent.pid()), sockets);
    wait_until("the descriptors to be closed", || procfs::descriptors(agent.pid()) <= descriptors).await;
    assert_eq!(cluster.events("host/h1/online").await.len(), 1);
    assert_eq!(stored(&cluster).len(), 1);
    for log in [agent.process().stderr(), cluster.controllers[0].process().stderr()] {
        assert!(!log.contains("WARN") && !log.contains("ERROR") && !log.contains("will resume"), "{log}");
    }
}

#[tokio::test]
async fn ten_thousand_small_files_take_few_blobs_and_one_change_few_more() {
    let cluster = Cluster::start(1).await;
    for number in 0..10_000 {
        put(&cluster, format!("src/{}/{number}", number % 100), format!("{number:0100}"));
    }
    assert_eq!(changes(&cluster, "src", "dest", &[]).await.len(), 10_101);
    let blobs = stored(&cluster).len();
    assert!(blobs < 30, "{blobs}");
    assert_eq!(changes(&cluster, "src", "dest", &["--delete"]).await, [""; 0]);
    assert_eq!(stored(&cluster).len(), blobs);

    put(&cluster, "src/50/added", "added");
    assert!(bytes_uploaded(&cluster, "src").await < 500_000);
    assert!(stored(&cluster).len() <= blobs + 3);
    for name in ["0/0", "0/200", "99/9999"] {
        put(&cluster, format!("dest/{name}"), "edited");
    }
    assert_eq!(changes(&cluster, "src", "dest", &[]).await.len(), 4);
    assert!(snapshot(cluster.sandbox.work("dest")) == snapshot(cluster.sandbox.work("src")));
}

#[tokio::test]
async fn no_process_needs_memory_in_proportion_to_a_file() {
    let mut cluster = Cluster::start(1).await;
    let (mut file, mut blob) = (fs::File::create(cluster.sandbox.work("large")).unwrap(), noise(BLOB));
    for number in 0..25 {
        blob[0] = number;
        file.write_all(&blob).unwrap();
    }
    let assert_small = |who: &str, pid| {
        let peak = procfs::peak_memory(pid).unwrap();
        assert!(peak < 150 << 20, "the {who} has had {peak} bytes, for a file of 200 MiB");
    };
    cluster.agents[0].stop().await;
    cluster.wait_for_host("h1", HostState::Offline).await;
    let dest = format!("h1:{}", cluster.sandbox.work("copy"));
    let command = cluster.cli(["sync", "large", &dest, "--wait-online", "10m"]).spawn();
    command.wait_to_print("run ").await;
    assert_small("client", command.pid());
    let dam = Dam::new(&cluster, &blob).await;
    cluster.agents[0].restart();
    assert_small("job", dam.reached(&cluster, 24 * BLOB).await);
    assert_small("agent", cluster.agents[0].pid());
    assert_small("controller", cluster.controllers[0].pid());
    cluster.controllers[0].kill();
    dam.remove(&cluster);
    cluster.controllers[0].restart();
    command.wait().await.exits(0);
    cluster.sandbox.program("cmp").args(["large", "copy"]).run().await.exits(0);

    let fetch = cluster.cli(["fetch", &dest, "back"]).spawn();
    let mut peak = 0;
    wait_until("the fetch to end", || {
        peak = peak.max(procfs::peak_memory(fetch.pid()).unwrap_or(0));
        fetch.has_exited()
    })
    .await;
    fetch.wait().await.exits(0);
    assert!((1..150 << 20).contains(&peak), "the fetch has had {peak} bytes");
    cluster.sandbox.program("cmp").args(["large", "back/h1/copy"]).run().await.exits(0);
}
