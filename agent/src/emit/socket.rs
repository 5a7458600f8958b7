//! The agent's end of the local socket: who may connect, and how an event gets to a controller.

use std::error::Error as _;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use leasehand_model::limits::MAX_EVENT_BYTES;
use leasehand_proto::{NOT_APPLIED_HEADER, v1};
use leasehand_transport::{Backoff, explain};
use prost::Message;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use super::{FORMAT, Fault, MAX_PATIENCE, Reply, Request, SOCKET, short_path};
use crate::bulk::BulkRouter;
use crate::error::Fatal;
use crate::journal;

/// Callers that are served at once, and those that may wait their turn.
const MAX_CONNECTIONS: usize = 32;
const BACKLOG: i32 = 1_024;
const MAX_REQUEST_BYTES: u64 = MAX_EVENT_BYTES as u64 + (256 << 10);
/// How long a caller may take to send its request, or to take the reply.
const CALLER_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Socket(UnixListener);

impl Socket {
    /// Jobs matter more than events, so a disk with no room for the socket does not stop the agent.
    pub fn bind(dir: &Path, group: Option<&str>) -> Result<Option<Socket>, Fatal> {
        match listen(dir, group.map(find_group).transpose()?) {
            Ok(listener) => Ok(Some(Socket(listener))),
            Err(error) if group.is_some() && error.kind() == io::ErrorKind::PermissionDenied => {
                Err(Fatal::file("give --emit-group", &dir.join(SOCKET))(error))
            }
            Err(error) => {
                tracing::warn!("cannot listen on {}: {error}; `emit` needs a restart", dir.join(SOCKET).display());
                Ok(None)
            }
        }
    }

    pub async fn serve(self, bulk: BulkRouter) {
        let mut callers = JoinSet::new();
        loop {
            tokio::select! {
                Some(_) = callers.join_next() => {}
                accepted = self.0.accept(), if callers.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, _)) => _ = callers.spawn(answer(stream, bulk.clone())),
                    Err(error) => {
                        tracing::warn!("cannot accept a local connection: {error}");
                        sleep(Duration::from_secs(1)).await;
                    }
                },
            }
        }
    }
}

fn find_group(group: &str) -> Result<u32, Fatal> {
    let named = crate::users::group_named(group.trim()).map(|gid| gid.as_raw());
    named.or_else(|| group.trim().parse().ok().filter(|gid| *gid != u32::MAX)).ok_or(Fatal::NoGroup(group.into()))
}

/// Creates the socket. Its file mode is the only access control, so the mode is set before `listen`, and nobody can
/// connect while it is still the default.
fn listen(dir: &Path, group: Option<u32>) -> io::Result<UnixListener> {
    let (_handle, path) = short_path(dir)?;
    // This agent holds the directory's lock, so a socket there is a dead one's.
    let _ = fs::remove_file(&path);
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(&path)?)?;
    fs::set_permissions(&path, Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }))?;
    if group.is_some() {
        std::os::unix::fs::chown(&path, None, group)?;
        // The group must be able to pass through the directory. All else that the agent keeps there is private.
        fs::set_permissions(dir, Permissions::from_mode(dir.metadata()?.permissions().mode() | 0o011))?;
    }
    rustix::net::listen(&socket, BACKLOG)?;
    UnixListener::from_std(socket.into())
}

async fn answer(mut stream: UnixStream, bulk: BulkRouter) {
    let relayed = match receive(&mut stream).await {
        Some(Request { format: FORMAT, event, patience_ms }) => {
            relay(&bulk, event, Duration::from_millis(patience_ms).min(MAX_PATIENCE)).await
        }
        Some(_) => Err((Fault::Unavailable, "the agent is of another version than this command; restart it".into())),
        None => Err((Fault::BadInput, "the request is too large, too slow or not one of `emit`".into())),
    };
    let reply = match relayed {
        Ok(v1::EmitResponse { seq, existing }) => Reply { seq, existing, ..Reply::default() },
        Err((fault, message)) => Reply { fault: fault as i32, message, ..Reply::default() },
    };
    let _ = timeout(CALLER_TIMEOUT, stream.write_all(&reply.encode_length_delimited_to_vec())).await;
}

async fn receive(stream: &mut UnixStream) -> Option<Request> {
    let mut bytes = Vec::new();
    timeout(CALLER_TIMEOUT, stream.take(MAX_REQUEST_BYTES).read_to_end(&mut bytes)).await.ok()?.ok()?;
    Request::decode_length_delimited(&*bytes).ok()
}

/// Repeats the call through failovers. Its request id keeps a repeat from making a second event.
async fn relay(
    bulk: &BulkRouter,
    event: v1::EmitRequest,
    patience: Duration,
) -> Result<v1::EmitResponse, (Fault, String)> {
    let event = v1::EmitRequest { request_id: journal::random_id(), ..event };
    let (mut unanswered, mut obstacle) = (0_u32, "the agent has no link to a controller; see its log".to_owned());
    let persist = async {
        let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
        loop {
            let call = |mut client: v1::agents_client::AgentsClient<_>| {
                unanswered += 1;
                let event = event.clone();
                async move { client.emit(event).await }
            };
            match bulk.route().await.call(call).await {
                Err(status) if is_transient(&status) => {
                    if status.metadata().contains_key(NOT_APPLIED_HEADER) {
                        unanswered -= 1;
                    }
                    obstacle = explain(&status);
                }
                answer => return answer,
            }
            sleep(backoff.next_delay()).await;
        }
    };
    let ended = timeout(patience, persist).await;
    let (fault, why) = match ended {
        Ok(Ok(response)) => return Ok(response.into_inner()),
        Ok(Err(status)) => {
            unanswered = unanswered.saturating_sub(1);
            let is_ours =
                matches!(status.code(), Code::InvalidArgument | Code::AlreadyExists | Code::ResourceExhausted);
            (if is_ours { Fault::BadInput } else { Fault::Unavailable }, explain(&status))
        }
        Err(_) => (Fault::Unavailable, obstacle),
    };
    if unanswered == 0 {
        return Err((fault, why));
    }
    Err((Fault::InDoubt, format!("contact was lost, so the event may be stored; repeat it by --key ({why})")))
}

fn is_transient(status: &Status) -> bool {
    status.source().is_some()
        || matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::DeadlineExceeded | Code::Unknown)
}
