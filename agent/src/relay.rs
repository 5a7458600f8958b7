//! Forwards other agents' connections to the address that this agent's own link uses, and to nowhere else.
//!
//! It copies bytes and ends no TLS. It has a thread of its own, so that no transfer delays this host's heartbeats.

use std::future::poll_fn;
use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures::future::select;
use leasehand_model::HostName;
use leasehand_transport::relay::{self, Refusal};
use leasehand_transport::{Backoff, Pacer, Proxy, race};
use rustix::net::sockopt;
use rustix::process::{Resource, getrlimit};
use tokio::io::AsyncWriteExt;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::error::Fatal;

/// Two for each of 10,000 hosts, which the usual range of local ports can hold.
const MAX_CONNECTIONS: u64 = 20_000;
/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: u32 = 16_384;
/// What one connection may copy before the others have their turn.
const TURN_BYTES: usize = 32 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long one direction may go on after the other has ended.
const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// A peer that has vanished is dropped after the silence and three probes.
const PROBE_AFTER: Duration = Duration::from_secs(30);
const PROBE_EVERY: Duration = Duration::from_secs(10);
/// A fleet that is refused would otherwise fill the log.
const WARN_EVERY: Duration = Duration::from_secs(10);

/// A listening relay. Dropping it ends its thread and every connection.
pub struct Relay(watch::Sender<Option<Upstream>>);

#[derive(Clone, PartialEq)]
struct Upstream {
    address: String,
    /// This host's name.
    hop: HostName,
}

impl Relay {
    /// Call it once the limit on open files has been raised. It refuses callers until [`follow`](Self::follow).
    pub fn start(address: &str, proxy: Proxy) -> Result<Relay, Fatal> {
        let failed = |cause| Fatal::Relay { address: address.into(), cause };
        let listener = listen(address).map_err(failed)?;
        // A connection takes two descriptors, and half of all are left for jobs.
        let capacity = (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4).min(MAX_CONNECTIONS);
        tracing::info!("relaying up to {capacity} connections from {}", listener.local_addr().map_err(failed)?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build();
        let runtime = runtime.map_err(failed)?;
        let listener = {
            let _inside = runtime.enter();
            TcpListener::from_std(listener)
        };
        let (upstream, watched) = watch::channel(None);
        let serving = serve(listener.map_err(failed)?, capacity as usize, proxy, watched);
        std::thread::Builder::new().name("relay".into()).spawn(move || runtime.block_on(serving)).map_err(failed)?;
        Ok(Relay(upstream))
    }

    /// Notes that a controller has proved itself at `address`. Connections to any other address are closed, because
    /// whatever drove this agent from there holds for the hosts behind it too.
    pub fn follow(&self, address: &str, hop: HostName) {
        let new = Some(Upstream { address: address.into(), hop });
        self.0.send_if_modified(|old| std::mem::replace(old, new.clone()) != new);
    }

    /// Closes every connection, and refuses callers until the next [`follow`](Self::follow).
    pub fn halt(&self) {
        self.0.send_if_modified(|old| old.take().is_some());
    }
}

fn listen(address: &str) -> io::Result<std::net::TcpListener> {
    // A name such as `localhost` can have both kinds of address, and more peers can reach the IPv4 one.
    let address = address.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
    let address = address.ok_or_else(|| io::Error::other("the name has no address"))?;
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?.into_std()
}

async fn serve(listener: TcpListener, capacity: usize, proxy: Proxy, mut watched: watch::Receiver<Option<Upstream>>) {
    let (mut connections, mut upstream, mut warned) = (JoinSet::new(), None, None::<Instant>);
    loop {
        let (from, refusal) = tokio::select! {
            biased;
            moved = watched.changed() => {
                if moved.is_err() {
                    return;
                }
                connections.shutdown().await;
                upstream = watched.borrow_and_update().clone();
                continue;
            }
            Some(ended) = connections.join_next() => match ended {
                Ok((from, Err(refusal))) => (from, refusal),
                _ => continue,
            },
            (tcp, from) = accept(&listener) => {
                if connections.len() < capacity {
                    let forwarding = forward(tcp, upstream.clone(), proxy.clone());
                    connections.spawn(async move { (from, forwarding.await) });
                    continue;
                }
                // Waiting for the caller to read this would hold one descriptor too many.
                let _ = tcp.into_std().and_then(|mut tcp| tcp.write(&Refusal::Full.alert()));
                (from, Refusal::Full.to_string())
            }
        };
        if warned.is_none_or(|last| last.elapsed() >= WARN_EVERY) {
            warned = Some(Instant::now());
            tracing::warn!("not relaying for {from}: {refusal}");
        }
    }
}

/// The usual error is a lack of descriptors, which lasts a while and would otherwise make this spin.
async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::warn!("the relay cannot accept a connection: {error}"),
        }
        sleep(backoff.next_delay()).await;
    }
}

