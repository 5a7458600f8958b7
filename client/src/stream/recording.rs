//! Reads the recording of a session.

use std::fmt;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use leasehand_proto::{Wire, v1};
use tonic::transport::Channel;

use super::{Cursor, Opened, ResumableStream};
use crate::{Client, Result, RunId, stubs};

/// A recording in asciicast version 2, each byte once. [`Client::recording`] makes one.
#[must_use]
pub struct RecordingReader(ResumableStream<RecordingCursor>);

#[derive(Debug)]
struct RecordingCursor {
    run: RunId,
    offset: u64,
}

impl Client {
    /// Reads what has been [recorded](crate::Run::recorded) of a session so far, from the byte at `offset`. For the session's
    /// own user, and for admins.
    pub fn recording(&self, run: RunId, offset: u64) -> RecordingReader {
        RecordingReader(ResumableStream::new(self, RecordingCursor { run, offset }))
    }
}

impl RecordingReader {
    /// The next whole lines, or `None` at the end or after an error. This is cancel-safe.
    pub async fn next(&mut self) -> Option<Result<Bytes>> {
        self.0.next(RecordingCursor::advance).await
    }
}

impl RecordingCursor {
    fn advance(&mut self, message: v1::ReadRecordingResponse) -> Result<Bytes> {
        self.offset += message.data.len() as u64;
        Ok(message.data)
    }
}

impl Cursor for RecordingCursor {
    type Request = v1::ReadRecordingRequest;
    type Message = v1::ReadRecordingResponse;

    fn request(&self) -> v1::ReadRecordingRequest {
        v1::ReadRecordingRequest { run: self.run.to_wire(), offset: self.offset }
    }

    fn open(channel: Channel, request: Self::Request) -> BoxFuture<'static, Opened<Self::Message>> {
        async move { stubs::ssh(channel).read_recording(request).await }.boxed()
    }

    fn may_end(&self) -> bool {
        true
    }
}

impl fmt::Debug for RecordingReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RecordingReader").field(&self.0.cursor).finish()
    }
}
