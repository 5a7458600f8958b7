//! Connections that are made from a host, through one session.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use h2::client::SendRequest;
use http::{Method, Request};
use leasehand_proto::{SSH_PIECE_BYTES, v1};
use leasehand_transport::tunnel::{CONNECTION_WINDOW, FRAME_BYTES, STREAM_WINDOW, splice};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;

use crate::session::Session;
use crate::{Client, Error, Result, RunId, Ssh, SshInput, SshOutput, SshUpdate, Stream};

/// The updates that may wait for their reader. Past that, the tunnel's connections wait too.
const BACKLOG: usize = 256;
/// A tunnel that is to close first sends what HTTP/2 still holds, which is all once nothing has come for so long.
const QUIET: Duration = Duration::from_millis(20);

/// Makes connections from a session's host. Clones are cheap, and share the session.
///
/// ```no_run
/// use leasehand_client::{Client, Ssh};
///
/// # async fn example(client: Client, socket: tokio::net::TcpStream) -> leasehand_client::Result<()> {
/// let (tunnel, _session) = client.tunnel(Ssh::new("db-1"), ["localhost:5432"]).await?;
/// tunnel.forward("localhost:5432", socket).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Tunnel {
    requests: SendRequest<Bytes>,
    destinations: Arc<[String]>,
}

/// The run of a [`Tunnel`]. Dropping it cancels the run, and [`close`](Self::close) lets that succeed.
pub struct TunnelSession {
    run: RunId,
    updates: mpsc::Receiver<Result<SshUpdate>>,
    closing: Arc<Notify>,
    _tasks: JoinSet<()>,
}

impl Client {
    /// Starts a session that runs no shell, and can connect to these destinations as its user. Each is `HOST:PORT` as the
    /// host knows it, or the absolute path of a Unix socket there.
    pub async fn tunnel(
        &self,
        ssh: Ssh,
        destinations: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<(Tunnel, TunnelSession)> {
        open(&self.session, ssh, destinations.into_iter().map(Into::into).collect()).await
    }
}

pub(crate) async fn open(
    session: &Session,
    mut ssh: Ssh,
    destinations: Vec<String>,
) -> Result<(Tunnel, TunnelSession)> {
    ssh.0.tunnel = Some(v1::Tunnel { destinations: destinations.clone() });
    let ((input, output), (near, far)) = (ssh.open(session).await?, tokio::io::duplex(4 * SSH_PIECE_BYTES));
    let handshake = h2::client::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_BYTES)
        // The host has not said its limit while the session waits for approval.
        .initial_max_send_streams(0)
        .handshake(near);
    let (requests, connection) = handshake.await.map_err(Error::malformed)?;
    let (run, closing, (sender, updates)) = (output.run(), Arc::<Notify>::default(), mpsc::channel(BACKLOG));
    let (mut tasks, keeper) = (JoinSet::new(), requests.clone());
    let carrying = carry(far, input, output, sender, closing.clone());
    tasks.spawn(async move {
        // HTTP/2 would end with the last `Tunnel`, and the run is for its session to end.
        let _keeper = keeper;
        // In a task of its own, HTTP/2 could seem quiet only because its thread is held up, and its last bytes be lost.
        _ = futures::future::join(connection, carrying).await;
    });
    Ok((Tunnel { requests, destinations: destinations.into() }, TunnelSession { run, updates, closing, _tasks: tasks }))
}

/// Moves HTTP/2's bytes through the session, and passes on whatever else that says.
async fn carry(
    pipe: DuplexStream,
    input: SshInput,
    mut output: SshOutput,
    updates: mpsc::Sender<Result<SshUpdate>>,
    closing: Arc<Notify>,
) {
    let (mut reader, mut writer) = tokio::io::split(pipe);
    let up = async {
        let (mut buffer, mut is_closing) = (BytesMut::new(), false);
        loop {
            buffer.reserve(SSH_PIECE_BYTES);
            tokio::select! {
                biased;
                read = reader.read_buf(&mut buffer) => if read.is_ok_and(|length| length > 0) {
                    input.write(buffer.split()).await;
                } else {
                    break;
                },
                () = closing.notified() => is_closing = true,
                () = tokio::time::sleep(QUIET), if is_closing => break,
            }
        }
        input.close().await;
        std::future::pending().await
    };
    let down = async {
        while let Some(update) = output.next().await {
            match update {
                Ok(SshUpdate::Output(Stream::Stdout, data)) => _ = writer.write_all(&data).await,
                other => _ = updates.send(other).await,
            }
        }
    };
    tokio::select! {
        () = up => {}
        () = down => {}
    }
}

impl Tunnel {
    /// Connects to one of the destinations, and copies between that and `local` until both directions have ended. It waits
    /// while the session does, and while the tunnel has 256 other connections.
    pub async fn forward(&self, destination: &str, local: impl AsyncRead + AsyncWrite) -> Result<()> {
        let position = self.destinations.iter().position(|known| known == destination);
        let position = position.ok_or_else(|| Error::Invalid(format!("the tunnel does not lead to {destination}")))?;
        let request = Request::builder().method(Method::CONNECT).uri(position.to_string()).body(());
        let ended = |error: h2::Error| Error::Disconnected(format!("the tunnel has ended: {error}"));
        let mut requests = self.requests.clone().ready().await.map_err(ended)?;
        let (response, sender) = requests.send_request(request.map_err(Error::malformed)?, false).map_err(ended)?;
        let (head, mut body) = response.await.map_err(ended)?.into_parts();
        if !head.status.is_success() {
            let cause = body.data().await.and_then(Result::ok).unwrap_or_default();
            let cause = String::from_utf8_lossy(&cause);
            return Err(Error::Unavailable(format!("the host cannot connect to {destination}: {cause:.200}")));
        }
        let broken = |error| Error::Disconnected(format!("the connection to {destination} broke off: {error}"));
        splice(local, sender, body).await.map_err(broken)
    }
}

impl TunnelSession {
    /// The session's run.
    pub fn run(&self) -> RunId {
        self.run
    }

    /// As [`SshOutput::next`]. Its only output is the errors of the host's end.
    pub async fn next(&mut self) -> Option<Result<SshUpdate>> {
        self.updates.recv().await
    }

    /// Ends the tunnel and its connections. [`next`](Self::next) then comes to the finished job.
    pub fn close(&self) {
        self.closing.notify_one();
    }
}

impl fmt::Debug for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tunnel").field(&self.destinations).finish()
    }
}

impl fmt::Debug for TunnelSession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TunnelSession").field("run", &self.run).finish_non_exhaustive()
    }
}
