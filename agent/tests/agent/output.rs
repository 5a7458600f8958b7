//! How output reaches the controller, and what the limits do to it.

use std::time::Duration;

use leasehand_model::{AttemptId, Ending, Stream};

use crate::rig::{Rig, eventually, sequence, stdout};

#[tokio::test]
async fn both_streams_come_whole_through_a_spool_far_smaller_than_they_are() {
    let rig = Rig::attached(&["--spool-limit", "256KiB"]).await;
    let attempt = rig.start(rig.job("seq 400000 >&2 & seq 400000; wait")).await;
    let outcome = rig.outcome(attempt).await;
    for stream in [Stream::Stdout, Stream::Stderr] {
        let extent = outcome.extent(stream);
        assert!([&rig.stored(attempt, stream)[..], &extent.tail].concat() == sequence(400_000));
        assert_eq!((extent.size, extent.dropped, extent.unsent), (sequence(400_000).len() as u64, 0, false));
    }
    eventually("the spool to be freed", || rig.entry(attempt).read_dir().unwrap().count() <= 8).await;
}

#[tokio::test]
async fn output_past_the_cap_is_counted_and_its_end_is_kept() {
    let rig = Rig::attached(&[]).await;
    let all = sequence(100_000);
    let (head, tail) = (&all[..5000], &all[all.len() - 2048..]);
    let mut start = rig.job("seq 100000");
    start.max_output = 5000;
    let outcome = rig.run(start.clone()).await;
    assert_eq!((outcome.stdout.size, outcome.stdout.dropped), (all.len() as u64, all.len() as u64 - 5000 - 2048));
    assert!(outcome.stdout.tail == tail && rig.stored(start.attempt, Stream::Stdout) == head);

    // The record of a later attempt carries no output.
    start.attempt.number = 5;
    assert_eq!(stdout(&rig.run(start).await), "");
    let last = rig.gateway.state().chunks.pop().unwrap();
    assert!(last.data == tail && last.dropped == outcome.stdout.dropped && last.offset == 5000 + last.dropped);
}

#[tokio::test]
async fn a_job_that_a_full_spool_holds_back_still_times_out_and_its_output_follows() {
    let rig = Rig::attached(&["--spool-limit", "64KiB"]).await;
    rig.gateway.state().refuse_output = true;
    let mut start = rig.job("seq 1000000");
    start.timeout = Some(Duration::from_secs(2));
    let attempt = rig.start(start).await;
    let outcome = rig.outcome(attempt).await;
    assert_eq!((outcome.ending, outcome.stdout.unsent, outcome.stdout.dropped), (Ending::TimedOut, true, 0));
    assert!(outcome.stdout.size < 1 << 20);
    rig.settle(attempt).await;
    let answer = rig.read(attempt, 0, false).await;
    assert!(answer.data.len() as u64 == outcome.stdout.size && sequence(200_000).starts_with(&answer.data));

    rig.gateway.state().refuse_output = false;
    eventually("the entry to go", || !rig.entry(attempt).exists()).await;
    assert!(rig.stored(attempt, Stream::Stdout) == answer.data);
}

#[tokio::test]
async fn a_read_waits_for_its_byte_and_the_last_bytes_outlast_their_upload() {
    let rig = Rig::attached(&[]).await;
    assert!(rig.read(AttemptId::default(), 0, false).await.unknown);
    let attempt = rig.start(rig.job("printf password:; hold; printf ' thanks'")).await;
    rig.gateway.until("an upload", |state| state.chunks.first().map(drop)).await;
    assert_eq!(rig.read(attempt, 0, true).await.data, "password:");
    let (answer, ()) = tokio::join!(rig.read(attempt, 9, false), async {
        while rig.read(attempt, 0, false).await.stored < 9 {}
        rig.release();
    });
    assert_eq!((answer.offset, &answer.data[..]), (9, &b" thanks"[..]));
    assert_eq!(stdout(&rig.outcome(attempt).await), " thanks");
}
