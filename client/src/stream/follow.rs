//! Follows one run's events and output to its end.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use leasehand_proto::v1::follow_response::Update as WireUpdate;
use leasehand_proto::{Wire, v1};
use tokio::time::{Instant, timeout_at};
use tonic::transport::Channel;

use super::progress::{Progress, Ticker};
use super::{Cursor, Opened, ResumableStream};
use crate::error::decode;
use crate::{AttemptId, Chunk, Client, Error, Event, EventKind, Result, Run, RunId, Stream, Timestamp, stubs};

/// Something new about a run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "updates are matched on arrival, not stored")]
pub enum Update {
    /// The run's next event.
    Event(Event),
    /// More output. An attempt's comes after the event that starts it, and before the one that ends it.
    Output(Chunk),
    /// An attempt is still running. These come only after [`Follower::with_progress`].
    Progress(Progress),
}

/// A run's events and output from its beginning, each once. [`Client::follow`] makes one.
#[must_use]
pub struct Follower(ResumableStream<FollowCursor>);

struct FollowCursor {
    run: RunId,
    without_output: bool,
    after_seq: u64,
    /// How far the output of attempts that have not ended has come.
    offsets: BTreeMap<(AttemptId, Stream), u64>,
    finished: bool,
    ticker: Option<Ticker>,
    /// When the follower last looked at the stream.
    last_polled: Instant,
}

impl Client {
    /// Follows a run's events and output, whether it is live or has ended.
    pub fn follow(&self, run: RunId) -> Follower {
        Follower::new(self, run, false)
    }

    /// Follows a run's events, without its output.
    pub fn follow_events(&self, run: RunId) -> Follower {
        Follower::new(self, run, true)
    }

    /// Waits for a run to end, however it ends.
    pub async fn wait(&self, run: RunId) -> Result<Run> {
        let mut follower = self.follow_events(run);
        while let Some(update) = follower.next().await {
            if let Update::Event(Event { kind: EventKind::RunFinished, run: Some(run), .. }) = update? {
                return Ok(run);
            }
        }
        Err(Error::malformed("the run's last event holds no run"))
    }
}

impl Follower {
    fn new(client: &Client, run: RunId, without_output: bool) -> Follower {
        let (offsets, last_polled) = (BTreeMap::new(), Instant::now());
        let cursor =
            FollowCursor { run, without_output, after_seq: 0, offsets, finished: false, ticker: None, last_polled };
        Follower(ResumableStream::new(client, cursor))
    }

    /// Also gives an [`Update::Progress`] once a `period` (10 ms at least) for each attempt whose start it reads later.
    ///
    /// Ticks are timed here, on a steady clock, so they go on while the follower looks for another controller.
    pub fn with_progress(mut self, period: Duration) -> Follower {
        self.0.cursor.ticker = Some(Ticker::new(period));
        self
    }

    /// The next update, or `None` after [`EventKind::RunFinished`] or an error.
    ///
    /// This is cancel-safe: if the future is dropped, as in `select!`, no update is lost.
    pub async fn next(&mut self) -> Option<Result<Update>> {
        loop {
            // Only ticks from before the last message go ahead of the next, so neither kind can starve the other.
            let FollowCursor { ticker, last_polled, .. } = &mut self.0.cursor;
            if let Some(progress) = ticker.as_mut().and_then(|ticker| ticker.take(*last_polled, Instant::now())) {
                return Some(Ok(Update::Progress(progress)));
            }
            let due = ticker.as_ref().and_then(Ticker::next_due);
            let next = self.0.next(FollowCursor::advance);
            let next = match due {
                Some(due) => timeout_at(due, next).await,
                None => Ok(next.await),
            };
            self.0.cursor.last_polled = Instant::now();
            let Ok(update) = next else { continue };
            let update = update?.transpose();
            if self.0.cursor.finished || matches!(update, Some(Err(_))) {
                self.0.cursor.ticker = None;
                self.0.end();
            }
            if update.is_some() {
                return update;
            }
        }
    }
}

impl FollowCursor {
    /// Gives `None` for a kind of update that only a newer version knows.
    fn advance(&mut self, message: v1::FollowResponse) -> Result<Option<Update>> {
        Ok(match message.update {
            Some(WireUpdate::Event(event)) => {
                let event: Event = decode(event)?;
                self.after_seq = self.after_seq.max(event.seq);
                self.finished = event.kind == EventKind::RunFinished;
                for ended in event.job.iter().flat_map(|job| &job.attempts).filter(|attempt| attempt.state.is_final()) {
                    self.offsets.remove(&(ended.id, Stream::Stdout));
                    self.offsets.remove(&(ended.id, Stream::Stderr));
                }
                if let Some(ticker) = &mut self.ticker {
                    ticker.observe(&event, Timestamp(message.sent_at), Instant::now());
                }
                Some(Update::Event(event))
            }
            Some(WireUpdate::Output(chunk)) => {
                let chunk: Chunk = decode(chunk)?;
                self.offsets.insert((chunk.attempt, chunk.stream), chunk.end());
                Some(Update::Output(chunk))
            }
            None => None,
        })
    }
}

impl Cursor for FollowCursor {
    type Request = v1::FollowRequest;
    type Message = v1::FollowResponse;

    fn request(&self) -> v1::FollowRequest {
        let positions = self.offsets.iter().map(|(&(attempt, stream), &offset)| v1::Position {
            attempt: attempt.to_wire(),
            stream: stream.to_wire(),
            offset,
        });
        v1::FollowRequest {
            run: self.run.to_wire(),
            after_seq: self.after_seq,
            positions: positions.collect(),
            without_output: self.without_output,
        }
    }

    fn open(channel: Channel, request: v1::FollowRequest) -> BoxFuture<'static, Opened<v1::FollowResponse>> {
        async move { stubs::runs(channel).follow(request).await }.boxed()
    }

    fn may_end(&self) -> bool {
        self.finished
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let FollowCursor { run, after_seq, .. } = &self.0.cursor;
        f.debug_struct("Follower").field("run", run).field("after_seq", after_seq).finish_non_exhaustive()
    }
}
