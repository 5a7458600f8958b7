//! Uploads what a save job reads, without touching the disk.

use std::error::Error as _;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use leasehand_proto::v1::SaveArtifactRequest;
use leasehand_proto::v1::save_artifact_request::Body;
use leasehand_proto::{SAVE_PIECE_BYTES, Wire};
use leasehand_transport::{Backoff, explain};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::Attempt;
use super::download::is_refusal;
use crate::save_protocol::{Answer, MAX_ANNOUNCEMENT_BYTES};
use crate::sync_protocol::{framed, read_frame};

/// The pieces that may wait on their way from the job, and again on their way to the connection.
const BACKLOG: usize = 4;

impl Attempt {
    /// Returns when the job closes its end. The job's own time-out, cancel and lease bound every wait.
    pub(super) async fn serve_save(&self, mut socket: UnixStream) -> io::Result<()> {
        let ((reader, writer), (sender, receiver)) = (socket.split(), mpsc::channel(BACKLOG));
        // A call can fail in the middle of a piece. So one reader outlives the calls, and never loses its place.
        tokio::select! {
            ended = read_pieces(reader, sender) => ended,
            ended = self.answer_passes(receiver, writer) => ended,
        }
    }

    async fn answer_passes(&self, mut pieces: mpsc::Receiver<Body>, mut job: WriteHalf<'_>) -> io::Result<()> {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(5));
        while let Some(piece) = pieces.recv().await {
            if !matches!(piece, Body::Attempt(_)) {
                continue;
            }
            let failure = self.upload_pass(&mut pieces).await.err();
            let is_transient = failure.as_ref().is_some_and(is_transient);
            job.write_all(&framed(&Answer { failure: failure.map(|status| explain(&status)), is_transient })).await?;
            if is_transient {
                tokio::time::sleep(backoff.next_delay()).await;
            }
        }
        Ok(())
    }

    /// Makes one call, and passes it the job's pieces until the controller answers.
    async fn upload_pass(&self, pieces: &mut mpsc::Receiver<Body>) -> Result<(), Status> {
        let (route, (sender, requests)) = (self.context.bulk.route().await, mpsc::channel(BACKLOG));
        let request = |body| SaveArtifactRequest { body: Some(body) };
        _ = sender.send(request(Body::Attempt(self.id.to_wire()))).await;
        let opened = route.call(|mut client| async move { client.save_artifact(ReceiverStream::new(requests)).await });
        let mut answers = opened.await?.into_inner();
        loop {
            let forward = async {
                match (sender.reserve().await, pieces.recv().await) {
                    (Ok(place), Some(piece)) => place.send(request(piece)),
                    // The call or the job has ended. The answer says why, or this future is about to be dropped.
                    _ => std::future::pending().await,
                }
                Ok(())
            };
            tokio::select! {
                biased;
                answer = answers.message() => {
                    return answer?.map(drop).ok_or_else(|| Status::unavailable("the stream ended early"));
                }
                forwarded = route.wait_for(forward) => forwarded?,
            }
        }
    }
}

async fn read_pieces(mut job: ReadHalf<'_>, pieces: mpsc::Sender<Body>) -> io::Result<()> {
    loop {
        let frame = read_frame(&mut job, MAX_ANNOUNCEMENT_BYTES).await?;
        let body = SaveArtifactRequest::decode(Bytes::from(frame))?.body.ok_or(io::ErrorKind::InvalidData)?;
        let mut left = match &body {
            Body::Blob(blob) => blob.upload.as_ref().map_or(0, |upload| upload.size),
            Body::Manifest(upload) => upload.size,
            Body::Attempt(_) | Body::Data(_) => 0,
        };
        pieces.send(body).await.map_err(io::Error::other)?;
        while left > 0 {
            let mut piece = vec![0; left.min(SAVE_PIECE_BYTES) as usize];
            left -= job.read_exact(&mut piece).await? as u64;
            pieces.send(Body::Data(piece.into())).await.map_err(io::Error::other)?;
        }
    }
}

/// A status with a source was made here from a broken connection, whatever its code.
fn is_transient(status: &Status) -> bool {
    let is_final = matches!(status.code(), Code::ResourceExhausted | Code::AlreadyExists | Code::Unimplemented);
    status.source().is_some() || !(is_final || is_refusal(status))
}
