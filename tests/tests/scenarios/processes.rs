//! What a job's processes get, and what becomes of them.

use std::time::Duration;

use leasehand_client::{JobState, RunId, RunState, Step};
use leasehand_tests::harness::procfs::{self, Signal};
use leasehand_tests::harness::{Cluster, GATE, is_root, skip, wait_until};

const TREE: &str = r#"
    sh -c 'sh -c "echo \$\$ > grandchild; exec sleep 600" & wait' &
    setsid sh -c 'echo $$ > setsid; exec sleep 600' &
    (setsid sh -c 'echo $$ > orphan; exec sleep 600' &)
    sh -c 'trap "" TERM; echo $$ > stubborn; while :; do sleep 1; done' &
    echo $$ > main
    wait"#;

async fn start_tree(cluster: &Cluster, timeout: Option<Duration>) -> (RunId, Vec<u32>) {
    let mut step = cluster.shell(TREE);
    (step.timeout, step.grace) = (timeout, Some(Duration::from_millis(300)));
    let run = cluster.submit("h1", step).await;
    let mut pids = Vec::new();
    for name in ["grandchild", "setsid", "orphan", "stubborn", "main"] {
        pids.push(cluster.sandbox.pid_in(name).await);
    }
    (run, pids)
}

async fn assert_nothing_is_left(cluster: &Cluster, pids: &[u32]) {
    let left: Vec<_> = pids.iter().filter(|pid| procfs::exists(**pid)).collect();
    assert!(left.is_empty(), "of {pids:?}, {left:?} outlived the job");
    wait_until("the supervisor to be reaped", || cluster.agents[0].descendants().is_empty()).await;
}

#[tokio::test]
async fn a_cancel_leaves_no_descendant_and_no_zombie() {
    let cluster = Cluster::start(1).await;
    let (run, pids) = start_tree(&cluster, None).await;
    assert!(pids.iter().all(|pid| cluster.agents[0].descendants().contains(pid)));
    cluster.cli(["cancel", &run.to_string()]).run().await.exits(0);
    let ended = cluster.transcript(run).await;
    assert_eq!((ended.run().state, ended.job().state), (RunState::Cancelled, JobState::Cancelled));
    assert_nothing_is_left(&cluster, &pids).await;
}

#[tokio::test]
async fn a_time_out_leaves_no_descendant_and_no_zombie() {
    let cluster = Cluster::start(1).await;
    let (run, pids) = start_tree(&cluster, Some(Duration::from_secs(2))).await;
    let ended = cluster.transcript(run).await;
    assert_eq!((ended.run().state, ended.job().state), (RunState::Failed, JobState::TimedOut));
    assert_nothing_is_left(&cluster, &pids).await;
}

#[tokio::test]
async fn a_cancelled_job_may_clean_up_within_its_grace() {
    let cluster = Cluster::start(1).await;
    let mut step = cluster.shell("trap 'sleep 0.3; echo cleaned; exit 9' TERM; echo $$ > main; sleep 600 & wait");
    step.grace = Some(Duration::from_secs(600));
    let run = cluster.submit("h1", step).await;
    cluster.sandbox.pid_in("main").await;
    cluster.client.cancel(&run.to_string()).await.unwrap();
    let ended = cluster.transcript(run).await;
    assert_eq!((ended.job().state, ended.stdout().as_str()), (JobState::Cancelled, "cleaned\n"));
}

#[tokio::test]
async fn a_job_that_starts_a_daemon_returns_and_the_daemon_lives() {
    let cluster = Cluster::start(1).await;
    // The daemon keeps the job's pipes, and later writes more to them than a pipe holds.
    let daemon = format!("echo $$ > daemon; {GATE}; head -c 1000000 /dev/zero && echo $$ > wrote; exec sleep 600");
    let ended = cluster.execute("h1", cluster.shell(&format!("sh -c '{daemon}' & echo started"))).await;
    assert_eq!((ended.job().state, ended.stdout().as_str()), (JobState::Succeeded, "started\n"));
    let daemon = cluster.sandbox.pid_in("daemon").await;
    cluster.open_gate();
    assert_eq!(cluster.sandbox.pid_in("wrote").await, daemon);
    assert!(procfs::is_alive(daemon));
    assert_eq!(cluster.transcript(ended.run().id).await.stdout(), "started\n");
}

