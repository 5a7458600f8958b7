//! A running process, and what it leaves when it ends.

use std::io::Write;
use std::process::{Child, ChildStdout, ExitStatus};
use std::{fmt, fs};

use serde_json::Value;

use super::procfs::{self, Signal};
use super::{Sandbox, wait_for, wait_until};

/// A child process. Dropping it kills it.
pub struct Process {
    child: Child,
    description: String,
    logs: String,
    /// Its files must outlive it.
    _sandbox: Sandbox,
}

/// How a process ended, and what it printed.
pub struct Output {
    /// Its exit status.
    pub status: ExitStatus,
    /// Its standard output, exactly.
    pub bytes: Vec<u8>,
    /// Its standard output, as text.
    pub stdout: String,
    /// Its standard error, as text.
    pub stderr: String,
    description: String,
}

impl Process {
    pub(super) fn new(child: Child, description: String, logs: String, sandbox: Sandbox) -> Process {
        Process { child, description, logs, _sandbox: sandbox }
    }

    /// Its id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Whether it has ended.
    pub fn has_exited(&self) -> bool {
        !procfs::is_alive(self.pid())
    }

    /// Signals it.
    pub fn signal(&self, signal: Signal) {
        assert!(!self.has_exited(), "{} has already ended", self.description);
        procfs::signal(self.pid(), signal);
    }

    /// Writes to its standard input.
    pub fn send(&mut self, bytes: &[u8]) {
        self.child.stdin.as_mut().unwrap().write_all(bytes).unwrap();
    }

    /// Ends its standard input.
    pub fn close_stdin(&mut self) {
        self.child.stdin = None;
    }

    /// The pipe of a process from [`spawn_piped`](super::Launch::spawn_piped).
    pub fn take_stdout(&mut self) -> ChildStdout {
        self.child.stdout.take().unwrap()
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.printed("out")).into()
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.printed("err")).into()
    }

    /// Waits until it has printed `text` on either stream.
    pub async fn wait_to_print(&self, text: &str) {
        wait_until(&format!("{} to print {text:?}", self.description), || {
            let exited = self.has_exited();
            let printed = self.stdout() + &self.stderr();
            assert!(printed.contains(text) || !exited, "{} ended without {text:?}:\n{printed}", self.description);
            printed.contains(text)
        })
        .await;
    }

    /// Waits for its end.
    pub async fn wait(mut self) -> Output {
        let status = wait_for(&format!("{} to end", self.description), async || self.child.try_wait().unwrap()).await;
        let (stdout, stderr, description) = (self.stdout(), self.stderr(), self.description.clone());
        Output { status, bytes: self.printed("out"), stdout, stderr, description }
    }

    fn printed(&self, kind: &str) -> Vec<u8> {
        fs::read(format!("{}.{kind}", self.logs)).unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Output {
    /// Asserts the exit code.
    #[track_caller]
    pub fn exits(self, code: i32) -> Output {
        assert_eq!(self.status.code(), Some(code), "{self:?}");
        self
    }

    /// Asserts that standard error holds `text`, in any letter case.
    #[track_caller]
    pub fn says(self, text: &str) -> Output {
        assert!(self.stderr.to_lowercase().contains(&text.to_lowercase()), "expected {text:?} from {self:?}");
        self
    }

    /// Standard output, which must be one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.bytes).unwrap_or_else(|error| panic!("not JSON ({error}): {self:?}"))
    }

    /// Standard output, which must be a JSON value on each line.
    pub fn json_lines(&self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("not JSON ({error}): {self:?}"));
        self.stdout.lines().map(parse).collect()
    }

    /// The lines of standard output, sorted, since hosts answer in any order.
    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Output { description, status, stdout, stderr, .. } = self;
        write!(f, "{description}\n{status}\nstdout:\n{stdout:.3000}\nstderr:\n{stderr:.3000}")
    }
}
