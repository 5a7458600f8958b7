//! The TCP connection under TLS, set up for bulk data.

#[cfg_attr(not(target_os = "linux"), path = "no_kernel.rs")]
mod kernel;
mod pacer;
mod watchdog;

use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

pub use self::pacer::Pacer;
pub use self::watchdog::Keepalive;
use self::watchdog::Watchdog;

/// The largest HTTP/2 frame that either end asks for. Each frame costs a write of its own.
pub const FRAME_BYTES: u32 = 256 << 10;
/// What TLS may hold for the socket: a frame, with room for its framing.
pub const TLS_BUFFER_BYTES: usize = FRAME_BYTES as usize + (16 << 10);
const READ_AHEAD_BYTES: usize = 96 << 10;

/// A TCP connection that paces what it sends, and can give up on a peer that has gone.
///
/// It reads ahead while much is arriving, because rustls asks for only 4 KiB at a time. A quiet one holds no buffer.
pub struct Socket {
    tcp: TcpStream,
    ahead: Vec<u8>,
    taken: usize,
    /// The last read got all that it asked for.
    busy: bool,
    pacer: Pacer,
    watchdog: Option<Watchdog>,
}

impl From<TcpStream> for Socket {
    fn from(tcp: TcpStream) -> Socket {
        Socket { tcp, ahead: Vec::new(), taken: 0, busy: false, pacer: Pacer::default(), watchdog: None }
    }
}

impl Socket {
    /// From now on, reads and writes fail once the peer has shown no sign of life for as long as `keepalive` allows.
    pub fn watch(&mut self, keepalive: Keepalive) {
        self.watchdog = Some(Watchdog::new(keepalive));
    }

    /// Has the current runtime wait for this connection, in place of the one that opened it.
    pub fn adopt(&mut self) -> io::Result<()> {
        self.tcp = TcpStream::from_std(self.tcp.as_fd().try_clone_to_owned()?.into())?;
        Ok(())
    }

    /// HTTP/2 stops reading while a write is blocked, so both kinds of wait must end when the peer has gone.
    fn unless_expired<T>(&mut self, cx: &mut Context<'_>, result: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        match (result, &mut self.watchdog) {
            (Poll::Pending, Some(watchdog)) => {
                watchdog.poll_expired(cx, self.tcp.as_fd(), self.pacer.written()).map(Err)
            }
            (result, _) => result,
        }
    }

    fn poll_send(&mut self, cx: &mut Context<'_>, bufs: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let Some(first) = bufs.iter().find(|buf| !buf.is_empty()) else { return Poll::Ready(Ok(0)) };
        let wanted = bufs.iter().map(|buf| buf.len()).sum();
        let room = ready!(self.pacer.poll_room(cx, self.tcp.as_fd(), wanted));
        let part = [IoSlice::new(&first[..room.min(first.len())])];
        let sent = ready!(Pin::new(&mut self.tcp).poll_write_vectored(cx, if room < wanted { &part } else { bufs }))?;
        self.pacer.wrote(sent);
        Poll::Ready(Ok(sent))
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.busy && self.taken == self.ahead.len() {
            self.ahead.clear();
            self.ahead.reserve_exact(READ_AHEAD_BYTES);
            self.taken = 0;
            // Asking first lets the runtime give other tasks their turn.
            match self.tcp.poll_read_ready(cx).map(|ready| ready.and_then(|()| self.tcp.try_read_buf(&mut self.ahead)))
            {
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => return Poll::Ready(Err(error)),
                _ => {
                    self.ahead = Vec::new();
                    self.busy = false;
                }
            }
        }
        if self.busy {
            let ahead = &self.ahead[self.taken..];
            let length = ahead.len().min(buf.remaining());
            buf.put_slice(&ahead[..length]);
            self.taken += length;
        } else {
            ready!(Pin::new(&mut self.tcp).poll_read(cx, buf))?;
            self.busy = buf.remaining() == 0;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let result = self.poll_receive(cx, buf);
        if let (Poll::Ready(Ok(())), Some(watchdog)) = (&result, &mut self.watchdog) {
            watchdog.heard();
        }
        self.unless_expired(cx, result)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = self.poll_send(cx, bufs);
        self.unless_expired(cx, result)
    }

    fn is_write_vectored(&self) -> bool {
        self.tcp.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx)
    }
}
