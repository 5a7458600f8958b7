//! What a sync job and the agent say over the socket that is the job's standard input.
//!
//! The job has the user's rights and the agent has the host's certificate, so the job asks and the agent downloads.
//! Every message is protobuf, behind its length as four big-endian bytes.

use std::io;

use bytes::Bytes;
use leasehand_proto::v1;
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt};

/// Enough for every entry of the largest manifest with a signature, or for the digests of the largest tree.
pub const MAX_REQUEST_BYTES: usize = leasehand_tree::sync::MAX_DIGEST_CACHE_BYTES + 64;

/// From the job.
#[derive(Clone, PartialEq, Message)]
pub struct Request {
    #[prost(oneof = "Wish", tags = "1, 2, 3")]
    pub wish: Option<Wish>,
}

#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Wish {
    #[prost(message, tag = "1")]
    Download(Download),
    /// The digests that the last such sync left, as the data of one reply. If this is false they are forgotten instead.
    #[prost(bool, tag = "2")]
    Recall(bool),
    /// Digests to leave for the next. One empty reply says that they are kept.
    #[prost(bytes = "bytes", tag = "3")]
    Remember(Bytes),
}

#[derive(Clone, PartialEq, Message)]
pub struct Download {
    /// The entries whose contents it wants. With none, it wants the manifest.
    #[prost(uint32, repeated, tag = "1")]
    pub entries: Vec<u32>,
    /// How many bytes that makes.
    #[prost(uint64, tag = "2")]
    pub bytes: u64,
    /// How many of those it has already.
    #[prost(uint64, tag = "3")]
    pub offset: u64,
    #[prost(message, optional, tag = "4")]
    pub signature: Option<v1::Signature>,
}

/// From the agent, until the request is met or fails.
#[derive(Clone, PartialEq, Message)]
pub struct Reply {
    /// As the controller sent it, so that the work of decompressing is the job's and not the agent's.
    #[prost(message, required, tag = "1")]
    pub piece: v1::DownloadResponse,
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
