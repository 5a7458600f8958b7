//! Sessions that a policy has recorded, and `leasehand replay`.

use std::fs;

use leasehand_client::{RunId, RunState, Ssh, SshUpdate, TerminalSize};
use leasehand_tests::harness::procfs::Signal;
use leasehand_tests::harness::{Cluster, GATE, Launch, in_time, wait_for, wait_until};
use serde_json::{Value, json};

use crate::backup::{back_up, restore};
use crate::runbooks::define;
use crate::users::{add, by};

const NOTICE: &str = "this session is recorded, as policy `taped` asks";
const CUT_SHORT: &str = "the recording was cut short";

/// The sessions on `h1` are recorded.
async fn recording(cluster: Cluster) -> Cluster {
    define(&cluster, "policy", "{name: taped, hosts: h1, record_sessions: true}").await;
    cluster
}

async fn last(cluster: &Cluster) -> RunId {
    cluster.client.runs(Default::default(), 1).await.unwrap()[0].id
}

fn replay(cluster: &Cluster, run: RunId) -> Launch {
    cluster.cli(["replay", &run.to_string()])
}

/// The header and the events.
async fn asciicast(cluster: &Cluster, run: RunId) -> (Value, Vec<Value>) {
    let mut lines = replay(cluster, run).args(["--json"]).run().await.exits(0).json_lines();
    (lines.remove(0), lines)
}

fn texts(events: &[Value], code: &str) -> String {
    events.iter().filter(|event| event[1] == code).map(|event| event[2].as_str().unwrap()).collect()
}

#[tokio::test]
async fn the_user_is_told_and_only_they_and_admins_replay_the_output() {
    let cluster = recording(Cluster::start(2).await).await;
    let (ann, bob) = (add(&cluster, "ann", "--role operator").await, add(&cluster, "bob", "--role operator").await);
    let script = "cat > /dev/null; echo café; exit 3";
    let mut ssh = by(&cluster, &ann, "ssh -q h1").args([script]).spawn();
    ssh.send(b"hunter2\n");
    ssh.close_stdin();
    assert_eq!(ssh.wait().await.exits(3).says(NOTICE).stdout, "café\n");

    let run = last(&cluster).await;
    let (header, events) = asciicast(&cluster, run).await;
    assert_eq!((&header["version"], &header["width"], &header["command"]), (&json!(2), &json!(80), &json!(script)));
    assert_eq!(header["title"], format!("ann on h1, run {run}"));
    let (end, output) = events.split_last().unwrap();
    assert!(output.iter().all(|event| event[0].is_number() && event[1] == "o"), "{events:?}");
    assert!(end[0].is_number() && end[1] == "m" && end[2] == "end of the recording", "{end}");
    assert_eq!(texts(&events, "o"), "café\r\n");
    let own = by(&cluster, &ann, "replay last").run().await.exits(0);
    assert_eq!((&*own.stdout, &*own.stderr), ("café\n", ""));
    for words in ["", " --json"] {
        let refused = by(&cluster, &bob, &format!("replay {run}{words}")).run().await.exits(4);
        assert!(format!("{refused:?}").contains("may not replay") && !refused.stdout.contains("caf"), "{refused:?}");
    }
    let denied = cluster.cli(["audit", "--denied", "--json"]).run().await.exits(0).stdout;
    assert!(denied.contains("ReadRecording") && denied.contains("bob"), "{denied}");

    assert_eq!(cluster.cli(["ssh", "h2", "echo free"]).run().await.exits(0).stderr, "");
    replay(&cluster, last(&cluster).await).run().await.exits(2).says("was not recorded");
    cluster.cli(["run", "h1", "--", "true"]).run().await.exits(0);
    replay(&cluster, last(&cluster).await).run().await.exits(2).says("`leasehand logs` has a job's output");
}

#[tokio::test]
async fn a_terminal_is_recorded_with_its_sizes_and_long_output_is_whole() {
    let cluster = recording(Cluster::start(1).await).await;
    let ssh = Ssh::new("h1").command("read _; seq 300000").terminal(TerminalSize { columns: 100, rows: 30 });
    let (input, mut output) = cluster.client.ssh(ssh).await.unwrap();
    input.resize(TerminalSize { columns: 132, rows: 50 }).await;
    input.write("\n").await;
    let (mut shown, mut policies) = (Vec::new(), Vec::new());
    while let Some(update) = in_time("a session's output", output.next()).await {
        match update.unwrap() {
            SshUpdate::Output(_, data) => shown.extend(data),
            SshUpdate::Recorded(policy) => policies.push((policy, shown.len())),
            _ => {}
        }
    }
    assert_eq!(policies, [("taped".to_owned(), 0)]);
    let (header, events) = asciicast(&cluster, output.run()).await;
    assert_eq!((&header["width"], &header["height"], &*texts(&events, "r")), (&json!(100), &json!(30), "132x50"));
    assert!(shown.ends_with(b"\n300000\r\n") && texts(&events, "o").as_bytes() == shown);
    assert!(events.is_sorted_by(|one, next| one[0].as_f64() <= next[0].as_f64()));
}

#[tokio::test]
async fn a_transfer_goes_on_past_the_limit_of_its_recording_which_says_so() {
    let cluster = recording(Cluster::start(1).await).await;
    let sent = cluster.cli(["ssh", "h1", "head -c 6000000 /dev/zero"]).run().await.exits(0);
    assert_eq!(sent.bytes.len(), 6_000_000);
    let played = replay(&cluster, last(&cluster).await).run().await.exits(0).says("the rest of the output is left out");
    assert!(!played.stderr.contains(CUT_SHORT), "{}", played.stderr);
}

