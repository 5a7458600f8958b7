//! A supervisor and a journal entry serve one attempt after another, and each job fares as a first one would.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use leasehand_model::link::Start;
use leasehand_model::secret::Delivery;
use leasehand_model::{AttemptId, Ending, Outcome};
use rustix::process::Signal;

use crate::rig::{PATIENCE, Rig, eventually, exists, runs, signal, stdout};

const PROBE: &str = r#"env | grep -v LEASEHAND_OUTPUT | sort; pwd; umask; ulimit -n; ls /proc/$$/fd; cat
    grep -E '^(Sig(Blk|Ign)|[UG]id|Groups)' /proc/self/status; [ "$(cut -d' ' -f5 /proc/$$/stat)" = $$ ] && echo leads"#;

fn shares_supervisors() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        crate::skip::skip("root, as only root's jobs share a supervisor");
    }
    is_root
}

fn children(parent: i32) -> Vec<i32> {
    let child = |entry: fs::DirEntry| {
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        entry.file_name().to_str()?.parse().ok().filter(|_| status.contains(&format!("\nPPid:\t{parent}\n")))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(child).collect()
}

async fn next_supervisor(rig: &Rig) -> i32 {
    stdout(&rig.run(rig.job("printf $PPID")).await).parse().unwrap()
}

/// Runs a job between two others, until those show that one supervisor saw to all three.
async fn run_on_a_used_one(rig: &Rig, job: impl Fn() -> Start) -> Outcome {
    let began = Instant::now();
    loop {
        let (before, outcome) = (next_supervisor(rig).await, rig.run(job()).await);
        if next_supervisor(rig).await == before {
            return outcome;
        }
        assert!(began.elapsed() < PATIENCE, "no supervisor took a second job");
    }
}

/// Starts a job in the directory that an earlier one has left.
async fn start_in_a_used_entry(rig: &Rig, script: &str) -> AttemptId {
    let (began, inode) = (Instant::now(), |attempt| fs::metadata(rig.entry(attempt)).unwrap().ino());
    loop {
        let earlier = rig.start(rig.job("echo earlier; exit 9")).await;
        rig.outcome(earlier).await;
        let used = inode(earlier);
        rig.settle(earlier).await;
        eventually("the entry to go", || !rig.entry(earlier).exists()).await;
        _ = fs::remove_file(rig.path("pids"));
        let attempt = rig.start(rig.job(script)).await;
        rig.pids(1).await;
        if inode(attempt) == used {
            return attempt;
        }
        rig.kill(attempt).await;
        rig.outcome(attempt).await;
        assert!(began.elapsed() < PATIENCE, "no entry was used again");
    }
}

#[tokio::test]
async fn a_later_job_starts_or_fails_exactly_as_a_first_one_does() {
    if !shares_supervisors() {
        return;
    }
    let mut rig = Rig::attached(&[]).await;
    let here = rig.dir.path().display().to_string();
    for (name, text, mode) in [("bare", "echo no interpreter line", 0o755), ("sh", "", 0o644)] {
        fs::write(rig.path(name), text).unwrap();
        fs::set_permissions(rig.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    for (argv, cwd) in [
        (&["/bin/sh", "-c", PROBE][..], ""),
        (&["sh", "-c", PROBE], "."),
        (&["./bare"], &here),
        (&["./sh"], &here),
        (&["no-such-program"], ""),
        (&["/bin/true"], "/no/such/directory"),
        (&["/bin/sh", "-c", "exit 127"], ""),
    ] {
        rig.restart_agent().await;
        let job = || {
            let env = [("PATH".into(), format!("/no/such:{here}:/usr/bin:/bin")), ("HOME".into(), "a b".into())];
            Start { cwd: cwd.into(), env: env.into(), ..rig.program(argv) }
        };
        let (first, mut later) = (rig.run(job()).await, run_on_a_used_one(&rig, job).await);
        later.runtime = first.runtime;
        assert_eq!(later, first, "{argv:?}");
    }
}

#[tokio::test]
async fn a_later_job_times_out_with_its_whole_tree_and_an_idle_supervisor_goes() {
    if !shares_supervisors() {
        return;
    }
    let rig = Rig::attached(&[]).await;
    let job =
        || Start { timeout: Some(Duration::from_secs(1)), ..rig.job(r#"setsid sh -c "$HOLD" & printf $!; hold"#) };
    let outcome = run_on_a_used_one(&rig, job).await;
    assert_eq!(outcome.ending, Ending::TimedOut);
    // On a stalled machine the time can be up before the job has printed.
    assert!(stdout(&outcome).parse().ok().is_none_or(|descendant| !exists(descendant)));
    let supervisor = next_supervisor(&rig).await;
    eventually("the idle supervisor to go", || !exists(supervisor)).await;
}

#[tokio::test]
async fn no_job_follows_one_that_had_a_secret_left_a_daemon_or_named_another_user() {
    let rig = Rig::attached(&[]).await;
    let mut secret = Delivery { variable: "TOKEN".into(), ..Delivery::default() };
    secret.value.0 = b"correct horse"[..].into();
    for start in [
        Start { secrets: vec![secret], ..rig.job("printf $PPID") },
        rig.job(r#"printf $PPID; sh -c "$HOLD" >/dev/null 2>&1 &"#),
        rig.job(r#"printf $PPID; sh -c "$HOLD" &"#),
        Start { user: rustix::process::geteuid().as_raw().to_string(), ..rig.job("printf $PPID") },
    ] {
        let supervisor: i32 = stdout(&rig.run(start).await).parse().unwrap();
        for _ in 0..5 {
            assert_ne!(next_supervisor(&rig).await, supervisor);
        }
    }
}

#[tokio::test]
async fn jobs_of_any_user_but_root_have_neither_a_parent_nor_a_session_in_common() {
    let rig = Rig::attached(&[]).await;
    let user = if rustix::process::geteuid().is_root() { "nobody" } else { "" };
    let mut seen = BTreeSet::from([next_supervisor(&rig).await]);
    for _ in 0..5 {
        let start = Start { user: user.into(), ..rig.program(&["cut", "-d", " ", "-f4,6", "/proc/self/stat"]) };
        let outcome = rig.run(start).await;
        let (parent, session) = stdout(&outcome).trim().split_once(' ').unwrap();
        assert!(parent == session && seen.insert(parent.parse().unwrap()));
    }
}

#[tokio::test]
async fn another_users_job_finds_an_unused_supervisor_waiting_and_does_without_a_dead_one() {
    let rig = Rig::attached(&[]).await;
    let user = if rustix::process::geteuid().is_root() { "nobody" } else { "" };
    let next = async || {
        let start = Start { user: user.into(), ..rig.program(&["sh", "-c", "printf $PPID"]) };
        let used: i32 = stdout(&rig.run(start).await).parse().unwrap();
        eventually("the used supervisor to go", || !exists(used)).await;
        (used, children(rig.agent_pid()))
    };
    let (began, mut waiting) = (Instant::now(), Vec::new());
    // On a stalled machine one can be let go before the next job comes.
    loop {
        let (used, unused) = next().await;
        assert!(unused.len() <= 1, "{unused:?}");
        if std::mem::replace(&mut waiting, unused) == [used] {
            break;
        }
        assert!(began.elapsed() < PATIENCE, "no job found a supervisor waiting");
    }
    for pid in waiting {
        _ = rustix::process::kill_process(rustix::process::Pid::from_raw(pid).unwrap(), Signal::KILL);
        eventually("the unused supervisor to end", || !exists(pid)).await;
    }
    next().await;
    eventually("the agent to rest", || children(rig.agent_pid()).is_empty()).await;
}

#[tokio::test]
async fn a_supervisor_that_died_while_idle_costs_no_job() {
    let rig = Rig::attached(&[]).await;
    let supervisor = next_supervisor(&rig).await;
    _ = rustix::process::kill_process(rustix::process::Pid::from_raw(supervisor).unwrap(), Signal::TERM);
    eventually("the supervisor to end", || !runs(supervisor)).await;
    assert_ne!(next_supervisor(&rig).await, supervisor);
}

#[tokio::test]
async fn a_job_in_a_used_entry_is_taken_over_by_the_next_agent() {
    let mut rig = Rig::attached(&[]).await;
    let attempt = start_in_a_used_entry(&rig, "echo $$ >>pids; hold; echo later; exit 4").await;
    rig.restart_agent().await;
    rig.release();
    let outcome = rig.outcome(attempt).await;
    assert_eq!((outcome.exit_code, stdout(&outcome)), (Some(4), "later\n"));
}

#[tokio::test]
async fn a_job_in_a_used_entry_is_ended_when_its_supervisor_is_killed() {
    let rig = Rig::attached(&[]).await;
    let script = r#"echo $$ >main; echo $PPID >>pids; exec env -u LEASEHAND_OUTPUT sh -c "$HOLD""#;
    let attempt = start_in_a_used_entry(&rig, script).await;
    signal(rig.pids(1).await[0], Signal::KILL);
    let outcome = rig.outcome(attempt).await;
    assert_eq!((outcome.ending, outcome.ran), (Ending::Unknown, true));
    assert!(!runs(fs::read_to_string(rig.path("main")).unwrap().trim().parse().unwrap()));
}

#[tokio::test]
async fn a_child_that_hangs_before_its_exec_is_ended_when_its_supervisor_is_killed() {
    // An exec waits for as long as another process holds a lease on the program.
    const LEASE: &str = "import fcntl, os, signal, sys
signal.signal(signal.SIGIO, lambda *_: print('awaited', flush=True))
fcntl.fcntl(os.open(sys.argv[1], os.O_WRONLY), fcntl.F_SETLEASE, fcntl.F_WRLCK)
print('held', flush=True)
sys.stdin.read()";
    for earlier_jobs in [0, 3] {
        let rig = Rig::attached(&[]).await;
        fs::write(rig.path("slow"), "#!/bin/sh\ntouch ran").unwrap();
        fs::set_permissions(rig.path("slow"), fs::Permissions::from_mode(0o755)).unwrap();
        let mut holder = Command::new("python3");
        holder.args(["-c", LEASE]).arg(rig.path("slow")).stdin(Stdio::piped());
        let mut holder = holder.stdout(fs::File::create(rig.path("said")).unwrap()).spawn().unwrap();
        let has_said = |word| fs::read_to_string(rig.path("said")).unwrap().contains(word);
        eventually("the lease", || has_said("held")).await;
        for _ in 0..earlier_jobs {
            next_supervisor(&rig).await;
        }
        let attempt = rig.start(Start { argv: vec!["./slow".into()], ..rig.job("") }).await;
        eventually("the exec to wait", || has_said("awaited")).await;
        let with_child = |supervisor| Some((supervisor, children(supervisor).pop()?));
        let (supervisor, child) = children(rig.agent_pid()).into_iter().find_map(with_child).unwrap();
        signal(supervisor, Signal::KILL);
        assert_eq!(rig.outcome(attempt).await.ending, Ending::Unknown);
        assert!(!runs(child) && !rig.path("ran").exists());
        drop(holder.stdin.take());
        holder.wait().unwrap();
    }
}

#[tokio::test]
async fn a_record_that_a_crash_left_under_another_name_is_not_that_attempts_result() {
    let mut rig = Rig::attached(&[]).await;
    let (earlier, later) = (rig.start(rig.job("exit 0")).await, rig.job("").attempt);
    rig.outcome(earlier).await;
    rig.stop_agent(Signal::KILL);
    fs::rename(rig.entry(earlier), rig.entry(later)).unwrap();
    fs::write(rig.path("boot"), "second").unwrap();
    assert!(rig.restart_agent().await.attempts.is_empty() && !rig.entry(later).exists());
}
