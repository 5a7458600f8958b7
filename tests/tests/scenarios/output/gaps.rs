//! What is stored is served, what is damaged or deleted is not, and every gap is marked.

use std::fs;
use std::time::Duration;

use leasehand_client::{Error, JobState, RunId, Step, Stream};
use leasehand_tests::harness::{Cluster, GATE, Transcript, procfs, wait_for, wait_until};

use super::{emit, stored_chunks};
use crate::noise;
use crate::upgrades::release::old_binaries;

#[tokio::test]
async fn a_follower_misses_nothing_that_a_restarted_agent_uploads_again() {
    let mut cluster = Cluster::builder().lease(Duration::from_secs(60)).start().await;
    let script = format!("seq 1 3000; until [ -e second ]; do sleep 0.05; done; seq 3001 6000; {GATE}; seq 6001 12000");
    let lines = |count: u32| (1..=count).map(|n| format!("{n}\n")).collect::<String>();
    let run = cluster.submit("h1", cluster.shell(&script)).await;
    wait_until_stored(&cluster, run, lines(3000).len()).await;
    cluster.sandbox.write("second", "");
    wait_until_stored(&cluster, run, lines(6000).len()).await;
    // The follower has listed both chunks. The next agent uploads from the start, under a name between those two.
    let (mut follower, mut transcript) = (cluster.client.follow(run), Transcript::default());
    transcript.read_until(&mut follower, "\n6000\n").await;
    cluster.agents[0].stop().await;
    cluster.open_gate();
    wait_until("the job to end", || cluster.agents[0].descendants().into_iter().all(|pid| !procfs::is_alive(pid)))
        .await;
    cluster.agents[0].restart();
    transcript.read_to_end(&mut follower).await;
    assert_eq!((transcript.dropped, transcript.stdout().lines().count()), (0, 12_000));
    assert!(transcript.stdout() == lines(12_000));
}

#[tokio::test]
async fn stored_output_is_served_though_a_crash_took_the_hosts_own_copy() {
    let mut cluster = Cluster::builder().lease(Duration::from_secs(60)).start().await;
    let run = cluster.submit("h1", Step::shell("echo stored; exec sleep 600")).await;
    wait_until_stored(&cluster, run, "stored\n".len()).await;
    cluster.agents[0].power_off();
    let spool = [&cluster.agent_dir("h1"), "-name", "stdout.*", "-print", "-delete"];
    cluster.sandbox.program("find").args(spool).run().await.exits(0).stdout.find("stdout.0").unwrap();
    cluster.reboot(0);
    let job = cluster.wait_for_job(run, "the host's report", |job| job.attempts[0].late_result.is_some()).await;
    assert_eq!(job.attempts[0].late_result.as_ref().unwrap().stdout.size, 0);
    assert_eq!(cluster.transcript(run).await.stdout(), "stored\n");
    assert_eq!(cluster.cli(["logs", "last"]).run().await.exits(0).stdout, "stored\n");
}

#[tokio::test]
async fn output_is_followed_though_the_event_of_its_start_is_past_retention() {
    let builder = Cluster::builder().lease(Duration::from_secs(60)).controller_args(["--retain", "1s"]);
    let mut cluster = builder.start().await;
    let run = cluster.submit("h1", cluster.shell(&format!("echo early; {GATE}; echo late"))).await;
    wait_until_stored(&cluster, run, "early\n".len()).await;
    let started = cluster.events("job/*/h1/started").await[0].seq;
    // The newest thousand stay in the store, and a restart clears those in memory.
    emit(&cluster, 1_100).await;
    cluster.controllers[0].restart();
    wait_for("the start to expire", async || {
        cluster.client.events(0, "", false).next().await?.ok().filter(|first| first.seq > started)
    })
    .await;
    cluster.controllers[0].launch = cluster.controllers[0].launch.clone().without("--retain");
    cluster.controllers[0].restart();
    cluster.open_gate();
    assert_eq!(cluster.transcript(run).await.stdout(), "early\nlate\n");
}

#[tokio::test]
async fn a_damaged_chunk_is_marked_and_those_around_it_are_served() {
    let cluster = Cluster::builder().agent_args(["--spool-limit", "128KiB"]).start().await;
    let bytes = noise(600_000);
    let run = cluster.execute("h1", Step::exec(["cat", &cluster.sandbox.write("input", &bytes)])).await.run().id;
    let (span, path) = stored_chunks(&cluster, run).remove(1);
    let whole = fs::read(&path).unwrap();
    let mut altered = whole.clone();
    altered[whole.len() / 2] ^= 1;
    let (short, long) = (whole[..whole.len() - 1].to_vec(), [&whole[..], b"x"].concat());
    let around = [&bytes[..span.start], &bytes[span.end..]].concat();
    let assert_marked = async || {
        let transcript = cluster.transcript(run).await;
        assert_eq!(transcript.dropped, span.len() as u64);
        assert!(transcript.bytes(Stream::Stdout) == around);
        let mark = format!("dropped after byte {}: it is damaged in the blob store", span.start);
        assert!(cluster.cli(["logs", "last"]).run().await.exits(0).says(&mark).bytes == around);
    };
    for damaged in [&altered, &short, &long, &Vec::new()] {
        fs::write(&path, damaged).unwrap();
        assert_marked().await;
    }

    // The first release wrote no checksum into the name.
    let (unchecked, _) = path.rsplit_once('-').unwrap();
    fs::remove_file(&path).unwrap();
    fs::write(unchecked, &short).unwrap();
    assert_marked().await;
    fs::write(unchecked, &whole).unwrap();
    assert!(cluster.transcript(run).await.bytes(Stream::Stdout) == bytes);
}

