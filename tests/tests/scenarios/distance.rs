//! Output and files over a long link: sent ahead, compressed, and without what the host has already.

use std::fs::{self, File};
use std::pin::pin;
use std::time::Duration;

use leasehand_client::{JobState, Outcome, Stream};
use leasehand_proto::v1::agents_client::AgentsClient;
use leasehand_proto::{Wire, v1};
use leasehand_tests::harness::{Cluster, GATE, in_time, wait_until};
use leasehand_transport::{Credentials, Trust};
use tonic::Code;

use crate::access::dial;
use crate::noise;
use crate::sync::{changes, put, snapshot};
use crate::upgrades::release::old_binaries;

const ROUND_TRIP: Duration = Duration::from_millis(60);

fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

#[tokio::test]
async fn both_streams_arrive_whole_and_compressed_whatever_their_sizes() {
    let mut cluster = Cluster::start(0).await;
    let link = cluster.add_far_host("h1", ROUND_TRIP).await;
    for (out, err) in [(2_000, 0), (2_000, 3), (3, 2_000), (2_000, 3_000), (400_000, 2_000), (3_000_000, 1_000_000)] {
        link.take_carried();
        let run = cluster.submit("h1", cluster.shell(&format!("seq {err} >&2 & seq {out}; wait; exit 4"))).await;
        cluster.client.wait(run).await.unwrap();
        let (carried, ended) = (link.take_carried(), cluster.transcript(run).await);
        assert!((ended.stdout(), ended.stderr()) == (numbers(out), numbers(err)), "{out} and {err}");
        assert_eq!((ended.job().exit_code(), ended.job().attempts.len()), (Some(4), 1));
        assert!(out < 400_000 || carried < ended.stdout().len() as u64 / 2, "{carried}");
    }
}

#[tokio::test]
async fn a_controller_that_dies_amid_chunks_sent_ahead_loses_none() {
    let mut cluster = Cluster::builder().hosts(0).lease(Duration::from_secs(60)).start().await;
    let (link, bytes) = (cluster.add_far_host("h1", ROUND_TRIP).await, noise(60_000_000));
    put(&cluster, "bytes", &bytes);
    let (run, mut carried) = (cluster.submit("h1", cluster.shell("cat bytes")).await, 0);
    wait_until("the window to widen", || {
        carried += link.take_carried();
        carried > 20_000_000
    })
    .await;
    cluster.controllers[0].restart();
    assert!(cluster.transcript(run).await.bytes(Stream::Stdout) == bytes);
}

#[tokio::test]
async fn a_chunk_waits_for_the_one_before_and_a_result_for_both_streams() {
    let cluster = Cluster::start(1).await;
    let run = cluster.submit("h1", cluster.shell(GATE)).await;
    let attempt = cluster.wait_for_job(run, "an attempt", |job| !job.attempts.is_empty()).await.attempts[0].id;
    let host = Credentials::load(cluster.agent_dir("h1").as_ref()).unwrap();
    let agents = AgentsClient::new(dial(&cluster, Trust::Mutual(&host)).await);
    let send = async |stream: Stream, offset, data: &'static str, request: v1::PipeOutputRequest| {
        let (attempt, stream) = (attempt.to_string(), stream.to_wire());
        let chunk = Some(v1::Chunk { attempt, stream, offset, data: data.into(), ..Default::default() });
        let answer = agents.clone().pipe_output(v1::PipeOutputRequest { chunk, ..request }).await;
        answer.map_or_else(|status| status.code(), |_| Code::Ok)
    };
    let bomb = v1::PipeOutputRequest { compressed: v1::Compressed::of(&vec![0; 3 << 20]), ..Default::default() };
    assert_eq!(send(Stream::Stdout, 0, "", bomb).await, Code::InvalidArgument);

    let mut outcome = Outcome { ran: true, exit_code: Some(9), ..Default::default() };
    (outcome.ending, outcome.stdout.size, outcome.stderr.size) = (leasehand_client::Ending::Exited, 6, 3);
    let last = |after, other_stored| v1::PipeOutputRequest {
        after,
        other_stored,
        outcome: outcome.clone().to_wire(),
        ..Default::default()
    };
    let mut second = pin!(send(Stream::Stdout, 3, "two", last(Some(3), 3)));
    assert!(tokio::time::timeout(Duration::from_millis(300), &mut second).await.is_err());
    assert!(fs::read_dir(format!("{}/blobs/output/{run}", cluster.controllers[0].dir)).is_err());
    assert_eq!(send(Stream::Stdout, 0, "one", Default::default()).await, Code::Ok);
    assert_eq!(in_time("the second chunk", second).await, Code::Ok);
    // A whole run has passed through the leader since.
    cluster.execute("h1", cluster.shell("true")).await;
    assert_eq!(cluster.client.run_with_jobs(run).await.unwrap().1[0].state, JobState::Running);

    assert_eq!(send(Stream::Stderr, 0, "err", last(None, 6)).await, Code::Ok);
    let ended = cluster.transcript(run).await;
    assert_eq!((ended.job().exit_code(), ended.stdout(), ended.stderr()), (Some(9), "onetwo".into(), "err".into()));
}

