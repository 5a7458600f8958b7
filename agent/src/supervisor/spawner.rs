//! Starts supervisors. While jobs come thick and fast it forks them from one small process, which spares each an exec.
//!
//! The spawner has one thread, and reads no order, so no job's secrets are ever in its
//! memory. Each supervisor is made a child of the agent, as if the agent had started it. An idle agent has no spawner.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use leasehand_model::AttemptId;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};
use rustix::process::Signal;
use tokio::sync::Notify;

use super::{NAME, sys};
use crate::tree::Process;

/// The only variables of the agent's that a supervisor, and so a job, gets to see.
const INHERITED: [&str; 3] = ["PATH", "LANG", "TZ"];
/// How long a spawner is kept for the next job.
const LINGER: Duration = Duration::from_secs(1);
/// One that takes this long has been stopped by somebody.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
/// The argument of a process that is to be a spawner. With any other, it is one supervisor.
const SPAWNER: &str = "spawner";
/// The room in a supervisor's command line for its attempt's id.
const TITLE_BYTES: usize = 64;

/// The agent's end.
pub struct Spawner {
    dir: PathBuf,
    state: Mutex<State>,
    used: Notify,
}

#[derive(Default)]
struct State {
    line: Option<(OwnedFd, Option<Process>)>,
    last_job: Option<Instant>,
}

impl Spawner {
    pub fn new(dir: PathBuf) -> Spawner {
        Spawner { dir, state: Mutex::default(), used: Notify::new() }
    }

    /// Starts a supervisor on these descriptors, and blocks meanwhile. After an error there certainly is none.
    ///
    /// With no process returned there may be one. The order is never repeated then: the listening socket tells.
    pub fn spawn(&self, attempt: AttemptId, stdio: [BorrowedFd<'_>; 3]) -> io::Result<Option<Process>> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let busy = state.last_job.replace(Instant::now()).is_some_and(|last| last.elapsed() < LINGER);
        let ask = |socket: &OwnedFd| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&stdio));
            let title = attempt.to_string();
            rustix::net::sendmsg(socket, &[IoSlice::new(title.as_bytes())], &mut control, SendFlags::NOSIGNAL)
        };
        let (socket, spawner) = match state.line.take().filter(|(socket, _)| busy && ask(socket).is_ok()) {
            Some(asked) => asked,
            None => {
                self.start(if busy { SPAWNER } else { "" }).and_then(|started| Ok(ask(&started.0).map(|_| started)?))?
            }
        };
        let mut answer = [0; 4];
        // A socket with a time-out is interrupted by any signal, and every supervisor's end brings one.
        let received = rustix::io::retry_on_intr(|| rustix::net::recv(&socket, &mut answer, RecvFlags::empty()));
        if received != Ok((4, 4)) {
            spawner.inspect(|spawner| spawner.signal(Signal::KILL));
            return Ok(None);
        }
        state.line = busy.then_some((socket, spawner));
        drop(state);
        self.used.notify_one();
        match i32::from_ne_bytes(answer) {
            pid @ 1.. => Ok(Process::of(pid)),
            error => Err(io::Error::from_raw_os_error(-error)),
        }
    }

    /// Lets each spawner go once it is idle. It ends by itself when its socket closes.
    pub async fn dismiss_when_idle(&self) -> Infallible {
        loop {
            self.used.notified().await;
            while tokio::time::timeout(LINGER, self.used.notified()).await.is_ok() {}
            // Whoever holds the lock is using it, and will say so.
            drop(self.state.try_lock().map(|mut state| state.line.take()));
        }
    }

    fn start(&self, role: &str) -> io::Result<(OwnedFd, Option<Process>)> {
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        set_socket_timeout(&ours, Timeout::Recv, Some(ANSWER_WITHIN))?;
        // This path works after an upgrade has replaced the binary. With no `pre_exec`, the call is a posix_spawn.
        let child = Command::new("/proc/self/exe")
            .arg0(NAME)
            .arg(format!("{role:TITLE_BYTES$}"))
            .env_clear()
            .envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
            .env(crate::emit::DIR_VARIABLE, &self.dir)
            .current_dir("/")
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok((ours, Process::of(child.id() as i32)))
    }
}

/// The spawner's whole life. It returns in each supervisor, with that one's descriptors, and at the end with none.
///
/// It keeps one supervisor forked ahead, which takes the next order itself. So no job waits for a fork.
pub(super) fn serve() -> io::Result<Option<[OwnedFd; 3]>> {
    rustix::process::setsid()?;
    sys::close_inherited();
    let _ = rustix::thread::set_name(c"leasehand-job");
    let title_at = title_address();
    if std::env::args_os().nth(1).is_none_or(|role| !role.as_encoded_bytes().starts_with(SPAWNER.as_bytes())) {
        return become_supervisor(title_at, || {});
    }
    loop {
        match io::pipe().and_then(|pipe| Ok((sys::fork_sibling()?, pipe))) {
            Ok((None, (_, mut waiting))) => {
                rustix::process::setsid()?;
                return become_supervisor(title_at, move || _ = waiting.write(&[1]));
            }
            Ok((Some(_), (mut taken, waiting))) => {
                drop(waiting);
                // If it ends without an order, the agent has let go, or will start another spawner.
                if taken.read_exact(&mut [0]).is_err() {
                    return Ok(None);
                }
            }
            Err(error) => match take_order()? {
                Some(_) => answer(-error.raw_os_error().unwrap_or(libc::EAGAIN)),
                None => return Ok(None),
            },
        }
    }
}

fn become_supervisor(title_at: Option<u64>, taken: impl FnOnce()) -> io::Result<Option<[OwnedFd; 3]>> {
    // This is only for `ps`, so a kernel that forbids it does no harm.
    let memory = File::options().write(true).open("/proc/self/mem").ok();
    let Some((title, passed)) = take_order()? else { return Ok(None) };
    taken();
    answer(if passed.is_some() { rustix::process::getpid().as_raw_pid() } else { -libc::EMFILE });
    rustix::stdio::dup2_stdin(io::stdout().as_fd())?;
    memory.zip(title_at).and_then(|(memory, address)| memory.write_all_at(&title, address).ok());
    Ok(passed)
}

/// An attempt's id, and its descriptors if there was room for them.
type Order = ([u8; TITLE_BYTES], Option<[OwnedFd; 3]>);

fn take_order() -> io::Result<Option<Order>> {
    let mut title = [0; TITLE_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let receive = || {
        rustix::net::recvmsg(
            rustix::stdio::stdin(),
            &mut [IoSliceMut::new(&mut title)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    };
    let ordered = rustix::io::retry_on_intr(receive)?.bytes > 0;
    let passed = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(passed)) => Vec::from_iter(passed).try_into().ok(),
        _ => None,
    };
    Ok(ordered.then_some((title, passed)))
}

/// A pid, or an error's number below zero. A job that was ordered goes on even if its agent has died since.
fn answer(number: i32) {
    let _ = rustix::net::send(rustix::stdio::stdin(), &number.to_ne_bytes(), SendFlags::NOSIGNAL);
}

/// Where the argument after the program's name is, if it has the room that the agent gives it.
fn title_address() -> Option<u64> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let mut bounds = stat.rsplit_once(')')?.1.split_ascii_whitespace().skip(45).map(str::parse::<u64>);
    let (start, end) = (bounds.next()?.ok()? + NAME.len() as u64 + 1, bounds.next()?.ok()?);
    (start + TITLE_BYTES as u64 + 1 == end).then_some(start)
}
