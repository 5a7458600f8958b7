//! Carries connections through one session, as HTTP/2 CONNECT streams. That gives each its own flow control, so one that
//! is not read holds up no other, and lets either direction end before the other.

use std::future::poll_fn;
use std::io;

use bytes::{Bytes, BytesMut};
use h2::{Reason, RecvStream, SendStream};
use leasehand_types::limits::MAX_TUNNEL_CONNECTIONS;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// What may be on its way in one direction of one connection.
pub const STREAM_WINDOW: u32 = 1 << 20;
/// Even if every other connection is stalled, there is room for one more.
pub const CONNECTION_WINDOW: u32 = STREAM_WINDOW * MAX_TUNNEL_CONNECTIONS;
pub const FRAME_BYTES: u32 = 64 << 10;

/// Copies both ways until both have ended. A socket that cannot be read resets the stream.
pub async fn splice(
    socket: impl AsyncRead + AsyncWrite,
    mut sender: SendStream<Bytes>,
    mut receiver: RecvStream,
) -> io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(socket);
    let inbound = async {
        while let Some(data) = receiver.data().await.transpose().map_err(io::Error::other)? {
            writer.write_all(&data).await?;
            receiver.flow_control().release_capacity(data.len()).map_err(io::Error::other)?;
        }
        writer.shutdown().await
    };
    // A peer that has answered and closed fails our further writes. Its answer must still be passed on whole.
    let copied = tokio::join!(inbound, send_all(&mut reader, &mut sender));
    copied.0.and(copied.1)
}

async fn send_all(reader: &mut (impl AsyncRead + Unpin), sender: &mut SendStream<Bytes>) -> io::Result<()> {
    let mut buffer = BytesMut::new();
    loop {
        buffer.reserve(FRAME_BYTES as usize);
        let read = tokio::select! {
            read = reader.read_buf(&mut buffer) => read,
            _ = poll_fn(|context| sender.poll_reset(context)) => return Err(io::ErrorKind::ConnectionReset.into()),
        };
        if read.inspect_err(|_| sender.send_reset(Reason::CONNECT_ERROR))? == 0 {
            return sender.send_data(Bytes::new(), true).map_err(io::Error::other);
        }
        while !buffer.is_empty() {
            sender.reserve_capacity(buffer.len());
            while sender.capacity() == 0 {
                let granted = poll_fn(|context| sender.poll_capacity(context)).await;
                granted.ok_or(io::ErrorKind::ConnectionReset)?.map_err(io::Error::other)?;
            }
            let piece = buffer.split_to(sender.capacity().min(buffer.len())).freeze();
            sender.send_data(piece, false).map_err(io::Error::other)?;
        }
    }
}
