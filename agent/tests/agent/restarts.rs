//! What a new agent process makes of the journal.

use std::fs;
use std::process::Command;

use leasehand_model::{Ending, Stream};
use rustix::process::Signal;

use crate::rig::{AGENT, Rig, eventually, runs, sequence, signal, stdout};

#[tokio::test]
async fn a_guarded_job_carries_on_through_a_restart_with_all_its_output() {
    let mut rig = Rig::attached(&["--spool-limit", "64KiB"]).await;
    let mut start = rig.job("echo ran >>starts; seq 100000; echo $$ >>pids; hold; seq 100001 200000; exit 4");
    start.guarded = true;
    let attempt = rig.start(start.clone()).await;
    rig.pids(1).await;
    assert!(rig.stop_agent(Signal::TERM));
    let hello = rig.restart_agent().await;
    assert!(hello.attempts[0].running && hello.attempts[0].guarded);
    rig.start(start).await;
    rig.release();
    let outcome = rig.outcome(attempt).await;
    assert_eq!((outcome.ending, outcome.exit_code), (Ending::Exited, Some(4)));
    assert!([&rig.stored(attempt, Stream::Stdout)[..], &outcome.stdout.tail].concat() == sequence(200_000));
    assert_eq!(fs::read_to_string(rig.path("starts")).unwrap(), "ran\n");
}

#[tokio::test]
async fn a_result_that_was_written_with_no_agent_is_reported_even_after_a_reboot() {
    let mut rig = Rig::attached(&[]).await;
    let attempt = rig.start(rig.job("echo $PPID >>pids; hold; echo late; exit 5")).await;
    let supervisor = rig.pids(1).await[0];
    rig.stop_agent(Signal::KILL);
    rig.release();
    eventually("the job to end", || !runs(supervisor)).await;
    fs::write(rig.path("boot"), "second").unwrap();
    rig.restart_agent().await;
    let outcome = rig.outcome(attempt).await;
    assert_eq!((outcome.exit_code, stdout(&outcome)), (Some(5), "late\n"));
}

#[tokio::test]
async fn an_unfinished_job_of_another_boot_is_unknown_and_its_pids_are_left_alone() {
    let mut rig = Rig::attached(&[]).await;
    let attempt = rig.start(rig.job("echo $$ >>pids; hold")).await;
    let job = rig.pids(1).await[0];
    fs::write(rig.path("boot"), "second").unwrap();
    assert_eq!(rig.restart_agent().await.instance.unwrap().boot, "second");
    let outcome = rig.outcome(attempt).await;
    assert_eq!((outcome.ending, &*outcome.detail), (Ending::Unknown, "the host rebooted"));
    assert!(runs(job));
}

#[tokio::test]
async fn a_copy_of_the_directory_is_another_instance_and_leaves_the_originals_jobs_alone() {
    let mut rig = Rig::attached(&[]).await;
    let attempt = rig.start(rig.job("echo $$ >>pids; hold")).await;
    rig.pids(1).await;
    let original = rig.restart_agent().await;
    rig.stop_agent(Signal::TERM);
    assert!(Command::new("cp").arg("-a").args([rig.path("state"), rig.path("copy")]).status().unwrap().success());
    let copy = rig.start_agent(rig.agent_command(AGENT).arg("--dir").arg(rig.path("copy"))).await;
    assert!(copy.attempts.is_empty() && copy.instance != original.instance);
    let again = rig.restart_agent().await;
    assert!(again.instance == original.instance && again.number > original.number);
    rig.release();
    assert_eq!(rig.outcome(attempt).await.exit_code, Some(0));
}

#[tokio::test]
async fn on_a_full_disk_the_agent_restarts_and_runs_the_job_that_frees_it() {
    if !Command::new("unshare").args(["-Urm", "true"]).status().is_ok_and(|status| status.success()) {
        return crate::skip::skip("user namespaces, to mount a small disk");
    }
    let mut rig = Rig::new().await;
    fs::create_dir(rig.path("state")).unwrap();
    // The shell keeps the mount alive, and starts the agent again once. The first agent dies with the shell.
    let script = r#"mount -t tmpfs -o size=256k none "$LEASEHAND_DIR"
        setpriv --pdeathsig KILL "$0" & echo $! >>"$1"; wait; exec "$0""#;
    let pids = rig.path("pids");
    rig.start_agent(rig.agent_command("unshare").args(["-Urm", "sh", "-c", script, AGENT]).arg(pids)).await;
    let filling = rig.start(rig.job("cat /dev/zero >state/junk; seq 50000; exit 6")).await;
    let outcome = rig.outcome(filling).await;
    assert_eq!(outcome.exit_code, Some(6));
    assert!(rig.stored(filling, Stream::Stdout) == sequence(50_000));

    rig.gateway.state().link = None;
    rig.gateway.state().reports.clear();
    signal(rig.pids(1).await[0], Signal::KILL);
    // An agent takes a result as settled only once it has reported it itself.
    assert_eq!(rig.outcome(filling).await.exit_code, Some(6));
    let freeing = rig.start(rig.job("echo x >state/more || echo full; rm state/junk && echo freed")).await;
    assert_eq!(stdout(&rig.outcome(freeing).await), "full\nfreed\n");

    let directory = rig.gateway.state().attaches[0].hello.clone().unwrap().instance.unwrap().directory;
    let reserves = || {
        let names = ["/run", "/dev/shm"].into_iter().flat_map(|dir| fs::read_dir(dir).unwrap());
        names.filter(|name| name.as_ref().unwrap().path().to_string_lossy().contains(&directory)).count()
    };
    assert_eq!(reserves(), 2);
    rig.settle(filling).await;
    rig.settle(freeing).await;
    eventually("the reserve to be cleared", || reserves() == 0).await;
}
