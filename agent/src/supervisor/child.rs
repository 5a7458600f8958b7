//! The supervisor's child: it sheds the agent's identity, and then becomes the job.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::Command;

use leasehand_model::link::{Start, Task};
use leasehand_model::{Content, Login};
use rustix::pipe::PipeFlags;
use rustix::process::Pid;

use super::account::Account;
use super::environment::Variables;
use super::outputs::OutputFile;
use super::save::save;
use super::script::ScriptFile;
use super::{environment, limits_conf, play, sys, transfer, tunnel};
use crate::journal::Entry;
use crate::messages::{JobProcesses, Record};
use crate::process_tree::Process;

/// The supervisor's handle on the process that it forked for the job.
///
/// The child starts with the agent's rights. It records its pid, drops to the job's user, enters the working directory,
/// and only then runs anything of the job's. If a step fails, it writes the reason to `error_pipe` and exits with 127.
pub struct Child {
    pub pid: Pid,
    /// Has the reason if the child failed before its exec. A successful exec closes it with nothing written.
    error_pipe: File,
}

/// Why the job's program did not run.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("there is no user {0:?} on this host")]
    UnknownUser(String),
    #[error("cannot run as {0:?}: {1}; only an agent that runs as root can change user")]
    CannotBecome(String, nix::Error),
    #[error("cannot enter the working directory {0:?}: {1}")]
    Directory(String, io::Error),
    #[error("the program {0:?} was not found")]
    NoProgram(String),
    #[error("the program {0:?} was not found in PATH ({1})")]
    NotOnPath(String, String),
    #[error("the program {0:?} exists, but the interpreter or loader that it names was not found")]
    NoInterpreter(PathBuf),
    #[error("the program {0:?} is not executable: {1}")]
    NotExecutable(PathBuf, io::Error),
    #[error("cannot run the program {0:?}: its user has as many processes as `nproc` in limits.conf allows")]
    TooManyProcesses(String),
    #[error("cannot run the program {0:?}: {1}")]
    Exec(String, io::Error),
    #[error("cannot save the script on the host: {0}")]
    Script(io::Error),
    #[error("cannot put the playbook's project on its runner: {0}")]
    Project(transfer::TransferError),
    #[error("the host cannot set up the job's process: {0}")]
    System(#[from] io::Error),
}

