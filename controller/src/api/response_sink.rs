//! Turns a task that produces messages into a streamed response.

use futures::StreamExt;
use futures::stream::BoxStream;
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status};

use super::Api;

/// Messages that may wait for a slow client, each of 2 MiB at most.
const BACKLOG: usize = 4;
/// A page is closed at this size, well under what gRPC clients take by default.
pub const PAGE_BYTES: usize = 512 << 10;

pub type Streamed<T> = BoxStream<'static, Result<T, Status>>;

/// Where a response's messages go.
pub struct ResponseSink<T>(mpsc::Sender<Result<T, Status>>);

impl<T> ResponseSink<T> {
    pub async fn send(&self, message: T) -> Result<(), Status> {
        self.0.send(Ok(message)).await.map_err(|_| Status::cancelled("the client has gone"))
    }

    /// Sends items in as many messages as they need; none if there are none.
    pub async fn send_pages<I: Message>(&self, items: Vec<I>, page: impl Fn(Vec<I>) -> T) -> Result<(), Status> {
        let mut items = items.into_iter().peekable();
        while items.peek().is_some() {
            let (mut bytes, mut taken) = (0, Vec::new());
            while let Some(item) = items.next_if(|_| bytes < PAGE_BYTES) {
                bytes += item.encoded_len();
                taken.push(item);
            }
            self.send(page(taken)).await?;
        }
        Ok(())
    }

    /// Ends the response. Nothing that is sent after this reaches the client.
    pub async fn fail(&self, status: Status) {
        _ = self.0.send(Err(status)).await;
    }
}

impl<T> Clone for ResponseSink<T> {
    fn clone(&self) -> ResponseSink<T> {
        ResponseSink(self.0.clone())
    }
}

impl Api {
    /// Runs `produce` until it ends or the client goes. If this controller stops, or loses touch with the store, the
    /// response ends as UNAVAILABLE, so that the client resumes elsewhere instead of waiting in silence.
    pub(super) fn stream<T, F>(
        &self,
        produce: impl FnOnce(ResponseSink<T>) -> F,
    ) -> Result<Response<Streamed<T>>, Status>
    where
        T: Send + 'static,
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        let (node, sink) = (self.0.clone(), ResponseSink(sender));
        let produced = super::scope::with_login(super::scope::requester().login, produce(sink.clone()));
        let produced = super::scope::serve(super::scope::account(), produced);
        tokio::spawn(async move {
            let ended = tokio::select! {
                biased;
                () = sink.0.closed() => Ok(()),
                () = node.stopping.cancelled() => Err(Status::unavailable("the controller is stopping")),
                ended = produced => ended.flatten(),
                () = node.out_of_touch() => Err(Status::unavailable("the controller cannot reach its store")),
            };
            if let Err(status) = ended {
                sink.fail(status).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(receiver).boxed()))
    }
}
