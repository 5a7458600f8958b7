//! Output arrives exactly, in bounded memory, and whatever is cut is marked.

mod full_disk;
mod gaps;
mod helpers;
mod log_cost;
mod stalls;

use std::fs;
use std::io::Read;
use std::ops::Range;
use std::time::Duration;

use futures::{StreamExt, stream};
use leasehand_client::{HostState, JobState, RunId, Step, Stream};
use leasehand_tests::harness::{Cluster, Process, is_root, procfs, skip, wait_for};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::noise;

const MEMORY_LIMIT: u64 = 100 << 20;

#[tokio::test]
async fn any_bytes_come_through_exactly() {
    let cluster = Cluster::start(1).await;
    // The sizes lie on both sides of what rides in a record, what rides in a request, and one stored piece.
    for size in [0, 1, 2048, 2049, 16_384, 16_385, (2 << 20) + 1, 5_000_000] {
        let bytes = noise(size);
        let input = cluster.sandbox.write("input", &bytes);
        let script = format!("cat; cat {input} >&2");
        let run = cluster.cli(["run", "h1", "--detach", "--stdin", &input, "--shell", &script]).run().await.exits(0);
        let run = run.stdout.trim();
        assert!(cluster.cli(["logs", run, "--follow"]).run().await.exits(0).bytes == bytes, "stdout of {size}");
        let ended = cluster.transcript(run.parse().unwrap()).await;
        assert!(ended.bytes(Stream::Stdout) == bytes && ended.bytes(Stream::Stderr) == bytes, "{size} bytes");
        assert!(cluster.cli(["logs", run, "--stderr"]).run().await.exits(0).bytes == bytes, "stderr of {size}");
    }
}

#[tokio::test]
async fn standard_input_can_come_from_a_pipe() {
    let cluster = Cluster::start(2).await;
    let bytes = noise(700_000);
    let mut run = cluster.cli(["run", "all", "--detach", "--stdin", "/dev/stdin", "--", "cat"]).spawn();
    run.send(&bytes);
    run.close_stdin();
    let id = run.wait().await.exits(0).stdout.trim().parse().unwrap();
    assert!(cluster.transcript(id).await.bytes(Stream::Stdout) == bytes.repeat(2));
}

#[tokio::test]
async fn a_gibibyte_of_output_takes_little_memory_and_delays_no_heartbeat() {
    const LINE: u64 = 4096;
    const SIZE: u64 = 1 << 30;
    // Otherwise glibc keeps freed chunks for each thread that has had some, and the peak depends on the scheduler.
    let builder = Cluster::builder().controller_env("MALLOC_MMAP_THRESHOLD_", "131072");
    let cluster = builder.lease(Duration::from_secs(3)).start().await;
    let script = format!("yes {} | head -c {SIZE}; exit 7", "x".repeat(LINE as usize - 1));
    let mut run = cluster.cli(["run", "h1", "--shell", &script]).spawn_piped();
    let (printed, run_peak) = drain(&mut run).await;
    run.wait().await.exits(1);
    let (_, jobs) = cluster.client.run_with_jobs("last").await.unwrap();
    assert_eq!((jobs[0].state, jobs[0].exit_code()), (JobState::Failed, Some(7)));
    assert_eq!(printed, SIZE + SIZE / LINE * "h1: ".len() as u64);
    let mut logs = cluster.cli(["logs", "last"]).spawn_piped();
    let (stored, logs_peak) = drain(&mut logs).await;
    logs.wait().await.exits(0);
    assert_eq!(stored, SIZE);

    let daemons =
        [&cluster.agents[0], &cluster.controllers[0]].map(|daemon| procfs::peak_memory(daemon.pid()).unwrap());
    for (who, peak) in [("run", run_peak), ("logs", logs_peak), ("agent", daemons[0]), ("controller", daemons[1])] {
        eprintln!("{who}: {} MiB", peak >> 20);
        assert!((1..MEMORY_LIMIT).contains(&peak), "{who} took {} MiB", peak >> 20);
    }
    assert_eq!(cluster.events("host/h1/offline").await, []);
}

