//! Accepts TLS connections. tonic's own acceptor can neither take a renewed certificate nor close a revoked peer.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::Stream;
use leasehand_transport::{Backoff, Credentials, crypto_provider, parse_address, relay};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustls::ServerConfig;
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::{Conn, Lobby, Pass, PkiError, Result};
use crate::clock;
use crate::cluster::LogThrottle;

/// Room for a fleet that reconnects at once. The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: u32 = 16_384;
/// Further connections wait in the backlog.
const MAX_HANDSHAKES: usize = 1024;
/// The accepted connections that may wait for their first turn on a core. A handshake computes for about a millisecond,
/// and a thousand in the runtime's queue would hold up each step of a lease's renewal for as many.
const MAX_STARTING: usize = 16;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// A bound port that yields connections whose TLS handshakes are done.
///
/// Take a [`handle`](Self::handle) for renewing the certificate before [`incoming`](Self::incoming) consumes the
/// listener. A client need not show a certificate, so whoever serves a connection must check its peer's identity.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    tls: TlsHandle,
    /// Whether relays' lines may come before TLS.
    relayed: bool,
    /// Whether the oldest handshake gives way when there are too many. On the cluster's own port it does not, because a
    /// fleet that reconnects at once is slow to finish them, and would displace itself.
    displaces: bool,
    starting: Arc<Semaphore>,
    log_throttle: LogThrottle,
}

/// Changes the certificate of a running [`Listener`].
#[derive(Clone, Debug)]
pub struct TlsHandle(watch::Sender<Arc<ServerConfig>>);

impl Listener {
    /// Binds `address`, which is written as [`parse_address`] takes it. Call it inside the runtime.
    pub fn bind(address: &str, credentials: &Credentials) -> Result<Self> {
        Ok(Self { relayed: true, displaces: false, ..Self::bind_with(address, server_config(credentials)?)? })
    }

    /// The same, for a port that does not serve the cluster's own callers.
    pub fn bind_with(address: &str, config: Arc<ServerConfig>) -> Result<Self> {
        let tls = TlsHandle(watch::Sender::new(config));
        let address = parse_address(address)?;
        match listen(&address) {
            Ok((socket, address)) => {
                let starting = Arc::new(Semaphore::new(MAX_STARTING));
                Ok(Self {
                    socket,
                    address,
                    tls,
                    relayed: false,
                    displaces: true,
                    starting,
                    log_throttle: Default::default(),
                })
            }
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => Err(PkiError::PortBusy(address)),
            Err(cause) => Err(PkiError::Listen { address, cause }),
        }
    }

    /// The bound address, with the port that the kernel chose for port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// A handle for renewing the certificate.
    pub fn handle(&self) -> TlsHandle {
        self.tls.clone()
    }

    /// The connections, for tonic's `serve_with_incoming`. It never ends or fails, and dropping it closes the port and
    /// abandons the handshakes.
    ///
    /// The server must speak only HTTP/2: a client with a certificate waits for the server's settings before it sends.
    pub fn incoming(self) -> impl Stream<Item = io::Result<Conn>> + Send + 'static {
        let state = (self, JoinSet::new(), Lobby::new(MAX_HANDSHAKES));
        futures::stream::unfold(state, |(listener, mut handshakes, mut lobby)| async move {
            let connection = listener.next(&mut handshakes, &mut lobby).await;
            Some((Ok(connection), (listener, handshakes, lobby)))
        })
    }

    async fn next(&self, handshakes: &mut JoinSet<Option<Conn>>, lobby: &mut Lobby) -> Conn {
        loop {
            let crowded = lobby.is_full();
            tokio::select! {
                biased;
                Some(done) = handshakes.join_next() => if let Ok(Some(connection)) = done {
                    return connection;
                },
                (tcp, address, turn) = self.accept(), if handshakes.len() < MAX_HANDSHAKES => {
                    let acceptor = TlsAcceptor::from(self.tls.0.borrow().clone());
                    let relayed = self.relayed;
                    let task = handshakes.spawn(async move {
                        let done = timeout(HANDSHAKE_TIMEOUT, handshake(acceptor, tcp, address, relayed, turn)).await;
                        let done = done.unwrap_or_else(|late| Err(late.into()));
                        done.inspect_err(|error| tracing::debug!(%address, %error, "a TLS handshake failed")).ok()
                    });
                    if self.displaces {
                        lobby.enter(task, Pass::default());
                    }
                }
                () = lobby.make_room(), if crowded => {}
            }
        }
    }

    /// The usual error is a lack of descriptors, which lasts a while and would otherwise make this spin.
    async fn accept(&self) -> (TcpStream, SocketAddr, OwnedSemaphorePermit) {
        let turn = self.starting.clone().acquire_owned().await.expect("it is never closed");
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));
        loop {
            match self.socket.accept().await {
                Ok((tcp, address)) => return (tcp, address, turn),
                Err(error) if self.log_throttle.allows("accept", clock::steady()) => {
                    tracing::warn!(%error, "cannot accept a connection; check the limit on open files");
                }
                Err(_) => {}
            }
            sleep(backoff.next_delay()).await;
        }
    }
}