/// Fails, with words for the log, only if the connection is refused.
async fn forward(mut near: TcpStream, upstream: Option<Upstream>, proxy: Proxy) -> Result<(), String> {
    // A port check says nothing and hangs up, which is not worth a warning.
    let silent = async |near: &TcpStream| matches!(timeout(Duration::ZERO, near.peek(&mut [0])).await, Ok(Ok(0)));
    let mut far = match open(&mut near, upstream, &proxy).await {
        Ok(far) => far,
        Err(_) if silent(&near).await => return Ok(()),
        Err((refusal, why)) => {
            refusal.send(near).await;
            return Err(why);
        }
    };
    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
    let (up, down) = (pin!(pump(from_near, to_far)), pin!(pump(from_far, to_near)));
    let (_, other) = select(up, down).await.factor_first();
    let _ = timeout(HALF_CLOSE_TIMEOUT, other).await;
    Ok(())
}

async fn open(near: &mut TcpStream, upstream: Option<Upstream>, proxy: &Proxy) -> Result<TcpStream, (Refusal, String)> {
    let refused = |refusal: Refusal| (refusal, refusal.to_string());
    let mut path = relay::read_path(near).await.map_err(refused)?;
    let Upstream { address, hop } =
        upstream.ok_or_else(|| (Refusal::Stranded, "no controller has accepted this agent".to_owned()))?;
    relay::extend(&mut path, hop).map_err(refused)?;
    let connect = race::connect(&address, proxy, CONNECT_TIMEOUT, |tcp| async { Ok(tcp) });
    let mut far = connect.await.map_err(|error| (Refusal::Stranded, error.to_string()))?;
    let introduce = async {
        [&*near, &far].into_iter().try_for_each(tune)?;
        far.write_all(relay::preamble(&path).as_bytes()).await
    };
    introduce.await.map_err(|error| (Refusal::Stranded, format!("cannot reach {address}: {error}")))?;
    Ok(far)
}

fn tune(tcp: &TcpStream) -> io::Result<()> {
    tcp.set_nodelay(true)?;
    sockopt::set_socket_keepalive(tcp, true)?;
    sockopt::set_tcp_keepidle(tcp, PROBE_AFTER)?;
    sockopt::set_tcp_keepintvl(tcp, PROBE_EVERY)?;
    Ok(sockopt::set_tcp_keepcnt(tcp, 3)?)
}

/// Copies one direction to its end. Unlike `tokio::io::copy`, it holds no buffer while idle, and takes short turns.
///
/// The slow link is often the one after a relay, where the pacing of the two ends cannot see it. So the relay paces too.
async fn pump(from: ReadHalf<'_>, mut to: WriteHalf<'_>) {
    let mut pacer = Pacer::default();
    while from.readable().await.is_ok() {
        let room = poll_fn(|cx| pacer.poll_room(cx, to.as_ref().as_fd(), TURN_BYTES)).await;
        let mut bytes = Vec::with_capacity(room);
        match from.try_read_buf(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok(length @ 1..) if to.write_all(&bytes).await.is_ok() => {
                pacer.wrote(length);
                tokio::task::yield_now().await;
            }
            _ => break,
        }
    }
    let _ = to.shutdown().await;
}
