//! What a job is given, and why one does not start.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use bytes::Bytes;
use leasehand_model::link::Task;
use leasehand_model::{Content, Ending, Upload};

use crate::rig::{AGENT, Rig, eventually, sequence, stdout};

fn upload_of(bytes: &[u8]) -> Option<Content> {
    let mut upload = Upload::default();
    (upload.sha256, upload.size) = (leasehand_transport::fingerprint(bytes), bytes.len() as u64);
    Some(Content::Uploaded(upload))
}

#[tokio::test]
async fn a_tiny_job_reports_everything_over_the_link_and_leaves_nothing() {
    let rig = Rig::attached(&[]).await;
    let connections = rig.gateway.state().connections;
    let job =
        rig.job(r#"printf 'a=1\r\nb=x=y\n' >$LEASEHAND_OUTPUT; printf $LEASEHAND_OUTPUT; printf '\377' >&2; exit 3"#);
    let attempt = rig.start(job).await;
    let outcome = rig.outcome(attempt).await;
    assert_eq!((outcome.ending, outcome.ran, outcome.exit_code), (Ending::Exited, true, Some(3)));
    assert_eq!(outcome.stderr.tail, [255][..]);
    assert_eq!(outcome.outputs, [("a".into(), "1".into()), ("b".into(), "x=y".into())].into());
    assert!(stdout(&outcome).starts_with('/') && !fs::exists(stdout(&outcome)).unwrap());
    assert_eq!(rig.gateway.state().connections, connections);
    assert!(rig.entry(attempt).exists());
    rig.settle(attempt).await;
    eventually("the entry to go", || !rig.entry(attempt).exists()).await;
}

#[tokio::test]
async fn a_job_inherits_no_secret_descriptor_signal_setting_or_terminal() {
    let mut rig = Rig::new().await;
    rig.start_agent(rig.agent_command("sh").args(["-c", "trap '' HUP QUIT; exec 7</dev/null; exec \"$0\"", AGENT]))
        .await;
    let environment = rig.run(rig.program(&["env"])).await;
    let names: Vec<_> = stdout(&environment).lines().filter_map(|line| Some(line.split_once('=')?.0)).collect();
    let always = ["HOME", "LEASEHAND_AGENT_DIR", "LEASEHAND_OUTPUT", "LOGNAME", "PATH", "SHELL", "USER"];
    let hosts_own = fs::read_to_string("/etc/environment").unwrap_or_default() + " LANG= TZ= XDG_RUNTIME_DIR=";
    let is_hosts_own = |name: &&str| !always.contains(name) && hosts_own.contains(&format!("{name}="));
    assert_eq!(Vec::from_iter(names.into_iter().filter(|name| !is_hosts_own(name))), always);
    let signals = rig.run(rig.program(&["grep", "-cE", "^Sig(Blk|Ign):.0+$", "/proc/self/status"])).await;
    assert_eq!(stdout(&signals), "2\n");
    assert_eq!(stdout(&rig.run(rig.program(&["ls", "/proc/self/fd"])).await), "0\n1\n2\n3\n");
    assert_eq!(stdout(&rig.run(rig.job("cat; (: </dev/tty) || echo none")).await), "none\n");
}

#[tokio::test]
async fn a_job_that_cannot_start_names_the_cause_and_the_thing() {
    let rig = Rig::attached(&[]).await;
    fs::write(rig.path("plain"), "").unwrap();
    fs::write(rig.path("script"), "#!/no/such/shell\n").unwrap();
    fs::set_permissions(rig.path("script"), fs::Permissions::from_mode(0o755)).unwrap();
    let here = rig.dir.path().to_str().unwrap();
    for (program, cwd, user, expected) in [
        ("no-such-program", "", "", "\"no-such-program\" was not found in PATH"),
        ("./plain", here, "", "\"./plain\" is not executable"),
        ("./script", here, "", "interpreter"),
        ("true", "/no/such/dir", "", "working directory \"/no/such/dir\": No such file"),
        ("true", "", "no-such-user", "no user \"no-such-user\""),
        ("true", "", "4294967295", "no user \"4294967295\""),
    ] {
        let mut start = rig.program(&[program]);
        (start.cwd, start.user) = (cwd.into(), user.into());
        let outcome = rig.run(start).await;
        assert_eq!((outcome.ending, outcome.ran, outcome.exit_code), (Ending::NotStarted, false, None));
        assert!(outcome.detail.contains(expected), "{}", outcome.detail);
    }
}

#[tokio::test]
async fn only_a_root_agent_runs_a_job_as_another_user() {
    let rig = Rig::attached(&[]).await;
    let script =
        "echo $USER $(id -G) $(cat /dev/stdin) >/dev/stdout; echo k=v >$LEASEHAND_OUTPUT; stat -c %a $LEASEHAND_OUTPUT";
    let mut start = rig.program(&["sh", "-c", script]);
    (start.user, start.stdin) = ("54321".into(), Some(Content::Inline("in".into())));
    let outcome = rig.run(start).await;
    if rustix::process::geteuid().is_root() {
        assert_eq!((stdout(&outcome), &*outcome.outputs["k"]), ("54321 65534 in\n600\n", "v"));
    } else {
        assert!(outcome.detail.contains("only an agent that runs as root"), "{}", outcome.detail);
    }
}

#[tokio::test]
async fn outputs_are_bounded_and_never_read_through_a_link() {
    let rig = Rig::attached(&[]).await;
    let long = rig.run(rig.job("echo first=1 >$LEASEHAND_OUTPUT; seq -f 'k=%g' 9000 >>$LEASEHAND_OUTPUT")).await;
    assert!(long.detail.contains("over its limit") && long.outputs["first"] == "1", "{long:?}");
    let linked = rig.run(rig.job("echo k=v >other; ln -sf $RIG/other $LEASEHAND_OUTPUT")).await;
    assert!(linked.outputs.is_empty() && linked.detail.contains("no longer a plain file"), "{linked:?}");
}

#[tokio::test]
async fn uploaded_input_is_resumed_and_verified_before_the_job_starts() {
    let rig = Rig::attached(&[]).await;
    let input = Bytes::from(sequence(30_000));
    rig.gateway.state().upload = input.clone();
    let mut start = rig.job("cat >copy");
    start.stdin = upload_of(&input);
    assert_eq!(rig.run(start).await.exit_code, Some(0));
    assert!(fs::read(rig.path("copy")).unwrap() == input && rig.gateway.state().downloads >= 3);

    let mut start = rig.job("true");
    start.stdin = upload_of(&vec![0; input.len()]);
    let damaged = rig.run(start).await;
    assert!(!damaged.ran && damaged.detail.contains("SHA-256"), "{damaged:?}");
}

#[tokio::test]
async fn a_job_that_is_cancelled_while_its_input_downloads_never_runs() {
    let rig = Rig::attached(&[]).await;
    let mut start = rig.job("true");
    start.stdin = upload_of(b"never sent");
    let attempt = rig.start(start).await;
    rig.gateway.until("a download", |state| (state.downloads > 0).then_some(())).await;
    rig.kill(attempt).await;
    let outcome = rig.outcome(attempt).await;
    assert_eq!((outcome.ending, outcome.ran), (Ending::Cancelled, false));
}

#[tokio::test]
async fn many_jobs_leave_no_descriptor_or_entry_behind() {
    let rig = Rig::attached(&[]).await;
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", rig.agent_pid())).unwrap().count();
    let before = descriptors();
    for _ in 0..20 {
        let mut attempts = Vec::new();
        for _ in 0..10 {
            attempts.push(rig.start(rig.program(&["echo", "hi"])).await);
        }
        for attempt in attempts {
            assert_eq!(stdout(&rig.outcome(attempt).await), "hi\n");
            rig.settle(attempt).await;
        }
    }
    eventually("an empty journal", || fs::read_dir(rig.path("state/journal")).unwrap().count() == 1).await;
    eventually("the descriptors to close", || descriptors() <= before).await;
}

#[tokio::test]
async fn a_task_of_an_unknown_kind_is_refused_and_its_arguments_are_not_run() {
    let rig = Rig::attached(&[]).await;
    let mut start = rig.job("touch ran");
    start.task = Some(Task::Unknown);
    let outcome = rig.run(start).await;
    assert_eq!((outcome.ending, outcome.ran), (Ending::NotStarted, false));
    assert!(outcome.detail.contains("upgrade") && !rig.path("ran").exists(), "{}", outcome.detail);
}

#[tokio::test]
async fn an_order_that_is_a_refusal_or_requires_an_unknown_feature_runs_nothing() {
    let rig = Rig::attached(&[]).await;
    let (mut refusal, mut newer) = (rig.job("touch ran"), rig.job("touch ran"));
    refusal.task = Some(Task::Refuse("its secret is gone".into()));
    newer.requires.push("from the future".into());
    for (start, reason) in [(refusal, "its secret is gone"), (newer, "upgrade it")] {
        let outcome = rig.run(start).await;
        assert_eq!((outcome.ending, outcome.ran), (Ending::NotStarted, false));
        assert!(outcome.detail.ends_with(reason) && !rig.path("ran").exists(), "{}", outcome.detail);
    }
}
