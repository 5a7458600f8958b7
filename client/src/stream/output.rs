//! Reads one stream of one attempt.

use std::fmt;

use futures::FutureExt;
use futures::future::BoxFuture;
use leasehand_proto::{Wire, v1};
use tonic::transport::Channel;

use super::{Cursor, Opened, ResumableStream};
use crate::error::decode;
use crate::{AttemptId, Chunk, Client, Result, Stream, stubs};

/// An attempt's output, each byte once. [`Client::output`] makes one.
#[must_use]
pub struct OutputReader(ResumableStream<OutputCursor>);

#[derive(Debug)]
struct OutputCursor {
    attempt: AttemptId,
    stream: Stream,
    offset: u64,
    follow: bool,
}

impl Client {
    /// Reads output from `offset`: what there is now, or with `follow`, until the attempt ends.
    pub fn output(&self, attempt: AttemptId, stream: Stream, offset: u64, follow: bool) -> OutputReader {
        OutputReader(ResumableStream::new(self, OutputCursor { attempt, stream, offset, follow }))
    }
}

impl OutputReader {
    /// The next piece, or `None` at the end or after an error. This is cancel-safe.
    pub async fn next(&mut self) -> Option<Result<Chunk>> {
        self.0.next(OutputCursor::advance).await
    }
}

impl OutputCursor {
    fn advance(&mut self, message: v1::Chunk) -> Result<Chunk> {
        decode(message).inspect(|chunk: &Chunk| self.offset = chunk.end())
    }
}

impl Cursor for OutputCursor {
    type Request = v1::ReadOutputRequest;
    type Message = v1::Chunk;

    fn request(&self) -> v1::ReadOutputRequest {
        let from = v1::Position { attempt: self.attempt.to_wire(), stream: self.stream.to_wire(), offset: self.offset };
        v1::ReadOutputRequest { from: Some(from), follow: self.follow }
    }

    fn open(channel: Channel, request: v1::ReadOutputRequest) -> BoxFuture<'static, Opened<v1::Chunk>> {
        async move { stubs::runs(channel).read_output(request).await }.boxed()
    }

    fn may_end(&self) -> bool {
        true
    }
}

impl fmt::Debug for OutputReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OutputReader").field(&self.0.cursor).finish()
    }
}
