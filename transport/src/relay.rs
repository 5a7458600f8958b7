//! What relays say outside TLS: the lines that name them, and their refusals.
//!
//! Each relay puts one line, `LEASEHAND-RELAY 1 NAME`, before the bytes that it forwards. Nothing vouches for these
//! lines, so they must never grant anything.

use std::time::Duration;

use leasehand_types::HostName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

/// The most relays between a host and a controller.
pub const MAX_HOPS: usize = 8;

/// No TLS record begins with the first byte of this.
const LEAD: &str = "LEASEHAND-RELAY 1 ";
/// Room for the longest host name.
const MAX_LINE: usize = 288;
const PREAMBLE_WITHIN: Duration = Duration::from_secs(5);
/// How long a refused caller has to read the reason.
const LINGER: Duration = Duration::from_secs(1);

/// Why a connection gets no further. It travels as a TLS alert with a code from the private range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[repr(u8)]
pub enum Refusal {
    /// A line is malformed, or of an unknown version.
    #[error("a relay's preamble cannot be read; upgrade the older of the relays and controllers on the way")]
    Unreadable = 224,
    /// The lines, and the first byte after them, did not come in time.
    #[error("the start of the connection took over {PREAMBLE_WITHIN:?} to arrive")]
    Slow = 225,
    /// A relay is on the path twice.
    #[error("the relays form a loop; check the --controller of each")]
    Loop = 226,
    /// The path is too long.
    #[error("the path has more than {MAX_HOPS} relays")]
    TooFar = 227,
    /// A relay is at its limit.
    #[error("a relay carries all the connections that it may; raise its limit on open files, or add a relay")]
    Full = 228,
    /// A relay has nowhere to forward to.
    #[error("a relay cannot reach a controller; see its log")]
    Stranded = 229,
}

/// The lines for a path, which lists the relay nearest to the host first.
pub fn preamble(path: &[HostName]) -> String {
    path.iter().rev().map(|name| format!("{LEAD}{name}\n")).collect()
}

/// Takes the lines off a new connection, and nothing more. Returns the path, which is empty for a direct caller.
pub async fn read_path(tcp: &mut TcpStream) -> Result<Vec<HostName>, Refusal> {
    let read = async {
        let mut path = Vec::new();
        while let Some(name) = read_hop(tcp).await? {
            extend(&mut path, name)?;
        }
        path.reverse();
        Ok(path)
    };
    timeout(PREAMBLE_WITHIN, read).await.unwrap_or(Err(Refusal::Slow))
}

/// Adds a relay to a path.
pub fn extend(path: &mut Vec<HostName>, name: HostName) -> Result<(), Refusal> {
    if path.contains(&name) {
        return Err(Refusal::Loop);
    }
    if path.len() >= MAX_HOPS {
        return Err(Refusal::TooFar);
    }
    path.push(name);
    Ok(())
}

async fn read_hop(tcp: &mut TcpStream) -> Result<Option<HostName>, Refusal> {
    let (mut line, mut length) = ([0; MAX_LINE], 0);
    while !line[..length].ends_with(b"\n") {
        let room = &mut line[length..];
        // A line that is too long leaves no room, and so ends like one that is cut short.
        let seen = if room.is_empty() { 0 } else { tcp.peek(room).await.unwrap_or(0) };
        if seen == 0 {
            return Err(Refusal::Unreadable);
        }
        if length == 0 && room[0] != LEAD.as_bytes()[0] {
            return Ok(None);
        }
        let wanted = room[..seen].iter().position(|byte| *byte == b'\n').map_or(seen, |end| end + 1);
        length += tcp.read_exact(&mut room[..wanted]).await.map_err(|_| Refusal::Unreadable)?;
    }
    let name = str::from_utf8(&line[..length]).ok().and_then(|line| line.strip_prefix(LEAD)?.parse().ok());
    name.map(Some).ok_or(Refusal::Unreadable)
}

impl Refusal {
    /// The record that tells it to a TLS client.
    pub fn alert(self) -> [u8; 7] {
        [21, 3, 3, 0, 2, 2, self as u8]
    }

    /// Tells the caller, and hangs up.
    pub async fn send(self, mut tcp: TcpStream) {
        let tell = async {
            tcp.write_all(&self.alert()).await?;
            tcp.shutdown().await?;
            // Closing with bytes unread would reset the connection, and the alert could be lost.
            tokio::io::copy(&mut tcp.take(64 << 10), &mut tokio::io::sink()).await
        };
        let _ = timeout(LINGER, tell).await;
    }

    pub(crate) fn from_alert(code: u8) -> Option<Refusal> {
        use Refusal::*;
        [Unreadable, Slow, Loop, TooFar, Full, Stranded].into_iter().find(|refusal| *refusal as u8 == code)
    }
}
