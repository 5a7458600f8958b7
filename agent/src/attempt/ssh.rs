//! Carries an ssh job's streams between its descriptors and its client. Nothing of them touches the disk.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use leasehand_model::{Ending, Login};
use leasehand_proto::v1::ssh_output::Body as Up;
use leasehand_proto::v1::ssh_request::Body as Down;
use leasehand_proto::{SSH_CLIENT_HEADER, SSH_PIECE_BYTES, SSH_WINDOW, Wire, v1};
use leasehand_transport::{Backoff, explain};
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Response, Streaming};

use super::Attempt;
use crate::drain::DrainBudget;
use crate::messages::AttemptStatus;
use crate::{facts, ssh_stdio};

const TRIES: usize = 3;
const BACKLOG: usize = 4;

/// The agent's part in one session.
pub struct SshSession {
    inbound: Streaming<v1::SshRequest>,
    outbound: Outbound,
    input: Option<AsyncFd<OwnedFd>>,
    outputs: Vec<AsyncFd<OwnedFd>>,
    supervisor: UnixStream,
    /// As the client's controller sees it. One of the first release does not say.
    client: Option<SocketAddr>,
}

struct Outbound(mpsc::Sender<v1::SshOutput>);

impl SshSession {
    /// The value of `SSH_CONNECTION`: the client's address and port, then the host's. No port of the host takes part.
    pub fn connection(&self) -> Option<String> {
        let client = self.client?;
        let host = facts::addresses().next().unwrap_or(Ipv4Addr::LOCALHOST.into());
        Some(format!("{} {} {host} 0", client.ip().to_canonical(), client.port()))
    }
}

