//! The agent's end of a supervisor's socket: orders go down it, and progress and the result come back.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use leasehand_model::Moment;
use leasehand_proto::Wire;
use prost::Message;
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::Signal;
use tokio::io::Interest;
use tokio::net::UnixStream;

use super::Attempt;
use crate::clock;
use crate::messages::{AttemptSpec, AttemptStatus, Orders};
use crate::process_tree::Process;

/// How often a supervisor that should be ending its job is sent CONT, in case someone has stopped it.
const CONT_INTERVAL: Duration = Duration::from_secs(1);

/// The agent's connection to one supervisor, whose end is `AgentSocket`. It sends [`Orders`] and receives
/// [`AttemptStatus`], one to a packet. Both calls are cancel-safe. Closing it does not affect the job.
///
/// The socket is `SOCK_SEQPACKET`, for which Tokio has no type. `UnixStream` is used only to wait for readiness, and
/// must not be read or written directly.
pub struct SupervisorSocket(UnixStream);

impl Attempt {
    /// Forwards kills, leases and upload progress to the supervisor until it sends a final status, and returns that. By
    /// then, the job has ended by itself or its process tree is dead.
    pub(super) async fn supervise(
        &self,
        spec: &AttemptSpec,
        connection: Option<SupervisorSocket>,
        supervisor: Option<Process>,
    ) -> AttemptStatus {
        let Some(connection) = connection else { return self.clean_up_orphans(spec, false).await };
        let (mut state, mut lease) = (self.state.subscribe(), self.context.lease.subscribe());
        let (mut sent, mut cont_sent) = (Orders { stored: vec![0, 0], ..Orders::default() }, Moment(0));
        loop {
            // When a lease lapses and is then renewed, the state machine orders a kill and then an extension. A
            // supervisor that saw only the extension would let the job run on. So the lease is read first, and both go
            // in one message.
            let current = *lease.borrow_and_update();
            let orders = {
                let state = state.borrow_and_update();
                let stored = state.outputs.iter().map(|output| output.stored).collect();
                Orders { lease: spec.guarded.then(|| current.into()), kill: state.kill.to_wire(), stored }
            };
            // From this moment on the supervisor should be ending the job, so it must not be left stopped.
            let due = if orders.kill.is_some() { Moment(0) } else { spec.expiry(current).min(spec.timeout()) };
            tokio::select! {
                status = connection.receive() => match status {
                    Some(status) if status.outcome.is_some() => return status,
                    Some(status) => self.record_progress(status, false),
                    None => return self.clean_up_orphans(spec, true).await,
                },
                () = connection.send(&orders), if orders != sent => sent = orders,
                _ = state.changed() => {}
                _ = lease.changed(), if spec.guarded => {}
                () = clock::sleep_until(due.max(cont_sent + CONT_INTERVAL)) => {
                    cont_sent = clock::now();
                    if let Some(supervisor) = supervisor {
                        supervisor.signal(Signal::CONT);
                    }
                }
            }
        }
    }
}

impl SupervisorSocket {
    pub fn new(socket: OwnedFd) -> io::Result<SupervisorSocket> {
        UnixStream::from_std(socket.into()).map(SupervisorSocket)
    }

    /// `None` means that the supervisor has closed its socket, or died.
    pub async fn receive(&self) -> Option<AttemptStatus> {
        let socket = &self.0;
        let read = || {
            let (_, length) = rustix::net::recv(socket, &mut [0; 1], RecvFlags::PEEK | RecvFlags::TRUNC)?;
            let mut message = vec![0; length];
            rustix::net::recv(socket, &mut message[..], RecvFlags::empty())?;
            Ok(message)
        };
        loop {
            match self.0.async_io(Interest::READABLE, read).await {
                Ok(message) if !message.is_empty() => return AttemptStatus::decode(message.as_slice()).ok(),
                // If the supervisor closed with orders unread, the kernel reports a reset before the messages that are
                // still queued. The final status may be among them, so reading goes on.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
                _ => return None,
            }
        }
    }

    /// A failure is ignored here, because `receive` then finds the socket closed.
    async fn send(&self, orders: &Orders) {
        let write = || Ok(rustix::net::send(&self.0, &orders.encode_to_vec(), SendFlags::NOSIGNAL)?);
        let _ = self.0.async_io(Interest::WRITABLE, write).await;
    }
}
