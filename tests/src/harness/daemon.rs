//! A controller or agent that a test can kill, freeze and restart.

use std::fs;
use std::time::Duration;

use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use super::procfs::{self, Signal};
use super::{Launch, Output, Process, wait_until};

/// A long-running process and the way to start it again.
pub struct Daemon {
    /// What the next start runs. A test may change it.
    pub launch: Launch,
    /// Its `--dir`.
    pub dir: String,
    process: Option<Process>,
}

impl Daemon {
    /// Starts it, and does not wait for it to be ready.
    pub fn start(launch: Launch, dir: String) -> Daemon {
        Daemon { process: Some(launch.spawn()), launch, dir }
    }

    /// The process of its latest start. It must not have been killed or stopped.
    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("the daemon has not been killed")
    }

    /// The id of its [`process`](Self::process).
    pub fn pid(&self) -> u32 {
        self.process().pid()
    }

    /// Whether it has a process that has not ended.
    pub fn is_running(&self) -> bool {
        self.process.as_ref().is_some_and(|process| !process.has_exited())
    }

    /// Kills it with SIGKILL. What it started lives on.
    pub fn kill(&mut self) {
        self.process = None;
    }

    /// Kills it and all that it ever started, as a power cut would.
    pub fn power_off(&mut self) {
        procfs::kill_marked(self.launch.mark..=self.launch.mark);
        self.kill();
    }

    /// Sends SIGTERM, and waits for its end.
    pub async fn stop(&mut self) -> Output {
        self.process().signal(Signal::TERM);
        self.process.take().unwrap().wait().await
    }

    /// Stops it with SIGSTOP, and waits until all of its threads have stopped.
    pub async fn freeze(&self) {
        self.process().signal(Signal::STOP);
        let stopped = |task: fs::DirEntry| {
            matches!(procfs::state(task.file_name().to_str().unwrap().parse().unwrap()), Some('T') | None)
        };
        let tasks = || fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        wait_until("a daemon to freeze", || tasks().all(stopped)).await;
    }

    /// Stops only its threads of one name, for a while.
    pub async fn hold_threads(&self, name: &str, length: Duration) {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        let named =
            tasks.filter(|task| fs::read_to_string(task.path().join("comm")).is_ok_and(|own| own.trim() == name));
        let ids = Vec::from_iter(named.map(|task| Pid::from_raw(task.file_name().to_str().unwrap().parse().unwrap())));
        assert!(!ids.is_empty(), "no thread is named {name}");
        // Only the thread that has seized another may let it go.
        let hold = move || {
            for id in &ids {
                ptrace::seize(*id, ptrace::Options::empty()).and_then(|()| ptrace::interrupt(*id)).unwrap();
                waitpid(*id, Some(WaitPidFlag::__WALL)).unwrap();
            }
            std::thread::sleep(length);
            ids.into_iter().for_each(|id| ptrace::detach(id, None).unwrap());
        };
        tokio::task::spawn_blocking(hold).await.unwrap();
    }

    /// Lets it run again.
    pub fn thaw(&self) {
        self.process().signal(Signal::CONT);
    }

    /// Starts it again, killing it first if need be. It does not wait.
    pub fn restart(&mut self) {
        self.kill();
        self.process = Some(self.launch.spawn());
    }

    /// The processes that it started in any of its lives, at any remove: supervisors, jobs and their zombies.
    pub fn descendants(&self) -> Vec<u32> {
        let own = self.process.as_ref().map(Process::pid);
        procfs::marked(self.launch.mark..=self.launch.mark).into_iter().filter(|pid| Some(*pid) != own).collect()
    }
}