#[tokio::test]
async fn a_session_that_cannot_be_recorded_passes_no_output() {
    let cluster = recording(Cluster::start(1).await).await;
    let folder = format!("{}/blobs/output", cluster.controllers[0].dir);
    _ = fs::remove_dir(&folder);
    fs::write(folder, "").unwrap();
    let refused = cluster.cli(["ssh", "h1", "echo unseen"]).run().await.exits(255);
    assert_eq!(refused.says("recorded, and it cannot be").stdout, "");
}

#[tokio::test]
async fn a_replay_draws_on_the_terminal_and_does_nothing_else_there() {
    let cluster = recording(Cluster::start(1).await).await;
    let text = "a\x1b]52;c;eA==\x07b\x1b]0;title\x07c\x1b[6nd\x1bP$qm\x1b\\e\u{9b}f\x1b[31mred\n";
    let file = cluster.sandbox.write("text", text);
    cluster.cli(["ssh", "-tt", "h1", "cat", &file]).run().await.exits(0);
    let run = last(&cluster).await;
    let played = replay(&cluster, run).on_terminal().run().await.exits(0).stdout;
    assert!(played.contains("abcde") && played.contains("f\x1b[31mred"), "{played:?}");
    let json = replay(&cluster, run).args(["--json"]).on_terminal().run().await.exits(0).stdout;
    for sequence in ["\x1b]", "\x07", "\x1b[6n", "\x1bP", "\u{9b}"] {
        assert!(!played.contains(sequence) && !json.contains(sequence), "{sequence:?} in {played:?} or {json:?}");
    }
    assert_eq!(replay(&cluster, run).run().await.exits(0).stdout.replace('\u{fffd}', ""), "abcdefred\n");
    assert_eq!(texts(&asciicast(&cluster, run).await.1, "o"), text.replace('\n', "\r\n"));
}

#[tokio::test]
async fn what_is_stored_of_a_session_outlives_its_controller_and_a_restore() {
    let mut cluster = recording(Cluster::start(1).await).await;
    let ssh = cluster.cli(["ssh", "h1", &format!("echo so far; cd {}; {GATE}", cluster.sandbox.work(""))]).spawn();
    ssh.wait_to_print("so far").await;
    let run = last(&cluster).await;
    let stored = async || Some(replay(&cluster, run).run().await).filter(|played| played.stdout == "so far\n");
    let live = wait_for("the output to be stored", stored).await.exits(0).says("the session goes on");
    assert!(!live.stderr.contains(CUT_SHORT), "{live:?}");
    cluster.controllers[0].restart();
    ssh.wait().await.exits(255);
    assert_eq!(cluster.transcript(run).await.run().state, RunState::Cancelled);
    assert_eq!(replay(&cluster, run).run().await.exits(0).says(CUT_SHORT).stdout, "so far\n");
    replay(&cluster, run).args(["--json"]).run().await.exits(0).says(CUT_SHORT);

    let (before, file) = (asciicast(&cluster, run).await, back_up(&cluster).await);
    cluster.controllers[0].stop().await.exits(0);
    restore(&cluster, &file).run().await.exits(0);
    cluster.controllers[0].restart();
    assert_eq!(asciicast(&cluster, run).await, before);
    let again = async || Some(cluster.cli(["ssh", "h1", "true"]).run().await).filter(|ssh| ssh.status.success());
    wait_for("the host to take a session", again).await.says(NOTICE);
}

#[tokio::test]
async fn a_client_that_dies_leaves_what_it_was_shown_in_the_recording() {
    let cluster = recording(Cluster::start(1).await).await;
    let ssh = cluster.cli(["ssh", "h1", "echo seen; cat"]).spawn();
    ssh.wait_to_print("seen").await;
    ssh.signal(Signal::KILL);
    let run = last(&cluster).await;
    assert_eq!(cluster.transcript(run).await.run().state, RunState::Cancelled);
    let closed = async || Some(replay(&cluster, run).run().await).filter(|played| played.stderr.is_empty());
    assert_eq!(wait_for("the recording to be closed", closed).await.exits(0).stdout, "seen\n");
}

#[tokio::test]
async fn a_controller_that_is_stopped_first_stores_what_its_sessions_have_shown() {
    let mut cluster = recording(Cluster::start(1).await).await;
    let ssh = cluster.cli(["ssh", "h1", "echo seen; sleep 600"]).spawn();
    ssh.wait_to_print("seen").await;
    cluster.controllers[0].stop().await.exits(0);
    cluster.controllers[0].restart();
    cluster.leader().await;
    assert_eq!(replay(&cluster, last(&cluster).await).run().await.exits(0).stdout, "seen\n");
}

#[tokio::test]
async fn a_recording_is_deleted_with_its_run() {
    let mut cluster = recording(Cluster::start(1).await).await;
    cluster.cli(["ssh", "h1", "echo old"]).run().await.exits(0);
    let run = last(&cluster).await;
    let folder = format!("{}/blobs/output/{run}/recording", cluster.controllers[0].dir);
    let is_stored = || fs::read_dir(&folder).is_ok_and(|mut files| files.next().is_some());
    assert!(is_stored());
    cluster.controllers[0].launch = cluster.controllers[0].launch.clone().args(["--retain", "1s"]);
    cluster.controllers[0].restart();
    wait_until("the recording to be deleted", || !is_stored()).await;
    assert_eq!(replay(&cluster, run).run().await.exits(2).stdout, "");
}
