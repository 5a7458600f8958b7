//! A TCP proxy on loopback that stands for a long link: it delays each direction by half a round trip, and counts the bytes.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::harness::unused_address;

const PIECE_BYTES: usize = 256 << 10;
/// The reads that may be on their way in one direction, which is far more than any sender's window.
const IN_FLIGHT: usize = 4_096;

/// Passes connections on to one server, until it is dropped. It runs on a thread of its own, so a test may block.
pub struct Link {
    address: String,
    carried: Arc<AtomicU64>,
    _stop: tokio::sync::oneshot::Sender<()>,
}

impl Link {
    /// Listens on an address of its own. The server need not be up.
    pub fn start(server: &str, round_trip: Duration) -> Link {
        let server: SocketAddr = server.parse().unwrap();
        assert!(server.ip().is_loopback(), "{server} is not on loopback");
        let (address, carried, (stop, stopped)) =
            (unused_address(), Arc::<AtomicU64>::default(), tokio::sync::oneshot::channel());
        let (listener, counter) = (std::net::TcpListener::bind(&address).unwrap(), Arc::clone(&carried));
        listener.set_nonblocking(true).unwrap();
        let serve = async move {
            let (listener, mut connections) = (TcpListener::from_std(listener).unwrap(), JoinSet::new());
            connections.spawn(async move {
                let mut relays = JoinSet::new();
                while let Ok((client, _)) = listener.accept().await {
                    relays.spawn(relay(client, server, round_trip, counter.clone()));
                }
            });
            _ = stopped.await;
        };
        std::thread::spawn(|| {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(serve)
        });
        Link { address, carried, _stop: stop }
    }

    /// Where it listens.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The bytes of both directions since this was last asked.
    pub fn take_carried(&self) -> u64 {
        self.carried.swap(0, Ordering::Relaxed)
    }
}

async fn relay(client: TcpStream, server: SocketAddr, round_trip: Duration, carried: Arc<AtomicU64>) -> io::Result<()> {
    // TCP's own handshake.
    sleep(round_trip).await;
    let server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.into_split(), server.into_split());
    let delay = round_trip / 2;
    tokio::try_join!(carry(from_client, to_server, delay, &carried), carry(from_server, to_client, delay, &carried))
        .map(drop)
}

async fn carry(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    delay: Duration,
    carried: &AtomicU64,
) -> io::Result<()> {
    let (sender, mut pieces) = mpsc::channel(IN_FLIGHT);
    let take = async move {
        let mut buffer = BytesMut::new();
        loop {
            buffer.reserve(PIECE_BYTES);
            let length = from.read_buf(&mut buffer).await?;
            carried.fetch_add(length as u64, Ordering::Relaxed);
            if length == 0 || sender.send((Instant::now() + delay, buffer.split())).await.is_err() {
                return Ok(());
            }
        }
    };
    let give = async {
        while let Some((due, piece)) = pieces.recv().await {
            if due > Instant::now() {
                sleep_until(due).await;
            }
            to.write_all(&piece).await?;
        }
        to.shutdown().await
    };
    tokio::try_join!(take, give).map(drop)
}
