//! Scripts and reboots, as an agent carries them out.

use std::fs;
use std::time::Duration;

use leasehand_client::{Action, JobState, Script, Step};
use leasehand_tests::harness::procfs::{self, Signal};
use leasehand_tests::harness::{Cluster, GATE, is_root, skip};

async fn script(cluster: &Cluster, text: &str, args: &[&str]) -> Step {
    let (mut script, mut step) = (Script::default(), cluster.shell(""));
    script.content = cluster.client.content(text.to_owned()).await.unwrap();
    script.args = args.iter().map(|arg| arg.to_string()).collect();
    step.action = Action::Script(script);
    step
}

#[tokio::test]
async fn a_script_runs_under_its_interpreter_or_the_shell() {
    let cluster = Cluster::start(1).await;
    let long = format!("# {}\necho long", "x".repeat(100_000));
    for (text, expected) in [
        ("printf '%s|' \"$@\"; cat", "a b|-c|input"),
        ("#! /usr/bin/env  sh \necho $1", "a b\n"),
        ("#!/bin/sh -e\necho before; false; echo after", "before\n"),
        ("\u{feff}#!/bin/sh\r\nif true; then\r\n  echo windows\r\nfi\r\n", "windows\n"),
        (&long, "long\n"),
    ] {
        let mut step = script(&cluster, text, &["a b", "-c"]).await;
        step.stdin = Some(cluster.client.content("input").await.unwrap());
        let ended = cluster.execute("h1", step).await;
        assert_eq!((ended.stdout().as_str(), ended.stderr().as_str()), (expected, ""));
    }
    let ended = cluster.execute("h1", script(&cluster, "#!/no/such\n", &[]).await).await;
    assert!(ended.job().state == JobState::Failed && ended.job().reason.contains("/no/such"), "{:?}", ended.job());
}

#[tokio::test]
async fn a_script_is_private_to_its_user_and_gone_however_it_ends() {
    if !is_root() {
        return skip("root");
    }
    let cluster = Cluster::start(1).await;
    let text = format!("echo $0 > path; stat -c '%a %U' $0; echo $PPID > $1; {GATE}");
    let mut step = script(&cluster, &text, &["first"]).await;
    (step.user, step.timeout) = ("nobody".into(), Some(Duration::from_secs(2)));
    let ended = cluster.execute("h1", step).await;
    assert_eq!((ended.job().state, ended.stdout().as_str()), (JobState::TimedOut, "700 nobody\n"));
    let path = || cluster.sandbox.read("path").trim().to_owned();
    assert!(path().starts_with('/') && !fs::exists(path()).unwrap());

    let mut step = script(&cluster, &text, &["supervisor"]).await;
    step.user = "nobody".into();
    let run = cluster.submit("h1", step).await;
    let supervisor = cluster.sandbox.pid_in("supervisor").await;
    assert!(fs::exists(path()).unwrap());
    procfs::signal(supervisor, Signal::KILL);
    assert_eq!(cluster.transcript(run).await.job().state, JobState::Lost);
    assert!(!fs::exists(path()).unwrap());
}

#[tokio::test]
async fn a_reboot_runs_its_own_command_or_the_agents() {
    let mut cluster = Cluster::builder().agent_args(["--reboot-command", "echo 1 > agents"]).start().await;
    for (argv, mark) in [(&[][..], "agents"), (&["sh", "-c", "echo 1 > own"], "own")] {
        let mut step = cluster.shell("");
        step.action = Action::Reboot(argv.iter().map(|word| word.to_string()).collect());
        let run = cluster.submit("h1", step).await;
        cluster.sandbox.number_in(mark).await;
        cluster.reboot(0);
        assert_eq!(cluster.transcript(run).await.job().state, JobState::Succeeded);
    }
}