#[tokio::test]
async fn a_password_prompt_fails_at_once_and_is_shown() {
    let mut cluster = Cluster::start(0).await;
    // An agent that was started by hand has a terminal, where a prompt would wait for ever.
    let agent = cluster.agent("h1", &cluster.token(&[]).await).on_terminal();
    cluster.start_agent("h1", agent).await;
    let prompt = "printf 'Password: ' >&2; read -r secret < /dev/tty || read -r secret";
    cluster.cli(["run", "h1", "--shell", prompt]).run().await.exits(1).says("h1: Password: ");
}

#[tokio::test]
async fn a_job_whose_supervisor_is_killed_is_lost_and_dead() {
    let cluster = Cluster::start(1).await;
    let run = cluster.submit("h1", cluster.shell("echo $$ > main; exec sleep 600")).await;
    let main = cluster.sandbox.pid_in("main").await;
    let supervisor = procfs::parent(main).unwrap();
    assert!(cluster.agents[0].descendants().contains(&supervisor));
    procfs::signal(supervisor, Signal::KILL);
    let ended = cluster.transcript(run).await;
    assert_eq!(ended.job().state, JobState::Lost);
    assert!(ended.job().reason.contains("supervisor"), "{:?}", ended.job());
    wait_until("the job to die", || !procfs::is_alive(main)).await;
}

#[tokio::test]
async fn finished_jobs_leave_the_agent_no_descriptor_and_no_zombie() {
    let cluster = Cluster::start(1).await;
    let agent = &cluster.agents[0];
    let burst = async || {
        let jobs = (0..20).map(|_| cluster.execute("h1", Step::shell("seq 5000")));
        assert!(futures::future::join_all(jobs).await.iter().all(|ended| ended.job().state == JobState::Succeeded));
        wait_until("the supervisors to be reaped", || agent.descendants().is_empty()).await;
    };
    burst().await;
    let before = procfs::descriptors(agent.pid());
    burst().await;
    wait_until("the descriptors to be closed", || procfs::descriptors(agent.pid()) <= before).await;
}

#[tokio::test]
async fn arguments_and_variables_arrive_as_they_were_typed() {
    let cluster = Cluster::start(1).await;
    let odd = "a  b; $(id) '{{ x }}' \"*\"";
    let run =
        cluster.cli(["run", "h1", "--json", "--", "printf", "%s|", odd, "", "--json"]).run().await.exits(0).json();
    assert_eq!(run["jobs"][0]["stdout"], format!("{odd}||--json|"));

    let script = r#"printf '%s|' "$ODD" "$PWD" "$LEASEHAND_HOST" "$LEASEHAND_RUN" "$LEASEHAND_ATTEMPT""#;
    let options = ["--env", &format!("ODD={odd}"), "--cwd", "/usr", "--json", "--shell", script];
    let run = cluster.cli(["run", "h1"]).args(options).run().await.exits(0).json();
    assert_eq!(run["jobs"][0]["stdout"], format!("{odd}|/usr|h1|{}|1|", run["id"].as_str().unwrap()));
}

#[tokio::test]
async fn a_job_does_not_inherit_the_join_token() {
    let mut cluster = Cluster::start(0).await;
    let token = cluster.token(&[]).await;
    let agent = cluster.agent("h1", &token).without("--token").env("LEASEHAND_TOKEN", &token);
    cluster.start_agent("h1", agent).await;
    let environment = cluster.execute("h1", Step::exec(["env"])).await.stdout();
    assert!(environment.contains("LEASEHAND_HOST=h1") && !environment.contains(&token), "{environment}");
}

#[tokio::test]
async fn a_job_runs_as_the_user_that_it_names() {
    if !is_root() {
        return skip("root");
    }
    let cluster = Cluster::start(1).await;
    let expected = cluster.sandbox.program("id").args(["nobody"]).run().await.exits(0).stdout;
    let script = r#"id; echo key=value > "$LEASEHAND_OUTPUT""#;
    let ran = cluster.cli(["run", "h1", "--user", "nobody", "--shell", script]).run().await.exits(0);
    assert_eq!(ran.stdout, format!("h1: {expected}"));
}
