//! Followers that stop reading hold a bounded part of a controller's memory, and lose nothing.

use leasehand_client::{Step, Stream};
use leasehand_tests::harness::{Cluster, Transcript, in_time, procfs, unused_address, wait_for};

use super::counter;
use crate::noise;

/// Those whose responses stay open, and those after them whose connections do.
const KEPT: usize = 8;
const SHED: usize = 128;

#[tokio::test]
async fn stalled_followers_are_shed_and_resume_while_another_reads_on() {
    const STALLED: usize = KEPT + SHED + 4;
    let metrics = unused_address();
    // By default glibc keeps freed chunks for reuse, up to 120 MiB of them on a busy machine. With this it gives them
    // back, so that the peak is of what the controller holds: about 290 MiB.
    let builder = Cluster::builder().controller_env("MALLOC_MMAP_THRESHOLD_", "131072");
    let cluster = builder.controller_args(["--metrics", &metrics]).start().await;
    let bytes = noise(20_000_000);
    let run = cluster.execute("h1", Step::exec(["cat", &cluster.sandbox.write("input", &bytes)])).await.run().id;
    let pid = cluster.controllers[0].pid();
    let mut stalled = Vec::new();
    for _ in 0..STALLED {
        let (mut follower, mut transcript) =
            (cluster.connect(&cluster.addresses).await.follow(run), Transcript::default());
        transcript.add(in_time("a run's first event", follower.next()).await.unwrap().unwrap());
        stalled.push((follower, transcript));
    }
    assert!(cluster.transcript(run).await.bytes(Stream::Stdout) == bytes);
    wait_for("followers to be shed", async || {
        (counter(&metrics, "followers_shed_total").await >= (STALLED - KEPT) as u64).then_some(())
    })
    .await;
    let peak = procfs::peak_memory(pid).unwrap() >> 20;
    eprintln!("{STALLED} stalled followers: {peak} MiB");
    assert!(peak < 400, "the controller took {peak} MiB");

    // The first are kept, the last have lost their connections, and those between only their responses.
    for (index, (mut follower, mut transcript)) in stalled.into_iter().enumerate() {
        if [0, STALLED / 2, STALLED - 1].contains(&index) {
            transcript.read_to_end(&mut follower).await;
            assert!(transcript.bytes(Stream::Stdout) == bytes, "follower {index}");
        }
    }
}

#[tokio::test]
async fn a_follower_of_more_streams_than_it_has_memory_for_gets_them_all() {
    let cluster = Cluster::start(10).await;
    let bytes = noise(3_000_000);
    let input = cluster.sandbox.write("input", &bytes);
    let live = cluster.execute("all", Step::shell(format!("cat {input} >&2 & cat {input}; wait"))).await;
    let replayed = cluster.transcript(live.run().id).await;
    for transcript in [live, replayed] {
        assert!(Stream::ALL.iter().all(|stream| transcript.bytes(*stream) == bytes.repeat(10)));
    }
}
