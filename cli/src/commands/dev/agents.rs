//! The agent processes of `dev`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use futures::future::{join_all, select_all};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use tokio::process::{Child, Command};

use crate::exit::Failure;

const SHOWN_LOG_LINES: usize = 15;
const REBOOT_COMMAND: &str = "LEASEHAND_REBOOT_COMMAND";
/// Trying out a workflow must not reboot the developer's own machine.
const NO_REBOOT: &str = "echo 'dev hosts do not reboot; set LEASEHAND_REBOOT_COMMAND to a stand-in' >&2; exit 1";

pub struct Agents {
    running: Vec<Agent>,
    /// The limit that `dev` was started with, which agents pass on to their jobs.
    open_files: Option<u64>,
}

struct Agent {
    name: String,
    log: PathBuf,
    process: Child,
}

impl Agents {
    pub fn new(open_files: Option<u64>) -> Agents {
        Agents { running: Vec::new(), open_files }
    }

    /// It must be called on the main thread: the agent is killed when the thread that started it ends.
    pub fn spawn(&mut self, dir: &Path, name: &str, controller: &str, token: &str) -> Result<(), Failure> {
        let home = dir.join("agents");
        let log = home.join(format!("{name}.log"));
        let start = || {
            fs::create_dir_all(&home)?;
            command_with_open_files(&std::env::current_exe()?, self.open_files)
                .args(["agent", "--name", name, "--controller", controller])
                .args(["--die-with", &std::process::id().to_string(), "--dir"])
                .arg(home.join(name))
                .env("LEASEHAND_TOKEN", token)
                .env(REBOOT_COMMAND, std::env::var_os(REBOOT_COMMAND).unwrap_or(NO_REBOOT.into()))
                .env_remove("LEASEHAND_CONFIG")
                .env_remove("LEASEHAND_RELAY")
                .env_remove("LEASEHAND_PROXY")
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(File::create(&log)?)
                // Ctrl-C must reach only us, so that the agents are still there to carry out the cancel.
                .process_group(0)
                .kill_on_drop(true)
                .spawn()
        };
        let process = start().map_err(|error| Failure::internal(format_args!("cannot start agent {name}: {error}")))?;
        self.running.push(Agent { name: name.to_owned(), log, process });
        Ok(())
    }

    /// Waits for any agent to exit. There must be at least one.
    pub async fn first_exit(&mut self) -> Failure {
        let (_, index, _) = select_all(self.running.iter_mut().map(|agent| Box::pin(agent.process.wait()))).await;
        self.failure(&self.running[index].name, "exited")
    }

    /// Quotes the end of the agent's log, which may be about to go with the temporary directory.
    pub fn failure(&self, name: &str, what: &str) -> Failure {
        let agent = self.running.iter().find(|agent| agent.name == name);
        let log = agent.and_then(|agent| fs::read_to_string(&agent.log).ok()).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        let end = lines[lines.len().saturating_sub(SHOWN_LOG_LINES)..].join("\n  ");
        Failure::internal(format_args!("agent {name} {what}; its log ends:\n  {end}"))
    }

    /// Sends TERM, and KILL to those that are still there after `limit`.
    pub async fn stop(self, limit: Duration) {
        let stop = async |Agent { mut process, .. }| {
            // An id is given only until the process is reaped, so it cannot be another's.
            if let Some(pid) = process.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
                _ = kill_process(pid, Signal::TERM);
            }
            if tokio::time::timeout(limit, process.wait()).await.is_err() {
                _ = process.kill().await;
            }
        };
        join_all(self.running.into_iter().map(stop)).await;
    }
}

#[allow(unsafe_code)]
fn command_with_open_files(program: &Path, current: Option<u64>) -> Command {
    let (mut command, limit) = (Command::new(program), Rlimit { current, ..getrlimit(Resource::Nofile) });
    // SAFETY: between fork and exec the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
    command
}
