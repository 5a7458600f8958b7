//! Beside a heavy load, measures how soon a silent host's job is lost, and how long an unrelated command takes.

use std::cell::Cell;
use std::process::Stdio;
use std::time::{Duration, Instant, UNIX_EPOCH};

use futures::FutureExt;
use leasehand_client::{Client, JobState, RunId, Step, Timestamp, Update};
use leasehand_tests::harness::{Cluster, procfs};
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Scale;
use super::load::{self, Load, Shape};
use crate::fleet::{Cue, Fleet, HOLD};
use crate::measure::Target::AtMost;
use crate::measure::{judge, mebibytes};
use crate::scale::until_online;

/// Hosts that fall silent. A lease counts from the last heartbeat, so they do so in turns over one heartbeat's period,
/// and one of them has only just been heard.
const SILENT: usize = 10;
const HEARTBEATS_IN_A_LEASE: u32 = 5;
const IDLE_SAMPLES: usize = 40;
/// Between two commands, idle or not.
const PAUSE: Duration = Duration::from_millis(50);
/// After this long a command has failed, and a job that is not lost is no longer waited for.
const PATIENCE: Duration = Duration::from_secs(60);

pub async fn measure(shape: Shape, scale: Scale, lease: Duration) {
    let cluster = Cluster::builder().lease(lease).start().await;
    let (mut fleet, first_silent) = (Fleet::default(), scale.of(load::HOSTS));
    fleet.grow(&cluster, first_silent, load::GROUP).await;
    fleet.grow(&cluster, SILENT, "silent").await;
    until_online(&cluster, 1 + first_silent + SILENT).await;
    let (load, words) = Load::prepare(shape, &cluster.client, scale).await;
    println!("\nbeside {words}");

    let mut losses = JoinSet::new();
    for turn in 0..SILENT {
        let run = cluster.submit(&format!("sim-{}", first_silent + turn), Step::exec([HOLD])).await;
        cluster.wait_for_job(run, "a job to start", |job| job.state == JobState::Running).await;
        let client = cluster.client.clone();
        losses.spawn(async move { (turn, moment_of_loss(client, run).await) });
    }
    let mut idle = Vec::new();
    for _ in 0..scale.of(IDLE_SAMPLES).max(3) {
        idle.push(time_command(&cluster).await.expect("a command works on an idle cluster"));
    }

    let pid = cluster.controllers[0].pid();
    let began_at = Timestamp(UNIX_EPOCH.elapsed().unwrap().as_millis() as i64);
    let (began, cpu_before, running) = (Instant::now(), procfs::cpu_time(pid).unwrap(), load.start(&cluster.client));
    let lose_hosts = async {
        let mut silenced = Vec::new();
        for host in first_silent..first_silent + SILENT {
            sleep(lease / HEARTBEATS_IN_A_LEASE / SILENT as u32).await;
            fleet.cue(host..host + 1, Cue::Freeze);
            silenced.push(Instant::now());
        }
        let losses = timeout(lease + PATIENCE, losses.join_all()).await.ok()?;
        let waits = losses.into_iter().map(|(turn, at)| Some(at?.saturating_duration_since(silenced[turn])));
        waits.collect::<Option<Vec<_>>>()?.into_iter().max()
    };
    let done = Cell::new(false);
    let run_commands = async {
        let mut times = Vec::new();
        while !done.get() {
            times.push(time_command(&cluster).await);
        }
        times
    };
    let (lost_after, loaded) = tokio::join!(lose_hosts.inspect(|_| done.set(true)), run_commands);

    let cores = (procfs::cpu_time(pid).unwrap() - cpu_before).div_duration_f64(began.elapsed());
    let peak = mebibytes(procfs::peak_memory(pid).unwrap());
    println!("  the controller used {cores:.2} cores for {:.1?}, and at most {peak:.0} MiB", began.elapsed());
    let gave_up = running.stop(&cluster.client).await;
    let seconds = lost_after.map_or(f64::INFINITY, |wait| wait.as_secs_f64());
    judge("seconds until a client has seen a silent host's job lost", seconds, AtMost(lease.as_secs_f64() + 1.0));
    let failed = loaded.iter().filter(|time| time.is_none()).count();
    report_commands(idle, loaded.into_iter().map(|time| time.unwrap_or(PATIENCE)).collect());
    judge("commands and clients of the load that failed", (failed + gave_up) as f64, AtMost(0.0));
    let hosts = cluster.client.hosts(&format!("h1|group={}", load::GROUP)).await.unwrap();
    assert_eq!(hosts.len(), 1 + first_silent);
    let disturbed = hosts.iter().filter(|host| host.since > began_at).count();
    judge("other hosts that went offline", disturbed as f64, AtMost(0.0));
}

fn report_commands(mut idle: Vec<Duration>, mut loaded: Vec<Duration>) {
    idle.sort();
    loaded.sort();
    let (idle, median, slowest) = (idle[idle.len() / 2], loaded[loaded.len() / 2], loaded[loaded.len() - 1]);
    println!("  a command took {idle:.1?} when idle; {} took {median:.1?}, and at most {slowest:.1?}", loaded.len());
    judge("the median command / idle", median.div_duration_f64(idle), AtMost(10.0));
    judge("the slowest command / idle", slowest.div_duration_f64(idle), AtMost(10.0));
}

/// How long the CLI takes to run a command on the real agent, or `None` if it fails.
async fn time_command(cluster: &Cluster) -> Option<Duration> {
    sleep(PAUSE).await;
    let mut command = Command::from(cluster.cli(["run", "h1", "--", "/bin/echo", "hello"]).command());
    let began = Instant::now();
    let output = timeout(PATIENCE, command.stdin(Stdio::null()).kill_on_drop(true).output()).await.ok()?.unwrap();
    (output.status.success() && output.stdout == b"h1: hello\n").then(|| began.elapsed())
}

/// When a follower of the run learns that its job is lost, or `None` if it never does.
async fn moment_of_loss(client: Client, run: RunId) -> Option<Instant> {
    let mut follower = client.follow(run);
    loop {
        if let Update::Event(event) = follower.next().await?.ok()?
            && event.job.is_some_and(|job| job.state == JobState::Lost)
        {
            return Some(Instant::now());
        }
    }
}
