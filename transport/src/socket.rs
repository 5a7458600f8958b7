//! The TCP connection under TLS, set up for bulk data.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// The largest HTTP/2 frame that either end asks for. Each frame costs a write of its own.
pub const FRAME_BYTES: u32 = 256 << 10;
/// What TLS may hold for the socket: a frame, with room for its framing.
pub const TLS_BUFFER_BYTES: usize = FRAME_BYTES as usize + (16 << 10);
const READ_AHEAD_BYTES: usize = 96 << 10;

/// Reads ahead while much is arriving, because rustls asks for only 4 KiB at a time. A quiet one holds no buffer.
pub struct Socket {
    tcp: TcpStream,
    ahead: Vec<u8>,
    taken: usize,
    /// The last read got all that it asked for.
    busy: bool,
}

impl From<TcpStream> for Socket {
    fn from(tcp: TcpStream) -> Socket {
        Socket { tcp, ahead: Vec::new(), taken: 0, busy: false }
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.busy && this.taken == this.ahead.len() {
            this.ahead.clear();
            this.ahead.reserve_exact(READ_AHEAD_BYTES);
            this.taken = 0;
            // Asking first lets the runtime give other tasks their turn.
            match this.tcp.poll_read_ready(cx).map(|ready| ready.and_then(|()| this.tcp.try_read_buf(&mut this.ahead)))
            {
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(Err(error)) if error.kind() != io::ErrorKind::WouldBlock => return Poll::Ready(Err(error)),
                _ => {
                    this.ahead = Vec::new();
                    this.busy = false;
                }
            }
        }
        if this.busy {
            let ahead = &this.ahead[this.taken..];
            let length = ahead.len().min(buf.remaining());
            buf.put_slice(&ahead[..length]);
            this.taken += length;
        } else {
            ready!(Pin::new(&mut this.tcp).poll_read(cx, buf))?;
            this.busy = buf.remaining() == 0;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write_vectored(cx, bufs)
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
