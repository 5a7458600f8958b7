//! `leasehand ssh` and the SDK's sessions.

use std::io::Read;
use std::time::Duration;

use leasehand_client::{HostChange, HostState, Job, JobState, RunState, Ssh, SshOutput, SshUpdate, Step, TerminalSize};
use leasehand_tests::etcd::EtcdCluster;
use leasehand_tests::harness::procfs::{self, Signal};
use leasehand_tests::harness::{Cluster, GATE, in_time, is_root, skip, wait_for, wait_until};

use crate::noise;

/// Reads until the output holds `text`, or to the end if there is none to wait for.
async fn read(output: &mut SshOutput, text: Option<&str>) -> (Vec<u8>, Option<Job>) {
    let mut bytes = Vec::new();
    while !text.is_some_and(|text| String::from_utf8_lossy(&bytes).contains(text)) {
        match in_time("a session's output", output.next()).await.unwrap().unwrap() {
            SshUpdate::Output(_, data) => bytes.extend(data),
            SshUpdate::Finished(job) if text.is_none() => return (bytes, Some(*job)),
            other => panic!("{other:?} after {:?}", String::from_utf8_lossy(&bytes)),
        }
    }
    (bytes, None)
}

#[tokio::test]
async fn bytes_go_both_ways_exactly_between_controllers_and_the_status_is_the_commands() {
    let etcd = EtcdCluster::start(1).await;
    let cluster = Cluster::builder().etcd(etcd.endpoints(), 3).start().await;
    let data = noise(12 << 20);
    for address in &cluster.addresses {
        let mut ssh =
            cluster.cli(["ssh", "--controller", address, "h1", "cat;", "echo", "oops", ">&2;", "exit 7"]).spawn();
        ssh.send(&data);
        ssh.close_stdin();
        let output = ssh.wait().await.exits(7);
        assert!(output.bytes == data, "{} bytes came back", output.bytes.len());
        assert_eq!(output.stderr, "oops\n");
    }
    let shown = cluster.cli(["show", "last", "--json"]).run().await.exits(0).json();
    assert_eq!((&shown["user"], &shown["name"]), (&"admin".into(), &"ssh cat; echo oops >&2; exit 7".into()));
    assert_eq!((&shown["jobs"][0]["exit_code"], &shown["jobs"][0]["stdout"]), (&7.into(), &"".into()));
    cluster.cli(["retry", shown["id"].as_str().unwrap()]).run().await.exits(2).says("use `leasehand ssh`");
}

