//! Reads an artifact's manifest and contents.

use futures::FutureExt;
use futures::future::BoxFuture;
use leasehand_proto::v1;
use tonic::transport::Channel;

use super::{Cursor, Opened, ResumableStream};
use crate::{Bytes, Client, Result, stubs};

/// An artifact's bytes, each once.
pub(crate) struct ArtifactReader(ResumableStream<v1::ReadArtifactRequest>);

impl ArtifactReader {
    /// `run` must be a whole id, which means the same run when the stream is resumed.
    pub(crate) fn new(client: &Client, run: String, name: String) -> ArtifactReader {
        ArtifactReader(ResumableStream::new(client, v1::ReadArtifactRequest { run, name, offset: 0 }))
    }

    pub(crate) async fn next(&mut self) -> Option<Result<Bytes>> {
        let advance = |cursor: &mut v1::ReadArtifactRequest, message: v1::ReadArtifactResponse| {
            cursor.offset += message.data.len() as u64;
            Ok(message.data)
        };
        self.0.next(advance).await
    }
}

impl Cursor for v1::ReadArtifactRequest {
    type Request = v1::ReadArtifactRequest;
    type Message = v1::ReadArtifactResponse;

    fn request(&self) -> v1::ReadArtifactRequest {
        self.clone()
    }

    fn open(channel: Channel, request: Self::Request) -> BoxFuture<'static, Opened<Self::Message>> {
        async move { stubs::artifacts(channel).read_artifact(request).await }.boxed()
    }

    fn may_end(&self) -> bool {
        true
    }
}
