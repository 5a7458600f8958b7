//! Searches all that a cluster keeps or says for a secret that a job prints.
//!
//! The host's name is planted as a control: it belongs in each place, so a search that misses it would miss anything.

use std::fs;
use std::path::Path;

use leasehand_client::{JobState, RunId};
use leasehand_tests::harness::{Cluster, GATE, Transcript, wait_for, wait_until};
use leasehand_tests::otlp::Collector;
use rustix::process::{Pid, getpgid};

use super::using;

const PLANTED: &str = "planted-5d1c97e0";
const HALVES: [&str; 2] = ["Zq7Kx2Wv9Jb4Hn8T", "m3Rf6Yc1Gd5Lp0Vs"];

/// It stops halfway through the value. The filler is too much to ride in a result, and so goes to the blob store.
fn job() -> String {
    format!(
        r#"echo "$LEASEHAND_HOST"; seq 2000
        printf '%s' "$S" | fold -w 1 | while read -r letter || [ "$letter" ]; do printf %s "$letter"; done >&2
        printf 'whole %s, half %.16s' "$S" "$S"
        echo $$ > main; {GATE}
        printf '%s.\n' "${{S#????????????????}}"
        echo "token=$S" > "$LEASEHAND_OUTPUT"; printf %s "$S" > received; exit 1"#
    )
}

#[tokio::test]
async fn at_trace_level_a_value_is_nowhere_while_its_job_runs_or_after() {
    let collector = Collector::start().await;
    let variables = [&collector.variables()[..], &[("LEASEHAND_LOG", "trace")]].concat();
    let builder =
        variables.iter().fold(Cluster::builder(), |builder, (name, value)| builder.controller_env(name, value));
    let mut cluster = builder.hosts(0).start().await;
    let agent =
        cluster.agent(PLANTED, &cluster.token(&[]).await).env("LEASEHAND_LOG", "trace").envs(collector.variables());
    cluster.start_agent(PLANTED, agent).await;
    let mut setting = cluster.cli(["secret", "set", "db"]).envs(collector.variables()).spawn();
    setting.send(HALVES.concat().as_bytes());
    setting.close_stdin();
    setting.wait().await.exits(0);
    // The agent that starts the next job is killed, so this one gives a whole trace.
    cluster.execute(PLANTED, using(&cluster, "db", "echo $S; echo $S >&2; exit 1")).await;
    collector.span("the agent's span", |span| span.name == "execute").await;

    let mut step = using(&cluster, "db", &job());
    step.locks.push("turn".parse().unwrap());
    let run = cluster.submit(PLANTED, step.clone()).await;
    let (mut follower, mut transcript) = (cluster.client.follow(run), Transcript::default());
    transcript.read_until(&mut follower, "whole ***, half ").await;
    let main = cluster.sandbox.pid_in("main").await;
    assert!(holds(&read(format!("/proc/{main}/environ")), &HALVES.concat()));

    // `why` shows the last words of a lock's holder.
    (step.action, step.secrets) = (cluster.shell("true").action, Default::default());
    let waiter = cluster.submit(PLANTED, step).await.to_string();
    wait_for("the holder's last words", async || {
        cluster.cli(["why", &waiter]).run().await.exits(0).stdout.contains("***").then_some(())
    })
    .await;
    search(&cluster, &collector, run, main, false).await;

    // The supervisor holds the first half back, and needs nothing from the agent that gave it the value.
    cluster.agents[0].restart();
    cluster.open_gate();
    transcript.read_to_end(&mut follower).await;
    assert!(transcript.stdout().ends_with("\n2000\nwhole ***, half ***.\n"), "{transcript:?}");
    assert_eq!((transcript.stderr().as_str(), transcript.job().state), ("***", JobState::Failed));
    assert_eq!(transcript.job().attempts[0].result.as_ref().unwrap().outputs["token"], "***");
    assert_eq!(cluster.sandbox.read("received"), HALVES.concat());
    let blobs = format!("{}/blobs/output", cluster.controllers[0].dir);
    wait_until("the output to be stored", || holds(&read(&blobs), PLANTED)).await;
    search(&cluster, &collector, run, main, true).await;
}

async fn search(cluster: &Cluster, collector: &Collector, run: RunId, main: u32, ended: bool) {
    let (controller, agent) = (&cluster.controllers[0], &cluster.agents[0]);
    let backup = cluster.sandbox.path(&format!("backup-{ended}"));
    cluster.cli(["backup", &backup]).run().await.exits(0);
    let mut answers = Vec::new();
    for line in
        ["audit --json".into(), "secret list --json".into(), format!("show {run} --json"), format!("logs {run}")]
    {
        answers.extend(cluster.cli(line.split(' ')).run().await.exits(0).bytes);
    }
    let logs = [controller, agent].map(|daemon| daemon.process().stderr());
    assert!(logs.iter().all(|log| log.contains("TRACE")));
    let all = cluster.sandbox.processes();
    let group = |pid: u32| getpgid(Pid::from_raw(pid as i32)).map(|group| group.as_raw_pid() as u32);
    let others = Vec::from_iter(all.iter().copied().filter(|pid| group(*pid).is_ok_and(|group| group != main)));
    let of = |pids: &[u32], file: &str| Vec::from_iter(pids.iter().flat_map(|pid| read(format!("/proc/{pid}/{file}"))));
    // Output moves from the one to the other, so they are read in that order.
    let output = [read(&agent.dir), read(format!("{}/blobs", controller.dir))].concat();

    for (place, bytes, control) in [
        ("the store", read(format!("{}/store.redb", controller.dir)), PLANTED),
        ("the agent's state and the blobs", output, if ended { PLANTED } else { "whole ***, half " }),
        ("the traces", collector.raw(), PLANTED),
        ("a backup", read(&backup), PLANTED),
        ("the events", format!("{:?}", cluster.events("").await).into_bytes(), PLANTED),
        ("the commands' answers", answers, PLANTED),
        ("the daemons' logs", logs.concat().into_bytes(), PLANTED),
        ("all that any process printed", read(cluster.sandbox.path("logs")), PLANTED),
        ("the arguments of processes", of(&all, "cmdline"), PLANTED),
        // Of these, only the supervisor has LEASEHAND_AGENT_DIR.
        ("the environments of all but the job", of(&others, "environ"), if ended { PLANTED } else { "AGENT_DIR=" }),
    ] {
        assert!(holds(&bytes, control), "the search misses {control:?} in {place}");
        assert!(!HALVES.iter().any(|half| holds(&bytes, half)), "the value is in {place}");
    }
}

/// A file, or every file of a tree. What goes meanwhile counts as empty.
fn read(path: impl AsRef<Path>) -> Vec<u8> {
    match fs::read_dir(&path) {
        Ok(entries) => Vec::from_iter(entries.flatten().map(|entry| read(entry.path()))).concat(),
        Err(_) => fs::read(path).unwrap_or_default(),
    }
}

/// As text, as hex, or as `Debug` shows bytes.
fn holds(bytes: &[u8], text: &str) -> bool {
    let (hex, list) =
        (String::from_iter(text.bytes().map(|byte| format!("{byte:02x}"))), format!("{:?}", text.as_bytes()));
    let haystack = String::from_utf8_lossy(bytes);
    [text, &hex, list.trim_matches(['[', ']'])].iter().any(|form| haystack.contains(form))
}