#[tokio::test]
async fn a_terminal_is_the_jobs_own_and_follows_resizes() {
    let cluster = Cluster::start(1).await;
    let script = "trap 'stty size' WINCH; trap 'exit 9' INT; stty size < /dev/tty; while :; do sleep 0.05; done";
    let ssh = Ssh::new("H1").command(script).terminal(TerminalSize { columns: 80, rows: 24 });
    let (input, mut output) = cluster.client.ssh(ssh).await.unwrap();
    read(&mut output, Some("24 80\r\n")).await;
    input.resize(TerminalSize { columns: 132, rows: 50 }).await;
    read(&mut output, Some("50 132\r\n")).await;
    input.write("\x03").await;
    assert_eq!(read(&mut output, None).await.1.unwrap().attempts[0].result.as_ref().unwrap().exit_code, Some(9));

    let forced =
        cluster.cli(["ssh", "-tt", "h1", r#"[ "$(tty)" = "$SSH_TTY" ] && seq 20000 >&2"#]).run().await.exits(0);
    assert!(forced.stdout.ends_with("19999\r\n20000\r\n") && forced.stdout.lines().count() == 20_000);
    cluster.cli(["ssh", "h1", "tty"]).run().await.exits(1);
}

#[tokio::test]
async fn with_no_command_a_terminal_gets_a_login_shell_that_the_escape_ends() {
    let cluster = Cluster::start(1).await;
    let mut ssh =
        cluster.cli(["ssh", "-o", &format!("SetEnv HOME={}", cluster.sandbox.work("")), "h1"]).on_terminal().spawn();
    ssh.send(b"echo $$ > ~/shell; echo \"[$(printf %.1s $0) $TERM $(stty size)]\"\n");
    ssh.wait_to_print("[- xterm 40 120]").await;
    ssh.send(b"\r~.");
    ssh.wait().await.exits(255);
    let shell = cluster.sandbox.pid_in("shell").await;
    wait_until("the shell to end", || !procfs::is_alive(shell)).await;
}

#[tokio::test]
async fn a_link_named_ssh_runs_as_the_user_in_their_home() {
    if !is_root() {
        return skip("root");
    }
    let cluster = Cluster::start(1).await;
    let link = cluster.sandbox.work("ssh");
    std::os::unix::fs::symlink(cluster.cli([""]).command().get_program(), &link).unwrap();
    let ssh = cluster.sandbox.program(&link).env("LEASEHAND_PROFILE", cluster.profile()).env("LC_TIME", "C");
    let output = ssh
        .clone()
        .args(["-n", "54321@h1", "cat /dev/stdin; echo $(id -u) $PWD $HOME $LC_TIME > /dev/stdout"])
        .run()
        .await;
    assert_eq!(output.exits(0).stdout, "54321 / / C\n");
    ssh.clone().args(["-l", "no-such", "h1", "id"]).run().await.exits(255).says("there is no user \"no-such\"");
    ssh.clone().args(["h2", "id"]).run().await.exits(255).says("h2");
    ssh.clone().args(["h*", "id"]).run().await.exits(255);
    ssh.args(["h1", "kill -9 $$"]).run().await.exits(255).says("killed by signal 9");
}

#[tokio::test]
async fn a_client_that_dies_cancels_its_job_even_behind_unread_input_and_is_no_end_of_input() {
    let cluster = Cluster::start(1).await;
    let (dir, data) = (cluster.sandbox.work(""), cluster.sandbox.write("data", noise(32 << 20)));
    for (name, job) in [("deaf", "sleep 600"), ("reading", "trap '' HUP TERM; cat > /dev/null; echo > complete")] {
        let script = format!("cd {dir}; echo $$ > {name}; {job}");
        let feed = if name == "deaf" { format!(r#"exec "$@" < {data}"#) } else { r#"exec "$@""#.into() };
        let ssh = cluster.cli(["ssh", "h1", &script]).through(["sh", "-c", &feed, "sh"]).spawn();
        let pid = cluster.sandbox.pid_in(name).await;
        ssh.signal(Signal::KILL);
        let run = wait_for("the run to end", async || {
            cluster.client.run("last").await.ok().filter(|run| run.state.is_final())
        })
        .await;
        assert_eq!((run.state, &*run.reason), (RunState::Cancelled, "the connection to its client was lost"));
        assert!(!procfs::is_alive(pid) && cluster.sandbox.read("complete").is_empty());
    }
}

#[tokio::test]
async fn an_agent_that_dies_is_no_end_of_input() {
    let mut cluster = Cluster::start(1).await;
    let script =
        format!("cd {}; trap '' HUP TERM; echo $$ > pid; cat; echo whole > complete", cluster.sandbox.work(""));
    let mut ssh = cluster.cli(["ssh", "h1", &script]).spawn();
    ssh.send(b"the first half");
    ssh.wait_to_print("the first half").await;
    let pid = cluster.sandbox.pid_in("pid").await;
    cluster.agents[0].restart();
    let run =
        wait_for("the run to end", async || cluster.client.run("last").await.ok().filter(|run| run.state.is_final()))
            .await;
    assert_eq!((run.state, &*cluster.sandbox.read("complete")), (RunState::Cancelled, ""));
    assert!(!procfs::is_alive(pid));
}

#[tokio::test]
async fn a_reader_that_stalls_holds_back_its_own_job_and_no_other() {
    let cluster = Cluster::start(1).await;
    let script = format!("echo $$ > {0}; head -c 60000000 /dev/zero; echo > {0}.done", cluster.sandbox.work("$N"));
    let start = |number| cluster.cli(["ssh", "-n", "-o", &format!("SetEnv N={number}"), "h1", &script]).spawn_piped();
    let mut stalled: Vec<_> = (0..4).map(start).collect();
    for number in 0..4 {
        cluster.sandbox.pid_in(&number.to_string()).await;
    }
    assert_eq!(cluster.execute("h1", Step::shell("head -c 40000000 /dev/zero")).await.stdout().len(), 40_000_000);
    assert!((0..4).all(|number| cluster.sandbox.read(&format!("{number}.done")).is_empty()));
    let (mut ssh, mut bytes) = (stalled.remove(0), Vec::new());
    ssh.take_stdout().read_to_end(&mut bytes).unwrap();
    assert_eq!((bytes.len(), ssh.wait().await.status.code()), (60_000_000, Some(0)));
}

#[tokio::test]
async fn a_daemon_outlives_its_session_and_may_go_on_writing() {
    let cluster = Cluster::start(1).await;
    let script = format!("cd {}; ({GATE}; seq 100000 && echo 1 > alive) & echo started", cluster.sandbox.work(""));
    assert_eq!(cluster.cli(["ssh", "h1", &script]).run().await.exits(0).stdout, "started\n");
    cluster.open_gate();
    cluster.sandbox.number_in("alive").await;
    wait_until("the supervisor to end", || cluster.agents[0].descendants().is_empty()).await;
}

#[tokio::test]
async fn a_frozen_host_gives_255_and_its_job_ends_when_it_returns() {
    let cluster = Cluster::builder().lease(Duration::from_secs(3)).start().await;
    let ssh = cluster.cli(["ssh", "h1", &format!("echo $$ > {}; sleep 600", cluster.sandbox.work("pid"))]).spawn();
    let pid = cluster.sandbox.pid_in("pid").await;
    cluster.agents[0].freeze().await;
    ssh.wait().await.exits(255).says("h1: lost: no heartbeat for 3s");
    cluster.wait_for_host("h1", HostState::Offline).await;
    cluster.cli(["ssh", "h1", "true"]).run().await.exits(255).says("host h1 is offline");
    cluster.agents[0].thaw();
    wait_until("the job to end", || !procfs::is_alive(pid)).await;
}

#[tokio::test]
async fn a_session_ends_with_its_agent_its_controller_or_a_cancel() {
    let mut cluster = Cluster::start(1).await;
    for name in ["cancel", "agent", "controller"] {
        let ssh = cluster.cli(["ssh", "h1", &format!("echo $$ > {}; sleep 600", cluster.sandbox.work(name))]).spawn();
        let pid = cluster.sandbox.pid_in(name).await;
        match name {
            "cancel" => drop(cluster.client.cancel("last").await.unwrap()),
            "agent" => cluster.agents[0].restart(),
            _ => cluster.controllers[0].restart(),
        }
        ssh.wait().await.exits(255);
        let run = wait_for("the run to end", async || {
            cluster.client.run("last").await.ok().filter(|run| run.state.is_final())
        })
        .await;
        assert_eq!((name, run.state, procfs::is_alive(pid)), (name, RunState::Cancelled, false));
    }
}

#[tokio::test]
async fn a_host_that_is_full_or_drained_still_takes_a_session() {
    let cluster = Cluster::builder().agent_args(["--slots", "1"]).start().await;
    let run = cluster.submit("h1", cluster.shell(GATE)).await;
    cluster.wait_for_job(run, "the job to start", |job| job.state == JobState::Running).await;
    cluster.client.change_hosts("h1", HostChange::Drain).await.unwrap();
    assert_eq!(cluster.cli(["ssh", "h1", "echo in"]).run().await.exits(0).stdout, "in\n");
}