/// Reads a process's output to its end, and returns its length and the process's peak memory.
async fn drain(process: &mut Process) -> (u64, u64) {
    let (mut pipe, pid) = (process.take_stdout(), process.pid());
    let read = move || {
        let (mut total, mut peak, mut buffer) = (0, 0, vec![0; 1 << 16]);
        loop {
            let length = pipe.read(&mut buffer).unwrap() as u64;
            if total >> 22 != (total + length) >> 22 {
                peak = procfs::peak_memory(pid).unwrap_or(peak);
            }
            if length == 0 {
                return (total, peak);
            }
            total += length;
        }
    };
    let drained = tokio::time::timeout(Duration::from_secs(300), tokio::task::spawn_blocking(read)).await;
    drained.expect("the output ends").unwrap()
}

#[tokio::test]
async fn output_past_the_cap_is_cut_and_marked_and_the_exit_code_is_true() {
    let cluster = Cluster::start(1).await;
    let script = "seq 300000; exit 7";
    let ran = cluster.cli(["run", "h1", "--max-output", "64KiB", "--shell", script]).run().await;
    assert!(ran.exits(1).says("dropped").stdout.starts_with("h1: 1\nh1: 2\n"));
    let shown = cluster.cli(["show", "last", "--json"]).run().await.exits(0).json();
    assert!(shown["jobs"][0]["exit_code"] == 7 && shown["jobs"][0]["stdout_truncated"] == true);
    cluster.cli(["logs", "last"]).run().await.exits(0).says("dropped");

    let ended = cluster.transcript(shown["id"].as_str().unwrap().parse().unwrap()).await;
    let kept = ended.stdout().len() as u64;
    let written: u64 = (1..=300_000u32).map(|n| u64::from(n.ilog10()) + 2).sum();
    assert!((64 << 10..70 << 10).contains(&kept), "{kept} bytes were kept");
    assert_eq!(kept + ended.dropped, written);
}

#[tokio::test]
async fn a_small_spool_slows_a_job_and_drops_nothing() {
    let cluster = Cluster::builder().agent_args(["--spool-limit", "128KiB"]).start().await;
    let bytes = noise(6_000_000);
    let ended = cluster.execute("h1", Step::exec(["cat", &cluster.sandbox.write("input", &bytes)])).await;
    assert!(ended.bytes(Stream::Stdout) == bytes, "{} bytes were dropped", ended.dropped);
}

#[tokio::test]
async fn a_reader_that_stalls_holds_up_neither_the_job_nor_another_reader() {
    let cluster = Cluster::start(1).await;
    let run = cluster.submit("h1", Step::shell("head -c 30000000 /dev/zero")).await;
    let mut stalled = cluster.cli(["logs", &run.to_string(), "--follow"]).spawn_piped();
    assert_eq!(cluster.transcript(run).await.bytes(Stream::Stdout).len(), 30_000_000);
    assert_eq!(drain(&mut stalled).await.0, 30_000_000);
}

#[tokio::test]
async fn a_host_with_a_full_disk_stays_online_and_can_free_it() {
    let mut cluster = Cluster::builder().hosts(0).lease(Duration::from_secs(2)).start().await;
    // The disk exists only in the agent's own mount namespace, and goes with it.
    let disk = cluster.agent_dir("h1");
    let mount = r#"mkdir -p "$0" && mount -t tmpfs -o size=8m,mode=755 tmpfs "$0" && exec "$@""#;
    let on_small_disk = ["unshare", if is_root() { "-m" } else { "-rm" }, "sh", "-c", mount, &disk];
    if !cluster.sandbox.program("true").through(on_small_disk).run().await.status.success() {
        return skip("root, or user namespaces, to mount a tmpfs");
    }
    let agent = cluster.agent("h1", &cluster.token(&[]).await).through(on_small_disk).env("TMPDIR", &disk);
    cluster.start_agent("h1", agent).await;

    let fill = cluster.execute("h1", Step::shell(format!("cat /dev/zero > {disk}/filler; exit 7"))).await;
    assert_eq!(fill.job().exit_code(), Some(7), "{:?}", fill.job());
    // Whatever that job's own files freed is taken too.
    let outside = format!("cat /dev/zero >> /proc/{}/root{disk}/filler", cluster.agents[0].pid());
    cluster.sandbox.program("sh").args(["-c", &outside]).run().await.exits(1).says("No space left");

    let look = cluster.cli(["run", "h1", "--", "ls", &format!("{disk}/filler")]).run().await.exits(0);
    assert_eq!(look.stdout, format!("h1: {disk}/filler\n"));
    let chatty = cluster.execute("h1", Step::shell("head -c 3000000 /dev/zero")).await;
    assert_eq!(chatty.job().state, JobState::Succeeded);
    assert_eq!(chatty.bytes(Stream::Stdout).len() as u64 + chatty.dropped, 3_000_000);
    cluster.cli(["run", "h1", "--", "rm", &format!("{disk}/filler")]).run().await.exits(0);
    let after = cluster.execute("h1", Step::shell(format!("head -c 3000000 /dev/zero | tee {disk}/room"))).await;
    assert_eq!((after.job().state, after.bytes(Stream::Stdout).len()), (JobState::Succeeded, 3_000_000));
    assert_eq!(cluster.client.hosts("h1").await.unwrap()[0].state, HostState::Online);
    assert_eq!(cluster.events("host/h1/offline").await, []);
}