#[tokio::test]
async fn an_admin_deletes_a_runs_output_and_readers_find_it_marked() {
    let cluster = Cluster::start(2).await;
    let spared = cluster.execute("h1", Step::shell("head -c 100000 /dev/zero")).await.run().id;
    let run = cluster.execute("all", Step::shell("head -c 5000000 /dev/zero")).await.run().id;
    let (id, operator) = (run.to_string(), cluster.sandbox.path("operator"));
    cluster.cli(["user", "add", "olga", "--role", "operator", "--out", &operator]).run().await.exits(0);
    cluster.cli(["--profile", &operator, "output", "delete", &id]).run().await.exits(4).says("needs admin");
    let unknown = cluster.client.delete_output(&RunId::new(999, 1).to_string()).await;
    assert!(matches!(unknown, Err(Error::NotFound(_))), "{unknown:?}");

    let stored: usize = stored_chunks(&cluster, run).iter().map(|(span, _)| span.len()).sum();
    let deleted = cluster.cli(["output", "delete", &id, "--json"]).run().await.exits(0).json();
    assert_eq!(deleted, serde_json::json!({"id": id, "deleted_bytes": stored}));
    assert_eq!(stored_chunks(&cluster, run), []);
    let transcript = cluster.transcript(run).await;
    assert_eq!((transcript.dropped, transcript.stdout().len()), (stored as u64, 10_000_000 - stored));
    assert!(transcript.stdout().len() <= 2 * 2048 && transcript.job().state == JobState::Succeeded);
    let pieces = cluster.cli(["logs", &id, "--host", "h1", "--json"]).run().await.exits(0).json();
    assert_eq!(pieces[0]["cause"], "it was deleted");
    assert_eq!(cluster.transcript(spared).await.stdout().len(), 100_000);

    let trail = cluster.cli(["audit", "--json"]).run().await.exits(0).json();
    let entry = trail.as_array().unwrap().last().unwrap();
    assert_eq!([&entry["action"], &entry["user"], &entry["where"]], ["output_deleted", "admin", &format!("run {id}")]);
    assert_eq!(cluster.client.delete_output(&id).await.unwrap().bytes, 0);
}

#[tokio::test]
async fn deleted_output_is_marked_for_a_live_attempt_and_for_a_lost_one() {
    let mut cluster = Cluster::builder().lease(Duration::from_secs(3)).start().await;
    let run = cluster.submit("h1", Step::shell("echo stored; exec sleep 600")).await;
    wait_until_stored(&cluster, run, "stored\n".len()).await;
    cluster.cli(["output", "delete", "last"]).run().await.exits(0);
    let mark = "7B of stdout dropped after byte 0: it was deleted";
    // The host serves its own copy until it has heard that the chunk is stored.
    let logs = async || Some(cluster.cli(["logs", "last"]).run().await.exits(0)).filter(|logs| logs.stdout.is_empty());
    wait_for("the output to be gone", logs).await.says(mark);
    cluster.agents[0].power_off();
    cluster.cli(["attach", "last"]).run().await.exits(3).says(mark);
}

#[tokio::test]
async fn the_first_release_and_this_one_read_what_the_other_stored() {
    let Some(old) = old_binaries() else { return };
    let mut cluster = Cluster::builder().lease(Duration::from_secs(60)).start().await;
    let bytes = noise(5_000_000);
    let step = Step::exec(["cat", &cluster.sandbox.write("input", &bytes)]);
    let by_new = cluster.execute("h1", step.clone()).await.run().id;
    let deleted = cluster.execute("h1", step.clone()).await.run().id;
    let gone = cluster.client.delete_output("last").await.unwrap().bytes;

    let new = cluster.controllers[0].launch.clone();
    cluster.controllers[0].launch = new.clone().installed_in(&old);
    cluster.controllers[0].restart();
    assert!(cluster.transcript(by_new).await.bytes(Stream::Stdout) == bytes);
    assert_eq!(cluster.transcript(deleted).await.dropped, gone);
    assert_eq!(cluster.events("audit/*/output_deleted").await.len(), 1);
    let by_old = cluster.execute("h1", step).await.run().id;

    cluster.controllers[0].launch = new;
    cluster.controllers[0].restart();
    assert!(cluster.transcript(by_old).await.bytes(Stream::Stdout) == bytes);
}

/// Waits until a stream is stored up to this offset.
async fn wait_until_stored(cluster: &Cluster, run: RunId, bytes: usize) {
    wait_until("output to be stored", || stored_chunks(cluster, run).iter().any(|(span, _)| span.end >= bytes)).await;
}