impl TlsHandle {
    /// Uses these credentials for new connections. Open ones carry on.
    pub fn replace(&self, credentials: &Credentials) -> Result<()> {
        self.0.send_replace(server_config(credentials)?);
        Ok(())
    }
}

/// Lets another port show the same certificate, through its renewals.
impl ResolvesServerCert for TlsHandle {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.borrow().cert_resolver.resolve(hello)
    }
}

pub(crate) fn listen(address: &str) -> io::Result<(TcpListener, SocketAddr)> {
    // A name such as `localhost` can have both kinds of address, and more peers can reach the IPv4 one.
    let address = std::net::ToSocketAddrs::to_socket_addrs(address)?
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| io::Error::other("the name has no address"))?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let bound = socket.local_addr()?;
    Ok((socket.listen(BACKLOG)?, bound))
}

async fn handshake(
    acceptor: TlsAcceptor,
    mut tcp: TcpStream,
    address: SocketAddr,
    relayed: bool,
    turn: OwnedSemaphorePermit,
) -> io::Result<Conn> {
    begin(&tcp).await?;
    drop(turn);
    // Without this, the second of two small replies waits 40 ms for an acknowledgement.
    tcp.set_nodelay(true)?;
    let path = if relayed { relay::read_path(&mut tcp).await } else { Ok(Vec::new()) };
    match path {
        Ok(via) => Conn::new(acceptor.accept(tcp.into()).await?, address, via),
        Err(refusal) => {
            refusal.send(tcp).await;
            Err(io::Error::other(refusal))
        }
    }
}

/// Returns when the runtime knows of whatever the caller has sent already, so that the handshake's work follows at once.
///
/// A caller that has given up while it was in the backlog is refused. After a long wait most have, and answering them
/// would keep the wait long.
async fn begin(tcp: &TcpStream) -> io::Result<()> {
    let mut state = [PollFd::new(tcp, PollFlags::IN | PollFlags::RDHUP)];
    poll(&mut state, Some(&Timespec::default()))?;
    match state[0].revents() {
        events if events.is_empty() => Ok(()),
        PollFlags::IN => tcp.readable().await,
        _ => Err(io::ErrorKind::ConnectionAborted.into()),
    }
}

fn server_config(own: &Credentials) -> Result<Arc<ServerConfig>> {
    let provider = crypto_provider();
    // Hosts enrol and renew without a certificate, so each RPC decides whether it needs one.
    let clients = WebPkiClientVerifier::builder_with_provider(Arc::new(own.roots()), provider.clone())
        .allow_unauthenticated()
        .build()
        .map_err(|e| PkiError::Tls(e.to_string()))?;
    // An enrolling host knows only the CA's fingerprint, and takes the CA itself from the chain.
    let chain = own.chain().iter().chain(own.authorities()).cloned().collect();
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .and_then(|builder| builder.with_client_cert_verifier(clients).with_single_cert(chain, own.key().to_der()))
        .map_err(|e| PkiError::Tls(e.to_string()))?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    // A resumed session would skip the check of a certificate that has expired since.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn only_a_caller_that_has_given_up_is_refused_unanswered() {
        let (listener, address) = listen("127.0.0.1:0").unwrap();
        let mut caller = TcpStream::connect(address).await.unwrap();
        let (accepted, _) = listener.accept().await.unwrap();
        begin(&accepted).await.unwrap();
        caller.write_all(b"hello").await.unwrap();
        begin(&accepted).await.unwrap();
        drop(caller);
        while !accepted.ready(tokio::io::Interest::READABLE).await.unwrap().is_read_closed() {
            tokio::task::yield_now().await;
        }
        assert_eq!(begin(&accepted).await.unwrap_err().kind(), io::ErrorKind::ConnectionAborted);
    }
}
