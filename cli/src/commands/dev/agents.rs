//! The agent processes of `dev`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use futures::future::{join_all, select_all};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

use crate::exit::Failure;

const SHOWN_LOG_LINES: usize = 15;
const REBOOT_COMMAND: &str = "LEASEHAND_REBOOT_COMMAND";
/// Trying out a workflow must not reboot the developer's own machine.
const NO_REBOOT: &str = "echo 'dev hosts do not reboot; set LEASEHAND_REBOOT_COMMAND to a stand-in' >&2; exit 1";

#[derive(Default)]
pub struct Agents(Vec<Agent>);

struct Agent {
    name: String,
    log: PathBuf,
    process: Child,
}

impl Agents {
    /// It must be called on the main thread: the agent is killed when the thread that started it ends.
    pub fn spawn(&mut self, dir: &Path, name: &str, controller: &str, token: &str) -> Result<(), Failure> {
        let home = dir.join("agents");
        let log = home.join(format!("{name}.log"));
        let start = || {
            fs::create_dir_all(&home)?;
            Command::new(std::env::current_exe()?)
                .args(["agent", "--name", name, "--controller", controller])
                .args(["--die-with", &std::process::id().to_string(), "--dir"])
                .arg(home.join(name))
                .env("LEASEHAND_TOKEN", token)
                .env(REBOOT_COMMAND, std::env::var_os(REBOOT_COMMAND).unwrap_or(NO_REBOOT.into()))
                .env_remove("LEASEHAND_CONFIG")
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(File::create(&log)?)
                // Ctrl-C must reach only us, so that the agents are still there to carry out the cancel.
                .process_group(0)
                .kill_on_drop(true)
                .spawn()
        };
        let process = start().map_err(|error| Failure::internal(format_args!("cannot start agent {name}: {error}")))?;
        self.0.push(Agent { name: name.to_owned(), log, process });
        Ok(())
    }

    /// Waits for any agent to exit. There must be at least one.
    pub async fn first_exit(&mut self) -> Failure {
        let (_, index, _) = select_all(self.0.iter_mut().map(|agent| Box::pin(agent.process.wait()))).await;
        self.failure(&self.0[index].name, "exited")
    }

    /// Quotes the end of the agent's log, which may be about to go with the temporary directory.
    pub fn failure(&self, name: &str, what: &str) -> Failure {
        let agent = self.0.iter().find(|agent| agent.name == name);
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
        join_all(self.0.into_iter().map(stop)).await;
    }
}
