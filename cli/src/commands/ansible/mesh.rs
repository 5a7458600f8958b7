//! Sets an Ansible program up to reach its hosts over the mesh, and sees it to its end.

use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::process::Command;
use tokio::signal::unix::{self, SignalKind};

use super::settings::Settings;
use super::warm::{self, Broker};
use super::{DIR_VARIABLE, SSH, addresses, inventory};
use crate::console::Tone;
use crate::context::Context;
use crate::exit::{Code, Failure};
use crate::signals;

pub const RESULTS_CALLBACK: &str = "leasehand_results";
const CALLBACKS: [(&str, &str); 2] = [
    ("leasehand_hosts", include_str!("../../../ansible/callbacks/leasehand_hosts.py")),
    (RESULTS_CALLBACK, include_str!("../../../ansible/callbacks/leasehand_results.py")),
];

/// A private folder with our links, plugins and socket. It is removed when this is dropped.
pub struct Mesh {
    dir: TempDir,
    terminations: unix::Signal,
    hangups: unix::Signal,
    /// A terminal sends Ctrl-C to Ansible itself.
    _interrupts: unix::Signal,
}

pub struct Ended {
    pub code: Code,
    pub was_terminated: bool,
}

impl Mesh {
    pub fn new(parent: &Path) -> Result<Mesh, Failure> {
        // Listening comes first, so that no signal can leave the folder behind.
        let (terminations, hangups) =
            (signals::listen(SignalKind::terminate())?, signals::listen(SignalKind::hangup())?);
        let _interrupts = signals::interrupts()?;
        Ok(Mesh { dir: furnish(parent).map_err(unprepared)?, terminations, hangups, _interrupts })
    }

    pub fn inventory(&self) -> PathBuf {
        self.dir.path().join("bin").join(inventory::LINK)
    }

    pub fn command(&self, program: &str, settings: &Settings) -> Result<Command, Failure> {
        let (mut command, dir) = (Command::new(program), self.dir.path());
        let before = |ours: &str, others: &OsStr| {
            env::join_paths([dir.join(ours)].into_iter().chain(env::split_paths(others))).map_err(unprepared)
        };
        let path = env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
        command.env("PATH", before("bin", &path)?).env(DIR_VARIABLE, dir);
        command.env("ANSIBLE_CALLBACK_PLUGINS", before("callbacks", &settings.callback_folders())?);
        // The inventory says the same, but only of the hosts that it lists.
        set_default(&mut command, "ANSIBLE_SSH_EXECUTABLE", SSH);
        set_default(&mut command, "ANSIBLE_SSH_TRANSFER_METHOD", "piped");
        if !settings.turn_off_pipelining() {
            set_default(&mut command, "ANSIBLE_PIPELINING", "true");
        }
        Ok(command)
    }

    pub async fn run(mut self, cx: &Context, mut command: Command, broker: &Broker) -> Result<Ended, Failure> {
        let listener = warm::listen(self.dir.path()).inspect_err(|error| {
            cx.console.note(Tone::Warning, format_args!("every task starts a Python of its own: {error}"));
        });
        let mut child = command.kill_on_drop(true).spawn().map_err(|error| {
            let program = command.as_std().get_program().display();
            Failure::invalid(format_args!(
                "cannot start {program}: {error}; install ansible-core, and put it on the PATH"
            ))
        })?;
        let mut was_terminated = false;
        let wait = async {
            loop {
                let signal = tokio::select! {
                    biased;
                    _ = self.terminations.recv() => Signal::TERM,
                    _ = self.hangups.recv() => Signal::HUP,
                    status = child.wait() => return status,
                };
                was_terminated = true;
                if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
                    // It may have just ended, which the next turn finds.
                    _ = kill_process(pid, signal);
                }
            }
        };
        let status = tokio::select! {
            status = wait => status.map_err(Failure::internal)?,
            never = broker.serve(listener.ok()) => match never {},
        };
        broker.close().await;
        let code = Code::Foreign(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()) as u8);
        Ok(Ended { code, was_terminated: was_terminated || status.signal().is_some() })
    }
}

/// Sets a variable unless our own environment has it.
pub fn set_default(command: &mut Command, name: &str, value: &str) {
    if env::var_os(name).is_none() {
        command.env(name, value);
    }
}

fn furnish(parent: &Path) -> io::Result<TempDir> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let dir = tempfile::Builder::new().prefix("leasehand-ansible-").permissions(private).tempdir_in(parent)?;
    for folder in ["bin", "callbacks", addresses::FOLDER] {
        fs::create_dir(dir.path().join(folder))?;
    }
    // `synchronize` takes whatever is named `ssh` on the PATH.
    for name in ["ssh", SSH, inventory::LINK] {
        symlink(env::current_exe()?, dir.path().join("bin").join(name))?;
    }
    for (name, source) in CALLBACKS {
        fs::write(dir.path().join(format!("callbacks/{name}.py")), source)?;
    }
    Ok(dir)
}

fn unprepared(error: impl std::fmt::Display) -> Failure {
    Failure::internal(format_args!("cannot make the links for Ansible: {error}"))
}
