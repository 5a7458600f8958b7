//! One agent process with its directory and its gateway, and the means to watch its jobs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use leasehand_model::link::Start;
use leasehand_model::{AttemptId, Outcome, RunId, Stream};
use leasehand_proto::v1::order::Command as Order;
use leasehand_proto::{Wire, v1};
use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use crate::gateway::Gateway;

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const AGENT: &str = env!("CARGO_BIN_EXE_leasehand-agent");

static SERIAL: AtomicU64 = AtomicU64::new(1);

pub struct Rig {
    pub gateway: Arc<Gateway>,
    pub dir: TempDir,
    agent: Option<Child>,
}

impl Rig {
    pub async fn new() -> Rig {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("boot"), "first\n").unwrap();
        Rig { gateway: Gateway::start().await, dir, agent: None }
    }

    pub async fn attached(flags: &[&str]) -> Rig {
        let mut rig = Rig::new().await;
        rig.start_agent(rig.agent_command(AGENT).args(flags)).await;
        rig
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// `program`, with the agent's settings in its environment.
    pub fn agent_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.stdin(Stdio::null()).env("LEASEHAND_LOG", "error").env("LEASEHAND_NAME", "web-1");
        command.env("LEASEHAND_DIR", self.path("state")).env("LEASEHAND_BOOT_ID_FILE", self.path("boot"));
        command
            .env("LEASEHAND_CONTROLLER", &self.gateway.address)
            .env("LEASEHAND_TOKEN", self.gateway.token.to_string());
        command
    }

    /// Returns the new agent's hello.
    pub async fn start_agent(&mut self, command: &mut Command) -> v1::Hello {
        self.stop_agent(Signal::KILL);
        self.gateway.state().link = None;
        self.agent = Some(command.spawn().unwrap());
        self.gateway.until("an attach", |state| state.link.as_ref().and(state.attaches.last()?.hello.clone())).await
    }

    pub async fn restart_agent(&mut self) -> v1::Hello {
        self.start_agent(&mut self.agent_command(AGENT)).await
    }

    pub fn agent_pid(&self) -> i32 {
        self.agent.as_ref().unwrap().id() as i32
    }

    /// Returns whether it exited with 0.
    pub fn stop_agent(&mut self, with: Signal) -> bool {
        self.agent.take().is_some_and(|mut agent| {
            signal(agent.id() as i32, with);
            agent.wait().unwrap().success()
        })
    }

    /// A shell job in the rig's directory. Its `hold` waits until the rig has a file `go`, or is gone.
    pub fn job(&self, script: &str) -> Start {
        let hold = r#"hold() { while [ -e "$RIG/boot" ] && [ ! -e "$RIG/go" ]; do sleep 0.05; done; }"#;
        let mut start = self.program(&["sh", "-c", &format!("{hold}\n{script}")]);
        start.cwd = self.dir.path().display().to_string();
        start.env.extend([("RIG".into(), start.cwd.clone()), ("HOLD".into(), format!("{hold}; hold"))]);
        start
    }

    pub fn program(&self, argv: &[&str]) -> Start {
        Start {
            attempt: AttemptId {
                run: RunId::new(SERIAL.fetch_add(1, Ordering::Relaxed), 0),
                number: 1,
                ..Default::default()
            },
            argv: argv.iter().map(|word| word.to_string()).collect(),
            grace: Duration::from_millis(300),
            max_output: u64::MAX,
            ..Start::default()
        }
    }

    pub fn release(&self) {
        fs::write(self.path("go"), "").unwrap();
    }

    pub async fn start(&self, start: Start) -> AttemptId {
        let attempt = start.attempt;
        self.gateway.order(Order::Start(start.to_wire())).await;
        attempt
    }

    pub async fn kill(&self, attempt: AttemptId) {
        self.gateway.order(Order::Kill(attempt.to_string())).await;
    }

    pub async fn settle(&self, attempt: AttemptId) {
        self.gateway.order(Order::Settled(attempt.to_string())).await;
    }

    pub async fn outcome(&self, attempt: AttemptId) -> Outcome {
        let report = self.gateway.until("a report", |state| state.reports.get(&attempt.to_string()).cloned()).await;
        Outcome::from_wire(report).unwrap()
    }

    pub async fn run(&self, start: Start) -> Outcome {
        self.outcome(self.start(start).await).await
    }

    pub async fn read(&self, attempt: AttemptId, offset: u64, last: bool) -> v1::SpoolAnswer {
        let id = SERIAL.fetch_add(1, Ordering::Relaxed);
        let read = v1::SpoolRead { id, attempt: attempt.to_string(), stream: 0, offset, wait_ms: 60_000, last };
        self.gateway.send(v1::gateway_message::Body::Read(read)).await;
        self.gateway.until("an answer", |state| state.answers.get(&id).cloned()).await
    }

    /// The stored chunks of a stream joined up, which may overlap but leave no gap.
    pub fn stored(&self, attempt: AttemptId, stream: Stream) -> Vec<u8> {
        let mut all = Vec::new();
        for chunk in &self.gateway.state().chunks {
            if chunk.attempt == attempt.to_string() && chunk.stream == Wire::<i32>::to_wire(stream) {
                assert!(chunk.offset as usize <= all.len(), "a gap before {}", chunk.offset);
                all.extend_from_slice(chunk.data.get(all.len() - chunk.offset as usize..).unwrap_or_default());
            }
        }
        all
    }

    /// The pids that a job has written to the file `pids`, once there are `count`.
    pub async fn pids(&self, count: usize) -> Vec<i32> {
        let read = || fs::read_to_string(self.path("pids")).unwrap_or_default();
        eventually("the job's pids", || read().lines().count() == count).await;
        read().lines().map(|pid| pid.parse().unwrap()).collect()
    }

    pub fn entry(&self, attempt: AttemptId) -> PathBuf {
        self.path("state/journal").join(attempt.to_string())
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.stop_agent(Signal::KILL);
    }
}

pub async fn eventually(what: &str, condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub fn signal(pid: i32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// True of a zombie too.
pub fn exists(pid: i32) -> bool {
    Path::new(&format!("/proc/{pid}")).exists()
}

pub fn runs(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn stdout(outcome: &Outcome) -> &str {
    str::from_utf8(&outcome.stdout.tail).unwrap()
}

/// What `seq 1 last` prints.
pub fn sequence(last: u32) -> Vec<u8> {
    (1..=last).flat_map(|number| format!("{number}\n").into_bytes()).collect()
}
