//! An accepted connection: who is on it, and a way to close it from outside.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use leasehand_model::HostName;
use leasehand_transport::{Identity, Keepalive, Kind, Socket, TLS_BUFFER_BYTES};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use tokio_rustls::server::TlsStream;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tonic::transport::server::Connected;

use super::anonymous::ConnectionQuota;

/// The other end of a connection. tonic puts one in the extensions of every request.
#[derive(Clone, Debug)]
pub struct Peer {
    /// Whom its verified certificate names, or `None` if it showed none.
    pub identity: Option<Arc<Identity>>,
    /// Where it connected from.
    pub address: SocketAddr,
    /// The relays that the connection claims to have passed, from the caller on. Nothing vouches for them.
    pub via: Arc<[HostName]>,
    /// Cancelling this closes the connection with all of its streams. It is cancelled when the connection ends.
    pub closer: CancellationToken,
}

/// A connection whose handshake is done.
pub struct Conn {
    /// Boxed, because the task that serves a connection has room for it several times over.
    stream: Box<TlsStream<Socket>>,
    peer: Peer,
    closed: Pin<Box<WaitForCancellationFutureOwned>>,
    pub(super) quota: Option<ConnectionQuota>,
}

impl Conn {
    pub(super) fn new(mut stream: TlsStream<Socket>, address: SocketAddr, mut via: Vec<HostName>) -> io::Result<Self> {
        let certificate = stream.get_ref().1.peer_certificates().and_then(|chain| chain.first());
        let identity = certificate.map(|der| Identity::from_der(der)).transpose().map_err(io::Error::other)?;
        if identity.is_some() {
            stream.get_mut().1.set_buffer_limit(Some(TLS_BUFFER_BYTES));
        }
        // A relay names itself on its own link too.
        via.retain(|hop| !identity.as_ref().is_some_and(|who| who.kind == Kind::Host && who.name == hop.as_str()));
        let closer = CancellationToken::new();
        let closed = Box::pin(closer.clone().cancelled_owned());
        Ok(Self {
            stream: Box::new(stream),
            peer: Peer { identity: identity.map(Arc::new), address, via: via.into(), closer },
            closed,
            quota: None,
        })
    }

    /// Makes it fail once the other end has vanished. Its server must ping at the keepalive's interval.
    pub fn watched(mut self, keepalive: Keepalive) -> Conn {
        self.stream.get_mut().0.watch(keepalive);
        self
    }

    /// Moves it to the current runtime. If there is no descriptor to spare for that, the first one goes on waking it.
    pub fn adopted(mut self) -> Conn {
        _ = self.stream.get_mut().0.adopt();
        self
    }

    /// The other end.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Polling the token also wakes a task that is waiting on a silent or stalled peer.
    fn open_stream(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut TlsStream<Socket>>> {
        if let Some(quota) = &mut self.quota {
            quota.check(cx)?;
        }
        match self.closed.as_mut().poll(cx) {
            Poll::Ready(()) => Err(io::Error::new(io::ErrorKind::ConnectionAborted, "closed by this controller")),
            Poll::Pending => Ok(Pin::new(&mut *self.stream)),
        }
    }
}

impl Connected for Conn {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl Drop for Conn {
    fn drop(&mut self) {
        self.peer.closer.cancel();
    }
}

impl AsyncRead for Conn {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (this, before) = (self.get_mut(), buf.filled().len());
        ready!(this.open_stream(cx)?.poll_read(cx, buf))?;
        Poll::Ready(this.quota.as_mut().map_or(Ok(()), |quota| quota.spend(buf.filled().len() - before)))
    }
}

impl AsyncWrite for Conn {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.get_mut().open_stream(cx)?.poll_write(cx, buf)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().open_stream(cx)?.poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().open_stream(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().open_stream(cx)?.poll_shutdown(cx)
    }
}
