//! The one loop that repeats a request at controller after controller, and says what became of it.

use std::time::Duration;

use leasehand_proto::{MAX_MESSAGE_BYTES, NOT_APPLIED_HEADER};
use leasehand_transport::{DialError, explain};
use leasehand_types::syntax::format_size;
use prost::Message;
use tokio::time::{Instant, timeout};
use tonic::transport::Channel;
use tonic::{Response, Status, Streaming};

use crate::dial::Connection;
use crate::error::is_transient;
use crate::retry_budget::RetryBudget;
use crate::session::Session;
use crate::{Error, Result};

/// The cluster knows a request id for 60 s. This leaves time for the last repeat to get there.
const REPEAT_WINDOW: Duration = Duration::from_secs(45);
/// The shortest and longest wait for an answer from a controller that still answers pings.
const ANSWER_WAIT: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(30));
/// The slowest link that a large request is given time for, in bytes a second.
const SLOWEST_LINK: usize = 16 << 10;
const LENGTHY_WAIT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effect {
    /// It makes no difference whether the request arrived.
    None,
    Change,
    /// A change whose time grows with the queue, and so may rightly outlast the usual wait for an answer.
    LengthyChange,
}

/// A request that finally failed.
pub(crate) struct Failed {
    pub(crate) error: Error,
    /// An earlier try may have been applied, and be the reason why the last was refused.
    pub(crate) repeated: bool,
}

impl Session {
    pub(crate) async fn unary<Q: Message + Clone, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        effect: Effect,
        request: Q,
        rpc: impl Fn(Channel, Q) -> F,
    ) -> Result<A, Failed> {
        check_size("request", request.encoded_len(), MAX_MESSAGE_BYTES)?;
        let (wait, mut budget) = match effect {
            Effect::LengthyChange => (LENGTHY_WAIT, RetryBudget::from_first_failure(self.patience.calls)),
            Effect::None | Effect::Change => (self.answer_wait(), RetryBudget::from_now(self.patience.calls)),
        };
        let wait = wait + Duration::from_secs((request.encoded_len() / SLOWEST_LINK) as u64);
        let send = |channel| within(wait, rpc(channel, request.clone()));
        Ok(self.call_with_retries(effect, &mut budget, send).await?.0)
    }

    /// Reads every page of a listing. One that breaks off starts again, so that its pages fit together.
    pub(crate) async fn pages<Q: Message + Clone, A, F: Future<Output = Result<Response<Streaming<A>>, Status>>>(
        &self,
        request: Q,
        rpc: impl Fn(Channel, Q) -> F,
    ) -> Result<Vec<A>, Failed> {
        check_size("request", request.encoded_len(), MAX_MESSAGE_BYTES)?;
        let send = |channel| {
            let opening = self.with_timeout(rpc(channel, request.clone()));
            async move {
                let (headers, mut stream, extensions) = opening.await?.into_parts();
                let mut pages = Vec::new();
                while let Some(page) = self.with_timeout(stream.message()).await? {
                    pages.push(page);
                }
                Ok(Response::from_parts(headers, pages, extensions))
            }
        };
        Ok(self.call_with_retries(Effect::None, &mut RetryBudget::from_now(self.patience.calls), send).await?.0)
    }

    /// Calls `send` until a controller answers or refuses, or the budget is spent. Returns the answer and its
    /// connection.
    ///
    /// A change that was sent and not answered may have been applied. It is repeated only within [`REPEAT_WINDOW`],
    /// while the cluster still recognises its request id, and if no answer comes the error is [`Error::InDoubt`].
    pub(crate) async fn call_with_retries<A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        effect: Effect,
        budget: &mut RetryBudget,
        send: impl Fn(Channel) -> F,
    ) -> Result<(A, Connection), Failed> {
        // When the first try that may have been applied was sent.
        let mut doubt = None;
        let cause = loop {
            let cause = match self.connection().await {
                Err(failure) if failure.permanent && doubt.is_none() => return Err(Error::Denied(failure.cause).into()),
                Err(failure) => failure.cause,
                Ok(connection) => {
                    let sent = Instant::now();
                    let status = match send(connection.channel.clone()).await {
                        Ok(response) => {
                            let (headers, answer, _) = response.into_parts();
                            self.learn(&connection, &headers).await;
                            return Ok((answer, connection));
                        }
                        Err(status) => status,
                    };
                    self.learn(&connection, status.metadata()).await;
                    if !is_transient(&status) {
                        return Err(Failed { error: Error::refusal(&status), repeated: doubt.is_some() });
                    }
                    if effect != Effect::None && may_have_applied(&status) {
                        doubt.get_or_insert(sent);
                    }
                    self.abandon(&connection);
                    describe(&connection, &status)
                }
            };
            if doubt.is_some_and(|sent| sent.elapsed() > REPEAT_WINDOW) || !budget.pause().await {
                break cause;
            }
        };
        Err(Failed::from(match doubt {
            Some(_) => in_doubt(&cause),
            None => Error::Unavailable(format!("no controller could serve the request: {cause}")),
        }))
    }

    /// Bounds the wait for an answer. Keepalives detect a frozen controller, but not one that answers pings and nothing
    /// else.
    pub(crate) async fn with_timeout<A>(&self, answer: impl Future<Output = Result<A, Status>>) -> Result<A, Status> {
        within(self.answer_wait(), answer).await
    }

    fn answer_wait(&self) -> Duration {
        self.patience.calls.clamp(ANSWER_WAIT.0, ANSWER_WAIT.1)
    }
}

async fn within<A>(wait: Duration, answer: impl Future<Output = Result<A, Status>>) -> Result<A, Status> {
    timeout(wait, answer).await.unwrap_or_else(|_| Err(Status::unavailable(format!("no answer within {wait:?}"))))
}

impl From<Error> for Failed {
    fn from(error: Error) -> Failed {
        Failed { error, repeated: false }
    }
}

impl From<Failed> for Error {
    fn from(failed: Failed) -> Error {
        failed.error
    }
}

fn may_have_applied(status: &Status) -> bool {
    !status.metadata().contains_key(NOT_APPLIED_HEADER) && DialError::behind(status).is_none()
}

pub(crate) fn describe(connection: &Connection, status: &Status) -> String {
    DialError::behind(status)
        .map_or_else(|| format!("{}: {}", connection.address, explain(status)), ToString::to_string)
}

pub(crate) fn in_doubt(cause: &str) -> Error {
    Error::InDoubt(format!(
        "contact was lost after the request was sent, so it may have taken effect; look before repeating it ({cause})"
    ))
}

pub(crate) fn check_size(what: &str, size: usize, limit: usize) -> Result<()> {
    if size <= limit {
        return Ok(());
    }
    let limit = format_size(limit as u64);
    Err(Error::Invalid(format!(
        "the {what} is too large: it takes {size} bytes, and the limit is {limit}; send bulky data as standard input"
    )))
}