#[tokio::test]
async fn a_sync_sends_text_compressed_and_of_a_changed_file_only_what_is_new() {
    let mut cluster = Cluster::start(0).await;
    let (link, old) = (cluster.add_far_host("h1", Duration::ZERO).await, noise(20_000_000));
    let inserted = [&old[..7_000_000], &[1; 100], &old[7_000_000..]].concat();
    let text = numbers(1_000_000).into_bytes();
    for (content, most) in [(&old, 21_000_000), (&inserted, 400_000), (&text, 3_500_000), (&old, 21_000_000)] {
        put(&cluster, "file", content);
        link.take_carried();
        assert_eq!(changes(&cluster, "file", "copy", &[]).await.len(), 1);
        let carried = link.take_carried();
        assert!(fs::read(cluster.sandbox.work("copy")).unwrap() == *content && carried < most, "{carried} of {most}");
    }
}

#[tokio::test]
async fn files_that_swap_their_contents_or_change_in_mid_sync_come_out_right() {
    let cluster = Cluster::start(1).await;
    let mut contents = [noise(9_000_000), noise(9_000_001)];
    for options in [&[][..], &[], &["--in-place"]] {
        contents.reverse();
        put(&cluster, "src/a", &contents[0]);
        put(&cluster, "src/b", &contents[1]);
        changes(&cluster, "src", "dest", options).await;
        assert!(snapshot(cluster.sandbox.work("src")) == snapshot(cluster.sandbox.work("dest")), "{options:?}");
    }
    // Writing `a` in place now changes the old `b`, whose chunks the controller has been told of.
    let (a, b) = (cluster.sandbox.work("dest/a"), cluster.sandbox.work("dest/b"));
    fs::remove_file(&a).and_then(|()| fs::hard_link(&b, &a)).unwrap();
    contents[1].push(1);
    put(&cluster, "src/b", &contents[1]);
    changes(&cluster, "src", "dest", &["--in-place"]).await;
    assert!(fs::read(b).unwrap() == contents[1]);
}

#[tokio::test]
async fn an_unchanged_tree_is_not_read_and_a_change_that_keeps_its_size_and_time_is_seen() {
    let cluster = Cluster::start(1).await;
    let sizes = [900, 100_000, 9_000_000];
    for number in 0..12 {
        put(&cluster, format!("src/{number}"), noise(sizes[number % 3] + number));
    }
    let (agent, place) = (&cluster.agents[0], format!("h1:{}", cluster.sandbox.work("dest")));
    let read = |io: &str| io.split("rchar: ").nth(1).unwrap().lines().next().unwrap().parse::<u64>().unwrap();
    // A process's count takes in those of the children that it has reaped.
    let by_host = async || {
        wait_until("the agent to rest", || agent.descendants().is_empty()).await;
        read(&fs::read_to_string(format!("/proc/{}/io", agent.pid())).unwrap())
    };
    let has_read_the_tree = async |options: &[&str]| {
        let sync = cluster.cli(["sync", "src", &place]).args(options).through([
            "sh",
            "-c",
            r#""$@" && cat /proc/$$/io"#,
            "sh",
        ]);
        let (before, said) = (by_host().await, sync.run().await.exits(0).stdout);
        [read(&said), by_host().await - before].map(|bytes| bytes > 8_000_000)
    };
    for _ in 0..2 {
        has_read_the_tree(&[]).await;
    }
    assert_eq!(has_read_the_tree(&[]).await, [false, false]);
    assert_eq!(has_read_the_tree(&["--checksum"]).await, [true, true]);

    for name in ["src/0", "src/1", "src/2", "dest/3", "dest/4", "dest/5"] {
        let path = cluster.sandbox.work(name);
        let (mut bytes, modified) = (fs::read(&path).unwrap(), fs::metadata(&path).unwrap().modified().unwrap());
        bytes[500] ^= 1;
        fs::write(&path, bytes).and_then(|()| File::open(&path)?.set_modified(modified)).unwrap();
    }
    assert_eq!(changes(&cluster, "src", "dest", &[]).await.len(), 6);
    assert!(snapshot(cluster.sandbox.work("src")) == snapshot(cluster.sandbox.work("dest")));
}

#[tokio::test]
async fn logs_of_many_jobs_keeps_their_order_among_large_and_small_ones() {
    let cluster = Cluster::start(1).await;
    let lasts = [2_000, 3, 300_000, 0, 5_000].repeat(3);
    let steps = String::from_iter(lasts.iter().map(|last| format!("{{run: [seq, '{last}']}}, ")));
    let file = cluster.sandbox.write("steps.yaml", format!("{{hosts: h1, steps: [{steps}]}}"));
    cluster.cli(["apply", &file]).run().await.exits(0);
    let printed = cluster.cli(["logs", "last"]).run().await.exits(0).stdout;
    let expected = String::from_iter(lasts.into_iter().map(numbers));
    assert!(printed.lines().map(|line| line.rsplit(' ').next().unwrap()).eq(expected.lines()));
}

#[tokio::test]
async fn the_last_release_moves_output_and_files_with_this_one_at_either_end() {
    let Some(old) = old_binaries() else { return };
    let mut with_old_controller = Cluster::builder().binaries(&old).hosts(0).start().await;
    with_old_controller.add_host("h1", &[]).await;
    let mut with_old_agent = Cluster::start(0).await;
    let launch = with_old_agent.agent("h1", &with_old_agent.token(&[]).await).installed_in(&old);
    with_old_agent.start_agent("h1", launch).await;
    for cluster in [with_old_controller, with_old_agent] {
        for last in [1_000_000, 1_100_000] {
            put(&cluster, "file", numbers(last));
            changes(&cluster, "file", "copy", &[]).await;
            assert!(cluster.execute("h1", cluster.shell("cat copy")).await.stdout() == numbers(last));
        }
    }
}
