//! Runs a facts program, for a bounded time and a bounded output.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitStatus};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

use super::local::MAX_SOURCE_BYTES;
use crate::children::Exits;
use crate::disk;
use crate::process_tree::Process;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it kills the program's process group, unless the program has ended.
struct Running {
    pid: Pid,
    process: Option<Process>,
}

/// Returns what the program printed. One that prints past the limit is killed, and a little more than that is returned.
pub async fn run(path: &Path, exits: &Exits) -> Result<Vec<u8>, String> {
    let (mut exits, program) = (exits.subscribe(), path.to_owned());
    let (running, stdout) = disk::run(move || spawn(&program)).await.map_err(|error| match error.raw_os_error() {
        Some(libc::ENOEXEC) => "it is executable, but no program; begin it with #!, or chmod -x it".to_owned(),
        _ => format!("it cannot be run: {error}"),
    })?;
    let mut stdout = Receiver::from_owned_fd(stdout.into()).map_err(|error| error.to_string())?;
    let (mut printed, mut is_open) = (Vec::new(), true);
    let mut deadline = std::pin::pin!(tokio::time::sleep(TIMEOUT));
    let status = loop {
        tokio::select! {
            read = stdout.read_buf(&mut printed), if is_open => is_open = matches!(read, Ok(1..)),
            exit = exits.recv() => match exit {
                Ok((pid, status)) if pid == running.pid => break status,
                _ => {}
            },
            () = &mut deadline => return Err(format!("it did not end within {} s", TIMEOUT.as_secs())),
        }
        if printed.len() > MAX_SOURCE_BYTES {
            return Ok(printed);
        }
    };
    // All that it printed is in the pipe by now. Waiting for the end would be waiting for a daemon that it has left.
    let mut piece = vec![0; 16 << 10];
    while printed.len() <= MAX_SOURCE_BYTES
        && let Ok(length @ 1..) = rustix::io::read(&stdout, &mut piece[..])
    {
        printed.extend(&piece[..length]);
    }
    check(status).map(|()| printed)
}

fn spawn(program: &Path) -> io::Result<(Running, std::process::ChildStdout)> {
    let mut command = Command::new(program);
    // The agent's own environment can hold a join token.
    command.env_clear().envs(crate::supervisor::inherited_variables());
    let mut child =
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let running = Running { pid: Pid::from_child(&child), process: Process::of(child.id() as i32) };
    Ok((running, child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?))
}

fn check(status: WaitStatus) -> Result<(), String> {
    match (status.exit_status(), status.terminating_signal()) {
        (Some(0), _) => Ok(()),
        (Some(code), _) => Err(format!("it exited with code {code}")),
        (None, signal) => Err(format!("it died of signal {}", signal.unwrap_or_default())),
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.process.is_some_and(Process::exists) {
            let _ = rustix::process::kill_process_group(self.pid, Signal::KILL);
        }
    }
}
