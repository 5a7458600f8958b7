//! The pipes or the terminal of an ssh job. The agent makes them, and passes the job's ends through a socket.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use leasehand_model::TerminalSize;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};

use crate::fd_passing;

/// The agent's ends, none of which blocks.
pub struct AgentEnds {
    pub input: OwnedFd,
    /// Standard output and, without a terminal, standard error.
    pub outputs: Vec<OwnedFd>,
    /// For [`end_input`]. Closing it tells the supervisor that the agent reads no more.
    pub socket: UnixStream,
}

/// The supervisor's copies of the agent's ends of the pipes.
pub struct HeldPipes {
    socket: UnixStream,
    /// Held so that the agent's death is no end of input, on which the job would act as if it had had all.
    input: Option<OwnedFd>,
    /// Held so that a daemon that the job leaves behind gets no SIGPIPE.
    outputs: Vec<OwnedFd>,
    is_agent_gone: bool,
    is_tunnel: bool,
}

/// Creates the job's pipes, or its terminal. Returns the agent's ends, and a socket from which the supervisor can
/// [`receive`] the job's.
pub fn create(terminal: Option<TerminalSize>) -> io::Result<(AgentEnds, OwnedFd)> {
    let (input, outputs, far): (OwnedFd, Vec<OwnedFd>, [OwnedFd; 3]) = match terminal {
        Some(size) => {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let master = pty::openpt(flags)?;
            pty::unlockpt(&master)?;
            let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
            let mut modes = termios::tcgetattr(&slave)?;
            modes.input_modes |= InputModes::IUTF8;
            termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
            resize(&master, size);
            (master.try_clone()?, vec![master], [slave.try_clone()?, slave.try_clone()?, slave])
        }
        None => {
            let (stdin, stdout, stderr) = (io::pipe()?, io::pipe()?, io::pipe()?);
            (stdin.1.into(), vec![stdout.0.into(), stderr.0.into()], [stdin.0.into(), stdout.1.into(), stderr.1.into()])
        }
    };
    outputs.iter().chain([&input]).try_for_each(|end| rustix::io::ioctl_fionbio(end, true))?;
    // A terminal is hung up when the agent closes it, so the supervisor gets no copy of that end.
    let held = outputs.iter().chain([&input]).filter(|_| terminal.is_none());
    let passed: Vec<_> = far.iter().chain(held).map(AsFd::as_fd).collect();
    let (socket, theirs) = UnixStream::pair()?;
    fd_passing::send(&socket, &[0], &passed)?;
    Ok((AgentEnds { input, outputs, socket }, theirs.into()))
}

/// Has the supervisor close its copy of the job's input. The job sees the end of that once the agent's is closed too.
pub fn end_input(socket: &UnixStream) {
    let _ = rustix::net::send(socket, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
}

/// It does nothing to a pipe.
pub fn resize(terminal: impl AsFd, size: TerminalSize) {
    let [ws_col, ws_row] = [size.columns, size.rows].map(|length| length.try_into().unwrap_or(u16::MAX));
    let _ = termios::tcsetwinsize(terminal, Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 });
}

/// Returns the job's standard input, output and error.
pub fn receive(socket: OwnedFd, is_tunnel: bool) -> io::Result<([OwnedFd; 3], HeldPipes)> {
    let mut passed = fd_passing::receive(&socket, &mut [0])?;
    let mut outputs = passed.split_off(passed.len().min(3));
    let stdio = passed.try_into().map_err(|_| io::Error::other("the session's descriptors did not arrive"))?;
    let input = outputs.get(2).is_some().then(|| outputs.remove(2));
    Ok((stdio, HeldPipes { socket: socket.into(), input, outputs, is_agent_gone: false, is_tunnel }))
}

impl HeldPipes {
    /// What to wait for before the next [`close_input_if_ended`](Self::close_input_if_ended).
    pub fn interest(&self) -> Option<PollFd<'_>> {
        (self.input.is_some() && !self.is_agent_gone).then(|| PollFd::new(&self.socket, PollFlags::IN))
    }

    /// Follows the agent's [`end_input`]. It never waits.
    pub fn close_input_if_ended(&mut self) {
        match rustix::net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT) {
            Ok((_, 1..)) => self.input = None,
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => self.is_agent_gone = true,
        }
    }

    /// Whether the job is a tunnel that has lost its agent, and would only hold dead connections open. A command is left
    /// for the next agent to cancel, because it may be the one that is restarting the agent.
    pub fn is_abandoned(&self) -> bool {
        self.is_tunnel && self.is_agent_gone
    }

    /// Once the agent has read what it wants, throws away whatever comes until nothing holds the pipes open.
    pub fn discard(mut self) {
        let mut buffer = vec![0; 64 << 10];
        self.input = None;
        let _ = self.socket.read_to_end(&mut Vec::new());
        while !self.outputs.is_empty() {
            let mut interests: Vec<_> = self.outputs.iter().map(|end| PollFd::new(end, PollFlags::IN)).collect();
            let _ = rustix::event::poll(&mut interests, None);
            self.outputs.retain(|end| {
                matches!(rustix::io::read(end, &mut buffer[..]), Ok(1..) | Err(Errno::AGAIN | Errno::INTR))
            });
        }
    }
}
