//! What `leasehand ssh` and the broker say to each other. Both are the same binary, so this has no version.
//!
//! A connection carries one [`Message::Offer`]. After [`Message::Ready`] comes the input, and then output until an end.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use super::command::Command;

const SOCKET: &str = "broker";
/// A larger module or file gets a session of its own.
pub const MAX_INPUT: usize = 16 << 20;

/// Where a session leads.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Login {
    pub host: String,
    pub user: String,
    pub environment: BTreeMap<String, String>,
    pub wait: Option<Duration>,
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Message {
    Offer(Login, Command),
    /// Close the host's interpreters, so that its next task gets a fresh login.
    Reset(String),
    Ready,
    /// Nothing has been run.
    Declined,
    Input,
    Stdout,
    Stderr,
    Exit(u8),
    /// The session has failed, as one of the caller's own would have.
    Fault(String),
}

/// Only `dir`'s owner may enter it, which is all the access control that there is.
pub fn listen(dir: &Path) -> io::Result<UnixListener> {
    UnixListener::bind(dir.join(SOCKET))
}

pub async fn connect(dir: &Path) -> io::Result<UnixStream> {
    UnixStream::connect(dir.join(SOCKET)).await
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &Message, body: &[u8]) -> io::Result<()> {
    let head = serde_json::to_vec(message)?;
    let size = |part: &[u8]| (part.len() as u32).to_be_bytes();
    stream.write_all(&[&size(&head), &head[..], &size(body), body].concat()).await
}

pub async fn receive(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<(Message, Vec<u8>)> {
    let mut parts = [Vec::new(), Vec::new()];
    for part in &mut parts {
        let size = stream.read_u32().await? as usize;
        if size > MAX_INPUT {
            return Err(io::ErrorKind::InvalidData.into());
        }
        part.resize(size, 0);
        stream.read_exact(part).await?;
    }
    let [head, body] = parts;
    Ok((serde_json::from_slice(&head)?, body))
}
