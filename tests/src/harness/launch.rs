//! Describes a process to start.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Resource, Rlimit, Signal, set_parent_process_death_signal, setrlimit};

use super::{Output, Process, Sandbox};

/// A command line and its environment. It can be started more than once.
///
/// Each has a mark, which it carries as its limit on file locks. Linux does not enforce that limit, and hands it down
/// through any fork, setsid, setuid or change of environment, so the mark finds all that a process left behind.
#[derive(Clone)]
#[must_use]
pub struct Launch {
    pub(super) sandbox: Sandbox,
    pub(super) mark: u64,
    name: String,
    argv: Vec<OsString>,
    env: BTreeMap<OsString, OsString>,
}

impl Launch {
    pub(super) fn new(sandbox: Sandbox, program: &Path, mark: u64) -> Launch {
        let name = program.file_name().unwrap_or_default().display().to_string();
        Launch { sandbox, mark, name, argv: vec![program.into()], env: BTreeMap::new() }
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Launch {
        self.argv.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Launch {
        self.env.insert(name.as_ref().into(), value.as_ref().into());
        self
    }

    /// Sets several.
    pub fn envs<'a>(self, variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> Launch {
        variables.into_iter().fold(self, |launch, (name, value)| launch.env(name, value))
    }

    /// Takes out a flag and its value.
    pub fn without(mut self, flag: &str) -> Launch {
        let place = self.argv.iter().position(|arg| arg == flag).expect("the flag was given");
        self.argv.drain(place..place + 2);
        self
    }

    /// Runs the program of the same name in another directory, such as an earlier release's.
    pub fn installed_in(mut self, dir: &Path) -> Launch {
        self.argv[0] = dir.join(Path::new(&self.argv[0]).file_name().expect("the program is a file")).into();
        self
    }

    /// Names its logs.
    pub fn named(self, name: &str) -> Launch {
        Launch { name: name.into(), ..self }
    }

    /// Runs it through another program, which gets the whole command line as its last arguments.
    pub fn through(mut self, wrapper: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Launch {
        self.argv.splice(..0, wrapper.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Gives it a controlling terminal. Its standard output is then all that reaches the screen.
    pub fn on_terminal(mut self) -> Launch {
        let quote = |arg: &OsString| format!("'{}'", arg.to_str().unwrap().replace('\'', r"'\''"));
        let line = format!("stty cols 120 rows 40; exec {}", self.argv.iter().map(quote).collect::<Vec<_>>().join(" "));
        self.argv =
            ["script", "--quiet", "--return", "--flush", "--command", &line, "/dev/null"].map(Into::into).into();
        self.env("TERM", "xterm")
    }

    /// Runs it to its end.
    pub async fn run(&self) -> Output {
        self.spawn().wait().await
    }

    /// Starts it with its output going to files, and its input open.
    pub fn spawn(&self) -> Process {
        self.spawn_with(|file| file.into())
    }

    /// Starts it with its standard output going to a pipe; see [`Process::take_stdout`].
    pub fn spawn_piped(&self) -> Process {
        self.spawn_with(|_| Stdio::piped())
    }

    fn spawn_with(&self, stdout: impl FnOnce(File) -> Stdio) -> Process {
        let stem = |start| self.sandbox.path(&format!("logs/{:04}-{}-{start}", self.mark & 0xff_ffff, self.name));
        let logs = (1..).map(stem).find(|stem| !Path::new(&format!("{stem}.err")).exists()).unwrap();
        let log = |kind| File::create(format!("{logs}.{kind}")).unwrap();
        let mut command = self.command();
        let child = command.stdin(Stdio::piped()).stdout(stdout(log("out"))).stderr(log("err")).spawn();
        let description = format!("{:.600}", format!("{:?}", self.argv));
        let child = child.unwrap_or_else(|error| panic!("cannot start {description}: {error}"));
        Process::new(child, description, logs, self.sandbox.clone())
    }

    /// The bare command. What it starts dies with the calling thread, so a test that is killed leaves no daemons.
    #[allow(unsafe_code)]
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.argv[0]);
        command.args(&self.argv[1..]).env_clear().envs(&self.env).current_dir(self.sandbox.work(""));
        let mark = Rlimit { current: Some(self.mark), maximum: Some(self.mark) };
        let prepare = move || {
            setrlimit(Resource::Locks, mark)?;
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: between fork and exec the closure makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(prepare) };
        command
    }
}
