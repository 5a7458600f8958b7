//! The SDK's promises about dropping, resuming and failing.

use std::net::TcpListener;
use std::time::Duration;

use futures::FutureExt;
use leasehand_client::{Client, Error, EventKind, JobState, RunFilter, RunState, Step, Stream, Workflow};
use leasehand_tests::harness::{Cluster, GATE, Transcript, in_time, unused_address};

use crate::noise;

async fn impatient(cluster: &Cluster) -> Client {
    let builder = Client::builder().profile(cluster.profile()).controllers(&cluster.addresses);
    builder.patience(Duration::from_secs(1)).connect().await.unwrap()
}

#[tokio::test]
async fn dropping_a_client_or_a_stream_disturbs_no_other_and_no_run() {
    let cluster = Cluster::start(1).await;
    let client = cluster.connect(&cluster.addresses).await;
    let step = cluster.shell(&format!("echo before; {GATE}; echo after"));
    let run = client.submit(Workflow::new("h1", step)).await.unwrap().run;
    let (mut kept, mut seen) = (client.follow(run), Transcript::default());
    seen.read_until(&mut kept, "before\n").await;
    for _ in 0..50 {
        let mut dropped = client.clone().follow(run);
        Transcript::default().read_until(&mut dropped, "before\n").await;
        assert!(client.clone().wait(run).now_or_never().is_none());
    }
    drop(client);
    cluster.open_gate();
    // A stream can move to another task, and outlive the client that made it.
    let seen = tokio::spawn(async move {
        seen.read_to_end(&mut kept).await;
        seen
    })
    .await
    .unwrap();
    assert_eq!((seen.run().state, seen.stdout().as_str()), (RunState::Succeeded, "before\nafter\n"));
}

#[tokio::test]
async fn a_follower_that_is_interrupted_at_every_turn_loses_nothing_across_a_restart() {
    let mut cluster = Cluster::start(2).await;
    let script = format!("seq 100000; {GATE}; seq 100001 200000");
    let mut follower = cluster.client.follow(cluster.submit("all", cluster.shell(&script)).await);
    let (mut seen, mut restarted) = (Transcript::default(), false);
    in_time("the run to end", async {
        loop {
            match follower.next().now_or_never() {
                Some(Some(update)) => seen.add(update.unwrap()),
                Some(None) => break,
                None => tokio::time::sleep(Duration::from_millis(1)).await,
            }
            if !restarted && !seen.stdout().is_empty() {
                cluster.controllers[0].restart();
                cluster.open_gate();
                restarted = true;
            }
        }
    })
    .await;
    assert!(seen.stdout().lines().eq((1..=200_000).chain(1..=200_000).map(|n| n.to_string())));
    assert_eq!(seen.events, cluster.transcript(seen.run().id).await.events);
}

#[tokio::test]
async fn a_stream_that_is_left_in_mid_dial_holds_up_no_call() {
    let mut cluster = Cluster::start(0).await;
    let mut left = cluster.client.events(0, "", true);
    cluster.token(&[]).await;
    left.next().await.unwrap().unwrap();
    cluster.controllers[0].kill();
    assert!(tokio::time::timeout(Duration::from_millis(100), left.next()).await.is_err());
    cluster.controllers[0].restart();
    cluster.token(&[]).await;
    assert_eq!(in_time("the second token", left.next()).await.unwrap().unwrap().kind, EventKind::TokenCreated);
}

#[tokio::test]
async fn output_and_events_resume_where_they_were() {
    let mut cluster = Cluster::start(1).await;
    let bytes = noise(12_000_000);
    let input = cluster.sandbox.write("input", &bytes);
    let attempt = cluster.execute("h1", Step::exec(["cat", &input])).await.job().attempts[0].id;
    let mut output = cluster.client.output(attempt, Stream::Stdout, 1000, false);
    let mut events = cluster.client.events(0, "run/*/finished", true);
    let mut read = output.next().await.unwrap().unwrap().data.to_vec();
    assert_eq!(events.next().await.unwrap().unwrap().run_id(), Some(attempt.run));
    cluster.controllers[0].restart();
    while let Some(chunk) = in_time("more output", output.next()).await {
        read.extend_from_slice(&chunk.unwrap().data);
    }
    assert!(read == bytes[1000..]);
    let next = cluster.submit("h1", Step::exec(["true"])).await;
    assert_eq!(in_time("the next event", events.next()).await.unwrap().unwrap().run_id(), Some(next));
}

#[tokio::test]
async fn a_controller_that_is_down_or_silent_is_passed_over() {
    let cluster = Cluster::start(1).await;
    let silent = TcpListener::bind(unused_address()).unwrap();
    let addresses = [unused_address(), silent.local_addr().unwrap().to_string(), cluster.addresses[0].clone()];
    let client = cluster.connect(&addresses).await;
    let work = async move { client.wait(client.submit(Workflow::new("h1", Step::exec(["true"]))).await?.run).await };
    assert_eq!(tokio::spawn(work).await.unwrap().unwrap().counts.get(JobState::Succeeded), 1);

    let refused =
        Client::builder().profile(cluster.profile()).controllers(&addresses[..2]).connect().await.unwrap_err();
    let names_both = |message: &str| addresses[..2].iter().all(|address| message.contains(address));
    assert!(matches!(&refused, Error::Unavailable(message) if names_both(message)), "{refused:?}");
}

#[tokio::test]
async fn an_error_says_whether_the_request_can_have_taken_effect() {
    let mut cluster = Cluster::start(1).await;
    let workflow = Workflow::new("h1", cluster.shell(GATE));
    let (client, watcher) = (impatient(&cluster).await, impatient(&cluster).await);
    let mut follower = watcher.follow_events(watcher.submit(workflow.clone()).await.unwrap().run);
    follower.next().await.unwrap().unwrap();

    cluster.controllers[0].freeze().await;
    let unanswered = client.submit(workflow.clone()).await;
    assert!(matches!(unanswered, Err(Error::InDoubt(_))), "{unanswered:?}");
    cluster.controllers[0].kill();
    let unsent = client.submit(workflow).await;
    assert!(matches!(unsent, Err(Error::Unavailable(_))), "{unsent:?}");
    let broken = loop {
        if let Err(error) = in_time("the stream to give up", follower.next()).await.unwrap() {
            break error;
        }
    };
    assert!(matches!(broken, Error::Disconnected(_)), "{broken:?}");
    assert!(follower.next().await.is_none());
}

#[tokio::test]
async fn refusals_have_types() {
    let cluster = Cluster::start(1).await;
    let client = &cluster.client;
    assert!(matches!(client.run("last").await, Err(Error::NotFound(_))));
    assert!(matches!(client.revoke_token("000000000000").await, Err(Error::NotFound(_))));
    assert!(matches!(client.cancel_matching(RunFilter::default(), false).await, Err(Error::Invalid(_))));
    assert!(matches!(client.content_from_file(cluster.sandbox.work("absent")).await, Err(Error::Io(_))));
    assert!(matches!(client.submit(Workflow::new("h1", Step::default())).await, Err(Error::Invalid(_))));
    let mut absent = client.follow("zzzzzzzzzzzz".parse().unwrap());
    assert!(matches!(absent.next().await, Some(Err(Error::NotFound(_)))));
    assert!(absent.next().await.is_none());
    let nowhere = Client::builder().profile(cluster.sandbox.work("absent")).connect().await;
    assert!(matches!(nowhere, Err(Error::Profile(_))));
}
