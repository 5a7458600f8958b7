//! Gets a TCP connection to a name, through whichever of its addresses works first.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::{DialError, Proxy, resolve};

/// How long one address has to itself before the next is dialled beside it.
const HEAD_START: Duration = Duration::from_millis(200);
/// A proxy looks the name up within our time limit, and its name server may be the slow one.
const PROXY_ALLOWANCE: Duration = Duration::from_secs(10);

/// Connects to `address`, and returns the first connection on which `handshake` succeeds. `limit` begins after the look-up.
///
/// The handshake is part of the race, because the kernel of a frozen controller still accepts connections.
pub async fn connect<T, F: Future<Output = Result<T, DialError>>>(
    address: &str,
    proxy: &Proxy,
    limit: Duration,
    handshake: impl Fn(TcpStream) -> F,
) -> Result<T, DialError> {
    let tunnel = proxy.tunnel_to(address);
    let (first_hop, limit) = match &tunnel {
        Some(tunnel) => (tunnel.address.as_str(), limit + PROXY_ALLOWANCE),
        None => (address, limit),
    };
    let unreachable = |error: io::Error| {
        let through = tunnel.as_ref().map(|tunnel| format!("the proxy {}: ", tunnel.address));
        DialError::Unreachable { address: address.into(), cause: format!("{}{error}", through.unwrap_or_default()) }
    };
    let (tunnel, handshake) = (&tunnel, &handshake);
    let dial = |candidate: SocketAddr| async move {
        let mut tcp = TcpStream::connect(candidate).await.map_err(unreachable)?;
        tcp.set_nodelay(true).map_err(unreachable)?;
        if let Some(tunnel) = tunnel {
            tunnel.open(&mut tcp, address).await.map_err(unreachable)?;
        }
        Ok((candidate, handshake(tcp).await?))
    };

    let mut untried = resolve::resolve(first_hop).await.map_err(unreachable)?.into_iter();
    // Every address gets its turn within the first half of the limit.
    let head_start = HEAD_START.min(limit / 2 / untried.len() as u32);
    let (mut dials, mut deadline) = (FuturesUnordered::new(), pin!(sleep(limit)));
    // What a controller said is worth more than that some other address of its name is dead.
    let mut refusal = None;
    loop {
        dials.extend(untried.next().map(dial));
        tokio::select! {
            Some(dialled) = dials.next() => match dialled {
                Ok((candidate, connection)) => {
                    resolve::prefer(first_hop, candidate);
                    return Ok(connection);
                }
                Err(error) if dials.is_empty() && untried.len() == 0 => return Err(refusal.unwrap_or(error)),
                Err(DialError::Unreachable { .. }) => {}
                Err(error) => refusal = Some(error),
            },
            () = sleep(head_start), if untried.len() > 0 => {}
            () = &mut deadline => {
                return Err(refusal.unwrap_or(DialError::TimedOut { address: address.into(), after: limit }));
            }
        }
    }
}