impl Attempt {
    /// Connects to the session's client, and creates the job's pipes or terminal. Also returns the socket that passes
    /// those to the supervisor, as its standard input. If the client cannot be reached, the job is not started.
    pub(super) async fn open_ssh_session(&self, login: &Login) -> Result<(SshSession, OwnedFd), String> {
        let (response, outbound) = self.rendezvous(login).await?;
        let client = response.metadata().get(SSH_CLIENT_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
        let inbound = response.into_inner();
        #[allow(unsafe_code)]
        // SAFETY: an `SshSession` only reads, writes and drops its descriptors.
        let register = |end| unsafe { registered(end) };
        let wire = || {
            let (near, far) = ssh_stdio::create(login.terminal)?;
            let outputs = near.outputs.into_iter().map(register).collect::<Result<_, _>>()?;
            Ok((
                SshSession {
                    inbound,
                    outbound,
                    input: Some(register(near.input)?),
                    outputs,
                    supervisor: near.socket,
                    client,
                },
                far,
            ))
        };
        wire().map_err(|error: std::io::Error| format!("cannot make the session's pipes or terminal: {error}"))
    }

    /// Copies the session's streams while `job` runs, and cancels the job if the client goes away.
    ///
    /// It returns only once the last output has been sent. If the result were reported earlier, a host that then fell
    /// silent would leave the client with a success and truncated output.
    pub(super) async fn run_ssh_session(
        &self,
        mut session: SshSession,
        job: impl Future<Output = AttemptStatus>,
    ) -> AttemptStatus {
        let (ended, mut job) = (watch::Sender::new(false), pin!(job));
        let SshSession { inbound, outbound, input, outputs, supervisor, .. } = &mut session;
        let (pieces, waiting) = mpsc::channel(SSH_WINDOW);
        // If the client dies, closing the job's input would look like a normal end of file, and the job could act on
        // partial input. So the descriptor is only borrowed here, and is closed early only on `EndStdin`.
        let mut carry = pin!(async {
            let send = async {
                let kinds = [Up::Stdout, Up::Stderr];
                join_all(outputs.iter().zip(kinds).map(|(end, kind)| read(end, kind, outbound, &ended))).await;
                let _ = ended.subscribe().wait_for(|ended| *ended).await;
                outbound.send(Up::End(true)).await;
            };
            // Only the controller ends the session, so this goes on waiting after both directions are done.
            let copy = async {
                let feed = async {
                    write(input, waiting, outbound).await;
                    ssh_stdio::end_input(supervisor);
                };
                tokio::join!(send, feed);
                std::future::pending::<()>().await
            };
            tokio::select! {
                biased;
                () = listen(inbound, pieces, &outputs[0]) => {}
                () = copy => {}
            }
        });
        tokio::select! {
            status = &mut job => {
                ended.send_replace(true);
                tokio::select! {
                    () = carry => {}
                    () = self.until(|state| state.kill.is_some()) => {}
                }
                status
            }
            () = &mut carry => {
                self.kill(Ending::Cancelled);
                job.await
            }
        }
    }

    /// Opens the stream on which a controller pairs this attempt with its waiting client. If the client has gone, this
    /// kills the attempt and never returns; `launch` sees the kill and drops the future.
    async fn rendezvous(&self, login: &Login) -> Result<(Response<Streaming<v1::SshRequest>>, Outbound), String> {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
        let mut cause = String::new();
        for _ in 0..TRIES {
            let (sender, messages) = mpsc::channel(BACKLOG);
            let (attempt, controller, outbound) = (self.id.to_wire(), login.controller.clone(), Outbound(sender));
            outbound
                .send(Up::Arrival(v1::Arrival { attempt, controller, ticket: login.ticket, host: String::new() }))
                .await;
            let route = self.context.bulk.route().await;
            match route.call(|mut client| async move { client.converse(ReceiverStream::new(messages)).await }).await {
                Ok(response) => return Ok((response, outbound)),
                Err(status) if status.code() == Code::NotFound => {
                    self.kill(Ending::Cancelled);
                    return std::future::pending().await;
                }
                Err(status) => cause = explain(&status),
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
        Err(format!("the host cannot reach the session's client: {cause}"))
    }
}

/// Returns when the controller ends the stream. It never waits for the job, so it sees that at once.
async fn listen(inbound: &mut Streaming<v1::SshRequest>, pieces: mpsc::Sender<Bytes>, terminal: &AsyncFd<OwnedFd>) {
    let mut pieces = Some(pieces);
    while let Ok(Some(message)) = inbound.message().await {
        match (message.body, &pieces) {
            (Some(Down::Stdin(data)), Some(pieces)) => drop(pieces.send(data).await),
            (Some(Down::EndStdin(_)), _) => pieces = None,
            (Some(Down::Resize(size)), _) => ssh_stdio::resize(terminal, Wire::from_wire(size).unwrap_or_default()),
            _ => {}
        }
    }
}

/// Writes the client's input to the job, and acknowledges it so that the client may send more. If the job has closed
/// its standard input, the data is discarded and still acknowledged.
async fn write(input: &mut Option<AsyncFd<OwnedFd>>, mut pieces: mpsc::Receiver<Bytes>, outbound: &Outbound) {
    let mut taken = 0;
    while let Some(mut data) = pieces.recv().await {
        while !data.is_empty()
            && let Some(input) = input
            && let Some(written) = when_ready(input, Interest::WRITABLE, |end| rustix::io::write(end, &data)).await
        {
            data = data.slice(written..);
        }
        taken += 1;
        if taken == SSH_WINDOW / 4 {
            outbound.send(Up::Taken(std::mem::take(&mut taken) as u32)).await;
        }
    }
    // A terminal stays open through its other descriptor, as it does under ssh.
    *input = None;
}

async fn read(end: &AsyncFd<OwnedFd>, kind: fn(Bytes) -> Up, outbound: &Outbound, ended: &watch::Sender<bool>) {
    let (mut buffer, mut ended) = (vec![0; SSH_PIECE_BYTES], ended.subscribe());
    loop {
        let length = tokio::select! {
            biased;
            _ = ended.wait_for(|ended| *ended) => break,
            length = read_when_ready(end, &mut buffer) => length,
        };
        let Some(length @ 1..) = length else { return };
        outbound.send(kind(Bytes::copy_from_slice(&buffer[..length]))).await;
    }
    let mut budget = DrainBudget::default();
    while let Some(wait) = budget.next_wait() {
        let began = Instant::now();
        // The runtime may not have seen the last bytes arrive yet, and a wait of zero would then miss them.
        let length = match rustix::io::read(end, &mut buffer[..]) {
            Err(Errno::AGAIN) => timeout(wait, read_when_ready(end, &mut buffer)).await.ok().flatten(),
            other => other.ok(),
        };
        let Some(length @ 1..) = length else { return };
        budget.record(began.elapsed(), length);
        outbound.send(kind(Bytes::copy_from_slice(&buffer[..length]))).await;
    }
}

async fn read_when_ready(end: &AsyncFd<OwnedFd>, buffer: &mut [u8]) -> Option<usize> {
    when_ready(end, Interest::READABLE, |end| rustix::io::read(end, &mut buffer[..])).await
}

/// # Safety
///
/// The caller must never replace the descriptor inside the result, as `get_mut` would let it.
#[allow(unsafe_code)]
unsafe fn registered(end: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the descriptor is owned, and the caller leaves it in place.
    Ok(unsafe { AsyncFd::register(end) }?)
}

/// Calls `transfer` once the descriptor is ready. Returns `None` if it has failed or been closed.
///
/// A terminal that has been hung up polls as ready while its writes would block. Waiting again would spin, so that
/// counts as closed.
async fn when_ready(
    end: &AsyncFd<OwnedFd>,
    interest: Interest,
    mut transfer: impl FnMut(&OwnedFd) -> rustix::io::Result<usize>,
) -> Option<usize> {
    loop {
        let mut guard = end.ready(interest).await.ok()?;
        let closed = guard.ready().is_read_closed() || guard.ready().is_write_closed();
        match guard.try_io(|end| Ok(transfer(end.get_ref())?)) {
            Ok(result) => return result.ok(),
            Err(_) if closed => return None,
            Err(_) => {}
        }
    }
}

impl Outbound {
    /// A failure is ignored here, because the inbound stream then ends too, and that ends the session.
    async fn send(&self, body: Up) {
        let _ = self.0.send(v1::SshOutput { body: Some(body) }).await;
    }
}
