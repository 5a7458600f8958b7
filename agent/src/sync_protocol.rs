//! What a sync job and the agent say over the socket that is the job's standard input.
//!
//! The job has the user's rights and the agent has the host's certificate, so the job asks and the agent downloads.
//! Every message is protobuf, behind its length as four big-endian bytes.

use std::io;

use bytes::Bytes;
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt};

/// Enough for every entry of the largest manifest.
pub const MAX_REQUEST_BYTES: usize = 1 << 20;

/// From the job.
#[derive(Clone, PartialEq, Message)]
pub struct Request {
    /// The entries whose contents it wants. With none, it wants the manifest.
    #[prost(uint32, repeated, tag = "1")]
    pub entries: Vec<u32>,
    /// How many bytes that makes.
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
}

/// From the agent, until the request is met or fails.
#[derive(Clone, PartialEq, Message)]
pub struct Reply {
    #[prost(bytes = "bytes", tag = "1")]
    pub data: Bytes,
    #[prost(string, optional, tag = "2")]
    pub failure: Option<String>,
}

pub fn framed(message: &impl Message) -> Vec<u8> {
    let mut frame = Vec::with_capacity(4 + message.encoded_len());
    frame.extend((message.encoded_len() as u32).to_be_bytes());
    message.encode(&mut frame).expect("a vector has room");
    frame
}

/// Reads one message from a job, which may have `limit` bytes.
pub async fn read_frame(job: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<Vec<u8>> {
    let length = job.read_u32().await? as usize;
    if length > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut frame = vec![0; length];
    job.read_exact(&mut frame).await.map(|_| frame)
}
