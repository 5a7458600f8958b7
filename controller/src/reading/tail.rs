//! Reads the last bytes of an attempt's output.

use leasehand_model::{Attempt, Stream};
use tokio::sync::watch;
use tonic::Status;

use super::output::{End, Reader};
use crate::node::Node;

impl Node {
    /// At most `bytes` from the end of a stream. It is empty unless the host has said how long the stream is.
    pub async fn tail_of_output(
        self: &std::sync::Arc<Node>,
        attempt: &Attempt,
        stream: Stream,
        bytes: usize,
    ) -> Result<Vec<u8>, Status> {
        let end = End::of(attempt, stream);
        let Some(size) = end.as_ref().and_then(End::extent).map(|extent| extent.size) else { return Ok(Vec::new()) };
        let (end, from) = (watch::Sender::new(end), size.saturating_sub(bytes as u64));
        let mut reader = Reader::new(self.clone(), self.output_memory.share(), attempt, stream, from, end.subscribe());
        let mut tail = Vec::new();
        while tail.len() < bytes
            && let Some(chunk) = reader.next().await?
        {
            tail.extend_from_slice(&chunk.data);
        }
        tail.truncate(bytes);
        Ok(tail)
    }
}