impl Child {
    /// `agent` is the supervisor's socket to the agent, which the child closes.
    ///
    /// # Safety
    ///
    /// The process must have no other thread.
    #[allow(unsafe_code)]
    pub unsafe fn fork(
        start: &Start,
        entry: &Entry,
        agent: Option<BorrowedFd<'_>>,
        stdio: [OwnedFd; 3],
        output: &OutputFile,
        script: Option<ScriptFile>,
    ) -> io::Result<Child> {
        let (error_pipe, error_writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        let supervisor = Process::own().ok_or_else(not_in_proc)?;
        // SAFETY: the caller has no other thread.
        let Some(pid) = (unsafe { sys::fork() })? else {
            // A panic must not unwind into the supervisor's own code, which the child has a copy of.
            let _ = catch_unwind(AssertUnwindSafe(|| {
                if let Some(agent) = agent {
                    // SAFETY: the child execs or exits below, so it never uses or drops the descriptor's owner.
                    unsafe { rustix::io::close(agent.as_raw_fd()) };
                }
                let Err(failure) = prepare(start, entry, supervisor, stdio, output, script.as_ref())
                    // SAFETY: this is the child, which has one thread.
                    .and_then(|(account, variables)| unsafe {
                        become_job(start, &account, &variables, output, script)
                    });
                let _ = File::from(error_writer).write_all(failure.to_string().as_bytes());
            }));
            std::process::exit(127);
        };
        Ok(Child { pid, error_pipe: error_pipe.into() })
    }

    /// Why the child, which has ended, never became the job. It is not cut to length here, which could split a secret.
    pub fn failure(mut self) -> Option<String> {
        let mut text = Vec::new();
        let _ = self.error_pipe.read_to_end(&mut text);
        (!text.is_empty()).then(|| String::from_utf8_lossy(&text).into_owned())
    }
}

/// What any kind of step needs: afterwards this process is the job's user, in its directory, on its descriptors.
/// Returns that user, and the variables for the job's program.
fn prepare(
    start: &Start,
    entry: &Entry,
    supervisor: Process,
    stdio: [OwnedFd; 3],
    output: &OutputFile,
    script: Option<&ScriptFile>,
) -> Result<(Account, Variables), Failure> {
    let login = if let Some(Task::Ssh(login)) = &start.task { Some(login) } else { None };
    // The job gets its own process group, or its `kill 0` would hit the supervisor. With a terminal it needs a whole
    // session, because only a session leader can acquire a controlling terminal.
    match login.and_then(|login| login.terminal) {
        Some(_) => rustix::process::setsid().and_then(|_| rustix::process::ioctl_tiocsctty(&stdio[0])),
        None => rustix::process::setpgid(None, None),
    }
    .map_err(io::Error::from)?;
    // This process holds the listening socket until it execs. So an agent that finds the socket closed, and this part
    // missing, knows that the program has not run and never will.
    let main = Process::own().ok_or_else(not_in_proc)?;
    entry.append(&Record { processes: Some(JobProcesses { supervisor, main }), ..Record::default() })?;
    sys::reset_signals()?;
    let [stdin, stdout, stderr] = &stdio;
    let account = Account::find(&start.user)?;
    let variables = environment::of(start, &account, output.path());
    account.join_groups()?;
    // A transfer or a tunnel is the agent's own code, which a limit on threads, memory or file sizes would kill half way.
    let is_tunnel = login.is_some_and(|login| login.tunnel.is_some());
    if !is_tunnel && !matches!(start.task, Some(Task::Sync(_) | Task::Fetch(_) | Task::Save(_))) {
        limits_conf::apply(&account);
    }
    // Without owning its pipes, a job could not open /dev/stdout.
    let files = [stdout.as_fd(), stderr.as_fd()].into_iter().chain(output.descriptors()).chain(script.map(AsFd::as_fd));
    account.assume(&Vec::from_iter(files.chain(login.map(|_| stdin.as_fd()))))?;
    rustix::stdio::dup2_stdin(stdin)
        .and_then(|()| rustix::stdio::dup2_stdout(stdout))
        .and_then(|()| rustix::stdio::dup2_stderr(stderr))
        .map_err(io::Error::from)?;
    // A relative directory counts from the home, and a missing home leaves the supervisor's own, which is the root.
    if !start.cwd.starts_with('/') {
        let _ = std::env::set_current_dir(&account.home);
    }
    if !start.cwd.is_empty() {
        transfer::change_directory(start).map_err(|error| Failure::Directory(start.cwd.clone(), error))?;
    }
    Ok((account, variables))
}

/// # Safety
///
/// The process must have no other thread.
#[allow(unsafe_code)]
unsafe fn become_job(
    start: &Start,
    account: &Account,
    variables: &Variables,
    output: &OutputFile,
    script: Option<ScriptFile>,
) -> Result<Infallible, Failure> {
    let argv = match (&start.task, script) {
        // SAFETY: there is no other thread, and a transfer opens all that it uses but the standard streams.
        (Some(Task::Sync(sync)), _) => unsafe { in_process(|| transfer::sync(sync, &account.home, output.path())) },
        // SAFETY: the same holds for a fetch.
        (Some(Task::Fetch(fetch)), _) => unsafe {
            in_process(|| transfer::fetch(fetch, &account.home, output.path(), start.max_output))
        },
        // SAFETY: and for a save.
        (Some(Task::Save(files)), _) => unsafe {
            in_process(|| save(files, &account.home, output.path(), start.max_output))
        },
        (Some(Task::Script(Content::Inline(text))), Some(file)) => {
            [file.write(text).map_err(Failure::Script)?, start.argv.clone()].concat()
        }
        // SAFETY: and for a tunnel, whose runtime starts only inside.
        (Some(Task::Ssh(Login { tunnel: Some(destinations), .. })), _) => unsafe {
            in_process(|| tunnel::serve(destinations, output.path()))
        },
        (Some(Task::Ssh(login)), _) => return log_in(login, account, variables),
        (Some(Task::Play(play)), _) => {
            let path = environment::path(variables);
            if !std::env::split_paths(path).any(|dir| dir.join(play::ANSIBLE).is_file()) {
                return Err(Failure::NotOnPath(play::ANSIBLE.into(), path.display().to_string()));
            }
            play::prepare(play, output.path().parent().unwrap_or(&account.home)).map_err(Failure::Project)?
        }
        (None | Some(Task::Reboot), _) => start.argv.clone(),
        (Some(Task::Script(_) | Task::Refuse(_) | Task::Unknown), _) => {
            return Err(io::Error::from(io::ErrorKind::Unsupported).into());
        }
    };
    let (program, arguments) = argv.split_first().ok_or(Failure::NoProgram(String::new()))?;
    execute(Command::new(program).args(arguments), variables)
}

/// Runs the user's own shell as sshd would. A dash before its name makes it a login shell.
fn log_in(login: &Login, account: &Account, variables: &Variables) -> Result<Infallible, Failure> {
    let (mut shell, name) = (Command::new(&account.shell), account.shell.file_name().unwrap_or_default());
    match &*login.command {
        "" => shell.arg0(format!("-{}", name.display())),
        command => shell.arg0(name).args(["-c", command]),
    };
    if let Ok(terminal) = rustix::termios::ttyname(io::stdin(), []) {
        shell.env("SSH_TTY", &*terminal.to_string_lossy());
    }
    execute(&mut shell, variables)
}

/// Runs a built-in job in this process, and exits. There is no exec, because the job's user may not be allowed to run
/// the agent's binary.
///
/// # Safety
///
/// The process must have no other thread, and `work` must neither use nor own a descriptor above 2 that is open now.
#[allow(unsafe_code)]
unsafe fn in_process<E: std::fmt::Display>(work: impl FnOnce() -> Result<(), E>) -> ! {
    // SAFETY: only `work` runs from here to the exit. Its panic is caught, so no descriptor's owner is dropped.
    unsafe { sys::close_inherited() };
    let done = catch_unwind(AssertUnwindSafe(work));
    if let Ok(Err(error)) = &done {
        let _ = writeln!(io::stderr(), "{error}");
    }
    std::process::exit(i32::from(!matches!(done, Ok(Ok(())))))
}

fn execute(command: &mut Command, variables: &Variables) -> Result<Infallible, Failure> {
    let error = command.envs(variables).exec();
    Err(diagnose(&command.get_program().to_string_lossy(), environment::path(variables), error))
}

/// An exec's own errors mislead: "not found" can mean the interpreter, and "denied" any directory of the path.
fn diagnose(program: &str, path: &OsStr, error: io::Error) -> Failure {
    use io::ErrorKind::{NotFound, PermissionDenied, WouldBlock};
    let searched = !program.contains('/');
    let found = match searched {
        true => std::env::split_paths(path).map(|dir| dir.join(program)).find(|file| file.is_file()),
        false => Path::new(program).exists().then(|| program.into()),
    };
    match (error.kind(), found) {
        (NotFound, Some(file)) => Failure::NoInterpreter(file),
        (PermissionDenied, Some(file)) => Failure::NotExecutable(file, error),
        (NotFound | PermissionDenied, None) if searched => {
            Failure::NotOnPath(program.into(), path.display().to_string())
        }
        (NotFound, None) => Failure::NoProgram(program.into()),
        (WouldBlock, _) => Failure::TooManyProcesses(program.into()),
        _ => Failure::Exec(program.into(), error),
    }
}

fn not_in_proc() -> io::Error {
    io::Error::other("/proc does not show this process")
}