#[tokio::test]
async fn output_of_a_lost_attempt_that_cannot_be_read_is_marked() {
    let mut cluster = Cluster::builder().lease(Duration::from_secs(2)).start().await;
    let run = cluster.submit("h1", Step::shell("echo stored; exec sleep 600")).await;
    let output = format!("{}/blobs/output", cluster.controllers[0].dir);
    wait_for("a stored chunk", async || {
        cluster.sandbox.program("grep").args(["-rq", "stored", &output]).run().await.status.success().then_some(())
    })
    .await;
    cluster.agents[0].power_off();
    cluster.wait_for_job(run, "the loss", |job| job.state == JobState::Lost).await;
    let attach = cluster.cli(["attach", &run.to_string()]);
    assert_eq!(attach.run().await.exits(3).stdout, "h1: stored\n");
    // A link to itself fails every read, even root's.
    std::fs::remove_dir_all(&output).unwrap();
    std::os::unix::fs::symlink("output", &output).unwrap();
    attach.run().await.exits(3).says("stdout after byte 0 could not be read");
}

/// The bytes and the path of each chunk that a single controller has stored for a run, in order.
fn stored_chunks(cluster: &Cluster, run: RunId) -> Vec<(Range<usize>, String)> {
    let streams = fs::read_dir(format!("{}/blobs/output/{run}", cluster.controllers[0].dir)).into_iter().flatten();
    let files = streams.flat_map(|stream| fs::read_dir(stream.unwrap().path()).unwrap());
    let chunk = |file: fs::DirEntry| {
        // Neither a tombstone's name nor a draft's is all numbers.
        let name = file.file_name().into_string().unwrap();
        let numbers: Vec<_> =
            name.split('-').map(|part| usize::from_str_radix(part, 16).ok()).collect::<Option<_>>()?;
        Some((numbers[0]..numbers[0] + numbers[1], file.path().to_str()?.to_owned()))
    };
    let mut chunks: Vec<_> = files.flatten().filter_map(chunk).collect();
    chunks.sort_by(|one, other| one.1.cmp(&other.1));
    chunks
}

/// Lengthens the log.
async fn emit(cluster: &Cluster, count: usize) {
    let emit = async |_| _ = cluster.client.emit("filler").await.unwrap();
    stream::iter(0..count).for_each_concurrent(100, emit).await;
}

/// The value of one of the metrics that are served at this address.
async fn counter(address: &str, name: &str) -> u64 {
    // A page is served again for half a second, and would lack what has just happened.
    tokio::time::sleep(Duration::from_millis(500)).await;
    let (mut connection, mut page) = (TcpStream::connect(address).await.unwrap(), String::new());
    connection.write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n").await.unwrap();
    connection.read_to_string(&mut page).await.unwrap();
    let value = page.lines().find_map(|line| line.strip_prefix(&format!("leasehand_{name} ")));
    value.unwrap_or_else(|| panic!("{name} is not in {page}")).parse().unwrap()
}
