//! Starts supervisors, and keeps those whose job has ended for a moment, which spares the next job an exec.
//!
//! Only root's jobs [share](super::may_share) a supervisor, one at a time. While any other job starts, an unused one is
//! made ready for the next. An idle agent has none.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use leasehand_model::AttemptId;
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::NAME;
use super::inbox::TITLE_BYTES;
use crate::fd_passing;
use crate::process_tree::Process;

/// The only variables of the agent's that a supervisor, and so a job, gets to see.
const INHERITED: [&str; 3] = ["PATH", "LANG", "TZ"];
/// How long a supervisor is kept for another job.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_KEPT: usize = 64;

/// Starts supervisor processes, and keeps idle ones briefly for reuse.
///
/// [`Pool::assign`] gives an attempt to one, and [`Pool::keep`] takes it back when the attempt has ended.
/// [`Pool::release_when_idle`] must be running, or idle ones are never released. The pool kills nothing: it closes its
/// socket, and the supervisor exits when it next looks for work.
pub struct Pool {
    dir: PathBuf,
    /// Each with the time at which it is let go, the earliest first.
    kept: Mutex<VecDeque<(Instant, Supervisor)>>,
    first_kept: Notify,
}

/// Dropping it lets the supervisor go, once its job has ended.
pub struct Supervisor {
    pub process: Option<Process>,
    socket: OwnedFd,
    /// Whether it may run several jobs in turn. One that may not is in the pool only while it has had no job.
    is_shared: bool,
}

impl Pool {
    pub fn new(dir: PathBuf) -> Pool {
        Pool { dir, kept: Mutex::default(), first_kept: Notify::new() }
    }

    /// Gives an attempt's descriptors to a supervisor, and may block meanwhile. After an error none has them.
    pub fn assign(&self, attempt: AttemptId, user: &str, passed: [BorrowedFd<'_>; 4]) -> io::Result<Supervisor> {
        let title = attempt.to_string();
        let give = |to: Supervisor| fd_passing::send(&to.socket, title.as_bytes(), &passed).map(|()| to);
        let is_shared = super::may_share(user);
        let waiting = if is_shared { self.take_ready() } else { self.take_unused() };
        let assigned = match waiting.map(give) {
            Some(Ok(supervisor)) => supervisor,
            _ => self.start(is_shared).and_then(give)?,
        };
        if !is_shared && let Ok(unused) = self.start(false) {
            self.add(unused);
        }
        Ok(assigned)
    }

    /// Takes back a supervisor whose attempt has ended. It is reused only if it then announces that it is ready.
    pub fn keep(&self, supervisor: Supervisor) {
        if supervisor.is_shared {
            self.add(supervisor);
        }
    }

    fn add(&self, supervisor: Supervisor) {
        let mut kept = self.lock_kept();
        if kept.is_empty() {
            self.first_kept.notify_one();
        } else if kept.len() == MAX_KEPT {
            kept.pop_front();
        }
        kept.push_back((Instant::now() + IDLE_TIMEOUT, supervisor));
    }

    pub async fn release_when_idle(&self) -> Infallible {
        loop {
            self.lock_kept().retain(|(until, _)| *until > Instant::now());
            let earliest = self.lock_kept().front().map(|(until, _)| *until);
            match earliest {
                Some(until) => tokio::time::sleep_until(until).await,
                None => self.first_kept.notified().await,
            }
        }
    }

    /// Takes a supervisor that has announced that it is ready, and drops any found dead on the way. The newest is
    /// preferred, so that surplus ones stay idle and time out.
    fn take_ready(&self) -> Option<Supervisor> {
        let mut kept = self.lock_kept();
        for index in (0..kept.len()).rev() {
            match rustix::net::recv(&kept[index].1.socket, &mut [0], RecvFlags::DONTWAIT) {
                Ok((1, _)) => return kept.remove(index).map(|(_, supervisor)| supervisor),
                Err(Errno::AGAIN) => {}
                _ => drop(kept.remove(index)),
            }
        }
        None
    }

    fn take_unused(&self) -> Option<Supervisor> {
        let mut kept = self.lock_kept();
        let index = kept.iter().position(|(_, supervisor)| !supervisor.is_shared)?;
        kept.remove(index).map(|(_, supervisor)| supervisor)
    }

    fn start(&self, is_shared: bool) -> io::Result<Supervisor> {
        let (socket, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        // This path works after an upgrade has replaced the binary. With no `pre_exec`, the call is a posix_spawn.
        let child = Command::new("/proc/self/exe")
            .arg0(NAME)
            .arg(" ".repeat(TITLE_BYTES))
            .env_clear()
            .envs(inherited_variables())
            .env(crate::emit::DIR_VARIABLE, &self.dir)
            .current_dir("/")
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Supervisor { process: Process::of(child.id() as i32), socket, is_shared })
    }

    fn lock_kept(&self) -> MutexGuard<'_, VecDeque<(Instant, Supervisor)>> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn inherited_variables() -> impl Iterator<Item = (&'static str, std::ffi::OsString)> {
    INHERITED.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)))
}
