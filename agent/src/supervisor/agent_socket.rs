//! The supervisor's end of its socket to the agent.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use prost::Message;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, SocketFlags};

use crate::messages::{AttemptStatus, Orders};

const MAX_ORDERS_BYTES: usize = 4 << 10;

/// The supervisor's connection to the agent, whose end is `SupervisorSocket`.
///
/// No call blocks, so a frozen or dead agent cannot delay a kill. A restarted agent connects to the listener, and
/// replaces the old connection. A status that does not fit is dropped, and [`AgentSocket::receive`] then asks for a new
/// one, which loses nothing because each status holds the whole state.
pub struct AgentSocket {
    listener: OwnedFd,
    agent: Option<OwnedFd>,
    /// The agent is not reading, and the last status did not fit.
    send_blocked: bool,
}

impl AgentSocket {
    /// It begins with the agent that started the job. Any later one comes through the listener.
    pub fn new(listener: OwnedFd, agent: OwnedFd) -> AgentSocket {
        AgentSocket { listener, agent: Some(agent), send_blocked: false }
    }

    /// The connection, which a forked child must close at once. If the child hung before its exec with a copy open, the
    /// agent would not see the supervisor die.
    pub fn agent(&self) -> Option<BorrowedFd<'_>> {
        self.agent.as_ref().map(AsFd::as_fd)
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let wanted = if self.send_blocked { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let agent = self.agent.iter().map(move |agent| PollFd::new(agent, wanted));
        agent.chain([PollFd::new(&self.listener, PollFlags::IN)])
    }

    /// Calls `apply_orders` for every queued message, including those from an agent that has since died. Returns
    /// whether a status must be sent, because an agent has connected or the last one did not fit.
    pub fn receive(&mut self, mut apply_orders: impl FnMut(Orders)) -> bool {
        let mut owed = self.send_blocked;
        loop {
            while let Some(orders) = self.next_orders() {
                apply_orders(orders);
            }
            match rustix::net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(agent) => {
                    self.agent = Some(agent);
                    owed = true;
                }
                Err(_) => return owed,
            }
        }
    }

    pub fn send(&mut self, status: &AttemptStatus) {
        self.send_blocked = self.agent.as_ref().is_some_and(|agent| send(agent, status) == Err(Errno::AGAIN));
    }

    /// The listener is closed first, because an agent that has the last status may give it to another attempt.
    pub fn close_with(self, last: &AttemptStatus) {
        drop(self.listener);
        if let Some(agent) = self.agent {
            let _ = send(&agent, last);
        }
    }

    fn next_orders(&mut self) -> Option<Orders> {
        let mut buffer = [0; MAX_ORDERS_BYTES];
        loop {
            match rustix::net::recv(self.agent.as_ref()?, &mut buffer, RecvFlags::empty()) {
                Ok((length @ 1.., _)) => return Some(Orders::decode(&buffer[..length]).unwrap_or_default()),
                Err(Errno::AGAIN) => return None,
                // If the agent died with a status unread, the kernel reports a reset before the messages that are still
                // queued. A kill may be among them, so reading goes on.
                Err(Errno::CONNRESET | Errno::INTR) => {}
                Ok(_) | Err(_) => self.agent = None,
            }
        }
    }
}

fn send(agent: &OwnedFd, status: &AttemptStatus) -> Result<usize, Errno> {
    rustix::net::send(agent, &status.encode_to_vec(), SendFlags::NOSIGNAL)
}
