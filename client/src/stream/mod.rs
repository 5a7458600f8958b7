//! Streams that outlive their connections: each knows how far it has come, and asks for the rest.

mod artifact;
mod events;
mod follow;
mod output;
mod progress;
mod recording;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::Instant;
use tonic::transport::Channel;
use tonic::{Response, Status, Streaming};

pub(crate) use self::artifact::ArtifactReader;
pub use self::events::EventReader;
pub use self::follow::{Follower, Update};
pub use self::output::OutputReader;
pub use self::progress::Progress;
pub use self::recording::RecordingReader;
use crate::dial::Connection;
use crate::error::is_transient;
use crate::retry::{Effect, describe};
use crate::retry_budget::RetryBudget;
use crate::session::Session;
use crate::{Client, Error, Result};

/// A stream that stayed open this long was being served, even if it had nothing to say.
const STABLE_AFTER: Duration = Duration::from_secs(10);

type Opened<M> = Result<Response<Streaming<M>>, Status>;

/// A position in one kind of stream, from which it can be resumed.
trait Cursor {
    type Request: Clone + Send + Sync + 'static;
    type Message: Send + 'static;

    /// The request for everything after this position.
    fn request(&self) -> Self::Request;

    fn open(channel: Channel, request: Self::Request) -> BoxFuture<'static, Opened<Self::Message>>;

    /// Whether a stream that the controller ends without an error is complete.
    fn may_end(&self) -> bool;
}

/// A server stream that is reopened from its cursor when it breaks, so that the reader sees no gap and nothing twice.
///
/// All state lives here and none in the future of `next`, which makes that cancel-safe. It opens at the first `next`,
/// and after an error or its end it gives only `None`.
struct ResumableStream<C: Cursor> {
    session: Arc<Session>,
    cursor: C,
    state: State<C::Message>,
}

enum State<M> {
    Unopened,
    Opening(BoxFuture<'static, Result<Box<Open<M>>>>),
    Open(Box<Open<M>>),
    Ended,
}

struct Open<M> {
    messages: Streaming<M>,
    connection: Connection,
    since: Instant,
    /// What was left of the retry budget when the stream opened. It is kept until a message arrives, or a controller
    /// that accepts streams and breaks them at once would be retried for ever.
    budget: Option<RetryBudget>,
}

impl<C: Cursor> ResumableStream<C> {
    fn new(client: &Client, cursor: C) -> Self {
        ResumableStream { session: client.session.clone(), cursor, state: State::Unopened }
    }

    /// The next message, as `advance` gives it back after moving the cursor past it. An error ends the stream.
    async fn next<T>(&mut self, advance: impl FnOnce(&mut C, C::Message) -> Result<T>) -> Option<Result<T>> {
        let message = self.receive().await.transpose()?;
        Some(message.and_then(|message| advance(&mut self.cursor, message)).inspect_err(|_| self.end()))
    }

    async fn receive(&mut self) -> Result<Option<C::Message>> {
        loop {
            self.state = match &mut self.state {
                State::Ended => return Ok(None),
                State::Unopened => self.reopen(None, None),
                State::Opening(opening) => State::Open(opening.await?),
                State::Open(open) => {
                    let status = match open.messages.message().await {
                        Ok(Some(message)) => {
                            open.budget = None;
                            return Ok(Some(message));
                        }
                        Ok(None) if self.cursor.may_end() => {
                            self.end();
                            return Ok(None);
                        }
                        Ok(None) => Status::unavailable("it ended the stream early"),
                        Err(status) if is_transient(&status) => status,
                        Err(status) => return Err(Error::refusal(&status)),
                    };
                    self.session.abandon(&open.connection);
                    let budget = open.budget.take().filter(|_| open.since.elapsed() < STABLE_AFTER);
                    let cause = describe(&open.connection, &status);
                    self.reopen(budget, Some(cause))
                }
            };
        }
    }

    fn reopen(&self, budget: Option<RetryBudget>, broke: Option<String>) -> State<C::Message> {
        let (session, request, open) = (self.session.clone(), self.cursor.request(), C::open as fn(_, _) -> _);
        let opening = async move {
            let lost = |cause| Error::Disconnected(format!("contact with the cluster was lost: {cause}"));
            let mut budget = budget.unwrap_or_else(|| RetryBudget::from_first_failure(session.patience.streams));
            if let Some(cause) = broke
                && !budget.pause().await
            {
                return Err(lost(cause));
            }
            let send = |channel| session.with_timeout(open(channel, request.clone()));
            match session.call_with_retries(Effect::None, &mut budget, send).await.map_err(Error::from) {
                Ok((messages, connection)) => {
                    Ok(Box::new(Open { messages, connection, since: Instant::now(), budget: Some(budget) }))
                }
                Err(Error::Unavailable(cause)) => Err(lost(cause)),
                Err(refusal) => Err(refusal),
            }
        };
        State::Opening(opening.boxed())
    }

    fn end(&mut self) {
        self.state = State::Ended;
    }
}
