//! The job of a tunnel: it connects to the session's destinations as the job's user, whenever its client asks.
//!
//! So the host's own rules for that account hold, such as a firewall's and a socket's permissions.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{Method, Request, Response, StatusCode};
use leasehand_model::Tunnel;
use leasehand_model::limits::MAX_TUNNEL_CONNECTIONS;
use leasehand_transport::tunnel::{CONNECTION_WINDOW, FRAME_BYTES, STREAM_WINDOW, splice};
use nix::sys::signal::{SigSet, Signal};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::unix::pipe;
use tokio::net::{TcpStream, UnixStream};

const CONNECT_WITHIN: Duration = Duration::from_secs(30);
/// When the client has closed the tunnel, its last bytes get this long to reach their destinations.
const DRAIN_WITHIN: Duration = Duration::from_secs(30);

/// Serves on the standard streams until the input ends, and then adds the number of connections to `outputs`.
pub fn serve(tunnel: &Tunnel, outputs: &Path) -> io::Result<()> {
    // One destination that closes early must not end the others' connections.
    SigSet::from(Signal::SIGPIPE).thread_block()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    let connections = runtime.block_on(accept(&tunnel.destinations));
    // A look-up of a name may still hold a thread.
    runtime.shutdown_background();
    writeln!(std::fs::File::options().append(true).open(outputs)?, "connections={}", connections?)
}

async fn accept(destinations: &[String]) -> io::Result<u64> {
    let input = pipe::Receiver::from_owned_fd(io::stdin().as_fd().try_clone_to_owned()?)?;
    let output = pipe::Sender::from_owned_fd(io::stdout().as_fd().try_clone_to_owned()?)?;
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(MAX_TUNNEL_CONNECTIONS)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_BYTES)
        .handshake(tokio::io::join(input, output));
    let (mut client, mut open, mut count) = (handshake.await.map_err(io::Error::other)?, FuturesUnordered::new(), 0);
    loop {
        tokio::select! {
            accepted = client.accept() => match accepted {
                Some(Ok((request, reply))) => {
                    count += 1;
                    open.push(forward(destinations, request, reply));
                }
                Some(Err(error)) if !error.is_io() => return Err(io::Error::other(error)),
                _ => break,
            },
            // How one connection ends is for its own two ends to see.
            Some(_) = open.next() => {}
        }
    }
    drop(client);
    _ = tokio::time::timeout(DRAIN_WITHIN, open.count()).await;
    Ok(count)
}

async fn forward(destinations: &[String], request: Request<RecvStream>, reply: SendResponse<Bytes>) -> io::Result<()> {
    let position = request.uri().host().filter(|_| request.method() == Method::CONNECT);
    match position.and_then(|position| destinations.get(position.parse::<usize>().ok()?)) {
        Some(path) if path.starts_with('/') => relay(UnixStream::connect(path), request, reply).await,
        Some(address) => {
            let connect =
                async { TcpStream::connect(address).await.and_then(|tcp| tcp.set_nodelay(true).map(|()| tcp)) };
            relay(connect, request, reply).await
        }
        None => refuse(reply, "the tunnel has no such destination"),
    }
}

async fn relay(
    connect: impl Future<Output = io::Result<impl AsyncRead + AsyncWrite>>,
    request: Request<RecvStream>,
    mut reply: SendResponse<Bytes>,
) -> io::Result<()> {
    match tokio::time::timeout(CONNECT_WITHIN, connect).await {
        Ok(Ok(socket)) => {
            let sender = reply.send_response(Response::new(()), false).map_err(io::Error::other)?;
            splice(socket, sender, request.into_body()).await
        }
        Ok(Err(error)) => refuse(reply, &error.to_string()),
        Err(_) => refuse(reply, &format!("no answer came within {CONNECT_WITHIN:?}")),
    }
}

fn refuse(mut reply: SendResponse<Bytes>, cause: &str) -> io::Result<()> {
    let mut response = Response::new(());
    *response.status_mut() = StatusCode::BAD_GATEWAY;
    let body = reply.send_response(response, false);
    body.and_then(|mut body| body.send_data(Bytes::from(cause.to_owned()), true)).map_err(io::Error::other)
}
